"""The analyses that change which sentences are trained or tested on."""

import sys
import unicodedata

import numpy as np
import pytest

from jaxprobe.analyses.typology import partner_swap
from jaxprobe.analyses.typology.subsets import is_question
from jaxprobe.results.tables import Row
from tests.analyses.planted import (
    PAIR_NUMBER,
    SAMPLE,
    analyse,
    directions,
    study_of,
    value_signal,
    values,
)

ASKS = np.array([sentence.text.endswith("?") for sentence in SAMPLE.sentences])[:, None]


def test_every_question_mark_in_unicode_is_known():
    named = (chr(code) for code in range(sys.maxunicode))
    marks = [
        mark
        for mark in named
        if unicodedata.category(mark) == "Po" and "QUESTION" in unicodedata.name(mark, "")
    ]
    assert len(marks) > 15
    assert [mark for mark in marks if not is_question(f"text{mark}")] == []


def test_questions_and_statements():
    assert all(map(is_question, ["¿Vienes", "«Tu viens ?»", "Πού είσαι;", "Ո՞վ է։"]))
    assert not any(map(is_question, ["Hace frío.", "One; two.", "¡Ven!", "वह आया।"]))


def test_questions_see_only_questions():
    signal = value_signal("93A")
    in_questions, in_statements = (
        values(analyse("questions", study_of("93A", [signal * where])), "macro_f1", "task").item()
        for where in (ASKS, ~ASKS)
    )
    assert in_questions > 0.99
    assert in_statements < 0.6


def test_questions_leave_other_tasks_alone_and_say_when_there_are_none():
    assert analyse("questions", study_of("81A", [0])) == []
    study = study_of("93A", [0], SAMPLE.without(ASKS[:, 0]))
    assert analyse("questions", study) == []
    assert "questions skips 93A" in study.experiment.notices[0]
    no_polish = SAMPLE.without(ASKS[:, 0] & (SAMPLE.languages == "pl"))
    study = study_of("93A", [0], no_polish)
    assert analyse("questions", study)
    assert study.experiment.notices == ["93A has no questions in pl."]


def test_unseen_scores_only_the_three_languages():
    unseen = np.isin(SAMPLE.languages, ["uk", "pl", "mr"])[:, None]
    signal = value_signal("81A")
    rows = analyse("unseen", study_of("81A", [signal, signal * ~unseen, 0]))
    assert set(values(rows, "accuracy", "language").index) == {"all", "uk", "pl", "mr"}
    scores = values(rows, "macro_f1", "layer")
    assert scores["0"] > 0.99
    assert scores[["1", "2"]].max() < 0.6


def test_partner_swap_survives_a_signal_shared_by_value():
    rows = analyse("partner_swap", study_of("81A", [0, value_signal("81A")]))
    assert {row.layer for row in rows} == {"1"}
    # German's value is in no test language. Without Hindi, Marathi's is in no training language.
    answerable = values(rows, "answerable", "language")
    assert answerable[answerable == 0].index.tolist() == ["mr"]
    after = values(rows, "accuracy", "language")
    assert set(after.index) == set(answerable.index) - {"mr"}
    assert after.min() > 0.99


def test_partner_swap_exposes_a_signal_shared_only_with_the_partner():
    rows = analyse("partner_swap", study_of("47A", [directions(PAIR_NUMBER)]))
    assert values(rows, "accuracy_before", "language").min() > 0.99
    assert values(rows, "accuracy", "language").mean() < 0.7


def test_partner_swap_with_nothing_planted():
    rows = analyse("partner_swap", study_of("47A", [0]))
    assert values(rows, "accuracy", "language").mean() < 0.6


def test_partner_swap_summary():
    key = Row("typology", "", "partner_swap", "e", language="fr", condition="de", seed=0)
    tasks = {"kept": (0.9, 0.8), "lost": (0.75, 0.7), "unanswerable": (1, None), "new": (0.7, 1)}
    rows = [
        key._replace(task=task).scored(metric, score, 90)
        for task, scores in tasks.items()
        for metric, score in zip(("accuracy_before", "accuracy"), scores, strict=True)
        if score
    ]
    assert [(row.task, row.metric, row.value, row.n) for row in partner_swap.over_tasks(rows)] == [
        ("all", "still_solved", pytest.approx(1 / 3), 3),
        ("all", "unanswerable", pytest.approx(1 / 3), 3),
        ("all", "still_solved_accuracy", 0.8, 1),
    ]
