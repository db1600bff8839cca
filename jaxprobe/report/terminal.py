"""A table of scores in the terminal."""

from collections.abc import Container, Hashable

import pandas as pd
from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text


def print_table(
    console: Console,
    title: str,
    cells: pd.DataFrame,
    starred: Container[tuple[Hashable, Hashable]] = (),
) -> None:
    """`starred` holds the row and column of each cell to mark."""
    columns = [Column(Text(name), justify="right", overflow="fold") for name in cells.columns]
    table = Table(
        str(cells.index.name),
        *columns,
        title=Text(title),
        box=box.SIMPLE_HEAD,
        min_width=len(title),
        collapse_padding=True,
    )
    for row, values in cells.iterrows():
        texts = [
            "" if pd.isna(value) else f"{'*' * ((row, column) in starred)}{value:.3f}"
            for column, value in values.items()
        ]
        table.add_row(str(row), *texts)
    console.print(table)
