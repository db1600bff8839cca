"""The `conditional` test: whether scores predict a feature given ancestry, script and area.

A language's residual is what the confounds leave of its label. A draw flips each residual's sign at
random, and the probe is refitted on the result (a wild bootstrap). All features share the signs, so
the largest statistic of a draw corrects for layers and features together, however alike they are
(Westfall & Young 1993).
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy
from jaxtyping import Float, Int

from jaxprobe.analyses.held_out.confounds import Variances, confound_covariance, contrast_matrix
from jaxprobe.analyses.held_out.evidence import ALPHA, Effect, Evidence
from jaxprobe.analyses.held_out.ridge import Sweep
from jaxprobe.tasks.held_out.features import HeldOutFeature, Level

# These three were fixed on tests/analyses/held_out/worlds.py, before any real encoder was tested.
# The error rates in docs/results.md are theirs, and stored verdicts rely on them.
_VARIANCES = Variances(script=100, nearness=30, lineage=10, contact=100)
# Labels that the confounds explain leave only traces, which can match the traces in the scores. So
# the effect counts for less if under this share is left of what shuffled labels would leave.
_ENOUGH_LEFT = 0.6
# A confound that is known only roughly leaves a significant effect, but a much smaller slope.
_LEAST_RETAINED = 0.6

_POWER = 0.8
_DRAWS_AT_ONCE = 512
_ROUNDING = 1e-5

Labellings = Float[np.ndarray, "draw contrast unit"]


class Measurement(NamedTuple):
    """One feature at its best layer, before the correction over features."""

    layer: int
    retained: float
    # The partial correlation, and the share of it that counts as evidence.
    effect: float
    weight: float
    # The mean of Fisher's z over the draws, or 0 if that is more, and its deviation.
    centre: float
    spread: float
    # In deviations: the evidence, each draw's highest layer, and the interval's radius.
    statistic: float
    maxima: Float[np.ndarray, "draw"]
    radius: float


def weigh(level: Level, layers: Sequence[Sweep]) -> list[Evidence]:
    """For each of the level's tasks."""
    return correct(measure(level, layers))


def measure(level: Level, layers: Sequence[Sweep]) -> list[Measurement]:
    similarity = np.mean([layer.similarity for layer in layers], 0)
    covariance = confound_covariance(level.atlas, similarity, _VARIANCES)
    units = level.atlas.groups("language")
    shape = level.settings.draws, units.max() + 1
    signs = np.random.default_rng(0).choice(np.array([-1, 1], np.float32), shape)
    found = []
    for index, task in enumerate(level.tasks):
        # Where smaller groups are held out, relatives train the probe. Their labels are ancestry.
        families = level.atlas.families[task.languages]
        maps = np.array([layer.maps[index] for layer in layers]) * (families[:, None] != families)
        found.append(_measure(maps, task, units, covariance, signs))
    return found


def correct(found: Sequence[Measurement]) -> list[Evidence]:
    """Steps down: a feature is set against the draws of itself and of all weaker features."""
    statistics = np.array([own.statistic for own in found]) - _ROUNDING
    maxima, order = np.array([own.maxima for own in found]), np.argsort(statistics, kind="stable")
    among_weaker = np.maximum.accumulate(maxima[order])
    adjusted = np.empty(len(found))
    adjusted[order] = _p_values(among_weaker, statistics[order])
    adjusted[order[::-1]] = np.maximum.accumulate(adjusted[order[::-1]])
    needed = np.quantile(among_weaker[-1], 1 - ALPHA) + scipy.special.ndtri(_POWER)
    evidence = []
    for own, p, adjusted_p in zip(found, _p_values(maxima, statistics), adjusted, strict=True):
        low, high = np.tanh(np.arctanh(own.effect) + own.radius * own.spread * np.array([-1, 1]))
        least = np.tanh(own.centre + needed * own.spread)
        detectable = least / own.weight if least < own.weight else 1
        effect = Effect(own.effect, float(low), float(high), float(detectable))
        retention = own.retained, own.retained >= _LEAST_RETAINED
        evidence.append(Evidence(own.layer, float(p), float(adjusted_p), *retention, effect))
    return evidence


def _p_values(
    maxima: Float[np.ndarray, "feature draw"], statistics: Float[np.ndarray, "feature"]
) -> Float[np.ndarray, "feature"]:
    return (1 + (maxima >= statistics[:, None]).sum(1)) / (1 + maxima.shape[1])


def _measure(
    maps: Float[np.ndarray, "layer voter voter"],
    task: HeldOutFeature,
    units: Int[np.ndarray, "language"],
    covariance: Float[np.ndarray, "language language"],
    signs: Float[np.ndarray, "draw unit"],
) -> Measurement:
    # The scripts of a language are one witness and not two, so their scores are averaged.
    present, unit_of = np.unique(units[task.languages], return_inverse=True)
    members = np.eye(len(present), dtype=np.float32)[unit_of]
    averaging = members / members.sum(0)
    confounds = averaging.T @ covariance[np.ix_(task.languages, task.languages)] @ averaging
    to_contrasts = contrast_matrix(confounds)
    to_scores = members.T @ maps.mT @ averaging
    to_score_contrasts = to_scores @ to_contrasts
    # One-hot labels add up to 1, so one row fewer holds them all.
    labels = scipy.linalg.helmert(task.classes).astype(np.float32)[:, task.labels] @ averaging
    labels -= labels.mean(1, keepdims=True)

    def correlations(labellings: Labellings) -> Float[np.ndarray, "layer draw"]:
        flat = labellings.reshape(-1, len(present))
        own = (flat @ to_contrasts).reshape(len(labellings), -1)
        scores = (flat @ to_score_contrasts).reshape(len(maps), len(labellings), -1)
        scale = np.sqrt(np.vecdot(scores, scores) * np.vecdot(own, own))
        found = np.vecdot(scores, own) / np.where(scale > 0, scale, 1)
        return np.clip(found, _ROUNDING - 1, 1 - _ROUNDING)

    contrasts, scales = labels @ to_contrasts, np.linalg.norm(to_contrasts, axis=1)
    # Fitting shrinks a residual, and most where a language has few peers. Dividing undoes that.
    residuals = contrasts @ to_contrasts.T / scales
    batches = np.split(signs[:, None, present], range(_DRAWS_AT_ONCE, len(signs), _DRAWS_AT_ONCE))
    drawn = np.arctanh(np.hstack([correlations(batch * residuals) for batch in batches]))
    means, spreads = drawn.mean(1), np.maximum(drawn.std(1), _ROUNDING)
    deviations = (drawn - means[:, None]) / spreads[:, None]

    all_labels, left = np.vdot(labels, labels), np.vdot(contrasts, contrasts)
    weight = min(1, np.sqrt(left / (_ENOUGH_LEFT * all_labels * np.mean(scales**2))))
    effects, centres = correlations(labels[None])[:, 0], np.maximum(means, 0)
    statistics = (np.arctanh(weight * effects) - centres) / spreads
    layer = int(statistics.argmax())
    slope = np.vdot(labels @ to_scores[layer], labels) / all_labels
    slope_left = np.vdot(labels @ to_score_contrasts[layer], contrasts) / left
    return Measurement(
        layer,
        retained=float(slope_left / slope) if slope > 0 else 0.0,
        effect=float(effects[layer]),
        weight=float(weight),
        centre=float(centres[layer]),
        spread=float(spreads[layer]),
        statistic=float(statistics[layer]),
        maxima=deviations.max(0),
        radius=float(np.quantile(np.abs(deviations).max(0), 1 - ALPHA)),
    )
