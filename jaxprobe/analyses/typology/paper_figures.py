"""The figures that each paper adds to those of `probe`."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from jaxprobe.analyses.base import Analysis
from jaxprobe.data.task_files.examples import ENOUGH_TEST_SENTENCES, TASK_FILES
from jaxprobe.results import scores as arrange
from jaxprobe.results.collection import Collection
from jaxprobe.results.published import beside_published
from jaxprobe.results.views import DIVERGING, Figure, Heatmaps, Panel, Scale, Table, View
from jaxprobe.tasks.labelled import LabelledTask
from jaxprobe.tasks.paired import PairedTask
from jaxprobe.tasks.sources.labelled import SENTENCE_HEADLINE
from jaxprobe.tasks.task import ALL

_LONGEST_WRITTEN_LABEL = 12


def _show_typology(runs: Collection) -> Iterator[View]:
    probes = arrange.select(runs.results, suite="typology", analysis="probe", condition="")
    if not len(probes):
        return
    if len(top := arrange.highest_layers(probes[probes.metric == "macro_f1"])):
        panel = arrange.panel("", arrange.by_task(beside_published(runs, top)), top)
        yield Figure(
            "typology task by encoder",
            "Macro-F1 by task, at each encoder's highest probed layer, beside the baselines.",
            Heatmaps([panel], Scale("Macro-F1"), "Encoder or baseline", "Task"),
        )
        yield from _labels(runs)
    by_language = probes[(probes.metric == "accuracy") & (probes.language != ALL)]
    for series, own in arrange.highest_layers(by_language).groupby("series", sort=False):
        if own.layer.iloc[0]:
            panel = arrange.panel(str(series), arrange.by_task(own, "language"), own)
            yield Figure(
                f"typology language by task {series}",
                f"Accuracy of {series} on each test language. A task leaves out the blank ones.",
                Heatmaps([panel], Scale("Accuracy"), "Test language", "Task"),
            )


def _labels(runs: Collection) -> Iterator[View]:
    """Where runs differ, the first one's."""
    labels: dict[str, dict[str, str]] = {}
    probed = set(runs.results.task)
    for _, setup in runs.setups:
        for feature, values in setup.data.get("labels", {}).items():
            if feature in probed:
                labels.setdefault(feature, {code: str(value) for code, value in values.items()})
    grid = pd.DataFrame(list(labels.values()), index=list(labels))
    yield Table("typology labels", "Each language's value", arrange.with_tasks(runs, grid))
    ranks = grid.apply(_numbered, axis=1)
    texts = grid.fillna("").map(lambda text: " ".join(str(text).split()))
    caption = "Each language's value for each feature. In a row, a colour is a value."
    if max(map(len, texts.to_numpy().flat), default=0) > _LONGEST_WRITTEN_LABEL:
        texts = ranks.map(lambda rank: f"{rank + 1:.0f}")
        caption += " Values are numbered here; the table of labels spells them out."
    yield Figure(
        "typology labels", caption, Heatmaps([Panel("", ranks, texts)], Scale(), "Language", "Task")
    )


def _numbered(values: pd.Series) -> pd.Series:
    return values.map({value: rank for rank, value in enumerate(sorted(values.dropna().unique()))})


TYPOLOGY = Analysis(show=_show_typology, takes=PairedTask, follows=("probe",))


_ACCURACY = Scale("Accuracy")
_PAPERS_RATIO = ("mbert", "xlm")


def _show_sentence(runs: Collection) -> Iterator[Figure]:
    if (everything := dict(arrange.headline_scores(runs.results)).get(SENTENCE_HEADLINE)) is None:
        return
    probed = everything[everything.layer != ""]
    if arrange.cell_count(probed) < 2 or not probed.task.isin(TASK_FILES).any():
        return
    everything = everything.sort_values("language", kind="stable")
    scores = arrange.main_layers(SENTENCE_HEADLINE, everything)
    for figure in _figures(runs, scores, _with_elmos_layers(runs, everything, scores)):
        if small := arrange.cell_count(scores[scores.n < ENOUGH_TEST_SENTENCES]):
            doubt = f" {small} tasks have under {ENOUGH_TEST_SENTENCES} test sentences."
            figure = figure._replace(caption=figure.caption + doubt)
        yield figure


