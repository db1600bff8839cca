"""Any text model that transformers knows, as an encoder."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from jaxprobe.data.sentence import Sentence
from jaxprobe.encoders.base import (
    EncodedBatch,
    Encoder,
    EncoderOptions,
    Needed,
    Readout,
    Screening,
)
from jaxprobe.encoders.bridge import running
from jaxprobe.encoders.bridge.hugging_face_network import (
    TransformersNetwork,
    failing_as,
    load_model,
    read_settings,
)
from jaxprobe.encoders.bridge.weights import bytes_of, seed_identity
from jaxprobe.encoders.checkpoint import Checkpoint
from jaxprobe.encoders.tokenizer import FastTokenizer, PythonTokenizer, load_tokenizer
from jaxprobe.errors import JaxprobeError
from jaxprobe.hashing import digest
from jaxprobe.memory import default_memory_limit, format_size
from jaxprobe.progress import say

_TRIAL_TEXT = "This sentence has seven words in it."
# For a model with relative positions whose tokenizer states no limit.
_DEFAULT_MAX_TOKENS = 512
_NO_LIMIT = 10**9


class TransformersEncoder(Encoder):
    """Its layers are transformers' `hidden_states`.

    It is loaded and tried once on opening, and then holds its weights only while encoding.
    """

    backend = "torch"

    def __init__(self, checkpoint: Checkpoint, options: EncoderOptions) -> None:
        self._checkpoint, self._options = checkpoint, options
        self._dtype = getattr(torch, options.dtype)
        settings = read_settings(checkpoint)
        self._raw_tokenizer = raw = load_tokenizer(checkpoint.tokenizer_folder)
        self._refuse_if_too_large()
        network = self._load()
        self.max_tokens = _max_tokens(network.model, raw)
        kind = FastTokenizer if raw.is_fast else PythonTokenizer
        self.tokenizer = kind(raw, checkpoint.tokenizer_folder, self.max_tokens)
        text_config = network.model.config.get_text_config()
        self._vocabulary_size = getattr(text_config, "vocab_size", len(raw))
        # Some models lack rows for added tokens, which matters only if a sentence has one.
        self._refuse_ids_up_to(raw.vocab_size - 1)
        with failing_as(f"{checkpoint.folder} cannot encode plain text"):
            self._widths, self._is_causal = self._try_out(network)
        self._weight_bytes = bytes_of(network)
        self.depth = len(self._widths) - 1
        self.revision = checkpoint.revision
        self.arithmetic = running.FLOAT32 if self._dtype == torch.float32 else "bfloat16-default"
        self.fingerprint = digest(
            "transformers",
            checkpoint.fingerprint(),
            seed_identity(checkpoint.seed),
            settings,
            self.tokenizer.fingerprint,
        )

    def width(self, readout: Readout) -> int:
        if readout.layer != "mean":
            return self._widths[readout.layer]
        if len(set(self._widths[1:])) > 1:
            raise JaxprobeError(
                f"The layers of {self._checkpoint.folder} differ in width, so they have no mean."
            )
        return self._widths[-1]

    def memory_needed(self) -> int:
        # Every layer's states, and one layer's attention and feed-forward activations.
        per_token = 4 * (sum(self._widths) + 16 * max(self._widths))
        loading = max(self._weight_bytes, self._stored_bytes())
        return loading + per_token * running.tokens_per_batch(self._options)

    def notices(self, languages: Sequence[str]) -> list[str]:
        notices = []
        if "auto_map" in self._checkpoint.config:
            kind = self._checkpoint.config["model_type"]
            notices.append(f"runs as transformers' {kind}, not with its repository's own code.")
        if self._checkpoint.config.get("n_langs", 1) > 1:
            notices.append("runs without its language embeddings.")
        if source := getattr(self._raw_tokenizer, "src_lang", None):
            notices.append(f"marks every sentence as {source}, its tokenizer's `src_lang`.")
        return notices

    def screen(self, sentences: Sequence[Sentence]) -> Screening:
        return self.tokenizer.screen(sentences)

    def encode(
        self, sentences: Sequence[Sentence], readouts: Sequence[Readout], needed: Needed = None
    ) -> Iterator[EncodedBatch]:
        if self._is_causal and any(readout.pooling == "first" for readout in readouts):
            say("This model reads left to right, so `first` pooling sees only the first token.")
        ids = self.tokenizer.token_ids(sentences)
        self._refuse_ids_up_to(max((one.max() for one in ids), default=0))
        return running.encode_by_length(
            self._load(), ids, readouts, self.depth, self._options, needed
        )

    def _load(self) -> TransformersNetwork:
        return TransformersNetwork(load_model(self._checkpoint, self._dtype), self._raw_tokenizer)

    def _stored_bytes(self) -> int:
        shapes = self._checkpoint.shapes.values() if self._checkpoint.seed is None else []
        return sum(map(math.prod, shapes)) * self._dtype.itemsize

    def _refuse_if_too_large(self) -> None:
        if (size := self._stored_bytes()) > (free := default_memory_limit()):
            advice = " --dtype=bfloat16 halves that." if self._dtype == torch.float32 else ""
            raise JaxprobeError(
                f"{self._checkpoint.folder} needs {format_size(size)} of memory to load, "
                f"and there is {format_size(free)}.{advice}"
            )

    def _refuse_ids_up_to(self, highest: int) -> None:
        if highest >= self._vocabulary_size:
            raise JaxprobeError(
                f"{self._checkpoint.folder}: the tokenizer has {len(self._raw_tokenizer)} pieces, "
                f"but the model only {self._vocabulary_size}."
            )

    @torch.no_grad()
    def _try_out(self, network: TransformersNetwork) -> tuple[list[int], bool]:
        """Each layer's width, and whether the first token's state ignores the later tokens."""
        [ids] = self.tokenizer.token_ids([Sentence(_TRIAL_TEXT)])
        altered = np.append(ids[0], ids[1:] // 2)
        layers = network([ids, altered], 0)
        if len(layers) < 2 or any(states.shape[:-1] != (2, len(ids)) for states in layers):
            raise ValueError("its layers do not each give one state per token.")
        first, other = layers[-1][:, 0]
        return [states.shape[-1] for states in layers], torch.allclose(first, other, atol=1e-6)


def _max_tokens(model: Any, tokenizer: Any) -> int:
    for name, table in model.named_modules():
        # RoBERTa's kin number their positions from just past the padding id.
        is_offset = isinstance(table, torch.nn.Embedding) and table.padding_idx is not None
        if is_offset and name.endswith("position_embeddings"):
            return table.num_embeddings - table.padding_idx - 1
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    limits = (positions, tokenizer.model_max_length, _DEFAULT_MAX_TOKENS)
    return next(int(limit) for limit in limits if limit and 0 < limit < _NO_LIMIT)
