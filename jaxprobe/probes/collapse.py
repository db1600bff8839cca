"""Noticing a probe that failed to learn what ridge finds in the same vectors.

Both are judged on a sample of the training rows, since validation and test rows may be of other
languages, where a healthy probe and ridge can differ widely. The probe is scored on rows that it
has seen, and ridge on rows left out of its fit. So doubt favours the probe, and labels that are
noise raise no alarm.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxprobe.probes.heads import class_slots, gather, input_scaling
from jaxprobe.probes.job import Collapse, Job, remembered
from jaxprobe.probes.waves import VectorTable
from jaxprobe.system.devices import jit_by_platform
from jaxprobe.tasks.task import Split
from jaxprobe.vectors.matrices import Vectors

# The cost grows with the cube of the sample, so only long training can afford the larger one.
_SAMPLE, _LARGE_SAMPLE, _LARGE_SAMPLE_FROM = 512, 1024, 32768
_PENALTY = 0.3
# Ridge must beat the majority class by this much, and by this many standard errors.
_LEAST_GAIN = 0.1
_STANDARD_ERRORS = 4
# A probe has learned if it makes this share of ridge's gain.
_ENOUGH_OF_GAIN = 0.5


def checked_sample(train: Split) -> Split:
    """The training rows on which a probe is judged. They depend on nothing but `train`."""

    def draw() -> Split:
        weights = np.ones(len(train)) if train.weights is None else train.weights
        counted = np.flatnonzero(weights)
        size = min(len(counted), _LARGE_SAMPLE if len(train) >= _LARGE_SAMPLE_FROM else _SAMPLE)
        items = np.sort(np.random.default_rng(0).choice(counted, size, replace=False))
        return Split(train.rows[items], train.labels[items], weights[items])

    return remembered(train, "checked sample", draw)


def is_checked(job: Job) -> bool:
    """A standardised probe that was solved has nothing left to learn."""
    is_exact = job.ridge_penalty is not None or (job.is_solved and job.settings.standardise)
    return job.checked and job.objective == "classes" and not is_exact


class CollapseCheck:
    """Judges the probes of one wave. Seeds and heads share a ridge fit."""

    def __init__(self, table: VectorTable) -> None:
        self._table = table
        self._left_out: dict[tuple[tuple[Vectors, ...], Split], Array] = {}

    def judge(
        self, job: Job, predictions: Int[np.ndarray, "item"]
    ) -> Callable[[], Collapse | None]:
        """Sets the device working, and returns what waits for the verdict.

        `predictions` are the probe's, for `checked_sample(job.train)`.
        """
        sample = checked_sample(job.train)
        shares = np.asarray(sample.weights, np.float64) / len(sample)
        majority = min(np.bincount(sample.labels, shares).max(), 1)
        error = np.sqrt(majority * (1 - majority) * (shares**2).sum())
        accuracy = float(np.average(predictions == sample.labels, weights=shares))
        # Ridge has to score above this.
        bar = majority + max(
            _LEAST_GAIN, _STANDARD_ERRORS * error, (accuracy - majority) / _ENOUGH_OF_GAIN
        )
        if bar >= 1:
            return lambda: None
        if (key := (job.vectors, sample)) not in self._left_out:
            size, vectors = (
                _SAMPLE if len(sample) <= _SAMPLE else _LARGE_SAMPLE,
                self._table.on_devices,
            )
            self._left_out[key] = left_out_predictions(self._table.first_device.platform)(
                vectors.addressable_data(0),
                self._table.starts(job),
                np.resize(sample.rows, size),
                np.resize(sample.labels, size),
                np.pad(shares.astype(np.float32), (0, size - len(sample))),
                class_slots(job.classes),
            )

        def verdict() -> Collapse | None:
            hits = np.asarray(self._left_out[key])[: len(sample)] == sample.labels
            ridge_accuracy = float(np.average(hits, weights=shares))
            return Collapse(accuracy, ridge_accuracy) if ridge_accuracy > bar else None

        return verdict


@jit_by_platform(is_intricate=True, static_argnames="slots")
def left_out_predictions(
    table: Float[Array, "row width"],
    starts: Int[Array, "layer"],
    rows: Int[Array, "item"],
    labels: Int[Array, "item"],
    shares: Float[Array, "item"],
    slots: int,
) -> Int[Array, "item"]:
    """Each item's class by ridge on all the others, from one fit to the mean standardised layer.

    The penalty makes float32 enough.
    """
    layers, roots = gather(table, starts, rows), jnp.sqrt(shares)[:, None]
    scaling = input_scaling(lambda _: (layers, shares), 1, 1, 1)
    centred = layers - scaling["input_mean"][:, None]
    inputs = (centred * scaling["input_factor"][:, None]).sum(0) * roots
    targets = jax.nn.one_hot(labels, slots)
    with jax.default_matmul_precision("highest"):
        target_shares = shares @ targets
        weighted, is_dual = roots * (targets - target_shares), len(inputs) <= inputs.shape[1]
        square = inputs @ inputs.T if is_dual else inputs.T @ inputs
        penalty = jnp.maximum(_PENALTY * jnp.trace(square) / inputs.shape[1], 1e-12)
        identity = jnp.eye(len(square), dtype=square.dtype)
        factor = jnp.linalg.cholesky(square + penalty * identity, symmetrize_input=False)
        # Its square takes targets to ridge's residuals in the dual, and otherwise to its fit.
        right = jnp.sqrt(penalty) * identity if is_dual else inputs.T
        half = jax.scipy.linalg.solve_triangular(factor, right, lower=True)
        residuals, remaining = half.T @ (half @ weighted), jnp.square(half).sum(0)
    if not is_dual:
        residuals, remaining = weighted - residuals, 1 - remaining
    # Leaving an item out divides its residual by one minus its leverage, the intercept's included.
    fitted = targets - residuals / (roots * jnp.maximum(remaining - shares, 1e-12)[:, None])
    return jnp.where(target_shares > 0, fitted, -jnp.inf).argmax(1)
