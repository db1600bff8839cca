"""A Hugging Face model in Flax and in PyTorch alike: its tokens, prompts and own pooling."""

import abc
import contextlib
import copy
import functools
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jaxtyping import Float, Int
from tokenizers.normalizers import Lowercase

from jaxprobe.data.sentence import Sentence
from jaxprobe.encoders.base import EncodedBatch, Encoder, Needed, Readout, Screening
from jaxprobe.encoders.checkpoints.checkpoint import Checkpoint
from jaxprobe.encoders.checkpoints.memo import Memo
from jaxprobe.encoders.checkpoints.sentence_modules import SentenceModules
from jaxprobe.encoders.edits import Edits
from jaxprobe.encoders.tokens.tokenizer import Tokenised, Tokenizer
from jaxprobe.errors import JaxprobeError, unknown
from jaxprobe.system.hashing import digest
from jaxprobe.system.progress import warn

_LANGUAGE_MODELS = re.compile(r"CausalLM|MaskedLM|LMHead|PreTraining|ConditionalGeneration")


class Predictions(NamedTuple):
    """What the head makes of some states, for a few target tokens each."""

    log_probabilities: Float[Any, "*row target"]
    # From 1.
    ranks: Int[Any, "*row target"]
    best: Int[Any, "*row"]


# From the stream at any layer, and the targets. It applies the final norm too.
Head = Callable[[Float[np.ndarray, "row width"], Int[np.ndarray, "row target"]], Predictions]


class PretrainedEncoder(Encoder):
    """Layer 0 is what its first block reads, and its top layer includes any final norm."""

    tokenizer: Tokenizer
    max_tokens: int
    _takes_prompts = True

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint, self.revision = checkpoint, checkpoint.revision
        self.architecture = checkpoint.config["model_type"]
        self._opened_from = _stamp(checkpoint)
        # Held while weights are loaded. Copies with a prompt share it.
        self._loading = threading.RLock()

    @property
    def stamp(self) -> str | None:
        return self._opened_from if self._opened_from == _stamp(self.checkpoint) else None

    @abc.abstractmethod
    def _layer_width(self, readout: Readout) -> int: ...

    @abc.abstractmethod
    def forward(
        self,
        tokenised: Tokenised,
        reads: Sequence[Readout],
        edits: Edits | None = None,
        needed: Needed = None,
    ) -> Iterator[tuple[int, EncodedBatch]]:
        """Each needed item once for each variant of `edits`, with that variant's number.

        A read has any pooling but `model`, and sees the edits at its own layer and below.
        """

    @abc.abstractmethod
    def head(self) -> Head:
        """Loads it. `head_fingerprint` says whether there is one."""

    @abc.abstractmethod
    def _head_identity(self) -> object:
        """What decides the head's scores, besides the weights. Raises `no_head` if it has none."""

    def head_fingerprint(self) -> str:
        """Of the model with its language-model head. Refuses a checkpoint that has none."""
        checkpoint, classes = self.checkpoint, self.checkpoint.config.get("architectures")
        if checkpoint.seed is not None:
            raise no_head(checkpoint, "its weights are random")
        if checkpoint.adapts_head:
            raise no_head(
                checkpoint, "its adapter changes the head. Save it with peft's merge_and_unload"
            )
        # A tied head has no tensors of its own, and means nothing once another was trained instead.
        if classes and not any(map(_LANGUAGE_MODELS.search, classes)):
            raise no_head(checkpoint, f"it was saved as {classes[0]}")
        return digest(self.fingerprint, self._head_identity())

    def check_layers(self, layers: Sequence[int]) -> None:
        """Refuses layers whose stream cannot be edited, or given to the head."""
        for layer in layers:
            if layer not in range(self.depth + 1):
                raise unknown("layer", layer, list(map(str, range(self.depth + 1))))

    def _run(
        self, tokenised: Tokenised, readouts: Sequence[Readout], needed: Needed
    ) -> Iterator[EncodedBatch]:
        return (batch for _, batch in self.forward(tokenised, readouts, needed=needed))

    def width(self, readout: Readout) -> int:
        return self._modules.width if readout.pooling == "model" else self._layer_width(readout)

    def readout_key(self, readout: Readout) -> str:
        return self._modules.fingerprint if readout.pooling == "model" else ""

    def with_prompt(self, prompt: str) -> Self:
        if (prompted := super().with_prompt(prompt)) is not self:
            prompted.tokenizer = self.tokenizer.with_prompt(prompt)
        return prompted

    def with_chat(self) -> Self:
        if self.chat:
            return self
        chatting = copy.copy(self)
        chatting.chat, chatting.tokenizer = True, self.tokenizer.with_chat()
        plain = vars(self).get("_plain_fingerprint", self.fingerprint)
        vars(chatting)["_plain_fingerprint"] = plain = digest(
            plain, "chat", self.tokenizer.facts.chat
        )
        chatting.fingerprint = digest(plain, "prompt", self.prompt) if self.prompt else plain
        return chatting

    def keys(self, sentences: Sequence[Sentence]) -> bytes:
        return self.tokenizer.keys(sentences, functools.cache(self.language_key))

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

    def _reads_behind(self, readouts: Sequence[Readout]) -> list[Readout]:
        """With the poolings that `model` is made from in its place."""
        reads = [readout for readout in readouts if readout.pooling != "model"]
        if len(reads) < len(readouts):
            reads += [Readout(self.depth, pooling) for pooling in self._modules.poolings]
        return list(dict.fromkeys(reads))

    @functools.cached_property
    def _modules(self) -> SentenceModules:
        return SentenceModules(self.checkpoint, self._layer_width(Readout(self.depth, "mean")))

    @functools.cached_property
    def _apply_modules(self) -> Callable[..., jax.Array]:
        return jax.jit(self._modules.__call__, static_argnums=2)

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

        def own_vectors(batch: EncodedBatch) -> Any:
            """In the batch's own slots."""
            pooled = {part.pooling: batch.vectors[part] for part in parts}
            counts = np.ones(batch.vectors[parts[0]].shape[:-1], np.int32)
            slots = slice(None) if batch.slots is None else batch.slots
            counts.flat[slots] = own_tokens.stop[batch.indices] - own_tokens.first[batch.indices]
            with jax.default_matmul_precision("highest"):
                return self._apply_modules(pooled, counts, skipped)

        pairs: Iterator[Any] = zip(own_tokens, tokens, strict=True)
        if all(np.array_equal(*pair) for pair in pairs):
            for batch in self._run(tokens, self._reads_behind(readouts), needed):
                vectors = {readout: batch.vectors[readout] for readout in others}
                yield batch._replace(vectors=vectors | {own: own_vectors(batch)})
            return
        # Its own prompt or length limit gives other tokens, which need a pass of their own.
        finished = np.empty((len(sentences), modules.width), np.float32)
        for batch in self._run(own_tokens, parts, needed):
            finished[batch.indices] = batch._replace(vectors={own: own_vectors(batch)}).on_host()[
                own
            ]
        for batch in self._run(tokens, others, needed):
            indices, joined = batch.indices, batch.on_host() | {own: finished[batch.indices]}
            wanted = slice(None) if needed is None else needed[indices]
            yield EncodedBatch(indices[wanted], {key: rows[wanted] for key, rows in joined.items()})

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
            sentences = [
                own._replace(text=lower(own.text), text2=own.text2 and lower(own.text2))
                for own in sentences
            ]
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


