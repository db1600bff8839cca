"""The host's side of the trainer: which jobs are loaded, solved or trained, and saving them."""

import dataclasses
from collections import defaultdict, deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from functools import partial

import jax

from jaxprobe.probes.convex import Solver, problems_by_shape
from jaxprobe.probes.job import Finished, Job, Outcome, distinct
from jaxprobe.probes.prediction import Predictor
from jaxprobe.probes.programs import runs_on_cpu
from jaxprobe.probes.ridge import fit_ridges
from jaxprobe.probes.training.checkpoints import Checkpoints
from jaxprobe.probes.training.layout import Bucket, layouts
from jaxprobe.probes.training.slots import Slots
from jaxprobe.probes.waves import VectorTable, plan_waves
from jaxprobe.system.devices import mesh_of
from jaxprobe.system.memory import release_memory

# Jobs, and how to make what fits them. Only one at a time holds memory.
_Fitters = list[tuple[list[Job], Callable[[], Solver | Slots]]]


@dataclasses.dataclass
class Scheduler:
    """Trains jobs on some devices, and tests the probes.

    Example:
        >>> outcomes = Scheduler(select_devices(), memory_budget=10**9).outcomes(jobs)
    """

    devices: tuple[jax.Device, ...]
    # Bytes of vectors that may be loaded at once.
    memory_budget: int
    checkpoints: Checkpoints | None = None
    # The most that step together. By default one on a CPU, and up to 256 on an accelerator.
    jobs_per_device: int | None = None
    matmul_precision: str = "auto"
    # Optimiser steps taken so far by jobs that were still training.
    steps: int = dataclasses.field(default=0, init=False)
    # Steps that there was room for meanwhile, in all slots of all devices.
    slot_steps: int = dataclasses.field(default=0, init=False)
    # The most jobs that a device has been set to train at once.
    widest: int = dataclasses.field(default=1, init=False)

    def run(
        self, jobs: Sequence[Job], between_epochs: Callable[[], None] = lambda: None
    ) -> Generator[tuple[int, Outcome], None, None]:
        """Yields each job's index and outcome as it finishes. Identical probes train once.

        `between_epochs` is called whenever the devices report. However the run ends, the probes
        that have finished are saved.
        """
        waves = plan_waves(jobs, self.memory_budget)
        try:
            for number, wave in enumerate(waves):
                if number:
                    release_memory()  # of the last wave
                rows = max(other.rows for other in waves if other.width == wave.width)
                yield from self.run_on(
                    {index: jobs[index] for index in wave.job_indices},
                    VectorTable(wave.matrices, mesh_of(self.devices), rows),
                    between_epochs,
                )
        finally:
            if self.checkpoints:
                self.checkpoints.flush()

    def outcomes(self, jobs: Sequence[Job]) -> list[Outcome]:
        """Every outcome, in the order of `jobs`."""
        finished = dict(self.run(jobs))
        return [finished[index] for index in range(len(jobs))]

    def prepare(self, jobs: Iterable[Job], table: VectorTable) -> None:
        """Sets compiling, on other threads, what `run_on` will need. `table` need not be filled."""
        self._prepared(list(jobs), table)

    def run_on(
        self, jobs: Mapping[int, Job], table: VectorTable, between_epochs: Callable[[], None]
    ) -> Iterator[tuple[int, Outcome]]:
        sharers: dict[str, dict[int, Job]] = defaultdict(dict)
        for index, job in jobs.items():
            sharers[job.probe_id][index] = job
        fitters, predictor = self._prepared(list(jobs.values()), table)
        for finished in self._probes(distinct(jobs.values()), fitters, table):
            between_epochs()
            for job, probe in finished:
                yield from predictor.add(sharers[job.probe_id], probe)
            if not finished:
                yield from predictor.collect()
        yield from predictor.finish()

    @property
    def _precision(self) -> str:
        """A probe's products are small and bound by memory, so splitting them gains nothing."""
        return "highest" if self.matmul_precision == "auto" else self.matmul_precision

    def _prepared(self, jobs: Sequence[Job], table: VectorTable) -> tuple[_Fitters, Predictor]:
        """Shapes follow from all jobs, stored or not, so that a resumed run rounds the same."""
        probes, buckets = distinct(jobs), defaultdict(list)
        for job in probes:
            if job.ridge_penalty is None and not job.is_solved:
                buckets[Bucket.of(job, self._precision)].append(job)
        makers: _Fitters = []
        for shape, groups in problems_by_shape([job for job in probes if job.is_solved], table):
            members = [job for group in groups for job in group]
            makers.append((members, partial(Solver, shape, groups, table)))
        for bucket, members in buckets.items():
            devices, is_cpu = len(self.devices), runs_on_cpu(table.mesh)
            chosen = layouts(bucket, members, devices, self.jobs_per_device, is_cpu)
            self.widest = max(self.widest, chosen[0].width)
            makers.append((members, partial(Slots, chosen, members, table)))
        for members, make in makers:
            if not (
                self.checkpoints
                and all(self.checkpoints.has_trained(job.probe_id) for job in members)
            ):
                make()
        return makers, Predictor(jobs, table, self._precision)

    def _probes(self, jobs: list[Job], fitters: _Fitters, table: VectorTable) -> Iterator[Finished]:
        """Each job's probe: stored, solved or trained. An empty list says that devices are busy."""
        missing = dict[Job, None]()
        for job in jobs:
            if self.checkpoints and (probe := self.checkpoints.load_trained(job.probe_id)):
                yield [(job, probe)]
            else:
                missing[job] = None
        for pair in fit_ridges([job for job in missing if job.ridge_penalty is not None], table):
            yield self._kept([pair])
        for members, make in fitters:
            if not (wanted := [job for job in members if job in missing]):
                continue
            if isinstance(fitter := make(), Solver):
                yield from map(self._kept, fitter.solve(set(wanted)))
            else:
                yield from self._train(fitter, wanted)

    def _train(self, slots: Slots, jobs: list[Job]) -> Iterator[Finished]:
        checkpoints = self.checkpoints
        # The longest go first, so that the last ones end close together.
        waiting = deque(sorted(jobs, key=lambda job: (-job.steps_per_epoch, job.probe_id)))
        steps, slot_steps, finished = self.steps, self.slot_steps, Finished()
        while waiting or slots.is_busy:
            slots.admit(waiting, checkpoints.load_state if checkpoints else None)
            slots.advance()
            yield []
            if finished:
                yield finished
            is_due = bool(checkpoints and checkpoints.is_due)
            finished = slots.collect(drains=is_due)
            if checkpoints:
                checkpoints.add_trained(finished)
                if is_due:
                    checkpoints.save(slots.states())
            self.steps, self.slot_steps = steps + slots.steps, slot_steps + slots.slot_steps
        yield finished

    def _kept(self, solved: Finished) -> Finished:
        if self.checkpoints:
            self.checkpoints.add_trained(solved)
            if self.checkpoints.is_due:
                self.checkpoints.save({})
        return solved
