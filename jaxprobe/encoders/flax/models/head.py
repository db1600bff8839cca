"""A language-model head, masked or causal, which never holds all of a token's logits at once."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxprobe.encoders.checkpoints.checkpoint import Checkpoint
from jaxprobe.encoders.checkpoints.weight_files import modern_name, some_of
from jaxprobe.encoders.flax.models.layers import TransformerConfig
from jaxprobe.encoders.flax.models.rotary import GATE_ACTIVATIONS
from jaxprobe.encoders.transformer import Predictions, no_head


class HeadLayout(NamedTuple):
    """What a checkpoint calls the layers of its head, and what they compute."""

    output: str
    # Whether the word table serves where the output's weights are not stored.
    is_tied: bool
    # The names that the output's bias may have, if there is one.
    biases: tuple[str, ...] = ()
    # A dense layer, an activation and a layer norm may come first.
    dense: str | None = None
    activation: str = "gelu"
    norm: str | None = None
    dense_bias: bool = True
    norm_bias: bool = True
    # A logit s becomes cap * tanh(s / cap).
    cap: float | None = None

    def tensors(self, checkpoint: Checkpoint, config: TransformerConfig) -> dict[str, str]:
        """The file's name for each of a `Head`'s weights, but for a table that is tied."""
        width, size = config.width, config.vocabulary_size
        wanted = {
            "table": (True, [f"{self.output}.weight"], (size, width)),
            "bias": (self.biases, self.biases, (size,)),
            "dense": (self.dense, [f"{self.dense}.weight"], (width, width)),
            "dense_bias": (self.dense and self.dense_bias, [f"{self.dense}.bias"], (width,)),
            "scale": (self.norm, [f"{self.norm}.weight"], (width,)),
            "norm_bias": (self.norm and self.norm_bias, [f"{self.norm}.bias"], (width,)),
        }
        stored = {
            modern_name(name).removeprefix("language_model."): name for name in checkpoint.shapes
        }
        found, lacking = {}, []
        for role, (exists, names, shape) in wanted.items():
            name = next((stored[name] for name in names if name in stored), None)
            if exists and name and checkpoint.shapes[name] == shape:
                found[role] = name
            elif exists and (name or role != "table" or not self.is_tied):
                lacking.append(names[0])
        if lacking:
            raise no_head(checkpoint, f"it lacks {some_of(lacking)}, or has them in other shapes")
        return found


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Head:
    weights: dict[str, Array]
    layout: HeadLayout = dataclasses.field(metadata={"static": True})
    epsilon: float = dataclasses.field(metadata={"static": True})
    # How many pieces of the vocabulary get their logits at a time.
    block: int = dataclasses.field(metadata={"static": True})

    def __call__(self, x: Float[Array, "row width"], targets: Int[Array, "row k"]) -> Predictions:
        table = self.weights["table"]
        bias = self.weights.get("bias", jnp.zeros(len(table)))
        x, block = self._transformed(x), min(self.block, len(table))
        right = jnp.einsum("rw,rkw->rk", x, table[targets], precision="highest") + bias[targets]
        right = self._capped(right)

        def add_block(carry: tuple[Array, ...], first: Array) -> tuple[tuple[Array, ...], None]:
            highest, total, ranks, best = carry
            start = jnp.minimum(first, len(table) - block)  # the last block overlaps another
            rows, biases = (jax.lax.dynamic_slice_in_dim(a, start, block) for a in (table, bias))
            ids = start + jnp.arange(block)
            logits = self._capped(jnp.einsum("rw,vw->rv", x, rows) + biases)
            logits = jnp.where(ids >= first, logits, -jnp.inf)
            top = jnp.maximum(highest, logits.max(1))
            total = total * jnp.exp(highest - top) + jnp.exp(logits - top[:, None]).sum(1)
            is_ahead = (logits[:, None] > right[..., None]) & (ids != targets[..., None])
            own_best = jnp.where(logits == top[:, None], ids, len(table)).min(1)
            return (
                top,
                total,
                ranks + is_ahead.sum(-1),
                jnp.where(top > highest, own_best, best),
            ), None

        zeros = jnp.zeros(len(x))
        start: tuple[Array, ...] = (zeros - jnp.inf, zeros, jnp.ones_like(targets), targets[:, 0])
        firsts = jnp.arange(0, len(table), block)
        (highest, total, ranks, best), _ = jax.lax.scan(add_block, start, firsts)
        return Predictions(right - highest[:, None] - jnp.log(total)[:, None], ranks, best)

    def _transformed(self, x: Float[Array, "row width"]) -> Float[Array, "row width"]:
        if not self.layout.dense:
            return x
        weights = self.weights
        x = x @ weights["dense"].T + weights.get("dense_bias", 0)
        x = GATE_ACTIVATIONS[self.layout.activation](x)
        x -= x.mean(-1, keepdims=True)
        x *= jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + self.epsilon)
        return x * weights["scale"] + weights.get("norm_bias", 0)

    def _capped(self, logits: Array) -> Array:
        cap = self.layout.cap
        return logits if cap is None else cap * jnp.tanh(logits / cap)
