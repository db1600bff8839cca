"""What leads the report and the terminal, and what the methods say."""

import json

import numpy as np
import pandas as pd
import pytest

import jaxprobe
from jaxprobe.report import methods, writing
from jaxprobe.report.terminal import print_summary
from jaxprobe.results.collection import collect
from jaxprobe.results.folder import RunFolder
from jaxprobe.results.tables import Row
from jaxprobe.results.views import Figure, Table
from tests.runs import toy_tasks


@pytest.fixture(scope="module")
def record(tmp_path_factory):
    """A real run's run.json, to stand beside made-up rows."""
    folder = tmp_path_factory.mktemp("summary")
    _, texts, labels, _ = zip(*toy_tasks.examples("de"), strict=True)
    jaxprobe.run(
        task_data=pd.DataFrame({"text": texts, "label": labels}),
        encoders={"e": toy_tasks.knows_tense},
        heads=["ridge"],
        cross_validate_below=0,
        char_ngrams=False,
        report=False,
        out=folder / "run",
        cache_dir=folder / "cache",
    )
    return (folder / "run" / "run.json").read_text()


@pytest.fixture
def runs_of(record, tmp_path):
    def make(rows, config=(), notices=(), **facts):
        changed = json.loads(record)
        changed["config"] |= dict(config)
        changed["notices"] = list(notices)
        facts = changed["encoders"]["e"] | {"depth": 12, "arithmetic": "float32"} | facts
        changed["encoders"] = {row.encoder: facts for row in rows if row.layer}
        (tmp_path / "run.json").write_text(json.dumps(changed))
        (tmp_path / "results.csv").unlink(missing_ok=True)
        (folder := RunFolder(tmp_path)).results.update(rows)
        folder.results.save()
        return collect([tmp_path])

    return make


def row(task, layer, value, metric="accuracy", **cells):
    key = Row("word", task, "probe", "e", str(layer), "mean", head="linear", language="en", seed=0)
    return key._replace(**cells).scored(metric, value, 500)


def majority(task, value):
    return row(task, "", value, encoder="majority", pooling="", head="", seed=None)


def printed(capsys, runs):
    print_summary(runs)
    return [line.split() for line in capsys.readouterr().out.splitlines()]


def named(runs, name, kind=Table):
    return next(own for own in writing.views(runs) if isinstance(own, kind) and own.name == name)


TESTED = [
    *(row("UPOS", layer, value) for layer, value in ((3, 0.8), (9, 0.9), (12, 0.2))),
    *(row("Number", layer, value) for layer, value in ((3, 0.6), (9, 0.7), (12, 0.5))),
    majority("UPOS", 0.17),
    majority("Number", 0.85),
]
VALIDATED = [
    row(task, layer, -1 if layer == best else -2, "validation_score")
    for task, best in (("UPOS", 3), ("Number", 9))
    for layer in (3, 9, 12)
]


def test_each_task_leads_with_its_best_layer_on_validation_and_not_on_test(runs_of, capsys):
    lines = printed(capsys, runs := runs_of(TESTED + VALIDATED))
    assert ["UPOS", "3", "0.800", "0.170"] in lines
    assert ["Number", "9", "0.700", "0.850"] in lines
    assert lines.index(["3", "0.800", "0.600"]) < lines.index(["12", "0.200", "0.500"])
    assert "did best on validation" in named(runs, "word best layers").note
    assert not named(runs, "word summary").is_main


@pytest.mark.parametrize("validated", [[], VALIDATED[:1]])
def test_without_every_validation_score_the_highest_layer_leads(runs_of, validated):
    table = named(runs_of(TESTED + validated), "word best layers")
    assert table.cells.Layer.tolist() == ["12", "12"]
    assert "the layer is the highest" in table.note


def test_under_cross_validation_each_fold_chooses_its_own_layer(tmp_path):
    """A choice by all the folds would be made on the test items, and flatter random labels."""

    def noise(texts):
        draws = [np.random.default_rng(list(text.encode())).normal(size=(8, 2)) for text in texts]
        return dict(enumerate(np.stack(draws, 1)))

    texts = [f"Text {number}" for number in range(60)]
    labels = {"random": np.arange(60) % 2 == 0, "real": noise(texts)[5][:, 0] > 0}
    table = pd.concat(
        pd.DataFrame({"text": texts, "label": np.where(own, "yes", "no"), "task": name})
        for name, own in labels.items()
    )
    options = {"heads": ["ridge"], "penalties": [], "char_ngrams": False, "report": False}
    results = jaxprobe.run(task_data=table, encoders={"e": noise}, out=tmp_path / "run", **options)
    cells = named(collect([tmp_path / "run"]), "sentence best layers").cells.set_index("Task")
    assert cells.Layer["real"] == "5" and cells.Accuracy["real"] > 0.85

    folds = results.query("task == 'random' and metric == 'fold_validation_score'")
    chosen = folds.loc[folds.groupby("condition").value.idxmax()]
    chosen = chosen.assign(fold=chosen.condition.str.split().str[-1].astype(int))
    items = jaxprobe.read_predictions(tmp_path / "run", task="random", encoder="e")
    items = items.merge(chosen[["layer", "fold"]])
    assert len(items) == 60 and items.layer.nunique() > 1
    assert cells.Accuracy["random"] == pytest.approx((items.label == items.prediction).mean())


