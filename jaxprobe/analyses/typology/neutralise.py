"""`self_neutralise` and `cross_neutralise`: subtracting a language's centroid at test time.

Both use the probe that `probe` trains, on unaltered vectors. A language's centroid is the mean
of all its sampled vectors, validation sentences included.
"""

import dataclasses
import functools
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from jaxprobe.analyses.base import (
    Analysis,
    Findings,
    Score,
    Study,
    Trial,
)
from jaxprobe.analyses.statistics.scoring import (
    SOLVED,
    accuracy_by_language,
)
from jaxprobe.probes.job import MinusCentroid, Outcome
from jaxprobe.results import scores as arrange
from jaxprobe.results.collection import Collection
from jaxprobe.results.predictions import Answers
from jaxprobe.results.published import published
from jaxprobe.results.views import (
    DIVERGING,
    CurvePanels,
    Curves,
    Dots,
    Figure,
    Heatmaps,
    Panel,
    Scale,
    Table,
    View,
)
from jaxprobe.tasks.paired import PairedTask

_GROUPS = {"same_value_change": "same value", "different_value_change": "different value"}
_CHANGE = "Change in accuracy"
_CHANGES = {
    "same_value_change": "Same value",
    "same_value_change_with_self": "Same value, itself included",
    "different_value_change": "Different value",
}

Accuracies = dict[str, float]


def _plan(analysis: str, score: Score, study: Study[PairedTask]) -> Iterator[Trial[PairedTask]]:
    """The ordinary probes, with a view for each test language."""
    for task in study.tasks:
        views = tuple(MinusCentroid(study.items.rows_of(code)) for code in task.test_places)
        for trial in study.trials(analysis, task, score):
            yield trial.changing_jobs(functools.partial(dataclasses.replace, views=views))


def _accuracies(
    trial: Trial[PairedTask], outcomes: Sequence[Outcome]
) -> tuple[Accuracies, dict[str, Accuracies]]:
    """Each language's accuracy before, and after subtracting each language's centroid."""
    (outcome,) = outcomes
    views = zip(trial.task.test_places, outcome.view_predictions, strict=True)
    after = {language: accuracy_by_language(trial.task, view) for language, view in views}
    return accuracy_by_language(trial.task, outcome.predictions), after


def _score_self(trial: Trial[PairedTask], outcomes: Sequence[Outcome]) -> Findings:
    before, after = _accuracies(trial, outcomes)
    predictions = np.empty_like(outcomes[0].predictions)
    for places, view in zip(
        trial.task.test_places.values(), outcomes[0].view_predictions, strict=True
    ):
        predictions[places] = view[places]
    yield Answers(trial.key, trial.task, predictions)
    own = {language: after[language][language] for language in before}
    for metric, scores in (("accuracy_before", before), ("accuracy", own)):
        for language, places in trial.task.test_places.items():
            yield trial.key.about(language).scored(metric, scores[language], len(places))
        values = np.array(list(scores.values()))
        yield trial.key.scored(metric, values.mean(), len(values))
        yield trial.key.scored(f"{metric}_sd", values.std(), len(values))


def _score_cross(trial: Trial[PairedTask], outcomes: Sequence[Outcome]) -> Findings:
    before, after = _accuracies(trial, outcomes)
    value_of, test_places = trial.task.feature.values, trial.task.test_places
    for (subtracted, scores), view in zip(after.items(), outcomes[0].view_predictions, strict=True):
        key = trial.key.under(subtracted)
        yield Answers(key, trial.task, view)
        changes = {language: scores[language] - before[language] for language in scores}
        for language, change in changes.items():
            yield key.about(language).scored("accuracy_change", change, len(test_places[language]))
        yield key.scored("weak_centroid", before[subtracted] < SOLVED, len(test_places[subtracted]))
        same = [language for language in changes if value_of[language] == value_of[subtracted]]
        for metric, group in {
            # Only this one is evidence of sharing. The paper's tables give the next.
            "same_value_change": [language for language in same if language != subtracted],
            "same_value_change_with_self": same,
            "different_value_change": [language for language in changes if language not in same],
        }.items():
            if group:
                mean = sum(changes[language] for language in group) / len(group)
                yield key.scored(metric, mean, len(group))


def _show_self(runs: Collection) -> Iterator[View]:
    for metric, when in (("accuracy_before", "before"), ("accuracy", "after")):
        subject = f"vectors {when} self-neutralising"
        yield from arrange.task_tables(runs, "self_neutralise", subject, metric)
    own_centroid = arrange.select(runs.results, analysis="self_neutralise", language="all")
    if not len(top := arrange.highest_layers(own_centroid)):
        return
    title = "Accuracy before and after self-neutralising"
    yield _means("self", title, top, {"accuracy_before": "Before", "accuracy": "After"})
    for series, scores in top.groupby("series", sort=False):
        table = arrange.by_task(scores, "metric")
        spreads = {
            when: _mean_and_deviation(table[metric], table[f"{metric}_sd"])
            for when, metric in (("Before", "accuracy_before"), ("After", "accuracy"))
        }
        yield Figure(
            f"typology self neutralising {series}",
            f"Accuracy of {series} before and after each test language's own centroid is "
            "subtracted: the mean and population deviation over languages.",
            Dots(spreads, list(table.index), "Accuracy"),
            is_main=True,
        )


