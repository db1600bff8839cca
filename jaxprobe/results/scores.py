"""Picking scores out of the results, and arranging them for a table or a figure."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
import scipy

from jaxprobe.data.task_files.examples import TASK_FILES
from jaxprobe.results.collection import MEANINGLESS_FIRST, Collection
from jaxprobe.results.published import beside_published
from jaxprobe.results.views import CurvePanels, Curves, Figure, Panel, Table
from jaxprobe.tasks.sources.base import Headline
from jaxprobe.tasks.sources.registry import SOURCES
from jaxprobe.tasks.task import ALL
from jaxprobe.tasks.typology import paper_features

_FEWEST_TASKS_FOR_AN_INTERVAL = 5
# With more, a figure shows their mean.
_MOST_PANELS = 10
_METRIC_NAMES = {
    "macro_f1": "Macro-F1",
    "r2": "R²",
    "uuas": "UUAS",
    "auroc": "AUROC",
    "cka": "Linear CKA",
    "accuracy_centred": "Centred accuracy",
}


def metric_name(metric: str) -> str:
    return _METRIC_NAMES.get(metric, metric.replace("_", " ").capitalize())


def select(results: pd.DataFrame, **wanted: str) -> pd.DataFrame:
    """The rows with these cells, with their `series`."""
    for column, cell in wanted.items():
        results = results[results[column] == cell]
    return with_series(results)


def headline_scores(
    results: pd.DataFrame, analysis: str = "", metric: str = ""
) -> Iterator[tuple[Headline, pd.DataFrame]]:
    """Each headline that an analysis has rows for, with them. `metric` replaces its own."""
    headlines = (headline for source in SOURCES.values() for headline in source.headlines)
    for headline in dict.fromkeys(headlines):
        wanted = metric or headline.metric
        rows = results[results.metric == wanted]
        rows = rows[
            (rows.suite == headline.suite) & (rows.analysis == (analysis or headline.analysis))
        ]
        rows = rows[(rows.language != ALL) == headline.by_language]
        rows = rows[(rows.condition != "") == ("{condition}" in headline.name)]
        for condition, scores in rows.groupby("condition", sort=False):
            name = headline.name.format(condition=condition)
            yield headline._replace(name=name, metric=wanted), with_series(scores)


def with_series(scores: pd.DataFrame) -> pd.DataFrame:
    """Adds `series`: the encoder, with its pooling and head if it has more than one, and site."""
    names = scores.encoder.astype(str)
    always = {"site": scores.site != "residual", "pooling": scores.pooling == MEANINGLESS_FIRST}
    for column in ("site", "pooling", "head"):
        varies = scores.groupby("encoder")[column].transform("nunique") > 1
        is_shown = varies | always.get(column, False)
        names = names.where(~is_shown, names + " " + scores[column].astype(str))
    return scores.assign(series=names)


def at_highest_layers(scores: pd.DataFrame) -> pd.DataFrame:
    depth = pd.to_numeric(scores.layer, errors="coerce").fillna(-1)
    return scores[depth == depth.groupby(scores.series).transform("max")]


def naming_layers(scores: pd.DataFrame, separator: str = ", ") -> pd.DataFrame:
    """Adds the layer to each series' name. The baselines, which have none, come last."""
    layers = scores.layer.astype(str)
    names = scores.series.where(layers == "", scores.series + f"{separator}layer " + layers)
    return scores.assign(series=names).sort_values(
        "layer", key=lambda layers: layers == "", kind="stable"
    )


def highest_layers(scores: pd.DataFrame, separator: str = ", ") -> pd.DataFrame:
    return naming_layers(at_highest_layers(scores), separator)


def best_layers(scores: pd.DataFrame, by: Sequence[str] = ("task", "language")) -> pd.DataFrame:
    """Each series at the layer that did best on validation data, for each value of `by`.

    Where some layer has no validation score, it is at its highest. `is_best` says which.
    """
    groups = ["series", *by]
    layers = scores.groupby([*groups, "layer"], sort=False).validation
    layers = layers.mean().where(layers.count() == layers.size()).reset_index()
    layers["is_best"] = (
        layers.validation.notna().groupby([layers[key] for key in groups]).transform("all")
    )
    layers["depth"] = pd.to_numeric(layers.layer, errors="coerce").fillna(-1)
    layers["rank"] = layers.validation.where(layers.is_best, layers.depth)
    chosen = layers.sort_values(["rank", "depth"]).drop_duplicates(groups, keep="last")
    return scores.merge(chosen[[*groups, "layer", "is_best"]])


