"""Simulated vectors and labels on a given set of languages. The tests were tuned on these."""

import itertools

import numpy as np

from jaxprobe.analyses.held_out.ridge import sweep
from jaxprobe.vectors.matrices import ArrayVectors

WIDTH, SENTENCES, LAYERS = 32, 8, 3


def inherit(parents, shares, keeps, random):
    fresh = random.choice(len(shares), len(parents), p=shares)
    return np.where(random.random(len(parents)) < keeps, parents, fresh)


def embed(groups, random):
    return random.normal(size=(groups.max() + 1, WIDTH))[groups]


def tree_labels(atlas, shares, random, keeps=None):
    """Passed down through family, subfamily, genus and language."""
    labels = random.choice(len(shares), len(atlas), p=shares)[atlas.families]
    for nodes in (atlas.subgroups(1), atlas.subgroups(2), np.arange(len(atlas))):
        parents = labels[np.unique(nodes, return_index=True)[1]]
        rate = random.uniform(0.6, 1) if keeps is None else keeps
        labels = inherit(parents, shares, rate, random)[nodes]
    return labels


# A world gives each language's mean vector, and a function from class shares to labels.


def ancestry(atlas, random):
    means = embed(atlas.families, random) + embed(atlas.branches, random)
    return means, lambda shares: tree_labels(atlas, shares, random)


def by_group(groups, random):
    def labels(shares):
        own = random.choice(len(shares), groups.max() + 1, p=shares)[groups]
        return inherit(own, shares, min(1, random.uniform(0.7, 1.1)), random)

    return embed(groups, random), labels


def by_field(fields, random):
    fields = (fields - fields.mean(0)) / np.sqrt(fields.var(0).sum())

    def labels(shares):
        heights = fields @ random.normal(size=fields.shape[1])
        own = np.searchsorted(np.quantile(heights, np.cumsum(shares)[:-1]), heights)
        return inherit(own, shares, min(1, random.uniform(0.7, 1.1)), random)

    return fields @ random.normal(size=(fields.shape[1], WIDTH)), labels


def script(atlas, random):
    return by_group(atlas.scripts, random)


def regions(atlas, random):
    """Sharp borders: each language belongs to the nearest of 4 to 12 centres."""
    centres = random.choice(len(atlas), random.integers(4, 13), replace=False)
    return by_group(atlas.kilometres[:, centres].argmin(1), random)


def coordinates(atlas, random):
    return by_field(atlas.points, random)


def waves(atlas, random):
    """Twelve smooth fields that change over about 1,600 km."""
    phases = 4 * atlas.points @ random.normal(size=(3, 12)) + random.uniform(0, 2 * np.pi, 12)
    return by_field(np.cos(phases), random)


def mixed(atlas, random):
    """The vectors hold ancestry, script and region. Each feature follows one of them."""
    means, draws = zip(*(one(atlas, random) for one in (ancestry, script, regions)), strict=True)
    return sum(means), lambda shares: draws[random.integers(len(draws))](shares)


def rough(atlas, random):
    """As `mixed`, but each language really lies some 500 km from where the atlas has it."""
    moved = [
        one._replace(location=one.location and tuple(one.location + random.normal(0, 3.5, 2)))
        for one in atlas.languages
    ]
    return mixed(type(atlas)(moved), random)


# The set on which the constants of the conditional test were chosen.
CONFOUNDED = (ancestry, script, regions, coordinates, waves, mixed, rough)


def background(atlas, random):
    """Ancestry, script, region and each language's own peculiarities, all at once."""
    confounds, _ = mixed(atlas, random)
    return 0.3 * confounds + 0.7 * random.normal(size=confounds.shape)


def plant(means, labels, strength, random):
    direction = random.normal(size=means.shape[1])
    return means + strength * labels[:, None] * direction / np.linalg.norm(direction)


def sweeps(experiments, means, random, *, noise=0.3, layers=LAYERS):
    """Each layer adds noise to each language and sentence. The experiments share their folds."""
    rows = np.arange(len(means) * SENTENCES).reshape(len(means), 2, -1).swapaxes(0, 1)
    tasks = [task for experiment in experiments for task in experiment.tasks]
    swept = []
    for _ in range(layers):
        array = np.repeat(means + noise * random.normal(size=means.shape), SENTENCES, 0)
        vectors = ArrayVectors(array + 0.5 * random.normal(size=array.shape))
        swept.append(sweep(vectors, rows, experiments[0].groups, tasks, 0.3, standardise=True))
    ends = np.cumsum([0, *(len(experiment.tasks) for experiment in experiments)])
    return [
        [one._replace(maps=one.maps[start:end]) for one in swept]
        for start, end in itertools.pairwise(ends)
    ]
