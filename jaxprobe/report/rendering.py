"""A chart as PNG and PDF."""

import contextlib
import gc
import io
import warnings
from collections.abc import Iterator
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from jaxprobe.report import charts
from jaxprobe.report.style import house_style
from jaxprobe.results.views import Chart, Curves, Rendered


def render(chart: Chart, width: float | None) -> Rendered:
    with _without_collecting(), house_style(width), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        parts = [_files(figure) for figure in charts.draw(chart)]
    return Rendered(parts, any("missing from font" in str(own.message) for own in caught))


@contextlib.contextmanager
def _without_collecting() -> Iterator[None]:
    """A figure is so many objects that Python would walk the run's whole heap again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _files(figure: Figure) -> dict[str, bytes]:
    if engine := figure.get_layout_engine():  # or each save would lay it out, and draw it twice
        engine.execute(figure)
        figure.set_layout_engine(None)
    # Without a date, the same results give the same bytes.
    options: dict[str, Any] = {"png": {}, "pdf": {"metadata": {"CreationDate": None}}}
    files = {}
    for kind, own in options.items():
        figure.savefig(content := io.BytesIO(), format=kind, **own)
        files[kind] = content.getvalue()
    return files


def warm_up() -> None:
    """The first figure loads fonts and back ends, so a helper draws one before any is awaited."""
    render(Curves({"a": pd.DataFrame({"value": [0, 1]})}, {}, "b", "c"), None)
