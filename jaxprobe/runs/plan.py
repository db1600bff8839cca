"""Everything a run will do, worked out and checked before any long work begins."""

import dataclasses
import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxprobe.analyses.base import Analysis, Study, Trial
from jaxprobe.analyses.general import baselines
from jaxprobe.analyses.registry import chosen
from jaxprobe.config.settings import Config
from jaxprobe.data.sentence import Sentence
from jaxprobe.probes.waves import AnyJob, reads_of
from jaxprobe.results.folder import RunFolder
from jaxprobe.runs.encoders import RunEncoder
from jaxprobe.runs.workbench import Workbench
from jaxprobe.tasks.sources.base import Experiment
from jaxprobe.tasks.task import Task
from jaxprobe.vectors.cache import cache_folder
from jaxprobe.vectors.demand import Lots
from jaxprobe.vectors.encoding import Encoding

_MOST_TOKENISED_IN_A_DRY_RUN = 20_000


class Round:
    """Trials whose jobs are scheduled together."""

    def __init__(self, trials: Sequence[Trial[Any]]) -> None:
        self.trials = list(trials)
        candidates = [trial.candidates() for trial in trials]
        self.jobs: list[AnyJob] = list(itertools.chain(*candidates))
        # Where each trial's jobs begin, and where the last one's end.
        self.starts = np.cumsum([0, *map(len, candidates)])
        self.lots = Lots(reads_of(self.jobs))

    def trial_of(self, job_index: int) -> int:
        return int(np.searchsorted(self.starts, job_index, "right")) - 1


@dataclasses.dataclass(frozen=True)
class Plan:
    bench: Workbench
    experiments: Sequence[Experiment]
    encoders: Mapping[str, RunEncoder]
    # Each study, with the vectors that it may read.
    encodings: dict[Study[Any], Encoding]
    # The first round, with any slow trials.
    trials: list[Trial[Any]]

    @property
    def config(self) -> Config:
        """For the keys that concern the machine, which all experiments share."""
        return self.experiments[0].config

    @property
    def devices(self) -> tuple[jax.Device, ...]:
        return self.bench.devices

    @functools.cached_property
    def first_round(self) -> Round:
        return Round([trial for trial in self.trials if not trial.is_slow])

    def studies(self, experiment: Experiment) -> list[Study[Any]]:
        return [study for study in self.encodings if study.experiment is experiment]

    @property
    def notices(self) -> list[str]:
        notices = [notice for experiment in self.experiments for notice in experiment.notices]
        notices += [notice for encoder in self.encoders.values() for notice in encoder.notices()]
        return list(dict.fromkeys(notices))


def make_plan(
    experiments: Sequence[Experiment],
    encoders: Mapping[str, RunEncoder],
    bench: Workbench,
    earlier: RunFolder | None,
    *,
    dry_run: bool = False,
) -> Plan:
    plan = Plan(bench, experiments, encoders, {}, [])
    by_entry = {encoder.entry: encoder for encoder in encoders.values()}
    for experiment in experiments:
        tokenise = not dry_run or len(experiment.items) <= _MOST_TOKENISED_IN_A_DRY_RUN
        if not tokenise:
            experiment.notices.append(
                "A dry run this large does not tokenise. The run will say which sentences an "
                "encoder skips or cuts."
            )
        studies: list[Study[Any]] = []
        for entry in experiment.config.encoders:
            study, encoding = _study(experiment, by_entry[entry], tokenise)
            study = dataclasses.replace(study, peers=studies, earlier=earlier)
            plan.encodings[study] = encoding
            studies.append(study)
        # Two analyses may plan the same trials.
        planners = {own.plan: (name, own) for name, own in chosen(experiment.config).items()}
        for study in studies:
            for name, analysis in planners.values():
                plan.trials.extend(analysis.plan(suited_part(study, name, analysis)))
            plan.trials.extend(baselines.first_token_marks(study))
        plan.trials.extend(baselines.plan(experiment))
    return plan


def suited_part(study: Study[Any], name: str, analysis: Analysis) -> Study[Any]:
    """Without the tasks whose kind of label the analysis cannot take."""
    for task in study.tasks:
        if task.objective not in analysis.objectives:
            study.note(f"{name} skips {task.name}: it cannot take {task.objective} as labels.")
    tasks = [task for task in study.tasks if task.objective in analysis.objectives]
    return dataclasses.replace(study, tasks=tasks)


def _study(
    experiment: Experiment, named: RunEncoder, tokenise: bool
) -> tuple[Study[Any], Encoding]:
    config, encoder, items = experiment.config, named.encoder, experiment.items
    shared: set[Sentence] = set()
    if tokenise:
        screening = named.screen(items)
        if screening.shared is not None:
            shared = set(itertools.compress(items.sentences, screening.shared.tolist()))
        items = items.without(screening.empty)
    tasks = [_with_shared_words(task.among(items), shared) for task in experiment.tasks]
    encoding = Encoding(cache_folder(config.cache_dir), encoder, named.label, items.sentences)
    readouts = named.readouts(config)
    study = Study(
        experiment,
        named.label,
        encoder.depth,
        items,
        tasks,
        readouts,
        encoding.vectors,
        model=encoder,
    )
    return study, encoding


def _with_shared_words(task: Task, shared: set[Sentence]) -> Task:
    """Marks the items whose pieces also hold other words."""
    if not shared:
        return task
    tables = [table.sentences for table in (task.items, task.partners) if table]
    marks = np.any([[word in shared for word in words] for words in tables], axis=0)
    return dataclasses.replace(task, shared_words=marks) if marks.any() else task
