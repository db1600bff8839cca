"""LASER 1 and LASER2: the stacked bidirectional LSTM of Artetxe & Schwenk 2019."""

import functools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn.utils import rnn

from jaxprobe.data.sentence import Sentence
from jaxprobe.encoders.base import (
    EncodedBatch,
    Encoder,
    EncoderOptions,
    Needed,
    Readout,
    Screening,
    refuse_words,
)
from jaxprobe.encoders.torch import moses, running
from jaxprobe.encoders.torch.laser_files import LaserFiles
from jaxprobe.encoders.torch.laser_text import Laser1Text, Laser2Text
from jaxprobe.encoders.torch.running import Network, States, padded
from jaxprobe.encoders.torch.weights import bytes_of, fill, randomise, read_saved, seed_identity
from jaxprobe.errors import JaxprobeError, first_line
from jaxprobe.system.hashing import digest, file_digest

SPECIAL_IDS = {"<s>": 0, "<pad>": 1, "</s>": 2, "<unk>": 3}


class LaserNetwork(Network):
    def __init__(self, params: dict[str, Any]) -> None:
        super().__init__()
        self.embedding_width, self.direction_width = params["embed_dim"], params["hidden_size"]
        self.embed_tokens = torch.nn.Embedding(params["num_embeddings"], self.embedding_width)
        # A module per layer, because a stacked LSTM returns only its top layer's states.
        inputs = [self.embedding_width] + [2 * self.direction_width] * (params["num_layers"] - 1)
        self.lstm = torch.nn.ModuleList(
            torch.nn.LSTM(width, self.direction_width, bidirectional=True) for width in inputs
        )

    def forward(self, sequences: Sequence[np.ndarray], deepest: int) -> list[States]:
        layers = [self.embed_tokens(padded(sequences, SPECIAL_IDS["<pad>"], self.device))]
        lengths = [len(sequence) for sequence in sequences]
        packed = rnn.pack_padded_sequence(layers[0], lengths, True, enforce_sorted=False)
        for index in range(deepest):
            packed, _ = self.lstm[index](packed)
            layers.append(rnn.pad_packed_sequence(packed, batch_first=True)[0])
        return layers


def load_laser(path: Path) -> tuple[LaserNetwork, dict[str, int]]:
    """The network, and the id of each piece."""
    saved = read_saved(path)
    if not all(isinstance(saved.get(key), dict) for key in ("params", "model", "dictionary")):
        raise JaxprobeError(f"{path} is not a LASER 1 or LASER2 checkpoint.")
    try:
        with torch.device("meta"):
            network = LaserNetwork(saved["params"])
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        raise JaxprobeError(f"{path} has unusable `params`: {first_line(error)}") from error
    tensors = {
        re.sub(r"^lstm\.(\w+_l)(\d+)", r"lstm.\2.\g<1>0", str(name)): tensor
        for name, tensor in saved["model"].items()
    }
    fill(network, tensors, path)
    ids = saved["dictionary"] | SPECIAL_IDS
    rows = network.embed_tokens.num_embeddings
    if not all(isinstance(row, int) and 0 <= row < rows for row in ids.values()):
        raise JaxprobeError(f"{path}: the dictionary has ids outside the {rows:,} embeddings.")
    return network, ids


# Part of the fingerprint, to notice a library that splits the same text differently.
_AWKWARD_TEXT = "Mr. O’Neil's « l’été » (1\u00a0000,5 %)… ‘ﬁn’ — İ Йё क़्षि 中文 한글\u200b z.B. a."
# Moses is slow, and a run tokenises each sentence twice: to screen it, and to encode it.
_REMEMBERED_SENTENCES = 2**18
_LEAST_SHARE_OF_PIECES_KNOWN = 0.5


