"""SentEval's `params`, and its search for the penalty with the best validation accuracy."""

import dataclasses
import logging
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pydantic
from jaxtyping import Float, Int
from pydantic import Field, NonNegativeInt, PositiveInt

from jaxprobe.config.loading import validate
from jaxprobe.config.probes import ProbeSettings
from jaxprobe.errors import JaxprobeError
from jaxprobe.probes.job import Job
from jaxprobe.probes.metrics import accuracy
from jaxprobe.probes.training.scheduler import Scheduler
from jaxprobe.probes.waves import vector_budget
from jaxprobe.system.devices import select_devices
from jaxprobe.tasks.task import Split
from jaxprobe.vectors.matrices import ArrayVectors

_DEFAULTS = {"usepytorch": True, "seed": 1111, "batch_size": 128, "nhid": 0, "kfold": 5}
# PyTorch's default rates. SentEval has none for SGD.
_LEARNING_RATES = {"adam": 0.001, "rmsprop": 0.01, "sgd": None}
_OPTIM = re.compile(rf"({'|'.join(_LEARNING_RATES)})(?:,lr=((?:\d+\.?\d*|\.\d+)(?:e-?\d+)?))?")


class Params(dict[str, Any]):
    """A dict whose keys are attributes too. A missing one reads as None."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # or copy, pickle and NumPy would find hooks that are None
            raise AttributeError(name)
        return self.get(name)

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value

    def __delattr__(self, name: str) -> None:
        del self[name]


def with_defaults(params: Mapping[str, Any]) -> Params:
    if not isinstance(params, Mapping):
        raise JaxprobeError("SE takes a dict of params, then batcher, then prepare.")
    filled = Params(_DEFAULTS | dict(params))
    filled.classifier = filled.classifier or {"nhid": 0}
    return filled


class Classifier(pydantic.BaseModel, frozen=True, extra="allow", allow_inf_nan=False):
    nhid: NonNegativeInt
    optim: str = "adam"
    batch_size: PositiveInt = 64
    tenacity: NonNegativeInt = 5
    epoch_size: PositiveInt = 4
    max_epoch: NonNegativeInt = 200
    dropout: float = Field(default=0.0, ge=0, lt=1)

    def probe_settings(self, l2: float) -> ProbeSettings:
        optimizer, learning_rate = _parse_optim(self.optim)
        return validate(
            ProbeSettings,
            {
                "hidden": [self.nhid] if self.nhid else [],
                "activation": "sigmoid",
                "dropout": self.dropout if self.nhid else 0.0,
                "dropout_before_activation": True,
                "standardise": False,
                "solve": False,
                "optimizer": optimizer,
                "learning_rate": learning_rate,
                "l2": l2,
                "batch_size": self.batch_size,
                # SentEval starts another round unless it is already past max_epoch.
                "max_epochs": (self.max_epoch // self.epoch_size + 1) * self.epoch_size,
                "epochs_per_check": self.epoch_size,
                "stop_on": "accuracy",
                # It forgives `tenacity` misses in all, and stops at the next.
                "patience": self.tenacity + 1,
                "reset_misses": False,
            },
        )


class Options(pydantic.BaseModel, frozen=True):
    """The params that probing reads. The rest are the script's own."""

    task_path: Path
    usepytorch: bool
    seed: NonNegativeInt
    batch_size: PositiveInt
    classifier: Classifier

    @classmethod
    def of(cls, params: Params) -> "Options":
        if params.task_path is None:
            raise JaxprobeError("params needs task_path, the folder that holds the tasks.")
        if not isinstance(params.classifier, Mapping) or "nhid" not in params.classifier:
            raise JaxprobeError("classifier must be a dict with nhid, such as {'nhid': 0}.")
        options = validate(cls, params | {"usepytorch": bool(params.usepytorch)})
        if options.usepytorch:
            options.classifier.probe_settings(l2=0.0)
        return options


def _parse_optim(optim: str) -> tuple[str, float]:
    if match := _OPTIM.fullmatch(optim):
        rate = float(match[2]) if match[2] else _LEARNING_RATES[match[1]]
        if rate is not None:
            return match[1], rate
    raise JaxprobeError(
        f"classifier.optim cannot be {optim!r}. jaxprobe has 'adam', 'rmsprop' and 'sgd,lr=RATE', "
        "and their only option is lr, as in 'adam,lr=0.01'."
    )


_L2_GRID = (1e-5, 1e-4, 1e-3, 1e-2)
_SCIKIT_LEARN_GRID = (0.25, 0.5, 1, 2, 4, 8)

# For each penalty, the class predicted for each validation row and then each test row.
Predictions = dict[float, Int[np.ndarray, "item"]]

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, eq=False)
class EmbeddedTask:
    vectors: Float[np.ndarray, "row width"]
    train: Split
    validation: Split
    test: Split
    # A label that training lacks has this number, which no probe predicts.
    classes: int

    @property
    def scored_rows(self) -> Int[np.ndarray, "item"]:
        return np.concatenate([self.validation.rows, self.test.rows])


def plan_jobs(task: EmbeddedTask, classifier: Classifier, seed: int) -> list[Job]:
    """The jobs share a seed, so, as in SentEval, they start alike and see the same batches."""
    # Rows that are always wrong cannot change which check is the best.
    known = task.validation.labels < task.classes
    validation = Split(task.validation.rows[known], task.validation.labels[known])
    scored = Split(task.scored_rows, np.zeros_like(task.scored_rows))  # only predictions are read
    vectors = (ArrayVectors(task.vectors),)
    return [
        Job(vectors, task.train, validation, scored, task.classes, settings, seed)
        for settings in map(classifier.probe_settings, _L2_GRID)
    ]


def predict_with_trainer(task: EmbeddedTask, classifier: Classifier, seed: int) -> Predictions:
    # JAX would take most of a GPU, which the script's encoder needs for the next task.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    devices = select_devices()
    scheduler = Scheduler(devices, vector_budget(None, devices))
    outcomes = scheduler.outcomes(plan_jobs(task, classifier, seed))
    return {l2: outcome.predictions for l2, outcome in zip(_L2_GRID, outcomes, strict=True)}


def predict_with_scikit_learn(task: EmbeddedTask, seed: int) -> Predictions:
    from sklearn.linear_model import LogisticRegression  # slow to import

    train, scored = task.vectors[task.train.rows], task.vectors[task.scored_rows]
    return {
        c: LogisticRegression(C=c, random_state=seed).fit(train, task.train.labels).predict(scored)
        for c in _SCIKIT_LEARN_GRID
    }


def best_result(task: EmbeddedTask, predictions: Predictions) -> dict[str, float]:
    """SentEval refits the winner from the same seed, which gives the same probe again."""
    ndev = len(task.validation)
    scores = {
        penalty: _percent(task.validation, found[:ndev]) for penalty, found in predictions.items()
    }
    best = max(scores, key=scores.__getitem__)  # the first, on a tie
    _log.info("Validation accuracy by penalty: %s. Chose %s.", scores, best)
    acc = _percent(task.test, predictions[best][ndev:])
    return {"devacc": scores[best], "acc": acc, "ndev": ndev, "ntest": len(task.test)}


def _percent(split: Split, predictions: Int[np.ndarray, "item"]) -> float:
    return round(100 * accuracy(split.labels, predictions), 2)
