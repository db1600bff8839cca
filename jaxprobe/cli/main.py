"""`jaxprobe COMMAND`. Commands import JAX only once their flags are read, so help is quick."""

import atexit
import contextlib
import errno
import gc
import io
import signal
import sys
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import NoReturn

from absl import flags

import jaxprobe
from jaxprobe.cli import (
    audit,
    benchmark,
    build_tasks,
    cache,
    check_encoder,
    encode,
    prepare_tfds,
    report,
    run,
)
from jaxprobe.errors import JaxprobeError, unknown

_COMMANDS = {
    "run": run,
    "report": report,
    "encode": encode,
    "build_tasks": build_tasks,
    "audit": audit,
    "prepare_tfds": prepare_tfds,
    "check_encoder": check_encoder,
    "cache": cache,
    "benchmark": benchmark,
}
_HELP = {"-h", "-help", "--help", "--helpshort", "--helpfull"}
_DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class _Terminated(KeyboardInterrupt):
    pass


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    if arguments is None:
        # A run makes millions of small objects that last, and collecting would walk them often.
        gc.set_threshold(200_000, 20, 100)
        atexit.register(gc.freeze)  # or it would walk them all again as Python ends
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # an ASCII terminal must not end a run
    try:
        with _stopping_cleanly_on_sigterm():
            _dispatch(list(sys.argv[1:] if arguments is None else arguments))
    except (JaxprobeError, OSError) as error:
        is_full = isinstance(error, OSError) and error.errno in _DISK_FULL
        advice = ". Make room, and run the same command again to resume." if is_full else ""
        print(f"jaxprobe: {error}{advice}", file=sys.stderr)
        sys.exit(1)
    except KeyboardInterrupt as interruption:
        print("jaxprobe: interrupted. Run the same command again to resume.", file=sys.stderr)
        sys.exit(128 + (signal.SIGTERM if isinstance(interruption, _Terminated) else signal.SIGINT))
    sys.exit(0)


@contextlib.contextmanager
def _stopping_cleanly_on_sigterm() -> Iterator[None]:
    """Slurm and spot machines give notice with it, which is time enough to save."""

    def stop(*_: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a launcher may pass on a second one
        raise _Terminated("it was terminated.")

    before = signal.signal(signal.SIGTERM, stop)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def _dispatch(arguments: list[str]) -> None:
    name, *rest = arguments or ["--help"]
    if name == "--version":
        print(f"jaxprobe {jaxprobe.__version__}")
    elif name in _HELP:
        print("Usage: jaxprobe COMMAND [--flag=value ...]\n")
        for command_name, command in _COMMANDS.items():
            print(f"  {command_name:<15}{command.__doc__}")
        print("\njaxprobe COMMAND --help lists a command's flags.")
    elif name in _COMMANDS:
        _run_command(name, _COMMANDS[name], rest)
    else:
        raise unknown("command", name, _COMMANDS)


def _run_command(name: str, command: ModuleType, arguments: list[str]) -> None:
    # Each command has flags of its own, apart from those that libraries define globally.
    values = flags.FlagValues()
    values.set_gnu_getopt()  # flags may follow a positional argument
    command.define_flags(values)
    positional = getattr(command, "ARGUMENTS", None)
    if _HELP.intersection(arguments):
        usage = " ".join(filter(None, ["jaxprobe", name, positional, "[--flag=value ...]"]))
        print(f"Usage: {usage}\n\n{command.__doc__}\n")
        for flag in (values[key] for key in values):
            default = f" (default: {flag.default})" if flag.default else ""
            print(flags.text_wrap(f"--{flag.name}: {flag.help}{default}", 100, "      ", "  "))
        return
    try:
        leftover = values([name, *arguments])[1:]
    except flags.UnrecognizedFlagError as error:
        raise unknown("flag", f"--{error.flagname}", (f"--{key}" for key in values)) from error
    except flags.Error as error:
        raise JaxprobeError(str(error)) from error
    if positional:
        command.execute(values, leftover)
    elif leftover:
        raise JaxprobeError(f"Unexpected argument {leftover[0]!r}. Write flags as --name=value.")
    else:
        command.execute(values)
