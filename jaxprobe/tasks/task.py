"""A task: items with targets, divided into folds."""

import abc
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

from jaxprobe.tasks.items import Items

# In place of a language or a task's name: all of them together.
ALL = "all"


@dataclasses.dataclass(frozen=True, eq=False)
class Split:
    """Labelled rows of a matrix of vectors."""

    rows: Int[np.ndarray, "item"]
    # Class numbers, or the numbers to predict, in double precision. In trees: the place of each
    # word's head in this split, which for a root is its own.
    labels: Shaped[np.ndarray, "item"]
    # Relative weights in the loss and in the stopping rule. None weighs all items equally.
    weights: Float[np.ndarray, "item"] | None = None
    # In trees: how many words each sentence has. Its words follow one another in `rows`.
    lengths: Int[np.ndarray, "sentence"] | None = None

    def __post_init__(self) -> None:
        # One dtype everywhere, because these arrays are hashed.
        object.__setattr__(self, "rows", np.asarray(self.rows, np.int32))
        labels = np.asarray(self.labels)
        are_numbers = labels.dtype.kind == "f" and len(labels) > 0
        object.__setattr__(self, "labels", labels.astype(np.float64 if are_numbers else np.int32))
        if self.rows.ndim != 1 or self.rows.shape != self.labels.shape:
            raise ValueError("A split needs one label for each row.")
        if self.weights is not None:
            weights = np.asarray(self.weights, np.float64)
            usable = np.isfinite(weights).all() and (weights >= 0).all() and weights.any()
            if weights.shape != self.rows.shape or not usable:
                raise ValueError(
                    "A split needs one finite weight per row: none below 0, some above."
                )
            object.__setattr__(self, "weights", (weights / weights.mean()).astype(np.float32))

    def __len__(self) -> int:
        return len(self.rows)


class Fold(NamedTuple):
    """What one probe trains on, stops on and is tested on."""

    train: Split
    validation: Split
    test: Split
    # Tells it from the task's other folds, if there are any.
    name: str = ""

    def changed(self, change: Callable[[Split], Split]) -> "Fold":
        return Fold(change(self.train), change(self.validation), change(self.test), self.name)


class Scored(NamedTuple):
    """The rows of some items on which a task is scored, and their true labels."""

    items: Items
    rows: Int[np.ndarray, "answer"]
    labels: Shaped[np.ndarray, "answer"]


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Task(abc.ABC):
    """Each fold gets a probe, and their predictions are pooled and scored together."""

    # These four are columns of results.csv.
    suite: str
    name: str
    language: str = ALL
    condition: str = ""
    items: Items
    # Each class's label or WALS value, ascending.
    classes: Shaped[np.ndarray, "class"]
    # What its labels are: `classes`; or, with no classes, `numbers` or tree `distances`.
    objective: str = "classes"
    # For a relation: each item's second word, whose vector is joined to the item's own.
    partners: Items | None = None
    # The words that the encoder cannot tell from a neighbour, since the two share a piece.
    shared_words: Bool[np.ndarray, "item"] | None = None

    # The score that other analyses, such as `leace`, repeat.
    metric: ClassVar[str] = "accuracy"
    # Whether an analysis solves ridge for all the folds and tasks at once, in place of jobs.
    has_joint_ridge: ClassVar[bool] = False

    @property
    @abc.abstractmethod
    def folds(self) -> Sequence[Fold]: ...

    @abc.abstractmethod
    def among(self, items: Items) -> Self:
        """The task on those of the experiment's items that an encoder can take."""

    @functools.cached_property
    def scored(self) -> Scored:
        tests = [fold.test for fold in self.folds]
        rows = np.concatenate([test.rows for test in tests])
        labels = np.concatenate([test.labels for test in tests if len(test)] or [rows])
        return Scored(self.items, rows, labels)

    def pool(self, predictions: Sequence[np.ndarray]) -> Shaped[np.ndarray, "answer"]:
        """From each fold's predictions to one for each row of `scored`."""
        return np.concatenate(predictions)

    def values_of(self, labels: np.ndarray) -> np.ndarray:
        """Labels or predictions as the user knows them."""
        classes = self.classes
        if classes.dtype.kind == "i":
            classes = classes.astype(np.min_scalar_type(classes.max()))
        return classes[labels] if len(classes) else labels

    def training_groups(self) -> tuple[Split, Int[np.ndarray, "item"] | None]:
        """The items that may be trained on, and any groups of them that must stay together."""
        return self.folds[0].train, None

    @property
    def is_test_only(self) -> bool:
        return False

    @property
    def title(self) -> str:
        return self.name if self.language == ALL else f"{self.name} in {self.language}"

    @property
    def untrained_values(self) -> list[Any]:
        """Labels that a fold's test items have and its training items lack."""
        lacking = [np.setdiff1d(fold.test.labels, fold.train.labels) for fold in self.folds]
        return self.classes[np.unique(np.concatenate(lacking))].tolist()

    @functools.cached_property
    def trainable(self) -> bool:
        return all(
            len(train) and np.ptp(train.labels) and len(validation) and len(test)
            for train, validation, test, _ in self.folds
        )
