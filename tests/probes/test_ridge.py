import dataclasses

import numpy as np
import pytest
from sklearn.linear_model import Ridge
from sklearn.preprocessing import StandardScaler

from jaxprobe import JaxprobeError
from jaxprobe.probes.erasing import ErasedVectors, Eraser
from jaxprobe.vectors.matrices import ArrayVectors
from tests.support import cluster_job, number_job, scheduler, with_vectors


@pytest.mark.parametrize("weighted", [False, True])
def test_ridge_matches_scikit_learn(weighted):
    job = cluster_job(hidden=())
    weights = np.random.default_rng(0).uniform(0.1, 3, len(job.train)) if weighted else None
    train = dataclasses.replace(job.train, weights=weights)
    (outcome,) = scheduler().outcomes([dataclasses.replace(job, train=train, ridge_penalty=0.3)])

    inputs = job.vectors[0].read().astype(float)
    shares = np.ones(len(train)) if weights is None else weights
    shares = shares / shares.sum()
    variance = np.cov(inputs[train.rows].T, aweights=shares, ddof=0).diagonal().mean()
    reference = Ridge(0.3 * variance).fit(inputs[train.rows], np.eye(3)[train.labels], shares)
    np.testing.assert_allclose(outcome.probe.weights["kernel0"][:3], reference.coef_, atol=1e-6)
    np.testing.assert_allclose(outcome.probe.weights["bias0"][:3], reference.intercept_, atol=1e-6)
    assert (outcome.predictions == reference.predict(inputs[job.test.rows]).argmax(1)).all()


@pytest.mark.parametrize("make_job", [cluster_job, number_job])
def test_standardised_ridge_and_its_validation_score_match_scikit_learn(make_job):
    # Wide and long enough for several panels and blocks.
    job = make_job(1200, width=200, hidden=(), standardise=True)
    job = with_vectors(job, lambda vectors: 40 + vectors * np.geomspace(0.0025, 1e4, 200))
    penalties = (1e-6, 0.3, 30)
    outcomes = scheduler().outcomes([dataclasses.replace(job, ridge_penalty=p) for p in penalties])

    inputs = job.vectors[0].read().astype(float)
    inputs = StandardScaler().fit(inputs[job.train.rows]).transform(inputs)
    labels = np.concatenate([split.labels for split in (job.train, job.validation, job.test)])
    are_numbers = job.objective == "numbers"
    targets = labels[:, None].astype(float) if are_numbers else np.eye(3)[labels]
    unit = job.train.labels.std() if are_numbers else 1
    for penalty, outcome in zip(penalties, outcomes, strict=True):
        model = Ridge(penalty * len(job.train)).fit(inputs[job.train.rows], targets[job.train.rows])
        expected = model.predict(inputs).reshape(targets.shape)
        error = np.square((expected - targets)[job.validation.rows] / unit).sum(1).mean()
        assert outcome.validation_score == pytest.approx(error, rel=1e-4)
        answers = expected[:, 0] if are_numbers else expected.argmax(1)
        np.testing.assert_allclose(outcome.predictions, answers[job.test.rows], rtol=1e-5)


def test_an_eraser_of_numbers_is_a_function_fitted_once(tmp_path, monkeypatch):
    job = number_job()
    inputs, train = job.vectors[0].read(), job.train
    erased = ErasedVectors(ArrayVectors(inputs), train, 1)
    before, after = (
        np.abs(np.corrcoef(vectors[train.rows].T, train.labels)[-1, :-1]).max()
        for vectors in (inputs, erased.read())
    )
    assert after < 1e-6 < 0.3 < before
    # With one target, LEACE comes to this.
    covariance = np.cov(inputs[train.rows].T, train.labels)
    direction = np.linalg.solve(covariance[:-1, :-1], cross := covariance[-1, :-1])
    removed = np.outer((inputs - inputs[train.rows].mean(0)) @ direction, cross) / (
        direction @ cross
    )
    np.testing.assert_allclose(erased.read(), inputs - removed, atol=1e-5)

    monkeypatch.delattr("jaxprobe.probes.erasing.moments_of")
    np.savez(tmp_path / "eraser.npz", **erased.eraser().as_arrays())
    with np.load(tmp_path / "eraser.npz") as arrays:
        eraser = Eraser.from_arrays(arrays)
    np.testing.assert_array_equal(eraser(inputs), erased.read())
    with pytest.raises(JaxprobeError, match="takes the shape"):
        eraser(inputs[:, :5])


@pytest.mark.parametrize("ridge_penalty", [None, 0.3])
def test_two_classes_get_the_difference_of_their_logits(ridge_penalty):
    job = dataclasses.replace(cluster_job(classes=2, hidden=()), ridge_penalty=ridge_penalty)
    (outcome,) = scheduler().outcomes([job])
    weights = outcome.probe.weights
    logits = job.vectors[0].read(job.test.rows) @ weights["kernel0"].T + weights["bias0"]
    np.testing.assert_allclose(outcome.scores, logits[:, 1] - logits[:, 0], atol=1e-5)
