"""`transfer`: a probe trained on one language or data set, and tested on each of the others.

`language` is the test language, and `condition` the training language. Between data sets,
`condition` is as in `cities -> negated`, or `en: cities -> negated` if the language changes too.
The probe is chosen on its own data alone, and classes are matched by name. A test item is left out
if it shares its group or its text with an item that the probe trained or stopped on.
"""

import dataclasses
import functools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, Any, NamedTuple

import numpy as np
import pandas as pd
from pydantic import Field

from jaxprobe.analyses.base import Analysis, Findings, Study, Trial
from jaxprobe.analyses.statistics.scoring import score_answers
from jaxprobe.config.settings import Config, Settings
from jaxprobe.data.languages import select_languages
from jaxprobe.data.task_files.columns import ANY_DOMAIN
from jaxprobe.errors import JaxprobeError
from jaxprobe.probes.job import Outcome
from jaxprobe.results import scores as arrange
from jaxprobe.results.collection import Collection
from jaxprobe.results.folder import RunFolder
from jaxprobe.results.predictions import Answers
from jaxprobe.results.tables import Row
from jaxprobe.results.views import DIVERGING, Figure, Heatmaps, Scale, Table, View
from jaxprobe.tasks.items import Items
from jaxprobe.tasks.labelled import LabelledTask
from jaxprobe.tasks.sources.base import Experiment, listed
from jaxprobe.tasks.sources.labelled import check_groups
from jaxprobe.tasks.task import Fold, Split
from jaxprobe.vectors.matrices import CentredVectors

_MOST_LANGUAGES_DRAWN = 40
_MOST_LINES_SHOWN_FIRST = 20
_BETWEEN_DOMAINS = re.compile(r"(?:([\w-]+): )?(.*) -> (.*)", re.DOTALL)
# The metrics that are shown, with what guessing scores if that is the same for every task.
_CHANCE = {"accuracy": np.nan, "auroc": 0.5, "r2": 0.0, "uuas": np.nan}


class Place(NamedTuple):
    """Where a probe is trained or tested."""

    language: str
    domain: str


def _condition(source: LabelledTask, target: LabelledTask) -> str:
    if not source.domain and not target.domain:
        return source.language
    language = "" if source.language == target.language else f"{source.language}: "
    return f"{language}{source.domain} -> {target.domain}"


def _places(language: str, condition: str) -> tuple[Place, Place]:
    """The source and the target that a row's cells name."""
    if match := _BETWEEN_DOMAINS.fullmatch(condition):
        return Place(match[1] or language, match[2]), Place(language, match[3])
    return Place(condition, ""), Place(language, "")


class Keys(Settings, frozen=True):
    train_languages: Annotated[tuple[str, ...], Field(min_length=1)] | None = None
    centre_languages: bool = False

    fixed_keys = ("centre_languages",)


def plan(study: Study[LabelledTask]) -> Iterator[Trial[LabelledTask]]:
    sources = _training_languages(study.experiment)
    for name in dict.fromkeys(task.name for task in study.tasks):
        tasks = [task for task in study.tasks if task.name == name]
        if len(tasks) < 2:
            study.note(f"transfer skips {name}: it has one language, and no columns.domain.")
            continue
        if not all(task.has_given_splits for task in tasks):
            check_groups(study.config, tasks)
        joined = _joined(tasks)
        starts = np.cumsum([0, *(len(task.items) for task in tasks)])
        own_study = study
        if Keys.of(study.config).centre_languages:
            centre = functools.partial(CentredVectors, starts=starts)
            own_study = study.with_vectors(joined, centre)
        for source, start in zip(tasks, starts, strict=False):
            if source.trainable and source.language in sources:
                targets = [_target(study, source, task) for task in tasks]
                folds = [
                    fold.changed(functools.partial(_shifted, start))._replace(
                        test=_tests(targets, starts, number, len(source.classes))
                    )
                    for number, fold in enumerate(source.folds)
                ]
                task = dataclasses.replace(
                    joined,
                    language=source.language,
                    condition=_condition(source, source),
                    classes=source.classes,
                    given_folds=folds,
                )
                yield from own_study.trials("transfer", task, functools.partial(_score, targets))


def _with_domains(config: Config, _: object) -> Config:
    if config.columns.domain is not None:
        return config
    columns = config.columns.model_copy(update={"domain": ANY_DOMAIN})
    return config.model_copy(update={"columns": columns})


def _training_languages(experiment: Experiment) -> list[str]:
    trained = [task.language for task in experiment.tasks if task.trainable]
    return select_languages(Keys.of(experiment.config).train_languages or trained, trained)


def _joined(tasks: Sequence[LabelledTask]) -> LabelledTask:
    """One task's items in all its languages and domains, so that one matrix holds them."""

    def join(tables: Iterable[Items | None]) -> Items | None:
        sentences = [sentence for table in tables if table for sentence in table.sentences]
        return Items(sentences, np.zeros(len(sentences), bool)) if sentences else None

    items, partners = join(task.items for task in tasks), join(task.partners for task in tasks)
    return dataclasses.replace(tasks[0], items=items or tasks[0].items, partners=partners)


