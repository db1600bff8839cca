"""XLM: BERT's blocks, over embeddings that also say which language a sentence is in."""

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from jaxprobe.encoders.flax.models.layers import Block, Tokens, TransformerConfig, layer_norm


class Embeddings(nnx.Module):
    def __init__(self, config: TransformerConfig, rngs: nnx.Rngs) -> None:
        self.words = nnx.Embed(config.vocabulary_size, config.width, rngs=rngs)
        self.positions = nnx.Embed(config.positions, config.width, rngs=rngs)
        self.languages = (
            nnx.Embed(len(config.languages), config.width, rngs=rngs) if config.languages else None
        )
        self.norm = layer_norm(config, rngs)

    def __call__(self, tokens: Tokens) -> Float[Array, "row token width"]:
        states = tokens.looked_up_in(self.words) + self.positions(tokens.positions)
        if self.languages is not None:
            # An unseen language gets none. Borrowing a relative's would tell a probe the family.
            is_seen = tokens.languages[..., None] >= 0
            states += jnp.where(is_seen, self.languages(tokens.languages), 0)
        return self.norm(states)


class Xlm(nnx.Module):
    """The embeddings and the first `depth` blocks."""

    def __init__(self, config: TransformerConfig, depth: int, dtype: str, rngs: nnx.Rngs) -> None:
        self.embeddings = Embeddings(config, rngs)
        self.blocks = nnx.List([Block(config, dtype, rngs) for _ in range(depth)])