def test_seeds_are_averaged(runs_of, capsys):
    rows = [row("UPOS", 12, 0.5), row("UPOS", 12, 0.7, seed=1)]
    assert ["12", "0.600"] in printed(capsys, runs_of(rows))


def test_a_task_has_its_own_panel_and_a_mean_says_so(runs_of):
    panels = named(runs_of(TESTED), "word by layer", Figure).chart.panels
    assert {title: panel.levels for title, panel in panels.items()} == {
        "UPOS": {"Majority class": 0.17},
        "Number": {"Majority class": 0.85},
    }
    many = [row(f"t{task}", layer, task / 100) for task in range(40) for layer in (1, 2)]
    runs = runs_of([*many, row("lone", 2, 1)])
    assert list(named(runs, "word by layer", Figure).chart.panels) == ["mean of 40 tasks"]
    assert named(runs, "word by layer").cells.e.tolist() == pytest.approx([0.195, 0.195])
    assert named(runs, "word summary").is_main


def test_the_analysis_that_a_command_adds_comes_first(runs_of, capsys):
    erased = [
        row("Number", layer, value, metric, analysis="erase")
        for layer, values in ((3, (0.9, 0.5, -1, -9)), (9, (0.8, 0.7, -2, -3)))
        for metric, value in zip(
            ("accuracy_before", "accuracy", "validation_score_before", "validation_score"),
            values,
            strict=True,
        )
    ]
    runs = runs_of(TESTED + erased, {"analyses": ["probe", "erase"]})
    assert writing.views(runs)[0].name == "word erase by layer"
    assert ["3", "0.900", "0.500"] in printed(capsys, runs)


def test_sites_are_separate_series(runs_of):
    runs = runs_of([row("UPOS", layer, 0.2, site="neurons") for layer in (3, 9)] + TESTED[:3])
    lines = named(runs, "word by layer", Figure).chart.panels["UPOS"].lines
    assert {name: line.value[9] for name, line in lines.items()} == {
        "e feed-forward neurons": 0.2,
        "e residual stream": 0.9,
    }
    assert "the feed-forward neurons and residual stream of e" in paragraph(runs)


def paragraph(runs):
    return methods.paragraph(runs, *runs.setups[0])


def test_the_methods_are_true_of_the_head_and_the_model(runs_of):
    ridge = [row("UPOS", 3, 0.5, head="ridge", pooling="last")]
    text = paragraph(runs_of(ridge, {"penalties": [1]}, causal=True))
    for part in ("ridge regression", "penalty was 1.", "last of its pieces", "the text up to it"):
        assert part in text
    for part in ("chosen", "Adam", "whole sentence"):
        assert part not in text
    text = paragraph(runs_of([row("UPOS", 3, 0.5, head="mlp")], {"penalties": [1, 2]}))
    for part in ("Adam", "among 1 and 2", "whole sentence"):
        assert part in text


def test_nothing_that_is_written_holds_a_folder(runs_of, tmp_path):
    home = "/home/alice smith/private"
    labels = [f"{home}/a/model", f"{home}/b/model", f"random:{home}/a/model+seed=2"]
    rows = [row("UPOS", 3, value / 10, encoder=label) for value, label in enumerate(labels)]
    for metric in ("accuracy_difference", "q_value"):
        place = {"analysis": "compare", "encoder": labels[0], "condition": f"{labels[1]}:3"}
        rows.append(row("UPOS", 3, 0.1, metric, **place).within((0, 0.2)))
    notices = [f"{labels[0]} cuts 2 sentences.", "/srv/private/other.csv has an empty line."]
    runs = runs_of(rows, {"task_data": "/home/alice/mine.csv"}, notices, source=labels[0])
    assert list(runs.encoders) == ["…/a/model", "…/b/model", "random:…/a/model+seed=2"]
    writing.write_report(runs, out := tmp_path / "shared")
    for path in out.rglob("*.*"):
        text = str(path.relative_to(out)).encode() + path.read_bytes()
        assert b"alice" not in text and b"private" not in text, path
    assert "…/other.csv has an empty line" in (out / "report.html").read_text("utf-8")
