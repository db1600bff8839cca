"""Ancestry, script and area, found without any labels, and taking them out.

Scripts and sharply bounded areas are taken out whole. The rest is a covariance of languages, which
generalised least squares takes out. What is left are contrasts between languages that are written
alike, and are related or close together.
"""

import itertools
from typing import NamedTuple

import numpy as np
import scipy
from jaxtyping import Bool, Float, Int

from jaxprobe.analyses.held_out.areas import Sets, Square, find_areas
from jaxprobe.analyses.held_out.ridge import LabelMap
from jaxprobe.analyses.held_out.tasks.atlas import Atlas

# Each confound's variance, where a language's own is 1. The larger, the more fully it is removed.
# The error rates in docs/results.md are those of these constants.
_FAMILY, _BRANCH, _LINEAGE, _NEARNESS, _CONTACT = 1, 0.5, 10, 30, 100
_NEARNESS_KILOMETRES = (1000, 3000)
_ROUNDING = 1e-5


class Confounds(NamedTuple):
    """Covariances are without each language's own variance."""

    # The scripts of one language have one number.
    units: Int[np.ndarray, "language"]
    families: Sets
    scripts: Sets
    recorded: Square
    # These come from one layer's vectors too.
    with_contact: Square
    areas: Sets
    similarity: Square

    def among(self, languages: Int[np.ndarray, "voter"]) -> "Confounds":
        """An area within one family is left out, since no held-out probe can learn it."""
        both, families = np.ix_(languages, languages), self.families[:, languages]
        areas = self.areas[:, languages]
        return Confounds(
            self.units[languages],
            families,
            self.scripts[:, languages],
            self.recorded[both],
            self.with_contact[both],
            areas[(areas @ families.T).sum(1) > 1],
            self.similarity[both],
        )


def find_confounds(
    atlas: Atlas, similarity: Square, chosen: Bool[np.ndarray, "language"]
) -> Confounds:
    """`similarity` is that of the vectors. Only the chosen languages have a say in the areas."""
    families, branches, scripts = map(_sets, (atlas.families, atlas.branches, atlas.scripts))
    nearness = [_nearness(atlas, reach) for reach in _NEARNESS_KILOMETRES]
    recorded = (
        _FAMILY * (families.T @ families)
        + _BRANCH * (branches.T @ branches)
        + _LINEAGE * _cosines(atlas.shared_ancestors)
        + _NEARNESS * sum(nearness)
    )
    # Languages that are near and have like vectors have probably been in contact.
    with_contact = recorded + _CONTACT * _cosines(similarity) * nearness[0]
    own_atlas = Atlas(list(itertools.compress(atlas.languages, chosen)))
    found = find_areas(similarity[np.ix_(chosen, chosen)], own_atlas)
    areas = np.zeros((len(found), len(atlas)), bool)
    areas[:, chosen] = found
    units = atlas.groups("language")
    return Confounds(units, families, scripts, recorded, with_contact, areas, similarity)


class Contrasts:
    """What is left of languages' values without a covariance, and without each set's own mean."""

    def __init__(self, units: Int[np.ndarray, "voter"], covariance: Square, sets: Sets) -> None:
        # The scripts of a language are one witness and not two, so their scores are averaged.
        self._members = _sets(units).T.astype(np.float32)
        self._averaging = self._members / self._members.sum(0)
        covariance = self._averaging.T @ covariance @ self._averaging
        axes, sizes, _ = np.linalg.svd((sets @ self._averaging).T.astype(float))
        spans = np.hsplit(axes, [np.count_nonzero(sizes > _ROUNDING)])
        (_, whole), (variances, left) = (np.linalg.eigh(own.T @ covariance @ own) for own in spans)
        self.patterns = np.c_[spans[1] @ left, spans[0] @ whole].astype(np.float32)
        # Generalised least squares. A language's own variance is 1.
        self.weights = np.pad((1 + variances) ** -0.5, (0, len(whole))).astype(np.float32)

    @property
    def from_languages(self) -> Float[np.ndarray, "voter pattern"]:
        return self._averaging @ self.patterns * self.weights

    def of_labels(
        self, labellings: Int[np.ndarray, "case voter"], classes: int
    ) -> Float[np.ndarray, "case class pattern"]:
        # One-hot labels add up to 1, so one row fewer holds them all.
        labels = scipy.linalg.helmert(classes).astype(np.float32).T[labellings].mT @ self._averaging
        return (labels - labels.mean(-1, keepdims=True)) @ self.patterns

    def to_scores(self, map_: LabelMap) -> Float[np.ndarray, "pattern pattern"]:
        """Takes the patterns of labels to those of their held-out scores."""
        return (self._members @ self.patterns).T @ map_.T @ (self._averaging @ self.patterns)


def _sets(groups: Int[np.ndarray, "language"]) -> Sets:
    return np.unique(groups)[:, None] == groups


def _cosines(products: Square) -> Square:
    lengths = np.sqrt(np.where(products.diagonal() > 0, products.diagonal(), 1))
    return products / np.outer(lengths, lengths)


def _nearness(atlas: Atlas, kilometres: float) -> Square:
    return np.exp(-0.5 * (atlas.kilometres / kilometres) ** 2) * atlas.located
