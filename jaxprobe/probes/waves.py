"""Dividing jobs into waves whose vectors fit in memory, and loading a wave."""

import dataclasses
from collections import defaultdict
from collections.abc import Sequence

import jax
import numpy as np
from jaxtyping import Float32, Int

from jaxprobe.errors import JaxprobeError
from jaxprobe.probes.job import Job, MinusCentroid
from jaxprobe.system.devices import next_power_of_two, replicate, shareable_empty
from jaxprobe.system.memory import default_memory_limit, format_size, memory_in_use, parse_size
from jaxprobe.vectors.matrices import Vectors

# For the compiler, write buffers and result rows; and for each device's batch.
_WORKING_MEMORY = 400 * 10**6
_WORKING_MEMORY_PER_DEVICE = 50 * 10**6
_SHARE_OF_DEVICE_MEMORY = 0.7


def memory_held(devices: tuple[jax.Device, ...]) -> int:
    """What this process holds already, and what it needs besides weights and vectors."""
    return memory_in_use() + _WORKING_MEMORY + _WORKING_MEMORY_PER_DEVICE * len(devices)


def host_budget(memory_limit: str | None, devices: tuple[jax.Device, ...]) -> int:
    limit = parse_size(memory_limit) if memory_limit else default_memory_limit()
    return limit - memory_held(devices)


def vector_budget(memory_limit: str | None, devices: tuple[jax.Device, ...]) -> int:
    """A wave lies on the host, and on an accelerator on every device as well."""
    budget = host_budget(memory_limit, devices)
    if device_bytes := (devices[0].memory_stats() or {}).get("bytes_limit"):
        budget = min(budget, int(device_bytes * _SHARE_OF_DEVICE_MEMORY))
    return budget


# Rows are numbered in 32 bits.
_MOST_ROWS = 2**31 - 1
# A system may refuse to reserve twice the size of a larger table.
_LARGEST_ROUNDED_TABLE = 2**33
_CENTROID_BLOCK = 4096
_FEWEST_ROWS = 16384


@dataclasses.dataclass
class Wave:
    matrices: list[Vectors]
    job_indices: list[int]

    @property
    def width(self) -> int:
        return self.matrices[0].width

    @property
    def rows(self) -> int:
        return sum(matrix.count for matrix in self.matrices)

    @property
    def nbytes(self) -> int:
        return sum(matrix.nbytes for matrix in self.matrices)


def plan_waves(jobs: Sequence[Job], budget: int) -> list[Wave]:
    """Puts each job in the wave to which it adds least. A wave's matrices have one width."""
    users: dict[tuple[Vectors, ...], list[int]] = defaultdict(list)
    for index, job in enumerate(jobs):
        users[tuple(dict.fromkeys(job.vectors))].append(index)
    waves: list[Wave] = []
    # Mixes go first, so that jobs on single layers can join them at no cost.
    for matrices in sorted(users, key=len, reverse=True):
        if (needed := sum(matrix.nbytes for matrix in matrices)) > budget:
            raise JaxprobeError(
                f"One probe needs {format_size(needed)} of vectors in memory, and there is room "
                f"for {format_size(max(budget, 0))}. Lower --sentences, leave out scalar_mix, "
                "or raise --memory_limit. If an accelerator is what is full, use --platform=cpu."
            )
        options = []
        for wave in waves:
            added = sum(matrix.nbytes for matrix in matrices if matrix not in wave.matrices)
            fits = not added or wave.nbytes + added <= min(budget, 4 * wave.width * _MOST_ROWS)
            if fits and wave.width == matrices[0].width:
                options.append((added, wave))
        if not options:
            waves.append(Wave([], []))
            options.append((needed, waves[-1]))
        _, wave = min(options, key=lambda option: option[0])
        wave.matrices += [matrix for matrix in matrices if matrix not in wave.matrices]
        wave.job_indices += users[matrices]
    return waves


@jax.jit
def take_rows(
    table: Float32[jax.Array, "all width"], rows: Int[jax.Array, "row"]
) -> Float32[jax.Array, "row width"]:
    return table[rows]


class VectorTable:
    """A wave's matrices, stacked once. Every job gathers its batches from here."""

    def __init__(self, matrices: Sequence[Vectors], mesh: jax.sharding.Mesh, rows: int = 0) -> None:
        """It has room for at least `rows`, so that waves of different sizes compile alike."""
        self.mesh = mesh
        self.first_device: jax.Device = mesh.devices[0]
        rows, width = max(rows, sum(matrix.count for matrix in matrices)), matrices[0].width
        # On a CPU, rows that are never written take no memory.
        rounded = next_power_of_two(max(rows, _FEWEST_ROWS))
        if self.first_device.platform == "cpu" and 4 * rounded * width < _LARGEST_ROUNDED_TABLE:
            rows = rounded
        shape = (rows, width)
        self._on_host = shareable_empty(shape, np.float32)
        self._start: dict[Vectors, int] = {}
        self._centroids: dict[tuple[int, str], np.ndarray] = {}
        start = 0
        with jax.default_device(self.first_device):  # where erasers are fitted
            for matrix in matrices:
                self._start[matrix], end = start, start + matrix.count
                matrix.read_into(self._on_host[start:end], np.arange(matrix.count))
                start = end
        self.on_devices: jax.Array = replicate(self._on_host, mesh)

    def starts(self, job: Job) -> Int[np.ndarray, "layer"]:
        return np.array([self._start[matrix] for matrix in job.vectors], np.int32)

    def read(
        self, matrix: Vectors, rows: Int[np.ndarray, "row"]
    ) -> Float32[np.ndarray, "row width"]:
        return self._on_host[self._start[matrix] + rows]

    def read_on_device(
        self, matrix: Vectors, rows: Int[np.ndarray, "row"]
    ) -> Float32[jax.Array, "row width"]:
        """On the first device. Each length of `rows` is compiled for."""
        return take_rows(self.on_devices.addressable_data(0), self._start[matrix] + rows)

    def centroid(self, job: Job, view: MinusCentroid) -> Float32[np.ndarray, "layer width"]:
        rows = view.rows
        keys = [(int(start), view.digest) for start in self.starts(job)]
        for key in keys:
            if key not in self._centroids:
                blocks = np.split(key[0] + rows, range(_CENTROID_BLOCK, len(rows), _CENTROID_BLOCK))
                total = sum(self._on_host[block].sum(0, dtype=np.float64) for block in blocks)
                self._centroids[key] = np.asarray(total / len(rows), np.float32)
        return np.stack([self._centroids[key] for key in keys])
