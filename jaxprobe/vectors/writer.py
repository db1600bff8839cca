"""Writing the cache behind the encoder, within a limit."""

import contextlib
import math
import time
from collections.abc import Mapping, Sequence
from typing import Self

import jax
import numpy as np

from jaxprobe.encoders.base import EncodedBatch
from jaxprobe.errors import JaxprobeError
from jaxprobe.system.background import Worker
from jaxprobe.system.devices import core_count
from jaxprobe.vectors.encoding import EncodedVectors, Mask

# The rows that each matrix lacks.
Lacking = Mapping[EncodedVectors, Mask]

_BUFFER_BYTES = 64 * 2**20
_MOST_THREADS = 8


class CacheWriter:
    """Gathers batches into shards, which other threads fetch from the devices and write.

    Leaving its block saves all that it has been given, however the block ends.
    """

    def __init__(
        self, room: float = math.inf, buffer_seconds: float = 30, backlog_bytes: int = 0
    ) -> None:
        """`backlog_bytes` of batches may wait on an accelerator, which outruns a disk."""
        self.room, self._buffer_seconds = room, buffer_seconds
        backlog = max(backlog_bytes // (2 * _BUFFER_BYTES), 1)
        self._worker = Worker(backlog, min(backlog, core_count(), _MOST_THREADS))
        self._buffer: list[EncodedBatch] = []
        self._lacking: Lacking = {}
        self._bytes, self._last_write = 0, time.monotonic()

    def add(self, batch: EncodedBatch, lacking: Lacking, is_allowed_for: bool = False) -> bool:
        """Returns whether there was room for it."""
        size = sum(
            matrix.folder.bytes_for(int(rows[batch.indices].sum()))
            for matrix, rows in lacking.items()
        )
        if not size or (size > self.room and not is_allowed_for):
            return False
        if lacking is not self._lacking:
            self.flush()
        self._buffer.append(batch)
        self._lacking = lacking
        self._bytes += sum(array.nbytes for array in batch.vectors.values())
        self.room -= size
        overdue = time.monotonic() - self._last_write >= self._buffer_seconds
        if overdue or self._bytes > _BUFFER_BYTES:
            self.flush()
        return True

    def flush(self) -> None:
        """Starts writing what it has."""
        if self._buffer:
            self._worker.submit(_write, self._buffer, self._lacking)
        self._buffer, self._bytes, self._last_write = [], 0, time.monotonic()

    def wait(self) -> None:
        self.flush()
        self._worker.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        # A failure to save must not hide what stopped the run.
        with contextlib.suppress(*([OSError, JaxprobeError] if kind else [])), self._worker:
            self.flush()


def on_host(batch: EncodedBatch) -> EncodedBatch:
    """With a row for each item. A GPU's vectors come through pinned memory, which is faster."""
    arrays = dict(batch.vectors)
    for readout, array in arrays.items():
        if isinstance(array, jax.Array) and next(iter(array.devices())).platform == "gpu":
            arrays[readout] = jax.device_put(array, array.sharding.with_memory_kind("pinned_host"))
    return EncodedBatch(batch.indices, batch._replace(vectors=arrays).on_host())


def not_finite(label: str) -> JaxprobeError:
    return JaxprobeError(f"{label} gives NaN or infinite vectors.")


def _write(batches: Sequence[EncodedBatch], lacking: Lacking) -> None:
    batches = [on_host(batch) for batch in batches]
    rows = np.concatenate([batch.indices for batch in batches])
    for matrix, is_lacking in lacking.items():
        if (new := is_lacking[rows]).any():
            parts = [np.asarray(batch.vectors[matrix.readout]) for batch in batches]
            vectors = np.concatenate(parts) if len(parts) > 1 else parts[0]
            if not np.isfinite(vectors).all():
                raise not_finite(matrix.encoding.label)
            keys = matrix.encoding.wanted.keys
            chunk = matrix.folder.add(keys, rows[new], vectors if new.all() else vectors[new])
            matrix.cached.append(chunk)
