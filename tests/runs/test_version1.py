"""version1/ holds a run folder and a cache in format 1, with their model. Never regenerate it."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

import jaxprobe


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "version1", tmp_path / "version1"))


def record():
    return json.loads(Path("run/run.json").read_text())


def test_it_opens():
    results = jaxprobe.read_results("run")
    row = results.query("encoder == 'tiny' and metric == 'accuracy' and language == 'all'")
    items = jaxprobe.read_predictions("run", encoder="tiny")
    assert ((items.label == items.prediction).mean(), len(items)) == (row.value.item(), 20)


def test_it_resumes_from_its_cache_and_probes_and_extends():
    config, before = record()["config"], jaxprobe.read_results("run")
    resumed = jaxprobe.run(out="run", **config)
    intervals = ["low", "high"]  # which these rows lack, and gain
    pd.testing.assert_frame_equal(resumed.drop(columns=intervals), before.drop(columns=intervals))
    assert (record()["sentences_encoded"], record()["probe_steps"]) == (0, 0)
    extended = jaxprobe.run(out="run", **config | {"layers": "all"})
    pd.testing.assert_frame_equal(extended[: len(before)], resumed)
    assert set(extended.layer) == {"", "0", "1"}
    assert jaxprobe.load_probe("run", layer=1).weights["kernel0"].any()
