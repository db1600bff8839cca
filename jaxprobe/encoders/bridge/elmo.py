"""ELMoForManyLangs as one encoder, which has a model for each language."""

import collections
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxprobe.data.sentence import Sentence
from jaxprobe.encoders.base import (
    EncodedBatch,
    Encoder,
    EncoderOptions,
    Needed,
    Readout,
    Screening,
    any_needed,
)
from jaxprobe.encoders.bridge import running
from jaxprobe.encoders.bridge.elmo_folder import PUBLISHED_SETTINGS, ElmoFolder, LstmSettings
from jaxprobe.encoders.bridge.elmo_network import WEIGHT_FILES, load_elmo
from jaxprobe.encoders.bridge.elmo_sources import ElmoSource
from jaxprobe.encoders.bridge.weights import bytes_of, randomise, seed_identity
from jaxprobe.errors import JaxprobeError
from jaxprobe.hashing import digest, file_digest

_ATTACHED_STOP = re.compile(r"[^\s.?!][.?!।]$")


class _Model(NamedTuple):
    """What is kept of a model that has been checked."""

    path: Path
    fingerprint: str
    weight_bytes: int
    settings: LstmSettings


class ElmoEncoder(Encoder):
    """Holds one language's weights at a time. Every sentence starts from a zero state.

    A model's digest goes into its sentences' cache keys and not into `fingerprint`, so that
    adding a language leaves the others' vectors valid. The width is known once `screen` has run.
    """

    backend = "torch"
    arithmetic = running.FLOAT32
    uses_language = True
    depth = PUBLISHED_SETTINGS.encoder.n_layers

    def __init__(self, source: ElmoSource, options: EncoderOptions, seed: int | None) -> None:
        self.seed, self._source, self._options = seed, source, options
        self._models: dict[str, _Model] = {}
        self._untokenised: set[str] = set()
        self._set_width(PUBLISHED_SETTINGS.encoder)

    def width(self, readout: Readout) -> int:
        return self._width

    def memory_needed(self) -> int:
        tokens = running.tokens_per_batch(self._options)
        # Four gates for every token, and as much again in states and convolutions.
        needs = (one.weight_bytes + 32 * one.settings.dim * tokens for one in self._models.values())
        return max(needs, default=0)

    def folder(self, language: str) -> Path:
        return self._model(language).path

    def language_key(self, language: str) -> str:
        return self._model(language).fingerprint

    def describe(self, languages: Sequence[str]) -> dict[str, dict[str, Any]]:
        return {
            language: {
                "model": str(self.folder(language)),
                "fingerprint": self.language_key(language),
            }
            for language in languages
        }

    def notices(self, languages: Sequence[str]) -> list[str]:
        notices = running.float32_notices(self._options)
        if untokenised := sorted(self._untokenised.intersection(languages)):
            where = f" in {', '.join(untokenised)}" if all(untokenised) else ""
            notices.append(
                f"splits only at spaces, and the text{where} does not look tokenised: "
                "punctuation stays attached to words."
            )
        return notices

    def screen(self, sentences: Sequence[Sentence]) -> Screening:
        counts = [(0, 0)] * len(sentences)
        for language, folder, rows in self._by_language(sentences):
            for row in rows:
                tokens = folder.tokens(sentences[row].text)
                counts[row] = len(tokens), sum(map(folder.is_unknown, tokens))
            if np.mean([bool(_ATTACHED_STOP.search(sentences[row].text)) for row in rows]) > 0.5:
                self._untokenised.add(language)
        return running.recurrent_screening(counts)

    def encode(
        self, sentences: Sequence[Sentence], readouts: Sequence[Readout], needed: Needed = None
    ) -> Iterator[EncodedBatch]:
        for _, folder, rows in self._by_language(sentences):
            if not any_needed(needed, rows):
                continue
            texts = (sentences[row].text for row in rows)
            own = None if needed is None else needed[rows]
            for indices, vectors in self._encode_with(folder, texts, readouts, own):
                yield EncodedBatch(rows[indices], vectors)

    def _encode_with(
        self,
        folder: ElmoFolder,
        texts: Iterable[str],
        readouts: Sequence[Readout],
        needed: Needed = None,
    ) -> Iterator[EncodedBatch]:
        tokens = [folder.tokens(text)[: running.MAX_RECURRENT_TOKENS] for text in texts]
        network = load_elmo(folder)
        randomise(network, self.seed)
        return running.encode_by_length(
            network, tokens, readouts, self.depth, self._options, needed
        )

    def _by_language(
        self, sentences: Sequence[Sentence]
    ) -> Iterator[tuple[str, ElmoFolder, np.ndarray]]:
        rows_of = collections.defaultdict(list)
        for row, sentence in enumerate(sentences):
            rows_of[sentence.language].append(row)
        self._source.check(list(rows_of))  # all of them, before the first is downloaded
        for language, rows in rows_of.items():
            yield language, ElmoFolder(self.folder(language)), np.array(rows)

    def _model(self, language: str) -> _Model:
        if language not in self._models:
            self._source.check([language])
            self._models[language] = self._check(ElmoFolder(self._source.folder(language)))
        return self._models[language]

    def _check(self, folder: ElmoFolder) -> _Model:
        settings = folder.settings.encoder
        if not self._models:
            self._set_width(settings)
        if (settings.n_layers, 2 * settings.projection_dim) != (self.depth, self._width):
            raise JaxprobeError(
                f"{folder.path} has {settings.n_layers} LSTM layers of width "
                f"{2 * settings.projection_dim}. Every language's model must have {self.depth}, "
                f"of one width ({self._width})."
            )
        weight_bytes = bytes_of(load_elmo(folder))
        fingerprint = digest(
            folder.settings.model_dump(),
            folder.word_ids,
            folder.character_ids,
            [file_digest(folder.path / name) for name in WEIGHT_FILES],
        )
        return _Model(folder.path, fingerprint, weight_bytes, settings)

    def _set_width(self, settings: LstmSettings) -> None:
        self._width = 2 * settings.projection_dim
        self.fingerprint = digest("elmo", self._width, seed_identity(self.seed))
