"""Layer-by-layer probing of multilingual sentence encoders.

The names in `__all__` are the whole public interface; every submodule is private.
"""

import importlib
from typing import TYPE_CHECKING, Any

from jaxprobe.errors import JaxprobeError

if TYPE_CHECKING:
    from jaxprobe.api.encoding import encode, load_encoder
    from jaxprobe.api.extending import add_analysis, add_task_source
    from jaxprobe.api.probing import probe
    from jaxprobe.api.running import load_probe, read_predictions, read_results, run
    from jaxprobe.api.scoring import score

__version__ = "0.2.0"
__all__ = [
    "JaxprobeError",
    "add_analysis",
    "add_task_source",
    "encode",
    "load_encoder",
    "load_probe",
    "probe",
    "read_predictions",
    "read_results",
    "run",
    "score",
]
_API_MODULES = ("encoding", "probing", "running", "scoring", "extending")


def __getattr__(name: str) -> Any:
    """Imports JAX only on first use, so that `jaxprobe --help` is quick."""
    if name not in __all__:
        raise AttributeError(f"module 'jaxprobe' has no attribute {name!r}")
    modules = (importlib.import_module(f"jaxprobe.api.{module}") for module in _API_MODULES)
    return next(getattr(module, name) for module in modules if hasattr(module, name))


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
