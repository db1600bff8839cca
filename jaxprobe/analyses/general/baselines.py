"""Predictions that use no encoder. Each sees the labels of training items only."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool, Int

from jaxprobe.analyses.base import Findings, Study, Trial
from jaxprobe.analyses.statistics.scoring import score_answers
from jaxprobe.encoders.base import Readout
from jaxprobe.probes.job import Outcome
from jaxprobe.results.predictions import Answers
from jaxprobe.results.tables import Row
from jaxprobe.tasks.held_out.atlas import Atlas
from jaxprobe.tasks.held_out.features import HeldOutFeature, Level
from jaxprobe.tasks.held_out.task import HeldOutTask
from jaxprobe.tasks.labelled import LabelledTask
from jaxprobe.tasks.numbering import numbered
from jaxprobe.tasks.paired import PairedTask
from jaxprobe.tasks.sources.base import Experiment
from jaxprobe.tasks.task import Task
from jaxprobe.tasks.trees import TreeTask
from jaxprobe.vectors.matrices import NgramVectors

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

Groups = Int[np.ndarray, "language"]
Votes = Int[np.ndarray, "voter"]


def plan(experiment: Experiment, tasks: Sequence[tuple[str, Task]]) -> Iterator[Trial[Any]]:
    """Each baseline on each task, under the name of the analysis that the task is for."""
    if experiment.config.char_ngrams:
        study = ngram_study(experiment)
        for analysis, task in tasks:
            is_served = not task.has_joint_ridge and task.objective != "distances"
            for trial in study.trials(analysis, task) if is_served else ():
                yield trial._replace(key=trial.key._replace(layer="", pooling=""))
    for analysis, task in tasks:
        yield Trial(Row.of(task, analysis, ""), task, (), _score_lookups)


def ngram_study(experiment: Experiment) -> Study[Any]:
    """Character n-grams in the place of an encoder with one layer."""
    readout, items = Readout(0, "mean"), experiment.items
    vectors = {readout: NgramVectors([sentence.word for sentence in items.sentences])}
    return Study(experiment, CHAR_NGRAMS, 0, items, experiment.tasks, [readout], vectors)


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


@lookups.register
def _held_out_lookups(task: HeldOutTask) -> dict[str, np.ndarray]:
    return language_votes(task.feature, task.level)


def language_votes(feature: HeldOutFeature, level: Level) -> dict[str, Votes]:
    """With groups held out, languages are counted and not sentences."""
    voters = (majority, nearest_relative, script)
    return {vote.__name__: vote(feature, level.atlas, level.groups) for vote in voters}


def majority(task: HeldOutFeature, atlas: Atlas, groups: Groups) -> Votes:
    return _class_counts(task, _trains_on(task, groups)).argmax(1)


def nearest_relative(task: HeldOutFeature, atlas: Atlas, groups: Groups) -> Votes:
    """The value of the training language that shares most ancestors, and then lies nearest.

    Several that tie, as all do for an isolate with no location, take a majority vote.
    """
    among = np.ix_(task.languages, task.languages)
    kinship = np.where(_trains_on(task, groups), atlas.shared_ancestors[among], -1)
    closest_kin = kinship == kinship.max(1, keepdims=True)
    distances = np.where(closest_kin, atlas.kilometres[among], np.inf)
    nearest = closest_kin & (distances == distances.min(1, keepdims=True))
    return _class_counts(task, nearest).argmax(1)


def script(task: HeldOutFeature, atlas: Atlas, groups: Groups) -> Votes:
    """The class in which the language's script is most common, by share of the class.

    A script that no training language has counts as one with the other scripts but the commonest.
    """
    scripts, trains_on = atlas.scripts[task.languages], _trains_on(task, groups)
    alike = trains_on & (scripts[:, None] == scripts)
    unseen = ~alike.any(1)
    alike[unseen] = trains_on[unseen] & (scripts != np.bincount(scripts).argmax())
    return (_class_counts(task, alike) / _class_counts(task, trains_on)).argmax(1)


def _trains_on(task: HeldOutFeature, groups: Groups) -> Bool[np.ndarray, "voter voter"]:
    return groups[task.languages, None] != groups[task.languages]


def _class_counts(
    task: HeldOutFeature, chosen: Bool[np.ndarray, "voter voter"]
) -> Int[np.ndarray, "voter class"]:
    return chosen @ np.eye(task.classes, dtype=int)[task.labels]