def _show_cross(runs: Collection) -> Iterator[View]:
    changes = arrange.select(runs.results, analysis="cross_neutralise", language="all")
    if not len(changes):
        return
    for series, scores in arrange.highest_layers(changes).groupby("series", sort=False):
        yield _at_one_layer(str(series), scores)
    strong = _without_weak_centroids(changes)
    for series, scores in strong[strong.layer.str.isdecimal()].groupby("series", sort=False):
        lines = {
            group.capitalize(): arrange.curve(scores[scores.metric == metric], "layer").rename(int)
            for metric, group in _GROUPS.items()
        }
        if scores.layer.nunique() > 1:
            title = f"{series}, {arrange.mean_of(scores) or scores.task.iloc[0]}"
            yield Figure(
                f"typology cross neutralising by layer {series}",
                f"Cross-neutralising {series} at each layer: the other languages' change in "
                f"accuracy, as a mean over tasks with 95% intervals. "
                f"Centroids of languages that scored under "
                f"{SOLVED:.0%} beforehand are left out.",
                CurvePanels({title: Curves(lines, {"No change": 0}, "Layer", _CHANGE)}),
            )
    yield from _tables(runs, changes)


def _means(kind: str, title: str, scores: pd.DataFrame, headings: dict[str, str]) -> Table:
    scores = scores[scores.metric.isin(headings)]
    cells = arrange.pivot(
        arrange.means(scores, "series", "metric").reset_index(), "series", "metric"
    )
    return Table(
        f"typology {kind} neutralising summary",
        f"{title}: {arrange.mean_of(scores) or scores.task.iloc[0]}",
        arrange.with_index(cells.rename(columns=headings), "Encoder"),
        is_main=True,
    )


def _mean_and_deviation(mean: pd.Series, deviation: pd.Series) -> pd.DataFrame:
    low, high = (mean - deviation).clip(0, 1), (mean + deviation).clip(0, 1)
    return pd.DataFrame({"value": mean, "low": low, "high": high})


def _at_one_layer(series: str, scores: pd.DataFrame) -> Figure:
    weak = arrange.by_task(scores[scores.metric == "weak_centroid"], "condition")
    panels = [
        Panel(
            f"{series}: other languages with {'the' if 'same' in group else 'a'} {group}",
            arrange.pivot(scores[scores.metric == metric], "task", "condition").reindex_like(weak),
            void=weak >= 0.5,
        )
        for metric, group in _GROUPS.items()
    ]
    return Figure(
        f"typology cross neutralising {series}",
        f"The mean change in other languages' accuracy when one language's centroid is subtracted "
        f"from all ({series}). Grey: that language scored under {SOLVED:.0%} beforehand. Blank: "
        "there is no such language.",
        Heatmaps(panels, Scale(_CHANGE, colours=DIVERGING), "Language subtracted", "Task"),
        is_main=True,
    )


def _tables(runs: Collection, changes: pd.DataFrame) -> Iterator[Table]:
    top = arrange.highest_layers(_without_weak_centroids(arrange.at_highest_layers(changes)))
    if len(top):
        yield _means("cross", "Change in accuracy under cross-neutralising", top, _CHANGES)
    for series, own in top[top.metric.isin(_CHANGES)].groupby("series", sort=False):
        own = own.assign(series=own.metric.map(_CHANGES))
        theirs = own.assign(series=own.series + ", published", value=published(runs, own))
        cells = arrange.pivot(pd.concat([own, theirs]), ["task", "condition"])
        yield Table(
            f"typology cross neutralising {series}",
            f"Change in accuracy under cross-neutralising: {series}",
            arrange.with_tasks(
                runs, cells[sorted(cells, key=lambda name: str(name).startswith("D"))], "Subtracted"
            ),
            f"Centroids of languages that scored under {SOLVED:.0%} beforehand are left out.",
        )


def _without_weak_centroids(changes: pd.DataFrame) -> pd.DataFrame:
    is_weak = (changes.metric == "weak_centroid") & (changes.value == 1)
    probes = [changes[column] for column in ("series", "layer", "task", "condition", "seed")]
    return changes[~is_weak.groupby(probes, dropna=False).transform("any")]


SELF = Analysis(
    plan=functools.partial(_plan, "self_neutralise", _score_self),
    show=_show_self,
    method="Self-neutralising subtracted each test language's own centroid.",
    takes=PairedTask,
)
CROSS = Analysis(
    plan=functools.partial(_plan, "cross_neutralise", _score_cross),
    show=_show_cross,
    method="Cross-neutralising subtracted one language's centroid from all of them.",
    takes=PairedTask,
)
