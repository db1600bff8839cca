"""What an analysis is: what it declares, what it is given, and what it hands back."""

import abc
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar, cast

import numpy as np

from jaxprobe.analyses.statistics.scoring import score_answers
from jaxprobe.config.probes import ProbeSettings
from jaxprobe.config.settings import Config, Settings
from jaxprobe.encoders.base import Encoder, Layer, Readout
from jaxprobe.probes.erasing import ErasedVectors
from jaxprobe.probes.job import Job, Objective, Outcome
from jaxprobe.results.collection import Collection
from jaxprobe.results.folder import Lines, RunFolder
from jaxprobe.results.predictions import Answers
from jaxprobe.results.tables import Row
from jaxprobe.results.views import View
from jaxprobe.tasks.items import Items
from jaxprobe.tasks.labelled import LabelledTask
from jaxprobe.tasks.paired import PairedTask
from jaxprobe.tasks.sources.base import Experiment
from jaxprobe.tasks.task import Fold, Task
from jaxprobe.vectors.encoding import ByReadout
from jaxprobe.vectors.matrices import JoinedVectors, SelectedVectors, Vectors

T = TypeVar("T", bound=Task)
# Rows for results.csv, predictions, lines of another table, and trials for the next round.
Findings = Iterable["Row | Answers | Lines | Trial[Any]"]
# It is given an `Outcome` for each `Job`, and the arrays of each `Calculation`.
Score = Callable[["Trial[Any]", Sequence[Any]], Findings]


class Trial(NamedTuple, Generic[T]):
    """Jobs for the trainer, usually one for each fold, and how to score their outcomes."""

    key: Row
    task: T
    # Each is a `Job` or a `Calculation`.
    jobs: Sequence[Any]
    score: Score
    # If there are any, each job is fitted under each of them, and the best on validation is kept.
    penalties: Sequence[float] = ()
    # Whether `load_probe` offers its probes, and what erases a concept from each one's input.
    is_loadable: bool = False
    erasers: Sequence[ErasedVectors] = ()
    # For its `penalty` and `collapsed` rows, where another trial has the same key.
    suffix: str = ""
    # It waits until the other results are saved and printed.
    is_slow: bool = False

    def candidates(self) -> list[Job]:
        """Each job under each penalty."""
        if not self.penalties:
            return list(self.jobs)
        return [_penalised(job, penalty) for job in self.jobs for penalty in self.penalties]

    def answers(self, outcomes: Sequence[Outcome]) -> Answers:
        return Answers.pooled(self.key, self.task, outcomes)

    def changing_jobs(self, change: Callable[[Job], Job]) -> "Trial[T]":
        return self._replace(jobs=[change(job) for job in self.jobs])


def _penalised(job: Job, penalty: float) -> Job:
    if job.ridge_penalty is not None:
        return dataclasses.replace(job, ridge_penalty=penalty)
    return dataclasses.replace(job, settings=job.settings.model_copy(update={"l2": penalty}))


def score_trial(trial: Trial[Any], outcomes: Sequence[Outcome]) -> Findings:
    """The task's usual scores, and its predictions."""
    answers = trial.answers(outcomes)
    return [answers, *score_answers(answers)]


