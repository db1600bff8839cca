"""Analyses that users add, which are plain functions of a task's vectors and labels."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from jaxprobe.analyses.base import Analysis, Study, Trial
from jaxprobe.errors import JaxprobeError
from jaxprobe.probes.calculation import Arrays, Calculation
from jaxprobe.results import scores as arrange
from jaxprobe.results.collection import Collection
from jaxprobe.results.tables import Row
from jaxprobe.results.views import Table, View
from jaxprobe.system.plugins import Plugins
from jaxprobe.tasks.task import Fold, Task
from jaxprobe.vectors.matrices import Vectors

Labelled = tuple[Float[np.ndarray, "row width"], np.ndarray]
Measure = Callable[[Labelled, Labelled, Labelled], Mapping[str, float]]

MEASURES = Plugins[Measure]("jaxprobe.analyses")


def as_analysis(name: str) -> Analysis:
    """One that is no longer installed can still show its rows."""
    return Analysis(
        plan=functools.partial(_plan, name),
        show=functools.partial(_show, name),
        objectives=("classes", "numbers"),
    )


def _plan(name: str, study: Study[Any]) -> Iterator[Trial[Any]]:
    for task, readout in itertools.product(study.tasks, study.readouts):
        if task.trainable:
            vectors = study.vectors_of(task)[readout]
            jobs = [_calculation(name, task, vectors, fold) for fold in task.folds]
            yield Trial(study.key(name, task, readout), task, jobs, _score)


def _calculation(name: str, task: Task, vectors: Vectors, fold: Fold) -> Calculation:
    splits = fold[:3]

    def measure() -> Arrays:
        parts = ((vectors.read(split.rows), task.values_of(split.labels)) for split in splits)
        numbers = _checked(name, MEASURES.all()[name](*parts))
        return {"metrics": np.array(list(numbers), str), "values": np.array(list(numbers.values()))}

    reads = [(vectors, split.rows) for split in splits]
    identity = [name, task.classes.tolist(), *(split.labels for split in splits)]
    return Calculation(measure, identity, reads, memory=vectors.nbytes, is_stored=False)


def _score(trial: Trial[Any], outcomes: Sequence[Arrays]) -> Iterator[Row]:
    by_fold = [dict(zip(own["metrics"], own["values"], strict=True)) for own in outcomes]
    for metric, mean in pd.DataFrame(by_fold).mean(skipna=False).items():
        yield trial.key.scored(str(metric), mean, len(trial.task.scored.rows))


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
            runs, title, title, scores, arrange.metric_name(str(metric)), is_main=True
        )
        cells = arrange.pivot(arrange.highest_layers(scores), ["task", "language"])
        yield Table(title, title, arrange.with_tasks(runs, cells, "Language"), is_main=True)
