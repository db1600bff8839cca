"""The settings that suit each platform. docs/speed.md says which were measured."""

import contextlib
import functools
import os
import platform as machine
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax

from jaxprobe.hashing import digest


class Tuning(NamedTuple):
    jobs_per_device: int
    tokens_per_device: int
    predicted_rows_per_device: int


# One job's weights and Adam state fill a core's cache; an accelerator needs many to stay busy.
_CPU = Tuning(jobs_per_device=1, tokens_per_device=512, predicted_rows_per_device=512)
_ACCELERATOR = Tuning(jobs_per_device=64, tokens_per_device=16384, predicted_rows_per_device=8192)

_CPU_OPTIONS: dict[str, Any] = {
    # Each core is a device with work of its own, so splitting a loop between cores only costs.
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
    # Lets Adam update its moments in place, instead of copying them at every step.
    "xla_cpu_copy_insertion_use_region_analysis": True,
}
_AVX512_OPTIONS = {"xla_cpu_prefer_vector_width": 512}


def tuning_for(platform: str) -> Tuning:
    return _CPU if platform == "cpu" else _ACCELERATOR


def jit_by_platform(**options: Any) -> Callable[[Callable[..., Any]], Callable[[str], Any]]:
    """`jax.jit` with a platform's compiler options. Call the result as `f(platform)(...)`."""

    def decorate(function: Callable[..., Any]) -> Callable[[str], Any]:
        @functools.cache
        def jitted(platform: str) -> Any:
            return jax.jit(function, compiler_options=compiler_options(platform), **options)

        return jitted

    return decorate


def compiler_options(platform: str) -> dict[str, Any]:
    """Ours, less any that the user has set in XLA_FLAGS or that this XLA no longer has."""
    if platform != "cpu":
        return {}
    ours = _CPU_OPTIONS | (_AVX512_OPTIONS if "avx512f" in _processor_features() else {})
    if len(jax.local_devices(backend="cpu")) == 1:
        del ours["xla_disable_hlo_passes"]
    users = os.environ.get("XLA_FLAGS", "")
    return {name: value for name, value in ours.items() if name not in users and _has(name, value)}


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
def _has(option: str, value: Any) -> bool:
    with jax.default_device(jax.local_devices(backend="cpu")[0]):
        try:
            jax.jit(lambda: ()).lower().compile({option: value})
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
