"""Filling an abstract NNX model with stored or random weights, accounting for every name."""

import abc
import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import TypeVar

import jax
import numpy as np
from flax import nnx
from jaxtyping import Float

from jaxprobe.encoders.checkpoints.checkpoint import Checkpoint
from jaxprobe.encoders.checkpoints.weight_files import modern_name, some_of
from jaxprobe.encoders.flax.models.layers import TransformerConfig
from jaxprobe.errors import JaxprobeError
from jaxprobe.system.devices import replicate, shareable_empty
from jaxprobe.system.hashing import digest

# Our parameter's path -> the checkpoint tensors that are joined along its last axis.
# A path that ends in "kernel" takes them transposed.
WeightTable = dict[str, tuple[str, ...]]

WORD_TABLE = "embeddings.words.embedding"
# Transposing a slab at a time stays in the processor's cache, and is several times quicker.
_SLAB_ROWS = 64

Model = TypeVar("Model", bound=nnx.Module)


def embedding(ours: str, theirs: str) -> WeightTable:
    return {f"{ours}.embedding": (f"{theirs}.weight",)}


def norm(ours: str, theirs: str, weights: str = "scale", *, bias: bool = True) -> WeightTable:
    table: WeightTable = {f"{ours}.{weights}": (f"{theirs}.weight",)}
    return table | ({f"{ours}.bias": (f"{theirs}.bias",)} if bias else {})


def dense(ours: str, *theirs: str, bias: bool = True) -> WeightTable:
    """Several linear layers of theirs are fused into one."""
    table = {f"{ours}.kernel": tuple(f"{layer}.weight" for layer in theirs)}
    return table | ({f"{ours}.bias": tuple(f"{layer}.bias" for layer in theirs)} if bias else {})


def parameter_shapes(abstract: nnx.Module) -> dict[str, tuple[int, ...]]:
    parameters = nnx.to_flat_state(nnx.state(abstract))
    return {_dotted(path): parameter.shape for path, parameter in parameters}


class Weights(abc.ABC):
    """Where a model's parameters come from."""

    # The memory that `word_table` takes.
    word_table_bytes: int

    @abc.abstractmethod
    def fingerprint(self, cache_dir: Path | None) -> str: ...

    @abc.abstractmethod
    def read_into(self, out: np.ndarray, path: str) -> None: ...

    @abc.abstractmethod
    def word_table(self) -> Float[np.ndarray, "piece width"]:
        """In its stored type, and left in its file if that can be done."""

    def fill(self, abstract: Model, name: str, mesh: jax.sharding.Mesh, with_words: bool) -> Model:
        """The part of the model that is called `name`, with its weights on every device."""
        graph, state = nnx.split(abstract)
        filled = []
        for path, parameter in nnx.to_flat_state(state):
            if (full_path := _dotted([name, *path])) == WORD_TABLE and not with_words:
                value = np.zeros((1, parameter.shape[1]), parameter.dtype)
            else:
                self.read_into(
                    value := shareable_empty(parameter.shape, parameter.dtype), full_path
                )
            filled.append((path, parameter.replace(replicate(value, mesh))))
        return nnx.merge(graph, nnx.from_flat_state(filled))


