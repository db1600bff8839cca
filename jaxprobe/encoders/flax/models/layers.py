"""The parts that the models share, in Flax NNX, for packed rows. Inference only."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from jaxprobe.encoders.checkpoints.checkpoint import Checkpoint
from jaxprobe.encoders.tokens.packing import QUERIES_AT_ONCE

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    # jax.nn.gelu's exact form goes through erfc, which is slower than erf on a CPU.
    "gelu": lambda x: 0.5 * x * (1 + jax.lax.erf(x * math.sqrt(0.5))),
    "gelu_new": jax.nn.gelu,
    "gelu_pytorch_tanh": jax.nn.gelu,
    "relu": jax.nn.relu,
}


class Tokens(NamedTuple):
    """What a model's embeddings are given. A row holds several sentences, then padding."""

    ids: Int[Array, "row token"]
    # Each token's place in its sentence, from 0.
    positions: Int[Array, "row token"]
    # A number for the sentence that each token belongs to, or -1 for padding.
    segments: Int[Array, "row token"]
    # The sentence's place in the config's `languages`, or -1 if it has none.
    languages: Int[Array, "row token"]
    # Which sentence of a pair each token belongs to, as the tokenizer numbers them.
    types: Int[Array, "row token"]
    # Each token's row of the word table, if that is too large to be on the devices.
    words: Float[Array, "row token width"] | None = None

    def looked_up_in(self, table: nnx.Embed) -> Float[Array, "row token width"]:
        return table(self.ids) if self.words is None else self.words


class Sites(NamedTuple):
    """What a block gives, with a row for each token."""

    stream: Float[Array, "flat width"]
    # What each half of the block adds to the stream.
    attention: Float[Array, "flat width"]
    mlp: Float[Array, "flat width"]
    neurons: Float[Array, "flat neuron"]
    # The nonlinearity's output. In a gated block, the neurons are this times a linear value.
    activations: Float[Array, "flat neuron"]

    @property
    def firing(self) -> Float[Array, "flat neuron"]:
        return (self.activations > 0).astype(jnp.float32)


