"""`scalar_mix`: one probe on λ·Σ softmax(a)ₗ·hₗ over layers 1 to L, learning λ and a with it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxprobe.analyses.base import Analysis, Findings, Study, Trial, score_trial
from jaxprobe.probes.heads import mix_shares
from jaxprobe.probes.job import Outcome
from jaxprobe.results import scores as arrange
from jaxprobe.results.collection import Collection
from jaxprobe.results.views import Figure, Heatmaps, Panel, Scale, View
from jaxprobe.tasks.task import ALL


def plan(study: Study[Any]) -> Iterator[Trial[Any]]:
    mixes = defaultdict(list)
    for readout in study.at_layers(range(1, study.depth + 1)):
        if readout.pooling != "model":
            mixes[readout.pooling, readout.site].append(readout)
    heads = study.trained_heads("scalar_mix")
    for task in study.tasks:
        for trial in study.trials(
            "scalar_mix", task, _score, inputs=mixes.values(), heads=heads, is_loadable=True
        ):
            yield trial._replace(key=trial.key._replace(layer="mix"))


def _score(trial: Trial[Any], outcomes: Sequence[Outcome]) -> Findings:
    yield from score_trial(trial, outcomes)
    shares = np.mean([mix_shares(outcome.probe.weights) for outcome in outcomes], 0)
    for layer, share in enumerate(shares, 1):
        yield trial.key.under(layer)._replace(metric="mix_weight", value=float(share))
    divergence = (shares * np.log(np.maximum(shares * len(shares), 1e-300))).sum()
    yield trial.key._replace(metric="kl_from_uniform", value=float(divergence))


def show(runs: Collection) -> Iterator[View]:
    yield from arrange.task_tables(runs, "scalar_mix", "the scalar mix", is_main=True)
    mixes = arrange.select(runs.results, analysis="scalar_mix")
    mixes = mixes[mixes.metric.isin(["mix_weight", "kl_from_uniform"])]
    for (suite, series), own in mixes.groupby(["suite", "series"], sort=False):
        # A weight's condition is the task's, and then the layer.
        is_weight, parts = own.metric == "mix_weight", own.condition.str.rpartition(" ")
        details = own.language.replace(ALL, "") + " " + parts[0].where(is_weight, own.condition)
        own = own.assign(task=(own.task + " " + details.str.strip()).str.strip(), layer=parts[2])
        table = arrange.by_task_and_layer(own[is_weight])
        divergence = own[~is_weight].groupby("task").value.mean().rename("KL")
        scale = Scale("Mixing weight", (0, float(table.to_numpy().max())))
        yield Figure(
            f"{suite} mixing weights {series}",
            f"Each layer's learned share in the scalar mix of {series}, and the shares' KL "
            "divergence from uniform, in nats.",
            Heatmaps([Panel(str(series), table, aside=divergence)], scale, "Layer", "Task"),
            is_main=True,
        )


ANALYSIS = Analysis(
    plan=plan,
    show=show,
    method="A scalar mix learned a softmax weighting of all layers with the probe.",
)
