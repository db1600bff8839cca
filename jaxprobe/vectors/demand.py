"""Which vectors some jobs read, and the lots in which they are encoded."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import cast

import numpy as np

from jaxprobe.vectors.encoding import EncodedVectors, Encoding
from jaxprobe.vectors.matrices import Read, Rows, Vectors

# The rows that are read of each matrix, ascending.
Demand = dict[Vectors, Rows]

# Enough items to fill an accelerator's batches.
_SMALLEST_LOT = 16384


def merged(reads: Iterable[Read]) -> Demand:
    """Layers are read at the same splits, so they share the work and the result."""
    arrays: dict[Vectors, dict[int, Rows]] = defaultdict(dict)
    for matrix, rows in reads:
        arrays[matrix][id(rows)] = rows
    unions: dict[frozenset[int], Rows] = {}
    for matrix, own in arrays.items():
        if (key := frozenset(own)) not in unions:
            is_read = np.zeros(matrix.count, bool)
            for rows in own.values():
                is_read[rows] = True
            unions[key] = np.flatnonzero(is_read)
    return {matrix: unions[frozenset(own)] for matrix, own in arrays.items()}


def encoded_beneath(matrix: Vectors) -> Iterator[Vectors]:
    """The unchanged vectors of encoders that it is worked out from, or is."""
    if matrix.origin:
        yield matrix
    else:
        for part in matrix.parts:
            yield from encoded_beneath(part)


def reads_beneath(matrix: Vectors, rows: Rows) -> Iterator[Read]:
    """What is read of each of `encoded_beneath`."""
    if matrix.origin:
        yield matrix, rows
    else:
        for part in matrix.parts:
            yield from reads_beneath(part, matrix.rows_of_parts(rows))


def demand_of(reads: Iterable[Read]) -> Demand:
    """Of the matrices that are named, and of the encoders' beneath them."""
    named = merged(reads).items()
    return merged([*named, *(read for own in named for read in reads_beneath(*own))])


def at_origin(matrix: Vectors, rows: Rows) -> tuple[EncodedVectors, Rows]:
    """For one that has an origin: that matrix, and the rows that are encoded for these."""
    whole, selection = cast(tuple[EncodedVectors, Rows | None], matrix.origin)
    return whole, whole.encoding.wanted.firsts[rows if selection is None else selection[rows]]


class Lots:
    """An encoding's rows in sets that are batched together, a task or a few at a time.

    They depend on the jobs alone, and not on the waves or the cache. So neither the free memory
    nor `cache_limit` changes a vector's rounding.
    """

    def __init__(self, reads: Iterable[Read]) -> None:
        self.of: dict[Encoding, list[Rows]] = {}
        # For each matrix with an origin: its encoding's place, and the last lot that it needs.
        self._last: dict[Vectors, tuple[int, int]] = {}
        # The rows that are read of each readout.
        self.wanted: dict[Encoding, dict[EncodedVectors, np.ndarray]] = defaultdict(dict)
        numbers: dict[Encoding, np.ndarray] = {}
        sizes: dict[Encoding, list[int]] = defaultdict(lambda: [0])
        for matrix, own_rows in (read for read in demand_of(reads).items() if read[0].origin):
            whole, rows = at_origin(matrix, own_rows)
            encoding = whole.encoding
            if encoding not in numbers:
                numbers[encoding] = np.full(whole.count, -1, np.int32)
            if whole not in self.wanted[encoding]:
                self.wanted[encoding][whole] = np.zeros(whole.count, bool)
            self.wanted[encoding][whole][rows] = True
            lot_of, size = numbers[encoding], sizes[encoding]
            if len(new := rows[lot_of[rows] < 0]):
                if size[-1] >= _SMALLEST_LOT:
                    size.append(0)
                lot_of[new] = len(size) - 1
                size[-1] += len(new)
            self._last[matrix] = list(numbers).index(encoding), int(lot_of[rows].max(initial=0))
        for encoding, lot_of in numbers.items():
            count = len(sizes[encoding])
            self.of[encoding] = [np.flatnonzero(lot_of == number) for number in range(count)]

    def awaited_by(self, matrices: Iterable[Vectors]) -> tuple[int, int]:
        """Sorts in the order of encoding. What needs no encoder comes last."""
        awaited = [self._last[matrix] for matrix in matrices if matrix in self._last]
        return max(awaited, default=(len(self.of), 0))

    def lacking(self, encoding: Encoding) -> dict[EncodedVectors, np.ndarray]:
        """The rows that are read, and that only the encoder can give, where there are any."""
        masks = {whole: rows & whole.lacks() for whole, rows in self.wanted[encoding].items()}
        return {whole: mask for whole, mask in masks.items() if mask.any()}

    def disk_bytes(self) -> tuple[int, int]:
        """What the vectors that are read take in the cache, and how much more they would."""
        cached = lacking = 0
        for whole, rows in (pair for own in self.wanted.values() for pair in own.items()):
            count = int((rows & whole.lacks()).sum())
            cached += whole.folder.bytes_for(int(rows.sum()) - count)
            lacking += whole.folder.bytes_for(count)
        return cached, lacking
