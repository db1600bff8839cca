"""Where a figure's texts land when it is drawn."""

import itertools
from unittest import mock

from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.text import Text


def drawn_texts(figure):
    """Each text, with its box in pixels."""
    found, draw = {}, Text.draw

    def recording(text, renderer):
        if text.get_visible() and text.get_text().strip():
            found[text] = text.get_window_extent(renderer)
        draw(text, renderer)

    FigureCanvasAgg(figure)
    with mock.patch.object(Text, "draw", recording):
        figure.draw_without_rendering()
    return [(text.get_text(), box) for text, box in found.items()]


def faults(figure, drawn=None):
    """Texts that are cut off or overlap, by more than a pixel of rounding."""
    texts = [(text, box.padded(-1).extents.tolist()) for text, box in drawn or drawn_texts(figure)]
    width, height = figure.bbox.size
    found = [
        f"cut off: {text!r}"
        for text, (left, bottom, right, top) in texts
        if min(left, bottom) < 0 or right > width or top > height
    ]
    for (first, a), (second, b) in itertools.combinations(texts, 2):
        if a[0] < b[2] and b[0] < a[2] and a[1] < b[3] and b[1] < a[3]:
            found.append(f"overlap: {first!r} and {second!r}")
    return found
