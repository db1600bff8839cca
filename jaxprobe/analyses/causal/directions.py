"""The directions that tell classes apart in one layer, and the edits that they give.

`oblique` is LEACE (Belrose et al. 2023) with shrinkage. `swap` is an interchange intervention, as
in CausalGym (Arora et al. 2024).
"""

from typing import Literal, NamedTuple

import numpy as np
import scipy
from jaxtyping import Float, Int

from jaxprobe.encoders.edits import Edit

Kind = Literal["project", "oblique", "mirror", "swap", "steer"]
# Of the mean variance. Without it, unseen words would be moved far along rare directions.
_SHRINKAGE = 0.01
# Of a state's length. A smaller difference is float32's rounding.
_NEGLIGIBLE = 1e-6


class Directions(NamedTuple):
    mean: Float[np.ndarray, "width"]
    # Each class's mean less that of all, and those differences divided by the covariance.
    differences: Float[np.ndarray, "class width"]
    weights: Float[np.ndarray, "class width"]

    @classmethod
    def fit(cls, counts: np.ndarray, sums: np.ndarray, scatter: np.ndarray) -> "Directions":
        """From each class's count and sum of states, and the sum of their outer products."""
        mean = sums.sum(0) / counts.sum()
        differences, covariance = sums / counts[:, None] - mean, scatter / counts.sum()
        size = np.trace(covariance)
        if np.linalg.norm(differences) <= _NEGLIGIBLE * size**0.5:
            return cls(mean, 0 * differences, 0 * differences)
        covariance -= np.outer(mean, mean)
        covariance[np.diag_indices(len(mean))] += _SHRINKAGE * np.trace(covariance) / len(mean)
        return cls(
            mean, differences, scipy.linalg.solve(covariance, differences.T, assume_a="pos").T
        )

    def read(self, states: Float[np.ndarray, "row width"]) -> Int[np.ndarray, "row"]:
        """The class whose mean is nearest, once the states are whitened."""
        lengths = (self.weights * self.differences).sum(1)
        return ((states - self.mean) @ self.weights.T - lengths / 2).argmax(1)

    def edit(self, layer: int, kind: Kind, times: float, partners: np.ndarray) -> Edit:
        """`times` is for `steer`. `partners` has a state for each row, for `swap`."""
        if kind == "steer":
            step = np.diff(self.differences, axis=0)
            return Edit(layer, 0 * step.T, step, offsets=times)
        mixes, lengths, basis = np.linalg.svd(self.differences, full_matrices=False)
        # The differences have a mean of zero, so one direction is spare.
        is_real = lengths[: len(self.differences) - 1] > _NEGLIGIBLE * lengths[0]
        basis = basis[: len(is_real)] * is_real[:, None]
        if kind == "oblique":
            reads = self.weights.T @ mixes[:, : len(is_real)] * is_real
            return Edit(layer, reads @ np.linalg.pinv(basis @ reads), -basis, self.mean)
        if kind == "swap":
            return Edit(layer, basis.T, -basis, self.mean, (self.mean - partners) @ basis.T)
        return Edit(layer, basis.T, -(2 if kind == "mirror" else 1) * basis, self.mean)
