"""Picking scores out of the results, and arranging them for a table or a figure."""

from collections.abc import Iterator, Sequence
from typing import cast

import numpy as np
import pandas as pd
import scipy

from jaxprobe.data.task_files.examples import ENOUGH_TEST_SENTENCES, TASK_FILES
from jaxprobe.results.collection import MEANINGLESS_FIRST, Collection
from jaxprobe.results.published import beside_published, published
from jaxprobe.results.tables import PROBE_COLUMNS
from jaxprobe.results.views import CurvePanels, Curves, Dots, Figure, Panel, Table, View
from jaxprobe.tasks.sources.base import Headline
from jaxprobe.tasks.sources.registry import SOURCES
from jaxprobe.tasks.task import ALL
from jaxprobe.tasks.typology import paper_features

_FEWEST_TASKS_FOR_AN_INTERVAL = 5
# With more panels or lines than these, a figure or a main table shows their mean.
MOST_PANELS, _MOST_LINES = 12, 30
_NUMBERS = ["value", "low", "high"]
_METRIC_NAMES = {
    "macro_f1": "Macro-F1",
    "r2": "R²",
    "uuas": "UUAS",
    "auroc": "AUROC",
    "cka": "Linear CKA",
    "accuracy_centred": "Centred accuracy",
}
_BASELINES = {
    "majority": "Majority class",
    "char_ngrams": "Character n-grams",
    "nearest_relative": "Nearest relative",
    "script": "Script",
    "word_type": "Memorised words",
    "chain": "Chain",
    "mean_value": "Mean value",
}
SITES = {
    "residual": "residual stream",
    "attention": "attention output",
    "mlp": "feed-forward output",
    "neurons": "feed-forward neurons",
}
_MARKS = {
    "*": f"Too small: under {ENOUGH_TEST_SENTENCES} test items.",
    "†": "Collapsed: a probe failed to learn, so this is no finding.",
}


def metric_name(metric: str) -> str:
    stem, _, when = metric.rpartition("_")
    if stem and when in ("before", "after"):
        return f"{metric_name(stem)} {when}"
    return _METRIC_NAMES.get(metric, metric.replace("_", " ").capitalize())


def in_words(text: str) -> str:
    """With the name of a baseline spelled out, if it begins with one."""
    name, space, rest = text.partition(" ")
    return _BASELINES.get(name, name) + space + rest


def counted(count: int, thing: str) -> str:
    return f"{count:,} {thing}" if count == 1 else f"{count:,} {thing}s"


def select(results: pd.DataFrame, **wanted: str) -> pd.DataFrame:
    """The rows with these cells, with their `series`."""
    is_wanted = np.ones(len(results), bool)
    for column, cell in wanted.items():
        is_wanted &= (results[column] == cell).to_numpy(bool)
    return with_series(results[is_wanted])


def headline_scores(
    results: pd.DataFrame, analysis: str = "", metric: str = ""
) -> Iterator[tuple[Headline, pd.DataFrame]]:
    """Each headline that an analysis has rows for, with them. `metric` replaces its own."""
    headlines = (headline for source in SOURCES.values() for headline in source.headlines)
    places = results.groupby(["suite", "analysis", "metric"], sort=False).indices
    for headline in dict.fromkeys(headlines):
        wanted = metric or headline.metric
        if (key := (headline.suite, analysis or headline.analysis, wanted)) not in places:
            continue
        rows = results.iloc[places[key]]
        rows = rows[(rows.language != ALL) == headline.by_language]
        rows = rows[(rows.condition != "") == ("{condition}" in headline.name)]
        for condition, scores in rows.groupby("condition", sort=False):
            name = headline.name.format(condition=condition)
            yield headline._replace(name=name, metric=wanted), with_series(scores)


