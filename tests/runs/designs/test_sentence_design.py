import json

import numpy as np
import pandas as pd
import pytest

import jaxprobe
from jaxprobe import JaxprobeError
from jaxprobe.report.writing import views
from jaxprobe.results.collection import collect
from tests.runs import toy_tasks
from tests.support import command


@pytest.fixture
def tasks(tmp_path):
    return toy_tasks.write(tmp_path / "tasks")


@pytest.fixture
def run(tasks, tmp_path):
    def run(out="out", **overrides):
        """Returns the results and the record."""
        defaults = {
            "task_data": tasks,
            "encoders": {"toy": jaxprobe.load_encoder(toy_tasks.knows_tense, version="1")},
            "layers": "all",
            "char_ngrams": False,
            "probe.learning_rate": 0.03,
        }
        results = jaxprobe.run("ravishankar2019", out=tmp_path / out, **defaults | overrides)
        return results, json.loads((tmp_path / out / "run.json").read_text())

    return run


def test_the_sweep_finds_the_planted_task_in_the_planted_layer(run, tmp_path):
    results, record = run(char_ngrams=True, **{"probe.standardise": False})  # as in the paper
    accuracies = results[results.metric == "accuracy"]
    assert len(accuracies) == 2 * 2 * 4
    for row in accuracies.itertuples():
        knows = row.task == "Tense" and (row.layer == "1" or row.encoder == "char_ngrams")
        assert row.value > 0.95 if knows else row.value < 0.65, row
        assert (row.suite, row.n) == ("sentence", 120)
        key = {name: getattr(row, name) for name in ("task", "language", "encoder", "layer")}
        items = jaxprobe.read_predictions(tmp_path / "out", **key)
        assert (items.label == items.prediction).mean() == row.value
    assert "too_small" not in set(results.metric)
    # Both tasks have the same sentences.
    assert record["sentences_encoded"] == 2 * sum(toy_tasks.SIZES.values())


def test_small_samples_are_balanced_and_marked(run):
    results, record = run(tasks=["past_present"], sentences=50, eval_sentences=20, heads=["ridge"])
    assert record["data"]["tasks"]["Tense in de"]["sampled"] == {
        "train": 50,
        "validation": 20,
        "test": 20,
    }
    assert set(results.query("encoder == 'majority' and metric == 'accuracy'").value) == {0.5}
    assert (results.metric == "too_small").sum() == (results.metric == "accuracy").sum()


def test_mdl_and_leace_see_the_signal_and_nothing_else(run):
    results, _ = run(tasks=["Tense"], languages=["German"], analyses=["mdl", "leace"], seeds=2)
    scores = results.groupby(["metric", "analysis", "layer"]).value.mean()
    assert scores["compression", "mdl", "1"] > 2
    assert scores["compression", "mdl", "0"] < 1.05
    assert scores["accuracy_before", "leace", "1"] > 0.95
    assert scores["accuracy", "leace", "1"] < 0.65
    by_seed = results.query("metric == 'compression' and layer == '1'").value
    assert scores["compression_seed_sd", "mdl", "1"] == pytest.approx(by_seed.std())
    blocks = results.query("metric == 'block_bits' and layer == '1' and seed == 0")
    assert blocks.n.tolist() == [25, 25, 50, 100]
    assert blocks.value.iloc[0] == 25


def test_encoders_from_two_runs_are_compared(run):
    run(languages=["de"], heads=["ridge"])
    blind = {"blind": lambda texts: toy_tasks.knows_tense(texts)[0]}
    results, _ = run(languages=["de"], heads=["ridge"], encoders=blind, analyses=["compare"])
    scores = results[results.analysis == "compare"].set_index(["task", "metric"])
    assert set(scores.condition) == {"toy:1"}
    assert scores.high["Tense", "accuracy_difference"] < -0.3
    assert scores.value["Tense", "q_value"] < 0.001 < 0.05 < scores.value["BiShift", "q_value"]


def test_a_causal_model_gets_its_first_token_only_by_name(run, tiny_models, tmp_path):
    options = {"encoders": [f"llama={tiny_models.save_family(tmp_path / 'llama')}"], "layers": [1]}
    options |= {"tasks": ["Tense"], "languages": ["de"], "heads": ["ridge"]}
    results, record = run(**options)
    assert set(results.pooling) == {"", "last"}
    assert not any("mean nothing" in notice for notice in record["notices"])
    results, record = run("first", **options, pooling="first")
    assert results.query("metric == 'meaningless'").pooling.tolist() == ["first"]
    assert any("mean nothing" in notice for notice in record["notices"])
    shown = [view.rows for view in views(collect([tmp_path / "first"])) if hasattr(view, "rows")]
    captions = [getattr(view, "title", "") for view in views(collect([tmp_path / "first"]))]
    assert "first (meaningless)" in str([shown, captions])
    assert set(run("first", **options)[0].pooling) == {"", "first", "last"}  # its rows stay


