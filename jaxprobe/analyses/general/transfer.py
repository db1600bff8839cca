"""`transfer`: a probe trained on one language, and tested on each of the others.

`condition` is the training language and `language` the test language. The probe is chosen on the
training language alone, and classes are matched by name. A test item is left out if it shares its
group or its text with an item that the probe trained or stopped on.
"""

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, Any

import numpy as np
import pandas as pd
from pydantic import Field

from jaxprobe.analyses.base import (
    Analysis,
    Findings,
    Study,
    Trial,
)
from jaxprobe.analyses.statistics.scoring import (
    score_answers,
)
from jaxprobe.config.settings import Settings
from jaxprobe.data.languages import select_languages
from jaxprobe.data.sentence import Sentence
from jaxprobe.errors import JaxprobeError
from jaxprobe.probes.job import Outcome
from jaxprobe.results import scores as arrange
from jaxprobe.results.collection import Collection
from jaxprobe.results.folder import RunFolder
from jaxprobe.results.predictions import Answers
from jaxprobe.results.tables import Row
from jaxprobe.results.views import (
    Figure,
    Heatmaps,
    Scale,
    Table,
    View,
)
from jaxprobe.tasks.items import Items
from jaxprobe.tasks.labelled import LabelledTask
from jaxprobe.tasks.sources.base import Experiment, listed
from jaxprobe.tasks.task import Split
from jaxprobe.vectors.matrices import CentredVectors

_MOST_LANGUAGES_DRAWN = 40


class Keys(Settings, frozen=True):
    train_languages: Annotated[tuple[str, ...], Field(min_length=1)] | None = None
    centre_languages: bool = False

    fixed_keys = ("centre_languages",)


def plan(study: Study[LabelledTask]) -> Iterator[Trial[LabelledTask]]:
    sources = _training_languages(study.experiment)
    for name in dict.fromkeys(task.name for task in study.tasks):
        tasks = [task for task in study.tasks if task.name == name]
        if len(tasks) < 2:
            study.note(f"transfer skips {name}: it has only one language.")
            continue
        joined = _joined(tasks)
        starts = np.cumsum([0, *(len(task.items) for task in tasks)])
        own_study = study
        if Keys.of(study.config).centre_languages:
            centre = functools.partial(CentredVectors, starts=starts)
            own_study = study.with_vectors(joined, centre)
        for source, start in zip(tasks, starts, strict=False):
            if source.trainable and source.language in sources:
                targets = [_target(study, source, task) for task in tasks]
                folds = [
                    fold.changed(functools.partial(_shifted, start))._replace(
                        test=_tests(targets, starts, number, len(source.classes))
                    )
                    for number, fold in enumerate(source.folds)
                ]
                task = dataclasses.replace(
                    joined,
                    language=source.language,
                    condition=source.language,
                    classes=source.classes,
                    given_folds=folds,
                )
                yield from own_study.trials("transfer", task, functools.partial(_score, targets))


def _training_languages(experiment: Experiment) -> list[str]:
    trained = [task.language for task in experiment.tasks if task.trainable]
    return select_languages(Keys.of(experiment.config).train_languages or trained, trained)


def _rows_read(experiment: Experiment, items: Items) -> np.ndarray:
    """Of a language that is not trained on, only the test items need vectors."""
    sources, read = _training_languages(experiment), set[Sentence]()
    for task in experiment.tasks:
        is_whole = task.language in sources or Keys.of(experiment.config).centre_languages
        for table in filter(None, [task.items, task.partners]):
            read.update(
                table.sentences if is_whole else (table.sentences[row] for row in task.scored.rows)
            )
    return np.flatnonzero([sentence in read for sentence in items.sentences])


def _joined(tasks: Sequence[LabelledTask]) -> LabelledTask:
    """One task's items in all its languages, so that one matrix holds them."""

    def join(tables: Iterable[Items | None]) -> Items | None:
        sentences = [sentence for table in tables if table for sentence in table.sentences]
        return Items(sentences, np.zeros(len(sentences), bool)) if sentences else None

    items, partners = join(task.items for task in tasks), join(task.partners for task in tasks)
    return dataclasses.replace(tasks[0], items=items or tasks[0].items, partners=partners)


def _target(study: Study[Any], source: LabelledTask, task: LabelledTask) -> LabelledTask:
    """`task` with a test split for each of the source's folds, in the source's class numbers."""
    names = list(dict.fromkeys([*source.classes.tolist(), *task.classes.tolist()]))
    numbers = np.array([names.index(name) for name in task.classes.tolist()], int)
    if unknown := names[len(source.classes) :]:
        if len(unknown) == len(task.classes):
            raise JaxprobeError(
                f"{task.title} has none of the labels of {source.title}, so nothing can transfer. "
                f"Spell them alike: {listed(unknown)}; and {listed(source.classes.tolist())}."
            )
        study.note(
            f"In transfer, these labels of {task.title} count as wrong under a probe from a "
            f"language that lacks them: {listed(unknown)}."
        )
    tests = [fold.test for fold in task.folds]
    if len(tests) != len(source.folds):
        whole = Split(*task.scored[1:], lengths=tests[0].lengths)
        tests = [whole, *[Split(whole.rows[:0], whole.labels[:0])] * (len(source.folds) - 1)]
    folds, left_out = [], 0
    for fold, test in zip(source.folds, tests, strict=True):
        if task is not source:
            seen = source.bundles[np.r_[fold.train.rows, fold.validation.rows]]
            is_new = ~pd.Series(task.bundles[test.rows], dtype=object).isin(seen).to_numpy()
            test, left_out = task.part_of(test, is_new), left_out + int((~is_new).sum())
        folds.append(
            fold._replace(
                test=dataclasses.replace(test, labels=numbers[test.labels]) if names else test
            )
        )
    if left_out:
        study.note(
            f"transfer leaves out test items of {task.name} that share a group or text with "
            f"training items in {source.language}. Each row's n says how many are left."
        )
    return dataclasses.replace(
        task, condition=source.language, classes=np.array(names), given_folds=folds
    )


