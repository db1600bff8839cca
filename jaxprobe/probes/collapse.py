"""Noticing a probe that failed to learn what ridge finds in the same vectors.

Both are judged on a sample of the training rows, since validation and test rows may be of other
languages, where a healthy probe and ridge can differ widely. The probe is scored on rows that it
has seen, and ridge on rows left out of its fit. So doubt favours the probe, and labels that are
noise raise no alarm.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxprobe.probes.heads import input_factors
from jaxprobe.probes.job import Collapse, Job, remembered
from jaxprobe.probes.ridge import solve
from jaxprobe.probes.waves import VectorTable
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


class CollapseCheck:
    """Judges the probes of one wave. Seeds and heads share a ridge fit."""

    def __init__(self, table: VectorTable) -> None:
        self._table = table
        self._ridge_accuracies: dict[tuple[tuple[Vectors, ...], Split], float] = {}

    def judge(self, job: Job, predictions: Int[np.ndarray, "item"]) -> Collapse | None:
        """`predictions` are the probe's, for `checked_sample(job.train)`."""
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
            return None
        if (key := (job.vectors, sample)) not in self._ridge_accuracies:
            layers = [self._table.read(matrix, sample.rows) for matrix in job.vectors]
            with jax.default_device(self._table.first_device):
                hits = left_out_predictions(layers, sample.labels, shares) == sample.labels
            self._ridge_accuracies[key] = float(np.average(hits, weights=shares))
        ridge_accuracy = self._ridge_accuracies[key]
        return Collapse(accuracy, ridge_accuracy) if ridge_accuracy > bar else None


def left_out_predictions(
    layers: list[Float[np.ndarray, "item width"]],
    labels: Int[np.ndarray, "item"],
    shares: Float[np.ndarray, "item"],
) -> Int[np.ndarray, "item"]:
    """Each item's class by ridge on all the others, from one fit to the mean standardised layer."""
    count, roots = len(labels), np.sqrt(shares)[:, None]
    inputs = np.zeros(
        (_SAMPLE if count <= _SAMPLE else _LARGE_SAMPLE, layers[0].shape[1]), np.float32
    )
    for layer in layers:
        centred = layer - (mean := shares @ layer)
        inputs[:count] += centred * (roots * input_factors(mean, shares @ centred**2))
    classes, numbers = np.unique(labels, return_inverse=True)
    targets = numbers[:, None] == np.arange(len(classes))
    residual_map = np.asarray(dual_residual_map(inputs))[:count, :count]
    residuals = residual_map @ (roots * (targets - shares @ targets)) / roots
    # Leaving an item out divides its residual by one minus its leverage, the intercept's included.
    remaining = np.maximum(residual_map.diagonal() - shares, 1e-12)
    return classes[(targets - residuals / remaining[:, None]).argmax(1)]


@jax.jit
def dual_residual_map(inputs: Float[Array, "item width"]) -> Float[Array, "item item"]:
    """λ(K + λ)⁻¹, which takes targets to ridge's residuals. This penalty makes float32 enough."""
    gram = jnp.matmul(inputs, inputs.T, precision="highest")
    penalty = jnp.maximum(_PENALTY * jnp.trace(gram) / inputs.shape[1], 1e-12)
    return penalty * solve(gram, jnp.eye(len(gram), dtype=gram.dtype), penalty)
