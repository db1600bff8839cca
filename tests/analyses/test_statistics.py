import numpy as np
import pytest
import scipy.stats

from jaxprobe.analyses.general.compare import matching_probes
from jaxprobe.analyses.statistics.intervals import (
    difference_interval,
    holm,
    r2_interval,
    share_interval,
    sign_flip_test,
)
from jaxprobe.results.tables import Row


@pytest.mark.parametrize(("right", "total"), [(0, 7), (7, 7), (5, 7), (190, 250)])
def test_the_interval_for_a_share_is_wilsons(right, total):
    expected = scipy.stats.binomtest(right, total).proportion_ci(method="wilson")
    assert share_interval(right / total, total) == pytest.approx(tuple(expected), abs=1e-12)


@pytest.mark.parametrize("units", [7, 30, 250])
@pytest.mark.parametrize(("gains", "losses"), [(0.02, 0.02), (0.2, 0.05), (0.6, 0.1)])
def test_intervals_for_a_difference_cover_it_and_can_exclude_zero(units, gains, losses):
    shares = [gains, losses, 1 - gains - losses]
    draws = np.random.default_rng(0).choice([1.0, -1.0, 0.0], (400, units), p=shares)
    low, high = np.array([difference_interval(draw) for draw in draws]).T
    assert np.mean((low <= gains - losses) & (gains - losses <= high)) >= 0.9
    if units == 250 and gains > losses:
        assert np.mean(low > 0) > 0.95


@pytest.mark.parametrize(
    "differences",
    [[1, 1, 1, -1, 0, 1, 1, 1], [0.9, 0.2, -0.1, 0.4, 0.05, 0.7, -0.3], [0.5, -0.5, 0.25]],
)
def test_the_sign_flip_test_matches_scipy(differences):
    expected = scipy.stats.permutation_test([differences], np.mean, permutation_type="samples")
    assert sign_flip_test(np.array(differences)) == pytest.approx(expected.pvalue)


def test_holms_correction():
    adjusted = holm(np.array([0.04, 0.001, 0.03, 0.6]))
    assert adjusted == pytest.approx([0.09, 0.004, 0.09, 0.6])


def test_which_probes_are_compared_does_not_depend_on_the_order_of_the_labels():
    depths = {"deep": 4, "shallow": 2, "other": 4}
    keys = [
        Row(
            "sentence", "t", "probe", encoder, str(layer), "max" if encoder == "other" else "mean"
        ).probe
        for encoder, depth in depths.items()
        for layer in range(depth + 1)
    ]

    def layers(first, second):
        return {(a.layer, b.layer) for a, b in matching_probes(keys, first, second, depths)}

    assert layers("deep", "shallow") == {("0", "0"), ("1", "1"), ("4", "2")}
    assert layers("shallow", "deep") == {("0", "0"), ("1", "1"), ("2", "4")}
    assert len(layers("deep", "other")) == 5  # they share no pooling, and are still compared


@pytest.mark.parametrize("per_unit", [1, 5])
def test_the_interval_for_r2_covers_it_and_excludes_zero(per_unit):
    random, bounds = np.random.default_rng(0), []
    for _ in range(200):
        signal, noise = random.normal(size=(2, 150)).repeat(per_unit, 1)
        bounds.append(r2_interval(signal + noise, signal, np.arange(150).repeat(per_unit)))
    low, high = np.array(bounds).T
    assert np.mean((low <= 0.5) & (high >= 0.5)) >= 0.9
    assert np.mean(low > 0) > 0.95
