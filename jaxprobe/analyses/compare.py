"""`compare`: the difference in accuracy between two encoders on the same test sentences.

The unit is the sentence in the sentence tasks and the language in typology. Each unit's accuracy
is averaged over the seeds first. The test asks how often flipping the signs of the units'
differences gives as large a sum, which for sentences and one seed is McNemar's exact test.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import scipy

from jaxprobe.analyses.intervals import difference_interval
from jaxprobe.analyses.rows import Row

NAME = "compare"
_MOST_UNITS_TO_ENUMERATE = 16


class Contrast(NamedTuple):
    metric: str
    difference: float
    interval: tuple[float, float]
    p_value: float
    units: int


def accuracy_contrast(differences: np.ndarray) -> Contrast:
    interval, p_value = difference_interval(differences), sign_flip_test(differences)
    return Contrast("accuracy_difference", differences.mean(), interval, p_value, len(differences))


def compare(
    keys: Iterable[Row],
    depths: Mapping[str, int],
    contrast: Callable[[list[Row], list[Row]], Contrast],
) -> Iterator[Row]:
    """Rows for each two encoders of `depths`. `contrast` is given each one's keys, one a seed."""
    seeds: dict[Row, list[Row]] = defaultdict(list)
    for key in keys:
        seeds[key._replace(seed=None, value=0)].append(key)
    for first, second in itertools.combinations(sorted(depths), 2):
        contrasts: dict[Row, Contrast] = {}
        for key in (key for key in seeds if key.encoder == first):
            layer = _matching_layer(key.layer, depths[first], depths[second])
            if (other := key._replace(encoder=second, layer=layer)) in seeds:
                condition = " ".join(filter(None, [key.condition, f"{second}:{layer}"]))
                row = key._replace(analysis=NAME, condition=condition)
                contrasts[row] = contrast(seeds[key], seeds[other])
        adjusted = scipy.stats.false_discovery_control([one.p_value for one in contrasts.values()])
        for (row, one), q_value in zip(contrasts.items(), adjusted, strict=True):
            yield row.scored(one.metric, one.difference, one.units).within(one.interval)
            yield row.scored("p_value", one.p_value, one.units)
            yield row.scored("q_value", q_value, len(contrasts))


def _matching_layer(layer: str, depth: int, other_depth: int) -> str:
    """The tops of two encoders are compared whatever their depths, and other layers by name."""
    return str(other_depth) if layer == str(depth) else layer


def sign_flip_test(differences: np.ndarray) -> float:
    """A two-sided p-value: exact where that is cheap, and else from the normal limit."""
    nonzero = differences[np.abs(differences) > 1e-12]
    if not len(nonzero):
        return 1.0
    sizes, total = np.abs(nonzero), abs(nonzero.sum())
    if np.allclose(sizes, sizes[0]):
        return float(scipy.stats.binomtest(int((nonzero > 0).sum()), len(nonzero)).pvalue)
    if len(nonzero) <= _MOST_UNITS_TO_ENUMERATE:
        sums = np.array(list(itertools.product((-1, 1), repeat=len(sizes)))) @ sizes
        return float(np.mean(np.abs(sums) >= total - 1e-12))
    return float(2 * scipy.stats.norm.sf(total / np.linalg.norm(sizes)))
