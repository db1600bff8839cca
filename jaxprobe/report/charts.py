"""Drawing each kind of chart: curves, dots with intervals, maps, panels of points, heatmaps."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from jaxprobe.report import style
from jaxprobe.report.heatmaps import heatmaps
from jaxprobe.report.style import LINE, figure_width, lines_in, width_of, wrapped
from jaxprobe.results.views import Chart, CurvePanels, Curves, Dots, Heatmaps, Map, Points, Ranked

_DASHES = ("--", ":", "-.", (0, (6, 1.5, 1, 1.5, 1, 1.5)))
_LEGEND_KEY = 0.42
_DODGE = 0.05
# Cells of 3°, from 78° north and 180° west, in which Glottolog 5.1 (CC BY 4.0) has a language.
_WORLD, _CELL_DEGREES, _NORTH = Path(__file__).with_name("world.txt"), 3, 78
_PANELS_ACROSS, _PANELS_PER_FIGURE = 3, 18
_CURVES_PER_FIGURE = 10


def draw(chart: Chart) -> Iterator[Figure]:
    """In as many parts as it needs to stay legible."""
    drawers: dict[type, Any] = {
        Curves: _curves,
        CurvePanels: _curve_panels,
        Heatmaps: heatmaps,
        Dots: _dots,
        Ranked: _ranked,
        Map: _map,
        Points: _points,
    }
    return drawers[type(chart)](chart)


def _curves(chart: Curves) -> Iterator[Figure]:
    return _curve_panels(CurvePanels({"": chart}))


def _curve_panels(chart: CurvePanels) -> Iterator[Figure]:
    panels = chart.panels
    lines = list(dict.fromkeys(name for panel in panels.values() for name in panel.lines))
    levels = list(dict.fromkeys(name for panel in panels.values() for name in panel.levels))
    across = 1 if len(panels) == 1 else 2
    for chosen in style.in_even_parts(len(panels), _CURVES_PER_FIGURE):
        titles = list(panels)[chosen]
        down = -(-len(titles) // across)
        height = 0.3 + down * (0.7 + 0.3 * figure_width()) / across**0.5
        figure, handles = _with_room_for_legend(height, [*lines, *levels]), dict[str, Any]()
        for place, title in enumerate(titles):
            axes = figure.add_subplot(down, across, place + 1)
            handles |= _plot_curves(axes, panels[title], lines, levels)
            axes.set(
                title=wrapped(title, figure_width() / across - 0.45),
                xlabel=wrapped(panels[title].across, figure_width() / across - 0.3)
                if place >= len(titles) - across
                else "",
                ylabel=panels[title].up if place % across == 0 else "",
            )
        names = [name for name in (*lines, *levels) if name in handles]
        _add_legend(figure, [handles[name] for name in names], names)
        yield figure


def _plot_curves(axes: Axes, chart: Curves, lines: list[str], levels: list[str]) -> dict[str, Any]:
    """A line's place in `lines` or `levels` decides its look, so that panels agree."""
    handles = {}
    for name, unordered in chart.lines.items():
        line, mark = unordered.sort_index(), style.mark(lines.index(name))
        (handles[name],) = axes.plot(line.index, line.value, **mark)
        if "low" in line:
            axes.fill_between(
                line.index, line.low, line.high, color=mark["color"], alpha=0.13, lw=0
            )
        if "collapsed" in line and len(failed := line[line.collapsed]):
            axes.plot(failed.index, failed.value, "o", ms=6, mfc="none", mec=style.WARNING, mew=0.8)
    for name, level in chart.levels.items():
        turn, kind = divmod(levels.index(name), len(_DASHES))
        shade = str(0.25 + 0.2 * (turn % 3))
        handles[name] = axes.axhline(level, color=shade, linestyle=_DASHES[kind], linewidth=0.7)
    if all(line.index.dtype.kind == "i" for line in chart.lines.values()):
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.ticklabel_format(axis="y", useOffset=False, style="plain")
    return handles


def _dots(chart: Dots) -> Iterator[Figure]:
    series, rows, across = chart
    labels = [wrapped(row, 1.35) for row in rows]
    ends = [own.reindex(rows)[["value", "low", "high"]].to_numpy(float) for own in series.values()]
    lowest, highest = np.nanmin([*np.ravel(ends), 0]), np.nanmax([*np.ravel(ends), 0])
    margin = 0.04 * (highest - lowest or 1)
    limits = (lowest - margin, highest + margin)
    least = (len(series) + 1.2) * _DODGE
    heights = np.array([max(lines_in([label]) * LINE + 0.05, least) for label in labels])
    for chosen in style.in_even_parts(len(rows), int(style.MOST_HEIGHT / heights.mean())):
        edges = np.cumsum([0, *heights[chosen]])
        middles = (edges[:-1] + edges[1:]) / 2
        figure = _with_room_for_legend(edges[-1] + 0.45, list(series))
        axes, handles = figure.subplots(), []
        for index, scores in enumerate(series.values()):
            own, mark = scores.reindex(rows[chosen]), style.mark(index)
            places = middles + (index - (len(series) - 1) / 2) * _DODGE
            axes.hlines(places, own.low, own.high, mark["color"], linewidth=0.6)
            handles += axes.plot(own.value, places, ls="", ms=2.5, **mark)
        for top, bottom in zip(edges[::2], edges[1::2], strict=False):
            axes.axhspan(top, bottom, color="0.94", linewidth=0, zorder=0)
        axes.set_yticks(middles, labels[chosen])
        axes.tick_params("y", length=0)
        axes.set(xlim=limits, ylim=(edges[-1], 0), xlabel=across)
        axes.axvline(0, color="0.3", linewidth=0.5, zorder=1)
        _add_legend(figure, handles, list(series))
        yield figure


