import dataclasses
from unittest import mock

import jax
import numpy as np
import pytest

from jaxprobe import JaxprobeError
from jaxprobe.probes.training import snapshots
from jaxprobe.probes.training.checkpoints import Checkpoints
from jaxprobe.probes.training.slots import Slots
from jaxprobe.probes.waves import VectorTable, plan_waves
from jaxprobe.system.devices import mesh_of
from jaxprobe.tasks.task import Split
from jaxprobe.vectors.matrices import ArrayVectors
from tests.support import cluster_job, number_job, scheduler, with_settings

JOBS = [
    cluster_job(150, 3),
    cluster_job(150, 3, seed=1),
    cluster_job(33, 2),
    cluster_job(700, 5, learning_rate=0.005, l2=0.01),
    cluster_job(90, 8, patience=4),
    cluster_job(260, 4, stop_on="accuracy"),
    cluster_job(64, 2, max_epochs=3),
    cluster_job(200, 12),
    cluster_job(120, 3, layers=2),
]


def cpus(count):
    return tuple(jax.devices("cpu")[:count])


@pytest.fixture(scope="module")
def alone():
    return [scheduler(devices=cpus(1)).outcomes([job])[0] for job in JOBS]


def assert_same(outcomes, expected, tolerance=0.0):
    for got, want in zip(outcomes, expected, strict=True):
        assert (got.probe.best_epoch, got.probe.epochs) == (
            want.probe.best_epoch,
            want.probe.epochs,
        )
        np.testing.assert_array_equal(got.predictions, want.predictions)
        np.testing.assert_allclose(got.losses, want.losses, rtol=0, atol=tolerance)


@pytest.mark.parametrize(
    ("device_count", "jobs_per_device"),
    [
        (1, 1),
        (8, 1),
        (2, 2),
        *(pytest.param(*pair, marks=pytest.mark.thorough) for pair in [(1, 4), (3, 1)]),
    ],
)
def test_a_job_gives_the_same_result_alone_and_in_any_batch(alone, device_count, jobs_per_device):
    together = scheduler(devices=cpus(device_count), jobs_per_device=jobs_per_device)
    # A batched matmul may round differently from a single one.
    assert_same(together.outcomes(JOBS), alone, tolerance=1e-4)
    assert together.steps == sum(
        job.steps_per_epoch * outcome.probe.epochs for job, outcome in zip(JOBS, alone, strict=True)
    )


def test_those_jobs_stop_at_different_times_and_seeds_matter(alone):
    assert len({outcome.probe.epochs for outcome in alone}) > 3
    assert np.abs(alone[0].losses - alone[1].losses).max() > 0.01


def test_one_set_up_repeats_exactly_in_any_order():
    assert_same(scheduler().outcomes(JOBS[::-1])[::-1], scheduler().outcomes(JOBS))


def test_identical_jobs_train_once():
    job = JOBS[0]
    twin = dataclasses.replace(cluster_job(150, 3), test=job.validation)
    both = scheduler()
    first, second = both.outcomes([job, twin])
    assert both.steps == first.probe.epochs * job.steps_per_epoch
    assert (len(first.predictions), len(second.predictions)) == (200, 60)


def test_any_change_of_content_is_another_probe():
    job = JOBS[0]
    rows, labels = job.train.rows, job.train.labels
    changes = [
        {},
        {"seed": 1},
        {"vectors": (ArrayVectors(job.vectors[0].read() + 1),)},
        {"train": Split(rows[::-1], labels)},
        {"train": Split(rows, labels[::-1])},
        {"train": Split(rows, labels, labels + 1)},
        {"validation": job.test},
        {"settings": job.settings.model_copy(update={"l2": 0.1})},
    ]
    changes.append({"settings": with_settings(job, standardise=True).settings})
    assert len({dataclasses.replace(job, **change).probe_id for change in changes}) == len(changes)
    assert dataclasses.replace(job, checked=True).probe_id == job.probe_id


