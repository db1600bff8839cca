"""A trained probe as users get it from `load_probe`."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from jaxprobe.errors import JaxprobeError
from jaxprobe.probes.arrays import as_floats, like, on_host, projected, widened
from jaxprobe.probes.erasing import Eraser
from jaxprobe.probes.heads import Head
from jaxprobe.probes.job import Job, TrainedProbe, in_units


@dataclasses.dataclass(frozen=True, eq=False)
class Probe:
    """A trained probe, to apply to new vectors or to take directions from.

    Attributes:
        weights: `kernel0`, `bias0` and so on for each layer; a kernel is (outputs, inputs). A
            standardised probe first computes `(x - input_mean) * input_factor`. One for numbers
            ends with `y * target_deviation + target_mean`.
        classes: The labels, in the order of the outputs.

    Example:
        >>> probe = jaxprobe.load_probe("runs/mine", layer=6, head="ridge")
        >>> labels = probe.predict(vectors)
        >>> direction_of = dict(zip(probe.classes, probe.directions))
    """

    weights: dict[str, np.ndarray]
    classes: np.ndarray
    _head: Head

    def predict(self, vectors: Any) -> np.ndarray:
        """Applies the probe.

        Args:
            vectors: As the encoder gives them: (items, width), or for a mix (layers, items, width).
                They may be NumPy's, JAX's or PyTorch's.

        Returns:
            A label or a number for each item. A structural probe gives (items, rank) points, whose
            squared distances are the predicted distances in the tree.
        """
        head = self._head
        weights, inputs = jax.device_put((self.weights, self._checked(vectors)))
        with jax.default_matmul_precision("highest"):
            projected = head.project(weights, head.standardised(weights, inputs))
            if head.objective == "distances":
                return np.asarray(projected)
            logits = np.asarray(head.logits(weights, projected, jax.device_put(head.class_slots)))
        if head.objective == "numbers":
            return in_units(self.weights, logits[:, 0])
        return self.classes[logits.argmax(1)]

    @property
    def directions(self) -> Float[np.ndarray, "class width"]:
        """For each output of a linear or ridge probe, its gradient in the encoder's own space.

        So the outputs are `vectors @ directions.T`, plus a constant for each. Rows follow
        `classes`. A probe for numbers has one row, and a structural probe as many as its rank.
        """
        return self._gradients

    def directions_like(self, vectors: Any) -> Any:
        """`directions`, in the library, number format and device of `vectors`."""
        return like(self.directions, as_floats(vectors))

    def outputs(self, vectors: Any) -> Any:
        """A linear or ridge probe's score for each class, or its number, before any choice.

        `vectors` are (..., width), in NumPy, JAX or PyTorch. The result is (..., outputs), in the
        same library and in at least float32. Gradients pass through it.
        """
        weights, gradients, wide = self.weights, self._gradients, widened(as_floats(vectors))
        if (shape := tuple(wide.shape))[-1:] != (width := self._head.width,):
            raise JaxprobeError(f"This probe takes the shape (..., {width}), not {shape}.")
        centre = weights.get("input_mean", np.zeros(width)).reshape(-1)
        bias = weights.get("bias0", np.zeros(len(gradients)))
        if self._head.objective == "numbers":
            bias = in_units(weights, bias)
        return projected(wide, centre, gradients.T) + like(bias, wide)

    @property
    def _gradients(self) -> Float[np.ndarray, "class width"]:
        if self._head.hidden:
            raise JaxprobeError(
                "An MLP has no one direction for a class. Run with --heads=linear or "
                "--heads=ridge, and load that probe."
            )
        if self._head.mixed_layers > 1:
            raise JaxprobeError(
                "A scalar mix has no direction in any one layer. Load a single layer's probe."
            )
        weights = self.weights
        return (
            weights["kernel0"] * weights.get("input_factor", 1) * weights.get("target_deviation", 1)
        )

    def _checked(self, vectors: Any) -> Float[np.ndarray, "layer item width"]:
        head, array = self._head, on_host(vectors)
        stacked = array[None] if array.ndim == 2 else array
        if stacked.ndim != 3 or stacked.shape[::2] != (head.mixed_layers, head.width):
            layers = f"{head.mixed_layers}, " if head.mixed_layers > 1 else ""
            raise JaxprobeError(
                f"This probe takes the shape ({layers}sentences, {head.width}), not {array.shape}."
            )
        if not np.isfinite(array).all():
            raise JaxprobeError("The vectors have NaN or infinite values.")
        return stacked


@dataclasses.dataclass(frozen=True, eq=False)
class ErasingProbe(Probe):
    """A probe of `leace` or `erase`. It takes the encoder's own vectors, and erases them first.

    Attributes:
        eraser: A function from (..., width) vectors to the same vectors without the concept. It
            has shrinkage, so it also suits the states inside a model.
        exact_eraser: The one without shrinkage, behind which the probe was trained.
    """

    eraser: Eraser
    exact_eraser: Eraser

    def predict(self, vectors: Any) -> np.ndarray:
        return super().predict(self.exact_eraser(on_host(vectors)))

    def outputs(self, vectors: Any) -> Any:
        return super().outputs(self.exact_eraser(widened(as_floats(vectors))))

    @property
    def directions(self) -> np.ndarray:
        erased, (_, into, back) = self._gradients, self.exact_eraser
        return (erased - erased @ back @ into.T).astype(np.float32)


def network_of(job: Job) -> dict[str, Any]:
    """What `restore` needs to know of a job, as JSON values."""
    return dataclasses.asdict(Head.of(job))


def restore(trained: TrainedProbe, network: dict[str, Any], classes: np.ndarray) -> Probe:
    """The probe without the spare outputs that it was trained with."""
    head = dataclasses.replace(Head(**network), hidden=tuple(network["hidden"]))
    outputs = {"classes": len(classes), "numbers": 1, "distances": head.class_slots}[head.objective]
    last = (f"kernel{len(head.hidden)}", f"bias{len(head.hidden)}")
    weights = {
        name: array[:outputs] if name in last else array for name, array in trained.weights.items()
    }
    return Probe(weights, classes, dataclasses.replace(head, class_slots=outputs))


def with_erasers(probe: Probe, arrays: Mapping[str, np.ndarray]) -> ErasingProbe:
    """From `ErasedVectors.as_arrays`. Some stored files have only the exact eraser."""
    exact = Eraser.from_arrays(arrays)
    shrunk = exact._replace(into=arrays.get("shrunk_into", exact.into))
    return ErasingProbe(**vars(probe), eraser=shrunk, exact_eraser=exact)
