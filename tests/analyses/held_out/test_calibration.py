"""A small version of calibration.py, on the family and genus sizes of Tatoeba's 96 languages."""

import dataclasses

import numpy as np
import pytest
import threadpoolctl

from jaxprobe.analyses.held_out import judging
from jaxprobe.tasks.held_out.atlas import Atlas, Language
from jaxprobe.tasks.held_out.features import Level
from jaxprobe.tasks.held_out.settings import HeldOutSettings
from tests.analyses.held_out import calibration, histories, worlds

GENUS_SIZES = [
    [14, 13, 10, 5, 5, 2, 2, 1, 1, 1],
    [3, 2, 1, 1, 1, 1],
    [7, 1],
    [4, 1],
    [2, 1, 1],
    [2, 1],
    [3],
    [2],
    [1, 1],
    *[[1]] * 6,
]


@pytest.fixture(autouse=True)
def one_thread():
    with threadpoolctl.threadpool_limits(1):
        yield


@pytest.fixture(scope="module")
def experiment():
    """Relatives lie close together and tend to share a script. Twelve features cover them all."""
    random, languages = np.random.default_rng(0), []
    for family, sizes in enumerate(GENUS_SIZES):
        homeland = random.uniform((-10, 0), (50, 130))
        for genus, size in enumerate(sizes):
            centre, own_script = homeland + random.normal(0, 10, 2), str(random.integers(8))
            for _ in range(size):
                script = "Latin" if random.random() < 0.6 else own_script
                location = tuple(centre + random.normal(0, 4, 2))
                lineage = (f"F{family}", f"G{genus}")
                languages.append(Language(str(len(languages)), lineage, "", script, location))
    values = {
        str(feature): {one.code: str(random.integers(2 + feature % 2)) for one in languages}
        for feature in range(12)
    }
    return Level(Atlas(languages), "family", values, HeldOutSettings(test="conditional", draws=999))


def with_test(experiment, test):
    return dataclasses.replace(experiment, settings=HeldOutSettings(test=test, draws=999))


@pytest.mark.parametrize("test", ["conditional", "controls"])
@pytest.mark.parametrize(
    ("world", "lowest_score"), [(worlds.ancestry, 0), (worlds.script, 0.6), (worlds.regions, 0.6)]
)
def test_confounds_raise_scores_but_give_no_verdicts(experiment, test, world, lowest_score):
    alarms, features, scores = calibration.false_alarms(
        with_test(experiment, test), world, 20, np.random.default_rng(1)
    ).T
    assert alarms.sum() <= 3  # a true rate of 5% gives more one time in 60
    assert features.mean() > 8
    assert scores.mean() > lowest_score


def test_a_poor_record_of_many_confounds_gives_no_verdicts(experiment):
    random = np.random.default_rng(1)
    alarms, _, scores = calibration.false_alarms(experiment, histories.misrecorded, 20, random).T
    assert alarms.sum() <= 3
    assert scores.mean() > 0.5


def inherited(atlas, random):
    return None, lambda shares: worlds.tree_labels(atlas, shares, random, keeps=0.75)


def planted_runs(experiment, strength, runs):
    random, world = np.random.default_rng(1), (worlds.background, inherited)
    return calibration.planted_runs(experiment, experiment.tasks[0], strength, runs, random, *world)


def test_a_planted_signal_is_found(experiment):
    found, scores, *_ = planted_runs(experiment, 3.05, 20).T
    assert scores.mean() == pytest.approx(0.9, abs=0.04)
    assert found.mean() >= 0.8


def test_the_controls_test_finds_it_too(experiment):
    random, found = np.random.default_rng(1), []
    real = with_test(experiment, "controls")
    for _ in range(20):
        level, layers = calibration.planted(
            real, real.tasks[0], 3.05, random, worlds.background, inherited
        )
        (spelling,) = worlds.sweeps(
            [level], worlds.background(real.atlas, random), random, layers=1
        )
        ((evidence, _, _, unbeaten),) = judging.examine(level, layers, {"char_ngrams": spelling})
        corrected = evidence._replace(adjusted_p=evidence.p * len(real.tasks))
        found.append(not (unbeaten or judging.obstacles(corrected)))
    assert np.mean(found) >= 0.8


def test_intervals_cover_and_still_exclude_something(experiment):
    outcomes = planted_runs(experiment, 2.3, 60)
    assert min(calibration.coverage(outcomes)) >= 0.9
    _, _, lowest_score, _, _, lowest_effect, _, _ = outcomes.mean(0)
    assert lowest_score > 0.5
    assert lowest_effect > 0
