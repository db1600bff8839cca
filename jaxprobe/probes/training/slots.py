"""The batch of jobs that is on the devices: putting jobs in, running them, and reading them out."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import DTypeLike

from jaxprobe.errors import JaxprobeError
from jaxprobe.probes.job import Job, TrainedProbe
from jaxprobe.probes.training import trainer
from jaxprobe.probes.training.trainer import Bucket, Examples, JobInputs, JobState, Span
from jaxprobe.probes.trees import Trees, all_distances
from jaxprobe.probes.waves import VectorTable
from jaxprobe.system.devices import next_power_of_two, replicate, shard, shareable_empty
from jaxprobe.tasks.task import Split

# Spare room costs no steps, and lets jobs of many sizes share one compiled program.
_LEAST_CAPACITY = 2**16


class Progress(NamedTuple):
    stopped: list[Job]
    # Optimiser steps that jobs took, and that there was room for while the slowest device worked.
    steps: int
    slot_steps: int


class Slots:
    """Room on the devices for any of `jobs`. A split that they share is sent once."""

    def __init__(self, bucket: Bucket, jobs: Sequence[Job], table: VectorTable) -> None:
        self._bucket, self._table, self._mesh = bucket, table, table.mesh
        self._platform = table.first_device.platform
        splits = dict.fromkeys(split for job in jobs for split in (job.train, job.validation))
        self._items = _spans({split: len(split) for split in splits})
        self._counted = _spans({split: jobs[0].example_count(split) for split in splits})
        self._examples = _examples(bucket, list(splits), table)
        self.width = 0
        self.slot_of: dict[Job, int] = {}
        # Each has a leading axis of slots, from the first `hold` on.
        self._states: Any = None
        self._inputs: Any = None
        self._epochs: np.ndarray = np.zeros(0, int)
        self._misses: np.ndarray = np.zeros(0, int)

    def hold(self, jobs: Sequence[Job], width: int, saved: Mapping[Job, JobState]) -> None:
        """Makes the batch `width` slots a device, and adds those of `jobs` that it lacks.

        Each goes to the emptiest device, and starts from its state in `saved`, or else afresh.
        """
        if width != self.width:
            saved = {**saved, **self.states()}
            self._empty(width, jobs[0])
        if not (added := [job for job in jobs if job not in self.slot_of]):
            return
        is_taken = np.zeros((self._mesh.size, width), bool)
        is_taken.flat[list(self.slot_of.values())] = True
        is_new = np.zeros(is_taken.size, bool)
        if any(job in saved for job in added):
            self._states = jax.tree.map(np.array, self._states)
        # Copied, because a CPU device may still be using the arrays that were sent last.
        self._inputs = jax.tree.map(np.array, self._inputs)
        for job in added:
            device = is_taken.sum(1).argmin()
            self.slot_of[job] = slot = int(device * width + is_taken[device].argmin())
            is_taken.flat[slot], is_new[slot] = True, job not in saved
            _write(self._inputs, slot, self._inputs_of(job))
            self._epochs[slot] = self._misses[slot] = 0
            if state := saved.get(job):
                _write(self._states, slot, state)
                self._epochs[slot], self._misses[slot] = state.epochs, state.misses
        batch = shard((self._states, self._inputs, is_new), self._mesh)
        self._states, self._sent_inputs, _ = batch
        if is_new.any():
            start = trainer.start(self._platform)
            self._states = start(self._bucket, self._mesh, *batch, self._examples)

    def assured_epochs(self, job: Job) -> int:
        """How many more a running job will take, even if it never improves again."""
        settings, slot = job.settings, self.slot_of[job]
        epochs, period = int(self._epochs[slot]), settings.epochs_per_check
        by_patience = (settings.patience - int(self._misses[slot])) * period - epochs % period
        return min(by_patience, settings.max_epochs - epochs)

    def advance(self, epochs: int) -> None:
        """Sets the devices training for up to `epochs`, and returns at once."""
        batch = (self._states, self._sent_inputs, self._examples, np.int32(epochs))
        self._states = trainer.advance(self._platform)(self._bucket, self._mesh, *batch)

    def wait(self) -> Progress:
        """What came of the last `advance`."""
        states, before = self._states, self._epochs
        counts = jax.device_get((states.epochs, states.misses, states.running))
        self._epochs, self._misses, running = map(np.array, counts)
        steps = -(-self._inputs.train.size.astype(np.int64) // self._bucket.batch_size)
        epochs, steps = (
            array.reshape(-1, self.width, 1) for array in (self._epochs - before, steps)
        )
        # Indexed by device, slot and epoch.
        taken = steps * (np.arange(epochs.max()) < epochs)
        stopped = [job for job, slot in self.slot_of.items() if not running[slot]]
        return Progress(stopped, int(taken.sum()), int(taken.max(1).sum(1).max()) * len(running))

    def states(self) -> dict[Job, JobState]:
        """A copy of each job's state, on the host."""
        return self._read(self._states, list(self.slot_of)) if self.slot_of else {}

    def release(self, jobs: Sequence[Job], cohort: str) -> list[tuple[Job, TrainedProbe]]:
        """Frees the slots of jobs that have stopped, and returns their probes."""
        probes = []
        needed = self._states._replace(weights={}, optimizer_state=None)
        for job, state in self._read(needed, jobs).items():
            del self.slot_of[job]
            if not state.best_epoch:
                raise JaxprobeError(
                    "A probe diverged: its validation loss was never finite. "
                    "Lower its learning_rate, or check the scale of the vectors."
                )
            weights = state.best_weights | state.input_scaling | job.target_scaling
            counts = int(state.best_epoch), int(state.epochs)
            probes.append((job, TrainedProbe(weights, *counts, float(state.best_score), cohort)))
        return probes

    def _empty(self, width: int, any_job: Job) -> None:
        """An empty slot holds a stopped job with real inputs, so that its indices are valid."""
        self.width, self.slot_of = width, {}
        count = width * self._mesh.size
        self._epochs, self._misses = np.zeros((2, count), int)
        self._states = jax.tree.map(
            lambda leaf: np.zeros((count, *leaf.shape), leaf.dtype),
            trainer.state_layout(self._bucket),
        )
        self._inputs = jax.tree.map(lambda leaf: np.stack([leaf] * count), self._inputs_of(any_job))

    def _read(self, batch: Any, jobs: Sequence[Job]) -> dict[Job, Any]:
        """Fetches each array once from each device that has any of `jobs`."""
        leaves, structure = jax.tree.flatten(batch)
        fetched: dict[int, list[np.ndarray]] = {}
        copies = {}
        for job in jobs:
            device, place = divmod(self.slot_of[job], self.width)
            if device not in fetched:
                fetched[device] = jax.device_get([leaf.addressable_data(device) for leaf in leaves])
            copies[job] = jax.tree.unflatten(
                structure, [np.array(part[place]) for part in fetched[device]]
            )
        return copies

    def _inputs_of(self, job: Job) -> JobInputs:
        settings = job.settings
        fields: dict[str, Any] = {
            "key": job.random_key,
            "starts": self._table.starts(job),
            "train": self._counted[job.train],
            "validation": self._counted[job.validation],
            "train_items": self._items[job.train],
            "classes": np.int32(job.classes),
            "target_scaling": job.target_scaling,
            "learning_rate": np.float32(settings.learning_rate),
            "l2": np.float32(settings.l2),
            "max_epochs": np.int32(settings.max_epochs),
            "epochs_per_check": np.int32(settings.epochs_per_check),
            "stop_on_accuracy": np.bool(job.stops_on_accuracy),
            "patience": np.int32(settings.patience),
            "reset_misses": np.bool(settings.reset_misses),
        }
        return JobInputs(**fields)


