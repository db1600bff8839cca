"""Running a Flax model over packed batches, sharded over sentences, one block at a time.

A model that fits keeps its weights on the devices. One that does not is streamed: each block is
read, run over a window of batches, and dropped. Both run the same programs on the same batches.
"""

import dataclasses
import functools
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

from jaxprobe.encoders.base import EncodedBatch, EncoderOptions, Layer, Needed, Readout, any_needed
from jaxprobe.encoders.flax.model import FlaxModel, Summary
from jaxprobe.encoders.flax.pooling import pool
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
from jaxprobe.encoders.transformer import PretrainedEncoder
from jaxprobe.errors import JaxprobeError
from jaxprobe.system.devices import (
    fastest_size,
    jit_by_platform,
    mesh_of,
    next_power_of_two,
    shard,
    tuning_for,
)
from jaxprobe.system.hashing import digest
from jaxprobe.system.memory import format_size, release_memory

if TYPE_CHECKING:
    from jaxprobe.encoders.flax.models.layers import TransformerConfig

# A model often has a few more embeddings than its tokenizer has pieces, to make a round number.
_LEAST_SHARE_OF_ROWS = 0.95
# A core's batch is sized so that its states stay in cache, so a narrower model takes more tokens.
_TUNED_WIDTH = 768
_MOST_TOKENS_PER_CORE = 4096
_ACCELERATOR_SIZES = (4096, 8192, 16384, 32768, 65536)
_TRIAL_CALLS = 5
_SHARE_OF_DEVICE_MEMORY = 0.8
# Enough to make reading the weights a small part of the work. More would only delay results.
_MOST_BATCHES_PER_WINDOW = 32
# A slot for every four tokens: sentences take fewer, and words are seldom asked for all at once.
_TOKENS_PER_SLOT = 4

Stage = Callable[..., jax.Array]


class _Plan(NamedTuple):
    streams: bool
    # The batches that go through a block before the next block is run.
    window: int
    host_bytes: int


@dataclasses.dataclass
class _Pass:
    """A batch on its way through the blocks."""

    batch: PackedBatch
    segments: jax.Array
    first: jax.Array
    stop: jax.Array
    states: Any
    total: Any = None
    pooled: dict[Readout, jax.Array] = dataclasses.field(default_factory=dict)

    def read(self, layer: Layer, states: jax.Array, readouts: Sequence[Readout]) -> None:
        for readout in readouts:
            if readout.layer == layer:
                self.pooled[readout] = pool(states, self.first, self.stop, readout.pooling)

    def unpack(self) -> EncodedBatch:
        vectors = {
            readout: array.reshape(-1, array.shape[-1]).take(self.batch.slots, axis=0)
            for readout, array in zip(
                self.pooled, jax.device_get([*self.pooled.values()]), strict=True
            )
        }
        return EncodedBatch(self.batch.items, vectors)


