"""Tables whose cells have types: JSON, Parquet, DataFrames and the `datasets` library's."""

import contextlib
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jaxprobe.data.io.text import MAX_BYTES, fault_at, opening_text, plain_name, read_text
from jaxprobe.errors import JaxprobeError, first_line

MAX_CELLS = 20_000_000
FRAME_PATH = Path("The DataFrame")
_JSON_ENDINGS = (".json", ".jsonl", ".ndjson")
_JSON_OPENING = re.compile(r'\s*(\[\s*)?\{\s*"')
_BETWEEN_VALUES = re.compile(r"[\s\ufeff]*")
_BATCH_ROWS = 128


class Nested(str):
    """A cell that held a list or an object, as JSON."""


class Records(NamedTuple):
    names: list[str]
    # Each record's line, or its number from 1.
    numbers: Sequence[int]
    unit: str
    # Takes the places of some columns and a number of rows, or None for all. Gives the columns.
    read: Callable[[Sequence[int], int | None], list[list[Any]]]


def cell_text(cell: Any) -> str:
    if isinstance(cell, str):
        return cell
    if hasattr(cell, "tolist"):
        return cell_text(cell.tolist())
    if isinstance(cell, list | tuple | dict):
        return Nested(json.dumps(cell, ensure_ascii=False, default=cell_text))
    if isinstance(cell, float) and cell.is_integer():
        return str(int(cell))
    return "" if cell is None or cell != cell else str(cell)


def is_frame(value: Any) -> bool:
    """Whether it is a DataFrame, a `datasets.Dataset`, or a dict of either by split."""
    if isinstance(value, Mapping):
        return bool(value) and all(map(is_frame, value.values()))
    return hasattr(value, "to_pandas") or (hasattr(value, "iloc") and hasattr(value, "columns"))


def frame_records(source: Any) -> Records:
    is_dataset = not hasattr(source, "iloc")
    frame = source.to_pandas() if is_dataset else source
    features = getattr(source, "features", {}) if is_dataset else {}

    def column(place: int, count: int | None) -> list[Any]:
        cells = frame.iloc[:count, place]
        kind = features.get(frame.columns[place])
        names = getattr(getattr(kind, "feature", kind), "names", None)
        return _named(cells.astype(object).where(cells.notna(), None).tolist(), names)

    return Records(
        list(map(str, frame.columns)),
        range(1, len(frame) + 1),
        "row",
        lambda places, count: [column(place, count) for place in places],
    )


def _named(cells: list[Any], names: Sequence[str] | None) -> list[Any]:
    """The `datasets` library stores a class as its number, and no label as -1."""
    if not names:
        return cells
    name_of = {-1: None} | dict(enumerate(names))
    return [
        [name_of.get(tag, tag) for tag in cell]  # a class for each word
        if isinstance(cell, Iterable) and not isinstance(cell, str)
        else name_of.get(cell, cell)
        for cell in cells
    ]


def holds_records(path: Path) -> bool:
    if plain_name(path).lower().endswith((".parquet", *_JSON_ENDINGS)):
        return True
    return path.is_file() and bool(_JSON_OPENING.match(opening_text(path)))


def read_records(path: Path) -> Records:
    return _parquet(path) if path.suffix.lower() == ".parquet" else _json(path)


def _json(path: Path) -> Records:
    """Labels may lie apart, as in WiC: those of NAME.data are in NAME.gold, with the same ids."""
    numbers, unit, objects = _json_objects(path)
    if (gold := path.with_name(path.name.replace(".data", ".gold"))) != path and gold.is_file():
        labels = {cell_text(label.get("id")): label for label in _json_objects(gold)[2]}
        ids = [cell_text(item.get("id")) for item in objects]
        if "" in ids or len(set(ids)) < len(ids) or labels.keys() != set(ids):
            raise JaxprobeError(f"{path} and {gold.name} must have the same ids, each once.")
        objects = [item | labels[key] for item, key in zip(objects, ids, strict=True)]
    names = list(dict.fromkeys(itertools.chain.from_iterable(objects)))

    def read(places: Sequence[int], count: int | None) -> list[list[Any]]:
        if len(objects) * len(places) > MAX_CELLS and count is None:
            raise JaxprobeError(
                f"{path} is past the limit of {MAX_CELLS:,} cells in the columns that are used. "
                "Take a sample of it."
            )
        return [[item.get(names[place]) for item in objects[:count]] for place in places]

    return Records(names, numbers, unit, read)