def no_head(checkpoint: Checkpoint, cause: str) -> JaxprobeError:
    return JaxprobeError(
        f"{checkpoint.named_folder} has no language-model head to score with: {cause}."
    )


def scaled_length(ropes: Iterable[Mapping[str, Any]], positions: int) -> int:
    """The longest text for these `rope_parameters`. YaRN and dynamic scaling lengthen it."""
    longest = positions
    for rope in ropes:
        trained = rope.get("original_max_position_embeddings") or positions
        unscaled = {"yarn": trained, "dynamic": positions}.get(rope.get("rope_type", ""), 0)
        longest = max(longest, int(unscaled * (rope.get("factor") or 1)))
    return longest


def _stamp(checkpoint: Checkpoint) -> str | None:
    """None if a file is so new that another change to it might leave no trace."""
    folders = {checkpoint.folder, checkpoint.named_folder, checkpoint.tokenizer_folder}
    with contextlib.suppress(OSError, JaxprobeError):
        # The modules of a sentence-transformers model lie one folder down.
        paths = {path for top in folders for glob in ("*", "*/*") for path in top.glob(glob)}
        files = sorted(path for path in {*paths, *checkpoint.files()} if path.is_file())
        if Memo(None, "", files).can_be_kept:
            statuses = {str(path.absolute()): path.stat() for path in files}
            marks = {name: (s.st_ino, s.st_size, s.st_ctime_ns) for name, s in statuses.items()}
            return digest(marks, checkpoint.seed, str(checkpoint.tokenizer_folder))
    return None


def _checked(tokenised: Tokenised, sentences: Sequence[Sentence]) -> Tokenised:
    if (is_empty := tokenised.stop <= tokenised.first).any():
        text, _, span, *_ = sentences[int(is_empty.argmax())]
        where = f"Characters {span[0]} to {span[1]} of {text!r} give" if span else f"{text!r} gives"
        raise JaxprobeError(f"{where} no tokens to pool.")
    return tokenised
