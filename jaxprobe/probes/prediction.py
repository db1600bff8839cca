"""Testing finished probes: many at a time, while the devices go on training."""

import dataclasses
import functools
import math
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Shaped

from jaxprobe.probes import ridge
from jaxprobe.probes.collapse import CollapseCheck, checked_sample
from jaxprobe.probes.heads import Head, Weights, cross_entropy, gather
from jaxprobe.probes.job import Job, Outcome, TrainedProbe
from jaxprobe.probes.waves import VectorTable
from jaxprobe.system.devices import (
    jit_by_platform,
    next_power_of_two,
    per_device,
    shard,
    tuning_for,
)
from jaxprobe.tasks.task import Split

_SHORT_TILE, _LONG_TILE = 4096, 32768
# Each holds its results in the devices' memory until it is collected.
_MOST_BATCHES_UNCOLLECTED = 2


class Tile(NamedTuple):
    """A probe, and some of the rows that it is applied to."""

    weights: Weights
    classes: Int[Array, ""]
    starts: Int[Array, "layer"]
    # The unaltered vectors are view 0.
    subtracted: Float[Array, "layer view width"]
    size: Int[Array, ""]
    rows: Int[Array, "capacity"]
    labels: Shaped[Array, "capacity"]


@dataclasses.dataclass(eq=False)
class _Test:
    """The jobs, by index, that share a probe and its test rows."""

    jobs: dict[int, Job]
    probe: TrainedProbe
    # Predictions, losses and scores, a tile at a time.
    results: list[list[np.ndarray]] = dataclasses.field(default_factory=list)

    @property
    def job(self) -> Job:
        return next(iter(self.jobs.values()))

    @functools.cached_property
    def splits(self) -> dict[str, Split]:
        """What the probe is applied to, in order."""
        job, splits = self.job, {"test": self.job.test}
        if job.ridge_penalty is None:
            if math.isnan(self.probe.validation_score):
                splits["validation"] = job.validation
            if job.objective == "classes" and any(twin.checked for twin in self.jobs.values()):
                splits["sample"] = checked_sample(job.train)
        return splits


# A call on the devices: the test and size of each of its tiles, and its results.
_Call = tuple[list[tuple[_Test, int]], Any]
Outcomes = Iterator[tuple[int, Outcome]]


class Predictor:
    """Gathers probes until each device has its share, and turns them into outcomes."""

    def __init__(self, table: VectorTable, matmul_precision: str) -> None:
        self._table, self._matmul_precision = table, matmul_precision
        self._tuning = tuning_for(table.first_device.platform)
        self._batch_size = table.mesh.size * self._tuning.predicted_probes_per_device
        self._check = CollapseCheck(table)
        self._waiting: list[_Test] = []
        self._started: deque[tuple[list[_Test], list[_Call]]] = deque()

    def add(self, jobs: Mapping[int, Job], probe: TrainedProbe) -> Outcomes:
        """Queues the jobs that share `probe`. Yields earlier outcomes if too many are pending."""
        by_test: dict[str, dict[int, Job]] = defaultdict(dict)
        for index, job in jobs.items():
            by_test[job.test_id if len(jobs) > 1 else ""][index] = job
        for twins in by_test.values():
            self._waiting.append(_Test(twins, probe))
            if len(self._waiting) == self._batch_size:
                self._start()
                yield from self.collect(_MOST_BATCHES_UNCOLLECTED)

    def collect(self, left: int = 0) -> Outcomes:
        """The outcomes of what the devices have been given, except the last `left` batches."""
        while len(self._started) > left:
            tests, calls = self._started.popleft()
            for owners, results in calls:
                fetched = jax.device_get(results)
                for place, (test, size) in zip(self._places(), owners, strict=False):
                    test.results.append([part[place, :, :size] for part in fetched])
            for test in tests:
                yield from self._outcomes(test)

    def finish(self) -> Outcomes:
        self._start()
        return self.collect()

    def _places(self) -> list[int]:
        """The order in which a call's slots are filled: one on each device, then round again."""
        return np.arange(self._batch_size).reshape(self._table.mesh.size, -1).T.ravel().tolist()

    def _start(self) -> None:
        tests, self._waiting = self._waiting, []
        alike: dict[tuple[Head, int, int], list[tuple[_Test, Tile]]] = defaultdict(list)
        for test in tests:
            head = Head.of(test.job)
            for tile in self._tiles(head, test):
                alike[head, tile.subtracted.shape[1], len(tile.rows)].append((test, tile))
        calls = [
            self._call(head, tiles[first : first + self._batch_size])
            for (head, *_), tiles in alike.items()
            for first in range(0, len(tiles), self._batch_size)
        ]
        self._started.append((tests, calls))

    def _tiles(self, head: Head, test: _Test) -> Iterator[Any]:
        job, table, splits = test.job, self._table, test.splits.values()
        view_slots = next_power_of_two(len(job.views) + 1)
        subtracted = np.zeros((head.mixed_layers, view_slots, head.width), np.float32)
        for number, view in enumerate(job.views, 1):
            subtracted[:, number] = table.centroid(job, view)
        shared = (test.probe.weights, np.int32(job.classes), table.starts(job), subtracted)
        is_short = len(job.test) <= 2 * _SHORT_TILE or job.objective == "distances"
        capacity, size = _SHORT_TILE if is_short else _LONG_TILE, sum(map(len, splits))
        rows = np.zeros(size + -size % capacity, np.int32)
        labels = np.zeros(len(rows), np.float32 if job.objective == "numbers" else np.int32)
        np.concatenate([split.rows for split in splits], out=rows[:size])
        np.concatenate([split.labels for split in splits], out=labels[:size])
        for first in range(0, size, capacity):
            part = slice(first, first + capacity)
            yield Tile._make(
                [*shared, np.int32(min(size - first, capacity)), rows[part], labels[part]]
            )

    def _call(self, head: Head, owned: Sequence[tuple[_Test, Tile]]) -> _Call:
        tiles = [owned[0][1]._replace(size=np.int32(0))] * self._batch_size  # type: ignore[arg-type]
        for place, (_, tile) in zip(self._places(), owned, strict=False):
            tiles[place] = tile
        table = self._table
        batch = shard(jax.tree.map(lambda *leaves: np.array(leaves), *tiles), table.mesh)
        block = min(self._tuning.predicted_rows_per_device, len(tiles[0].rows))
        results = predict_tiles(table.first_device.platform)(
            head, self._matmul_precision, block, table.mesh, batch, table.on_devices
        )
        return [(test, int(tile.size)) for test, tile in owned], results

    def _outcomes(self, test: _Test) -> Outcomes:
        job, probe, views = test.job, test.probe, len(test.job.views) + 1
        ends = np.cumsum([len(split) for split in test.splits.values()])[:-1]
        predictions, losses, margins = (
            dict(
                zip(
                    test.splits,
                    np.split(np.hstack([part[:views] for part in parts]), ends, 1),
                    strict=True,
                )
            )
            for parts in zip(*test.results, strict=True)
        )
        if "validation" in test.splits:
            hits = predictions["validation"][0] == job.validation.labels
            scores = -1.0 * hits if job.stops_on_accuracy else losses["validation"][0]
            score = float(np.average(scores, weights=job.validation.weights))
            probe = dataclasses.replace(probe, validation_score=score)
        elif math.isnan(probe.validation_score):
            probe = ridge.with_validation_score(job, probe, self._table)
        found, lost = predictions["test"], losses["test"]
        outcome = Outcome(probe, found[0], lost[0], found[1:], lost[1:])
        if job.classes == 2:
            outcome = dataclasses.replace(outcome, scores=margins["test"][0])
        checked = outcome
        if "sample" in test.splits:
            collapse = self._check.judge(job, predictions["sample"][0])
            checked = dataclasses.replace(outcome, collapse=collapse)
        for index, twin in test.jobs.items():
            yield index, checked if twin.checked else outcome


