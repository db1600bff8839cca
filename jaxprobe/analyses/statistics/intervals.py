"""95% intervals and tests, over the units that could have been drawn otherwise.

Those are sentences, languages or families, and never probes or seeds.
"""

import functools
import itertools
import weakref

import numpy as np
import scipy
from jaxtyping import Float

from jaxprobe.tasks.held_out.features import HeldOutFeature, Level

RESAMPLES = 2000
_TAIL = 0.025
_Z = float(scipy.special.ndtri(1 - _TAIL))
_MOST_UNITS_TO_ENUMERATE = 16
_MOST_RESAMPLED = 500

# 1 for a right vote and 0 for a wrong one; between them for a mean over seeds.
Hits = Float[np.ndarray, "*probe voter"]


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
    radius = scipy.stats.t.ppf(1 - _TAIL, units - 1) * np.sqrt(variance / units)
    mean = differences.mean()
    return float(np.clip(centre - radius, -1, mean)), float(np.clip(centre + radius, mean, 1))


def r2_interval(
    labels: Float[np.ndarray, "item"], predictions: Float[np.ndarray, "item"], units: np.ndarray
) -> tuple[float, float]:
    """A Bayesian bootstrap of `units`, which name the items that go together."""
    centred = labels - labels.mean(dtype=np.float64)
    numbers = np.unique(units, return_inverse=True)[1]
    # Many units are gathered at random into fewer, which leaves the spread of their sums as it is.
    numbers = np.random.default_rng(0).permutation(numbers.max() + 1)[numbers] % _MOST_RESAMPLED
    terms = (np.ones(len(labels)), centred, centred**2, (labels - predictions) ** 2)
    sums = np.array([np.bincount(numbers, term) for term in terms])
    count, total, squares, errors = sums @ _exponentials(3, sums.shape[1]).T
    with np.errstate(divide="ignore", invalid="ignore"):
        low, high = np.quantile(1 - errors / (squares - total**2 / count), [_TAIL, 1 - _TAIL])
    return float(low), float(high)


def sign_flip_test(differences: np.ndarray) -> float:
    """A two-sided p-value: exact where that is cheap, and else from the normal limit."""
    nonzero = differences[np.abs(differences) > 1e-12]
    if not len(nonzero):
        return 1.0
    sizes, total = np.abs(nonzero), abs(nonzero.sum())
    if np.allclose(sizes, sizes[0]):
        return float(scipy.stats.binomtest(int((nonzero > 0).sum()), len(nonzero)).pvalue)
    if len(nonzero) <= _MOST_UNITS_TO_ENUMERATE:
        sums = np.array(list(itertools.product((-1, 1), repeat=len(sizes)))) @ sizes
        return float(np.mean(np.abs(sums) >= total - 1e-12))
    return float(2 * scipy.stats.norm.sf(total / np.linalg.norm(sizes)))


def holm(p_values: Float[np.ndarray, "test"]) -> Float[np.ndarray, "test"]:
    """Adjusted so that the chance of any false positive at a threshold is at most that."""
    order = np.argsort(p_values, kind="stable")
    adjusted = np.empty(len(order))
    adjusted[order] = np.maximum.accumulate(p_values[order] * np.arange(len(order), 0, -1))
    return np.minimum(adjusted, 1)


def balanced_accuracy(task: HeldOutFeature, hits: Hits) -> Float[np.ndarray, "*probe"]:
    """The mean over classes of the share of their languages that are right."""
    return hits @ (1 / np.bincount(task.labels)[task.labels] / task.classes)


class Resamples:
    """A Bayesian bootstrap of a feature's languages, on which all its probes are compared.

    A resample weights each language by its own exponential draw times its family's. Resampling
    families alone gives far too narrow an interval when one family holds half the languages.
    """

    def __init__(self, task: HeldOutFeature, level: Level) -> None:
        self._task, families = task, level.atlas.families
        weights = _exponentials(0, int(task.languages.max()) + 1)[:, task.languages]
        if level.settings.resample == "families":
            weights = weights * _exponentials(1, len(families))[:, families[task.languages]]
        totals = weights @ np.eye(task.classes)[task.labels]
        self._shares = weights / totals[:, task.labels] / task.classes
        # Each class gains one imagined language, which takes the side of the bound. So votes that
        # are all right still have an interval, as they do in Clopper and Pearson's.
        imagined = _exponentials(2, task.classes)
        real = totals / (totals + imagined)
        self._real_shares = self._shares * real[:, task.labels]
        self._imagined_share = 1 - real.mean(1)

    def interval(self, hits: Hits) -> tuple[float, float]:
        """A 95% interval for one probe's balanced accuracy."""
        return self._bounds(hits, worst=0)

    def difference_interval(self, hits: Hits, rival_hits: Hits) -> tuple[float, float]:
        """A 95% interval for one probe's lead over another, on the same languages."""
        return self._bounds(hits - rival_hits, worst=-1)

    def least_leads(self, hits: Hits, rival_hits: Hits) -> Float[np.ndarray, "probe"]:
        """Lower 95% bounds on several probes' leads over a rival, which hold for all at once."""
        leads = balanced_accuracy(self._task, hits - rival_hits)
        shortfalls = (leads - self._shares @ (hits - rival_hits).T).max(1)
        return leads - np.quantile(shortfalls, 1 - 2 * _TAIL)

    def _bounds(self, values: Hits, worst: int) -> tuple[float, float]:
        real = self._real_shares @ values
        low = np.quantile(real + worst * self._imagined_share, _TAIL)
        return float(low), float(np.quantile(real + self._imagined_share, 1 - _TAIL))


def resamples(level: Level, feature: HeldOutFeature) -> Resamples:
    known = _resamples.setdefault(level, {})
    if feature not in known:
        known[feature] = Resamples(feature, level)
    return known[feature]


_resamples = weakref.WeakKeyDictionary[Level, dict[HeldOutFeature, Resamples]]()


@functools.lru_cache(maxsize=32)
def _exponentials(stream: int, count: int) -> Float[np.ndarray, "resample count"]:
    """Fixed draws, so that an interval depends on nothing but the votes. More extend fewer."""
    return np.random.default_rng(stream).exponential(size=(count, RESAMPLES)).T
