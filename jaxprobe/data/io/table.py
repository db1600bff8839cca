"""Tables with a header row: a workbook, a DataFrame, or text with a delimiter."""

import contextlib
import csv
import dataclasses
import re
import warnings
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from jaxprobe.data.io.text import MAX_LINE_CHARACTERS, fault_at, read_all_lines
from jaxprobe.errors import JaxprobeError, first_line

if TYPE_CHECKING:
    import pandas as pd

MAX_UNPACKED_BYTES = 2**30
MAX_CELLS = 20_000_000
MAX_WORKBOOK_COLUMNS = 10_000
_DELIMITERS = "\t,;|"
_MOST_ROWS_ABOVE_HEADER = 20
_MOST_LINES_IN_A_ROW = 200
_TOTAL = re.compile(r"((grand |sub)?totals?|sum):?[-\d\s.,%]*", re.IGNORECASE)

Row = tuple[int, list[str]]
# Each column's accepted headers.
Columns = Mapping[str, Sequence[str]]


class NoHeader(JaxprobeError):
    """The file is not a table with the columns that were asked for."""


@dataclasses.dataclass(frozen=True)
class Table:
    path: Path
    header_line: int
    header: list[str]
    rows: list[Row]
    notices: list[str]

    def places(self, columns: Columns) -> dict[str, int]:
        """Where each column is, of those that the table has."""
        places, names = {}, list(map(heading, self.header))
        for column, spellings in columns.items():
            wanted = set(map(heading, spellings))
            found = [place for place, name in enumerate(names) if name in wanted]
            if len(found) > 1:
                rivals = " and ".join(repr(self.header[place]) for place in found)
                cause = f"several columns could be the {column}: {rivals}. Rename one."
                raise fault_at(self.path, self.header_line, cause)
            if found:
                places[column] = found[0]
        return places

    def column(self, place: int, *, strip: bool = True) -> list[str]:
        try:
            cells = [cells[place] for _, cells in self.rows]
        except IndexError:
            raise self.misfit(next(row for row in self.rows if len(row[1]) <= place)) from None
        return list(map(str.strip, cells)) if strip else cells

    def select(self, places: Mapping[str, int]) -> Iterator[tuple[int, dict[str, str]]]:
        """Yields each row's line number and these cells."""
        columns = zip(*map(self.column, places.values()), strict=True)
        for (number, _), cells in zip(self.rows, columns, strict=True):
            yield number, dict(zip(places, cells, strict=True))

    def misfit(self, row: Row) -> JaxprobeError:
        number, cells = row
        remedy = "Give it every cell, or remove it if it is a note."
        if len(cells) > len(self.header):
            remedy = "Remove the rest, or quote any cell that holds the delimiter."
        cause = f"{len(cells)} cells, but the header has {len(self.header)}. {remedy}"
        return fault_at(self.path, number, cause)


def heading(name: str) -> str:
    """One spelling for `Language ID`, `language_id` and `LanguageID`."""
    return re.sub(r"[\s_-]", "", name.strip().strip('"')).casefold()


def read_columns(
    path: Path, columns: Columns, absent: Mapping[str, str] | None = None
) -> Iterator[Row]:
    """Yields each row's line number and cells. `columns` lists each column's accepted headers.

    `absent` names the columns that may be missing, and the cell to give for each.
    """
    absent = absent or {}
    table = read_table(path, {name: columns[name] for name in columns if name not in absent})
    for number, given in table.select(table.places(columns)):
        yield number, [given[column] if column in given else absent[column] for column in columns]


