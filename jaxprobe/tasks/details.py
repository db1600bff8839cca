"""What scoring must know of a labelled task's test items, besides their labels."""

import weakref

import numpy as np
import pandas as pd
from jaxtyping import Shaped

from jaxprobe.tasks.labelled import LabelledTask

DETAILS = np.dtype(
    [
        # Items with the same number are not independent.
        ("unit", np.int32),
        # Which probe answers for it, from 0.
        ("fold", np.int16),
        # Whether training has it too.
        ("overlap", bool),
        # Whether it is a word that the encoder cannot tell from a neighbour.
        ("shared_word", bool),
    ]
)

_known = weakref.WeakKeyDictionary[LabelledTask, np.ndarray]()


def details_of(task: LabelledTask) -> Shaped[np.ndarray, "answer"]:
    """A record for each row of `task.scored`."""
    if task not in _known:
        rows, sizes = task.scored.rows, [len(fold.test) for fold in task.folds]
        details = np.zeros(len(rows), DETAILS)
        details["unit"] = pd.factorize(task.bundles[rows])[0]
        details["fold"] = np.repeat(np.arange(len(sizes)), sizes)
        details["overlap"] = task.overlap
        if task.shared_words is not None:
            details["shared_word"] = task.shared_words[rows]
        _known[task] = details
    return _known[task]
