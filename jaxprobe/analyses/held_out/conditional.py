"""The test behind a verdict: whether scores follow a feature given ancestry, script and area.

Labels are a sum of patterns, the eigenvectors of the confounds' covariance. A draw flips the sign
of each pattern at random, so it follows the confounds just as closely as the labels do (Moran
spectral randomisation), and the probe is refitted on it. The largest statistic of a draw corrects
for features and layers together (Westfall & Young 1993).
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import scipy
from jaxtyping import Float, Int

from jaxprobe.analyses.held_out.areas import rivals
from jaxprobe.analyses.held_out.confounds import Confounds, Contrasts
from jaxprobe.analyses.held_out.ridge import LabelMap
from jaxprobe.analyses.held_out.tasks.features import HeldOutFeature

ALPHA = 0.05
# A confound that is known only roughly leaves a significant effect, but a much smaller slope.
LEAST_RETAINED = 0.6
# Real labels can lean further below 0 than their draws do, by about this many of the draws'
# deviations. An interval's upper bound rules effects out, so it allows for that.
_FURTHER_LEAN = 0.5
_POWER = 0.8
_ROUNDING = 1e-5

Values = Float[np.ndarray, "case"]
Signs = Float[np.ndarray, "draw pattern"]


class Measurements(NamedTuple):
    """One layer's, for several cases: the features of a run, or many labellings of one feature."""

    # The partial correlation, and its mean and deviation over the draws, all as Fisher's z.
    z: Values
    centre: Values
    # Infinite if the scripts alone decide the labels.
    spread: Values
    # The share of the gap between the classes' scores that remains in the contrasts.
    # NaN if scripts and areas leave next to none of the labels.
    retained: Values
    # In deviations: the evidence, and each draw.
    statistic: Values
    deviations: Float[np.ndarray, "case draw"]

    @classmethod
    def joined(cls, parts: Iterable["Measurements"]) -> "Measurements":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def of(self, cases: Sequence[int]) -> "Measurements":
        return Measurements(*(field[list(cases)] for field in self))


class Evidence(NamedTuple):
    """One feature at the layer with its best evidence. Everything allows for that choice."""

    layer: int
    effect: float
    interval: tuple[float, float]
    retained: float
    p: float
    # These two allow for the other features too.
    adjusted_p: float
    # A true effect of this size would be significant four times in five.
    detectable: float

    @property
    def obstacles(self) -> list[str]:
        """With none, the feature counts as encoded."""
        failed = {
            "confounds": not self.retained >= LEAST_RETAINED,
            "redrawn_labels": self.adjusted_p > ALPHA,
        }
        return [name for name, has_failed in failed.items() if has_failed]


def draw_signs(draws: int, patterns: int) -> Signs:
    """Fixed draws. More patterns extend fewer."""
    return np.random.default_rng(0).choice(np.array([-1, 1], np.float32), (patterns, draws)).T


def measure(
    map_: LabelMap,
    task: HeldOutFeature,
    confounds: Confounds,
    signs: Signs,
    labellings: Int[np.ndarray, "case voter"] | None = None,
) -> Measurements:
    """For the task's labels, or for others on the same languages.

    The effect is given the recorded confounds, which are the same for every encoder and layer.
    The evidence must also hold given the contact and the areas that these vectors show.
    """
    labellings = task.labels[None] if labellings is None else labellings
    units, _, scripts, covariance, with_contact, areas, similarity = confounds.among(task.languages)
    contrasts, cases = Contrasts(units, covariance, scripts), defaultdict(list)
    recorded = _measure(map_, labellings, task.classes, contrasts, signs)
    for case, labels in enumerate(labellings):
        classes = labels == np.arange(task.classes)[:, None]
        if (
            chosen := rivals(areas, classes, similarity, scripts, contrasts.from_languages)
        ) is None:
            recorded.statistic[case], recorded.retained[case] = 0, np.nan
        else:
            cases[chosen].append(case)
    for chosen, own in cases.items():
        stricter = Contrasts(units, with_contact, np.r_[scripts, areas[list(chosen)]])
        found = _measure(map_, labellings[own], task.classes, stricter, signs)
        recorded.statistic[own] = np.minimum(recorded.statistic[own], found.statistic)
        recorded.retained[own] = found.retained
    return recorded


