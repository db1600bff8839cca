"""A probe to train, as data; and what comes of it."""

import dataclasses
import functools
import math
import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import Any, Literal, NamedTuple, TypeVar, get_args

import numpy as np
from jaxtyping import Float, Int, Shaped

from jaxprobe.config.probes import ProbeSettings
from jaxprobe.probes.trees import check_trees
from jaxprobe.system.hashing import digest
from jaxprobe.tasks.task import Split
from jaxprobe.vectors.matrices import Vectors

Objective = Literal["classes", "numbers", "distances"]
Fact = TypeVar("Fact")

_NEGLIGIBLE_ROUNDING = 1e-4
_facts = weakref.WeakKeyDictionary[object, dict[Hashable, Any]]()


def remembered(owner: object, name: Hashable, find: Callable[[], Fact]) -> Fact:
    """Finds a fact about a split or a view once, because layers, seeds and analyses share them."""
    known = _facts.setdefault(owner, {})
    if name not in known:
        known[name] = find()
    return known[name]


@dataclasses.dataclass(frozen=True, eq=False)
class MinusCentroid:
    """A view of the test vectors with the mean vector of these rows subtracted."""

    rows: Int[np.ndarray, "row"]

    @functools.cached_property
    def digest(self) -> str:
        return digest(self.rows)


