"""A run from start to finish: read, encode, probe, score, report."""

import contextlib
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from jaxprobe.analyses.registry import chosen
from jaxprobe.analyses.statistics.scoring import over_seeds
from jaxprobe.config.settings import Config
from jaxprobe.encoders.base import Encoder
from jaxprobe.encoders.given.stored_vectors import export_sentences
from jaxprobe.results.folder import RunFolder, TableFormat
from jaxprobe.runs.encoders import encoder_names, open_encoders
from jaxprobe.runs.experiments import load_experiments
from jaxprobe.runs.handover import Handover
from jaxprobe.runs.needs import Needs, check_needs
from jaxprobe.runs.plan import Plan, items_read, make_plan, suited_part
from jaxprobe.runs.record import check_same_encoders, check_same_setup, make_record
from jaxprobe.runs.training import Training
from jaxprobe.system.devices import select_devices
from jaxprobe.system.hashing import digest
from jaxprobe.system.hosts import Hosts
from jaxprobe.system.memory import release_memory
from jaxprobe.system.progress import recorded_warnings, say
from jaxprobe.tasks.sources.base import LANGUAGE_NOTES
from jaxprobe.vectors.cache import cache_folder

Hook = Callable[[RunFolder], object]
_LANGUAGE_NOTES = TableFormat(LANGUAGE_NOTES, ("language", "note"), 2)


def run(
    configs: Sequence[Config],
    out: Path,
    opened: Mapping[str, Encoder] | None = None,
    hosts: Hosts | None = None,
    *,
    on_first_results: Hook = lambda folder: None,
    report: Hook = lambda folder: None,
) -> RunFolder:
    """`opened` has, by label, any encoders that no name can open. Other hosts call `assist`."""
    clock, hosts = _Clock(), hosts or Hosts()
    with contextlib.ExitStack() as held:
        warnings = held.enter_context(recorded_warnings())
        plan, _ = prepare(configs, out, opened)
        for notice in plan.notices:
            say(notice)
        _compare_plans(plan, hosts)
        folder = held.enter_context(RunFolder.locked(out))
        # Another run may have finished here while this one was planning.
        check_same_setup(folder, plan.experiments)
        check_same_encoders(folder, plan)
        record = make_record(folder, plan, hosts.count)
        # Until this run has rows to add, the record must describe those that are there.
        folder.save_record(folder.record | {"complete": False} if folder.results else record)
        folder.record = record
        Handover(out, hosts).clear()
        clock.end("read")

        record["sentences_encoded"], tokens = _encode(plan, out, hosts)
        clock.end("encode")

        training = Training(plan, out, hosts)
        training.score(folder)
        record["probe_steps"], steps = _steps(training, hosts)
        record["utilisation"] = {"tokens": tokens, "probe_steps": steps}
        sizes = {label: named.encoder.tokens_per_device for label, named in plan.encoders.items()}
        record["batch_sizes"] = {
            "tokens_per_device": sizes,
            "jobs_per_device": training.scheduler.widest,
        }
        release_memory()
        clock.end("probe")

        folder.note(warnings)
        for experiment in plan.experiments:
            for note, codes in experiment.language_notes.items():
                folder.table(_LANGUAGE_NOTES).update((code, note) for code in codes)
        _finish(plan, folder, is_slow=False)
        if folder.results:
            on_first_results(folder)
        _finish(plan, folder, is_slow=True)
        folder.record["complete"] = True
        clock.end("score")

        try:
            if plan.config.report:
                report(folder)
        finally:
            clock.end("report")
            folder.save_record(folder.record | {"seconds": clock.seconds})
    return folder


