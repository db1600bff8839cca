import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxprobe.encoders.tokens.packing import PADDING, pack
from jaxprobe.encoders.tokens.tokenizer import Tokenised


def whole(lengths):
    """Each token's id is its place among them all."""
    lengths = np.array(lengths, int)
    texts = np.arange(len(lengths))
    return Tokenised(np.arange(lengths.sum()), lengths, [], texts, 0 * lengths, lengths)


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(1, 300), max_size=60), st.integers(1, 2100), st.integers(1, 4))
def test_each_text_is_packed_once_and_each_item_finds_its_tokens(lengths, tokens, device_count):
    tokenised = whole(lengths)
    # Each text is asked for whole, and for its second half as well.
    texts = np.tile(tokenised.texts, 2)
    first, stop = np.append(tokenised.first, tokenised.stop // 2), tokenised.lengths[texts]
    sequences, seen, packed = tokenised.sequences(), [], []
    for batch in pack(
        tokenised._replace(texts=texts, first=first, stop=stop), tokens, device_count
    ):
        assert len(batch.ids) % device_count == 0
        packed += batch.ids[batch.segments != PADDING].tolist()
        for item, slot in zip(batch.items, batch.slots, strict=True):
            row = slot // batch.first.shape[1]
            own = row, slice(batch.first.flat[slot], batch.stop.flat[slot])
            assert batch.ids[own].tolist() == sequences[texts[item]][first[item] :].tolist()
            assert batch.positions[own].tolist() == list(range(first[item], stop[item]))
            assert set(batch.segments[own]) == {texts[item]}
            seen.append(item)
    assert sorted(seen) == list(range(len(texts)))
    assert sorted(packed) == tokenised.ids.tolist()


def short_lengths(count):
    return [*(4 + np.random.default_rng(0).gamma(4, 2.5, count).astype(int)), 100]


def test_little_is_padding_and_few_shapes_arise():
    batches = list(pack(whole(lengths := short_lengths(5000)), 512, 2))
    assert sum(lengths) / sum(batch.ids.size for batch in batches) > 0.96
    assert {batch.ids.shape for batch in batches} == {(16, 64), (8, 128)}


@pytest.mark.parametrize(("middling", "widths"), [(10, {256, 64}), (100, {256, 128, 64})])
def test_a_width_is_compiled_only_for_enough_texts(middling, widths):
    batches = pack(whole([200, *[100] * middling, *short_lengths(5000)]), 512, 2)
    assert {batch.ids.shape[1] for batch in batches} == widths


@pytest.mark.parametrize(
    "lengths", [*map(short_lengths, (1500, 3000, 10_000, 28_000)), [40] * 5000, [70] * 5000]
)
def test_large_batches_on_many_devices_are_full_too(lengths):
    batches = list(pack(whole(lengths), 16384, 8))
    assert sum(lengths) / sum(batch.ids.size for batch in batches) > 0.9
    assert len({batch.ids.shape for batch in batches}) <= 5


@pytest.mark.parametrize("count", [200, 3000, 28_000])
def test_an_accelerator_gets_one_shape_whatever_the_amount(count):
    batches = list(pack(whole(lengths := short_lengths(count)), 16384, 1, 128, few_shapes=True))
    assert {(batch.ids.shape, batch.first.shape) for batch in batches} == {((128, 128), (128, 32))}
    assert len(batches) <= 1 + 1.05 * sum(lengths) / 16384
