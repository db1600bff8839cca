"""Linear probes with a penalty, beside scikit-learn's."""

import dataclasses

import numpy as np
import pytest
import scipy.special
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.preprocessing import StandardScaler

from jaxprobe import JaxprobeError
from jaxprobe.probes import convex
from jaxprobe.probes.training.checkpoints import Checkpoints
from jaxprobe.tasks.task import Split
from tests.probes.as_accelerator import as_accelerator
from tests.support import cluster_job, devices, number_job, scheduler, with_settings, with_vectors

PENALTIES = (0.001, 0.1, 10)


def linear(rows, classes, width, gap=0.3, standardise=True):
    return cluster_job(rows, classes, width=width, gap=gap, hidden=(), standardise=standardise)


def penalised(job):
    return [with_settings(job, l2=l2) for l2 in PENALTIES]


def correlated(job):
    """Variances along the principal axes span eight powers of ten."""
    width = job.vectors[0].width
    axes = np.linalg.qr(np.random.default_rng(0).normal(size=(width, width)))[0]
    return with_vectors(job, lambda vectors: 3 + vectors * np.geomspace(1e-2, 1e2, width) @ axes)


def uneven(job):
    scales = np.r_[1e3, np.geomspace(1e-2, 10, job.vectors[0].width - 1)]
    return with_vectors(job, lambda vectors: (vectors + 2) * scales)


def weighted(job):
    weights = np.random.default_rng(0).choice([0, 0.2, 5], len(job.train))
    return dataclasses.replace(job, train=dataclasses.replace(job.train, weights=weights))


def inputs_of(job):
    inputs, train = job.vectors[0].read().astype(float), job.train
    scaler = StandardScaler(with_std=job.settings.standardise)
    return scaler.fit(inputs[train.rows], sample_weight=train.weights).transform(inputs)


def probabilities(job, outcome):
    weights, vectors = outcome.probe.weights, job.vectors[0].read(job.test.rows).astype(float)
    vectors = (vectors - weights.get("input_mean", 0)) * weights.get("input_factor", 1)
    logits = vectors @ weights["kernel0"].T + weights["bias0"]
    return scipy.special.softmax(logits[:, : job.classes], 1)


def assert_as_scikit_learn(job, outcome):
    inputs, train = inputs_of(job), job.train
    # For two classes it has one vector of weights, the difference of ours.
    strength = (2 if job.classes == 2 else 1) / (job.settings.l2 * len(train))
    model = LogisticRegression(C=strength, solver="newton-cg", tol=1e-9, max_iter=500)
    model.fit(inputs[train.rows], train.labels, train.weights)
    expected = model.predict_proba(inputs[job.test.rows])
    np.testing.assert_allclose(probabilities(job, outcome), expected, atol=1e-3, rtol=0)
    chances = model.predict_proba(inputs[job.validation.rows])
    loss = -np.log(np.take_along_axis(chances, job.validation.labels[:, None], 1)).mean()
    assert outcome.validation_score == pytest.approx(loss, abs=1e-3)


JOBS = {
    "fewer rows than dimensions": lambda: linear(90, 7, 128),
    "the same, weighted": lambda: weighted(linear(90, 7, 128)),
    "the same, correlated": lambda: correlated(linear(90, 7, 128)),
    "the same, raw and uneven": lambda: uneven(linear(90, 7, 128, standardise=False)),
    "two classes, separable": lambda: linear(300, 2, 24, gap=2),
    "many classes": lambda: weighted(linear(1500, 60, 24, gap=1)),
    "many rows, correlated": lambda: correlated(linear(20_000, 3, 24)),
    "raw and uneven": lambda: uneven(linear(300, 3, 24, standardise=False)),
}


@pytest.mark.filterwarnings("ignore:.*[Ll]ine [Ss]earch")
@pytest.mark.parametrize("name", JOBS)
def test_probabilities_are_scikit_learns(name):
    jobs = penalised(JOBS[name]())
    for job, outcome in zip(jobs, scheduler().outcomes(jobs), strict=True):
        assert_as_scikit_learn(job, outcome)


def test_wide_and_long_problems_need_only_some_axes(monkeypatch):
    monkeypatch.setattr(convex, "_MOST_AXES", 32)
    jobs = penalised(correlated(linear(250, 3, 100)))
    for job, outcome in zip(jobs, scheduler().outcomes(jobs), strict=True):
        assert_as_scikit_learn(job, outcome)


def test_folds_side_by_side_are_as_right():
    jobs = [job for rows in (80, 85, 90) for job in penalised(linear(rows, 7, 128))]
    with as_accelerator():
        outcomes = scheduler(devices=devices(2)).outcomes(jobs)
    for job, outcome in zip(jobs, outcomes, strict=True):
        assert_as_scikit_learn(job, outcome)


@pytest.mark.parametrize("width", [12, 200])
def test_numbers_get_least_squares(width):
    jobs = penalised(weighted(number_job(width=width, hidden=(), standardise=True)))
    inputs, train = inputs_of(jobs[0]), jobs[0].train
    for job, outcome in zip(jobs, scheduler().outcomes(jobs), strict=True):
        model = Ridge(job.settings.l2 / 2 * len(train))
        model.fit(inputs[train.rows], train.labels, train.weights)
        expected = model.predict(inputs[job.test.rows])
        np.testing.assert_allclose(outcome.predictions, expected, atol=1e-3 * train.labels.std())


def test_constant_vectors_give_the_class_shares_and_an_unseen_class_is_never_chosen():
    job = with_vectors(linear(90, 7, 128), np.ones_like)
    train = Split(job.train.rows, job.train.labels % 6)
    for outcome in scheduler().outcomes(penalised(dataclasses.replace(job, train=train))):
        shares = np.bincount(train.labels, minlength=7) / len(train)
        np.testing.assert_allclose(probabilities(job, outcome)[0], shares, atol=2e-3)
        assert np.isfinite(outcome.losses).all()


def test_epochs_and_seeds_play_no_part_and_adam_has_another_id():
    job = with_settings(linear(90, 7, 128), l2=0.1)
    same = dataclasses.replace(with_settings(job, max_epochs=1, learning_rate=1e-9), seed=3)
    others = [with_settings(job, **change) for change in ({"solve": False}, {"l2": 0.2})]
    assert same.probe_id == job.probe_id not in {other.probe_id for other in others}


def test_resuming_with_some_penalties_stored_is_exact(tmp_path):
    jobs = penalised(linear(90, 7, 128))
    expected, checkpoints = scheduler().outcomes(jobs), Checkpoints(tmp_path)
    checkpoints.add_trained([(jobs[0], expected[0].probe)])
    checkpoints.flush()
    for got, want in zip(scheduler(checkpoints=checkpoints).outcomes(jobs), expected, strict=True):
        np.testing.assert_array_equal(got.losses, want.losses)


def test_an_unfinished_search_is_an_error_not_a_score(monkeypatch):
    monkeypatch.setattr(convex, "_MOST_CALLS", 0)
    jobs = [job for rows in (80, 85, 90) for job in penalised(linear(rows, 7, 128))]
    jobs = [with_settings(job, l2=job.settings.l2 * 1e-6) for job in jobs]
    with as_accelerator(), pytest.raises(JaxprobeError, match="Raise it"):
        scheduler(devices=devices(2)).outcomes(jobs)
