"""The `controls` test: whether scores follow a feature more closely than redrawn labels.

The statistic is the correlation of scores and labels once the confounds are taken out of both, at
the layer where it is highest. Every draw is refitted and picks its own best layer.
"""

from collections.abc import Iterator, Sequence

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxprobe.analyses.held_out.confounds import Variances, confound_covariance, contrast_matrix
from jaxprobe.analyses.held_out.evidence import Evidence
from jaxprobe.analyses.held_out.ridge import Sweep, class_scores, one_hot
from jaxprobe.analyses.statistics.intervals import holm
from jaxprobe.system.hashing import digest
from jaxprobe.tasks.held_out.atlas import Atlas
from jaxprobe.tasks.held_out.features import HeldOutFeature, Level
from jaxprobe.tasks.held_out.settings import HeldOutSettings

# Ancestry needs little, because the redrawn labels allow for it as well.
_VARIANCES = Variances(script=30, nearness=10)
_LEAST_RETAINED = 2 / 3
# Drawing stops at this many draws that do as well as the feature (Besag & Clifford 1991).
_ENOUGH_RIVALS = 10
_FIRST_BATCH, _LARGEST_BATCH = 64, 1024
_ATTEMPTS_PER_DRAW = 100
_ROUNDING = 1e-5

Members = Float[np.ndarray, "draw class voter"]


class Inheritance:
    """Labels redrawn along the family tree: inherited like a feature's own, and otherwise random.

    Each family draws a value. Each branch, then each language, keeps it or draws afresh.

    The rates of keeping reproduce how often the feature agrees within branches and families.
    """

    def __init__(self, task: HeldOutFeature, atlas: Atlas) -> None:
        self._families = np.unique(atlas.families[task.languages], return_inverse=True)[1]
        self._branches = np.unique(atlas.branches[task.languages], return_inverse=True)[1]
        self._shares = np.bincount(task.labels) / len(task.labels)
        same_family = self._families[:, None] == self._families
        same_branch = self._branches[:, None] == self._branches
        others = ~np.eye(len(task.labels), dtype=bool)
        # Two languages agree beyond chance if both kept the value of their last common ancestor.
        from_family = self._excess_agreement(task, same_family & ~same_branch) ** 0.5
        from_branch = self._excess_agreement(task, same_branch & others) ** 0.5
        self.language_keeps = max(from_branch, from_family)
        self.branch_keeps = from_family / self.language_keeps if from_family else 0.0

    def _excess_agreement(
        self, task: HeldOutFeature, pairs: Bool[np.ndarray, "voter voter"]
    ) -> float:
        if not pairs.any():
            return 0.0
        chance = self._shares @ self._shares
        agreement = (task.labels[:, None] == task.labels)[pairs].mean()
        return max(0.0, float((agreement - chance) / (1 - chance)))

    def draw(self, count: int, random: np.random.Generator) -> Int[np.ndarray, "draw voter"]:
        def fresh(nodes: Int[np.ndarray, "voter"]) -> np.ndarray:
            uniform = random.random((count, nodes.max() + 1))
            return np.searchsorted(self._shares.cumsum()[:-1], uniform)[:, nodes]

        labels = fresh(self._families)
        for nodes, keeps in (
            (self._branches, self.branch_keeps),
            (np.arange(len(self._branches)), self.language_keeps),
        ):
            kept = random.random((count, nodes.max() + 1))[:, nodes] < keeps
            labels = np.where(kept, labels, fresh(nodes))
        return labels


def weigh(level: Level, layers: Sequence[Sweep]) -> list[Evidence]:
    """For each of the level's tasks, with Holm's correction."""
    similarity = np.mean([layer.similarity for layer in layers], 0)
    covariance = confound_covariance(level.atlas, similarity, _VARIANCES)
    found = [
        _weigh_feature(np.array([layer.maps[index] for layer in layers]), task, level, covariance)
        for index, task in enumerate(level.tasks)
    ]
    adjusted = holm(np.array([evidence.p for evidence in found])).tolist()
    return [own._replace(adjusted_p=p) for own, p in zip(found, adjusted, strict=True)]


