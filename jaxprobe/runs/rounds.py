"""Rounds: scoring each trial as its jobs finish, and then running the trials that it asks for."""

import contextlib
import itertools
import json
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxprobe.analyses.base import Trial
from jaxprobe.probes.job import Collapse, Outcome
from jaxprobe.results.folder import EARLY_RESULTS, Lines, RunFolder
from jaxprobe.results.predictions import Answers, Packed
from jaxprobe.results.tables import ResultsTable, Row
from jaxprobe.runs.clock import Clock
from jaxprobe.runs.execution import Execution
from jaxprobe.runs.handover import Handover, divide
from jaxprobe.runs.plan import Round
from jaxprobe.runs.stored_probes import list_probes
from jaxprobe.system.background import Worker
from jaxprobe.system.hosts import Hosts
from jaxprobe.system.progress import say

Trials = list[Trial[Any]]

_TRIALS_AWAITING_SCORES = 64
_HANDOVER_FOLDER = ".handover"


class Rounds:
    """The first host scores, and has the folder. The others hand their outcomes over to it."""

    def __init__(
        self, execution: Execution, out: Path, hosts: Hosts, clock: Clock, folder: RunFolder | None
    ) -> None:
        self._execution, self._out, self._hosts = execution, out, hosts
        self._clock, self._folder = clock, folder
        self._numbers = itertools.count()
        self._early: ResultsTable | None = None

    def run(self, round_: Round, with_slow: bool) -> Trials:
        """Runs a round and those that follow from it. Returns the slow trials that were left."""
        postponed: Trials = []
        while round_.trials:
            place = self._out / _HANDOVER_FOLDER / str(next(self._numbers))
            to_first, to_all = (Handover(place / name, self._hosts) for name in ("first", "all"))
            if self._folder:
                further = self._score(round_, self._folder, to_first, to_all)
            else:
                further = self._assist(round_, to_first, to_all)
            postponed += [trial for trial in further if trial.is_slow and not with_slow]
            round_ = Round([trial for trial in further if with_slow or not trial.is_slow])
        return postponed

    def clear(self) -> None:
        """What a run keeps only while it lasts."""
        Handover(self._out / _HANDOVER_FOLDER, self._hosts).clear()
        (self._out / EARLY_RESULTS).unlink(missing_ok=True)

    def _shares(self, round_: Round) -> tuple[dict[int, Any], dict[int, Any]]:
        """This host's jobs, and the others'."""
        own, others = dict[int, Any](), dict[int, Any]()
        for index, host in enumerate(divide(round_.jobs, self._hosts.count)):
            (own if host == self._hosts.index else others)[index] = round_.jobs[index]
        return own, others

    def _score(
        self, round_: Round, folder: RunFolder, to_first: Handover, to_all: Handover
    ) -> Trials:
        """Rows come in the order of the trials, whichever job finishes first."""
        trials, starts = list(round_.trials), round_.starts
        findings: dict[int, list[Row | Packed | Lines]] = {}
        further: dict[int, Trials] = {}
        collapses: dict[int, Collapse] = {}

        def score(number: int, outcomes: list[Any]) -> None:
            jobs = round_.jobs[starts[number] : starts[number + 1]]
            trials[number], found, collapse = _scored(trials[number], jobs, outcomes)
            if collapse:
                collapses[number] = collapse
            findings[number] = [
                folder.predictions.pack(finding) if isinstance(finding, Answers) else finding
                for finding in found
                if not isinstance(finding, Trial)
            ]
            if asked := [finding for finding in found if isinstance(finding, Trial)]:
                further[number] = asked
                if self._hosts.count > 1:  # the others score it too, to learn what it asks for
                    for job, outcome in zip(jobs, outcomes, strict=True):
                        to_all.send(job, outcome)

        def score_those_without_jobs() -> None:
            for number in np.flatnonzero(np.diff(starts) == 0).tolist():
                score(number, [])

        own, others = self._shares(round_)
        with Worker(_TRIALS_AWAITING_SCORES) as scorer:
            scorer.submit(score_those_without_jobs)
            outcomes = self._execution.outcomes(
                round_, own, lambda: scorer.submit(self._save_early, findings.values())
            )
            with contextlib.closing(outcomes):
                arriving = itertools.chain(outcomes, to_first.receive(others, removes=True))
                for number, complete in _by_trial(round_, arriving):
                    scorer.submit(score, number, complete)
        self._hosts.gather(json.dumps(sorted(further)))
        for number in range(len(trials)):
            folder.add(findings[number])
        failed = [(trials[number], collapses[number]) for number in sorted(collapses)]
        folder.note(_collapse_notices(failed))
        list_probes(folder, trials)
        self._clock.end("score")
        return [trial for number in sorted(further) for trial in further[number]]

    def _assist(self, round_: Round, to_first: Handover, to_all: Handover) -> Trials:
        own, _ = self._shares(round_)
        outcomes = self._execution.outcomes(round_, own, lambda: None)
        with Worker(_TRIALS_AWAITING_SCORES) as sender, contextlib.closing(outcomes):
            for index, outcome in outcomes:
                sender.submit(to_first.send, own[index], outcome)
        further: Trials = []
        for number in json.loads(self._hosts.gather()[0]):
            jobs = round_.jobs[round_.starts[number] : round_.starts[number + 1]]
            received = dict(to_all.receive(dict(enumerate(jobs)), removes=False))
            in_order = [received[place] for place in range(len(jobs))]
            _, found, _ = _scored(round_.trials[number], jobs, in_order)
            further += [finding for finding in found if isinstance(finding, Trial)]
        return further

    def _save_early(self, findings: Iterable[Iterable[object]]) -> None:
        """The scores of the waves so far, for a user who cannot wait for the rest."""
        if self._early is None:
            self._early = ResultsTable(self._out / EARLY_RESULTS)
            say(f"The scores so far are in {self._early.path}")
        rows = (row for found in findings for row in found if isinstance(row, Row))
        self._early.update(row for row in rows if row not in self._early)
        self._early.save()
        self._clock.note_results()


