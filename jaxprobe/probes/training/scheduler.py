"""The host's side of the trainer: which job trains where, and when."""

import dataclasses
import time
from collections import defaultdict, deque
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from pathlib import Path

import jax

from jaxprobe.probes.checkpoints import Checkpoints
from jaxprobe.probes.job import Job, Outcome, TrainedProbe
from jaxprobe.probes.prediction import Predictor
from jaxprobe.probes.ridge import fit_ridges
from jaxprobe.probes.training.slots import Slots
from jaxprobe.probes.training.trainer import Bucket, JobState, state_layout
from jaxprobe.probes.waves import VectorTable, plan_waves
from jaxprobe.system.devices import fastest_size, mesh_of, tuning_for
from jaxprobe.system.hashing import digest
from jaxprobe.system.memory import release_memory

# The devices report after this many steps, or products of a weight and an input for one job. Either
# takes a second or two.
_MOST_STEPS_UNATTENDED = 8192
_MOST_PRODUCTS_UNATTENDED = 2 * 10**10
# Each width is compiled for, and very narrow batches are hardly faster.
_MOST_HALVINGS = 3
_TRIED_WIDTHS = (16, 32, 64, 128, 256)

# Probes that are ready. An empty list says that the devices have just been given work.
Finished = list[tuple[Job, TrainedProbe]]


