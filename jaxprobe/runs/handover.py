"""Dividing jobs between hosts or devices, and passing their outcomes from host to host."""

import dataclasses
import itertools
import shutil
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxprobe.probes.calculation import Arrays, Calculation
from jaxprobe.probes.job import Collapse, Outcome, TrainedProbe
from jaxprobe.probes.waves import AnyJob, matrices_of
from jaxprobe.system.files import atomic_write
from jaxprobe.system.hosts import Hosts

_PER_ITEM = [
    field.name for field in dataclasses.fields(Outcome) if field.name not in ("probe", "collapse")
]
_PROBE = "probe."


def divide(jobs: Sequence[AnyJob], count: int) -> list[int]:
    """Which of `count` workers does each job. Jobs on the same vectors stay together.

    Probes and calculations are measured in different units, so each kind is divided by itself.
    """
    if count == 1:
        return [0] * len(jobs)
    kinds: dict[type, dict[object, dict[str, int]]] = defaultdict(lambda: defaultdict(dict))
    for job in jobs:
        # An erased copy of a layer goes where the layer is.
        matrices = matrices_of(job)
        encoded = tuple(matrix for matrix in matrices if matrix.origin) or matrices
        kinds[type(job)][encoded][_work_id(job)] = 1 if isinstance(job, Calculation) else job.work
    worker_of = {}
    for by_vectors in kinds.values():
        work = {name: size for group in by_vectors.values() for name, size in group.items()}
        total = sum(work.values())
        for name, end in zip(work, itertools.accumulate(work.values()), strict=True):
            worker_of[name] = int((end - work[name] / 2) * count / total)
    return [worker_of[_work_id(job)] for job in jobs]


def outcome_id(job: AnyJob) -> str:
    """Jobs that share this have the same outcome."""
    if isinstance(job, Calculation):
        return job.id
    return f"{job.probe_id}-{job.test_id}-{job.checked:d}"


def _work_id(job: AnyJob) -> str:
    return job.id if isinstance(job, Calculation) else job.probe_id


class Handover:
    """A file for each outcome, in a folder that the first host clears."""

    def __init__(self, folder: Path, hosts: Hosts) -> None:
        self._folder, self._hosts = folder, hosts
        self._sent: set[str] = set()

    def clear(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def send(self, job: AnyJob, outcome: Outcome | Arrays) -> None:
        if (name := outcome_id(job)) not in self._sent:
            self._sent.add(name)
            arrays: dict[str, Any] = (
                _as_arrays(outcome) if isinstance(outcome, Outcome) else outcome
            )
            with atomic_write(self._folder / f"{name}.npz") as file:
                np.savez(file, allow_pickle=False, **arrays)

    def receive(self, jobs: Mapping[int, AnyJob], removes: bool) -> Iterator[tuple[int, Any]]:
        """Each job's index and outcome, as other hosts send them."""
        awaited: dict[str, list[int]] = defaultdict(list)
        for index, job in jobs.items():
            awaited[outcome_id(job)].append(index)

        def arrived() -> list[Path]:
            return [path for path in self._folder.glob("*.npz") if path.stem in awaited]

        while awaited:
            self._hosts.wait_until(lambda: bool(arrived()))
            for path in arrived():
                with np.load(path) as stored:
                    arrays = dict(stored)
                if removes:
                    path.unlink()
                indices = awaited.pop(path.stem)
                outcome = (
                    arrays if isinstance(jobs[indices[0]], Calculation) else _as_outcome(arrays)
                )
                yield from ((index, outcome) for index in indices)


def _as_arrays(outcome: Outcome) -> Arrays:
    arrays = {_PROBE + key: array for key, array in outcome.probe.as_arrays().items()}
    arrays |= {field: getattr(outcome, field) for field in _PER_ITEM}
    return arrays | {"collapse": np.array(outcome.collapse or ())}


def _as_outcome(arrays: Arrays) -> Outcome:
    per_item = {field: arrays.pop(field) for field in _PER_ITEM}
    accuracies = arrays.pop("collapse").tolist()
    probe = TrainedProbe.from_arrays(
        {key.removeprefix(_PROBE): array for key, array in arrays.items()}
    )
    return Outcome(probe, **per_item, collapse=Collapse(*accuracies) if accuracies else None)