def with_series(scores: pd.DataFrame) -> pd.DataFrame:
    """Adds `series`: the encoder, with any site, pooling and head that could not be guessed."""
    columns = [column for column in ("encoder", "site", "pooling", "head") if column in scores]
    keys = list(zip(*(scores[column].tolist() for column in columns), strict=True))
    names = dict.fromkeys(keys, "")
    for key in names:
        words = [in_words(key[0])]
        for place, column in enumerate(columns[1:], 1):
            cell = key[place]
            varies = any(other[0] == key[0] and other[place] != cell for other in names)
            if column == "site" and (varies or cell != "residual"):
                words.append(SITES.get(cell, cell))
            elif varies or cell == MEANINGLESS_FIRST:
                words.append(cell)
        names[key] = " ".join(filter(None, words))
    return scores.assign(series=pd.Series([names[key] for key in keys], scores.index, str))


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
    judged = scores.assign(is_best=scores.validation.notna())
    judged["is_best"] = judged.groupby(groups).is_best.transform("all")
    layers = judged.groupby([*groups, "layer", "is_best"], as_index=False)[["validation"]].mean()
    layers["depth"] = pd.to_numeric(layers.layer, errors="coerce").fillna(-1)
    layers["merit"] = layers.validation.where(layers.is_best, layers.depth)
    chosen = layers.sort_values(["merit", "depth"]).drop_duplicates(groups, keep="last")
    return scores.merge(chosen[[*groups, "layer", "is_best"]])


def with_several_layers(scores: pd.DataFrame) -> list[str]:
    counts = scores.groupby("series").layer.nunique()
    return counts.index[counts > 1].tolist()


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
    keys = [index] if isinstance(index, str) else index
    cells = scores.groupby([*keys, columns], sort=False)[values].mean().dropna()
    table = cells.unstack().reindex(cast(pd.MultiIndex, cells.index).droplevel(-1).unique())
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


def shared_cells(scores: pd.DataFrame) -> pd.DataFrame:
    """The tasks and languages that every series has at every layer: only their means compare."""
    readouts = scores.groupby(["series", "layer"]).ngroup()
    having = readouts.groupby([scores.task, scores.language]).transform("nunique")
    return scores[having == readouts.nunique()]


def means(scores: pd.DataFrame, *by: str) -> pd.Series:
    """Over seeds first, and then over tasks and languages."""
    cells = scores.groupby(list(dict.fromkeys([*by, "task", "language"])), sort=False).value.mean()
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
        radius = places.value.sem() * scipy.special.stdtrit(np.maximum(places.size() - 1, 1), 0.975)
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
    if not with_several_layers(layered):
        return
    depths = layered.encoder.map({name: facts["depth"] for name, facts in runs.encoders.items()})
    places, across = layered.layer.astype(int), "Layer"
    if depths.nunique() > 1:
        places, across = places / depths.clip(lower=1), "Relative depth (layer ÷ top layer)"
    groups = list(scores.groupby(panel_by, sort=False))
    if len(groups) > MOST_PANELS:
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
    caption = f"{subject} by layer. Layer 0 is the embedding output."
    if any(line.low.notna().any() for own in panels.values() for line in own.lines.values()):
        caption += " A band is a 95% interval."
    if len(layered) < len(scores):
        caption += " Grey lines are baselines that use no encoder."
    yield Figure(name, caption, CurvePanels(panels), is_main)


def titled(scores: pd.DataFrame) -> pd.DataFrame:
    """Adds `title`: the task, the language or both, as tells them apart."""
    if scores.language.nunique() == 1:
        return scores.assign(title=scores.task)
    if scores.task.nunique() == 1:
        return scores.assign(title=scores.language)
    return scores.assign(title=scores.task + ", " + scores.language)


def task_figures(
    runs: Collection, name: str, subject: str, scores: pd.DataFrame, up: str, is_main: bool = False
) -> Iterator[Figure]:
    """Curves with a panel for each task, or where no series has two layers, dots."""
    scores = titled(scores)
    panel_by = "title" if cell_count(scores) <= MOST_PANELS else "task"
    if curves := list(
        layer_curves(runs, f"{name} by layer", subject, scores, up, panel_by=panel_by)
    ):
        yield curves[0]._replace(is_main=is_main)
    elif (scores.layer != "").any():
        series = {
            str(label): own.groupby("title")[_NUMBERS].mean()
            for label, own in naming_layers(scores).groupby("series", sort=False)
        }
        bars = " A bar is a 95% interval." if scores.low.notna().any() else ""
        chart = Dots(series, list(scores.title.unique()), up)
        is_short = len(chart.rows) <= _MOST_LINES
        yield Figure(f"{name} by task", f"{subject} by task.{bars}", chart, is_main and is_short)