def _shifted(start: int, split: Split) -> Split:
    return dataclasses.replace(split, rows=split.rows + start)


def _tests(targets: Sequence[LabelledTask], starts: np.ndarray, fold: int, classes: int) -> Split:
    """All the languages' test items, which one job then predicts together."""
    tests = [target.folds[fold].test for target in targets]
    rows = np.concatenate([test.rows + start for test, start in zip(tests, starts, strict=False)])
    labels = np.concatenate([test.labels for test in tests])
    if tests[0].lengths is not None:
        sizes = [len(test) for test in tests]
        lengths = np.concatenate([np.asarray(test.lengths) for test in tests])
        return Split(rows, labels + np.repeat(np.cumsum(sizes) - sizes, sizes), lengths=lengths)
    # The probe cannot name a class that it never saw. Such items are still scored, as wrong.
    return Split(rows, labels.clip(max=classes - 1) if classes else labels)


def _score(
    targets: Sequence[LabelledTask], trial: Trial[Any], outcomes: Sequence[Outcome]
) -> Findings:
    by_fold = [
        np.split(
            outcome.predictions, np.cumsum([len(target.folds[fold].test) for target in targets])
        )
        for fold, outcome in enumerate(outcomes)
    ]
    for target, predictions in zip(targets, zip(*by_fold, strict=True), strict=False):
        if len(target.scored.rows):
            yield (
                answers := Answers(
                    trial.key.about(target.language), target, target.pool(predictions)
                )
            )
            yield from score_answers(answers)


def gaps(studies: Sequence[Study[Any]], folder: RunFolder) -> Iterator[Row]:
    """How far a transferred probe falls below the test language's own, on the same items."""
    metrics = {task.metric for task in studies[0].tasks}
    rows = [row for row in folder.results.rows() if row.metric in metrics]
    kinds = (
        [("transfer", True)]
        if Keys.of(studies[0].config).centre_languages
        else [("probe", False), ("transfer", True)]
    )
    own = {
        row.probe._replace(analysis="", condition="", n=row.n): row.value
        for analysis, has_condition in kinds
        for row in rows
        if (row.analysis, row.condition) == (analysis, row.language * has_condition)
    }
    for row in rows:
        key = row.probe._replace(analysis="", condition="", n=row.n)
        if row.analysis == "transfer" and row.condition != row.language and key in own:
            yield row.probe.scored("transfer_gap", own[key] - row.value, row.n or 0)


def show(runs: Collection) -> Iterator[View]:
    rows = arrange.select(runs.results, analysis="transfer")
    for (task, metric), scores in rows[rows.metric.isin(["accuracy", "r2", "uuas"])].groupby(
        ["task", "metric"]
    ):
        name = arrange.metric_name(str(metric))
        for series, own in arrange.highest_layers(scores).groupby("series", sort=False):
            cells = arrange.pivot(own, "language", "condition").sort_index().sort_index(axis=1)
            title = f"{name} of {series} on {task}, by test language and training language"
            yield Table(
                f"transfer {task} {series}", title, arrange.with_index(cells, "Test language")
            )
            if len(cells.columns) <= _MOST_LANGUAGES_DRAWN:
                panel = arrange.panel(f"{series}: {task}", cells, own)
                caption = f"{title}. Each row is a test language."
                yield Figure(
                    f"transfer {task} {series}",
                    caption,
                    Heatmaps([panel], Scale(name), "Training language"),
                )
        abroad = scores[scores.language != scores.condition]
        subject = f"{name} on {task} in languages other than the training language,"
        yield from arrange.layer_curves(runs, f"transfer {task} by layer", subject, abroad, name)
    subject = "The test language's own probe's score minus the transferred probe's,"
    gap = rows[rows.metric == "transfer_gap"]
    yield from arrange.layer_curves(runs, "transfer gap by layer", subject, gap, "Transfer gap")


def summarise(runs: Collection) -> Iterator[Table]:
    rows = arrange.select(runs.results, analysis="transfer")
    rows = rows[rows.metric.isin(["accuracy", "r2", "uuas"]) & (rows.language != rows.condition)]
    if len(rows):
        cells = arrange.pivot(arrange.highest_layers(rows, "\n"), ["task", "condition"])
        title = "Transfer: the mean score in the other languages"
        yield Table("", title, arrange.with_index(cells, "task", "trained on"))


ANALYSIS = Analysis(
    plan=plan,
    finish=gaps,
    show=show,
    summarise=summarise,
    method=lambda config: (
        "Each language's probe was also tested on the others, with classes matched by name"
        + (
            ", after subtracting each language's mean vector."
            if Keys.of(config).centre_languages
            else "."
        )
    ),
    takes=LabelledTask,
    rows=_rows_read,
    settings=Keys,
)
