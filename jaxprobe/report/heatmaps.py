"""Heatmaps, laid out by measuring their labels, and split where they would not fit a column."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Colormap, ListedColormap, Normalize
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator

from jaxprobe.report import style
from jaxprobe.report.style import GAP, LINE, figure_width, lines_in, width_of, wrapped
from jaxprobe.results.views import DIVERGING, Heatmaps, Panel, Scale

_WIDEST_LABEL = 1.0
_WIDEST_CELL = 0.6
_CELL_PADDING = 0.025
# Of a fitted scale, so that colours do not make much of the last digit.
_LEAST_RANGE = 0.05
# Room for the name of the rows.
_INDENT = LINE + GAP
_BAR = 0.07
_BAR_BESIDE, _BAR_BELOW = 0.5, _BAR + 2 * LINE + 4 * GAP
_COLLAPSED_CELL: dict[str, Any] = {"fill": False, "ec": style.WARNING, "lw": 1, "clip_on": False}
_GREY_FILL = ListedColormap([style.GREY])


def _part(panel: Panel, rows: slice = slice(None), columns: slice = slice(None)) -> Panel:
    return dataclasses.replace(panel, values=panel.values.iloc[rows, columns])


def short_number(value: float) -> str:
    text = f"{round(value, 2) + 0:.2f}".replace("-", "−")
    return text.replace("0.", ".", 1) if abs(round(value, 2)) < 1 else text.replace(".00", ".0")


def heatmaps(chart: Heatmaps) -> Iterator[Figure]:
    panels, scale = chart.panels, chart.scale
    columns = list(dict.fromkeys(column for panel in panels for column in panel.values))
    panels = [
        dataclasses.replace(panel, values=panel.values.reindex(columns=columns))
        for panel in panels
        if panel.values.notna().any(axis=None)
    ]
    if all(panel.values.size == 1 for panel in panels):  # a number alone makes no figure
        return
    if scale.is_shared:
        scale = scale._replace(limits=_limits(scale, panels))
    left = 2 * GAP + max(width_of(label) for panel in panels for label in _row_labels(panel))
    left += _INDENT if chart.down else 0
    has_aside = any(panel.aside is not None for panel in panels)
    room = figure_width() - left - (_BAR_BESIDE if has_aside or not scale.is_shared else GAP)
    texts = [
        str(text)
        for panel in panels
        if panel.texts is not None
        for text in panel.texts.to_numpy().flat
    ]
    narrowest = max([LINE, *(width_of(text) + _CELL_PADDING for text in set(texts))])
    for chosen in style.in_even_parts(len(columns), int(room / narrowest)):
        cell = min(room / len(columns[chosen]), max(_WIDEST_CELL, narrowest))
        for page in _pages([_part(panel, columns=chosen) for panel in panels]):
            yield _draw(chart._replace(panels=page, scale=scale), left, cell)


def _limits(scale: Scale, panels: Sequence[Panel]) -> tuple[float, float]:
    if scale.limits:
        return scale.limits
    values = np.ma.masked_invalid(np.vstack([panel.values.to_numpy(float) for panel in panels]))
    if scale.colours == DIVERGING:
        reach = max(abs(values - scale.centre).max(), _LEAST_RANGE / 2)
        return scale.centre - reach, scale.centre + reach
    return min(values.min(), values.max() - _LEAST_RANGE), values.max()


def _row_labels(panel: Panel) -> list[str]:
    return [wrapped(label, _WIDEST_LABEL) for label in panel.values.index]


def _row_height(panel: Panel) -> float:
    return lines_in(_row_labels(panel)) * LINE + 0.015


def _title(panel: Panel) -> str:
    beside = 0 if panel.aside is None else _BAR_BESIDE
    return wrapped(panel.title, figure_width() - 2 * GAP - _INDENT - beside)


def _heights(panel: Panel) -> tuple[float, float]:
    """Of its heading and of its cells."""
    heading = 2 * GAP
    if panel.title or panel.aside is not None:
        heading += lines_in([_title(panel)]) * LINE + GAP
    return heading, len(panel.values) * _row_height(panel)


def _pages(panels: Sequence[Panel]) -> Iterator[list[Panel]]:
    page: list[Panel] = []
    for panel in panels:
        most_rows = int(style.MOST_HEIGHT / _row_height(panel))
        for rows in style.in_even_parts(len(panel.values), most_rows):
            piece = _part(panel, rows)
            if page and sum(sum(_heights(other)) for other in (*page, piece)) > style.MOST_HEIGHT:
                yield page
                page = []
            page.append(piece)
    yield page


def _column_labels(columns: Sequence[object], cell: float) -> tuple[list[str], int, float]:
    """The labels, their rotation, and the height that they take."""
    room = cell - _CELL_PADDING / 2
    if all(width_of(word) <= room for column in columns for word in str(column).split()):
        level = [wrapped(column, room) for column in columns]
        return level, 0, lines_in(level) * LINE
    upright = [wrapped(column, 0.8, max(int((cell - GAP) / LINE), 1)) for column in columns]
    return upright, 90, max(map(width_of, upright))


def _draw(chart: Heatmaps, left: float, cell: float) -> Figure:
    panels, scale, across, down = chart
    labels, rotation, label_height = _column_labels(list(panels[0].values), cell)
    width = cell * len(labels)
    has_bar_below = bool(scale.title) and scale.is_shared
    below = label_height + 2 * GAP + (LINE + GAP if across else 0)
    below += _BAR_BELOW if has_bar_below else 0
    name_length = width_of(down) + 2 * GAP
    top = height = max(below + sum(sum(_heights(panel)) for panel in panels), name_length)
    figure = Figure((figure_width(), height))

    def axes_at(x: float, y: float, wide: float, high: float) -> Axes:
        return figure.add_axes(
            (x / figure_width(), y / height, wide / figure_width(), high / height)
        )

    for panel in panels:
        heading, cells = _heights(panel)
        top -= heading + cells
        corner = ((GAP + _INDENT) / figure_width(), (top + cells + GAP) / height)
        figure.text(*corner, _title(panel), va="bottom")
        axes = axes_at(left, top, width, cells)
        shades = _fill(axes, panel, scale, cell)
        if not scale.is_shared:
            bar = figure.colorbar(shades, axes_at(left + width + GAP, top, _BAR, cells))
            ends = list(shades.get_clim())[-1 if cells < 2 * LINE else 0 :]
            bar.set_ticks(ends, labels=list(map(short_number, ends)))
            for text, side in zip(bar.ax.get_yticklabels()[::-1], ("top", "bottom"), strict=False):
                text.set_verticalalignment(side)  # type: ignore[arg-type]
    axes.set_xticks(np.arange(len(labels)), labels, rotation=rotation)
    if rotation:
        for label in axes.get_xticklabels():
            label.set_multialignment("right")
    axes.set_xlabel(across, labelpad=2)
    middle = min((below + height - _heights(panels[0])[0]) / 2, height - name_length / 2)
    figure.text(GAP / figure_width(), middle / height, down, rotation=90, va="center")
    if has_bar_below:
        place = axes_at(0.55, 2 * LINE + 2.5 * GAP, figure_width() - 1.1, _BAR)
        bar = figure.colorbar(shades, place, orientation="horizontal", ticks=MaxNLocator(5))
        bar.set_label(scale.title, labelpad=1.5)
    return figure


def _fill(axes: Axes, panel: Panel, scale: Scale, cell: float) -> ScalarMappable:
    frame = panel.values
    values = np.ma.masked_invalid(frame.to_numpy(float, copy=True))
    limits = _limits(scale, [panel])
    colours: Colormap = matplotlib.colormaps[scale.colours]
    if not scale.title:
        colours, limits = ListedColormap(style.COLOURS), (-0.5, len(style.COLOURS) - 0.5)
        values %= len(style.COLOURS)
    edges = [np.arange(size + 1) - 0.5 for size in frame.shape[::-1]]
    lines: dict[str, Any] = {"edgecolors": "white", "linewidth": 0.4}
    if panel.void is not None:
        void = panel.void.reindex_like(frame).eq(True).to_numpy()
        axes.pcolormesh(*edges, np.ma.masked_array(void, ~void), cmap=_GREY_FILL, **lines)
        values = np.ma.masked_where(void, values)
    shades = axes.pcolormesh(*edges, values, cmap=colours, norm=Normalize(*limits), **lines)
    if panel.collapsed is not None:
        for row, column in np.argwhere(panel.collapsed.reindex_like(frame).eq(True)).tolist():
            axes.add_artist(Rectangle((column - 0.5, row - 0.5), 1, 1, **_COLLAPSED_CELL))
    written = frame.map(short_number, na_action="ignore") if panel.texts is None else panel.texts
    written = written.reindex_like(frame)
    texts = {
        (row, column): str(written.iat[row, column])
        for row, column in np.argwhere(~np.ma.getmaskarray(values)).tolist()
    }
    if max(map(width_of, texts.values()), default=0) <= cell - _CELL_PADDING / 4:
        brightness = shades.to_rgba(values)[..., :3] @ (0.3, 0.59, 0.11)
        for (row, column), text in texts.items():
            ink = "black" if brightness[row, column] > 0.5 else "white"
            axes.text(column, row, text, color=ink, ha="center", va="center_baseline")
    if panel.aside is not None:
        beside = len(frame.columns) - 0.5 + GAP / cell
        axes.text(beside, -0.7, str(panel.aside.name), va="bottom")
        for row, value in enumerate(panel.aside.reindex(frame.index)):
            axes.text(beside, row, f"{value:.3f}", va="center_baseline")
    axes.set_yticks(np.arange(len(frame)), _row_labels(panel))
    axes.set_xticks([])
    axes.invert_yaxis()
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    return shades
