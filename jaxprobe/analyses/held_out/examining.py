"""The calculation for one layer: every feature's held-out votes, and its measurements."""

import dataclasses
import functools

import numpy as np
from jaxtyping import Bool, Int

from jaxprobe.analyses.base import Study
from jaxprobe.analyses.held_out import ridge
from jaxprobe.analyses.held_out.conditional import Measurements, draw_signs, measure
from jaxprobe.analyses.held_out.confounds import find_confounds
from jaxprobe.analyses.held_out.tasks.features import HeldOutFeature, Level
from jaxprobe.analyses.held_out.tasks.task import HeldOutTask
from jaxprobe.encoders.base import Readout
from jaxprobe.probes.calculation import Arrays, Calculation
from jaxprobe.system.devices import one_blas_thread, precisely
from jaxprobe.system.hashing import digest

# Raise it when a calculation's arrays change, so that stored ones are not reused.
_VERSION = 2
# About this many float32 squares, as wide as the vectors, are held at once.
_SQUARES_IN_A_FOLD = 24


@dataclasses.dataclass(frozen=True, eq=False)
class Cohort:
    """The languages that train the probes, and on which a verdict rests. The rest only vote."""

    everyone: Level
    members: Bool[np.ndarray, "language"]

    @functools.cached_property
    def level(self) -> Level:
        return self.everyone if self.members.all() else self.everyone.among(self.members)

    @functools.cached_property
    def voting(self) -> list[HeldOutFeature]:
        """The level's tasks, with the other languages that have one of their values."""
        return [self.everyone.widened(task) for task in self.level.tasks]

    @functools.cached_property
    def fingerprint(self) -> str:
        features = [part for task in self.voting for part in (task.languages, task.labels)]
        return digest(self.level.atlas.languages, self.level.groups, self.members, *features)

    def calculation(
        self, study: Study[HeldOutTask], readout: Readout, is_tested: bool = True
    ) -> Calculation:
        """Its arrays are `votes`, and for a level with verdicts the fields of `Measurements`."""
        vectors, level, config = study.vectors[readout], self.level, study.config
        rows = study.tasks[0].halves.rows_by_half(level.atlas.codes)
        draws = level.settings.draws if is_tested and level.has_verdicts else 0
        fitting = config.ridge_penalty, config.probe.standardise

        def compute() -> Arrays:
            with precisely():
                folds = ridge.kernel_folds(vectors, rows, level.groups, self.members, *fitting)
                layer = ridge.sweep(folds, self.voting, self.members)
            with one_blas_thread():
                measured = self.measurements(layer, draws)._asdict() if draws else {}
                return {"votes": self.votes(layer), **measured}

        parts = [own for half in rows for own in half]
        maps = sum(len(task.languages) ** 2 for task in self.voting)
        return Calculation(
            compute,
            ["held_out", _VERSION, self.fingerprint, list(map(len, parts)), *fitting, draws],
            reads=[(vectors, np.concatenate(parts))],
            memory=4 * (maps + _SQUARES_IN_A_FOLD * vectors.width**2),
        )

    def votes(self, layer: ridge.Sweep) -> Int[np.ndarray, "task language"]:
        """-1 where a language has no value."""
        votes = np.full((len(self.voting), len(self.members)), -1, np.int16)
        for own, task, map_ in zip(votes, self.voting, layer.maps, strict=True):
            groups = self.level.groups[task.languages]
            trains_on = (groups[:, None] != groups) & self.members[task.languages]
            own[task.languages] = ridge.class_scores(map_, task, trains_on).argmax(1)
        return votes

    def measurements(self, layer: ridge.Sweep, draws: int) -> Measurements:
        confounds = find_confounds(self.level.atlas, layer.similarity, self.members)
        signs, found = draw_signs(draws, len(self.members)), []
        for task, voting, map_ in zip(self.level.tasks, self.voting, layer.maps, strict=True):
            inside = self.members[voting.languages]
            found.append(measure(map_[np.ix_(inside, inside)], task, confounds, signs))
        return Measurements.joined(found)
