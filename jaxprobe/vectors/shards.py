"""A folder of shards, holding the vectors of one encoder, layer and pooling.

A shard is three `.npy` arrays in one file: 16-byte item keys, float32 vectors, and the vectors'
CRC-32. The earliest shards lack the third. A shard is named after its keys, appears whole or not
at all, and is never changed, so readers and writers need no locks.
"""

import contextlib
import functools
import io
import os
import tokenize
import zlib
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from jaxtyping import Bool, Float32, Int

from jaxprobe.errors import JaxprobeError
from jaxprobe.system.files import atomic_write
from jaxprobe.system.hashing import digest

KEY_DTYPE = np.dtype("S16")
_ABSENT = -1
# What NumPy raises on a damaged header.
_DAMAGE = (OSError, ValueError, EOFError, TypeError, SyntaxError, tokenize.TokenError)


class _Shard(NamedTuple):
    path: Path
    # Where its vectors start, and how many there are.
    offset: int
    size: int


class _Places(NamedTuple):
    """Each wanted key's shard, or `_ABSENT`, and its row there."""

    shards: Int[np.ndarray, "key"]
    rows: Int[np.ndarray, "key"]


class WantedKeys:
    """Layers that were encoded together have shards of the same names, and share one search."""

    def __init__(self, keys: np.ndarray) -> None:
        self.keys = keys
        self._latest: tuple[list[str], _Places] | None = None

    @functools.cached_property
    def distinct(self) -> Int[np.ndarray, "row"]:
        """Where each key first occurs."""
        return np.sort(np.unique(self.keys, return_index=True)[1])

    def places_in(self, shards: list[_Shard]) -> _Places:
        names, latest = [shard.path.stem for shard in shards], self._latest
        if latest and latest[0] == names:
            return latest[1]
        stored = [_read_keys(shard.path) for shard in shards]
        starts = np.cumsum([0, *map(len, stored)])
        # The key at the end belongs to no shard, so that a search always lands on something.
        held = np.concatenate([*stored, np.array([b"\xff" * 16], KEY_DTYPE)])
        order = np.argsort(numbers := _as_numbers(held), kind="stable")
        nearest = order[np.searchsorted(numbers[order], _as_numbers(self.keys)) % len(held)]
        owners = np.searchsorted(starts, nearest, side="right") - 1
        is_found = (held[nearest] == self.keys) & (owners < len(shards))
        places = _Places(np.where(is_found, owners, _ABSENT), nearest - starts[owners])
        if all(map(len, stored)):  # a damaged shard will be replaced under the same name
            self._latest = (names, places)
        return places


class ShardFolder:
    def __init__(self, path: Path, width: int) -> None:
        self.path = path
        self.width = width

    def add(self, keys: np.ndarray, vectors: Float32[np.ndarray, "key width"]) -> None:
        vectors = np.ascontiguousarray(vectors, "<f4")
        with atomic_write(self.path / f"{digest(keys)}.shard", durable=False) as file:
            for array in (keys, vectors, _checksum(vectors)):
                _write_array(file, array)

    def lacks(self, wanted: WantedKeys) -> Bool[np.ndarray, "key"]:
        return wanted.places_in(self._shards()).shards == _ABSENT

    def remove_damaged(self, wanted: WantedKeys) -> int:
        """Checks the shards that hold wanted vectors, and returns how many had to go."""
        removed = 0
        while True:
            shards = self._shards()
            used = [
                shards[number]
                for number in np.unique(wanted.places_in(shards).shards)
                if number >= 0
            ]
            if not (damaged := [shard for shard in used if not self._is_intact(shard)]):
                return removed
            for shard in damaged:  # another shard, not yet checked, may have the same keys
                shard.path.unlink(missing_ok=True)
            removed += len(damaged)

    def read_into(
        self,
        out: Float32[np.ndarray, "row width"],
        wanted: WantedKeys,
        rows: Int[np.ndarray, "row"],
    ) -> None:
        shards = self._shards()
        owners, places = (column[rows] for column in wanted.places_in(shards))
        if (owners == _ABSENT).any():
            raise JaxprobeError(f"Vectors vanished from {self.path}. Run again to encode them.")
        order = np.argsort(owners, kind="stable")
        for own in np.split(order, np.flatnonzero(np.diff(owners[order])) + 1) if len(rows) else ():
            out[own] = self._vectors(shards[owners[own[0]]])[places[own]]

    def _vectors(self, shard: _Shard) -> Float32[np.ndarray, "key width"]:
        return np.asarray(np.memmap(shard.path, "<f4", "r", shard.offset, (shard.size, self.width)))

    def _is_intact(self, shard: _Shard) -> bool:
        vectors = self._vectors(shard)
        with shard.path.open("rb") as file:
            file.seek(shard.offset + vectors.nbytes)
            if not (stored := file.read()):
                return bool(np.isfinite(vectors).all())
        _write_array(expected := io.BytesIO(), _checksum(vectors))
        return stored == expected.getvalue()

    def _shards(self) -> list[_Shard]:
        """Leaves out those of the wrong shape or size."""
        shards = []
        for path in sorted(self.path.glob("*.shard")):
            with contextlib.suppress(*_DAMAGE), path.open("rb") as file:
                (count,) = _read_shape(file)
                file.seek(count * KEY_DTYPE.itemsize, os.SEEK_CUR)
                shape, offset = _read_shape(file), file.tell()
                is_whole = path.stat().st_size >= offset + 4 * count * self.width
                if is_whole and shape == (count, self.width):
                    shards.append(_Shard(path, offset, count))
        return shards


def _as_numbers(keys: np.ndarray) -> np.ndarray:
    """Numbers sort far faster than bytes. Keys are hashes, so two all but never share a number."""
    halves = np.ascontiguousarray(keys).view("<u8").reshape(-1, 2)
    return halves[:, 0] + halves[:, 1] * np.uint64(0x9E3779B97F4A7C15)


def _checksum(vectors: Float32[np.ndarray, "key width"]) -> np.ndarray:
    return np.array([zlib.crc32(vectors.data)], "<u4")


def _write_array(file: BinaryIO, array: np.ndarray) -> None:
    """NumPy's own writer would hide the reason why a write failed."""
    np.lib.format.write_array_header_1_0(file, np.lib.format.header_data_from_array_1_0(array))
    file.write(array.reshape(-1).view(np.uint8).data)


def _read_keys(path: Path) -> np.ndarray:
    """None of them, if they are damaged."""
    with contextlib.suppress(*_DAMAGE), path.open("rb") as file:
        if digest(keys := np.lib.format.read_array(file)) == path.stem:
            return keys
    return np.empty(0, KEY_DTYPE)


def _read_shape(file: BinaryIO) -> tuple[int, ...]:
    np.lib.format.read_magic(file)
    return np.lib.format.read_array_header_1_0(file)[0]
