"""Curves, dots with intervals, and panels of points."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from jaxprobe.report.figures import style
from jaxprobe.report.figures.style import LINE, WIDTH, lines_in, width_of, wrapped

_DASHES = ("--", ":", "-.", (0, (6, 1.5, 1, 1.5, 1, 1.5)))
_LEGEND_KEY = 0.42
_DODGE = 0.05
_PANELS_ACROSS, _PANELS_PER_FIGURE = 3, 18


def curves(
    lines: Mapping[str, pd.Series], levels: Mapping[str, float], across: str, up: str
) -> Figure:
    """Each of `lines` is indexed by whole numbers. `levels` are baselines, drawn in grey."""
    figure = _with_room_for_legend(1.9, [*lines, *levels])
    axes, handles = figure.subplots(), []
    for index, line in enumerate(lines.values()):
        ordered = line.sort_index()
        handles += axes.plot(ordered.index, ordered, **style.mark(index))
    for index, level in enumerate(levels.values()):
        shade = str(0.25 + 0.2 * (index // len(_DASHES) % 3))
        dashes = _DASHES[index % len(_DASHES)]
        handles.append(axes.axhline(level, color=shade, linestyle=dashes, linewidth=0.7))
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.ticklabel_format(axis="y", useOffset=False, style="plain")
    axes.set(xlabel=across, ylabel=up)
    _add_legend(figure, handles, [*lines, *levels])
    return figure


def dots(series: Mapping[str, pd.DataFrame], rows: list[str], across: str) -> Iterator[Figure]:
    """Each series has a `value`, `low` and `high` for some of `rows`."""
    labels = [wrapped(row, 1.35) for row in rows]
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
        axes.set(xlim=(-0.03, 1.03), ylim=(edges[-1], 0), xlabel=across)
        _add_legend(figure, handles, list(series))
        yield figure


def point_panels(panels: Mapping[str, pd.DataFrame]) -> Iterator[Figure]:
    """Each has a line per point, with `tsne1`, `tsne2` and the `language` that colours it."""
    languages = list(dict.fromkeys(itertools.chain(*(one.language for one in panels.values()))))
    across = min(len(panels), _PANELS_ACROSS if len(panels) > 4 else 2)
    for chosen in style.in_even_parts(len(panels), _PANELS_PER_FIGURE):
        titles = list(panels)[chosen]
        down = -(-len(titles) // across)
        figure = _with_room_for_legend(down * (WIDTH / across + LINE), languages)
        handles: list[Any] = []
        for place, title in enumerate(titles, 1):
            axes = figure.add_subplot(down, across, place, title=title, xticks=[], yticks=[])
            axes.spines[:].set(visible=True, color=style.GREY)
            size: dict[str, Any] = {"ms": 3.6 / across, "mew": 0, "ls": "", "rasterized": True}
            handles = []
            for index, language in enumerate(languages):
                points = panels[title][panels[title].language == language]
                handles += axes.plot(points.tsne1, points.tsne2, **size, **style.mark(index))
        _add_legend(figure, handles, languages, markerscale=1.2 * across)
        yield figure


def _legend_shape(names: Sequence[str]) -> tuple[list[str], int]:
    labels = [wrapped(name, WIDTH - _LEGEND_KEY - 0.1) for name in names]
    fitting = int((WIDTH - 0.1) / (max(map(width_of, labels)) + _LEGEND_KEY))
    return labels, min(max(fitting, 1), len(labels))


def _with_room_for_legend(height: float, names: Sequence[str]) -> Figure:
    labels, columns = _legend_shape(names)
    tallest = sorted((lines_in([label]) for label in labels), reverse=True)
    lines = sum(tallest[: -(-len(labels) // columns)])
    return Figure((WIDTH, height + lines * 1.2 * LINE + 0.1), layout="constrained")


def _add_legend(figure: Figure, handles: list[Any], names: Sequence[str], **options: Any) -> None:
    labels, columns = _legend_shape(names)
    spacing = {"labelspacing": 0.3, "columnspacing": 1, "handletextpad": 0.5, "handlelength": 2.6}
    figure.legend(handles, labels, loc="outside lower center", ncols=columns, **spacing | options)
