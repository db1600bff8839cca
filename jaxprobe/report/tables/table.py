"""A table of the report, and its text in CSV."""

import csv
import io
import numbers
from typing import Any, NamedTuple

import pandas as pd

_FORMULA_STARTS = ("=", "+", "-", "@")


class Table(NamedTuple):
    name: str
    title: str
    cells: pd.DataFrame
    note: str = ""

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


def shown(cell: Any) -> str:
    if isinstance(cell, numbers.Integral):
        return f"{cell:,}"
    if isinstance(cell, float):
        return f"{cell:.1g}" if 0 < cell < 0.0005 else f"{round(cell, 3) + 0:.3f}"
    return "" if cell is None else str(cell)


def as_csv(table: Table) -> str:
    """Numbers keep every digit. Text that a spreadsheet would evaluate follows an apostrophe."""

    def guarded(cell: Any) -> Any:
        is_risky = isinstance(cell, str) and cell.lstrip().startswith(_FORMULA_STARTS)
        return f"'{cell}" if is_risky else cell

    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerows(map(guarded, line) for line in (table.header, *table.rows))
    return text.getvalue()
