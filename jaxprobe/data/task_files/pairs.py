"""Minimal pairs: BLiMP, CLAMS and MultiBLiMP as published, and tables of `good` and `bad`."""

import collections
import functools
import itertools
import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jaxprobe.data.io.records import Nested
from jaxprobe.data.io.table import NoHeader, heading, read_numbered_table
from jaxprobe.data.io.text import opening_text, plain_name
from jaxprobe.data.io.values import whole_number
from jaxprobe.data.languages import distinct_codes, variety_code
from jaxprobe.data.task_files import names
from jaxprobe.data.task_files.columns import Named, names_of, open_table
from jaxprobe.data.task_files.examples import UNKNOWN_LANGUAGE, Span
from jaxprobe.data.task_files.tables import Key, parse_language, parse_span, parse_split
from jaxprobe.errors import JaxprobeError

_CLAMS_LINE = re.compile(r'\s*"?(true|false)"? *[\t;,]', re.IGNORECASE)
_DEEPEST = 3
# In these scripts, nothing shows where a word ends.
_UNSPACED = ("CJK", "HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR")


class Pair(NamedTuple):
    good: str
    bad: str
    label: str = ""
    # The word to edit, in the good sentence.
    span: Span | None = None
    group: str = ""
    split: str | None = None

    def differing(self) -> tuple[Span, Span]:
        """In each sentence, from the first word that differs to the last."""
        texts = self.good, self.bad
        start = _shared_length(*texts)
        tail = _shared_length(*(text[start:][::-1] for text in texts))

        def is_unfit(edges: Sequence[int]) -> bool:
            """Where one sentence only lacks a word, a neighbour joins it."""
            is_blank = not all(text[start : len(text) - tail].strip() for text in texts)
            return is_blank or any(map(_is_in_word, texts, edges))

        while any(_is_in_word(text, start) for text in texts):
            start -= 1
        while tail and is_unfit([len(text) - tail for text in texts]):
            tail -= 1
        while start and is_unfit([start, start]):
            start -= 1
        return (start, len(self.good) - tail), (start, len(self.bad) - tail)


def _shared_length(one: str, other: str) -> int:
    return sum(itertools.takewhile(bool, map(str.__eq__, one, other)))


def _is_in_word(text: str, edge: int) -> bool:
    return 0 < edge < len(text) and _joins(text[edge - 1]) and _joins(text[edge])


@functools.cache
def _joins(character: str) -> bool:
    is_unspaced = unicodedata.name(character, "").startswith(_UNSPACED)
    return unicodedata.category(character)[0] in "LMN" and not is_unspaced


def read_pairs(
    source: Any, columns: Named, name: str = ""
) -> tuple[dict[Key, list[Pair]], list[str]]:
    """The pairs of each task and language at a path, or in a frame called `name`; and notices."""
    if len(names_of(columns, "label")) > 1:
        raise JaxprobeError("Minimal pairs take one label column at a time.")
    if isinstance(source, Path) and not source.exists():
        raise JaxprobeError(f"There is no {source}.")
    files = list(_files(source, _DEEPEST)) if isinstance(source, Path) else [(name, None, source)]
    rows, notices, refusals = [], list[str](), []
    for task, split, file in files:
        try:
            is_clams = isinstance(file, Path) and _CLAMS_LINE.match(opening_text(file))
            found = _clams(file, task) if is_clams else _table(file, task, split, columns, notices)
            rows += [(key, pair, (file, split)) for key, pair in found]
        except NoHeader as error:
            refusals.append(error)
            notices.append(
                f"Skipped {getattr(file, 'name', task)}: it has no good and bad columns."
            )
    if not rows:
        raise refusals[0] if refusals else JaxprobeError(f"{source} holds no minimal pairs.")
    codes = distinct_codes({key.language for key, _, _ in rows})
    tasks: dict[Key, list[Pair]] = collections.defaultdict(list)
    origins: dict[Key, tuple[Any, str | None]] = {}
    for key, pair, (file, split) in rows:
        key = key._replace(language=codes[key.language])
        first, first_split = origins.setdefault(key, (file, split))
        if first is not file and not (split and first_split and first.parent == file.parent):
            raise JaxprobeError(
                f"{first} and {file} both hold {key.task} in {key.language}. Rename one."
            )
        tasks[key].append(pair)
    return dict(sorted(tasks.items())), notices