@dataclasses.dataclass(frozen=True, eq=False)
class Job:
    """One probe: what it learns from, how, and what it is tested on.

    The objective says what the labels are.

    - `classes`: class numbers, learned by cross-entropy.
    - `numbers`: floats, learned by squared error after scaling by the training rows.
    - `distances`: each word's head, as a place in its split, beside `Split.lengths`. The probe is
      one matrix of rank `settings.hidden[-1]`, and `batch_size` counts sentences.

    The last two have `classes=1`, and always stop on the validation loss.
    """

    # One layer, or several to mix with learned weights.
    vectors: tuple[Vectors, ...]
    train: Split
    validation: Split
    test: Split
    classes: int
    settings: ProbeSettings = dataclasses.field(default_factory=ProbeSettings)
    seed: int = 0
    views: tuple[MinusCentroid, ...] = ()
    # Solves a linear head in closed form, with this penalty, instead of training it.
    ridge_penalty: float | None = None
    objective: Objective = "classes"
    # Asks for `Outcome.collapse`. It changes no other number, and is part of no id.
    checked: bool = False

    def __post_init__(self) -> None:
        # Gathers on the device are unchecked, so a bad index here would be a wrong number there.
        if len({(vectors.count, vectors.width) for vectors in self.vectors}) != 1:
            raise ValueError("A job needs one or more matrices of the same shape.")
        if self.ridge_penalty is not None and (len(self.vectors) > 1 or self.settings.hidden):
            raise ValueError("Ridge fits a linear head to one matrix.")
        if self.objective not in get_args(Objective):
            raise ValueError(f"An objective is one of {get_args(Objective)}.")
        if self.objective != "classes" and self.classes != 1:
            raise ValueError(f"A job that predicts {self.objective} needs classes=1.")
        if self.objective == "distances" and (self.views or not self.settings.hidden):
            raise ValueError("A job that predicts distances needs a rank in hidden, and no views.")
        splits = (self.train, self.validation, self.test)
        parts: tuple[Split | MinusCentroid, ...] = (*splits, *self.views)
        for part in parts:
            _require_below(self.vectors[0].count, part, "rows")
        for split in splits:
            if self.objective == "distances":
                remembered(split, "trees", functools.partial(check_trees, split))
            elif self.objective == "numbers":
                if not np.isfinite(_extremes(split, "labels")).all():
                    raise ValueError("Every part of a job needs finite numbers as labels.")
            elif split.labels.dtype.kind == "f":
                raise ValueError("A job that predicts classes needs whole numbers as labels.")
            else:
                _require_below(self.classes, split, "labels")

    @property
    def is_solved(self) -> bool:
        """Whether it is a penalised linear probe, whose one answer is found without epochs."""
        settings = self.settings
        is_linear = not settings.hidden and len(self.vectors) == 1 and self.ridge_penalty is None
        return is_linear and settings.solve and settings.l2 > 0

    @property
    def random_key(self) -> np.ndarray:
        """Decides the first weights, the batches and dropout.

        It leaves out the vectors, so that layers and encoders are compared on the same draws.
        """
        train, seed = self.train, self.seed
        hashed = remembered(train, ("key", seed), lambda: digest(seed, _hashed_labels(train)))
        return np.frombuffer(bytes.fromhex(hashed)[:8], "<u4")

    @functools.cached_property
    def probe_id(self) -> str:
        """Jobs that share this train the very same probe."""
        # Stored probes have ids that leave out defaults, and that name `standardise` if it is on.
        recipe = self.settings.model_dump(exclude_defaults=True, exclude={"standardise", "solve"})
        method: object = self.seed if self.ridge_penalty is None else {"ridge": self.ridge_penalty}
        if self.is_solved:
            recipe, method = {"stop_on": self.settings.stop_on}, {"solved": self.settings.l2}
        if self.settings.standardise:
            recipe["standardise"] = True
        return digest(
            *self._content(self.train),
            *self._content(self.validation),
            self.classes,
            recipe,
            method,
            *([] if self.objective == "classes" else [self.objective]),
        )

    @functools.cached_property
    def test_id(self) -> str:
        """Jobs that share this and a probe have the same predictions."""
        return digest(*self._content(self.test), list(map(self._fingerprints, self.views)))

    def example_count(self, split: Split) -> int:
        """How many there are of what a batch counts: rows, or for distances, sentences."""
        return len(
            split.lengths if self.objective == "distances" and split.lengths is not None else split
        )

    @functools.cached_property
    def steps_per_epoch(self) -> int:
        return -(-self.example_count(self.train) // self.settings.batch_size)

    @property
    def stops_on_accuracy(self) -> bool:
        return self.objective == "classes" and self.settings.stop_on == "accuracy"

    @property
    def target_scaling(self) -> dict[str, np.ndarray]:
        """The entries of a probe's weights that give numbers their units back."""
        if self.objective != "numbers":
            return {}
        return remembered(self.train, "scaling", lambda: target_scaling(self.train))

    def targets(self, split: Split) -> Shaped[np.ndarray, "item"]:
        """Its labels as the devices get them. Numbers are scaled before they lose precision."""
        if not (scaling := self.target_scaling):
            return split.labels
        return ((split.labels - scaling["target_mean"]) / scaling["target_deviation"]).astype(
            np.float32
        )

    @property
    def work(self) -> int:
        """Roughly in proportion to the time that it takes."""
        return len(self.train) * (1 + len(self.vectors) // 4)

    def _content(self, split: Split) -> tuple[object, ...]:
        lengths = [np.asarray(split.lengths, np.int32)] if self.objective == "distances" else []
        return self._fingerprints(split), _hashed_labels(split), split.weights, *lengths

    def _fingerprints(self, part: Split | MinusCentroid) -> list[str]:
        return [
            remembered(
                part, weakref.ref(vectors), functools.partial(vectors.fingerprint, part.rows)
            )
            for vectors in self.vectors
        ]


def _hashed_labels(split: Split) -> np.ndarray:
    """Numbers count as float32, as in the ids of stored probes, unless that would blur them."""

    def rounded() -> np.ndarray:
        with np.errstate(over="ignore"):
            single = split.labels.astype(np.float32)
        is_faithful = (
            np.abs(single - split.labels).max() <= _NEGLIGIBLE_ROUNDING * split.labels.std()
        )
        return single if is_faithful else split.labels

    return remembered(split, "hashed", rounded) if split.labels.dtype.kind == "f" else split.labels


def _extremes(part: Split | MinusCentroid, name: str) -> tuple[float, float]:
    values = getattr(part, name)
    if not len(values):
        return math.nan, math.nan
    return remembered(part, name, lambda: (values.min(), values.max()))


def _require_below(limit: int, part: Split | MinusCentroid, name: str) -> None:
    least, most = _extremes(part, name)
    if not 0 <= least <= most < limit:
        raise ValueError(f"Every part of a job needs {name}, from 0 to {limit - 1}.")


def target_scaling(train: Split) -> dict[str, np.ndarray]:
    """The weighted mean and deviation of labels that are numbers."""
    labels = train.labels.astype(np.float64)
    mean = np.average(labels, weights=train.weights)
    deviation = np.sqrt(np.average((labels - mean) ** 2, weights=train.weights)) or 1
    return {"target_mean": np.array(mean), "target_deviation": np.array(deviation, np.float64)}


def in_units(weights: dict[str, np.ndarray], outputs: np.ndarray) -> Float[np.ndarray, "*item"]:
    """A probe's outputs as numbers in the labels' own units, in float64."""
    return outputs.astype(np.float64) * weights["target_deviation"] + weights["target_mean"]


def distinct(jobs: Iterable[Job]) -> list[Job]:
    """One job for each probe."""
    return list({job.probe_id: job for job in jobs}.values())


@dataclasses.dataclass(frozen=True)
class TrainedProbe:
    """The weights from the best validation check, with any scaling of inputs and targets."""

    weights: dict[str, np.ndarray]
    best_epoch: int
    epochs: int
    # Where it is missing, as in format 2, it is worked out when the probe is tested.
    validation_score: float = math.nan

    def as_arrays(self) -> dict[str, np.ndarray]:
        return self.weights | {
            "best_epoch": np.array(self.best_epoch),
            "epochs": np.array(self.epochs),
            "validation_score": np.array(self.validation_score),
        }

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray]) -> "TrainedProbe":
        weights = dict(arrays)
        best_epoch, epochs = int(weights.pop("best_epoch")), int(weights.pop("epochs"))
        score = float(weights.pop("validation_score", math.nan))
        weights.pop("cohort", None)  # some stored probes name the jobs that they trained beside
        return cls(weights, best_epoch, epochs, score)


Finished = list[tuple[Job, TrainedProbe]]


class Collapse(NamedTuple):
    """A probe that failed to learn. Both accuracies are on a sample of its training rows."""

    probe_accuracy: float
    # With each row left out of the fit that predicts it.
    ridge_accuracy: float


@dataclasses.dataclass(frozen=True)
class Outcome:
    probe: TrainedProbe
    # Class numbers; numbers in the labels' units; or for distances, the projected words.
    predictions: Shaped[np.ndarray, "item *rank"]
    # Cross-entropy in nats, or squared error in the labels' units. Empty for distances.
    losses: Float[np.ndarray, "item"]
    view_predictions: Shaped[np.ndarray, "view item *rank"]
    view_losses: Float[np.ndarray, "view item"]
    collapse: Collapse | None = None
    # For two classes: the second one's logit less the first one's. Otherwise empty.
    scores: Float[np.ndarray, "item"] = dataclasses.field(default_factory=lambda: np.empty(0))

    @property
    def validation_score(self) -> float:
        """Lower is better: minus the accuracy if the job stops on that, and otherwise its loss.

        Ridge's loss is its squared error, so it compares only with that of other ridge probes.
        """
        return self.probe.validation_score
