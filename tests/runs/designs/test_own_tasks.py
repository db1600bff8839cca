"""A researcher's own tables: classes, numbers, groups, transfer, erasing, and extensions."""

import json
import zlib

import numpy as np
import pandas as pd
import pytest
import scipy.stats
import sklearn.metrics
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import jaxprobe
from jaxprobe import JaxprobeError
from jaxprobe.analyses.general import users
from jaxprobe.report import writing
from jaxprobe.report.terminal import print_summary
from jaxprobe.results.collection import collect
from jaxprobe.tasks.sources.labelled import TABLES
from tests.support import command

LANGUAGES = ["de", "en", "fi"]


def parts_of(text):
    """A text is `LANGUAGE NUMBER`, but for those on which jaxprobe tries a function out."""
    language, _, number = text.partition(" ")
    return (language, int(number)) if language in LANGUAGES else ("en", 0)


def planted(texts):
    """Layer 1 has the number's parity, its size and the language."""
    noise = np.array([np.random.default_rng(zlib.crc32(t.encode())).normal(size=8) for t in texts])
    signal = np.zeros_like(noise)
    for row, (language, number) in enumerate(map(parts_of, texts)):
        signal[row, :2] = 6 * (number % 2), number / 10
        # Finnish is shifted along the axis of parity, so a probe from elsewhere misreads it.
        signal[row, 0] += 20 * (language == "fi")
        signal[row, 2 + LANGUAGES.index(language)] = 6
    return {0: noise, 1: noise + signal}


def table(languages=("en",), rows=240, **columns):
    lines = [
        {"text": f"{language} {number}", "language": language, "label": ["even", "odd"][number % 2]}
        | {name: make(number) for name, make in columns.items()}
        for language in languages
        for number in range(rows)
    ]
    return pd.DataFrame(lines)


