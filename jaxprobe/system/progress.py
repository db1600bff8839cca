"""Messages and progress bars, on standard error."""

import contextlib
import datetime
import time
from collections.abc import Callable, Iterator

from rich import progress as bars
from rich.console import Console

Advance = Callable[[float], None]

_SECONDS_BETWEEN_LOG_LINES = 30
_recordings: list[list[str]] = []


def say(message: str) -> None:
    Console(stderr=True).print(message, markup=False, highlight=False, emoji=False, soft_wrap=True)


def warn(message: str) -> None:
    """Says something that bears on a number, so that a run under way records it too."""
    say(message)
    for messages in _recordings:
        messages.append(message)


@contextlib.contextmanager
def recorded_warnings() -> Iterator[list[str]]:
    _recordings.append(messages := list[str]())
    try:
        yield messages
    finally:
        _recordings[:] = [other for other in _recordings if other is not messages]


@contextlib.contextmanager
def progress_bar(title: str, total: float | None) -> Iterator[Advance]:
    """A bar with the time left; in a log file, a line now and then instead."""
    console = Console(stderr=True)
    display = bars.Progress(
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.TaskProgressColumn(),
        bars.TimeElapsedColumn(),
        bars.TimeRemainingColumn(),
        bars.TextColumn("left"),
        console=console,
        speed_estimate_period=300,
        disable=not console.is_terminal,
    )
    task = display.add_task(title, total=total)
    last_line = time.monotonic()

    def advance(amount: float) -> None:
        nonlocal last_line
        display.advance(task, amount)
        if not console.is_terminal and time.monotonic() - last_line > _SECONDS_BETWEEN_LOG_LINES:
            last_line = time.monotonic()
            state = display.tasks[0]
            line = f"{title}: {state.percentage:.0f}%"
            if state.time_remaining is not None:
                line += f", {datetime.timedelta(seconds=round(state.time_remaining))} left"
            say(line)

    if not console.is_terminal:
        say(title)
    with display:
        yield advance
