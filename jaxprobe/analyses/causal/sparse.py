"""`sparse`: probes on a layer's best 1, 2, 4 and more neurons (Gurnee et al. 2023).

A first round ranks the neurons on each fold's training rows, and a second trains the probes.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pydantic
from jaxtyping import Float32, Int

from jaxprobe.analyses.base import Analysis, Findings, Study, Trial
from jaxprobe.config.settings import Settings
from jaxprobe.encoders.base import Readout
from jaxprobe.errors import JaxprobeError
from jaxprobe.probes.calculation import Arrays, Calculation
from jaxprobe.results import scores as arrange
from jaxprobe.results.collection import Collection
from jaxprobe.results.folder import Lines, TableFormat
from jaxprobe.results.tables import Row
from jaxprobe.results.views import Figure, Heatmaps, Scale, Table, View
from jaxprobe.system.hashing import digest
from jaxprobe.tasks.task import Split, Task
from jaxprobe.vectors.matrices import Rows, Vectors, mean_of

_KEY = ["suite", "task", "encoder", "layer", "pooling", "site", "language", "condition"]
_RANKING = TableFormat(
    "neurons.csv", [*_KEY, "fold", "rank", "neuron", "difference", "highest_for"], len(_KEY) + 2
)


class Keys(Settings, frozen=True):
    neuron_counts: Annotated[tuple[pydantic.PositiveInt, ...], pydantic.Field(min_length=1)] = (
        tuple(2**power for power in range(7))
    )


class _Columns(Vectors):
    def __init__(self, whole: Vectors, columns: Int[np.ndarray, "column"]) -> None:
        self.parts, self._columns = [whole], columns
        self.count, self.width = whole.count, len(columns)

    def fingerprint(self, rows: Rows) -> str:
        return digest("columns", self._columns.tolist(), self.parts[0].fingerprint(rows))

    def take(self, rows: Rows) -> Float32[jax.Array, "row width"]:
        return jnp.take(self.parts[0].take(rows), self._columns, axis=1)


def plan(study: Study[Any]) -> Iterator[Trial[Any]]:
    counts = sorted(set(Keys.of(study.config).neuron_counts))
    for readout in _readouts(study):
        for task in study.tasks:
            if not (probes := list(study.trials("sparse", task, inputs=[[readout]]))):
                continue
            vectors, key = study.vectors_of(task)[readout], study.key("sparse", task, readout)
            # The probes' other rows are named too, so that the model runs once.
            rankings = [
                Calculation(
                    functools.partial(_rank, vectors, fold.train),
                    ["neuron ranking", fold.train.labels],
                    [(vectors, split.rows) for split in fold[:3]],
                )
                for fold in task.folds
            ]
            own_counts = sorted({min(count, vectors.width) for count in counts})
            yield Trial(key, task, rankings, functools.partial(_probe_best, probes, own_counts))


def _readouts(study: Study[Any]) -> Sequence[Readout]:
    """The feed-forward neurons, unless a site was named or the chosen layers have none."""
    if study.model and "site" not in study.config.model_fields_set:
        layers, poolings, _ = zip(*study.readouts, strict=True)
        with contextlib.suppress(JaxprobeError):
            readouts = study.model.readouts(layers, poolings, ["neurons"])
            return [readout for readout in readouts if readout.site == "neurons"]
    return study.readouts


def _rank(vectors: Vectors, train: Split) -> Arrays:
    """By the difference of two classes' means, or its root mean square over pairs of classes."""
    are_numbers = train.labels.dtype.kind == "f"
    labels = train.labels > train.labels.mean() if are_numbers else train.labels
    classes, sizes = np.unique(labels, return_counts=True)
    means = np.array([mean_of(vectors.take, train.rows[labels == own]) for own in classes], float)
    shares = sizes / sizes.sum()
    differences = np.sqrt(2 * shares @ (means - shares @ means) ** 2 / (1 - shares @ shares))
    order = np.argsort(-differences, kind="stable")
    highest = classes[means.argmax(0)].astype(int)
    return {"neurons": order, "differences": differences[order], "highest": highest[order]}


def _probe_best(
    probes: Sequence[Trial[Any]], counts: list[int], trial: Trial[Any], rankings: Sequence[Arrays]
) -> Findings:
    yield Lines(_RANKING, list(_lines(trial.key, trial.task, rankings, counts[-1])))
    for count in counts:
        best = [
            _Columns(job.vectors[0], ranking["neurons"][:count])
            for job, ranking in zip(probes[0].jobs, rankings, strict=True)
        ]
        for probe in probes:
            pairs = zip(probe.jobs, best, strict=True)
            jobs = [dataclasses.replace(job, vectors=(own,)) for job, own in pairs]
            yield probe._replace(key=probe.key.under(count), jobs=jobs)


def _lines(key: Row, task: Task, rankings: Sequence[Arrays], most: int) -> Iterator[list[object]]:
    cells = [getattr(key, column) for column in _KEY]
    names = task.classes if len(task.classes) else ["low", "high"]
    for fold, ranking in zip(task.folds, rankings, strict=True):
        best = (ranking[name][:most] for name in ("neurons", "differences", "highest"))
        for rank, (neuron, difference, highest) in enumerate(zip(*best, strict=True), 1):
            yield [*cells, fold.name, rank, neuron, f"{difference:.6g}", names[highest]]


def show(runs: Collection) -> Iterator[View]:
    rows = runs.results[runs.results.analysis == "sparse"]
    rows = rows.assign(neurons=rows.condition, condition="")
    for headline, scores in arrange.headline_scores(rows[rows.neurons.str.isdecimal()], "sparse"):
        metric = arrange.metric_name(headline.metric)
        for series, own in arrange.titled(scores).groupby("series", sort=False):
            name, over = f"{headline.name} sparse {series}", arrange.mean_of(own)
            title = f"{metric} of probes on the best few units of {series}"
            own = own.sort_values("neurons", key=lambda counts: counts.astype(int), kind="stable")
            groups = own.groupby("title", sort=False)
            panels = [
                arrange.panel(str(task), _by_count(part), part)
                for task, part in ([(over, own)] if len(groups) > arrange.MOST_PANELS else groups)
            ]
            chart = Heatmaps(panels, Scale(metric), "Layer", "Number of units")
            yield Figure(name, f"{title}, which were chosen on training rows.", chart, is_main=True)
            cells = arrange.with_index(_by_count(own).T, "Layer")
            note = "A column is a number of units. neurons.csv lists them."
            yield Table(name, f"{title}: {over or own.title.iloc[0]}", cells, note, is_main=True)


def _by_count(scores: pd.DataFrame) -> pd.DataFrame:
    return arrange.in_layer_order(arrange.pivot(scores, "layer", "neurons")).T


ANALYSIS = Analysis(
    plan=plan,
    show=show,
    method="Sparse probes (Gurnee et al. 2023) read only the units whose class means differed most "
    "on the training rows.",
    objectives=("classes", "numbers"),
    settings=Keys,
)
