"""The memory that a run may fill with models and vectors."""

import math
from typing import NamedTuple

import jax

from jaxprobe.system import devices as hardware
from jaxprobe.system.memory import default_memory_limit, memory_in_use, parse_size

# For the compiler, write buffers and result rows; and for each device's batch.
_WORKING_MEMORY = 400 * 10**6
_WORKING_MEMORY_PER_DEVICE = 50 * 10**6
_SHARE_OF_DEVICE_MEMORY = 0.7
_SHARE_AWAITING_THE_DISK = 0.15


class Budget(NamedTuple):
    """In bytes."""

    # What the process holds already, and needs besides weights and vectors.
    overhead: int
    host: int
    # All of an accelerator's. None where the devices use the host's memory.
    device: float | None

    @classmethod
    def measure(
        cls, memory_limit: str | None, devices: tuple[jax.Device, ...], reclaimable: int = 0
    ) -> "Budget":
        """`reclaimable` is in use, but is the run's to give up or reuse."""
        limit = parse_size(memory_limit) if memory_limit else default_memory_limit()
        working = _WORKING_MEMORY + _WORKING_MEMORY_PER_DEVICE * len(devices)
        overhead = max(memory_in_use() - reclaimable, 0) + working
        if hardware.shares_host_memory(devices[0]):
            return cls(overhead, limit - overhead, None)
        size = (devices[0].memory_stats() or {}).get("bytes_limit", limit - overhead)
        return cls(overhead, limit - overhead, size)

    def for_vectors(self, beside_on_host: int = 0, beside_on_device: int = 0) -> int:
        if self.device is None:
            return self.host - beside_on_host
        return math.floor(_SHARE_OF_DEVICE_MEMORY * self.device) - beside_on_device

    @property
    def awaiting_the_disk(self) -> int:
        """For batches that an accelerator has encoded, and the cache has yet to take."""
        return int(_SHARE_AWAITING_THE_DISK * (self.device or 0))
