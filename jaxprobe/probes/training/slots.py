"""The jobs that are on the devices: putting them in, keeping them going, and reading them out."""

from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from numpy.typing import DTypeLike

from jaxprobe.errors import JaxprobeError
from jaxprobe.probes.job import Finished, Job, TrainedProbe, remembered
from jaxprobe.probes.programs import Program
from jaxprobe.probes.training import trainer
from jaxprobe.probes.training.layout import Layout
from jaxprobe.probes.training.trainer import Examples, JobInputs, JobState, Span
from jaxprobe.probes.trees import Trees, all_distances
from jaxprobe.probes.waves import VectorTable
from jaxprobe.system.devices import next_power_of_two, replicate, shard, shareable_empty
from jaxprobe.tasks.task import Split

# Spare room costs no steps, and lets jobs of many sizes share one compiled program.
_LEAST_CAPACITY = 2**16
# The devices report after each round, which takes about a tenth of a second. In turn, it is this
# many products of a weight and an input, or this many steps.
_PRODUCTS_PER_ROUND, _MOST_STEPS_PER_ROUND = 2 * 10**9, 4096
_STRETCHES_PER_ROUND = 8
# Jobs can take turns in a narrower batch, which is quicker unless they fill this much of the wider.
_LEAST_FILLED = 0.6

# A split, and for numbers, the one that scales its labels.
_Part = tuple[Split, Split | None]


