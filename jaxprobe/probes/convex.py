"""Linear probes with a penalty, which have one answer: logistic regression, or least squares.

The answer minimises mean loss + l2/2 · ‖kernel‖², with no penalty on the bias. It is found by
conjugate gradients on the whole training set, for all penalties at once, and preconditioned in the
principal axes of the vectors. Where rows are fewer than dimensions, the search stays in their span.
"""

import dataclasses
import functools
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Shaped

from jaxprobe.errors import JaxprobeError
from jaxprobe.probes.heads import class_slots, gather, input_scaling
from jaxprobe.probes.job import Finished, Job, TrainedProbe
from jaxprobe.probes.programs import Program, choose, each, repeat, runs_on_cpu
from jaxprobe.probes.waves import VectorTable
from jaxprobe.system.devices import next_power_of_two, one_blas_thread, shard

# Principal axes come from a matrix of at most this side, and from at most this many rows.
_MOST_AXES, _MOST_SAMPLED = 1024, 4096
_ROW_MULTIPLE, _CPU_BLOCK, _VALUES_PER_BLOCK = 32, 256, 2**23
# Logits that one problem holds, and values that the problems side by side hold in one array.
_MOST_LOGITS, _MOST_VALUES, _WIDEST = 2**24, 2**26, 32
_STRETCH, _STRETCHES_PER_CALL, _MOST_CALLS = 8, 4, 600
_NEWTON_STEPS = 2
# A stretch that moves the logits by less has converged: absolutely, and relative to their size.
_TOLERANCE, _RELATIVE_TOLERANCE = 2e-4, 1e-5
_TINY = 1e-30