def _files(path: Path, depth: int) -> Iterator[tuple[str, str | None, Path]]:
    """Each with its task, and its split if it is called after one."""
    if not path.is_dir():
        yield Path(plain_name(path)).stem, None, path
        return
    splits = {file: split for split, file in names.split_files(path)}
    for entry in names.entries(path):
        if len(splits) > 1 and entry in splits:
            yield path.resolve().name, splits[entry], entry
        elif names.is_task_file(entry) or (depth and entry.is_dir()):
            yield from _files(entry, depth - 1)


def _folder_language(file: Path) -> str:
    folder = file.absolute().parent
    if folder.name.endswith("_evalset"):  # as CLAMS has them
        return variety_code(folder.name.removesuffix("_evalset")) or UNKNOWN_LANGUAGE
    return names.folder_language(folder) or UNKNOWN_LANGUAGE


def _clams(file: Path, task: str) -> Iterator[tuple[Key, Pair]]:
    """Its authors score each sentence with a full stop, which the files lack."""
    table, key, good = read_numbered_table(file), Key(task, _folder_language(file)), ""
    lines = list(table.select({"mark": 0, "text": 1}))
    marks = [cells["mark"].lower() for _, cells in lines]
    for (number, cells), mark, following in zip(lines, marks, [*marks[1:], ""], strict=True):
        text = cells["text"] if cells["text"].endswith((".", "?", "!")) else f"{cells['text']} ."
        if cells["text"] and (mark, following) == ("true", "false"):
            good = text
        elif cells["text"] and mark == "false" and good:
            yield key, Pair(good, text)
        else:
            raise table.fault(
                number, "each line with True and a sentence must be followed by one with False."
            )


def _table(
    source: Any, task: str, split: str | None, columns: Named, notices: list[str]
) -> Iterator[tuple[Key, Pair]]:
    table, places = open_table(source, columns, ["good", "bad"])
    headings = set(map(heading, table.header))
    if "word" not in columns and "start" not in places:
        places |= table.places({"word": ["word"]})  # ignoring it would move the edit elsewhere
    language = _folder_language(source) if isinstance(source, Path) else UNKNOWN_LANGUAGE
    if {"simplelmmethod", "linguisticsterm"} <= headings:  # BLiMP
        language = "en"
    elif "wrongsen" in headings:  # MultiBLiMP
        language = names.named_language(table.path.absolute().parent) or language
    else:
        notices += table.notices
    table.column(max(places.values()))  # which refuses a row that is too short
    for number, row in table.rows:
        cells = {role: row[place].strip() for role, place in places.items()}
        written, good, bad = row[places["good"]], cells["good"], cells["bad"]
        try:
            if not (good and bad) or any(
                isinstance(row[places[r]], Nested) for r in ("good", "bad")
            ):
                raise ValueError("a pair needs both its sentences, each as plain text.")
            span = parse_span(
                written, {r: cells[r] for r in ("word", "start", "end") if r in cells}
            )
            if "split" in cells:
                split = parse_split(table.header[places["split"]], cells["split"])
            code = parse_language(cells["language"]) if "language" in cells else language
        except ValueError as error:
            raise table.fault(number, str(error)) from None
        lost = written.index(good)
        span = span and (span[0] - lost, span[1] - lost)
        name = f"{cells.get('task') or task} {cells.get('domain', '')}".strip()
        group = whole_number(cells.get("group", ""))
        yield Key(name, code), Pair(good, bad, cells.get("label", ""), span, group, split)
