"""Character n-grams, the baseline that stands in for an encoder."""

import functools
import re
from collections.abc import Sequence

import numpy as np
import pandas as pd
from jaxtyping import Float32, Int, UInt8, UInt32
from numpy.lib.stride_tricks import sliding_window_view

from jaxprobe.system.hashing import KEY_DTYPE, digest, text_digest
from jaxprobe.vectors.matrices import BLOCK_ROWS, HostVectors, Rows

_NGRAM_LENGTHS = (1, 4)
_MOST_BYTES = 4 * _NGRAM_LENGTHS[1]


class NgramVectors(HostVectors):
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

    def fingerprint(self, rows: Rows) -> str:
        return digest("char_ngrams", _NGRAM_LENGTHS, self.width, self._keys[rows])

    def _read(self, rows: Rows) -> Float32[np.ndarray, "row width"]:
        out = np.empty((len(rows), self.width), np.float32)
        for start in range(0, len(rows), BLOCK_ROWS):
            block = slice(start, start + BLOCK_ROWS)
            sums = _hashed_counts([f" {self._texts[row]} " for row in rows[block]], self.width)
            counted = np.nonzero(sums)
            sums[counted] = np.sign(sums[counted]) * np.log1p(np.abs(sums[counted]))
            out[block] = sums
        return out


def _hashed_counts(texts: Sequence[str], width: int) -> Float32[np.ndarray, "text width"]:
    """What scikit-learn's HashingVectorizer counts, but hashing each distinct n-gram only once."""
    texts = [re.sub(r"\s\s+", " ", text) for text in texts]
    joined = "".join(texts)
    letters = np.frombuffer(joined.encode("utf-32-le"), "<u4").astype(np.int64)
    data = np.frombuffer(joined.encode(), np.uint8)
    # Where each letter's bytes begin. In UTF-8, any later byte of a letter starts with the bits 10.
    edges = np.append(np.flatnonzero(data >> 6 != 0b10), len(data))
    owners = np.repeat(np.arange(len(texts)), [len(text) for text in texts])
    sums, grams = np.zeros(len(texts) * width), np.zeros(len(letters), np.int64)
    for length in range(1, _NGRAM_LENGTHS[1] + 1):
        # An n-gram is numbered by the number of its first n - 1 letters, and its last letter.
        count = max(len(letters) - length + 1, 0)
        grams, distinct = pd.factorize(grams[:count] << 21 | letters[length - 1 :])
        (starts := np.empty(len(distinct), int))[grams] = np.arange(count)
        hashes = _murmur3(data, edges[starts], edges[starts + length] - edges[starts])
        within = owners[:count] == owners[length - 1 :]
        places = owners[:count] * width + (np.abs(hashes) % width)[grams]
        sums += np.bincount(places, np.where(hashes >= 0, 1.0, -1.0)[grams] * within, len(sums))
    return sums.astype(np.float32).reshape(len(texts), width)


def _murmur3(
    data: UInt8[np.ndarray, "byte"], starts: Int[np.ndarray, "gram"], sizes: Int[np.ndarray, "gram"]
) -> Int[np.ndarray, "gram"]:
    """Appleby's signed 32-bit MurmurHash3, of many stretches at once.

    scikit-learn's takes a second to import, and a call from Python for each n-gram.
    """
    windows = sliding_window_view(np.pad(data, (0, _MOST_BYTES)), _MOST_BYTES)
    padded = windows[starts] * (np.arange(_MOST_BYTES) < sizes[:, None])
    words = _rotated(padded.view("<u4") * 0xCC9E2D51, 15) * 0x1B873593
    state = np.zeros(len(starts), np.uint32)
    for number, word in enumerate(words.T, 1):
        state ^= word
        state = np.where(sizes >= 4 * number, _rotated(state, 13) * 5 + 0xE6546B64, state)
    state ^= sizes.astype(np.uint32)
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        state = (state ^ (state >> shift)) * factor
    return state.view(np.int32).astype(np.int64)


def _rotated(words: UInt32[np.ndarray, "*shape"], bits: int) -> UInt32[np.ndarray, "*shape"]:
    return (words << bits) | (words >> (32 - bits))
