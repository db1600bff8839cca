"""One or more run folders, read as a single set of results."""

import contextlib
import functools
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from jaxprobe.errors import JaxprobeError, first_line, unknown
from jaxprobe.results.folder import RunFolder, Setup
from jaxprobe.results.tables import KEY_COLUMNS, PROBE_COLUMNS, Row, unguarded
from jaxprobe.tasks.sources.base import listed
from jaxprobe.tasks.task import ALL

# How the report names the pooling of a causal model's first token.
MEANINGLESS_FIRST = "first (meaningless)"
_ENCODER_FACTS = ("source", "backend", "fingerprint", "arithmetic", "depth")
# As a config gives it, or within an encoder's name.
_ABSOLUTE_PATH = re.compile(r"(?:^|(?<=[:=]))~?/(?!/).*?(?=\+\w+=|$)")
# In a sentence, as far as can be told without knowing the path.
_FOLDERS = re.compile(r"(?<![\w:./…])/(?:[^\s/]+/)+")


class _Run:
    def __init__(self, folder: RunFolder, name: str) -> None:
        if not folder.results:
            raise JaxprobeError(f"{folder.results.path} has no rows.")
        self.path, self.name, self.setups = folder.path, name, list(folder.setups.values())
        self.results, self.predictions = folder.results.frame(), folder.predictions
        self.labels = set(self.results.encoder)
        try:
            self.encoders = {
                label: facts | {key: facts[key] for key in _ENCODER_FACTS}
                for label, facts in folder.record["encoders"].items()
                if label in self.labels
            }
            self.notices = list(folder.record["notices"])
            if not folder.record["complete"]:
                self.notices.append(
                    "The latest run here has not finished. These are its earlier results."
                )
        except (KeyError, TypeError, AttributeError) as error:
            raise folder.damaged_record(error) from error

    def names(self) -> Iterator[str]:
        """Of its encoders and its inputs, which may be paths."""
        for label, facts in self.encoders.items():
            yield from (label, facts["source"])
        for setup in self.setups:
            yield from setup.source.describe(setup.config, setup.data).inputs


class Choice(NamedTuple):
    """What a report is to show. Baselines are always shown."""

    encoders: Sequence[str] = ()
    tasks: Sequence[str] = ()
    # The layer of the curves over checkpoints. By default, the highest that was probed.
    layer: str = ""