def read_table(path: Path, required: Columns, *, keep_spaces: bool = False) -> Table:
    """The header is the first row that has two or more names, and all those in `required`.

    With `keep_spaces`, a space after a delimiter belongs to the cell, unless the header has one.
    """
    if is_workbook(path):
        sheets = _read_sheets(path)
        tables = [table for rows in sheets if (table := _sheet_table(path, rows, required))]
        if len(tables) > 1:
            raise JaxprobeError(f"{path} has such a table on several sheets. Keep only one.")
        if not tables:
            raise _no_header(path, required, [rows[0][1] for rows in sheets if rows])
        return tables[0]
    # The csv module would end a row at a carriage return. No line that we read holds a NUL.
    lines = [line.replace("\r", "\0") + "\n" for line in read_all_lines(path)]
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
    for start in range(min(len(lines), _MOST_ROWS_ABOVE_HEADER + 1)):
        for delimiter in _DELIMITERS:
            reader = csv.reader(
                lines[start : start + _MOST_ROWS_ABOVE_HEADER],
                delimiter=delimiter,
                skipinitialspace=True,
            )
            if not _is_header(header := next(reader), required):
                continue
            first = start + reader.line_num
            notices: list[str] = []
            if delimiter == "\t":
                rows, notices = _split_tabs(path, lines, first, len(header))
            else:
                skips = not keep_spaces or f"{delimiter} " in lines[start]
                rows = _split(path, lines, first, delimiter, skips)
            if any("\0" in line for line in lines):
                rows = [(at, [cell.replace("\0", "\r") for cell in cells]) for at, cells in rows]
            return _table(path, (start + 1, header), rows, notices)
    filled = [re.split(f"[{_DELIMITERS}]", line) for line in lines[:1] if line.strip()]
    raise _no_header(path, required, filled)


def frame_table(frame: "pd.DataFrame", required: Columns) -> Table:
    """Rows are numbered from 1, as lines are."""
    cells = frame.astype(object).where(frame.notna(), None).to_numpy().tolist()
    rows = [(number, list(map(_text, row))) for number, row in enumerate(cells, 1)]
    path, header = Path("The DataFrame"), list(map(str, frame.columns))
    if not _is_header(header, required):
        raise _no_header(path, required, [header])
    return _table(path, (0, header), rows, [])


def is_workbook(path: Path) -> bool:
    return path.is_file() and (path.suffix.lower() == ".xlsx" or zipfile.is_zipfile(path))


def _is_header(cells: Sequence[str], required: Columns) -> bool:
    names = [name for cell in cells if (name := heading(cell))]
    return len(names) > 1 and all(
        any(heading(spelling) in names for spelling in spellings) for spellings in required.values()
    )


def _no_header(path: Path, required: Columns, first_rows: list[list[str]]) -> NoHeader:
    names = " and ".join(spellings[0] for spellings in required.values())
    found = ", ".join(cell.strip() for row in first_rows[:1] for cell in row)[:100]
    starts = f" It starts: {found}." if found else ""
    return NoHeader(f"{path} has no header row that names the columns {names}.{starts}")


def _table(path: Path, header: Row, rows: Iterable[Row], notices: list[str]) -> Table:
    """Leaves out blank rows, repeats of the header and a closing total."""
    line, names = header
    kept = [row for row in rows if "".join(row[1]).strip() and row[1] != names]
    if kept and _TOTAL.fullmatch(" ".join(kept[-1][1]).strip()):
        notices.append(f"{path.name}: left out line {kept.pop()[0]}, which is a total.")
    table = Table(path, line, [" ".join(name.split()) for name in names], kept, notices)
    width = len(names)
    for row in kept:
        if len(row[1]) > width and "".join(row[1][width:]).strip():
            raise table.misfit(row)
    return table


def _split(path: Path, lines: list[str], first: int, delimiter: str, skips: bool) -> list[Row]:
    reader = csv.reader(lines[first:], delimiter=delimiter, strict=True, skipinitialspace=skips)
    rows, number = [], first + 1
    try:
        for cells in reader:
            rows.append((number, cells))
            number = first + reader.line_num + 1
    except csv.Error as error:
        cause = "a quotation mark is unmatched. Inside a quoted cell, write each one twice."
        if "field limit" in str(error):
            cause = f"a cell has over {MAX_LINE_CHARACTERS:,} characters, or {cause}"
        raise fault_at(path, number, cause) from error
    return rows