def mean_of(scores: pd.DataFrame) -> str:
    """What a mean of these scores is over, if it is over anything but seeds.

    A column `places` says what `language` holds, if that is something else.
    """
    places = next(iter(scores.get("places", [])), "languages")
    counts = {"tasks": scores.task.nunique(), places: scores.language.nunique()}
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


def marks(scores: pd.DataFrame, *by: str) -> pd.Series:
    """For each group, the signs of what makes any of its scores doubtful."""
    is_small = (scores.n < ENOUGH_TEST_SENTENCES).fillna(False) & (scores.language != ALL)
    doubts = pd.DataFrame(dict(zip(_MARKS, (is_small, scores.collapsed), strict=True)))
    doubts = doubts.groupby([scores[key] for key in by], sort=False).any()
    return pd.Series(
        ["".join(doubts.columns[line]) for line in doubts.to_numpy(bool)], doubts.index
    )


def explained(signs: pd.Series) -> list[str]:
    return [f"{sign} {text}" for sign, text in _MARKS.items() if sign in "".join(signs)]


def answer_tables(
    runs: Collection, headline: Headline, title: str, scores: pd.DataFrame
) -> Iterator[Table]:
    """The scores at the best layers: by task if they are few, and as a mean.

    There is a column for each metric. The layer is chosen for the headline's.
    """
    lines = scores.loc[scores.layer != "", ["task", "language", "series"]].drop_duplicates()
    is_short = 0 < len(lines) <= _MOST_LINES
    if not is_short or cell_count(scores) > 1:
        # A mean of unlike tasks, such as parts of speech and number, leads only where it must.
        is_main = not (is_short and headline.by_language)
        yield from _mean_table(runs, headline, title, scores, is_main)
    if is_short:
        yield _best_table(runs, headline, title, scores)


def _best_table(runs: Collection, headline: Headline, title: str, scores: pd.DataFrame) -> Table:
    key, layered = ["task", "language", "series", "layer"], scores[scores.layer != ""]
    best = best_layers(layered[layered.metric == headline.metric])
    shown = layered.merge(best[key].drop_duplicates())
    notes = [_choice_of_layer(layered, best), in_words(headline.note)]
    by_folds = runs.results[runs.results.metric == f"{headline.metric}_at_best_layer"]
    probe = [column for column in PROBE_COLUMNS if column != "layer"]
    if len(by_folds := shown[probe].reset_index().merge(by_folds).set_index("index")):
        shown.loc[by_folds.index, _NUMBERS] = by_folds[_NUMBERS]
        notes[0] += " In cross-validation, each fold is scored at the layer that it chose itself."
    cells = pivot(shown, key, "metric").rename(columns=metric_name)
    if len(cells.columns) == 1 and best.low.notna().any():
        cells[["Low", "High"]] = shown.groupby(key)[["low", "high"]].mean()
        notes.append("Low and High bound a 95% interval.")
    signs = marks(shown, *key).reindex(cells.index).reset_index(drop=True)
    cells = cells.reset_index()
    if len(baselines := scores[(scores.layer == "") & (scores.metric == headline.metric)]):
        cells = cells.join(pivot(baselines, ["task", "language"]), on=["task", "language"])
    # What all lines share goes in the title, to keep the table narrow.
    shared = {column: cells[column].iloc[0] for column in key[:3] if cells[column].nunique() == 1}
    words = {"series": "", "task": "on ", "language": "in "}
    about = " ".join(
        word + shared[column]
        for column, word in words.items()
        if shared.get(column, ALL) not in (ALL, "und", headline.analysis)
    )
    headings = dict(zip(key, ("Task", "Language", "Encoder", "Layer"), strict=True))
    return Table(
        f"{headline.name} best layers",
        f"{title}: {about}" if "series" in shared else f"{title} {about}".strip(),
        cells.drop(columns=list(shared)).rename(columns=headings),
        " ".join(filter(None, [*notes, *explained(signs)])),
        is_main=True,
        marks=pd.DataFrame(dict.fromkeys(map(metric_name, scores.metric.unique()), signs)),
    )


