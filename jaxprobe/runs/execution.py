"""One host's jobs, wave by wave: encode what a wave needs, train on it, and let it go."""

import contextlib
import dataclasses
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax

from jaxprobe.encoders.base import Encoder
from jaxprobe.probes.calculation import Calculation
from jaxprobe.probes.job import Job
from jaxprobe.probes.training.checkpoints import Checkpoints
from jaxprobe.probes.training.scheduler import Scheduler
from jaxprobe.probes.waves import AnyJob, VectorTable, Wave, matrices_of, reads_of
from jaxprobe.results.folder import CALCULATIONS_FOLDER, PROBES_FOLDER
from jaxprobe.runs.clock import Clock
from jaxprobe.runs.handover import divide
from jaxprobe.runs.needs import Needs, needs_of
from jaxprobe.runs.plan import Plan, Round
from jaxprobe.system import devices
from jaxprobe.system.background import interleaved
from jaxprobe.system.files import atomic_write
from jaxprobe.system.hosts import Hosts
from jaxprobe.system.memory import release_memory
from jaxprobe.system.progress import progress_bar
from jaxprobe.vectors.demand import Demand, demand_of
from jaxprobe.vectors.store import Placed, Store
from jaxprobe.vectors.writer import CacheWriter

Outcomes = Generator[tuple[int, Any], None, None]
Jobs = Mapping[int, AnyJob]

_LEEWAY = 1.05
_WAVE_BYTES_FILE = ".wave-bytes"


