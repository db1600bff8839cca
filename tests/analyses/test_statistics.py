import dataclasses

import numpy as np
import pytest
import scipy.stats
import sklearn.metrics

from jaxprobe.analyses.general.compare import benjamini_hochberg, matching_probes
from jaxprobe.analyses.statistics import intervals, units
from jaxprobe.analyses.statistics.intervals import share_interval, sign_flip_test
from jaxprobe.analyses.statistics.scoring import score_answers
from jaxprobe.analyses.statistics.units import Units
from jaxprobe.data.sentence import Sentence
from jaxprobe.probes.metrics import macro_f1, r2
from jaxprobe.results.predictions import Answers
from jaxprobe.results.tables import Row
from jaxprobe.tasks.items import Items
from jaxprobe.tasks.labelled import LabelledTask
from jaxprobe.tasks.task import Fold, Split
from tests.analyses import calibration
from tests.support import SHARED, needs_shared


@pytest.mark.parametrize(("right", "total"), [(0, 7), (7, 7), (5, 7), (1, 2), (190, 250)])
def test_the_interval_for_independent_items_is_wilsons(right, total):
    expected = tuple(scipy.stats.binomtest(right, total).proportion_ci(method="wilson"))
    assert share_interval(right / total, total) == pytest.approx(expected, abs=1e-12)
    items = np.arange(total)
    assert intervals.accuracy_interval(items < right, Units(items)) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("world", "size", "runs"),
    [
        ("Accuracy, folds of noise", 100, 700),
        ("No difference, folds of noise", 100, 700),
        ("Accuracy, words", 150, 400),
        ("Accuracy, groups", 30, 400),
        ("Macro-F1, words", 100, 400),
        ("AUROC, groups", 30, 400),
        ("R², groups", 30, 400),
        ("Spearman, sentences", 100, 400),
        ("A lead, words", 150, 400),
        ("A mean, groups", 30, 400),
    ],
)
def test_intervals_cover_the_truth_and_are_no_wider_than_they_need_be(world, size, runs):
    coverage, width, rejected = calibration.measure(world, size, runs)
    leeway = 2 * np.sqrt(0.05 * 0.95 / runs)  # two standard errors of the simulation
    assert 0.93 - leeway <= coverage <= 0.98 + leeway
    assert 0.85 < width < 1.3
    assert rejected is None or rejected <= 0.05 + leeway


def test_the_calibration_notices_folds_that_are_taken_for_independent(monkeypatch):
    monkeypatch.setattr(units, "_CROSS_VALIDATED", 1)
    assert calibration.measure("Accuracy, folds of noise", 100, 700)[0] < 0.91


@needs_shared
def test_on_a_real_treebank_intervals_are_as_wide_as_resampling_sentences_gives():
    (path,) = (SHARED / "ud").rglob("fi_tdt-ud-test.conllu.xz")  # three of its tags are very rare
    for coverage, width in calibration.on_treebank(path, 150, 400):
        assert coverage > 0.91  # two standard errors below 93%
        assert 0.8 < width < 1.4


