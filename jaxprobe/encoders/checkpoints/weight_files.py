"""A folder's tensors, in safetensors or PyTorch files, whole or sharded."""

import collections
import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import safetensors

from jaxprobe.encoders.checkpoints.memo import remembered_digest
from jaxprobe.encoders.checkpoints.torch_file import TorchFile
from jaxprobe.errors import JaxprobeError, first_line
from jaxprobe.system.hashing import digest

# In order of preference.
MODEL_FILES = ("model.safetensors", "pytorch_model.bin")
SHARD_INDEX = ".index.json"
_FLOATS = {"F64": np.float64, "F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}
_HEADER_LENGTH_BYTES = 8


class _SafetensorsFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        with self._open() as file:
            names = file.keys()
            self.shapes = {name: tuple(file.get_slice(name).get_shape()) for name in names}
        with path.open("rb") as raw:  # the library has checked the header, but hides its offsets
            self._header = json.loads(
                raw.read(int.from_bytes(raw.read(_HEADER_LENGTH_BYTES), "little"))
            )
            self._start = raw.tell()

    def mapped(self, name: str) -> np.ndarray | None:
        entry = self._header[name]
        if entry["dtype"] not in _FLOATS:
            raise JaxprobeError(
                f"{self._path}: {name} is stored as {entry['dtype']}. Use the unquantised model."
            )
        start = self._start + entry["data_offsets"][0]
        return np.asarray(
            np.memmap(self._path, _FLOATS[entry["dtype"]], "r", start, self.shapes[name])
        )

    def read(self, name: str) -> np.ndarray:
        with self._open() as file:
            return file.get_tensor(name)

    def _open(self) -> Any:
        try:
            return safetensors.safe_open(self._path, framework="numpy")
        except (OSError, safetensors.SafetensorError) as error:
            raise JaxprobeError(
                f"{self._path} is damaged or unreadable: {first_line(error)}"
            ) from error


class WeightFiles:
    """The tensors under the first of `names` that the folder has. They are read on demand."""

    def __init__(self, folder: Path, names: Sequence[str]) -> None:
        self._paths = find_weights(folder, names)
        if not self._paths:
            raise JaxprobeError(f"{folder} has no {' or '.join(names)}.")
        files: list[_SafetensorsFile | TorchFile] = [
            _SafetensorsFile(path) if path.suffix == ".safetensors" else TorchFile(path)
            for path in self._paths
        ]
        counts = collections.Counter(name for file in files for name in file.shapes)
        if repeated := [name for name, count in counts.items() if count > 1]:
            raise JaxprobeError(f"{folder}: more than one shard holds {some_of(repeated)}.")
        self._file_of = {name: file for file in files for name in file.shapes}
        self.shapes = {name: file.shapes[name] for name, file in self._file_of.items()}

    def read(self, name: str) -> np.ndarray:
        return self._file_of[name].read(name)

    def mapped(self, name: str) -> np.ndarray | None:
        """A view of the file, which takes no memory of its own. None for PyTorch's format."""
        file = self._file_of[name]
        return file.mapped(name) if isinstance(file, _SafetensorsFile) else None

    def fingerprint(self, cache_dir: Path | None = None) -> str:
        return digest(sorted(remembered_digest(path, cache_dir) for path in self._paths))


def find_weights(folder: Path, names: Sequence[str]) -> list[Path]:
    for name in names:
        if (folder / name).exists():
            return [folder / name]
        if (index := folder / f"{name}{SHARD_INDEX}").exists():
            shards = read_json(index).get("weight_map", {}).values()
            if any(Path(shard).is_absolute() or ".." in Path(shard).parts for shard in shards):
                raise JaxprobeError(f"{index} names a file outside its folder.")
            return [folder / shard for shard in sorted(set(shards))]
    return []


def modern_name(name: str) -> str:
    """Early checkpoints kept TensorFlow's names for the parameters of a norm."""
    name = name.replace("LayerNorm.gamma", "LayerNorm.weight")
    return name.replace("LayerNorm.beta", "LayerNorm.bias")


def some_of(names: Iterable[str]) -> str:
    ordered = sorted(names)
    return ", ".join(ordered[:3]) + (f" and {len(ordered) - 3} more" if len(ordered) > 3 else "")


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise JaxprobeError(f"Cannot read {path}: {first_line(error)}") from error
    if not isinstance(content, dict):
        raise JaxprobeError(f"{path} does not hold a JSON object.")
    return content
