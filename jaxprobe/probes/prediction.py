"""Testing finished probes: many at a time, while the devices go on training."""

import dataclasses
import functools
import math
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Shaped

from jaxprobe.probes import ridge
from jaxprobe.probes.collapse import CollapseCheck, checked_sample, is_checked
from jaxprobe.probes.heads import Head, Weights, cross_entropy, gather
from jaxprobe.probes.job import Collapse, Job, Outcome, TrainedProbe, in_units
from jaxprobe.probes.programs import Program, repeat, runs_on_cpu
from jaxprobe.probes.waves import VectorTable
from jaxprobe.system.devices import next_power_of_two
from jaxprobe.tasks.task import Split

_SHORT_TILE, _LONG_TILE = 4096, 32768
_CPU_BLOCK, _VALUES_PER_BLOCK = 256, 2**25
# A call takes this many tiles on each device; on a CPU, fewer if they would pass this many results.
_MOST_TILES, _CPU_RESULTS = 8, 2**15
# Each holds its results in the devices' memory until it is collected.
_MOST_CALLS_UNCOLLECTED = 4
# A tile waits this long for others to fill its call.
_PATIENCE_SECONDS = 1


class Tile(NamedTuple):
    """A probe, and some of the rows that it is applied to."""

    weights: Weights
    classes: Int[Array, ""]
    starts: Int[Array, "layer"]
    # The unaltered vectors are view 0.
    subtracted: Float[Array, "layer view width"]
    views: Int[Array, ""]
    size: Int[Array, ""]
    rows: Int[Array, "capacity"]
    labels: Int[Array, "capacity"]


class _Kind(NamedTuple):
    """What tiles must agree on to share a program."""

    head: Head
    view_slots: int
    capacity: int


@dataclasses.dataclass(eq=False)
class _Test:
    """The jobs, by index, that share a probe and its test rows."""

    jobs: dict[int, Job]
    probe: TrainedProbe
    tiles: int = 0
    # Predictions, losses and scores, a tile at a time.
    results: list[list[np.ndarray]] = dataclasses.field(default_factory=list)

    @property
    def job(self) -> Job:
        return next(iter(self.jobs.values()))

    @functools.cached_property
    def splits(self) -> dict[str, Split]:
        """What the probe is applied to, in order."""
        job, splits = self.job, {"test": self.job.test}
        if job.ridge_penalty is None and math.isnan(self.probe.validation_score):
            splits["validation"] = job.validation
        if any(map(is_checked, self.jobs.values())):
            splits["sample"] = checked_sample(job.train)
        return splits


Outcomes = Iterator[tuple[int, Outcome]]


