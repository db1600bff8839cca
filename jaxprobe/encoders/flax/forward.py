"""The forward pass in Flax: packed batches go through the blocks, and are read and edited.

Each block is a call of its own, so blocks of a kind share one compiled program, whatever is read or
edited between them. Nothing here waits for a device, unless the weights are streamed.
"""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxprobe.encoders.base import EncodedBatch, Layer, Pooling, Readout, Site
from jaxprobe.encoders.edits import STREAM, Edit, Edits, Variant, edited
from jaxprobe.encoders.flax.pooling import pool
from jaxprobe.encoders.tokens.packing import PackedBatch
from jaxprobe.system.devices import jit_by_platform, shard
from jaxprobe.system.memory import release_memory


class Part(NamedTuple):
    """A module of the model, with its weights on the devices."""

    platform: str
    precision: str
    structure: Any
    weights: list[jax.Array]

    @property
    def module(self) -> Any:
        return jax.tree.unflatten(self.structure, self.weights)

    def __call__(self, *inputs: Any, sites: tuple[Site, ...] = ()) -> Any:
        run = apply_module(self.platform)
        return run(self.precision, self.structure, sites, self.weights, *inputs)


@jit_by_platform(static_argnums=(0, 1, 2))
def apply_module(
    precision: str, structure: Any, sites: tuple[Site, ...], weights: list[jax.Array], *inputs: Any
) -> Any:
    """Of a block's sites, only those that are named are kept."""
    with jax.default_matmul_precision(precision):
        output = jax.tree.unflatten(structure, weights)(*inputs)
    if not sites:
        return output
    flat = {site: getattr(output, site) for site in sites}
    return {site: x.reshape(len(inputs[0]), -1, x.shape[-1]) for site, x in flat.items()}


@jax.jit
def apply_edit(*arrays: Any) -> jax.Array:
    with jax.default_matmul_precision("highest"):
        return edited(*arrays)


@dataclasses.dataclass
class Pass:
    """A batch on its way through the blocks."""

    batch: PackedBatch
    segments: jax.Array
    first: jax.Array
    stop: jax.Array
    # At the latest layer.
    sites: dict[Site, jax.Array]
    groups: jax.Array | None = None
    # These are replaced and never changed, since the variants of a pass share them.
    totals: dict[Site, jax.Array] = dataclasses.field(default_factory=dict)
    unpooled: dict[tuple[Layer, Site], jax.Array] = dataclasses.field(default_factory=dict)
    pooled: dict[Readout, jax.Array] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass
class Forward:
    """What is read and edited, for any number of batches."""

    # Gives a `Part` by name: `blocks.N` or `final_norm`.
    part: Callable[[str], Any]
    mesh: jax.sharding.Mesh
    depth: int
    has_final_norm: bool
    reads: Sequence[Readout]
    edits: Edits | None
    streams: bool
    # Whether every layer's states can be kept until the last, and then pooled in one call.
    pools_once: bool

    def __post_init__(self) -> None:
        self._poolings: dict[tuple[Layer, Site], list[Pooling]] = collections.defaultdict(list)
        for layer, pooling, site in dict.fromkeys(self.reads):
            self._poolings[layer, site].append(pooling)
        self._averaged = [site for layer, site in self._poolings if layer == "mean"]
        self._sites = tuple(sorted({STREAM, *(read.site for read in self.reads)} - {"residual"}))
        self.deepest = max(self.depth if layer == "mean" else layer for layer, *_ in self.reads)

    def __call__(self, trunk: list[Pass]) -> Iterator[tuple[int, EncodedBatch]]:
        """From layer 0. A variant leaves the unedited trunk at its first edit."""
        variants = self.edits.variants if self.edits else [()]
        if self.edits:
            for own in trunk:
                groups = self.edits.groups(own.batch.segments, own.batch.positions)
                own.groups = shard(groups, self.mesh)
        last_fork = max(self.deepest - 1, 0)
        forks = [min([last_fork, *(edit.layer for edit in variant)]) for variant in variants]
        for layer in range(max(forks) + 1):
            if layer:
                self._read(trunk, layer - 1)
                self._run_block(trunk, layer)
            for number in (number for number, fork in enumerate(forks) if fork == layer):
                branch = [dataclasses.replace(own) for own in trunk]
                self._finish(branch, layer, variants[number])
                for own in branch:
                    yield number, EncodedBatch(own.batch.items, own.pooled, own.batch.slots)

    def _finish(self, passes: list[Pass], start: int, variant: Variant) -> None:
        # Scoring reads single tokens, so the last feed-forward can leave the others out.
        narrows = self.edits is not None and all(edit.layer < self.deepest for edit in variant)
        narrows &= self.deepest > 0 and all(
            read.pooling == "first" and read.layer != "mean" for read in self.reads
        )
        narrows &= all(own.first.size < own.segments.size for own in passes)
        for layer in range(start, self.deepest + 1):
            is_narrow = narrows and layer == self.deepest
            if layer > start:
                self._run_block(passes, layer, is_narrow)
            self._edit(passes, [edit for edit in variant if edit.layer == layer])
            self._read(passes, layer, is_narrow)
        for own in passes:
            own.unpooled = own.unpooled | {
                ("mean", site): total / self.depth for site, total in own.totals.items()
            }
            self._pool(own)

    def _run_block(self, passes: list[Pass], layer: int, is_narrow: bool = False) -> None:
        block = self.part(f"blocks.{layer - 1}")
        for own in passes:
            at = own.first if is_narrow else None
            own.sites = block(own.sites[STREAM], own.segments, at, sites=self._sites)
            if self.streams:  # or work would queue up, and hold on to the blocks before this one
                jax.block_until_ready(own.sites)
        if self.streams:
            release_memory()

    def _edit(self, passes: list[Pass], edits: Variant) -> None:
        for edit, own in itertools.product(edits, passes):
            assert self.edits is not None and own.groups is not None
            states = own.sites[STREAM]
            if isinstance(edit, Edit):
                offsets, *shared = self.edits.arrays(edit, own.batch.segments)
                states = apply_edit(states, own.groups, shard(offsets, self.mesh), *shared)
            else:
                states = jnp.where(own.groups[..., None] >= 0, edit.apply(states), states)
            own.sites = own.sites | {STREAM: shard(states, self.mesh)}

    def _read(self, passes: list[Pass], layer: int, is_narrow: bool = False) -> None:
        wanted = [site for own_layer, site in self._poolings if own_layer == layer]
        averaged = self._averaged if layer else []
        is_normed = layer == self.depth and self.has_final_norm and "residual" in wanted + averaged
        final_norm = self.part("final_norm") if is_normed else None
        for own in passes:
            stream = own.sites[STREAM]
            sites = own.sites | {"residual": final_norm(stream) if final_norm else stream}
            own.totals = {
                site: own.totals[site] + sites[site] if own.totals else sites[site]
                for site in averaged
            }
            if is_narrow:
                own.pooled = own.pooled | {Readout(layer, "first", s): sites[s] for s in wanted}
            else:
                own.unpooled = own.unpooled | {(layer, site): sites[site] for site in wanted}
            if not self.pools_once:
                self._pool(own)

    def _pool(self, own: Pass) -> None:
        if not own.unpooled:
            return
        poolings = tuple(tuple(self._poolings[place]) for place in own.unpooled)
        vectors = pool(list(own.unpooled.values()), own.first, own.stop, poolings)
        reads = [
            Readout(layer, way, site)
            for layer, site in own.unpooled
            for way in self._poolings[layer, site]
        ]
        own.pooled, own.unpooled = own.pooled | dict(zip(reads, vectors, strict=True)), {}