def main_layers(headline: Headline, scores: pd.DataFrame) -> pd.DataFrame:
    """Each series at the headline's main layer, or else at its highest."""
    is_main = (scores.layer == headline.main_layer) & (scores.layer != "")
    has_main = is_main.groupby(scores.series).transform("any")
    is_highest = scores.index.isin(at_highest_layers(scores).index)
    return naming_layers(scores[is_main | (~has_main & is_highest)])


def pivot(
    scores: pd.DataFrame, index: str | list[str], columns: str = "series", values: str = "value"
) -> pd.DataFrame:
    """Seeds are averaged. Rows and columns come in the order in which they first occur."""
    table = scores.pivot_table(index=index, columns=columns, values=values, sort=False)
    return table[[column for column in scores[columns].unique() if column in table]]


def by_task(scores: pd.DataFrame, columns: str = "series") -> pd.DataFrame:
    """A row for each task, in the order of the papers if they have them all."""
    table = pivot(scores, "task", columns)
    in_papers = [task for task in (*paper_features(), *TASK_FILES) if task in table.index]
    return table.loc[in_papers] if len(in_papers) == len(table) else table


def by_task_and_layer(scores: pd.DataFrame) -> pd.DataFrame:
    return in_layer_order(by_task(scores, "layer").T).T


def in_layer_order(by_layer: pd.DataFrame) -> pd.DataFrame:
    numbers = pd.to_numeric(by_layer.index.to_series(), errors="coerce")
    return by_layer.loc[numbers.sort_values().index]


def means_by_layer(scores: pd.DataFrame) -> pd.DataFrame:
    """A table's cells: a line for each layer, and a column for each series."""
    cells = pivot(means(scores, "layer", "series").reset_index(), "layer")
    return with_index(in_layer_order(cells), "Layer")


def shared_cells(scores: pd.DataFrame) -> pd.DataFrame:
    """The tasks and languages that every series has at every layer: only their means compare."""
    readouts = scores.groupby(["series", "layer"]).ngroup()
    having = readouts.groupby([scores.task, scores.language]).transform("nunique")
    return scores[having == readouts.nunique()]


def means(scores: pd.DataFrame, *by: str) -> pd.Series:
    """Over seeds first, and then over tasks and languages."""
    cells = scores.groupby([*by, "task", "language"], sort=False).value.mean()
    return cells.groupby(level=list(by), sort=False).mean()


def cell_count(scores: pd.DataFrame) -> int:
    return len(scores[["task", "language"]].drop_duplicates())


def panel(title: str, values: pd.DataFrame, scores: pd.DataFrame) -> Panel:
    """`values` is a pivot of `scores`, whose collapsed probes are marked."""
    if not (flagged := scores[scores.collapsed]).size:
        return Panel(title, values)
    cells = pivot(flagged, str(values.index.name), str(values.columns.name))
    return Panel(title, values, collapsed=cells.reindex_like(values).notna())


def curve(scores: pd.DataFrame, across: str) -> pd.DataFrame:
    """The mean at each place, with a 95% interval.

    That is the mean of the tasks' own bounds, which holds even if their errors go together. For a
    metric without them, it is Student's interval over the tasks, if there are enough of them.
    """
    cells = scores.groupby([across, "task", "language"], sort=False)
    places = cells[["value", "low", "high", "collapsed"]].mean().groupby(level=across, sort=False)
    line = places.mean()
    if scores.low.isna().any():
        radius = places.value.sem() * scipy.stats.t.ppf(0.975, np.maximum(places.size() - 1, 1))
        radius = radius.where(places.size() >= _FEWEST_TASKS_FOR_AN_INTERVAL)
        line = line.assign(low=line.value - radius, high=line.value + radius)
    return line.assign(collapsed=line.collapsed > 0)


