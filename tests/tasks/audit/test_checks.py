import random

import numpy as np
import pytest
from sklearn.metrics import balanced_accuracy_score
from sklearn.model_selection import cross_val_predict
from sklearn.naive_bayes import CategoricalNB

from jaxprobe.building.audit import _lookup_score, audit_task
from jaxprobe.data.task_files.examples import Example, TaskData

WORDS = [f"word{number}" for number in range(30)]


def sound_task(labels="ab", per_class=50, seed=0):
    rng, data = random.Random(seed), TaskData()
    for split, share in ("train", 10), ("validation", 1), ("test", 1):
        for label in labels * per_class * share:
            words = [rng.choice(["The", "the"]), *rng.choices(WORDS, k=rng.randint(6, 20))]
            data.add(split, " ".join([*words, rng.choice(".!")]), label)
    return data


def faults(data, task="Mine", allowed=()):
    return {one.check: one.message for one in audit_task(task, data, allowed) if one.is_fault}


def edited(edit):
    """A sound task with `edit` made to half the sentences of one class."""
    data = sound_task()
    for examples in data.splits.values():
        examples[::4] = [Example(edit(text), label) for text, label, *_ in examples[::4]]
    return data


@pytest.mark.parametrize(
    ("labels", "per_class"), [("ab", 1), ("ab", 5), ("ab", 50), ("abcdefgh", 2)]
)
def test_sound_tasks_pass_however_small(labels, per_class):
    assert [faults(sound_task(labels, per_class, seed)) for seed in range(10)] == [{}] * 10


def test_one_leaked_sentence_is_found_despite_its_spacing():
    data = sound_task()
    data.splits["test"][0] = Example(data.splits["train"][0].text.replace(" ", "  "), "a")
    assert list(faults(data)) == ["overlap"]
    assert faults(data)["overlap"].startswith("1 of 100 lines (1.0%) in test also in train")


def test_a_copied_split_is_named():
    data = sound_task()
    data.splits["test"] = data.splits["validation"]
    assert faults(data) == {"overlap": "validation and test hold the same sentences."}


@pytest.mark.parametrize(
    ("label", "expected"), [("a", {"repeats"}), ("b", {"repeats", "conflict"})]
)
def test_a_repeated_sentence_is_found(label, expected):
    data = sound_task()
    data.add("train", data.splits["train"][0].text, label)
    assert set(faults(data)) == expected


@pytest.mark.parametrize(
    ("removed", "expected"), [(4, []), (5, ["imbalance"]), (50, ["missing_class"])]
)
def test_unequal_classes_are_found(removed, expected):
    data = sound_task()
    del data.splits["test"][: 2 * removed : 2]
    assert list(faults(data)) == expected
    assert faults(data, allowed=expected) == {}


def test_a_class_that_no_split_has_is_missed_too():
    assert list(faults(sound_task("a"))) == ["missing_class"]
    assert "needs 6 classes" in faults(sound_task("01234"), "SentLen")["missing_class"]


def test_only_a_missing_test_split_is_a_fault():
    for split, expected in ("train", []), ("test", ["missing_split"]):
        data = sound_task()
        data.splits[split].clear()
        assert list(faults(data)) == expected
        assert audit_task("Mine", data)[0].check == "missing_split"


@pytest.mark.parametrize(
    ("check", "edit"),
    [
        ("length", lambda text: text[:4] + "word1 " * 9 + text[4:]),
        ("casing", str.lower),
        ("casing", lambda text: text.replace("word", "Name", 1)),
        ("punctuation", lambda text: text[:-1] + "?"),
    ],
)
def test_shortcuts_are_found(check, edit):
    assert list(faults(edited(edit))) == [check]


def test_a_name_in_lower_case_is_found_among_other_capitals():
    data = sound_task()
    for examples in data.splits.values():
        examples[:] = [
            Example(f"{text[:4]}Rome {'Paris' if i % 12 else 'paris'} {text[4:]}", label)
            for i, (text, label, *_) in enumerate(examples)
        ]
    assert "unusual case" in faults(data)["casing"]


def test_length_may_predict_only_the_length_task():
    data = sound_task()
    data.unsplit = [Example(text, str(text.count(" ") // 3)) for text, *_ in data.splits["train"]]
    data.splits["train"].clear(), data.splits["validation"].clear(), data.splits["test"].clear()
    assert "length" in faults(data) and "length" not in faults(data, "SentLen")


def test_the_lookup_scores_like_naive_bayes():
    rng = np.random.default_rng(0)
    labels = rng.choice(3, 6000, p=[0.7, 0.2, 0.1])
    values = labels * 2 + rng.integers(5, size=6000) + rng.integers(3, size=6000)
    guesses = cross_val_predict(CategoricalNB(fit_prior=False), values[:, None], labels)
    # The folds differ, which changes the guess for values on the border of two classes.
    assert _lookup_score(values, labels) == pytest.approx(
        balanced_accuracy_score(labels, guesses), abs=0.02
    )


@pytest.mark.parametrize(
    "copy", ["IT’S A CAFÉ.", "It 's a cafe\u0301 .", "It's a\u00a0ca\u00adfé."]
)
def test_overlap_is_what_a_reader_calls_the_same_text(copy):
    data = sound_task()
    data.splits["train"][0], data.splits["test"][0] = (
        Example("It's a café.", "a"),
        Example(copy, "a"),
    )
    assert list(faults(data)) == ["overlap"]
    data.splits["test"][0] = Example("It's a cafe.", "a")
    assert faults(data) == {}


def test_the_words_of_one_sentence_are_neither_repeats_nor_conflicts():
    words = [Example("a b", "x", (0, 1)), Example("a b", "y", (2, 3))]
    assert faults(TaskData(unsplit=words)) == {}
    assert "conflict" in faults(TaskData(unsplit=[*words, Example("a b", "y", (0, 1))]))