def test_a_file_that_is_skipped_is_noted_in_the_record(run, tasks):
    (tasks / "de").rename(tasks / "deutsch-old")
    assert any("deutsch-old" in notice for notice in run(heads=["ridge"])[1]["notices"])


def test_exported_sentences_come_back_as_vectors(run, tasks, tmp_path):
    listed = tmp_path / "mine.txt"
    flags = ["--config=ravishankar2019", f"--task_data={tasks}", f"--export_sentences={listed}"]
    assert command("run", *flags) == 0
    layers = toy_tasks.knows_tense(listed.read_text().splitlines())
    np.savez(tmp_path / "mine.npz", **{f"layer_{layer}": one for layer, one in layers.items()})
    stored, _ = run("stored", encoders=[f"toy=vectors:{tmp_path / 'mine.npz'}"], heads=["ridge"])
    pd.testing.assert_frame_equal(stored, run(heads=["ridge"])[0])


def test_words_cannot_be_exported(tmp_path, capsys):
    rows = [f"No. {n} runs,2,{n % 2}" for n in range(60)]
    (table := tmp_path / "words.csv").write_text("\n".join(["text,word,label", *rows]))
    assert command("run", f"--task_data={table}", f"--export_sentences={tmp_path / 'a.txt'}") == 1
    assert "cannot serve word tasks" in capsys.readouterr().err


def test_a_function_without_a_version_leaves_no_vectors(run, cache_dir):
    results, _ = run(encoders=[toy_tasks.knows_tense], heads=["ridge"])
    assert "knows_tense" in set(results.encoder)
    assert not list(cache_dir.glob("features-*/*"))
    with pytest.raises(JaxprobeError, match="knows_tense was another model"):
        run(encoders=[toy_tasks.knows_tense], heads=["ridge"])


def test_xprobe_files_are_split_only_on_request(run, tmp_path):
    (folder := tmp_path / "xprobe" / "fi" / "past_present").mkdir(parents=True)
    for name, partition in (("va", "tr"), ("te", "te")):
        chosen = [one for one in toy_tasks.examples("fi") if one[0] == partition]
        (folder / f"{name}.txt").write_text("".join(f"{one[1]}\t{one[2]}\n" for one in chosen))
    with pytest.raises(JaxprobeError, match="no train split"):
        run(task_data=tmp_path / "xprobe")
    run(task_data=tmp_path / "xprobe", resplit=True, heads=["ridge"])
    tested = jaxprobe.read_predictions(tmp_path / "out", encoder="majority")
    assert set(tested.text) == {one[1] for one in chosen}


def test_changed_task_files_cannot_extend_the_folder(run, tasks):
    run(heads=["ridge"])
    path = tasks / "ru" / "past_present.txt"
    path.write_text(path.read_text().replace("te\tPast", "te\tPres", 1))
    with pytest.raises(JaxprobeError, match="other sentences for Tense in ru"):
        run(heads=["ridge"])


def test_doubtful_rows_are_counted_and_one_class_is_refused(run, tasks):
    path = tasks / "de" / "past_present.txt"
    lines = path.read_text().splitlines()
    path.write_text("\n".join([*lines, lines[0], "te\tFut\tit will", "te\tPast\t "]))
    notices = run(heads=["ridge"])[1]["notices"]
    for doubt in (
        "Test classes that training never sees",
        "Sentences repeated within a split",
        "Rows left out for an empty sentence or label",
    ):
        assert f"{doubt}: Tense in de (1)." in notices
    assert any("Fewer than 100,000 training sentences" in notice for notice in notices)
    path.write_text("\n".join(line for line in lines if "\tPast\t" in line))
    with pytest.raises(JaxprobeError, match=r"past_present\.txt: Tense in de needs two classes"):
        run("other", encoders=["./no such model"])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"task_data": None}, "need --task_data"),
        ({"tasks": ["Tens"]}, "Tense"),
        ({"tasks": "Tense"}, "takes a list"),
        ({"languages": ["fi"]}, "language"),
        ({"analyses": ["partner_swap"]}, "analysis"),
        ({"corpus": "somewhere"}, "no use for corpus"),
        ({"encoders": {"a=b": len}}, "equals sign"),
    ],
)
def test_bad_input_is_refused(run, overrides, message):
    with pytest.raises(JaxprobeError, match=message):
        run(**overrides)
