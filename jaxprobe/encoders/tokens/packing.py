"""Packing several texts into each row of a batch, so that little of it is padding.

Rows are planned from the count of texts of each length, a pattern of lengths at a time. So the
work in Python grows with the number of different lengths, and not with the number of texts.
"""

import bisect
import collections
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from jaxprobe.encoders.tokens.tokenizer import Tokenised, runs, starts_of
from jaxprobe.system.devices import next_power_of_two

PADDING = -1
# Attention costs more in a wider row, so rows widen only until they fill well enough.
NARROWEST_ROW = 64
_WIDEST_BY_CHOICE = 512
_GOOD_FILL = 0.94
# In a longer row, attention takes the queries in turns, so that its memory grows only linearly.
QUERIES_AT_ONCE = 1024
# Each shape is compiled, so the last batches shrink in large steps, and only where it matters.
_SHRINKAGE = 4
_FEWEST_TOKENS_PER_DEVICE = 256
_TOLERATED_WASTE = 0.03
_FEWEST_SLOTS = 8
_FEWEST_BATCHES_OF_A_WIDTH = 3
# On an accelerator, compiling a shape takes as long as encoding about this many tokens.
_TOKENS_PER_COMPILATION = 2**21
_SMALL_BATCH_SHRINKAGE = 16


class PackedBatch(NamedTuple):
    ids: Int[np.ndarray, "row token"]
    # Each token's place in its text, from 0.
    positions: Int[np.ndarray, "row token"]
    # The text that each token belongs to, or PADDING.
    segments: Int[np.ndarray, "row token"]
    # Which sentence of a pair each token belongs to.
    types: Int[np.ndarray, "row token"]
    # A row has a slot for each item to pool from it: its tokens from `first` up to `stop`.
    first: Int[np.ndarray, "row slot"]
    stop: Int[np.ndarray, "row slot"]
    # The items, and their slots counted through all the rows.
    items: Int[np.ndarray, "item"]
    slots: Int[np.ndarray, "item"]


class _Pattern(NamedTuple):
    """Some rows that each hold texts of these lengths."""

    width: int
    lengths: list[int]
    rows: int


def pack(
    tokenised: Tokenised,
    tokens_per_device: int,
    device_count: int,
    narrowest: int = NARROWEST_ROW,
    few_shapes: bool = False,
) -> Iterator[PackedBatch]:
    """Longest texts first, with short ones in the gaps. Each text is in one row of one batch.

    `few_shapes` is for an accelerator, where padding costs far less than compiling.
    """
    if not len(lengths := tokenised.lengths):
        return
    patterns = _best_plan(lengths, narrowest, tokens_per_device, device_count, few_shapes)
    planned = np.concatenate([np.tile(pattern.lengths, pattern.rows) for pattern in patterns])
    # The texts in the order of their rows, and each text's place in that order.
    order, places = np.empty((2, len(lengths)), np.int64)
    order[np.argsort(planned, kind="stable")] = np.argsort(lengths, kind="stable")
    places[order] = np.arange(len(order))
    repeats = [pattern.rows for pattern in patterns]
    widths = np.repeat([pattern.width for pattern in patterns], repeats)
    counts = np.repeat([len(pattern.lengths) for pattern in patterns], repeats)
    rows = np.repeat(np.arange(len(counts)), counts)
    columns = starts_of(planned) - starts_of(planned)[starts_of(counts)][rows]
    sources = starts_of(lengths)[order]
    items = np.argsort(places[tokenised.texts], kind="stable")
    item_places = places[tokenised.texts][items]
    item_rows = rows[item_places]

    for top, shape in _shapes(widths, tokens_per_device, device_count, few_shapes):
        here = slice(*np.searchsorted(rows, [top, top + shape[0]]))
        sizes = planned[here]
        targets = runs((rows[here] - top) * shape[1] + columns[here], sizes)
        ids, positions, segments, types = np.zeros((4, shape[0] * shape[1]), np.int32)
        tokens = runs(sources[here], sizes)
        ids[targets] = tokenised.ids[tokens]
        if tokenised.type_ids is not None:
            types[targets] = tokenised.type_ids[tokens]
        positions[targets] = runs(np.zeros_like(sizes), sizes)
        segments[:] = PADDING
        segments[targets] = np.repeat(order[here], sizes)

        own = slice(*np.searchsorted(item_rows, [top, top + shape[0]]))
        own_rows, offsets = item_rows[own] - top, columns[item_places[own]]
        ranks = np.arange(len(own_rows)) - np.searchsorted(own_rows, own_rows)
        fewest = min(shape[1], narrowest) // _SHRINKAGE if few_shapes else _FEWEST_SLOTS
        slot_count = max(fewest, next_power_of_two(int(ranks.max()) + 1))
        first = np.zeros((shape[0], slot_count), np.int32)
        stop = first + 1
        first[own_rows, ranks] = offsets + tokenised.first[items[own]]
        stop[own_rows, ranks] = offsets + tokenised.stop[items[own]]
        grids = (flat.reshape(shape) for flat in (ids, positions, segments, types))
        yield PackedBatch(*grids, first, stop, items[own], own_rows * slot_count + ranks)  # type: ignore[call-arg]


