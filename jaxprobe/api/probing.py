"""`probe`: one probe on a user's own arrays."""

import dataclasses
from typing import Any, Literal

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from jaxprobe.config.loading import validate
from jaxprobe.config.probes import ProbeSettings
from jaxprobe.config.settings import Config
from jaxprobe.errors import JaxprobeError, unknown
from jaxprobe.probes.arrays import on_host
from jaxprobe.probes.job import Job
from jaxprobe.probes.metrics import accuracy, macro_f1, r2, spearman
from jaxprobe.probes.training.scheduler import Scheduler
from jaxprobe.probes.waves import vector_budget
from jaxprobe.system.devices import select_devices
from jaxprobe.system.progress import say
from jaxprobe.tasks.task import Split
from jaxprobe.vectors.matrices import ArrayVectors

Labelled = tuple[ArrayLike, ArrayLike]
_Splits = tuple[Split, Split, Split]

_OBJECTIVES = ("classes", "numbers")
# By whether the probe was standardised.
_REMEDIES = {
    False: "Pass standardise=True.",
    True: "Raise max_epochs and patience, or try another learning_rate.",
}


@dataclasses.dataclass(frozen=True, eq=False)
class ProbeResult:
    """How a probe did on the test split. The scores of the other objective are None."""

    accuracy: float | None
    macro_f1: float | None
    # One per test row, as the labels were given.
    predictions: np.ndarray
    r2: float | None = None
    spearman: float | None = None
    # A probe for classes failed to learn what ridge finds in the same vectors. Its scores then
    # say nothing about the vectors.
    collapsed: bool = False


def probe(
    train: Labelled,
    validation: Labelled,
    test: Labelled,
    *,
    objective: Literal["classes", "numbers"] = "classes",
    seed: int = 0,
    platform: str | None = None,
    **settings: Any,
) -> ProbeResult:
    """Trains one probe on your own vectors, and tests it.

    Args:
        train: A pair of (rows, width) vectors and a label for each row.
        validation: The same, to decide when training stops.
        test: The same, to score.
        objective: `"classes"`, or `"numbers"` for regression.
        seed: Decides the first weights, the batches and dropout.
        platform: `"cpu"`, `"gpu"` or `"tpu"`. By default, the best one present.
        **settings: The config's `probe` keys. `hidden=[]` gives a linear probe, which is solved
            exactly if `l2` is above zero. Each dimension is centred and scaled by the training
            rows, unless `standardise=False`.

    Returns:
        The test `predictions`, with `accuracy` and `macro_f1` for classes, or `r2` and `spearman`
        for numbers. If `collapsed` is true, the probe failed to learn, and a message has said what
        to change.

    Example:
        >>> result = jaxprobe.probe(train, validation, test, hidden=[], learning_rate=0.01)
        >>> print(result.accuracy, result.collapsed)
    """
    if objective not in _OBJECTIVES:
        raise unknown("objective", objective, _OBJECTIVES)
    devices = select_devices(validate(Config, {"platform": platform}).platform)
    chosen = validate(ProbeSettings, settings)
    parts = {"train": train, "validation": validation, "test": test}
    vectors, labels = zip(*(_checked(name, part) for name, part in parts.items()), strict=True)
    if len(widths := {part.shape[1] for part in vectors}) > 1:
        raise JaxprobeError(f"The vectors have different widths: {sorted(widths)}.")
    rows = np.split(
        np.arange(sum(map(len, labels))), np.cumsum([len(part) for part in labels[:-1]])
    )
    if objective == "numbers":
        classes, splits = np.zeros(1), _number_splits(rows, np.concatenate(labels))
    else:
        classes, splits = _class_splits(rows, np.concatenate(labels))
    matrix = ArrayVectors(np.concatenate(vectors))
    job = Job(
        (matrix,), *splits, len(classes), chosen, int(seed), objective=objective, checked=True
    )
    (outcome,) = Scheduler(devices, vector_budget(None, devices)).outcomes([job])
    truth, found = job.test.labels, outcome.predictions
    if objective == "numbers":
        return ProbeResult(None, None, found, r2(truth, found), spearman(truth, found))
    if collapse := outcome.collapse:
        say(
            f"The probe failed to learn: it gets {collapse.probe_accuracy:.2f} of its training "
            f"rows right, where ridge gets {collapse.ridge_accuracy:.2f} of rows that it has not "
            f"seen. {_REMEDIES[chosen.standardise]}"
        )
    return ProbeResult(
        accuracy(truth, found), macro_f1(truth, found), classes[found], collapsed=bool(collapse)
    )


def _class_splits(rows: list[np.ndarray], labels: np.ndarray) -> tuple[np.ndarray, _Splits]:
    classes, numbers = np.unique(labels, return_inverse=True)
    train, validation, test = rows
    if len(trained := np.unique(numbers[train])) < 2:
        raise JaxprobeError("train has one class, so there is nothing to learn.")
    if labels.dtype.kind == "f" and (classes % 1).any() and len(trained) > max(len(train) / 2, 10):
        raise JaxprobeError(
            'The labels are fractions that seldom repeat. For regression, pass objective="numbers".'
        )
    if len(trained) < len(classes):
        say(f"Training never sees the classes {np.delete(classes, trained).tolist()}.")
        if not len(validation := validation[np.isin(numbers[validation], trained)]):
            raise JaxprobeError("validation has none of the classes that train has.")
    return classes, _splits([train, validation, test], numbers)


def _number_splits(rows: list[np.ndarray], labels: np.ndarray) -> _Splits:
    try:
        numbers = labels.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise JaxprobeError(
            f'objective="numbers" needs labels that are numbers: {error}'
        ) from error
    if not (np.abs(numbers) <= np.finfo(np.float32).max).all():
        raise JaxprobeError("The labels must be finite, and small enough for float32.")
    if not np.ptp(numbers[rows[0]]):
        raise JaxprobeError("train has one value, so there is nothing to learn.")
    return _splits(rows, numbers)


def _splits(rows: list[np.ndarray], labels: np.ndarray) -> _Splits:
    train, validation, test = (Split(part, labels[part]) for part in rows)
    return train, validation, test


def _checked(name: str, part: Any) -> tuple[np.ndarray, np.ndarray]:
    try:
        given_vectors, given_labels = part
        vectors, labels = on_host(given_vectors), np.asarray(given_labels)
    except (TypeError, ValueError) as error:
        raise JaxprobeError(f"{name} must be a pair of vectors and labels: {error}") from error
    if vectors.ndim != 2 or labels.shape != vectors.shape[:1] or not vectors.size:
        raise JaxprobeError(
            f"{name} needs vectors of shape (rows, width) and one label per row, "
            f"but has shapes {vectors.shape} and {labels.shape}."
        )
    if len(bad := np.flatnonzero(~np.isfinite(vectors).all(1))):
        raise JaxprobeError(f"{name} has NaN or infinite vectors, first in row {bad[0]}.")
    if len(bad := np.flatnonzero(pd.isna(labels))):
        raise JaxprobeError(f"{name} has missing labels, first in row {bad[0]}.")
    return vectors, labels
