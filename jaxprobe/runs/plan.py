"""Everything a run will do, worked out and checked before any long work begins."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxprobe.analyses.base import Analysis, Study, Trial
from jaxprobe.analyses.general import baselines
from jaxprobe.analyses.registry import chosen
from jaxprobe.config.settings import Config
from jaxprobe.encoders.base import Encoder
from jaxprobe.probes.job import Job
from jaxprobe.results.folder import RunFolder
from jaxprobe.results.tables import Row
from jaxprobe.runs.encoders import RunEncoder
from jaxprobe.tasks.items import Items
from jaxprobe.tasks.sources.base import Experiment
from jaxprobe.vectors.cache import cache_folder
from jaxprobe.vectors.store import Features

_MOST_TOKENISED_IN_A_DRY_RUN = 20_000


class Encoding(NamedTuple):
    """The vectors that one study needs."""

    study: Study[Any]
    encoder: Encoder
    features: Features


@dataclasses.dataclass(frozen=True)
class Plan:
    devices: tuple[jax.Device, ...]
    experiments: Sequence[Experiment]
    encoders: Mapping[str, RunEncoder]
    encodings: list[Encoding]
    trials: list[Trial[Any]]

    @property
    def config(self) -> Config:
        """For the keys that concern the machine, which all experiments share."""
        return self.experiments[0].config

    @functools.cached_property
    def jobs(self) -> list[Job]:
        return [job for trial in self.trials for job in trial.candidates()]

    def studies(self, experiment: Experiment) -> list[Study[Any]]:
        return [study for study, *_ in self.encodings if study.experiment is experiment]

    @property
    def notices(self) -> list[str]:
        notices = [notice for experiment in self.experiments for notice in experiment.notices]
        notices += [notice for encoder in self.encoders.values() for notice in encoder.notices()]
        return list(dict.fromkeys(notices))


def make_plan(
    experiments: Sequence[Experiment],
    encoders: Mapping[str, RunEncoder],
    devices: tuple[jax.Device, ...],
    earlier: RunFolder | None,
    *,
    dry_run: bool = False,
) -> Plan:
    plan = Plan(devices, experiments, encoders, [], [])
    by_entry = {encoder.entry: encoder for encoder in encoders.values()}
    for experiment in experiments:
        analyses = chosen(experiment.config)
        tokenise = not dry_run or len(experiment.items) <= _MOST_TOKENISED_IN_A_DRY_RUN
        if not tokenise:
            experiment.notices.append(
                "A dry run this large does not tokenise. The run will say which sentences an "
                "encoder skips or cuts."
            )
        for named in (by_entry[entry] for entry in experiment.config.encoders):
            usable = named.usable_part(experiment.items) if tokenise else experiment.items
            encoding = _plan_encoding(experiment, named, items_read(experiment, usable), earlier)
            plan.encodings.append(encoding)
            # Two analyses may plan the same trials.
            for name, analysis in {
                analysis.plan: (name, analysis) for name, analysis in analyses.items()
            }.values():
                plan.trials.extend(analysis.plan(suited_part(encoding.study, name, analysis)))
            plan.trials.extend(_first_token_warnings(encoding))
        plan.trials.extend(baselines.plan(experiment))
    return plan


def suited_part(study: Study[Any], name: str, analysis: Analysis) -> Study[Any]:
    """Without the tasks whose kind of label the analysis cannot take."""
    for task in study.tasks:
        if task.objective not in analysis.objectives:
            study.note(f"{name} skips {task.name}: it cannot take {task.objective} as labels.")
    tasks = [task for task in study.tasks if task.objective in analysis.objectives]
    return dataclasses.replace(study, tasks=tasks)


def _first_token_warnings(encoding: Encoding) -> Iterator[Trial[Any]]:
    """A word's first piece has seen what comes before it, but a sentence's has seen nothing."""
    study, encoder, _ = encoding
    if encoder.causal and any(readout.pooling == "first" for readout in study.readouts):
        for task in (task for task in study.tasks if task.suite != "word"):
            study.note(
                f"{study.encoder} reads left to right, so its scores under `first` pooling mean "
                "nothing. Use --pooling=last, weighted or mean."
            )
            key = Row.of(task, "probe", study.encoder)._replace(pooling="first")
            yield Trial(key, task, (), lambda trial, _: [trial.key.scored("meaningless", True, 1)])


def items_read(experiment: Experiment, items: Items) -> Items:
    """Leaves out the items that no analysis of this run reads."""
    config, read = experiment.config, np.zeros(len(items), bool)
    for analysis in chosen(config).values():
        if analysis.rows:
            read[analysis.rows(experiment, items)] = True
        else:
            others = set(experiment.extra_languages).difference(analysis.languages(config))
            read |= ~np.isin(items.languages, list(others))
    return items.without(~read)


def _plan_encoding(
    experiment: Experiment, named: RunEncoder, items: Items, earlier: RunFolder | None
) -> Encoding:
    config, encoder = experiment.config, named.encoder
    tasks = [task.among(items) for task in experiment.tasks]
    study = Study(
        experiment, named.label, encoder.depth, items, tasks, named.readouts(config, earlier)
    )
    wanted = (analysis.readouts(study, earlier) for analysis in chosen(config).values())
    readouts = list(dict.fromkeys(readout for own in wanted for readout in own))
    features = Features(cache_folder(config.cache_dir), encoder, items.sentences, readouts)
    return Encoding(
        dataclasses.replace(study, vectors=features.vectors, model=encoder), encoder, features
    )
