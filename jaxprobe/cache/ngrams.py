"""The vectors of the `char_ngrams` baseline: what spelling alone says about a sentence."""

import functools
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float32, Int

from jaxprobe.cache.shards import KEY_DTYPE
from jaxprobe.cache.vectors import Vectors
from jaxprobe.hashing import digest, text_digest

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
        from sklearn.feature_extraction.text import HashingVectorizer  # slow to import

        hasher = HashingVectorizer(
            analyzer="char",
            ngram_range=_NGRAM_LENGTHS,
            lowercase=False,
            n_features=self.width,
            norm=None,
            dtype=np.float32,
        )
        for start in range(0, len(rows), _SENTENCES_PER_BLOCK):
            block = slice(start, start + _SENTENCES_PER_BLOCK)
            sums = hasher.transform(f" {self._texts[row]} " for row in rows[block])
            sums.data = np.sign(sums.data) * np.log1p(np.abs(sums.data))
            out[block] = sums.toarray()
