"""The workbench: the devices and the models that are loaded on them. It outlives a run.

Compiled programs belong to the devices' mesh, so they last as long.
"""

import functools
import threading
from collections.abc import Collection, Hashable
from concurrent.futures import Future
from pathlib import Path

import jax

from jaxprobe.encoders.base import Encoder, EncoderOptions
from jaxprobe.encoders.loading import open_encoder
from jaxprobe.encoders.names import EncoderName
from jaxprobe.system import background
from jaxprobe.system.budget import Budget
from jaxprobe.system.devices import select_devices, shares_host_memory
from jaxprobe.system.memory import release_memory


class Workbench:
    def __init__(self, devices: tuple[jax.Device, ...]) -> None:
        self.devices = devices
        self._opened: dict[Hashable, Future[Encoder]] = {}
        # Those that the current run has asked for.
        self._used: set[Hashable] = set()
        self._lock = threading.Lock()

    def begin_run(self) -> None:
        """Forgets the models whose files may have changed, and any that could not be opened."""
        with self._lock:
            self._opened = {
                key: opened
                for key, opened in self._opened.items()
                if opened.done() and not opened.exception() and opened.result().stamp
            }
            self._used.clear()

    def opening(self, name: EncoderName, options: EncoderOptions) -> Future[Encoder]:
        """The model that is here already, or that another thread now begins to open."""
        with self._lock:
            self._used.add(key := _key(name, options))
            if key not in self._opened:
                self._opened[key] = background.start(open_encoder, name, options)
            return self._opened[key]

    def open(self, name: EncoderName, options: EncoderOptions) -> Encoder:
        """One that was opened with more memory to spare than there is now is opened again."""
        is_new = _key(name, options) not in self._opened
        encoder = self.opening(name, options).result()
        if (
            is_new
            or options.memory_budget is None
            or encoder.memory_needed() <= options.memory_budget
        ):
            return encoder
        encoder.release()
        del self._opened[_key(name, options)]
        return self.open(name, options)

    def drop_unused(self) -> None:
        """Only the models of the latest run stay."""
        with self._lock:
            unused = [self._opened.pop(key) for key in self._opened.keys() - self._used]
        for opened in unused:
            opened.result().release()

    def release_all_but(self, kept: Collection[Encoder] = ()) -> None:
        """Frees weights. A copy with a prompt shares them with the model that it was made from."""
        stamps = {encoder.stamp for encoder in kept} - {None}
        others = [
            model
            for model in self._models()
            if model.resident_bytes() and model not in kept and model.stamp not in stamps
        ]
        for model in others:
            model.release()
        if others:
            release_memory()

    def budget(self, memory_limit: str | None) -> Budget:
        """The same whether or not the models are loaded."""
        resident = sum(model.resident_bytes() for model in self._models())
        on_host = resident if shares_host_memory(self.devices[0]) else 0
        return Budget.measure(memory_limit, self.devices, on_host)

    def _models(self) -> list[Encoder]:
        opened = list(self._opened.values())
        return [future.result() for future in opened if future.done() and not future.exception()]


def workbench(platform: str | None) -> Workbench:
    return _workbench_on(select_devices(platform))


_workbench_on = functools.cache(Workbench)


def _key(name: EncoderName, options: EncoderOptions) -> Hashable:
    """A relative path means another model in another folder."""
    return repr(name), options._replace(memory_budget=None), Path.cwd()
