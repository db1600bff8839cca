"""`partner_swap`: can a test language still be solved when German replaces its partner?"""

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from jaxprobe.analyses.base import Analysis, Findings, Study, Trial, UnsuitedError
from jaxprobe.analyses.statistics.scoring import SOLVED, accuracy_by_language, main_score
from jaxprobe.config.settings import Config
from jaxprobe.probes.job import Outcome
from jaxprobe.results import scores as arrange
from jaxprobe.results.collection import Collection
from jaxprobe.results.tables import Row
from jaxprobe.results.views import Figure, Heatmaps, Panel, Scale, Table, View
from jaxprobe.tasks.paired import PairedTask, paired_task
from jaxprobe.tasks.task import ALL
from jaxprobe.tasks.typology import SWAP_LANGUAGE, Pair

_NAME = "partner_swap"
_SWAP = {
    "still_solved": "Still solved",
    "unanswerable": "Unanswerable",
    "still_solved_accuracy": "Accuracy on those solved",
}


def _adjust(config: Config, _: object) -> Config:
    if config.pairs or config.labels:
        raise UnsuitedError(f"{_NAME} is defined for the paper's pairs and labels alone.")
    return config


def plan(study: Study[PairedTask]) -> Iterator[Trial[PairedTask]]:
    top = [[readout] for readout in study.at_layers([study.depth])]
    for task in study.tasks:
        swaps = {pair.test: _swap(task, pair) for pair in task.feature.pairs}
        answerable = {
            language: swap
            for language, swap in swaps.items()
            if swap.trainable and not swap.untrained_values
        }
        score_before = functools.partial(_score_before, set(answerable))
        yield from study.trials(_NAME, task, score_before, inputs=top)
        for language, swap in answerable.items():
            for trial in study.trials(_NAME, swap, _score_after, inputs=top):
                yield trial._replace(key=trial.key.about(language).under(SWAP_LANGUAGE))


def _swap(task: PairedTask, swapped: Pair) -> PairedTask:
    languages = [SWAP_LANGUAGE if pair == swapped else pair.train for pair in task.feature.pairs]
    return paired_task(
        task.feature, task.items, train_languages=languages, scored_languages=[swapped.test]
    )


def _score_before(
    answerable: set[str], trial: Trial[PairedTask], outcomes: Sequence[Outcome]
) -> Findings:
    yield (answers := trial.answers(outcomes))
    for language, score in accuracy_by_language(trial.task, answers.predictions).items():
        key = trial.key.about(language).under(SWAP_LANGUAGE)
        count = len(trial.task.test_places[language])
        yield key.scored("accuracy_before", score, count)
        yield key.scored("answerable", language in answerable, count)


def _score_after(trial: Trial[PairedTask], outcomes: Sequence[Outcome]) -> Findings:
    answers = trial.answers(outcomes)
    return [answers, main_score(answers)._replace(low=None, high=None)]


def over_tasks(rows: Iterable[Row]) -> Iterator[Row]:
    """Per language, over tasks: the share still solved of those solved before, and how well.

    An unanswerable task counts as no longer solved, and their share is given too.
    """
    scores: dict[Row, dict[str, dict[str, float]]] = defaultdict(lambda: defaultdict(dict))
    for row in rows:
        if row.analysis == _NAME and row.metric in ("accuracy_before", "accuracy"):
            scores[row.probe._replace(task=ALL)][row.task][row.metric] = row.value
    for key, tasks in scores.items():
        solved_before = [task for task in tasks.values() if task["accuracy_before"] >= SOLVED]
        still = [task["accuracy"] for task in solved_before if task.get("accuracy", 0) >= SOLVED]
        if solved_before:
            yield key.scored("still_solved", len(still) / len(solved_before), len(solved_before))
            unanswerable = sum("accuracy" not in task for task in solved_before)
            yield key.scored("unanswerable", unanswerable / len(solved_before), len(solved_before))
        if still:
            yield key.scored("still_solved_accuracy", sum(still) / len(still), len(still))


def show(runs: Collection) -> Iterator[View]:
    scores = arrange.select(runs.results, analysis="partner_swap", task="all")
    if len(scores := scores[scores.metric.isin(_SWAP)]):
        name = "typology partner swap"
        title = "With German in place of the partner, as shares of the tasks solved before"
        cells = arrange.pivot(scores, ["series", "language"], "metric").rename(columns=_SWAP)
        panels = [Panel(str(series), own.droplevel(0).T) for series, own in cells.groupby(level=0)]
        chart = Heatmaps(panels, Scale("Share", (0, 1)), "Test language", "Measure")
        yield Figure(name, f"{title}.", chart, is_main=True)
        yield Table(name, title, arrange.with_index(cells, "Encoder", "Language"), is_main=True)


ANALYSIS = Analysis(
    plan=plan,
    finish=lambda studies, folder: over_tasks(folder.results.rows()),
    show=show,
    takes=PairedTask,
    adjust=_adjust,
    languages=lambda config: [SWAP_LANGUAGE],
)