class StoredWeights(Weights):
    """A checkpoint matched to a table. `prefixes` and `unused` are as in `Architecture`."""

    def __init__(
        self, checkpoint: Checkpoint, table: WeightTable, prefixes: tuple[str, ...], unused: str
    ) -> None:
        tensors = _encoder_tensors(checkpoint, prefixes)
        wanted = {name for names in table.values() for name in names}
        unexpected = {name for name in tensors.keys() - wanted if not re.fullmatch(unused, name)}
        faults = [
            f"{kind} {some_of(names)}"
            for kind, names in (("missing", wanted - tensors.keys()), ("unexpected", unexpected))
            if names
        ]
        if faults:
            raise JaxprobeError(
                f"The weights in {checkpoint.folder} do not fit its config: {'; '.join(faults)}."
            )
        self._checkpoint = checkpoint
        self._stored = {path: [tensors[name] for name in names] for path, names in table.items()}

    def check_shapes(self, abstract: nnx.Module) -> None:
        for path, shape in parameter_shapes(abstract).items():
            stored = self._stored[path]
            found = [self._checkpoint.shapes[name] for name in stored]
            # In their layout, the parts of a fused layer lie along the first axis.
            shape = shape[::-1] if path.endswith(".kernel") else shape
            rests = {(len(part), *part[1:]) for part in (shape, *found)}
            if len(rests) > 1 or sum(part[0] for part in found) != shape[0]:
                raise JaxprobeError(
                    f"{self._checkpoint.folder}: {' + '.join(stored)} has shape "
                    f"{' + '.join(map(str, found))}, but the config implies {shape}."
                )
        [name] = self._stored[WORD_TABLE]
        is_mapped = self._checkpoint.mapped(name) is not None
        self.word_table_bytes = 0 if is_mapped else 4 * math.prod(self._checkpoint.shapes[name])

    def fingerprint(self, cache_dir: Path | None) -> str:
        return self._checkpoint.fingerprint(cache_dir)

    def read_into(self, out: np.ndarray, path: str) -> None:
        rows = out.T if path.endswith(".kernel") else out
        for tensor in map(self._tensor, self._stored[path]):
            part, rows = rows[: len(tensor)], rows[len(tensor) :]
            for start in range(0, len(tensor), _SLAB_ROWS):
                slab = slice(start, start + _SLAB_ROWS)
                part[slab] = tensor[slab].astype(out.dtype, copy=False)

    def word_table(self) -> Float[np.ndarray, "piece width"]:
        return self._tensor(*self._stored[WORD_TABLE])

    def _tensor(self, name: str) -> np.ndarray:
        mapped = self._checkpoint.mapped(name)
        return self._checkpoint.read(name) if mapped is None else mapped


def _encoder_tensors(checkpoint: Checkpoint, prefixes: tuple[str, ...]) -> dict[str, str]:
    """From the table's spelling of each tensor to the file's."""
    names = list(checkpoint.shapes)
    prefix = next((p for p in prefixes if any(name.startswith(p) for name in names)), "")
    return {
        modern_name(name.removeprefix(prefix)): name for name in names if name.startswith(prefix)
    }


def _dotted(path: Iterable[object]) -> str:
    return ".".join(map(str, path))


_CONSTANTS = {"bias": 0, "gain": 0, "scale": 1}


class RandomWeights(Weights):
    """Each parameter has a stream of its own, so it does not matter which layers are loaded."""

    def __init__(self, seed: int, config: TransformerConfig, abstract: nnx.Module) -> None:
        self._seed = seed
        self._shapes = parameter_shapes(abstract)
        self._deviations = {
            "kernel": config.kernel_deviation,
            "embedding": config.embedding_deviation,
        }
        self.word_table_bytes = 4 * math.prod(self._shapes[WORD_TABLE])

    def word_table(self) -> Float[np.ndarray, "piece width"]:
        table = self._normal(WORD_TABLE, self._shapes[WORD_TABLE])
        table *= self._deviations["embedding"]
        return table

    def fingerprint(self, cache_dir: Path | None) -> str:
        # The draws notice a NumPy whose generator has changed.
        draws = self._normal("", (1000,))
        return digest("random", self._seed, self._shapes, self._deviations, draws)

    def read_into(self, out: np.ndarray, path: str) -> None:
        kind = path.rpartition(".")[2]
        if kind in _CONSTANTS:
            out[...] = _CONSTANTS[kind]
        else:
            draws = self._normal(path, out.shape)
            draws *= self._deviations[kind]
            out[...] = draws

    def _normal(self, path: str, shape: tuple[int, ...]) -> np.ndarray:
        generator = np.random.Generator(np.random.PCG64(int(digest(self._seed, path), 16)))
        return generator.standard_normal(shape, np.float32)
