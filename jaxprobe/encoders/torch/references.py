"""Vectors from other people's implementations of LASER and ELMo, to check ours against."""

import logging
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from jaxprobe.data.sentence import Sentence
from jaxprobe.encoders.base import Encoder, Readout
from jaxprobe.encoders.reference import pooled
from jaxprobe.encoders.torch import moses
from jaxprobe.encoders.torch.elmo import ElmoEncoder
from jaxprobe.encoders.torch.laser import SPECIAL_IDS, LaserEncoder
from jaxprobe.encoders.torch.packages import require
from jaxprobe.encoders.torch.running import MAX_RECURRENT_TOKENS, full_precision
from jaxprobe.encoders.torch.weights import read_saved
from jaxprobe.errors import JaxprobeError

_INSTALL_LASER = "pip install subword-nmt transliterate && pip install --no-deps laserembeddings"
_INSTALL_ELMO = "pip install h5py overrides==3.1.0 && pip install --no-deps elmoformanylangs"

Vectors = dict[Readout, np.ndarray]


@torch.no_grad()
@full_precision()
def reference_vectors(encoder: Encoder, sentences: Sequence[Sentence]) -> Vectors:
    """Every layer and pooling, from `laserembeddings` or `elmoformanylangs`.

    Sentences go through one at a time. Each must give at least one token.
    """
    if not isinstance(encoder, LaserEncoder | ElmoEncoder) or encoder.seed is not None:
        raise JaxprobeError("Only trained LASER and ELMo models have these references.")
    if isinstance(encoder, LaserEncoder):
        rows = list(_laser_rows(encoder, sentences))
    else:
        rows = _elmo_rows(encoder, sentences)
    return {readout: np.stack([row[readout] for row in rows]) for readout in rows[0]}


def _laser_rows(encoder: LaserEncoder, sentences: Sequence[Sentence]) -> Iterator[Vectors]:
    library = require("laserembeddings", "Checking LASER", _INSTALL_LASER)
    saved = read_saved(encoder.files.checkpoint)
    # LASER2's own loader sets these ids. The library expects to find them.
    saved["dictionary"] |= SPECIAL_IDS
    with tempfile.TemporaryDirectory() as folder:
        torch.save(saved, path := Path(folder, "laser.pt"))
        oracle = library.encoder.SentenceEncoder(path, cpu=True)
    lower_stacks = [_lowest_layers(oracle.encoder.lstm, n) for n in range(1, encoder.depth + 1)]
    split = _laser2_splitter(encoder) if encoder.files.is_laser2 else _splitter(library, encoder)
    for sentence in sentences:
        line = " ".join(split(sentence).split()[:MAX_RECURRENT_TOKENS])
        embedded = oracle.encoder.embed_tokens(oracle._tokenize(line))
        states = [stack(embedded)[0].numpy() for stack in lower_stacks]
        row = pooled([embedded.numpy(), *states], np.mean(states, 0))
        for readout, vector in row.items():
            if readout.pooling == "mean" and readout.layer != 0:
                row[readout] = vector.reshape(2, -1).sum(0)
        yield row | {Readout(encoder.depth, "max"): oracle.encode_sentences([line])[0]}


def _lowest_layers(lstm: torch.nn.LSTM, count: int) -> torch.nn.LSTM:
    """The library shows only its top layer, so lower ones come from shorter stacks."""
    shorter = torch.nn.LSTM(lstm.input_size, lstm.hidden_size, count, bidirectional=True)
    weights = lstm.state_dict()
    shorter.load_state_dict({name: weights[name] for name in shorter.state_dict()}, assign=True)
    return shorter


def _splitter(library: Any, encoder: LaserEncoder) -> Callable[[Sentence], str]:
    byte_pairs = library.preprocessing.BPE(*map(str, encoder.files.tokenizer))
    tokenizers: dict[str, Any] = {}

    def split(sentence: Sentence) -> str:
        rules = moses.rules_for(sentence.language)
        if rules not in tokenizers:
            tokenizers[rules] = library.preprocessing.Tokenizer(rules)
        # The library pins an old sacremoses. Edited so, text splits as it would in that one.
        text = moses.detach_marks(moses.clean(sentence.text))
        return byte_pairs.encode_tokens(tokenizers[rules].tokenize(text))

    return split


def _laser2_splitter(encoder: LaserEncoder) -> Callable[[Sentence], str]:
    """Our own: the library predates LASER2, and its makers' package needs Python 3.10."""
    return lambda sentence: " ".join(encoder.text.pieces(sentence.text, ""))


def _elmo_rows(encoder: ElmoEncoder, sentences: Sequence[Sentence]) -> list[Vectors]:
    library = require("elmoformanylangs", "Checking ELMo", _INSTALL_ELMO)
    logging.getLogger("elmoformanylangs").setLevel(logging.ERROR)
    rows = {}
    for language in dict.fromkeys(sentence.language for sentence in sentences):
        # Finding the folder also makes sure that its files hold nothing but tensors.
        oracle = library.Embedder(str(encoder.folder(language).absolute()))
        for index, sentence in enumerate(sentences):
            if sentence.language == language:
                oracle.model.encoder.reset_states()
                [layers] = oracle.sents2elmo([sentence.text.split()[:MAX_RECURRENT_TOKENS]], -2)
                rows[index] = pooled(layers, layers.mean(0))
    return [rows[index] for index in range(len(sentences))]
