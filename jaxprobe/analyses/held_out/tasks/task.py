"""Held-out tasks: a feature, predicted for each group of languages from all the others."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Self

import numpy as np
from jaxtyping import Bool, Int

from jaxprobe.analyses.held_out.tasks.features import HeldOutFeature, Level
from jaxprobe.analyses.held_out.tasks.sentences import HALVES, HalvedSample
from jaxprobe.data.sentence import Sentence
from jaxprobe.errors import JaxprobeError
from jaxprobe.system.hashing import text_digest
from jaxprobe.tasks.items import Items
from jaxprobe.tasks.task import Fold, Scored, Split, Task

_VALIDATION_SHARE = 0.2


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class HeldOutTask(Task):
    """It is scored on languages. Each votes for the class that most of its sentences get."""

    feature: HeldOutFeature
    level: Level
    # It has the same rows as `items`.
    halves: HalvedSample

    metric = "balanced_accuracy"
    trainable = True

    @functools.cached_property
    def folds(self) -> list[Fold]:
        """One for each group and half. They are made only if some analysis trains probes."""
        groups, folds = self.level.groups[self.feature.languages], []
        for group in np.unique(groups):
            held = groups == group
            first = self._codes[held.argmax()]
            stopping = _validation_languages(self.feature.labels, groups, ~held, salt=first)
            for half in HALVES:
                train, validation = (
                    self._split(~held & ~stopping, half),
                    self._split(stopping, half),
                )
                folds.append(
                    Fold(train, validation, self._split(held, 1 - half), f"{first}/{half}")
                )
        return folds

    @functools.cached_property
    def scored(self) -> Scored:
        """A language is stored as a sentence without text."""
        languages = Items.of(Sentence("", code) for code in self._codes)
        return Scored(languages, np.arange(len(languages)), self.feature.labels)

    def pool(self, predictions: Sequence[np.ndarray]) -> Int[np.ndarray, "voter"]:
        counts = np.zeros((len(self._codes), len(self.classes)), int)
        for fold, predicted in zip(self.folds, predictions, strict=True):
            np.add.at(counts, (self._voter_of_row[fold.test.rows], predicted), 1)
        return counts.argmax(1)

    def training_groups(self) -> tuple[Split, Int[np.ndarray, "item"]]:
        rows = np.flatnonzero(self._voter_of_row >= 0)
        voters = self._voter_of_row[rows]
        groups = self.level.groups[self.feature.languages]
        return Split(rows, self.feature.labels[voters]), groups[voters]

    def among(self, items: Items) -> Self:
        if items is self.items:
            return self
        return dataclasses.replace(self, items=items, halves=_halves_among(self.halves, items))

    def for_feature(self, feature: HeldOutFeature, level: Level) -> "HeldOutTask":
        return held_out_task(feature, level, self.items, self.halves)

    @functools.cached_property
    def _codes(self) -> list[str]:
        return [self.level.atlas.codes[language] for language in self.feature.languages]

    @functools.cached_property
    def _voter_of_row(self) -> Int[np.ndarray, "item"]:
        """Each item's language, as an index into the feature's, or -1 if it has no value."""
        voters = np.full(len(self.items), -1)
        for voter, code in enumerate(self._codes):
            voters[self.items.rows_of(code)] = voter
        return voters

    def _split(self, chosen: Bool[np.ndarray, "voter"], half: int) -> Split:
        """Classes weigh the same, and so do the languages of a class."""
        codes = (self._codes[voter] for voter in np.flatnonzero(chosen))
        rows = np.concatenate([self.halves.rows_of(code, half) for code in codes])
        voters = self._voter_of_row[rows]
        labels = self.feature.labels[voters]
        sizes = np.bincount(voters)[voters] * np.bincount(self.feature.labels[chosen])[labels]
        return Split(rows, labels, 1 / sizes)


def held_out_task(
    feature: HeldOutFeature, level: Level, items: Items, halves: HalvedSample
) -> HeldOutTask:
    return HeldOutTask(
        suite="typology",
        name=feature.feature,
        condition=level.name,
        items=items,
        classes=np.array(feature.values),
        feature=feature,
        level=level,
        halves=halves,
    )


# All of an encoder's tasks ask for the same.
@functools.lru_cache(maxsize=1)
def _halves_among(halves: HalvedSample, items: Items) -> HalvedSample:
    kept = halves.among(items.row_of)
    codes = dict.fromkeys(sentence.language for sentence in halves.sentences)
    if lacking := [code for code in codes if not kept.has_both_halves(code)]:
        raise JaxprobeError(
            f"An encoder can take too few sentences of {', '.join(lacking)}. "
            f"Leave them out, as in --set matches={lacking[0]}="
        )
    return kept


def _validation_languages(
    labels: Int[np.ndarray, "voter"],
    groups: Int[np.ndarray, "voter"],
    available: Bool[np.ndarray, "voter"],
    salt: str,
) -> Bool[np.ndarray, "voter"]:
    """Whole groups, so that stopping rewards what carries over to another group.

    They are taken in a fixed random order, up to a fifth of the languages, while training keeps
    every class. Each class is in two or more of these groups, so one can always be spared.
    """
    order = sorted(np.unique(groups[available]), key=lambda group: text_digest(salt, str(group)))
    sizes = np.bincount(groups)
    limit = max(_VALIDATION_SHARE * available.sum(), sizes[order].min())
    chosen = np.zeros_like(available)
    for group in order:
        more = chosen | (groups == group)
        if more.sum() <= limit and set(labels[available & ~more]) == set(labels):
            chosen = more
    return chosen
