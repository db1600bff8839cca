"""The figures of Choenni & Shutova 2022, other than those by layer and of neutralising."""

from collections.abc import Iterator

import pandas as pd

from jaxprobe.report import scores as arrange
from jaxprobe.report.collection import Collection
from jaxprobe.report.figures import style
from jaxprobe.report.figures.heatmaps import Panel, Scale, heatmaps
from jaxprobe.report.figures.plots import point_panels
from jaxprobe.report.figures.style import Drawing
from jaxprobe.report.published import beside_published

_WIDEST_WRITTEN_LABEL = 0.7


def draw(runs: Collection) -> Iterator[Drawing]:
    probes = arrange.select(runs.results, suite="typology", analysis="probe", condition="")
    if len(top := arrange.highest_layers(probes[probes.metric == "macro_f1"])):
        yield Drawing(
            "typology task by encoder",
            "Macro-F1 by task, at each encoder's highest probed layer, beside the baselines.",
            heatmaps([Panel("", arrange.by_task(beside_published(runs, top)))], Scale("Macro-F1")),
        )
        yield from _labels(runs)
    by_language = probes[(probes.metric == "accuracy") & (probes.language != "all")]
    for series, own in arrange.highest_layers(by_language).groupby("series", sort=False):
        if own.layer.iloc[0]:
            panel = Panel(str(series), arrange.by_task(own, "language"))
            yield Drawing(
                f"typology language by task {series}",
                f"Accuracy of {series} on each test language. A task leaves out the blank ones.",
                heatmaps([panel], Scale("Accuracy"), "Test language"),
            )
    yield from _geometry(runs.geometry)


def _labels(runs: Collection) -> Iterator[Drawing]:
    grid = runs.label_grid
    ranks = grid.apply(_numbered, axis=1)
    texts = grid.fillna("").map(lambda text: " ".join(str(text).split()))
    caption = "Each language's value for each feature. In a row, a colour is a value."
    if max(map(style.width_of, texts.to_numpy().flat), default=0) > _WIDEST_WRITTEN_LABEL:
        texts = ranks.map(lambda rank: f"{rank + 1:.0f}")
        caption += " Values are numbered here; the table of labels spells them out."
    panel = Panel("", ranks % len(style.COLOURS), texts)
    yield Drawing("typology labels", caption, heatmaps([panel], Scale(), "Language"))


def _numbered(values: pd.Series) -> pd.Series:
    return values.map({value: rank for rank, value in enumerate(sorted(values.dropna().unique()))})


def _geometry(points: pd.DataFrame) -> Iterator[Drawing]:
    for series, own in arrange.with_series(points.assign(head="")).groupby("series", sort=False):
        layers = arrange.in_layer_order(own.groupby("layer").size().to_frame()).index
        yield Drawing(
            f"typology tsne {series}",
            f"t-SNE of the principal components of {series}, by layer. A point is a sentence.",
            point_panels({f"Layer {layer}": own[own.layer == layer] for layer in layers}),
        )
