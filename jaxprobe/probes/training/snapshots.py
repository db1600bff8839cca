"""Named groups of arrays, saved as one folder that appears whole or not at all."""

import json
from collections import defaultdict
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from jaxprobe.errors import newer_format
from jaxprobe.system.files import atomic_folder, atomic_write
from jaxprobe.system.hashing import digest

# In version 2, a probe had no validation score, and no scaling of its inputs or targets.
FORMAT_VERSION = 3
_FILE = "arrays.safetensors"
_DAMAGE = (OSError, ValueError, KeyError, TypeError, safetensors.SafetensorError)

Arrays = dict[str, np.ndarray]


class Snapshot:
    """A saved snapshot, whose header is read once. A damaged one has no names."""

    def __init__(self, path: Path) -> None:
        self._digests: dict[str, str] = {}
        self._keys: dict[str, list[str]] = defaultdict(list)
        try:
            self._file = safetensors.safe_open(path / _FILE, "numpy")
            metadata = self._file.metadata()
            if (version := int(metadata["format_version"])) > FORMAT_VERSION:
                raise newer_format(path, version, FORMAT_VERSION)
            for key in self._file.offset_keys():
                self._keys[key.partition("/")[0]].append(key)
            self._digests = json.loads(metadata["digests"])
        except _DAMAGE:
            pass

    @property
    def names(self) -> list[str]:
        return list(self._digests)

    def load(self, name: str) -> Arrays:
        """Empty, if it is damaged."""
        try:
            arrays = {key.partition("/")[2]: self._file.get_tensor(key) for key in self._keys[name]}
            return arrays if _digest(arrays) == self._digests[name] else {}
        except _DAMAGE:
            return {}


def save(path: Path, groups: dict[str, Arrays]) -> None:
    groups = {
        name: {key: np.asarray(array, order="C") for key, array in arrays.items()}
        for name, arrays in groups.items()
    }
    digests = json.dumps({name: _digest(arrays) for name, arrays in groups.items()})
    flat = {f"{name}/{key}": array for name in groups for key, array in groups[name].items()}
    metadata = {"format_version": str(FORMAT_VERSION), "digests": digests}
    with atomic_folder(path) as folder, atomic_write(folder / _FILE) as file:
        file.write(safetensors.numpy.save(flat, metadata))


def _digest(arrays: Arrays) -> str:
    return digest(*(part for name in sorted(arrays) for part in (name, arrays[name])))
