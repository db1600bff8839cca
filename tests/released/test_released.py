"""What released versions wrote, and what they read back from it. `make.py` made the archives."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import jaxprobe
from jaxprobe.report.writing import views, write_report
from jaxprobe.results.collection import collect
from jaxprobe.results.tables import KEY_COLUMNS
from jaxprobe.results.views import Table
from jaxprobe.runs.configs import load_config
from tests.released.archives import HERE, unpack
from tests.support import command

RELEASES = {
    "67f57e4": ["paired", "compared", "penalised", "sentence", "held_out"],
    "7d66372": [
        *("paired", "compared", "penalised", "sentence", "held_out"),
        *("table", "treebank", "parallel"),
    ],
}
FOLDERS = [(release, name) for release, names in RELEASES.items() for name in names]
UNCHANGED = [(release, name) for release, name in FOLDERS if name in ("paired", "parallel")]
CORRECTED = [folder for folder in FOLDERS if folder not in UNCHANGED]


@pytest.fixture
def as_its_user(release, tmp_path, monkeypatch):
    for archive in ("inputs", release):
        unpack(HERE / f"{archive}.tar.xz", tmp_path)
    monkeypatch.chdir(tmp_path)  # whose cache/ is the one that every test uses


pytestmark = pytest.mark.usefixtures("as_its_user")


def facts(name):
    return json.loads(Path(f"read/{name}.json").read_text())


def record(name):
    return json.loads(Path(f"runs/{name}/run.json").read_text())


def files():
    return {path: path.read_bytes() for path in Path("runs").rglob("*") if path.is_file()}


def assert_same(now, before):
    pd.testing.assert_frame_equal(now[before.columns], before, check_dtype=False, check_exact=True)


@pytest.mark.parametrize(("release", "name"), FOLDERS)
def test_it_opens_whole_and_is_not_written_to(release, name):
    before, folder = files(), Path("runs", name)
    results = jaxprobe.read_results(folder)
    assert_same(results, pd.read_parquet(f"read/{name}-results.parquet"))
    assert set(results.site) == {"residual"}
    items = jaxprobe.read_predictions(folder).astype({"label": str, "prediction": str})
    assert_same(items, pd.read_parquet(f"read/{name}-predictions.parquet"))

    stored = facts(name)["probes"]
    assert stored or name in ("held_out", "parallel")
    for old in stored:
        probe = jaxprobe.load_probe(folder, **old["key"])
        for part, array in old["weights"].items():
            # 67f57e4 also gave unused outputs, past the last class.
            is_padded = part[-1] == max(own[-1] for own in old["weights"] if own[:-1] == "kernel")
            used = array[: len(probe.classes)] if is_padded and release == "67f57e4" else array
            np.testing.assert_array_equal(probe.weights[part], used)
        outputs = probe.predict(np.random.default_rng(0).normal(size=old["shape"]))
        if outputs.dtype.kind == "f":
            np.testing.assert_allclose(outputs, old["outputs"], atol=1e-5)
        else:
            assert outputs.tolist() == old["outputs"]

    runs = collect([folder])
    assert any(isinstance(view, Table) and view.is_main for view in views(runs))
    is_corrected = any("corrected" in notice for notice in runs.notices)
    assert is_corrected == (name not in ("paired", "parallel"))
    assert files() == before


@pytest.mark.slow
@pytest.mark.parametrize(
    ("release", "name"), [own for own in FOLDERS if own[1] not in ("compared", "penalised")]
)
def test_its_report(name):
    before = files()
    write_report(collect([Path("runs", name)]), Path("report"))
    page = Path("report/report.html").read_text("utf-8")
    assert ("since been corrected" in page) == (name not in ("paired", "parallel"))
    assert "solved exactly" not in page
    assert list(Path("report/figures").glob("*.pdf"))
    if name == "held_out":
        assert list(Path("report/tables").glob("*verdicts*.csv"))
    assert files() == before


@pytest.mark.slow
@pytest.mark.parametrize(("release", "name"), UNCHANGED)
def test_a_folder_whose_method_stands_resumes_and_extends(name):
    settings, folder = facts(name)["command"], Path("runs", name)
    before = jaxprobe.read_results(folder).set_index(KEY_COLUMNS)
    resumed = jaxprobe.run(out=folder, **settings).set_index(KEY_COLUMNS)
    assert (record(name)["sentences_encoded"], record(name)["probe_steps"]) == (0, 0)
    again = resumed[: len(before)].mask(before.isna())  # macro-F1 gains an interval
    pd.testing.assert_frame_equal(again, before, rtol=1e-4)

    more = {"analyses": ["probe"], "heads": ["ridge"]}
    if name == "parallel":
        more = {"analyses": ["similarity"]}
    extended = jaxprobe.run(out=folder, **settings | more).set_index(KEY_COLUMNS)
    assert (record(name)["sentences_encoded"], record(name)["format_version"]) == (0, 2)
    assert len(extended) >= len(resumed) > len(before)
    pd.testing.assert_frame_equal(extended[: len(resumed)], resumed)
    old = pd.read_parquet(f"read/{name}-predictions.parquet")
    items = jaxprobe.read_predictions(folder).astype({"label": str, "prediction": str})
    assert_same(items[: len(old)], old)


@pytest.mark.parametrize(("release", "name"), CORRECTED)
def test_a_folder_whose_numbers_were_corrected_takes_no_new_rows(name):
    before = files()
    for settings in (facts(name)["command"], facts("paired")["command"]):
        with pytest.raises(jaxprobe.JaxprobeError, match=r"corrected.*another --out"):
            jaxprobe.run(out=Path("runs", name), **settings)
    assert files() == before


@pytest.mark.parametrize("release", RELEASES)
def test_no_rows_join_a_causal_models_old_ones():
    changed = record("paired")
    changed["encoders"]["tiny"]["causal"] = True
    Path("runs/paired/run.json").write_text(json.dumps(changed))
    with pytest.raises(jaxprobe.JaxprobeError, match=r"causal models.*another --out"):
        jaxprobe.run(out="runs/paired", **facts("paired")["command"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("release", "name"), [("67f57e4", "sentence"), ("7d66372", "treebank"), ("7d66372", "held_out")]
)
def test_its_command_reuses_the_cache_in_a_new_folder(name):
    results = jaxprobe.run(out="runs/new", **facts(name)["command"])
    assert "tiny" in set(results.encoder)
    assert record("new")["sentences_encoded"] == 0


@pytest.mark.slow
@pytest.mark.parametrize("release", RELEASES)
def test_a_cache_never_gives_a_vector_that_was_corrected():
    changed = set()
    for old in facts("encodings"):
        cached = jaxprobe.encode(**old["call"])
        fresh = jaxprobe.encode(**old["call"], cache_dir="empty")
        for layer, before in enumerate(old["vectors"]):
            np.testing.assert_allclose(cached[layer], fresh[layer], atol=1e-5)
            for text, *pair in zip(old["call"]["sentences"], before, fresh[layer], strict=True):
                if not np.allclose(*pair, atol=1e-4):
                    changed.add((old["call"]["encoder"].replace("inputs/models/", ""), text[:10]))
    assert changed == {
        ("bert", "[CLS] Tea."),
        ("digits", "Room  12"),
        ("digits", "Answer:\n"),
        ("digits", " Answer:"),
        ("random:digits", "Tea."),
        ("yarn", "q" * 10),
        ("random:yarn", "Tea."),
        ("mamba", "Tea."),
    }


@pytest.mark.parametrize("release", RELEASES)
def test_every_config_key_is_taken_or_its_error_names_the_step(capsys):
    config = record("held_out")["config"]
    test = config["held_out"].pop("test", "controls")
    assert load_config("world", config).held_out.draws == config["held_out"]["draws"]
    assert command("run", "--config=world", f"--set=held_out.test={test}", "--dry_run") == 1
    assert "remove held_out.test" in capsys.readouterr().err