def _split_tabs(path: Path, lines: list[str], at: int, width: int) -> tuple[list[Row], list[str]]:
    """Some programs quote between tabs and some do not, so each row is judged by itself."""
    rows: list[Row] = []
    quoted: list[int] = []
    unquoted: list[int] = []
    while at < len(lines):
        cells, length = lines[at][:-1].split("\t"), 1
        if lines[at].startswith('"') or '\t"' in lines[at]:
            found = _quoted_row(lines[at : at + _MOST_LINES_IN_A_ROW], width)
            (quoted if found else unquoted).append(at + 1)
            cells, length = found or (cells, 1)
        rows.append((at + 1, cells))
        at += length
    if not (quoted and unquoted):
        return rows, []
    return rows, [
        f"{path.name}: quotation marks were read as quoting in {len(quoted):,} rows, such as line "
        f"{quoted[0]}, and as text in {len(unquoted):,}, such as line {unquoted[0]}."
    ]


def _quoted_row(lines: list[str], width: int) -> tuple[list[str], int] | None:
    """The first row's cells and number of lines, if it is well quoted."""
    reader = csv.reader(lines, delimiter="\t", strict=True)
    with contextlib.suppress(csv.Error):
        cells, length = next(reader), reader.line_num
        # Lines that are whole rows as they stand are never joined, nor are their cells.
        are_rows = all(line.count("\t") + 1 == width for line in lines[:length] if line.strip())
        fits, is_one_line = len(cells) == width, length == 1
        if (fits and is_one_line) if are_rows else (fits or is_one_line):
            return cells, length
    return None


def _sheet_table(path: Path, rows: list[Row], required: Columns) -> Table | None:
    for index, (_, header) in enumerate(rows[: _MOST_ROWS_ABOVE_HEADER + 1]):
        if _is_header(header, required):
            width = max(len(cells) for _, cells in rows)
            _check_size(path, width, width * len(rows))
            padded = [(at, cells + [""] * (width - len(cells))) for at, cells in rows[index:]]
            return _table(path, padded[0], padded[1:], [])
    return None


def _read_sheets(path: Path) -> list[list[Row]]:
    """Each visible sheet's filled rows. A formula gives its stored value."""
    import openpyxl  # it streams rows, where other readers allocate a sheet's whole rectangle

    sheets: list[list[Row]] = []
    count = 0
    try:
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
            if sum(part.file_size for part in zipfile.ZipFile(file).filelist) > MAX_UNPACKED_BYTES:
                raise JaxprobeError(f"{path} unpacks to over {MAX_UNPACKED_BYTES:,} bytes.")
            for sheet in openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets:
                if sheet.sheet_state != "visible":
                    continue
                sheet.reset_dimensions()
                sheets.append(rows := [])
                for number, cells in enumerate(sheet.iter_rows(values_only=True), 1):
                    count += len(cells) + 1
                    texts = list(map(_text, cells))
                    while texts and not texts[-1]:
                        texts.pop()
                    _check_size(path, len(texts), count)
                    if texts:
                        rows.append((number, texts))
    except JaxprobeError:
        raise
    except Exception as error:  # from zipfile, zlib, the XML parser or openpyxl
        raise JaxprobeError(
            f"Cannot read {path} as an .xlsx workbook: {first_line(error)}. "
            "If it is a zip archive, unpack it first."
        ) from error
    return sheets


def _check_size(path: Path, columns: int, cells: int) -> None:
    if columns > MAX_WORKBOOK_COLUMNS or cells > MAX_CELLS:
        raise JaxprobeError(
            f"{path} is past the limit of {MAX_WORKBOOK_COLUMNS:,} columns or {MAX_CELLS:,} "
            "cells. Delete any stray cells far from the table, or save it as CSV."
        )


def _text(cell: object) -> str:
    if isinstance(cell, float) and cell.is_integer():
        return str(int(cell))
    # A workbook stores a carriage return as this escape.
    return "" if cell is None else str(cell).replace("_x000D_", "\r")
