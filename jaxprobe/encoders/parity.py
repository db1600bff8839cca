"""Text in, vectors out: an encoder beside an implementation that other people wrote."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxprobe.data.sentence import Sentence
from jaxprobe.encoders.base import Encoder, EncoderOptions, Layer, Readout
from jaxprobe.encoders.checkpoints.hub import open_checkpoint
from jaxprobe.encoders.loading import open_encoder
from jaxprobe.encoders.names import EncoderName
from jaxprobe.encoders.torch.packages import require
from jaxprobe.errors import JaxprobeError

# float32 rounding stays well under this, and a wrong weight or position is far over it.
TOLERANCE = 1e-4
_REFERENCES = {"model": "transformers", "laser": "laserembeddings", "elmo": "elmoformanylangs"}


class Check(NamedTuple):
    backend: str
    reference: str
    sentences: int
    # The largest in any pooling, as a share of the reference's largest value there.
    differences: dict[Layer, float]


def check_encoder(name: EncoderName, options: EncoderOptions, given: Sequence[Sentence]) -> Check:
    """The cache plays no part."""
    if name.seed is not None or name.kind not in _REFERENCES:
        raise JaxprobeError(f"Only a trained model has a reference, and {name.label} is not one.")
    require("torch", "Checking an encoder")
    encoder = open_encoder(name, options)
    sentences = list(itertools.compress(given, ~encoder.screen(given).empty))
    if not sentences:
        raise JaxprobeError("No sentence gives any tokens.")
    reference = _reference_vectors(name, encoder, sentences)
    ours = {readout: np.full_like(vectors, np.nan) for readout, vectors in reference.items()}
    for batch in encoder.encode(sentences, list(reference)):
        for readout, vectors in batch.on_host().items():
            ours[readout][batch.indices] = vectors
    differences: dict[Layer, float] = {}
    for readout, vectors in reference.items():
        difference = np.abs(ours[readout] - vectors).max() / (np.abs(vectors).max() or 1)
        # Unlike Python's `max`, this keeps a NaN.
        differences[readout.layer] = np.maximum(difference, differences.get(readout.layer, 0))
    return Check(encoder.backend, _REFERENCES[name.kind], len(sentences), differences)


def _reference_vectors(
    name: EncoderName, encoder: Encoder, sentences: Sequence[Sentence]
) -> dict[Readout, np.ndarray]:
    from jaxprobe.encoders.reference import transformers_vectors
    from jaxprobe.encoders.torch.references import reference_vectors

    if name.kind != "model":
        return reference_vectors(encoder, sentences)
    max_tokens = getattr(encoder, "max_tokens")  # noqa: B009  (only these encoders have it)
    return transformers_vectors(encoder, open_checkpoint(name), max_tokens, sentences)
