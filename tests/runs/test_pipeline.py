import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest
import sklearn.metrics

import jaxprobe
from jaxprobe import JaxprobeError
from jaxprobe.analyses.registry import offered
from jaxprobe.data import SAMPLE_FOLDER
from jaxprobe.results.folder import RunFolder
from jaxprobe.results.tables import KEY_COLUMNS
from tests.tiny_models import save_bert


@pytest.fixture
def run(tiny_bert, tmp_path):
    def run(out="out", **overrides):
        """Returns the results and the record."""
        defaults = {
            "encoders": [f"tiny={tiny_bert}"],
            "tasks": ["93A", "81A"],
            "layers": ["top"],
            "sentences": 40,
            "report": False,
        }
        results = jaxprobe.run(out=tmp_path / out, **defaults | overrides)
        return results, json.loads((tmp_path / out / "run.json").read_text())

    return run


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def in_order(results):
    return results.sort_values(KEY_COLUMNS, ignore_index=True)


def test_the_run_folder(run, tmp_path):
    results, record = run()
    lines = (tmp_path / "out" / "results.csv").read_text().splitlines()
    assert (
        lines[0] == "suite,task,analysis,encoder,layer,pooling,site,head,language,condition,seed,"
        "metric,value,low,high,n"
    )
    assert lines[1].startswith("typology,93A,probe,tiny,3,mean,residual,mlp,all,,0,macro_f1,0.")
    majority = f"typology,81A,probe,majority,,,residual,,all,,,macro_f1,{6 / 13},"
    assert sum(line.startswith(majority) and line.endswith(",252") for line in lines) == 1
    assert set(results.encoder) == {"tiny", "majority", "nearest_relative"}
    pd.testing.assert_frame_equal(jaxprobe.read_results(tmp_path / "out"), results)
    assert (record["format_version"], record["complete"], record["sentences_encoded"]) == (
        2,
        True,
        560,
    )
    assert record["probe_steps"] > 0
    assert list(record["seconds"]) == ["read", "encode", "probe", "score", "report", "total"]
    *stages, total = record["seconds"].values()
    assert sum(stages) == pytest.approx(total, abs=0.005)
    assert 0 <= record["waited"]["compile"] <= total
    assert record["waited"]["first_results"] > total - record["seconds"]["report"] - 2
    assert all(0 < share <= 1 for share in record["utilisation"].values())
    assert "model-written" in record["notices"][0]


def test_scores_can_be_recomputed_from_the_predictions(run, tmp_path):
    results, _ = run()
    for row in results[results.metric == "macro_f1"].itertuples():
        items = jaxprobe.read_predictions(tmp_path / "out", task=row.task, encoder=row.encoder)
        assert len(items) == row.n
        assert sklearn.metrics.f1_score(items.label, items.prediction, average="macro") == row.value
    marathi = items[items.language == "mr"]
    assert set(marathi.label) == {1}
    assert set(marathi.text) < set((SAMPLE_FOLDER / "mr.txt").read_text("utf-8").splitlines())


def test_repeating_a_run_encodes_nothing_and_resuming_trains_nothing(run):
    first, _ = run()
    elsewhere, record = run("other")
    assert (record["sentences_encoded"], record["probe_steps"] > 0) == (0, True)
    resumed, record = run()
    assert (record["sentences_encoded"], record["probe_steps"]) == (0, 0)
    pd.testing.assert_frame_equal(elsewhere, first, check_exact=True)
    pd.testing.assert_frame_equal(resumed, first, check_exact=True)
    assert run("larger", sentences=50)[1]["sentences_encoded"] == 14 * 10


def test_extending_a_folder_equals_running_it_all_at_once(run, tiny_bert, tiny_xlmr):
    both = [f"tiny={tiny_bert}", f"other={tiny_xlmr}"]
    everything = {"layers": [0, "top", "mean"], "seeds": 2, "analyses": ["probe", "partner_swap"]}
    at_once, _ = run("at once", encoders=both, **everything)
    run(tasks=["81A"])
    run(tasks=["93A"], encoders=both, **everything)
    extended, record = run(tasks=["81A"], encoders=both, memory_limit="500GB", **everything)
    pd.testing.assert_frame_equal(in_order(extended), in_order(at_once), check_exact=True)
    narrower, record = run()
    pd.testing.assert_frame_equal(narrower, extended, check_exact=True)
    assert record["encoders"].keys() == {"tiny", "other"}
    assert [one["config"]["seeds"] for one in record["earlier"]] == [1, 2, 2]