@dataclasses.dataclass(frozen=True, eq=False)
class Study(Generic[T]):
    """One encoder's part in an experiment."""

    experiment: Experiment
    encoder: str
    depth: int
    # Those that the encoder can take. Each matrix of `vectors` has a row for each.
    items: Items
    tasks: Sequence[T]
    # The layers and poolings that the user chose.
    readouts: Sequence[Readout]
    # For any readout. A job names what it reads, and only that is encoded.
    vectors: Mapping[Readout, Vectors] = dataclasses.field(default_factory=dict)
    # The matrices of tasks that have items of their own. Jobs that share one load it once.
    selections: dict[Items, Mapping[Readout, Vectors]] = dataclasses.field(default_factory=dict)

    # For calculations that pass through it. None for a baseline.
    model: Encoder | None = None
    # Every encoder's study of this experiment, in order.
    peers: Sequence["Study[T]"] = ()
    # The folder that the run extends, as it was before.
    earlier: RunFolder | None = None

    @property
    def config(self) -> Config:
        return self.experiment.config

    @property
    def others(self) -> list["Study[T]"]:
        return [peer for peer in self.peers if peer.encoder != self.encoder]

    @property
    def is_first(self) -> bool:
        """For what is planned once, however many encoders there are."""
        return not self.peers or self.peers[0].encoder == self.encoder

    def note(self, notice: str) -> None:
        """It reaches the terminal, run.json and the report."""
        self.experiment.notices.append(notice)

    def at_layers(self, layers: Iterable[Layer]) -> list[Readout]:
        """Other layers under the chosen poolings. A model's own pooling has only its top layer."""
        ways = dict.fromkeys(readout._replace(layer=0) for readout in self.readouts)
        readouts = (way._replace(layer=layer) for layer in layers for way in ways)
        return [
            key
            for key in readouts
            if (key.pooling != "model" or key.layer == self.depth)
            and (key.site == "residual" or key.layer != 0)
        ]

    def key(self, analysis: str, task: Task, readout: Readout) -> Row:
        layer, pooling, site = readout
        key = Row.of(task, analysis, self.encoder)
        return key._replace(layer=str(layer), pooling=pooling, site=site)

    def trials(
        self,
        analysis: str,
        task: T,
        score: Score = score_trial,
        *,
        inputs: Iterable[Sequence[Readout]] | None = None,
        heads: Sequence[str] | None = None,
        is_loadable: bool = False,
    ) -> Iterator[Trial[T]]:
        """A trial for each input, head and seed. By default an input is one chosen readout."""
        if not task.trainable:
            if not task.is_test_only:
                self.note(f"{analysis} skips {task.title} for {self.encoder}: too few sentences.")
            return
        heads = self.config.heads if heads is None else heads
        penalties = self.config.penalties
        if task.objective == "distances":
            heads, penalties = ["structural"], ()
        inputs = [[readout] for readout in self.readouts] if inputs is None else inputs
        for readouts, head in itertools.product(inputs, heads):
            matrices = tuple(self.vectors_of(task)[readout] for readout in readouts)
            key = self.key(analysis, task, readouts[0])
            # Ridge draws nothing at random, so it has no seed.
            for seed in [None] if head == "ridge" else range(self.config.seeds):
                jobs = [self._job(matrices, task, fold, head, seed or 0) for fold in task.folds]
                named = key._replace(head=head, seed=seed)
                yield Trial(named, task, jobs, score, penalties, is_loadable)

    def trained_heads(self, analysis: str) -> list[str]:
        """For an analysis that ridge cannot serve."""
        if "ridge" in self.config.heads:
            self.note(f"{analysis} skips the ridge head: it needs one that is trained.")
        return [head for head in self.config.heads if head != "ridge"]

    def rows_of(self, items: Items) -> np.ndarray:
        """Where some of the study's items are in its matrices."""
        return np.array([self.items.row_of[sentence] for sentence in items.sentences], int)

    def vectors_of(self, task: Task) -> Mapping[Readout, Vectors]:
        """Matrices with a row for each of a task's items."""
        if task.items is self.items:
            return self.vectors
        if task.items not in self.selections:
            rows = [self.rows_of(table) for table in (task.items, task.partners) if table]

            def select(readout: Readout) -> Vectors:
                parts = [SelectedVectors(self.vectors[readout], own) for own in rows]
                return parts[0] if len(parts) == 1 else JoinedVectors(parts)

            self.selections[task.items] = ByReadout(select)
        return self.selections[task.items]

    def with_vectors(self, task: Task, change: Callable[[Vectors], Vectors]) -> "Study[T]":
        """A study in which one task's matrices are changed."""
        unchanged = self.vectors_of(task)
        changed = ByReadout(lambda readout: change(unchanged[readout]))
        return dataclasses.replace(self, selections={task.items: changed})

    def _job(self, matrices: tuple[Vectors, ...], task: T, fold: Fold, head: str, seed: int) -> Job:
        settings = self.config.probe
        if head == "structural":
            settings = ProbeSettings(**self.config.tree.model_dump())
        elif head != "mlp":
            settings = settings.model_copy(update={"hidden": ()})
        return Job(
            vectors=matrices,
            train=fold.train,
            validation=fold.validation,
            test=fold.test,
            classes=len(task.classes) or 1,
            settings=settings,
            seed=seed,
            ridge_penalty=self.config.ridge_penalty if head == "ridge" else None,
            objective=cast(Objective, task.objective),
            checked=True,
        )


class Probed(abc.ABC):  # noqa: B024
    """The kinds of task that have probes. A kind joins with `Probed.register`."""


Probed.register(LabelledTask)
Probed.register(PairedTask)


def _nothing(*_: object) -> tuple[()]:
    return ()


@dataclasses.dataclass(frozen=True, kw_only=True)
class Analysis:
    """A question that is asked of an experiment. Every field has a default that does nothing."""

    # What it does.

    # Its jobs for one encoder.
    plan: Callable[[Study[Any]], Iterable[Trial[Any]]] = _nothing
    # Rows that are worked out from other rows and predictions, once the jobs are scored. It is
    # given each encoder's study, and reads no vectors.
    finish: Callable[[Sequence[Study[Any]], RunFolder], Iterable[Row | Answers | Lines]] = _nothing

    # What it shows.

    # Its figures and tables, for the report and the terminal.
    show: Callable[[Collection], Iterable[View]] = _nothing
    # A sentence for the report's methods.
    method: str | Callable[[Config], str] = ""

    # What it needs.

    # The kinds of task that it is for, and the kinds of label. Tasks with other labels are skipped.
    takes: type | tuple[type, ...] = Probed
    objectives: tuple[str, ...] = ("classes", "numbers", "distances")
    # It cannot be named in `--analyses`, and runs whenever one of these does.
    follows: tuple[str, ...] = ()
    # The config to use, given the rows that the run will extend. It may raise `UnsuitedError`.
    adjust: Callable[[Config, RunFolder | None], Config] = lambda config, earlier: config
    # Languages beyond those of the tasks.
    languages: Callable[[Config], Sequence[str]] = _nothing
    # The config keys that it owns.
    settings: type[Settings] = Settings


class UnsuitedError(Exception):
    """An analysis cannot run under a config. The run goes on if it has others."""
