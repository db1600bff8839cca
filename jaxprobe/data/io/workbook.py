"""The cells of an .xlsx workbook."""

import functools
import warnings
import zipfile
from pathlib import Path

from jaxprobe.data.io.records import MAX_CELLS, cell_text
from jaxprobe.data.io.text import Row
from jaxprobe.errors import JaxprobeError, first_line

MAX_UNPACKED_BYTES = 2**30
MAX_COLUMNS = 10_000
_CHUNK_BYTES = 2**20


def is_workbook(path: Path) -> bool:
    return path.is_file() and (path.suffix.lower() == ".xlsx" or zipfile.is_zipfile(path))


def read_sheets(path: Path) -> list[list[Row]]:
    """Each visible sheet's filled rows, all as wide as its widest. A formula gives its value."""
    import openpyxl  # it streams rows, where other readers allocate a sheet's whole rectangle

    sheets: list[list[Row]] = []
    count = 0
    try:
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
            _check_archive(path, zipfile.ZipFile(file))
            for sheet in openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets:
                if sheet.sheet_state != "visible":
                    continue
                sheet.reset_dimensions()
                rows = []
                for number, cells in enumerate(sheet.iter_rows(values_only=True), 1):
                    count += len(cells) + 1
                    # A workbook stores a carriage return as this escape.
                    texts = [cell_text(cell).replace("_x000D_", "\r") for cell in cells]
                    while texts and not texts[-1]:
                        texts.pop()
                    _check_size(path, len(texts), count)
                    if texts:
                        rows.append((number, texts))
                width = max((len(cells) for _, cells in rows), default=0)
                _check_size(path, width, width * len(rows))
                sheets.append([(at, cells + [""] * (width - len(cells))) for at, cells in rows])
    except JaxprobeError:
        raise
    except Exception as error:  # from zipfile, zlib, the XML parser or openpyxl
        raise JaxprobeError(
            f"Cannot read {path} as an .xlsx workbook: {first_line(error)}. "
            "If it is a zip archive, unpack it first."
        ) from error
    return [rows for rows in sheets if rows]


def _check_archive(path: Path, archive: zipfile.ZipFile) -> None:
    """Counting the cells' tags takes seconds, where parsing them takes minutes."""
    if sum(part.file_size for part in archive.filelist) > MAX_UNPACKED_BYTES:
        raise JaxprobeError(f"{path} unpacks to over {MAX_UNPACKED_BYTES:,} bytes.")
    count = 0
    for name in archive.namelist():
        if "worksheets/" in name:
            with archive.open(name) as sheet:
                for chunk in iter(functools.partial(sheet.read, _CHUNK_BYTES), b""):
                    count += sum(map(chunk.count, (b"<c ", b"<c>", b"<x:c ")))
                    _check_size(path, 0, count)


def _check_size(path: Path, columns: int, cells: int) -> None:
    if columns > MAX_COLUMNS or cells > MAX_CELLS:
        raise JaxprobeError(
            f"{path} is past the limit of {MAX_COLUMNS:,} columns or {MAX_CELLS:,} "
            "cells. Delete any stray cells far from the table, or save it as CSV."
        )
