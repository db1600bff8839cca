"""Hard vectors: standardising learns them, and without it the failure is noticed."""

import dataclasses

import numpy as np
import pytest
from sklearn.linear_model import Ridge
from sklearn.preprocessing import StandardScaler

import jaxprobe
from jaxprobe.probes import collapse
from jaxprobe.probes.metrics import accuracy
from jaxprobe.probes.training.checkpoints import Checkpoints
from jaxprobe.runs.handover import Handover
from jaxprobe.system.hosts import Hosts
from jaxprobe.tasks.task import Split
from tests.support import cluster_job, scheduler, with_settings, with_vectors

# The probe of ravishankar2019, on a task of the size of SIB-200.
PROBE = {"hidden": (50,), "activation": "sigmoid", "dropout": 0, "learning_rate": 0.001}
PROBE |= {"max_epochs": 10, "patience": 1}
PLAIN = dataclasses.replace(cluster_job(700, 7, width=384, gap=0.125, **PROBE), checked=True)
MEAN = np.random.default_rng(0).normal(size=384)
HARD = {
    "a tiny spread": with_vectors(PLAIN, lambda vectors: MEAN + 0.0025 * vectors),
    "a tiny spread, far out": with_vectors(PLAIN, lambda vectors: 500 * MEAN + 0.0025 * vectors),
    "one huge dimension": with_vectors(PLAIN, lambda vectors: vectors * np.r_[1e4, np.ones(383)]),
}


def outcome_of(job, **options):
    return scheduler(**options).outcomes([job])[0]


@pytest.mark.parametrize("name", HARD)
def test_hard_vectors_are_flagged_unless_standardised(name):
    job = HARD[name]
    raw, standardised = outcome_of(job), outcome_of(with_settings(job, standardise=True))
    assert accuracy(job.test.labels, raw.predictions) < 0.3
    assert raw.collapse.probe_accuracy < 0.3 < 0.5 < raw.collapse.ridge_accuracy
    assert accuracy(job.test.labels, standardised.predictions) > 0.6
    assert standardised.collapse is None


def test_a_probe_that_plainly_learned_costs_no_ridge_fit(monkeypatch):
    monkeypatch.delattr(collapse, "left_out_predictions")
    assert outcome_of(PLAIN).collapse is None


@pytest.mark.parametrize("rows", [12, 60, 700])
def test_labels_that_are_noise_are_not_flagged(rows):
    job = HARD["a tiny spread"]
    noise = np.random.default_rng(rows).integers(3, size=(10, rows))
    jobs = [
        dataclasses.replace(job, train=Split(job.train.rows[:rows], labels)) for labels in noise
    ]
    assert [outcome.collapse for outcome in scheduler().outcomes(jobs)] == [None] * 10


def test_failing_on_other_languages_is_not_a_collapse():
    shifted = Split(PLAIN.test.rows, (PLAIN.test.labels + 1) % 7)
    outcome = outcome_of(
        with_settings(
            dataclasses.replace(PLAIN, validation=shifted, test=shifted), learning_rate=0.01
        )
    )
    assert accuracy(shifted.labels, outcome.predictions) < 1 / 7
    assert outcome.collapse is None


def test_constant_dimensions_are_ignored():
    def constant_in_training(vectors, elsewhere):
        vectors[:, :3] = 0, 0.1, 1e6
        vectors[::2, 2] = np.nextafter(np.float32(1e6), np.float32(0))
        vectors[700:, :3] += elsewhere
        return vectors

    job = with_settings(PLAIN, standardise=True)
    same, other = (
        outcome_of(with_vectors(job, lambda vectors, by=by: constant_in_training(vectors, by)))
        for by in (0, 50)
    )
    np.testing.assert_array_equal(same.losses, other.losses)
    assert accuracy(job.test.labels, same.predictions) > 0.6


def test_the_verdict_is_the_same_from_a_checkpoint_and_another_host(tmp_path):
    job = HARD["a tiny spread"]
    unchecked = dataclasses.replace(job, checked=False)
    assert outcome_of(unchecked, checkpoints=Checkpoints(tmp_path)).collapse is None
    loading, fresh = scheduler(checkpoints=Checkpoints(tmp_path)), outcome_of(job)
    jobs, handover = [unchecked, job], Handover(tmp_path, Hosts())
    for sent in zip(jobs, loading.outcomes(jobs), strict=True):
        handover.send(*sent)
    received = dict(handover.receive(dict(enumerate(jobs)), removes=True))
    assert (received[0].collapse, received[1].collapse, loading.steps) == (None, fresh.collapse, 0)
    assert fresh.collapse
    assert received[1].validation_score == fresh.validation_score


@pytest.mark.parametrize(("width", "gap"), [(384, 0.1), (12, 0.5)])
def test_left_out_predictions_match_refitting_scikit_learn(width, gap):
    job = cluster_job(40, width=width, gap=gap)
    inputs, labels = job.vectors[0].read(job.train.rows), job.train.labels
    shares = np.random.default_rng(0).dirichlet(np.full(40, 3))
    scaled = StandardScaler().fit(inputs, sample_weight=shares).transform(inputs)
    expected = [
        Ridge(0.3)
        .fit(scaled[~out], np.eye(3)[labels[~out]], shares[~out])
        .predict(scaled[out])
        .argmax()
        for out in np.eye(40, dtype=bool)
    ]
    found = collapse.left_out_predictions("cpu")(
        inputs, np.zeros(1, int), np.arange(40), labels, shares, 8
    )
    assert found.tolist() == expected
    assert 0.4 < accuracy(labels, expected) < 1


def test_probe_standardises_and_otherwise_says_what_to_change(capsys):
    job = HARD["one huge dimension"]
    (matrix,) = job.vectors
    parts = [
        (matrix.read(split.rows), split.labels) for split in (job.train, job.validation, job.test)
    ]
    result = jaxprobe.probe(*parts, **PROBE)
    assert (result.accuracy > 0.6, result.collapsed, capsys.readouterr().err) == (True, False, "")
    assert jaxprobe.probe(*parts, standardise=False, **PROBE).collapsed
    assert "Pass standardise=True" in capsys.readouterr().err