@dataclasses.dataclass(frozen=True)
class Shape:
    """What problems must agree on to share their programs."""

    rows: int
    block: int
    width: int
    penalties: int
    outputs: int
    are_numbers: bool
    standardise: bool
    is_cpu: bool

    @property
    def is_in_span(self) -> bool:
        return self.rows < self.width and self.rows <= _MOST_AXES

    @property
    def features(self) -> int:
        return 1 + (self.rows if self.is_in_span else self.width)

    @property
    def stride(self) -> int:
        """Between the rows from which the axes are found."""
        return -(-self.rows // (_MOST_SAMPLED if self.width <= _MOST_AXES else _MOST_AXES))


class Problem(NamedTuple):
    """One training set under several penalties. Padding has a share of zero."""

    start: Int[Array, "1"]
    rows: Int[Array, "item"]
    labels: Shaped[Array, "item"]
    shares: Float[Array, "item"]
    is_seen: Bool[Array, "output"]
    penalties: Float[Array, "penalty"]


class Space(NamedTuple):
    mean: Float[Array, "width"]
    factor: Float[Array, "width"]
    axes: Float[Array, "width axis"]
    variances: Float[Array, "axis"]
    # In the span: the rows along the axes, with a last column of ones for the bias.
    features: Float[Array, "item feature"] | None


class Search(NamedTuple):
    """Features are the axes in the span, and otherwise the dimensions. The last is the bias."""

    weights: Float[Array, "penalty output feature"]
    direction: Float[Array, "penalty output feature"]
    gradient: Float[Array, "penalty output feature"]
    # The gradient times its preconditioned self.
    decrement: Float[Array, "penalty 1 1"]
    is_done: Bool[Array, ""]


def begin(shape: Shape, problems: Problem, table: Array) -> tuple[Space, Search]:
    """The axes are found in float64 where there is any, since a Gram matrix squares the scales."""

    def begin_one(problem: Problem) -> tuple[Space, Search]:
        def read(first: Array) -> tuple[Array, Array]:
            rows, shares = (
                jax.lax.dynamic_slice_in_dim(part, first, shape.block)
                for part in (problem.rows, problem.shares)
            )
            return gather(table, problem.start, rows), shares

        scaling = input_scaling(read, shape.rows, shape.block, shape.rows // shape.block)
        mean, factor = scaling["input_mean"][0], scaling["input_factor"][0]
        factor = factor if shape.standardise else jnp.ones_like(factor)
        shares = problem.shares[:: shape.stride].astype(float)
        roots = jnp.sqrt(shares / jnp.maximum(shares.sum(), _TINY))[:, None]
        vectors = gather(table, problem.start, problem.rows[:: shape.stride])[0].astype(float)
        sample, features = (vectors - mean) * factor * roots, None
        if len(sample) >= shape.width:
            variances, axes = jnp.linalg.eigh(sample.T @ sample)
        else:
            variances, mixes = jnp.linalg.eigh(sample @ sample.T)
            is_real = variances > 8 * jnp.finfo(variances.dtype).eps * variances[-1]
            deviations = jnp.sqrt(jnp.where(is_real, variances, 1))
            axes = sample.T @ (mixes * is_real / deviations)
            if shape.is_in_span:
                features = jnp.where(roots > 0, mixes * is_real * deviations / roots, 0)
                features = jnp.pad(features, ((0, 0), (0, 1)), constant_values=1)
        space = Space(mean, factor, axes, jnp.maximum(variances, 0), features)
        zeros = jnp.zeros((shape.penalties, shape.outputs, shape.features), jnp.float32)
        search = Search(zeros, zeros, zeros, zeros[:, :1, :1], ~problem.is_seen.any())
        return jax.tree.map(lambda array: array.astype(jnp.float32), space), search

    with jax.default_matmul_precision("highest"):
        return each(begin_one, problems)


def _held_shapes(shape: Shape, count: int) -> tuple[Space, Search]:
    """Those of what `begin` gives, so that `advance` need not wait for it to be traced."""

    def array(*sizes: int, dtype: Any = np.float32) -> Any:
        return jax.ShapeDtypeStruct((count, *sizes), dtype)

    width, axes = shape.width, min(shape.width, len(range(0, shape.rows, shape.stride)))
    features = array(shape.rows, shape.features) if shape.is_in_span else None
    weights = array(shape.penalties, shape.outputs, shape.features)
    return (
        Space(array(width), array(width), array(width, axes), array(axes), features),
        Search(weights, weights, weights, array(shape.penalties, 1, 1), array(dtype=bool)),
    )


def _products(shape: Shape, problem: Problem, space: Space, table: Array) -> tuple[Any, Any]:
    """From weights to logits, and its transpose. Many rows are read a block at a time."""
    if (features := space.features) is not None:
        return (lambda weights: weights @ features.T), (lambda errors: errors @ features)
    blocks = problem.rows.reshape(-1, shape.block)

    def read(rows: Array) -> Array:
        return gather(table, problem.start, rows)[0] - space.mean

    def forward(weights: Array) -> Array:
        kernel = weights[..., :-1] * space.factor
        logits = jax.lax.map(lambda rows: jnp.einsum("iw,pow->ipo", read(rows), kernel), blocks)
        return (
            jnp.einsum("ipo->poi", logits.reshape(shape.rows, *kernel.shape[:2]))
            + weights[..., -1:]
        )

    def backward(errors: Array) -> Array:
        def add(total: Array, block: tuple[Array, Array]) -> tuple[Array, None]:
            return total + block[1] @ read(block[0]), None

        parts = jnp.moveaxis(errors.reshape(*errors.shape[:2], *blocks.shape), 2, 0)
        total, _ = jax.lax.scan(add, jnp.zeros((*errors.shape[:2], shape.width)), (blocks, parts))
        return jnp.concatenate([total * space.factor, errors.sum(-1, keepdims=True)], -1)

    return forward, backward


def _stretch(shape: Shape, problem: Problem, space: Space, table: Array, search: Search) -> Search:
    forward, backward = _products(shape, problem, space, table)
    shares, is_seen, l2 = problem.shares, problem.is_seen[:, None], problem.penalties[:, None, None]
    decay = l2 * (jnp.arange(shape.features) < shape.features - 1)
    total = functools.partial(jnp.sum, axis=(1, 2), keepdims=True)

    def slopes(logits: Array) -> tuple[Array, Array]:
        """The loss's gradient in each logit, and its curvature there or the class's probability."""
        if shape.are_numbers:
            return 2 * (logits - problem.labels) * is_seen, jnp.full_like(logits, 2) * is_seen
        chances = jax.nn.softmax(jnp.where(is_seen, logits, -jnp.inf), 1)
        is_label = problem.labels == jnp.arange(shape.outputs)[:, None]
        # One less a probability near one would be all rounding.
        others = jnp.where(is_label, 0, chances)
        return jnp.where(is_label, -others.sum(1, keepdims=True), others), chances

    def centred(array: Array) -> Array:
        """Adding the same to every class changes nothing, so the search leaves that out."""
        if not shape.are_numbers:
            array -= (array * is_seen).sum(1, keepdims=True) / jnp.maximum(is_seen.sum(), 1)
        return array * is_seen

    def preconditioned(gradient: Array, curvature: Array) -> Array:
        kernel, bias, variances = gradient[..., :-1], gradient[..., -1:], space.variances
        if shape.is_in_span:
            kernel /= curvature * variances + l2
        else:
            # The axes are those of a sample, so it may have missed about this much variance.
            missed = jnp.median(variances) * 0.1
            along, rest = kernel @ space.axes, 1 / (curvature * missed + l2)
            along /= curvature * (variances + missed) + l2
            if len(variances) < shape.width:
                rest = 1 / (curvature * jnp.median(variances) * len(variances) / shape.width + l2)
                kernel = kernel * rest + (along - kernel @ space.axes * rest) @ space.axes.T
            else:
                kernel = along @ space.axes.T
        return centred(jnp.concatenate([kernel, bias / curvature], -1))

    def iterate(_: Any, carry: tuple[Search, Array]) -> tuple[Search, Array]:
        before, logits = carry
        errors, chances = slopes(logits)
        gradient = backward(errors * shares) + decay * before.weights
        bends = chances if shape.are_numbers else chances * (1 - chances)
        curvature = jnp.maximum((bends * shares).sum(-1, keepdims=True), 1e-8)
        descent = preconditioned(gradient, curvature)
        # Polak and Ribière's rule, which restarts by itself when the last direction is no help.
        kept = total(descent * (gradient - before.gradient)) / jnp.maximum(before.decrement, _TINY)
        direction = (
            jnp.where((kept > 0) & (before.decrement > _TINY), kept * before.direction, 0) - descent
        )
        change = forward(direction)
        reach = jnp.where(shares > 0, jnp.ptp(change, axis=1, keepdims=True), 0).max(
            2, keepdims=True
        )

        def newton_step(length: Array, errors: Array, chances: Array) -> Array:
            weights = before.weights + length * direction
            slope = total(errors * change * shares) + total(decay * weights * direction)
            spread = (
                change if shape.are_numbers else change - (chances * change).sum(1, keepdims=True)
            )
            bend = total(chances * spread**2 * shares) + total(decay * direction**2)
            step = -slope / jnp.maximum(bend, _TINY)
            if shape.are_numbers:
                return length + step
            # Curvature grows by at most exp(reach · step), so this much always descends.
            span = jnp.maximum(reach * abs(step), 1e-6)
            return length + step * jnp.log1p(span) / span

        length = newton_step(jnp.zeros_like(l2), errors, chances)
        for _ in range(0 if shape.are_numbers else _NEWTON_STEPS - 1):
            length = newton_step(length, *slopes(logits + length * change))
        weights, decrement = before.weights + length * direction, total(descent * gradient)
        return Search(
            weights, direction, gradient, decrement, before.is_done
        ), logits + length * change

    first = forward(search.weights)
    after, logits = jax.lax.fori_loop(0, _STRETCH, iterate, (search, first))
    moved, size = (jnp.sqrt(total(part**2 * shares)) for part in (logits - first, logits))
    is_done = ~(moved > _TOLERANCE + _RELATIVE_TOLERANCE * size).any()
    # One that has converged stays put, so its answer does not depend on its neighbours.
    return choose(search.is_done, search, after._replace(is_done=is_done))


def advance(
    shape: Shape, searches: Search, problems: Problem, spaces: Space, table: Array
) -> tuple[Search, tuple[Array, ...]]:
    """Also gives whether each is done, and its mean, factor, kernels and biases so far."""

    def advance_one(search: Search, problem: Problem, space: Space) -> Any:
        def turn(carry: tuple[Any, Search]) -> tuple[Any, Search]:
            return carry[0] + 1, _stretch(shape, problem, space, table, carry[1])

        def goes_on(carry: tuple[Any, Search]) -> Array:
            return (carry[0] < 8 * _STRETCHES_PER_CALL) & ~carry[1].is_done

        _, search = repeat(
            turn, (0, search), goes_on, None if shape.is_cpu else _STRETCHES_PER_CALL
        )
        kernels, biases = search.weights[..., :-1], search.weights[..., -1]
        kernels = kernels @ space.axes.T if shape.is_in_span else kernels
        return search, (search.is_done, space.mean, space.factor, kernels, biases)

    with jax.default_matmul_precision("highest"):
        return each(advance_one, searches, problems, spaces)


class Solver:
    """Solves the problems of one shape. Making it sets its programs compiling."""

    def __init__(self, shape: Shape, groups: Sequence[list[Job]], table: VectorTable) -> None:
        self._shape, self._groups, self._table = shape, groups, table
        devices = table.mesh.size
        values = max(
            shape.rows * shape.penalties * shape.outputs,
            shape.width * max(shape.block, min(shape.rows, _MOST_SAMPLED)),
        )
        width = min(_WIDEST, max(_MOST_VALUES // values, 1), -(-len(groups) // devices))
        self._count = devices * (1 if shape.is_cpu else width)
        problems, whole = self._stacked(groups[:1]), (table.on_devices,)
        self._begin = Program(begin, (shape,), table.mesh, (problems,), whole, in_float64=True)
        spaces, searches = _held_shapes(shape, self._count)
        held = (searches, problems, spaces)
        self._advance = Program(advance, (shape,), table.mesh, held, whole, donates_first=True)

    def solve(self, wanted: set[Job]) -> Iterator[Finished]:
        """The probes of the jobs in `wanted`. The devices have the next problems meanwhile."""
        groups = [group for group in self._groups if any(job in wanted for job in group)]
        table, started = self._table.on_devices, deque[Any]()
        with one_blas_thread():
            for first in range(0, len(groups), self._count):
                problems = shard(
                    self._stacked(part := groups[first : first + self._count]), self._table.mesh
                )
                spaces, searches = self._begin(problems, table)
                started.append(
                    (part, problems, spaces, *self._advance(searches, problems, spaces, table))
                )
                if len(started) > 1:
                    yield [pair for pair in self._finish(*started.popleft()) if pair[0] in wanted]
            if started:
                yield [pair for pair in self._finish(*started.popleft()) if pair[0] in wanted]

    def _finish(
        self,
        groups: Sequence[list[Job]],
        problems: Problem,
        spaces: Space,
        searches: Search,
        answers: Any,
    ) -> Iterator[tuple[Job, TrainedProbe]]:
        for _ in range(_MOST_CALLS):
            if np.asarray(answers[0]).all():
                break
            searches, answers = self._advance(searches, problems, spaces, self._table.on_devices)
        for group, is_done, mean, factor, kernels, biases in zip(
            groups, *jax.device_get(answers), strict=False
        ):
            if not (is_done and np.isfinite(kernels).all() and np.isfinite(biases).all()):
                raise JaxprobeError(
                    f"A linear probe has no answer that float32 can find with a penalty of "
                    f"{min(job.settings.l2 for job in group):g}. Raise it, or standardise."
                )
            for job, kernel, bias in zip(group, kernels, biases, strict=False):
                yield job, _probe(job, mean, factor, kernel, bias)

    def _stacked(self, groups: Sequence[list[Job]]) -> Problem:
        problems = [self._problem(group) for group in groups]
        spare = problems[0]._replace(is_seen=np.zeros_like(problems[0].is_seen))
        problems += [spare] * (self._count - len(groups))
        return jax.tree.map(lambda *leaves: np.stack(leaves), *problems)

    def _problem(self, group: list[Job]) -> Any:
        job, shape = group[0], self._shape
        train, labels = job.train, job.targets(job.train)
        shares = np.ones(len(train)) if train.weights is None else train.weights
        is_seen = np.arange(shape.outputs) == 0
        if not shape.are_numbers:
            is_seen = np.bincount(labels, shares, shape.outputs) > 0
        return Problem._make(
            [
                self._table.starts(job),
                np.resize(train.rows, shape.rows),
                np.resize(labels, shape.rows),
                np.pad(shares / shares.sum(), (0, shape.rows - len(train))).astype(np.float32),
                is_seen,
                np.array([member.settings.l2 for member in group], np.float32),
            ]
        )


def _probe(job: Job, mean: Any, factor: Any, kernel: Any, bias: Any) -> TrainedProbe:
    weights = dict(job.target_scaling)
    if job.objective == "classes":
        # A class that training lacks is never predicted, and costs about as much as a rare one.
        is_seen = np.bincount(job.train.labels, job.train.weights, len(bias)) > 0
        bias = np.where(is_seen, bias, np.float32(-np.log(len(job.train) + 1)))
    if job.settings.standardise:
        weights |= {"input_mean": mean[None], "input_factor": factor[None]}
    else:
        bias = (bias - kernel.astype(np.float64) @ mean).astype(np.float32)
    spare = class_slots(job.classes) - len(bias)
    weights |= {"kernel0": np.pad(kernel, ((0, spare), (0, 0))), "bias0": np.pad(bias, (0, spare))}
    return TrainedProbe(weights, 0, 0)


def problems_by_shape(
    jobs: Sequence[Job], table: VectorTable
) -> Iterator[tuple[Shape, list[list[Job]]]]:
    """Jobs that differ only in penalty are one problem."""
    alike = defaultdict(list)
    for job in jobs:
        alike[job.vectors, job.train, job.classes, job.objective, job.settings.standardise].append(
            job
        )
    by_shape = defaultdict(list)
    for (_, train, classes, objective, standardise), members in alike.items():
        # A lone output is padded: jax 0.10.2 can miscompile vmapped matrix-vector products.
        outputs = max(classes, 2) if classes <= 4 else classes + -classes % 4
        most = max(_MOST_LOGITS // (len(train) * outputs), 1)
        for first in range(0, len(members), most):
            group = members[first : first + most]
            key = (len(group), outputs, objective == "numbers", standardise)
            by_shape[next_power_of_two(max(len(train), _CPU_BLOCK)), key].append(group)
    is_cpu = runs_on_cpu(table.mesh)
    for (_, key), groups in by_shape.items():
        rows, width = max(len(group[0].train) for group in groups), groups[0][0].vectors[0].width
        rows += -rows % _ROW_MULTIPLE
        block = min(
            rows,
            _CPU_BLOCK
            if is_cpu and rows > _MOST_AXES
            else max(_VALUES_PER_BLOCK // width, _MOST_AXES),
        )
        yield Shape(rows + -rows % block, block, width, *key, is_cpu), groups