def _best_plan(
    lengths: Int[np.ndarray, "text"],
    narrowest: int,
    tokens_per_device: int,
    device_count: int,
    few_shapes: bool,
) -> list[_Pattern]:
    plans = []
    while True:
        patterns = list(_plan(lengths, narrowest, tokens_per_device, device_count))
        fill = lengths.sum() / sum(pattern.width * pattern.rows for pattern in patterns)
        plans.append((fill, patterns))
        narrowest *= 2
        is_cheap = few_shapes and lengths.sum() * (1 / fill - 1) < _TOKENS_PER_COMPILATION
        if fill >= _GOOD_FILL or is_cheap or narrowest > min(tokens_per_device, _WIDEST_BY_CHOICE):
            return max(plans, key=lambda plan: plan[0])[1]


def _plan(
    lengths: Int[np.ndarray, "text"], narrowest: int, tokens_per_device: int, device_count: int
) -> Iterator[_Pattern]:
    waiting = {length: count for length, count in enumerate(np.bincount(lengths).tolist()) if count}
    width = rows_to_go = 0
    while waiting:
        wanted = max(narrowest, next_power_of_two(max(waiting)))
        # A batch has one width. A narrower one must be compiled, so it must serve several.
        if not rows_to_go and wanted != width:
            own = (size * count for size, count in waiting.items() if 2 * size > wanted)
            is_rare = sum(own) < _FEWEST_BATCHES_OF_A_WIDTH * tokens_per_device * device_count
            if not (is_rare and narrowest < wanted < width <= _WIDEST_BY_CHOICE):
                width = wanted
        height = max(tokens_per_device // width, 1) * device_count
        row = _fill_row(waiting, width)
        uses = collections.Counter(row)
        repeats = min(waiting[length] // count for length, count in uses.items())
        if wanted < width:
            repeats = min(repeats, rows_to_go or height)
        rows_to_go = (rows_to_go - repeats) % height
        for length, count in uses.items():
            waiting[length] -= count * repeats
            if not waiting[length]:
                del waiting[length]
        yield _Pattern(width, row, repeats)


def _fill_row(waiting: dict[int, int], space: int) -> list[int]:
    """The longest text, so that wide rows are soon done with, and then the best that fit."""
    row: list[int] = []
    lengths = list(waiting)  # ascending
    while fitting := lengths[: bisect.bisect_right(lengths, space)]:
        # The longest that does not leave a gap too small for any text.
        snug = (size for size in reversed(fitting) if size == space or space - size >= fitting[0])
        row.append(length := next(snug, fitting[-1]) if row else fitting[-1])
        space -= length
        if row.count(length) == waiting[length]:
            lengths.remove(length)
    return row


def _shapes(
    widths: Int[np.ndarray, "row"], tokens_per_device: int, device_count: int, few_shapes: bool
) -> Iterator[tuple[int, tuple[int, int]]]:
    """Each batch's first row, and its shape."""
    sizes = [tokens_per_device]
    while sizes[-1] > _FEWEST_TOKENS_PER_DEVICE:
        sizes.append(max(sizes[-1] // _SHRINKAGE, _FEWEST_TOKENS_PER_DEVICE))
    if few_shapes:  # one size: the usual one, or a small one if that holds everything
        small = tokens_per_device // _SMALL_BATCH_SHRINKAGE
        sizes = [small if widths.sum() <= small * device_count else tokens_per_device]
    top, tolerated = 0, _TOLERATED_WASTE * widths.sum()
    while (left := len(widths) - top) > 0:
        width = int(widths[top])
        heights = [max(size // width, 1) * device_count for size in sizes]
        rows = next((rows for rows in heights if (rows - left) * width <= tolerated), heights[-1])
        yield top, (rows, width)
        top += rows
