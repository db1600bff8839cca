"""The structural probe's loss (Hewitt & Manning 2019), and the gold trees behind it.

The predicted distance between two words is ‖B(hᵢ − hⱼ)‖². A sentence's loss is its absolute
difference from the number of edges between them, summed over pairs and divided by length².
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxprobe.tasks.task import Split
from jaxprobe.tasks.trees import tree_distances


def check_trees(split: Split) -> None:
    """Refuses a split whose sentences are not trees."""
    lengths, heads = np.asarray(() if split.lengths is None else split.lengths), split.labels
    if lengths.sum() != len(split) or lengths.min() < 1 or split.weights is not None:
        raise ValueError("A split of trees needs lengths that add up to its rows, and no weights.")
    ends = np.repeat(lengths.cumsum(), lengths)
    starts = ends - np.repeat(lengths, lengths)
    if heads.dtype.kind == "f" or ((heads < starts) | (heads >= ends)).any():
        raise ValueError("Each word needs a head in its own sentence, as a place in the split.")
    roots = heads
    for _ in range(int(lengths.max()).bit_length()):
        roots = roots[roots]
    if (roots != roots[starts]).any() or (heads[roots] != roots).any():
        raise ValueError("A sentence's heads must form one tree, whose root is its own head.")


def all_distances(split: Split) -> Int[np.ndarray, "pair"]:
    """Each sentence's matrix of distances, flattened, one after another."""
    lengths = np.asarray(split.lengths, np.int64)
    first_words, first_pairs = lengths.cumsum() - lengths, (lengths**2).cumsum() - lengths**2
    distances = np.empty((lengths**2).sum(), np.int16)
    for length in np.unique(lengths):
        chosen = lengths == length
        starts = first_words[chosen, None]
        matrices = tree_distances(split.labels[starts + np.arange(length)] - starts)
        distances[first_pairs[chosen, None] + np.arange(length**2)] = matrices.reshape(
            len(starts), -1
        )
    return distances


class Trees(NamedTuple):
    """Gold trees on the devices."""

    lengths: Int[Array, "sentence"]
    first_words: Int[Array, "sentence"]
    first_pairs: Int[Array, "sentence"]
    distances: Int[Array, "pair"]


class Pack(NamedTuple):
    """Some whole sentences, laid end to end."""

    words: Int[Array, "word"]
    # The first word of each word's sentence.
    first_words: Int[Array, "word"]
    distances: Float[Array, "word word"]
    # Each pair's weight in the loss: zero for words of different sentences, and for padding.
    shares: Float[Array, "word word"]


def pack_loss(projected: Float[Array, "word rank"], pack: Pack) -> Float[Array, ""]:
    products = projected @ projected.T
    # Not a sum of squares, which jax 0.10.2 can miscompile on a CPU when it follows a matmul.
    squares = products.diagonal()
    predicted = squares[:, None] + squares - 2 * products
    return (jnp.abs(predicted - pack.distances) * pack.shares).sum()


def next_pack(
    trees: Trees,
    sentences: Int[Array, "sentence"],
    shares: Float[Array, "sentence"],
    done: Int[Array, ""],
    capacity: int,
) -> tuple[Pack, Int[Array, ""]]:
    """As many sentences as fit in `capacity` words after the first `done`, and how many that is.

    Padding each sentence to the longest in a treebank would be up to ten times the work.
    """
    is_left = (shares > 0) & (jnp.arange(len(shares)) >= done)
    lengths = jnp.where(is_left, trees.lengths[sentences], 0)
    ends, places = lengths.cumsum(), jnp.arange(capacity)
    owners = jnp.minimum((places[:, None] >= ends).sum(1), len(ends) - 1)
    length, end, sentence = lengths[owners], ends[owners], sentences[owners]
    real = (places < end) & (end <= capacity)
    within = jnp.where(real, places - end + length, 0)
    paired = real[:, None] & real & (owners[:, None] == owners) & (within[:, None] != within)
    pairs = (trees.first_pairs[sentence] + within * length)[:, None] + within
    pack = Pack(
        words=trees.first_words[sentence] + within,
        first_words=trees.first_words[sentence],
        distances=trees.distances[pairs * paired].astype(jnp.float32),
        shares=paired * (shares[owners] / jnp.maximum(length, 1) ** 2)[:, None],
    )
    return pack, (is_left & (ends <= capacity)).sum(dtype=jnp.int32)


def pack_count(split: Split, capacity: int) -> int:
    """How many packs a split's sentences fill, in their order."""
    count, room = 0, 0
    for length in np.asarray(split.lengths).tolist():
        if length > room:
            count, room = count + 1, capacity
        room -= length
    return count
