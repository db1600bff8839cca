"""The fastest that this machine multiplies matrices: the limit for any encoder on it."""

import functools
import time
from collections.abc import Callable

import jax
import numpy as np
import torch

from jaxprobe.benchmark.bench import Bench
from jaxprobe.benchmark.timing import timed
from jaxprobe.devices import mesh_of, replicate, shard

_ROWS_PER_CPU_DEVICE = 1024
_ROWS_PER_ACCELERATOR = 32768
_TRIES = 5
# NumPy's threads spin for a while after a product, and would slow whatever is timed next.
_SECONDS_FOR_THREADS_TO_REST = 0.3


def matmul_meter(
    bench: Bench, inputs: int, outputs: int, dtype: str
) -> Callable[[], dict[str, float]]:
    """Measures each library's GFLOP/s on products with an (inputs, outputs) matrix."""
    devices, on_cpu = bench.devices, bench.platform == "cpu"
    rows = len(devices) * (_ROWS_PER_CPU_DEVICE if on_cpu else _ROWS_PER_ACCELERATOR)
    random = np.random.default_rng(0)
    left = random.standard_normal((rows, inputs), np.float32)
    right = random.standard_normal((inputs, outputs), np.float32)

    mesh = mesh_of(devices)
    on_devices = shard(left.astype(dtype), mesh), replicate(right.astype(dtype), mesh)
    product = jax.jit(functools.partial(jax.numpy.dot, precision="highest"))
    tensors = [
        torch.tensor(one).to(bench.peer_device, getattr(torch, dtype)) for one in (left, right)
    ]
    libraries: dict[str, Callable[[], object]] = {
        "jax": lambda: product(*on_devices).block_until_ready(),
        "torch": lambda: torch.mm(*tensors)[0, 0].item(),
    }
    if on_cpu and dtype == "float32":
        libraries["numpy"] = lambda: left @ right

    def measure() -> dict[str, float]:
        torch.set_num_threads(bench.thread_counts[0])
        rates = {
            name: 2e-9 * rows * inputs * outputs / min(timed(work)[0] for _ in range(_TRIES))
            for name, work in libraries.items()
        }
        time.sleep(_SECONDS_FOR_THREADS_TO_REST)
        return rates

    return measure
