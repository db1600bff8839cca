"""Minimal pairs as a task. For a probe, it is telling the good sentences from the bad."""

import dataclasses
import itertools
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jaxprobe.config.loading import changed_keys
from jaxprobe.config.settings import Config
from jaxprobe.data.io import hub
from jaxprobe.data.io.values import lookalikes
from jaxprobe.data.languages import select_languages
from jaxprobe.data.sameness import same_group
from jaxprobe.data.task_files.examples import Example, FoundTask, TaskData
from jaxprobe.data.task_files.labels import tidy_labels
from jaxprobe.data.task_files.pairs import Pair, read_pairs
from jaxprobe.errors import JaxprobeError, unknown
from jaxprobe.system.hashing import digest, text_digest
from jaxprobe.tasks.items import Items
from jaxprobe.tasks.labelled import LabelledTask
from jaxprobe.tasks.sources import labelled
from jaxprobe.tasks.sources.base import (
    Data,
    Description,
    Experiment,
    Headline,
    listed,
    short_name,
    size_range,
)
from jaxprobe.tasks.sources.from_examples import make_folds, make_task
from jaxprobe.tasks.sources.splitting import count_bundles, join_groups

SUITE = "minimal_pairs"
_FEWEST_BUNDLES = 3
# Under these alone a task has no training split, so that no baseline is trained for nothing.
_WITHOUT_PROBES = {"preference", "intervene", "lens"}


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class PairTask(LabelledTask):
    """Both sentences of a pair are items, and are always in one split."""

    # All of them, whatever the splits and the encoder.
    pairs: Sequence[Pair]


def load(config: Config, extra_languages: Sequence[str] = ()) -> Experiment:
    found, notices = _read(config)
    known = dict.fromkeys(key.task for key in found)
    for name in set(config.tasks or ()) - known.keys():
        raise unknown("task", name, known)
    codes = [key.language for key in found]
    languages = select_languages(config.languages or codes, codes)
    keys = [
        key for key in found if key.task in (config.tasks or known) and key.language in languages
    ]
    if not keys:
        raise JaxprobeError(f"{config.task_data} has none of these tasks in these languages.")
    tasks: list[PairTask] = []
    for name, own in itertools.groupby(keys, lambda key: key.task):
        by_language = {key.language: _sampled(found[key], config) for key in own}
        notices += _tidy_labels(name, list(by_language.values()), config)
        tasks += _tasks(name, by_language, config)

    doubts = {
        "No probe is trained, for lack of training pairs": [
            task.title for task in tasks if not task.trainable and _has_probes(config)
        ],
        "Labels that look alike, and are kept apart": lookalikes(
            pair.label for task in tasks for pair in task.pairs
        ),
        "Pairs of two equal sentences, of which neither can score higher": [
            f"{task.title} ({count:,})"
            for task in tasks
            if (count := sum(pair.good == pair.bad for pair in task.pairs))
        ],
    }
    notices += [f"{doubt}: {listed(titles)}." for doubt, titles in doubts.items() if titles]
    counts = {
        task.title: {"pairs": len(task.pairs), "fingerprint": digest(task.pairs)} for task in tasks
    }
    items = Items.of(sentence for task in tasks for sentence in task.items.sentences)
    outline = f"{sum(len(task.pairs) for task in tasks):,} minimal pairs of {listed(list(counts))}"
    return Experiment(config, items, tasks, {"tasks": counts}, notices, outline)


def _read(config: Config) -> tuple[dict[Any, list[Pair]], list[str]]:
    given, columns = config.task_data, config.columns.model_dump(exclude_none=True)
    if not given:
        raise JaxprobeError(
            "Minimal pairs need --task_data: a table with good and bad columns, or a folder of "
            "BLiMP, CLAMS or MultiBLiMP."
        )
    if not given.startswith(labelled.TABLE_PREFIX):
        path = hub.fetch_dataset(given)[0] if given.startswith(hub.PREFIX) else Path(given)
        return read_pairs(path.expanduser(), columns)
    if (name := given.removeprefix(labelled.TABLE_PREFIX)) not in labelled.TABLES.all():
        raise unknown("task source", name, labelled.TABLES.all())
    return read_pairs(labelled.TABLES.all()[name](), columns, name)


