"""A tree task: how many edges lie between each two words of a sentence (Hewitt & Manning 2019)."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from jaxtyping import Bool, Float, Int
from numpy.typing import ArrayLike

from jaxprobe.errors import JaxprobeError
from jaxprobe.tasks.labelled import LabelledTask
from jaxprobe.tasks.task import Split

# The places in the test split of the words of some sentences that are equally long.
Places = Int[np.ndarray, "sentence word"]
Distances = Float[np.ndarray, "sentence word word"]

# A word's neighbour in the predicted tree, on the side of the gold root, or its own place if it
# has none; and the correlation of its predicted distances with its true ones.
ANSWER = np.dtype([("neighbour", np.int32), ("spearman", np.float32)])
# Work and memory grow with the pairs of words in a sentence.
MAX_WORDS = 500
_PAIRS_PER_BLOCK = 2**20


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class TreeTask(LabelledTask):
    """A label is the place of a word's head in the split. A root is its own head."""

    is_punctuation: Bool[np.ndarray, "item"]

    def __post_init__(self) -> None:
        for split in self.folds[0][:3]:
            lengths = np.asarray(split.lengths, int)
            if lengths.max(initial=0) > MAX_WORDS:
                sentence = self.items.sentences[split.rows[lengths[: lengths.argmax()].sum()]]
                raise JaxprobeError(
                    f"{self.title}: a tree has {lengths.max():,} words, and the limit is "
                    f"{MAX_WORDS}. Split or remove the sentence that starts {sentence.text[:60]!r}."
                )

    @property
    def metric(self) -> str:  # type: ignore[override]
        return "uuas"

    @functools.cached_property
    def lengths(self) -> Int[np.ndarray, "answer"]:
        """Of each test word's sentence."""
        lengths = np.asarray(self.folds[0].test.lengths)
        return np.repeat(lengths, lengths)

    @functools.cached_property
    def word_numbers(self) -> Int[np.ndarray, "answer"]:
        """Each test word's place in its sentence, from 0."""
        lengths = np.asarray(self.folds[0].test.lengths)
        return np.arange(lengths.sum()) - np.repeat(lengths.cumsum() - lengths, lengths)

    def sentences_by_length(self) -> Iterator[Places]:
        for length in np.unique(self.lengths):
            places = np.flatnonzero(self.lengths == length).reshape(-1, length)
            step = _PAIRS_PER_BLOCK // length**2
            yield from np.split(places, range(step, len(places), step))

    def pool(self, predictions: Sequence[np.ndarray]) -> np.ndarray:
        """The predictions are points, whose squared distances stand for those in the tree."""
        (points,) = predictions

        def distances(places: Places) -> Distances:
            words = points[places].astype(np.float64)
            products = words @ words.mT
            squares = products.diagonal(axis1=1, axis2=2)
            return squares[:, :, None] + squares[:, None, :] - 2 * products

        return self.answers_from(distances)

    def answers_from(self, distances: Callable[[Places], Distances]) -> np.ndarray:
        _, rows, heads = self.scored
        answers = np.zeros(len(rows), ANSWER)
        for places in self.sentences_by_length():
            first = places[:, :1]
            predicted, gold = distances(places), tree_distances(heads[places] - first)
            roots = (heads[places] == places).argmax(1)
            words = ~self.is_punctuation[rows[places]]
            answers["neighbour"][places] = first + _spanning_trees(predicted, words, roots)
            answers["spearman"][places] = _rank_correlations(predicted, gold)
        return answers

    def values_of(self, labels: np.ndarray) -> np.ndarray:
        """Word numbers as CoNLL-U has them, with 0 for none."""
        places = labels["neighbour"] if labels.dtype == ANSWER else labels
        return np.where(places == np.arange(len(places)), 0, self.word_numbers[places] + 1)

    def part_of(self, split: Split, kept: Bool[np.ndarray, "place"]) -> Split:
        """A sentence that loses a word has no tree."""
        lengths = np.asarray(split.lengths)
        sentences = np.repeat(np.arange(len(lengths)), lengths)
        is_whole = np.bincount(sentences, ~kept, len(lengths)) == 0
        kept = is_whole[sentences]
        heads = (np.cumsum(kept) - 1)[split.labels]
        return Split(split.rows[kept], heads[kept], lengths=lengths[is_whole])

    def _columns(self, kept: Bool[np.ndarray, "item"]) -> dict[str, object]:
        return super()._columns(kept) | {"is_punctuation": self.is_punctuation[kept]}


def tree_distances(heads: ArrayLike) -> Int[np.ndarray, "*sentence word word"]:
    """The number of edges between each two words of a sentence.

    Args:
        heads: Each word's head, as its place in the sentence from 0. The root's is its own.
            Sentences of one length may be stacked on leading axes.

    Returns:
        A (word, word) matrix of integers for each sentence.

    Example:
        >>> tree_distances([1, 1, 1]).tolist()
        [[0, 1, 2], [1, 0, 1], [2, 1, 0]]
    """
    heads = np.asarray(heads)
    places = np.arange(length := heads.shape[-1])
    # ancestors[i, j] is 1 where j is i or above it. Each squaring doubles how far up it sees.
    ancestors = ((heads[..., None] == places) | np.eye(length, dtype=bool)).astype(np.float32)
    for _ in range(length.bit_length()):
        ancestors = np.minimum(ancestors @ ancestors, 1)
    is_above_all = ancestors.all(-2) & (heads == places)
    if not is_above_all.any(-1).all():
        raise ValueError("A sentence's heads must form one tree, whose root is its own head.")
    depths = ancestors.sum(-1)
    return (depths[..., None] + depths[..., None, :] - 2 * ancestors @ ancestors.mT).astype(
        np.int32
    )


def _spanning_trees(
    distances: Distances, included: Bool[np.ndarray, "sentence word"], roots: Int[np.ndarray, "_"]
) -> Int[np.ndarray, "sentence word"]:
    """Prim's algorithm on all the sentences at once. It gives each word's neighbour."""
    count, length = included.shape
    sentences, waiting = np.arange(count), included.copy()
    neighbours = np.tile(np.arange(length), (count, 1))
    gaps = np.full((count, length), np.inf)
    latest = np.where(included[sentences, roots], roots, included.argmax(1))
    for _ in range(length - 1):
        waiting[sentences, latest] = False
        is_nearer = waiting & (distances[sentences, latest] < gaps)
        gaps = np.where(is_nearer, distances[sentences, latest], gaps)
        neighbours = np.where(is_nearer, latest[:, None], neighbours)
        latest = np.where(waiting, gaps, np.inf).argmin(1)
    return neighbours


def _rank_correlations(first: Distances, second: Distances) -> Float[np.ndarray, "sentence word"]:
    import pandas as pd  # scipy's ranking takes a second to import

    rows = (pd.DataFrame(own.reshape(-1, own.shape[-1])) for own in (first, second))
    ranks = [own.rank(axis=1).to_numpy().reshape(first.shape) for own in rows]
    ours, theirs = (rank - rank.mean(-1, keepdims=True) for rank in ranks)
    scale = np.sqrt(np.vecdot(ours, ours) * np.vecdot(theirs, theirs))
    return np.vecdot(ours, theirs) / np.where(scale > 0, scale, 1)