class Collection:
    """An encoder or baseline that differs between runs has its run's name added to its own.

    Reports get shared, so names and notes lose the folders of absolute paths.
    """

    def __init__(self, folders: Sequence[RunFolder], choice: Choice | None = None) -> None:
        self.choice = choice or Choice()
        self.names = _short_names([folder.path for folder in folders])
        self._runs = runs = [_Run(*named) for named in zip(folders, self.names, strict=True)]
        # Each with the name of its run.
        self.setups = [(run.name, setup) for run in runs for setup in run.setups]
        self.without_folders = _folder_hider(text for run in runs for text in run.names())
        # How the runs' data or settings differ.
        self.differences = [
            self._shareable(f"{first_run} and {second_run} have different {difference}.")
            for (first_run, first), (second_run, second) in itertools.combinations(self.setups, 2)
            if first.source is second.source
            for difference in _differences(first_run, first, second)
        ]
        labels = set().union(*(run.labels for run in runs))
        self._apart = {label for label in labels if self._must_stay_apart(label)}
        # run.json's description of each, with its `label` there, its `run`, and all its `runs`.
        self.encoders: dict[str, dict[str, Any]] = {}
        for run in runs:
            for label, facts in run.encoders.items():
                name = self._name(label, run)
                having = [*self.encoders.get(name, {}).get("runs", []), run.name]
                self.encoders[name] = facts | {"label": label, "run": run.name, "runs": having}
        self._hidden = self._check_choice()
        self.encoders = {
            name: facts for name, facts in self.encoders.items() if name not in self._hidden
        }
        self.notices = [
            self._shareable(f"{run.name}: {notice}" if len(runs) > 1 else notice)
            for run in runs
            for notice in run.notices
        ]

    @functools.cached_property
    def results(self) -> pd.DataFrame:
        """Each row also says whether its probe `collapsed`, and has its `validation` score."""
        results = self._joined([(run, run.results) for run in self._runs], KEY_COLUMNS)
        blind = results.loc[results.metric == "meaningless", ["suite", "encoder", "pooling"]]
        if len(blind):
            is_blind = pd.MultiIndex.from_frame(results[blind.columns]).isin(
                list(map(tuple, blind.values))
            )
            results = results.assign(pooling=results.pooling.mask(is_blind, MEANINGLESS_FIRST))
        flags = results.metric == "collapsed"
        if flags.any():
            probes = [results[column] for column in PROBE_COLUMNS]
            flags = flags.groupby(probes, dropna=False).transform("any")
        validation = _validation_scores(results, "validation_score")
        before = _validation_scores(results, "validation_score_before")
        validation = validation.mask(
            before.notna() & results.metric.str.endswith("_before"), before
        )
        return self._by_domain(results.assign(collapsed=flags, validation=validation))

    def _by_domain(self, results: pd.DataFrame) -> pd.DataFrame:
        """A row about one domain is shown as a task of its own. One about two keeps them both."""
        tasks = (
            facts for _, setup in self.setups for facts in setup.data.get("tasks", {}).values()
        )
        domains = sorted({facts.get("domain", "") for facts in tasks} - {""}, key=len, reverse=True)
        if not domains:
            return results
        pattern = rf"(?s)^(?!.* -> )({'|'.join(map(re.escape, domains))})(?: |$)(.*)"
        domain, rest = (part for _, part in results.condition.str.extract(pattern).items())
        return results.assign(
            task=results.task.where(domain.isna(), results.task + " (" + domain + ")"),
            condition=rest.fillna(results.condition),
        )

    @functools.cached_property
    def feature_names(self) -> dict[str, str]:
        sections = (setup.data.get("feature_names", {}) for _, setup in self.setups)
        return {task: name for names in sections for task, name in names.items()}

    def table(
        self,
        file: str,
        columns: Sequence[str],
        key: Sequence[str],
        lists: Sequence[str] = (),
        optional: Sequence[str] = (),
    ) -> pd.DataFrame:
        """Some columns of an analysis's own file, as text. `lists` are columns of encoders."""
        frames = [(run, _read(run.path / file, columns, optional)) for run in self._runs]
        return self._joined(frames, key, lists)

    def predictions(self, key: Row) -> tuple[pd.DataFrame, list[Setup]]:
        """One probe's test items, and the setups of the run that has them."""
        facts = self.encoders[key.encoder]
        for run in (run for run in self._runs if run.name in facts["runs"]):
            with contextlib.suppress(KeyError):
                return run.predictions.items(key._replace(encoder=facts["label"])), run.setups
        return pd.DataFrame(), []

    def is_untrained(self, encoder: str) -> bool:
        return self.encoders.get(encoder, {}).get("source", "").startswith("random:")

    def _joined(
        self,
        frames: Sequence[tuple[_Run, pd.DataFrame]],
        key: Sequence[str],
        lists: Sequence[str] = (),
    ) -> pd.DataFrame:
        def renamed(run: _Run, frame: pd.DataFrame) -> pd.DataFrame:
            names = {label: self._name(label, run) for label in run.labels}
            if all(label == name for label, name in names.items()):
                return frame
            columns = {
                column: frame[column].map(
                    lambda cell: ";".join(names.get(label, label) for label in cell.split(";"))
                )
                for column in ("encoder", *lists)
            }
            # Any other column may name an encoder too, as a comparison's condition does.
            others = frame.select_dtypes(exclude="number").drop(
                columns=[*columns, "task"], errors="ignore"
            )
            for column, cells in others.items():
                columns[str(column)] = cells.replace(
                    {cell: self.without_folders(cell) for cell in cells.unique() if "/" in cell}
                )
            return frame.assign(**columns)

        parts = [renamed(run, frame) for run, frame in frames]
        joined = pd.concat(parts).drop_duplicates(list(key))
        is_shown = ~joined.encoder.isin(self._hidden)
        if self.choice.tasks and "task" in joined:
            is_shown &= joined.task.isin(self.choice.tasks)
        return joined[is_shown].reset_index(drop=True)

    def _check_choice(self) -> set[str]:
        """Returns the encoders that were not chosen."""
        encoders, tasks, layer = self.choice
        labels = {name: facts["label"] for name, facts in self.encoders.items()}
        for kind, chosen in (
            ("encoder", encoders),
            ("task", tasks),
            ("layer", filter(None, [layer])),
        ):
            for name in chosen:
                known = dict.fromkeys(
                    cell for run in self._runs for cell in run.results[kind].unique() if cell
                )
                if name not in known and name not in labels:
                    raise unknown(kind, name, known)
        return {
            name for name, label in labels.items() if encoders and not {name, label} & set(encoders)
        }

    def _name(self, label: str, run: _Run) -> str:
        name = self.without_folders(label)
        return f"{name} ({run.name})" if label in self._apart else name

    def _shareable(self, sentence: str) -> str:
        return _FOLDERS.sub("…/", self.without_folders(sentence))

    def _must_stay_apart(self, label: str) -> bool:
        having = [run for run in self._runs if label in run.labels]
        if len(having) == 1:
            return False
        models = {run.encoders.get(label, {}).get("fingerprint") for run in having}
        rows = pd.concat(run.results[run.results.encoder == label] for run in having)
        clash = rows.drop_duplicates([*KEY_COLUMNS, "value"]).duplicated(KEY_COLUMNS).any()
        return bool(self.differences or len(models) > 1 or clash)