def baseline_levels(scores: pd.DataFrame) -> dict[str, float]:
    """With the mean of the column `chance`, if the scores have one."""
    levels = {str(name): mean for name, mean in means(scores[scores.layer == ""], "series").items()}
    if "chance" in scores and scores.chance.notna().any():
        levels["Chance"] = scores.chance.mean()
    return levels


def layer_curves(
    runs: Collection,
    name: str,
    subject: str,
    scores: pd.DataFrame,
    up: str,
    *,
    panel_by: str = "task",
    is_main: bool = False,
) -> Iterator[Figure]:
    """A line for each series, and a panel for each value of the column `panel_by`.

    Encoders of different depths share the axis by relative depth.
    """
    scores = scores[scores.layer.str.fullmatch(r"\d*")]
    layered = scores[scores.layer != ""]
    if not (layered.groupby("series").layer.nunique() > 1).any():
        return
    depths = layered.encoder.map({name: facts["depth"] for name, facts in runs.encoders.items()})
    places, across = layered.layer.astype(int), "Layer"
    if depths.nunique() > 1:
        places, across = places / depths.clip(lower=1), "Relative depth (layer ÷ top layer)"
    groups = list(scores.groupby(panel_by, sort=False))
    if len(groups) > _MOST_PANELS:
        groups = [("", scores)]
    panels = {}
    for title, group in groups:
        own = shared_cells(group)
        lines = own[own.layer != ""].assign(place=places).groupby("series", sort=False)
        if curves := {str(series): curve(line, "place") for series, line in lines}:
            heading = ", ".join(filter(None, [str(title), mean_of(own)]))
            panels[heading] = Curves(curves, baseline_levels(own), across, up)
    if not panels:
        return
    caption = f"{subject} by layer. A band is a 95% interval, and layer 0 is the embedding output."
    if len(layered) < len(scores):
        caption += " Grey lines are baselines that use no encoder."
    yield Figure(name, caption, CurvePanels(panels), is_main)


def mean_of(scores: pd.DataFrame) -> str:
    """What a mean of these scores is over, if it is over anything but seeds."""
    counts = {"tasks": scores.task.nunique(), "languages": scores.language.nunique()}
    several = [f"{count} {things}" for things, count in counts.items() if count > 1]
    return f"mean of {' in '.join(several)}" if several else ""


def with_index(cells: pd.DataFrame, *headings: str) -> pd.DataFrame:
    return cells.rename_axis(list(headings)).reset_index(allow_duplicates=True)


def with_tasks(runs: Collection, cells: pd.DataFrame, *further: str) -> pd.DataFrame:
    """The index starts with tasks, whose names follow them where any are known."""
    names = [runs.feature_names.get(task, "") for task in cells.index.get_level_values(0)]
    cells = with_index(cells, "Task", *further)
    if any(names):
        cells.insert(1, "Feature", names, allow_duplicates=True)
    return cells


def task_cells(runs: Collection, headline: Headline, scores: pd.DataFrame) -> pd.DataFrame:
    """A line for each task, and a column for each series."""
    if not headline.by_language:
        return with_tasks(runs, by_task(beside_published(runs, scores)))
    cells = pivot(scores, ["task", "language"]).sort_index().loc[by_task(scores).index]
    cells.insert(0, "n", scores.groupby(["task", "language"]).n.min(), allow_duplicates=True)
    return with_index(cells, "Task", "Language")


def task_tables(runs: Collection, analysis: str, subject: str, metric: str = "") -> Iterator[Table]:
    """The usual table of an analysis: a metric by task, at each encoder's highest layer."""
    found = headline_scores(runs.results, analysis, metric)
    # With another metric, the headlines of one suite all find the same rows.
    distinct = {
        (head.suite, head.metric, own.condition.iloc[0]): (head, own)
        for head, own in reversed(list(found))
    }
    for headline, scores in reversed(distinct.values()):
        name = metric_name(headline.metric.removesuffix("_before"))
        yield Table(
            f"{headline.name} {analysis} {headline.metric}",
            f"{name} on {subject} ({headline.name})",
            task_cells(runs, headline, highest_layers(scores)),
        )