def test_every_analysis_from_one_encoding(run, tmp_path):
    elsewhere = {
        "mdl",
        "leace",
        "compare",
        "similarity",
        "sparse",
        "lens",
        "language_neurons",
    }
    options = {
        "analyses": [name for name in offered("paired") if name not in elsewhere],
        "layers": [0, 2],
        "pooling": ["mean", "first"],
        "sentences": 110,
    }
    geometry = {"sentences": 60, "languages": ["German", "uk"]}
    results, record = run(**options, geometry=geometry)
    assert set(results.analysis) == set(options["analyses"])
    assert not results.duplicated(KEY_COLUMNS).any()
    assert results.value.notna().all()
    assert record["sentences_encoded"] == 15 * 110
    assert set(results[results.encoder == "majority"].analysis) == {"probe", "questions", "unseen"}
    spanish = results.query("task == '81A' and language == 'es' and layer != '0'")
    scored = spanish.query("metric == 'accuracy' and pooling == 'mean' and encoder == 'tiny'")
    assert {"probe", "self_neutralise", "partner_swap"} < set(scored.analysis)
    for key in scored[[*KEY_COLUMNS[:-1], "value"]].to_dict("records"):
        value = key.pop("value")
        items = jaxprobe.read_predictions(tmp_path / "out", **key)
        assert (items.label == items.prediction).mean() == value
    points = pd.read_csv(tmp_path / "out" / "geometry.csv")
    assert points.groupby(["layer", "pooling", "language"]).size().tolist() == [30] * 8
    again, record = run(**options, geometry=geometry)
    pd.testing.assert_frame_equal(again, results, check_exact=True)
    run(sentences=110)  # does not draw, so it must not forget what was drawn
    with pytest.raises(JaxprobeError, match=r"geometry\.sentences was 60"):
        run(**options, geometry=geometry | {"sentences": 70})


def test_changes_of_meaning_are_refused_and_nothing_is_lost(run, tmp_path):
    run()
    before = contents(tmp_path / "out")
    corpus = shutil.copytree(SAMPLE_FOLDER, tmp_path / "corpus")
    (corpus / "uk.txt").write_text("Так.\nНі.\n", "utf-8")
    for change, message in [
        ({"sentences": 41}, "sentences was 40, not 41"),
        ({"probe": {"dropout": 0.1}}, "probe.dropout"),
        ({"dtype": "bfloat16"}, "dtype"),
        ({"languages": ["da", "sv", "hi", "mr"]}, "languages"),
        ({"corpus": corpus}, "other sentences in uk"),
        ({"encoders": [f"tiny={save_bert(tmp_path / 'model', seed=1)}"]}, "another model"),
    ]:
        with pytest.raises(JaxprobeError, match=message):
            run(**change)
    assert contents(tmp_path / "out") == before


def test_doubtful_sentences_are_counted(run, tmp_path):
    corpus = shutil.copytree(SAMPLE_FOLDER, tmp_path / "corpus")
    (corpus / "mr.txt").write_text(
        "\n".join(["\u200b", "a " * 200, "b\rb", "c\rc", "d", "", "d"]), "utf-8"
    )
    results, record = run(corpus=corpus)
    encoder = record["encoders"]["tiny"]
    assert (encoder["sentences_skipped"], encoder["sentences_truncated"]) == (1, 1)
    assert record["data"]["skipped"] == {"repeated": 1, "empty": 1}
    assert "Left out 1 sentences of the corpus that are empty." in record["notices"]
    assert "Fewer than 40 sentences in: mr (5)." in record["notices"]
    assert len(jaxprobe.read_predictions(tmp_path / "out", encoder="majority", language="mr")) == 8
    assert not any("model-written" in notice for notice in record["notices"])
    assert results.value.notna().all()


def test_folders_that_are_not_ours_or_are_in_use_or_newer(run, tmp_path):
    with RunFolder.locked(tmp_path / "out"), pytest.raises(JaxprobeError, match="Another run"):
        run()
    (tmp_path / "out" / "results.csv").write_text("mine")
    with pytest.raises(JaxprobeError, match=r"no run\.json"):
        run()
    (tmp_path / "out" / "run.json").write_text('{"format_version": 3}')
    with pytest.raises(JaxprobeError, match="format version 3"):
        jaxprobe.read_results(tmp_path / "out")
    assert (tmp_path / "out" / "results.csv").read_text() == "mine"


