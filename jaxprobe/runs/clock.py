"""Where a run's time goes, for run.json."""

import contextlib
import threading
import time
from collections.abc import Iterator

import jax
import psutil

_STAGES = ("read", "encode", "probe", "score", "report")
_COMPILER_EVENTS = ("jaxpr_to_mlir_module_duration", "backend_compile_duration")


class Clock:
    """A moment belongs to the main thread's stage, so the stages add up to the total."""

    def __init__(self) -> None:
        self._latest = time.perf_counter()
        self._seconds = dict.fromkeys(_STAGES, 0.0)
        self._waited = {"compile": 0.0}
        self._thread = threading.current_thread()

    @property
    def record(self) -> dict[str, dict[str, float]]:
        seconds = {stage: round(taken, 3) for stage, taken in self._seconds.items()}
        waited = {name: round(taken, 3) for name, taken in self._waited.items()}
        return {"seconds": seconds | {"total": round(sum(seconds.values()), 3)}, "waited": waited}

    def end(self, stage: str) -> None:
        """The time since the last call was spent on this."""
        earlier, self._latest = self._latest, time.perf_counter()
        self._seconds[stage] += self._latest - earlier

    def note_results(self) -> None:
        self._waited.setdefault("first_results", time.time() - psutil.Process().create_time())

    @contextlib.contextmanager
    def timing_the_compiler(self) -> Iterator[None]:
        """What other threads compile meanwhile keeps nothing waiting, and is not counted."""

        def listen(event: str, seconds: float, **_: object) -> None:
            if event.endswith(_COMPILER_EVENTS) and threading.current_thread() is self._thread:
                self._waited["compile"] += seconds

        jax.monitoring.register_event_duration_secs_listener(listen)  # type: ignore[arg-type]
        try:
            yield
        finally:
            jax.monitoring.unregister_event_duration_listener(listen)  # type: ignore[arg-type]
