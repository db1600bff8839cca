"""How much memory is left for vectors."""

import jax

from jaxprobe.memory import default_memory_limit, memory_in_use, parse_size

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
