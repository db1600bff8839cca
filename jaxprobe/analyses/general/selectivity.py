"""`selectivity`: accuracy, minus the accuracy on a control task (Hewitt & Liang 2019).

The control task gives each word type one random label, drawn from the real labels' distribution.
Only memorising word types can solve it, so a probe that does well on it is too powerful to show
what the vectors know.
"""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxprobe.analyses.base import Analysis, Findings, Study, Trial
from jaxprobe.analyses.statistics.intervals import difference_interval
from jaxprobe.analyses.statistics.scoring import main_score, units_of
from jaxprobe.probes.job import Outcome
from jaxprobe.results import scores as arrange
from jaxprobe.results.collection import Collection
from jaxprobe.results.views import View
from jaxprobe.system.hashing import text_digest
from jaxprobe.tasks.labelled import LabelledTask
from jaxprobe.tasks.task import Split


def plan(study: Study[LabelledTask]) -> Iterator[Trial[LabelledTask]]:
    for task in study.tasks:
        if task.suite != "word":
            study.note(f"selectivity skips {task.name}: it is for word tasks.")
        elif task.trainable:
            controls = [control_task(task, seed) for seed in range(study.config.seeds)]
            for trial in study.trials("selectivity", task):
                control = controls[trial.jobs[0].seed]
                jobs = [
                    dataclasses.replace(
                        job, train=train, validation=validation, test=test, checked=False
                    )
                    for job, (train, validation, test, _) in zip(
                        trial.jobs, control.folds, strict=True
                    )
                ]
                score = functools.partial(_score, control)
                yield trial._replace(jobs=[*trial.jobs, *jobs], score=score)


def control_task(task: LabelledTask, seed: int) -> LabelledTask:
    real = np.sort(task.folds[0].train.labels)
    draws = [int.from_bytes(text_digest(str(seed), word.word)[:4]) for word in task.items.sentences]
    labels = real[np.array(draws) % len(real)]

    def relabelled(split: Split) -> Split:
        return Split(split.rows, labels[split.rows])

    folds = [fold.changed(relabelled) for fold in task.folds]
    return dataclasses.replace(task, given_folds=folds)


def _score(control: LabelledTask, trial: Trial[Any], outcomes: Sequence[Outcome]) -> Findings:
    """Both tasks have the same test items, so their difference is a paired one."""
    folds, key = len(control.folds), trial.key
    real = trial.answers(outcomes[:folds])
    memorised = trial._replace(task=control).answers(outcomes[folds:])
    yield from (real, memorised._replace(key=key.under("control")))
    ours, theirs = main_score(real), main_score(memorised)
    yield from (ours, theirs._replace(metric="control_accuracy"))
    is_new = ~trial.task.overlap
    hits = [(own.predictions == own.task.scored.labels)[is_new] for own in (real, memorised)]
    bounds = difference_interval(hits[0].astype(float) - hits[1], units_of(trial.task, is_new))
    yield key.scored("selectivity", ours.value - theirs.value, is_new.sum()).within(bounds)


def show(runs: Collection) -> Iterator[View]:
    yield from arrange.task_tables(runs, "selectivity", "word tasks", "selectivity", is_main=True)
    yield from arrange.task_tables(runs, "selectivity", "word tasks", "control_accuracy")
    scores = arrange.select(runs.results, analysis="selectivity", metric="selectivity")
    subject = "Accuracy minus the control task's,"
    yield from arrange.task_figures(
        runs, "word selectivity", subject, scores, "Selectivity", is_main=True
    )


ANALYSIS = Analysis(
    plan=plan,
    show=show,
    method="Selectivity is accuracy minus that on a control task (Hewitt & Liang 2019).",
    takes=LabelledTask,
    objectives=("classes",),
)