def _with_elmos_layers(
    runs: Collection, everything: pd.DataFrame, scores: pd.DataFrame
) -> pd.DataFrame:
    """The paper shows each of them as an encoder."""
    elmos = [
        name for name, facts in runs.encoders.items() if facts["source"].split(":")[0] == "elmo"
    ]
    layers = arrange.naming_layers(everything[everything.encoder.isin(elmos)])
    return pd.concat([layers, scores[~scores.encoder.isin(elmos)]])


def _figures(runs: Collection, scores: pd.DataFrame, detailed: pd.DataFrame) -> Iterator[Figure]:
    tasks, order = arrange.by_task(scores).index, detailed.series.unique()
    languages = sorted(scores.language.unique())

    def by_series(own: pd.DataFrame) -> pd.DataFrame:
        return arrange.pivot(own, "series", "language").reindex(order, columns=languages)

    yield Figure(
        "sentence 1 language by encoder",
        "Accuracy by language and encoder. Each task has a colour scale of its own.",
        Heatmaps(
            [
                arrange.panel(task, by_series(own := detailed[detailed.task == task]), own)
                for task in tasks
            ],
            Scale("Accuracy", is_shared=False),
            "Language",
            "Encoder",
        ),
    )
    encoders = scores[scores.layer != ""]
    by_encoder = {
        str(series): arrange.by_task(own, "language").reindex(tasks, columns=languages)
        for series, own in encoders.groupby("series", sort=False)
    }
    yield Figure(
        "sentence 2 language by task",
        "Accuracy by language and task for each encoder, on one scale.",
        Heatmaps(
            [
                arrange.panel(name, cells, encoders[encoders.series == name])
                for name, cells in by_encoder.items()
            ],
            _ACCURACY,
            "Language",
            "Task",
        ),
    )
    # One series for each trained encoder, so that none counts twice.
    firsts = encoders.drop_duplicates("encoder")
    trained = {
        encoder: series
        for encoder, series in zip(firsts.encoder, firsts.series, strict=True)
        if not runs.is_untrained(encoder)
    }
    pair = [trained[label] for label in _PAPERS_RATIO if label in trained]
    if len(pair := pair if len(pair) == 2 else list(firsts.series[:2])) == 2:
        yield _ratio(pair[0], pair[1], by_encoder)
    shared = arrange.shared_cells(detailed)
    yield Figure(
        "sentence 4 encoder by task",
        "Accuracy by encoder and task, as a mean over the languages that have the task.",
        Heatmaps(
            [arrange.panel("", arrange.by_task(shared).T, shared)], _ACCURACY, "Task", "Encoder"
        ),
    )
    in_all = shared.groupby("task").language.transform("nunique") == shared.language.nunique()
    over = ", ".join(task for task in tasks if task in set(shared.task[in_all]))
    yield Figure(
        "sentence 5 encoder by language",
        "Accuracy by encoder and language, as a mean over "
        + (f"the tasks that every language has: {over}." if over else "each language's own tasks."),
        Heatmaps(
            [Panel("", by_series(shared[in_all] if over else shared))],
            _ACCURACY,
            "Language",
            "Encoder",
        ),
    )
    if tables := [by_encoder[series] for series in trained.values()]:
        yield Figure(
            "sentence 6 mean of encoders",
            f"Accuracy by language and task, as the mean of: {'; '.join(trained.values())}.",
            Heatmaps(
                [Panel("", sum(tables[1:], tables[0]) / len(tables))], _ACCURACY, "Language", "Task"
            ),
        )


def _ratio(first: str, second: str, by_encoder: dict[str, pd.DataFrame]) -> Figure:
    ratio = by_encoder[first] / by_encoder[second].replace(0, np.nan)
    scale = Scale("Ratio of accuracies", colours=DIVERGING, centre=1)
    return Figure(
        "sentence 3 ratio",
        f"The accuracy of {first} divided by that of {second}. Tasks run from surface through "
        "syntax to semantics.",
        Heatmaps([Panel(f"{first} ÷ {second}", ratio)], scale, "Language", "Task"),
    )


SENTENCE = Analysis(show=_show_sentence, takes=LabelledTask, follows=("probe",))
