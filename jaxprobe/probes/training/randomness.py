"""A job's random draws. Each depends on its key, epoch and step, and on nothing else."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, PRNGKeyArray, UInt32

from jaxprobe.probes.heads import Head

_WEIGHTS, _ORDER, _DROPOUT = range(3)
_SHUFFLE_ROUNDS, _FUSED_ROUNDS = 48, 4


def _stream(job_key: UInt32[Array, "2"], *path: int | Array) -> PRNGKeyArray:
    key = jax.random.wrap_key_data(job_key, impl="threefry2x32")
    parts = jnp.array(path)
    # A loop, because each use of the generator in a program takes long to compile.
    return jax.lax.fori_loop(0, len(path), lambda n, key: jax.random.fold_in(key, parts[n]), key)


def weights_key(job_key: UInt32[Array, "2"]) -> PRNGKeyArray:
    return _stream(job_key, _WEIGHTS)


def shuffled(
    job_key: UInt32[Array, "2"],
    epoch: Int[Array, ""],
    places: Int[Array, "*place"],
    count: Int[Array, ""],
) -> Int[Array, "*place"]:
    """The items at `places` in this epoch's permutation of range(count).

    jax.random.permutation needs `count` at compile time, and sorts all items. The swap-or-not
    shuffle needs neither: each round pairs x with pivot - x, and a hash decides if they swap.
    """
    pivots, salts = jax.random.bits(
        _stream(job_key, _ORDER, epoch), (2, _SHUFFLE_ROUNDS), jnp.uint32
    )
    size = count.astype(jnp.uint32)

    def swap_round(items: Array, draw: tuple[Array, Array]) -> tuple[Array, None]:
        pivot, salt = draw
        partners = jnp.where(pivot >= items, pivot - items, pivot + size - items)
        swap = _scramble(jnp.maximum(items, partners) ^ salt) >> 31
        return jnp.where(swap, partners, items), None

    draws = (pivots % size, salts)
    items, _ = jax.lax.scan(swap_round, places.astype(jnp.uint32), draws, unroll=_FUSED_ROUNDS)
    return items.astype(jnp.int32)


def _scramble(x: UInt32[Array, "*shape"]) -> UInt32[Array, "*shape"]:
    """Makes the top bit depend on all the others. The constants are MurmurHash3's."""
    x = (x ^ (x >> 16)) * jnp.uint32(0x85EBCA6B)
    return (x ^ (x >> 13)) * jnp.uint32(0xC2B2AE35)


def _bits(key: PRNGKeyArray, count: int) -> UInt32[Array, "count"]:
    """`jax.random.bits`, which is Threefry, in straight-line code that fuses into one kernel."""
    first, second = jax.random.key_data(key)
    keys = (first, second, first ^ second ^ jnp.uint32(0x1BD11BDA))
    x, y = jnp.full(count, first), jnp.arange(count, dtype=jnp.uint32) + second
    for group in range(1, 6):
        for bits in (13, 15, 26, 6) if group % 2 else (17, 29, 16, 24):
            x += y
            y = x ^ ((y << bits) | (y >> (32 - bits)))
        x, y = x + keys[group % 3], y + (keys[(group + 1) % 3] + group)
    return x ^ y


def dropout_bits(
    head: Head,
    job_key: UInt32[Array, "2"],
    epoch: Int[Array, ""],
    step: Int[Array, ""],
    batch_size: int,
) -> list[UInt32[Array, "item pair"]]:
    """One step's, for each hidden layer. Drawing is dear, so each 32 bits serve two units."""
    drawn = []
    for index, units in enumerate(head.hidden if head.dropout else ()):
        key = _stream(job_key, _DROPOUT, epoch, step, index)
        drawn.append(_bits(key, batch_size * -(-units // 2)).reshape(batch_size, -1))
    return drawn


def kept_units(head: Head, bits: list[UInt32[Array, "item pair"]]) -> list[Bool[Array, "item _"]]:
    """The masks. In one kernel with the drawing, a CPU would draw twice and without vectors."""
    return [
        jnp.concatenate([own >> 16, own & 0xFFFF], -1)[:, :units] >= round(head.dropout * 2**16)
        for own, units in zip(bits, head.hidden, strict=False)
    ]
