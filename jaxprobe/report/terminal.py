"""The summary that ends a run in the terminal."""

from collections.abc import Iterator, Sequence

import pandas as pd
import rich.table
from rich import box
from rich.console import Console
from rich.text import Text

from jaxprobe.analyses.registry import ANALYSES
from jaxprobe.data.task_files.examples import ENOUGH_TEST_SENTENCES
from jaxprobe.report.exports import shown
from jaxprobe.results import scores as arrange
from jaxprobe.results.collection import Collection
from jaxprobe.results.views import COLLAPSED_MARK, Remark, Table
from jaxprobe.tasks.sources.base import Headline

_MOST_TASKS_LISTED = 40
_MARKS = {
    "small": ("*", f"Too small: under {ENOUGH_TEST_SENTENCES} test sentences."),
    "collapsed": (COLLAPSED_MARK, "Collapsed: a probe failed to learn, so this is no finding."),
}


def print_summary(runs: Collection, notices: Sequence[str]) -> None:
    parts = list(score_tables(runs.results))
    for view in (view for analysis in ANALYSES.values() for view in analysis.show(runs)):
        if isinstance(view, Remark):
            parts.append(view.text)
        elif isinstance(view, Table) and view.is_main:
            parts.append(view)
    if others := [
        name for name in runs.results.analysis.unique() if name not in ("probe", "retrieval")
    ]:
        parts.append(f"Also in results.csv: {', '.join(others)}.")
    print_parts([*parts, *(f"Note: {notice}" for notice in notices)])


def print_parts(parts: list[str | Table]) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    for part in parts:
        if isinstance(part, str):
            console.print(part, soft_wrap=True)
            continue
        columns = (
            rich.table.Column(Text(name), justify="right" if place else "left", overflow="fold")
            for place, name in enumerate(part.header)
        )
        table = rich.table.Table(
            *columns,
            title=Text(part.title),
            box=box.SIMPLE_HEAD,
            min_width=len(part.title),
            collapse_padding=True,
        )
        for line in part.rows:
            table.add_row(*(Text(shown(cell)) for cell in line))
        console.print(table)


def score_tables(results: pd.DataFrame) -> Iterator[str | Table]:
    marks = set()
    for headline, scores in arrange.headline_scores(results):
        scores = scores.assign(small=(scores.n < ENOUGH_TEST_SENTENCES) & headline.by_language)
        yield from _by_task(headline, arrange.highest_layers(scores, "\n"))
        yield from _by_layer(headline, scores[scores.layer != ""].assign(small=False))
        marks |= {kind for kind in _MARKS if scores[kind].any()}
    yield from (" ".join(legend) for kind, legend in _MARKS.items() if kind in marks)


def _by_task(headline: Headline, scores: pd.DataFrame) -> Iterator[Table]:
    """Where languages have tasks of their own, each gets a table, with its own baselines."""
    metric = arrange.metric_name(headline.metric)
    if headline.by_language and scores.task.nunique() == 1:
        title = f"{metric} on {scores.task.iloc[0]} ({headline.name})"
        yield _marked(title, arrange.pivot(scores, "language").sort_index(), scores)
        return
    for language, own in scores.groupby("language"):
        means = arrange.by_task(own)
        if headline.by_language:
            yield _marked(f"{metric} in {language}", means, own)
        else:
            total = means.mean(skipna=False).to_frame(f"mean of {len(means)}").T
            means = pd.concat([means, total]) if len(means) <= _MOST_TASKS_LISTED else total
            yield _marked(f"{metric} by task ({headline.name})", means.rename_axis("task"), own)


def _by_layer(headline: Headline, scores: pd.DataFrame) -> Iterator[Table]:
    """Only cells that have every task get a mean: others would not be comparable."""
    if scores.groupby("series").layer.nunique().max() > 1:
        layers = arrange.pivot(scores, ["layer", "task", "language"]).groupby(level="layer")
        means = layers.mean().where(layers.count() == arrange.cell_count(scores))
        title = f"{arrange.metric_name(headline.metric)} by layer, as a mean over tasks"
        yield _marked(title, arrange.in_layer_order(means), scores)


def _marked(title: str, means: pd.DataFrame, scores: pd.DataFrame) -> Table:
    texts, heading = means.map("{:.3f}".format, na_action="ignore"), str(means.index.name)
    texts = texts.astype(object)
    for kind, (mark, _) in _MARKS.items():
        for line, series in scores.loc[scores[kind], [heading, "series"]].drop_duplicates().values:
            if line in texts.index and pd.notna(texts.at[line, series]):
                texts.at[line, series] = mark + str(texts.at[line, series])
    return Table("", title, arrange.with_index(texts, heading))
