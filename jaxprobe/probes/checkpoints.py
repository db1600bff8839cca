"""Probes on disk, by content: finished ones, and the state of those still training.

One that is damaged or does not fit counts as absent, and that probe is trained again.
"""

import re
import shutil
import time
import uuid
import zipfile
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import jax
import numpy as np

from jaxprobe.errors import newer_format
from jaxprobe.probes import snapshots
from jaxprobe.probes.job import Job, TrainedProbe
from jaxprobe.probes.snapshots import Arrays, Snapshot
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
        overdue = time.monotonic() - self._last_save >= self._seconds_between_saves
        return overdue or self._unsaved_bytes > _MOST_UNSAVED_BYTES

    def has_trained(self, probe_id: str) -> bool:
        return probe_id in self._finished or (self._folder / f"{probe_id}.npz").exists()

    def load_trained(self, probe_id: str) -> TrainedProbe | None:
        copies = (snapshot.load(probe_id) for snapshot in self._finished.get(probe_id, ()))
        arrays = next(filter(None, copies), None) or self._load_version1(f"{probe_id}.npz")
        return TrainedProbe.from_arrays(arrays) if arrays else None

    def load_state(self, job: Job, layout: JobState) -> JobState | None:
        """The most advanced saved state that has the fields of `layout`."""
        saved = [snapshot.load(job.probe_id) for snapshot in self._training.get(job.probe_id, ())]
        saved.append(self._load_version1(f"{job.probe_id}.training.npz"))
        names = _by_name(layout) if any(saved) else {}
        if not (
            fitting := [arrays for arrays in saved if arrays and arrays.keys() == names.keys()]
        ):
            return None
        arrays = max(fitting, key=lambda arrays: int(arrays["epochs"]))
        return jax.tree.unflatten(jax.tree.structure(layout), [arrays[name] for name in names])

    def add_trained(self, job: Job, probe: TrainedProbe) -> None:
        """It goes into the next `save`."""
        self._unsaved[job.probe_id] = probe.as_arrays()
        self._unsaved_bytes += sum(array.nbytes for array in probe.weights.values())

    def save(self, training: Mapping[Job, JobState]) -> None:
        """Writes in the background."""
        states = {job.probe_id: _by_name(state) for job, state in training.items()}
        self._writer.submit(self._write, self._unsaved, states)
        self._unsaved, self._unsaved_bytes, self._last_save = {}, 0, time.monotonic()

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
        for path in self._folder.glob("*.training.npz"):
            if self.has_trained(path.name.partition(".")[0]):
                path.unlink(missing_ok=True)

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
        """Those that orbax has committed."""
        paths = sorted(self._folder.glob(f"{kind}-*"))
        return [path for path in paths if re.fullmatch(r"\w+-[0-9a-f]+", path.name)]

    def _index(self, kind: str) -> dict[str, list[Snapshot]]:
        index = defaultdict(list)
        for snapshot in map(Snapshot, self._snapshots(kind)):
            for probe_id in snapshot.names:
                index[probe_id].append(snapshot)
        return index

    def _load_version1(self, name: str) -> Arrays:
        path = self._folder / name
        try:
            with path.open("rb") as file, np.load(file) as stored:
                arrays = dict(stored)
        except (OSError, ValueError, EOFError, zipfile.BadZipFile):
            return {}
        if (version := int(arrays.pop("format_version", 1))) > 1:
            raise newer_format(path, version, 1)
        return arrays


def _by_name(state: JobState) -> Arrays:
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): leaf
        for path, leaf in jax.tree.leaves_with_path(state)
    }
