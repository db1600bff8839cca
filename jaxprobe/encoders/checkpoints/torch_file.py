"""Reading a state dict that `torch.save` wrote, without PyTorch and without running its code."""

import collections
import contextlib
import os
import pickle
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import ml_dtypes
import numpy as np

from jaxprobe.errors import JaxprobeError, first_line

_DTYPES: dict[str, Any] = {
    "DoubleStorage": np.float64,
    "FloatStorage": np.float32,
    "HalfStorage": np.float16,
    "BFloat16Storage": ml_dtypes.bfloat16,
    "LongStorage": np.int64,
    "IntStorage": np.int32,
    "ShortStorage": np.int16,
    "CharStorage": np.int8,
    "ByteStorage": np.uint8,
    "BoolStorage": np.bool_,
}
# Before version 1.6, PyTorch wrote this and four more pickles, then the storages.
_LEGACY_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C
_LEGACY_COUNT_BYTES = 8


class _Storage(NamedTuple):
    key: str
    dtype: np.dtype
    size: int


class _Tensor(NamedTuple):
    """A view of a storage. Its offset and strides count elements."""

    storage: _Storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _Unpickler(pickle.Unpickler):
    """Imports nothing: the few names in a state dict are given inert stand-ins."""

    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "collections", "OrderedDict":
                return collections.OrderedDict
            case "torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2":
                return lambda *parts: _Tensor(*parts[:4])
            case "torch._utils", "_rebuild_parameter":
                return lambda tensor, *_: tensor
            case "torch", _ if name in _DTYPES:
                return name
        raise pickle.UnpicklingError(f"it holds a {module}.{name}, and only tensors are loaded")

    def persistent_load(self, saved_id: Any) -> _Storage:
        _, kind, key, _, size, *view = saved_id
        if any(view):
            raise pickle.UnpicklingError("it is from a PyTorch older than 1.0")
        return _Storage(key, np.dtype(_DTYPES[kind]), size)


class TorchFile:
    """The names and shapes of a file's tensors, which are read on demand."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._archive_folder: str | None = None
        self._legacy_starts: dict[str, int] = {}
        with self._open() as file:
            is_archive = file.read(4) == b"PK\x03\x04"
            file.seek(0)
            self._tensors = self._index_archive(file) if is_archive else self._index_legacy(file)
            self.shapes = {name: tuple(tensor.shape) for name, tensor in self._tensors.items()}

    def read(self, name: str) -> np.ndarray:
        (key, dtype, size), offset, shape, strides = self._tensors[name]
        with self._open() as file:
            if self._archive_folder is None:
                file.seek(self._legacy_starts[key])
                data = file.read(size * dtype.itemsize)
            else:
                data = zipfile.ZipFile(file).read(f"{self._archive_folder}/data/{key}")
            # This constructor refuses a view that reaches outside its data.
            steps = [stride * dtype.itemsize for stride in strides]
            return np.ndarray(shape, dtype, data, offset * dtype.itemsize, steps)

    def _index_archive(self, file: IO[bytes]) -> dict[str, _Tensor]:
        archive = zipfile.ZipFile(file)
        self._archive_folder = folder = archive.namelist()[0].partition("/")[0]
        byte_order = f"{folder}/byteorder"
        if byte_order in archive.namelist() and archive.read(byte_order) != b"little":
            raise ValueError("it was written on a big-endian machine")
        with archive.open(f"{folder}/data.pkl") as member:
            return _state_dict(member)

    def _index_legacy(self, file: IO[bytes]) -> dict[str, _Tensor]:
        if _Unpickler(file).load() != _LEGACY_MAGIC_NUMBER:
            raise ValueError("torch.save did not write it")
        _version, _system = _Unpickler(file).load(), _Unpickler(file).load()
        tensors = _state_dict(file)
        storages = {tensor.storage.key: tensor.storage for tensor in tensors.values()}
        keys = _Unpickler(file).load()
        end = file.tell()
        for key in keys:
            self._legacy_starts[key] = start = end + _LEGACY_COUNT_BYTES
            end = start + storages[key].size * storages[key].dtype.itemsize
        if end != file.seek(0, os.SEEK_END):
            raise ValueError("its length does not fit its tensors")
        return tensors

    @contextlib.contextmanager
    def _open(self) -> Iterator[IO[bytes]]:
        try:
            with self._path.open("rb") as file:
                yield file
        except Exception as error:  # a damaged pickle can raise almost anything
            raise JaxprobeError(
                f"{self._path} is damaged or unreadable: {first_line(error)}"
            ) from error


def _state_dict(file: IO[bytes]) -> dict[str, _Tensor]:
    content = _Unpickler(file).load()
    if not isinstance(content, dict) or not all(isinstance(t, _Tensor) for t in content.values()):
        raise ValueError("it is not a state dict of tensors")
    return content
