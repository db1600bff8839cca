"""Training a plan's jobs, and scoring each trial as soon as its jobs are done."""

import contextlib
import itertools
import statistics
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxprobe.analyses.base import Trial
from jaxprobe.probes.checkpoints import Checkpoints
from jaxprobe.probes.job import Collapse, Job, Outcome
from jaxprobe.probes.training.scheduler import Scheduler
from jaxprobe.probes.waves import vector_budget
from jaxprobe.results.folder import PROBES_FOLDER, RunFolder
from jaxprobe.results.predictions import Answers, Packed
from jaxprobe.results.tables import Row
from jaxprobe.runs.handover import Handover, assign_hosts
from jaxprobe.runs.plan import Plan
from jaxprobe.runs.stored_probes import list_probes
from jaxprobe.system.background import Worker
from jaxprobe.system.files import atomic_write
from jaxprobe.system.hosts import Hosts
from jaxprobe.system.progress import progress_bar
from jaxprobe.vectors.cache import cache_folder

_TRIALS_AWAITING_SCORES = 64
_LEEWAY = 1.05


class Training:
    """One host's part. The first host calls `score`, and the others `hand_over`."""

    def __init__(self, plan: Plan, out: Path, hosts: Hosts) -> None:
        config, jobs = plan.config, plan.jobs
        self._trials, self._jobs, self._hosts = plan.trials, jobs, hosts
        self._handover = Handover(out, hosts)
        self._budget_file = out / PROBES_FOLDER / f".wave-bytes-{hosts.index}"
        self.scheduler = Scheduler(
            plan.devices,
            self._steady(vector_budget(config.memory_limit, plan.devices)),
            Checkpoints(out / PROBES_FOLDER, config.checkpoint_seconds),
            jobs_per_device=config.jobs_per_device,
            matmul_precision=config.matmul_precision,
            cache_dir=cache_folder(config.cache_dir),
        )
        self._own: dict[int, Job] = {}
        self._others: dict[int, Job] = {}
        for index, host in enumerate(assign_hosts(jobs, hosts.count)):
            (self._own if host == hosts.index else self._others)[index] = jobs[index]

    def hand_over(self) -> None:
        with Worker(_TRIALS_AWAITING_SCORES) as sender, contextlib.closing(self._train()) as own:
            for index, outcome in own:
                sender.submit(self._handover.send, self._own[index], outcome)

    def score(self, folder: RunFolder) -> None:
        """Rows come in the order of the plan, whichever job finishes first."""
        trials, findings = list(self._trials), dict[int, list[Row | Packed]]()
        collapses: dict[int, Collapse] = {}
        ends = np.cumsum([len(trial.jobs) * max(len(trial.penalties), 1) for trial in trials])
        starts = np.r_[0, ends[:-1]]

        def score_trial(number: int, outcomes: list[Outcome]) -> None:
            trial, found = trials[number], list[Row | Answers]()
            if trial.penalties:
                scores = np.reshape(
                    [outcome.validation_score for outcome in outcomes], (len(trial.jobs), -1)
                )
                best = np.nan_to_num(scores, nan=np.inf).argmin(1)
                places = np.arange(len(best)) * len(trial.penalties) + best
                trials[number] = trial = trial._replace(
                    jobs=[self._jobs[starts[number] + place] for place in places]
                )
                outcomes = [outcomes[place] for place in places]
                chosen = statistics.median_low(trial.penalties[choice] for choice in best)
                found.append(trial.key.scored(f"penalty{trial.suffix}", chosen, len(best)))
            found[:0] = trial.score(trial, outcomes)
            if failed := [outcome.collapse for outcome in outcomes if outcome.collapse]:
                collapses[number] = failed[0]
                flag = trial.key.scored(f"collapsed{trial.suffix}", True, len(failed))
                languages = [row.language for row in found if isinstance(row, Row)]
                found += map(flag.about, dict.fromkeys(languages))
            findings[number] = [
                folder.predictions.pack(finding) if isinstance(finding, Answers) else finding
                for finding in found
            ]

        arrived: dict[int, dict[int, Outcome]] = {}
        with Worker(_TRIALS_AWAITING_SCORES) as scorer, contextlib.closing(self._train()) as own:
            for index, outcome in itertools.chain(own, self._handover.receive(self._others)):
                number = int(np.searchsorted(ends, index, "right"))
                arrived.setdefault(number, {})[index] = outcome
                if len(arrived[number]) == ends[number] - starts[number]:
                    outcomes = arrived.pop(number)
                    scorer.submit(score_trial, number, [outcomes[key] for key in sorted(outcomes)])
        self._handover.clear()
        for number, trial in enumerate(trials):
            folder.add(findings[number] if trial.jobs else trial.score(trial, []))
        folder.note(
            _collapse_notices([(trials[number], collapses[number]) for number in sorted(collapses)])
        )
        list_probes(folder, trials)
        for path in self._budget_file.parent.glob(".wave-bytes-*"):
            path.unlink(missing_ok=True)

    def _steady(self, budget: int) -> int:
        """That of an attempt that was stopped, if it still fits.

        Free memory varies, and on an accelerator other waves would round differently.
        """
        with contextlib.suppress(OSError, ValueError):
            if 0 < (earlier := int(self._budget_file.read_bytes())) <= _LEEWAY * budget:
                return earlier
        with atomic_write(self._budget_file) as file:
            file.write(str(budget).encode())
        return budget

    def _train(self) -> Generator[tuple[int, Outcome], None, None]:
        indices, jobs = list(self._own), list(self._own.values())
        if not jobs:
            return
        # A probe's share of the bar goes to the first job that uses it.
        work = {job.probe_id: job.work for job in jobs}
        with (
            progress_bar(f"Training {len(work):,} probes", sum(work.values())) as advance,
            contextlib.closing(self.scheduler.run(jobs, self._hosts.check_others)) as outcomes,
        ):
            for place, outcome in outcomes:
                yield indices[place], outcome
                advance(work.pop(jobs[place].probe_id, 0))


def _collapse_notices(collapses: Sequence[tuple[Trial[Any], Collapse]]) -> Iterator[str]:
    for encoder in dict.fromkeys(trial.key.encoder for trial, _ in collapses):
        own = [(trial, collapse) for trial, collapse in collapses if trial.key.encoder == encoder]
        trial, (probe, ridge) = own[0]
        remedy = "raise probe.max_epochs and probe.patience, or change probe.learning_rate"
        if not trial.jobs[0].settings.standardise:
            remedy = "--set probe.standardise=true"
        place = trial.task.title + f", layer {trial.key.layer}" * bool(trial.key.layer)
        yield (
            f"{len(own):,} probes of {encoder} failed to learn, so their scores say nothing about "
            f"it; each has a `collapsed` row. On {place}, the probe fits {probe:.0%} of its "
            f"training rows where ridge predicts {ridge:.0%}. In a new --out, try: {remedy}."
        )
