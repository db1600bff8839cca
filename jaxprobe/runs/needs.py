"""What a round needs in memory and on disk, and the waves that follow from it."""

import dataclasses
import math
import shutil
from collections.abc import Sequence
from pathlib import Path

from jaxprobe.encoders.base import Encoder, Readout
from jaxprobe.errors import JaxprobeError
from jaxprobe.probes.calculation import Calculation
from jaxprobe.probes.heads import Head
from jaxprobe.probes.job import Job, distinct
from jaxprobe.probes.training.checkpoints import Checkpoints
from jaxprobe.probes.waves import AnyJob, Wave, matrices_of, plan_waves
from jaxprobe.results.folder import PROBES_FOLDER
from jaxprobe.runs.plan import Plan, Round
from jaxprobe.system.budget import Budget
from jaxprobe.system.memory import format_size, parse_size
from jaxprobe.vectors.cache import cache_folder
from jaxprobe.vectors.store import any_of

# On a CPU, larger waves train no faster, and their scores come later.
_USUAL_WAVE_BYTES = 2 * 10**9
# For the headers of shards, whose number is not known beforehand.
_DISK_MARGIN = 1.02


@dataclasses.dataclass(frozen=True)
class Needs:
    """In bytes."""

    budget: Budget
    # What the cache lacks of the round's vectors, and how much more it may take.
    lacking_on_disk: int
    cache_room: int
    folder_bytes: int
    # The encoders that will run.
    models: Sequence[Encoder]
    calculation_bytes: int
    # What a wave's vectors may take.
    wave_bytes: int
    # Whether a model and a wave do not fit together, so that all is first encoded to the cache.
    encodes_first: bool

    @property
    def fits_in_cache(self) -> bool:
        return self.lacking_on_disk * _DISK_MARGIN <= self.cache_room

    def waves(self, jobs: Sequence[AnyJob], round_: Round) -> list[Wave]:
        usual = _USUAL_WAVE_BYTES if self.budget.device is None else math.inf
        return plan_waves(jobs, self.wave_bytes, round_.lots, usual)

    def keeps_models(self, waves: Sequence[Wave]) -> bool:
        """Whether all may stay loaded, because memory is plentiful."""
        on_host = sum(model.memory_needed() for model in self.models)
        on_device = sum(model.device_memory_needed() for model in self.models)
        left = self.budget.for_vectors(2 * on_host, 2 * on_device) - self.calculation_bytes
        return 2 * _largest(waves) <= left and 2 * on_host <= self.budget.host

    def peak(self, waves: Sequence[Wave]) -> int:
        """On the host."""
        sizes = [model.memory_needed() for model in self.models]
        models = sum(sizes) if self.keeps_models(waves) else max(sizes, default=0)
        rest = self.calculation_bytes + (_largest(waves) if self.budget.device is None else 0)
        return self.budget.overhead + (max(models, rest) if self.encodes_first else models + rest)


def _largest(waves: Sequence[Wave]) -> int:
    return max((wave.nbytes for wave in waves), default=0)


def needs_of(plan: Plan, round_: Round, budget: Budget, out: Path | None) -> Needs:
    """Refuses a round that would not fit in the memory limit, or whose probes would not on disk."""
    lots, jobs = round_.lots, round_.jobs
    encoding = [own.encoder for own in lots.of if lots.lacking(own)]
    passing = [
        plan.encoders[trial.key.encoder].encoder
        for trial in round_.trials
        if any(isinstance(job, Calculation) and job.runs_model for job in trial.jobs)
    ]
    models = list(dict.fromkeys(encoding + passing))
    on_host = max((model.memory_needed() for model in models), default=0)
    on_device = max((model.device_memory_needed() for model in models), default=0)
    if on_host > budget.host:
        raise JaxprobeError(
            f"Encoding needs about {format_size(budget.overhead + on_host)}. Raise --memory_limit."
        )
    working = max((job.memory for job in jobs if isinstance(job, Calculation)), default=0)
    if working and working > budget.host:
        raise JaxprobeError(
            f"The statistics need about {format_size(budget.overhead + working)}. "
            "Raise --memory_limit, or choose fewer layers, encoders or tasks."
        )
    cached, lacking = lots.disk_bytes()
    folder_bytes = _run_folder_bytes(distinct(job for job in jobs if isinstance(job, Job)), out)
    room = _cache_room(plan, cached, out, folder_bytes)
    beside = budget.for_vectors(working + on_host, working + on_device)
    needs = Needs(budget, lacking, room, folder_bytes, models, working, beside, False)
    alone = budget.for_vectors(working, working)
    largest = _largest([Wave(list(own), []) for own in set(map(matrices_of, jobs))])
    if beside < max(largest, alone / 2) and needs.fits_in_cache and encoding and not passing:
        return dataclasses.replace(needs, wave_bytes=alone, encodes_first=True)
    return needs


