"""Which columns of a task table play which part, and what to tell a user when none does."""

import collections
import difflib
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxprobe.data.io.records import holds_records
from jaxprobe.data.io.table import (
    NoHeader,
    Table,
    heading,
    read_numbered_table,
    read_table,
    shown_row,
)
from jaxprobe.data.io.values import as_number, whole_number
from jaxprobe.data.task_files.labels import are_measurements
from jaxprobe.data.task_files.names import split_marked
from jaxprobe.errors import JaxprobeError, unknown

# As `columns.group`, it says that no rows belong together.
NO_GROUPS = "none"
# As `columns.domain`: the column headed `domain`, in a table that has one and no languages.
ANY_DOMAIN = "auto"

# What the user calls the columns. Only `label` may have several.
Named = Mapping[str, str | Sequence[str]]

# The headings that give a column each role, unless the user names another.
USUAL = {
    "text": ("text", "sentence"),
    "text2": (),
    "good": ("good", "sentence_good", "sen"),
    "bad": ("bad", "sentence_bad", "wrong_sen"),
    "label": ("label", "class"),
    "split": ("split", "partition"),
    "language": ("language", "lang"),
    "script": ("script",),
    "domain": (),
    "group": ("group", "index_id"),
    "task": ("task",),
    "word": ("word",),
    "start": ("start", "start1"),
    "end": ("end", "end1"),
    "word2": ("word2",),
    "start2": ("start2",),
    "end2": ("end2",),
}
# Tried one by one, where a table has none of the usual.
_OTHERWISE = {
    "text": ("statement", "messages", "conversations", "tokens"),
    "label": ("gold_label", "labels", "tag", "ner_tags"),
    "split": ("is_test", "is_train"),
}
_PAIRS = (
    ("sentence1", "sentence2"),
    ("premise", "hypothesis"),
    ("question", "sentence"),
    ("question1", "question2"),
    ("sentence_a", "sentence_b"),
    ("text", "text2"),
    ("text1", "text2"),
    ("text_a", "text_b"),
)
_NO_HEADINGS = (("group", NO_GROUPS), ("domain", ANY_DOMAIN))
# These can mean nothing else.
_PLAIN_HEADINGS = ("split", "partition", "indexid", "istest", "sentence2", "hypothesis", "start1")
_ROWS_TO_A_CLASS = 5
_ROW_NUMBERS = re.compile(r"|id|idx|index|indexlevel\d|unnamed:\d+")
_MAY_HOLD_SPLITS = re.compile(r".*(set|split|fold|part|phase|usage).*")


def names_of(named: Named, role: str) -> tuple[str, ...]:
    """Those that the user gave it."""
    given = named.get(role, ())
    names = (given,) if isinstance(given, str) else given
    return tuple(name for name in names if name and (role, name) not in _NO_HEADINGS)


def open_table(
    source: Any, named: Named, needed: Sequence[str] = ("text", "label")
) -> tuple[Table, dict[str, int]]:
    """A path's or a frame's table, and the place of each role that it has.

    Of several label columns, `label` is the first, and each is also under `label HEADING`.
    """
    for role in named.keys() - USUAL.keys():
        raise unknown("column role", role, USUAL)
    given = {role: names[:1] for role in named if (names := names_of(named, role))}
    given |= {f"label {name}": (name,) for name in names_of(named, "label")}
    required = {role: spellings(role, named) for role in needed} | given
    known = {heading(name) for role in USUAL for name in spellings(role, named)}
    known |= {"domain", *(heading(names[0]) for names in given.values())}

    def is_wanted(name: str) -> bool:
        return heading(name) in known or bool(_MAY_HOLD_SPLITS.fullmatch(heading(name)))

    try:
        is_numbered = all(names[0].isdecimal() for names in required.values())
        if is_numbered and isinstance(source, Path) and not holds_records(source):
            table = _numbered_table(source, required)
        else:
            table = read_table(source, required, is_wanted)
    except NoHeader as error:
        raise _with_remedy(error, required, named) from None
    if not table.rows:
        raise JaxprobeError(f"{table.path} has no rows below its header.")
    places = table.places(given)
    _add_usual(table, places, named, needed)
    for role in needed:
        if role not in places:
            raise JaxprobeError(f"{table.path} has no column for the {role}. Set columns.{role}.")
    _drop_false_places(table, places, named)
    if "language" not in places:
        places.pop("script", None)
    table.notices.extend(_notices(table, places, named))
    return table, places


