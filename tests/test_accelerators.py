"""What can be checked of GPUs and TPUs without one: that the programs lower, at full precision."""

import dataclasses
import re

import jax
import numpy as np
import pytest

from jaxprobe.analyses.general import retrieval
from jaxprobe.analyses.held_out import ridge as held_out_ridge
from jaxprobe.data.sentence import Sentence
from jaxprobe.encoders.base import EncoderOptions, Readout
from jaxprobe.encoders.flax import encoder as flax_encoder
from jaxprobe.encoders.loading import open_encoder
from jaxprobe.encoders.names import parse_encoder_name
from jaxprobe.probes import collapse, erasing, prediction, ridge, waves
from jaxprobe.probes.training import trainer
from jaxprobe.system import devices as tuning
from tests.support import cluster_job, devices, number_job, scheduler, tree_job

PLATFORMS = pytest.mark.parametrize("platform", ["tpu", "cuda"])


def matmul_precisions(function, platform, *arguments):
    exported = jax.export.export(function, platforms=[platform])(*arguments)
    assert exported.platforms == (platform,)
    matmuls = re.findall(r"stablehlo\.dot_general.*", exported.mlir_module())
    return {"HIGHEST" if "HIGHEST, HIGHEST" in line else "DEFAULT" for line in matmuls}


@pytest.mark.parametrize(
    ("job", "precision"),
    [
        (cluster_job(layers=2, standardise=True), "highest"),
        (cluster_job(layers=2), "default"),
        (number_job(), "highest"),
        (tree_job(), "highest"),
    ],
    ids=["standardised mix", "default precision", "numbers", "distances"],
)
def test_the_trainer_lowers(job, precision, monkeypatch):
    """A whole run, in which each program is lowered and then answers with zeros."""
    lowered = {}

    def lower_instead(module, name):
        program = getattr(module, name)

        def lowering(*arguments):
            for platform in ("tpu", "cuda"):
                lowered[name, platform] = matmul_precisions(program(platform), platform, *arguments)
            shapes = program("tpu").eval_shape(*arguments)
            zeros = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)
            if name == "advance":
                zeros = zeros._replace(epochs=zeros.epochs + 1, best_epoch=zeros.best_epoch + 1)
            return tuning.shard(zeros, tuning.mesh_of(devices(8)))

        monkeypatch.setattr(module, name, lambda _: lowering)

    lower_instead(trainer, "start")
    lower_instead(trainer, "advance")
    lower_instead(prediction, "predict_tiles")
    monkeypatch.setattr(prediction, "tuning_for", lambda _: tuning.tuning_for("gpu"))
    jobs = [dataclasses.replace(job, seed=seed) for seed in range(2 * len(devices(8)))]
    scheduler(devices=devices(8), jobs_per_device=2, matmul_precision=precision).outcomes(jobs)
    wanted = {"start": set(), "advance": {precision.upper()}, "predict_tiles": {precision.upper()}}
    assert lowered == {(name, on): wanted[name] for name in wanted for on in ("tpu", "cuda")}


@PLATFORMS
def test_the_closed_form_fits_lower(platform):
    square, row, rows, places = np.eye(8), np.ones(8), np.ones((8, 8), np.float32), np.arange(8)
    halves = np.stack([square] * 2)
    calls = [
        (ridge.add_moments, (row, square, square), rows, row, square, row),
        (erasing.erased_directions, ridge.Moments(row, square, row, square)),
        (collapse.dual_residual_map, rows),
        (held_out_ridge.add_scatter, square, rows, square, places, row),
        (held_out_ridge.kernels_without, places < 2, [square] * 2, [square] * 2, halves, 0.3, row),
        (retrieval.nearest_by_cosine, np.ones((2, 1024, 8)), halves, 5),
    ]
    with tuning.precisely(), jax.enable_x64(platform != "tpu"):
        for function, *arguments in calls:
            assert matmul_precisions(function, platform, *arguments) == {"HIGHEST"}
        for function, *arguments in (
            (ridge.solve, square, square, 0.3),
            (held_out_ridge.dual_map, (halves, halves), places, places),
            (waves.take_rows, rows, places),
        ):
            assert matmul_precisions(function, platform, *arguments) == set()


@PLATFORMS
@pytest.mark.parametrize(("dtype", "precision"), [("float32", "HIGHEST"), ("bfloat16", "DEFAULT")])
def test_the_encoder_lowers(tiny_xlmr, platform, dtype, precision, monkeypatch):
    lowered, apply_module = [], flax_encoder.apply_module

    def lowering(*arguments):
        lowered.append(matmul_precisions(apply_module(platform), platform, *arguments))
        return apply_module(devices()[0].platform)(*arguments)

    def lowering_pool(states, segments, count, pooling):
        lowered.append(matmul_precisions(pool, platform, states, segments, count, pooling))
        return pool(states, segments, count, pooling)

    pool = flax_encoder.pool
    monkeypatch.setattr(flax_encoder, "apply_module", lambda _: lowering)
    monkeypatch.setattr(flax_encoder, "pool", lowering_pool)
    encoder = open_encoder(parse_encoder_name(str(tiny_xlmr)), EncoderOptions(devices(), dtype))
    readouts = [Readout(1, pooling) for pooling in ("mean", "max", "first")]
    (batch,) = encoder.encode([Sentence("Ja.")], readouts)
    assert np.isfinite(batch.vectors[readouts[0]]).all()
    assert lowered == [set(), {precision}, {"HIGHEST"}, set(), set()]


def test_tuning_never_overrides_the_user(monkeypatch, tmp_path):
    option = "xla_cpu_copy_insertion_use_region_analysis"
    assert tuning.compiler_options("cpu")[option] is True
    monkeypatch.setenv("XLA_FLAGS", f"--{option}=false")
    assert option not in tuning.compiler_options("cpu")
    chosen = jax.config.values["jax_compilation_cache_dir"]
    tuning.keep_compilations_in(tmp_path)
    assert jax.config.values["jax_compilation_cache_dir"] == chosen


def test_an_option_that_xla_lacks_is_dropped(monkeypatch):
    monkeypatch.setitem(tuning._CPU_OPTIONS, "xla_cpu_no_such_option", True)
    monkeypatch.setattr(tuning, "_processor_features", lambda: ["avx512f"])
    options = tuning.compiler_options("cpu")
    assert "xla_cpu_no_such_option" not in options
    assert options["xla_cpu_prefer_vector_width"] == 512
