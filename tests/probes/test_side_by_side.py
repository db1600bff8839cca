"""An accelerator's way of working, run on CPUs: the same results, busy devices, exact resuming."""

import dataclasses
import itertools

import jax
import numpy as np
import pytest

from jaxprobe.probes.job import MinusCentroid
from jaxprobe.probes.training import layout
from jaxprobe.probes.training.checkpoints import Checkpoints
from jaxprobe.tasks.task import Split
from tests.probes.as_accelerator import as_accelerator
from tests.support import cluster_job, scheduler, tree_job, with_settings

CPUS = tuple(jax.devices("cpu"))
# The smallest program there is, because each width is compiled.
BASE = cluster_job(7 * 32, hidden=(), optimizer="sgd", learning_rate=0.1, batch_size=4)


def paper_like(count):
    """Tasks of 4 to 7 languages with 13 layers each, which stop after 6 to 20 epochs."""
    random, train = np.random.default_rng(0), BASE.train
    splits = [
        Split(train.rows[: 32 * n], train.labels[: 32 * n]) for n in random.integers(4, 8, 25)
    ]
    return [
        with_settings(
            dataclasses.replace(BASE, train=splits[index % 25], seed=index),
            max_epochs=int(random.integers(6, 21)),
            patience=20,
        )
        for index in range(count)
    ]


def assert_alike(outcomes, expected):
    for got, want in zip(outcomes, expected, strict=True):
        assert got.probe.epochs == want.probe.epochs
        assert got.validation_score == pytest.approx(want.validation_score, abs=1e-4)
        # A batched matmul may round differently from a single one.
        for field in ("predictions", "losses", "view_losses", "scores"):
            np.testing.assert_allclose(getattr(got, field), getattr(want, field), atol=1e-4)


@pytest.mark.parametrize("most_held", [1024, 64])
def test_accelerators_are_kept_busy_as_jobs_come_and_go(most_held, monkeypatch):
    jobs = paper_like(325)
    expected = scheduler().outcomes(jobs)
    monkeypatch.setattr(layout, "_MOST_HELD", most_held)
    with as_accelerator():
        outcomes = (busy := scheduler(devices=CPUS[:2], jobs_per_device=32)).outcomes(jobs)
    assert_alike(outcomes, expected)
    assert busy.steps == sum(job.steps_per_epoch * job.settings.max_epochs for job in jobs)
    assert busy.steps / busy.slot_steps >= 0.7


def test_views_scaling_and_trees_come_out_the_same():
    mix = cluster_job(300, 2, layers=2, standardise=True)
    views = tuple(MinusCentroid(mix.test.rows[start::2]) for start in (0, 1))
    # Its batches take several packs.
    trees = tree_job(60, 60, batch_size=50, max_epochs=3)
    jobs = [dataclasses.replace(mix, views=views), trees, dataclasses.replace(trees, seed=1)]
    expected = scheduler().outcomes(jobs)
    with as_accelerator():
        assert_alike(scheduler(devices=CPUS[:1]).outcomes(jobs), expected)


@pytest.mark.parametrize("seconds_between_saves", [0, 1e9])
@pytest.mark.parametrize("stop_after", [5, 32])
def test_a_resumed_batch_is_exact_even_on_other_devices(
    tmp_path, seconds_between_saves, stop_after
):
    def attempt(checkpoints, devices=CPUS[:2]):
        return scheduler(devices=devices, jobs_per_device=3, checkpoints=checkpoints)

    # These stop by their validation loss, at times that the host cannot foresee.
    jobs = [with_settings(job, patience=2, learning_rate=0.5) for job in paper_like(80)]
    expected = (whole := attempt(None)).outcomes(jobs)
    assert any(outcome.probe.epochs < 6 for outcome in expected)
    run = attempt(Checkpoints(tmp_path, seconds_between_saves)).run(jobs)
    assert len(list(itertools.islice(run, stop_after))) == stop_after
    run.close()
    resumed = (rest := attempt(Checkpoints(tmp_path), CPUS[:3])).outcomes(jobs)
    assert rest.steps < whole.steps
    for outcome, wanted in zip(resumed, expected, strict=True):
        np.testing.assert_array_equal(outcome.losses, wanted.losses)
