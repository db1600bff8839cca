"""What stored vectors and Python functions share: a vector per sentence, and no tokens."""

from collections.abc import Mapping, Sequence

import numpy as np

from jaxprobe.encoders.base import Encoder, Layer, Readout
from jaxprobe.errors import JaxprobeError

Layers = Mapping[Layer, np.ndarray]


class PooledEncoder(Encoder):
    """Gives the same vectors whatever the pooling. It may have only some of its layers."""

    arithmetic = "given"

    def __init__(self, origin: str, layers: Layers) -> None:
        self._origin = origin
        self._widths = {layer: array.shape[1] for layer, array in layers.items()}
        self._numbers = sorted(layer for layer in layers if layer != "mean")
        if not self._numbers:
            raise JaxprobeError(f"{origin} has no numbered layer.")
        self.depth = self._numbers[-1]

    def width(self, readout: Readout) -> int:
        widths = {self._widths[layer] for layer in self._sources(readout.layer)}
        if len(widths) > 1:
            raise JaxprobeError(f"The layers of {self._origin} differ in width, so have no mean.")
        return widths.pop()

    def resolve_layers(self, layers: Sequence[int | str]) -> tuple[Layer, ...]:
        """`all` is the layers that it has."""
        named = [
            name for layer in layers for name in (self._numbers if layer == "all" else [layer])
        ]
        resolved = super().resolve_layers(named)
        for layer in resolved:
            self._sources(layer)
        return resolved

    def notices(self, languages: Sequence[str]) -> list[str]:
        return ["is pooled already, so its rows are the same whatever their `pooling` says."]

    def _check_own_pooling(self) -> None:
        """Its vectors are its own already."""

    def _read_out(
        self, layers: Layers, rows: np.ndarray, readouts: Sequence[Readout]
    ) -> dict[Readout, np.ndarray]:
        return {
            readout: np.mean(
                [np.float32(layers[source][rows]) for source in self._sources(readout.layer)],
                axis=0,
            )
            for readout in readouts
        }

    def _sources(self, layer: Layer) -> list[Layer]:
        """The given layers whose average is `layer`."""
        wanted: list[Layer] = [layer]
        if layer == "mean" and layer not in self._widths:
            wanted = [*range(1, self.depth + 1)] or [0]
        if missing := [source for source in wanted if source not in self._widths]:
            present = ", ".join(map(str, self._widths))
            raise JaxprobeError(f"{self._origin} has no layer {missing[0]}, only {present}.")
        return wanted


def check_matrix(array: np.ndarray, what: str) -> None:
    if array.ndim != 2 or not array.shape[1] or array.dtype.kind not in "fiub":
        raise JaxprobeError(
            f"{what} must be numbers in the shape (sentences, width), "
            f"not {array.dtype} in the shape {array.shape}."
        )