class Predictor:
    """Turns the probes of `jobs` into outcomes. Making it sets its programs compiling."""

    def __init__(self, jobs: Sequence[Job], table: VectorTable, matmul_precision: str) -> None:
        self._table, self._is_cpu = table, runs_on_cpu(table.mesh)
        self._view_slots = next_power_of_two(1 + max((len(job.views) for job in jobs), default=0))
        self._check = CollapseCheck(table)
        self._waiting: dict[_Kind, list[tuple[_Test, Tile]]] = defaultdict(list)
        self._last_started = time.monotonic()
        # For each call: the test and size of each of its tiles, its places, and its results.
        self._started: deque[tuple[list[tuple[_Test, int]], list[int], Any]] = deque()
        self._judged: list[tuple[_Test, Outcome, Callable[[], Collapse | None]]] = []
        self._programs = {
            kind: self._program(kind, matmul_precision)
            for kind in dict.fromkeys(map(self._kind, jobs))
        }

    def add(self, jobs: Mapping[int, Job], probe: TrainedProbe) -> Outcomes:
        """Queues the jobs that share `probe`. Yields earlier outcomes if too many are pending."""
        by_test: dict[str, dict[int, Job]] = defaultdict(dict)
        for index, job in jobs.items():
            by_test[job.test_id if len(jobs) > 1 else ""][index] = job
        for twins in by_test.values():
            test = _Test(twins, probe)
            kind = self._kind(test.job)
            for tile in self._tiles(kind, test):
                self._waiting[kind].append((test, tile))
                if len(self._waiting[kind]) == self._tiles_per_call(kind):
                    self._start(kind)
                    yield from self._collect(_MOST_CALLS_UNCOLLECTED)

    def collect(self) -> Outcomes:
        """The outcomes of what the devices have been given."""
        yield from self._collect(0)
        if time.monotonic() - self._last_started > _PATIENCE_SECONDS:
            for kind in list(self._waiting):
                self._start(kind)

    def finish(self) -> Outcomes:
        for kind in list(self._waiting):
            self._start(kind)
        while self._started or self._judged:
            yield from self._collect(0)

    def _collect(self, left: int) -> Outcomes:
        judged, self._judged = self._judged, []
        for test, outcome, verdict in judged:
            checked = dataclasses.replace(outcome, collapse=verdict())
            for index, twin in test.jobs.items():
                yield index, checked if twin.checked else outcome
        while len(self._started) > left:
            owners, places, results = self._started.popleft()
            fetched = jax.device_get(results)
            for place, (test, size) in zip(places, owners, strict=False):
                test.results.append([part[place, :, :size] for part in fetched])
                if len(test.results) == test.tiles:
                    self._judged.append(self._judge(test))

    def _kind(self, job: Job) -> _Kind:
        is_short = len(job.test) <= 2 * _SHORT_TILE or job.objective == "distances"
        return _Kind(
            Head.of(job),
            self._view_slots if job.views else 1,
            _SHORT_TILE if is_short else _LONG_TILE,
        )

    def _tiles_per_call(self, kind: _Kind) -> int:
        fitting = _CPU_RESULTS // (kind.capacity * kind.view_slots) if self._is_cpu else _MOST_TILES
        return self._table.mesh.size * min(max(fitting, 1), _MOST_TILES)

    def _program(self, kind: _Kind, matmul_precision: str) -> Program:
        def array(*sizes: int, dtype: Any = np.int32) -> Any:
            return jax.ShapeDtypeStruct((self._tiles_per_call(kind), *sizes), dtype)

        head, rows = kind.head, array(kind.capacity)
        weights = {name: array(*shape, dtype=np.float32) for name, shape in head.shapes.items()}
        subtracted = array(head.mixed_layers, kind.view_slots, head.width, dtype=np.float32)
        tiles = Tile(
            weights, array(), array(head.mixed_layers), subtracted, array(), array(), rows, rows
        )
        fitting = next_power_of_two(_VALUES_PER_BLOCK // (head.mixed_layers * head.width) + 1) // 2
        block = _CPU_BLOCK if self._is_cpu else min(max(fitting, _CPU_BLOCK), kind.capacity)
        constants = (head, matmul_precision, block, self._is_cpu)
        return Program(
            predict_tiles, constants, self._table.mesh, (tiles,), (self._table.on_devices,)
        )

    def _tiles(self, kind: _Kind, test: _Test) -> Iterator[Any]:
        (head, view_slots, capacity), job, splits = kind, test.job, test.splits.values()
        subtracted = np.zeros((head.mixed_layers, view_slots, head.width), np.float32)
        for number, view in enumerate(job.views, 1):
            subtracted[:, number] = self._table.centroid(job, view)
        weights = {name: test.probe.weights[name] for name in head.shapes}
        views, size = np.int32(len(job.views) + 1), sum(map(len, splits))
        shared = (weights, np.int32(job.classes), self._table.starts(job), subtracted, views)
        test.tiles = -(-size // capacity)
        rows, labels = np.zeros((2, test.tiles * capacity), np.int32)
        np.concatenate([split.rows for split in splits], out=rows[:size])
        rows[size:] = rows[0]  # other rows of the table may be unfilled
        if job.objective == "classes":
            np.concatenate([split.labels for split in splits], out=labels[:size])
        for first in range(0, size, capacity):
            part = slice(first, first + capacity)
            yield Tile._make(
                [*shared, np.int32(min(size - first, capacity)), rows[part], labels[part]]
            )

    def _start(self, kind: _Kind) -> None:
        owned, count = self._waiting.pop(kind), self._tiles_per_call(kind)
        # One on each device, then round again.
        places = np.arange(count).reshape(self._table.mesh.size, -1).T.ravel().tolist()
        tiles = [owned[0][1]._replace(size=np.int32(0))] * count  # type: ignore[arg-type]
        for place, (_, tile) in zip(places, owned, strict=False):
            tiles[place] = tile
        batch = jax.tree.map(lambda *leaves: np.array(leaves), *tiles)
        results = jax.copy_to_host_async(self._programs[kind](batch, self._table.on_devices))
        self._started.append(([(test, int(tile.size)) for test, tile in owned], places, results))
        self._last_started = time.monotonic()

    def _judge(self, test: _Test) -> tuple[_Test, Outcome, Callable[[], Collapse | None]]:
        job, probe, views = test.job, test.probe, len(test.job.views) + 1
        found, lost, margins = (
            np.hstack([part[:views] for part in parts]) for parts in zip(*test.results, strict=True)
        )
        test.results.clear()
        if job.objective == "numbers":
            found = in_units(probe.weights, found)
            lost = np.square(
                found - np.concatenate([split.labels for split in test.splits.values()])
            )
        size = len(job.test)
        if "validation" in test.splits:
            part, validation = slice(size, size + len(job.validation)), job.validation
            scores = lost[0, part] / probe.weights.get("target_deviation", 1) ** 2
            if job.stops_on_accuracy:
                scores = -1.0 * (found[0, part] == validation.labels)
            score = float(np.average(scores, weights=validation.weights))
            probe = dataclasses.replace(probe, validation_score=score)
        elif math.isnan(probe.validation_score):
            probe = ridge.with_validation_score(job, probe, self._table)
        outcome = Outcome(probe, found[0, :size], lost[0, :size], found[1:, :size], lost[1:, :size])
        if job.classes == 2:
            outcome = dataclasses.replace(outcome, scores=margins[0, :size])
        if "sample" not in test.splits:
            return test, outcome, lambda: None
        return test, outcome, self._check.judge(job, found[0, -len(test.splits["sample"]) :])


def predict_tiles(
    head: Head,
    matmul_precision: str,
    block: int,
    skips_padding: bool,
    tiles: Tile,
    table: Float[Array, "row width"],
) -> tuple[Shaped[Array, "tile view item *rank"], ...]:
    """Each view's predictions and cross-entropies, and the first view's logit differences.

    Numbers are still scaled. They and distances have only the predictions.
    """

    def predict_tile(tile: Tile) -> tuple[Array, ...]:
        weights, subtracted, shape = (
            tile.weights,
            tile.subtracted,
            (tile.subtracted.shape[1], len(tile.rows)),
        )
        if head.standardise:
            subtracted = subtracted * weights["input_factor"][:, None]
        shifts = head.project(weights, subtracted)

        def add_block(carry: tuple[Any, tuple[Array, ...]]) -> tuple[Any, tuple[Array, ...]]:
            done, results = carry
            rows, labels = (
                jax.lax.dynamic_slice_in_dim(part, done, block) for part in (tile.rows, tile.labels)
            )
            # The projection is linear, so all views share the one large matmul.
            projected = head.project(
                weights, head.standardised(weights, gather(table, tile.starts, rows))
            )

            def add_view(carry: tuple[Any, tuple[Array, ...]]) -> tuple[Any, tuple[Array, ...]]:
                number, results = carry
                # The last view goes first, so that the first one's differences are those that stay.
                view, parts = jnp.maximum(tile.views - 1 - number, 0), [projected]
                if head.objective != "distances":
                    logits = head.logits(weights, projected - shifts[view], tile.classes)
                    parts = [logits[:, 0]]
                if head.objective == "classes":
                    margins = logits[:, 1] - logits[:, 0]
                    parts = [logits.argmax(-1), cross_entropy(logits, labels), margins]
                written = [
                    jax.lax.dynamic_update_slice(whole, part[None], (view, done, 0)[: whole.ndim])
                    for whole, part in zip(results, parts, strict=False)
                ]
                return number + 1, (*written, *results[len(written) :])

            turns = None if skips_padding and len(shifts) > 1 else len(shifts)
            return done + block, repeat(
                add_view, (0, results), lambda carry: carry[0] < tile.views, turns
            )[1]

        if head.objective == "classes":
            empty: Any = (jnp.zeros(shape, jnp.int32), jnp.zeros(shape), jnp.zeros((1, shape[1])))
        else:
            rank = (head.class_slots,) if head.objective == "distances" else ()
            empty = (jnp.zeros((*shape, *rank)), jnp.zeros((shape[0], 0)), jnp.zeros((1, 0)))
        turns = None if skips_padding else len(tile.rows) // block
        return repeat(add_block, (0, empty), lambda carry: carry[0] < tile.size, turns)[1]

    with jax.default_matmul_precision(matmul_precision):
        return jax.lax.map(predict_tile, tiles)