def _choice_of_layer(layered: pd.DataFrame, best: pd.DataFrame) -> str:
    had_choice = best.series.isin(with_several_layers(layered))
    highest = best.series[had_choice & ~best.is_best].unique()
    if (had_choice & best.is_best).any():
        but = f", but for {', '.join(highest)} it may be the highest" if len(highest) else ""
        return f"The layer is the one that did best on validation data{but}."
    return (
        "With no validation scores to choose by, the layer is the highest." if len(highest) else ""
    )


def _mean_table(
    runs: Collection, headline: Headline, title: str, scores: pd.DataFrame, is_main: bool
) -> Iterator[Table]:
    """The main layers stand beside the best, because papers give those."""
    own = scores[scores.metric == headline.metric]
    choices = shared_cells(own[own.layer != ""])
    best = best_layers(choices, by=())
    best = best[best.is_best & best.series.isin(with_several_layers(choices))]
    best = naming_layers(scores.merge(best[["series", "layer"]].drop_duplicates()))
    main = main_layers(headline, scores)
    both = [best.assign(series=best.series + " (best)"), main[~main.series.isin(best.series)]]
    if not len(shared := shared_cells(pd.concat(both, ignore_index=True))):
        return
    cells = pivot(means(shared, "series", "metric").reset_index(), "series", "metric")
    notes = [
        "The best layer was chosen on validation data." if len(best) else "",
        in_words(headline.note),
    ]
    theirs = shared[shared.metric == headline.metric]
    theirs = theirs.assign(value=published(runs, theirs))
    if (complete := theirs.value.notna().groupby(theirs.series).transform("all")).any():
        cells["published"] = means(theirs[complete], "series")
        notes.append("Published: Choenni & Shutova 2022, on 10,000 Tatoeba sentences a language.")
    if left_out := cell_count(scores) - cell_count(shared):
        notes.append(f"It leaves out {counted(left_out, 'task')} that some encoder lacks.")
    signs = marks(shared, "series").reindex(cells.index).reset_index(drop=True)
    yield Table(
        f"{headline.name} summary",
        f"{title}: {mean_of(shared) or shared.task.iloc[0]}",
        with_index(cells.rename(columns=metric_name), "Encoder or baseline"),
        " ".join(filter(None, [*notes, *explained(signs)])),
        is_main=is_main,
        marks=pd.DataFrame(dict.fromkeys(map(metric_name, scores.metric.unique()), signs)),
    )


def analysis_scores(
    runs: Collection, analysis: str, metric: str
) -> Iterator[tuple[Headline, pd.DataFrame]]:
    """`headline_scores`, named for the analysis, and once for headlines that find the same rows."""
    seen = set()
    for headline, scores in headline_scores(runs.results, analysis, metric):
        if (key := (headline.suite, headline.metric, scores.condition.iloc[0])) not in seen:
            seen.add(key)
            yield headline._replace(name=f"{headline.name} {analysis}", note=""), scores


def task_tables(
    runs: Collection, analysis: str, subject: str, metric: str = "", is_main: bool = False
) -> Iterator[Table]:
    """A metric by task at each encoder's highest layer, and if `is_main`, at its best too."""
    for headline, scores in analysis_scores(runs, analysis, metric):
        title = f"{metric_name(headline.metric.removesuffix('_before'))} on {subject}"
        if is_main:
            yield from answer_tables(runs, headline, title, with_baselines(runs, scores))
        cells = task_cells(runs, headline, highest_layers(scores))
        yield Table(f"{headline.name} {headline.metric}", f"{title}, by task", cells)


def with_baselines(runs: Collection, scores: pd.DataFrame) -> pd.DataFrame:
    """Those of `probe` on the same tasks, if the scores have none of their own."""
    if (scores.layer == "").any():
        return scores
    tasks = scores[["suite", "task", "language", "condition", "metric"]].drop_duplicates()
    baselines = select(runs.results, analysis="probe", layer="").merge(tasks)
    return pd.concat([scores, baselines], ignore_index=True)


def task_views(runs: Collection, analysis: str, subject: str, metric: str = "") -> Iterator[View]:
    """The main figure and tables of an analysis that gives each task one score."""
    for headline, scores in analysis_scores(runs, analysis, metric):
        up, scores = metric_name(headline.metric), with_baselines(runs, scores)
        yield from task_figures(runs, headline.name, f"{up} on {subject},", scores, up, True)
    yield from task_tables(runs, analysis, subject, metric, is_main=True)
