"""`score`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxprobe.api.encoding import EncoderLike, as_encoder, as_spans
from jaxprobe.config.loading import validate
from jaxprobe.config.settings import Config
from jaxprobe.data.languages import language_code
from jaxprobe.data.sentence import Sentence
from jaxprobe.encoders.base import Encoder, Readout
from jaxprobe.encoders.edits import STREAM, FunctionEdit
from jaxprobe.encoders.scoring import Scorer, Where
from jaxprobe.errors import JaxprobeError, first_line
from jaxprobe.vectors.cache import cache_folder

Spans = Iterable[Sequence[int] | None]


def score(
    encoder: EncoderLike,
    sentences: Iterable[str],
    *,
    scoring: str | None = None,
    spans: Spans | None = None,
    edits: Mapping[Any, Callable[[Any], Any]] | None = None,
    edit_spans: Spans | None = None,
    language: str = "",
) -> np.ndarray:
    """Gives each sentence's log-probability under the model, or that of one word in each.

    A score is the sum over pieces of log p(piece | context), in nats. Nothing is cached.

    Args:
        encoder: A language model: a name, a folder, or what `load_encoder` returned.
        sentences: The texts, exactly as they are to be read.
        scoring: `sentence` for a causal model, whose context is a start token and the earlier
            pieces. A masked model hides each piece in turn: under `pll_word_l2r`, the default,
            with the later pieces of its word; under `pll`, alone. `masked_word` is `pll` for words
            of one piece, and refuses the others.
        spans: For each sentence, the `(start, end)` of the word to score, or None for all of it.
        edits: From a layer to a function that takes its states, as a JAX array of shape
            (..., width), and returns new ones. It must treat each token by itself. Layer 0 is the
            embeddings, and the top layer is edited before any final norm.
        edit_spans: For each sentence, the word whose pieces are edited. By default, every token is.
        language: The sentences' language, for a model that uses it, such as XLM.

    Returns:
        A float64 array with a number for each sentence.

    Raises:
        JaxprobeError: If the model has no language-model head, or a sentence cannot be scored.

    Example:
        >>> good, bad = jaxprobe.score("mbert", ["The dogs are old.", "The dogs is old."])
        >>> bool(good > bad)
        True
    """
    texts = [] if isinstance(sentences, str) else list(sentences)
    if isinstance(sentences, str) or not all(isinstance(text, str) for text in texts):
        raise JaxprobeError("sentences takes a list of strings.")
    if edit_spans is not None and not edits:
        raise JaxprobeError("edit_spans says where the edits go, but there are no edits.")
    if (code := language_code(language) if language else "") is None:
        raise JaxprobeError(f"{language!r} is not a language code or name.")
    words = [None] * len(texts) if spans is None else as_spans(spans, len(texts))
    where = Where() if edit_spans is None else Where("word", as_spans(edit_spans, len(texts)))
    items = [Sentence(text, code, span) for text, span in zip(texts, words, strict=True)]
    opened = as_encoder(encoder, validate(Config, {}), cache_folder(None))
    scorer = Scorer(opened, scoring)
    if not isinstance(edits or {}, Mapping):
        raise JaxprobeError("edits takes a dict from layers to functions.")
    variant = [_edit(opened, layer, function) for layer, function in (edits or {}).items()]
    if not (usable := scorer.can_score(items, where)).all():
        rule = " Under masked_word, a word is one known piece." if scoring == "masked_word" else ""
        raise JaxprobeError(
            f"Sentence {usable.argmin()} cannot be scored: it or its word gives no tokens, or it "
            f"is too long for the model.{rule}"
        )
    return scorer.score(items, [variant], where)[0]


def _edit(encoder: Encoder, layer: Any, function: Callable[[Any], Any]) -> FunctionEdit:
    """Sentences share the rows of a batch, so a function that mixes tokens would mix them too."""
    number, *others = encoder.resolve_layers([layer])
    if number == "mean" or others:
        raise JaxprobeError(f"An edit is at one layer, from 0 to {encoder.depth}, not {layer!r}.")
    edit, width = FunctionEdit(number, function), encoder.width(Readout(number, "mean", STREAM))
    states = np.random.default_rng(0).normal(size=(2, 3, width)).astype(np.float32)
    try:
        together, alone = edit.apply(states), edit.apply(states[1:, 2:])
    except Exception as error:
        raise JaxprobeError(
            f"The edit at layer {layer} fails on a JAX array of shape {states.shape}: "
            f"{first_line(error)}"
        ) from error
    same_shapes = (together.shape, alone.shape) == (states.shape, (1, 1, width))
    if not (same_shapes and np.allclose(together[1:, 2:], alone, 1e-3, 1e-3, equal_nan=True)):
        raise JaxprobeError(
            f"The edit at layer {layer} must give states of the shape that it takes, and each "
            "token's from that token alone."
        )
    return edit
