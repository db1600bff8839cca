"""A job that is no probe: a function that is scheduled, stored and shared between hosts as one."""

import contextlib
import dataclasses
import functools
import io
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Int

from jaxprobe.system.files import atomic_write
from jaxprobe.system.hashing import digest
from jaxprobe.vectors.matrices import Vectors

Arrays = dict[str, np.ndarray]


@dataclasses.dataclass(frozen=True, eq=False)
class Calculation:
    """Its outcome is the arrays that `compute` returns.

    `compute` runs with the run's first device as JAX's default. It may `take` or `read` the rows
    that it names in `reads`, and no others.
    """

    compute: Callable[[], Arrays]
    # Arrays and JSON values: all that decides the outcome, besides the vectors that it reads.
    identity: Sequence[object]
    reads: Sequence[tuple[Vectors, Int[np.ndarray, "row"]]] = ()
    # Bytes that `compute` holds at most, besides the store's vectors and any model.
    memory: int = 0
    # Whether it runs the study's model, which is then kept loaded.
    runs_model: bool = False
    # Off for a user's function, which may have changed, and for what is quick to do again.
    is_stored: bool = True

    @functools.cached_property
    def id(self) -> str:
        read = [vectors.fingerprint(rows) for vectors, rows in self.reads]
        return digest("calculation", read, *self.identity)

    def load(self, folder: Path) -> Arrays | None:
        """Its stored outcome. One that is damaged counts as absent."""
        if self.is_stored:
            with contextlib.suppress(OSError, ValueError, EOFError, zipfile.BadZipFile):
                return dict(np.load(io.BytesIO((folder / f"{self.id}.npz").read_bytes())))
        return None

    def run(self, folder: Path) -> Arrays:
        arrays: dict[str, Any] = {name: np.asarray(array) for name, array in self.compute().items()}
        if self.is_stored:
            with atomic_write(folder / f"{self.id}.npz", durable=False) as file:
                np.savez(file, allow_pickle=False, **arrays)
        return arrays
