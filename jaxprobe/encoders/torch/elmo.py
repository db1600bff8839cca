"""ELMo (Peters et al. 2018) as ELMoForManyLangs built it, with a model for each language."""

import collections
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import nn

from jaxprobe.data.sentence import Sentence
from jaxprobe.encoders.base import (
    EncodedBatch,
    Encoder,
    EncoderOptions,
    Needed,
    Readout,
    Screening,
    any_needed,
    refuse_words,
)
from jaxprobe.encoders.torch import running
from jaxprobe.encoders.torch.elmo_files import (
    END,
    PUBLISHED_SETTINGS,
    START,
    ElmoFolder,
    ElmoSource,
    LstmSettings,
)
from jaxprobe.encoders.torch.running import Network, States, padded, real_tokens
from jaxprobe.encoders.torch.weights import bytes_of, fill, randomise, read_saved, seed_identity
from jaxprobe.errors import JaxprobeError
from jaxprobe.system.hashing import digest, file_digest

WEIGHT_FILES = ("token_embedder.pkl", "encoder.pkl")
# The character convolutions take about 200 kB a token.
_TOKENS_PER_BLOCK = 256


class TokenEmbedder(nn.Module):
    def __init__(self, folder: ElmoFolder) -> None:
        super().__init__()
        self._folder = folder
        sizes = folder.settings.token_embedder
        self._activation = getattr(torch, sizes.activation)
        filters = sum(count for _, count in sizes.filters) if sizes.char_dim else 0
        if sizes.word_dim:
            self.word_emb_layer = _table(len(folder.word_ids), sizes.word_dim)
        if sizes.char_dim:
            self.char_emb_layer = _table(len(folder.character_ids), sizes.char_dim)
            self.convolutions = nn.ModuleList(
                nn.Conv1d(sizes.char_dim, count, width) for width, count in sizes.filters
            )
            layers = (nn.Linear(filters, 2 * filters) for _ in range(sizes.n_highway))
            self.highways = nn.ModuleDict({"_layers": nn.ModuleList(layers)})
        self.projection = nn.Linear(
            sizes.word_dim + filters, folder.settings.encoder.projection_dim
        )

    def forward(self, tokens: Sequence[str]) -> Float[torch.Tensor, "token width"]:
        device, parts = self.projection.weight.device, []
        if self._folder.word_ids:
            ids = torch.tensor([self._folder.word_id(token) for token in tokens], device=device)
            parts.append(self.word_emb_layer["embedding"](ids))
        if self._folder.character_ids:
            ids = torch.tensor([self._folder.spelling(token) for token in tokens], device=device)
            characters = self.char_emb_layer["embedding"](ids).transpose(1, 2)
            maxima = [convolve(characters).amax(-1) for convolve in self.convolutions]
            spelled = self._activation(torch.cat(maxima, -1))
            for layer in self.highways["_layers"].children():
                candidate, gate = layer(spelled).chunk(2, -1)
                spelled = torch.lerp(candidate.relu(), spelled, gate.sigmoid())
            parts.append(spelled)
        return self.projection(torch.cat(parts, -1))


class ProjectedLstm(nn.Module):
    """Runs left to right from a zero state. `nn.LSTM` cannot clip its cell or its output."""

    def __init__(self, settings: LstmSettings) -> None:
        super().__init__()
        self._settings = settings
        self.input_linearity = nn.Linear(settings.projection_dim, 4 * settings.dim, bias=False)
        self.state_linearity = nn.Linear(settings.projection_dim, 4 * settings.dim)
        self.state_projection = nn.Linear(settings.dim, settings.projection_dim, bias=False)

    def forward(self, inputs: States) -> States:
        state = torch.zeros_like(inputs[:, 0])
        cell = inputs.new_zeros(len(inputs), self._settings.dim)
        outputs = []
        for step in self.input_linearity(inputs).unbind(1):
            admit, keep, candidate, emit = (step + self.state_linearity(state)).chunk(4, -1)
            cell = admit.sigmoid() * candidate.tanh() + keep.sigmoid() * cell
            cell = _clip(cell, self._settings.cell_clip)
            state = self.state_projection(emit.sigmoid() * cell.tanh())
            state = _clip(state, self._settings.proj_clip)
            outputs.append(state)
        return torch.stack(outputs, 1)


class ElmoNetwork(Network):
    averaged = slice(0, None)
    added_tokens = 2

    def __init__(self, folder: ElmoFolder) -> None:
        super().__init__()
        settings = folder.settings.encoder
        self.token_embedder = TokenEmbedder(folder)
        self.encoder = nn.ModuleDict(
            {
                f"{direction}_layer_{index}": ProjectedLstm(settings)
                for index in range(settings.n_layers)
                for direction in ("forward", "backward")
            }
        )

    def forward(self, sequences: Sequence[Sequence[str]], deepest: int) -> list[States]:
        bounded = [[START, *tokens, END] for tokens in sequences]
        real = real_tokens(bounded, self.device)
        forward = self._embed(bounded)
        backward = _reverse(forward, real)
        layers = [torch.cat([forward, forward], -1)]
        for index in range(deepest):
            ahead = self.encoder[f"forward_layer_{index}"](forward)
            behind = self.encoder[f"backward_layer_{index}"](backward)
            forward, backward = (forward + ahead, backward + behind) if index else (ahead, behind)
            layers.append(torch.cat([forward, _reverse(backward, real)], -1))
        # A shorter sentence's end marker now lies in its padding.
        return [layer[:, 1:-1] for layer in layers]

    def _embed(self, sentences: Sequence[Sequence[str]]) -> States:
        """Each distinct token is embedded once."""
        distinct = list(dict.fromkeys(token for tokens in sentences for token in tokens))
        starts = range(0, len(distinct), _TOKENS_PER_BLOCK)
        table = torch.cat(
            [self.token_embedder(distinct[i : i + _TOKENS_PER_BLOCK]) for i in starts]
        )
        row_of = {token: row for row, token in enumerate(distinct)}
        rows = [[row_of[token] for token in tokens] for tokens in sentences]
        return table[padded(rows, 0, self.device)]


def load_elmo(folder: ElmoFolder) -> ElmoNetwork:
    with torch.device("meta"):
        network = ElmoNetwork(folder)
    for part, name in zip((network.token_embedder, network.encoder), WEIGHT_FILES, strict=True):
        fill(part, read_saved(folder.path / name), folder.path / name)
    return network


def _table(rows: int, width: int) -> nn.ModuleDict:
    return nn.ModuleDict({"embedding": nn.Embedding(rows, width)})


def _clip(values: torch.Tensor, limit: float | None) -> torch.Tensor:
    return values.clamp(-limit, limit) if limit else values


def _reverse(states: States, real: torch.Tensor) -> States:
    """Reverses each sentence's own tokens, so that padding stays on the right."""
    places = torch.arange(real.shape[1], device=real.device)
    order = torch.where(real, real.sum(1, keepdim=True) - 1 - places, places)
    return states.take_along_dim(order[..., None], 1)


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

    backend, architecture = "torch", "elmo"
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
        needs = (
            model.weight_bytes + 32 * model.settings.dim * tokens for model in self._models.values()
        )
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
        refuse_words(sentences, "ELMo")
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
            for batch in self._encode_with(folder, texts, readouts, own):
                yield batch._replace(indices=rows[batch.indices])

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
