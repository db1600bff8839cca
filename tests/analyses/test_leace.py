import numpy as np
import scipy.linalg
from sklearn.linear_model import LogisticRegression

from jaxprobe.probes.erasing import ErasedVectors
from jaxprobe.vectors.matrices import ArrayVectors
from tests.analyses.planted import analyse, study_of, value_signal, values
from tests.support import cluster_job

JOB = cluster_job(gap=2)
TRAIN = JOB.train
INPUTS = (JOB.vectors[0].read() @ np.random.default_rng(0).normal(size=(12, 12))).astype(np.float32)


def erased(inputs):
    return ErasedVectors(ArrayVectors(inputs), TRAIN, JOB.classes).read()


def test_it_matches_the_papers_formula():
    seen, labels = INPUTS[TRAIN.rows].astype(float), np.eye(3)[TRAIN.labels]
    covariance = np.cov(seen.T, labels.T)
    whiten = np.linalg.inv(scipy.linalg.sqrtm(covariance[:12, :12]))
    span = whiten @ covariance[:12, 12:]
    removal = np.linalg.inv(whiten) @ span @ np.linalg.pinv(span, 1e-8) @ whiten
    expected = INPUTS - (INPUTS - seen.mean(0)) @ removal.T
    np.testing.assert_allclose(erased(INPUTS), expected, atol=1e-4)


def test_a_linear_probe_has_nothing_left_to_learn():
    before, after = (
        LogisticRegression(solver="newton-cg", tol=1e-8).fit(
            inputs[TRAIN.rows].astype(float), TRAIN.labels
        )
        for inputs in (INPUTS, erased(INPUTS))
    )
    assert np.abs(after.coef_).max() < 1e-4 < 0.1 < np.abs(before.coef_).max()


def test_test_rows_play_no_part_in_the_fit():
    changed = INPUTS.copy()
    changed[JOB.test.rows] += 5
    np.testing.assert_array_equal(erased(changed)[TRAIN.rows], erased(INPUTS)[TRAIN.rows])


def test_leace_and_mdl_in_the_typology_suite():
    signal = value_signal("37A")
    study = study_of("37A", [0 * signal, signal])
    rows = analyse("leace", study)
    assert values(rows, "accuracy_before", "layer")["1"] > 0.95
    assert values(rows, "accuracy", "layer", language="all")["1"] < 0.6
    bits = values(analyse("mdl", study), "block_bits", "layer").groupby("layer").sum()
    assert bits["1"] < bits["0"] / 2
