"""`intervene`, against PyTorch hooks and formulas written out, and on a model built by hand."""

import os
import signal
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch

import jaxprobe
from jaxprobe.analyses.causal import intervene
from jaxprobe.analyses.causal.directions import Directions
from tests.causal.toys import letter_pairs, planted_pairs, save_planted
from tests.encoders.in_pytorch import Reference
from tests.support import ROOT, command

SUBJECT, VERB = [1, 2], (5, 6)
KINDS = "project,oblique,mirror,swap,steer"


def run(model, table, out, config="minimal_pairs", **settings):
    settings = {"analyses": ["intervene"], "random_edits": 2} | settings
    found = jaxprobe.run(config, task_data=table, encoders=[f"tiny={model}"], out=out, **settings)
    return by_key(found)


def by_key(results):
    own = results.query("analysis == 'intervene'")
    return own.set_index(["language", "condition", "metric", "layer"]).sort_index()


@pytest.fixture(scope="module")
def flags(tiny_bert, tmp_path_factory):
    letter_pairs().to_csv(path := tmp_path_factory.mktemp("pairs") / "letters.csv")
    return [
        *("--config=minimal_pairs", f"--task_data={path}", f"--encoders=tiny={tiny_bert}"),
        *("--analyses=preference,intervene", "--layers=1,3", f"--cache_dir={path.parent}"),
        *(f"--set=intervention={KINDS}", "--set=steer_by=2", "--set=report=false"),
    ]


@pytest.fixture(scope="module")
def swept(flags, tmp_path_factory):
    out = tmp_path_factory.mktemp("swept")
    assert command("run", *flags, f"--out={out}") == 0
    return out


def with_hook(reference, layer, places, change, *scored):
    """The score once `change(h)` is added to these places, and their mean h."""
    seen = []

    def edit(states):
        seen.append(states[0, places].mean(0).double().numpy())
        means = states[:, places].mean(1).numpy()
        states[:, places] += torch.tensor(np.array([change(h) for h in means])).float()[:, None]
        return states

    with reference.editing(layer, edit):
        return reference.score(*scored), seen[0]


def states_of(reference, layer, places, texts):
    return np.array(
        [with_hook(reference, layer, places, np.zeros_like, text, "pll", VERB)[1] for text in texts]
    )


def margins_of(reference, layer, places, rows, changes):
    scores = [
        [with_hook(reference, layer, places, change, text, "pll", VERB)[0] for text in texts]
        for change, *texts in zip(changes, rows.good, rows.bad, strict=True)
    ]
    return np.subtract(*np.transpose(scores))


def difference_of_means(states, labels):
    return states[labels == "s"].mean(0) - states[labels == "r"].mean(0)


@pytest.mark.parametrize(("language", "source"), [("en", ""), ("de", " en")])
def test_each_edit_matches_its_formula_under_hooks(swept, tiny_bert, language, source):
    results, reference = by_key(jaxprobe.read_results(swept)), Reference(tiny_bert, causal=False)
    train, test = (
        letter_pairs().query(query)
        for query in ("split == 'train'", f"split == 'test' and language == '{language}'")
    )
    known, states = (states_of(reference, 1, SUBJECT, rows.good) for rows in (train, test))
    delta, covariance = difference_of_means(known, train.label), np.cov(known.T, bias=True)
    w = np.linalg.solve(covariance + 0.01 * covariance.diagonal().mean() * np.eye(32), delta)
    u, mean = delta / np.linalg.norm(delta), (states if source else known).mean(0)
    partners = states[np.arange(len(test)) ^ 1]
    changes = {
        "project": [lambda h: -u * (u @ (h - mean))] * len(test),
        "mirror": [lambda h: -2 * u * (u @ (h - mean))] * len(test),
        "oblique": [lambda h: -delta * (w @ (h - mean)) / (w @ delta)] * len(test),
        "steer 2": [lambda h: 2 * delta] * len(test),
        "swap": [lambda h, other=other: u * (u @ (other - h)) for other in partners],
    }
    before = margins_of(reference, 1, SUBJECT, test, [np.zeros_like] * len(test))
    for name, own in changes.items():
        ours = results.value[language, name + source]
        after = margins_of(reference, 1, SUBJECT, test, own)
        assert ours["margin_before", "1"] == pytest.approx(before.mean(), abs=1e-5)
        assert ours["margin_change", "1"] == pytest.approx((after - before).mean(), abs=1e-5)
        assert abs(ours["margin_change", "1"]) > 3e-5
        assert ours["accuracy", "1"] == np.mean(after > 0)
        assert ours["read_accuracy", "1"] == np.mean(
            ((states - mean) @ w > 0) == (test.label == "s")
        )
        # Nothing carries the subject to the verb after the last block.
        assert ours["margin_change", "3"] == 0
        assert results.value[language, f"{name}{source} random", "margin_change", "1"] != 0


