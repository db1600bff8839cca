import numpy as np
import pytest
import scipy

from jaxprobe.analyses.held_out import conditional
from jaxprobe.analyses.held_out.confounds import confound_covariance
from jaxprobe.analyses.held_out.ridge import Sweep
from jaxprobe.tasks.held_out.atlas import Atlas, Language
from jaxprobe.tasks.held_out.features import Level
from jaxprobe.tasks.held_out.settings import HeldOutSettings
from tests.analyses.held_out import worlds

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
    return Level(Atlas(languages), "family", values, HeldOutSettings(test="conditional", draws=999))


def layers_of(level, layers=1):
    return worlds.sweeps([level], MEANS, np.random.default_rng(1), layers=layers)[0]


def test_the_effect_is_the_correlation_under_generalised_least_squares():
    level = level_of(feature=LABELS)
    (layer,) = layers_of(level)
    covariance = confound_covariance(level.atlas, layer.similarity, conditional._VARIANCES)
    whitening = np.linalg.inv(scipy.linalg.sqrtm(covariance + np.eye(48)))
    labels = np.eye(3)[LABELS] - np.eye(3)[LABELS].mean(0)
    pair = (whitening @ values for values in (labels, layer.maps[0] @ labels))
    expected = 1 - scipy.spatial.distance.cosine(*map(np.ravel, pair))
    (evidence,) = conditional.weigh(level, [layer])
    assert evidence.effect.value == pytest.approx(expected, abs=1e-4)
    assert evidence.effect.low < expected < evidence.effect.high
    assert evidence.adjusted_p == 0.001


def test_a_copy_of_a_feature_costs_nothing_but_other_features_do():
    weak = np.where(np.arange(48) % 5 < 2, LABELS, np.roll(LABELS, 1))
    others = {str(n): np.random.default_rng(n).permutation(LABELS) for n in range(12)}
    alone, copied, among_others = (
        conditional.weigh(level, layers_of(level))[0]
        for level in (level_of(a=weak), level_of(a=weak, b=weak), level_of(a=weak, **others))
    )
    assert alone.adjusted_p == alone.p == copied.adjusted_p < among_others.adjusted_p
    assert alone.effect.detectable < among_others.effect.detectable


def test_a_second_script_is_no_second_witness(monkeypatch):
    # How many areas are looked for depends on the number of vectors.
    monkeypatch.setattr(conditional, "_VARIANCES", conditional._VARIANCES._replace(area=0))
    level = level_of(feature=LABELS)
    (layer,) = layers_of(level)
    twice = np.repeat(np.arange(48), 2)
    varieties = [one._replace(code=f"{one.code}-{n}") for one in LANGUAGES for n in (1, 2)]
    doubled = Sweep([layer.maps[0][twice][:, twice] / 2], layer.similarity[twice][:, twice])
    (once,) = conditional.measure(level, [layer])
    (again,) = conditional.measure(level_of(varieties, feature=LABELS[twice]), [doubled])
    assert again.statistic == pytest.approx(once.statistic, rel=1e-3)


def test_vectors_that_are_all_alike_give_no_effect():
    level = level_of(feature=LABELS)
    (evidence,) = conditional.weigh(level, [Sweep([np.zeros((48, 48))], np.zeros((48, 48)))])
    assert (evidence.effect.value, evidence.p, evidence.retained) == (0, 1, 0)
