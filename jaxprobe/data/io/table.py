"""Tables, whatever holds them: text with a delimiter, a workbook, JSON, Parquet or a DataFrame."""

import dataclasses
import functools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxprobe.data.io import records
from jaxprobe.data.io.delimited import MOST_ROWS_ABOVE_HEADER, SAMPLE_ROWS, Delimited
from jaxprobe.data.io.text import MAX_LINE_CHARACTERS, Row
from jaxprobe.data.io.workbook import is_workbook as is_workbook
from jaxprobe.data.io.workbook import read_sheets
from jaxprobe.errors import JaxprobeError

_TOTAL = re.compile(r"((grand |sub)?totals?|sum):?[-\d\s.,%]*", re.IGNORECASE)
_HALF_A_CHARACTER = re.compile("[\ud800-\udfff]")
_SHOWN_CELLS, _SHOWN_CHARACTERS = 20, 40

# Each column's accepted headers.
Columns = Mapping[str, Sequence[str]]


class NoHeader(JaxprobeError):
    """The file is not a table with the columns that were asked for."""

    # Its first rows as they were read, and whether the first is known to be a header.
    sample: Sequence[Sequence[str]] = ()
    has_header = False


@dataclasses.dataclass(frozen=True)
class Table:
    path: Path
    header_line: int
    header: list[str]
    rows: list[Row]
    notices: list[str]
    # Empty unless it is text with a delimiter.
    delimiter: str = ""
    # What the rows' numbers count.
    unit: str = "line"

    def places(self, columns: Columns) -> dict[str, int]:
        """Where each column is, of those that the table has."""
        places, names = {}, list(map(heading, self.header))
        for column, spellings in columns.items():
            wanted = set(map(heading, spellings))
            found = [place for place, name in enumerate(names) if name in wanted]
            if len(found) > 1:
                rivals = " and ".join(repr(self.header[place]) for place in found)
                cause = f"several columns could be the {column}: {rivals}. Rename one."
                raise self.fault(self.header_line, cause)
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
        return self.fault(
            number, f"{len(cells)} cells, but the table has {len(self.header)}. {remedy}"
        )

    def fault(self, number: int, cause: str) -> JaxprobeError:
        place = f", {self.unit} {number}" if number else ""
        return JaxprobeError(f"{self.path}{place}: {cause}")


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


def read_table(
    source: Any, required: Columns, is_wanted: Callable[[str], bool] = lambda name: True
) -> Table:
    """The header is the first row that has two or more names, and all those in `required`.

    `source` is a path or a frame. Where cells have types, the columns that `is_wanted` refuses
    come last in the header, and the rows lack them.
    """
    if not isinstance(source, Path):
        return _typed_table(records.FRAME_PATH, records.frame_records(source), required, is_wanted)
    if is_workbook(source):
        return _sheet_table(source, read_sheets(source), required)
    if records.holds_records(source):
        return _typed_table(source, records.read_records(source), required, is_wanted)
    text = Delimited(source)
    if not (found := text.find_header(functools.partial(_is_header, required=required))):
        raise _no_header(source, required, text.sample()[0])
    header, *rows = text.rows(*found)
    return _table(source, header, rows, found[1])


def read_numbered_table(path: Path) -> Table:
    """Text or a first sheet that has no header. Its columns are called 1, 2 and so on."""
    if is_workbook(path):
        rows, delimiter = next(iter(read_sheets(path)), []), ""
        width = len(rows[0][1]) if rows else 0
    else:
        sample, delimiter = (text := Delimited(path)).sample()
        width = len(sample[0]) if sample else 0
        rows = text.rows(0, delimiter, width)
        if rows and rows[0][1][:1] and rows[0][1][0].startswith("sep="):  # Excel's hint
            del rows[0]
    header = [str(place + 1) for place in range(width)]
    return _table(path, (0, header), rows, delimiter, has_header=False)


