"""The store: it puts the vectors that a wave reads on the devices, and keeps them for later.

The encoder writes straight into a wave's tables, and the cache follows behind. Only what an
earlier wave or run has encoded comes from the disk.
"""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from jaxprobe.encoders.base import EncodedBatch, Encoder, Readout
from jaxprobe.system.background import map_ahead
from jaxprobe.system.devices import core_count
from jaxprobe.system.files import remove_partial_files
from jaxprobe.system.hashing import digest
from jaxprobe.system.hosts import STORAGE_DELAY_SECONDS, Hosts
from jaxprobe.system.progress import progress_bar, say
from jaxprobe.vectors.cache import note_use
from jaxprobe.vectors.demand import Lots, at_origin, encoded_beneath
from jaxprobe.vectors.encoding import EncodedVectors, Encoding, Home, Mask
from jaxprobe.vectors.matrices import Read, Rows, Vectors, blocks
from jaxprobe.vectors.shards import Chunk
from jaxprobe.vectors.table import NOWHERE, Table
from jaxprobe.vectors.writer import CacheWriter, Lacking, not_finite, on_host

_SECONDS_UNTIL_ABANDONED = 3600
_MOST_READERS = 8

# A matrix, the rows of it that are read, and the table and row at which it begins.
Placed = tuple[Vectors, Rows, Table, int]