def _weigh_feature(
    maps: Float[np.ndarray, "layer voter voter"],
    task: HeldOutFeature,
    level: Level,
    covariance: Float[np.ndarray, "language language"],
) -> Evidence:
    atlas, groups, settings = level.atlas, level.groups[task.languages], level.settings
    to_contrasts = contrast_matrix(covariance[np.ix_(task.languages, task.languages)])
    batches = _redrawn(task, Inheritance(task, atlas), groups, settings)
    observed = one_hot(task.labels[None], task.classes)
    # Labels that the confounds explain leave only traces, which can correlate perfectly with the
    # traces in the scores. So labels that leave less than a usual draw count for less.
    usual = np.median(_lengths(_contrasts(next(batches, observed), to_contrasts)))

    def correlations(members: Members) -> Float[np.ndarray, "layer draw"]:
        labels = _contrasts(members, to_contrasts)
        scores = _contrasts(class_scores(maps, members, groups), to_contrasts)
        scale = _lengths(scores) * np.maximum(_lengths(labels), usual)
        return np.vecdot(scores, labels) / np.where(scale > 0, scale, 1)

    by_layer = correlations(observed)[:, 0]
    layer = int(by_layer.argmax())
    as_good = (correlations(batch).max(0) >= by_layer[layer] - _ROUNDING for batch in batches)
    scores = class_scores(maps[[layer]], observed, groups)[0]
    centring = np.eye(len(groups)) - 1 / len(groups)
    whole, left = (_slope(scores, observed, matrix) for matrix in (centring, to_contrasts))
    p = _sequential_p(as_good, settings.draws)
    retained = left / whole if whole > 0 else 0
    return Evidence(layer, p, p, retained, retained >= _LEAST_RETAINED)


def _redrawn(
    task: HeldOutFeature,
    inheritance: Inheritance,
    groups: Int[np.ndarray, "voter"],
    settings: HeldOutSettings,
) -> Iterator[Members]:
    """Batches of draws that have each class in enough groups, as the feature had to."""
    random = np.random.default_rng(int(digest(task.languages.tolist(), task.labels.tolist()), 16))
    in_group = (groups[:, None] == np.unique(groups)).astype(np.float32)
    size, attempts = _FIRST_BATCH, 0
    while attempts < _ATTEMPTS_PER_DRAW * settings.draws:
        members = one_hot(inheritance.draw(size, random), task.classes)
        spread = (members.reshape(-1, len(groups)) @ in_group > 0).sum(1).reshape(size, -1)
        if (usable := spread.min(1) >= settings.min_groups).any():
            yield members[usable]
        attempts += size
        size = min(max(attempts, size), _LARGEST_BATCH)


def _sequential_p(as_good: Iterator[np.ndarray], most_draws: int) -> float:
    draws = rivals = 0
    for batch in as_good:
        batch = batch[: most_draws - draws]
        places = np.flatnonzero(batch)
        if rivals + len(places) >= _ENOUGH_RIVALS:
            return _ENOUGH_RIVALS / (draws + int(places[_ENOUGH_RIVALS - rivals - 1]) + 1)
        draws, rivals = draws + len(batch), rivals + len(places)
        if draws == most_draws:
            break
    return (rivals + 1) / (draws + 1)


def _contrasts(
    values: Float[np.ndarray, "*draw class voter"], matrix: Float[np.ndarray, "voter contrast"]
) -> Float[np.ndarray, "*draw flat"]:
    centred = values - values.mean(-2, keepdims=True)
    return (centred.reshape(-1, len(matrix)) @ matrix).reshape(*values.shape[:-2], -1)


def _lengths(vectors: Float[np.ndarray, "*draw flat"]) -> Float[np.ndarray, "*draw"]:
    return np.sqrt(np.vecdot(vectors, vectors))


def _slope(scores: Members, members: Members, matrix: Float[np.ndarray, "voter contrast"]) -> float:
    labels = _contrasts(members, matrix)[0]
    return float(_contrasts(scores, matrix)[0] @ labels / (labels @ labels))
