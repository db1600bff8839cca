"""The summary that ends a run in the terminal: the report's main tables and remarks."""

import textwrap
from collections.abc import Iterable

import rich.table
from rich import box
from rich.console import Console
from rich.text import Text

from jaxprobe.report.exports import texts
from jaxprobe.report.writing import views
from jaxprobe.results.collection import Collection
from jaxprobe.results.views import Remark, Table, View

_NARROWEST_HEADING = 10


def print_summary(runs: Collection) -> None:
    print_views(views(runs))


def print_views(declared: Iterable[View]) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    for view in declared:
        if isinstance(view, Remark):
            console.print(f"\n{view.text}", soft_wrap=True)
        elif isinstance(view, Table) and view.is_main:
            console.print(f"\n{view.title}", style="bold", soft_wrap=True)
            console.print(_laid_out(view))
            if view.note:
                console.print(view.note, soft_wrap=True)
    console.print()


def _laid_out(view: Table) -> rich.table.Table:
    """A heading breaks between words, so that a column is little wider than its cells."""
    lines, table = (
        texts(view),
        rich.table.Table(box=box.SIMPLE_HEAD, show_edge=False, collapse_padding=True),
    )
    for place, (heading, is_numeric) in enumerate(zip(view.header, view.numeric, strict=True)):
        width = max(map(len, [*heading.split(), *(line[place] for line in lines)]), default=1)
        table.add_column(
            Text(textwrap.fill(heading, max(width, _NARROWEST_HEADING), break_on_hyphens=False)),
            justify="right" if is_numeric else "left",
            overflow="fold",
        )
    for line in lines:
        table.add_row(*map(Text, line))
    return table
