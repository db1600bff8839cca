"""From predictions to scores, for each kind of task; and their spread over seeds."""

import functools
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np
from jaxtyping import Bool, Int

from jaxprobe.analyses.statistics import intervals
from jaxprobe.analyses.statistics.units import Units
from jaxprobe.data.task_files.examples import ENOUGH_TEST_SENTENCES
from jaxprobe.probes.metrics import accuracy, macro_f1, r2
from jaxprobe.results.predictions import Answers
from jaxprobe.results.tables import Row
from jaxprobe.tasks.details import details_of
from jaxprobe.tasks.labelled import LabelledTask
from jaxprobe.tasks.paired import PairedTask
from jaxprobe.tasks.task import Task
from jaxprobe.tasks.trees import TreeTask

# A language counts as solved from this accuracy on.
SOLVED = 0.75
_SUMMARISED_OVER_SEEDS = {
    "accuracy",
    "auroc",
    "macro_f1",
    "balanced_accuracy",
    "compression",
    "r2",
    "uuas",
    "selectivity",
}
_CORRELATED_LENGTHS = range(5, 51)

Classes = Int[np.ndarray, "answer"]
Chosen = Bool[np.ndarray, "answer"]


def score_answers(answers: Answers) -> Iterator[Row]:
    return scores_for(answers.task, answers)


def main_score(answers: Answers) -> Row:
    """The task's own metric, over all that it is scored on."""
    return next(row for row in score_answers(answers) if row.metric == answers.task.metric)


def accuracy_by_language(task: PairedTask, predictions: Classes) -> dict[str, float]:
    correct = predictions == task.scored.labels
    return {code: float(correct[places].mean()) for code, places in task.test_places.items()}


def units_of(task: LabelledTask, chosen: Chosen) -> Units:
    details = details_of(task)
    return Units(details["unit"][chosen], is_cross_validated=bool(details["fold"].any()))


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
def scores_for(task: Task, answers: Answers) -> Iterator[Row]:
    """Each kind of task registers its own. By default, every item is a unit."""
    yield _whole_units_accuracy(answers, len(answers.predictions))


@scores_for.register
def _score_labelled(task: LabelledTask, answers: Answers) -> Iterator[Row]:
    """Test items that training also has count in one row alone, the one `_with_overlap`."""
    score = _score_trees if isinstance(task, TreeTask) else _score_items
    details = details_of(task)
    is_new, is_shared = ~details["overlap"], details["shared_word"]
    parts = {}
    if not is_new.all():
        parts["with_overlap"] = np.ones_like(is_new)
    if (is_new & is_shared).any():
        parts |= {"shared_words": is_new & is_shared, "other_words": is_new & ~is_shared}
    if is_new.any():
        yield from score(answers, is_new)
    for name, chosen in parts.items():
        if chosen.any():
            yield next(score(answers, chosen))._replace(metric=f"{task.metric}_{name}")
    if is_new.any():
        distinct, units = len(np.unique(task.scored.rows[is_new])), units_of(task, is_new)
        if distinct < ENOUGH_TEST_SENTENCES or units.are_few:
            yield answers.key.scored("too_small", True, len(units))


def _score_items(answers: Answers, chosen: Chosen) -> Iterator[Row]:
    key, task, predictions, scores = answers
    assert isinstance(task, LabelledTask)
    labels, predictions = task.scored.labels[chosen], predictions[chosen]
    units = units_of(task, chosen)

    def row(metric: str, value: float, interval: intervals.Interval) -> Row:
        return key.scored(metric, value, len(labels)).within(interval)

    if task.objective == "numbers":
        yield row("r2", r2(labels, predictions), intervals.r2_interval(labels, predictions, units))
        yield row("spearman", *intervals.spearman_with_interval(labels, predictions, units))
        return
    hits = labels == predictions
    yield row("accuracy", hits.mean(), intervals.accuracy_interval(hits, units))
    bounds = intervals.macro_f1_interval(labels, predictions, units, len(task.classes))
    yield row("macro_f1", macro_f1(labels, predictions), bounds)
    if scores is not None and (labels.min(), labels.max()) == (0, 1):
        yield row("auroc", *intervals.auroc_with_interval(labels == 1, scores[chosen], units))


def _score_trees(answers: Answers, chosen: Chosen) -> Iterator[Row]:
    """UUAS is the share of gold edges, punctuation aside, that the predicted tree has too.

    Spearman's correlation is averaged over the words of each sentence length, and then over the
    lengths from 5 to 50.
    """
    key, task, predictions, _ = answers
    assert isinstance(task, TreeTask)
    _, rows, heads = task.scored
    places, neighbours = np.arange(len(rows)), predictions["neighbour"]
    is_word = ~task.is_punctuation[rows]
    is_edge = chosen & (heads != places) & is_word & is_word[heads]
    is_found = ((neighbours == heads) | (neighbours[heads] == places))[is_edge]
    if len(is_found):
        bounds = intervals.accuracy_interval(is_found, units_of(task, is_edge))
        yield key.scored("uuas", is_found.mean(), len(is_found)).within(bounds)
    else:
        yield key.scored("uuas", np.nan, 0)
    chosen = chosen & np.isin(task.lengths, _CORRELATED_LENGTHS)
    if chosen.any():
        lengths, values = task.lengths[chosen], predictions["spearman"][chosen].astype(float)
        counts = np.bincount(lengths)
        weights = 1 / (counts[lengths] * np.count_nonzero(counts))
        mean = weights @ values
        radius = units_of(task, chosen).radius(weights * (values - mean))
        row = key.scored("spearman", mean, int((task.word_numbers[chosen] == 0).sum()))
        yield row.within((max(mean - radius, -1), min(mean + radius, 1)))


@scores_for.register
def _score_paired(task: PairedTask, answers: Answers) -> Iterator[Row]:
    """A language tends to be right or wrong as a whole, and there are too few to show otherwise."""
    key, labels, predictions = answers.key, task.scored.labels, answers.predictions
    sizes, places = np.bincount(labels), task.test_places.values()
    counts = np.array([len(own) for own in places])
    # In macro-F1, a language weighs as much as its share of its class.
    shares = counts / sizes[[labels[own[0]] for own in places]]
    score = macro_f1(labels, predictions)
    bounds = intervals.share_interval(score, intervals.effective_size(shares))
    yield key.scored("macro_f1", score, len(labels)).within(bounds)
    yield _whole_units_accuracy(answers, intervals.effective_size(counts))
    for language, score in accuracy_by_language(task, predictions).items():
        yield key.about(language).scored("accuracy", score, len(task.test_places[language]))
    hits = np.bincount(labels[predictions == labels], minlength=len(sizes))
    for label in np.flatnonzero(sizes):
        share = hits[label] / sizes[label]
        yield key.under(task.classes[label]).scored("value_accuracy", share, sizes[label])
    if len(counts) < Units.ENOUGH:
        yield key.scored("too_small", True, len(counts))


def _whole_units_accuracy(answers: Answers, units: float) -> Row:
    score = accuracy(answers.task.scored.labels, answers.predictions)
    row = answers.key.scored("accuracy", score, len(answers.predictions))
    return row.within(intervals.share_interval(score, units))
