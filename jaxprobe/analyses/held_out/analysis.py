"""The analysis behind the verdicts: ridge on every held-out task at once, and then the test.

Its rows stand under `probe`, with the head `ridge`.
"""

from collections.abc import Sequence

from jaxprobe.analyses.base import Analysis, Findings, Probed, Study
from jaxprobe.analyses.general.baselines import BASELINE_NAMES, CHAR_NGRAMS, ngram_study
from jaxprobe.analyses.held_out import breakdowns, views
from jaxprobe.analyses.held_out import ridge as held_out_ridge
from jaxprobe.analyses.held_out.judging import TABLES, Verdict, examine, judge
from jaxprobe.analyses.held_out.ridge import Sweep
from jaxprobe.analyses.held_out.scoring import RESAMPLES
from jaxprobe.analyses.statistics.scoring import score_answers
from jaxprobe.config.settings import Config
from jaxprobe.encoders.base import Readout
from jaxprobe.encoders.names import parse_encoder_name, random_twin
from jaxprobe.errors import JaxprobeError
from jaxprobe.results.folder import RunFolder
from jaxprobe.results.predictions import Answers
from jaxprobe.results.tables import Row
from jaxprobe.system.devices import select_devices
from jaxprobe.system.progress import progress_bar, say
from jaxprobe.tasks.held_out.features import Level
from jaxprobe.tasks.held_out.sentences import HALVES
from jaxprobe.tasks.held_out.settings import HeldOutKeys
from jaxprobe.tasks.held_out.task import HeldOutTask

# About this many float32 squares, as wide as the vectors, are held at once.
_SQUARES_IN_A_FOLD = 24


def _adjust(config: Config, earlier: RunFolder | None) -> Config:
    """A verdict allows for every feature and control that the folder has tried.

    Otherwise a second run, narrowed to what looked best in the first, would inflate it.
    """
    names = {parse_encoder_name(entry).label: entry for entry in config.encoders}
    setup = earlier.setups.get(config.design) if earlier and earlier.results else None
    lines = (
        earlier.table(TABLES[HeldOutKeys.of(setup.config).held_out.test]).cells()
        if earlier and setup
        else ()
    )
    verdicts = [Verdict(*cells) for cells in lines]  # type: ignore[arg-type]
    used = {name for line in verdicts if line.encoder in names for name in line.controls.split(";")}
    for twin in filter(None, map(random_twin, config.encoders)):
        if (label := parse_encoder_name(twin).label) in used or HeldOutKeys.of(
            config
        ).held_out.random_control:
            names.setdefault(label, twin)
    if lacking := sorted(used - {"", *BASELINE_NAMES, *names}):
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


def _readouts(study: Study[HeldOutTask], earlier: RunFolder | None) -> list[Readout]:
    """For the same reason, it allows for every layer that the folder has tried."""
    rows = [row for row in _tried(earlier) if row.encoder == study.encoder]
    return sorted(
        {*study.readouts, *(Readout.parse(row.layer, row.pooling) for row in rows)},
        key=Readout.order,
    )


def _tried(folder: RunFolder | None) -> list[Row]:
    rows = folder.results.rows() if folder else []
    return [row for row in rows if row.metric == HeldOutTask.metric and row.analysis == "probe"]


def _memory(studies: Sequence[Study[HeldOutTask]]) -> int:
    """Each layer's maps from labels to scores, the intervals' weights, and one fold's ridge."""
    levels = {task.level for task in studies[0].tasks}
    sizes = [[len(feature.languages) for feature in level.tasks] for level in levels]
    widths = [vectors.width for study in _swept(studies) for vectors in study.vectors.values()]
    maps = 4 * len(widths) * max(sum(size**2 for size in own) for own in sizes)
    weights = 2 * 8 * RESAMPLES * sum(map(sum, sizes))
    return maps + weights + 4 * _SQUARES_IN_A_FOLD * max(widths) ** 2


def _swept(studies: Sequence[Study[HeldOutTask]]) -> list[Study[HeldOutTask]]:
    """The encoders, after the n-grams if those are on."""
    ngrams = [ngram_study(studies[0].experiment)] if studies[0].config.char_ngrams else []
    return [*ngrams, *studies]


