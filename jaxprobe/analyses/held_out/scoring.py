"""Balanced accuracy over languages: its intervals, and the comparison of two encoders."""

import functools
from collections.abc import Iterator

import numpy as np
from jaxtyping import Float, Int

from jaxprobe.analyses.general import compare
from jaxprobe.analyses.general.compare import Contrast, Seeds
from jaxprobe.analyses.held_out.tasks.features import HeldOutFeature, Level
from jaxprobe.analyses.held_out.tasks.task import HeldOutTask
from jaxprobe.analyses.statistics import scoring
from jaxprobe.analyses.statistics.intervals import sign_flip_test
from jaxprobe.results.predictions import Answers
from jaxprobe.results.tables import Row

_RESAMPLES = 2000
_TAIL = 0.025

# 1 for a right vote and 0 for a wrong one; between them for a mean over seeds.
Hits = Float[np.ndarray, "*probe voter"]


def balanced_accuracy(task: HeldOutFeature, hits: Hits) -> Float[np.ndarray, "*probe"]:
    """The mean over classes of the share of their languages that are right."""
    return hits @ (1 / np.bincount(task.labels)[task.labels] / task.classes)


class Resamples:
    """A Bayesian bootstrap of a feature's languages, on which all its probes are compared.

    A resample weights each language by its own exponential draw times its family's. Resampling
    families alone gives far too narrow an interval when one family holds half the languages.
    """

    def __init__(self, task: HeldOutFeature, level: Level) -> None:
        families = level.atlas.families
        weights = _exponentials(0, int(task.languages.max()) + 1)[:, task.languages]
        if level.settings.resample == "families":
            weights = weights * _exponentials(1, len(families))[:, families[task.languages]]
        totals = weights @ np.eye(task.classes)[task.labels]
        shares = weights / totals[:, task.labels] / task.classes
        # Each class gains one imagined language, which takes the side of the bound. So votes that
        # are all right still have an interval, as they do in Clopper and Pearson's.
        imagined = _exponentials(2, task.classes)
        real = totals / (totals + imagined)
        self._real_shares = shares * real[:, task.labels]
        self._imagined_share = 1 - real.mean(1)

    def interval(self, hits: Hits) -> tuple[float, float]:
        """A 95% interval for one probe's balanced accuracy."""
        return self._bounds(hits, worst=0)

    def difference_interval(self, hits: Hits, rival_hits: Hits) -> tuple[float, float]:
        """A 95% interval for one probe's lead over another, on the same languages."""
        return self._bounds(hits - rival_hits, worst=-1)

    def _bounds(self, values: Hits, worst: int) -> tuple[float, float]:
        real = self._real_shares @ values
        low = np.quantile(real + worst * self._imagined_share, _TAIL)
        return float(low), float(np.quantile(real + self._imagined_share, 1 - _TAIL))


# A feature's probes are scored one after another.
@functools.lru_cache(maxsize=4)
def resamples(level: Level, feature: HeldOutFeature) -> Resamples:
    return Resamples(feature, level)


@functools.lru_cache(maxsize=32)
def _exponentials(stream: int, count: int) -> Float[np.ndarray, "resample count"]:
    """Fixed draws, so that an interval depends on nothing but the votes. More extend fewer."""
    return np.random.default_rng(stream).exponential(size=(count, _RESAMPLES)).T


def vote_hits(voter: str, feature: HeldOutFeature, votes: Int[np.ndarray, "voter"]) -> Hits:
    """Held out, a majority vote can fall below chance, which would flatter its rivals."""
    hits = (votes == feature.labels).astype(float)
    if voter == "majority" and balanced_accuracy(feature, hits) < 1 / feature.classes:
        return np.full(len(hits), 1 / feature.classes)
    return hits


def score_votes(
    key: Row, metric: str, feature: HeldOutFeature, level: Level, votes: Int[np.ndarray, "voter"]
) -> Row:
    """Balanced accuracy, which is nan if the languages lack some class."""
    if len(set(feature.labels)) < feature.classes:
        return key.scored(metric, np.nan, len(votes))
    hits = vote_hits(key.encoder, feature, votes)
    row = key.scored(metric, float(balanced_accuracy(feature, hits)), len(hits))
    return row.within(resamples(level, feature).interval(hits))


@scoring.scores_for.register
def _score_held_out(task: HeldOutTask, answers: Answers) -> Iterator[Row]:
    yield score_votes(answers.key, task.metric, task.feature, task.level, answers.predictions)


@compare.contrast_for.register(HeldOutTask)
def _contrast_by_family(task: HeldOutTask, first: Seeds, second: Seeds) -> Contrast:
    """The test flips the signs of whole families, whose languages tend to agree."""
    feature, level = task.feature, task.level
    hits, rival_hits = (
        np.mean([items.label == items.prediction for items in seeds], 0)
        for seeds in (first, second)
    )
    shares = (hits - rival_hits) / np.bincount(feature.labels)[feature.labels]
    by_family = level.settings.resample == "families"
    units = level.atlas.families[feature.languages] if by_family else feature.languages
    return Contrast(
        float(balanced_accuracy(feature, hits - rival_hits)),
        resamples(level, feature).difference_interval(hits, rival_hits),
        sign_flip_test(np.bincount(units, shares)),
        len(hits),
    )
