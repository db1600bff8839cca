"""95% intervals over the units that could have been drawn otherwise: sentences or languages."""

import numpy as np
import scipy
from jaxtyping import Float

_UPPER_TAIL = 0.975
_Z = float(scipy.special.ndtri(_UPPER_TAIL))


def share_interval(share: float, units: float) -> tuple[float, float]:
    """Wilson's interval for the mean of `units` scores between 0 and 1.

    Resampling a few units that all score 1 gives an interval of no width; this one stays wide.
    Scores between the ends vary less than it assumes, which errs on the safe side.
    """
    centre = (share * units + _Z**2 / 2) / (units + _Z**2)
    radius = _Z * np.sqrt(units * share * (1 - share) + _Z**2 / 4) / (units + _Z**2)
    return float(np.clip(centre - radius, 0, share)), float(np.clip(centre + radius, share, 1))


def difference_interval(differences: Float[np.ndarray, "unit"]) -> tuple[float, float]:
    """For the mean of paired differences between -1 and 1, after Agresti & Min 2005.

    Two made-up units are added, half of one at each end and one at 0, so that units which
    happen to agree do not give an interval of no width.
    """
    units = len(differences) + 2
    centre = differences.sum() / units
    variance = (np.square(differences).sum() + 1) / units - centre**2
    radius = scipy.stats.t.ppf(_UPPER_TAIL, units - 1) * np.sqrt(variance / units)
    mean = differences.mean()
    return float(np.clip(centre - radius, -1, mean)), float(np.clip(centre + radius, mean, 1))
