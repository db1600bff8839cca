"""Running a Flax model over packed batches, sharded over sentences, one block at a time.

A model that fits keeps its weights on the devices. One that does not is streamed: each block is
read, run over a window of batches, and dropped. Both run the same programs on the same batches.
"""

import collections
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

from jaxprobe.encoders.base import EncodedBatch, EncoderOptions, Needed, Readout, Site, any_needed
from jaxprobe.encoders.edits import FIRING, STREAM, Edits
from jaxprobe.encoders.flax.forward import Forward, Part, Pass
from jaxprobe.encoders.flax.model import FlaxModel, Summary
from jaxprobe.encoders.tokens.languages import embedding_rows, spelling_among
from jaxprobe.encoders.tokens.packing import (
    NARROWEST_ROW,
    PADDING,
    QUERIES_AT_ONCE,
    PackedBatch,
    pack,
)
from jaxprobe.encoders.tokens.tokenizer import Tokenised, Tokenizer, XlmTokenizer, make_tokenizer
from jaxprobe.encoders.tokens.tokenizer_files import read_tokenizer
from jaxprobe.encoders.transformer import Head, Predictions, PretrainedEncoder
from jaxprobe.errors import JaxprobeError
from jaxprobe.system.devices import (
    matmul_precision,
    mesh_of,
    next_power_of_two,
    shard,
    tuning_for,
)
from jaxprobe.system.hashing import digest
from jaxprobe.system.memory import format_size

if TYPE_CHECKING:
    from jaxprobe.encoders.flax.models.layers import TransformerConfig

# A model often has a few more embeddings than its tokenizer has pieces, to make a round number.
_LEAST_SHARE_OF_ROWS = 0.95
# A core's batch is sized so that its states stay in cache, so a narrower model takes more tokens.
_TUNED_WIDTH = 768
_MOST_TOKENS_PER_CORE = 4096
# One width of row that holds nearly every sentence, so that an accelerator compiles one shape.
_ACCELERATOR_ROW = 128
_LEAST_ACCELERATOR_TOKENS = 1024
# On a device, the most that states may take while they wait to be pooled together.
_UNPOOLED_BYTES = {"cpu": 2**22, "accelerator": 2**30}
# The pieces whose logits are computed at a time.
_HEAD_BLOCK = {"cpu": 1024, "accelerator": 8192}
_HEAD_SHRINKAGE = 8
_SHARE_OF_DEVICE_MEMORY = 0.8
# Enough to make reading the weights a small part of the work. More would only delay results.
_MOST_BATCHES_PER_WINDOW = 32
# A slot for every four tokens: sentences take fewer, and words are seldom asked for all at once.
_TOKENS_PER_SLOT = 4


class _Plan(NamedTuple):
    streams: bool
    # The batches that go through a block before the next block is run.
    window: int
    host_bytes: int
    device_bytes: int