def _ranked(chart: Ranked) -> Iterator[Figure]:
    series, rows, across, up = chart
    figure = _with_room_for_legend(1 + 0.3 * figure_width(), list(series))
    axes, places, handles = figure.subplots(), np.arange(1, len(rows) + 1), []
    size = float(np.clip(100 * figure_width() / len(rows), 1.6, 3.5))
    axes.axhline(0, color="0.3", linewidth=0.5)
    for index, scores in enumerate(series.values()):
        own, mark = scores.reindex(rows), style.mark(index, ls="", ms=size, mew=0.4)
        if index:
            handles += axes.plot(
                places, own.value, **style.mark(index, ls="", ms=0.7 * size, mew=0)
            )
            continue
        axes.vlines(places, own.low, own.high, mark["color"], linewidth=size / 4, alpha=0.35)
        axes.plot(places, own.value.mask(own.marked), mfc="white", zorder=3, **mark)
        handles += axes.plot(places, own.value.where(own.marked), zorder=4, **mark)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    axes.set(xlabel=across, ylabel=up, xlim=(0.5 - len(rows) / 100, 0.5 + 1.01 * len(rows)))
    _add_legend(figure, handles, list(series), markerscale=4 / size)
    yield figure


def _map(chart: Map) -> Iterator[Figure]:
    places = chart.places.assign(longitude=(chart.places.longitude + 180) % 360 - 180)
    labels = sorted(places.label.unique())
    figure = _with_room_for_legend(0.45 * figure_width(), labels)
    axes, handles = figure.subplots(), []
    land = np.array([list(line.ljust(120)) for line in _WORLD.read_text().splitlines()]) == "#"
    extent = (-180, 180, _NORTH - _CELL_DEGREES * len(land), _NORTH)
    axes.imshow(land, cmap="Greys", vmin=0, vmax=6, extent=extent, interpolation="none")
    for index, label in enumerate(labels):
        own = places[places.label == label]
        right, wrong = own[own.prediction == label], own[own.prediction != label]
        mark = style.mark(index, ls="", ms=0.8 * figure_width())
        handles += axes.plot(right.longitude, right.latitude, mew=0.2, mec="white", **mark)
        mark["marker"] = "x"
        axes.plot(wrong.longitude, wrong.latitude, zorder=3, mew=0.6, **mark)
    axes.set_axis_off()
    _add_legend(figure, handles, labels, markerscale=1.6)
    yield figure


def _points(chart: Points) -> Iterator[Figure]:
    panels = chart.panels
    groups = list(dict.fromkeys(itertools.chain(*(panel.group for panel in panels.values()))))
    across = min(len(panels), _PANELS_ACROSS if len(panels) > 4 else 2)
    for chosen in style.in_even_parts(len(panels), _PANELS_PER_FIGURE):
        titles = list(panels)[chosen]
        down = -(-len(titles) // across)
        figure = _with_room_for_legend(down * (figure_width() / across + LINE), groups)
        handles: list[Any] = []
        for place, title in enumerate(titles, 1):
            axes = figure.add_subplot(down, across, place, title=title, xticks=[], yticks=[])
            axes.spines[:].set(visible=True, color=style.GREY)
            size: dict[str, Any] = {"ms": 3.6 / across, "mew": 0, "ls": "", "rasterized": True}
            handles = []
            for index, group in enumerate(groups):
                points = panels[title][panels[title].group == group]
                handles += axes.plot(points.x, points.y, **size, **style.mark(index))
        _add_legend(figure, handles, groups, markerscale=1.2 * across)
        yield figure


def _legend_shape(names: Sequence[str]) -> tuple[list[str], int]:
    labels = [wrapped(name, figure_width() - _LEGEND_KEY - 0.1) for name in names]
    fitting = int((figure_width() - 0.1) / (max(map(width_of, labels)) + _LEGEND_KEY))
    return labels, min(max(fitting, 1), len(labels))


def _with_room_for_legend(height: float, names: Sequence[str]) -> Figure:
    labels, columns = _legend_shape(names)
    tallest = sorted((lines_in([label]) for label in labels), reverse=True)
    lines = sum(tallest[: -(-len(labels) // columns)])
    return Figure((figure_width(), height + lines * 1.2 * LINE + 0.1), layout="constrained")


def _add_legend(figure: Figure, handles: list[Any], names: Sequence[str], **options: Any) -> None:
    labels, columns = _legend_shape(names)
    spacing = {"labelspacing": 0.3, "columnspacing": 1, "handletextpad": 0.5, "handlelength": 2.6}
    figure.legend(handles, labels, loc="outside lower center", ncols=columns, **spacing | options)
