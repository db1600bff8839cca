"""Rows of vectors on the devices, which the encoder writes and the trainer reads."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float32, Int

from jaxprobe.system import devices
from jaxprobe.vectors.matrices import HostVectors, Rows, Vectors, blocks

# In place of a row to write to.
NOWHERE = -1
_FEWEST_ROWS = 16384
# A system may refuse to reserve twice the size of a larger table.
_LARGEST_DOUBLED_BYTES = 2**33
_SIZES_PER_DOUBLING = 16


class Table:
    """CPU devices all use one array in the host's memory. An accelerator has its own."""

    def __init__(self, rows: int, width: int, mesh: jax.sharding.Mesh) -> None:
        self.mesh, self.width = mesh, width
        self.first_device: jax.Device = mesh.devices[0]
        self.is_shared = devices.shares_host_memory(self.first_device)
        # Programs are compiled for a table's size, so sizes are rounded up. On a CPU, rows that are
        # never written take no memory.
        step = devices.next_power_of_two(rows := max(rows, _FEWEST_ROWS))
        if not self.is_shared or 4 * step * width >= _LARGEST_DOUBLED_BYTES:
            step //= 2 * _SIZES_PER_DOUBLING
        self.shape = (rows + -rows % step, width)
        self._array: Array | None = None
        if self.is_shared:
            self._on_host = devices.shareable_empty(self.shape, np.float32)

    @property
    def on_devices(self) -> Float32[Array, "row width"]:
        """Valid until the next write."""
        if self._array is None:
            everywhere = jax.NamedSharding(self.mesh, jax.P())
            if self.is_shared:
                self._array = jax.device_put(self._on_host, everywhere)
            else:
                self._array = jnp.zeros(self.shape, jnp.float32, device=everywhere)
        return self._array

    def take(self, rows: Rows) -> Float32[Array, "row width"]:
        """On the first device."""
        if self.is_shared:
            return jax.device_put(self._on_host[rows], self.first_device)
        return _take(self.on_devices.addressable_data(0), rows.astype(np.int32))

    def fetch(self, rows: Rows) -> Float32[np.ndarray, "row width"]:
        """To the host."""
        if self.is_shared:
            return self._on_host[rows]
        out = np.empty((len(rows), self.width), np.float32)
        for place, block in blocks(rows):
            out[place] = np.asarray(self.take(block))[: place.stop - place.start]
        return out

    def write(self, rows: Rows, vectors: Float32[np.ndarray, "row width"]) -> None:
        """From the host."""
        if self.is_shared:
            self._on_host[rows], self._array = vectors, None
            return
        for place, block in blocks(np.arange(len(rows))):
            self.write_on_device([_padded(rows[place], len(block))], [vectors[block]])

    def write_on_device(
        self, rows: Sequence[Rows], arrays: Sequence[Float32[Array | np.ndarray, "*slot width"]]
    ) -> Bool[Array, ""]:
        """For an accelerator. Each slot has a row, or NOWHERE. Returns whether all is finite."""
        targets = np.where(np.equal(rows, NOWHERE), self.shape[0], rows).astype(np.int32)
        there = jax.device_put(list(arrays), self.on_devices.sharding)
        self._array, is_finite = _write(self.on_devices, targets, there)
        return is_finite

    def copy(self, start: int, matrix: Vectors, rows: Rows) -> None:
        """Writes some rows of a matrix that begins at `start` in the table."""
        with jax.default_device(self.first_device):
            for place, block in blocks(rows):
                if self.is_shared or isinstance(matrix, HostVectors):
                    self.write(start + rows[place], matrix.read(rows[place]))
                else:
                    targets = _padded(start + rows[place], len(block))
                    self.write_on_device([targets], [matrix.take(block)])


def _padded(rows: Rows, length: int) -> Rows:
    return np.pad(rows, (0, length - len(rows)), constant_values=NOWHERE)


@jax.jit
def _take(table: Float32[Array, "all width"], rows: Int[Array, "row"]) -> Array:
    return table[rows]


@functools.partial(jax.jit, donate_argnames="table")
def _write(
    table: Float32[Array, "all width"], targets: Int[Array, "array slot"], arrays: list[Array]
) -> tuple[Array, Array]:
    vectors = jnp.stack(arrays).reshape(*targets.shape, -1)
    is_finite = jnp.isfinite(vectors).all(where=targets[..., None] < len(table))
    return table.at[targets].set(vectors, mode="drop"), is_finite