def _write(batch: Any, slot: int, values: Any) -> None:
    for array, value in zip(jax.tree.leaves(batch), jax.tree.leaves(values), strict=True):
        array[slot] = value


def _spans(sizes: Mapping[Split, int]) -> dict[Split, Span]:
    ends = np.cumsum(list(sizes.values()))
    return {
        split: Span._make(np.array([end - size, size], np.int32))
        for (split, size), end in zip(sizes.items(), ends, strict=True)
    }


def _examples(bucket: Bucket, splits: Sequence[Split], table: VectorTable) -> Examples:
    def joined(parts: Iterable[np.ndarray], dtype: DTypeLike = np.int32) -> jax.Array:
        size = sum(map(len, parts := list(parts)))
        # The spare room is never read.
        array = shareable_empty((next_power_of_two(max(size, _LEAST_CAPACITY)),), dtype)
        np.concatenate(parts, out=array[:size])
        return replicate(array, table.mesh)

    objective, trees = bucket.head.objective, None
    if objective == "distances":
        lengths = np.concatenate([np.asarray(split.lengths, np.int64) for split in splits])
        trees = Trees(
            joined([lengths]),
            joined([lengths.cumsum() - lengths]),
            joined([(lengths**2).cumsum() - lengths**2]),
            joined(map(all_distances, splits), np.int16),
        )
    weights = (
        np.broadcast_to(np.float32(1), len(split)) if split.weights is None else split.weights
        for split in splits
    )
    return Examples(
        table.on_devices,
        joined(split.rows for split in splits),
        joined(
            (split.labels for split in splits), np.float32 if objective == "numbers" else np.int32
        ),
        joined(weights, np.float32),
        trees,
    )
