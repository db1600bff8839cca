"""A table for each analysis that the runs have."""

from collections.abc import Iterator

import pandas as pd

from jaxprobe.analyses.study import SOLVED
from jaxprobe.report import scores as arrange
from jaxprobe.report.collection import Collection
from jaxprobe.report.published import beside_published, published
from jaxprobe.report.tables.table import Table

# By analysis and metric.
_BY_TASK = {
    ("scalar_mix", None): "the scalar mix",
    ("questions", None): "questions alone",
    ("unseen", None): "Ukrainian, Polish and Marathi alone",
    ("unseen", "accuracy"): "Ukrainian, Polish and Marathi alone",
    ("shuffled", None): "shuffled vectors",
    ("leace", None): "vectors after LEACE",
    ("mdl", "compression"): "the online code",
    ("self_neutralise", "accuracy_before"): "vectors before self-neutralising",
    ("self_neutralise", "accuracy"): "vectors after self-neutralising",
}
_CHANGES = {
    "same_value_change": "Same value",
    "same_value_change_with_self": "Same value, itself included",
    "different_value_change": "Different value",
}
_SWAP = {
    "still_solved": "Still solved",
    "unanswerable": "Unanswerable",
    "still_solved_accuracy": "Accuracy on those solved",
}


def tables(runs: Collection) -> Iterator[Table]:
    for design, scores in arrange.headline_scores(runs.results).items():
        metric = arrange.METRIC_NAMES[scores.metric.iloc[0]]
        yield Table(
            f"{design} scores",
            f"{metric} by task ({design})",
            _by_task(runs, arrange.main_readouts(design, scores)),
        )
        layered = arrange.shared_cells(scores[scores.layer != ""])
        if layered.layer.nunique() > 1:
            means = arrange.means(layered, "layer", "series").reset_index()
            cells = arrange.in_layer_order(arrange.pivot(means, "layer"))
            title = f"{metric} by layer ({design}): mean over {arrange.cell_count(layered)} tasks"
            yield Table(f"{design} by layer", title, _with_index(cells, "Layer"))
    yield from _other_analyses(runs)
    yield from _cross_neutralising(runs)
    yield from _partner_swap(runs)
    yield from _comparisons(runs)
    if len(grid := runs.label_grid):
        yield Table("typology labels", "Each language's value", _with_tasks(runs, grid))


def _with_index(cells: pd.DataFrame, *headings: str) -> pd.DataFrame:
    return cells.rename_axis(list(headings)).reset_index(allow_duplicates=True)


def _with_tasks(runs: Collection, cells: pd.DataFrame, *further: str) -> pd.DataFrame:
    """The index starts with tasks, whose names follow them where any are known."""
    known = runs.feature_names
    names = [known.get(task, "") for task in cells.index.get_level_values(0)]
    cells = _with_index(cells, "Task", *further)
    if any(names):
        cells.insert(1, "Feature", names, allow_duplicates=True)
    return cells


def _by_task(runs: Collection, scores: pd.DataFrame) -> pd.DataFrame:
    if (scores.suite == "typology").all():
        return _with_tasks(runs, arrange.by_task(beside_published(runs, scores)))
    cells = arrange.pivot(scores, ["task", "language"]).sort_index()
    cells = cells.loc[arrange.by_task(scores).index]
    cells.insert(0, "n", scores.groupby(["task", "language"]).n.min(), allow_duplicates=True)
    return _with_index(cells, "Task", "Language")


def _other_analyses(runs: Collection) -> Iterator[Table]:
    for suite, usual in (("typology", "macro_f1"), ("sentence", "accuracy")):
        for (analysis, own), subject in _BY_TASK.items():
            metric = own or usual
            wanted = {"suite": suite, "analysis": analysis, "metric": metric, "condition": ""}
            wanted |= {"language": "all"} if suite == "typology" else {}
            if len(scores := arrange.select(runs.results, **wanted)):
                name = arrange.METRIC_NAMES.get(metric.removesuffix("_before"), metric.capitalize())
                cells = _by_task(runs, arrange.highest_layers(scores))
                yield Table(f"{suite} {analysis} {metric}", f"{name} on {subject} ({suite})", cells)


def _cross_neutralising(runs: Collection) -> Iterator[Table]:
    changes = arrange.select(runs.results, analysis="cross_neutralise", language="all")
    top = arrange.highest_layers(arrange.without_weak_centroids(arrange.at_highest_layers(changes)))
    for series, own in top[top.metric.isin(_CHANGES)].groupby("series", sort=False):
        own = own.assign(series=own.metric.map(_CHANGES))
        theirs = own.assign(series=own.series + ", published", value=published(runs, own))
        cells = arrange.pivot(pd.concat([own, theirs]), ["task", "condition"])
        yield Table(
            f"typology cross neutralising {series}",
            f"Change in accuracy under cross-neutralising: {series}",
            _with_tasks(
                runs, cells[sorted(cells, key=lambda c: str(c).startswith("D"))], "Subtracted"
            ),
            f"Centroids of languages that scored under {SOLVED:.0%} beforehand are left out.",
        )


def _partner_swap(runs: Collection) -> Iterator[Table]:
    scores = arrange.select(runs.results, analysis="partner_swap", task="all")
    if len(scores := scores[scores.metric.isin(_SWAP)]):
        cells = arrange.pivot(scores, ["series", "language"], "metric").rename(columns=_SWAP)
        yield Table(
            "typology partner swap",
            "With German in place of the partner, as shares of the tasks solved before",
            _with_index(cells, "Encoder", "Language"),
        )


def _comparisons(runs: Collection) -> Iterator[Table]:
    rows = arrange.at_highest_layers(arrange.select(runs.results, analysis="compare"))
    key = ["task", "language", "series", "layer", "condition"]
    for suite, own in rows.groupby("suite", sort=False):
        differences = own[own.metric.str.endswith("_difference")].set_index(key)
        cells = differences[["value", "low", "high"]].set_axis(
            ["Difference", "Low", "High"], axis=1
        )
        cells["q"] = own[own.metric == "q_value"].set_index(key).value
        yield Table(
            f"{suite} comparisons",
            f"Differences in accuracy between encoders, with 95% intervals ({suite})",
            _with_tasks(runs, cells, "Language", "Encoder", "Layer", "Minus"),
        )
