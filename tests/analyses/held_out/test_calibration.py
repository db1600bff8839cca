"""A small version of calibration.py, on the family and genus sizes of Tatoeba's 96 languages."""

import dataclasses

import numpy as np
import pytest
import threadpoolctl

from jaxprobe.analyses.held_out.ridge import class_scores
from jaxprobe.analyses.held_out.scoring import balanced_accuracy, resamples
from jaxprobe.analyses.held_out.tasks.atlas import Atlas, Language
from jaxprobe.analyses.held_out.tasks.features import Level
from jaxprobe.analyses.held_out.tasks.settings import HeldOutSettings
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
    return Level(Atlas(languages), "family", values, HeldOutSettings(draws=199))


def hits(level, task, map_):
    groups = level.groups[task.languages]
    return class_scores(map_, task, groups[:, None] != groups).argmax(1) == task.labels


@pytest.mark.parametrize(
    ("world", "lowest_score"),
    [
        (worlds.ancestry, 0),
        (worlds.script, 0.6),
        (worlds.regions, 0.6),
        (histories.misrecorded, 0.5),
    ],
)
def test_confounds_raise_scores_but_give_no_verdicts(experiment, world, lowest_score):
    random, outcomes, scores = np.random.default_rng(1), [], []
    for noise in (0.03, 0.3):
        means, draw_labels = world(experiment.atlas, random)
        folds = worlds.folds(experiment, means, random, noise)
        fit = calibration.fitted(experiment, folds, experiment.tasks)
        outcomes.extend(calibration.false_alarms(experiment, fit, draw_labels))
        for labels in calibration.like(experiment, experiment.tasks[0], draw_labels, 20):
            task = dataclasses.replace(experiment.tasks[0], labels=labels)
            scores.append(balanced_accuracy(task, hits(experiment, task, fit[0][0])))
    alarms, _, features = np.transpose(outcomes)
    assert len(alarms) == 20
    assert alarms.sum() <= 3  # a true rate of 5% gives more one time in 60
    assert features.mean() > 8
    assert np.mean(scores) > lowest_score


@pytest.fixture(scope="module")
def planting(experiment):
    """Three features that are mostly inherited, and vectors that hold none of them."""
    random, atlas = np.random.default_rng(1), experiment.atlas
    labellings = calibration.like(
        experiment, experiment.tasks[0], worlds.ancestry(atlas, random)[1], 3
    )
    tasks = [dataclasses.replace(experiment.tasks[0], labels=labels) for labels in labellings]
    backgrounds = [
        worlds.folds(experiment, worlds.background(atlas, random), random) for _ in range(24)
    ]
    return backgrounds, tasks


def test_a_planted_effect_is_found_and_its_interval_covers_it(experiment, planting):
    backgrounds, tasks = planting
    outcomes = calibration.planted_runs(experiment, backgrounds[:12], tasks, 0.8)
    _, found, covered, planted, _, low = outcomes.mean(0)
    assert planted == pytest.approx(0.8, abs=0.04)
    assert found >= 0.8
    assert covered >= 0.9
    assert low > 0.4


def test_with_nothing_planted_the_effect_is_zero_and_not_below(experiment, planting):
    outcomes = calibration.planted_runs(experiment, *planting, 0)
    _, found, covered, planted, estimate, _ = outcomes.mean(0)
    assert (found, planted) == (0, 0)
    assert covered >= 0.9
    assert abs(estimate) < 0.05  # about two standard errors


def test_the_scores_interval_covers_and_still_excludes_chance(experiment, planting):
    backgrounds, tasks = planting
    covered, lows = [], []
    for task in tasks:
        folds = (
            calibration.with_dimensions(own, task.labels[:, None], 0.1) for own in backgrounds[:12]
        )
        right = [
            hits(experiment, task, calibration.swept(experiment, one, [task]).maps[0])
            for one in folds
        ]
        low, high = np.transpose([resamples(experiment, task).interval(own) for own in right])
        mean = balanced_accuracy(task, np.mean(right, 0))
        covered.extend((low <= mean) & (mean <= high))
        lows.extend(low)
    assert np.mean(covered) >= 0.9
    assert np.mean(lows) > 0.5