def shown_row(cells: Sequence[str]) -> str:
    """For a message."""
    shown = []
    for cell in cells[:_SHOWN_CELLS]:
        short = f"{cell[:_SHOWN_CHARACTERS]}..." if len(cell) > _SHOWN_CHARACTERS else cell
        shown.append(short if re.fullmatch(r"[\w-]+", short) else repr(short))
    return ", ".join([*shown, "..."] if len(cells) > _SHOWN_CELLS else shown)


def _is_header(cells: Sequence[str], required: Columns) -> bool:
    names = [name for cell in cells if (name := heading(cell))]
    return len(names) > 1 and all(
        any(heading(spelling) in names for spelling in spellings) for spellings in required.values()
    )


def _no_header(
    path: Path, required: Columns, sample: Sequence[Sequence[str]], has_header: bool = False
) -> NoHeader:
    names = " and ".join(dict.fromkeys(spellings[0] for spellings in required.values()))
    starts = f" Its first row is: {shown_row(sample[0])}." if sample else " It is empty."
    error = NoHeader(f"{path} has no header row that names the columns {names}.{starts}")
    error.sample, error.has_header = sample, has_header
    return error


def _table(
    path: Path, header: Row, rows: Iterable[Row], delimiter: str = "", has_header: bool = True
) -> Table:
    """Leaves out blank rows, repeats of the header and a closing total."""
    line, names = header
    notices = []
    kept = [row for row in rows if "".join(row[1]).strip() and not (has_header and row[1] == names)]
    if kept and _TOTAL.fullmatch(" ".join(kept[-1][1]).strip()):
        notices.append(f"{path.name}: left out line {kept.pop()[0]}, which is a total.")
    table = Table(path, line, [" ".join(name.split()) for name in names], kept, notices, delimiter)
    width = len(names)
    for row in kept:
        if len(row[1]) > width and "".join(row[1][width:]).strip():
            raise table.misfit(row)
    return table


def _sheet_table(path: Path, sheets: Sequence[list[Row]], required: Columns) -> Table:
    tables = []
    for rows in sheets:
        for index, row in enumerate(rows[: MOST_ROWS_ABOVE_HEADER + 1]):
            if _is_header(row[1], required):
                tables.append(_table(path, row, rows[index + 1 :]))
                break
    if len(tables) > 1:
        raise JaxprobeError(f"{path} has such a table on several sheets. Keep only one.")
    if not tables:
        sample = [cells for rows in sheets[:1] for _, cells in rows[:SAMPLE_ROWS]]
        raise _no_header(path, required, sample)
    return tables[0]


def _typed_table(
    path: Path, found: records.Records, required: Columns, is_wanted: Callable[[str], bool]
) -> Table:
    def rows_of(places: Sequence[int], count: int | None) -> list[list[str]]:
        try:
            columns = [map(records.cell_text, cells) for cells in found.read(places, count)]
            return list(map(list, zip(*columns, strict=True)))
        except RecursionError:
            raise JaxprobeError(
                f"{path} has a cell that is nested too deeply to be read."
            ) from None

    names = found.names
    if not _is_header(names, required):
        shown = names[:_SHOWN_CELLS]
        sample = [shown, *rows_of(range(len(shown)), SAMPLE_ROWS)] if names else []
        raise _no_header(path, required, sample, has_header=True)
    wanted = [place for place, name in enumerate(names) if is_wanted(name)]
    header = [*(names[place] for place in wanted), *(name for name in names if not is_wanted(name))]
    rows = list(zip(found.numbers, rows_of(wanted, None), strict=True))
    table = Table(path, 0, header, rows, [], unit=found.unit)
    for number, cells in rows:
        if max(map(len, cells)) > MAX_LINE_CHARACTERS:
            raise table.fault(number, f"a cell has over {MAX_LINE_CHARACTERS:,} characters.")
        if not (joined := "".join(cells)).isascii() and _HALF_A_CHARACTER.search(joined):
            raise table.fault(number, "a text has half of a character, such as \\ud83d. Remove it.")
    return table
