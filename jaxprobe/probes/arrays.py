"""Users' arrays, which may be NumPy's, JAX's or PyTorch's. PyTorch is never imported here."""

import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def _is_tensor(array: Any) -> bool:
    return isinstance(array, getattr(sys.modules.get("torch"), "Tensor", ()))


def as_floats(given: Any) -> Any:
    """In its own library, or else in NumPy. What is not floating point becomes float32."""
    if _is_tensor(given):
        return given if given.is_floating_point() else given.float()
    array = given if isinstance(given, jax.Array) else np.asarray(given)
    return array if jnp.issubdtype(array.dtype, jnp.floating) else array.astype(np.float32)


def widened(floats: Any) -> Any:
    """To compute with: 16 bits would lose a small difference beside a large mean."""
    if _is_tensor(floats):
        return floats.float() if floats.itemsize < 4 else floats
    if isinstance(floats, jax.Array):
        return floats.astype(np.float32) if floats.dtype.itemsize < 4 else floats
    return floats.astype(np.float64)


def like(array: Any, model: Any) -> Any:
    """In the library and number format of `model`, and for PyTorch on its device."""
    if _is_tensor(model):
        return array.to(model) if _is_tensor(array) else model.new_tensor(array)
    return (jnp if isinstance(model, jax.Array) else np).asarray(array, model.dtype)


def projected(wide: Any, centre: np.ndarray, *matrices: np.ndarray) -> Any:
    """`(wide - centre)` times each matrix in turn, at full precision."""
    product = wide - like(centre, wide)
    with jax.default_matmul_precision("highest"):
        for matrix in matrices:
            product = product @ like(matrix, wide)
    return product


def on_host(given: Any) -> np.ndarray:
    """As NumPy's float32, without any gradient."""
    return np.asarray(given.detach().float().cpu() if _is_tensor(given) else given, np.float32)
