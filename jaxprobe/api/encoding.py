"""`load_encoder` and `encode`."""

import operator
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxprobe.config.loading import validate
from jaxprobe.config.settings import Config
from jaxprobe.data.sentence import Sentence
from jaxprobe.encoders.base import Encoder, EncoderOptions
from jaxprobe.encoders.given.function import FunctionEncoder
from jaxprobe.encoders.loading import open_encoder
from jaxprobe.encoders.names import parse_encoder_name
from jaxprobe.errors import JaxprobeError
from jaxprobe.system.devices import select_devices
from jaxprobe.vectors.cache import cache_folder
from jaxprobe.vectors.texts import encode_texts, encoding_budget, unversioned_vectors_removed

PathLike = str | os.PathLike[str]
TextLike = str | tuple[str, str] | Sequence[Mapping[str, str]]
EncoderLike = Encoder | PathLike | Callable[..., Any]


def load_encoder(
    name: PathLike | Callable[..., Any],
    *,
    dtype: str = "float32",
    platform: str | None = None,
    version: str | None = None,
) -> Encoder:
    """Opens an encoder once, for use in many calls of `encode` or `run`.

    A model keeps its weights on the device between calls, until it is dropped or its `release()`
    is called. Its other attributes are private.

    Args:
        name: A name as in `--encoders`, a model's folder, or a function. A function takes a list
            of sentences, and returns a row for each, or a dict of such arrays by layer.
        dtype: The arithmetic: `float32` or `bfloat16`.
        platform: `cpu`, `gpu` or `tpu`. By default, the best one present.
        version: For a function. Its vectors are cached only under a version, which must change
            whenever they would.

    Returns:
        The encoder.

    Example:
        >>> encoder = jaxprobe.load_encoder("mbert")
        >>> jaxprobe.encode(encoder, ["Hello."], layers=8)[8].shape
        (1, 768)
    """
    config = validate(Config, {"dtype": dtype, "platform": platform})
    if version is not None and not (callable(name) and isinstance(version, str) and version):
        raise JaxprobeError("version takes some text, and is only for a function.")
    return FunctionEncoder(name, version) if callable(name) else as_encoder(name, config)


def encode(
    encoder: EncoderLike,
    sentences: Iterable[TextLike],
    *,
    layers: Sequence[int | str] | int | str = "all",
    pooling: str = "mean",
    language: str | None = None,
    cache_dir: PathLike | None = None,
    prompt: str = "",
    spans: Iterable[Sequence[int] | None] | None = None,
    chat: bool = False,
    site: str = "residual",
) -> dict[int | str, np.ndarray]:
    """Gives a vector for each sentence, or for a word in each, at every layer asked for.

    Vectors are cached, so only those that are new are computed.

    Args:
        encoder: A name as in `--encoders`, a folder, a function, or what `load_encoder` returned.
        sentences: The texts, which the model reads exactly as given. A tuple of two strings is a
            pair. A list of `{"role": ..., "content": ...}` is a conversation, for the chat
            template. To get several words of a sentence, repeat it: it is run only once.
        layers: `all`, or any of the layers' numbers, `top`, and `mean` for their average.
        pooling: `mean`, `max`, `first`, `last` or `weighted`, over the sentence's tokens or the
            word's pieces. `model` is a sentence-transformers model's own vector, which exists
            only at the top layer.
        language: The sentences' language, for encoders that use it, such as XLM and NLLB.
        cache_dir: Where vectors are kept.
        prompt: Text to put before each sentence, such as E5's `"query: "`.
        spans: For each sentence, the `(start, end)` of a word, so that `sentence[start:end]` is
            the word; or None for the whole sentence. In a pair, it is a word of the first.
        chat: Puts each text through the model's chat template, as a user's message.
        site: `residual` for a layer's output, `attention` or `mlp` for what that part of its block
            adds, or `neurons` for the block's feed-forward units. Only `residual` has a layer 0.

    Returns:
        A float32 array of shape (sentences, width) for each layer, by its number.

    Raises:
        JaxprobeError: If a sentence or word gives no tokens, or a word is past the model's length.

    Example:
        >>> words = jaxprobe.encode("mbert", ["Cats purr."] * 2, spans=[(0, 4), (5, 9)], layers=6)
        >>> words[6].shape
        (2, 768)
    """
    if isinstance(sentences, str):
        raise JaxprobeError(f"sentences takes a list, such as [{sentences!r}], not one string.")
    texts = [_as_sentence(index, given) for index, given in enumerate(sentences)]
    if not isinstance(prompt, str):
        raise JaxprobeError(f"prompt takes a string, not {prompt!r}.")
    if spans is not None:
        words = zip(texts, as_spans(spans, len(texts)), strict=True)
        texts = [text._replace(span=span) for text, span in words]
    config = validate(Config, {"layers": layers, "pooling": [pooling], "site": [site]})
    cache = cache_folder(cache_dir)
    opened = as_encoder(encoder, config, cache).with_prompt(prompt)
    if chat:
        opened = opened.with_chat()
    with unversioned_vectors_removed(cache, [opened]):
        encoded = encode_texts(
            opened,
            "the encoder",
            texts,
            layers=config.layers,
            pooling=config.pooling[0],
            site=config.site[0],
            language=language,
            cache_dir=cache,
        )
        if len(empty := np.setdiff1d(np.arange(len(texts)), encoded.kept)):
            # Leaving a row out would shift the rest against the caller's labels.
            fault = f"Sentence {empty[0]} gives no tokens"
            if texts[empty[0]].span:
                fault = f"The word of sentence {empty[0]} has no piece within the model's length"
            raise JaxprobeError(f"{fault}. Remove it with its label.")
        return {layer: vectors.read() for layer, vectors in encoded.layers.items()}