def _target(study: Study[Any], source: LabelledTask, task: LabelledTask) -> LabelledTask:
    """`task` with a test split for each of the source's folds, in the source's class numbers."""
    names = list(dict.fromkeys([*source.classes.tolist(), *task.classes.tolist()]))
    numbers = np.array([names.index(name) for name in task.classes.tolist()], int)
    if unknown := names[len(source.classes) :]:
        if len(unknown) == len(task.classes):
            raise JaxprobeError(
                f"{task.title} has none of the labels of {source.title}, so nothing can transfer. "
                f"Spell them alike: {listed(unknown)}; and {listed(source.classes.tolist())}."
            )
        study.note(
            f"In transfer, these labels of {task.title} count as wrong under a probe from a "
            f"language or domain that lacks them: {listed(unknown)}."
        )
    own_folds = list(task.folds)
    if len(own_folds) != len(source.folds):
        # The source's first probe then takes all the test items.
        whole = Split(*task.scored[1:], lengths=own_folds[0].test.lengths)
        none = Split(whole.rows[:0], whole.labels[:0])
        first = own_folds[0] if len(own_folds) == 1 else Fold(none, none, whole)
        own_folds = [first, *[Fold(none, none, none)] * (len(source.folds) - 1)]
    folds, left_out = [], 0
    for fold, own in zip(source.folds, own_folds, strict=True):
        test = own.test
        if task is not source:
            seen = np.r_[fold.train.rows, fold.validation.rows]
            is_new = _lacks(source.bundles[seen], task.bundles[test.rows])
            is_new &= _lacks(source.contents[seen], task.contents[test.rows])
            test, left_out = task.part_of(test, is_new), left_out + int((~is_new).sum())
        if names:
            test = dataclasses.replace(test, labels=numbers[test.labels])
        folds.append(own._replace(test=test))
    if left_out:
        study.note(
            f"transfer leaves out test items that share a group or text with training items of "
            f"{source.title}. Each row's n says how many are left."
        )
    return dataclasses.replace(
        task, condition=_condition(source, task), classes=np.array(names), given_folds=folds
    )


def _lacks(known: np.ndarray, keys: np.ndarray) -> np.ndarray:
    return ~pd.Series(keys, dtype=object).isin(known).to_numpy()


def _shifted(start: int, split: Split) -> Split:
    return dataclasses.replace(split, rows=split.rows + start)


def _tests(targets: Sequence[LabelledTask], starts: np.ndarray, fold: int, classes: int) -> Split:
    """All the languages' test items, which one job then predicts together."""
    tests = [target.folds[fold].test for target in targets]
    rows = np.concatenate([test.rows + start for test, start in zip(tests, starts, strict=False)])
    labels = np.concatenate([test.labels for test in tests])
    if tests[0].lengths is not None:
        sizes = [len(test) for test in tests]
        lengths = np.concatenate([np.asarray(test.lengths) for test in tests])
        return Split(rows, labels + np.repeat(np.cumsum(sizes) - sizes, sizes), lengths=lengths)
    # The probe cannot name a class that it never saw. Such items are still scored, as wrong.
    return Split(rows, labels.clip(max=classes - 1) if classes else labels)


def _score(
    targets: Sequence[LabelledTask], trial: Trial[Any], outcomes: Sequence[Outcome]
) -> Findings:
    starts = np.zeros(len(outcomes), int)
    for target in targets:
        ends = starts + [len(fold.test) for fold in target.folds]
        parts = list(zip(outcomes, map(slice, starts, ends), strict=True))
        starts = ends
        if not len(target.scored.rows):
            continue
        key = trial.key._replace(language=target.language, condition=target.condition)
        predictions = target.pool([outcome.predictions[part] for outcome, part in parts])
        scores = None
        if len(trial.task.classes) == 2:
            scores = np.concatenate([outcome.scores[part] for outcome, part in parts])
        yield (answers := Answers(key, target, predictions, scores))
        yield from score_answers(answers)
        if len(target.classes) and len(labels := target.scored.labels[~target.overlap]):
            yield key.scored("chance", np.bincount(labels).max() / len(labels), len(labels))


def gaps(studies: Sequence[Study[Any]], folder: RunFolder) -> Iterator[Row]:
    """How far a transferred probe falls below the target's own, on the same items."""
    metrics = {task.metric for task in studies[0].tasks}
    is_centred = Keys.of(studies[0].config).centre_languages
    own, transferred = {}, []
    for row in folder.results.rows():
        if row.metric in metrics and row.analysis == "transfer":
            source, target = _places(row.language, row.condition)
            key = row.probe._replace(analysis="probe", condition=target.domain, n=row.n)
            if source == target:
                own[key] = row.value
            else:
                transferred.append((row, key))
        elif row.metric in metrics and row.analysis == "probe" and not is_centred:
            own.setdefault(row.probe._replace(n=row.n), row.value)
    for row, key in transferred:
        if key in own:
            yield row.probe.scored("transfer_gap", own[key] - row.value, row.n or 0)


