"""Units: the sets of test items that could have been drawn otherwise, each as a whole."""

import numpy as np
import pandas as pd
import scipy
from jaxtyping import Float, Shaped

Z = 1.959963984540054  # the normal quantile that leaves 2.5% above it
# Each tested item also trains the other folds, so the folds' errors go together. No estimate of
# how much exists (Bengio & Grandvalet 2004). This is about its size on noise, where it is most.
_CROSS_VALIDATED = 1.6


class Units:
    """Items with equal names, such as a sentence's words or a group's rows, are one unit."""

    # With fewer, an interval errs wide and its row is marked.
    ENOUGH = 30

    def __init__(self, names: Shaped[np.ndarray, "item"], is_cross_validated: bool = False) -> None:
        self.numbers = pd.factorize(np.asarray(names))[0]
        self.shares = np.bincount(self.numbers) / len(self.numbers)
        # Units of unequal size count as fewer than they are (Kish's effective size).
        self.effective = float(1 / (self.shares @ self.shares))
        # What every variance is multiplied by.
        self.inflation = _CROSS_VALIDATED if is_cross_validated else 1.0

    def __len__(self) -> int:
        return len(self.shares)

    @property
    def are_few(self) -> bool:
        return len(self) < self.ENOUGH or self.effective < self.ENOUGH / 2

    def sums(self, values: Shaped[np.ndarray, "item"]) -> Float[np.ndarray, "unit"]:
        return np.bincount(self.numbers, values)

    def radius(self, influences: Float[np.ndarray, "item"]) -> float:
        """Half the width of a 95% interval, for a score whose error is the sum of `influences`.

        It is Student's, with the cluster-robust variance (Bell & McCaffrey 2002). Where a few units
        supply most of that variance, it has few degrees of freedom (Satterthwaite's).
        """
        if len(self) < 2:
            return np.inf
        squares = self.sums(influences) ** 2 / (1 - self.shares)
        if not (variance := squares.sum()):
            return 0.0
        unevenness = np.var(squares / variance) * len(self)
        freedom = max(1 / max(unevenness / 2, 1 / (self.effective - 1)), 1)
        return float(scipy.special.stdtrit(freedom, 0.975) * np.sqrt(self.inflation * variance))
