import numpy as np
import pytest

from jaxprobe.analyses.registry import ANALYSES
from tests.analyses.planted import SAMPLE, analyse, directions, study_of, value_signal, values

# In 47A, Swedish and Marathi have one value, and Spanish and French the other.
SIGNAL = value_signal("47A")
# A signal that each language's mean does not hold.
CENTRED = SIGNAL * np.random.default_rng(1).choice([-1, 1], (len(SAMPLE.sentences), 1))


def test_self_neutralising_removes_a_signal_in_the_centroid():
    rows = analyse("self_neutralise", study_of("47A", [SIGNAL]))
    assert values(rows, "accuracy_before", "language").min() > 0.99
    after = values(rows, "accuracy", "language")
    assert after["all"] == pytest.approx(0.5, abs=0.06)
    assert after["all"] == pytest.approx(after.drop("all").mean())
    assert values(rows, "accuracy_sd", "language")["all"] == pytest.approx(
        after.drop("all").std(ddof=0)
    )


def test_cross_neutralising_removes_a_shared_direction():
    rows = analyse("cross_neutralise", study_of("47A", [SIGNAL]))
    change = values(rows, "accuracy_change", "language", condition="es")
    assert change[["es", "fr"]].max() < -0.25
    assert change[["sv", "mr"]].abs().max() < 0.01
    for metric, group in {
        "same_value_change": ["fr"],
        "same_value_change_with_self": ["es", "fr"],
        "different_value_change": ["sv", "mr"],
    }.items():
        assert values(rows, metric, "condition")["es"] == pytest.approx(change[group].mean())
    assert not values(rows, "weak_centroid", "condition").any()


def test_a_signal_outside_the_centroids_survives_both():
    study = study_of("47A", [CENTRED])
    assert values(analyse("self_neutralise", study), "accuracy", "language").min() > 0.95
    assert (
        values(analyse("cross_neutralise", study), "accuracy_change", "language").abs().max() < 0.02
    )


def test_with_nothing_planted_nothing_changes():
    rows = analyse("cross_neutralise", study_of("47A", [0]))
    # Only the sampling noise in a centroid of 300 vectors is subtracted.
    assert abs(values(rows, "same_value_change", "condition").mean()) < 0.05


def test_a_language_that_was_not_solved_is_marked():
    axes = dict.fromkeys(["da", "hi", "mr"], 1) | dict.fromkeys(["sv", "pt", "es", "it", "fr"], 2)
    rows = analyse("cross_neutralise", study_of("47A", [directions(axes)]))
    assert values(rows, "weak_centroid", "condition").to_dict() == {
        "sv": 1,
        "es": 0,
        "mr": 0,
        "fr": 0,
    }


def test_the_trained_probe_is_reused():
    study = study_of("47A", [SIGNAL])
    names = ["probe", "self_neutralise", "cross_neutralise", "unseen"]
    trials = [trial for name in names for trial in ANALYSES[name].plan(study)]
    ids = [job.probe_id for trial in trials for job in trial.jobs]
    assert (len(ids), len(set(ids))) == (4, 1)
