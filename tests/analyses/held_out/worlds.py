"""Plain worlds, like those of histories.py, and made-up vectors for them."""

import numpy as np

from jaxprobe.analyses.held_out.ridge import kernel_folds
from jaxprobe.system.devices import precisely
from jaxprobe.vectors.matrices import ArrayVectors

WIDTH, SENTENCES = 32, 8


def _embed(groups, random):
    return random.normal(size=(groups.max() + 1, WIDTH))[groups]


def _passed_down(steps, least_kept, random):
    """Each group of each step keeps its parent's value, or draws one afresh."""

    def labels(shares, count):
        state = random.random((count, steps[0].max() + 1))[:, steps[0]]
        for nodes in steps[1:]:
            keeps, fresh = random.random((2, count, nodes.max() + 1))[:, :, nodes]
            state = np.where(keeps < random.uniform(*least_kept, (count, 1)), state, fresh)
        return np.searchsorted(np.cumsum(shares)[:-1], state)

    return labels


def _by_group(groups, random):
    return _embed(groups, random), _passed_down(
        [groups, np.arange(len(groups))], (0.7, 1.1), random
    )


def ancestry(atlas, random):
    steps = [atlas.families, atlas.subgroups(1), atlas.subgroups(2), np.arange(len(atlas))]
    means = _embed(atlas.families, random) + _embed(atlas.branches, random)
    return means, _passed_down(steps, (0.6, 1), random)


def script(atlas, random):
    return _by_group(atlas.scripts, random)


def regions(atlas, random):
    """Sharp borders: each language belongs to the nearest of 4 to 12 centres."""
    centres = random.choice(len(atlas), random.integers(4, 13), replace=False)
    return _by_group(atlas.kilometres[:, centres].argmin(1), random)


CONFOUNDED = (ancestry, script, regions)


def background(atlas, random):
    """Ancestry, script, region and each language's own peculiarities, all at once."""
    confounds = sum(world(atlas, random)[0] for world in CONFOUNDED)
    return 0.3 * confounds + 0.7 * random.normal(size=confounds.shape)


def folds(level, means, random, noise=0.3):
    """Of a layer that adds noise to each language and sentence."""
    rows = np.arange(len(means) * SENTENCES).reshape(len(means), 2, -1).swapaxes(0, 1)
    array = np.repeat(means + noise * random.normal(size=means.shape), SENTENCES, 0)
    vectors = ArrayVectors(array + 0.5 * random.normal(size=array.shape))
    with precisely():
        everyone = np.ones(len(means), bool)
        return list(kernel_folds(vectors, rows, level.groups, everyone, 0.3, True))
