"""Ridge probes for every feature and fold, in closed form.

All of a language's sentences have one label, so a ridge fit depends on them only through the
language's mean and the scatter about it. A held-out language's mean score is then a fixed linear
map of the training languages' labels, which makes thousands of redrawn labellings affordable.

The scatter within languages and the penalty come from all of a fold's training languages, with a
value for the feature or not. So one factorisation per fold serves every feature.
"""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxprobe.analyses.held_out.tasks.features import HeldOutFeature
from jaxprobe.analyses.held_out.tasks.sentences import HALVES
from jaxprobe.errors import JaxprobeError
from jaxprobe.probes.ridge import padded_blocks, solve
from jaxprobe.system.devices import one_blas_thread
from jaxprobe.vectors.matrices import Vectors

# Sets of languages are padded to these sizes, so that few shapes are compiled.
_SIZE_MULTIPLE, _FEW_HELD = 32, 8
_ROUNDING = 1e-5

# By half, then by language.
Rows = Sequence[Sequence[Int[np.ndarray, "row"]]]
# Takes a task's targets to its languages' held-out scores. An entry is zero where the column's
# language does not train the probe of the row's.
LabelMap = Float[np.ndarray, "voter voter"]


class Kernels(NamedTuple):
    """Inner products of language means, under one fold's penalised scatter."""

    # The training half with itself, and the scored half with the training half.
    train: Float[Array, "half language language"]
    test: Float[Array, "half language language"]


class KernelFold(NamedTuple):
    held: Bool[np.ndarray, "language"]
    trains: Bool[np.ndarray, "language"]
    kernels: Kernels


class Sweep(NamedTuple):
    """All that later steps need of one layer."""

    maps: list[LabelMap]
    # Inner products of the languages' mean vectors, in the probes' metric.
    similarity: Float[np.ndarray, "language language"]


def sweep(
    folds: Iterable[KernelFold],
    tasks: Sequence[HeldOutFeature],
    may_train: Bool[np.ndarray, "language"],
) -> Sweep:
    """Call this under `precisely`."""
    similarity = np.zeros((len(may_train), len(may_train)))
    language_sets = {task.languages.tobytes(): task.languages for task in tasks}
    maps = {key: np.zeros((len(voters),) * 2, np.float32) for key, voters in language_sets.items()}
    for held, trains, kernels in folds:
        if may_train[held].any():
            similarity += np.asarray(kernels.train).sum(0)
        with one_blas_thread():
            solved = [
                (key, held[voters], trains[voters], _solve_fold(kernels, voters, held, trains))
                for key, voters in language_sets.items()
                if held[voters].any()
            ]
            for key, rows, columns, found in solved:
                maps[key][np.ix_(rows, columns)] = np.asarray(found)[: rows.sum(), : columns.sum()]
    if not (np.isfinite(similarity).all() and all(np.isfinite(own).all() for own in maps.values())):
        raise JaxprobeError("Ridge has no solution for these vectors. Raise ridge_penalty.")
    return Sweep([maps[task.languages.tobytes()] for task in tasks], similarity)


def class_scores(
    map_: LabelMap, task: HeldOutFeature, trains_on: Bool[np.ndarray, "voter voter"]
) -> Float[np.ndarray, "voter class"]:
    """Targets are one-hot labels over the size of the class among the fold's training languages.

    A language votes for the class with its highest score.
    """
    members = np.eye(task.classes, dtype=np.float32)[task.labels]
    return map_ @ members / np.maximum(trains_on @ members, 1)


def _solve_fold(
    kernels: Kernels,
    voters: Int[np.ndarray, "voter"],
    held: Bool[np.ndarray, "language"],
    trains: Bool[np.ndarray, "language"],
) -> Float[Array, "test train"]:
    size, tested = len(voters) + -len(voters) % _SIZE_MULTIPLE, voters[held[voters]]
    test = _padded(tested, _FEW_HELD if len(tested) <= _FEW_HELD else size)
    return dual_map(kernels, _padded(voters[trains[voters]], size), test)


def _padded(languages: Int[np.ndarray, "language"], size: int) -> Int[np.ndarray, "size"]:
    padded = np.full(size, -1, np.int32)
    padded[: len(languages)] = languages
    return padded


@jax.jit
def dual_map(
    kernels: Kernels, train: Int[Array, "train"], test: Int[Array, "test"]
) -> Float[Array, "test train"]:
    """Ridge in its dual form, on vectors centred at the training languages' mean. -1 is padding."""
    real = train >= 0
    count = real.sum()

    def solve_half(gram: Array, cross: Array) -> Array:
        gram, cross = gram[train][:, train] * real, cross[test][:, train] * real
        centre = gram.sum(0, where=real[:, None]) / count
        gram, cross = (
            (part - part.sum(1, keepdims=True) / count) * real
            for part in (gram - centre, cross - centre)
        )
        return solve(gram * real[:, None], cross.T, count).T

    return jax.vmap(solve_half)(*kernels).mean(0)


