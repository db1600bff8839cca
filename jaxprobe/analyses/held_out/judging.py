"""One verdict for each feature and encoder: the lines of verdicts.csv, and the rows behind them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jaxprobe.analyses.held_out import conditional
from jaxprobe.analyses.held_out.controls import language_votes
from jaxprobe.analyses.held_out.evidence import ALPHA, Evidence
from jaxprobe.analyses.held_out.ridge import Sweep, votes
from jaxprobe.analyses.held_out.scoring import balanced_accuracy, vote_hits
from jaxprobe.encoders.base import Readout
from jaxprobe.results.folder import TableFormat
from jaxprobe.results.tables import Row
from jaxprobe.tasks.held_out.features import HeldOutFeature, Level, same_tasks

ENCODED, NOT_SHOWN, TOO_LITTLE_DATA = "encoded", "not_shown", "too_little_data"
# What a feature can fail to beat, besides the controls that vote.
REDRAWN_LABELS, CONFOUNDS = "redrawn_labels", "confounds"


def weigh(level: Level, layers: Sequence[Sweep]) -> list[Evidence]:
    """By the level's own test, for each task with enough data."""
    return conditional.weigh(level, layers)


def obstacles(evidence: Evidence) -> list[str]:
    """With none, and with no control that must be beaten, the feature counts as encoded."""
    return [
        *([CONFOUNDS] if not evidence.retains_enough else []),
        *([REDRAWN_LABELS] if evidence.adjusted_p > ALPHA else []),
    ]


class Case(NamedTuple):
    """One feature's evidence, beside the controls."""

    evidence: Evidence
    score: float
    control_scores: dict[str, float]
    # Under the `controls` test, those whose deficit might be zero or less.
    unbeaten: list[str]


def examine(
    level: Level, layers: Sequence[Sweep], rivals: Mapping[str, Sequence[Sweep]]
) -> Iterator[Case]:
    """A case for each task. `rivals` are controls with vectors, each taken at its best layer."""
    for index, (task, evidence) in enumerate(zip(level.tasks, weigh(level, layers), strict=True)):
        hits = _hits(level, index, layers)
        controls = {
            name: vote_hits(name, task, cast) for name, cast in language_votes(task, level).items()
        }
        for name, sweeps in rivals.items():
            theirs = _hits(level, index, sweeps).astype(float)
            controls[name] = theirs[balanced_accuracy(task, theirs).argmax()]
        yield Case(
            evidence,
            float(balanced_accuracy(task, hits[evidence.layer])),
            {name: float(balanced_accuracy(task, theirs)) for name, theirs in controls.items()},
            [],
        )


def _hits(level: Level, index: int, layers: Sequence[Sweep]) -> np.ndarray:
    maps, task = np.array([layer.maps[index] for layer in layers]), level.tasks[index]
    return votes(maps, task, level.groups) == task.labels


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


# By test. Only one of the two measures effects.
TABLES = {
    "controls": TableFormat("verdicts.csv", Verdict._fields[: Verdict._fields.index("effect")], 3),
    "conditional": TableFormat("verdicts.csv", Verdict._fields, 3),
}


def judge(
    level: Level,
    encoder: str,
    readouts: Sequence[Readout] | None,
    cases: Sequence[Case],
    names: Mapping[str, str],
) -> Iterator[Verdict | Row]:
    """`cases` has one for each task with enough data. The n-grams have no `readouts`."""

    def line(task: HeldOutFeature, verdict: str, *notes: str) -> Verdict:
        thin = f"too few groups have {', '.join(task.thin_values)}" if task.thin_values else ""
        return Verdict(task.feature, encoder, level.name, verdict)._replace(
            languages=len(task.languages),
            classes=task.classes,
            name=names.get(task.feature, ""),
            note="; ".join(filter(None, [*notes, thin])),
        )

    same = same_tasks(level.tasks)
    for task, (evidence, score, scores, unbeaten) in zip(level.tasks, cases, strict=True):
        unbeaten, size = [*unbeaten, *obstacles(evidence)], len(task.languages)
        layer, pooling = readouts[evidence.layer][:2] if readouts else ("", "")
        verdict = line(task, NOT_SHOWN if unbeaten else ENCODED)._replace(
            not_shown_to_beat=";".join(unbeaten),
            layer=str(layer),
            pooling=pooling,
            balanced_accuracy=score,
            best_control=max(scores, key=scores.__getitem__),
            best_control_score=max(scores.values()),
            adjusted_p_value=evidence.adjusted_p,
            controls=";".join(scores),
            same_task_as=";".join(same[task.feature]),
        )
        key = Row("typology", task.feature, "probe", encoder, head="ridge", condition=level.name)
        yield key.scored("p_value", evidence.p, size)
        yield key.scored("adjusted_p_value", evidence.adjusted_p, len(cases))
        yield key.scored("retained_share", evidence.retained, size)
        if evidence.effect:
            effect, low, high, detectable = evidence.effect
            yield key.scored("effect", effect, size).within((low, high))
            yield key.scored("detectable_effect", detectable, size)
            verdict = verdict._replace(
                effect=effect, effect_low=low, effect_high=high, detectable_effect=detectable
            )
        yield verdict
    for task in level.all_tasks:
        if lack := level.lack(task):
            yield line(task, TOO_LITTLE_DATA, lack)
