"""A trained probe as users get it from `load_probe`."""

import dataclasses
from typing import Any

import jax
import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from jaxprobe.errors import JaxprobeError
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

    def predict(self, vectors: ArrayLike) -> np.ndarray:
        """Applies the probe.

        Args:
            vectors: As the encoder gives them: (items, width), or for a mix (layers, items, width).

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

    def _checked(self, vectors: ArrayLike) -> Float[np.ndarray, "layer item width"]:
        head, array = self._head, np.asarray(vectors, np.float32)
        stacked = array[None] if array.ndim == 2 else array
        if stacked.ndim != 3 or stacked.shape[::2] != (head.mixed_layers, head.width):
            layers = f"{head.mixed_layers}, " if head.mixed_layers > 1 else ""
            raise JaxprobeError(
                f"This probe takes the shape ({layers}sentences, {head.width}), not {array.shape}."
            )
        if not np.isfinite(array).all():
            raise JaxprobeError("The vectors have NaN or infinite values.")
        return stacked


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