def kernel_folds(
    vectors: Vectors,
    rows: Rows,
    groups: Int[np.ndarray, "language"],
    may_train: Bool[np.ndarray, "language"],
    penalty: float,
    standardise: bool,
) -> Iterator[KernelFold]:
    """Each group is held out in turn. Languages that may not train are only ever scored.

    `penalty` is a share of the training vectors' mean variance, after any standardising.
    """
    means = np.array([[vectors.read(own).mean(0, np.float64) for own in half] for half in rows])
    # Centring changes no score, and keeps rounding small.
    centred, origins = jax.device_put((means - means[:, may_train].mean((0, 1)), list(means)))

    def scatters(chosen: Bool[np.ndarray, "language"]) -> list[Array]:
        languages = np.flatnonzero(chosen)
        return [_scatter(vectors, rows[half], origins[half], languages) for half in HALVES]

    # Below this, a dimension's variance is float32's rounding, and standardising ignores it.
    least = np.square(np.finfo(np.float32).eps * np.abs(means[:, may_train]).max((0, 1)))
    totals = scatters(may_train)
    # Groups that never train take nothing from the others, so one fold serves them all.
    groups = np.where(np.isin(groups, groups[may_train]), groups, -1)
    for group in np.unique(groups):
        held = groups == group
        trains = may_train & ~held
        lost = scatters(held & may_train) if group >= 0 else list(map(jnp.zeros_like, totals))
        kernels = kernels_without(
            ~trains, totals, lost, centred, penalty, least if standardise else None
        )
        yield KernelFold(held, trains, kernels)


@jax.jit
def kernels_without(
    held: Bool[Array, "language"],
    totals: list[Float[Array, "width width"]],
    held_scatters: list[Float[Array, "width width"]],
    means: Float[Array, "half language width"],
    penalty: float,
    least_variances: Float[Array, "width"] | None = None,
) -> Kernels:
    """One fold's kernels, from each half's scatter in all languages and in those held out.

    With `least_variances`, each dimension is first scaled by the fold's training languages.
    """
    train, test = [], []
    for half in HALVES:
        scatter = (totals[half] - held_scatters[half]) / (~held).sum()
        variances, own = scatter.diagonal() + means[half].var(0, where=~held[:, None]), means
        if least_variances is not None:
            # Taking the held-out languages' scatter from the total leaves rounding as well.
            rounding = _ROUNDING * totals[half].diagonal() / (~held).sum()
            varies = variances > jnp.maximum(least_variances, rounding)
            factors = jnp.where(varies, jax.lax.rsqrt(jnp.where(varies, variances, 1)), 0)
            scatter, own = scatter * jnp.outer(factors, factors), means * factors
            variances = varies.astype(variances.dtype)
        variance = variances.mean()
        # Vectors that are all alike have no variance, and score zero whatever the penalty.
        solved = solve(scatter, own[half].T, jnp.where(variance > 0, penalty * variance, 1))
        train.append(own[half] @ solved)
        test.append(own[1 - half] @ solved)
    return Kernels(jnp.stack(train), jnp.stack(test))


def _scatter(
    vectors: Vectors,
    rows: Sequence[Int[np.ndarray, "row"]],
    means: Float[Array, "all width"],
    languages: Int[np.ndarray, "language"],
) -> Float[Array, "width width"]:
    """The sum of these languages' covariance matrices."""
    sizes = np.array([len(rows[language]) for language in languages])
    joined, owners = (
        np.concatenate([rows[language] for language in languages]),
        languages.repeat(sizes),
    )
    total = None
    for places, shares in padded_blocks((1 / sizes).repeat(sizes)):
        block = vectors.take(joined[places])
        # Waiting keeps the queue from holding every block.
        total = add_scatter(jax.block_until_ready(total), block, means, owners[places], shares)
    assert total is not None
    return total


@functools.partial(jax.jit, donate_argnames="total")
def add_scatter(
    total: Float[Array, "width width"] | None,
    vectors: Float[Array, "item width"],
    means: Float[Array, "language width"],
    owners: Int[Array, "item"],
    shares: Float[Array, "item"],
) -> Float[Array, "width width"]:
    offsets = vectors - means[owners]
    scatter = (offsets * shares[:, None]).T @ offsets
    return scatter if total is None else total + scatter