def test_waves_respect_the_budget_and_change_nothing(alone):
    budget = JOBS[3].vectors[0].nbytes
    waves = plan_waves(JOBS, budget)
    assert len(waves) > 3
    assert all(wave.nbytes <= budget for wave in waves)
    assert_same(scheduler(devices=cpus(1), memory_budget=budget).outcomes(JOBS), alone)
    with pytest.raises(JaxprobeError, match="memory_limit"):
        plan_waves(JOBS, budget - 1)


def test_single_layers_join_their_mix_and_widths_stay_apart():
    mix = JOBS[-1]
    singles = [dataclasses.replace(mix, vectors=(matrix,)) for matrix in mix.vectors]
    waves = plan_waves([*singles, cluster_job(width=5), mix], 10**9)
    assert [(sorted(wave.job_indices), len(wave.matrices)) for wave in waves] == [
        ([0, 1, 3], 2),
        ([2], 1),
    ]


def test_cpu_devices_share_one_copy_of_the_vectors():
    table = VectorTable(JOBS[0].vectors, mesh_of(cpus(4)))
    assert (
        len({piece.data.unsafe_buffer_pointer() for piece in table.on_devices.addressable_shards})
        == 1
    )


def test_an_interrupted_run_resumes_where_it_was(alone, tmp_path, monkeypatch):
    def resuming():
        return scheduler(devices=cpus(1), checkpoints=Checkpoints(tmp_path, 0))

    first, advance = resuming(), Slots.advance

    def advance_until_killed(slots):
        if first.steps > 400:
            raise KeyboardInterrupt
        return advance(slots)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Slots, "advance", advance_until_killed)
        # Rounds then end in the middle of an epoch.
        patch.setattr("jaxprobe.probes.training.slots._MOST_STEPS_PER_ROUND", 8)
        first.outcomes(JOBS)
    assert {path.name.split("-")[0] for path in tmp_path.iterdir()} == {"finished", "training"}
    second = resuming()
    assert_same(second.outcomes(JOBS), alone)
    steps = sum(
        job.steps_per_epoch * outcome.probe.epochs for job, outcome in zip(JOBS, alone, strict=True)
    )
    assert first.steps + second.steps == steps
    assert not list(tmp_path.glob("training-*"))
    third = resuming()
    assert_same(third.outcomes(JOBS), alone)
    assert third.steps == 0


