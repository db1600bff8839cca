"""Worlds that grow from a history of change and contact.

Each gives the languages' mean vectors, and a function from class shares to any number of
labellings. Vectors and labels never depend on each other, only on the same confound.
"""

import numpy as np

from jaxprobe.analyses.held_out.tasks.atlas import Atlas

WIDTH = 64


def _steps(atlas):
    """The groups at every depth of the tree, and then the languages."""
    deepest = max(len(language.lineage) for language in atlas.languages)
    return [*map(atlas.subgroups, range(max(deepest, 1))), atlas.groups("language")]


def _bent(means, random):
    """Through a random layer of a network, so that no confound is a plain sum."""
    means = (means - means.mean(0)) / means.std()
    return 1.5 * np.tanh(
        means @ random.normal(size=(means.shape[1], WIDTH)) / means.shape[1] ** 0.5
    )


def _cut(heights, shares, random):
    """Classes by rank, after noise of a random size. `heights` has a row for each labelling."""
    sizes = random.uniform(0, 0.7, (len(heights), 1)) * heights.std(1, keepdims=True)
    ranks = (heights + sizes * random.logistic(size=heights.shape)).argsort(1).argsort(1)
    return np.searchsorted(np.cumsum(shares)[:-1], (ranks + 0.5) / heights.shape[1])


def _following(traits, weights, random):
    """A world in which vectors and labels both follow these traits of the languages."""
    return _bent(traits, random), lambda shares, count: _cut(
        weights(size=(count, traits.shape[1])) @ traits.T, shares, random
    )


def descent(atlas, random):
    """Vectors drift with heavy tails, and labels jump, along branches of random lengths."""
    steps = _steps(atlas)
    lengths = [random.exponential(2 / len(steps), nodes.max() + 1) for nodes in steps]
    lengths[0] += 1
    drift = sum(
        (own[:, None] ** 0.5 * random.standard_t(4, (len(own), WIDTH)))[nodes]
        for nodes, own in zip(steps, lengths, strict=True)
    )

    def labels(shares, count):
        rates, state = random.lognormal(-1.2, 0.8, (count, 1)), np.zeros((count, len(atlas)))
        for depth, (nodes, own) in enumerate(zip(steps, lengths, strict=True)):
            jumps = (random.exponential(size=(count, len(own))) < rates * own) | (depth == 0)
            state = np.where(jumps[:, nodes], random.random(jumps.shape)[:, nodes], state)
        return np.searchsorted(np.cumsum(shares)[:-1], state)

    return _bent(drift, random), labels


def writing(atlas, random):
    """Scripts resemble each other by degrees, and make a value likelier without deciding it."""
    traits = random.normal(size=(atlas.scripts.max() + 1, 4))[atlas.scripts]
    return _following(traits, random.normal, random)


def trends(atlas, random):
    """Smooth: latitude, and nearness to six centres whose reach is 1,000 to 6,000 km."""
    centres = atlas.points[random.choice(np.flatnonzero(atlas.located), 6)]
    distances = 6371 * np.linalg.norm(atlas.points[:, None] - centres, axis=2)
    fields = np.c_[atlas.points[:, 2], np.exp(-distances / random.uniform(1000, 6000, 6))]
    return _following(fields / fields.std(0), random.normal, random)


def borders(atlas, random):
    """Five great circles, each through two languages. Sides of them add up."""
    ends = atlas.points[random.choice(np.flatnonzero(atlas.located), (2, 5), replace=False)]
    sides = (atlas.points @ np.cross(*ends).T > 0).astype(float)
    return _following(sides, random.laplace, random)


def contact(atlas, random):
    """After descent, languages borrow words and values from the same few neighbours."""
    means, inherited = descent(atlas, random)
    ties = np.exp(-atlas.kilometres / 700) * random.exponential(size=atlas.kilometres.shape)
    ties = ties / ties.sum(1, keepdims=True)

    # A stock of each language's lenders, drawn once, since that is the dearest step.
    lenders = np.array([random.choice(len(atlas), 256, p=own) for own in ties])
    languages = np.arange(len(atlas))

    def labels(shares, count):
        state = inherited(shares, count)
        for _ in range(3):
            chosen = lenders[languages, random.integers(256, size=state.shape)]
            lent = np.take_along_axis(state, chosen, 1)
            state = np.where(random.random(state.shape) < 0.3, lent, state)
        return state

    return np.linalg.matrix_power(0.7 * np.eye(len(atlas)) + 0.3 * ties, 3) @ means, labels


def blend(atlas, random):
    """The vectors hold all five. Parts of the world take a feature from different ones."""
    means, draws = zip(*(one(atlas, random) for one in _SINGLE), strict=True)

    def labels(shares, count):
        kinds = random.integers(len(draws), size=2)
        first, second = (draws[kind](shares, count) for kind in kinds)
        return np.where(random.random(first.shape)[:, atlas.branches] < 0.7, first, second)

    return sum(means) / len(means) ** 0.5, labels


def misrecorded(atlas, random):
    """A blend, of which the atlas is a poor record.

    Each language really lies some 400 km away, one in twenty belongs to another's branch, and
    some families are related.
    """
    families = sorted({one.lineage[:1] for one in atlas.languages})
    stocks = dict(zip(families, random.integers(len(families), size=len(families)), strict=True))
    true = []
    for one in atlas.languages:
        kin = atlas.languages[random.integers(len(atlas))] if random.random() < 0.05 else one
        location = one.location and tuple(one.location + random.laplace(0, 2.2, 2))
        lineage = (str(stocks[kin.lineage[:1]]), *kin.lineage)
        true.append(one._replace(lineage=lineage, location=location))
    return blend(Atlas(true), random)


_SINGLE = (descent, writing, trends, borders, contact)
CONFOUNDED = (*_SINGLE, blend, misrecorded)