def test_intervals_keep_their_width_when_units_are_few_or_all_agree():
    forty = Units(np.arange(400) // 10)
    labels = np.arange(400) % 2
    assert intervals.accuracy_interval(np.ones(400), forty) == pytest.approx(share_interval(1, 40))
    assert intervals.macro_f1_interval(labels, labels, forty, 2)[0] < 0.92
    assert intervals.macro_f1_interval(labels, labels, forty, 3)[0] < 2 / 3
    assert intervals.auroc_with_interval(labels == 1, labels, forty)[1][0] < 0.92
    assert intervals.spearman_with_interval(labels, labels, forty)[1][0] < 0.92
    assert intervals.difference_interval(np.zeros(400), forty)[1] > 0.04
    # Three groups with the very same score say little about a fourth.
    low, high = intervals.accuracy_interval(np.arange(300) % 10 > 0, Units(np.arange(300) // 100))
    assert low < 0.6 < 0.95 < high


def test_each_score_matches_its_reference_and_its_width_that_of_resampling_units():
    random = np.random.default_rng(0)
    names, spread = calibration.groups(random, 150)
    outputs = calibration.noise(random, names, spread).round(1)  # with ties
    labels = (outputs + calibration.noise(random, names, spread)).round()
    classes = [np.digitize(values, [-1.1, 0.4]) for values in (labels, outputs)]
    own, members = Units(names), [np.flatnonzero(names == name) for name in range(150)]
    draws = [
        np.concatenate([members[n] for n in random.integers(150, size=150)]) for _ in range(300)
    ]
    cases = [
        (
            lambda rows: sklearn.metrics.roc_auc_score(labels[rows] > 0, outputs[rows]),
            intervals.auroc_with_interval(labels > 0, outputs, own),
        ),
        (
            lambda rows: scipy.stats.spearmanr(labels[rows], outputs[rows]).statistic,
            intervals.spearman_with_interval(labels, outputs, own),
        ),
        (
            lambda rows: macro_f1(classes[0][rows], classes[1][rows]),
            (macro_f1(*classes), intervals.macro_f1_interval(*classes, own, 3)),
        ),
        (
            lambda rows: r2(labels[rows], outputs[rows]),
            (r2(labels, outputs), intervals.r2_interval(labels, outputs, own)),
        ),
    ]
    for reference, (value, (low, high)) in cases:
        assert value == pytest.approx(reference(slice(None)), abs=1e-12)
        # 300 resamples give a deviation to about 4%, and Student's allowance adds up to 10%.
        assert 0.88 < (high - low) / (3.92 * np.std(list(map(reference, draws)))) < 1.25


def task_of(sentences, tests, train=()):
    labels = np.arange(len(sentences)) % 2
    train, *tests = (Split(rows, labels[list(rows)]) for rows in (train, *tests))
    return LabelledTask(
        suite="sentence",
        name="t",
        items=Items(sentences, np.zeros(len(sentences), bool)),
        classes=np.array(["a", "b"]),
        given_folds=[Fold(train, train, test) for test in tests],
        groups=np.full(len(sentences), "", object),
    )


def rows_of(task, is_right):
    predictions = np.where(is_right, task.scored.labels, 1 - task.scored.labels)
    answers = Answers(Row.of(task, "probe", "e"), task, predictions, predictions - 0.5)
    return {row.metric: row for row in score_answers(answers)}


def test_a_tasks_rows_know_of_its_folds_its_sentences_and_its_repeats():
    def width(task, is_right):
        row = rows_of(task, is_right)["accuracy"]
        return row.high - row.low

    is_right = np.random.default_rng(0).random(1500) < 0.8
    texts = [Sentence(f"text {number}") for number in range(1500)]
    plain = width(task := task_of(texts, [range(1500)]), is_right)
    assert "too_small" not in rows_of(task, is_right)
    assert 1.2 < width(task_of(texts, np.arange(1500).reshape(10, -1)), is_right) / plain < 1.3
    words = [Sentence(f"{n // 10} abcdefghij", "", (4 + n % 10, 5 + n % 10)) for n in range(1500)]
    assert 1 <= width(task_of(words, [range(1500)]), is_right) / plain < 1.2
    repeats = rows_of(task_of(texts[:20], [np.arange(600) % 20]), np.arange(600) % 20 < 12)
    assert (repeats["accuracy"].low, repeats["accuracy"].high) == pytest.approx(
        share_interval(0.6, 20)
    )
    assert repeats["too_small"].n == 20


def test_items_that_training_has_and_words_that_share_a_piece_are_scored_apart():
    task = task_of([Sentence(f"text {number}") for number in range(60)], [range(10, 60)], range(20))
    rows = rows_of(task, np.arange(50) < 20)  # the ten that it trained on, and ten more
    assert (rows["accuracy_with_overlap"].value, rows["accuracy_with_overlap"].n) == (0.4, 50)
    for metric in ("accuracy", "macro_f1", "auroc"):
        assert (rows[metric].value, rows[metric].n) == (0.25, 40)
    task = dataclasses.replace(task, shared_words=np.arange(60) < 32)
    rows = rows_of(task, np.arange(50) < 20)
    assert (rows["accuracy_shared_words"].value, rows["accuracy_shared_words"].n) == (10 / 12, 12)
    assert (rows["accuracy_other_words"].value, rows["accuracy_other_words"].n) == (0, 28)


@pytest.mark.parametrize(
    "differences",
    [[1, 1, 1, -1, 0, 1, 1, 1], [0.9, 0.2, -0.1, 0.4, 0.05, 0.7, -0.3], [0.5, -0.5, 0.25]],
)
def test_the_sign_flip_test_matches_scipy(differences):
    expected = scipy.stats.permutation_test([differences], np.mean, permutation_type="samples")
    assert sign_flip_test(np.array(differences)) == pytest.approx(expected.pvalue)


def test_q_values_match_scipy():
    p_values = np.random.default_rng(0).random(30).round(2) ** 3
    expected = scipy.stats.false_discovery_control(p_values)
    assert benjamini_hochberg(p_values) == pytest.approx(expected)


def test_which_probes_are_compared_does_not_depend_on_the_order_of_the_labels():
    depths = {"deep": 4, "shallow": 2, "other": 4}
    keys = [
        Row(
            "sentence", "t", "probe", encoder, str(layer), "max" if encoder == "other" else "mean"
        ).probe
        for encoder, depth in depths.items()
        for layer in range(depth + 1)
    ]

    def layers(first, second):
        return {(a.layer, b.layer) for a, b in matching_probes(keys, first, second, depths)}

    assert layers("deep", "shallow") == {("0", "0"), ("1", "1"), ("4", "2")}
    assert layers("shallow", "deep") == {("0", "0"), ("1", "1"), ("2", "4")}
    assert len(layers("deep", "other")) == 5  # they share no pooling, and are still compared