def test_too_little_memory_or_disk_is_refused_before_encoding(run, cache_dir, monkeypatch):
    with pytest.raises(JaxprobeError, match="memory_limit"):
        run(memory_limit="10MB")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(JaxprobeError, match="another --out"):
        run()
    assert not list(cache_dir.glob("features-*"))


def test_geometry_alone_encodes_only_what_it_draws(run):
    results, record = run(
        analyses=["geometry"], geometry={"sentences": 20, "languages": ["de", "sv"]}
    )
    assert record["sentences_encoded"] == 20
    assert set(results[results.encoder == "tiny"].n) == {20}


@pytest.mark.parametrize("name", ["results.csv", "predictions/sentences.csv", "probes/index.csv"])
def test_a_truncated_table_is_refused_by_readers_and_rebuilt_by_the_run(run, tmp_path, name):
    whole, _ = run()
    intact = (path := tmp_path / "out" / name).read_bytes()
    path.write_bytes(cut := intact[: intact.index(b"\n", len(intact) // 2) - 1])
    with pytest.raises(JaxprobeError, match=r"is damaged\. Run the same"):
        jaxprobe.read_predictions(tmp_path / "out")
        jaxprobe.load_probe(tmp_path / "out", task="81A")
    again, record = run()
    pd.testing.assert_frame_equal(again, whole)
    assert (record["sentences_encoded"], record["probe_steps"]) == (0, 0)
    assert (path.read_bytes(), Path(f"{path}.damaged").read_bytes()) == (intact, cut)


def test_a_truncated_record_names_the_way_out(run, tmp_path):
    whole, _ = run()
    (path := tmp_path / "out" / "run.json").write_bytes(path.read_bytes()[:200])
    with pytest.raises(JaxprobeError, match=r"Move run\.json and the \.csv files out"):
        run()
    for moved in (path, *path.parent.glob("*.csv")):
        moved.unlink()
    again, record = run()
    pd.testing.assert_frame_equal(again, whole)
    assert (record["sentences_encoded"], record["probe_steps"]) == (0, 0)


def test_overwritten_vectors_are_encoded_again(run, cache_dir):
    whole, _ = run()
    (shard,) = cache_dir.rglob("*.shard")
    content = shard.read_bytes()
    shard.write_bytes(content[:20_000] + bytes(20_000) + content[40_000:])
    again, record = run("other")
    pd.testing.assert_frame_equal(again, whole)
    assert record["sentences_encoded"] == 560


def test_a_loaded_encoder_of_another_dtype_or_prompt_cannot_extend_the_folder(run, tiny_bert):
    run(encoders={"tiny": jaxprobe.load_encoder(tiny_bert)})
    with pytest.raises(JaxprobeError, match="the dtype of tiny was float32"):
        run(encoders={"tiny": jaxprobe.load_encoder(tiny_bert, dtype="bfloat16")})
    with pytest.raises(JaxprobeError, match="the prompt of tiny was ''"):
        run(prompt="query: ")
    _, record = run("prompted", by_encoder={"tiny": {"prompt": "query: "}})
    assert (record["sentences_encoded"], record["encoders"]["tiny"]["prompt"]) == (560, "query: ")


def test_new_folders_standardise_and_others_keep_their_setting(run):
    assert run()[1]["config"]["probe"]["standardise"] is True
    raw, _ = run("raw", probe={"standardise": False})
    again, record = run("raw")
    assert (record["config"]["probe"]["standardise"], record["probe_steps"]) == (False, 0)
    pd.testing.assert_frame_equal(again, raw)


def test_a_papers_probe_takes_raw_vectors_only_from_its_own_architectures(run, tiny_bert):
    def is_standardised(out, **encoders):
        options = {"analyses": ["probe"], "char_ngrams": False, "corpus": "builtin:sample"}
        record = run(out, config="choenni2022", encoders=encoders, **options)[1]
        return record["config"]["probe"]["standardise"]

    def lengths(texts):
        return [[len(text), 1] for text in texts]

    assert not is_standardised("paper", tiny=tiny_bert)
    assert is_standardised("mixed", tiny=tiny_bert, other=lengths)
    assert is_standardised("mixed", tiny=tiny_bert)
    with pytest.raises(JaxprobeError, match=r"probe\.standardise was False"):
        is_standardised("paper", other=lengths)


def test_a_name_that_looks_like_a_formula_stays_text(run, tiny_bert, tmp_path):
    run(encoders={"+1+cmd": tiny_bert})
    assert ",'+1+cmd," in (tmp_path / "out" / "results.csv").read_text()
    assert "+1+cmd" in set(jaxprobe.read_results(tmp_path / "out").encoder)
