"""Choosing devices, and putting arrays on them."""

import contextlib
import functools
import math
import os
from typing import Any

import jax
import numpy as np
import psutil
from numpy.typing import DTypeLike

from jaxprobe import cgroups
from jaxprobe.errors import JaxprobeError, first_line

AXIS = "device"
_ALIGNMENT = 64


def select_devices(platform: str | None = None) -> tuple[jax.Device, ...]:
    """This host's devices of one platform, by default the best one present."""
    use_one_cpu_device_per_core()
    try:
        return tuple(jax.local_devices(backend=platform))
    except RuntimeError as error:
        raise JaxprobeError(
            f"JAX finds no {platform or 'usable'} device ({first_line(error)}). "
            "BUILD.md says how to install JAX for a GPU or TPU."
        ) from error


def use_one_cpu_device_per_core() -> None:
    """A probe step is too small to split between threads, so each core takes its own job."""
    chosen_by_user = jax.config.values["jax_num_cpu_devices"] > 0 or (
        "xla_force_host_platform_device_count" in os.environ.get("XLA_FLAGS", "")
    )
    if chosen_by_user:
        return
    with contextlib.suppress(RuntimeError):  # JAX is already running: keep its devices
        jax.config.update("jax_num_cpu_devices", core_count())


def core_count() -> int:
    """The physical cores that this process may use."""
    cores = min([psutil.cpu_count(logical=False) or 1, *cgroups.core_limits()])
    return min(cores, len(os.sched_getaffinity(0))) if hasattr(os, "sched_getaffinity") else cores


@functools.cache
def mesh_of(devices: tuple[jax.Device, ...]) -> jax.sharding.Mesh:
    return jax.sharding.Mesh(np.array(devices), (AXIS,), axis_types=(jax.sharding.AxisType.Auto,))


def replicate(tree: Any, mesh: jax.sharding.Mesh) -> Any:
    """Gives every device the whole of each array."""
    return jax.device_put(tree, jax.NamedSharding(mesh, jax.P()))


def shard(tree: Any, mesh: jax.sharding.Mesh) -> Any:
    """Splits each array between the devices along its first axis."""
    return jax.device_put(tree, jax.NamedSharding(mesh, jax.P(AXIS)))


def shareable_empty(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """An array aligned so that all CPU devices use it in place instead of copying it."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.empty(size + _ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    return raw[start : start + size].view(dtype).reshape(shape)


def next_power_of_two(size: int) -> int:
    """Shapes are rounded up with this, so that few of them need compiling."""
    return 1 << max(size - 1, 0).bit_length()
