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

from jaxprobe.analyses.base import Analysis, Study
from jaxprobe.analyses.general import probe
from jaxprobe.analyses.statistics.intervals import difference_interval, sign_flip_test
from jaxprobe.analyses.statistics.units import Units
from jaxprobe.results import scores as arrange
from jaxprobe.results.collection import Collection
from jaxprobe.results.folder import RunFolder
from jaxprobe.results.tables import Row
from jaxprobe.results.views import Dots, Figure, Table, View
from jaxprobe.tasks.labelled import LabelledTask
from jaxprobe.tasks.paired import PairedTask
from jaxprobe.tasks.task import ALL, Task

# A probe's test items under each of its seeds: `Predictions.answers` for a labelled task, and
# otherwise `Predictions.items`.
Seeds = Sequence[pd.DataFrame]
_MOST_LINES_SHOWN_FIRST = 20
_MOST_ROWS_DRAWN = 60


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
                # An earlier command's task is of the same kind as this one's.
                task = tasks.get((ours.task, ours.language)) or next(iter(tasks.values()))
                is_labelled = isinstance(task, LabelledTask)
                read = folder.predictions.answers if is_labelled else folder.predictions.items
                sides = [list(map(read, seeds[key])) for key in (ours, theirs)]
                if is_labelled:
                    is_known = any("unit" in side[0] for side in sides)
                else:
                    is_known = isinstance(task, PairedTask) or task.name == ours.task
                if not is_known:
                    studies[0].note(
                        f"To compare {first} and {second} on {ours.task}, run that task again "
                        "with one of them. Its stored probes are reused."
                    )
                    continue
                other = f"{second}:{theirs.layer}"
                if ours.pooling != theirs.pooling:
                    other += f":{theirs.pooling}"
                    studies[0].note(
                        f"{first} and {second} share no pooling, so their comparison is also one "
                        f"of {ours.pooling} with {theirs.pooling} pooling."
                    )
                row = ours._replace(analysis="compare", metric=f"{task.metric}_difference")
                contrasts[row.under(other)] = contrast_for(task, *sides)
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


def benjamini_hochberg(p_values: np.ndarray) -> np.ndarray:
    order = np.argsort(p_values)[::-1]
    adjusted = np.empty(len(order))
    adjusted[order] = np.minimum.accumulate(p_values[order] / np.linspace(1, 0, len(order), False))
    return adjusted


def _rows(contrasts: Mapping[Row, Contrast]) -> Iterator[Row]:
    adjusted = benjamini_hochberg(np.array([contrast.p_value for contrast in contrasts.values()]))
    for (row, contrast), q_value in zip(contrasts.items(), adjusted, strict=True):
        yield row.scored(row.metric, contrast.difference, contrast.units).within(contrast.interval)
        yield row.scored("p_value", contrast.p_value, contrast.units)
        yield row.scored("q_value", q_value, len(contrasts))
        if contrast.units < Units.ENOUGH:
            yield row.scored("too_small", True, contrast.units)


@functools.singledispatch
def contrast_for(task: Task, first: Seeds, second: Seeds) -> Contrast:
    """Each kind of task registers its own. By default the unit is the language, as a whole."""
    ours, theirs = (_hits(seeds).groupby(seeds[0].language).mean() for seeds in (first, second))
    differences = (ours - theirs).dropna()
    return _contrast(differences.to_numpy(), Units(differences.index.to_numpy()))


@contrast_for.register(LabelledTask)
def _contrast_by_unit(task: LabelledTask, first: Seeds, second: Seeds) -> Contrast:
    """On the items that both encoders took, and that training lacks."""
    ours, theirs = (
        seeds[0].assign(hit=_hits(seeds), turn=seeds[0].groupby("id").cumcount())
        for seeds in (first, second)
    )
    items = ours.merge(theirs, on=["id", "turn"], suffixes=("", "_theirs"))
    items = items[~items.overlap]
    units = Units(items.unit.to_numpy(), is_cross_validated=bool(items.fold.any()))
    return _contrast((items.hit - items.hit_theirs).to_numpy(), units)


def _hits(seeds: Seeds) -> pd.Series:
    return pd.Series(np.mean([items.label == items.prediction for items in seeds], 0))


def _contrast(differences: np.ndarray, units: Units) -> Contrast:
    p_value = sign_flip_test(units.sums(differences), units.inflation)
    return Contrast(
        differences.mean(), difference_interval(differences, units), p_value, len(units)
    )


def show(runs: Collection) -> Iterator[View]:
    rows = arrange.at_highest_layers(arrange.select(runs.results, analysis="compare"))
    key = ["task", "language", "series", "layer", "condition"]
    for suite, own in rows.groupby("suite", sort=False):
        differences = own[own.metric.str.endswith("_difference")].set_index(key)
        differences["q"] = own[own.metric == "q_value"].set_index(key).value
        lines = differences.reset_index()
        lines["title"] = lines.task.where(lines.language == ALL, lines.task + " " + lines.language)
        lines["pair"] = lines.series + ":" + lines.layer + " minus " + lines.condition
        title = f"Differences in accuracy between encoders, with 95% intervals ({suite})"
        note = "An encoder's layer follows its name. q is the p-value, corrected for many tests."
        headings = {"title": "Task", "pair": "Encoders", "value": "Difference"}
        headings |= {"low": "Low", "high": "High", "q": "q"}
        cells = lines[list(headings)].rename(columns=headings)
        is_short = len(cells) <= _MOST_LINES_SHOWN_FIRST
        if not is_short:
            pairs = lines.assign(ahead=lines.value > 0, behind=lines.value < 0)
            pairs.loc[pairs.q > 0.05, ["ahead", "behind"]] = False
            counts = pairs.groupby("pair", sort=False).agg(
                Tasks=("value", "size"),
                Mean=("value", "mean"),
                Ahead=("ahead", "sum"),
                Behind=("behind", "sum"),
            )
            yield Table(
                f"{suite} comparisons summary",
                f"Differences in accuracy between encoders, over tasks ({suite})",
                arrange.with_index(counts, "Encoders"),
                "Ahead and Behind count the tasks whose difference has q ≤ 0.05.",
                is_main=True,
            )
        yield Table(f"{suite} comparisons", title, cells, note, is_main=is_short)
        drawn = list(lines.title.unique())[:_MOST_ROWS_DRAWN]
        if len(drawn) < lines.title.nunique():
            title += f", for the first {len(drawn)} tasks"
        series = {
            str(pair): part.set_index("title")[["value", "low", "high"]]
            for pair, part in lines[lines.title.isin(drawn)].groupby("pair", sort=False)
        }
        chart = Dots(series, drawn, "Difference in accuracy")
        yield Figure(f"{suite} differences", f"{title}.", chart, is_main=True)


ANALYSIS = Analysis(plan=probe.plan, finish=finish, show=show)
