"""One pre-norm block with rotary positions, for Llama and its kin and for ModernBERT."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxprobe.encoders.checkpoints.checkpoint import Checkpoint
from jaxprobe.encoders.flax.models.layers import (
    ACTIVATIONS,
    Dense,
    Sites,
    Tokens,
    TransformerConfig,
    attend,
    only_at,
)

GATE_ACTIVATIONS = ACTIVATIONS | {"silu": jax.nn.silu, "swish": jax.nn.silu}
# A decoder's first token magnifies the feed-forward's rounding. In SmolLM2, one long sum leaves it
# three times as far from the exact value as four shorter ones do.
_PARTS_OF_LONGEST_SUM = 4


class Attention(NamedTuple):
    """What differs between a model's layers."""

    # The farthest that a token sees, in positions. None for no limit.
    reach: int | None
    # Radians per position, for each pair of a head's dimensions.
    frequencies: tuple[float, ...]
    # What the rotated queries and keys are multiplied by.
    amplitude: float


class Stretch(NamedTuple):
    """Of a model whose scaling lets it read more than its stated positions."""

    stated: int
    # Of a dynamic scaling, which slows the rotation for a sentence longer than that.
    factor: float | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class RotaryConfig(TransformerConfig):
    key_value_heads: int
    head_width: int
    # One for each layer.
    attentions: tuple[Attention, ...]
    score_scale: float
    score_cap: float | None = None
    # Gemma's RMS norm multiplies by 1 + its weights. A layer norm also subtracts the mean.
    norm: Literal["rms", "gemma", "layer"] = "rms"
    norms_heads: bool = False
    # Whether the outputs of attention and of the feed-forward are normed, as their inputs are.
    norms_outputs: bool = False
    # Whether the embeddings are normed, in place of the first attention's input.
    norms_embeddings: bool = False
    embedding_scale: float = 1.0
    query_key_value_bias: bool = False
    output_bias: bool = False
    feed_forward_bias: bool = False
    norm_bias: bool = False
    stretch: Stretch | None = None

    @property
    def unstored_settings(self) -> tuple[object, ...]:
        *settings, stretch = dataclasses.astuple(self)
        return (*settings, stretch) if stretch else tuple(settings)

    def identity(self, checkpoint: Checkpoint, weights: str) -> list[Any]:
        """Stored weights give transformers' vectors, so they share the bridge's cache."""
        if checkpoint.seed is None:
            longest = [self.positions] if self.stretch else []
            return [*checkpoint.transformers_identity(weights, draw=None), *longest]
        return super().identity(checkpoint, weights)