def show(runs: Collection) -> Iterator[View]:
    rows = arrange.select(runs.results, analysis="transfer")
    if not len(rows):
        return
    rows = _with_places(rows)
    scores = rows[rows.metric.isin(_CHANCE)]
    chances = rows[rows.metric == "chance"].groupby(["task", "source", "target"]).value.mean()
    scores = scores.join(chances.rename("chance"), on=["task", "source", "target"])
    scores["chance"] = scores.chance.where(scores.metric == "accuracy", scores.metric.map(_CHANCE))
    best = arrange.best_layers(scores, by=("task", "source"))
    yield from _summary(best[best.source != best.target])
    for (task, metric), own in scores.groupby(["task", "metric"], sort=False):
        name = arrange.metric_name(str(metric))
        label = f"transfer {task} auroc" if metric == "auroc" else f"transfer {task}"
        abroad = own[own.source != own.target]
        # A curve's point is a mean over `language`, which here stands for the target.
        abroad = abroad.assign(language=abroad.target, panel="trained on " + abroad.source)
        subject = f"{name} on {task}, tested elsewhere than it was trained,"
        yield from arrange.layer_curves(
            runs, f"{label} by layer", subject, abroad, name, panel_by="panel", is_main=True
        )
        chosen = best[(best.task == task) & (best.metric == metric)]
        for series, part in chosen.groupby("series", sort=False):
            cells = arrange.pivot(part, "target", "source").sort_index().sort_index(axis=1)
            title = f"{name} of {series} on {task}, by where it was trained and tested"
            note = "Each column is at the layer that did best on its own validation data."
            yield Table(f"{label} {series}", title, arrange.with_index(cells, "Tested on"), note)
            if len(cells.columns) <= _MOST_LANGUAGES_DRAWN:
                scale = (
                    Scale(name, colours=DIVERGING, centre=0.5) if metric == "auroc" else Scale(name)
                )
                panel = arrange.panel(f"{series}: {task}", cells, part)
                chart = Heatmaps([panel], scale, "Trained on", "Tested on")
                yield Figure(
                    f"{label} {series}", f"{title}. {note}", chart, is_main=own.layer.nunique() == 1
                )
    subject = "The target's own probe's score minus the transferred probe's,"
    gap = rows.assign(language=rows.target)[rows.metric == "transfer_gap"]
    yield from arrange.layer_curves(runs, "transfer gap by layer", subject, gap, "Transfer gap")


def _with_places(rows: pd.DataFrame) -> pd.DataFrame:
    """Adds `source` and `target`, which name the language only if there are several."""
    pairs = list(map(_places, rows.language, rows.condition))
    has_languages = len({place.language for pair in pairs for place in pair}) > 1
    names = [
        [" ".join(place).strip() if has_languages else place.domain for place in pair]
        for pair in pairs
    ]
    rows = rows.assign(source=[pair[0] for pair in names], target=[pair[1] for pair in names])
    if any(place.domain for pair in pairs for place in pair):
        rows["places"] = "data sets"
    # These belong to a probe, and so to its rows about every target.
    probes = rows.groupby(["task", "series", "layer", "source"])
    return rows.assign(
        validation=probes.validation.transform("mean"), collapsed=probes.collapsed.transform("any")
    )


def _summary(abroad: pd.DataFrame) -> Iterator[Table]:
    """A line for each source and target, or for as many of those as fit, their means."""
    if not len(abroad):
        return
    headings = {"task": "Task", "series": "Encoder", "source": "Trained on", "layer": "Layer"}
    headings["target"] = "Tested on"
    title = "Transfer, at the layer that did best on the training side's validation data"
    for by in (list(headings), list(headings)[:4], list(headings)[:2]):
        cells = arrange.pivot(abroad, by, "metric").rename(columns=arrange.metric_name)
        if len(cells) <= _MOST_LINES_SHOWN_FIRST:
            break
    if (is_accuracy := abroad.metric == "accuracy").any():
        cells["Chance"] = abroad[is_accuracy].groupby(by).chance.mean()
    notes = (
        ["Chance is the accuracy of always giving the commonest test label."]
        if "Chance" in cells
        else []
    )
    if "target" not in by:
        notes.append("Each score is a mean over the places where the probe was not trained.")
    if "auroc" in set(abroad.metric):
        notes.append("An AUROC well under 0.5 means that the direction is inverted.")
    cells = arrange.with_index(cells, *(headings[column] for column in by))
    yield Table("transfer summary", title, cells, " ".join(notes), is_main=True)


def _method(config: Config) -> str:
    method = "Each probe was tested on the other languages or domains too, matching classes by name"
    if Keys.of(config).centre_languages:
        method += ", after subtracting each one's mean vector"
    return f"{method}."


ANALYSIS = Analysis(
    plan=plan,
    finish=gaps,
    show=show,
    method=_method,
    takes=LabelledTask,
    adjust=_with_domains,
    settings=Keys,
)
