"""How `probe` goes with groups held out: ridge on all tasks at once, and then the verdicts."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool

from jaxprobe.analyses.base import Analysis, Findings, Probed, Study, Trial
from jaxprobe.analyses.general import probe
from jaxprobe.analyses.general.baselines import BASELINE_NAMES, CHAR_NGRAMS, ngram_study
from jaxprobe.analyses.held_out import breakdowns, views
from jaxprobe.analyses.held_out.examining import Cohort
from jaxprobe.analyses.held_out.tasks import source
from jaxprobe.analyses.held_out.tasks.features import Level
from jaxprobe.analyses.held_out.tasks.settings import HeldOutKeys
from jaxprobe.analyses.held_out.tasks.task import HeldOutTask
from jaxprobe.analyses.held_out.verdicts import CONTROL_SCORE, Judge
from jaxprobe.analyses.statistics.scoring import score_answers
from jaxprobe.config.settings import Config
from jaxprobe.encoders.base import Readout
from jaxprobe.encoders.names import parse_encoder_name, random_twin
from jaxprobe.errors import JaxprobeError
from jaxprobe.probes.calculation import Arrays
from jaxprobe.results.folder import Lines, RunFolder, TableFormat
from jaxprobe.results.predictions import Answers
from jaxprobe.results.tables import Row
from jaxprobe.tasks.sources.registry import SOURCES

_COHORTS = TableFormat("verdict_languages.csv", ("encoder", "languages"), 1)


@probe.trials_for.register(HeldOutTask)
def _plan(_: HeldOutTask, study: Study[HeldOutTask]) -> Iterator[Trial[Any]]:
    seen = None
    if study.model:
        heads = [head for head in study.config.heads if head != "ridge"]
        for task in study.tasks:
            yield from study.trials("probe", task, heads=heads, is_loadable=True)
        seen = breakdowns.seen_languages(study)
    everyone = np.ones(len(study.tasks[0].level.atlas), bool)
    members = everyone if seen is None else seen
    yield _recording_cohort(study, members)
    for level in dict.fromkeys(task.level for task in study.tasks):
        yield _scoring(study, Cohort(level, everyone), is_tested=bool(members.all()))
        yield _judging(study, Cohort(level, members), is_seen=seen is not None)


def _recording_cohort(
    study: Study[HeldOutTask], members: Bool[np.ndarray, "language"]
) -> Trial[Any]:
    """Otherwise a second run could try other languages until a verdict came out well."""
    task, label = study.tasks[0], study.encoder
    codes = ";".join(np.array(task.level.atlas.codes)[members])
    earlier = dict(study.earlier.table(_COHORTS).cells()) if study.earlier else {}
    if earlier.get(label, codes) != codes:
        raise JaxprobeError(
            f"The verdicts on {label} in this folder rest on the languages in {_COHORTS.file}. "
            "Give it the same pretraining_languages, or use another --out."
        )
    if not members.all() and not label.startswith("random:"):
        study.note(
            f"{label} was pretrained on {members.sum()} of the {len(members)} languages, and its "
            "verdicts rest on those."
        )
    lines = Lines(_COHORTS, [(label, codes)])
    return Trial(Row.of(task, "probe", label), task, (), lambda *_: [lines])


def _scoring(study: Study[HeldOutTask], cohort: Cohort, is_tested: bool) -> Trial[Any]:
    """Ridge on all languages, which is the same for every encoder and so can be compared."""
    readouts = _probed(study)
    keys = [_key(study, cohort.level, readout) for readout in readouts]
    tasks = [task for task in study.tasks if task.level is cohort.level]

    def score(_: Trial[Any], layers: Sequence[Arrays]) -> Findings:
        for index, task in enumerate(tasks):
            votes = (layer["votes"][index, task.feature.languages] for layer in layers)
            answers = [
                Answers(key._replace(task=task.name), task, own)
                for key, own in zip(keys, votes, strict=True)
            ]
            for own in answers:
                yield own
                yield from score_answers(own)
            yield from breakdowns.by_script(task, answers)

    jobs = [cohort.calculation(study, readout, is_tested) for readout in readouts]
    return Trial(keys[0], tasks[0], jobs, score)


def _judging(study: Study[HeldOutTask], cohort: Cohort, is_seen: bool) -> Trial[Any]:
    level, rivals = cohort.level, _rivals(study)
    wanted = [(study, readout) for readout in _probed(study)]
    wanted += [(rival, readout) for rival in rivals for readout in _judged(rival)]
    jobs = {
        _key(own, level, readout): cohort.calculation(own, readout)
        for own, readout in (wanted if level.tasks else ())
    }

    def score(_: Trial[Any], outcomes: Sequence[Arrays]) -> Findings:
        found = dict(zip(jobs, outcomes, strict=True))

        def layers(own: Study[HeldOutTask], readouts: Sequence[Readout]) -> dict[Row, Arrays]:
            keys = (_key(own, level, readout) for readout in readouts)
            return {key: found[key] for key in keys if key in found}

        probed, judged = layers(study, _probed(study)), layers(study, _judged(study))
        controls = {rival.encoder: layers(rival, _judged(rival)) for rival in rivals}
        return Judge(study, cohort, is_seen, probed, judged, controls).findings()

    key = _key(study, level, study.readouts[0])
    return Trial(key, study.tasks[0], list(jobs.values()), score)


def _key(study: Study[HeldOutTask], level: Level, readout: Readout) -> Row:
    key = study.key("probe", study.tasks[0], readout).probe
    key = key._replace(head="ridge", condition=level.name)
    return key if study.model else key._replace(layer="", pooling="")


def _probed(study: Study[HeldOutTask]) -> list[Readout]:
    return sorted({*study.readouts, *_judged(study)}, key=_order)


def _judged(study: Study[HeldOutTask]) -> list[Readout]:
    """The layer at half the depth, or in a search every layer, under each pooling and site.

    What the folder has tried counts too, so that a narrower second run gains nothing.
    """
    if not study.model:
        return list(study.readouts)
    rows = (row for row in _tried(study.earlier) if row.encoder == study.encoder)
    tried = {*study.readouts, *(Readout.parse(row.layer, row.pooling, row.site) for row in rows)}
    if not HeldOutKeys.of(study.config).held_out.search_layers:
        numbers = [int(layer) for layer in study.model.resolve_layers(["all"])]
        middle = min(numbers, key=lambda layer: (abs(2 * layer - study.depth), -layer))
        # A model's own pooling has only its top layer.
        tried = {own if own.pooling == "model" else own._replace(layer=middle) for own in tried}
    return sorted(tried, key=_order)


def _order(readout: Readout) -> tuple[object, ...]:
    return *readout.order(), readout.site


def _tried(folder: RunFolder | None) -> list[Row]:
    rows = folder.results.rows() if folder else []
    return [row for row in rows if row.metric == HeldOutTask.metric and row.analysis == "probe"]


def _rivals(study: Study[HeldOutTask]) -> list[Study[HeldOutTask]]:
    """The n-grams, and the same model with random weights from any seed."""
    if not study.model:
        return []
    sources = {name.label: name.source for name in map(parse_encoder_name, study.config.encoders)}
    twin = f"random:{sources[study.encoder]}"
    rivals = [other for other in study.others if sources[other.encoder] == twin]
    return [ngram_study(study.experiment), *rivals] if study.config.char_ngrams else rivals


def _adjust(config: Config, earlier: RunFolder | None) -> Config:
    """A verdict allows for every feature and control that the folder has tried.

    Otherwise a second run, narrowed to what looked best in the first, would inflate it.
    """
    names = {parse_encoder_name(entry).label: entry for entry in config.encoders}
    used = {
        row.encoder
        for row in (earlier.results.rows() if earlier else ())
        if row.metric == CONTROL_SCORE and row.condition.partition(" ")[2] in names
    }
    wants_twins = HeldOutKeys.of(config).held_out.random_control
    for twin in filter(None, map(random_twin, config.encoders)):
        if (label := parse_encoder_name(twin).label) in used or wants_twins:
            names.setdefault(label, twin)
    if lacking := sorted(used - {*BASELINE_NAMES, *names}):
        raise JaxprobeError(
            f"The verdicts in this folder were tested against {', '.join(lacking)}. Add that to "
            "--encoders, or use another --out."
        )
    for entry in names.values():  # so that a misspelt language is refused before any work
        breakdowns.pretrained_on(config, parse_encoder_name(entry))
    tasks = config.tasks and (*config.tasks, *(row.task for row in _tried(earlier)))
    return config.model_copy(
        update={
            "encoders": tuple(names.values()),
            "char_ngrams": config.char_ngrams or CHAR_NGRAMS in used,
            "tasks": tasks and tuple(dict.fromkeys(tasks)),
        }
    )


Probed.register(HeldOutTask)
SOURCES["held_out"] = source.SOURCE

ANALYSIS = Analysis(
    show=views.show,
    takes=HeldOutTask,
    follows=("probe", "compare"),
    settings=HeldOutKeys,
    adjust=_adjust,
)
