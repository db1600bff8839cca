"""`shuffled`: the probe again, with vectors dealt out to sentences at random.

A negative control. Its scores are what the pipeline gives when the vectors say nothing.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxprobe.analyses.base import (
    Analysis,
    Study,
    Trial,
)
from jaxprobe.probes.job import Job
from jaxprobe.results import scores as arrange


def plan(study: Study[Any]) -> Iterator[Trial[Any]]:
    for task in study.tasks:
        for trial in study.trials("shuffled", task):
            yield trial.changing_jobs(_dealt)


def _dealt(job: Job) -> Job:
    parts = (job.train, job.validation, job.test)
    rows = np.random.default_rng(job.random_key).permutation(
        np.concatenate([part.rows for part in parts])
    )
    hands = np.split(rows, np.cumsum([len(part) for part in parts[:-1]]))
    train, validation, test = (
        dataclasses.replace(part, rows=hand) for hand, part in zip(hands, parts, strict=True)
    )
    return dataclasses.replace(job, train=train, validation=validation, test=test, checked=False)


ANALYSIS = Analysis(
    plan=plan, show=lambda runs: arrange.task_views(runs, "shuffled", "shuffled vectors")
)
