"""The six heatmaps of Ravishankar et al. 2019."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from jaxprobe.data.task_data import ENOUGH_TEST_SENTENCES
from jaxprobe.report import scores as arrange
from jaxprobe.report.collection import Collection
from jaxprobe.report.figures.heatmaps import Panel, Scale, heatmaps
from jaxprobe.report.figures.style import DIVERGING, Drawing
from jaxprobe.report.steps import is_untrained

_ACCURACY = Scale("Accuracy")
_PAPERS_RATIO = ("mbert", "xlm")


def draw(runs: Collection) -> Iterator[Drawing]:
    if (everything := arrange.headline_scores(runs.results).get("sentence")) is None:
        return
    everything = everything.sort_values("language", kind="stable")
    scores = arrange.sentence_readouts(everything)
    for drawing in _drawings(runs, scores, _with_elmos_layers(runs, everything, scores)):
        if small := arrange.cell_count(scores[scores.n < ENOUGH_TEST_SENTENCES]):
            doubt = f" {small} tasks have under {ENOUGH_TEST_SENTENCES} test sentences."
            drawing = drawing._replace(caption=drawing.caption + doubt)
        yield drawing


def _with_elmos_layers(
    runs: Collection, everything: pd.DataFrame, scores: pd.DataFrame
) -> pd.DataFrame:
    """The paper shows each of them as an encoder."""
    elmos = [name for name, one in runs.encoders.items() if one["source"].split(":")[0] == "elmo"]
    layers = arrange.naming_layers(everything[everything.encoder.isin(elmos)])
    return pd.concat([layers, scores[~scores.encoder.isin(elmos)]])


def _drawings(runs: Collection, scores: pd.DataFrame, detailed: pd.DataFrame) -> Iterator[Drawing]:
    tasks, order = arrange.by_task(scores).index, detailed.series.unique()
    languages = sorted(scores.language.unique())

    def by_series(own: pd.DataFrame) -> pd.DataFrame:
        return arrange.pivot(own, "series", "language").reindex(order, columns=languages)

    yield Drawing(
        "sentence 1 language by encoder",
        "Accuracy by language and encoder. Each task has a colour scale of its own.",
        heatmaps(
            [Panel(task, by_series(detailed[detailed.task == task])) for task in tasks],
            Scale("Accuracy", None),
            "Language",
        ),
    )
    encoders = scores[scores.layer != ""]
    by_encoder = {
        str(series): arrange.by_task(own, "language").reindex(tasks, columns=languages)
        for series, own in encoders.groupby("series", sort=False)
    }
    yield Drawing(
        "sentence 2 language by task",
        "Accuracy by language and task for each encoder, on one scale.",
        heatmaps([Panel(*one) for one in by_encoder.items()], _ACCURACY, "Language"),
    )
    # One series for each trained encoder, so that none counts twice.
    firsts = encoders.drop_duplicates("encoder")
    trained = {
        encoder: series
        for encoder, series in zip(firsts.encoder, firsts.series, strict=True)
        if not is_untrained(runs, encoder)
    }
    pair = [trained[one] for one in _PAPERS_RATIO if one in trained]
    if len(pair := pair if len(pair) == 2 else list(firsts.series[:2])) == 2:
        yield _ratio(pair[0], pair[1], by_encoder)
    shared = arrange.shared_cells(detailed)
    yield Drawing(
        "sentence 4 encoder by task",
        "Accuracy by encoder and task, as a mean over the languages that have the task.",
        heatmaps([Panel("", arrange.by_task(shared).T)], _ACCURACY),
    )
    in_all = shared.groupby("task").language.transform("nunique") == shared.language.nunique()
    over = ", ".join(task for task in tasks if task in set(shared.task[in_all]))
    yield Drawing(
        "sentence 5 encoder by language",
        "Accuracy by encoder and language, as a mean over "
        + (f"the tasks that every language has: {over}." if over else "each language's own tasks."),
        heatmaps([Panel("", by_series(shared[in_all] if over else shared))], _ACCURACY, "Language"),
    )
    if tables := [by_encoder[series] for series in trained.values()]:
        yield Drawing(
            "sentence 6 mean of encoders",
            f"Accuracy by language and task, as the mean of: {'; '.join(trained.values())}.",
            heatmaps([Panel("", sum(tables[1:], tables[0]) / len(tables))], _ACCURACY, "Language"),
        )


def _ratio(first: str, second: str, by_encoder: dict[str, pd.DataFrame]) -> Drawing:
    ratio = by_encoder[first] / by_encoder[second].replace(0, np.nan)
    reach = min(max((ratio - 1).abs().fillna(0).to_numpy().max(), 0.05), 1)
    scale = Scale("Ratio of accuracies", (1 - reach, 1 + reach), DIVERGING)
    return Drawing(
        "sentence 3 ratio",
        f"The accuracy of {first} divided by that of {second}. Tasks run from surface through "
        "syntax to semantics.",
        heatmaps([Panel(f"{first} ÷ {second}", ratio)], scale, "Language"),
    )