def by_fifths(number):
    return ["train", "train", "train", "validation", "test"][number // 2 % 5]


@pytest.fixture
def run(tmp_path):
    def run(task_data, out="out", encoder=planted, **overrides):
        options = {"heads": ["ridge"], "char_ngrams": False, "penalties": []} | overrides
        encoders = {"toy": jaxprobe.load_encoder(encoder, version=encoder.__name__)}
        return jaxprobe.run(out=tmp_path / out, task_data=task_data, encoders=encoders, **options)

    return run


def score(results, metric="accuracy", encoder="toy", **cells):
    for column, cell in (cells | {"metric": metric, "encoder": encoder}).items():
        results = results[results[column] == cell]
    return results.value.item()


def test_a_small_table_needs_no_config_and_is_cross_validated(tiny_bert, tmp_path, capsys):
    words = {"yes": "the sea is blue", "no": "1 2 3 4"}
    rows = [{"Satz": f"{text} {n}", "y": label} for label, text in words.items() for n in range(30)]
    pd.DataFrame(rows).to_csv(tmp_path / "mine.csv", index=False)
    flags = [f"--task_data={tmp_path / 'mine.csv'}", f"--encoders=tiny={tiny_bert}", "--layers=0"]
    flags += ["--set=columns.text=Satz", "--set=columns.label=y", "--set=char_ngrams=false"]
    assert command("run", *flags, f"--out={tmp_path / 'out'}") == 0
    assert "10-fold cross-validation" in capsys.readouterr().err
    results = jaxprobe.read_results(tmp_path / "out")
    assert score(results, encoder="tiny") > 0.95
    assert score(results, encoder="majority") == 0.5
    assert jaxprobe.read_predictions(tmp_path / "out", encoder="tiny").text.nunique() == 60
    with pytest.raises(JaxprobeError, match="condition is one of: fold 0, fold 1"):
        jaxprobe.load_probe(tmp_path / "out")
    assert jaxprobe.load_probe(tmp_path / "out", condition="fold 3").directions.shape == (2, 32)


def test_a_group_that_gives_the_label_away_does_not_help_once_it_is_named(run, tmp_path):
    def knows_speakers(texts):
        speakers = [parts_of(text)[1] // 6 for text in texts]
        return np.eye(40)[speakers] + 0.01 * planted(texts)[0].repeat(5, 1)

    labels = np.random.default_rng(0).permutation(40) % 2
    data = table(label=lambda n: "ab"[labels[n // 6]], speaker=lambda n: f"s{n // 6}")
    assert score(run(data, encoder=knows_speakers)) > 0.95
    grouped = run(data, "grouped", knows_speakers, columns={"group": "speaker"})
    assert score(grouped) < 0.7
    row = grouped.query("encoder == 'toy' and metric == 'accuracy'").iloc[0]
    assert row.high - row.low > 0.25  # 40 speakers, and not 240 sentences
    options = {
        "columns": {"group": "speaker"},
        "analyses": ["compare"],
        "heads": ["ridge"],
        "penalties": [],
    }
    both = jaxprobe.run(
        out=tmp_path / "grouped",
        task_data=data,
        encoders={"other": planted},
        char_ngrams=False,
        **options,
    )
    lead = both.query("metric == 'accuracy_difference'").iloc[0]
    expected = score(both, encoder="other", layer="1") - row.value
    assert (lead.n, lead.value) == (40, pytest.approx(expected))


def test_regression_and_the_choice_of_penalty_match_scikit_learn(run, tmp_path):
    data = table(label=lambda number: number * 1.5, split=by_fifths)
    with pytest.raises(JaxprobeError, match="objective=numbers"):
        run(data)
    penalties = [0.001, 0.3, 100]
    results = run(data, objective="numbers", penalties=penalties)
    for layer in (0, 1):
        parts = {
            split: (planted(list(rows.text))[layer], rows.label)
            for split, rows in data.groupby("split")
        }
        models = {
            penalty: make_pipeline(StandardScaler(), Ridge(penalty * 144)).fit(*parts["train"])
            for penalty in penalties
        }
        best = max(models, key=lambda penalty: models[penalty].score(*parts["validation"]))
        predicted, truth = models[best].predict(parts["test"][0]), parts["test"][1]
        assert score(results, "penalty", layer=str(layer)) == best
        for metric, expected in (
            ("r2", sklearn.metrics.r2_score(truth, predicted)),
            ("spearman", scipy.stats.spearmanr(truth, predicted).statistic),
        ):
            assert score(results, metric, layer=str(layer)) == pytest.approx(expected, abs=1e-3)
    assert score(results, "r2", layer="1") > 0.95 > 0.1 > score(results, "r2", layer="0")
    assert score(results, "r2", "mean_value") <= 0
    rows = results.query("metric == 'r2' and encoder == 'toy'")
    assert ((rows.low < rows.value) & (rows.value < rows.high)).all()
    probe = jaxprobe.load_probe(tmp_path / "out", layer=1)
    np.testing.assert_allclose(probe.predict(parts["test"][0]), predicted, atol=0.01)


def test_transfer_fails_for_a_shifted_language_until_means_are_subtracted(run, tmp_path):
    data = table(LANGUAGES, split=by_fifths)
    data = data[(data.language != "de") | (data.split == "test")]
    options = {"analyses": ["probe", "transfer"], "layers": [1]}
    results = run(data, **options)
    matrix = results.query("analysis == 'transfer' and metric == 'accuracy'")
    matrix = matrix.set_index(["condition", "language"]).value
    assert set(matrix.index.levels[0]) == {"en", "fi"}
    assert matrix["en", "en"] == score(results, analysis="probe", language="en") > 0.95
    assert matrix["en", "fi"] == 0.5
    gap = score(results, "transfer_gap", condition="en", language="fi")
    assert gap == matrix["fi", "fi"] - 0.5
    items = jaxprobe.read_predictions(tmp_path / "out", condition="en", language="de")
    assert (items.label == items.prediction).mean() == matrix["en", "de"] > 0.9
    names = {view.name for view in writing.views(collect([tmp_path / "out"]))}
    assert "transfer table toy" in names

    options |= {"analyses": ["transfer"], "train_languages": ["English"]}
    centred = run(data, "centred", **options, centre_languages=True)
    assert set(centred.query("analysis == 'transfer'").condition) == {"en"}
    assert score(centred, language="fi") > 0.95


def test_transfer_matches_classes_by_name_and_never_tests_on_a_translation(run, tmp_path):
    data = table(["de", "en"], split=by_fifths, group=str)
    is_german = data.language == "de"
    # German has a further class, which sorts first, and tests on sentences that English trains on.
    data.loc[is_german & (data.group.astype(int) % 20 == 8), "label"] = "absent"
    data.loc[is_german & data.group.isin(["0", "1"]), "split"] = "test"
    results = run(data, analyses=["transfer"], layers=[1], train_languages=["en"])
    items = jaxprobe.read_predictions(tmp_path / "out", condition="en", language="de")
    assert len(items) == 48
    assert not {"de 0", "de 1"} & set(items.text)
    known = items[items.label != "absent"]
    assert (known.label == known.prediction).mean() > 0.9
    assert score(results, language="de") == (known.label == known.prediction).sum() / 48


def test_transfer_across_folds_survives_a_missing_row_and_refuses_other_labels(run):
    data = table(["de", "en"], group=str).drop(index=7)
    options = {"analyses": ["transfer"], "layers": [1], "train_languages": ["en"]}
    results = run(data, **options)
    assert results.query("analysis == 'transfer' and metric == 'accuracy'").n.tolist() == [239, 240]
    data.loc[data.language == "de", "label"] += " auf Deutsch"
    with pytest.raises(JaxprobeError, match="has none of the labels"):
        run(data, "translated", **options)


def test_erasing_one_task_spares_another_and_the_eraser_can_be_taken_away(run, tmp_path):
    parity = table(split=by_fifths, task=lambda _: "parity")
    data = pd.concat(
        [
            parity,
            parity.assign(task="twin"),
            parity.assign(task="size", label=np.where(np.arange(240) < 120, "small", "large")),
        ]
    )
    results = run(data, analyses=["erase"], erase="parity", layers=[1])
    assert score(results, "accuracy_before", task="twin") > 0.95
    assert score(results, task="twin") < 0.7
    assert score(results, task="size") > 0.9

    probe = jaxprobe.load_probe(tmp_path / "out", task="size")
    train = parity[parity.split == "train"]
    vectors, is_odd = planted(list(train.text))[1], (train.label == "odd").to_numpy()
    before, after = (
        np.abs(own[is_odd].mean(0) - own[~is_odd].mean(0)).max()
        for own in (vectors, probe.eraser(vectors))
    )
    assert after < 1e-4 < 5 < before
    items = jaxprobe.read_predictions(tmp_path / "out", task="size", analysis="erase")
    tested = planted(list(items.text))[1]
    assert probe.predict(tested).tolist() == items.prediction.tolist()
    lead = tested @ (probe.directions[1] - probe.directions[0])
    assert lead[items.prediction == "small"].min() > lead[items.prediction == "large"].max()
    # Under cross-validation, an eraser that had seen the test rows would score below chance.
    small = data[data.task != "size"].drop(columns="split")
    folded = run(small, "folded", analyses=["erase"], erase="parity", layers=[0])
    assert score(folded, task="twin") == pytest.approx(0.5, abs=0.1)
    with pytest.raises(JaxprobeError, match="Did you mean 'parity'"):
        run(data, "other", analyses=["erase"], erase="party")


def test_a_probe_that_fails_to_learn_is_marked_everywhere(run, tmp_path, capsys):
    def barely_varies(texts):
        return {layer: 1 + 0.0005 * vectors for layer, vectors in planted(texts).items()}

    data = table(split=by_fifths)
    options = {"encoder": barely_varies, "heads": ["linear"], "probe.learning_rate": 0.01}
    raw = run(data, "raw", **options, **{"probe.standardise": False})
    assert raw.query("metric == 'collapsed'").layer.tolist() == ["1"]
    notices = json.loads((tmp_path / "raw" / "run.json").read_text())["notices"]
    assert any("failed to learn" in text and "probe.standardise=true" in text for text in notices)
    runs = collect([tmp_path / "raw"])
    figure = next(view for view in writing.views(runs) if hasattr(view, "chart"))
    (panel,) = figure.chart.panels.values()
    assert panel.lines["toy"].collapsed.tolist() == [False, True]
    print_summary(runs)
    assert "†0." in capsys.readouterr().out

    standardised = run(data, **options)
    assert "collapsed" not in set(standardised.metric)
    assert score(standardised, layer="1") > 0.95 > 0.7 > score(raw, layer="1")


def test_a_users_analysis_and_task_source(run, tmp_path, monkeypatch):
    monkeypatch.setattr(users.MEASURES, "added", {})
    monkeypatch.setattr(TABLES, "added", {})

    def gap(train, validation, test):
        vectors, labels = train
        return {"gap": vectors[labels == "odd", 0].mean() - vectors[labels == "even", 0].mean()}

    jaxprobe.add_analysis("gap", gap)
    jaxprobe.add_task_source("parity", lambda: table(split=by_fifths))
    results = run("python:parity", analyses=["gap"])
    assert set(results.task) == {"parity"}
    assert [score(results, "gap", layer=layer) for layer in "01"] == pytest.approx([0, 6], abs=0.5)
    users.MEASURES.added.clear()
    names = [view.name for view in writing.views(collect([tmp_path / "out"]))]
    assert names.count("gap gap") == 2  # a figure and a table, though it is no longer there

    jaxprobe.add_analysis("faulty", lambda *splits: 1)
    with pytest.raises(JaxprobeError, match="numbers by name"):
        run("python:parity", analyses=["faulty"])
    with pytest.raises(JaxprobeError, match="Choose another name"):
        jaxprobe.add_analysis("probe", gap)
    with pytest.raises(JaxprobeError, match="Did you mean 'parity'"):
        run("python:parit")


def test_a_package_adds_an_analysis_through_its_entry_points(tmp_path, monkeypatch):
    (tmp_path / "widths.py").write_text("def width(train, *rest): return {'w': train[0].shape[1]}")
    (info := tmp_path / "widths-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: widths\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[jaxprobe.analyses]\nwidth = widths:width\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(users, "MEASURES", type(users.MEASURES)("jaxprobe.analyses"))
    options = {"task_data": table(split=by_fifths), "analyses": ["width"], "char_ngrams": False}
    results = jaxprobe.run(out=tmp_path / "out", encoders=[planted], **options)
    assert results.query("metric == 'w'").value.tolist() == [8, 8]


def test_retrieval_matches_numpy_and_removing_means_undoes_a_shift(tmp_path):
    def shifted(texts):
        meanings = [np.random.default_rng(parts_of(text)[1]).normal(size=8) for text in texts]
        shift = np.array([[9 * text.startswith("de")] for text in texts])
        return {0: planted(texts)[0], 1: meanings + 0.1 * planted(texts)[0] + shift}

    (corpus := tmp_path / "corpus").mkdir()
    for code, language in (("deu", "de"), ("fin", "fi")):
        pairs = "".join(f"{language} {number}\ten {number}\n" for number in range(50))
        (corpus / f"{code}-eng.tsv").write_text(pairs)
    options = {"corpus": corpus, "encoders": {"toy": shifted}, "out": tmp_path / "out"}
    results = jaxprobe.run("alignment", **options)
    assert set(zip(results.suite, results.task, results.condition, strict=True)) == {
        ("alignment", "retrieval", "en")
    }
    for language, layer in np.ndindex(2, 2):
        code = ["de", "fi"][language]
        sides = [shifted([f"{side} {n}" for n in range(50)])[layer] for side in (code, "en")]
        centred = [side - side.mean(0) for side in sides]
        for metric, vectors in (("accuracy", sides), ("accuracy_centred", centred)):
            found = sklearn.metrics.pairwise.cosine_similarity(*vectors).argmax(1)
            expected = np.mean(found == np.arange(50))
            assert score(results, metric, language=code, layer=str(layer)) == expected
    german = {"language": "de", "layer": "1"}
    assert score(results, **german) < 0.3 < 0.9 < score(results, "accuracy_centred", **german)
    assert score(results, language="fi", layer="0") < 0.2
    assert (
        score(results, encoder="char_ngrams", language="fi") > 0.5
    )  # the numbers are spelled alike