class Timetable:
    """Which jobs train in each epoch, and how many slots a device then has.

    A job starts as soon as a slot is free, and the batch is halved as soon as the rest fit. Batches
    of different widths may round differently, so the timetable depends only on the epochs at which
    jobs stop. A resumed run goes through it again, and skips the epochs that are done.
    """

    def __init__(self, jobs: Sequence[Job], widest: int, devices: int) -> None:
        self._devices = devices
        first = min(widest, -(-len(jobs) // devices))
        self.widths = sorted({-(-first // 2**halvings) for halvings in range(_MOST_HALVINGS + 1)})
        # Slots wait for each other at the end of an epoch, so neighbours should be alike in size.
        self.waiting = deque(sorted(jobs, key=lambda job: (-job.steps_per_epoch, job.probe_id)))
        # How many epochs each has had.
        self.active: dict[Job, int] = {}

    def admit(self) -> list[Job]:
        """Starts as many jobs as there is room for."""
        room = self.widths[-1] * self._devices - len(self.active)
        admitted = [self.waiting.popleft() for _ in range(min(room, len(self.waiting)))]
        self.active |= dict.fromkeys(admitted, 0)
        return admitted

    @property
    def width(self) -> int:
        return next(width for width in self.widths if width * self._devices >= len(self.active))

    def epochs_unchanged(self, assured: Sequence[int]) -> int:
        """How long it will surely stay as it is, if the active jobs last `assured` epochs."""
        if self.waiting:
            return min(assured)
        if narrower := self.widths[: self.widths.index(self.width)]:
            return sorted(assured, reverse=True)[narrower[-1] * self._devices]
        return max(job.settings.max_epochs for job in self.active)

    def move_on(self, epochs: int, ended: Sequence[Job]) -> None:
        self.active = {job: had + epochs for job, had in self.active.items()}
        for job in ended:
            del self.active[job]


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
    # By default one on a CPU, and on an accelerator the winner of a trial.
    jobs_per_device: int | None = None
    matmul_precision: str = "highest"
    # Where that trial is remembered.
    cache_dir: Path | None = None
    # Optimiser steps taken so far by jobs that were still training.
    steps: int = dataclasses.field(default=0, init=False)
    # Steps that there was room for meanwhile, in all slots of all devices.
    slot_steps: int = dataclasses.field(default=0, init=False)
    # The most jobs that a device may train at once.
    widest: int = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        self.widest = self.jobs_per_device or tuning_for(self.devices[0].platform).jobs_per_device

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

    def run_on(
        self, jobs: Mapping[int, Job], table: VectorTable, between_epochs: Callable[[], None]
    ) -> Iterator[tuple[int, Outcome]]:
        sharers: dict[str, dict[int, Job]] = defaultdict(dict)
        for index, job in jobs.items():
            sharers[job.probe_id][index] = job
        firsts = [next(iter(group.values())) for group in sharers.values()]
        predictor = Predictor(table, self.matmul_precision)
        for finished in self._probes(firsts, table):
            between_epochs()
            for job, probe in finished:
                yield from predictor.add(sharers[job.probe_id], probe)
            if not finished:
                yield from predictor.collect()
        yield from predictor.finish()

    def _probes(self, jobs: Sequence[Job], table: VectorTable) -> Iterator[Finished]:
        """Each job's probe: stored, solved or trained."""
        buckets: dict[Bucket, list[Job]] = defaultdict(list)
        solved = []
        for job in jobs:
            if job.ridge_penalty is None:
                buckets[Bucket.of(job, self.matmul_precision)].append(job)
            elif probe := self._stored(job):
                yield [(job, probe)]
            else:
                solved.append(job)
        for job, probe in fit_ridges(solved, table):
            self._keep([(job, probe)], dict)
            yield [(job, probe)]
        for bucket, members in buckets.items():
            cohort = digest(sorted(job.probe_id for job in members))
            untrained, ended = [], {}
            for job in members:
                if probe := self._stored(job):
                    if probe.cohort == cohort:
                        ended[job] = probe.epochs
                    yield [(job, probe)]
                else:
                    untrained.append(job)
            if untrained:
                yield from self._train(bucket, untrained, ended, cohort, table)

    def _train(
        self,
        bucket: Bucket,
        jobs: list[Job],
        ended: dict[Job, int],
        cohort: str,
        table: VectorTable,
    ) -> Iterator[Finished]:
        """`ended` has the epochs of the jobs that an earlier attempt at this cohort finished."""
        devices, members = len(self.devices), [*jobs, *ended]
        widest = self._widest_for(bucket, members, table)
        # With one job to a device, when a job trains cannot change its arithmetic.
        replays = widest > 1 and len(members) > devices
        timetable = Timetable(members if replays else jobs, widest, devices)
        slots, saved = Slots(bucket, jobs, table), {}
        done_before = dict(ended)
        while timetable.waiting or timetable.active:
            for job in timetable.admit():
                if job not in ended and (state := self._saved_state(bucket, job)):
                    saved[job], done_before[job] = state, int(state.epochs) * replays
            ahead = {job: done_before.get(job, 0) - had for job, had in timetable.active.items()}
            skipped = {job: epochs for job, epochs in ahead.items() if epochs > 0}
            epochs, finished = min(skipped.values(), default=_MOST_STEPS_UNATTENDED), []
            if training := [job for job in ahead if job not in skipped]:
                slots.hold(training, timetable.width, saved)
                saved = {job: state for job, state in saved.items() if job in skipped}
                assured = [*skipped.values(), *map(slots.assured_epochs, training)]
                unchanged = timetable.epochs_unchanged(assured)
                epochs = min(epochs, unchanged, _epochs_unattended(bucket, training))
                if self.checkpoints and self.checkpoints.is_due:
                    epochs = min(epochs, *assured)  # a save should not wait for long
                slots.advance(epochs)
                yield []
                progress = slots.wait()
                self.steps += progress.steps
                self.slot_steps += progress.slot_steps
                finished = slots.release(progress.stopped, cohort)
                self._keep(finished, slots.states)
            passed = [job for job in skipped if job in ended and skipped[job] == epochs]
            timetable.move_on(epochs, [*passed, *(job for job, _ in finished)])
            if finished:
                yield finished

    def _widest_for(self, bucket: Bucket, jobs: Sequence[Job], table: VectorTable) -> int:
        device, count = self.devices[0], len(self.devices)
        if self.jobs_per_device or tuning_for(device.platform).jobs_per_device == 1:
            return self.widest
        if len(jobs) <= _TRIED_WIDTHS[0] * count:  # they all fit, whichever would win
            return _TRIED_WIDTHS[0]

        def steps_per_second(width: int) -> float:
            settings = jobs[0].settings.model_copy(update={"max_epochs": 2, "patience": 2})
            copies = [dataclasses.replace(jobs[0], settings=settings) for _ in range(width * count)]
            slots = Slots(bucket, copies, table)
            slots.hold(copies, width, {})
            for _ in range(2):  # the first epoch compiles
                began = time.perf_counter()
                slots.advance(1)
                steps = slots.wait().steps
            return steps / (time.perf_counter() - began)

        name = f"jobs of {bucket}"
        self.widest = fastest_size(name, device, _TRIED_WIDTHS, steps_per_second, self.cache_dir)
        return self.widest

    def _stored(self, job: Job) -> TrainedProbe | None:
        return self.checkpoints.load_trained(job.probe_id) if self.checkpoints else None

    def _saved_state(self, bucket: Bucket, job: Job) -> JobState | None:
        return self.checkpoints.load_state(job, state_layout(bucket)) if self.checkpoints else None

    def _keep(self, finished: Finished, states: Callable[[], dict[Job, JobState]]) -> None:
        if self.checkpoints:
            for job, probe in finished:
                self.checkpoints.add_trained(job, probe)
            if self.checkpoints.is_due:
                self.checkpoints.save(states())


def _epochs_unattended(bucket: Bucket, jobs: Sequence[Job]) -> int:
    steps = max(job.steps_per_epoch for job in jobs)
    products = max(job.work for job in jobs) * bucket.head.weight_count
    return max(1, min(_MOST_STEPS_UNATTENDED // steps, _MOST_PRODUCTS_UNATTENDED // products))
