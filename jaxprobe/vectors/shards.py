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
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from jaxtyping import Bool, Float32

from jaxprobe.system.files import atomic_write
from jaxprobe.system.hashing import KEY_DTYPE, digest
from jaxprobe.vectors.matrices import Rows

# A shard's three headers and its checksum.
_OVERHEAD_BYTES = 3 * 128 + 4
# What NumPy raises on a damaged header.
_DAMAGE = (OSError, ValueError, EOFError, TypeError, SyntaxError, tokenize.TokenError)


class _Shard(NamedTuple):
    path: Path
    # Where its vectors start, and how many there are.
    offset: int
    size: int


class Chunk(NamedTuple):
    """The vectors of some rows of a matrix, which lie together on disk or in memory."""

    rows: Rows
    # Takes which of the rows to give. None means that they were damaged, and have been removed.
    load: Callable[[Bool[np.ndarray, "row"]], Float32[np.ndarray, "_ width"] | None]


class WantedKeys:
    """Layers that were encoded together have shards of the same names, and share one search."""

    def __init__(self, keys: np.ndarray) -> None:
        self.keys = keys
        self._latest: tuple[list[str], list[tuple[Rows, Rows]]] | None = None

    @functools.cached_property
    def firsts(self) -> Rows:
        """For each key, where it first occurs. Only that row is encoded."""
        _, firsts, numbers = np.unique(_as_numbers(self.keys), True, True)
        return firsts[numbers]

    def places_in(self, shards: list[_Shard]) -> list[tuple[Rows, Rows]]:
        """For each shard, the rows that it is to give, and their places in it."""
        names, latest = [shard.path.stem for shard in shards], self._latest
        if latest and latest[0] == names:
            return latest[1]
        stored = [_read_keys(shard.path) for shard in shards]
        starts = np.cumsum([0, *map(len, stored)])
        # The key at the end belongs to no shard, so that a search always lands on something.
        held = np.concatenate([*stored, np.array([b"\xff" * 16], KEY_DTYPE)])
        order = np.argsort(numbers := _as_numbers(held), kind="stable")
        nearest = order[np.searchsorted(numbers[order], _as_numbers(self.keys)) % len(held)]
        is_first = self.firsts == np.arange(len(self.keys))
        rows = np.flatnonzero((held[nearest] == self.keys) & is_first)
        rows = rows[np.argsort(nearest[rows])]
        by_shard = np.split(rows, np.searchsorted(nearest[rows], starts[1:]))
        places = [(own, nearest[own] - start) for own, start in zip(by_shard, starts, strict=True)]
        if all(map(len, stored)):  # a damaged shard will be replaced under the same name
            self._latest = (names, places[:-1])
        return places[:-1]


class ShardFolder:
    def __init__(self, path: Path, width: int) -> None:
        self.path = path
        self.width = width
        self._checked: set[_Shard] = set()

    def bytes_for(self, count: int) -> int:
        """The size of a shard of so many vectors."""
        return count * (KEY_DTYPE.itemsize + 4 * self.width) + _OVERHEAD_BYTES if count else 0

    def add(self, keys: np.ndarray, rows: Rows, vectors: Float32[np.ndarray, "row width"]) -> Chunk:
        """Stores the vectors of these rows of `keys`."""
        keys, vectors = keys[rows], np.ascontiguousarray(vectors, "<f4")
        with atomic_write(path := self.path / f"{digest(keys)}.shard", durable=False) as file:
            _write_array(file, keys)
            _write_array(file, vectors)
            shard = _Shard(path, file.tell() - vectors.nbytes, len(rows))
            _write_array(file, _checksum(vectors))
        self._checked.add(shard)
        return Chunk(rows, functools.partial(self._load, shard, np.arange(len(rows))))

    def chunks(self, wanted: WantedKeys) -> list[Chunk]:
        shards = self._shards()
        return [
            Chunk(rows, functools.partial(self._load, shard, places))
            for shard, (rows, places) in zip(shards, wanted.places_in(shards), strict=True)
            if len(rows)
        ]

    def _load(
        self, shard: _Shard, places: Rows, chosen: Bool[np.ndarray, "row"]
    ) -> Float32[np.ndarray, "_ width"] | None:
        with contextlib.suppress(FileNotFoundError, ValueError):  # it was removed, or cut short
            if shard in self._checked or self._is_intact(shard):
                self._checked.add(shard)
                return self._vectors(shard)[places[chosen]]
            shard.path.unlink()
        return None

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
