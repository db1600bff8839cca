"""Vectors for a plain list of texts, through the cache."""

import contextlib
import shutil
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from jaxprobe.data.languages import language_code
from jaxprobe.data.sentence import Sentence
from jaxprobe.encoders.base import HIGH_UNKNOWN_SHARE, Encoder, Layer, Pooling, Screening, Site
from jaxprobe.encoders.given.base import PooledEncoder
from jaxprobe.encoders.given.function import FunctionEncoder
from jaxprobe.errors import JaxprobeError
from jaxprobe.system.memory import default_memory_limit, format_size, memory_in_use, parse_size
from jaxprobe.system.progress import say
from jaxprobe.vectors.cache import FORMAT_FOLDER
from jaxprobe.vectors.encoding import EncodedVectors, Encoding
from jaxprobe.vectors.matrices import Vectors
from jaxprobe.vectors.store import fill

# For the tokenizer and its libraries, the compiler, and the vectors on their way to the cache.
_WORKING_MEMORY = 700 * 10**6
_PAST_THE_END = {"sentences": "are too long for it", "words": "lie past its length"}


class EncodedTexts(NamedTuple):
    # The texts that have a row. The others gave no tokens.
    kept: Int[np.ndarray, "row"]
    layers: dict[Layer, Vectors]


def encode_texts(
    encoder: Encoder,
    label: str,
    sentences: Sequence[Sentence],
    *,
    layers: Sequence[int | str],
    pooling: Pooling,
    site: Site,
    language: str | None,
    cache_dir: Path,
    budget: int | None = None,
) -> EncodedTexts:
    """The sentences are read in `language`. `budget` is in bytes of memory."""
    code = language_code(language) if language else ""
    if code is None:
        raise JaxprobeError(f"{language!r} is not a language code or name.")
    readouts = encoder.readouts(encoder.resolve_layers(layers), [pooling], [site])
    sentences = [sentence._replace(language=code) for sentence in sentences] if code else sentences
    spans = [sentence.span for sentence in sentences]
    try:
        screening = encoder.screen(sentences)
        for notice in _notices(encoder, code, screening, "words" if any(spans) else "sentences"):
            say(f"{label} {notice}")
        if encoder.causal and pooling == "first" and not all(spans):
            say(
                f"{label} reads left to right, so `first` pooling sees only the first token and "
                "means nothing. Choose last, weighted or mean."
            )
        kept = np.flatnonzero(~screening.empty)
        encoding = Encoding(
            cache_dir, encoder, label, [sentences[index] for index in kept.tolist()]
        )
        if (
            budget is not None
            and (excess := encoder.memory_needed() - budget) > 0
            and any(EncodedVectors(encoding, readout).lacks().any() for readout in readouts)
        ):
            raise JaxprobeError(
                f"{label} needs about {format_size(excess)} more memory. Raise --memory_limit."
            )
        fill(encoding, readouts)
    finally:
        encoder.forget_tokens()
    return EncodedTexts(kept, {readout.layer: encoding.vectors[readout] for readout in readouts})


def encoding_budget(memory_limit: str | None) -> int:
    """What a limit such as 8GB leaves for an encoder. Without one, most of what is free."""
    limit = parse_size(memory_limit) if memory_limit else default_memory_limit()
    return limit - memory_in_use() - _WORKING_MEMORY


@contextlib.contextmanager
def unversioned_vectors_removed(cache_dir: Path, encoders: Iterable[Encoder]) -> Iterator[None]:
    """A function without a version has a key that nothing will ask for again."""
    try:
        yield
    finally:
        for encoder in encoders:
            if isinstance(encoder, FunctionEncoder) and encoder.version is None:
                for folder in (cache_dir / FORMAT_FOLDER).glob(f"{encoder.fingerprint}-*"):
                    shutil.rmtree(folder, ignore_errors=True)


def _notices(encoder: Encoder, language: str, screening: Screening, items: str) -> Iterator[str]:
    if not isinstance(encoder, PooledEncoder):  # whose notices are about the rows of a run
        yield from encoder.notices([language])
    if screening.truncated.any():
        yield f"cuts {screening.truncated.sum():,} {items} that {_PAST_THE_END[items]}."
    if screening.shared is not None and screening.shared.any():
        yield f"reads {screening.shared.sum():,} words in pieces that hold other characters too."
    if screening.tokens is not None and screening.unknown_tokens is not None:
        share = screening.unknown_tokens.sum() / max(screening.tokens.sum(), 1)
        if share >= HIGH_UNKNOWN_SHARE:
            yield f"has a high share of unknown tokens in these {items}: {share:.0%}."
