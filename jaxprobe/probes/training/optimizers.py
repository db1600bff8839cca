"""Adam, RMSprop and SGD, each with PyTorch's default constants.

An update is bound by memory and by division, so all that depends only on the step is worked out
beforehand, and each weight is divided once.
"""

import math

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxprobe.probes.heads import Weights

# Running means of the gradient, `mu`, and of its square, `nu`.
Moments = dict[str, Weights]

_DECAYS: dict[str, dict[str, float]] = {
    "adam": {"mu": 0.9, "nu": 0.999},
    "rmsprop": {"nu": 0.99},
    "sgd": {},
}
_EPSILON = 1e-8


def first_moments(optimizer: str, weights: Weights) -> Moments:
    zeros = {name: jnp.zeros_like(array) for name, array in weights.items()}
    return dict.fromkeys(_DECAYS[optimizer], zeros)


def schedule(
    optimizer: str, rate: Float[Array, ""], counts: Int[Array, "step"]
) -> tuple[Float[Array, "step"], Float[Array, "step"]]:
    """The rate and epsilon of steps that are counted from 1, with Adam's corrections folded in."""
    first = second = jnp.ones(len(counts), jnp.float32)
    if optimizer == "adam":
        first, second = (-jnp.expm1(counts * math.log(d)) for d in _DECAYS["adam"].values())
    return rate * jnp.sqrt(second) / first, _EPSILON * jnp.sqrt(second)


def update(
    optimizer: str,
    weights: Weights,
    moments: Moments,
    gradients: Weights,
    rate: Float[Array, ""],
    epsilon: Float[Array, ""],
) -> tuple[Weights, Moments]:
    decays = _DECAYS[optimizer]
    stepped, moved = {}, {kind: dict[str, Array]() for kind in decays}
    for name, gradient in gradients.items():
        for kind, decay in decays.items():
            latest = gradient if kind == "mu" else gradient * gradient
            moved[kind][name] = decay * moments[kind][name] + (1 - decay) * latest
        change = rate * (moved["mu"][name] if "mu" in moved else gradient)
        if "nu" in moved:
            change /= jnp.sqrt(moved["nu"][name]) + epsilon
        stepped[name] = weights[name] - change
    return stepped, moved
