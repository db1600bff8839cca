"""What an intervention did: its rows in the results, and their figures and tables."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from jaxprobe.analyses.base import Findings, Trial
from jaxprobe.analyses.statistics import intervals
from jaxprobe.analyses.statistics.units import Units
from jaxprobe.probes.calculation import Arrays
from jaxprobe.results import scores as arrange
from jaxprobe.results.collection import Collection
from jaxprobe.results.tables import Row
from jaxprobe.results.views import CurvePanels, Curves, Figure, Table, View

_CONDITION = (
    r"(?P<edit>project|oblique|mirror|swap|steer \S+)"
    r"(?: (?!random$)(?P<source>\S+))?(?P<random> random)?$"
)
_MOST_TABLES_SHOWN_FIRST = 4
_READ, _EDITED, _RANDOM = "Label read from the state", "After the edit", "After random edits"


def score(
    rows: pd.DataFrame,
    layers: Sequence[int],
    conditions: Sequence[str],
    trial: Trial[Any],
    outcomes: Sequence[Arrays],
) -> Findings:
    read, before, after = (
        np.concatenate([outcome[name] for outcome in outcomes], -1)
        for name in ("read", "before", "after")
    )
    tests, are_pairs = rows.drop_duplicates("test"), len(rows.scored.iloc[0]) == 2
    for layer, hits, by_edit in zip(layers, read, after, strict=True):
        reading = intervals.accuracy_interval(hits, Units(rows.unit.to_numpy()))
        for condition, draws in zip(conditions, by_edit, strict=True):
            key, kept = trial.key._replace(layer=str(layer)).under(condition), ~np.isnan(draws[0])
            yield key.scored("read_accuracy", hits.mean(), len(hits)).within(reading)
            if not kept.any():
                continue
            if (units := Units(tests.unit.to_numpy()[kept])).are_few:
                yield key.scored("too_small", True, len(units))
            old = before[kept]
            for own, new in ((key, draws[:1, kept]), (key.under("random"), draws[1:, kept])):
                yield from _change(own, "margin" if are_pairs else "loss", old, new.mean(0), units)
                if are_pairs:
                    yield from _change(own, "accuracy", 1.0 * (old > 0), (new > 0).mean(0), units)


def _change(key: Row, metric: str, old: np.ndarray, new: np.ndarray, units: Units) -> Iterator[Row]:
    is_share = metric == "accuracy"
    level = intervals.accuracy_interval if is_share else intervals.mean_interval
    paired = intervals.difference_interval if is_share else intervals.mean_interval
    for suffix, values, interval in (
        ("", new, level),
        ("_before", old, level),
        ("_change", new - old, paired),
    ):
        yield key.scored(metric + suffix, values.mean(), len(values)).within(
            interval(values, units)
        )


def show(runs: Collection) -> Iterator[View]:
    rows = arrange.select(runs.results, analysis="intervene")
    if not len(rows):
        return
    rows = rows.join(rows.condition.str.extract(_CONDITION))
    rows = rows.assign(source=rows.source.fillna(rows.language), place=rows.layer.astype(int))
    tables = []
    for (task, encoder), own in rows.groupby(["task", "encoder"], sort=False):
        metric = "accuracy" if "accuracy" in set(own.metric) else "loss"
        own = _with_titles(own)
        panels: dict[str, Any] = {}
        for (edit, title), part in own.groupby(["edit", "title"], sort=False):
            panels |= _panels(f"{edit}{title}", part, metric)
        measure = (
            "how often the model prefers the good sentence" if metric == "accuracy" else "the loss"
        )
        caption = (
            f"What can be read beside what is used, for {encoder} on {task}: how often the label "
            f"can be read at a layer, and {measure} after an edit there. A band is a 95% interval."
        )
        yield Figure(f"intervene {task} {encoder}", caption, CurvePanels(panels), is_main=True)
        for title, part in own.groupby("title", sort=False):
            tables.append(_table(f"{encoder} on {task}{title!s}", part, metric))
    yield from (own._replace(is_main=n < _MOST_TABLES_SHOWN_FIRST) for n, own in enumerate(tables))


def _with_titles(rows: pd.DataFrame) -> pd.DataFrame:
    """Of many languages, only the means at home and abroad are shown."""
    is_home = rows.source == rows.language
    titles = (" in " + rows.language).where(
        is_home, " from " + rows.source + " in " + rows.language
    )
    if titles.nunique() > arrange.MOST_PANELS:
        titles = is_home.map({True: ", mean within languages", False: ", mean across languages"})
    return rows.assign(title="" if is_home.all() and titles.nunique() == 1 else titles)


def _lines(rows: pd.DataFrame, metric: str) -> dict[str, pd.DataFrame]:
    chosen = {
        _READ: rows.metric == "read_accuracy",
        _EDITED: (rows.metric == metric) & rows.random.isna(),
        _RANDOM: (rows.metric == metric) & rows.random.notna(),
    }
    return {name: arrange.curve(rows[own], "place") for name, own in chosen.items() if own.any()}


def _panels(title: str, rows: pd.DataFrame, metric: str) -> dict[str, Curves]:
    if metric == "accuracy":
        level = rows.value[rows.metric == "accuracy_before"].mean()
        return {title: Curves(_lines(rows, metric), {"Unedited": level}, "Layer", "Accuracy")}
    # Sentences differ in loss far more than an edit changes it, so only the change shows.
    lines = _lines(rows, "loss_change")
    return {
        f"Read, for {title}": Curves({_READ: lines.pop(_READ)}, {}, "Layer", "Accuracy"),
        f"Rise in loss per piece under {title}": Curves(lines, {"Unedited": 0}, "Layer", ""),
    }


def _table(subject: str, rows: pd.DataFrame, metric: str) -> Table:
    names = rows.edit + rows.random.fillna("")
    names = names.mask(rows.metric == "read_accuracy", "Read")
    shown = rows.assign(series=names)[rows.metric.isin(["read_accuracy", metric])]
    cells = arrange.in_layer_order(arrange.pivot(shown, "layer"))
    before = rows[rows.metric == f"{metric}_before"].groupby("edit").value.mean()
    levels = " or ".join(dict.fromkeys(f"{level:.3f}" for level in before))
    note = f"Unedited, it is {levels}. Read is how often the label can be read from the state."
    if len(small := rows[rows.metric == "too_small"]):
        note += f" The test rows have only {small.n.min()} independent words or groups."
    title = f"{arrange.metric_name(metric)} after an edit at each layer: {subject}"
    return Table(f"intervene {subject}", title, arrange.with_index(cells, "Layer"), note)
