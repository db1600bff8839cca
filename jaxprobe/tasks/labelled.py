"""A labelled task: sentences or words of one language, each with a class or a number."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from jaxtyping import Bool, Int, Shaped

from jaxprobe.data.sameness import same_content, same_item
from jaxprobe.system.hashing import digest
from jaxprobe.tasks.items import Items
from jaxprobe.tasks.numbering import numbered
from jaxprobe.tasks.task import Fold, Split, Task


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class LabelledTask(Task):
    """Its items are this task's alone. It has one fold, or several if it is cross-validated."""

    given_folds: Sequence[Fold]
    # Each item's group, in one spelling for all the task's languages and domains, or "".
    groups: Shaped[np.ndarray, "item"]
    # The data set that its rows belong to, if the table names one. It is also the `condition`.
    domain: str = ""
    # False if we chose the test rows, and so must know which rows are translations of each other.
    has_given_splits: bool = True

    @property
    def folds(self) -> Sequence[Fold]:
        return self.given_folds

    @property
    def metric(self) -> str:  # type: ignore[override]
        return "r2" if self.objective == "numbers" else "accuracy"

    @property
    def is_test_only(self) -> bool:
        return not len(self.folds[0].train)

    @property
    def title(self) -> str:
        return f"{super().title} ({self.domain})" if self.domain else super().title

    @functools.cached_property
    def contents(self) -> Shaped[np.ndarray, "item"]:
        """Equal for items whose sentence or pair a reader would call the same, in any task."""
        pairs = zip(self.items.sentences, (self.partners or self.items).sentences, strict=True)
        keys = [
            same_content(own.text, own.text2 if own.text == other.text else other.text)
            for own, other in pairs
        ]
        return np.array(keys, object)

    @functools.cached_property
    def bundles(self) -> Shaped[np.ndarray, "item"]:
        """Items that share a group, or else a sentence, are not independent."""
        return np.where(self.groups != "", self.groups, self.contents)

    @functools.cached_property
    def overlap(self) -> Bool[np.ndarray, "answer"]:
        """For each row of `scored`, whether its fold trains or stops on the same item."""
        tables = filter(None, [self.items, self.partners])
        keys = zip(*(map(same_item, table.sentences) for table in tables), strict=True)
        same = numbered(list(map(frozenset, keys)))
        return np.concatenate(
            [
                np.isin(same[test.rows], same[np.r_[train.rows, validation.rows]])
                for train, validation, test, _ in self.folds
            ]
        )

    @property
    def _is_bundled(self) -> bool:
        train = self.folds[0].train
        return len(set(self.bundles[train.rows])) < len(train)

    def training_groups(self) -> tuple[Split, Int[np.ndarray, "item"] | None]:
        train = self.folds[0].train
        return train, numbered(self.bundles[train.rows].tolist()) if self._is_bundled else None

    @property
    def fingerprint(self) -> str:
        tables = [self.items, *([self.partners] if self.partners else [])]
        arrays = [
            array
            for fold in self.folds
            for split in fold[:3]
            for array in (*(table.ids[split.rows] for table in tables), split.labels)
        ]
        return digest(self.classes.tolist(), *arrays)

    def among(self, items: Items) -> Self:
        kept = np.ones(len(self.items), bool)
        for table in filter(None, [self.items, self.partners]):
            kept &= [sentence in items.row_of for sentence in table.sentences]
        if kept.all():
            return self
        new_row = np.cumsum(kept) - 1

        def narrowed(split: Split) -> Split:
            part = self.part_of(split, kept[split.rows])
            return dataclasses.replace(part, rows=new_row[part.rows])

        folds = [fold.changed(narrowed) for fold in self.folds]
        return dataclasses.replace(self, given_folds=folds, **self._columns(kept))

    def part_of(self, split: Split, kept: Bool[np.ndarray, "place"]) -> Split:
        return Split(split.rows[kept], split.labels[kept])

    def _columns(self, kept: Bool[np.ndarray, "item"]) -> dict[str, Any]:
        partners = self.partners and self.partners.without(~kept)
        return {
            "items": self.items.without(~kept),
            "partners": partners,
            "groups": self.groups[kept],
        }
