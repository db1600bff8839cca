"""Choosing devices, putting arrays on them, and the settings that suit each platform."""

import contextlib
import functools
import math
import os
import platform as machine
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import psutil
from numpy.typing import DTypeLike

from jaxprobe.errors import JaxprobeError, first_line
from jaxprobe.system.hashing import digest
from jaxprobe.system.memory import core_limits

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
    cores = min([psutil.cpu_count(logical=False) or 1, *core_limits()])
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


def shares_host_memory(device: jax.Device) -> bool:
    return device.platform == "cpu"


def shareable_empty(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Zeros, aligned so that all CPU devices use them in place instead of copying them."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.zeros(size + _ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    return raw[start : start + size].view(dtype).reshape(shape)


def per_device(
    function: Callable[..., Any], mesh: jax.sharding.Mesh, sharded: Any, *whole: Any
) -> Any:
    """Inside `jit`: each device calls `function` on its part of `sharded`, and all of `whole`."""
    specs = (jax.P(AXIS), *(jax.P() for _ in whole))
    return jax.shard_map(
        function, mesh=mesh, in_specs=specs, out_specs=jax.P(AXIS), check_vma=False
    )(sharded, *whole)


@contextlib.contextmanager
def precisely(device: jax.Device | None = None) -> Iterator[None]:
    """Computes on `device`, or the default one, in float64; on a TPU, in full float32."""
    device = device or default_device()
    with (
        jax.default_device(device),
        jax.enable_x64(device.platform != "tpu"),
        jax.default_matmul_precision("highest"),
    ):
        yield


def matmul_precision(name: str, device: jax.Device) -> str:
    """For `jax.default_matmul_precision`. `auto` is the fastest that is within 1e-4 of float32."""
    if name != "auto":
        return name
    # AMD's cards give a name here, and not a number.
    capability = str(getattr(device, "compute_capability", "")).partition(".")[0]
    has_bfloat16 = device.platform == "tpu" or (capability.isdecimal() and int(capability) >= 8)
    return "BF16_BF16_F32_X3" if has_bfloat16 else "highest"


def one_blas_thread() -> contextlib.AbstractContextManager[object]:
    """For many small matrices, on which threads spend longer meeting than working."""
    return _blas_libraries().limit(limits=1, user_api="blas")


@functools.cache
def _blas_libraries() -> Any:
    import scipy.linalg  # noqa: F401  # it loads the library that JAX's solvers use
    import threadpoolctl

    return threadpoolctl.ThreadpoolController()


def default_device() -> jax.Device:
    chosen = jax.config.values["jax_default_device"]
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


def next_power_of_two(size: int) -> int:
    """Shapes are rounded up with this, so that few of them need compiling."""
    return 1 << max(size - 1, 0).bit_length()


class Tuning(NamedTuple):
    jobs_per_device: int
    tokens_per_device: int


# One job's weights and Adam state fill a core's cache; an accelerator needs many to stay busy.
_CPU = Tuning(jobs_per_device=1, tokens_per_device=512)
_ACCELERATOR = Tuning(jobs_per_device=256, tokens_per_device=16384)

_CPU_OPTIONS: dict[str, Any] = {
    # Each core is a device with work of its own, so splitting a loop between cores only costs.
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
    # Lets Adam update its moments in place, instead of copying them at every step.
    "xla_cpu_copy_insertion_use_region_analysis": True,
    # YNNPACK keeps the products. Its fused sums over rows can be twenty times slower than XLA's.
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
}
# The trainer compiles about a quarter sooner with these, and its steps are no slower.
_QUICK_OPTIONS = {
    "xla_backend_optimization_level": 1,
    "xla_llvm_disable_expensive_passes": True,
    "xla_cpu_parallel_codegen_split_count": 1,
}
_AVX512_OPTIONS = {"xla_cpu_prefer_vector_width": 512}


def tuning_for(platform: str) -> Tuning:
    return _CPU if platform == "cpu" else _ACCELERATOR


def jit_by_platform(
    *, is_intricate: bool = False, **options: Any
) -> Callable[[Callable[..., Any]], Callable[[str], Any]]:
    """`jax.jit` with a platform's compiler options. Call the result as `f(platform)(...)`.

    An intricate program is one of many small kernels, whose compiling is worth cutting short.
    """

    def decorate(function: Callable[..., Any]) -> Callable[[str], Any]:
        @functools.cache
        def jitted(platform: str) -> Any:
            chosen = compiler_options(platform, is_intricate)
            return jax.jit(function, compiler_options=chosen, **options)

        return jitted

    return decorate


def compiler_options(platform: str, is_intricate: bool = False) -> dict[str, Any]:
    """Ours, less any that the user has set in XLA_FLAGS or that this XLA no longer has."""
    if platform != "cpu":
        return {}
    ours = _CPU_OPTIONS | (_AVX512_OPTIONS if "avx512f" in _processor_features() else {})
    if is_intricate:
        ours |= _QUICK_OPTIONS
    if len(jax.local_devices(backend="cpu")) == 1:
        del ours["xla_disable_hlo_passes"]
    users = os.environ.get("XLA_FLAGS", "")
    ours = {name: value for name, value in ours.items() if name not in users}
    return ours if _has(*ours.items()) else dict(filter(_has, ours.items()))


def keep_compilations_in(cache_dir: Path) -> None:
    """Turns on JAX's cache of compiled programs, unless the user has given it a folder."""
    if jax.config.values["jax_compilation_cache_dir"] is not None:
        return
    # Machines may share a cache folder, and one's code need not run on another's processor.
    folder = cache_dir / "compiled" / digest(machine.machine(), _processor_features())[:8]
    with contextlib.suppress(OSError):  # a cache that cannot be written can still be read
        folder.mkdir(parents=True, exist_ok=True)
        jax.config.update("jax_compilation_cache_dir", str(folder.absolute()))
        if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


@functools.cache
def _has(*options: tuple[str, Any]) -> bool:
    with jax.default_device(jax.local_devices(backend="cpu")[0]):
        try:
            jax.jit(lambda: ()).lower().compile(dict(options))
        except jax.errors.JaxRuntimeError:
            return False
    return True


@functools.cache
def _processor_features() -> list[str]:
    """As Linux lists them; none elsewhere."""
    with contextlib.suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        for line in lines:
            if line.startswith(("flags", "Features")):
                return line.partition(":")[2].split()
    return []
