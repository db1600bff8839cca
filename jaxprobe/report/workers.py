"""Rendering charts side by side, where there are cores to spare.

A process that runs JAX must not fork, and multiprocessing's other ways would run the user's script
again. So each worker is a new program, which ends when its input closes, however the run ends.
"""

import contextlib
import importlib
import os
import pickle
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from jaxprobe.results.views import Chart, Rendered
from jaxprobe.system.devices import core_count

_RENDERING = "jaxprobe.report.rendering"
_MOST_WORKERS = 6
_waiting: list[subprocess.Popen[bytes]] = []
_lock = threading.Lock()


def warm_up() -> None:
    """Loads what drawing needs. A run calls it early, on any thread."""
    with _lock:
        if not _waiting:
            _waiting.extend(_start() for _ in range(_worker_count()))
        if not _waiting:
            importlib.import_module(_RENDERING)


def render_all(charts: Sequence[Chart], width: float | None) -> list[Rendered]:
    left, done = deque(enumerate(charts)), {}

    def keep_busy(worker: subprocess.Popen[bytes]) -> None:
        assert worker.stdin and worker.stdout
        with contextlib.suppress(IndexError, EOFError, OSError, pickle.UnpicklingError), worker:
            try:
                while True:
                    number, chart = left.popleft()
                    pickle.dump((chart, width), worker.stdin)
                    worker.stdin.flush()
                    done[number] = pickle.load(worker.stdout)
            finally:
                worker.kill()

    warm_up()
    with _lock, ThreadPoolExecutor(_MOST_WORKERS) as threads:
        workers, _waiting[:] = _waiting[:], []
        try:
            list(threads.map(keep_busy, workers))
        finally:
            left.clear()
    # A chart that a worker failed on is drawn here, where its error can be seen.
    return [
        done.get(number) or importlib.import_module(_RENDERING).render(chart, width)
        for number, chart in enumerate(charts)
    ]


def _worker_count() -> int:
    return min(core_count() // 2, _MOST_WORKERS) if core_count() >= 4 else 0


def _start() -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [sys.executable, "-P", "-m", _RENDERING],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"},
    )
