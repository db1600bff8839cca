"""The CSV files of a run folder, whose lines are replaced by key and never dropped."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from jaxprobe.data.io.text import MAX_LINE_CHARACTERS
from jaxprobe.errors import JaxprobeError
from jaxprobe.results.migration import line_upgrade
from jaxprobe.system.files import atomic_write
from jaxprobe.tasks.task import ALL, Task

Cells = list[str]

_NUMBER_TYPES = {"seed": int, "value": float, "low": float, "high": float, "n": int}
# What a spreadsheet would evaluate, with any apostrophes before it. A number is left alone.
_FORMULA = re.compile(r"(?![-+]?[\d.]+(e[-+]?\d+)?$)'*\s*[=+\-@]")


class Row(NamedTuple):
    """A line of results.csv. The columns up to `metric` are its key, and may be empty."""

    suite: str
    task: str
    analysis: str
    encoder: str
    layer: str = ""
    pooling: str = ""
    site: str = "residual"
    head: str = ""
    language: str = ALL
    condition: str = ""
    seed: int | None = None
    metric: str = ""
    value: float = float("nan")
    low: float | None = None
    high: float | None = None
    n: int | None = None

    @classmethod
    def of(cls, task: Task, analysis: str, encoder: str) -> "Row":
        place: dict[str, Any] = {"language": task.language, "condition": task.condition}
        return cls(task.suite, task.name, analysis, encoder, **place)

    @property
    def probe(self) -> "Row":
        """Without its metric and numbers: the key of the probe that it is about."""
        return Row(*self[: len(PROBE_COLUMNS)], value=0)  # type: ignore[arg-type, misc]

    def scored(self, metric: str, value: float, n: int) -> "Row":
        return self._replace(metric=metric, value=float(value), n=int(n))

    def within(self, interval: tuple[float, float]) -> "Row":
        return self._replace(low=float(interval[0]), high=float(interval[1]))

    def about(self, language: str) -> "Row":
        return self._replace(language=language)

    def under(self, condition: object) -> "Row":
        """It follows any condition that the task has, after a space."""
        return self._replace(condition=" ".join(filter(None, [self.condition, str(condition)])))


KEY_COLUMNS = list(Row._fields[: Row._fields.index("metric") + 1])
PROBE_COLUMNS = KEY_COLUMNS[:-1]


def guarded(cell: str) -> str:
    """With an apostrophe before it, if a spreadsheet would take it for a formula."""
    return f"'{cell}" if _FORMULA.match(cell) else cell


def unguarded(cell: str) -> str:
    return cell[1:] if cell[:1] == "'" and _FORMULA.match(cell) else cell


class KeyedTable:
    """Cells are kept as text, so rewriting the file alters no line that was not replaced.

    With `repair`, a damaged file gives its whole lines, and `save` keeps a copy of it.
    """

    was_always_guarded = True

    def __init__(
        self, path: Path, columns: Sequence[str], key_length: int, repair: bool = False
    ) -> None:
        self.path = path
        self.columns = list(columns)
        self._key_length = key_length
        self._lines: dict[tuple[str, ...], Cells] = {}
        self._damaged_content: bytes | None = None
        if path.exists():
            self._read(repair)

    def __len__(self) -> int:
        return len(self._lines)

    @property
    def was_damaged(self) -> bool:
        return self._damaged_content is not None

    def cells(self) -> Iterable[Cells]:
        return self._lines.values()

    def frame(self) -> pd.DataFrame:
        return pd.DataFrame(list(self.cells()), columns=self.columns)

    def update(self, lines: Iterable[Sequence[object]]) -> None:
        for line in lines:
            self._put(_as_cells(line))

    def line(self, key: Sequence[object]) -> Cells:
        return self._lines[tuple(_as_cells(key[: self._key_length]))]

    def save(self) -> None:
        if self._damaged_content:
            with atomic_write(self.path.with_name(f"{self.path.name}.damaged")) as file:
                file.write(self._damaged_content)
        text = io.StringIO()
        plain = csv.writer(text, lineterminator="\n")
        quoting = csv.writer(text, lineterminator="\n", quoting=csv.QUOTE_ALL)
        for cells in (self.columns, *self._lines.values()):
            # Python 3.11 would leave a carriage return unquoted, and then fail to read it.
            writer = quoting if "\r" in "".join(cells) else plain
            writer.writerow(map(guarded, cells))
        with atomic_write(self.path) as file:
            file.write(text.getvalue().encode())

    def _put(self, cells: Cells) -> None:
        self._lines[tuple(cells[: self._key_length])] = cells

    def _read(self, repair: bool) -> None:
        content = self.path.read_bytes()
        # A last line without its ending may have lost digits.
        whole = content[: content.rfind(b"\n") + 1].decode("utf-8-sig", "replace")
        csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
        reader, faults = csv.reader(io.StringIO(whole, newline=""), strict=True), 0
        try:
            header = next(reader, self.columns)
            if (upgrade := line_upgrade(header, self.columns)) is None:
                raise JaxprobeError(
                    f"{self.path} does not have the columns that jaxprobe writes. Move it "
                    "elsewhere, and run the same command again to rebuild it."
                )
            for cells in filter(None, reader):
                try:
                    cells = upgrade(cells)
                    is_guarded = header == self.columns or self.was_always_guarded
                    self._put(list(map(unguarded, cells)) if is_guarded else cells)
                except ValueError:
                    faults += 1
        except csv.Error:
            faults += 1
        if faults or not content.endswith(b"\n"):
            if not repair:
                raise JaxprobeError(
                    f"{self.path} is damaged. Run the same `jaxprobe run` again: it keeps the "
                    "whole lines, and rebuilds the rest from the stored vectors and probes."
                )
            self._damaged_content = content


def _as_cells(line: Sequence[object]) -> Cells:
    return ["" if cell is None else str(cell) for cell in line]


class ResultsTable(KeyedTable):
    was_always_guarded = False

    def __init__(self, path: Path, repair: bool = False) -> None:
        self._parsed: dict[tuple[str, ...], Row] = {}
        super().__init__(path, Row._fields, len(KEY_COLUMNS), repair)

    def __contains__(self, row: Row) -> bool:
        return tuple(_as_cells(row[: self._key_length])) in self._lines

    def rows(self) -> list[Row]:
        return list(self._parsed.values())

    def frame(self) -> pd.DataFrame:
        dtypes = {
            name: "Int64" if kind is int else "float64" for name, kind in _NUMBER_TYPES.items()
        }
        return pd.DataFrame(self.rows(), columns=self.columns).astype(dtypes)

    def _put(self, cells: Cells) -> None:
        """Parses at once, so that damaged numbers are found now and not after hours of work."""
        self._parsed[tuple(cells[: self._key_length])] = Row._make(
            (_NUMBER_TYPES[column](cell) if cell else None) if column in _NUMBER_TYPES else cell
            for column, cell in zip(Row._fields, cells, strict=True)
        )
        super()._put(cells)
