"""Token states to the vectors of sentences and words, on the device."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxprobe.encoders.base import Pooling

States = Float[Array, "row token width"]
Places = Int[Array, "row slot"]
Pooled = Float[Array, "row slot width"]


@functools.partial(jax.jit, static_argnames="poolings")
def pool(
    layers: list[States], first: Places, stop: Places, poolings: tuple[tuple[Pooling, ...], ...]
) -> list[Pooled]:
    """Each layer in each of its ways."""
    pairs = zip(layers, poolings, strict=True)
    return [_pool(states, first, stop, way) for states, ways in pairs for way in ways]


def _pool(states: States, first: Places, stop: Places, pooling: Pooling) -> Pooled:
    """Pools each slot's tokens, from `first` up to `stop`. Slots may overlap.

    `weighted` gives token i of n the weight i / (1 + ... + n), as in SGPT (Muennighoff 2022).
    """
    if pooling in ("first", "last"):
        return _take(states, first if pooling == "first" else stop - 1)
    if pooling == "max":
        return _maxima(states, first, stop)
    ranks = jnp.arange(states.shape[1]) - first[..., None] + 1
    count = (stop - first)[..., None].astype(states.dtype)
    weights = jnp.where((ranks > 0) & (ranks <= count), ranks if pooling == "weighted" else 1, 0)
    # A matmul, because a GPU's scatter-add sums in a different order each time.
    sums = jnp.einsum("rst,rtw->rsw", weights.astype(states.dtype), states, precision="highest")
    return sums / (count * (count + 1) / 2 if pooling == "weighted" else count)


def _take(states: States, places: Places) -> Pooled:
    return jnp.take_along_axis(states, places[..., None], axis=1, mode="clip")


def _maxima(states: States, first: Places, stop: Places) -> Pooled:
    """Any stretch is covered by two of a length that is a power of two, and those double."""

    def double(step: Array, carry: tuple[States, Pooled]) -> tuple[States, Pooled]:
        stretches, best = carry
        size = 2 << step
        stretches = jnp.maximum(stretches, jnp.roll(stretches, -size // 2, axis=1))
        covering = jnp.maximum(_take(stretches, first), _take(stretches, stop - size))
        return stretches, jnp.where((stop - first >= size)[..., None], covering, best)

    steps = states.shape[1].bit_length() - 1
    return jax.lax.fori_loop(0, steps, double, (states, _take(states, first)))[1]