def test_without_a_word_the_edit_is_where_the_prediction_is_made(tiny_bert, tmp_path):
    pairs = letter_pairs().query("language == 'en'").drop(columns="word")
    ours = run(tiny_bert, pairs, tmp_path, layers=[0, 3], scoring="masked_word").value[
        "en", "mirror"
    ]
    reference, (test, train) = (
        Reference(tiny_bert, causal=False),
        (p for _, p in pairs.groupby("split")),
    )
    known = states_of(reference, 3, [4], train.good)
    delta, mean = difference_of_means(known, train.label), known.mean(0)
    mirror = [lambda h: -2 * delta * (delta @ (h - mean)) / (delta @ delta)] * len(test)
    assert ours["margin", "3"] == pytest.approx(
        margins_of(reference, 3, [4], test, mirror).mean(), abs=1e-5
    )
    # All masks are the same at layer 0, so there is no direction to edit.
    assert (ours["margin_change", "0"], ours["read_accuracy", "0"]) == (0, 0.5)


@pytest.mark.parametrize(("bit", "accuracies"), [(0, [0, 0, 1, 1]), (1, [1, 1, 1, 1])])
def test_a_feature_that_is_read_but_not_used_gives_no_effect(tmp_path, bit, accuracies):
    model = save_planted(tmp_path / "model")
    ours = run(model, planted_pairs(bit), tmp_path / "run").value["und", "mirror"]
    assert ours["read_accuracy"].tolist() == ours["accuracy_before"].tolist() == [1] * 4
    assert ours["accuracy"].tolist() == accuracies
    np.testing.assert_allclose(
        ours["margin"] / ours["margin_before"], np.multiply(accuracies, 2) - 1, atol=1e-5
    )


@pytest.mark.parametrize("places", [[0], [0, 1]], ids=["one word", "all words"])
def test_a_word_task_gives_the_loss(tiny_bert, tmp_path, monkeypatch, places):
    monkeypatch.setattr(intervene, "_TESTS_PER_JOB", 2)
    monkeypatch.setattr(intervene, "_ROWS_PER_FIT", 8)
    rows = pd.DataFrame(
        {"text": f"{a} {b}", "word": place, "label": "rs"[(a, b)[place] > "d"], "split": split}
        for split, firsts in (("train", "abef"), ("validation", "cg"), ("test", "dh"))
        for a in firsts
        for b in "ah"
        for place in places
    )
    ours = run(tiny_bert, rows, tmp_path, "custom", layers=[1], char_ngrams=False).value[
        "und", "mirror"
    ]
    reference, train = Reference(tiny_bert, causal=False), rows[rows.split != "test"]
    words = {"spans": [(2 * place, 2 * place + 1) for place in train.word], "layers": 1}
    known = jaxprobe.encode(tiny_bert, train.text, **words)[1]
    delta, mean = torch.tensor(difference_of_means(known, train.label)), torch.tensor(known.mean(0))

    def mirror(states):
        own = states[:, 1 : 1 + len(places)]
        own -= 2 * ((own - mean) @ delta)[..., None] * delta / (delta @ delta)
        return states

    texts = rows[rows.split == "test"].text.unique()
    before = np.mean([-reference.score(text, "pll") / 2 for text in texts])
    with reference.editing(1, mirror):
        after = np.mean([-reference.score(text, "pll") / 2 for text in texts])
    assert ours["loss_before", "1"] == pytest.approx(before, abs=1e-5)
    assert ours["loss_change", "1"] == pytest.approx(after - before, abs=1e-5)
    assert abs(after - before) > 1e-3


