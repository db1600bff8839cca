import numpy as np
import pytest
import scipy

from jaxprobe.analyses.held_out import conditional
from jaxprobe.analyses.held_out.conditional import Measurements
from jaxprobe.analyses.held_out.tasks.atlas import Atlas, Language
from jaxprobe.analyses.held_out.tasks.features import Level
from jaxprobe.analyses.held_out.tasks.settings import HeldOutSettings
from tests.analyses.held_out import calibration, worlds

_random = np.random.default_rng(0)
LANGUAGES = [
    Language(f"l{n}", (f"F{n // 4}",), "", "AB"[n % 2], tuple(_random.uniform(-60, 60, 2)))
    for n in range(48)
]
LABELS = _random.integers(3, size=48)
MEANS = _random.normal(size=(48, 12)) + 3 * np.eye(12)[LABELS]


def level_of(languages=LANGUAGES, **features):
    values = {
        name: {one.code: str(label) for one, label in zip(languages, labels, strict=True)}
        for name, labels in features.items()
    }
    return Level(Atlas(languages), "family", values, HeldOutSettings(draws=999))


def fitted(level, means=MEANS):
    folds = worlds.folds(level, means, np.random.default_rng(1))
    return calibration.fitted(level, folds, level.tasks)


def measured(level, maps, confounds):
    signs = calibration.signs_for(level)
    return Measurements.joined(
        conditional.measure(map_, task, confounds, signs)
        for task, map_ in zip(level.tasks, maps, strict=True)
    )


def test_the_effect_is_the_correlation_under_generalised_least_squares():
    level = level_of(feature=LABELS)
    (map_,), confounds = fitted(level)
    scripts = 1e9 * (confounds.scripts.T @ confounds.scripts)  # which takes them out whole
    whitening = np.linalg.inv(scipy.linalg.sqrtm(confounds.recorded + scripts + np.eye(48)))
    labels = np.eye(3)[LABELS] - np.eye(3)[LABELS].mean(0)
    pair = (whitening @ values for values in (labels, map_ @ labels))
    expected = 1 - scipy.spatial.distance.cosine(*map(np.ravel, pair))
    found = measured(level, [map_], confounds)
    assert np.tanh(found.z[0]) == pytest.approx(expected, abs=1e-4)
    (evidence,) = conditional.weigh([found])
    assert evidence.interval[0] < expected < evidence.interval[1]
    assert evidence.adjusted_p == 0.001


def test_two_encoders_effects_are_given_the_same_confounds():
    level = level_of(feature=LABELS)
    maps, own = fitted(level)
    _, other = fitted(level, np.roll(MEANS, 1, axis=0))
    first, second = (conditional.weigh([measured(level, maps, one)])[0] for one in (own, other))
    assert (first.effect, first.interval) == (second.effect, second.interval)
    assert first.retained != second.retained


def test_a_copy_of_a_feature_costs_nothing_but_other_features_and_layers_do():
    weak = np.where(np.arange(48) % 5 < 3, LABELS, np.roll(LABELS, 1))
    others = {str(n): np.random.default_rng(n).permutation(LABELS) for n in range(12)}
    alone, copied, among_others = (
        conditional.weigh([measured(level, *fitted(level))])[0]
        for level in (level_of(a=weak), level_of(a=weak, b=weak), level_of(a=weak, **others))
    )
    assert alone.adjusted_p == alone.p == copied.adjusted_p < among_others.adjusted_p
    assert alone.detectable < among_others.detectable
    level, noise = level_of(a=weak), np.random.default_rng(2).normal(size=MEANS.shape)
    (searched,) = conditional.weigh(
        [measured(level, *fitted(level, one)) for one in (noise, MEANS)]
    )
    assert (searched.layer, searched.effect) == (1, alone.effect)
    assert searched.p > alone.p
    assert searched.interval[0] < alone.interval[0]


def test_a_second_script_is_no_second_witness():
    level = level_of(feature=LABELS)
    (map_,), confounds = fitted(level)
    twice = np.repeat(np.arange(48), 2)
    varieties = [one._replace(code=f"{one.code}-{n}") for one in LANGUAGES for n in (1, 2)]
    doubled = level_of(varieties, feature=LABELS[twice])
    both = np.ix_(twice, twice)
    theirs = confounds.among(twice)
    once, again = measured(level, [map_], confounds), measured(doubled, [map_[both] / 2], theirs)
    assert again.statistic == pytest.approx(once.statistic, rel=1e-3)


def test_vectors_that_are_all_alike_give_no_effect():
    level = level_of(feature=LABELS)
    _, confounds = calibration.fitted(level, [], [])
    (evidence,) = conditional.weigh([measured(level, [np.zeros((48, 48))], confounds)])
    assert (evidence.effect, evidence.p, evidence.retained) == (0, 1, 0)


def test_labels_that_the_script_decides_get_no_verdict_and_rule_nothing_out():
    level = level_of(script=np.arange(48) % 2, feature=LABELS)
    means = np.c_[MEANS, 5 * (np.arange(48) % 2)]
    by_script, other = conditional.weigh([measured(level, *fitted(level, means))])
    assert by_script.obstacles == ["confounds", "redrawn_labels"]
    assert np.isnan(by_script.retained)
    assert (by_script.effect, by_script.interval, by_script.detectable) == (0, (-1, 1), 1)
    assert other.obstacles == []


_EAST, _NORTH = (np.array([one.location[axis] for one in LANGUAGES]) for axis in (1, 0))
CORNERS = np.c_[(_EAST < -10) & (_NORTH < 0), (_EAST > 10) & (_NORTH > 0)]


@pytest.mark.parametrize("strength", [3, 30])
def test_two_areas_give_no_verdict_but_one_feature_that_they_share_does(strength):
    level, noise = level_of(feature=CORNERS.any(1)), np.random.default_rng(3).normal(size=(48, 12))
    (areas, found), (shared, _) = (
        (conditional.weigh([measured(level, *fit)])[0], fit[1].areas.tolist())
        for own in (CORNERS, CORNERS.any(1))
        for fit in [fitted(level, np.c_[noise, strength * own])]
    )
    assert min(areas.effect, shared.effect) > 0.6
    assert all(corner in found for corner in CORNERS.T.tolist())
    assert "confounds" in areas.obstacles
    assert shared.obstacles == []


def test_a_value_that_three_distant_languages_have_can_pass():
    rare = np.isin(np.arange(48), [_EAST.argmin(), _EAST.argmax(), _NORTH.argmax()])
    level, noise = level_of(feature=rare), np.random.default_rng(3).normal(size=(48, 12))
    (evidence,) = conditional.weigh([measured(level, *fitted(level, np.c_[noise, 30 * rare]))])
    assert evidence.obstacles == []


def test_an_exception_within_a_region_is_not_cut_out_of_its_area():
    east, holed = _EAST > 0, _EAST > 0
    holed[np.hypot(_EAST - 30, _NORTH).argmin()] = False
    level, noise = level_of(feature=holed), np.random.default_rng(3).normal(size=(48, 12))
    areas = fitted(level, np.c_[noise, 30 * holed])[1].areas.tolist()
    assert east.tolist() in areas
    assert holed.tolist() not in areas
