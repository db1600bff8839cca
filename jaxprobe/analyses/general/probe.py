"""`probe`: each task on each chosen layer, and the figures and tables that every run has."""

import functools
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import pandas as pd

from jaxprobe.analyses.base import Analysis, Study, Trial
from jaxprobe.analyses.general import best_layer
from jaxprobe.results import scores as arrange
from jaxprobe.results.collection import Collection
from jaxprobe.results.views import CurvePanels, Curves, Figure, Heatmaps, Scale, Table, View
from jaxprobe.tasks.task import Task

_MOST_COLUMNS = 6
_STEP = re.compile(r"(?:checkpoint|ckpt|steps?)[-_=]?(\d+)(k(?![a-z]))?", re.IGNORECASE)


def plan(study: Study[Any]) -> Iterator[Trial[Any]]:
    if study.tasks:
        yield from trials_for(study.tasks[0], study)


@functools.singledispatch
def trials_for(kind: Task, study: Study[Any]) -> Iterator[Trial[Any]]:
    """A kind of task whose probes are solved together registers a plan of its own."""
    for task in study.tasks:
        yield from study.trials("probe", task, best_layer.score_with_folds, is_loadable=True)


def show(runs: Collection) -> Iterator[View]:
    details: list[View] = []
    for headline, scores in arrange.headline_scores(runs.results):
        name, metric = headline.name, arrange.metric_name(headline.metric)
        title = metric if name == headline.suite else f"{metric} ({name})"
        yield from _by_step(runs, name, scores, metric)
        yield from arrange.task_figures(runs, name, title, scores, metric, is_main=True)
        yield from arrange.answer_tables(runs, headline, title, scores)
        details += _by_layer(name, f"{title} by layer", scores[scores.layer != ""])
        cells = arrange.task_cells(runs, headline, arrange.main_layers(headline, scores))
        details.append(Table(f"{name} scores", f"{title} by task", cells))
        if arrange.cell_count(scores) > arrange.MOST_PANELS:
            details += _task_by_layer(runs, name, scores[scores.layer.str.isdecimal()], metric)
    yield from details


def _by_layer(name: str, title: str, scores: pd.DataFrame) -> Iterator[Table]:
    """A column for each task and series, or if those are too many, for each series' mean."""
    if not arrange.with_several_layers(scores):
        return
    scores = arrange.titled(scores)
    if len(scores[["title", "series"]].drop_duplicates()) > _MOST_COLUMNS:
        if not len(scores := arrange.shared_cells(scores)):
            return
        title = ": ".join(filter(None, [title, arrange.mean_of(scores)]))
    elif scores.title.nunique() > 1:
        has_one = scores.series.nunique() == 1
        scores = scores.assign(
            series=scores.title if has_one else scores.title + ", " + scores.series
        )
    cells = arrange.pivot(arrange.means(scores, "layer", "series").reset_index(), "layer")
    cells = arrange.in_layer_order(cells)
    # The table of the best layers says whether a task is small.
    signs = arrange.marks(scores.assign(n=float("nan")), "layer", "series")
    yield Table(
        f"{name} by layer",
        title,
        arrange.with_index(cells, "Layer"),
        " ".join(arrange.explained(signs)),
        is_main=len(cells.columns) <= _MOST_COLUMNS,
        marks=signs.unstack().reindex_like(cells).reset_index(drop=True),
    )


def _task_by_layer(
    runs: Collection, name: str, scores: pd.DataFrame, metric: str
) -> Iterator[Figure]:
    """What the curves' means hide."""
    for series, own in scores.groupby("series", sort=False):
        if own.layer.nunique() == 1 or runs.is_untrained(own.encoder.iloc[0]):
            continue
        down, over = "Task", ""
        if own.task.nunique() == 1:
            own, down = own.assign(task=own.language), "Language"
        elif own.language.nunique() > 1:
            over = ", averaged over each task's languages"
        panel = arrange.panel(str(series), arrange.by_task_and_layer(own), own)
        yield Figure(
            f"{name} task by layer {series}",
            f"{metric} of {series} by {down.lower()} and layer ({name}){over}.",
            Heatmaps([panel], Scale(metric), "Layer", down),
        )


def _by_step(runs: Collection, name: str, scores: pd.DataFrame, metric: str) -> Iterator[Figure]:
    families = training_runs(runs)
    if not families:
        return
    members = [encoder for steps in families.values() for encoder in steps]
    if runs.choice.layer:
        scores = scores[scores.layer.isin([runs.choice.layer, ""])]
    top = arrange.at_highest_layers(scores[scores.encoder.isin(members) | (scores.layer == "")])
    top, lines = arrange.shared_cells(top), {}
    for family, steps in families.items():
        readouts = top.assign(step=top.encoder.map(steps), encoder=family).dropna(subset="step")
        readouts = arrange.naming_layers(arrange.with_series(readouts))
        for series, own in readouts.groupby("series", sort=False):
            lines[runs.without_folders(str(series))] = arrange.curve(own, "step").rename(int)
    if lines:
        about = arrange.mean_of(top) or top.task.iloc[0]
        curves = Curves(lines, arrange.baseline_levels(top), "Training step", metric)
        caption = f"{metric} against training step ({name}), with 95% intervals."
        yield Figure(f"{name} by step", caption, CurvePanels({about: curves}), is_main=True)


def training_runs(runs: Collection) -> dict[str, dict[str, int]]:
    """Each encoder's step, for each set of checkpoints whose names differ in nothing else."""
    families: dict[str, dict[str, int]] = {}
    left = {name: facts for name, facts in runs.encoders.items() if not runs.is_untrained(name)}
    for field in ("label", "source", "run"):
        found: dict[str, dict[str, int]] = defaultdict(dict)
        for name, description in left.items():
            text = description[field]
            if field == "source" and (revision := description.get("named_revision")):
                text += f"@{revision}"
            if matches := list(_STEP.finditer(text)):
                last = matches[-1]
                family = f"{text[: last.start(1)]}N{text[last.end() :]}"
                if field == "run":
                    family += f" {description['label']}"
                found[family][name] = int(last[1]) * (1000 if last[2] else 1)
        for family, steps in found.items():
            if 1 < len(steps) == len(set(steps.values())):
                families[family] = steps
                left = {name: facts for name, facts in left.items() if name not in steps}
    return families


ANALYSIS = Analysis(plan=plan, finish=best_layer.finish, show=show)