def _run_folder_bytes(jobs: list[Job], out: Path | None) -> int:
    """The weights and predictions of the probes still to train. Predictions compress well."""
    saved = Checkpoints(out / PROBES_FOLDER) if out else None
    return sum(
        4 * Head.of(job).weight_count + len(job.test) * (1 + len(job.views))
        for job in jobs
        if not (saved and saved.has_trained(job.probe_id))
    )


def _cache_room(plan: Plan, cached: int, out: Path | None, folder_bytes: int) -> int:
    """`cached` is what the run's vectors take already. The run folder is served first."""
    cache_disk = _nearest_existing(cache_folder(plan.config.cache_dir))
    free = shutil.disk_usage(cache_disk).free
    if out:
        out_disk = _nearest_existing(out)
        if folder_bytes > (left := shutil.disk_usage(out_disk).free):
            raise JaxprobeError(
                f"The probes need {format_size(folder_bytes)} in {out}, which has "
                f"{format_size(left)} free. Choose another --out."
            )
        if cache_disk.stat().st_dev == out_disk.stat().st_dev:
            free -= folder_bytes
    limit = plan.config.cache_limit
    return max(min(parse_size(limit) - cached, free) if limit else free // 2, 0)


def _nearest_existing(path: Path) -> Path:
    return next(folder for folder in (path, *path.absolute().parents) if folder.exists())


def describe(plan: Plan, needs: Needs) -> str:
    """The text of `--dry_run`."""
    round_ = plan.first_round
    lines = [f"Devices:   {len(plan.devices)} × {plan.devices[0].device_kind}"]
    for experiment in plan.experiments:
        items = experiment.items
        lines += [
            f"Tasks:     {experiment.outline}",
            f"Analyses:  {', '.join(experiment.config.analyses)}",
            f"Sentences: {len(items):,} in {len(items.rows_by_language)} languages",
        ]
        for study in plan.studies(experiment):
            encoding = plan.encodings[study]
            readouts = sorted(encoding.vectors or study.readouts, key=Readout.order)
            layers = dict.fromkeys(str(readout.layer) for readout in readouts)
            how = "; ".join(filter(None, [encoding.encoder.backend, encoding.encoder.plan_note()]))
            missing = any_of(round_.lots.lacking(encoding), encoding).sum()
            lines.append(
                f"Encoder:   {study.encoder} ({how}), "
                f"layers {', '.join(layers)}; {missing:,} sentences are not in the cache"
            )
    waves = needs.waves(round_.jobs, round_)
    probes = distinct(job for job in round_.jobs if isinstance(job, Job))
    kept = min(needs.lacking_on_disk, needs.cache_room)
    lines += [
        f"Probes:    {len(probes):,} distinct, in {len(waves)} wave(s)",
        f"Disk:      {format_size(kept)} more in {cache_folder(plan.config.cache_dir)},"
        f" and {format_size(needs.folder_bytes)} in the run folder",
        f"Memory:    about {format_size(needs.peak(waves))}",
    ]
    if surplus := needs.lacking_on_disk - kept:
        lines.append(
            f"Note: {format_size(surplus)} of vectors are past cache_limit, and will not be kept."
        )
    return "\n".join(lines + [f"Note: {notice}" for notice in plan.notices])