class Execution:
    """A context, at whose end the cache has all that it was given."""

    def __init__(self, plan: Plan, needs: Needs, out: Path, hosts: Hosts, clock: Clock) -> None:
        config = plan.config
        self._plan, self._out, self._hosts, self._clock = plan, out, hosts, clock
        self._first_needs, self._rounds, self._keeps_models = needs, 0, True
        backlog = needs.budget.awaiting_the_disk
        self._writer = CacheWriter(needs.cache_room, config.checkpoint_seconds, backlog)
        self._store = Store(self._writer, hosts, self._make_room_for)
        self._counts_before = self._token_counts()
        # CPU devices share one table. An accelerator has its own, with what its own jobs read.
        is_shared = devices.shares_host_memory(plan.devices[0])
        lanes = [plan.devices] if is_shared else [(device,) for device in plan.devices]
        self._schedulers = [
            Scheduler(
                lane,
                needs.wave_bytes,
                Checkpoints(out / PROBES_FOLDER, config.checkpoint_seconds),
                jobs_per_device=config.jobs_per_device,
                matmul_precision=config.matmul_precision,
            )
            for lane in lanes
        ]

    def __enter__(self) -> "Execution":
        return self

    def __exit__(self, *details: Any) -> None:
        for named in self._plan.encoders.values():
            named.encoder.forget_tokens()
        self._writer.__exit__(*details)

    def wait_for_cache(self) -> None:
        self._writer.wait()
        self._clock.end("encode")

    def outcomes(self, round_: Round, own: Jobs, after_wave: Callable[[], None]) -> Outcomes:
        """The index and outcome of each of this host's jobs. Every host must call it."""
        needs, lots = self._needs(round_), round_.lots
        left = {}
        for index, job in own.items():
            stored = (
                job.load(self._out / CALCULATIONS_FOLDER) if isinstance(job, Calculation) else None
            )
            if stored is None:
                left[index] = job
            else:
                yield index, stored
        indices = list(left)
        waves = needs.waves(list(left.values()), round_)
        self._keeps_models = needs.keeps_models(waves) and not needs.encodes_first
        self._fill_cache_if_needed(round_, needs)
        by_wave = [
            {indices[place]: left[indices[place]] for place in wave.job_indices} for wave in waves
        ]
        demands = [demand_of(reads_of(jobs.values())) for jobs in by_wave]
        for number, (wave, jobs) in enumerate(zip(waves, by_wave, strict=True)):
            if number:
                after_wave()
                release_memory()
            lanes = self._lanes(jobs, waves, needs)
            for lane in lanes:
                lane.prepare()
            later = [
                read
                for demand in demands[number + 1 :]
                for read in demand.items()
                if read[0].origin
            ]
            spare = min(needs.wave_bytes - wave.nbytes, needs.budget.host)
            with self._store.loaded(_placed(lanes, demands[number]), lots, later, spare):
                self._clock.end("encode")
                yield from self._train(lanes)
                yield from self._calculate(round_, jobs)
            del lanes
            self._clock.end("probe")

    def record(self) -> dict[str, Any]:
        """For run.json. Every host must call it."""
        total, schedulers = self._hosts.total, self._schedulers
        counts = zip(self._token_counts(), self._counts_before, strict=True)
        tokens, slots = (total(now - before) for now, before in counts)
        steps = total(sum(scheduler.steps for scheduler in schedulers))
        slot_steps = total(sum(scheduler.slot_steps for scheduler in schedulers))
        encoders = self._plan.encoders
        return {
            "sentences_encoded": total(self._store.encoded),
            "probe_steps": steps,
            "utilisation": {
                "tokens": _share(tokens, slots),
                "probe_steps": _share(steps, slot_steps),
            },
            "batch_sizes": {
                "tokens_per_device": {
                    label: own.encoder.tokens_per_device for label, own in encoders.items()
                },
                "jobs_per_device": max(scheduler.widest for scheduler in schedulers),
            },
        }

    def forget_attempt(self) -> None:
        """Once all is done, a later run need not repeat this one's waves."""
        for path in (self._out / PROBES_FOLDER).glob(f"{_WAVE_BYTES_FILE}-*"):
            path.unlink(missing_ok=True)

    def _needs(self, round_: Round) -> Needs:
        """With the waves of an attempt that was stopped, if they still fit.

        Free memory varies, and on an accelerator other waves would round differently.
        """
        needs = self._first_needs
        if round_ is not self._plan.first_round:
            self._writer.wait()
            needs = needs_of(self._plan, round_, needs.budget, self._out)
            needs = dataclasses.replace(needs, cache_room=int(self._writer.room))
        self._rounds += 1
        path = self._out / PROBES_FOLDER / f"{_WAVE_BYTES_FILE}-{self._hosts.index}-{self._rounds}"
        with contextlib.suppress(OSError, ValueError):
            if 0 < (earlier := int(path.read_bytes())) <= _LEEWAY * needs.wave_bytes:
                return dataclasses.replace(needs, wave_bytes=earlier)
        with atomic_write(path) as file:
            file.write(str(needs.wave_bytes).encode())
        return needs

    def _fill_cache_if_needed(self, round_: Round, needs: Needs) -> None:
        """Hosts share their encoding through the cache, if it has room."""
        hosts = self._hosts
        if hosts.total(int(not needs.fits_in_cache)):
            self._writer.room /= hosts.count
        elif needs.encodes_first or hosts.count > 1:
            for encoding in round_.lots.of:
                self._store.fill_cache(encoding, round_.lots)
            if not self._keeps_models:
                self._plan.bench.release_all_but()
            self._clock.end("encode")

    def _make_room_for(self, encoder: Encoder) -> None:
        if not self._keeps_models:
            self._plan.bench.release_all_but([encoder])

    def _lanes(self, jobs: Jobs, waves: Sequence[Wave], needs: Needs) -> list["_Lane"]:
        """Calculations run on the first device."""
        probes = {index: job for index, job in jobs.items() if isinstance(job, Job)}
        lane_of = dict(
            zip(probes, divide(list(probes.values()), len(self._schedulers)), strict=True)
        )
        lanes = []
        for number, scheduler in enumerate(self._schedulers):
            own = {index: job for index, job in jobs.items() if lane_of.get(index, 0) == number}
            by_width = defaultdict(list)
            for matrix in dict.fromkeys(
                matrix for job in own.values() for matrix in matrices_of(job)
            ):
                by_width[matrix.width].append(matrix)
            # Tables of one size share their compiled programs.
            rows = {width: _most_rows(waves, width) for width in by_width}
            is_too_large = (
                4 * sum(width * count for width, count in rows.items()) > needs.wave_bytes
            )
            if len(self._schedulers) > 1 or (is_too_large and needs.budget.device):
                rows = dict.fromkeys(rows, 0)
            mesh = devices.mesh_of(scheduler.devices)
            tables = {
                width: VectorTable(own_matrices, mesh, rows[width], fill=False)
                for width, own_matrices in by_width.items()
            }
            lanes.append(_Lane(scheduler, own, tables))
        return lanes

    def _train(self, lanes: Sequence["_Lane"]) -> Outcomes:
        probes = {
            index: job for lane in lanes for index, job in lane.jobs.items() if isinstance(job, Job)
        }
        if not probes:
            return
        # A probe's share of the bar goes to the first job that uses it.
        work = {job.probe_id: job.work for job in probes.values()}
        running = interleaved([lane.train(self._hosts.check_others) for lane in lanes])
        with (
            progress_bar(f"Training {len(work):,} probes", sum(work.values())) as advance,
            contextlib.closing(running),
        ):
            for index, outcome in running:
                yield index, outcome
                advance(work.pop(probes[index].probe_id, 0))

    def _calculate(self, round_: Round, jobs: Jobs) -> Outcomes:
        sharers: dict[str, dict[int, Calculation]] = defaultdict(dict)
        for index, job in sorted(jobs.items()):
            if isinstance(job, Calculation):
                sharers[job.id][index] = job
        if not sharers:
            return
        names = dict.fromkeys(
            round_.trials[round_.trial_of(min(own))].key.analysis for own in sharers.values()
        )
        with progress_bar(f"Working out {', '.join(names)}", len(sharers)) as advance:
            for own in sharers.values():
                index, job = next(iter(own.items()))
                if job.runs_model:
                    label = round_.trials[round_.trial_of(index)].key.encoder
                    self._make_room_for(self._plan.encoders[label].encoder)
                with jax.default_device(self._plan.devices[0]):
                    arrays = job.run(self._out / CALCULATIONS_FOLDER)
                yield from ((index, arrays) for index in own)
                self._hosts.check_others()
                advance(1)

    def _token_counts(self) -> tuple[int, int]:
        """Without and with padding. A model that is kept goes on counting from run to run."""
        encoders = {named.encoder for named in self._plan.encoders.values()}
        return sum(own.real_tokens for own in encoders), sum(own.token_slots for own in encoders)


