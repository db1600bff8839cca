"""Vectors stay on the devices, and a run of any size goes through a small cache and memory."""

import collections
import dataclasses
import json
import threading
import time

import jax
import numpy as np
import pandas as pd
import pytest

import jaxprobe
from jaxprobe.encoders.flax.porting import StoredWeights
from jaxprobe.runs import execution, needs
from jaxprobe.system import devices
from jaxprobe.vectors import demand, ngrams
from jaxprobe.vectors.table import Table
from tests.support import sample_texts

WIDTH = 16


def record(out):
    return json.loads((out / "run.json").read_text())


@pytest.fixture
def tasks():
    """Six tasks of 120 sentences, each of which shares 20 with the next."""
    texts = list(dict.fromkeys(sample_texts(50)))
    rows = [(f"t{n}", text) for n in range(6) for text in texts[100 * n : 100 * n + 120]]
    table = pd.DataFrame(rows, columns=["task", "text"])
    return table.assign(label=table.text.str.len() % 2)


@pytest.fixture
def run(tasks, tmp_path, monkeypatch):
    """With a wave for each task. Returns the results, and how often each text was encoded."""
    monkeypatch.setattr(demand, "_SMALLEST_LOT", 50)
    monkeypatch.setattr(needs, "_USUAL_WAVE_BYTES", 1)

    def run(name, **options):
        counts = collections.Counter()

        def encode(texts):
            counts.update(text for text in texts if text in set(tasks.text))
            draws = [
                np.random.default_rng(list(text.encode())).normal(size=(2, WIDTH)) for text in texts
            ]
            signal = np.array([len(text) % 2 for text in texts])[:, None]
            return {layer: np.array(draws)[:, layer] + layer * signal for layer in (0, 1)}

        options = {"cache_dir": tmp_path / f"{name}-cache", "char_ngrams": False} | options
        results = jaxprobe.run(
            out=tmp_path / name,
            task_data=tasks,
            encoders={"e": jaxprobe.load_encoder(encode, version="1")},
            heads=["ridge"],
            penalties=[],
            cross_validate_below=0,
            report=False,
            **options,
        )
        return results, counts

    return run


def shard_bytes(folder):
    return sum(path.stat().st_size for path in folder.rglob("*.shard"))


def test_a_small_cache_changes_no_score_and_each_sentence_is_encoded_once(run, tasks, tmp_path):
    whole, _ = run("whole")
    accuracy = whole.query("metric == 'accuracy' and encoder == 'e'").groupby("layer").value.mean()
    assert accuracy["0"] < 0.7 < 0.85 < accuracy["1"]
    assert shard_bytes(tmp_path / "whole-cache") > 80_000
    for limit, least in ((1, 0), (40, 10_000)):
        limited, counts = run(name := f"limited{limit}", cache_limit=f"{limit}kB")
        pd.testing.assert_frame_equal(limited, whole, check_exact=True)
        assert counts == dict.fromkeys(tasks.text, 1)
        assert record(tmp_path / name)["sentences_encoded"] == tasks.text.nunique()
        assert least <= shard_bytes(tmp_path / f"{name}-cache") <= 1000 * limit
    again, counts = run("again", cache_limit="40kB", cache_dir=tmp_path / "limited40-cache")
    pd.testing.assert_frame_equal(again, whole, check_exact=True)
    assert 0 < len(counts) < tasks.text.nunique()
    assert shard_bytes(tmp_path / "limited40-cache") <= 40_000


def test_a_wave_that_has_no_room_beside_the_model_goes_through_the_cache(run, tasks, monkeypatch):
    whole, _ = run("whole")

    def crowded(*arguments):
        return dataclasses.replace(needs.needs_of(*arguments), wave_bytes=8000, encodes_first=True)

    monkeypatch.setattr("jaxprobe.runs.pipeline.needs_of", crowded)
    results, counts = run("crowded")
    pd.testing.assert_frame_equal(results, whole, check_exact=True)
    assert counts == dict.fromkeys(tasks.text, 1)


