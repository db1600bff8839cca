"""A feature to hold out: the languages and classes that have enough independent data."""

import dataclasses
import functools
import itertools
from collections.abc import Mapping, Sequence

import numpy as np
from jaxtyping import Bool, Int

from jaxprobe.analyses.held_out.tasks.atlas import Atlas
from jaxprobe.analyses.held_out.tasks.settings import HeldOutSettings


@dataclasses.dataclass(frozen=True, eq=False)
class HeldOutFeature:
    feature: str
    # The feature's value for each class.
    values: tuple[str, ...]
    # Indices into the atlas, ascending. Each language has one vote.
    languages: Int[np.ndarray, "voter"]
    labels: Int[np.ndarray, "voter"]
    # Values that occur in too few groups. Their languages are left out.
    thin_values: tuple[str, ...] = ()

    @property
    def classes(self) -> int:
        return len(self.values)

    def part(self, chosen: Bool[np.ndarray, "voter"]) -> "HeldOutFeature":
        return dataclasses.replace(
            self, languages=self.languages[chosen], labels=self.labels[chosen]
        )


def make_task(
    feature: str,
    values: Mapping[str, str],
    atlas: Atlas,
    groups: Int[np.ndarray, "language"],
    min_groups: int,
) -> HeldOutFeature:
    """Keeps the values, given by language code, that occur in at least `min_groups` groups."""
    given = np.array([values.get(code, "") for code in atlas.codes])
    present = sorted(set(given.tolist()) - {""}, key=_value_order)
    kept = [value for value in present if len(set(groups[given == value])) >= min_groups]
    languages = np.flatnonzero([value in kept for value in given])
    labels = np.array([kept.index(value) for value in given[languages]], int)
    thin = tuple(value for value in present if value not in kept)
    return HeldOutFeature(feature, tuple(kept), languages, labels, thin)


@dataclasses.dataclass(frozen=True, eq=False)
class Level:
    """The features at one level of holding out, which all encoders and controls share."""

    atlas: Atlas
    name: str
    # By feature, then by language code.
    values: Mapping[str, Mapping[str, str]]
    settings: HeldOutSettings
    # If there are any, only these features get verdicts.
    named: Sequence[str] = ()

    @functools.cached_property
    def groups(self) -> Int[np.ndarray, "language"]:
        """Each is held out in turn."""
        return self.atlas.groups(self.name)

    @functools.cached_property
    def all_tasks(self) -> list[HeldOutFeature]:
        return [
            make_task(feature, values, self.atlas, self.groups, self.settings.min_groups)
            for feature, values in self.values.items()
        ]

    @functools.cached_property
    def tasks(self) -> list[HeldOutFeature]:
        """Those with enough data."""
        return [task for task in self.all_tasks if not self.lack(task)]

    def among(self, chosen: Bool[np.ndarray, "language"]) -> "Level":
        """As if no other language had any value."""
        codes = set(itertools.compress(self.atlas.codes, chosen))
        values = {
            feature: {code: value for code, value in given.items() if code in codes}
            for feature, given in self.values.items()
        }
        return dataclasses.replace(self, values=values)

    def widened(self, task: HeldOutFeature) -> HeldOutFeature:
        """A task from `among`, on all the languages that have one of its values."""
        given = self.values[task.feature]
        values = {code: value for code, value in given.items() if value in task.values}
        return make_task(task.feature, values, self.atlas, self.groups, min_groups=1)

    @property
    def has_verdicts(self) -> bool:
        """With smaller groups held out, relatives train the probe and give false verdicts."""
        return self.name == "family"

    def lack(self, task: HeldOutFeature) -> str:
        """What keeps a task from being tested, if anything."""
        if task.classes < 2:
            return f"fewer than two values occur in {self.settings.min_groups} groups"
        if len(task.languages) < self.settings.min_languages:
            return f"fewer than {self.settings.min_languages} languages"
        return ""


def _value_order(value: str) -> tuple[bool, int, str]:
    return not value.isdecimal(), int(value) if value.isdecimal() else 0, value


def same_tasks(tasks: Sequence[HeldOutFeature]) -> dict[str, list[str]]:
    """For each feature, the others that split their common languages in just the same way.

    Those must be at least half of each feature's languages, and include all their classes.
    """
    same: dict[str, list[str]] = {task.feature: [] for task in tasks}
    for first, second in itertools.combinations(tasks, 2):
        if first.classes != second.classes:
            continue
        common, here, there = np.intersect1d(first.languages, second.languages, True, True)
        ours, theirs = first.labels[here].tolist(), second.labels[there].tolist()
        pairs = set(zip(ours, theirs, strict=True))
        one_to_one = len(pairs) == len(set(ours)) == len(set(theirs)) == first.classes
        if one_to_one and 2 * len(common) >= max(len(first.labels), len(second.labels)):
            same[first.feature].append(second.feature)
            same[second.feature].append(first.feature)
    return same
