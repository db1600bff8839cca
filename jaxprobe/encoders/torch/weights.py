"""Reading files from `torch.save` as plain data, and putting their tensors into a network."""

import contextlib
import pickle
import re
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from jaxprobe.errors import JaxprobeError, first_line


def read_saved(path: Path) -> dict[str, Any]:
    """Accepts tensors, numbers, strings and containers of them, and builds no other object."""
    try:
        with warnings.catch_warnings(action="ignore"):  # about old formats
            content = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged pickle can raise anything
        found = re.search(r"GLOBAL (\S+)", str(error))
        if found and isinstance(error, pickle.UnpicklingError):
            raise JaxprobeError(
                f"{path} holds a Python object ({found[1]}). "
                "Only tensors and plain data are read, because loading an object can run code."
            ) from error
        # PyTorch's own words here advise turning the protection off.
        cause = "not a PyTorch file" if "weights_only" in str(error) else first_line(error)
        raise JaxprobeError(f"{path} is damaged or unreadable: {cause}") from error
    if not isinstance(content, dict):
        raise JaxprobeError(f"{path} is not a checkpoint: it holds a {type(content).__name__}.")
    return content


def fill(network: torch.nn.Module, tensors: Mapping[str, Any], path: Path) -> None:
    """Gives a network on the meta device its weights. Every name and shape must match."""
    wanted = {name: tuple(tensor.shape) for name, tensor in network.state_dict().items()}
    found = {name: tuple(getattr(tensor, "shape", ())) for name, tensor in tensors.items()}
    for name in [*wanted, *found]:
        if name not in found:
            raise JaxprobeError(f"{path} lacks the tensor {name}.")
        if name not in wanted:
            raise JaxprobeError(f"{path} holds {name}, which this architecture does not have.")
        if found[name] != wanted[name]:
            raise JaxprobeError(
                f"{path}: {name} has the shape {found[name]}, "
                f"but the model's other files imply {wanted[name]}."
            )
    network.load_state_dict({name: tensor.float() for name, tensor in tensors.items()}, assign=True)


def randomise(network: torch.nn.Module, seed: int | None) -> None:
    """Given a seed, draws all weights afresh, as PyTorch initialises each kind of layer."""
    if seed is not None:
        with seeded(seed):
            for module in network.modules():
                if reset := getattr(module, "reset_parameters", None):
                    reset()


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Leaves the caller's own random state as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def seed_identity(seed: int | None) -> list[object] | None:
    """For a fingerprint: PyTorch may draw differently in another release."""
    return None if seed is None else [seed, torch.__version__.partition("+")[0]]


def bytes_of(network: torch.nn.Module) -> int:
    return sum(weight.numel() * weight.element_size() for weight in network.parameters())