class FlaxEncoder(PretrainedEncoder):
    """Checks the checkpoint at once. Reads weights to encode, and keeps them if they fit."""

    backend = "flax"

    def __init__(self, model: FlaxModel, summary: Summary, options: EncoderOptions) -> None:
        super().__init__(model.checkpoint)
        self._model, self._summary, self._options = model, summary, options
        self.depth, self.max_tokens, self.causal = summary.depth, summary.max_tokens, summary.causal
        self._languages = tuple(summary.languages)
        self.tokenizer = self._open_tokenizer()
        self.uses_language = self.tokenizer.uses_language
        self._platform = options.devices[0].platform
        self._mesh = mesh_of(options.devices)
        # By name in the model. Copies with a prompt share it.
        self._resident: dict[str, Part] = {}
        self._is_accelerated = self._platform != "cpu"
        self._unpooled_bytes = _UNPOOLED_BYTES["accelerator" if self._is_accelerated else "cpu"]
        # In a very narrow model attention is most of the work, and shorter rows halve it.
        self._row = NARROWEST_ROW // 2 if 2 * summary.width < NARROWEST_ROW else NARROWEST_ROW
        if self._is_accelerated:
            self._row = _ACCELERATOR_ROW
        self.tokens_per_device: int = options.tokens_per_device or self._batch_size()

        self.fingerprint = digest(*summary.identity, self.tokenizer.fingerprint)
        self._precision = "default"
        if options.dtype == "float32":
            self._precision = matmul_precision(options.matmul_precision, options.devices[0])
        self.arithmetic = f"{options.dtype}-{self._precision}"
        if options.dtype == "float32" and self._precision != "highest":
            self.arithmetic += f"-{self._platform}"  # each platform cuts different corners

    @property
    def config(self) -> "TransformerConfig":
        return self._model.port.config

    def memory_needed(self) -> int:
        return self._plan().host_bytes

    def device_memory_needed(self) -> int:
        return self._plan().device_bytes

    def plan_note(self) -> str:
        manner = "read a block at a time" if self._plan().streams else "held whole"
        return f"weights {format_size(sum(self._summary.sizes))}, {manner}"

    def resident_bytes(self) -> int:
        parts = list(self._resident.values())  # another thread may be adding to them
        return sum({id(array): array.nbytes for part in parts for array in part.weights}.values())

    def check_site(self, site: Site) -> None:
        """Every port has them all."""

    def release(self) -> None:
        super().release()
        self._resident.clear()

    def describe(self, languages: Sequence[str]) -> dict[str, dict[str, Any]]:
        facts = super().describe(languages)
        if known := self._languages:
            for language in languages:
                facts[language]["language_embedding"] = spelling_among(language, known)
        return facts

    def notices(self, languages: Sequence[str]) -> list[str]:
        notices = super().notices(languages)
        known = self._languages
        unseen = [name for name in languages if known and spelling_among(name, known) is None]
        if unseen == [""]:
            notices.append("was not told the language, so it adds no language embedding.")
        elif unseen:
            notices.append(f"never saw {', '.join(unseen)}, and gives them no language embedding.")
        pieces, rows = self.tokenizer.facts.size, self._summary.vocabulary_size
        if pieces < _LEAST_SHARE_OF_ROWS * rows:
            notices.append(f"has {rows:,} pieces, but its tokenizer {pieces:,}. Do they match?")
        return notices

    def prepare(self, readouts: Sequence[Readout]) -> None:
        if self._plan().streams:
            return
        outputs: dict[object, Any] = {}

        def run_once(part: Part, *inputs: Any, **options: Any) -> Any:
            """Blocks of a kind share their program, so only the first need run."""
            if part.structure not in outputs:
                outputs[part.structure] = part(*inputs, **options)
            return outputs[part.structure]

        # Sentences of a usual length that fill one batch.
        length = min(self._row // 4, self.max_tokens)
        texts = np.arange(max(self.tokens_per_device // self._row, 1) * self._mesh.size * 4)
        lengths = np.full_like(texts, length)
        blank = Tokenised(np.zeros(lengths.sum(), np.int32), lengths, [], texts, 0 * texts, lengths)
        forward = self._forward(self._reads_behind(readouts), None, streams=False)
        forward.part = lambda name: functools.partial(run_once, self._part(name))
        window = [next(self._pack(blank))]
        list(forward(self._embed(window, np.full_like(texts, -1), streams=False)))

    def forward(
        self,
        tokenised: Tokenised,
        reads: Sequence[Readout],
        edits: Edits | None = None,
        needed: Needed = None,
    ) -> Iterator[tuple[int, EncodedBatch]]:
        if tokenised.ids.max(initial=0) >= self._summary.vocabulary_size:
            raise self._too_many_pieces(self.tokenizer.facts.size)
        plan = self._plan()
        if plan.streams:
            self._resident.clear()
        forward = self._forward(reads, edits, plan.streams)
        languages = embedding_rows(tokenised.languages, self._languages)
        batches = (batch for batch in self._pack(tokenised) if any_needed(needed, batch.items))
        started = collections.deque[tuple[int, EncodedBatch]]()
        while window := list(itertools.islice(batches, plan.window)):
            for batch in window:
                self.real_tokens += int(np.count_nonzero(batch.segments != PADDING))
                self.token_slots += batch.segments.size
            for result in forward(self._embed(window, languages, plan.streams)):
                started.append(result)
                # The devices have the next batch while the caller fetches this one.
                if len(started) > (0 if plan.streams else 1):
                    yield started.popleft()
        yield from started

    def head(self) -> Head:
        streams = self._plan().streams
        head = self._part("head", streams)
        norm = self._part("final_norm", streams) if self._summary.has_final_norm else lambda x: x
        most = max(self.tokens_per_device // 2, _HEAD_SHRINKAGE) * self._mesh.size
        fewest = most // self._mesh.size // _HEAD_SHRINKAGE * self._mesh.size

        def predict(states: np.ndarray, targets: np.ndarray) -> Predictions:
            parts, done = list[Any](), 0
            while (left := len(states) - done) > 0 or not parts:
                size = most if self._is_accelerated or 4 * left > 3 * most else fewest
                rows = (array[done : done + size] for array in (states, targets))
                padded = [np.pad(part, [(0, size - len(part)), (0, 0)]) for part in rows]
                stream, wanted = shard(padded, self._mesh)
                parts.append(head(norm(stream), wanted))
                done += size
            joined = map(np.concatenate, zip(*jax.device_get(parts), strict=True))
            return Predictions(*(array[: len(states)] for array in joined))

        return predict

    def _head_identity(self) -> object:
        return self._model.head_tensors

    def _layer_width(self, readout: Readout) -> int:
        is_inner = readout.site in ("neurons", FIRING)
        return self._summary.feed_forward_width if is_inner else self._summary.width

    def _pack(self, tokenised: Tokenised) -> Iterator[PackedBatch]:
        size = self.tokens_per_device
        return pack(tokenised, size, self._mesh.size, self._row, self._is_accelerated)

    def _forward(self, reads: Sequence[Readout], edits: Edits | None, streams: bool) -> Forward:
        places = {read._replace(pooling="mean") for read in reads}
        unpooled = 4 * self.tokens_per_device * sum(map(self._layer_width, places))
        return Forward(
            functools.partial(self._part, streams=streams),
            self._mesh,
            self.depth,
            self._summary.has_final_norm,
            reads,
            edits,
            streams,
            pools_once=not streams and unpooled <= self._unpooled_bytes,
        )

    def _embed(
        self, window: Sequence[PackedBatch], language_rows: np.ndarray, streams: bool
    ) -> list[Pass]:
        embed = self._part("embeddings", streams)
        from jaxprobe.encoders.flax.models.layers import Tokens  # it imports Flax

        # The largest tensor stays in its file, from which only the batch's own rows are read.
        table = self._model.weights.word_table() if streams else None
        passes = []
        for batch in window:
            languages = np.full_like(batch.ids, -1)
            if self._languages:
                languages[:] = language_rows[batch.segments]
            words = None if table is None else table[batch.ids].astype(np.float32)
            grids: Any = (batch.ids, batch.positions, batch.segments, languages, batch.types, words)
            tokens, first, stop = shard((Tokens(*grids), batch.first, batch.stop), self._mesh)
            passes.append(Pass(batch, tokens.segments, first, stop, {STREAM: embed(tokens)}))
        return passes

    def _part(self, name: str, streams: bool = False) -> Part:
        if part := self._resident.get(name):
            return part
        with self._loading:
            if part := self._resident.get(name):
                return part
            if name == "head":
                block = _HEAD_BLOCK["accelerator" if self._is_accelerated else "cpu"]
                words = (
                    None if streams else self._part("embeddings").module.words.embedding.get_value()
                )
                module = self._model.head(self._mesh, block, words)
            else:
                module = self._model.part(name, self._mesh, with_words=not streams)
            weights, structure = jax.tree.flatten(module)
            part = Part(self._platform, self._precision, structure, weights)
            if not streams:
                self._resident[name] = part
            return part

    def _plan(self) -> _Plan:
        """Whether to stream, from the sizes of the weights and of a batch, for every layer."""
        working, carried = self._batch_bytes(self.tokens_per_device)
        summary = self._summary
        weights, block = summary.sizes, summary.block_sizes
        on_host = self._platform == "cpu"
        device_bytes = (self._options.devices[0].memory_stats() or {}).get("bytes_limit")
        device_room = _SHARE_OF_DEVICE_MEMORY * (device_bytes or np.inf)
        host_room = np.inf if self._options.memory_budget is None else self._options.memory_budget
        count = self._mesh.size

        def needs(streams: bool, window: int) -> tuple[int, int]:
            """On the host, and on each device. A tensor exists twice while it is copied."""
            if streams:
                others = sum(summary.embedding_sizes) - 4 * summary.vocabulary_size * summary.width
                held, loading = 2 * sum(block) + others, max(block) + summary.word_table_bytes
            else:
                held, loading = sum(weights), max(weights)
            batches = working + window * carried
            if not streams:
                states = 4 * self.tokens_per_device * summary.width * (self.depth + 1)
                batches += min(states, self._unpooled_bytes)
            if on_host:
                return held + loading + count * batches, 0
            return 2 * loading + count * carried, held + batches

        def fits(host: int, device: int) -> bool:
            return host <= host_room and device <= device_room

        whole = needs(False, 2)
        if fits(*whole) or (on_host and whole[0] <= needs(True, 1)[0]):
            return _Plan(False, 1, *whole)
        windows = range(_MOST_BATCHES_PER_WINDOW, 1, -1)
        window = next((window for window in windows if fits(*needs(True, window))), 1)
        return _Plan(True, window, *needs(True, window))

    def _batch_bytes(self, tokens_per_device: int) -> tuple[int, int]:
        """On one device: what a block needs for a batch, and what a batch carries through all."""
        summary = self._summary
        row = max(self._row, next_power_of_two(self.tokenizer.longest))
        tokens = max(tokens_per_device, row)
        scores = 2 * summary.heads * row * min(tokens, tokens * QUERIES_AT_ONCE // row)
        working = scores + tokens * (8 * summary.width + 3 * summary.feed_forward_width)
        carried = tokens * summary.width * (2 + (self.depth + 1) / _TOKENS_PER_SLOT)
        return 4 * working, int(4 * carried)

    def _batch_size(self) -> int:
        size = tuning_for(self._platform).tokens_per_device
        if not self._is_accelerated:
            scale = next_power_of_two(max(_TUNED_WIDTH // self._summary.width, 1) + 1) // 2
            return min(size * scale, _MOST_TOKENS_PER_CORE)
        # A batch must leave most of the device to the weights.
        room = (self._options.devices[0].memory_stats() or {}).get("bytes_limit", np.inf) / 8
        while size > _LEAST_ACCELERATOR_TOKENS and sum(self._batch_bytes(size)) > room:
            size //= 2
        return size

    def _open_tokenizer(self) -> Tokenizer:
        summary = self._summary
        splitter, facts = read_tokenizer(self.checkpoint.tokenizer_folder, self._options.cache_dir)
        # Some models lack rows for added tokens, which matters only if a sentence has one.
        if facts.size_without_added > summary.vocabulary_size:
            raise self._too_many_pieces(facts.size)
        if type(splitter).__name__ == "XLMTokenizer":
            return XlmTokenizer(splitter, facts, summary.max_tokens, self._languages)
        tokenizer = make_tokenizer(splitter, facts, summary.max_tokens)
        tokenizer.uses_language |= bool(self._languages)
        return tokenizer

    def _too_many_pieces(self, pieces: int) -> JaxprobeError:
        return JaxprobeError(
            f"{self.checkpoint.tokenizer_folder}: the tokenizer has {pieces} pieces, "
            f"but the model only {self._summary.vocabulary_size}."
        )