class FlaxEncoder(PretrainedEncoder):
    """Checks the checkpoint at once. Reads weights to encode, and keeps them if they fit."""

    backend = "flax"

    def __init__(self, model: FlaxModel, summary: Summary, options: EncoderOptions) -> None:
        self._model, self._summary, self._options = model, summary, options
        self.checkpoint, self.revision = model.checkpoint, model.checkpoint.revision
        self.depth, self.max_tokens, self.causal = summary.depth, summary.max_tokens, summary.causal
        self._languages = tuple(summary.languages)
        self.tokenizer = self._open_tokenizer()
        self.uses_language = self.tokenizer.uses_language
        self._platform = options.devices[0].platform
        self._mesh = mesh_of(options.devices)
        # By name in the model. Copies with a prompt share it.
        self._resident: dict[str, Stage] = {}
        self.tokens_per_device = options.tokens_per_device
        if self._platform == "cpu" and not self.tokens_per_device:
            scale = next_power_of_two(max(_TUNED_WIDTH // summary.width, 1) + 1) // 2
            size = tuning_for("cpu").tokens_per_device * scale
            self.tokens_per_device = min(size, _MOST_TOKENS_PER_CORE)

        self.fingerprint = digest(*summary.identity, self.tokenizer.fingerprint)
        self._precision = options.matmul_precision if options.dtype == "float32" else "default"
        self.arithmetic = f"{options.dtype}-{self._precision}"
        if options.dtype == "float32" and self._precision != "highest":
            self.arithmetic += f"-{self._platform}"  # each platform cuts different corners

    @property
    def config(self) -> "TransformerConfig":
        return self._model.port.config

    def memory_needed(self) -> int:
        return self._plan().host_bytes

    def plan_note(self) -> str:
        manner = "read a block at a time" if self._plan().streams else "held whole"
        return f"weights {format_size(sum(self._summary.sizes))}, {manner}"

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

    def load(self, readouts: Sequence[Readout]) -> Callable[..., Iterator[EncodedBatch]]:
        """Loads the layers that `readouts` need, and returns a function that encodes."""
        if not self._plan().streams:
            for name in ("embeddings", *(f"blocks.{n}" for n in range(self._deepest(readouts)))):
                self._stage(name, streams=False)
        return lambda sentences, needed=None: self.encode(sentences, readouts, needed)

    def _layer_width(self, readout: Readout) -> int:
        return self._summary.width

    def _run(
        self, tokenised: Tokenised, readouts: Sequence[Readout], needed: Needed
    ) -> Iterator[EncodedBatch]:
        if tokenised.ids.max(initial=0) >= self._summary.vocabulary_size:
            raise self._too_many_pieces(self.tokenizer.facts.size)
        self.tokens_per_device = size = self.tokens_per_device or self._fastest_size()
        plan = self._plan()
        if plan.streams:
            self._resident.clear()
        languages = embedding_rows(tokenised.languages, self._languages)
        # In a very narrow model attention is most of the work, and shorter rows halve it.
        narrowest = NARROWEST_ROW // (2 if 2 * self._summary.width < NARROWEST_ROW else 1)
        packed = pack(tokenised, size, self._mesh.size, narrowest)
        batches = (batch for batch in packed if any_needed(needed, batch.items))
        in_flight: list[_Pass] = []
        while window := list(itertools.islice(batches, plan.window)):
            # The next batch starts before the host waits for this one, so the devices never idle.
            in_flight += self._forward(window, languages, readouts, plan.streams)
            while len(in_flight) > (0 if plan.streams else 1):
                yield in_flight.pop(0).unpack()
        yield from map(_Pass.unpack, in_flight)

    def _forward(
        self,
        window: Sequence[PackedBatch],
        languages: np.ndarray,
        readouts: Sequence[Readout],
        streams: bool,
    ) -> list[_Pass]:
        passes = self._embed(window, languages, streams)
        for current in passes:
            current.read(0, current.states, readouts)
        wants_mean = any(readout.layer == "mean" for readout in readouts)
        latest = None
        for layer in range(1, self._deepest(readouts) + 1):
            block = self._stage(f"blocks.{layer - 1}", streams)
            is_normed = layer == self.depth and hasattr(self._model.outline, "final_norm")
            finish = self._stage("final_norm", streams) if is_normed else None
            for current in passes:
                if streams:  # or work would queue up, and hold on to the blocks before this one
                    jax.block_until_ready(latest)
                latest = block(current.states, current.segments)
                current.states = latest = finish(latest) if finish else latest
                current.read(layer, latest, readouts)
                if wants_mean:
                    current.total = latest if layer == 1 else current.total + latest
            if streams:
                release_memory()
        for current in passes:
            if wants_mean:
                current.read("mean", current.total / self.depth, readouts)
            current.states = current.total = None
            for array in current.pooled.values():
                array.copy_to_host_async()
        return passes

    def _embed(
        self, window: Sequence[PackedBatch], language_rows: np.ndarray, streams: bool
    ) -> list[_Pass]:
        from jaxprobe.encoders.flax.models.layers import Tokens  # it imports Flax

        embed = self._stage("embeddings", streams)
        # The largest tensor stays in its file, from which only the batch's own rows are read.
        table = self._model.weights.word_table() if streams else None
        passes = []
        for batch in window:
            languages = np.full_like(batch.ids, -1)
            if self._languages:
                languages = language_rows[batch.segments]
            words = None if table is None else table[batch.ids].astype(np.float32)
            tokens = Tokens(batch.ids, batch.positions, batch.segments, languages, words)  # type: ignore[arg-type]
            tokens, first, stop = shard((tokens, batch.first, batch.stop), self._mesh)
            passes.append(_Pass(batch, tokens.segments, first, stop, embed(tokens)))
            self.real_tokens += int(np.count_nonzero(batch.segments != PADDING))
            self.token_slots += batch.segments.size
        return passes

    def _stage(self, name: str, streams: bool) -> Stage:
        if name in self._resident:
            return self._resident[name]
        module = self._model.part(name, self._mesh, with_words=not streams)
        leaves, structure = jax.tree.flatten(module)
        stage = functools.partial(apply_module(self._platform), self._precision, structure, leaves)
        if not streams:
            self._resident[name] = stage
        return stage

    def _deepest(self, readouts: Sequence[Readout]) -> int:
        return max(self.depth if layer == "mean" else layer for layer, *_ in readouts)

    def _plan(self) -> _Plan:
        """Whether to stream, from the sizes of the weights and of a batch, for every layer."""
        size = self.tokens_per_device or tuning_for(self._platform).tokens_per_device
        working, carried = self._batch_bytes(size)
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
            if on_host:
                return held + loading + count * batches, 0
            return 2 * loading + count * carried, held + batches

        def fits(host: int, device: int) -> bool:
            return host <= host_room and device <= device_room

        whole = needs(False, 2)
        if fits(*whole) or (on_host and whole[0] <= needs(True, 1)[0]):
            return _Plan(False, 1, whole[0])
        windows = range(_MOST_BATCHES_PER_WINDOW, 1, -1)
        window = next((window for window in windows if fits(*needs(True, window))), 1)
        return _Plan(True, window, needs(True, window)[0])

    def _batch_bytes(self, tokens_per_device: int) -> tuple[int, int]:
        """On one device: what a block needs for a batch, and what a batch carries through all."""
        summary = self._summary
        row = max(NARROWEST_ROW, next_power_of_two(self.tokenizer.longest))
        tokens = max(tokens_per_device, row)
        scores = 2 * summary.heads * row * min(tokens, tokens * QUERIES_AT_ONCE // row)
        working = scores + tokens * (8 * summary.width + 3 * summary.feed_forward_width)
        carried = tokens * summary.width * (2 + (self.depth + 1) / _TOKENS_PER_SLOT)
        return 4 * working, int(4 * carried)

    def _fastest_size(self) -> int:
        """By timing one block, unless this kind of device has run such a block before."""
        summary, device, row = self._summary, self._options.devices[0], NARROWEST_ROW
        # A batch must leave most of the device to the weights.
        room = (device.memory_stats() or {}).get("bytes_limit", np.inf) / 8
        sizes = [size for size in _ACCELERATOR_SIZES if sum(self._batch_bytes(size)) <= room]
        block = functools.cache(lambda: self._stage("blocks.0", streams=True))

        def rate(size: int) -> float:
            shape = (size // row * self._mesh.size, row)
            inputs = np.ones((*shape, summary.width), np.float32), np.zeros(shape, np.int32)
            states, segments = shard(inputs, self._mesh)
            states = block()(states, segments).block_until_ready()  # compiles it
            start = time.perf_counter()
            for _ in range(_TRIAL_CALLS):
                states = block()(states, segments)
            states.block_until_ready()
            return size / (time.perf_counter() - start)

        dimensions = (summary.depth, summary.width, summary.heads, summary.feed_forward_width)
        name = f"encode {dimensions} {self.arithmetic}"
        sizes = sizes or [_ACCELERATOR_SIZES[0] // 4]
        return fastest_size(name, device, sizes, rate, self._options.cache_dir)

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


# Jitted a layer at a time: blocks of a kind share one compiled program, whatever the depth.
@jit_by_platform(static_argnums=(0, 1))
def apply_module(precision: str, structure: Any, weights: list[jax.Array], *inputs: Any) -> Any:
    with jax.default_matmul_precision(precision):
        return jax.tree.unflatten(structure, weights)(*inputs)
