"""Ridge regression in closed form: the solver that all uses share, and ridge probes."""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Float64, Int
from numpy.typing import DTypeLike

from jaxprobe.errors import JaxprobeError
from jaxprobe.probes.heads import Weights, class_slots, input_factors
from jaxprobe.probes.job import Job, TrainedProbe, target_scaling
from jaxprobe.probes.waves import VectorTable
from jaxprobe.system.devices import precisely
from jaxprobe.tasks.task import Split

_LONG_BLOCK, _SHORT_BLOCK = 1024, 128
_BLOCKS_IN_FLIGHT = 16
_PANELS, _NARROWEST_PANEL = 4, 128
# From this penalty on, the rounding of float32 products is too small to move a solution.
_FIRM_PENALTY = 0.1


@jax.jit
def solve(
    matrix: Float[Array, "size size"], right: Float[Array, "size column"], penalty: Any
) -> Float[Array, "size column"]:
    """(matrix + penalty · I)⁻¹ right, for a covariance or Gram matrix. NaN if that is singular."""
    penalised = matrix + penalty * jnp.eye(len(matrix), dtype=matrix.dtype)
    # It is symmetric, and its transpose is already in the order that LAPACK wants.
    factor = jax.lax.linalg.cholesky(penalised.T, symmetrize_input=False)
    return jax.scipy.linalg.cho_solve((factor, True), right)


def padded_blocks(
    shares: Float[np.ndarray, "item"],
) -> Iterator[tuple[Int[np.ndarray, "block"], Float[np.ndarray, "block"]]]:
    """Places and their shares, in blocks of only two lengths. Padding has a share of zero."""
    first, count = 0, len(shares)
    while first < count:
        size = _LONG_BLOCK if count - first > _LONG_BLOCK * 3 // 4 else _SHORT_BLOCK
        places = np.arange(first, first + size)
        clipped = np.minimum(places, count - 1)
        yield clipped, shares[clipped] * (places < count)
        first += size


class Moments(NamedTuple):
    """Weighted population moments of vectors and their targets: one-hot labels, or numbers."""

    mean: Float64[np.ndarray, "width"]
    covariance: Float64[np.ndarray, "width width"]
    # These two are padded with zeros, to a head's slots.
    target_mean: Float64[np.ndarray, "slot"]
    cross_covariance: Float64[np.ndarray, "width slot"]


def _targets(
    labels: np.ndarray, slots: int, scaling: dict[str, np.ndarray]
) -> Float64[np.ndarray, "item slot"]:
    if not scaling:
        return (labels[:, None] == np.arange(slots)).astype(np.float64)
    scaled = (labels.astype(np.float64) - scaling["target_mean"]) / scaling["target_deviation"]
    return scaled[:, None] * (np.arange(slots) == 0)


def moments_of(
    read: Callable[[np.ndarray], Any],
    split: Split,
    classes: int,
    are_numbers: bool,
    product_dtype: DTypeLike = np.float64,
) -> Moments:
    """`read` gives the vectors of a block of rows. Call this under `precisely`."""
    shares = np.ones(len(split)) if split.weights is None else split.weights.astype(np.float64)
    slots, scaling = class_slots(classes), target_scaling(split) if are_numbers else {}
    # Sums are taken around a point near the mean, so that a large mean costs no precision.
    spread_out = np.linspace(0, len(split) - 1, _SHORT_BLOCK).astype(int)
    origin = _mean_row(read(split.rows[spread_out]), np.dtype(product_dtype))
    width, target_mean = len(origin), np.zeros(slots)
    sums = (np.zeros(width), np.zeros((width, width)), np.zeros((slots, width)))
    for number, (places, block_shares) in enumerate(padded_blocks(shares / shares.sum())):
        vectors, targets = read(split.rows[places]), _targets(split.labels[places], slots, scaling)
        if not number % _BLOCKS_IN_FLIGHT:
            jax.block_until_ready(sums)  # or the queue would come to hold every block
        sums = add_moments(sums, vectors, origin, targets, block_shares)
        target_mean += block_shares @ targets
    offset, upper, cross_products = (np.asarray(total, np.float64) for total in sums)
    return Moments(
        mean=np.asarray(origin) + offset,
        covariance=np.triu(upper) + np.triu(upper, 1).T - np.outer(offset, offset),
        target_mean=target_mean,
        cross_covariance=cross_products.T - np.outer(offset, target_mean),
    )


@functools.partial(jax.jit, static_argnames="dtype")
def _mean_row(vectors: Float[Array, "item width"], dtype: np.dtype) -> Float[Array, "width"]:
    return vectors.mean(0).astype(jax.dtypes.canonicalize_dtype(dtype))


