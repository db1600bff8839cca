"""Two analyses that narrow the paired tasks.

`questions` trains and tests the three tasks about questions on questions alone. `unseen` scores
the ordinary probes on the three test languages that XLM never saw.
"""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxprobe.analyses.base import Analysis, Study, Trial
from jaxprobe.analyses.general import baselines
from jaxprobe.results import scores as arrange
from jaxprobe.results.collection import Collection
from jaxprobe.results.views import View
from jaxprobe.tasks.paired import PairedTask, paired_task

UNSEEN_LANGUAGES = ("uk", "pl", "mr")
QUESTION_FEATURES = ("92A", "93A", "116A")
_QUESTION_MARK = re.compile(
    "[?\u00bf\u037e\u055e\u061f\u1367\u1945\u203d\u2047-\u2049\u2cfa\u2cfb\u2e18\u2e2e\u2e54"
    "\ua60f\ua6f7\ufe16\ufe56\uff1f\U00011143\U0001e95f]"
    # Greek's question mark is nearly always typed as a semicolon.
    "|[\u0370-\u03ff\u1f00-\u1fff][^a-zA-Z]*;"
)


def is_question(text: str) -> bool:
    """Whether the text has a question mark, of any script, anywhere."""
    return bool(_QUESTION_MARK.search(text))


def _on_questions(tasks: Sequence[Any]) -> list[PairedTask]:
    items = tasks[0].items
    questions = np.array([is_question(sentence.text) for sentence in items.sentences])
    return [
        paired_task(task.feature, items, only=questions)
        for task in tasks
        if task.name in QUESTION_FEATURES
    ]


def _plan_questions(study: Study[PairedTask]) -> Iterator[Trial[PairedTask]]:
    for task in _on_questions(study.tasks):
        asked = {*np.unique(study.items.languages[task.folds[0].train.rows]), *task.test_places}
        absent = [code for pair in task.feature.pairs for code in pair if code not in asked]
        if absent and task.trainable:
            study.note(f"{task.name} has no questions in {', '.join(absent)}.")
        yield from study.trials("questions", task, is_loadable=True)
    if study.is_first:
        asked_tasks = _on_questions(study.experiment.tasks)
        yield from baselines.plan_beside("questions", study.experiment, asked_tasks)


def _on_unseen(tasks: Sequence[Any]) -> list[PairedTask]:
    return [
        paired_task(task.feature, task.items, scored_languages=unseen)
        for task in tasks
        if (unseen := [code for code in task.scored_languages if code in UNSEEN_LANGUAGES])
    ]


def _plan_unseen(study: Study[PairedTask]) -> Iterator[Trial[PairedTask]]:
    for task in _on_unseen(study.tasks):
        yield from study.trials("unseen", task)
    if study.is_first:
        unseen_tasks = _on_unseen(study.experiment.tasks)
        yield from baselines.plan_beside("unseen", study.experiment, unseen_tasks)


def _show_unseen(runs: Collection) -> Iterator[View]:
    subject = "Ukrainian, Polish and Marathi alone"
    yield from arrange.task_views(runs, "unseen", subject, "macro_f1")
    yield from arrange.task_tables(runs, "unseen", subject, "accuracy")


QUESTIONS = Analysis(
    plan=_plan_questions,
    show=lambda runs: arrange.task_views(runs, "questions", "questions alone"),
    takes=PairedTask,
)
UNSEEN = Analysis(plan=_plan_unseen, show=_show_unseen, takes=PairedTask)
