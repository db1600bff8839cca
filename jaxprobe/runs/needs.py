"""What a plan needs in memory and on disk."""

import dataclasses
import shutil
from pathlib import Path

import numpy as np

from jaxprobe.analyses.registry import chosen
from jaxprobe.errors import JaxprobeError
from jaxprobe.probes.checkpoints import Checkpoints
from jaxprobe.probes.heads import Head
from jaxprobe.probes.job import Job, distinct
from jaxprobe.probes.waves import host_budget, memory_held, plan_waves, vector_budget
from jaxprobe.results.folder import PROBES_FOLDER
from jaxprobe.runs.plan import Plan
from jaxprobe.system.memory import format_size
from jaxprobe.vectors.cache import cache_folder


@dataclasses.dataclass(frozen=True)
class Needs:
    # For each of the plan's encodings.
    sentences_to_encode: list[int]
    distinct_probes: int
    waves: int
    disk_bytes: int
    folder_bytes: int
    memory_bytes: int


def check_needs(plan: Plan, out: Path | None) -> Needs:
    """Refuses a run that would not fit in the memory limit or on disk."""
    config = plan.config
    to_encode, disk_bytes, model_bytes = [], 0, 0
    for encoding in plan.encodings:
        missing = encoding.features.missing()
        to_encode.append(len(np.unique(np.concatenate([np.empty(0, int), *missing.values()]))))
        for readout, rows in missing.items():
            disk_bytes += 4 * len(rows) * encoding.encoder.width(readout)
        if missing:
            model_bytes = max(model_bytes, encoding.encoder.memory_needed())
    held = memory_held(plan.devices)
    if model_bytes > host_budget(config.memory_limit, plan.devices):
        raise JaxprobeError(
            f"Encoding needs about {format_size(held + model_bytes)}. Raise --memory_limit."
        )
    jobs = plan.jobs
    waves = plan_waves(jobs, vector_budget(config.memory_limit, plan.devices))
    probes = distinct(jobs)
    folder_bytes = _run_folder_bytes(probes, out)
    _check_disks(cache_folder(config.cache_dir), disk_bytes, out, folder_bytes)
    analysis_bytes = max(
        analysis.memory(plan.studies(experiment))
        for experiment in plan.experiments
        for analysis in chosen(experiment.config).values()
    )
    if analysis_bytes > host_budget(config.memory_limit, plan.devices):
        raise JaxprobeError(
            f"The statistics need about {format_size(held + analysis_bytes)}. "
            "Raise --memory_limit, or choose fewer layers, encoders or tasks."
        )
    largest = max([model_bytes, analysis_bytes, *(wave.nbytes for wave in waves)])
    return Needs(to_encode, len(probes), len(waves), disk_bytes, folder_bytes, held + largest)


def _run_folder_bytes(jobs: list[Job], out: Path | None) -> int:
    """The weights and predictions of the probes still to train. Predictions compress well."""
    saved = Checkpoints(out / PROBES_FOLDER) if out else None
    return sum(
        4 * Head.of(job).weight_count + len(job.test) * (1 + len(job.views))
        for job in jobs
        if not (saved and saved.has_trained(job.probe_id))
    )


def _check_disks(cache: Path, cache_bytes: int, out: Path | None, folder_bytes: int) -> None:
    cache_disk, out_disk = _nearest_existing(cache), _nearest_existing(out or cache)
    if cache_bytes > (free := shutil.disk_usage(cache_disk).free):
        raise JaxprobeError(
            f"The vectors need {format_size(cache_bytes)} in {cache.absolute()}, which has "
            f"{format_size(free)} free. Choose another --cache_dir, or fewer layers or sentences."
        )
    is_one_disk = cache_disk.stat().st_dev == out_disk.stat().st_dev
    left = free - cache_bytes if is_one_disk else shutil.disk_usage(out_disk).free
    if out and folder_bytes > left:
        raise JaxprobeError(
            f"The probes need {format_size(folder_bytes)} in {out}, which will have "
            f"{format_size(left)} free. Choose another --out."
        )


def _nearest_existing(path: Path) -> Path:
    return next(folder for folder in (path, *path.absolute().parents) if folder.exists())


def describe(plan: Plan, needs: Needs) -> str:
    """The text of `--dry_run`."""
    lines = [f"Devices:   {len(plan.devices)} × {plan.devices[0].device_kind}"]
    for experiment in plan.experiments:
        items = experiment.items
        lines += [
            f"Tasks:     {experiment.outline}",
            f"Analyses:  {', '.join(experiment.config.analyses)}",
            f"Sentences: {len(items):,} in {len(items.rows_by_language)} languages",
        ]
        for (study, encoder, _), missing in zip(
            plan.encodings, needs.sentences_to_encode, strict=True
        ):
            if study.experiment is experiment:
                layers = dict.fromkeys(str(readout.layer) for readout in study.vectors)
                how = "; ".join(filter(None, [encoder.backend, encoder.plan_note()]))
                lines.append(
                    f"Encoder:   {study.encoder} ({how}), "
                    f"layers {', '.join(layers)}; {missing:,} sentences are not in the cache"
                )
    lines += [
        f"Probes:    {needs.distinct_probes:,} distinct, in {needs.waves} wave(s)",
        f"Disk:      {format_size(needs.disk_bytes)} more in {cache_folder(plan.config.cache_dir)},"
        f" and {format_size(needs.folder_bytes)} in the run folder",
        f"Memory:    about {format_size(needs.memory_bytes)}",
    ]
    return "\n".join(lines + [f"Note: {notice}" for notice in plan.notices])
