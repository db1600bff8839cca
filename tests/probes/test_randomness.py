import dataclasses

import jax
import numpy as np
import pytest
import scipy.stats

from jaxprobe.probes.heads import Head
from jaxprobe.probes.training import randomness
from tests.support import cluster_job

KEY = np.array([1, 2], np.uint32)


def orders(count, epochs):
    def order(epoch):
        return randomness.shuffled(KEY, epoch, np.arange(count), np.int32(count))

    return np.array(jax.vmap(order)(np.arange(epochs)))


@pytest.mark.parametrize("count", [1, 2, 31, 32, 1000, 70_001])
def test_an_epoch_visits_every_row_once(count):
    for order in orders(count, 2):
        np.testing.assert_array_equal(np.sort(order), np.arange(count))


def test_all_permutations_are_equally_likely():
    _, counts = np.unique(orders(4, 12_000), axis=0, return_counts=True)
    assert len(counts) == 24
    assert scipy.stats.chisquare(counts).pvalue > 0.001


def test_batches_mix_rows_that_lie_together():
    # Training rows are sorted by language, so a weak shuffle would give lopsided batches.
    in_first_half = (orders(64_000, 2) < 32_000).reshape(-1, 32).sum(1)
    # A binomial's variance is 8; over 4,000 batches its estimate has a deviation of 0.18.
    assert in_first_half.var() == pytest.approx(8, abs=0.6)


def test_dropout_has_its_rate_and_is_fresh_each_step():
    head = Head.of(cluster_job(hidden=(101,), dropout=0.2))
    steps = [(0, 0), (0, 1), (1, 0)]
    bits = (randomness.dropout_bits(head, KEY, *when, 200) for when in steps)
    masks = np.array([randomness.kept_units(head, own)[0] for own in bits])
    # 20,200 draws each, so 0.015 is five deviations of a mean, and 0.04 of a correlation.
    np.testing.assert_allclose(masks.mean((1, 2)), 0.8, atol=0.015)
    np.testing.assert_allclose(np.corrcoef(masks.reshape(3, -1)), np.eye(3), atol=0.04)


def test_first_weights_do_not_depend_on_padding():
    head = Head.of(cluster_job())
    narrow, wide = (
        dataclasses.replace(head, class_slots=slots).initial_weights(randomness.weights_key(KEY))
        for slots in (8, 64)
    )
    np.testing.assert_array_equal(narrow["kernel1"], wide["kernel1"][:8])
    assert np.abs(wide["kernel1"]).max() == pytest.approx(16**-0.5, rel=0.02)


def test_the_bits_of_the_masks_are_jaxs_own():
    key = randomness.weights_key(KEY)
    np.testing.assert_array_equal(randomness._bits(key, 99), jax.random.bits(key, (99,), np.uint32))
