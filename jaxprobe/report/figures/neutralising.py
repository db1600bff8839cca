"""What subtracting a language's centroid does: to itself, and to the others."""

from collections.abc import Iterator

import pandas as pd

from jaxprobe.analyses.study import SOLVED
from jaxprobe.report import scores as arrange
from jaxprobe.report.collection import Collection
from jaxprobe.report.figures.heatmaps import Panel, Scale, heatmaps
from jaxprobe.report.figures.plots import curves, dots
from jaxprobe.report.figures.style import DIVERGING, Drawing

_GROUPS = {"same_value_change": "same value", "different_value_change": "different value"}
_CHANGE = "Change in accuracy"


def draw(runs: Collection) -> Iterator[Drawing]:
    own_centroid = arrange.select(runs.results, analysis="self_neutralise", language="all")
    for series, scores in arrange.highest_layers(own_centroid).groupby("series", sort=False):
        table = arrange.by_task(scores, "metric")
        spreads = {
            when: _mean_and_deviation(table[metric], table[f"{metric}_sd"])
            for when, metric in (("Before", "accuracy_before"), ("After", "accuracy"))
        }
        yield Drawing(
            f"typology self neutralising {series}",
            f"Accuracy of {series} before and after each test language's own centroid is "
            "subtracted: the mean and population deviation over languages.",
            dots(spreads, list(table.index), "Accuracy"),
        )
    changes = arrange.select(runs.results, analysis="cross_neutralise", language="all")
    for series, scores in arrange.highest_layers(changes).groupby("series", sort=False):
        yield _at_one_layer(str(series), scores)
    strong = arrange.without_weak_centroids(changes)
    for series, scores in strong[strong.layer.str.isdecimal()].groupby("series", sort=False):
        lines = {
            group.capitalize(): arrange.means(scores[scores.metric == metric], "layer").rename(int)
            for metric, group in _GROUPS.items()
        }
        if scores.layer.nunique() > 1:
            yield Drawing(
                f"typology cross neutralising by layer {series}",
                f"Cross-neutralising {series} at each layer: the other languages' change in "
                f"accuracy, as a mean over tasks. Centroids of languages that scored under "
                f"{SOLVED:.0%} beforehand are left out.",
                [curves(lines, {"No change": 0}, "Layer", _CHANGE)],
            )


def _mean_and_deviation(mean: pd.Series, deviation: pd.Series) -> pd.DataFrame:
    low, high = (mean - deviation).clip(0, 1), (mean + deviation).clip(0, 1)
    return pd.DataFrame({"value": mean, "low": low, "high": high})


def _at_one_layer(series: str, scores: pd.DataFrame) -> Drawing:
    weak = arrange.by_task(scores[scores.metric == "weak_centroid"], "condition")
    panels = [
        Panel(
            f"{series}: other languages with {'the' if 'same' in group else 'a'} {group}",
            arrange.pivot(scores[scores.metric == metric], "task", "condition").reindex_like(weak),
            void=weak >= 0.5,
        )
        for metric, group in _GROUPS.items()
    ]
    return Drawing(
        f"typology cross neutralising {series}",
        f"The mean change in other languages' accuracy when one language's centroid is subtracted "
        f"from all ({series}). Grey: that language scored under {SOLVED:.0%} beforehand. Blank: "
        "there is no such language.",
        heatmaps(panels, Scale(_CHANGE, (-1, 1), DIVERGING), "Language subtracted"),
    )
