"""Figures that every design has: score against layer, and against training step."""

from collections.abc import Iterator

import pandas as pd

from jaxprobe.report import scores as arrange
from jaxprobe.report.collection import Collection
from jaxprobe.report.figures.heatmaps import Panel, Scale, heatmaps
from jaxprobe.report.figures.plots import curves
from jaxprobe.report.figures.style import Drawing
from jaxprobe.report.steps import is_untrained, training_runs


def draw(runs: Collection) -> Iterator[Drawing]:
    for design, scores in arrange.headline_scores(runs.results).items():
        metric = arrange.METRIC_NAMES[scores.metric.iloc[0]]
        yield from _by_step(runs, design, scores, metric)
        numbered = scores[scores.layer.str.fullmatch(r"\d*")]
        yield from _by_layer(design, arrange.shared_cells(numbered), metric)
        for series, own in numbered.groupby("series", sort=False):
            if own.layer.nunique() > 1 and not is_untrained(runs, own.encoder.iloc[0]):
                over = ", averaged over each task's languages" * (own.language.nunique() > 1)
                panel = Panel(str(series), arrange.by_task_and_layer(own))
                yield Drawing(
                    f"{design} task by layer {series}",
                    f"{metric} of {series} by task and layer ({design}){over}.",
                    heatmaps([panel], Scale(metric), "Layer"),
                )
    yield from _mixing_weights(runs.results)


def _baselines(scores: pd.DataFrame) -> dict[str, float]:
    means = arrange.means(scores[scores.layer == ""], "series")
    return {str(series): value for series, value in means.items()}


def _by_layer(design: str, scores: pd.DataFrame, metric: str) -> Iterator[Drawing]:
    lines = {
        str(series): arrange.means(own, "layer").rename(int)
        for series, own in scores[scores.layer != ""].groupby("series", sort=False)
    }
    if any(len(line) > 1 for line in lines.values()):
        yield Drawing(
            f"{design} by layer",
            f"{metric} by layer ({design}), as a mean over {arrange.cell_count(scores)} tasks. "
            "Layer 0 is the embedding output. Grey lines are baselines that use no encoder.",
            [curves(lines, _baselines(scores), "Layer", metric)],
        )


def _by_step(runs: Collection, design: str, scores: pd.DataFrame, metric: str) -> Iterator[Drawing]:
    families = training_runs(runs)
    members = [name for steps in families.values() for name in steps]
    top = arrange.at_highest_layers(scores[scores.encoder.isin(members) | (scores.layer == "")])
    top, lines = arrange.shared_cells(top), {}
    for family, steps in families.items():
        readouts = top[top.encoder.isin(steps)].groupby(["layer", "pooling", "head"], sort=False)
        for (layer, pooling, head), own in readouts:
            name = f"{family}, layer {layer}" + f", {pooling}, {head}" * (len(readouts) > 1)
            lines[name] = arrange.means(own, "encoder").rename(steps)
    if lines:
        yield Drawing(
            f"{design} by step",
            f"{metric} against training step ({design}), at each checkpoint's highest probed "
            f"layer, as a mean over {arrange.cell_count(top)} tasks.",
            [curves(lines, _baselines(top), "Training step", metric)],
        )


def _mixing_weights(results: pd.DataFrame) -> Iterator[Drawing]:
    mixes = arrange.select(results, analysis="scalar_mix")
    mixes = mixes[mixes.metric.isin(["mix_weight", "kl_from_uniform"])]
    for (suite, series), own in mixes.groupby(["suite", "series"], sort=False):
        if suite == "sentence":
            own = own.assign(task=own.task + " " + own.language)
        shares = own[own.metric == "mix_weight"]
        table = arrange.by_task_and_layer(shares.assign(layer=shares.condition))
        divergence = own[own.metric == "kl_from_uniform"].groupby("task").value.mean().rename("KL")
        scale = Scale("Mixing weight", (0, float(table.to_numpy().max())))
        yield Drawing(
            f"{suite} mixing weights {series}",
            f"Each layer's learned share in the scalar mix of {series}, and the shares' KL "
            "divergence from uniform, in nats.",
            heatmaps([Panel(str(series), table, aside=divergence)], scale, "Layer"),
        )
