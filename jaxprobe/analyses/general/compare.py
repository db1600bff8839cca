"""`compare`: the difference in score between two encoders on the same test items.

The unit is what could have been drawn otherwise: a sentence, a group, a language or a family.
Accuracy is averaged over the seeds first. The test asks how often flipping the signs of the units'
differences gives as large a sum, which for sentences and one seed is McNemar's exact test.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy

from jaxprobe.analyses.base import Analysis, Study
from jaxprobe.analyses.general import probe
from jaxprobe.analyses.statistics.intervals import (
    balanced_accuracy,
    difference_interval,
    resamples,
    sign_flip_test,
)
from jaxprobe.results import scores as arrange
from jaxprobe.results.collection import Collection
from jaxprobe.results.folder import RunFolder
from jaxprobe.results.tables import Row
from jaxprobe.results.views import Table
from jaxprobe.tasks.held_out.task import HeldOutTask
from jaxprobe.tasks.labelled import LabelledTask
from jaxprobe.tasks.task import Task

# A probe's test items under each of its seeds, as `Predictions.items` gives them.
Seeds = Sequence[pd.DataFrame]


class Contrast(NamedTuple):
    difference: float
    interval: tuple[float, float]
    p_value: float
    units: int


def finish(studies: Sequence[Study[Any]], folder: RunFolder) -> Iterator[Row]:
    """Every two encoders that the folder has rows of, from this command or an earlier one."""
    depths = {label: facts["depth"] for label, facts in folder.record["encoders"].items()}
    scored = {
        row.probe
        for row in folder.results.rows()
        if row.analysis == "probe" and row.metric.endswith("accuracy")
    }
    keys = [key for key in folder.predictions.probes() if key in scored]
    kinds: dict[tuple[str, str], dict[tuple[str, str], Task]] = defaultdict(dict)
    for task in studies[0].experiment.tasks:
        if task.objective == "classes":
            kinds[task.suite, task.condition][task.name, task.language] = task
        else:
            studies[0].note(f"compare skips {task.name}: it is for tasks with classes.")
    for kind, tasks in kinds.items():
        seeds: dict[Row, list[Row]] = defaultdict(list)
        for key in keys:
            if (key.suite, key.condition) == kind:
                seeds[key._replace(seed=None)].append(key)
        for first, second in itertools.combinations(sorted(depths), 2):
            contrasts = {}
            for ours, theirs in matching_probes(seeds, first, second, depths):
                task = tasks.get((ours.task, ours.language)) or next(iter(tasks.values()))
                # An earlier command's task is compared as this one's are, unless it has groups.
                if (task.name, task.language) != (ours.task, ours.language) and _has_groups(task):
                    continue
                other = f"{second}:{theirs.layer}"
                if ours.pooling != theirs.pooling:
                    other += f":{theirs.pooling}"
                    studies[0].note(
                        f"{first} and {second} share no pooling, so their comparison is also one "
                        f"of {ours.pooling} with {theirs.pooling} pooling."
                    )
                our_items, their_items = (
                    list(map(folder.predictions.items, seeds[key])) for key in (ours, theirs)
                )
                row = ours._replace(analysis="compare", metric=f"{task.metric}_difference")
                contrasts[row.under(other)] = _contrast(task, our_items, their_items)
            yield from _rows(contrasts)


def matching_probes(
    keys: Iterable[Row], first: str, second: str, depths: Mapping[str, int]
) -> Iterator[tuple[Row, Row]]:
    """The top layers are paired, and others by name. Swapping the encoders changes no pair."""
    by_task: dict[Row, dict[str, list[Row]]] = defaultdict(lambda: defaultdict(list))
    for key in keys:
        by_task[key._replace(encoder="", layer="", pooling="")][key.encoder].append(key)

    def place(key: Row) -> str:
        return "top" if key.layer == str(depths[key.encoder]) else key.layer

    for probes in by_task.values():
        pairs = [
            (ours, theirs)
            for ours, theirs in itertools.product(probes[first], probes[second])
            if place(ours) == place(theirs)
        ]
        yield from [pair for pair in pairs if pair[0].pooling == pair[1].pooling] or pairs


def _rows(contrasts: Mapping[Row, Contrast]) -> Iterator[Row]:
    p_values = [contrast.p_value for contrast in contrasts.values()]
    adjusted = scipy.stats.false_discovery_control(p_values)
    for (row, contrast), q_value in zip(contrasts.items(), adjusted, strict=True):
        yield row.scored(row.metric, contrast.difference, contrast.units).within(contrast.interval)
        yield row.scored("p_value", contrast.p_value, contrast.units)
        yield row.scored("q_value", q_value, len(contrasts))


def _has_groups(task: Task) -> bool:
    return isinstance(task, LabelledTask) and any(task.groups)


@functools.singledispatch
def _contrast(task: Task, first: Seeds, second: Seeds) -> Contrast:
    """The unit is the language."""
    return _from_differences(_differences(first, second, ["language"]).to_numpy())


@_contrast.register(LabelledTask)
def _contrast_by_bundle(task: LabelledTask, first: Seeds, second: Seeds) -> Contrast:
    """The unit is the group, or else the sentence, with all its words."""
    differences = _differences(first, second, ["text", "id"])
    texts = (sentence.text for sentence in task.items.sentences)
    bundle_of = dict(zip(texts, task.bundles, strict=True))
    units = differences.groupby([bundle_of.get(text, text) for text, _ in differences.index])
    return _from_differences((units.sum() / units.size().mean()).to_numpy())


def _differences(first: Seeds, second: Seeds, unit: list[str]) -> pd.Series:
    def scores(seeds: Seeds) -> pd.Series:
        hits = (
            items.assign(hit=items.label == items.prediction).groupby(unit).hit.mean()
            for items in seeds
        )
        return pd.concat(hits, axis=1).mean(axis=1)

    # An encoder may have skipped a sentence that the other took.
    return (scores(first) - scores(second)).dropna()


def _from_differences(differences: np.ndarray) -> Contrast:
    interval, p_value = difference_interval(differences), sign_flip_test(differences)
    return Contrast(differences.mean(), interval, p_value, len(differences))


@_contrast.register(HeldOutTask)
def _contrast_by_family(task: HeldOutTask, first: Seeds, second: Seeds) -> Contrast:
    """The test flips the signs of whole families, whose languages tend to agree."""
    feature, level = task.feature, task.level
    hits, rival_hits = (
        np.mean([items.label == items.prediction for items in seeds], 0)
        for seeds in (first, second)
    )
    shares = (hits - rival_hits) / np.bincount(feature.labels)[feature.labels]
    by_family = level.settings.resample == "families"
    units = level.atlas.families[feature.languages] if by_family else feature.languages
    return Contrast(
        float(balanced_accuracy(feature, hits - rival_hits)),
        resamples(level, feature).difference_interval(hits, rival_hits),
        sign_flip_test(np.bincount(units, shares)),
        len(hits),
    )


def show(runs: Collection) -> Iterator[Table]:
    rows = arrange.at_highest_layers(arrange.select(runs.results, analysis="compare"))
    key = ["task", "language", "series", "layer", "condition"]
    for suite, own in rows.groupby("suite", sort=False):
        differences = own[own.metric.str.endswith("_difference")].set_index(key)
        headings = {"value": "Difference", "low": "Low", "high": "High"}
        cells = differences[list(headings)].rename(columns=headings)
        cells["q"] = own[own.metric == "q_value"].set_index(key).value
        yield Table(
            f"{suite} comparisons",
            f"Differences in accuracy between encoders, with 95% intervals ({suite})",
            arrange.with_tasks(runs, cells, "Language", "Encoder", "Layer", "Minus"),
            "Minus names the other encoder and its layer, and then its pooling if that differs.",
        )


ANALYSIS = Analysis(plan=probe.plan, finish=finish, show=show)
