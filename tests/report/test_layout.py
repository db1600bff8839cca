"""Figures stay one column wide and legible, however many encoders and features there are."""

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

from jaxprobe.report import style
from jaxprobe.report.charts import draw
from jaxprobe.report.heatmaps import short_number
from jaxprobe.results.views import DIVERGING, CurvePanels, Curves, Dots, Heatmaps, Panel, Scale
from tests.report.layout import drawn_texts, faults

ENCODERS = [
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2, layer 12",
    "_mine",
    r"$\frac{a$",
    "mbert",
    "W" * 40,
    "random:xlmr, layer 6",
]


@pytest.fixture(autouse=True)
def house_style():
    with style.house_style():
        yield


def test_the_check_finds_faults():
    figure = Figure((1, 1))
    for place in ((0.1, 0.5), (0.12, 0.52), (0.9, 0.1)):
        figure.text(*place, "words")
    assert [fault.partition(":")[0] for fault in faults(figure)] == ["cut off", "overlap"]


@pytest.mark.parametrize(("encoders", "features"), [(1, 3), (6, 3), (1, 100), (6, 100)])
def test_nothing_overlaps_or_is_lost(encoders, features):
    names, tasks = ENCODERS[:encoders], [f"{number}A" for number in range(features)]
    table = pd.DataFrame(np.random.default_rng(0).random((features, encoders)), tasks, names)
    series = {
        name: pd.DataFrame(dict.fromkeys(["value", "low", "high"], table[name])) for name in names
    }
    lines = {name: series[name].reset_index(drop=True) for name in names}
    for chart, wanted in (
        (Heatmaps([Panel("", table)], Scale("Score")), names + tasks),
        (
            Heatmaps(
                [Panel(names[0], table.T)], Scale("Score", is_shared=False), "Task", "Encoder"
            ),
            names + tasks,
        ),
        (Dots(series, tasks, "Score"), names + tasks),
        (Curves(lines, {"majority": 0.5}, "Layer", "Score"), names),
        (CurvePanels(dict.fromkeys(names, Curves(lines, {}, "Layer", "Score"))), names),
    ):
        shown = set()
        for figure in draw(chart):
            assert faults(figure) == []
            assert figure.get_figwidth() == style.COLUMN_WIDTH
            assert figure.get_figheight() < 9.7  # the text of an A4 page
            shown |= {"".join(text.split()) for text, _ in drawn_texts(figure)}
        assert {"".join(text.split()) for text in wanted} <= shown


def test_short_numbers():
    values = [0.994, 0.9951, 1, 0, -0.001, -0.45, 1.25]
    assert list(map(short_number, values)) == [".99", "1.0", "1.0", ".00", ".00", "−.45", "1.25"]


@pytest.mark.parametrize(
    ("scale", "limits"),
    [(Scale("Score"), (0.6, 0.9)), (Scale("Score", colours=DIVERGING, centre=0.5), (0.1, 0.9))],
)
def test_colours_are_fitted_to_all_the_panels(scale, limits):
    panels = [Panel("", pd.DataFrame([values])) for values in ([0.6, 0.7], [0.8, 0.9])]
    (figure,) = draw(Heatmaps(panels, scale))
    for axes in figure.axes[:2]:
        assert axes.collections[0].get_clim() == pytest.approx(limits)
