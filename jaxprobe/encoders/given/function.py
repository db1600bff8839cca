"""A Python function as an encoder.

Nothing that can be seen of a function says what it computes: its model may have been trained
further since the last call. So its vectors are reused only under a version that the user gives.
"""

import inspect
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jaxprobe.data import SAMPLE_FOLDER
from jaxprobe.data.io.text import read_lines
from jaxprobe.data.sentence import Sentence
from jaxprobe.encoders.base import (
    EncodedBatch,
    Layer,
    Needed,
    Readout,
    Screening,
    any_needed,
    refuse_words,
)
from jaxprobe.encoders.given.base import Layers, PooledEncoder, check_matrix
from jaxprobe.errors import JaxprobeError
from jaxprobe.system.hashing import digest

_SENTENCES_PER_CALL = 64
# The first is so short, and the last so long, as to notice a change in padding or cutting.
_TRIAL_TEXTS = ["Yes!", "Does Zoë's café open at 9?", "The old man walked home, and " * 12]


class FunctionEncoder(PooledEncoder):
    """Calls `function(texts)`, or `function(texts, language=...)` if it has that parameter."""

    backend = "python"
    _takes_prompts = True

    def __init__(self, function: Callable[..., Any], version: str | None) -> None:
        self.function, self.version = function, version
        self.name = getattr(function, "__name__", type(function).__name__)
        self.uses_language = _takes_language(function)
        trial = self._try_out()
        super().__init__(f"The output of {self.name}", trial)
        # The trial's vectors catch most changes that were made without a new version.
        self.fingerprint = digest(
            "function", version or uuid.uuid4().hex, list(trial), *trial.values()
        )

    def memory_needed(self) -> int:
        """Its model is in memory already."""
        return 0

    def notices(self, languages: Sequence[str]) -> list[str]:
        unversioned = (
            "has no version, so its vectors are not kept and no later run can add to its rows. "
            "load_encoder(function, version=...) gives it one."
        )
        return super().notices(languages) + ([] if self.version else [unversioned])

    def screen(self, sentences: Sequence[Sentence]) -> Screening:
        refuse_words(sentences, f"The function {self.name}")
        blank = np.array([not sentence.text for sentence in sentences], bool)
        return Screening(blank, np.zeros_like(blank))

    def encode(
        self, sentences: Sequence[Sentence], readouts: Sequence[Readout], needed: Needed = None
    ) -> Iterator[EncodedBatch]:
        by_language = defaultdict(list)
        for index in sorted(range(len(sentences)), key=lambda index: -len(sentences[index].text)):
            by_language[self.language_key(sentences[index].language)].append(index)
        for language, indices in by_language.items():
            for start in range(0, len(indices), _SENTENCES_PER_CALL):
                batch = indices[start : start + _SENTENCES_PER_CALL]
                if not any_needed(needed, batch):
                    continue
                texts = [self.prompt + sentences[index].text for index in batch]
                layers = self._call(texts, language)
                if (widths := {k: v.shape[1] for k, v in layers.items()}) != self._widths:
                    raise JaxprobeError(
                        f"{self.name} changed its layers' widths from {self._widths} to {widths}."
                    )
                vectors = self._read_out(layers, np.arange(len(batch)), readouts)
                yield EncodedBatch(np.array(batch), vectors)

    def _try_out(self) -> Layers:
        try:
            return self._call(_TRIAL_TEXTS, "en")
        except (LookupError, ValueError, OSError):
            # It may have a model for each language, and none for English.
            for path in sorted(SAMPLE_FOLDER.glob("*.txt")) if self.uses_language else ():
                try:
                    return self._call([line for _, line in read_lines(path)][:3], path.stem)
                except (LookupError, ValueError, OSError):
                    continue
            raise

    def _call(self, texts: list[str], language: str) -> Layers:
        keywords = {"language": language} if self.uses_language else {}
        output = self.function(list(texts), **keywords)
        layers: dict[Layer, np.ndarray] = {}
        for layer, vectors in output.items() if isinstance(output, Mapping) else [(0, output)]:
            if layer != "mean" and not (isinstance(layer, int | np.integer) and layer >= 0):
                raise JaxprobeError(f"{self.name} gives a layer {layer!r}. Number them from 0.")
            array = _as_array(vectors)
            check_matrix(array, f"What {self.name} returns")
            if len(array) != len(texts):
                raise JaxprobeError(
                    f"{self.name} gives {len(array)} vectors for {len(texts)} sentences."
                )
            layers[layer if layer == "mean" else int(layer)] = array.astype(np.float32)
        return layers


def _takes_language(function: Callable[..., Any]) -> bool:
    try:
        parameter = inspect.signature(function).parameters.get("language")
    except ValueError:  # compiled functions have no signature
        return False
    # One that functools.partial has fixed is not ours to set.
    return parameter is not None and "language" not in getattr(function, "keywords", {})


def _as_array(vectors: Any) -> np.ndarray:
    if hasattr(vectors, "detach"):  # PyTorch's, perhaps on a GPU or in half precision
        vectors = vectors.detach().float().cpu()
    elif hasattr(vectors, "toarray"):  # SciPy's sparse matrices
        vectors = vectors.toarray()
    try:
        return np.asarray(vectors, np.float32)
    except (TypeError, ValueError):
        return np.empty(0, object)  # for `check_matrix` to refuse
