"""The score at the best layer, for a task that is cross-validated.

Every item validates some fold. So a layer that all the folds chose together would be chosen on its
own test items, and random labels would score above chance. Each fold chooses for itself instead.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from jaxprobe.analyses.base import Findings, Study, Trial, score_trial
from jaxprobe.analyses.statistics.scoring import score_answers
from jaxprobe.probes.job import Outcome
from jaxprobe.results.folder import RunFolder
from jaxprobe.results.predictions import Answers
from jaxprobe.results.tables import Row
from jaxprobe.tasks.details import details_of
from jaxprobe.tasks.labelled import LabelledTask

_METRIC = "fold_validation_score"


def score_with_folds(trial: Trial[Any], outcomes: Sequence[Outcome]) -> Findings:
    yield from score_trial(trial, outcomes)
    if trial.key.layer and len(outcomes) > 1 and trial.task.objective != "distances":
        for fold, outcome in zip(trial.task.folds, outcomes, strict=True):
            key = trial.key.under(fold.name)
            yield key.scored(_METRIC, -outcome.validation_score, len(fold.validation))


def finish(studies: Sequence[Study[Any]], folder: RunFolder) -> Iterator[Row]:
    """Among all the layers in the folder, from this command or an earlier one."""
    merits: dict[Row, dict[str, dict[str, float]]] = defaultdict(lambda: defaultdict(dict))
    for row in folder.results.rows():
        if row.metric == _METRIC:
            domain, word, number = row.condition.rpartition("fold ")
            key = row.probe._replace(layer="", condition=domain.strip())
            merits[key][row.layer][word + number] = row.value
    tasks = {
        Row.of(task, "", study.encoder).probe: task for study in studies for task in study.tasks
    }
    for key, by_layer in merits.items():
        task = tasks.get(key._replace(analysis="", pooling="", site="residual", head="", seed=None))
        if not isinstance(task, LabelledTask) or len(by_layer) < 2:
            continue
        table = pd.DataFrame(by_layer).loc[[fold.name for fold in task.folds]].fillna(-np.inf)
        layers = table.idxmax(axis=1).to_numpy()[details_of(task)["fold"]]
        values = pd.concat(
            folder.predictions.answers(key._replace(layer=layer)).prediction[layers == layer]
            for layer in set(layers)
        ).sort_index()
        predictions = pd.Index(task.classes).get_indexer(values) if len(task.classes) else values
        for row in score_answers(Answers(key, task, np.asarray(predictions))):
            if row.metric == task.metric:
                yield row._replace(metric=f"{task.metric}_at_best_layer")
