"""Matrices of vectors, and those that are worked out from others."""

import abc
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Float32, Int

from jaxprobe.system.devices import precisely
from jaxprobe.system.hashing import digest

Rows = Int[np.ndarray, "row"]
# Some rows of a matrix.
Read = tuple["Vectors", Rows]

BLOCK_ROWS = 4096
_FEWEST_BLOCK_ROWS = 256


def blocks(rows: Rows) -> Iterator[tuple[slice, Rows]]:
    """Each block's place in `rows`, and its rows, repeated to fill one of a few lengths."""
    for start in range(0, len(rows), BLOCK_ROWS):
        block = rows[start : start + BLOCK_ROWS]
        length = _FEWEST_BLOCK_ROWS if len(block) <= _FEWEST_BLOCK_ROWS else BLOCK_ROWS
        yield slice(start, start + len(block)), np.resize(block, length)


class Vectors(abc.ABC):
    """A matrix with a row for each item. A job may name it long before it can be read."""

    count: int
    width: int
    # The matrices that it is worked out from.
    parts: Sequence["Vectors"] = ()

    @property
    def nbytes(self) -> int:
        return 4 * self.count * self.width

    @property
    def origin(self) -> tuple["Vectors", Rows | None] | None:
        """If it is an encoder's vectors unchanged: their whole matrix, and which rows, or all."""
        return None

    def rows_of_parts(self, rows: Rows) -> Rows:
        """What it reads of each part to give `rows`."""
        return rows

    @abc.abstractmethod
    def fingerprint(self, rows: Rows) -> str:
        """Identifies the content of these rows."""

    @abc.abstractmethod
    def take(self, rows: Rows) -> Float32[jax.Array, "row width"]:
        """On a device. Each length of `rows` may be compiled for, so take them in `blocks`."""

    def read(self, rows: Rows | None = None) -> Float32[np.ndarray, "row width"]:
        """On the host."""
        rows = np.arange(self.count) if rows is None else rows
        out = np.empty((len(rows), self.width), np.float32)
        for place, block in blocks(rows):
            out[place] = np.asarray(self.take(block))[: place.stop - place.start]
        return out


class HostVectors(Vectors):
    """Vectors that begin on the host."""

    @abc.abstractmethod
    def _read(self, rows: Rows) -> Float32[np.ndarray, "row width"]: ...

    def read(self, rows: Rows | None = None) -> Float32[np.ndarray, "row width"]:
        return self._read(np.arange(self.count) if rows is None else rows)

    def take(self, rows: Rows) -> Float32[jax.Array, "row width"]:
        return jax.device_put(self._read(rows))


class ArrayVectors(HostVectors):
    def __init__(self, array: Float[np.ndarray, "row width"]) -> None:
        self._array = np.asarray(array, np.float32)
        self.count, self.width = self._array.shape

    @functools.cached_property
    def _digest(self) -> str:
        return digest(self._array)

    def fingerprint(self, rows: Rows) -> str:
        return digest(self._digest, rows)

    def _read(self, rows: Rows) -> Float32[np.ndarray, "row width"]:
        return self._array[rows]


class SelectedVectors(Vectors):
    """Some rows of a larger matrix, so that a job loads no more than it uses."""

    def __init__(self, whole: Vectors, rows: Rows) -> None:
        self._whole, self._rows, self.parts = whole, rows, [whole]
        self.count, self.width = len(rows), whole.width

    @functools.cached_property
    def origin(self) -> tuple[Vectors, Rows | None] | None:
        if self._whole.origin is None:
            return None
        encoded, rows = self._whole.origin
        return encoded, self._rows if rows is None else rows[self._rows]

    def rows_of_parts(self, rows: Rows) -> Rows:
        return self._rows[rows]

    def fingerprint(self, rows: Rows) -> str:
        return self._whole.fingerprint(self._rows[rows])

    def take(self, rows: Rows) -> Float32[jax.Array, "row width"]:
        return self._whole.take(self._rows[rows])

    def read(self, rows: Rows | None = None) -> Float32[np.ndarray, "row width"]:
        return self._whole.read(self._rows if rows is None else self._rows[rows])


class JoinedVectors(Vectors):
    """Each row is the rows of several matrices side by side, such as a word's and its head's."""

    def __init__(self, parts: Sequence[Vectors]) -> None:
        self.parts = parts
        self.count, self.width = parts[0].count, sum(part.width for part in parts)

    def fingerprint(self, rows: Rows) -> str:
        return digest("joined", [part.fingerprint(rows) for part in self.parts])

    def take(self, rows: Rows) -> Float32[jax.Array, "row width"]:
        return jnp.concatenate([part.take(rows) for part in self.parts], axis=1)


class CentredVectors(Vectors):
    """Each language's rows, which begin at `starts`, less their mean. No label is used."""

    def __init__(self, original: Vectors, starts: Int[np.ndarray, "language_and_end"]) -> None:
        self._original, self._starts, self.parts = original, starts, [original]
        self.count, self.width = original.count, original.width

    @functools.cached_property
    def _identity(self) -> str:
        return digest("centred", self._original.fingerprint(np.arange(self.count)), self._starts)

    @functools.cached_property
    def _means(self) -> Float32[np.ndarray, "language width"]:
        spans = itertools.pairwise(self._starts)
        return np.stack([mean_of(self._original.take, np.arange(*span)) for span in spans])

    def rows_of_parts(self, rows: Rows) -> Rows:
        return np.arange(self.count)

    def fingerprint(self, rows: Rows) -> str:
        return digest(self._identity, rows)

    def take(self, rows: Rows) -> Float32[jax.Array, "row width"]:
        languages = np.searchsorted(self._starts, rows, "right") - 1
        return self._original.take(rows) - jnp.take(self._means, languages, axis=0)


def mean_of(take: Callable[[Rows], jax.Array], rows: Rows) -> Float32[np.ndarray, "width"]:
    """Summed where the vectors are, in float64."""
    sums = []
    for place, block in blocks(rows):
        vectors = take(block)
        with precisely():
            sums.append(_sum_of_first(vectors, place.stop - place.start))
    return np.asarray(np.sum(jax.device_get(sums), 0) / max(len(rows), 1), np.float32)


@jax.jit
def _sum_of_first(vectors: Float32[jax.Array, "row width"], count: int) -> jax.Array:
    return vectors.astype(float).sum(0, where=jnp.arange(len(vectors))[:, None] < count)