class Slots:
    """Room on the devices for any of `jobs`. Making it sets its programs compiling."""

    def __init__(self, layouts: Sequence[Layout], jobs: Sequence[Job], table: VectorTable) -> None:
        self._layout = layout = layouts[0]
        self._table, self._mesh = table, table.mesh
        # A split that jobs share is sent once.
        parts = {_part(job, split): job for job in jobs for split in (job.train, job.validation)}
        self._items = _spans({part: len(part[0]) for part in parts})
        self._counted = _spans({part: job.example_count(part[0]) for part, job in parts.items()})
        self._examples = _examples(parts, table)
        products = (
            max(job.work / job.steps_per_epoch for job in jobs) * layout.bucket.head.weight_count
        )
        self._budget = np.int32(np.clip(_PRODUCTS_PER_ROUND // products, 1, _MOST_STEPS_PER_ROUND))

        # Steps that jobs took, and that there was room for while the slowest device worked.
        self.steps = self.slot_steps = 0
        self.slot_of: dict[Job, int] = {}
        self._taken: dict[Job, int] = {}
        # For each round that is not yet read: its jobs' slots, its room for steps, and its report.
        self._rounds: deque[tuple[dict[Job, int], int, jax.Array]] = deque()
        self._leaving: list[tuple[dict[Job, int], JobState]] = []
        # An empty slot holds a stopped job with real inputs, so that its indices are valid.
        count = layout.slots * self._mesh.size
        self._inputs = jax.tree.map(
            lambda leaf: np.full((count, *leaf.shape), leaf), self._inputs_of(jobs[0])
        )
        self._states: Any = jax.tree.map(
            lambda leaf: np.zeros((count, *leaf.shape), leaf.dtype),
            trainer.state_layout(layout.bucket),
        )

        program = partial(Program, mesh=self._mesh, donates_first=True)
        held, group = (
            (self._states, self._inputs),
            np.zeros(layout.group * self._mesh.size, np.int32),
        )
        self._start = program(
            trainer.start, (layout,), sharded=(*held, group), whole=(self._examples,)
        )
        self._advance = {
            each.width: program(
                trainer.advance, (each,), sharded=held, whole=(self._examples, self._budget)
            )
            for each in layouts
        }
        self._read_out = Program(trainer.read_out, (), self._mesh, (self._states, group))

    @property
    def is_busy(self) -> bool:
        return bool(self.slot_of or self._leaving)

    def admit(
        self, waiting: deque[Job], saved: Callable[[Job, JobState], JobState | None] | None
    ) -> None:
        """Moves jobs to the emptiest devices. Each starts from its saved state, or else afresh."""
        layout, devices = self._layout, self._mesh.size
        is_taken, fresh, resumed = self._is_taken(), {}, {}
        while waiting and not is_taken.all():
            device = is_taken.sum(1).argmin()
            # The last jobs go to whichever devices fall idle first.
            if not layout.is_side_by_side and is_taken[device].sum() * devices > len(waiting):
                break
            job, slot = waiting.popleft(), int(device * layout.slots + is_taken[device].argmin())
            is_taken.flat[slot], self.slot_of[job], self._taken[job] = True, slot, 0
            _write(self._inputs, slot, self._inputs_of(job))
            if saved and (state := saved(job, trainer.state_layout(layout.bucket))):
                resumed[slot] = state
                self._taken[job] = int(state.epochs) * job.steps_per_epoch + int(state.step)
            else:
                fresh[job] = slot
        if not (fresh or resumed):
            return
        if resumed:
            self._states = jax.tree.map(np.array, self._states)
            for slot, state in resumed.items():
                _write(self._states, slot, state)
        # Copied, because a CPU device would go on using the very arrays that change here.
        inputs = jax.tree.map(np.array, self._inputs)
        self._states, self._sent = shard((self._states, inputs), self._mesh)
        self._examples = replicate(self._examples, self._mesh)
        for _, group in self._groups(fresh):
            self._states = self._start(self._states, self._sent, group, self._examples)

    def advance(self) -> None:
        """Queues a round of training, and returns at once."""
        if not self.slot_of:
            return
        most, layout = self._is_taken().sum(1).max(), self._layout
        filled = [width for width in self._advance if most >= _LEAST_FILLED * width]
        width = max(filled, default=min(self._advance))
        calls = _STRETCHES_PER_ROUND if layout.is_side_by_side else 1
        for _ in range(calls):
            self._states, report = self._advance[width](
                self._states, self._sent, self._examples, self._budget
            )
        report.copy_to_host_async()
        room = calls * width * layout.stretch if layout.is_side_by_side else 0
        self._rounds.append((dict(self.slot_of), room, report))

    def collect(self, drains: bool) -> Finished:
        """The probes that are ready. Unless it `drains`, the devices have a round to go on with."""
        finished = self._arrivals()
        while len(self._rounds) > (1 if self.slot_of and not drains else 0):
            self._read_report(*self._rounds.popleft())
        return finished + self._arrivals() if drains else finished

    def states(self) -> dict[Job, JobState]:
        """A copy of the state of each job that has begun, on the host."""
        begun = {job: slot for job, slot in self.slot_of.items() if self._taken[job]}
        return _unstacked(self._states, begun) if begun else {}

    def _read_report(self, slot_of: Mapping[Job, int], room: int, report: jax.Array) -> None:
        counts, stopped, steps = np.asarray(report).tolist(), {}, [0] * self._mesh.size
        for job in [job for job in slot_of if job in self.slot_of]:
            running, epochs, step = counts[slot_of[job]]
            taken = epochs * job.steps_per_epoch + step
            steps[slot_of[job] // self._layout.slots] += taken - self._taken[job]
            self._taken[job] = taken
            if not running:
                stopped[job] = self.slot_of.pop(job)
        self.steps += sum(steps)
        self.slot_steps += max(room, *steps) * len(steps)
        for places, group in self._groups(stopped):
            states = self._read_out(self._states, group)
            self._leaving.append((places, jax.copy_to_host_async(states)))

    def _arrivals(self) -> Finished:
        probes = []
        while self._leaving:
            places, states = self._leaving.pop(0)
            for job, state in _unstacked(states, places).items():
                if not state.best_epoch:
                    raise JaxprobeError(
                        "A probe diverged: its validation loss was never finite. "
                        "Lower its learning_rate, or check the scale of the vectors."
                    )
                weights: Any = state.best_weights | state.input_scaling | job.target_scaling
                counts = int(state.best_epoch), int(state.epochs)
                probes.append((job, TrainedProbe(weights, *counts, float(state.best_score))))
        return probes

    def _is_taken(self) -> np.ndarray:
        is_taken = np.zeros((self._mesh.size, self._layout.slots), bool)
        is_taken.flat[list(self.slot_of.values())] = True
        return is_taken

    def _groups(self, slot_of: Mapping[Job, int]) -> list[tuple[dict[Job, int], np.ndarray]]:
        """Each device's slots, a group at a time, with each job's place in its group."""
        slots, size, devices = self._layout.slots, self._layout.group, self._mesh.size
        groups: list[tuple[dict[Job, int], np.ndarray]] = []
        counts = [0] * devices
        for job, slot in slot_of.items():
            device = slot // slots
            number, place = divmod(counts[device], size)
            counts[device] += 1
            if number == len(groups):
                groups.append(({}, np.arange(slots, slots + size * devices, dtype=np.int32)))
            places, group = groups[number]
            places[job] = device * size + place
            group[places[job]] = slot % slots
        return groups

    def _inputs_of(self, job: Job) -> JobInputs:
        settings = job.settings
        fields: dict[str, Any] = {
            "key": job.random_key,
            "starts": self._table.starts(job),
            "train": self._counted[_part(job, job.train)],
            "validation": self._counted[_part(job, job.validation)],
            "train_items": self._items[_part(job, job.train)],
            "steps_per_epoch": np.int32(job.steps_per_epoch),
            "arrival": np.int32(len(self._taken)),
            "classes": np.int32(job.classes),
            "learning_rate": np.float32(settings.learning_rate),
            "l2": np.float32(settings.l2),
            "max_epochs": np.int32(settings.max_epochs),
            "epochs_per_check": np.int32(settings.epochs_per_check),
            "stop_on_accuracy": np.bool(job.stops_on_accuracy),
            "patience": np.int32(settings.patience),
            "reset_misses": np.bool(settings.reset_misses),
        }
        return JobInputs(**fields)


def _unstacked(states: JobState, places: Mapping[Job, int]) -> dict[Job, JobState]:
    leaves, structure = jax.tree.flatten(jax.device_get(states))
    return {
        job: jax.tree.unflatten(structure, [np.array(leaf[place]) for leaf in leaves])
        for job, place in places.items()
    }


def _write(batch: Any, slot: int, values: Any) -> None:
    for array, value in zip(jax.tree.leaves(batch), jax.tree.leaves(values), strict=True):
        array[slot] = value


def _part(job: Job, split: Split) -> _Part:
    return split, job.train if job.objective == "numbers" else None


def _spans(sizes: Mapping[_Part, int]) -> dict[_Part, Span]:
    ends = np.cumsum(list(sizes.values()))
    return {
        part: Span._make(np.array([end - size, size], np.int32))
        for (part, size), end in zip(sizes.items(), ends, strict=True)
    }


def _examples(jobs: Mapping[_Part, Job], table: VectorTable) -> Any:
    """On the host, but for the table."""

    def joined(parts: Iterable[np.ndarray], dtype: DTypeLike = np.int32) -> Any:
        size = sum(map(len, parts := list(parts)))
        # The spare room is never read.
        array = shareable_empty((next_power_of_two(max(size, _LEAST_CAPACITY)),), dtype)
        np.concatenate(parts, out=array[:size])
        return array

    splits, objective, trees = (
        [split for split, _ in jobs],
        next(iter(jobs.values())).objective,
        None,
    )
    if objective == "distances":
        lengths = np.concatenate([np.asarray(split.lengths, np.int64) for split in splits])
        trees = Trees(
            joined([lengths]),
            joined([lengths.cumsum() - lengths]),
            joined([(lengths**2).cumsum() - lengths**2]),
            joined(
                (remembered(s, "distances", partial(all_distances, s)) for s in splits), np.int16
            ),
        )
    weights = (
        np.broadcast_to(np.float32(1), len(split)) if split.weights is None else split.weights
        for split in splits
    )
    return Examples(
        table.on_devices,
        joined(split.rows for split in splits),
        joined(
            (job.targets(split) for (split, _), job in jobs.items()),
            np.float32 if objective == "numbers" else np.int32,
        ),
        joined(weights, np.float32),
        trees,
    )
