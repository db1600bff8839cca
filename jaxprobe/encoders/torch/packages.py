"""Packages that jaxprobe does not install by default."""

import importlib
from types import ModuleType

from jaxprobe.errors import JaxprobeError, first_line

TORCH_EXTRA = 'pip install ".[torch]"'


def require(module: str, needed_by: str, command: str = TORCH_EXTRA) -> ModuleType:
    try:
        return importlib.import_module(module)
    except Exception as error:  # a broken package can raise anything
        name = "PyTorch" if module == "torch" else module
        raise JaxprobeError(
            f"{needed_by} needs {name}, which cannot be imported ({first_line(error)}).\n"
            f"Install it with: {command}"
        ) from error
