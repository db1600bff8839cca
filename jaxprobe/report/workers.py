"""Rendering charts side by side: in this process, and in helpers where that repays their start."""

import contextlib
import importlib
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from jaxprobe.results.views import Chart, Rendered
from jaxprobe.system.devices import core_count
from jaxprobe.system.helpers import Helper

_RENDERING = "jaxprobe.report.rendering"
_MOST_HELPERS = 6
# A helper takes about as long to start as two charts take to draw. Charts grow with the trials.
_CHARTS_PER_HELPER, _TRIALS_PER_HELPER = 6, 100
_waiting: list[Helper] = []
_lock = threading.Lock()


def warm_up(trials: int) -> None:
    """Loads what drawing needs. A run calls it early, on any thread."""
    _start_helpers(trials // _TRIALS_PER_HELPER)
    importlib.import_module(_RENDERING)


def render_all(charts: Sequence[Chart], width: float | None) -> list[Rendered]:
    left, done = deque(enumerate(charts)), dict[int, Rendered]()

    def unclaimed() -> Iterator[tuple[int, Chart]]:
        with contextlib.suppress(IndexError):
            while True:
                yield left.popleft()

    def keep_busy(helper: Helper) -> None:
        for number, chart in unclaimed():
            if (rendered := helper.call(f"{_RENDERING}:render", chart, width)) is None:
                return
            done[number] = rendered

    _start_helpers(len(charts) // _CHARTS_PER_HELPER)
    with _lock:
        helpers, _waiting[:] = _waiting[:], []
    render = importlib.import_module(_RENDERING).render
    with ThreadPoolExecutor(_MOST_HELPERS) as threads:
        try:
            busy = threads.map(keep_busy, helpers)
            for number, chart in unclaimed():
                done[number] = render(chart, width)
            list(busy)
        finally:
            for helper in helpers:
                helper.end()
    # A chart that a helper failed on is drawn here, where its error can be seen.
    return [done.get(number) or render(chart, width) for number, chart in enumerate(charts)]


def _start_helpers(wanted: int) -> None:
    with _lock, contextlib.suppress(OSError):  # without them, this process draws everything
        count = min(wanted, core_count() - 1, _MOST_HELPERS) - len(_waiting)
        _waiting.extend(Helper(f"{_RENDERING}:warm_up") for _ in range(count))
