"""95% intervals and tests for scores on items that come in units.

One method serves them all. A score's error is, to first order, a sum of one influence from each
item, and the spread of the units' sums gives its variance (`Units.radius`). Few units, or few
errors, say little about that spread. The variance then moves towards the worst case, in which each
unit is right or wrong as a whole.
"""

import numpy as np
import scipy
from jaxtyping import Bool, Float, Int, Shaped

from jaxprobe.analyses.statistics.units import Units, Z

Interval = tuple[float, float]
Values = Shaped[np.ndarray, "item"]

# The worst case's weight is this to the power of the units that show any spread: the chance that
# they would all have missed a kind of unit that makes up 15% of the population.
_UNSEEN = 0.85
_MOST_UNITS_TO_ENUMERATE = 16


def share_interval(share: float, units: float) -> Interval:
    """Wilson's interval, for a share of `units` that are each right or wrong as a whole."""
    centre = (share * units + Z**2 / 2) / (units + Z**2)
    radius = Z * np.sqrt(units * share * (1 - share) + Z**2 / 4) / (units + Z**2)
    return float(np.clip(centre - radius, 0, share)), float(np.clip(centre + radius, share, 1))


def accuracy_interval(hits: Values, units: Units) -> Interval:
    """For the mean of values from 0 to 1. With one right or wrong item a unit, it is Wilson's."""
    share, right = float(np.mean(hits)), units.sums(hits)
    informative = min(np.count_nonzero(right), np.count_nonzero(units.sums(1.0 - hits)))
    worth = _worth(share, (hits - share) / len(hits), units, units.effective, informative)
    return share_interval(share, worth / units.inflation)


def mean_interval(values: Values, units: Units) -> Interval:
    """For the mean of values without bounds, such as margins."""
    mean = float(np.mean(values))
    radius = units.radius((values - mean) / len(values))
    return mean - radius, mean + radius


def difference_interval(differences: Values, units: Units) -> Interval:
    """For the mean of paired differences from -1 to 1, after Agresti & Min 2005.

    Imagined disagreements are added, half of one each way, so that units which happen to agree
    keep some width. One is as large as a unit in the worst case, and as an item in the best.
    """
    mean, count = float(np.mean(differences)), len(differences)
    sums = units.sums(differences) / count
    doubt = _UNSEEN ** np.count_nonzero(sums)
    imagined = np.sqrt(doubt / units.effective**2 + (1 - doubt) / count**2)
    centre = mean / (1 + 2 * imagined)
    variance = np.square(sums - centre * units.shares).sum() + imagined**2 * (1 + 2 * centre**2)
    quantile = scipy.special.stdtrit(units.effective + 1, 0.975)
    radius = quantile * np.sqrt(units.inflation * variance) / (1 + 2 * imagined)
    return float(np.clip(centre - radius, -1, mean)), float(np.clip(centre + radius, mean, 1))


def macro_f1_interval(
    labels: Int[np.ndarray, "item"],
    predictions: Int[np.ndarray, "item"],
    units: Units,
    classes: int,
) -> Interval:
    """Those of the task's `classes` that no item or prediction has could score anything."""
    is_right = labels == predictions
    sizes = np.bincount(labels, minlength=classes)
    mentions = sizes + np.bincount(predictions, minlength=classes)
    present = np.count_nonzero(mentions)
    f1 = 2 * np.bincount(labels, is_right, classes) / np.maximum(mentions, 1)
    weights = 1 / (present * np.maximum(mentions, 1))
    costs = f1 * weights
    influences = 2 * is_right * weights[labels] - costs[labels] - costs[predictions]
    score = float(f1.sum() / present)
    # A class in few units is often all right or all wrong, and then shows none of its spread.
    # It might also not have been drawn at all, and would then have left the mean.
    pairs = np.unique(np.stack([labels, predictions]) + classes * units.numbers)
    witnesses = np.bincount(pairs % classes, minlength=classes)
    unshown = np.square((2 * f1 - 1) / (present * (witnesses + 2)))[witnesses > 0].sum()
    missed = np.exp(-witnesses)
    unshown += (missed * (1 - missed)) @ np.square((f1 - score) / max(present - 1, 1))
    informative = min(np.count_nonzero(units.sums(hits)) for hits in (is_right, ~is_right))
    fewest = effective_size(units.sums(1 / sizes[labels]))
    worth = _worth(score, influences, units, fewest, informative, unshown)
    low, high = share_interval(score, worth / units.inflation)
    known = present / classes
    return low * known, high * known + (1 - known)


