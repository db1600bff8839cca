"""What can be checked of GPUs and TPUs without one: that the programs lower, at full precision."""

import dataclasses
import re

import jax
import numpy as np
import pytest

from jaxprobe.analyses.general import retrieval, similarity
from jaxprobe.analyses.held_out import ridge as held_out_ridge
from jaxprobe.probes import collapse, erasing, programs, ridge, waves
from jaxprobe.probes.job import MinusCentroid
from jaxprobe.system import devices as tuning
from jaxprobe.vectors import table
from tests.probes.as_accelerator import as_accelerator
from tests.support import cluster_job, devices, number_job, scheduler, tree_job

PLATFORMS = pytest.mark.parametrize("platform", ["tpu", "cuda"])


def matmul_precisions(function, platform, *arguments):
    exported = jax.export.export(function, platforms=[platform])(*arguments)
    assert exported.platforms == (platform,)
    matmuls = re.findall(r"stablehlo\.dot_general.*", exported.mlir_module())
    return {"HIGHEST" if "HIGHEST, HIGHEST" in line else "DEFAULT" for line in matmuls}


def loops_of_unknown_length(module):
    """XLA knows a loop's length if its condition only compares a counter with a constant."""
    conditions = re.findall(r"stablehlo\.while.*?cond \{(.*?)\} do \{", module, re.DOTALL)
    counted = (
        r"\s*(%\S+) = stablehlo.constant .*\n"
        r".* = stablehlo.compare +LT, %iterArg\S*, \1,.*\n.*return.*\s*"
    )
    return [condition for condition in conditions if not re.fullmatch(counted, condition)]


@pytest.fixture
def lowered(monkeypatch):
    """The text of each program that is prepared, by name and platform. None is compiled."""
    modules = {}

    def lower(jitted, shapes):
        traced = jitted.trace(*shapes)
        for platform in ("tpu", "cuda"):
            module = traced.lower(lowering_platforms=(platform,)).as_text()
            modules.setdefault(jitted.__name__, []).append(module)

    def prepare(job, **options):
        vectors = waves.VectorTable(job.vectors, tuning.mesh_of(devices(2)))
        jobs = [dataclasses.replace(job, seed=seed) for seed in range(4)]
        scheduler(**options).prepare(jobs, vectors)
        for program in programs._programs.values():
            program.result()
        return modules

    monkeypatch.setattr(programs, "_programs", {})
    monkeypatch.setattr(programs, "compile_program", lower)
    return prepare


@pytest.mark.parametrize(
    ("job", "precision"),
    [
        (cluster_job(600, layers=2, standardise=True), "auto"),
        (number_job(), "default"),
        (tree_job(), "highest"),
        (cluster_job(hidden=(), l2=0.1), "highest"),
    ],
    ids=["standardised mix", "numbers", "distances", "solved"],
)
def test_probes_lower_with_no_loop_that_waits_for_the_host(job, precision, lowered):
    job = dataclasses.replace(job, views=(MinusCentroid(job.test.rows),) if job.classes > 1 else ())
    with as_accelerator():
        modules = lowered(job, matmul_precision=precision)
    assert {"advance", "predict_tiles"} < modules.keys()
    for name, versions in modules.items():
        for module in versions:
            assert not loops_of_unknown_length(module), name
            for line in re.findall(r"stablehlo\.dot_general.*", module):
                assert ("HIGHEST, HIGHEST" in line) == (precision != "default")


def test_a_cpus_loops_would_be_noticed(lowered):
    assert all(map(loops_of_unknown_length, lowered(number_job())["advance"]))


@PLATFORMS
def test_the_closed_form_fits_lower(platform):
    square, row, rows, places = np.eye(8), np.ones(8), np.ones((8, 8), np.float32), np.arange(8)
    halves = np.stack([square] * 2)
    calls = [
        (ridge.add_moments, (row, square, square), rows, row, square, row),
        (erasing.erased_directions, ridge.Moments(row, square, row, square)),
        (collapse.left_out_predictions(platform), rows, places[:1], places, places, rows[0], 8),
        (ridge.linear_outputs, {"kernel0": rows, "bias0": row}, rows),
        (held_out_ridge.add_scatter, square, rows, square, places, row),
        (held_out_ridge.kernels_without, places < 2, [square] * 2, [square] * 2, halves, 0.3, row),
        (retrieval.nearest_by_cosine, np.ones((1024, 8)), square, 5, 5),
        (similarity.normalised, square, 5),
    ]
    with tuning.precisely(), jax.enable_x64(platform != "tpu"):
        for function, *arguments in calls:
            assert matmul_precisions(function, platform, *arguments) == {"HIGHEST"}
        for function, *arguments in (
            (ridge.solve, square, square, 0.3),
            (held_out_ridge.dual_map, (halves, halves), places, places),
            (table._take, rows, places),
        ):
            assert matmul_precisions(function, platform, *arguments) == set()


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