@functools.partial(jax.jit, donate_argnames="sums")
def add_moments(
    sums: tuple[Array, Array, Array],
    vectors: Float[Array, "item width"],
    origin: Float[Array, "width"],
    targets: Float[Array, "item slot"],
    shares: Float[Array, "item"],
) -> tuple[Array, Array, Array]:
    """Multiplies in the dtype of `origin`. The square is symmetric, so only its top is kept up."""
    offsets = vectors - origin
    weighted = offsets * shares[:, None].astype(origin.dtype)
    total, upper, cross_products = sums
    step = max(-(-len(origin) // _PANELS), _NARROWEST_PANEL)
    for first in range(0, len(origin), step):
        panel = slice(first, first + step)
        products = upper[panel, first:] + weighted[:, panel].T @ offsets[:, first:]
        upper = jax.lax.dynamic_update_slice(upper, products, (first, first))
    return total + shares @ offsets, upper, cross_products + (targets.T * shares) @ offsets


def fit_ridges(jobs: Sequence[Job], table: VectorTable) -> Iterator[tuple[Job, TrainedProbe]]:
    """Jobs that try several penalties on the same rows share the pass over them."""
    alike = defaultdict(list)
    for job in jobs:
        dtype = np.float32 if (job.ridge_penalty or 0) >= _FIRM_PENALTY else np.float64
        alike[job.vectors[0], job.train, job.classes, job.objective == "numbers", dtype].append(job)
    for (matrix, train, classes, are_numbers, dtype), members in alike.items():
        read = functools.partial(table.read_on_device, matrix)
        with precisely(table.first_device):
            moments = moments_of(read, train, classes, are_numbers, dtype)
            probes = [TrainedProbe(_weights(job, moments), 0, 0) for job in members]
        for job, probe in zip(members, probes, strict=True):
            yield job, with_validation_score(job, probe, table)


def _weights(job: Job, moments: Moments) -> dict[str, np.ndarray]:
    """W = (Σxx + penalty · mean variance · I)⁻¹ Σxy, as the weights of a linear head."""
    mean, covariance, target_mean, cross_covariance = moments
    weights: dict[str, np.ndarray] = {}
    if job.settings.standardise:
        factors = input_factors(mean, covariance.diagonal())
        weights |= {"input_mean": mean[None], "input_factor": factors[None]}
        mean = (mean - mean.astype(np.float32)) * factors
        covariance = covariance * np.outer(factors, factors)
        cross_covariance = cross_covariance * factors[:, None]
    # Constant vectors have no variance to scale by, and get zero weights under any penalty.
    variance = max(covariance.diagonal().mean(), 1e-10 * np.mean(mean**2)) or 1.0
    assert job.ridge_penalty is not None
    solution = np.asarray(solve(covariance, cross_covariance, job.ridge_penalty * variance))
    if not np.isfinite(solution).all():
        raise JaxprobeError("Ridge has no solution for these vectors. Raise ridge_penalty.")
    weights |= {"kernel0": solution.T, "bias0": target_mean - mean @ solution}
    single = {name: np.asarray(array, np.float32, order="C") for name, array in weights.items()}
    return single | job.target_scaling


def with_validation_score(job: Job, probe: TrainedProbe, table: VectorTable) -> TrainedProbe:
    """Ridge's score is its squared error, or minus its accuracy if the job stops on that."""
    split, slots = job.validation, class_slots(job.classes)
    shares = np.ones(len(split)) if split.weights is None else split.weights.astype(np.float64)
    weights = {name: array for name, array in probe.weights.items() if "target" not in name}
    weights, started = jax.device_put(weights, table.first_device), []
    for number, (places, block_shares) in enumerate(padded_blocks(shares / shares.sum())):
        outputs = linear_outputs(weights, table.read_on_device(job.vectors[0], split.rows[places]))
        started.append((split.labels[places], block_shares, outputs))
        if number % _BLOCKS_IN_FLIGHT == _BLOCKS_IN_FLIGHT - 1:
            outputs.block_until_ready()
    score = 0.0
    for labels, block_shares, outputs in jax.device_get(started):
        if job.stops_on_accuracy:
            score -= block_shares @ (outputs[:, : job.classes].argmax(1) == labels)
        else:
            errors = outputs - _targets(labels, slots, job.target_scaling)
            score += block_shares @ np.square(errors).sum(1)
    return dataclasses.replace(probe, validation_score=float(score))


@jax.jit
def linear_outputs(
    weights: Weights, vectors: Float[Array, "item width"]
) -> Float[Array, "item slot"]:
    if "input_mean" in weights:
        vectors = (vectors - weights["input_mean"]) * weights["input_factor"]
    return jnp.matmul(vectors, weights["kernel0"].T, precision="highest") + weights["bias0"]
