"""The host's side of the trainer: which job trains where, and when."""

import dataclasses
from collections import defaultdict, deque
from collections.abc import Callable, Generator, Iterator, Sequence

import jax

from jaxprobe.devices import mesh_of, next_power_of_two
from jaxprobe.errors import JaxprobeError
from jaxprobe.memory import release_memory
from jaxprobe.probes.checkpoints import Checkpoints
from jaxprobe.probes.job import Job, Outcome, TrainedProbe, distinct
from jaxprobe.probes.prediction import predict
from jaxprobe.probes.ridge import fit_ridge
from jaxprobe.probes.slots import Slots
from jaxprobe.probes.trainer import Bucket
from jaxprobe.probes.waves import VectorTable, Wave, plan_waves
from jaxprobe.tuning import tuning_for

# Short epochs are queued several at a time, so that the devices do not wait for the host.
_MOST_STEPS_UNATTENDED = 4096


@dataclasses.dataclass
class Scheduler:
    devices: tuple[jax.Device, ...]
    # Bytes of vectors that may be loaded at once.
    memory_budget: int
    checkpoints: Checkpoints | None = None
    jobs_per_device: int | None = None
    matmul_precision: str = "highest"
    # Optimiser steps taken so far by jobs that were still training.
    steps: int = dataclasses.field(default=0, init=False)

    def run(
        self, jobs: Sequence[Job], between_epochs: Callable[[], None] = lambda: None
    ) -> Generator[tuple[int, Outcome], None, None]:
        """Yields each job's index and outcome as it finishes. Identical probes train once.

        However it ends, the probes that have finished are saved.
        """
        # Shapes follow from all the jobs, whatever the waves and whichever have finished. So a
        # bucket compiles once, and a resumed run does the very same arithmetic.
        self._members: dict[Bucket, list[Job]] = defaultdict(list)
        for job in distinct(jobs):
            if job.ridge_penalty is None:
                self._members[Bucket.of(job, self.matmul_precision)].append(job)
        self._between_epochs = between_epochs
        waves = plan_waves(jobs, self.memory_budget)
        try:
            for number, wave in enumerate(waves):
                if number:
                    release_memory()  # of the last wave
                rows = max(other.rows for other in waves if other.width == wave.width)
                yield from self._run_wave(wave, rows, jobs)
        finally:
            if self.checkpoints:
                self.checkpoints.flush()

    def outcomes(self, jobs: Sequence[Job]) -> list[Outcome]:
        """Every outcome, in the order of `jobs`."""
        finished = dict(self.run(jobs))
        return [finished[index] for index in range(len(jobs))]

    def _run_wave(
        self, wave: Wave, rows: int, jobs: Sequence[Job]
    ) -> Iterator[tuple[int, Outcome]]:
        table = VectorTable(wave.matrices, mesh_of(self.devices), rows)
        sharers: dict[str, list[int]] = defaultdict(list)
        for index in wave.job_indices:
            sharers[jobs[index].probe_id].append(index)
        firsts = [jobs[indices[0]] for indices in sharers.values()]
        for trained_job, probe in self._trained_probes(firsts, table):
            outcomes: dict[str, Outcome] = {}
            for index in sharers[trained_job.probe_id]:
                job = jobs[index]
                if job.test_id not in outcomes:
                    outcomes[job.test_id] = predict(job, probe, table, self.matmul_precision)
                yield index, outcomes[job.test_id]

    def _trained_probes(
        self, jobs: list[Job], table: VectorTable
    ) -> Iterator[tuple[Job, TrainedProbe]]:
        buckets: dict[Bucket, list[Job]] = defaultdict(list)
        for job in jobs:
            if self.checkpoints and (probe := self.checkpoints.load_trained(job.probe_id)):
                yield job, probe
            elif job.ridge_penalty is not None:
                probe = fit_ridge(job, job.ridge_penalty, table)
                if self.checkpoints:
                    self.checkpoints.add_trained(job, probe)
                    if self.checkpoints.is_due:
                        self.checkpoints.save({})
                yield job, probe
            else:
                buckets[Bucket.of(job, self.matmul_precision)].append(job)
        for bucket, members in buckets.items():
            yield from self._train_bucket(bucket, members, table)

    def _train_bucket(
        self, bucket: Bucket, jobs: list[Job], table: VectorTable
    ) -> Iterator[tuple[Job, TrainedProbe]]:
        # Slots wait for each other at the end of an epoch, so neighbours should be alike in size.
        waiting = deque(sorted(jobs, key=lambda job: job.steps_per_epoch, reverse=True))
        slot_count = self._slot_count(len(self._members[bucket]))
        slots = Slots(bucket, [*jobs, *self._members[bucket]], slot_count, table)
        training: dict[int, Job] = {}
        while waiting or training:
            for slot in range(slot_count):
                if waiting and slot not in training:
                    training[slot] = job = waiting.popleft()
                    state = slots.initial_state(job)
                    if self.checkpoints:
                        state = self.checkpoints.load_state(job, state)
                    slots.fill(slot, job, state)
            longest = max(job.steps_per_epoch for job in training.values())
            assured = min(slots.assured_epochs(slot, job) for slot, job in training.items())
            epochs = max(min(assured, _MOST_STEPS_UNATTENDED // longest), 1)
            running = slots.advance(epochs)
            self.steps += epochs * sum(job.steps_per_epoch for job in training.values())
            stopped = [(training.pop(slot), slot) for slot in list(training) if not running[slot]]
            finished = [(job, self._finish(job, slots, slot)) for job, slot in stopped]
            if self.checkpoints and self.checkpoints.is_due:
                self.checkpoints.save({job: slots.read(slot) for slot, job in training.items()})
            self._between_epochs()
            yield from finished

    def _slot_count(self, job_count: int) -> int:
        widest = self.jobs_per_device or tuning_for(self.devices[0].platform).jobs_per_device
        needed = next_power_of_two(-(-job_count // len(self.devices)))
        return min(widest, needed) * len(self.devices)

    def _finish(self, job: Job, slots: Slots, slot: int) -> TrainedProbe:
        state = jax.device_get(slots.read(slot))
        if not state.best_epoch:
            raise JaxprobeError(
                "A probe diverged: its validation loss was never finite. "
                "Lower its learning_rate, or check the scale of the vectors."
            )
        probe = TrainedProbe(state.best_weights, int(state.best_epoch), int(state.epochs))
        if self.checkpoints:
            self.checkpoints.add_trained(job, probe)
        return probe