def test_a_newer_snapshot_is_refused(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(snapshots, "FORMAT_VERSION", 4)
        scheduler(checkpoints=Checkpoints(tmp_path)).outcomes(JOBS[:1])
    with pytest.raises(JaxprobeError, match="has format version 4"):
        Checkpoints(tmp_path)


@pytest.mark.parametrize("damage", [lambda b: b[:200], lambda b: b[:-99] + bytes(99)])
def test_a_damaged_checkpoint_is_trained_again(alone, tmp_path, damage):
    def steps_taken():
        resuming = scheduler(devices=cpus(1), checkpoints=Checkpoints(tmp_path))
        assert_same(resuming.outcomes(JOBS[:1]), alone[:1])
        return resuming.steps

    steps = steps_taken()
    (path,) = tmp_path.rglob("*.safetensors")
    path.write_bytes(damage(path.read_bytes()))
    assert (steps_taken(), steps_taken()) == (steps, 0)


def save_in_format_2(folder, job, kind, arrays):
    with mock.patch.object(snapshots, "FORMAT_VERSION", 2):
        snapshots.save(path := folder / f"{kind}-0", {job.probe_id: arrays})
    return path


def test_an_older_finished_probe_is_loaded_and_scored(alone, tmp_path):
    for index, folder in ((0, tmp_path / "loss"), (5, tmp_path / "accuracy")):
        folder.mkdir()
        job, probe = JOBS[index], alone[index].probe
        counts = {"best_epoch": np.array(probe.best_epoch), "epochs": np.array(probe.epochs)}
        save_in_format_2(folder, job, "finished", probe.weights | counts)
        loading = scheduler(devices=cpus(1), checkpoints=Checkpoints(folder))
        assert_same(outcomes := loading.outcomes([job]), [alone[index]])
        assert loading.steps == 0
        assert outcomes[0].validation_score == pytest.approx(probe.validation_score, abs=1e-6)


def test_an_older_training_state_is_resumed(alone, tmp_path, monkeypatch):
    job, states = JOBS[0], []
    with monkeypatch.context() as patch:
        patch.setattr("jaxprobe.probes.training.slots._MOST_STEPS_PER_ROUND", job.steps_per_epoch)
        patch.setattr(Checkpoints, "save", lambda _, training: states.extend(training.values()))
        scheduler(devices=cpus(1), checkpoints=Checkpoints(tmp_path / "all", 0)).outcomes([job])
    leaves = jax.tree.leaves_with_path(states[1]._replace(step=None))
    named = {jax.tree_util.keystr(path, simple=True, separator="."): a for path, a in leaves}
    named = {name.replace("state.", "state.1."): array for name, array in named.items()}
    named["optimizer_state.1.count"] = np.array(2 * job.steps_per_epoch, np.int32)
    # What formats 2 and 3 have held.
    groups = ("weights", "best_weights", "optimizer_state.1.mu", "optimizer_state.1.nu")
    assert set(named) == {
        *(
            f"{group}.{name}"
            for group in groups
            for name in ("kernel0", "bias0", "kernel1", "bias1")
        ),
        *("optimizer_state.1.count", "best_score", "best_epoch", "epochs", "misses", "running"),
    }
    old = save_in_format_2(tmp_path, job, "training", named)
    resuming = scheduler(devices=cpus(1), checkpoints=Checkpoints(tmp_path))
    assert_same(resuming.outcomes([job]), alone[:1])
    assert resuming.steps == (alone[0].probe.epochs - 2) * job.steps_per_epoch
    assert not old.exists()


@pytest.mark.parametrize("stop_on", ["loss", "accuracy"])
def test_divergence_is_an_error_not_a_score(stop_on):
    with pytest.raises(JaxprobeError, match="diverged"):
        scheduler().outcomes([cluster_job(optimizer="sgd", learning_rate=1e30, stop_on=stop_on)])


@pytest.mark.parametrize(
    "split", [Split([410], [0]), Split([-1], [0]), Split([0], [3]), Split([], [])]
)
def test_rows_and_labels_out_of_range_are_refused(split):
    with pytest.raises(ValueError, match="needs"):
        dataclasses.replace(JOBS[0], test=split)


def test_an_accelerators_wave_is_as_large_as_its_memory():
    class Large(ArrayVectors):
        nbytes = 6 * 10**9

    layers = [
        dataclasses.replace(JOBS[0], vectors=(Large(np.zeros((410, 768))),)) for _ in range(9)
    ]
    assert [len(wave.matrices) for wave in plan_waves(layers, 50 * 10**9)] == [8, 1]


def test_long_tests_are_predicted_whole_and_in_order(alone):
    job, repeats = JOBS[0], 200
    long = Split(np.tile(job.test.rows, repeats), np.tile(job.test.labels, repeats))
    (outcome,) = scheduler().outcomes([dataclasses.replace(job, test=long)])
    np.testing.assert_array_equal(outcome.predictions, np.tile(alone[0].predictions, repeats))
    np.testing.assert_allclose(outcome.losses, np.tile(alone[0].losses, repeats), atol=1e-4)


def test_the_ids_of_stored_probes_stay_the_same():
    """These are what 7d66372 gives."""
    jobs = [cluster_job(standardise=standardise) for standardise in (False, True)]
    assert [job.probe_id for job in (*jobs, number_job(standardise=True))] == [
        "8106592203bb2034e23a318ff9e7a282",
        "d2ee915a607464480fb0b6df67461de7",
        "d9092644411d50f4732bec230059bb4d",
    ]