def auroc_with_interval(
    is_second: Bool[np.ndarray, "item"], scores: Float[np.ndarray, "item"], units: Units
) -> tuple[float, Interval]:
    """How often an item of the second class outscores one of the first (DeLong et al. 1988)."""
    sides = (~is_second, is_second)
    firsts, seconds = (np.count_nonzero(side) for side in sides)
    in_order = np.where(
        is_second, _below(scores, ~is_second) / firsts, 1 - _below(scores, is_second) / seconds
    )
    area = float(in_order[is_second].mean())
    influences = (in_order - area) / np.where(is_second, seconds, firsts)
    is_mixed = in_order != round(area)
    informative = min(np.count_nonzero(units.sums(side & is_mixed)) for side in sides)
    fewest = min(effective_size(units.sums(side)) for side in sides)
    worth = _worth(area, influences, units, fewest, informative)
    return area, share_interval(area, worth / units.inflation)


def r2_interval(labels: Values, predictions: Values, units: Units) -> Interval:
    """It is symmetric in the logarithm of the share of variance that is left unexplained."""
    errors, squares = (labels - predictions) ** 2, (labels - labels.mean()) ** 2
    if not squares.any() or not errors.any():
        return (1.0, 1.0) if squares.any() else (np.nan, np.nan)
    radius = units.radius(errors / errors.sum() - squares / squares.sum())
    # The labels' own mean takes about one unit's share of their variance.
    unexplained = errors.sum() / squares.sum()
    least, most = unexplained * np.exp([-radius - 1 / units.effective, min(radius, 100)])
    return float(1 - most), float(1 - least)


def spearman_with_interval(
    labels: Values, predictions: Values, units: Units
) -> tuple[float, Interval]:
    """It is symmetric in Fisher's z. Constant predictions score 0, and constant labels NaN."""
    if not np.ptp(labels) or not np.ptp(predictions):
        value = 0.0 if np.ptp(labels) else np.nan
        return value, (value, value)
    count, sides = len(labels), (labels, predictions)
    ranks = [_below(side, np.ones(count)) - count / 2 for side in sides]
    steps = [1 / np.linalg.norm(rank) for rank in ranks]
    ranks = [rank * step for rank, step in zip(ranks, steps, strict=True)]
    value = float(np.clip(ranks[0] @ ranks[1], -1, 1))
    influences = ranks[0] * ranks[1] - value / 2 * (ranks[0] ** 2 + ranks[1] ** 2)
    for side, own, other, step in zip(sides, ranks, ranks[::-1], steps, strict=True):
        influences -= step * _below(side, other - value * own)  # it moves the others' ranks too
    if 1 - abs(value) < 1e-12:
        low, high = share_interval((1 + value) / 2, units.effective / units.inflation)
        return value, (2 * low - 1, 2 * high - 1)
    radius = units.radius(influences - influences.mean()) / (1 - value**2)
    low, high = np.tanh(np.arctanh(value) + np.array([-radius, radius]))
    return value, (float(low), float(high))


def effective_size(weights: Shaped[np.ndarray, "unit"]) -> float:
    """How many equal units these are worth, after Kish."""
    return float(weights.sum() ** 2 / (weights @ weights))


def sign_flip_test(differences: Float[np.ndarray, "unit"], inflation: float = 1.0) -> float:
    """A two-sided p-value: exact where that is cheap, and else from the normal limit."""
    nonzero = differences[np.abs(differences) > 1e-12]
    if not len(nonzero):
        return 1.0
    sizes, total = np.abs(nonzero), abs(nonzero.sum()) / np.sqrt(inflation)
    if np.allclose(sizes, sizes[0], atol=0):
        fewer = np.floor((len(sizes) - total / sizes[0]) / 2 + 1e-6)
        return min(float(2 * scipy.special.bdtr(fewer, len(sizes), 0.5)), 1.0)
    if len(nonzero) <= _MOST_UNITS_TO_ENUMERATE:
        sums = np.zeros(1)
        for size in sizes:
            sums = np.r_[sums - size, sums + size]
        return float(np.mean(np.abs(sums) >= total - 1e-12))
    return float(2 * scipy.special.ndtr(-total / np.linalg.norm(sizes)))


def _worth(
    score: float,
    influences: Values,
    units: Units,
    fewest: float,
    informative: int | np.integer,
    unshown: float = 0.0,
) -> float:
    """How many coin flips would give a score from 0 to 1 its variance (Korn & Graubard 1998).

    In the worst case that is `fewest`. Only `informative` units give any evidence of more.
    """
    if not informative or not 0 < score < 1:
        return fewest
    worst = score * (1 - score) / fewest
    plain = np.square(units.sums(influences)).sum()
    widened = (units.radius(influences) / Z) ** 2 / units.inflation
    # No allowance for an uncertain variance need pass the worst case.
    seen = min(widened + unshown, max(worst, plain + unshown))
    doubt = _UNSEEN**informative
    return score * (1 - score) / (doubt * max(worst, seen) + (1 - doubt) * seen + 1e-15)


def _below(values: Values, weights: Values) -> Float[np.ndarray, "item"]:
    """For each value, the weight of those below it, and half the weight of those equal to it."""
    places = np.unique(values, return_inverse=True)[1]
    totals = np.bincount(places, weights)
    return (totals.cumsum() - totals / 2)[places]
