"""What the rest of jaxprobe needs from an encoder."""

import abc
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, cast

import jax
import numpy as np
from jaxtyping import Bool, Float32, Int

from jaxprobe.data.sentence import Sentence
from jaxprobe.errors import unknown

Layer = int | Literal["mean"]
Pooling = Literal["mean", "max", "first"]
# Which of some sentences still lack vectors. None means all.
Needed = Bool[np.ndarray, "sentence"] | None
# From this share of unknown tokens, the user is told.
HIGH_UNKNOWN_SHARE = 0.05


class Readout(NamedTuple):
    """One vector per sentence: a layer, pooled over tokens."""

    layer: Layer
    pooling: Pooling

    @classmethod
    def parse(cls, layer: str, pooling: str) -> "Readout":
        """From the columns of results.csv."""
        return cls("mean" if layer == "mean" else int(layer), cast(Pooling, pooling))

    def order(self) -> tuple[float, str]:
        return (math.inf if self.layer == "mean" else self.layer), self.pooling


class Screening(NamedTuple):
    """What an encoder's tokenizer makes of some sentences."""

    empty: Bool[np.ndarray, "sentence"]
    truncated: Bool[np.ndarray, "sentence"]
    # Special tokens aside. Both are None for an encoder whose tokens cannot be seen.
    tokens: Int[np.ndarray, "sentence"] | None = None
    unknown_tokens: Int[np.ndarray, "sentence"] | None = None


class EncoderOptions(NamedTuple):
    """How a run wants its encoders to work."""

    devices: tuple[jax.Device, ...]
    dtype: str = "float32"
    matmul_precision: str = "highest"
    tokens_per_device: int | None = None
    # For downloads, as `cache_folder` takes it.
    cache_dir: Path | None = None


class EncodedBatch(NamedTuple):
    indices: Int[np.ndarray, "sentence"]
    vectors: dict[Readout, Float32[np.ndarray, "sentence width"]]


def any_needed(needed: Needed, indices: Sequence[int] | np.ndarray) -> bool:
    return needed is None or bool(needed[indices].any())


class Encoder(abc.ABC):
    """A frozen model. Layer 0 is its embedding output and layer `depth` its top."""

    depth: int
    backend: str
    # Of the weights, settings and tokenizer; never of a name or path.
    fingerprint: str
    # Number format and matmul precision: with the fingerprint, all that decides the vectors.
    arithmetic: str
    uses_language: bool = False
    # The hub commit, where there is one.
    revision: str | None = None

    @abc.abstractmethod
    def width(self, readout: Readout) -> int: ...

    @abc.abstractmethod
    def memory_needed(self) -> int:
        """Bytes of host memory that `encode` holds while it runs."""

    @abc.abstractmethod
    def screen(self, sentences: Sequence[Sentence]) -> Screening: ...

    @abc.abstractmethod
    def encode(
        self, sentences: Sequence[Sentence], readouts: Sequence[Readout], needed: Needed = None
    ) -> Iterator[EncodedBatch]:
        """Yields each needed sentence once, in any order.

        Batches are formed from all the sentences, and those with none needed may be left out.
        """

    def language_key(self, language: str) -> str:
        """What a sentence's language adds to its key in the cache."""
        return language if self.uses_language else ""

    def describe(self, languages: Sequence[str]) -> dict[str, dict[str, Any]]:
        """What run.json should record for each language, such as a fallback."""
        return {}

    def notices(self, languages: Sequence[str]) -> list[str]:
        """What a user should be told. Each is a sentence that the encoder's label will begin."""
        return []

    def resolve_layers(self, layers: Sequence[int | str]) -> tuple[Layer, ...]:
        """Turns `all` and `top` into numbers, dropping repeats."""
        numbers: list[Layer] = list(range(self.depth + 1))
        meanings: dict[str, list[Layer]] = {str(number): [number] for number in numbers}
        meanings |= {"top": [self.depth], "mean": ["mean"], "all": numbers}
        for layer in layers:
            if str(layer) not in meanings:
                raise unknown("layer", layer, meanings)
        return tuple(dict.fromkeys(one for layer in layers for one in meanings[str(layer)]))
