"""An encoder's vectors for a list of items: their keys, and where each of them is kept."""

import contextlib
import functools
from collections.abc import Callable, Generator, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float32, Int32

from jaxprobe.data.sentence import Sentence
from jaxprobe.encoders.base import EncodedBatch, Encoder, Readout
from jaxprobe.errors import JaxprobeError
from jaxprobe.system.devices import default_device
from jaxprobe.system.files import atomic_write
from jaxprobe.system.hashing import KEY_DTYPE, digest
from jaxprobe.vectors.cache import FORMAT_FOLDER
from jaxprobe.vectors.matrices import Rows, Vectors
from jaxprobe.vectors.shards import Chunk, ShardFolder, WantedKeys
from jaxprobe.vectors.table import NOWHERE, Table

Mask = Bool[np.ndarray, "row"]


class ByReadout(dict[Readout, Vectors]):
    """Makes the matrix of any readout that it is asked for."""

    def __init__(self, make: Callable[[Readout], Vectors]) -> None:
        self._make = make

    def __missing__(self, readout: Readout) -> Vectors:
        return self.setdefault(readout, self._make(readout))


class Home(NamedTuple):
    """Where a matrix's rows are on a device while a wave lasts."""

    table: Table
    # Each row's place in the table, or NOWHERE.
    places: Int32[np.ndarray, "row"]


class EncodedVectors(Vectors):
    """One readout's vectors. Items with one key share the row that comes first."""

    def __init__(self, encoding: "Encoding", readout: Readout) -> None:
        self.encoding, self.readout = encoding, readout
        self.count, self.width = len(encoding.sentences), encoding.encoder.width(readout)
        layer, pooling, site = readout
        extras = ["" if site == "residual" else site, encoding.encoder.readout_key(readout)]
        name = [layer, pooling, *filter(None, extras)]
        self.folder = ShardFolder(encoding.root / "-".join(map(str, name)), self.width)
        self._identity = digest(encoding.root.name, name)
        self.homes: dict[jax.Device, Home] = {}
        # What later waves need, and the cache has no room for.
        self.held: list[Chunk] = []

    @property
    def origin(self) -> tuple[Vectors, None]:
        return self, None

    @functools.cached_property
    def cached(self) -> list[Chunk]:
        return self.folder.chunks(self.encoding.wanted)

    def look_again(self) -> None:
        """For what other hosts have written."""
        self.cached = self.folder.chunks(self.encoding.wanted)

    def lacks(self) -> Mask:
        """The rows that only the encoder can give."""
        lacking = self.encoding.wanted.firsts == np.arange(self.count)
        for chunk in (*self.cached, *self.held):
            lacking[chunk.rows] = False
        return lacking

    def fingerprint(self, rows: Rows) -> str:
        return digest(self._identity, self.encoding.wanted.keys[rows])

    def take(self, rows: Rows) -> Float32[jax.Array, "row width"]:
        if not self.homes:
            return jax.device_put(self.read(rows))
        table, places = self._find(rows)
        return table.take(places)

    def read(self, rows: Rows | None = None) -> Float32[np.ndarray, "row width"]:
        """From its home during a wave, and otherwise from the cache."""
        rows = np.arange(self.count) if rows is None else rows
        if self.homes:
            table, places = self._find(rows)
            return table.fetch(places)
        distinct, numbers = np.unique(self.encoding.wanted.firsts[rows], return_inverse=True)
        out, found = np.empty((len(distinct), self.width), np.float32), 0
        is_wanted = np.zeros(self.count, bool)
        is_wanted[distinct] = True
        for chunk in self.cached:
            if (own := is_wanted[chunk.rows]).any() and (vectors := chunk.load(own)) is not None:
                out[np.searchsorted(distinct, chunk.rows[own])] = vectors
                found += len(vectors)
        if found < len(distinct):
            raise JaxprobeError(
                f"Vectors vanished from {self.folder.path}. Run again to encode them."
            )
        return out if np.array_equal(distinct, rows) else out[numbers]

    def _find(self, rows: Rows) -> tuple[Table, Rows]:
        table, places = self.homes.get(default_device()) or next(iter(self.homes.values()))
        if ((found := places[self.encoding.wanted.firsts[rows]]) == NOWHERE).any():
            raise ValueError("A job may read only the rows that it names.")
        return table, found


class Encoding:
    """`vectors[readout]` has a row for each sentence. The store fills those that are read."""

    def __init__(
        self, cache_dir: Path, encoder: Encoder, label: str, sentences: Sequence[Sentence]
    ) -> None:
        self.encoder, self.label, self.sentences = encoder, label, sentences
        self.root = cache_root(cache_dir, encoder)
        self.vectors = ByReadout(functools.partial(EncodedVectors, self))

    @functools.cached_property
    def wanted(self) -> WantedKeys:
        return WantedKeys(np.frombuffer(self.encoder.keys(self.sentences), KEY_DTYPE))

    def batched_with(self, lot: Rows, lacking: Mask) -> Rows:
        """The rows to form batches from: those of an earlier attempt, if it had all that lack.

        A vector's rounding depends on its batch, so this makes a resumed run exact.
        """
        with contextlib.suppress(OSError):
            bits = np.frombuffer(self._batching_path(lot).read_bytes(), np.uint8)
            earlier = np.unpackbits(bits)[: len(lot)].astype(bool)
            if len(earlier) == len(lot) and earlier[lacking[lot]].all():
                return lot[earlier]
        return lot[lacking[lot]]

    def note_batching(self, lot: Rows, batched: Rows) -> None:
        with atomic_write(self._batching_path(lot), durable=False) as file:
            file.write(np.packbits(np.isin(lot, batched, kind="table")).tobytes())

    def encode(
        self, rows: Rows, lacking: Mask, readouts: Iterable[Readout]
    ) -> Generator[EncodedBatch, None, None]:
        """Each batch is yielded once the next has started, so that the devices never idle."""
        sentences = [self.sentences[row] for row in rows.tolist()]
        started: list[EncodedBatch] = []
        for batch in self.encoder.encode(sentences, list(readouts), lacking[rows]):
            started.append(batch._replace(indices=rows[batch.indices]))
            is_pending = isinstance(next(iter(batch.vectors.values())), jax.Array)
            while len(started) > int(is_pending):
                yield started.pop(0)
        yield from started

    def _batching_path(self, lot: Rows) -> Path:
        return self.root / "batching" / digest(self.wanted.keys[lot])


def cache_root(cache_dir: Path, encoder: Encoder) -> Path:
    return cache_dir / FORMAT_FOLDER / f"{encoder.fingerprint}-{encoder.arithmetic}"
