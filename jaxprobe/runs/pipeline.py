"""A run from start to finish: read, plan, go through the rounds, and report."""

import concurrent.futures
import contextlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from jaxprobe.analyses.registry import chosen
from jaxprobe.analyses.statistics.scoring import over_seeds
from jaxprobe.config.settings import Config
from jaxprobe.encoders.base import Encoder
from jaxprobe.encoders.given.stored_vectors import export_sentences
from jaxprobe.errors import JaxprobeError
from jaxprobe.results.folder import RunFolder, TableFormat
from jaxprobe.runs.clock import Clock
from jaxprobe.runs.encoders import open_ahead, open_encoders
from jaxprobe.runs.execution import Execution
from jaxprobe.runs.experiments import load_experiments, suited_to_encoders
from jaxprobe.runs.handover import outcome_id
from jaxprobe.runs.needs import Needs, needs_of
from jaxprobe.runs.plan import Plan, Round, make_plan, suited_part
from jaxprobe.runs.record import check_same_encoders, check_same_setup, make_record
from jaxprobe.runs.rounds import Rounds
from jaxprobe.runs.workbench import workbench
from jaxprobe.system import background
from jaxprobe.system.hashing import digest
from jaxprobe.system.hosts import Hosts
from jaxprobe.system.progress import recorded_warnings, say
from jaxprobe.tasks.sources.base import LANGUAGE_NOTES
from jaxprobe.vectors.cache import cache_folder

Hook = Callable[[RunFolder], object]
_LANGUAGE_NOTES = TableFormat(LANGUAGE_NOTES, ("language", "note"), 2)
# Long enough to open a model, and too short to wait for its download.
_SECONDS_FOR_THREADS_TO_END = 10


def run(
    configs: Sequence[Config],
    out: Path,
    opened: Mapping[str, Encoder] | None = None,
    hosts: Hosts | None = None,
    *,
    on_first_results: Hook = lambda folder: None,
    report: Hook = lambda folder: None,
    warm_up_report: Callable[[int], object] = lambda trials: None,
) -> RunFolder:
    """`opened` has, by label, any encoders that no name can open. Other hosts call `assist`."""
    clock, hosts = Clock(), hosts or Hosts()
    with contextlib.ExitStack() as held:
        held.enter_context(clock.timing_the_compiler())
        warnings = held.enter_context(recorded_warnings())
        plan, needs = prepare(configs, out, opened)
        said = {*warnings, *plan.notices}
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
        said |= set(record["notices"])
        if plan.config.report:
            warming = background.start(warm_up_report, len(plan.trials))
            held.callback(concurrent.futures.wait, [warming])
        execution = held.enter_context(Execution(plan, needs, out, hosts, clock))
        rounds = Rounds(execution, out, hosts, clock, folder)
        rounds.clear()
        _require_shared_folders(plan, out, hosts)
        clock.end("read")

        def save() -> None:
            folder.record |= execution.record()
            folder.add(over_seeds(folder.results.rows()))
            folder.note([*warnings, *plan.notices])
            folder.save()
            clock.note_results()
            for notice in folder.record["notices"]:
                if notice not in said and notice not in warnings:
                    say(notice)
            said.update(folder.record["notices"])

        def summarise() -> None:
            if folder.results:
                on_first_results(folder)

        slow = [trial for trial in plan.trials if trial.is_slow]
        slow += rounds.run(plan.first_round, with_slow=False)
        _finish(plan, folder)
        save()
        if slow:
            summarise()
            clock.end("score")
            rounds.run(Round(slow), with_slow=True)
            save()
        hosts.gather()
        rounds.clear()
        execution.forget_attempt()
        folder.record["complete"] = True
        if not slow:
            summarise()
        clock.end("score")

        try:
            if plan.config.report:
                report(folder)
        finally:
            clock.end("report")
            execution.wait_for_cache()
            folder.save_record(folder.record | clock.record)
    return folder


def assist(configs: Sequence[Config], out: Path, hosts: Hosts) -> None:
    """A further host's share of the work, in step with `run`. It writes no results."""
    plan, needs = prepare(configs, out)
    _compare_plans(plan, hosts)
    _require_shared_folders(plan, out, hosts)
    with Execution(plan, needs, out, hosts, clock := Clock()) as execution:
        rounds = Rounds(execution, out, hosts, clock, None)
        slow = [trial for trial in plan.trials if trial.is_slow]
        slow += rounds.run(plan.first_round, with_slow=False)
        execution.record()
        if slow:
            rounds.run(Round(slow), with_slow=True)
            execution.record()
        hosts.gather()


def prepare(
    configs: Sequence[Config],
    out: Path | None,
    opened: Mapping[str, Encoder] | None = None,
    *,
    dry_run: bool = False,
) -> tuple[Plan, Needs]:
    """Plans and checks a run, while its first model loads. Writes nothing but to the cache."""
    bench, opened = workbench(configs[0].platform), opened or {}
    earlier = RunFolder(out, repair=True) if out else None
    bench.begin_run()
    ahead = open_ahead(configs, bench, opened, loads=not dry_run)
    try:
        experiments = load_experiments(configs, earlier)
        encoders = open_encoders([own.config for own in experiments], bench, opened)
        bench.drop_unused()
        experiments = [suited_to_encoders(own, encoders, earlier) for own in experiments]
        if earlier:
            check_same_setup(earlier, experiments)
        plan = make_plan(experiments, encoders, bench, earlier, dry_run=dry_run)
        if earlier:
            check_same_encoders(earlier, plan)
        first_round = plan.first_round
    except Exception:
        # A process that ends while another thread is compiling may crash.
        concurrent.futures.wait([ahead], _SECONDS_FOR_THREADS_TO_END)
        raise
    ahead.result()
    needs = needs_of(plan, first_round, bench.budget(plan.config.memory_limit), out)
    needs.waves(first_round.jobs, first_round)  # which refuses a probe that cannot fit
    return plan, needs


def export(configs: Sequence[Config], path: Path) -> int:
    """Writes the sentences that a run may encode, for `vectors:PATH`. Loads no model."""
    sentences = [item for own in load_experiments(configs) for item in own.items.sentences]
    if any(sentence.span for sentence in sentences):
        raise JaxprobeError(
            "Stored vectors have one row for each sentence, so they cannot serve word tasks. "
            "Name the model in --encoders."
        )
    return export_sentences(path, sentences)


def _compare_plans(plan: Plan, hosts: Hosts) -> None:
    if hosts.count > 1:
        hosts.agree(
            digest(list(map(outcome_id, plan.first_round.jobs))),
            "The hosts planned different runs. Give each the same command, data and models.",
        )


def _require_shared_folders(plan: Plan, out: Path, hosts: Hosts) -> None:
    hosts.require_shared(out, "--out")
    hosts.require_shared(cache_folder(plan.config.cache_dir), "--cache_dir")


def _finish(plan: Plan, folder: RunFolder) -> None:
    for experiment in plan.experiments:
        for note, codes in experiment.language_notes.items():
            folder.table(_LANGUAGE_NOTES).update((code, note) for code in codes)
        for name, analysis in chosen(experiment.config).items():
            studies = [suited_part(study, name, analysis) for study in plan.studies(experiment)]
            folder.add(analysis.finish(studies, folder))
