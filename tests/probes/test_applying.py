"""Probes as users get them, for each objective."""

import dataclasses
import json

import numpy as np
import pytest
import sklearn.metrics

import jaxprobe
from jaxprobe import JaxprobeError
from jaxprobe.probes.applying import network_of, restore
from jaxprobe.probes.training.checkpoints import Checkpoints
from tests.support import cluster_job, number_job, scheduler, tree_job, with_vectors


def ridge(job):
    uneven = with_vectors(job, lambda vectors: (vectors + 2) * np.geomspace(0.01, 100, 12))
    return dataclasses.replace(uneven, ridge_penalty=0.3)


JOBS = {
    "mlp": cluster_job(standardise=True),
    "ridge": ridge(cluster_job(hidden=(), standardise=True)),
    "ridge for numbers": ridge(number_job(hidden=(), standardise=True)),
    "numbers": number_job(),
    "distances": tree_job(),
}


@pytest.mark.parametrize("name", JOBS)
def test_a_stored_probe_repeats_its_predictions(name, tmp_path):
    job = JOBS[name]
    (outcome,) = scheduler(checkpoints=Checkpoints(tmp_path)).outcomes([job])
    stored = Checkpoints(tmp_path).load_trained(job.probe_id)
    probe = restore(stored, json.loads(json.dumps(network_of(job))), np.arange(job.classes))
    vectors = job.vectors[0].read(job.test.rows)
    np.testing.assert_allclose(probe.predict(vectors), outcome.predictions, rtol=1e-5, atol=1e-5)
    if name in ("mlp", "numbers"):
        assert probe.weights["kernel1"].shape == (job.classes, 16)
        with pytest.raises(JaxprobeError, match="An MLP has no one direction"):
            _ = probe.directions
        return
    outputs = (vectors - job.vectors[0].read(job.train.rows).mean(0)) @ probe.directions.T
    if name == "ridge":
        assert probe.directions.shape == (3, 12)
        np.testing.assert_array_equal(
            (outputs + probe.weights["bias0"]).argmax(1), outcome.predictions
        )
    else:
        differences = outputs - outcome.predictions.reshape(outputs.shape)
        assert np.ptp(differences, axis=0).max() < 1e-5 * np.ptp(outputs)


def parts_of(job):
    splits = (job.train, job.validation, job.test)
    return [(job.vectors[0].read(split.rows), split.labels) for split in splits]


def test_probe_does_regression():
    parts, options = parts_of(number_job()), {"hidden": [], "learning_rate": 0.05}
    result = jaxprobe.probe(*parts, objective="numbers", **options)
    assert result.r2 == pytest.approx(sklearn.metrics.r2_score(parts[2][1], result.predictions))
    assert min(result.r2, result.spearman) > 0.9
    noise = [(vectors, np.roll(labels, 1)) for vectors, labels in parts]
    assert jaxprobe.probe(*noise, objective="numbers", **options).r2 < 0.1


@pytest.mark.parametrize(
    ("objective", "change", "message"),
    [
        ("number", lambda labels: labels, "Did you mean 'numbers'"),
        ("numbers", lambda labels: np.full(len(labels), "many"), "labels that are numbers"),
        ("numbers", lambda labels: labels * np.inf, "finite"),
        ("numbers", lambda labels: labels * 0, "one value"),
    ],
)
def test_probe_refuses_labels_that_do_not_suit_the_objective(objective, change, message):
    parts = [(vectors, change(labels)) for vectors, labels in parts_of(number_job())]
    with pytest.raises(JaxprobeError, match=message):
        jaxprobe.probe(*parts, objective=objective)


def test_probe_does_not_take_measurements_for_classes():
    with pytest.raises(JaxprobeError, match='objective="numbers"'):
        jaxprobe.probe(*parts_of(number_job()))
