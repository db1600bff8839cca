"""A Hugging Face model in Flax and in PyTorch alike: its tokens, prompts and own pooling."""

import abc
import functools
from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np
from tokenizers.normalizers import Lowercase

from jaxprobe.data.sentence import Sentence
from jaxprobe.encoders.base import EncodedBatch, Encoder, Needed, Readout, Screening
from jaxprobe.encoders.checkpoints.checkpoint import Checkpoint
from jaxprobe.encoders.checkpoints.sentence_modules import SentenceModules
from jaxprobe.encoders.tokens.tokenizer import Tokenised, Tokenizer
from jaxprobe.errors import JaxprobeError
from jaxprobe.system.progress import warn


class PretrainedEncoder(Encoder):
    """Its layers are transformers' `hidden_states`, so the top one includes any final norm."""

    checkpoint: Checkpoint
    tokenizer: Tokenizer
    max_tokens: int
    _takes_prompts = True

    @abc.abstractmethod
    def _layer_width(self, readout: Readout) -> int: ...

    @abc.abstractmethod
    def _run(
        self, tokenised: Tokenised, readouts: Sequence[Readout], needed: Needed
    ) -> Iterator[EncodedBatch]:
        """As `encode`, for any pooling but `model`. Each text is run once."""

    def width(self, readout: Readout) -> int:
        return self._modules.width if readout.pooling == "model" else self._layer_width(readout)

    def readout_key(self, readout: Readout) -> str:
        return self._modules.fingerprint if readout.pooling == "model" else ""

    def with_prompt(self, prompt: str) -> Self:
        if (prompted := super().with_prompt(prompt)) is not self:
            prompted.tokenizer = self.tokenizer.with_prompt(prompt)
        return prompted

    def describe(self, languages: Sequence[str]) -> dict[str, dict[str, Any]]:
        if not self.uses_language:
            return {}
        return {language: self.tokenizer.describe(language) for language in languages}

    def notices(self, languages: Sequence[str]) -> list[str]:
        notices = self.tokenizer.notices(languages)
        if "auto_map" in self.checkpoint.config:
            kind = self.checkpoint.config["model_type"]
            notices.append(f"runs as transformers' {kind}, not with its repository's own code.")
        return notices

    def screen(self, sentences: Sequence[Sentence]) -> Screening:
        return self.tokenizer.screen(sentences)

    def forget_tokens(self) -> None:
        self.tokenizer.forget()

    def encode(
        self, sentences: Sequence[Sentence], readouts: Sequence[Readout], needed: Needed = None
    ) -> Iterator[EncodedBatch]:
        if any(readout.pooling == "model" for readout in readouts):
            return self._encode_with_modules(sentences, readouts, needed)
        return self._run(_checked(self.tokenizer.take(sentences), sentences), readouts, needed)

    def _check_own_pooling(self) -> None:
        self.width(Readout(self.depth, "model"))

    @functools.cached_property
    def _modules(self) -> SentenceModules:
        return SentenceModules(self.checkpoint, self._layer_width(Readout(self.depth, "mean")))

    def _encode_with_modules(
        self, sentences: Sequence[Sentence], readouts: Sequence[Readout], needed: Needed
    ) -> Iterator[EncodedBatch]:
        modules, own = self._modules, Readout(self.depth, "model")
        others = [readout for readout in readouts if readout != own]
        if any(readout.pooling == "model" for readout in others):
            raise JaxprobeError(f"The pooling `model` exists only at the top layer, {self.depth}.")
        parts = [Readout(self.depth, pooling) for pooling in modules.poolings]
        own_tokens, skipped = self._tokenise_for_modules(sentences)
        tokens = _checked(self.tokenizer.take(sentences), sentences) if others else own_tokens
        self.forget_tokens()

        def own_vectors(batch: EncodedBatch) -> np.ndarray:
            pooled = {part.pooling: batch.on_host()[part] for part in parts}
            counts = own_tokens.stop[batch.indices] - own_tokens.first[batch.indices]
            return modules(pooled, counts, skipped)

        pairs: Iterator[Any] = zip(own_tokens, tokens, strict=True)
        if all(np.array_equal(*pair) for pair in pairs):
            for batch in self._run(tokens, list(dict.fromkeys(others + parts)), needed):
                vectors = {readout: batch.vectors[readout] for readout in others}
                yield EncodedBatch(batch.indices, vectors | {own: own_vectors(batch)})
            return
        # Its own prompt or length limit gives other tokens, which need a pass of their own.
        finished = np.empty((len(sentences), modules.width), np.float32)
        for batch in self._run(own_tokens, parts, needed):
            finished[batch.indices] = own_vectors(batch)
        for batch in self._run(tokens, others, needed):
            indices, vectors = batch.indices, batch.on_host()
            wanted = slice(None) if needed is None else needed[indices]
            vectors[own] = finished[indices]
            yield EncodedBatch(
                indices[wanted], {key: rows[wanted] for key, rows in vectors.items()}
            )

    def _tokenise_for_modules(self, sentences: Sequence[Sentence]) -> tuple[Tokenised, int]:
        """As sentence-transformers does. Also returns how many leading tokens are not pooled."""
        if any(sentence.span for sentence in sentences):
            raise JaxprobeError(
                "The pooling `model` gives a sentence's vector. For words, choose first, last, "
                "mean or max."
            )
        modules, tokenizer = self._modules, self.tokenizer
        prompt = self.prompt or modules.prompt
        if modules.lowers_case:
            lower = Lowercase().normalize_str
            prompt = lower(prompt)
            sentences = [Sentence(lower(text), language) for text, language, *_ in sentences]
        if prompt != tokenizer.prompt:
            tokenizer = tokenizer.with_prompt(prompt)
        limit = min(modules.max_tokens or tokenizer.facts.stated_limit, self.max_tokens)
        tokenised, screening = tokenizer.tokenise(sentences, limit=limit)
        if limit < self.max_tokens and (cut := screening.truncated.sum()):
            warn(f"The pooling `model` cuts {cut:,} sentences to its own limit of {limit} tokens.")
        if modules.pools_prompt or not prompt:
            return _checked(tokenised, sentences), 0
        skipped = tokenizer.facts.leading + tokenizer.count(prompt)
        skipped += max(tokenizer.facts.trailing - 1, 0)
        return _checked(tokenised._replace(first=tokenised.first + skipped), sentences), skipped


def _checked(tokenised: Tokenised, sentences: Sequence[Sentence]) -> Tokenised:
    if (is_empty := tokenised.stop <= tokenised.first).any():
        text, _, span, *_ = sentences[int(is_empty.argmax())]
        where = f"Characters {span[0]} to {span[1]} of {text!r} give" if span else f"{text!r} gives"
        raise JaxprobeError(f"{where} no tokens to pool.")
    return tokenised
