"""Directions and erasers on each library's arrays."""

import dataclasses

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch

from jaxprobe import JaxprobeError
from jaxprobe.probes.applying import network_of, restore, with_erasers
from jaxprobe.probes.arrays import on_host
from jaxprobe.probes.erasing import ErasedVectors, Eraser
from jaxprobe.tasks.task import Split
from jaxprobe.vectors.matrices import ArrayVectors
from tests.support import cluster_job, number_job, scheduler, with_vectors

ARRAYS = {
    "numpy": lambda x: x,
    "numpy bfloat16": lambda x: x.astype(ml_dtypes.bfloat16),
    "jax": jnp.asarray,
    "jax bfloat16": lambda x: jnp.asarray(x, jnp.bfloat16),
    "torch": lambda x: torch.tensor(x, requires_grad=True),
    "torch float64": lambda x: torch.tensor(x, dtype=torch.float64),
    "torch bfloat16": lambda x: torch.tensor(x, dtype=torch.bfloat16, requires_grad=True),
}


def trained(job):
    job = dataclasses.replace(with_vectors(job, lambda vectors: vectors + 20), ridge_penalty=0.3)
    (outcome,) = scheduler().outcomes([job])
    probe = restore(outcome.probe, network_of(job), np.arange(job.classes))
    return job, probe, job.vectors[0].read(job.test.rows)


@pytest.fixture(scope="module")
def fitted():
    """A plain probe, the same behind the erasers of another concept, and some vectors."""
    job, probe, vectors = trained(cluster_job(hidden=(), standardise=True))
    concept = Split(job.train.rows, job.train.labels == 0)
    erasing = with_erasers(probe, ErasedVectors(job.vectors[0], concept, 2).as_arrays())
    return probe, erasing, vectors


@pytest.mark.parametrize("kind", ARRAYS)
def test_each_library_gets_its_own_arrays_back(fitted, kind):
    probe, erasing, vectors = fitted
    given, eraser = ARRAYS[kind](vectors.reshape(2, -1, 12)), erasing.eraser
    plain = on_host(given).astype(float)
    for found, expected in [
        (eraser(given), plain @ eraser.matrix.T + eraser.bias),
        (probe.directions_like(given), probe.directions),
    ]:
        assert (type(found), found.dtype) == (type(given), given.dtype)
        # bfloat16 is rounded once, at the end.
        np.testing.assert_allclose(on_host(found), expected, 2**-8 if "bf" in kind else 1e-5)
    for own in (probe, erasing):
        outputs = on_host(own.outputs(given))[0]
        np.testing.assert_array_equal(outputs.argmax(1), own.predict(given[0]))
        np.testing.assert_allclose(
            outputs - outputs[0], (plain[0] - plain[0, 0]) @ own.directions.T, atol=1e-5
        )
    for function in (eraser, probe.outputs):
        with pytest.raises(JaxprobeError, match=r"\(\.\.\., 12\), not \(2, 100, 5\)"):
            function(given[..., :5])


def test_gradients_are_the_matrices(fitted):
    probe, erasing, vectors = fitted
    for function, matrix in [
        (erasing.eraser, erasing.eraser.matrix),
        (probe.outputs, probe.directions),
        (erasing.outputs, erasing.directions),
    ]:
        in_jax = jax.jit(jax.jacobian(function))(vectors[0])
        in_torch = torch.autograd.functional.jacobian(function, torch.tensor(vectors[0]))
        np.testing.assert_allclose([in_jax, in_torch], [matrix] * 2, atol=1e-6)


def test_outputs_for_numbers_are_in_the_labels_units():
    _, probe, vectors = trained(number_job(hidden=(), standardise=True))
    np.testing.assert_allclose(probe.outputs(vectors)[:, 0], probe.predict(vectors), 1e-6)


@pytest.mark.parametrize("rows", [40, 2000])
def test_shrinkage_still_erases_and_spares_other_states(fitted, rows):
    """Sentence vectors hardly vary in some directions, in which single tokens do."""
    random, labels = np.random.default_rng(0), np.arange(rows) % 3
    vectors = random.normal(size=(rows, 32)) + random.normal(size=(3, 32))[labels]
    vectors *= np.geomspace(1, 1e-3, 32)
    erased = ErasedVectors(ArrayVectors(vectors), Split(np.arange(rows), labels), 3)
    probe, states = with_erasers(fitted[0], erased.as_arrays()), random.normal(size=(100, 32))
    means = np.stack([vectors[labels == label].mean(0) for label in range(3)])
    assert np.ptp(probe.eraser(means), axis=0).max() < 1e-6 < 0.5 < np.ptp(means, axis=0).max()
    shrunk, exact = (
        np.linalg.norm(eraser(states) - states) / np.linalg.norm(states)
        for eraser in (probe.eraser, probe.exact_eraser)
    )
    assert shrunk < exact / 10
    stored = Eraser.from_arrays(probe.eraser.as_arrays())
    np.testing.assert_array_equal(stored(states), probe.eraser(states))