def spellings(role: str, named: Named) -> tuple[str, ...]:
    """Every heading that could have it."""
    paired = [pair[role == "text2"] for pair in _PAIRS if role in ("text", "text2")]
    return names_of(named, role) or (*USUAL[role], *_OTHERWISE.get(role, ()), *paired)


def _numbered_table(path: Path, required: Mapping[str, Sequence[str]]) -> Table:
    table = read_numbered_table(path)
    first = [cell.strip() for _, cells in table.rows[:1] for cell in cells]
    # pandas heads the columns of a table that has no names 0, 1 and so on.
    if first and [cell for cell in first if cell][:2] == ["0", "1"] and "".join(first).isdecimal():
        return read_table(path, required)
    for role, (number, *_) in required.items():
        if number not in table.header:
            raise JaxprobeError(
                f"{path} has no column {number} for columns.{role}: its {len(table.header)} "
                f"columns count from 1. Its first row is: {shown_row(first)}."
            )
    # Numbers may also name the columns under a header, whose cells no other row has.
    text, label = (
        table.column(int(required[role][0]) - 1) if role in required else [""]
        for role in ("text", "label")
    )
    if starts_with_headings(text, label):
        del table.rows[0]
    return table


def starts_with_headings(texts: Sequence[str], labels: Sequence[str]) -> bool:
    """Whether the first row has a usual heading, or a label that is unlike all those below it."""
    first, *others = labels
    is_odd = first not in others and len(labels) > _ROWS_TO_A_CLASS * len(set(labels))
    is_no_number = bool(others) and not as_number(first) and all(map(as_number, set(others)))
    return (
        heading(texts[0]) in map(heading, spellings("text", {}))
        or (is_odd and " " not in texts[0])
        or (is_no_number and len(others) > 1 and len(texts[0].split()) < 4)
    )


def _add_usual(table: Table, places: dict[str, int], named: Named, needed: Sequence[str]) -> None:
    """A column that has one role gets no other, and an empty name turns a role off."""

    def free(*names: str) -> list[str]:
        others = {
            heading(name) for at, name in enumerate(table.header) if at not in places.values()
        }
        return [name for name in names if heading(name) in others]

    if "text" in needed and "text2" not in named:
        for first, second in _PAIRS:
            is_named = "text" in places and heading(table.header[places["text"]]) == heading(first)
            if free(second) and (is_named or ("text" not in places and free(first))):
                places |= table.places({"text": (first,), "text2": (second,)})
                break
    unneeded = {"text", "good", "bad"} - set(needed)
    for role in [role for role in USUAL if role not in {*named, *places, *unneeded}]:
        places |= table.places({role: free(*USUAL[role]) or free(*_OTHERWISE.get(role, ()))[:1]})
    if named.get("domain") == ANY_DOMAIN and "language" not in places:
        places |= table.places({"domain": free("domain")})
    for place, name in enumerate(table.header):
        is_open = "split" not in {*named, *places} and place not in places.values()
        if is_open and _MAY_HOLD_SPLITS.fullmatch(heading(name)):
            splits = set(map(split_marked, _cells(table, place)))
            if len(splits) > 1 and None not in splits:
                places["split"] = place


def _cells(table: Table, place: int) -> set[str]:
    """Of a column that rows may lack."""
    return {cells[place].strip() for _, cells in table.rows if len(cells) > place} - {""}


