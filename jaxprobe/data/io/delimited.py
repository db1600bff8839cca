"""Splitting lines of text into cells. A cell is exact, unless the header shows padding."""

import collections
import contextlib
import csv
import itertools
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from jaxprobe.data.io.text import MAX_LINE_CHARACTERS, Row, fault_at, read_all_lines

MOST_ROWS_ABOVE_HEADER = 20
SAMPLE_ROWS = 200
# A tie goes to the earlier, since decimal commas are as regular as the semicolons between them.
_DELIMITERS = "\t;,|"
_MOST_LINES_IN_A_ROW = 200
# The csv module would end a row at a lone carriage return. No line that we read holds a NUL.
_INNER_RETURN = re.compile(r"\r++(?!$)")


class Delimited:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._lines = [
            (_INNER_RETURN.sub(lambda run: "\0" * len(run[0]), line) if "\r" in line else line)
            + "\n"
            for line in read_all_lines(path, keep_returns=True)
        ]
        csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))

    def find_header(self, is_header: Callable[[list[str]], bool]) -> tuple[int, str] | None:
        """The place of its line, and the delimiter."""
        starts = range(min(len(self._lines), MOST_ROWS_ABOVE_HEADER + 1))
        for start, delimiter in itertools.product(starts, _DELIMITERS):
            lines = self._lines[start : start + MOST_ROWS_ABOVE_HEADER]
            if is_header(next(iter(_loosely(lines, delimiter, 1)), [])):
                return start, delimiter
        return None

    def sample(self) -> tuple[list[list[str]], str]:
        """The first rows of the usual width, by the delimiter that gives most of one width."""
        lines = [line for line in self._lines[:SAMPLE_ROWS] if line.strip()]
        best: tuple[list[list[str]], str] = [], "\t"
        for delimiter in _DELIMITERS:
            quoting = csv.QUOTE_NONE if delimiter == "\t" else csv.QUOTE_MINIMAL
            rows = _loosely(lines, delimiter, SAMPLE_ROWS, quoting)
            widths = collections.Counter(len(row) for row in rows if len(row) > 1)
            if widths and (usual := widths.most_common(1)[0])[1] > len(best[0]):
                best = [row for row in rows if len(row) == usual[0]], delimiter
        return best if best[0] else ([[line] for line in lines], "\t")

    def rows(self, start: int, delimiter: str, width: int | None = None) -> list[Row]:
        """From the line at `start`, which is a header unless `width` is given."""
        lines = self._lines[start:]
        first = next(csv.reader(lines[:MOST_ROWS_ABOVE_HEADER], delimiter=delimiter), [])
        if width is None:
            is_padded = any(cell != cell.strip(" ") for cell in first if cell.strip())
        else:
            is_padded = len(first) > 2 and all(cell.startswith(" ") for cell in first[1:])
        text = "".join(lines)
        if is_padded or (
            delimiter != "\t" and (f'{delimiter} "' in text or f'" {delimiter}' in text)
        ):
            lines = [f"{line}\n" for line in _unpadded(text, delimiter, is_padded).split("\n")]
        if delimiter == "\t":
            rows = _split_tabs(lines, start, width or len(first))
        else:
            rows = _split(self._path, lines, start, delimiter)
        if "\0" in text:
            return [(at, [cell.replace("\0", "\r") for cell in cells]) for at, cells in rows]
        return rows


def _loosely(
    lines: Sequence[str], delimiter: str, count: int, quoting: int = csv.QUOTE_MINIMAL
) -> list[list[str]]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, quoting=quoting)  # type: ignore[arg-type]
    with contextlib.suppress(csv.Error):
        return list(itertools.islice(reader, count))
    return []


def _unpadded(text: str, delimiter: str, is_padded: bool) -> str:
    """Without spaces around quoted cells, and in a padded file around any."""
    edge = f"{delimiter}\r\n"
    quoted = '"[^"]*+(?:""[^"]*+)*+"'
    cell = re.compile(f"(?<![^{edge}])(?: *+({quoted}) *+(?![^{edge}])|[^{edge}]+)")
    return cell.sub(
        lambda found: found[1] or (found[0].strip(" ") if is_padded else found[0]), text
    )


def _split(path: Path, lines: list[str], above: int, delimiter: str) -> list[Row]:
    reader = csv.reader(lines, delimiter=delimiter, strict=True)
    rows, number = [], above + 1
    try:
        for cells in reader:
            rows.append((number, cells))
            number = above + reader.line_num + 1
    except csv.Error as error:
        cause = "a quotation mark is unmatched. Inside a quoted cell, write each one twice."
        if "field limit" in str(error):
            cause = f"a cell has over {MAX_LINE_CHARACTERS:,} characters, or {cause}"
        raise fault_at(path, number, cause) from error
    return rows


def _split_tabs(lines: list[str], above: int, width: int) -> list[Row]:
    """Some programs quote between tabs and some do not.

    Marks around a cell that has no need of them are text, if the file has marks that must be.
    """
    rows: list[Row] = []
    as_written: dict[int, list[str]] = {}
    at, has_bare_marks = 0, False
    while at < len(lines):
        cells, length = lines[at].rstrip("\r\n").split("\t"), 1
        if '"' in lines[at]:
            is_opened = lines[at].startswith('"') or '\t"' in lines[at]
            found = is_opened and _quoted_row(lines[at : at + _MOST_LINES_IN_A_ROW], width)
            if (
                found
                and at
                and found[1] == 1
                and len(found[0]) == len(cells)
                and '""' not in lines[at]
            ):
                as_written[len(rows)] = cells
            has_bare_marks |= not found
            cells, length = found or (cells, 1)
        rows.append((above + at + 1, cells))
        at += length
    if has_bare_marks and not lines[0].startswith('"'):
        for place, cells in as_written.items():
            rows[place] = rows[place][0], cells
    return rows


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
