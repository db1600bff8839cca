"""Areas: territories on the map whose borders the vectors themselves draw.

A smooth function of location cannot follow a sharp border, and no atlas lists them all. So they are
looked for in the vectors, without the labels. Each feature is then set against the few that could
account for it.

A set of languages is plain in the vectors if they can be read from them. Its *cost* is the squared
length of the shortest weights that give 1 for its members and 0 for the rest.
"""

import numpy as np
import scipy
from jaxtyping import Bool, Float

from jaxprobe.analyses.held_out.tasks.atlas import Atlas

Sets = Bool[np.ndarray, "set language"]
Square = Float[np.ndarray, "language language"]
Points = Float[np.ndarray, "language 3"]

# The error rates in docs/results.md are those of these constants.
# An area is a rival if it costs at most this many times what the feature does.
_DEAREST_RIVAL = 2
# The share of the labels' remaining contrasts that a rival must explain.
_LEAST_EXPLAINED = 0.15
_MOST_RIVALS = 8
# Below this share of the labels' contrasts, the rest is a language or two on a border.
_LEAST_LEFT = 0.08
# Other languages within a territory's outline, per member.
_MOST_HOLES = 0.1
# The search starts from circles around each language, and around points that are spread over the
# globe, whose circles cross a dense region in nearly straight lines.
_SPREAD_CENTRES, _CIRCLE_SIZES = 100, 24
# As shares of the vectors' mean variance: a little noise, and what makes a set free to read.
_NOISE, _FREE = 1e-3, 1e4
_ROUNDING = 1e-6


def find_areas(similarity: Square, atlas: Atlas) -> Sets:
    """The territories of sets that would be less plain with one language more, or one fewer."""
    if atlas.located.sum() < 4 or not similarity.trace() > 0:
        return np.empty((0, len(atlas)), bool)
    sets = _settled(_circles(atlas), _costs(similarity, np.ones((1, len(atlas)))))
    points = atlas.points[atlas.located]
    sets = sets[~sets.all(1) & _are_in_one_piece(sets[:, atlas.located], points)]
    holes = np.zeros_like(sets)
    for hole, members in zip(holes, sets[:, atlas.located], strict=True):
        hole[atlas.located] = _enclosed(members, points)
    # An exception within a region is evidence for a feature, so it may not be cut out of it.
    return _distinct((sets | holes)[holes.sum(1) <= _MOST_HOLES * sets.sum(1)])


def rivals(
    areas: Sets,
    classes: Sets,
    similarity: Square,
    scripts: Sets,
    to_contrasts: Float[np.ndarray, "language contrast"],
) -> tuple[int, ...] | None:
    """The areas that best explain a feature's classes, among those that are about as plain.

    Any labels are like a few of the many areas by chance. But if the vectors hold the feature
    itself, it is plainer than those areas are. None means that they leave too little to test.
    """
    costs = _costs(similarity, scripts)
    own, theirs = (np.vecdot(sets @ costs, sets) for sets in (classes, areas))
    candidates = np.flatnonzero(theirs <= _DEAREST_RIVAL * own.max())
    labels, borders, chosen = classes @ to_contrasts, areas[candidates] @ to_contrasts, list[int]()
    whole = np.square(labels).sum()
    while len(chosen) < min(_MOST_RIVALS, len(candidates)):
        lengths = np.sqrt(np.maximum(np.vecdot(borders, borders), _ROUNDING))
        explained = np.square(borders @ labels.T).sum(1) / lengths**2
        best = explained.argmax()
        if explained[best] < max(_LEAST_EXPLAINED * np.square(labels).sum(), _ROUNDING):
            break
        chosen.append(int(candidates[best]))
        unit = borders[best] / lengths[best]
        labels, borders = (part - np.outer(part @ unit, unit) for part in (labels, borders))
    return tuple(chosen) if np.square(labels).sum() >= _LEAST_LEFT * whole else None


def _costs(similarity: Square, free: Float[np.ndarray, "set language"]) -> Square:
    """A set's cost is this quadratic form of its indicator."""
    scaled = similarity / (similarity.diagonal().mean() or 1)
    return np.linalg.inv(scaled + _NOISE * np.eye(len(scaled)) + (_FREE * free.T) @ free)


def _circles(atlas: Atlas) -> Sets:
    steps = np.arange(_SPREAD_CENTRES) + 0.5
    heights, turns = 1 - 2 * steps / _SPREAD_CENTRES, np.pi * (1 + 5**0.5) * steps
    spread = np.c_[np.sqrt(1 - heights**2)[:, None] * np.c_[np.cos(turns), np.sin(turns)], heights]
    nearness = np.r_[atlas.points[atlas.located], spread] @ atlas.points.T
    ranks = np.where(atlas.located, -nearness, np.inf).argsort(1, kind="stable").argsort(1)
    sizes = np.unique(np.geomspace(2, 2 / 3 * atlas.located.sum(), _CIRCLE_SIZES).round())
    return _distinct((ranks[:, None] < sizes[:, None]).reshape(-1, len(atlas)))


def _settled(sets: Sets, costs: Square) -> Sets:
    """Each set takes in or leaves out its worst-read language, for as long as that helps."""
    sets, moving, pulls = sets.copy(), np.arange(len(sets)), sets @ costs
    while len(moving):
        # How far each language's reading from all the others lies towards the other side.
        errors = np.where(sets[moving], pulls, -pulls) / costs.diagonal()
        goes_on = errors.max(1) > 0.5 + _ROUNDING
        moving, worst = moving[goes_on], errors.argmax(1)[goes_on]
        sets[moving, worst] ^= True
        pulls = pulls[goes_on] + np.where(sets[moving, worst], 1, -1)[:, None] * costs[worst]
    return _distinct(sets)


def _distinct(sets: Sets) -> Sets:
    return sets[list({own.tobytes(): number for number, own in enumerate(sets)}.values())]


def _are_in_one_piece(sets: Sets, points: Points) -> Bool[np.ndarray, "set"]:
    # On a sphere, the hull's edges join each point to its neighbours (Delaunay), but for any face
    # that spans an empty hemisphere.
    hull = scipy.spatial.ConvexHull(points, qhull_options="QJ")
    neighbours = np.eye(len(points), dtype=np.float32)
    for corners in hull.simplices[hull.equations[:, 3] < 0]:
        neighbours[np.ix_(corners, corners)] = 1
    reached = sets & (sets.cumsum(1) == 1)
    while ((further := sets & (reached @ neighbours > 0)) != reached).any():
        reached = further
    return sets.any(1) & (reached == sets).all(1)


def _enclosed(
    members: Bool[np.ndarray, "language"], points: Points
) -> Bool[np.ndarray, "language"]:
    """The other languages within their outline."""
    if members.sum() < 4:  # too few to enclose anything
        return np.zeros_like(members)
    # The outline on the globe is where the cone from the Earth's centre meets the surface.
    cone = scipy.spatial.ConvexHull(np.r_[[[0, 0, 0]], points[members]], qhull_options="QJ")
    heights = 0.01 * points @ cone.equations[:, :3].T + cone.equations[:, 3]
    return (heights < -1e-9).all(1) & ~members