def test_the_first_waves_scores_are_there_before_the_last_is_done(run, tmp_path, monkeypatch):
    waves, train = iter(range(6)), execution.Execution._train

    def stop_in_the_last(*arguments):
        if next(waves) == 5:
            raise KeyboardInterrupt
        return train(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(execution.Execution, "_train", stop_in_the_last)
        run("out")
    early = pd.read_csv(tmp_path / "out" / "results-so-far.csv").query("encoder == 'e'")
    assert set(early.task) == {"t0", "t1", "t2", "t3", "t4"}
    results, counts = run("out")
    assert not counts
    assert not (tmp_path / "out" / "results-so-far.csv").exists()
    final = results.query("encoder == 'e' and task != 't5'")
    np.testing.assert_allclose(np.sort(early.value), np.sort(final.value))


def test_the_ngrams_are_counted_while_the_encoder_runs(tasks, tmp_path, monkeypatch):
    counted, count, overlaps = threading.Event(), ngrams._hashed_counts, []
    monkeypatch.setattr(ngrams, "_hashed_counts", lambda *texts: counted.set() or count(*texts))

    def encode(texts):
        if texts[0] in set(tasks.text):
            overlaps.append(counted.wait(10))
        return np.float32([[len(text) % 2, 1] for text in texts])

    options = {"heads": ["ridge"], "penalties": [], "cross_validate_below": 0, "report": False}
    jaxprobe.run(out=tmp_path / "run", task_data=tasks[:120], encoders={"e": encode}, **options)
    assert set(overlaps) == {True}


@pytest.fixture
def sent_to_devices(monkeypatch):
    """Treats the CPU's devices as accelerators, and lists the tables' writes from the host."""
    writes, write = [], Table.write_on_device

    def noting(table, rows, arrays):
        writes.extend((table, isinstance(array, np.ndarray)) for array in arrays)
        return write(table, rows, arrays)

    monkeypatch.setattr(Table, "write_on_device", noting)
    monkeypatch.setattr(
        "jaxprobe.runs.workbench.select_devices", lambda _: tuple(jax.devices()[:2])
    )
    return writes


def test_vectors_never_go_from_the_host_to_an_accelerator(
    tiny_bert, tmp_path, sent_to_devices, monkeypatch
):
    def run(name, cache):
        return jaxprobe.run(
            out=tmp_path / name,
            cache_dir=tmp_path / cache,
            encoders=[f"tiny={tiny_bert}"],
            tasks=["81A"],
            layers=[1, 2],
            sentences=30,
            heads=["mlp", "ridge"],
            analyses=["probe", "self_neutralise", "leace"],
            report=False,
        )

    shared = run("shared", "one")
    assert not sent_to_devices
    monkeypatch.setattr(devices, "shares_host_memory", lambda _: False)
    fetched, fetch = [], Table.fetch
    monkeypatch.setattr(Table, "fetch", lambda *arguments: fetched.append(1) or fetch(*arguments))
    first = run("first", "two")
    assert {is_from_host for _, is_from_host in sent_to_devices} == {False}
    assert not fetched  # so nothing else can have sent them back
    # Each device holds one layer, with its erased copies.
    tables = dict.fromkeys(table for table, _ in sent_to_devices)
    layers = [
        {matrix.readout.layer for matrix in table.start_of if matrix.origin} for table in tables
    ]
    assert sorted(layers, key=min) == [{1}, {2}]
    sent_to_devices.clear()
    cached = run("cached", "two")
    assert any(is_from_host for _, is_from_host in sent_to_devices)
    assert record(tmp_path / "cached")["sentences_encoded"] == 0
    pd.testing.assert_frame_equal(cached, first, check_exact=True)
    pd.testing.assert_frame_equal(first, shared, rtol=1e-4, atol=1e-6)


def test_a_second_run_loads_and_compiles_nothing(tiny_bert, tmp_path, monkeypatch):
    newest = max(path.stat().st_ctime for path in tiny_bert.iterdir())
    time.sleep(max(newest + 3.1 - time.time(), 0))  # a file this new might yet change unseen
    reads, read = [], StoredWeights.read_into
    monkeypatch.setattr(StoredWeights, "read_into", lambda *given: reads.append(1) or read(*given))

    def run(name):
        options = {"tasks": ["81A"], "layers": ["top"], "sentences": 12, "report": False}
        jaxprobe.run(out=tmp_path / name, encoders=[f"tiny={tiny_bert}"], **options)
        return record(tmp_path / name)

    run("first")
    assert reads
    reads.clear()
    for shard in tmp_path.rglob("*.shard"):
        shard.unlink()
    second = run("second")
    assert (second["sentences_encoded"], reads, second["waited"]["compile"]) == (14 * 12, [], 0)