def _json_objects(path: Path) -> tuple[Sequence[int], str, list[dict[str, Any]]]:
    """Of JSON lines, of a list, or of one object that holds a table. With where each is."""
    text, decoder = read_text(path), json.JSONDecoder()
    values, lines = [], []
    line, start, end = 1, 0, 0
    try:
        while (at := _BETWEEN_VALUES.match(text, end).end()) < len(text):  # type: ignore[union-attr]
            line, start = line + text.count("\n", start, at), at
            value, end = decoder.raw_decode(text, at)
            values.append(value)
            lines.append(line)
    except RecursionError:
        raise fault_at(path, line, "lists or objects are nested too deeply to be read.") from None
    except ValueError as error:
        cause = f"this is not valid JSON: {getattr(error, 'msg', error)}."
        raise fault_at(path, getattr(error, "lineno", line), cause) from None
    is_by_line = plain_name(path).lower().endswith(_JSON_ENDINGS[1:])
    if len(values) == 1 and isinstance(values[0], dict) and not is_by_line:
        values = [_rows_within(values[0])]
    numbers: Sequence[int] = lines
    unit = "line"
    if len(values) == 1 and isinstance(values[0], list):
        values, numbers, unit = values[0], range(1, len(values[0]) + 1), "row"
    for number, value in zip(numbers, values, strict=True):
        if not isinstance(value, dict):
            raise JaxprobeError(
                f'{path}, {unit} {number}: expected an object like {{"text": "Hi", "label": 1}}.'
            )
    return numbers, unit, values


def _rows_within(whole: dict[str, Any]) -> list[Any]:
    """Of its one list of objects, of its list for each split, or of its columns."""
    lists = {key: value for key, value in whole.items() if isinstance(value, list)}
    are_rows = bool(lists) and all(isinstance(row, dict) for own in lists.values() for row in own)
    if are_rows and len(lists) == 1:
        return next(iter(lists.values()))
    if are_rows:
        return [{"split": split} | row for split, rows in lists.items() for row in rows]
    match whole:
        case {"columns": list(names), "data": list(rows)} if all(
            isinstance(row, list) and len(row) == len(names) for row in rows
        ):
            return [dict(zip(map(str, names), row, strict=True)) for row in rows]
    if len(lists) == len(whole) and len(set(map(len, lists.values()))) == 1:
        return [dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True)]
    if not whole or not all(isinstance(value, dict) for value in whole.values()):
        return [whole]
    # Either rows by their ids, or as pandas writes by default, columns of cells by row number.
    keys = dict.fromkeys(itertools.chain.from_iterable(whole.values()))
    if not all(key.isdecimal() for key in keys):
        return list(whole.values())
    by_key: dict[str, dict[str, Any]] = {key: {} for key in keys}
    for name, cells in whole.items():
        for key, cell in cells.items():
            by_key[key][name] = cell
    return list(by_key.values())


def _parquet(path: Path) -> Records:
    """Only the columns that are asked for are unpacked, and count toward the limits."""
    import pyarrow.parquet

    with _parquet_faults(path):
        file = pyarrow.parquet.ParquetFile(path)
        names, length = file.schema_arrow.names, file.metadata.num_rows
        about = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
        features = about.get("info", {}).get("features", {})
        kinds = {name: kind for name, kind in features.items() if isinstance(kind, dict)}
        classes = {
            name: own["names"]
            for name, kind in kinds.items()
            if "names" in (own := kind.get("feature", kind)) and isinstance(own["names"], list)
        }

    def read(places: Sequence[int], count: int | None) -> list[list[Any]]:
        chosen = [names[place] for place in places]
        with _parquet_faults(path):
            if count is None:
                # A long value that repeats is stored once, so only unpacking tells the size.
                sizes = (
                    (cells.dictionary_decode() if hasattr(cells, "dictionary") else cells).nbytes
                    for batch in file.iter_batches(_BATCH_ROWS, columns=chosen)
                    for cells in batch.columns
                )
                if length * len(chosen) > MAX_CELLS or any(
                    size > MAX_BYTES for size in itertools.accumulate(sizes)
                ):
                    raise JaxprobeError(
                        f"{path} is past the limit of {MAX_CELLS:,} cells or {MAX_BYTES:,} bytes "
                        "in the columns that are used. Take a sample of it."
                    )
            table = next(file.iter_batches(count, columns=chosen), None) if count else None
            table = file.read(chosen) if table is None else table
            return [_named(table[name].to_pylist(), classes.get(name)) for name in chosen]

    return Records(names, range(1, length + 1), "row", read)


@contextlib.contextmanager
def _parquet_faults(path: Path) -> Iterator[None]:
    import pyarrow

    try:
        yield
    except (pyarrow.ArrowException, OSError, ValueError, KeyError, RecursionError) as error:
        raise JaxprobeError(f"Cannot read {path} as Parquet: {first_line(error)}") from error
