import os
import subprocess
import sys

import numpy as np
import pytest

from jaxprobe.encoders.base import Readout
from tests.support import command
from tests.tiny_models import reference_vectors

# Runs `python -m jaxprobe` as if one package were not installed.
WITHOUT = """
import importlib.machinery, runpy
finder = importlib.machinery.PathFinder
find = finder.find_spec
finder.find_spec = lambda name, *rest: None if name == {package!r} else find(name, *rest)
runpy.run_module("jaxprobe")
"""
# All that merely opening a model may leave behind.
NOTES_ON_MODELS = {"cache", "cache/models"}


def python(code, *arguments, **environment):
    return subprocess.run(
        [sys.executable, "-c", code, *map(str, arguments)],
        capture_output=True,
        text=True,
        env=os.environ | environment,
    )


def written(folder):
    return {str(path.relative_to(folder)) for path in (*folder.iterdir(), *folder.glob("*/*"))}


@pytest.mark.slow
def test_run_needs_no_pytorch_and_prints_a_summary(tiny_bert, tmp_path):
    no_torch = WITHOUT.format(package="torch")
    flags = [f"--encoders=[b]={tiny_bert}", "--tasks=81A,87A", "--sentences=20", "--set", "seeds=2"]
    done = python(no_torch, "run", f"--out={tmp_path / 'out'}", *flags)
    assert done.returncode == 0, done.stderr
    for expected in ("[b]", "layer 3", "Majority class", "0.462", "by layer"):
        assert expected in done.stdout
    for note in ("demonstration", "model-written"):
        assert (done.stdout + done.stderr).count(note) == 1


def test_help_lists_flags_without_importing_jax():
    no_jax = WITHOUT.format(package="jax")
    assert "benchmark" in python(no_jax, "--help").stdout
    assert "--memory_limit" in python(no_jax, "run", "--help").stdout


def test_a_model_that_cannot_be_reached(server, tmp_path):
    flags = ["--encoders=mbrt", f"--out={tmp_path / 'out'}"]
    done = python("import jaxprobe.__main__", "run", *flags, HF_ENDPOINT=server.url)
    assert done.returncode == 1
    assert "Cannot get the encoder 'mbrt'" in done.stderr
    assert "Traceback" not in done.stderr


def test_dry_run_writes_no_folder_and_no_vectors(tiny_bert, tmp_path, capsys):
    assert command("run", "--dry_run", f"--encoders={tiny_bert}", f"--out={tmp_path / 'out'}") == 0
    printed = capsys.readouterr().out
    assert "1,540 sentences are not in the cache" in printed
    assert "88 distinct" in printed  # four of the 25 tasks are one and the same
    assert written(tmp_path) <= NOTES_ON_MODELS


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--sentence=5", "Did you mean '--sentences'"),
        ("--config=choeni2022", "Did you mean 'choenni2022'"),
        ("--config=absent.toml", "no config file"),
        ("--tasks=81", "Did you mean '81A'"),
        ("--analyses=self_neutralize", "Did you mean 'self_neutralise'"),
        ("--languages=ru,hi,mr", "tested on uk"),
        ("--languages=fi", "Unknown language 'fi'"),
        ("--layers=4", "Unknown layer '4'"),
        ("--pooling=cls", "Choose from: mean, max, first"),
        ("--sentences=many", "sentences"),
        ("--set=seeds", "KEY=VALUE"),
        ("--set=probe.rate=1", "Unknown config key"),
        ("--corpus=absent", "absent"),
        ("--encoders=./absent", "not a model folder"),
        ("--encoders=majority=mbert", "is taken"),
        ("--platform=tpu", "no tpu device"),
        ("--out=", "--out is required"),
        ("stray", "Unexpected argument"),
    ],
)
def test_bad_flags_get_one_clear_message(flag, message, tiny_bert, tmp_path, capsys):
    assert command("run", f"--encoders={tiny_bert}", f"--out={tmp_path / 'out'}", flag) == 1
    assert message in capsys.readouterr().err
    assert written(tmp_path) <= NOTES_ON_MODELS


def test_encode(tiny_xlmr, tmp_path):
    source, out = tmp_path / "in.txt", tmp_path / "out.npz"
    source.write_bytes("\ufeffEn to.\r\n\r\nTre\u2028fire.\r\n \r\nEn to.".encode())
    flags = ["--layers=0,top,mean", "--pooling=max", "--language=Danish"]
    assert (
        command("encode", f"--encoder={tiny_xlmr}", f"--input={source}", f"--out={out}", *flags)
        == 0
    )
    reference = reference_vectors(tiny_xlmr, ["En to.", "Tre\u2028fire.", "En to."], 160)
    with np.load(out) as arrays:
        assert set(arrays) == {"lines", "layer_0", "layer_3", "layer_mean"}
        assert arrays["lines"].tolist() == [1, 3, 5]
        for layer in (0, 3, "mean"):
            assert arrays[f"layer_{layer}"].dtype == np.float32
            np.testing.assert_allclose(
                arrays[f"layer_{layer}"], reference[Readout(layer, "max")], atol=1e-4
            )


def test_encode_refuses_an_empty_file_and_keeps_the_old_output(tiny_bert, tmp_path, capsys):
    (source := tmp_path / "in.txt").write_text("\n")
    (out := tmp_path / "out.npz").write_text("old")
    assert command("encode", f"--encoder={tiny_bert}", f"--input={source}", f"--out={out}") == 1
    assert "is empty" in capsys.readouterr().err
    assert out.read_text() == "old"