def test_words_are_held_out_and_are_the_units_of_intervals(tiny_bert, tmp_path):
    pairs = letter_pairs().query("language == 'en'").drop(columns="split")
    ours = run(tiny_bert, pairs, tmp_path, layers=[1]).n["en", "mirror"]
    # Groups join each of the eight stems' two words, and each stem has four rows.
    assert (ours["accuracy", "1"], ours["too_small", "1"]) == (16, 4)


def test_test_rows_that_training_has_are_left_out(tiny_bert, tmp_path):
    pairs = letter_pairs()
    pairs.loc[pairs.group == "mt", "group"] = "ak"
    ours = run(tiny_bert, pairs, tmp_path, layers=[1]).n
    assert ours["de", "mirror en", "accuracy", "1"] == 14


@pytest.mark.parametrize("kind", ["project", "oblique"])
def test_an_eraser_of_three_classes_gives_them_one_mean(kind):
    random, labels = np.random.default_rng(0), np.repeat([0, 1, 2], [20, 30, 50])
    states = (random.normal(size=(100, 8)) + 5 * np.eye(8)[labels]) @ random.normal(size=(8, 8))
    members = np.eye(3)[labels].T
    fit = Directions.fit(members.sum(1), members @ states, states.T @ states)
    edit = fit.edit(0, kind, 0, None)
    erased = states + (states - edit.centre) @ edit.reads @ edit.writes
    assert np.mean(fit.read(states) == labels) > 0.95
    assert np.linalg.matrix_rank(erased - states) == 2
    np.testing.assert_allclose(members @ erased / members.sum(1)[:, None], [states.mean(0)] * 3)


@pytest.mark.parametrize(
    ("change", "settings", "message"),
    [
        (lambda pairs: pairs.drop(columns="label"), {}, "needs a label"),
        (lambda pairs: pairs.drop(columns="group"), {"intervention": "swap"}, "A swap needs"),
        (lambda pairs: pairs.assign(word=2), {}, "name no word"),
        (lambda pairs: pairs.assign(split="test"), {}, "needs training rows"),
        (lambda pairs: pairs.assign(group="one").drop(columns="split"), {}, "cannot hold any"),
        (
            lambda pairs: pairs.assign(label=pairs.good.str[0]),
            {"intervention": "steer"},
            "two classes",
        ),
    ],
)
def test_what_cannot_be_done_is_refused(tiny_bert, tmp_path, change, settings, message):
    with pytest.raises(jaxprobe.JaxprobeError, match=message):
        run(tiny_bert, change(letter_pairs()), tmp_path, **settings)


def in_new_process(devices, *arguments):
    variables = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices)}
    return subprocess.run([sys.executable, "-m", *arguments], cwd=ROOT, env=variables, check=False)


@pytest.mark.slow
def test_a_killed_run_resumes(flags, swept, tmp_path):
    flags = [*flags, f"--out={tmp_path}"]
    killed = in_new_process(8, "tests.runs.stopped", "calculating", "SIGKILL", *flags)
    assert killed.returncode == -signal.SIGKILL
    stored = {path: path.stat().st_mtime_ns for path in tmp_path.glob("calculations/*.npz")}
    assert len(stored) == len(list(swept.glob("calculations/*.npz"))) - 1
    assert command("run", *flags) == 0
    assert stored == {path: path.stat().st_mtime_ns for path in stored}
    for name in ("results.csv", "margins.csv"):
        assert (tmp_path / name).read_bytes() == (swept / name).read_bytes()


@pytest.mark.slow
def test_one_device_agrees_with_eight(flags, swept, tmp_path):
    assert in_new_process(1, "jaxprobe", "run", *flags, f"--out={tmp_path}").returncode == 0
    pd.testing.assert_frame_equal(*map(jaxprobe.read_results, (tmp_path, swept)), atol=1e-5)
