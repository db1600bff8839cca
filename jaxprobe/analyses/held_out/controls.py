"""Controls that use no vectors. Each language is predicted from the other groups' labels."""

import numpy as np
from jaxtyping import Bool, Int

from jaxprobe.analyses.general.baselines import lookups
from jaxprobe.analyses.held_out.tasks.atlas import Atlas
from jaxprobe.analyses.held_out.tasks.features import HeldOutFeature, Level
from jaxprobe.analyses.held_out.tasks.task import HeldOutTask

Groups = Int[np.ndarray, "language"]
Votes = Int[np.ndarray, "voter"]


@lookups.register
def _lookups(task: HeldOutTask) -> dict[str, Votes]:
    return language_votes(task.feature, task.level)


def language_votes(feature: HeldOutFeature, level: Level) -> dict[str, Votes]:
    """With groups held out, languages are counted and not sentences."""
    voters = (majority, nearest_relative, script)
    return {vote.__name__: vote(feature, level.atlas, level.groups) for vote in voters}


def majority(task: HeldOutFeature, atlas: Atlas, groups: Groups) -> Votes:
    return _class_counts(task, _trains_on(task, groups)).argmax(1)


def nearest_relative(task: HeldOutFeature, atlas: Atlas, groups: Groups) -> Votes:
    """The value of the training language that shares most ancestors, and then lies nearest.

    Several that tie, as all do for an isolate with no location, take a majority vote.
    """
    among = np.ix_(task.languages, task.languages)
    kinship = np.where(_trains_on(task, groups), atlas.shared_ancestors[among], -1)
    closest_kin = kinship == kinship.max(1, keepdims=True)
    distances = np.where(closest_kin, atlas.kilometres[among], np.inf)
    nearest = closest_kin & (distances == distances.min(1, keepdims=True))
    return _class_counts(task, nearest).argmax(1)


def script(task: HeldOutFeature, atlas: Atlas, groups: Groups) -> Votes:
    """The class in which the language's script is most common, by share of the class.

    A script that no training language has counts as one with the other scripts but the commonest.
    """
    scripts, trains_on = atlas.scripts[task.languages], _trains_on(task, groups)
    alike = trains_on & (scripts[:, None] == scripts)
    unseen = ~alike.any(1)
    alike[unseen] = trains_on[unseen] & (scripts != np.bincount(scripts).argmax())
    return (_class_counts(task, alike) / _class_counts(task, trains_on)).argmax(1)


def _trains_on(task: HeldOutFeature, groups: Groups) -> Bool[np.ndarray, "voter voter"]:
    return groups[task.languages, None] != groups[task.languages]


def _class_counts(
    task: HeldOutFeature, chosen: Bool[np.ndarray, "voter voter"]
) -> Int[np.ndarray, "voter class"]:
    return chosen @ np.eye(task.classes, dtype=int)[task.labels]