def _drop_false_places(table: Table, places: dict[str, int], named: Named) -> None:
    """Columns such as `start` may hold anything. One position shows that they all are."""
    text = table.column(places["text"])[0] if "text" in places else ""
    for word, start, end in (("word", "start", "end"), ("word2", "start2", "end2")):
        for role in {word, start, end} & places.keys() - named.keys():
            cells = _cells(table, places[role])
            is_spelled_out = role == "word" and not cells.isdisjoint(re.findall(r"\w+", text))
            if not is_spelled_out and not any(whole_number(cell).isdecimal() for cell in cells):
                del places[role]
        if start in places and end in places:
            places.pop(word, None)
        elif names_of(named, start) or names_of(named, end):
            raise JaxprobeError(f"{table.path}: a span needs both columns.{start} and .{end}.")
        else:
            places.pop(start, None)
            places.pop(end, None)


def _notices(table: Table, places: Mapping[str, int], named: Named) -> list[str]:
    notices = [
        f"{table.path.name}: the column {name!r} serves as columns.{role}. To ignore it, use "
        f"--set columns.{role}="
        for role in ("text2", "word", "start", "group", "split")
        if role in places and role not in named
        if heading(name := table.header[places[role]]) not in _PLAIN_HEADINGS
    ]
    others = [name for place, name in enumerate(table.header) if place not in places.values()]
    if unused := [name for name in others if not _ROW_NUMBERS.fullmatch(heading(name))]:
        notices.append(
            f"{table.path.name}: these columns are not used: {shown_row(unused)}. "
            "If rows with one value in any of them belong together, name it in columns.group."
        )
    return notices


def _with_remedy(error: NoHeader, required: Mapping[str, Sequence[str]], named: Named) -> NoHeader:
    """Adds the setting that would mend it, as far as the first rows show."""
    if not error.sample or len(first := error.sample[0]) < 2:
        return error
    below = list(zip(*error.sample[1:], strict=True)) or [()] * len(first)
    has_header = error.has_header or not any(
        as_number(cell)
        or len(cell.split()) > 4
        or cell.endswith((".", "!"))
        or (cell and cell in column)
        for cell, column in zip(first, below, strict=True)
    )
    names = (
        [cell.strip() for cell in first] if has_header else [str(n + 1) for n in range(len(first))]
    )
    columns = dict(
        zip(names, below if has_header else zip(*error.sample, strict=True), strict=True)
    )
    present = set(map(heading, names)) if has_header else set()
    missing = [role for role, own in required.items() if present.isdisjoint(map(heading, own))]
    taken = {heading(name) for role in USUAL for name in spellings(role, named)} & present
    guesses = _guesses(
        {name: cells for name, cells in columns.items() if heading(name) not in taken}
    )
    if "text" not in missing or has_header:
        guesses.pop("text2", None)
    for role in set(missing) & named.keys() if has_header else ():
        if close := difflib.get_close_matches(required[role][0], names, 1):
            guesses[role] = close[0]
    settings = [
        f"columns.{role}={guesses.get(role, 'HEADING' if has_header else 'NUMBER')}"
        for role in USUAL
        if role in missing or (role == "text2" and role in guesses)
    ]
    if "label" in missing and are_measurements(
        collections.Counter(columns.get(guesses.get("label", ""), ()))
    ):
        settings.append("objective=numbers")
    flags = " ".join(f"--set '{one}'" if " " in one else f"--set {one}" for one in settings)
    how = "Say which column is which" if has_header else "Without a header, columns go by number"
    error.args = (f"{error} {how}, as in: {flags or '--set columns.label=HEADING'}",)
    return error


def _guesses(columns: Mapping[str, Sequence[str]]) -> dict[str, str]:
    """Texts are the columns with most words, and the label is a full one with few values."""
    words = {name: sum(len(cell.split()) for cell in cells) for name, cells in columns.items()}
    texts = [
        name
        for name, count in words.items()
        if 2 * count > max(words.values()) and count > 2 * len(columns[name])
    ]
    kinds = {
        name: len(set(cells))
        for name, cells in reversed(list(columns.items()))
        if name not in texts and all(cells) and not _ROW_NUMBERS.fullmatch(heading(name))
    }
    labels = sorted(kinds, key=lambda name: (kinds[name] < 2, kinds[name]))
    return dict(zip(("text", "text2"), texts, strict=False)) | dict(
        zip(["label"], labels, strict=False)
    )
