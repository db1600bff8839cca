"""Timing several implementations of the same work, fairly."""

import dataclasses
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

Result = TypeVar("Result")


@dataclasses.dataclass(frozen=True)
class Comparison:
    work: str
    peer: str
    # Our first pass, which compiles. It is not among `seconds`. None if every pass compiles.
    first_pass_seconds: float | None
    seconds: list[float]
    peer_seconds: list[float]
    # How far the two sides' outputs differ, and the most that counts as agreeing.
    difference: float
    tolerance: float
    profile: dict[str, Any]

    @property
    def speedup(self) -> float:
        return statistics.median(self.peer_seconds) / statistics.median(self.seconds)

    @property
    def agrees(self) -> bool:
        return self.difference <= self.tolerance


def timed(work: Callable[[], Result]) -> tuple[float, Result]:
    """`work` must return results that are on the host, so that no device is still busy."""
    started = time.perf_counter()
    result = work()
    return time.perf_counter() - started, result


def fastest(work: Callable[[int], object], settings: Sequence[int], start: int = 0) -> int:
    """Walks from `settings[start]` in each direction, for as long as that makes `work` faster."""
    if len(settings) == 1:
        return settings[0]
    best, best_seconds = start, timed(lambda: work(settings[start]))[0]
    for step in (1, -1):
        while 0 <= best + step < len(settings):
            seconds, _ = timed(lambda: work(settings[best + step]))  # noqa: B023
            if seconds >= best_seconds:
                break
            best, best_seconds = best + step, seconds
        if best != start:
            break
    return settings[best]


def interleave(
    sides: Mapping[str, Callable[[], Any]], repeats: int
) -> tuple[dict[str, list[float]], dict[str, list[Any]]]:
    """Each side's seconds and results. They take turns, so a slow spell falls on them all."""
    seconds: dict[str, list[float]] = {name: [] for name in sides}
    results: dict[str, list[Any]] = {name: [] for name in sides}
    for _ in range(repeats):
        for name, work in sides.items():
            time_taken, result = timed(work)
            seconds[name].append(time_taken)
            results[name].append(result)
    return seconds, results
