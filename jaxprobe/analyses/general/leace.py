"""Probes on vectors from which LEACE has erased a concept (Belrose et al. 2023).

`leace` erases each task's own labels. `erase` erases the concept that the config's `erase` names,
which is `language` or another task, and so asks whether a task can do without it.
"""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any, cast

import numpy as np
import pandas as pd

from jaxprobe.analyses.base import Analysis, Study, Trial
from jaxprobe.analyses.statistics.scoring import main_score
from jaxprobe.config.settings import Settings
from jaxprobe.encoders.base import Readout
from jaxprobe.errors import JaxprobeError, unknown
from jaxprobe.probes.erasing import ErasedVectors
from jaxprobe.probes.job import Outcome
from jaxprobe.results import scores as arrange
from jaxprobe.results.collection import Collection
from jaxprobe.results.tables import Row
from jaxprobe.results.views import View
from jaxprobe.tasks.labelled import LabelledTask
from jaxprobe.tasks.sources.base import Headline
from jaxprobe.tasks.task import Split
from jaxprobe.vectors.encoding import ByReadout


class Keys(Settings, frozen=True):
    erase: str = "language"

    fixed_keys = ("erase", "tasks", "languages")


def plan_leace(study: Study[Any]) -> Iterator[Trial[Any]]:
    # Heads and seeds share a fold's eraser.
    erased = functools.cache(ErasedVectors)
    for task in study.tasks:
        for trial in study.trials("leace", task):
            erasers = [erased(*job.vectors, job.train, job.classes) for job in trial.jobs]
            jobs = [
                dataclasses.replace(job, vectors=(vectors,))
                for job, vectors in zip(trial.jobs, erasers, strict=True)
            ]
            yield trial._replace(jobs=jobs, is_loadable=True, erasers=erasers)
            yield trial._replace(score=_score_before, suffix="_before")


def plan_erase(study: Study[LabelledTask]) -> Iterator[Trial[LabelledTask]]:
    concept = Keys.of(study.config).erase
    labelled, classes = _concept(study, concept)
    texts = pd.Series([study.items.sentences[row].text for row in labelled.rows], dtype=object)

    @functools.cache
    def erased(kept: bytes) -> Study[LabelledTask]:
        places = np.frombuffer(kept, bool)
        fitted_on = Split(labelled.rows[places], labelled.labels[places])
        if not len(fitted_on):
            raise JaxprobeError(
                f"Every training sentence of {concept} is another task's test sentence."
            )
        vectors = ByReadout(lambda key: ErasedVectors(study.vectors[key], fitted_on, classes))
        return dataclasses.replace(study, vectors=vectors, selections={})

    for task in (task for task in study.tasks if task.name != concept):
        # An eraser never sees the sentences that its probe is tested on.
        tested = ({task.items.sentences[row].text for row in fold.test.rows} for fold in task.folds)
        by_fold = [erased((~texts.isin(own)).to_numpy().tobytes()) for own in tested]
        for trial in study.trials("erase", task):
            readout = Readout.parse(trial.key.layer, trial.key.pooling, trial.key.site)
            jobs = [
                dataclasses.replace(job, vectors=(own.vectors_of(task)[readout],))
                for job, own in zip(trial.jobs, by_fold, strict=True)
            ]
            erasers = [cast(ErasedVectors, own.vectors[readout]) for own in by_fold]
            yield trial._replace(jobs=jobs, is_loadable=task.partners is None, erasers=erasers)
            yield trial._replace(score=_score_before, suffix="_before")


def _concept(study: Study[LabelledTask], concept: str) -> tuple[Split, int]:
    """Training rows of the study's items, labelled by the concept; and its number of classes."""
    known = [task for task in study.tasks if task.trainable and not task.partners]
    tasks = [
        task
        for task in known
        if concept == "language" or (task.name == concept and task.objective != "distances")
    ]
    if not tasks:
        raise unknown(
            "concept to erase", concept, dict.fromkeys(["language", *(task.name for task in known)])
        )
    rows, values = [], []
    for task in tasks:
        train = task.folds[0].train
        rows.append(study.rows_of(task.items)[train.rows])
        values.append(
            np.full(len(train), task.language)
            if concept == "language"
            else task.values_of(train.labels)
        )
    labels = np.concatenate(values)
    if labels.dtype.kind == "f":
        return Split(np.concatenate(rows), labels), 1
    classes, numbers = np.unique(labels, return_inverse=True)
    if len(classes) < 2:
        raise JaxprobeError("Erasing language needs training rows in two or more languages.")
    return Split(np.concatenate(rows), numbers), len(classes)


def _score_before(trial: Trial[Any], outcomes: Sequence[Outcome]) -> Iterator[Row]:
    row = main_score(trial.answers(outcomes))
    yield row._replace(metric=f"{row.metric}_before", low=None, high=None)


def _show(analysis: str, runs: Collection) -> Iterator[View]:
    found = runs.results.metric[runs.results.analysis == analysis].unique()
    for metric in ("accuracy", "balanced_accuracy", "r2", "uuas"):
        if f"{metric}_before" in found:
            for headline, after in arrange.analysis_scores(runs, analysis, metric):
                yield from _before_and_after(analysis, runs, headline, after)
    yield from arrange.task_tables(runs, analysis, "erased vectors")


def _before_and_after(
    analysis: str, runs: Collection, headline: Headline, after: pd.DataFrame
) -> Iterator[View]:
    metric, up = headline.metric, arrange.metric_name(headline.metric)
    subject = f"{up} before and after erasing {_erased(analysis, runs)}"
    tasks = after[["suite", "task", "language", "condition"]].drop_duplicates()
    before = arrange.select(runs.results, analysis=analysis, metric=f"{metric}_before").merge(tasks)
    lines = [
        before.assign(series=before.series + ", before"),
        after.assign(series=after.series + ", after"),
    ]
    scores = arrange.with_baselines(runs, pd.concat(lines, ignore_index=True))
    yield from arrange.task_figures(runs, headline.name, f"{subject},", scores, up, is_main=True)
    # The table is of the layer that held most before erasing.
    scores = pd.concat([before, after.assign(metric=f"{metric}_after")], ignore_index=True)
    headline = headline._replace(metric=f"{metric}_before")
    yield from arrange.answer_tables(runs, headline, subject, scores)


def _erased(analysis: str, runs: Collection) -> str:
    if analysis == "leace":
        return "the task's own labels"
    setups = (setup for _, setup in runs.setups if setup.source.task_type is LabelledTask)
    return " or ".join(dict.fromkeys(Keys.of(setup.config).erase for setup in setups))


LEACE = Analysis(
    plan=plan_leace,
    show=functools.partial(_show, "leace"),
    method="Labels were erased with LEACE (Belrose et al. 2023).",
    objectives=("classes", "numbers"),
)
ERASE = Analysis(
    plan=plan_erase,
    show=functools.partial(_show, "erase"),
    method=lambda config: f"We erased {Keys.of(config).erase} with LEACE (Belrose et al. 2023).",
    takes=LabelledTask,
    # The eraser is fitted on the tasks and languages of the run.
    settings=Keys,
)
