"""Writing report.html, figures/ and tables/."""

import base64
import contextlib
import functools
import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import jinja2
import numpy as np

from jaxprobe.analyses.registry import with_users
from jaxprobe.config.settings import SAMPLE_CORPUS, Config
from jaxprobe.report import methods
from jaxprobe.report.exports import as_csv, as_latex, texts
from jaxprobe.report.workers import render_all
from jaxprobe.results.collection import Collection
from jaxprobe.results.folder import RunFolder
from jaxprobe.results.views import (
    Chart,
    CurvePanels,
    Curves,
    Figure,
    Heatmaps,
    Remark,
    Rendered,
    Table,
    View,
)
from jaxprobe.system.files import atomic_write
from jaxprobe.system.progress import say

PAGE = "report.html"
# Lists what the last report wrote, so that the next removes only files of its own.
_MANIFEST = ".report-files"
_LONGEST_NAME = 120


class _Picture(NamedTuple):
    stem: str
    caption: str
    png_base64: str
    is_main: bool


class _Group(NamedTuple):
    """What one analysis shows."""

    remarks: list[str]
    pictures: list[_Picture]
    tables: list[tuple[str, Table]]


def write_report(runs: Collection, out: Path, width: float | None = None) -> None:
    say("Drawing the report")
    files = _Files(out)
    figures = [view for view in views(runs) if isinstance(view, Figure)]
    rendered = render_all([figure.chart for figure in figures], width)
    in_turn = iter(rendered)
    groups = [
        _Group(
            [view.text for view in own if isinstance(view, Remark)],
            [
                picture
                for view in own
                if isinstance(view, Figure)
                for picture in files.add_figure(view, next(in_turn))
            ],
            files.add_tables(view for view in own if isinstance(view, Table)),
        )
        for own in _views_by_analysis(runs)
    ]
    notices = list(runs.notices)
    if any(chart.lacks_font for chart in rendered):
        notices.append(
            "No installed font has some characters, so the figures show boxes for them. Install "
            "Noto Sans for their script, and run `jaxprobe report` again."
        )
    folder = Path(__file__).parent
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(folder), autoescape=True, undefined=jinja2.StrictUndefined
    )
    page = templates.get_template("page.html").render(
        runs=runs,
        methods=methods,
        texts=texts,
        notices=notices,
        is_demo=any(setup.config.corpus == SAMPLE_CORPUS for _, setup in runs.setups),
        groups=groups,
        further_pictures=[own for group in groups for own in group.pictures if not own.is_main],
        further_tables=[own for group in groups for own in group.tables if not own[1].is_main],
        encoders=files.add_tables([methods.encoders(runs)]),
    )
    files.write(PAGE, page.encode())
    files.remove_outdated()


def report_on_run(folder: RunFolder) -> None:
    """At the end of a run, whose results must not seem lost if the report fails."""
    try:
        write_report(collected(folder), folder.path)
    except Exception:
        say(f"The results are saved. `jaxprobe report {folder.path}` tries the report again.")
        raise


def collected(folder: RunFolder) -> Collection:
    """For a run in progress. Once it is complete, its summary and its report share their views."""
    return _complete_run(folder) if folder.record["complete"] else Collection([folder])


@functools.lru_cache(maxsize=1)
def _complete_run(folder: RunFolder) -> Collection:
    return Collection([folder])


def views(runs: Collection) -> list[View]:
    return list(itertools.chain(*_views_by_analysis(runs)))


@functools.lru_cache(maxsize=1)  # the terminal and the report both show them
def _views_by_analysis(runs: Collection) -> list[list[View]]:
    """A command that adds one analysis to the usual ones asks that question, so it comes first."""
    analyses = with_users(runs.results.analysis.unique())
    added = set(runs.setups[-1][1].config.analyses) - set(Config().analyses)
    asked = added if len(added) == 1 else set()
    names = sorted(analyses, key=lambda name: not (analyses[name].follows or name in asked))
    return [list(analyses[name].show(runs)) for name in names]


def _marks_a_collapse(chart: Chart) -> bool:
    if isinstance(chart, CurvePanels):
        return any(map(_marks_a_collapse, chart.panels.values()))
    if isinstance(chart, Curves):
        return any(np.any(line.get("collapsed", False)) for line in chart.lines.values())
    panels = chart.panels if isinstance(chart, Heatmaps) else []
    return any(panel.collapsed is not None and np.any(panel.collapsed) for panel in panels)


class _Files:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._written: list[str] = []
        self._stems: set[str] = set()

    def add_figure(self, view: Figure, rendered: Rendered) -> Iterator[_Picture]:
        for number, part in enumerate(rendered.parts, 1):
            name, caption = view.name[:_LONGEST_NAME], view.caption
            if _marks_a_collapse(view.chart):
                caption += " Red outlines mark scores with a probe that failed to learn."
            if len(rendered.parts) > 1:
                name += f" part {number}"
                caption += f" Part {number} of {len(rendered.parts)}."
            stem = self._new_stem("figures", name)
            for suffix, content in part.items():
                self.write(f"{stem}.{suffix}", content)
            yield _Picture(stem, caption, base64.b64encode(part["png"]).decode(), view.is_main)

    def add_tables(self, tables: Iterable[Table]) -> list[tuple[str, Table]]:
        """Each with the stem of its files."""
        added = [(self._new_stem("tables", table.name[:_LONGEST_NAME]), table) for table in tables]
        for stem, table in added:
            self.write(f"{stem}.tex", as_latex(table).encode())
            self.write(f"{stem}.csv", as_csv(table).encode())
        return added

    def write(self, name: str, content: bytes) -> None:
        with atomic_write(self._folder / name, durable=False) as file:
            file.write(content)
        self._written.append(name)

    def remove_outdated(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            for name in (self._folder / _MANIFEST).read_text("utf-8", "replace").split():
                if name not in self._written and re.fullmatch(
                    r"(figures|tables)/[\w-]+\.\w+", name
                ):
                    (self._folder / name).unlink(missing_ok=True)
        self.write(_MANIFEST, "\n".join(self._written).encode())

    def _new_stem(self, folder: str, name: str) -> str:
        """Of letters, digits and hyphens, which suit every file system and LaTeX."""
        plain = f"{folder}/{'-'.join(re.findall('[a-z0-9]+', name.lower()))}"
        options = itertools.chain([plain], (f"{plain}-{number}" for number in itertools.count(2)))
        stem = next(option for option in options if option not in self._stems)
        self._stems.add(stem)
        return stem
