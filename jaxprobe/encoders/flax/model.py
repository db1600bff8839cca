"""A checkpoint as a Flax model: a summary to plan with, and its parts on demand.

Importing Flax and checking a model take seconds, and a run whose vectors are all cached needs
neither. So the summary is remembered for as long as the model's files and this code are unchanged.
"""

import functools
import importlib.metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

from jaxprobe.encoders.base import EncoderOptions
from jaxprobe.encoders.checkpoints.checkpoint import Checkpoint
from jaxprobe.encoders.checkpoints.memo import Memo
from jaxprobe.encoders.transformer import no_head
from jaxprobe.system.devices import replicate, shareable_empty

if TYPE_CHECKING:
    from jaxprobe.encoders.flax.architectures import Port
    from jaxprobe.encoders.flax.models.head import Head, HeadLayout
    from jaxprobe.encoders.flax.porting import Weights


class Summary(NamedTuple):
    vocabulary_size: int
    width: int
    depth: int
    heads: int
    feed_forward_width: int
    max_tokens: int
    causal: bool
    languages: list[str]
    has_final_norm: bool
    # What the encoder's fingerprint is made from, apart from its tokenizer.
    identity: list[Any]
    # The bytes of each parameter: of the whole model, of its embeddings and of one block.
    sizes: list[int]
    embedding_sizes: list[int]
    block_sizes: list[int]
    # The memory that it takes to look words up on the host.
    word_table_bytes: int


class FlaxModel:
    def __init__(self, checkpoint: Checkpoint, options: EncoderOptions) -> None:
        self.checkpoint, self._options = checkpoint, options

    @functools.cached_property
    def summary(self) -> Summary | None:
        """None if there is no port of the model. Refuses one whose tensors do not fit."""
        checkpoint, options = self.checkpoint, self._options
        versions = [importlib.metadata.version(name) for name in ("flax", "numpy")]
        files = [*sorted(Path(__file__).parents[1].rglob("*.py")), *checkpoint.files()]
        memo = Memo(options.cache_dir, [versions, options.dtype, checkpoint.seed], files)
        if stored := memo.read():
            return Summary(**stored)
        if self._found is None:
            return None
        summary = self._summarise()
        memo.write(summary._asdict())
        return summary

    @property
    def port(self) -> "Port":
        assert self._found is not None
        return self._found

    @functools.cached_property
    def outline(self) -> Any:
        """The whole model, with shapes in place of its weights."""
        from flax import nnx

        build, config = self.port.architecture.model, self.port.config
        return nnx.eval_shape(lambda: build(config, config.depth, self._options.dtype, nnx.Rngs(0)))

    @functools.cached_property
    def weights(self) -> "Weights":
        from jaxprobe.encoders.flax.porting import RandomWeights, StoredWeights

        architecture, config = self.port
        if self.checkpoint.seed is not None:
            return RandomWeights(self.checkpoint.seed, config, self.outline)
        table = architecture.weight_table(config)
        weights = StoredWeights(self.checkpoint, table, architecture.prefixes, architecture.unused)
        weights.check_shapes(self.outline)
        return weights

    def part(self, name: str, mesh: jax.sharding.Mesh, with_words: bool) -> Any:
        """The module `embeddings`, `blocks.N` or `final_norm`, with its weights on the devices."""
        kind, _, number = name.partition(".")
        outline = self.outline.blocks[int(number)] if number else getattr(self.outline, kind)
        return self.weights.fill(outline, name, mesh, with_words)

    @functools.cached_property
    def head_tensors(self) -> tuple["HeadLayout", dict[str, str]]:
        architecture, config = self.port
        if (layout := architecture.head(self.checkpoint.config, config)) is None:
            raise no_head(self.checkpoint, "jaxprobe runs none for a model with its settings")
        return layout, layout.tensors(self.checkpoint, config)

    def head(self, mesh: jax.sharding.Mesh, block: int, words: jax.Array | None) -> "Head":
        """`words` is the word table, if the devices have it already."""
        from jaxprobe.encoders.flax.models.head import Head

        layout, names = self.head_tensors
        weights: dict[str, Any] = {role: self.checkpoint.read(name) for role, name in names.items()}
        if "table" not in names:
            weights["table"] = self.weights.word_table() if words is None else words
        for role, stored in weights.items():
            if stored is not words:
                weights[role] = shareable_empty(stored.shape, np.float32)
                weights[role][...] = stored
        return Head(replicate(weights, mesh), layout, self.port.config.norm_epsilon, block)

    @functools.cached_property
    def _found(self) -> "Port | None":
        from jaxprobe.encoders.flax.architectures import find_port

        return find_port(self.checkpoint)

    def _summarise(self) -> Summary:
        config, outline = self.port.config, self.outline
        weights = self.weights.fingerprint(self._options.cache_dir)
        return Summary(
            vocabulary_size=config.vocabulary_size,
            width=config.width,
            depth=config.depth,
            heads=config.heads,
            feed_forward_width=config.feed_forward_width,
            max_tokens=config.max_tokens,
            causal=config.causal,
            languages=list(config.languages),
            has_final_norm=hasattr(outline, "final_norm"),
            identity=config.identity(self.checkpoint, weights),
            sizes=_sizes(outline),
            embedding_sizes=_sizes(outline.embeddings),
            block_sizes=_sizes(outline.blocks[-1]),
            word_table_bytes=self.weights.word_table_bytes,
        )


def _sizes(outline: Any) -> list[int]:
    return [leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(outline)]
