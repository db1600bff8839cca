"""Figures and tables, as data. An analysis declares them, and the report draws them.

A view that `is_main` answers the question that was asked. It opens the report, and if it is a
table it is printed in the terminal too.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import pandas as pd

SEQUENTIAL, DIVERGING = "viridis", "PuOr"


class Curves(NamedTuple):
    """Each line has a `value` for some places along the axis.

    A line with `low` and `high` gets a band, and points with `collapsed` set are marked.
    """

    lines: Mapping[str, pd.DataFrame]
    # Baselines, drawn in grey.
    levels: Mapping[str, float]
    across: str
    up: str


class CurvePanels(NamedTuple):
    """Small multiples, by title. Each has its own levels and range, and they share a legend."""

    panels: Mapping[str, Curves]


class Scale(NamedTuple):
    """Without limits, colours are fitted to the values. Without a title, values are categories."""

    title: str = ""
    limits: tuple[float, float] | None = None
    colours: str = SEQUENTIAL
    # The neutral value, which fitted `DIVERGING` colours keep in the middle.
    centre: float = 0
    # If not, each panel has a scale of its own.
    is_shared: bool = True


@dataclasses.dataclass(frozen=True)
class Panel:
    title: str
    values: pd.DataFrame
    # To show in place of the numbers.
    texts: pd.DataFrame | None = None
    # Cells to grey out.
    void: pd.DataFrame | None = None
    # A column of numbers to write beside the rows, under its name.
    aside: pd.Series | None = None
    # Cells to mark as collapsed.
    collapsed: pd.DataFrame | None = None


class Heatmaps(NamedTuple):
    """Panels are stacked, and share their columns, which `across` names. `down` names the rows."""

    panels: Sequence[Panel]
    scale: Scale
    across: str = ""
    down: str = ""


class Dots(NamedTuple):
    """Each series has a `value`, `low` and `high` for some of `rows`."""

    series: Mapping[str, pd.DataFrame]
    rows: list[str]
    across: str


class Ranked(NamedTuple):
    """Too many rows to name, side by side. Each series has a `value` for some of `rows`.

    The first has `low` and `high` too, and `marked` points, which are filled.
    """

    series: Mapping[str, pd.DataFrame]
    rows: list[str]
    across: str
    up: str


class Map(NamedTuple):
    """A line per place, with its `latitude`, `longitude`, `label` and `prediction`."""

    places: pd.DataFrame


class Points(NamedTuple):
    """Each panel has a line per point, with `x`, `y` and the `group` that colours it."""

    panels: Mapping[str, pd.DataFrame]


Chart = Curves | CurvePanels | Heatmaps | Dots | Ranked | Map | Points


class Rendered(NamedTuple):
    """A chart, in as many parts as it needs. Each part has its files, by their suffix."""

    parts: list[dict[str, bytes]]
    lacks_font: bool


class Figure(NamedTuple):
    name: str
    caption: str
    chart: Chart
    is_main: bool = False


class Table(NamedTuple):
    name: str
    title: str
    cells: pd.DataFrame
    note: str = ""
    is_main: bool = False
    # Signs to write before some columns' numbers, which the note explains.
    marks: pd.DataFrame | None = None

    @property
    def header(self) -> list[str]:
        return [str(column) for column in self.cells]

    @property
    def rows(self) -> list[list[Any]]:
        """A missing cell is None."""
        lines = self.cells.astype(object).to_numpy().tolist()
        return [[None if pd.isna(cell) else cell for cell in line] for line in lines]

    @property
    def numeric(self) -> list[bool]:
        return [pd.api.types.is_numeric_dtype(dtype) for dtype in self.cells.dtypes]


class Remark(NamedTuple):
    """A sentence among the main views, in the report and in the terminal."""

    text: str


View = Figure | Table | Remark
