"""The probe's network: an optional scalar mix, then an MLP or one linear layer."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxprobe.probes.job import Job, Objective
from jaxprobe.probes.programs import repeat
from jaxprobe.system.devices import next_power_of_two

Weights = dict[str, Array]

_ACTIVATIONS = {"relu": jax.nn.relu, "sigmoid": jax.nn.sigmoid, "tanh": jnp.tanh}
_FEWEST_CLASS_SLOTS = 8


@dataclasses.dataclass(frozen=True)
class Head:
    """What jobs must agree on to share a compiled network."""

    mixed_layers: int
    width: int
    hidden: tuple[int, ...]
    # The class count rounded up, with spare classes masked out. For distances, the rank.
    class_slots: int
    activation: str
    dropout: float
    dropout_before_activation: bool
    # Stored descriptions that lack these two rely on their defaults.
    objective: Objective = "classes"
    standardise: bool = False

    @classmethod
    def of(cls, job: Job) -> "Head":
        settings = job.settings
        head = cls(
            len(job.vectors),
            job.vectors[0].width,
            settings.hidden,
            class_slots(job.classes),
            settings.activation,
            settings.dropout,
            settings.dropout_before_activation,
            job.objective,
            settings.standardise,
        )
        if job.objective == "distances":
            return dataclasses.replace(head, hidden=(), class_slots=settings.hidden[-1], dropout=0)
        return head

    @property
    def layer_sizes(self) -> list[tuple[int, int]]:
        """Each linear layer's inputs and outputs."""
        return list(itertools.pairwise((self.width, *self.hidden, self.class_slots)))

    @property
    def weight_count(self) -> int:
        return sum((inputs + 1) * outputs for inputs, outputs in self.layer_sizes)

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Those of the arrays that a trained probe has on the devices."""
        shapes = dict(self._layer_shapes)
        if self.objective == "distances":
            del shapes["bias0"]
        if self.mixed_layers > 1:
            shapes |= {"mix_logits": (self.mixed_layers,), "mix_scale": ()}
        if self.standardise:
            shapes |= dict.fromkeys(["input_mean", "input_factor"], (self.mixed_layers, self.width))
        return shapes

    @property
    def _layer_shapes(self) -> dict[str, tuple[int, ...]]:
        shapes: dict[str, tuple[int, ...]] = {}
        for index, (inputs, outputs) in enumerate(self.layer_sizes):
            # Stored as (outputs, inputs): twice as fast on a CPU as the transpose.
            shapes |= {f"kernel{index}": (outputs, inputs), f"bias{index}": (outputs,)}
        return shapes

    def initial_weights(self, key: PRNGKeyArray) -> Weights:
        """Uniform in ±1/√inputs, as in PyTorch. A mix starts even."""
        shapes = self._layer_shapes
        bounds = np.repeat([inputs**-0.5 for inputs, _ in self.layer_sizes], 2).astype(np.float32)
        layers = jnp.arange(len(self.layer_sizes))
        keys = jax.vmap(lambda index: jax.random.split(jax.random.fold_in(key, index)))(layers)
        # Each use of the generator takes long to compile, so all arrays are drawn at one length.
        # A shorter draw would be the start of this one.
        length = max(map(math.prod, shapes.values()))
        draws = jax.vmap(
            lambda key, bound: jax.random.uniform(key, (length,), jnp.float32, -bound, bound)
        )(keys.ravel(), bounds)
        weights = {
            name: draw[: math.prod(shape)].reshape(shape)
            for (name, shape), draw in zip(shapes.items(), draws, strict=True)
        }
        if self.objective == "distances":
            del weights["bias0"]  # it would cancel in every difference
        if self.mixed_layers > 1:
            weights["mix_logits"] = jnp.zeros(self.mixed_layers, jnp.float32)
            weights["mix_scale"] = jnp.ones((), jnp.float32)
        return weights

    def standardised(
        self, weights: Weights, vectors: Float[Array, "layer item width"]
    ) -> Float[Array, "layer item width"]:
        """Not folded into the kernel, where a large mean would drown a small spread."""
        if not self.standardise:
            return vectors
        return (vectors - weights["input_mean"][:, None]) * weights["input_factor"][:, None]

    def project(
        self, weights: Weights, vectors: Float[Array, "layer item width"]
    ) -> Float[Array, "item unit"]:
        """The linear part: λ·Σ softmax(a)ₗ·hₗ, times the first kernel."""
        inputs = vectors[0]
        if self.mixed_layers > 1:
            shares = weights["mix_scale"] * jax.nn.softmax(weights["mix_logits"])
            inputs = jnp.einsum("l,liw->iw", shares, vectors)
        # A CPU repacks the right operand at every step, so that should be the smaller one.
        product = jax.lax.dot_general(weights["kernel0"], inputs, (((1,), (1,)), ((), ())))
        if len(inputs) < len(product):
            product = jax.lax.optimization_barrier(product)  # or XLA would swap them back
        return product.T

    def logits(
        self,
        weights: Weights,
        projected: Float[Array, "item unit"],
        classes: Int[Array, ""],
        kept_units: Sequence[Bool[Array, "item _"]] = (),
    ) -> Float[Array, "item slot"]:
        """The rest of the network. `kept_units` has a dropout mask per hidden layer, or none."""
        activation = _ACTIVATIONS[self.activation]
        x = projected + weights["bias0"]
        for index in range(1, len(self.hidden) + 1):
            scale = kept_units[index - 1] / (1 - self.dropout) if kept_units else 1.0
            x = activation(x * scale) if self.dropout_before_activation else activation(x) * scale
            x = jnp.einsum("ih,uh->iu", x, weights[f"kernel{index}"]) + weights[f"bias{index}"]
        return jnp.where(jnp.arange(self.class_slots) < classes, x, -jnp.inf)


def class_slots(classes: int) -> int:
    """A lone output is padded too: jax 0.10.2 can miscompile vmapped matrix-vector products."""
    return max(_FEWEST_CLASS_SLOTS, next_power_of_two(classes))


def input_factors(mean: Any, variance: Any) -> Any:
    """One over each dimension's deviation, for NumPy or JAX arrays of shape (..., width).

    It is zero where training shows nothing but float32 rounding, which must not be magnified.
    """
    xp = mean.__array_namespace__()
    size = xp.maximum(abs(mean), 2 * xp.median(abs(mean), axis=-1, keepdims=True))
    deviation = xp.sqrt(xp.maximum(variance, 0))
    varies = deviation > np.finfo(np.float32).eps * size
    return varies / xp.where(varies, deviation, 1)


def input_scaling(
    read: Callable[[Any], tuple[Float[Array, "layer item width"], Float[Array, "item"]]],
    size: Any,
    block: int,
    fixed_blocks: int | None,
) -> Weights:
    """Each layer's mean and factor. `read` gives a block's vectors and shares, from a place on."""

    def refine(_: Any, estimate: tuple[Array, Array]) -> tuple[Array, Array]:
        origin = estimate[0]

        def add_block(sums: tuple[Any, Array, Array]) -> tuple[Any, Array, Array]:
            done, shift, squares = sums
            vectors, shares = read(done)
            offsets = vectors - origin[:, None]
            weighted = offsets * shares[:, None]
            return done + block, shift + weighted.sum(1), squares + (weighted * offsets).sum(1)

        sums = (0, jnp.zeros_like(origin), jnp.zeros_like(origin))
        _, shift, squares = repeat(add_block, sums, lambda sums: sums[0] < size, fixed_blocks)
        return origin + shift, squares - shift**2

    # Sums go around one vector, then around the mean, so that a large mean costs no precision.
    first = read(0)[0][:, 0]
    mean, variance = jax.lax.fori_loop(0, 2, refine, (first, jnp.zeros_like(first)))
    return {"input_mean": mean, "input_factor": input_factors(mean, variance)}


def gather(
    table: Float[Array, "row width"], starts: Int[Array, "layer"], rows: Int[Array, "item"]
) -> Float[Array, "layer item width"]:
    """A job's vectors, from the table that all jobs share. Its matrices begin at `starts`."""
    return table.at[starts[:, None] + rows].get(
        mode="promise_in_bounds", wrap_negative_indices=False
    )


def cross_entropy(
    logits: Float[Array, "item slot"], labels: Int[Array, "item"]
) -> Float[Array, "item"]:
    is_label = labels[:, None] == jnp.arange(logits.shape[-1])
    return -jnp.where(is_label, jax.nn.log_softmax(logits), 0).sum(-1)


def mix_shares(weights: dict[str, np.ndarray]) -> Float[np.ndarray, "layer"]:
    """Each layer's share in a trained mix."""
    logits = weights.get("mix_logits", np.zeros(1)).astype(np.float64)
    return np.exp(logits - np.logaddexp.reduce(logits))
