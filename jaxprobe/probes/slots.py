"""The batch of jobs that is on the devices, whose slots can be refilled one at a time."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxprobe.devices import AXIS, next_power_of_two, replicate, shard
from jaxprobe.probes import trainer
from jaxprobe.probes.job import Job
from jaxprobe.probes.trainer import Bucket, JobInputs, JobState, PaddedSplit
from jaxprobe.probes.waves import VectorTable
from jaxprobe.tasks.split import Split

# Spare room costs no steps, and lets jobs of many sizes share one compiled program.
_LEAST_CAPACITY = 4096


class Slots:
    """`count` slots, each large enough for any of `jobs`, the first of which is in `table`."""

    def __init__(self, bucket: Bucket, jobs: Sequence[Job], count: int, table: VectorTable) -> None:
        self._bucket = bucket
        self._table = table
        self._train_capacity = _capacity(job.train for job in jobs)
        self._validation_capacity = _capacity(job.validation for job in jobs)
        self._count = count
        self._epochs, self._misses = np.zeros((2, count), int)
        self._latest_start: dict[bytes, JobState] = {}
        # An empty slot holds a stopped job, so that its indices are valid.
        not_running: Any = np.False_
        stopped = self.initial_state(jobs[0])._replace(running=not_running)
        self._states, self._inputs = shard(
            jax.tree.map(
                lambda leaf: np.stack([leaf] * count), (stopped, self._inputs_of(jobs[0]))
            ),
            table.mesh,
        )

    def initial_state(self, job: Job) -> JobState:
        """On the host. A task's layers all start alike, and come one after another."""
        if (key := job.random_key.tobytes()) not in self._latest_start:
            on_devices = replicate(job.random_key, self._table.mesh)
            state = jax.device_get(trainer.initial_state(self._bucket, on_devices))
            self._latest_start = {key: state}
        return self._latest_start[key]

    def fill(self, slot: int, job: Job, state: JobState) -> None:
        self._epochs[slot], self._misses[slot] = state.epochs, state.misses
        batch, new = (self._states, self._inputs), (state, self._inputs_of(job))
        self._states, self._inputs = _write_slot(self._table.mesh, batch, slot, new)

    def assured_epochs(self, slot: int, job: Job) -> int:
        """How many more a running job will take, even if it never improves again."""
        settings = job.settings
        by_patience = settings.patience - self._misses[slot]
        return int(min(by_patience, settings.max_epochs - self._epochs[slot]))

    def advance(self, epochs: int) -> np.ndarray:
        """Trains for these epochs without a pause, and says which slots are still running."""
        mesh, table = self._table.mesh, self._table.on_devices
        advance = trainer.advance(mesh.devices[0].platform)
        for _ in range(epochs):
            self._states = advance(self._bucket, mesh, self._states, self._inputs, table)
        states = self._states
        counts = jax.device_get((states.epochs, states.misses, states.running))
        self._epochs, self._misses, running = map(np.array, counts)
        return running

    def read(self, slot: int) -> JobState:
        """A copy of one slot's state, on the host."""

        def from_its_device(array: jax.Array) -> np.ndarray:
            for piece in array.addressable_shards:
                if slot in (held := range(self._count)[piece.index[0]]):
                    return np.array(np.asarray(piece.data)[slot - held.start])
            raise IndexError(slot)

        return jax.tree.map(from_its_device, self._states)

    def _inputs_of(self, job: Job) -> JobInputs:
        settings = job.settings
        fields: dict[str, Any] = {
            "key": job.random_key,
            "starts": self._table.starts(job),
            "train": _pad(job.train, self._train_capacity),
            "validation": _pad(job.validation, self._validation_capacity),
            "classes": np.int32(job.classes),
            "learning_rate": np.float32(settings.learning_rate),
            "l2": np.float32(settings.l2),
            "max_epochs": np.int32(settings.max_epochs),
            "epochs_per_check": np.int32(settings.epochs_per_check),
            "stop_on_accuracy": np.bool(settings.stop_on == "accuracy"),
            "patience": np.int32(settings.patience),
            "reset_misses": np.bool(settings.reset_misses),
        }
        return JobInputs(**fields)


def _capacity(splits: Iterable[Split]) -> int:
    return next_power_of_two(max(_LEAST_CAPACITY, *map(len, splits)))


def _pad(split: Split, capacity: int) -> PaddedSplit:
    weights = np.ones(len(split), np.float32) if split.weights is None else split.weights
    padded = [np.pad(a, (0, capacity - len(split))) for a in (split.rows, split.labels, weights)]
    return PaddedSplit._make([np.int32(len(split)), *padded])


@functools.partial(jax.jit, static_argnames="mesh", donate_argnames="batch")
def _write_slot(mesh: jax.sharding.Mesh, batch: Any, slot: Any, new: Any) -> Any:
    def on_device(batch: Any, slot: jax.Array, new: Any) -> Any:
        def write(leaf: jax.Array, value: jax.Array) -> jax.Array:
            owner, place = jnp.divmod(slot, len(leaf))
            is_mine = owner == jax.lax.axis_index(AXIS)
            return leaf.at[place].set(jnp.where(is_mine, value, leaf[place]))

        return jax.tree.map(write, batch, new)

    specs = (jax.P(AXIS), jax.P(), jax.P())
    return jax.shard_map(on_device, mesh=mesh, in_specs=specs, out_specs=jax.P(AXIS))(
        batch, slot, new
    )