class Store:
    """`before_encoding` is called as an encoder's turn comes, to make room for its weights."""

    def __init__(
        self,
        writer: CacheWriter,
        hosts: Hosts | None = None,
        before_encoding: Callable[[Encoder], None] = lambda encoder: None,
    ) -> None:
        self.writer, self._hosts, self._before_encoding = writer, hosts or Hosts(), before_encoding
        # How many items have gone through an encoder.
        self.encoded = 0
        self._held_bytes = 0

    @contextlib.contextmanager
    def loaded(
        self, placed: Sequence[Placed], lots: Lots, later: Sequence[Read] = (), spare: int = 0
    ) -> Iterator[None]:
        """Fills the tables. While the block lasts, every matrix can be read from them.

        What `later` reads, and the cache has no room for, is held in up to `spare` bytes.
        """
        homed: dict[Encoding, dict[EncodedVectors, None]] = defaultdict(dict)
        copies: list[Placed] = []
        for matrix, rows, table, start in placed:
            if matrix.origin:
                whole, rows = _settle(matrix, rows, table, start)
                homed[whole.encoding][whole] = None
            copies.append((matrix, rows, table, start))
        # The other tables, such as that of the n-grams, are filled while the encoder runs.
        awaiting = {table for matrix, _, table, _ in placed if any(encoded_beneath(matrix))}
        try:
            self.writer.wait()
            with _copying([copy for copy in copies if copy[2] not in awaiting]):
                for encoding, matrices in homed.items():
                    self._load(encoding, list(matrices))
                    self._fill_homes(encoding, list(matrices), lots, later, spare)
                self.writer.flush()
            # Unchanged vectors first, because the others are worked out from them.
            for matrix, rows, table, start in sorted(copies, key=lambda copy: not copy[0].origin):
                if table in awaiting:
                    table.copy(start, matrix, rows)
            yield
        finally:
            for matrices in homed.values():
                for whole in matrices:
                    whole.homes.clear()

    def fill_cache(self, encoding: Encoding, lots: Lots) -> None:
        """Encodes all that the cache lacks, shared between the hosts, and loads none of it.

        The caller has made sure that there is room.
        """
        hosts, matrices = self._hosts, list(lots.wanted[encoding])
        self.writer.wait()
        if hosts.is_first:
            self._load(encoding, matrices, checks_all=True)
        if hosts.count > 1:
            hosts.gather()
            _look_again(matrices)
        lacking = lots.lacking(encoding)
        union = any_of(lacking, encoding)
        batched = [(lot, encoding.batched_with(lot, union)) for lot in lots.of.get(encoding, ())]
        hosts.agree(
            digest(union, *(rows for _, rows in batched)),
            "The hosts found different vectors in the cache. Is another run writing to it?",
        )
        for batch in self._encode(
            encoding, batched, lacking, slice(hosts.index, None, hosts.count)
        ):
            self.writer.add(batch, lacking, is_allowed_for=True)
        self.writer.wait()
        if hosts.count > 1:

            def is_all_there() -> bool:
                _look_again(matrices)
                return not lots.lacking(encoding)

            hosts.gather()
            hosts.wait_until(is_all_there, STORAGE_DELAY_SECONDS)

    def _load(
        self, encoding: Encoding, matrices: Sequence[EncodedVectors], checks_all: bool = False
    ) -> None:
        """Brings to their homes the vectors that are kept, and forgets any that are damaged."""
        note_use(encoding.root, encoding.label)

        def load(source: tuple[EncodedVectors, Chunk]) -> tuple[Any, ...]:
            whole, chunk = source
            chosen = _has_home(whole, chunk.rows)
            is_read = checks_all or chosen.any()
            return whole, chunk, chunk.rows[chosen], chunk.load(chosen) if is_read else ()

        sources = [(whole, chunk) for whole in matrices for chunk in (*whole.cached, *whole.held)]
        damaged = 0
        for whole, chunk, rows, vectors in map_ahead(
            load, sources, min(core_count(), _MOST_READERS)
        ):
            if vectors is None:
                whole.cached[:] = [other for other in whole.cached if other is not chunk]
                damaged += 1
            elif len(rows):
                _write_to_homes(whole, rows, vectors)
        if damaged:
            say(
                f"{damaged} of {encoding.label}'s files in the cache were damaged, "
                "and are made again."
            )

    def _fill_homes(
        self,
        encoding: Encoding,
        matrices: Sequence[EncodedVectors],
        lots: Lots,
        later: Sequence[Read],
        spare: int,
    ) -> None:
        """Encodes each lot that has a row with an empty home, for all that the run reads of it."""
        lacking, count = lots.lacking(encoding), len(encoding.sentences)
        is_due = np.zeros(count, bool)
        for whole in filter(lacking.__contains__, matrices):
            is_due |= lacking[whole] & _has_home(whole, np.arange(count))
        awaited = {whole: np.zeros(count, bool) for whole in lots.wanted[encoding]}
        for whole, rows in (at_origin(*read) for read in later):
            if whole in awaited:
                awaited[whole][rows] = True
        self._drop_held(awaited)
        if not is_due.any():
            return
        union = any_of(lacking, encoding)
        due = [lot for lot in lots.of[encoding] if is_due[lot].any()]
        batched = [(lot, encoding.batched_with(lot, union)) for lot in due]
        are_finite = []
        for batch in self._encode(encoding, batched, lacking):
            if any(home.table.is_shared for whole in matrices for home in whole.homes.values()):
                batch = on_host(batch)
            are_finite += _write_batch(batch, lacking)
            if not self.writer.add(batch, lacking):
                self._hold(batch, lacking, awaited, spare)
        if not all(jax.device_get(are_finite)):
            raise not_finite(encoding.label)

    def _encode(
        self,
        encoding: Encoding,
        batched: Sequence[tuple[Rows, Rows]],
        lacking: Lacking,
        share: slice = slice(None),
    ) -> Iterator[EncodedBatch]:
        """`batched` has each lot, and the rows of it to form batches from."""
        union = any_of(lacking, encoding)
        own = np.concatenate([np.empty(0, int), *(rows[share] for _, rows in batched)])
        if not len(own := own[union[own]]):
            return
        self._before_encoding(encoding.encoder)
        for whole in lacking:
            remove_partial_files(whole.folder.path, _SECONDS_UNTIL_ABANDONED)
        # Progress counts characters: long sentences come first, and take longer.
        sizes = np.zeros(len(union), int)
        sizes[own] = [len(encoding.sentences[row].text) + 1 for row in own.tolist()]
        kind = "words" if encoding.sentences[own[0]].span else "sentences"
        title = f"Encoding {len(own):,} {kind} with {encoding.label}"
        with progress_bar(title, int(sizes.sum())) as advance:
            for lot, rows in batched:
                if not union[rows[share]].any():
                    continue
                encoding.note_batching(lot, rows)
                readouts = [whole.readout for whole, mask in lacking.items() if mask[lot].any()]
                with contextlib.closing(encoding.encode(rows[share], union, readouts)) as batches:
                    for batch in batches:
                        yield batch
                        advance(int(sizes[batch.indices].sum()))
                        self._hosts.check_others()
                self.writer.flush()
        self.encoded += len(own)

    def _hold(self, batch: EncodedBatch, lacking: Lacking, awaited: Lacking, spare: int) -> None:
        chosen = {
            whole: mask[batch.indices] & awaited[whole][batch.indices]
            for whole, mask in lacking.items()
        }
        size = sum(4 * whole.width * int(own.sum()) for whole, own in chosen.items())
        if size and self._held_bytes + size <= spare:
            self._held_bytes += size
            vectors = on_host(batch).vectors
            for whole, own in chosen.items():
                if own.any():
                    array = np.asarray(vectors[whole.readout])[own]
                    whole.held.append(Chunk(batch.indices[own], array.__getitem__))

    def _drop_held(self, awaited: Lacking) -> None:
        for whole, mask in awaited.items():
            self._held_bytes -= sum(
                4 * whole.width * len(chunk.rows)
                for chunk in whole.held
                if not mask[chunk.rows].any()
            )
            whole.held[:] = [chunk for chunk in whole.held if mask[chunk.rows].any()]


