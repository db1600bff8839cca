"""How well the devices are kept busy, and that a shrinking batch resumes exactly."""

import dataclasses
import itertools

import jax
import numpy as np
import pytest

from jaxprobe.probes.checkpoints import Checkpoints
from jaxprobe.probes.training import scheduler as scheduling
from jaxprobe.probes.training.slots import Slots
from jaxprobe.system.devices import tuning_for
from jaxprobe.tasks.task import Split
from tests.support import cluster_job, scheduler, with_settings

EIGHT = tuple(jax.devices("cpu"))
# The smallest program there is, because each width is compiled.
BASE = cluster_job(7 * 32, hidden=(), optimizer="sgd", learning_rate=0.1)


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


@pytest.fixture
def rounds(monkeypatch):
    """For each time that the devices are set going: the width, each job's slot, and the epochs."""
    seen, advance = [], Slots.advance

    def record(slots, epochs):
        seen.append((slots.width, dict(slots.slot_of), epochs))
        advance(slots, epochs)

    monkeypatch.setattr(Slots, "advance", record)
    return seen


def counted_steps(rounds):
    """Steps and slot-steps, an epoch at a time, for jobs that run to their `max_epochs`."""
    had, steps, slot_steps = {}, 0, 0
    for width, slot_of, epochs in rounds:
        by_device = np.zeros((epochs, 8), int)
        for epoch, (job, slot) in itertools.product(range(epochs), slot_of.items()):
            if had.setdefault(job, 0) < job.settings.max_epochs:
                had[job] += 1
                steps += job.steps_per_epoch
                by_device[epoch, slot // width] = max(
                    by_device[epoch, slot // width], job.steps_per_epoch
                )
        slot_steps += 8 * width * by_device.sum(0).max()
    return steps, slot_steps


@pytest.mark.parametrize("count", [325, 23])
def test_eight_devices_are_kept_busy(count, rounds):
    jobs, busy = paper_like(count), scheduler(devices=EIGHT, jobs_per_device=64)
    outcomes = busy.outcomes(jobs)
    assert [outcome.probe.epochs for outcome in outcomes] == [
        job.settings.max_epochs for job in jobs
    ]
    assert (busy.steps, busy.slot_steps) == counted_steps(rounds)
    assert busy.steps / busy.slot_steps >= 0.5
    width, slot_of, _ = rounds[0]
    loads = np.bincount([slot // width for slot in slot_of.values()], minlength=8)
    assert (loads.sum(), np.ptp(loads)) == (count, 1)
    # The host is asked only when the batch can shrink.
    assert len(rounds) == len({width for width, _, _ in rounds}) > 2


def test_a_free_slot_is_filled_at_once(rounds):
    jobs, started = paper_like(40), set()
    scheduler(devices=EIGHT, jobs_per_device=3).outcomes(jobs)
    had = dict.fromkeys(jobs, 0)
    for _, slot_of, epochs in rounds:
        started |= slot_of.keys()
        had |= {job: had[job] + epochs for job in slot_of}
        if len(started) < len(jobs):
            assert len(slot_of) == 24
            assert all(had[job] <= job.settings.max_epochs for job in slot_of)
    assert len(rounds[0][1]) < len(started) == len(jobs)


@pytest.mark.parametrize("seconds_between_saves", [0, 1e9])
@pytest.mark.parametrize("stop_after", [5, 32])
def test_a_resumed_run_repeats_each_epoch_at_the_same_width(
    tmp_path, monkeypatch, seconds_between_saves, stop_after
):
    widths, wait = {}, Slots.wait

    def record(slots):
        before, progress = slots._epochs, wait(slots)
        for job, slot in slots.slot_of.items():
            for epoch in range(before[slot], slots._epochs[slot]):
                widths[job, epoch] = slots.width
        return progress

    def attempt(checkpoints):
        widths.clear()
        return scheduler(devices=EIGHT, jobs_per_device=3, checkpoints=checkpoints)

    monkeypatch.setattr(Slots, "wait", record)
    # These stop by their validation loss, at times that the host cannot foresee.
    jobs = [with_settings(job, patience=2, learning_rate=2.0) for job in paper_like(40)]
    expected, uninterrupted = attempt(None).outcomes(jobs), dict(widths)
    assert any(outcome.probe.epochs < 6 for outcome in expected)
    assert set(widths.values()) == {1, 2, 3}
    run = attempt(Checkpoints(tmp_path, seconds_between_saves)).run(jobs)
    assert len(list(itertools.islice(run, stop_after))) == stop_after
    run.close()
    resumed = attempt(Checkpoints(tmp_path)).outcomes(jobs)
    assert widths
    assert widths.items() < uninterrupted.items()
    for outcome, wanted in zip(resumed, expected, strict=True):
        np.testing.assert_array_equal(outcome.losses, wanted.losses)


def test_jobs_added_to_a_finished_run_do_not_wait_for_the_old_ones(rounds, tmp_path):
    for jobs in (paper_like(23), paper_like(31)):
        rounds.clear()
        scheduler(devices=EIGHT, jobs_per_device=3, checkpoints=Checkpoints(tmp_path)).outcomes(
            jobs
        )
    assert [(width, len(slot_of)) for width, slot_of, _ in rounds] == [(1, 8)]


def test_an_accelerators_width_is_tried_once_and_remembered(rounds, tmp_path, monkeypatch):
    monkeypatch.setattr(scheduling, "tuning_for", lambda _: tuning_for("gpu"))
    monkeypatch.setattr(scheduling, "_TRIED_WIDTHS", (1, 2))
    jobs, runs = paper_like(23), []
    for options in ({}, {}, {"jobs_per_device": 3}):
        rounds.clear()
        (chooser := scheduler(devices=EIGHT, cache_dir=tmp_path, **options)).outcomes(jobs)
        tried = {width for width, slot_of, _ in rounds if not slot_of.keys() & set(jobs)}
        assert (
            next(width for width, slot_of, _ in rounds if slot_of.keys() & set(jobs))
            == chooser.widest
        )
        runs.append((tried, chooser.widest, chooser.steps))
    _, chosen, steps = runs[0]
    assert runs == [({1, 2}, chosen, steps), (set(), chosen, steps), (set(), 3, steps)]
