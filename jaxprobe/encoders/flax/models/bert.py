"""BERT, DistilBERT and RoBERTa (XLM-R), which differ only in their embeddings."""

import dataclasses

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from jaxprobe.encoders.flax.models.layers import (
    Block,
    Tokens,
    TransformerConfig,
    layer_norm,
    same_sentence,
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class BertConfig(TransformerConfig):
    # 0 for DistilBERT.
    token_types: int
    # RoBERTa numbers positions from just after its padding id. None for the others.
    roberta_padding_id: int | None = None

    @property
    def unstored_settings(self) -> tuple[object, ...]:
        return self.heads, self.norm_epsilon, self.activation, self.roberta_padding_id

    @property
    def max_tokens(self) -> int:
        if self.roberta_padding_id is None:
            return self.positions
        return self.positions - self.roberta_padding_id - 1


class Embeddings(nnx.Module):
    def __init__(self, config: BertConfig, rngs: nnx.Rngs) -> None:
        self.roberta_padding_id = config.roberta_padding_id
        self.words = nnx.Embed(config.vocabulary_size, config.width, rngs=rngs)
        self.positions = nnx.Embed(config.positions, config.width, rngs=rngs)
        self.token_types = (
            nnx.Embed(config.token_types, config.width, rngs=rngs) if config.token_types else None
        )
        self.norm = layer_norm(config, rngs)

    def __call__(self, tokens: Tokens) -> Float[Array, "row token width"]:
        positions, segments = tokens.positions, tokens.segments
        if (padding_id := self.roberta_padding_id) is not None:
            # RoBERTa does not count a padding token, even one typed in the text.
            counted = tokens.ids != padding_id
            counted_so_far = (jnp.tril(same_sentence(segments)) & counted[:, None, :]).sum(-1)
            positions = padding_id + counted_so_far * (counted & (segments >= 0))
        states = tokens.looked_up_in(self.words)
        if self.token_types is not None:
            states += self.token_types(tokens.types)
        return self.norm(states + self.positions(positions))


class Bert(nnx.Module):
    """The embeddings and the first `depth` blocks."""

    def __init__(self, config: BertConfig, depth: int, dtype: str, rngs: nnx.Rngs) -> None:
        self.embeddings = Embeddings(config, rngs)
        self.blocks = nnx.List([Block(config, dtype, rngs) for _ in range(depth)])