def finish(studies: Sequence[Study[HeldOutTask]], folder: RunFolder) -> Findings:
    experiment, config = studies[0].experiment, studies[0].config
    readouts = {study.encoder: _readouts(study, folder) for study in studies}
    swept, table = _swept(studies), TABLES[HeldOutKeys.of(config).held_out.test]
    is_conditional = HeldOutKeys.of(config).held_out.test == "conditional"
    if not config.char_ngrams:
        studies[0].note("The verdicts lack the char_ngrams control, which is turned off.")
    for level in dict.fromkeys(task.level for task in studies[0].tasks):
        sweeps: dict[str, Sequence[Sweep]] = {}
        for study in swept:
            own = readouts.get(study.encoder, study.readouts)
            sweeps[study.encoder] = _sweep(study, level, own)
            yield from _scores(study, level, own, sweeps[study.encoder])
        for label in sweeps if is_conditional else readouts:
            rivals = {name: sweeps[name] for name in _rivals(config, label) if name in sweeps}
            say(f"Testing {len(level.tasks)} features for {label}")
            cases = list(examine(level, sweeps[label], rivals))
            names = experiment.data["feature_names"]
            for line in judge(level, label, readouts.get(label), cases, names):
                if isinstance(line, Verdict):
                    folder.table(table).update([line[: len(table.columns)]])
                else:
                    yield line


def _sweep(study: Study[HeldOutTask], level: Level, readouts: Sequence[Readout]) -> list[Sweep]:
    config, device = study.config, select_devices(study.config.platform)[0]
    halves, sweeps = study.tasks[0].halves, []
    rows = [[halves.rows_of(code, half) for code in level.atlas.codes] for half in HALVES]
    title = f"Holding out each {level.name} for {study.encoder}"
    with progress_bar(title, len(readouts)) as advance:
        for readout in readouts:
            sweeps.append(
                held_out_ridge.sweep(
                    study.vectors[readout],
                    rows,
                    level.groups,
                    level.tasks,
                    config.ridge_penalty,
                    device,
                    config.probe.standardise,
                )
            )
            advance(1)
    return sweeps


def _scores(
    study: Study[HeldOutTask], level: Level, readouts: Sequence[Readout], sweeps: Sequence[Sweep]
) -> Findings:
    is_ngrams, is_conditional = study.encoder == CHAR_NGRAMS, level.settings.test == "conditional"
    seen = breakdowns.seen_languages(study) if is_conditional and not is_ngrams else None
    tasks = [task for task in study.tasks if task.level is level]
    by_task: list[list[Answers]] = [[] for _ in tasks]
    for (layer, pooling, _), sweep in zip(readouts, sweeps, strict=True):
        for task, map_, layers in zip(tasks, sweep.maps, by_task, strict=True):
            key = Row.of(task, "probe", study.encoder)._replace(head="ridge")
            if not is_ngrams:
                key = key._replace(layer=str(layer), pooling=pooling)
            votes = held_out_ridge.votes(map_[None], task.feature, level.groups)[0]
            layers.append(answers := Answers(key, task, votes))
            yield answers
            yield from score_answers(answers)
    for task, layers in zip(tasks, by_task, strict=True):
        if seen is not None:
            yield from breakdowns.by_pretraining(task, layers, seen)
        if is_conditional:
            yield from breakdowns.by_script(task, layers)


def _rivals(config: Config, label: str) -> list[str]:
    """The n-grams, and the same model with random weights from any seed."""
    names = {name.label: name for name in map(parse_encoder_name, config.encoders)}
    if label not in names:  # the n-grams themselves
        return []
    twin = f"random:{names[label].source}"
    return [CHAR_NGRAMS, *(other for other, name in names.items() if name.source == twin)]


Probed.register(HeldOutTask)

ANALYSIS = Analysis(
    finish=finish,
    show=views.show,
    takes=HeldOutTask,
    follows=("probe", "compare"),
    settings=HeldOutKeys,
    adjust=_adjust,
    readouts=_readouts,
    memory=_memory,
)
