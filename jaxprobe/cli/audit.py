"""Checks sentence task files for leakage, imbalance and shortcuts."""

from collections.abc import Callable, Collection, Sequence
from pathlib import Path

from absl import flags

from jaxprobe.building.audit import FAULTS, audit_task
from jaxprobe.data.languages import select_languages
from jaxprobe.data.task_files.examples import task_name
from jaxprobe.data.task_files.finding import find_tasks
from jaxprobe.errors import JaxprobeError, unknown

ARGUMENTS = "DIR"


def define_flags(values: flags.FlagValues) -> None:
    for name, help_text in {
        "tasks": "Check only these tasks, such as BiShift,Tense.",
        "languages": "Check only these languages.",
        "allow": f"Faults to note without failing: {', '.join(FAULTS)}.",
    }.items():
        flags.DEFINE_list(name, [], help_text, flag_values=values)


def execute(values: flags.FlagValues, arguments: Sequence[str]) -> None:
    if len(arguments) != 1:
        raise JaxprobeError("audit takes one folder or file of tasks: jaxprobe audit DIR.")
    allowed = _chosen("fault", values.allow, FAULTS, str.lower) if values.allow else ()
    sources = find_tasks(Path(arguments[0]).expanduser(), objective="any")
    tasks = _chosen("task", values.tasks, [source.name for source in sources], task_name)
    sources = [source for source in sources if source.name in tasks]
    available = [source.language for source in sources]
    languages = select_languages(values.languages or available, available)
    sources = [source for source in sources if source.language in languages]

    failed = 0
    for source in sources:
        findings = audit_task(source.name, source.read(), allowed)
        has_fault = any(finding.is_fault for finding in findings)
        failed += has_fault
        print(f"{source.language} {source.name}: {'FAILED' if has_fault else 'ok'} ({source.path})")
        for check, message, is_fault in findings:
            print(f"  {'fault' if is_fault else 'note '} {check}: {message}", flush=True)
    if failed:
        raise JaxprobeError(f"{failed} of {len(sources)} tasks failed the audit.")
    print(f"{len(sources)} of {len(sources)} tasks passed the audit.")


def _chosen(
    kind: str,
    spellings: Sequence[str],
    known: Collection[str],
    respell: Callable[[str], str | None],
) -> set[str]:
    """All that are known, if none is named."""
    chosen = set()
    for spelling in spellings:
        name = spelling if spelling in known else respell(spelling)
        if name is None or name not in known:
            raise unknown(kind, spelling, dict.fromkeys(known))
        chosen.add(name)
    return chosen or set(known)
