"""From predictions to scores, for each kind of task; and their spread over seeds."""

import functools
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np
from jaxtyping import Int

from jaxprobe.analyses.statistics.intervals import (
    Hits,
    balanced_accuracy,
    r2_interval,
    resamples,
    share_interval,
)
from jaxprobe.data.task_files.examples import ENOUGH_TEST_SENTENCES
from jaxprobe.probes.metrics import accuracy, macro_f1, r2, spearman
from jaxprobe.results.predictions import Answers
from jaxprobe.results.tables import Row
from jaxprobe.tasks.held_out.features import HeldOutFeature
from jaxprobe.tasks.held_out.task import HeldOutTask
from jaxprobe.tasks.labelled import LabelledTask
from jaxprobe.tasks.paired import PairedTask
from jaxprobe.tasks.task import Task
from jaxprobe.tasks.trees import TreeTask

# A language counts as solved from this accuracy on.
SOLVED = 0.75
_SUMMARISED_OVER_SEEDS = {
    "accuracy",
    "macro_f1",
    "balanced_accuracy",
    "compression",
    "r2",
    "uuas",
    "selectivity",
}
_CORRELATED_LENGTHS = range(5, 51)

Classes = Int[np.ndarray, "answer"]


def score_answers(answers: Answers) -> Iterator[Row]:
    return _score(answers.task, answers.key, answers.predictions)


def main_score(answers: Answers) -> Row:
    """The task's own metric, over all that it is scored on."""
    return next(row for row in score_answers(answers) if row.metric == answers.task.metric)


def accuracy_by_language(task: PairedTask, predictions: Classes) -> dict[str, float]:
    correct = predictions == task.scored.labels
    return {code: float(correct[places].mean()) for code, places in task.test_places.items()}


def vote_hits(voter: str, feature: HeldOutFeature, votes: Classes) -> Hits:
    """Held out, a majority vote can fall below chance, which would flatter its rivals."""
    hits = (votes == feature.labels).astype(float)
    if voter == "majority" and balanced_accuracy(feature, hits) < 1 / feature.classes:
        return np.full(len(hits), 1 / feature.classes)
    return hits


def over_seeds(rows: Iterable[Row]) -> Iterator[Row]:
    """The mean and standard deviation of each main score that has several seeds."""
    scores: dict[tuple[Row, str], list[float]] = defaultdict(list)
    for row in rows:
        if row.seed is not None and row.metric in _SUMMARISED_OVER_SEEDS:
            scores[row.probe._replace(seed=None), row.metric].append(row.value)
    for (key, metric), values in scores.items():
        if len(values) > 1:
            yield key.scored(f"{metric}_seed_mean", statistics.fmean(values), len(values))
            yield key.scored(f"{metric}_seed_sd", statistics.stdev(values), len(values))


@functools.singledispatch
def _score(task: Task, key: Row, predictions: np.ndarray) -> Iterator[Row]:
    yield _accuracy(task, key, predictions, len(predictions))


@_score.register
def _score_labelled(task: LabelledTask, key: Row, predictions: np.ndarray) -> Iterator[Row]:
    """Accuracy and macro-F1, or for numbers R² and Spearman's correlation."""
    _, rows, labels = task.scored
    if task.objective == "numbers":
        row = key.scored("r2", r2(labels, predictions), len(labels))
        yield row.within(r2_interval(labels, predictions, task.bundles[rows]))
        yield key.scored("spearman", spearman(labels, predictions), len(labels))
    else:
        yield _accuracy(task, key, predictions, task.independent_units)
        yield key.scored("macro_f1", macro_f1(labels, predictions), len(labels))
    if len(labels) < ENOUGH_TEST_SENTENCES:
        yield key.scored("too_small", True, len(labels))


@_score.register
def _score_trees(task: TreeTask, key: Row, answers: np.ndarray) -> Iterator[Row]:
    """UUAS is the share of gold edges, punctuation aside, that the predicted tree has too.

    Spearman's correlation is averaged over the words of each sentence length, and then over the
    lengths from 5 to 50.
    """
    _, rows, heads = task.scored
    places, neighbours, is_word = (
        np.arange(len(rows)),
        answers["neighbour"],
        ~task.is_punctuation[rows],
    )
    is_edge = (heads != places) & is_word & is_word[heads]
    is_found = ((neighbours == heads) | (neighbours[heads] == places))[is_edge]
    share = float(is_found.mean()) if len(is_found) else np.nan
    yield key.scored("uuas", share, len(is_found)).within(
        share_interval(share, task.independent_units)
    )
    lengths = np.intersect1d(task.lengths, _CORRELATED_LENGTHS)
    if means := [answers["spearman"][task.lengths == length].mean() for length in lengths]:
        sentences = np.isin(task.lengths, lengths) & (task.word_numbers == 0)
        yield key.scored("spearman", statistics.fmean(means), sentences.sum())


def _accuracy(task: Task, key: Row, predictions: Classes, units: float) -> Row:
    score = accuracy(task.scored.labels, predictions)
    return key.scored("accuracy", score, len(predictions)).within(share_interval(score, units))


@_score.register
def _score_paired(task: PairedTask, key: Row, predictions: np.ndarray) -> Iterator[Row]:
    """Macro-F1 and accuracy, with an interval over languages; accuracy per language and value."""
    labels = task.scored.labels
    yield key.scored("macro_f1", macro_f1(labels, predictions), len(labels))
    # Languages of unequal size count as fewer than they are (Kish's effective size).
    languages = len(labels) ** 2 / sum(len(places) ** 2 for places in task.test_places.values())
    yield _accuracy(task, key, predictions, languages)
    for language, score in accuracy_by_language(task, predictions).items():
        yield key.about(language).scored("accuracy", score, len(task.test_places[language]))
    sizes = np.bincount(labels)
    hits = np.bincount(labels[predictions == labels], minlength=len(sizes))
    for label in np.flatnonzero(sizes):
        share = hits[label] / sizes[label]
        yield key.under(task.classes[label]).scored("value_accuracy", share, sizes[label])


@_score.register
def _score_held_out(task: HeldOutTask, key: Row, votes: np.ndarray) -> Iterator[Row]:
    hits = vote_hits(key.encoder, task.feature, votes)
    row = key.scored(task.metric, float(balanced_accuracy(task.feature, hits)), len(hits))
    yield row.within(resamples(task.level, task.feature).interval(hits))