@dataclasses.dataclass
class _Lane:
    """Devices that share their tables, which are by width, and their part of a wave."""

    scheduler: Scheduler
    jobs: Jobs
    tables: dict[int, VectorTable]

    def prepare(self) -> None:
        """The trainer compiles while the encoder runs."""
        for width, table in self.tables.items():
            if probes := self.probes(width):
                self.scheduler.prepare(probes.values(), table)

    def train(self, between_epochs: Callable[[], None]) -> Outcomes:
        """However it ends, the probes that have finished are saved."""
        try:
            for width, table in self.tables.items():
                if probes := self.probes(width):
                    yield from self.scheduler.run_on(probes, table, between_epochs)
        finally:
            assert self.scheduler.checkpoints
            self.scheduler.checkpoints.flush()

    def probes(self, width: int) -> dict[int, Job]:
        return {
            index: job
            for index, job in self.jobs.items()
            if isinstance(job, Job) and job.vectors[0].width == width
        }


def _placed(lanes: Sequence[_Lane], whole_demand: Demand) -> list[Placed]:
    def of(lane: _Lane) -> Iterator[Placed]:
        demand = whole_demand if len(lanes) == 1 else demand_of(reads_of(lane.jobs.values()))
        for table in lane.tables.values():
            yield from (
                (matrix, demand[matrix], table, start) for matrix, start in table.start_of.items()
            )

    return [placed for lane in lanes for placed in of(lane)]


def _most_rows(waves: Sequence[Wave], width: int) -> int:
    return max(sum(own.count for own in wave.matrices if own.width == width) for wave in waves)


def _share(used: int, room: int) -> float | None:
    return round(used / room, 4) if room else None