def only_at(
    at: Int[Array, "row slot"] | None, x: Float[Array, "flat width"]
) -> Float[Array, "fewer width"]:
    """The tokens at these places in their rows, or all of them."""
    if at is None:
        return x
    rows = x.reshape(len(at), -1, x.shape[-1])
    return jnp.take_along_axis(rows, at[..., None], axis=1, mode="clip").reshape(at.size, -1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class TransformerConfig:
    vocabulary_size: int
    width: int
    depth: int
    heads: int
    feed_forward_width: int
    positions: int
    norm_epsilon: float
    activation: str
    # Of freshly initialised weights.
    kernel_deviation: float
    embedding_deviation: float
    # The languages that have an embedding, in the order of its rows.
    languages: tuple[str, ...] = ()
    causal: bool = False

    @property
    def unstored_settings(self) -> tuple[object, ...]:
        """What decides the vectors but is not seen in the weights. Caches are keyed by this."""
        return self.heads, self.norm_epsilon, self.activation, self.languages

    def identity(self, checkpoint: Checkpoint, weights: str) -> list[Any]:
        """What the fingerprint is made from, given the digest of the weights."""
        return [weights, self.unstored_settings]

    @property
    def max_tokens(self) -> int:
        return self.positions


class Dense(nnx.Module):
    """A linear layer that multiplies in its kernel's dtype and accumulates in float32."""

    def __init__(self, inputs: int, outputs: int, dtype: str, bias: bool = True) -> None:
        self.kernel = nnx.Param(jnp.zeros((inputs, outputs), dtype))
        self.bias = nnx.Param(jnp.zeros(outputs, jnp.float32)) if bias else None

    def __call__(
        self, x: Float[Array, "token inputs"], parts: int = 1
    ) -> Float[Array, "token outputs"]:
        """Summing over the inputs in `parts` rounds less than one long sum does."""
        kernel = self.kernel[...]
        slices = jnp.array_split(x.astype(kernel.dtype), parts, -1), jnp.array_split(kernel, parts)
        dot = functools.partial(jnp.dot, preferred_element_type=jnp.float32)
        product = functools.reduce(jnp.add, map(dot, *slices))
        return product if self.bias is None else product + self.bias[...]


def layer_norm(config: TransformerConfig, rngs: nnx.Rngs) -> nnx.LayerNorm:
    # The fast variance, E[x²] - E[x]², loses digits on XLM-R's very large outliers.
    return nnx.LayerNorm(
        config.width, epsilon=config.norm_epsilon, use_fast_variance=False, rngs=rngs
    )


def same_sentence(segments: Int[Array, "row token"]) -> Bool[Array, "row token token"]:
    """Block-diagonal. Padding is a block of its own, so no softmax is left with nothing."""
    return segments[:, :, None] == segments[:, None, :]


def attend(
    query: Float[Array, "row token head d"],
    key: Float[Array, "row token group d"],
    value: Float[Array, "row token group d"],
    segments: Int[Array, "row token"],
    *,
    scale: float,
    causal: bool = False,
    reach: int | None = None,
    cap: float | None = None,
) -> Float[Array, "flat width"]:
    """Attention within each sentence. The heads of a group share their keys and values.

    A token sees no later one if `causal`, and none more than `reach` places away. With a `cap`,
    a score s becomes cap * tanh(s / cap).
    """
    rows, length, groups, size = key.shape
    count = min(length, QUERIES_AT_ONCE)
    query, key, value = (part.transpose(0, 2, 1, 3) for part in (query, key, value))

    def mix(start: int | Array) -> Float[Array, "row head query d"]:
        own_segments = jax.lax.dynamic_slice_in_dim(segments, start, count, axis=1)
        visible = own_segments[:, :, None] == segments[:, None, :]
        distances = start + jnp.arange(count)[:, None] - jnp.arange(length)
        if causal:
            visible &= distances >= 0
        if reach is not None:
            visible &= jnp.abs(distances) <= reach
        queries = jax.lax.dynamic_slice_in_dim(query, start, count, axis=2)
        queries = queries.reshape(rows, groups, -1, size)
        scores = jnp.einsum("rgqd,rgkd->rgqk", queries, key, preferred_element_type=jnp.float32)
        scores = scale * scores.reshape(rows, -1, count, length)
        if cap is not None:
            scores = cap * jnp.tanh(scores / cap)
        weights = jax.nn.softmax(jnp.where(visible[:, None], scores, -jnp.inf))
        weights = weights.astype(value.dtype).reshape(rows, groups, -1, length)
        mixed = jnp.einsum("rgqk,rgkd->rgqd", weights, value, preferred_element_type=jnp.float32)
        return mixed.reshape(rows, -1, count, size)

    turns = mix(0)[None] if count == length else jax.lax.map(mix, jnp.arange(0, length, count))
    return turns.transpose(1, 0, 3, 2, 4).reshape(rows * length, -1)


class Block(nnx.Module):
    """One post-norm transformer layer."""

    def __init__(self, config: TransformerConfig, dtype: str, rngs: nnx.Rngs) -> None:
        self.heads = config.heads
        self.activation = config.activation
        self.query_key_value = Dense(config.width, 3 * config.width, dtype)
        self.attention_output = Dense(config.width, config.width, dtype)
        self.attention_norm = layer_norm(config, rngs)
        self.expand = Dense(config.width, config.feed_forward_width, dtype)
        self.contract = Dense(config.feed_forward_width, config.width, dtype)
        self.output_norm = layer_norm(config, rngs)

    def __call__(
        self,
        states: Float[Array, "row token width"],
        segments: Int[Array, "row token"],
        at: Int[Array, "row slot"] | None = None,
    ) -> Sites:
        x = states.reshape(-1, states.shape[-1])
        attention = self.attention_output(only_at(at, self._attend(x, segments)))
        x = self.attention_norm(only_at(at, x) + attention)
        neurons = ACTIVATIONS[self.activation](self.expand(x))
        mlp = self.contract(neurons)
        return Sites(self.output_norm(x + mlp), attention, mlp, neurons, neurons)

    def _attend(
        self, x: Float[Array, "flat width"], segments: Int[Array, "row token"]
    ) -> Float[Array, "flat width"]:
        projected = self.query_key_value(x).astype(self.query_key_value.kernel.dtype)
        query, key, value = (
            part.reshape(*segments.shape, self.heads, -1)
            for part in jnp.split(projected, 3, axis=-1)
        )
        return attend(query, key, value, segments, scale=query.shape[-1] ** -0.5)
