"""Analyses that users add, which are plain functions of a task's vectors and labels."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from jaxprobe.analyses.base import Analysis, Study
from jaxprobe.errors import JaxprobeError
from jaxprobe.results import scores as arrange
from jaxprobe.results.collection import Collection
from jaxprobe.results.folder import RunFolder
from jaxprobe.results.tables import Row
from jaxprobe.results.views import Table, View
from jaxprobe.system.plugins import Plugins

Labelled = tuple[Float[np.ndarray, "row width"], np.ndarray]
Measure = Callable[[Labelled, Labelled, Labelled], Mapping[str, float]]

MEASURES = Plugins[Measure]("jaxprobe.analyses")


def as_analysis(name: str) -> Analysis:
    """One that is no longer installed can still show its rows."""
    return Analysis(
        finish=functools.partial(_finish, name),
        show=functools.partial(_show, name),
        objectives=("classes", "numbers"),
    )


def _finish(name: str, studies: Sequence[Study[Any]], _: RunFolder) -> Iterator[Row]:
    for study in studies:
        for task, readout in itertools.product(study.tasks, study.readouts):
            if not task.trainable:
                continue
            vectors, by_fold = study.vectors_of(task)[readout], []
            for fold in task.folds:
                parts = (
                    (vectors.read(split.rows), task.values_of(split.labels)) for split in fold[:3]
                )
                by_fold.append(_checked(name, MEASURES.all()[name](*parts)))
            key = Row.of(task, name, study.encoder)
            key = key._replace(layer=str(readout.layer), pooling=readout.pooling)
            for metric, mean in pd.DataFrame(by_fold).mean(skipna=False).items():
                yield key.scored(str(metric), mean, len(task.scored.rows))


def _checked(name: str, result: Any) -> dict[str, float]:
    try:
        return {str(metric): float(value) for metric, value in result.items()}
    except (AttributeError, TypeError, ValueError):
        raise JaxprobeError(
            f'The analysis {name} must return numbers by name, such as {{"score": 0.5}}, '
            f"and not {type(result).__name__}."
        ) from None


def _show(name: str, runs: Collection) -> Iterator[View]:
    rows = arrange.select(runs.results, analysis=name)
    for (metric, condition), scores in rows.groupby(["metric", "condition"], sort=False):
        title = f"{name} {metric} {condition}".strip()
        yield from arrange.layer_curves(
            runs, title, title, scores, arrange.metric_name(str(metric))
        )
        cells = arrange.pivot(arrange.highest_layers(scores), ["task", "language"])
        yield Table(title, title, arrange.with_tasks(runs, cells, "Language"))