def _sampled(pairs: Sequence[Pair], config: Config) -> list[Pair]:
    """A group's pairs are drawn together. A larger draw extends a smaller."""
    pairs = [pair._replace(group=same_group(pair.group)) for pair in pairs]
    ranks = [text_digest(str(config.sample_seed), pair.group or pair.good) for pair in pairs]
    kept: list[int] = []
    for split in {pair.split for pair in pairs}:
        own = [number for number, pair in enumerate(pairs) if pair.split == split]
        size = config.eval_sentences if split in ("validation", "test") else config.sentences
        kept += sorted(own, key=ranks.__getitem__)[:size]
    return [pairs[number] for number in sorted(kept)]


def _tidy_labels(name: str, parts: Sequence[list[Pair]], config: Config) -> list[str]:
    """As any table's are. A pair that has none is kept."""
    places = [(pairs, number) for pairs in parts for number in range(len(pairs))]
    data = TaskData()
    for place, (pairs, number) in enumerate(places):
        data.add(None, str(place), pairs[number].label)
    if data.unsplit:
        tidy_labels([data], name, "classes", config.missing_labels)
    labels = {int(example.text): example.label for example in data.unsplit}
    for place, (pairs, number) in enumerate(places):
        pairs[number] = pairs[number]._replace(label=labels.get(place, ""))
    return data.notices


def _has_probes(config: Config) -> bool:
    return not _WITHOUT_PROBES.issuperset(config.analyses)


def _tasks(name: str, by_language: dict[str, list[Pair]], config: Config) -> list[PairTask]:
    parts = {language: TaskData(keeps_test=True) for language in by_language}
    for language, pairs in by_language.items():
        for pair in pairs:
            group = pair.group or f"{language} {pair.good}"
            parts[language].append(pair.split, Example(pair.good, "good", group=group))
            parts[language].append(pair.split, Example(pair.bad, "bad", group=group))
    join_groups(list(parts.values()))
    # A further draw of sentences would part the pairs.
    sizes = {"sentences": sys.maxsize, "eval_sentences": None}
    whole = config.model_copy(
        update=sizes | {"cross_validate_below": 2 * config.cross_validate_below}
    )
    tasks = []
    for language, data in parts.items():
        source = FoundTask(name, language, Path(config.task_data or ""), TaskData)
        folds: Sequence[Any] = [TaskData().splits | {"test": list(itertools.chain(*data.parts))}]
        training = data.unsplit or data.splits["train"]
        if _has_probes(config) and count_bundles(training) >= _FEWEST_BUNDLES:
            # Training rows that have no test rows beside them are divided up.
            folds, _ = make_folds(whole.model_copy(update={"resplit": True}), source, data, False)
        fields: dict[str, Any] = {
            "suite": SUITE,
            "has_given_splits": not data.unsplit,
            "pairs": by_language[language],
        }
        tasks.append(PairTask(**vars(make_task(source, folds, "classes")) | fields))
    return tasks


def _describe(config: Config, data: Data) -> Description:
    sizes = [facts["pairs"] for facts in data["tasks"].values()]
    outline = f"{size_range(sizes)} minimal pairs from {short_name(config.task_data)}"
    if len(sizes) > 1:
        outline += f", in each of {len(sizes)} sets"
    method = "Probes told good sentences from bad ones, and each pair stayed in one split."
    return Description(outline, method if _has_probes(config) else "", "", [config.task_data or ""])


SOURCE = labelled.FILES._replace(
    task_type=PairTask,
    load=load,
    keys=sorted(set(labelled.FILES.keys) - {"objective", "resplit"}),
    example_config=SUITE,
    changes=lambda before, now: changed_keys(before, now, ["scoring", "cross_validate_below"]),
    headlines=[Headline("good or bad", SUITE, "accuracy", by_language=True)],
    describe=_describe,
    claim=lambda config: {"tasks": config.tasks or (), "languages": config.languages or ()},
)