def prepare(
    configs: Sequence[Config],
    out: Path | None,
    opened: Mapping[str, Encoder] | None = None,
    *,
    dry_run: bool = False,
) -> tuple[Plan, Needs]:
    """Plans and checks a run, cheapest checks first. Writes nothing but to the cache."""
    encoder_names(configs)
    devices = select_devices(configs[0].platform)
    earlier = RunFolder(out, repair=True) if out else None
    experiments = load_experiments(configs, earlier)
    if earlier:
        check_same_setup(earlier, experiments)
    encoders = open_encoders(
        [experiment.config for experiment in experiments], devices, opened or {}
    )
    plan = make_plan(experiments, encoders, devices, earlier, dry_run=dry_run)
    if earlier:
        check_same_encoders(earlier, plan)
    release_memory()
    return plan, check_needs(plan, out)


def assist(configs: Sequence[Config], out: Path, hosts: Hosts) -> None:
    """A further host's share of the encoding and training. It writes no results."""
    plan, _ = prepare(configs, out)
    _compare_plans(plan, hosts)
    _encode(plan, out, hosts)
    training = Training(plan, out, hosts)
    training.hand_over()
    _steps(training, hosts)


def export(configs: Sequence[Config], path: Path) -> int:
    """Writes the sentences that a run would encode, for `vectors:PATH`. Loads no model."""
    tables = [items_read(experiment, experiment.items) for experiment in load_experiments(configs)]
    return export_sentences(path, (sentence for items in tables for sentence in items.sentences))


def _compare_plans(plan: Plan, hosts: Hosts) -> None:
    if hosts.count > 1:
        jobs = [(job.probe_id, job.test_id) for job in plan.jobs]
        hosts.agree(
            digest(jobs, [encoding.features.fingerprint for encoding in plan.encodings]),
            "The hosts planned different runs. Give each the same command, data and models.",
        )


def _encode(plan: Plan, out: Path, hosts: Hosts) -> tuple[int, float | None]:
    """Returns how many items the cache lacked, and the share of token slots that were filled."""
    hosts.require_shared(out, "--out")
    hosts.require_shared(cache_folder(plan.config.cache_dir), "--cache_dir")
    encoded = tokens = slots = 0
    for study, encoder, features in plan.encodings:
        tokens, slots = tokens - encoder.real_tokens, slots - encoder.token_slots
        encoded += features.fill(study.encoder, hosts, plan.config.checkpoint_seconds)
        tokens, slots = tokens + encoder.real_tokens, slots + encoder.token_slots
        if plan.encoders[study.encoder].name.kind == "python":
            encoder.forget_tokens()  # it is the caller's, and keeps its weights for the next call
        else:
            encoder.release()
        release_memory()
    return encoded, _share(hosts.total(tokens), hosts.total(slots))


def _steps(training: Training, hosts: Hosts) -> tuple[int, float | None]:
    """The optimiser's steps, and their share of those that the devices had room for."""
    steps = hosts.total(training.scheduler.steps)
    return steps, _share(steps, hosts.total(training.scheduler.slot_steps))


def _share(used: int, room: int) -> float | None:
    return round(used / room, 4) if room else None


def _finish(plan: Plan, folder: RunFolder, is_slow: bool) -> None:
    """Finishes the quick analyses or the slow ones, and saves all the results so far."""
    due = [
        (experiment, name, analysis)
        for experiment in plan.experiments
        for name, analysis in chosen(experiment.config).items()
        if analysis.is_slow == is_slow
    ]
    for experiment, name, analysis in due:
        studies = [suited_part(study, name, analysis) for study in plan.studies(experiment)]
        folder.add(analysis.finish(studies, folder))
    if due or not is_slow:
        folder.add(over_seeds(folder.results.rows()))
        folder.note(plan.notices)
        folder.save()


class _Clock:
    """The stages follow one another, so their seconds add up to the total."""

    def __init__(self) -> None:
        self._started = self._latest = time.perf_counter()
        self.seconds: dict[str, float] = {}

    def end(self, stage: str) -> None:
        earlier, self._latest = self._latest, time.perf_counter()
        self.seconds.pop("total", None)
        self.seconds[stage] = round(self._latest - earlier, 3)
        self.seconds["total"] = round(self._latest - self._started, 3)
