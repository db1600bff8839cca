"""`probe`: each task on each chosen layer, and the figures and tables that every run has."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import pandas as pd

from jaxprobe.analyses.base import Analysis, Study, Trial
from jaxprobe.results import scores as arrange
from jaxprobe.results.collection import Collection
from jaxprobe.results.published import published
from jaxprobe.results.views import Curves, Dots, Figure, Heatmaps, Scale, Table, View
from jaxprobe.tasks.sources.base import Headline

_STEP = re.compile(r"(?:checkpoint|ckpt|steps?)[-_=]?(\d+)(k(?![a-z]))?", re.IGNORECASE)


def plan(study: Study[Any]) -> Iterator[Trial[Any]]:
    for task in study.tasks:
        heads = [head for head in study.config.heads if head != "ridge" or not task.has_joint_ridge]
        yield from study.trials("probe", task, heads=heads, is_loadable=True)


def show(runs: Collection) -> Iterator[View]:
    for headline, scores in arrange.headline_scores(runs.results):
        name, metric = headline.name, arrange.metric_name(headline.metric)
        main = arrange.main_layers(headline, scores)
        yield from _main_result(runs, headline, main)
        cells = arrange.task_cells(runs, headline, main)
        yield Table(f"{name} scores", f"{metric} by task ({name})", cells)
        layered = arrange.shared_cells(scores[scores.layer != ""])
        if layered.layer.nunique() > 1:
            title = f"{metric} by layer ({name}): mean over {arrange.cell_count(layered)} tasks"
            yield Table(f"{name} by layer", title, arrange.means_by_layer(layered))

        yield from _by_step(runs, name, scores, metric)
        yield from arrange.layer_curves(
            runs, f"{name} by layer", f"{metric} ({name})", scores, metric
        )
        numbered = scores[scores.layer.str.isdecimal()]
        has_curves = (numbered.groupby("series").layer.nunique() > 1).any()
        if headline.by_language and (scores.layer != "").any() and not has_curves:
            yield _by_task(name, main, metric)
        for series, own in numbered.groupby("series", sort=False):
            if own.layer.nunique() > 1 and not runs.is_untrained(own.encoder.iloc[0]):
                if own.task.nunique() == 1:  # then its languages are the rows
                    own = own.assign(task=own.language if own.language.nunique() > 1 else own.task)
                over = ", averaged over each task's languages" * (
                    arrange.cell_count(own) > own.task.nunique()
                )
                panel = arrange.panel(str(series), arrange.by_task_and_layer(own), own)
                yield Figure(
                    f"{name} task by layer {series}",
                    f"{metric} of {series} by task and layer ({name}){over}.",
                    Heatmaps([panel], Scale(metric), "Layer"),
                )


def _main_result(runs: Collection, headline: Headline, scores: pd.DataFrame) -> Iterator[Table]:
    if not len(shared := arrange.shared_cells(scores)):
        return
    cells, note = (
        arrange.means(shared, "series").to_frame(arrange.metric_name(headline.metric)),
        headline.note,
    )
    theirs = shared.assign(value=published(runs, shared))
    complete = theirs.value.notna().groupby(theirs.series).transform("all")
    if complete.any():
        cells["Published"] = arrange.means(theirs[complete], "series")
        note += " Published: Choenni & Shutova 2022, on 10,000 Tatoeba sentences a language."
    if left_out := arrange.cell_count(scores) - arrange.cell_count(shared):
        note += f" {left_out} tasks that some encoder lacks are left out."
    if shared.collapsed.any():
        cells["Collapsed probes"] = shared.groupby("series").collapsed.sum()
    title = f"{headline.name.capitalize()}: mean over {arrange.cell_count(shared)} tasks"
    cells = arrange.with_index(cells, "Encoder or baseline")
    yield Table(f"{headline.name} summary", title, cells, note.strip(), "result")


def _by_task(name: str, scores: pd.DataFrame, metric: str) -> Figure:
    """For a run that has no curve over layers."""
    titled = scores.assign(title=scores.task + " " + scores.language)
    series = {
        str(label): own.groupby("title")[["value", "low", "high"]].mean()
        for label, own in titled.groupby("series", sort=False)
    }
    caption = f"{metric} by task ({name}), with 95% intervals."
    return Figure(f"{name} by task", caption, Dots(series, list(titled.title.unique()), metric))


def _by_step(runs: Collection, name: str, scores: pd.DataFrame, metric: str) -> Iterator[Figure]:
    families = training_runs(runs)
    members = [encoder for steps in families.values() for encoder in steps]
    if runs.choice.layer:
        scores = scores[scores.layer.isin([runs.choice.layer, ""])]
    top = arrange.at_highest_layers(scores[scores.encoder.isin(members) | (scores.layer == "")])
    top, lines = arrange.shared_cells(top), {}
    for family, steps in families.items():
        readouts = top[top.encoder.isin(steps)].groupby(["layer", "pooling", "head"], sort=False)
        for (layer, pooling, head), own in readouts:
            line = f"{family}, layer {layer}" + f", {pooling}, {head}" * (len(readouts) > 1)
            lines[line] = arrange.curve(own, "encoder").rename(steps)
    if lines:
        yield Figure(
            f"{name} by step",
            f"{metric} against training step ({name}), as a mean over {arrange.cell_count(top)} "
            "tasks, with 95% intervals.",
            Curves(lines, arrange.baseline_levels(top), "Training step", metric),
        )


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
                family += f" {description['label']}" * (field == "run")
                found[family][name] = int(last[1]) * (1000 if last[2] else 1)
        for family, steps in found.items():
            if 1 < len(steps) == len(set(steps.values())):
                families[family] = steps
                left = {name: facts for name, facts in left.items() if name not in steps}
    return families


ANALYSIS = Analysis(plan=plan, show=show)
