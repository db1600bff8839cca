"""Predictions that use no encoder. Each sees the labels of training items only."""

import functools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxprobe.analyses.base import Findings, Study, Trial
from jaxprobe.analyses.general import probe
from jaxprobe.analyses.statistics.scoring import score_answers
from jaxprobe.encoders.base import Readout
from jaxprobe.probes.job import Outcome
from jaxprobe.results.predictions import Answers
from jaxprobe.results.tables import Row
from jaxprobe.tasks.labelled import LabelledTask
from jaxprobe.tasks.numbering import numbered
from jaxprobe.tasks.paired import PairedTask
from jaxprobe.tasks.sources.base import Experiment
from jaxprobe.tasks.task import Task
from jaxprobe.tasks.trees import TreeTask
from jaxprobe.vectors.ngrams import NgramVectors

CHAR_NGRAMS = "char_ngrams"
# These share the results' `encoder` column, so no encoder may take one as its label.
BASELINE_NAMES = (
    "majority",
    "nearest_relative",
    CHAR_NGRAMS,
    "script",
    "word_type",
    "chain",
    "mean_value",
)

_ngram_vectors = weakref.WeakKeyDictionary[Experiment, NgramVectors]()


def plan(experiment: Experiment) -> Iterator[Trial[Any]]:
    """Each baseline on the experiment's own tasks."""
    tasks = [task for task in experiment.tasks if task.trainable]
    if experiment.config.char_ngrams:
        served = [task for task in tasks if task.objective != "distances"]
        yield from map(_without_layer, probe.plan(ngram_study(experiment, served)))
    for task in tasks:
        yield Trial(Row.of(task, "probe", ""), task, (), _score_lookups)


def plan_beside(
    analysis: str, experiment: Experiment, tasks: Sequence[Task]
) -> Iterator[Trial[Any]]:
    """Each baseline on an analysis's own versions of the tasks."""
    for task in (task for task in tasks if task.trainable):
        if experiment.config.char_ngrams:
            yield from map(_without_layer, ngram_study(experiment).trials(analysis, task))
        yield Trial(Row.of(task, analysis, ""), task, (), _score_lookups)


def first_token_marks(study: Study[Any]) -> Iterator[Trial[Any]]:
    """A word's first piece has seen what comes before it, but a sentence's has seen nothing."""
    if not (study.model and study.model.causal):
        return
    for site in dict.fromkeys(key.site for key in study.readouts if key.pooling == "first"):
        for task in (task for task in study.tasks if task.suite != "word"):
            study.note(
                f"{study.encoder} reads left to right, so its scores under `first` pooling mean "
                "nothing. Use --pooling=last, weighted or mean."
            )
            key = Row.of(task, "probe", study.encoder)._replace(pooling="first", site=site)
            yield Trial(key, task, (), lambda trial, _: [trial.key.scored("meaningless", True, 1)])


def _without_layer(trial: Trial[Any]) -> Trial[Any]:
    return trial._replace(key=trial.key._replace(layer="", pooling=""), is_loadable=False)


def ngram_study(experiment: Experiment, tasks: Sequence[Task] | None = None) -> Study[Any]:
    """Character n-grams in the place of an encoder with one layer."""
    readout, items = Readout(0, "mean"), experiment.items
    if experiment not in _ngram_vectors:  # so that all its jobs share one matrix
        texts = [
            f"{own.text}\n{own.text2}" if own.text2 is not None and not own.span else own.word
            for own in items.sentences
        ]
        _ngram_vectors[experiment] = NgramVectors(texts)
    tasks = experiment.tasks if tasks is None else tasks
    vectors = {readout: _ngram_vectors[experiment]}
    return Study(experiment, CHAR_NGRAMS, 0, items, tasks, [readout], vectors)


def _score_lookups(trial: Trial[Any], _: Sequence[Outcome]) -> Findings:
    for name, predictions in lookups(trial.task).items():
        yield (answers := Answers(trial.key._replace(encoder=name), trial.task, predictions))
        yield from score_answers(answers)


@functools.singledispatch
def lookups(task: Task) -> dict[str, np.ndarray]:
    """The predictions of each baseline that trains nothing.

    `majority` is the most frequent training label. A tie goes to the lowest.
    """
    modes = [
        np.full(len(test), np.bincount(train.labels).argmax()) for train, _, test, _ in task.folds
    ]
    return {"majority": task.pool(modes)}


@lookups.register
def _labelled_lookups(task: LabelledTask) -> dict[str, np.ndarray]:
    """`word_type` is the word's most frequent training label, or for a new word the majority."""
    if task.objective == "numbers":
        means = [np.full(len(test), train.labels.mean()) for train, _, test, _ in task.folds]
        return {"mean_value": task.pool(means)}
    found = lookups.dispatch(Task)(task)
    if task.suite == "word":
        types = numbered([sentence.word for sentence in task.items.sentences])
        by_fold = []
        for train, _, test, _ in task.folds:
            # The share of each label overall breaks ties, and decides for words never seen.
            shares = np.bincount(train.labels, minlength=len(task.classes)) / (len(train) + 1)
            counts = np.tile(shares, (types.max() + 1, 1))
            np.add.at(counts, (types[train.rows], train.labels), 1)
            by_fold.append(counts.argmax(1)[types[test.rows]])
        found["word_type"] = task.pool(by_fold)
    return found


@lookups.register
def _tree_lookups(task: TreeTask) -> dict[str, np.ndarray]:
    """`chain` links each word to the next."""
    return {"chain": task.answers_from(lambda places: abs(places[:, :, None] - places[:, None, :]))}


@lookups.register
def _paired_lookups(task: PairedTask) -> dict[str, np.ndarray]:
    """A test language's nearest relative is its partner."""
    copied = np.empty(len(task.scored.rows), int)
    for partner, language in task.feature.pairs:
        if language in task.test_places:
            value = task.feature.values[partner]
            copied[task.test_places[language]] = task.classes.tolist().index(value)
    return lookups.dispatch(Task)(task) | {"nearest_relative": copied}
