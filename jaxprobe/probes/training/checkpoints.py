"""Probes on disk, by content: finished ones, and the state of those still training.

One that is damaged or does not fit counts as absent, and that probe is trained again.
"""

import re
import shutil
import time
import uuid
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import jax
import numpy as np

from jaxprobe.probes.job import Finished, Job, TrainedProbe
from jaxprobe.probes.training import snapshots
from jaxprobe.probes.training.snapshots import Arrays, Snapshot
from jaxprobe.probes.training.trainer import JobState
from jaxprobe.system.background import Worker

_FINISHED, _TRAINING = "finished", "training"
_MOST_UNSAVED_BYTES = 32 * 2**20


class Checkpoints:
    """Several hosts may share a folder: each snapshot has a name of its own."""

    def __init__(self, folder: Path, seconds_between_saves: float = 30) -> None:
        self._folder = folder
        self._seconds_between_saves = seconds_between_saves
        self._finished, self._training = self._index(_FINISHED), self._index(_TRAINING)
        self._unsaved: dict[str, Arrays] = {}
        self._unsaved_bytes = 0
        self._last_save = time.monotonic()
        self._latest_states: Path | None = None
        self._writer = Worker()

    @property
    def is_due(self) -> bool:
        return time.monotonic() - self._last_save >= self._seconds_between_saves

    def has_trained(self, probe_id: str) -> bool:
        return probe_id in self._finished

    def load_trained(self, probe_id: str) -> TrainedProbe | None:
        copies = (snapshot.load(probe_id) for snapshot in self._finished.get(probe_id, ()))
        arrays = next(filter(None, copies), None)
        return TrainedProbe.from_arrays(arrays) if arrays else None

    def load_state(self, job: Job, layout: JobState) -> JobState | None:
        """The most advanced saved state that has the fields of `layout`."""
        saved = [snapshot.load(job.probe_id) for snapshot in self._training.get(job.probe_id, ())]
        saved = [_renamed(arrays) for arrays in saved if arrays]
        names = _by_name(layout) if saved else {}
        if not (fitting := [arrays for arrays in saved if arrays.keys() >= names.keys()]):
            return None
        arrays = max(fitting, key=lambda arrays: (int(arrays["epochs"]), int(arrays["step"])))
        return jax.tree.unflatten(jax.tree.structure(layout), [arrays[name] for name in names])

    def add_trained(self, finished: Finished) -> None:
        """They go into the next `save`, or are written as soon as they take much memory."""
        for job, probe in finished:
            self._unsaved[job.probe_id] = probe.as_arrays()
            self._unsaved_bytes += sum(array.nbytes for array in probe.weights.values())
        if self._unsaved_bytes > _MOST_UNSAVED_BYTES:
            self._submit({})

    def save(self, training: Mapping[Job, JobState]) -> None:
        """Writes in the background."""
        self._submit({job.probe_id: _by_name(state) for job, state in training.items()})
        self._last_save = time.monotonic()

    def flush(self) -> None:
        """Saves the finished probes now, and removes states that they have overtaken."""
        self._writer.wait()
        self._write(self._unsaved, {})
        self._unsaved, self._unsaved_bytes = {}, 0
        # A network folder cannot be removed while a file in it is open.
        self._training = {
            probe_id: saved
            for probe_id, saved in self._training.items()
            if not self.has_trained(probe_id)
        }
        for path in self._snapshots(_TRAINING):
            if all(map(self.has_trained, Snapshot(path).names)):
                shutil.rmtree(path, ignore_errors=True)

    def _submit(self, states: dict[str, Arrays]) -> None:
        self._writer.submit(self._write, self._unsaved, states)
        self._unsaved, self._unsaved_bytes = {}, 0

    def _write(self, finished: dict[str, Arrays], states: dict[str, Arrays]) -> None:
        if finished:
            snapshot = Snapshot(self._new_snapshot(_FINISHED, finished))
            for probe_id in finished:
                self._finished[probe_id].append(snapshot)
        if states:
            earlier, self._latest_states = (
                self._latest_states,
                self._new_snapshot(_TRAINING, states),
            )
            if earlier:
                shutil.rmtree(earlier, ignore_errors=True)

    def _new_snapshot(self, kind: str, groups: dict[str, Arrays]) -> Path:
        self._folder.mkdir(parents=True, exist_ok=True)
        snapshots.save(path := self._folder / f"{kind}-{uuid.uuid4().hex}", groups)
        return path

    def _snapshots(self, kind: str) -> list[Path]:
        """Those that were written whole."""
        paths = sorted(self._folder.glob(f"{kind}-*"))
        return [path for path in paths if re.fullmatch(r"\w+-[0-9a-f]+", path.name)]

    def _index(self, kind: str) -> dict[str, list[Snapshot]]:
        index = defaultdict(list)
        for snapshot in map(Snapshot, self._snapshots(kind)):
            for probe_id in snapshot.names:
                index[probe_id].append(snapshot)
        return index


def _renamed(state: Arrays) -> Arrays:
    """Some stored states number their optimiser's parts, and were all saved between epochs."""
    named = {name.replace("state.1.", "state."): array for name, array in state.items()}
    return {"step": np.array(0, np.int32)} | named


def _by_name(state: JobState) -> Arrays:
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): leaf
        for path, leaf in jax.tree.leaves_with_path(state)
    }