def _by_trial(
    round_: Round, outcomes: Iterable[tuple[int, Any]]
) -> Iterator[tuple[int, list[Any]]]:
    """Each trial's number and outcomes, as soon as it has them all."""
    arrived: dict[int, dict[int, Any]] = defaultdict(dict)
    for index, outcome in outcomes:
        arrived[number := round_.trial_of(index)][index] = outcome
        if len(arrived[number]) == round_.starts[number + 1] - round_.starts[number]:
            own = arrived.pop(number)
            yield number, [own[index] for index in sorted(own)]


def _scored(
    trial: Trial[Any], candidates: Sequence[Any], outcomes: Sequence[Any]
) -> tuple[Trial[Any], list[Any], Collapse | None]:
    """The trial with the jobs that did best on validation, its findings, and any failure."""
    extras = []
    if trial.penalties:
        scores = np.reshape([own.validation_score for own in outcomes], (len(trial.jobs), -1))
        best = np.nan_to_num(scores, nan=np.inf).argmin(1)
        places = np.arange(len(best)) * len(trial.penalties) + best
        trial = trial._replace(jobs=[candidates[place] for place in places])
        outcomes = [outcomes[place] for place in places]
        chosen = statistics.median_low(trial.penalties[choice] for choice in best)
        extras.append(trial.key.scored(f"penalty{trial.suffix}", chosen, len(best)))
    probes = [outcome for outcome in outcomes if isinstance(outcome, Outcome)]
    if probes and trial.key.layer:
        merit = -statistics.fmean(outcome.validation_score for outcome in probes)
        items = sum(len(job.validation) for job in trial.jobs)
        extras.append(trial.key.scored(f"validation_score{trial.suffix}", merit, items))
    found = [*trial.score(trial, outcomes), *extras]
    failed = [outcome.collapse for outcome in probes if outcome.collapse]
    if failed:
        flag = trial.key.scored(f"collapsed{trial.suffix}", True, len(failed))
        found += map(
            flag.about, dict.fromkeys(row.language for row in found if isinstance(row, Row))
        )
    return trial, found, failed[0] if failed else None


def _collapse_notices(collapses: Sequence[tuple[Trial[Any], Collapse]]) -> Iterator[str]:
    for encoder in dict.fromkeys(trial.key.encoder for trial, _ in collapses):
        own = [(trial, collapse) for trial, collapse in collapses if trial.key.encoder == encoder]
        trial, (probe, ridge) = own[0]
        remedy = "raise probe.max_epochs and probe.patience, or change probe.learning_rate"
        if not trial.jobs[0].settings.standardise:
            remedy = "--set probe.standardise=true"
        place = (
            f"{trial.task.title}, layer {trial.key.layer}" if trial.key.layer else trial.task.title
        )
        yield (
            f"{len(own):,} probes of {encoder} failed to learn, so their scores say nothing about "
            f"it; each has a `collapsed` row. On {place}, the probe fits {probe:.0%} of its "
            f"training rows where ridge predicts {ridge:.0%}. In a new --out, try: {remedy}."
        )
