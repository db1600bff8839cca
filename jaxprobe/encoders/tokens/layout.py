"""Sentences' pieces among a model's special tokens, cut to its length.

Ids lie end to end in flat arrays, and all that is done to them is done to whole arrays.
"""

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Int

# In a template, these stand for the pieces of the first sentence and of the second.
FIRST, SECOND = -1, -2
# A text is five runs: special tokens, a sentence, special tokens, a sentence, special tokens.
_SENTENCE_RUNS, _SPECIAL_RUNS = slice(1, 5, 2), slice(0, 5, 2)


def starts_of(lengths: Int[np.ndarray, "run"]) -> Int[np.ndarray, "run"]:
    """Where runs of these lengths begin, laid end to end."""
    return np.cumsum(lengths) - lengths


def runs(starts: Int[np.ndarray, "run"], lengths: Int[np.ndarray, "run"]) -> Int[np.ndarray, "n"]:
    """`range(start, start + length)` for each, joined."""
    return np.repeat(starts - starts_of(lengths), lengths) + np.arange(lengths.sum())


class Pieces(NamedTuple):
    """Whole strings without special tokens, however long they are."""

    ids: Int[np.ndarray, "token"]
    lengths: Int[np.ndarray, "string"]
    # The characters that each token stands for. No rows unless words have been asked for.
    places: Int[np.ndarray, "token 2"]

    @classmethod
    def of(cls, ids: Sequence[list[int]], places: Iterable[list[tuple[int, int]]] = ()) -> Self:
        flatten = itertools.chain.from_iterable
        return cls(
            np.fromiter(flatten(ids), np.int32),
            np.fromiter(map(len, ids), np.int64),
            np.fromiter(flatten(flatten(places)), np.int32).reshape(-1, 2),
        )


class Template(NamedTuple):
    """Special tokens around FIRST and SECOND, and the segment id of each entry."""

    ids: list[int]
    types: list[int]

    def run_lengths(self) -> list[int]:
        first, second = self.ids.index(FIRST), self.ids.index(SECOND)
        return [first, 1, second - first - 1, 1, len(self.ids) - second - 1]


class Layout:
    """Which of `ids` each text holds. Nothing is copied until `tokens` is called."""

    def __init__(
        self,
        ids: Int[np.ndarray, "token"],
        starts: Int[np.ndarray, "text 2"],
        lengths: Int[np.ndarray, "text 2"],
        templates: Sequence[Template],
        template_of: Int[np.ndarray, "text"],
    ) -> None:
        self._ids, self.starts, self.lengths = ids, starts, lengths
        self._special_ids = np.array([i for one in templates for i in one.ids], np.int32)
        self._types = np.array([i for one in templates for i in one.types], np.int32)
        sizes = np.array([one.run_lengths() for one in templates], np.int64).reshape(-1, 5)
        self._entries = starts_of(sizes.ravel()).reshape(-1, 5)[template_of]
        self.special_lengths = sizes[template_of, _SPECIAL_RUNS]
        whole_starts, whole_lengths = starts.copy(), lengths.copy()
        self._drop_doubles()
        # How many of each sentence's tokens were doubles, in all and at its start.
        self.doubles, self.skipped = whole_lengths - lengths, starts - whole_starts

    @property
    def text_lengths(self) -> Int[np.ndarray, "text"]:
        return self.lengths.sum(1) + self.special_lengths.sum(1)

    def cut(self, limit: int, from_left: bool, favours_first: bool) -> Int[np.ndarray, "text 2"]:
        """As transformers' `longest_first`. Returns how many tokens each sentence has lost.

        Where both of a pair are cut, an odd token goes to the longer, unless `favours_first`.
        """
        room, (first, second) = limit - self.special_lengths.sum(1), self.lengths.T
        half = (room + (favours_first | (first > second))) // 2
        kept = np.minimum(first, np.maximum(room - second, half))
        lost = self.lengths - np.stack([kept, np.minimum(second, room - kept)], 1)
        self.lengths -= lost
        if from_left:
            self.starts += lost
        return lost

    def tokens(self) -> Int[np.ndarray, "token"]:
        sizes = self._run_lengths()
        targets = starts_of(sizes.ravel()).reshape(-1, 5)
        tokens = np.empty(sizes.sum(), np.int32)
        for columns, source, starts in (
            (_SENTENCE_RUNS, self._ids, self.starts),
            (_SPECIAL_RUNS, self._special_ids, self._entries[:, _SPECIAL_RUNS]),
        ):
            lengths = sizes[:, columns].ravel()
            tokens[runs(targets[:, columns].ravel(), lengths)] = source[
                runs(starts.ravel(), lengths)
            ]
        return tokens

    def type_ids(self) -> Int[np.ndarray, "token"]:
        sizes = self._run_lengths()
        steps = runs(np.zeros(sizes.size, np.int64), sizes.ravel())
        is_special = np.repeat(np.tile([1, 0, 1, 0, 1], len(sizes)), sizes.ravel())
        return self._types[np.repeat(self._entries, sizes.ravel()) + steps * is_special]

    def _run_lengths(self) -> Int[np.ndarray, "text 5"]:
        sizes = np.empty((len(self.lengths), 5), np.int64)
        sizes[:, _SENTENCE_RUNS], sizes[:, _SPECIAL_RUNS] = self.lengths, self.special_lengths
        return sizes

    def _drop_doubles(self) -> None:
        """A sentence that begins or ends with the special token next to it loses its own."""
        steps = range(self.special_lengths.max(initial=0))
        for side in (0, 1):
            starts, lengths = self.starts[:, side], self.lengths[:, side]
            for step in steps:
                is_double = self._matches(side, starts, side, step)
                starts += is_double
                lengths -= is_double
            for step in reversed(steps):
                lengths -= self._matches(side, starts + lengths - 1, side + 1, step)

    def _matches(
        self, side: int, tokens: Int[np.ndarray, "text"], special_run: int, step: int
    ) -> Bool[np.ndarray, "text"]:
        found = (self.lengths[:, side] > 0) & (self.special_lengths[:, special_run] > step)
        special = self._special_ids[self._entries[found, 2 * special_run] + step]
        found[found] = self._ids[tokens[found]] == special
        return found