class LaserEncoder(Encoder):
    """Under `mean` pooling the two directions are added, as in Choenni & Shutova 2022.

    Otherwise they are concatenated, so `max` pooling at the top is LASER's sentence vector.
    """

    backend, architecture = "torch", "laser"
    arithmetic = running.FLOAT32

    def __init__(self, files: LaserFiles, options: EncoderOptions, seed: int | None) -> None:
        self.files, self.seed, self._options = files, seed, options
        network, self._id_of = load_laser(files.checkpoint)
        self.text: Laser1Text | Laser2Text = (
            Laser2Text(*files.tokenizer) if files.is_laser2 else Laser1Text(*files.tokenizer)
        )
        known = len(self.text.vocabulary & self._id_of.keys())
        if known < _LEAST_SHARE_OF_PIECES_KNOWN * max(len(self.text.vocabulary), len(self._id_of)):
            raise JaxprobeError(
                f"{files.tokenizer[-1]} does not belong to {files.checkpoint}: it has "
                f"{known:,} of the checkpoint's {len(self._id_of):,} pieces."
            )
        self.uses_language = not files.is_laser2
        self.depth = len(network.lstm)
        self._embedding_width = network.embedding_width
        self._direction_width = network.direction_width
        self._weight_bytes = bytes_of(network)
        self._piece_ids = functools.lru_cache(_REMEMBERED_SENTENCES)(self._look_up)
        self.fingerprint = digest(
            "laser",
            seed_identity(seed),
            [file_digest(path) for path in (files.checkpoint, *files.tokenizer)],
            [self.text.pieces(_AWKWARD_TEXT, rules) for rules in ("en", "fr", moses.GENERAL_RULES)],
        )

    def width(self, readout: Readout) -> int:
        if readout.layer == 0:
            return self._embedding_width
        return self._direction_width * (1 if _adds_directions(readout) else 2)

    def memory_needed(self) -> int:
        # Each layer's states, one layer's gates, and copies made in pooling.
        per_token = 4 * 2 * self._direction_width * (self.depth + 8)
        weights = self._weight_bytes * 2  # PyTorch repacks an LSTM's weights to run it
        return weights + per_token * running.tokens_per_batch(self._options)

    def language_key(self, language: str) -> str:
        return moses.rules_for(language) if self.uses_language else ""

    def describe(self, languages: Sequence[str]) -> dict[str, dict[str, Any]]:
        if not self.uses_language:
            return {}
        return {
            language: {"tokenizer_rules": moses.rules_for(language) or "general"}
            for language in languages
        }

    def notices(self, languages: Sequence[str]) -> list[str]:
        notices = running.float32_notices(self._options)
        if self.uses_language and "" in languages:
            notices.append("was given no language, so it splits words by general rules.")
        return notices

    def screen(self, sentences: Sequence[Sentence]) -> Screening:
        refuse_words(sentences, "LASER")
        return running.recurrent_screening(
            (len(ids), int((ids == SPECIAL_IDS["<unk>"]).sum())) for ids in self._ids(sentences)
        )

    def encode(
        self, sentences: Sequence[Sentence], readouts: Sequence[Readout], needed: Needed = None
    ) -> Iterator[EncodedBatch]:
        end = np.int32(SPECIAL_IDS["</s>"])
        ids = [
            np.append(pieces[: running.MAX_RECURRENT_TOKENS], end)
            for pieces in self._ids(sentences)
        ]
        network, _ = load_laser(self.files.checkpoint)
        randomise(network, self.seed)
        for batch in running.encode_by_length(
            network, ids, readouts, self.depth, self._options, needed
        ):
            vectors = dict(batch.vectors)
            for readout in filter(_adds_directions, vectors):
                forward, backward = np.split(vectors[readout], 2, axis=1)
                vectors[readout] = forward + backward
            yield batch._replace(vectors=vectors)

    def forget_tokens(self) -> None:
        self._piece_ids.cache_clear()

    def _ids(self, sentences: Sequence[Sentence]) -> Iterator[np.ndarray]:
        return (
            self._piece_ids(text, self.language_key(language)) for text, language, *_ in sentences
        )

    def _look_up(self, text: str, rules: str) -> np.ndarray:
        unknown = SPECIAL_IDS["<unk>"]
        pieces = self.text.pieces(text, rules)
        return np.array([self._id_of.get(piece, unknown) for piece in pieces], np.int32)


def _adds_directions(readout: Readout) -> bool:
    return readout.pooling == "mean" and readout.layer != 0