def fill(encoding: Encoding, readouts: Sequence[Readout]) -> int:
    """Puts every row of these readouts in the cache. Returns how many had to be encoded."""
    everything = np.arange(len(encoding.sentences))
    with CacheWriter() as writer:
        store = Store(writer)
        store.fill_cache(encoding, Lots((encoding.vectors[key], everything) for key in readouts))
    return store.encoded


def any_of(lacking: Lacking, encoding: Encoding) -> Mask:
    """The rows that lack a vector of any readout."""
    return functools.reduce(
        np.logical_or, lacking.values(), np.zeros(len(encoding.sentences), bool)
    )


@contextlib.contextmanager
def _copying(copies: Sequence[Placed]) -> Iterator[None]:
    """On another thread, a block at a time, so that a run that is stopped waits for only one."""
    thread = ThreadPoolExecutor(1)
    try:
        started = [
            thread.submit(table.copy, start, matrix, rows[place])
            for matrix, rows, table, start in copies
            for place, _ in blocks(rows)
        ]
        yield
        for copy in started:
            copy.result()
    finally:
        thread.shutdown(cancel_futures=True)


def _settle(matrix: Vectors, rows: Rows, table: Table, start: int) -> tuple[EncodedVectors, Rows]:
    """Makes the matrix the home of rows that have none. Returns the rows to copy from elsewhere."""
    whole, encoded = at_origin(matrix, rows)
    if table.first_device not in whole.homes:
        whole.homes[table.first_device] = Home(table, np.full(whole.count, NOWHERE, np.int32))
    places = whole.homes[table.first_device].places
    is_free = places[encoded] == NOWHERE
    places[encoded[is_free]] = start + rows[is_free]
    return whole, rows[places[encoded] != start + rows]


def _has_home(whole: EncodedVectors, rows: Rows) -> Mask:
    masks = (places[rows] != NOWHERE for _, places in whole.homes.values())
    return functools.reduce(np.logical_or, masks, np.zeros(len(rows), bool))


def _write_to_homes(whole: EncodedVectors, rows: Rows, vectors: np.ndarray) -> None:
    for table, places in whole.homes.values():
        if (own := places[rows] != NOWHERE).any():
            table.write(places[rows[own]], vectors if own.all() else vectors[own])


def _write_batch(batch: EncodedBatch, lacking: Lacking) -> list[Any]:
    """Writes the rows that lack to their homes. Returns whether each part was finite."""
    rows, are_finite = batch.indices, []
    on_device: dict[Table, dict[Readout, Rows]] = defaultdict(dict)
    for whole, mask in lacking.items():
        if not (new := mask[rows]).any():
            continue
        array = batch.vectors[whole.readout]
        if isinstance(array, np.ndarray):
            array = array if batch.slots is None else array.reshape(-1, whole.width)[batch.slots]
            are_finite.append(np.isfinite(array).all())
            _write_to_homes(whole, rows[new], array if new.all() else array[new])
            continue
        slots = np.arange(len(rows)) if batch.slots is None else batch.slots
        for table, places in whole.homes.values():
            targets = np.full(array.size // whole.width, NOWHERE, np.int32)
            targets[slots[new]] = places[rows[new]]
            on_device[table][whole.readout] = targets
    for table, own in on_device.items():
        arrays = [batch.vectors[readout] for readout in own]
        are_finite.append(table.write_on_device(list(own.values()), arrays))
    return are_finite


def _look_again(matrices: Sequence[EncodedVectors]) -> None:
    for whole in matrices:
        whole.look_again()
