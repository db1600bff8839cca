"""Regions of the map that an encoder sets apart.

A smooth function of location cannot follow a sharp border. So the borders that the vectors
themselves draw are found here, without the labels, and treated as confounds too.
"""

import numpy as np
import scipy
from jaxtyping import Bool, Float

from jaxprobe.tasks.held_out.atlas import Atlas

_MOST_CLUSTERS = 16
_LANGUAGES_PER_CLUSTER = 4
# Outsiders allowed within a region's outline, per member.
_INTRUDERS = 0.1


def find_areas(
    similarity: Float[np.ndarray, "language language"], atlas: Atlas
) -> Bool[np.ndarray, "area language"]:
    """The large clusters of the languages' vectors that have a territory to themselves."""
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