def collect(paths: Sequence[Path], choice: Choice | None = None) -> Collection:
    distinct = {path.resolve(): path for path in paths}
    return Collection([RunFolder.existing(path) for path in distinct.values()], choice)


def _validation_scores(results: pd.DataFrame, metric: str) -> pd.Series:
    """A probe that is tested in several languages has one score for them all."""
    own = results.value.where(results.metric == metric)
    if own.isna().all():
        return own
    probes = results.groupby(
        [key for key in PROBE_COLUMNS if key != "language"], dropna=False
    ).ngroup()
    is_for_all = (results.language == ALL) | (results.condition != "")
    in_language = own.groupby([probes, results.language]).transform("mean")
    return in_language.fillna(own.where(is_for_all).groupby(probes).transform("mean"))


def _folder_hider(texts: Iterable[str]) -> Callable[[str], str]:
    """Shortens the absolute paths in `texts`, wherever they occur, as far as keeps them apart."""
    paths = {path.rstrip("/") for text in texts for path in _ABSOLUTE_PATH.findall(text)}
    for kept in itertools.count(1):
        folders = {path.rsplit("/", kept)[0] for path in paths} - {""}
        options = "|".join(map(re.escape, sorted(folders, key=len, reverse=True))) or "(?!)"
        hide = functools.partial(re.compile(rf"(?<![\w./…])(?:{options})/").sub, "…/")
        if len(set(map(hide, paths))) == len(paths):
            break
    return hide


def _short_names(paths: Sequence[Path]) -> list[str]:
    """As much of the end of each path as tells them apart."""
    for length in itertools.count(1):
        names = ["/".join(path.resolve().parts[-length:]) for path in paths]
        if len(set(names)) == len(names):
            break
    return names


def _differences(first_run: str, first: Setup, second: Setup) -> Iterator[str]:
    if changes := first.changes_to(second.config):
        yield f"settings: in {first_run}, {'; '.join(changes)}"
    inputs = zip(*(setup.source.fingerprints(setup.data) for setup in (first, second)), strict=True)
    if parts := [
        f"the {ours.kind} of {name}" for ours, theirs in inputs for name in ours.differing(theirs)
    ]:
        yield f"data: {listed(parts)}"


def _read(path: Path, columns: Sequence[str], optional: Sequence[str]) -> pd.DataFrame:
    if not path.exists():
        return pd.DataFrame(columns=[*columns, *optional], dtype=str)
    try:
        frame = pd.read_csv(path, dtype=str, na_filter=False)
        frame = frame.assign(**{name: "" for name in optional if name not in frame})
        frame = frame[[*columns, *optional]]
    except (ValueError, KeyError) as error:
        raise JaxprobeError(
            f"{path} is damaged ({first_line(error)}). Run the same `jaxprobe run` again."
        ) from error
    return frame.map(unguarded)
