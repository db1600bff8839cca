"""Matrices of vectors that are read only when needed."""

import abc
import functools
import itertools
import re
from collections.abc import Sequence

import jax
import numpy as np
import pandas as pd
from jaxtyping import Float, Float32, Int

from jaxprobe.system.hashing import digest, text_digest
from jaxprobe.vectors.shards import KEY_DTYPE


class Vectors(abc.ABC):
    count: int
    width: int

    @property
    def nbytes(self) -> int:
        return 4 * self.count * self.width

    @abc.abstractmethod
    def fingerprint(self, rows: Int[np.ndarray, "row"]) -> str:
        """Identifies the content of these rows."""

    @abc.abstractmethod
    def read_into(
        self, out: Float32[np.ndarray, "row width"], rows: Int[np.ndarray, "row"]
    ) -> None:
        """Copies `rows` into `out`, without a second copy of them all on the way."""

    def take(self, rows: Int[np.ndarray, "row"]) -> Float32[jax.Array, "row width"]:
        """On the default device. An accelerator compiles for each length of `rows`."""
        return jax.device_put(self.read(rows))

    def read(self, rows: Int[np.ndarray, "row"] | None = None) -> Float32[np.ndarray, "row width"]:
        rows = np.arange(self.count) if rows is None else rows
        out = np.empty((len(rows), self.width), np.float32)
        self.read_into(out, rows)
        return out


class ArrayVectors(Vectors):
    """Vectors that are already in memory."""

    def __init__(self, array: Float[np.ndarray, "row width"]) -> None:
        self._array = np.asarray(array, np.float32)
        self.count, self.width = self._array.shape

    @functools.cached_property
    def _digest(self) -> str:
        return digest(self._array)

    def fingerprint(self, rows: Int[np.ndarray, "row"]) -> str:
        return digest(self._digest, rows)

    def read_into(
        self, out: Float32[np.ndarray, "row width"], rows: Int[np.ndarray, "row"]
    ) -> None:
        np.take(self._array, rows, axis=0, out=out, mode="clip")  # other modes buffer a copy


class SelectedVectors(Vectors):
    """Some rows of a larger matrix, so that a job loads no more than it uses."""

    def __init__(self, whole: Vectors, rows: Int[np.ndarray, "row"]) -> None:
        self._whole = whole
        self._rows = rows
        self.count, self.width = len(rows), whole.width

    def fingerprint(self, rows: Int[np.ndarray, "row"]) -> str:
        return self._whole.fingerprint(self._rows[rows])

    def read_into(
        self, out: Float32[np.ndarray, "row width"], rows: Int[np.ndarray, "row"]
    ) -> None:
        self._whole.read_into(out, self._rows[rows])


_NGRAM_LENGTHS = (1, 4)
_SENTENCES_PER_BLOCK = 4096


class NgramVectors(Vectors):
    """Counts of character 1- to 4-grams, hashed with signs into `width` sums, then log-scaled.

    They are not normalised, so they keep a sentence's length, and are about as long as an
    encoder's vectors. They are cheap enough to compute on reading, and are never stored.
    """

    def __init__(self, texts: Sequence[str], width: int = 2048) -> None:
        self._texts = texts
        self.count, self.width = len(texts), width

    @functools.cached_property
    def _keys(self) -> np.ndarray:
        return np.array([text_digest(text) for text in self._texts], KEY_DTYPE)

    def fingerprint(self, rows: Int[np.ndarray, "row"]) -> str:
        return digest("char_ngrams", _NGRAM_LENGTHS, self.width, self._keys[rows])

    def read_into(
        self, out: Float32[np.ndarray, "row width"], rows: Int[np.ndarray, "row"]
    ) -> None:
        for start in range(0, len(rows), _SENTENCES_PER_BLOCK):
            block = slice(start, start + _SENTENCES_PER_BLOCK)
            sums = _hashed_counts([f" {self._texts[row]} " for row in rows[block]], self.width)
            counted = np.nonzero(sums)
            sums[counted] = np.sign(sums[counted]) * np.log1p(np.abs(sums[counted]))
            out[block] = sums


def _hashed_counts(texts: Sequence[str], width: int) -> Float32[np.ndarray, "text width"]:
    """What scikit-learn's HashingVectorizer counts, but hashing each distinct n-gram only once."""
    from sklearn.utils import murmurhash3_32  # slow to import

    texts = [re.sub(r"\s\s+", " ", text) for text in texts]
    joined = "".join(texts)
    letters = np.frombuffer(joined.encode("utf-32-le"), "<u4").astype(np.int64)
    owners = np.repeat(np.arange(len(texts)), [len(text) for text in texts])
    sums, grams = np.zeros(len(texts) * width), np.zeros(len(letters), np.int64)
    for length in range(1, _NGRAM_LENGTHS[1] + 1):
        # An n-gram is numbered by the number of its first n - 1 letters, and its last letter.
        count = max(len(letters) - length + 1, 0)
        grams, distinct = pd.factorize(grams[:count] << 21 | letters[length - 1 :])
        (starts := np.empty(len(distinct), int))[grams] = np.arange(count)
        hashes = np.array(
            [murmurhash3_32(joined[start : start + length]) for start in starts.tolist()], np.int64
        )
        within = owners[:count] == owners[length - 1 :]
        places = owners[:count] * width + (np.abs(hashes) % width)[grams]
        sums += np.bincount(places, np.where(hashes >= 0, 1.0, -1.0)[grams] * within, len(sums))
    return sums.astype(np.float32).reshape(len(texts), width)


class JoinedVectors(Vectors):
    """Each row is the rows of several matrices side by side, such as a word's and its head's."""

    def __init__(self, parts: Sequence[Vectors]) -> None:
        self._parts = parts
        self.count, self.width = parts[0].count, sum(part.width for part in parts)

    def fingerprint(self, rows: Int[np.ndarray, "row"]) -> str:
        return digest("joined", [part.fingerprint(rows) for part in self._parts])

    def read_into(
        self, out: Float32[np.ndarray, "row width"], rows: Int[np.ndarray, "row"]
    ) -> None:
        ends = np.cumsum([part.width for part in self._parts[:-1]])
        for part, columns in zip(self._parts, np.split(out, ends, axis=1), strict=True):
            part.read_into(columns, rows)


class CentredVectors(Vectors):
    """Each language's rows, which begin at `starts`, less their mean. No label is used."""

    def __init__(self, original: Vectors, starts: Int[np.ndarray, "language_and_end"]) -> None:
        self._original, self._starts = original, starts
        self.count, self.width = original.count, original.width

    @functools.cached_property
    def _identity(self) -> str:
        return digest("centred", self._original.fingerprint(np.arange(self.count)), self._starts)

    def fingerprint(self, rows: Int[np.ndarray, "row"]) -> str:
        return digest(self._identity, rows)

    def read_into(self, out: Float[np.ndarray, "row width"], rows: Int[np.ndarray, "row"]) -> None:
        self._original.read_into(out, rows)
        for start, end in itertools.pairwise(self._starts):
            if (own := (start <= rows) & (rows < end)).any():
                out[own] -= self._original.read(np.arange(start, end)).mean(0, np.float64)