def as_encoder(encoder: EncoderLike, config: Config, cache: Path | None = None) -> Encoder:
    if isinstance(encoder, FunctionEncoder) or callable(encoder):
        return _open_function(encoder)
    if isinstance(encoder, Encoder):
        return encoder
    if not isinstance(encoder, str | os.PathLike):
        raise JaxprobeError(f"An encoder is a name, a path or a function, not {encoder!r}.")
    devices, budget = select_devices(config.platform), encoding_budget(config.memory_limit)
    options = EncoderOptions(devices, config.dtype, cache_dir=cache, memory_budget=budget)
    return open_encoder(parse_encoder_name(os.fspath(encoder)), options)


def _as_sentence(index: int, given: Any) -> Sentence:
    match given:
        case str():
            sentence = Sentence(given)
        case tuple([str(first), str(second)]):
            sentence = Sentence(first, text2=second)
        case [_, *_] if all(map(_is_message, given)):
            messages = tuple((message["role"], message["content"]) for message in given)
            sentence = Sentence("\n".join(content for _, content in messages), messages=messages)
        case _:
            raise JaxprobeError(
                f"Sentence {index} is {given!r}, not a string, a tuple of two strings, or a list "
                "of messages with only a role and content."
            )
    try:
        (sentence.text + (sentence.text2 or "")).encode()
    except UnicodeEncodeError as error:
        raise JaxprobeError(f"Sentence {index} is not valid Unicode: {error.reason}.") from None
    return sentence


def _is_message(given: object) -> bool:
    match given:
        case {"role": str(), "content": str(), **others}:
            return not others
    return False


def as_spans(spans: Iterable[Sequence[int] | None], count: int) -> list[tuple[int, int] | None]:
    def as_pair(start: int, end: int) -> tuple[int, int]:
        return operator.index(start), operator.index(end)

    try:
        pairs = [None if span is None else as_pair(*span) for span in spans]
    except TypeError:
        raise JaxprobeError("spans takes a list of (start, end) in whole numbers.") from None
    if len(pairs) != count:
        raise JaxprobeError(
            f"There are {len(pairs):,} spans for {count:,} sentences. Give each sentence one, "
            "and repeat a sentence for each of its words."
        )
    return pairs


def _open_function(function: FunctionEncoder | Callable[..., Any]) -> FunctionEncoder:
    """Afresh for each use, because its model may have changed since the last."""
    if isinstance(function, FunctionEncoder):
        return FunctionEncoder(function.function, function.version).with_prompt(function.prompt)
    return FunctionEncoder(function, None)