@jit_by_platform(is_intricate=True, static_argnames=("head", "matmul_precision", "block", "mesh"))
def predict_tiles(
    head: Head,
    matmul_precision: str,
    block: int,
    mesh: jax.sharding.Mesh,
    tiles: Tile,
    table: Float[Array, "row width"],
) -> tuple[Shaped[Array, "tile view item *rank"], ...]:
    """Predictions and losses. A device takes one block of rows at a time, and skips padding."""

    def predict_tile(table: Array, tile: Tile) -> tuple[Array, ...]:
        weights, subtracted = tile.weights, tile.subtracted
        if head.standardise:
            subtracted = subtracted * weights["input_factor"][:, None]
        shifts = head.project(weights, subtracted)

        def add_block(index: Array, results: tuple[Array, ...]) -> tuple[Array, ...]:
            rows, labels = (array.reshape(-1, block)[index] for array in (tile.rows, tile.labels))
            # The projection is linear, so all views share the one large matmul.
            vectors = head.standardised(weights, gather(table, tile.starts, rows))
            projected = head.project(weights, vectors)

            def predict_view(shift: Array) -> tuple[Array, ...]:
                logits = head.logits(weights, projected - shift, tile.classes)
                answers = head.answers(weights, logits)
                if head.objective == "numbers":
                    return answers, jnp.square(answers - labels), answers
                margins = logits[:, 1] - logits[:, 0]
                return answers.astype(jnp.int32), cross_entropy(logits, labels), margins

            def write(whole: Array, part: Array) -> Array:
                return jax.lax.dynamic_update_slice_in_dim(whole, part, index * block, 1)

            if head.objective == "distances":
                return write(results[0], projected[None]), *results[1:]
            return jax.tree.map(write, results, jax.lax.map(predict_view, shifts))

        shape = (len(shifts), len(tile.rows))
        empty = (jnp.zeros(shape, tile.labels.dtype), *[jnp.zeros(shape, jnp.float32)] * 2)
        if head.objective == "distances":
            empty = (jnp.zeros((*shape, head.class_slots), jnp.float32), *[empty[1][:, :0]] * 2)
        return jax.lax.fori_loop(0, -(-tile.size // block), add_block, empty)

    def on_device(tiles: Tile, table: Array) -> tuple[Array, ...]:
        return jax.lax.map(functools.partial(predict_tile, table), tiles)

    with jax.default_matmul_precision(matmul_precision):
        return per_device(on_device, mesh, tiles, table)
