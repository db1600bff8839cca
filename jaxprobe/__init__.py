"""Layer-by-layer probing of multilingual sentence encoders.

The names in `__all__` are the whole public interface; every submodule is private.
"""

from typing import TYPE_CHECKING, Any

from jaxprobe.errors import JaxprobeError

if TYPE_CHECKING:
    from jaxprobe.api import (
        encode,
        load_encoder,
        load_probe,
        probe,
        read_predictions,
        read_results,
        run,
    )

__version__ = "0.1.0"
__all__ = [
    "JaxprobeError",
    "encode",
    "load_encoder",
    "load_probe",
    "probe",
    "read_predictions",
    "read_results",
    "run",
]


def __getattr__(name: str) -> Any:
    """Imports JAX only on first use, so that `jaxprobe --help` is quick."""
    if name not in __all__:
        raise AttributeError(f"module 'jaxprobe' has no attribute {name!r}")
    from jaxprobe import api

    return getattr(api, name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
