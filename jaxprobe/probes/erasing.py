"""LEACE (Belrose et al. 2023): erasing all that a linear probe could find of a label.

r(x) = x − W⁺ P W (x − μ), where W whitens the vectors and P projects onto the span of W·Σxz. It
is the smallest change that leaves the vectors uncorrelated with the label, so that every class
has the same mean. It is fitted on training rows alone.

Whitening magnifies the directions in which those rows hardly vary, and other vectors, such as a
model's own states, may vary there a great deal. So an eraser for them whitens a shrunk covariance.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Float32, Float64

from jaxprobe.errors import JaxprobeError
from jaxprobe.probes.arrays import as_floats, like, projected, widened
from jaxprobe.probes.ridge import Moments, moments_of
from jaxprobe.system.devices import default_device, precisely
from jaxprobe.system.hashing import digest
from jaxprobe.tasks.task import Split
from jaxprobe.vectors.matrices import Rows, Vectors

# Directions with a smaller share of the largest variance hold only float32 rounding.
_NEGLIGIBLE_VARIANCE = 1e-10
_NEGLIGIBLE_CORRELATION = 1e-6
_LEAST_SHRINKAGE = 0.01


class Eraser(NamedTuple):
    """A fitted LEACE eraser: a function from vectors to vectors without the concept.

    It subtracts `(vectors - mean) @ into @ back.T`, in NumPy, JAX or PyTorch.

    Example:
        >>> clean = eraser(vectors)
        >>> np.savez("eraser.npz", **eraser.as_arrays())
        >>> eraser = Eraser.from_arrays(np.load("eraser.npz"))
    """

    mean: Float64[np.ndarray, "width"]
    # Without shrinkage: W·U and W⁺·U, for an orthonormal basis U of the span.
    into: Float64[np.ndarray, "width rank"]
    back: Float64[np.ndarray, "width rank"]

    def __call__(self, vectors: Any) -> Any:
        """Erases the concept from `vectors`, of shape (..., width).

        Returns a new array of their library, shape, number format and device. Gradients pass.
        """
        floats = as_floats(vectors)
        if (shape := tuple(floats.shape))[-1:] != self.mean.shape:
            raise JaxprobeError(
                f"This eraser takes the shape (..., {len(self.mean)}), not {shape}."
            )
        wide = widened(floats)
        return like(wide - projected(wide, self.mean, self.into, self.back.T), floats)

    @property
    def matrix(self) -> Float64[np.ndarray, "width width"]:
        """The projection P, such that the eraser gives `vectors @ P.T + bias`."""
        return np.eye(len(self.mean)) - self.back @ self.into.T

    @property
    def bias(self) -> Float64[np.ndarray, "width"]:
        """What keeps the training rows' mean where it was."""
        return self.back @ (self.mean @ self.into)

    def as_arrays(self) -> dict[str, np.ndarray]:
        """All of it, by name, for `np.savez`."""
        return self._asdict()

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> "Eraser":
        """The eraser whose `as_arrays` these are."""
        return cls._make(np.asarray(arrays[name]) for name in cls._fields)


@jax.jit
def erased_directions(
    moments: Moments,
) -> tuple[Float[Array, "width slot"], Float[Array, "width slot"], Float[Array, "slot"]]:
    """An eraser's `into` and `back`, and how strongly each column goes with the label."""
    variances, axes = jnp.linalg.eigh(moments.covariance)
    kept = variances > _NEGLIGIBLE_VARIANCE * jnp.maximum(variances[-1], jnp.mean(moments.mean**2))
    deviations = jnp.sqrt(jnp.where(kept, variances, 1))
    whiten, colour = axes * kept / deviations, axes * kept * deviations
    basis, strengths, _ = jnp.linalg.svd(whiten.T @ moments.cross_covariance, full_matrices=False)
    return whiten @ basis, colour @ basis, strengths


def shrunk(exact: Eraser, covariance: Float64[np.ndarray, "width width"], count: int) -> Eraser:
    """It removes the same span, so the `count` training rows still lose all that they did.

    The covariance moves towards its mean variance, the further the fewer the rows are (Bodnar,
    Gupta & Parolya 2014), and always a little.
    """
    if not exact.back.size:
        return exact
    sphere = np.eye(len(covariance)) * covariance.diagonal().mean()
    noise, spread = np.trace(covariance) ** 2 / count, np.square(covariance - sphere).sum()
    share = max(noise / max(spread, noise), _LEAST_SHRINKAGE)
    into = np.linalg.solve((1 - share) * covariance + share * sphere, exact.back)
    return exact._replace(into=into @ np.linalg.inv(exact.back.T @ into))


class ErasedVectors(Vectors):
    """`original`, less the labels of `train`: class numbers below `classes`, or floats."""

    def __init__(self, original: Vectors, train: Split, classes: int) -> None:
        self._original, self.parts = original, [original]
        self._train = train
        self._classes = classes
        self._erasers: tuple[Eraser, Eraser] | None = None
        self.count, self.width = original.count, original.width

    def eraser(self) -> Eraser:
        """The exact eraser, which gives its rows."""
        return self._fit()[1]

    def as_arrays(self) -> dict[str, np.ndarray]:
        for_models, exact = self._fit()
        return exact.as_arrays() | {"shrunk_into": for_models.into}

    def _fit(self) -> tuple[Eraser, Eraser]:
        if self._erasers is None:
            train, device = self._train, default_device()
            # Whitening needs float64, which a TPU lacks.
            read: Callable[[Rows], Any] = self._original.take
            if device.platform == "tpu":
                device, read = jax.local_devices(backend="cpu")[0], self._original.read
            with precisely(device):
                are_numbers = train.labels.dtype.kind == "f"
                moments = moments_of(read, train, self._classes, are_numbers)
                into, back, strengths = jax.device_get(erased_directions(moments))
            kept = strengths > _NEGLIGIBLE_CORRELATION
            exact = Eraser(moments.mean, into[:, kept], back[:, kept])
            self._erasers = shrunk(exact, moments.covariance, len(train)), exact
        return self._erasers

    @functools.cached_property
    def _fitted_on(self) -> str:
        train = self._train
        return digest("leace", self._original.fingerprint(train.rows), train.labels, train.weights)

    def fingerprint(self, rows: Rows) -> str:
        return digest(self._fitted_on, self._original.fingerprint(rows))

    def rows_of_parts(self, rows: Rows) -> Rows:
        return np.concatenate([rows, self._train.rows])

    def take(self, rows: Rows) -> Float32[Array, "row width"]:
        eraser, vectors = self.eraser(), self._original.take(rows)
        with precisely():
            return _erased(eraser, vectors)


@jax.jit
def _erased(eraser: Eraser, vectors: Float32[Array, "row width"]) -> Float32[Array, "row width"]:
    return (vectors - (vectors - eraser.mean) @ eraser.into @ eraser.back.T).astype(jnp.float32)
