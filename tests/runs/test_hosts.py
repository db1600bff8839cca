"""Several hosts: real processes on loopback, and threads for the ways that they fail."""

import concurrent.futures
import json
import os
import socket
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import jaxprobe
from jaxprobe import JaxprobeError
from jaxprobe.runs.handover import divide
from jaxprobe.system import hosts
from jaxprobe.system.hosts import Hosts
from tests.causal.toys import letter_pairs
from tests.support import cluster_job, command


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def on_one_host_and_on_two(flags):
    """Returns the two hosts' logs."""
    port = free_port()
    joining = [f"--coordinator=127.0.0.1:{port}", "--hosts=2"]
    variables = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", "jaxprobe", "run", *flags("two"), *joining, f"--host_index={n}"],
            env=variables | {"JAX_NUM_CPU_DEVICES": str(1 + n), "JAX_PLATFORMS": "cpu"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for n in range(2)
    ]
    try:
        assert command("run", *flags("one")) == 0
        logs = [process.communicate(timeout=300)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0], logs
    return logs


@pytest.mark.slow
def test_two_processes_agree_with_one(tiny_bert, tmp_path):
    def flags(name):
        return [
            f"--encoders=tiny={tiny_bert}",
            "--tasks=37A,81A,93A",
            "--analyses=probe,cross_neutralise",
            "--layers=1,top",
            "--sentences=30",
            "--set=report=false",
            f"--out={tmp_path / name}",
            f"--cache_dir={tmp_path / f'{name}-cache'}",
        ]

    logs = on_one_host_and_on_two(flags)
    for log in logs:
        assert "Encoding 210 sentences" in log
        assert "Training 3 probes" in log
    assert ["Results:" in log for log in logs] == [True, False]

    one, two = (jaxprobe.read_results(tmp_path / name) for name in ("one", "two"))
    # Vectors from other batches round differently, which may flip one of a language's 27 sentences.
    pd.testing.assert_frame_equal(one, two, atol=0.04, rtol=0)
    assert np.mean(one.value == two.value) > 0.9
    records = [json.loads((tmp_path / name / "run.json").read_text()) for name in ("one", "two")]
    for key in ("sentences_encoded", "probe_steps"):
        assert records[0][key] == records[1][key]
    assert [record["hosts"] for record in records] == [1, 2]
    for layer in (1, 3):  # one was trained on each host
        assert jaxprobe.load_probe(tmp_path / "two", task="81A", layer=layer).weights


@pytest.mark.slow
def test_hosts_share_a_second_round_through_the_model(tiny_bert, tmp_path):
    letter_pairs().to_csv(pairs := tmp_path / "letters.csv")

    def flags(name):
        return [
            *("--config=minimal_pairs", f"--task_data={pairs}", f"--encoders=tiny={tiny_bert}"),
            *("--analyses=intervene", "--layers=1", "--set=random_edits=1", "--set=report=false"),
            *(f"--out={tmp_path / name}", f"--cache_dir={tmp_path / f'{name}-cache'}"),
        ]

    logs = on_one_host_and_on_two(flags)
    assert [log.count("Working out intervene") for log in logs] == [2, 2]
    one, two = (jaxprobe.read_results(tmp_path / name) for name in ("one", "two"))
    assert "margin_change" in set(one.metric)
    pd.testing.assert_frame_equal(one, two, atol=1e-5)


def test_hosts_get_equal_work_and_identical_probes_stay_together():
    jobs = [cluster_job(100, seed=seed % 12) for seed in range(24)]
    assigned = divide(jobs, 3)
    assert assigned[:12] == assigned[12:]
    assert np.bincount(assigned).tolist() == [8, 8, 8]


class Store(dict):
    key_value_set = dict.__setitem__

    def key_value_dir_get(self, folder):
        return [item for item in self.copy().items() if item[0].startswith(f"{folder}/")]


def on_two_hosts(work):
    """Each host's error, as text."""
    store = Store()

    def host(index):
        with Hosts(index, 2, store).sharing_failures() as own:
            work(own)

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        return [str(one.exception(60)) for one in [pool.submit(host, n) for n in range(2)]]


def test_storage_that_is_not_shared_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(hosts, "STORAGE_DELAY_SECONDS", 0)
    assert on_two_hosts(lambda own: own.require_shared(tmp_path, "--out")) == ["None", "None"]
    errors = on_two_hosts(lambda own: own.require_shared(tmp_path / str(own.index), "--out"))
    assert all("--out must be on storage that all hosts share" in error for error in errors)
    assert not list(tmp_path.rglob("*.shared"))


def test_a_host_that_fails_stops_the_others():
    def work(own):
        if own.index:
            raise JaxprobeError("No room.")
        own.wait_until(lambda: False)

    assert on_two_hosts(work) == ["Host 1 stopped: No room.", "No room."]


def test_different_plans_are_refused():
    assert on_two_hosts(lambda own: own.agree(str(own.index), "Unlike.")) == ["Unlike."] * 2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--hosts=2", "go together"),
        ("--coordinator=first --hosts=2 --host_index=0", "HOST:PORT"),
        ("--coordinator=127.0.0.1:1 --hosts=2 --host_index=2", "below 2"),
    ],
)
def test_bad_host_flags(flags, message, tmp_path, capsys):
    assert command("run", f"--out={tmp_path}", *flags.split()) == 1
    assert message in capsys.readouterr().err
