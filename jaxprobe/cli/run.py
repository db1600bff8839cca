"""Runs an experiment, prints a summary and writes the run folder."""

import re
from pathlib import Path
from typing import TYPE_CHECKING

from absl import flags

from jaxprobe.cli import config_flags
from jaxprobe.config.loading import bundled_configs, from_command_line
from jaxprobe.errors import JaxprobeError

if TYPE_CHECKING:
    from jaxprobe.results.folder import RunFolder


_FLAGS = {
    "out": "The run folder to write or extend.",
    "config": f"{', '.join(bundled_configs())} or a TOML file. "
    "By default demo, or custom with --task_data.",
    "resplit": "Make the splits that a sentence task's files lack.",
    "export_sentences": "Write the sentences to a .txt or .jsonl file for vectors:PATH, and stop.",
    "dry_run": "Print the plan and its needs, and stop.",
    "distributed": "Share the run between the hosts of a TPU slice, a Slurm job or Open MPI.",
    "coordinator": "Between other hosts: HOST:PORT of the first.",
}


def define_flags(values: flags.FlagValues) -> None:
    switches = dict.fromkeys(["resplit", "dry_run", "distributed"], False)
    config_flags.define_own(values, _FLAGS, **switches)
    config_flags.define(values, config_flags.HELP)
    help_text = "KEY=VALUE, for any config key, such as probe.hidden=300."
    flags.DEFINE_multi_string("set", [], help_text, flag_values=values)
    for name, least, help_text in (
        ("hosts", 1, "With --coordinator: how many hosts there are."),
        ("host_index", 0, "With --coordinator: which this one is, from 0."),
    ):
        flags.DEFINE_integer(name, None, help_text, lower_bound=least, flag_values=values)


def execute(values: flags.FlagValues) -> None:
    if not values.dry_run and not values.export_sentences:
        config_flags.require(values, "out")
    _check_host_flags(values)

    from jaxprobe.runs.configs import RunConfig, load_configs

    overrides = config_flags.overrides(values, config_flags.HELP)
    if values["resplit"].present:
        overrides["resplit"] = values.resplit
    for assignment in values.set:
        key, equals, text = assignment.partition("=")
        if not equals:
            raise JaxprobeError(f"--set takes KEY=VALUE, not {assignment!r}.")
        overrides[key.strip()] = from_command_line(
            key.strip(), text if key.endswith("prompt") else text.strip(), RunConfig
        )
    configs = load_configs(values.config, overrides)
    out = Path(values.out).expanduser() if values.out else None

    from jaxprobe.runs import needs, pipeline

    if values.export_sentences:
        path = Path(values.export_sentences).expanduser()
        print(f"Wrote {pipeline.export(configs, path):,} sentences to {path}")
        return
    if values.dry_run or out is None:
        print(needs.describe(*pipeline.prepare(configs, out, dry_run=True)))
        return

    from jaxprobe.report.workers import warm_up
    from jaxprobe.system.devices import keep_compilations_in
    from jaxprobe.system.hosts import Hosts, join_hosts
    from jaxprobe.vectors.cache import cache_folder

    keep_compilations_in(cache_folder(configs[0].cache_dir))
    hosts = Hosts()
    if values.distributed or values.coordinator:
        hosts = join_hosts(values.coordinator, values.hosts, values.host_index)
    with hosts.sharing_failures():
        if hosts.is_first:
            folder = pipeline.run(
                configs,
                out,
                hosts=hosts,
                on_first_results=_summarise,
                report=_report,
                warm_up_report=warm_up,
            )
            print(_work_done(folder))
        else:
            pipeline.assist(configs, out, hosts)


def _check_host_flags(values: flags.FlagValues) -> None:
    given = [values[name].present for name in ("coordinator", "hosts", "host_index")]
    if any(given) and not all(given):
        raise JaxprobeError("--coordinator, --hosts and --host_index go together.")
    if any(given) and not re.fullmatch(r".+:\d{1,5}", values.coordinator):
        raise JaxprobeError(f"--coordinator takes HOST:PORT, not {values.coordinator!r}.")
    if any(given) and values.host_index >= values.hosts:
        raise JaxprobeError(f"--host_index counts from 0, so it must be below {values.hosts}.")


def _work_done(folder: "RunFolder") -> str:
    """Probes that are solved take no steps."""
    record = folder.record
    work = f"Encoded {record['sentences_encoded']:,} sentences or words"
    if steps := record["probe_steps"]:
        work += f", and took {steps:,} probe steps"
    return f"{work}. The run took {record['seconds']['total']:.0f} s."


def _summarise(folder: "RunFolder") -> None:
    from jaxprobe.report.terminal import print_summary
    from jaxprobe.report.writing import collected

    print_summary(collected(folder))
    print(f"Results: {folder.results.path}", flush=True)


def _report(folder: "RunFolder") -> None:
    from jaxprobe.report import writing

    writing.report_on_run(folder)
    print(f"Report: {folder.path / writing.PAGE}")
