"""One verdict for each feature and encoder: the lines of verdicts.csv, and the rows behind them."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from jaxprobe.analyses.base import Findings, Study
from jaxprobe.analyses.held_out.breakdowns import EFFECT, SEEN, UNSEEN
from jaxprobe.analyses.held_out.conditional import Evidence, Measurements, weigh
from jaxprobe.analyses.held_out.controls import language_votes
from jaxprobe.analyses.held_out.examining import Cohort
from jaxprobe.analyses.held_out.scoring import score_votes
from jaxprobe.analyses.held_out.tasks.features import HeldOutFeature, same_tasks
from jaxprobe.analyses.held_out.tasks.task import HeldOutTask
from jaxprobe.probes.calculation import Arrays
from jaxprobe.results.folder import Lines, TableFormat
from jaxprobe.results.predictions import Answers
from jaxprobe.results.tables import Row

ENCODED, NOT_SHOWN = "encoded", "not_shown"
NOT_TESTED, TOO_LITTLE_DATA = "not_tested", "too_little_data"
CONTROL_SCORE = "control_balanced_accuracy"
_INSEPARABLE = "scripts, and areas in these vectors, explain nearly all its labels"

# What `Cohort.calculation` gave, by the key of a probe: its encoder, layer, pooling and site.
Layers = Mapping[Row, Arrays]


class Verdict(NamedTuple):
    """The first three columns are a unique key. Lists are joined with semicolons."""

    task: str
    encoder: str
    condition: str
    verdict: str
    not_shown_to_beat: str = ""
    layer: str = ""
    pooling: str = ""
    balanced_accuracy: float | None = None
    best_control: str = ""
    best_control_score: float | None = None
    adjusted_p_value: float | None = None
    languages: int | None = None
    classes: int | None = None
    controls: str = ""
    same_task_as: str = ""
    name: str = ""
    note: str = ""
    effect: float | None = None
    effect_low: float | None = None
    effect_high: float | None = None
    detectable_effect: float | None = None
    site: str = ""
    trained_on: str = ""
    balanced_accuracy_unseen: float | None = None


VERDICTS = TableFormat("verdicts.csv", Verdict._fields, 3)


@dataclasses.dataclass(frozen=True, eq=False)
class Judge:
    """One encoder's findings on its cohort."""

    study: Study[HeldOutTask]
    cohort: Cohort
    # Whether the cohort is the languages of its pretraining, or all for want of a list.
    is_seen: bool
    layers: Layers
    # The layers that the verdict chooses among, and the same for each control with vectors.
    judged: Layers
    rivals: Mapping[str, Layers]

    def findings(self) -> Findings:
        level, lines = self.cohort.level, []
        effects = {key: self._weigh({key: own}) for key, own in self.layers.items()}
        rival_effects = {name: self._weigh(layers) for name, layers in self.rivals.items()}
        evidence, same = self._weigh(self.judged), same_tasks(level.tasks)
        if tested := self._tested:
            among_tested = weigh([_measurements(own).of(tested) for own in self.judged.values()])
            evidence |= dict(zip(tested, among_tested, strict=True))
        for index, task in enumerate(level.tasks):
            size = len(task.languages)
            for key in self.layers:
                if self.is_seen:
                    yield from self._by_pretraining(key, index)
                if own := effects[key].get(index):
                    yield _effect(key._replace(task=task.feature), EFFECT, own, size)
            controls = list(self._controls(index))
            yield from controls
            for row in controls:
                if own := rival_effects.get(row.encoder, {}).get(index):
                    yield _effect(row, "control_effect", own, size)
            line = self._scored_line(index, evidence.get(index), controls)
            lines.append(line._replace(same_task_as=";".join(same[task.feature])))
            if own := evidence.get(index):
                yield from self._rows(index, own)
        for task in level.all_tasks:
            if lack := level.lack(task):
                lines.append(self._line(task, TOO_LITTLE_DATA, lack))
        yield Lines(VERDICTS, lines)

    def _weigh(self, layers: Layers) -> dict[int, Evidence]:
        """By the index of the task."""
        if not (layers and self.cohort.level.has_verdicts):
            return {}
        return dict(enumerate(weigh([_measurements(own) for own in layers.values()])))

    @functools.cached_property
    def _tested(self) -> list[int]:
        level, named = self.cohort.level, self.cohort.level.named
        tasks = level.tasks if level.has_verdicts else []
        return [index for index, task in enumerate(tasks) if not named or task.feature in named]

    def _score(self, key: Row, metric: str, index: int, found: Arrays) -> Row:
        """On the cohort, or for `UNSEEN` on the other languages."""
        task = self._outside[index] if metric == UNSEEN else self.cohort.level.tasks[index]
        votes = found["votes"][index, task.languages]
        return score_votes(key._replace(task=task.feature), metric, task, self.cohort.level, votes)

    @functools.cached_property
    def _outside(self) -> list[HeldOutFeature]:
        return [task.part(~self.cohort.members[task.languages]) for task in self.cohort.voting]

    def _by_pretraining(self, key: Row, index: int) -> Findings:
        parts = self.cohort.level.tasks[index], self._outside[index]
        for metric, name, part in zip((SEEN, UNSEEN), ("seen", "unseen"), parts, strict=True):
            yield (row := self._score(key, metric, index, self.layers[key]))
            if key in self.judged and len(part.languages):
                task = self.study.tasks[0].for_feature(part, self.cohort.level)
                votes = self.layers[key]["votes"][index, part.languages]
                yield Answers(row.probe.under(name), task, votes)

    def _controls(self, index: int) -> Iterator[Row]:
        """Each is trained and tested on the cohort too."""
        level, metric = self.cohort.level, CONTROL_SCORE
        task = level.tasks[index]
        key = self._key(task).under(self.study.encoder)
        for name, votes in language_votes(task, level).items():
            yield score_votes(key._replace(encoder=name, head=""), metric, task, level, votes)
        for name, layers in self.rivals.items():
            own = key._replace(encoder=name)
            rows = (self._score(own, metric, index, found) for found in layers.values())
            yield max(rows, key=lambda row: row.value)

    def _key(self, task: HeldOutFeature) -> Row:
        encoder, level = self.study.encoder, self.cohort.level.name
        return Row("typology", task.feature, "probe", encoder, head="ridge", condition=level)

    def _rows(self, index: int, evidence: Evidence) -> Iterator[Row]:
        task = self.cohort.level.tasks[index]
        key, size = self._key(task), len(task.languages)
        yield _effect(key, "effect", evidence, size)
        yield key.scored("p_value", evidence.p, size)
        if not math.isnan(evidence.retained):
            yield key.scored("retained_share", evidence.retained, size)
        if index in self._tested:
            yield key.scored("adjusted_p_value", evidence.adjusted_p, len(self._tested))
            yield key.scored("detectable_effect", evidence.detectable, size)

    def _line(self, task: HeldOutFeature, verdict: str, note: str = "") -> Verdict:
        thin = f"too few groups have {', '.join(task.thin_values)}" if task.thin_values else ""
        return Verdict(task.feature, self.study.encoder, self.cohort.level.name, verdict)._replace(
            languages=len(task.languages),
            classes=task.classes,
            name=self.study.experiment.data["feature_names"].get(task.feature, ""),
            note="; ".join(filter(None, [note, thin])),
            trained_on="seen" if self.is_seen else "all",
        )

    def _scored_line(
        self, index: int, evidence: Evidence | None, controls: Sequence[Row]
    ) -> Verdict:
        task = self.cohort.level.tasks[index]
        if not evidence:
            line = self._line(task, NOT_TESTED, "a verdict needs whole families held out")
        elif index not in self._tested:
            line = self._line(task, NOT_TESTED, "not in held_out.features")
        else:
            note = _INSEPARABLE if math.isnan(evidence.retained) else ""
            line = self._line(task, NOT_SHOWN if evidence.obstacles else ENCODED, note)._replace(
                not_shown_to_beat=";".join(evidence.obstacles),
                adjusted_p_value=evidence.adjusted_p,
                detectable_effect=evidence.detectable,
            )
        scores = [self._score(key, SEEN, index, found) for key, found in self.judged.items()]
        chosen = scores[evidence.layer] if evidence else max(scores, key=lambda row: row.value)
        if evidence:
            low, high = evidence.interval
            line = line._replace(effect=evidence.effect, effect_low=low, effect_high=high)
        if self.is_seen:
            key = list(self.judged)[scores.index(chosen)]
            unseen = self._score(key, UNSEEN, index, self.judged[key])
            if not math.isnan(unseen.value):
                line = line._replace(balanced_accuracy_unseen=unseen.value)
        best = max(controls, key=lambda row: row.value)
        return line._replace(
            layer=chosen.layer,
            pooling=chosen.pooling,
            site=chosen.site,
            balanced_accuracy=chosen.value,
            best_control=best.encoder,
            best_control_score=best.value,
            controls=";".join(row.encoder for row in controls),
        )


def _measurements(found: Arrays) -> Measurements:
    return Measurements(*(found[field] for field in Measurements._fields))


def _effect(key: Row, metric: str, evidence: Evidence, languages: int) -> Row:
    return key.scored(metric, evidence.effect, languages).within(evidence.interval)