def rotation(
    parameters: Mapping[str, Any], head_width: int
) -> tuple[tuple[float, ...], float] | None:
    """Frequencies and amplitude from transformers' `rope_parameters`. None for other scalings.

    Su et al. 2021 turn pair i by theta^(-2i / head_width) for each position. The scalings slow the
    pairs by `factor`: all of them, or those that turn few times in the first training length.
    """
    kind, theta = parameters["rope_type"], parameters["rope_theta"]
    exponents = np.arange(0, head_width, 2, dtype=np.float32) / np.float32(head_width)
    frequencies = 1 / np.float32(theta) ** exponents
    factor, amplitude = parameters.get("factor"), 1.0
    trained = parameters["original_max_position_embeddings"]
    if parameters.get("partial_rotary_factor") not in (None, 1):
        return None
    # A dynamic scaling starts only past the stated positions. `_turns` applies it.
    if kind in ("default", "dynamic"):
        return tuple(frequencies.tolist()), amplitude
    if kind == "linear" and factor:
        slowed: Any = 1
    elif kind == "llama3" and factor:
        low, high = parameters["low_freq_factor"], parameters["high_freq_factor"]
        slowed = np.clip((high - trained * frequencies / (2 * math.pi)) / (high - low), 0, 1)
    elif kind == "yarn" and factor and not {"mscale", "truncate"} & parameters.keys():
        # Peng et al. 2023.
        def pair_that_turns(times: float) -> float:
            return head_width * math.log(trained / (2 * math.pi * times)) / (2 * math.log(theta))

        low = max(math.floor(pair_that_turns(parameters.get("beta_fast") or 32)), 0)
        high = min(math.ceil(pair_that_turns(parameters.get("beta_slow") or 1)), head_width - 1)
        slowed = np.clip((np.arange(head_width // 2) - low) / (high - low or 0.001), 0, 1)
        amplitude = parameters.get("attention_factor") or 1 + 0.1 * math.log(max(factor, 1))
    else:
        return None
    return tuple((frequencies * (1 - slowed + slowed / factor)).tolist()), amplitude


class Norm(nnx.Module):
    def __init__(self, config: RotaryConfig, width: int) -> None:
        self.kind, self.epsilon = config.norm, config.norm_epsilon
        weights = nnx.Param(jnp.zeros(width))
        self.scale = None if config.norm == "gemma" else weights
        self.gain = weights if config.norm == "gemma" else None
        self.bias = nnx.Param(jnp.zeros(width)) if config.norm_bias else None

    def __call__(self, x: Float[Array, "... width"]) -> Float[Array, "... width"]:
        if self.kind == "layer":
            x -= x.mean(-1, keepdims=True)
        x *= jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + self.epsilon)
        if self.scale is not None:
            x *= self.scale[...]
        if self.gain is not None:
            x *= 1 + self.gain[...]
        return x if self.bias is None else x + self.bias[...]


def _normed(norm: Norm | None, x: Float[Array, "... width"]) -> Float[Array, "... width"]:
    return x if norm is None else norm(x)


class Embeddings(nnx.Module):
    def __init__(self, config: RotaryConfig, rngs: nnx.Rngs) -> None:
        self.multiplier = config.embedding_scale
        self.words = nnx.Embed(config.vocabulary_size, config.width, rngs=rngs)
        self.norm = Norm(config, config.width) if config.norms_embeddings else None

    def __call__(self, tokens: Tokens) -> Float[Array, "row token width"]:
        return _normed(self.norm, tokens.looked_up_in(self.words) * self.multiplier)


class Block(nnx.Module):
    """Grouped-query attention and a gated feed-forward, each added to the residual stream."""

    def __init__(self, config: RotaryConfig, index: int, dtype: str) -> None:
        def norm(is_present: bool, width: int = config.width) -> Norm | None:
            return Norm(config, width) if is_present else None

        # Only what this layer uses, so that layers of a kind are equal and compile once.
        self.config = dataclasses.replace(config, attentions=(config.attentions[index],))
        width, inner, head = config.width, config.feed_forward_width, config.head_width
        projected = (config.heads + 2 * config.key_value_heads) * head
        self.before_attention = norm(index > 0 or not config.norms_embeddings)
        self.query_key_value = Dense(width, projected, dtype, config.query_key_value_bias)
        self.query_norm = norm(config.norms_heads, head)
        self.key_norm = norm(config.norms_heads, head)
        self.attention_output = Dense(config.heads * head, width, dtype, config.output_bias)
        self.after_attention = norm(config.norms_outputs)
        self.before_feed_forward = norm(True)
        self.expand = Dense(width, 2 * inner, dtype, config.feed_forward_bias)
        self.contract = Dense(inner, width, dtype, config.feed_forward_bias)
        self.after_feed_forward = norm(config.norms_outputs)

    def __call__(
        self,
        states: Float[Array, "row token width"],
        segments: Int[Array, "row token"],
        at: Int[Array, "row slot"] | None = None,
    ) -> Sites:
        x = states.reshape(-1, states.shape[-1])
        attended = only_at(at, self._attend(_normed(self.before_attention, x), segments))
        attention = _normed(self.after_attention, self.attention_output(attended))
        x = only_at(at, x) + attention
        gate, value = jnp.split(self.expand(_normed(self.before_feed_forward, x)), 2, axis=-1)
        activations = GATE_ACTIVATIONS[self.config.activation](gate)
        neurons = activations * value
        parts = _PARTS_OF_LONGEST_SUM if self.contract.kernel.dtype == jnp.float32 else 1
        mlp = _normed(self.after_feed_forward, self.contract(neurons, parts))
        return Sites(x + mlp, attention, mlp, neurons, activations)

    def _attend(
        self, x: Float[Array, "flat width"], segments: Int[Array, "row token"]
    ) -> Float[Array, "flat heads"]:
        config, [attention] = self.config, self.config.attentions
        heads = self.query_key_value(x).reshape(*segments.shape, -1, config.head_width)
        sizes = [config.heads, config.key_value_heads, config.key_value_heads]
        query, key, value = jax.lax.split(heads, sizes, axis=2)
        cosines, sines = _turns(attention, config.stretch, segments)

        def rotated(part: Float[Array, "row token head d"]) -> Float[Array, "row token head d"]:
            left, right = jnp.split(part, 2, axis=-1)
            halves = [left * cosines - right * sines, right * cosines + left * sines]
            return jnp.concatenate(halves, axis=-1)

        parts = (
            rotated(_normed(self.query_norm, query)),
            rotated(_normed(self.key_norm, key)),
            value,
        )
        query, key, value = (part.astype(self.query_key_value.kernel.dtype) for part in parts)
        return attend(
            query,
            key,
            value,
            segments,
            scale=config.score_scale,
            causal=config.causal,
            reach=attention.reach,
            cap=config.score_cap,
        )


def _turns(
    attention: Attention, stretch: Stretch | None, segments: Int[Array, "row token"]
) -> list[Float[Array, "row token 1 pair"]]:
    """Each token's cosines and sines. Positions start again with each sentence of a row."""
    columns = np.arange(segments.shape[1])
    is_start = segments != jnp.roll(segments, 1, axis=1)
    positions = columns - jax.lax.cummax(jnp.where(is_start, columns, 0), axis=1)
    if stretch and stretch.factor and len(columns) > stretch.stated:
        is_end = jnp.roll(is_start, -1, axis=1)
        ends = jax.lax.cummin(jnp.where(is_end, columns, columns[-1]), axis=1, reverse=True)
        lengths = positions + ends - columns + 1
        growth = 1 + stretch.factor * jnp.maximum(lengths / stretch.stated - 1, 0)
        slowing = growth[..., None] ** -np.linspace(0, 1, len(attention.frequencies))
        turned = positions[..., None] * (slowing * np.array(attention.frequencies, np.float32))
        return [wave(turned)[:, :, None] for wave in (jnp.cos, jnp.sin)]
    # Tables made while tracing: a device's own sine is slow on a CPU, and rough on a TPU.
    angles = columns.astype(np.float32)[:, None] * np.array(attention.frequencies, np.float32)
    tables = (attention.amplitude * wave(angles) for wave in (np.cos, np.sin))
    return [jnp.asarray(table)[positions][:, :, None] for table in tables]


class Rotary(nnx.Module):
    """The embeddings, the first `depth` blocks, and the norm that follows the model's last."""

    def __init__(self, config: RotaryConfig, depth: int, dtype: str, rngs: nnx.Rngs) -> None:
        self.embeddings = Embeddings(config, rngs)
        self.blocks = nnx.List([Block(config, index, dtype) for index in range(depth)])
        self.final_norm = Norm(config, config.width)