def _measure(
    map_: LabelMap,
    labellings: Int[np.ndarray, "case voter"],
    classes: int,
    contrasts: Contrasts,
    signs: Signs,
) -> Measurements:
    labels, to_scores = contrasts.of_labels(labellings, classes), contrasts.to_scores(map_)
    weights, cases = contrasts.weights, len(labels)
    # The first draw flips nothing.
    flips = np.vstack([np.ones_like(weights), signs[:, : len(weights)]])
    drawn = labels[:, None] * flips[:, None]
    scores = drawn.reshape(-1, len(weights)) @ (to_scores * weights)
    drawn, scores = (part.reshape(cases, len(flips), -1) for part in (drawn * weights, scores))
    products, left = np.vecdot(scores, drawn), np.vecdot(drawn[:, 0], drawn[:, 0])
    has_contrasts, scale = left > _ROUNDING, np.sqrt(np.vecdot(scores, scores) * left[:, None])
    correlations = has_contrasts[:, None] * products / np.where(scale > 0, scale, 1)
    all_z = np.arctanh(np.clip(correlations, _ROUNDING - 1, 1 - _ROUNDING))
    z, draws = all_z[:, 0], all_z[:, 1:]
    centre = draws.mean(1)
    spread = np.where(has_contrasts, np.maximum(draws.std(1), _ROUNDING), np.inf)

    slope = (labels @ to_scores * labels).sum((1, 2)) / np.square(labels).sum((1, 2))
    retained = np.where(has_contrasts, 0, np.nan)
    np.divide(products[:, 0], left * slope, out=retained, where=has_contrasts & (slope > 0))
    # Draws tend to fall below 0. Beating them is not enough: the effect must be above 0 too.
    statistic = (z - np.maximum(centre, 0)) / spread
    deviations = (draws - centre[:, None]) / spread[:, None]
    return Measurements(z, centre, spread, retained, statistic, deviations.astype(np.float16))


def weigh(layers: Sequence[Measurements]) -> list[Evidence]:
    """For each feature. It is set against the draws of itself and of all weaker features."""
    stacked = Measurements(*(np.array(field, np.float32) for field in zip(*layers, strict=True)))
    best = stacked.statistic.argmax(0)
    z, centre, spread, retained, statistics, _ = (
        field[best, np.arange(len(best))] for field in stacked
    )
    statistics, maxima = statistics - _ROUNDING, stacked.deviations.max(0)
    order = np.argsort(statistics, kind="stable")
    among_weaker = np.maximum.accumulate(maxima[order])
    adjusted = np.empty(len(order))
    adjusted[order] = _p_values(among_weaker, statistics[order])
    adjusted[order[::-1]] = np.maximum.accumulate(adjusted[order[::-1]])

    reaches = np.quantile(np.abs(stacked.deviations).max(0), 1 - ALPHA, axis=1)
    radii = np.maximum(reaches, _ROUNDING) * spread
    middles = _unbiased(z, centre)
    intervals = np.tanh([middles - radii, middles + radii + _FURTHER_LEAN * spread]).T.tolist()
    needed = np.quantile(among_weaker[-1], 1 - ALPHA) + scipy.special.ndtri(_POWER)
    detectable = np.tanh(_unbiased(np.maximum(centre, 0) + needed * spread, centre))
    columns = (retained, _p_values(maxima, statistics), adjusted, detectable)
    return [
        Evidence(int(layer), float(np.tanh(middle)), (low, high), *map(float, rest))
        for layer, middle, (low, high), *rest in zip(
            best, middles, intervals, *columns, strict=True
        )
    ]


def _unbiased(z: Values, centre: Values) -> Values:
    """Held-out scores lean against the labels, by the draws' mean, when there is no signal.

    sinh(z) is the ratio of signal to noise, in which that lean is the same for any signal.
    """
    return np.arcsinh(np.sinh(z) - np.sinh(centre))


def _p_values(maxima: Float[np.ndarray, "case draw"], statistics: Values) -> Values:
    return (1 + (maxima >= statistics[:, None]).sum(1)) / (1 + maxima.shape[1])
