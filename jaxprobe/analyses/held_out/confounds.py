"""Ancestry, script and area, as a covariance of languages that uses no labels.

Generalised least squares takes them out. What is left are contrasts between languages that are
related, written alike or close together.
"""

import itertools
from typing import NamedTuple

import numpy as np
import scipy
from jaxtyping import Bool, Float, Int

from jaxprobe.analyses.held_out.tasks.atlas import Atlas

Square = Float[np.ndarray, "language language"]


# Each confound's variance, where a language's own is 1. The larger, the more fully it is removed.
# The error rates in docs/results.md are those of these constants.
_FAMILY, _BRANCH, _LINEAGE, _NEARNESS, _CONTACT, _AREA = 1, 0.5, 10, 30, 100, 1000
_SCRIPT = _MEAN = 10_000
_NEARNESS_KILOMETRES = (1000, 3000)
_MOST_CLUSTERS = 16
_LANGUAGES_PER_CLUSTER = 4
# Outsiders allowed within a region's outline, per member.
_INTRUDERS = 0.1


class Confounds(NamedTuple):
    """Covariances, without each language's own variance."""

    # The scripts of one language have one number.
    units: Int[np.ndarray, "language"]
    # From the atlas alone.
    recorded: Square
    # With the borders that one layer's vectors draw, which the atlas does not know.
    with_areas: Square


def find_confounds(
    atlas: Atlas, similarity: Square, chosen: Bool[np.ndarray, "language"]
) -> Confounds:
    """`similarity` is that of the vectors. Only the chosen languages have a say in the areas."""
    nearness = [_nearness(atlas, reach) for reach in _NEARNESS_KILOMETRES]
    recorded = (
        _FAMILY * _same(atlas.families)
        + _BRANCH * _same(atlas.branches)
        + _LINEAGE * _cosines(atlas.shared_ancestors)
        + _SCRIPT * _same(atlas.scripts)
        + _NEARNESS * sum(nearness)
        + _MEAN
    )
    # Languages that are near and have like vectors have probably been in contact.
    with_areas = recorded + _CONTACT * _cosines(similarity) * nearness[0]
    among = np.ix_(chosen, chosen)
    areas = find_areas(similarity[among], Atlas(list(itertools.compress(atlas.languages, chosen))))
    with_areas[among] += _AREA * (areas.T.astype(float) @ areas)
    return Confounds(atlas.groups("language"), recorded, with_areas)


def _same(groups: Int[np.ndarray, "language"]) -> Square:
    return groups[:, None] == groups


def _cosines(products: Square) -> Square:
    lengths = np.sqrt(np.where(products.diagonal() > 0, products.diagonal(), 1))
    return products / np.outer(lengths, lengths)


def _nearness(atlas: Atlas, kilometres: float) -> Square:
    return np.exp(-0.5 * (atlas.kilometres / kilometres) ** 2) * atlas.located


def find_areas(
    similarity: Float[np.ndarray, "language language"], atlas: Atlas
) -> Bool[np.ndarray, "area language"]:
    """The large clusters of the languages' vectors that have a territory to themselves.

    A smooth function of location cannot follow a sharp border. So the borders that the vectors
    themselves draw are found here, without the labels, and treated as confounds too.
    """
    lengths = similarity.diagonal()
    distances = np.sqrt(np.maximum(lengths[:, None] + lengths - 2 * similarity, 0))
    tree = scipy.cluster.hierarchy.ward(distances[np.triu_indices(len(atlas), 1)])
    nodes = list(np.eye(len(atlas), dtype=bool))
    merges = tree[:, :2].astype(int)
    for first, second in merges:
        nodes.append(nodes[first] | nodes[second])
    splits = min(_MOST_CLUSTERS, len(atlas) // _LANGUAGES_PER_CLUSTER) - 1
    clusters = [nodes[node] & atlas.located for node in merges[len(merges) - splits :].flat]
    areas = [cluster for cluster in clusters if _has_own_territory(cluster, atlas)]
    return np.array(areas, bool).reshape(-1, len(atlas))


def _has_own_territory(members: Bool[np.ndarray, "language"], atlas: Atlas) -> bool:
    if members.sum() < 4:  # too few to enclose anything
        return bool(members.any())
    # The outline on the globe is where the cone from the Earth's centre meets the surface.
    cone = scipy.spatial.ConvexHull(np.r_[[[0, 0, 0]], atlas.points[members]], qhull_options="QJ")
    near_centre = 0.01 * atlas.points[atlas.located & ~members]
    inside = (near_centre @ cone.equations[:, :3].T + cone.equations[:, 3] < -1e-9).all(1)
    return bool(inside.sum() <= _INTRUDERS * members.sum())
