"""Reading one task's files in each of their formats, and settling its labels."""

import collections
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from jaxprobe.data.io import values
from jaxprobe.data.io.table import NoHeader, Table, frame_table, heading, is_workbook, read_table
from jaxprobe.data.io.text import fault_at, opening_line, plain_name, read_fields
from jaxprobe.data.languages import distinct_codes, in_script, is_glottocode, variety_code
from jaxprobe.data.task_files.examples import Example, Span, TaskData
from jaxprobe.errors import JaxprobeError, unknown

if TYPE_CHECKING:
    import pandas as pd

PARTITIONS = {"tr": "train", "va": "validation", "te": "test"}
SPLIT_SPELLINGS = (
    PARTITIONS
    | dict.fromkeys(("train", "training"), "train")
    | dict.fromkeys(("validation", "valid", "val", "dev", "development"), "validation")
    | dict.fromkeys(("test", "testing"), "test")
)
# The headings that give a column each role, unless the user names another.
_HEADINGS = {
    "text": ("text", "sentence"),
    "label": ("label", "class"),
    "split": ("split", "partition"),
    "language": ("language", "lang"),
    "word": ("word",),
    "start": ("start",),
    "end": ("end",),
    "group": ("group", "index_id"),
    "task": ("task",),
    "script": ("script",),
}
_PLACE_ROLES = ("word", "start", "end")
_ROW_NUMBERS = re.compile(r"|id|idx|index|unnamed:\d+")
_WORD = re.compile(r"\S+")
_HIDDEN_LABEL = "-1"
_MOST_WORDS_IN_A_SENTENCE = 200

# By the name of the task and the code of the language.
Tasks = dict[tuple[str, str], TaskData]


def is_senteval_file(path: Path) -> bool:
    fields = [] if is_workbook(path) else opening_line(path).split("\t")
    return len(fields) > 1 and fields[0].strip() in PARTITIONS


def read_senteval_file(path: Path) -> TaskData:
    """Lines of partition, label, any extra fields, and last the sentence."""
    data = TaskData()
    for number, fields in read_fields(path):
        if len(fields) < 3 or fields[0].strip() not in PARTITIONS:
            raise fault_at(
                path, number, "expected tr, va or te, a label and a sentence, between tabs."
            )
        data.add(PARTITIONS[fields[0].strip()], fields[-1], fields[1])
    if not any(data.splits.values()):
        raise JaxprobeError(
            f"{path}: no line has both a label and, after its last tab, a sentence."
        )
    return data


def read_headless_files(files: Mapping[str | None, Path]) -> TaskData:
    """A file per split, of labelled sentences, of target words, or of a tagged word a line."""
    data, is_tagged = TaskData(), None
    for split, path in files.items():
        if not (rows := list(read_fields(path))):
            raise JaxprobeError(f"{path} is empty.")
        is_xprobe = plain_name(path).removesuffix(".txt") in PARTITIONS
        data.keeps_test = not is_xprobe
        if is_tagged is None:
            is_tagged = not is_xprobe and _are_tagged_words(rows)
        if len(rows[0][1]) == 4 and not is_xprobe:
            _add_target_words(data, split, path, rows)
            continue
        for number, fields in rows:
            if len(fields) != 2:
                unit = "word" if is_tagged else "sentence"
                raise fault_at(path, number, f"expected a {unit}, one tab and its label.")
        if is_tagged:
            _add_tagged_words(data, split, rows)
        else:
            for _, (text, label) in rows:
                data.add(split, text, label)
    return data


def _sentences(rows: Sequence[tuple[int, list[str]]]) -> list[list[list[str]]]:
    """The runs of rows between blank lines."""
    runs = itertools.groupby(enumerate(rows), key=lambda pair: pair[1][0] - pair[0])
    return [[fields for _, (_, fields) in run] for _, run in runs]


def _are_tagged_words(rows: Sequence[tuple[int, list[str]]]) -> bool:
    count = len(_sentences(rows))
    are_words = 10 * sum(" " in fields[0].strip() for _, fields in rows) < len(rows)
    return are_words and 1 < count < len(rows) < count * _MOST_WORDS_IN_A_SENTENCE


def _add_tagged_words(
    data: TaskData, split: str | None, rows: Sequence[tuple[int, list[str]]]
) -> None:
    for words in _sentences(rows):
        words = [[form.strip(), tag] for form, tag in words if form.strip()]
        text, start = " ".join(form for form, _ in words), 0
        for form, tag in words:
            data.add(split, text, tag, (start, start + len(form)))
            start += len(form) + 1


def _add_target_words(
    data: TaskData, split: str | None, path: Path, rows: Sequence[tuple[int, list[str]]]
) -> None:
    for number, fields in rows:
        if len(fields) != 4 or not fields[2].strip().isdecimal():
            cause = "expected a sentence, a word, its index and a label, between tabs."
            raise fault_at(path, number, cause)
        text, word, index, label = map(str.strip, fields)
        start = sum(len(before) + 1 for before in text.split(" ")[: int(index)])
        if not word or not f"{text} ".startswith(f"{word} ", start):
            raise fault_at(path, number, f"word {index}, counted from 0, is not {word!r}.")
        data.add(split, text, label, (start, start + len(word)))


def is_table(path: Path, columns: Mapping[str, str]) -> bool:
    """Whether a split's file has a header, as it does if its first line names the text."""
    if is_workbook(path) or plain_name(path).lower().endswith(".csv"):
        return True
    names = set(map(heading, re.split("[\t,;]", opening_line(path))))
    roles = _roles(columns)
    return all(names & set(map(heading, roles[role])) for role in ("text", "label")) or (
        any(names & set(map(heading, roles[role])) for role in ("text", "label"))
        and not plain_name(path).lower().endswith((".txt", *SPLIT_SPELLINGS))
    )


def read_task_tables(
    tables: "Sequence[tuple[str | None, Path | pd.DataFrame]]",
    task: str,
    language: str,
    columns: Mapping[str, str],
) -> Tasks:
    """Each table comes with its split, if its name gives one.

    `task` and `language` stand in for columns that the tables lack.
    """
    tasks: Tasks = collections.defaultdict(lambda: TaskData(keeps_test=True))
    notices, names = [], []
    for split, source in tables:
        table, places = _open(source, columns)
        defaults = {"split": split or "", "language": "", "task": task}
        for name, code, row_split, example in _table_rows(table, places, defaults):
            tasks[name, code or language].add(row_split, *example[:3], group=example.group)
        notices += table.notices
        names.append(table.path.name)
    tasks = _merge_spellings_of_languages(tasks)
    for name in dict.fromkeys(name for name, _ in tasks):
        parts = [data for (other, _), data in tasks.items() if other == name]
        found = _tidy_labels(parts, f"{', '.join(names)}, labels")
        for data in parts:
            data.notices = list(dict.fromkeys(notices + found))
    return tasks


def _roles(columns: Mapping[str, str]) -> dict[str, tuple[str, ...]]:
    """A heading that the user gave one role has no other, and an empty one turns a role off."""
    for role in columns.keys() - _HEADINGS.keys():
        raise unknown("column role", role, _HEADINGS)
    taken = set(map(heading, columns.values()))
    roles = {
        role: tuple(name for name in names if heading(name) not in taken)
        for role, names in _HEADINGS.items()
    }
    return roles | {role: (name,) * bool(name) for role, name in columns.items()}


def _open(
    source: "Path | pd.DataFrame", columns: Mapping[str, str]
) -> tuple[Table, dict[str, int]]:
    roles = _roles(columns)
    needed = dict.fromkeys(["text", "label", *(role for role in columns if columns[role])])
    required = {role: roles[role] or (role,) for role in needed}
    try:
        is_file = isinstance(source, Path)
        table = (
            read_table(source, required)
            if isinstance(source, Path)
            else frame_table(source, required)
        )
    except NoHeader as error:
        raise NoHeader(f"{error} To name a column, use --set columns.label=HEADING.") from None
    if not table.rows:
        raise JaxprobeError(f"{table.path} has no rows below its header.")
    places = table.places(roles)
    for role in set(_PLACE_ROLES) & places.keys() - columns.keys():
        cells = list(filter(None, map(values.whole_number, table.column(places[role]))))
        if not cells or not all(map(str.isdecimal, cells)):
            del places[role]
    if ("start" in places) != ("end" in places):
        if columns.get("start") or columns.get("end"):
            raise JaxprobeError(f"{table.path}: a span needs both columns.start and columns.end.")
        places = {role: place for role, place in places.items() if role not in ("start", "end")}
    if "start" in places:
        places.pop("word", None)
        if is_file:
            table = read_table(table.path, required, keep_spaces=True)
    if "language" not in places:
        places.pop("script", None)
    table.notices.extend(_column_notices(table, places, columns))
    return table, places


def _column_notices(
    table: Table, places: Mapping[str, int], columns: Mapping[str, str]
) -> Iterator[str]:
    for role in ("word", "start", "group"):
        if role in places and role not in columns and heading(table.header[places[role]]) == role:
            yield (
                f"{table.path.name}: the column {table.header[places[role]]!r} serves as "
                f"columns.{role}. To ignore it, use --set columns.{role}="
            )
    others = [name for place, name in enumerate(table.header) if place not in places.values()]
    if unused := [name for name in others if not _ROW_NUMBERS.fullmatch(heading(name))]:
        yield (
            f"{table.path.name}: these columns are not used: {', '.join(unused)}. If one places a "
            "word or groups rows, name it in columns.word, columns.start and columns.end, or "
            "columns.group."
        )


def _table_rows(
    table: Table, places: Mapping[str, int], defaults: Mapping[str, str]
) -> Iterator[tuple[str, str, str | None, Example]]:
    """Each row's task, language, split and example."""
    texts = table.column(places["text"], strip=False)
    for (number, given), text in zip(table.select(places), texts, strict=True):
        cells = {**defaults, **given}
        try:
            code = ""
            if "language" in places:
                code = _language_of(cells["language"], cells.get("script", ""))
            split = SPLIT_SPELLINGS.get(cells["split"].lower())
            if "split" in places and not split and cells["split"] != "unsplit":
                raise ValueError(f"the split is {cells['split']!r}, not train, validation or test.")
            if not cells["task"]:
                raise ValueError("the task is empty.")
            span = _span(text, cells) if text.strip() else None
        except ValueError as error:
            raise fault_at(table.path, number, str(error)) from None
        group = values.whole_number(cells.get("group", ""))
        yield cells["task"], code, split, Example(text.strip(), cells["label"], span, group=group)


def _language_of(spelling: str, script: str) -> str:
    if spelling == "und":
        return spelling
    if (code := variety_code(spelling)) is None or is_glottocode(code):
        raise ValueError(f"{spelling!r} is not a language code or name.")
    return in_script(code, script)


def _span(text: str, cells: Mapping[str, str]) -> Span | None:
    """In the stripped text."""
    given = {role: values.whole_number(cells[role]) for role in _PLACE_ROLES if role in cells}
    for role, cell in given.items():
        if not cell.isdecimal():
            raise ValueError(f"the {role} is {cell!r}, not a position counted from 0.")
    if "word" in given:
        words = [word.span() for word in _WORD.finditer(text.strip())]
        if (index := int(given["word"])) >= len(words):
            raise ValueError(f"there is no word {index}: the {len(words)} words count from 0.")
        return words[index]
    if not given:
        return None
    start, end = int(given["start"]), int(given["end"])
    if end > len(text) or not (word := text[start:end].strip()):
        raise ValueError(
            f"characters {start} to {end} are no word of a text of {len(text)}. They count from 0, "
            "and the end is one past the last."
        )
    start = text.index(word, start) - (len(text) - len(text.lstrip()))
    return start, start + len(word)


def _merge_spellings_of_languages(tasks: Tasks) -> Tasks:
    """`de` and `deu_Latn` are one language. It keeps its full code, to set beside other files'."""
    names = distinct_codes(code for _, code in tasks)
    code_of = {name: code for code, name in names.items()}
    merged: Tasks = {}
    for (task, code), data in tasks.items():
        if (first := merged.setdefault((task, code_of[names[code]]), data)) is not data:
            for examples, more in zip(first.parts, data.parts, strict=True):
                examples += more
            first.skipped += data.skipped
    return merged


def _tidy_labels(tasks: Sequence[TaskData], where: str) -> list[str]:
    """Over all of a task's languages at once, so that their classes keep matching by name."""
    labels = [example.label for data in tasks for part in data.parts for example in part]
    gaps = values.gaps_among(set(labels))
    respelled = values.respellings(label for label in labels if label not in gaps)
    notices = values.respelling_notice(where, respelled)
    if gaps:
        notices.append(f"{where}: rows with {', '.join(sorted(gaps))} are left out as unlabelled.")
    # Among labels that are words or punctuation, `?` alone is still a missing value.
    _relabel(tasks, respelled | dict.fromkeys([*gaps, "?"], ""))
    return notices


def _relabel(tasks: Sequence[TaskData], changes: Mapping[str, str]) -> None:
    """An empty label leaves its rows out."""
    for data in tasks:
        for examples in data.parts:
            changed = [
                example._replace(label=changes[example.label])
                if example.label in changes
                else example
                for example in examples
            ]
            examples[:] = [example for example in changed if example.label]
            data.skipped += collections.Counter(unlabelled=len(changed) - len(examples))


def settled(data: TaskData, objective: str, where: Path) -> TaskData:
    """`data` without hidden test labels, once its labels are known to suit `objective`."""
    test = data.splits["test"]
    others = {example.label for part in data.parts if part is not test for example in part}
    if (
        test
        and all(values.whole_number(example.label) == _HIDDEN_LABEL for example in test)
        and _HIDDEN_LABEL not in map(values.whole_number, others)
    ):
        data.skipped["unlabelled"] += len(test)
        data.notices.append(
            f"{where}: every test label is -1, which marks hidden labels, so its {len(test):,} "
            "test rows are left out. Use --resplit to test on other rows."
        )
        test.clear()
    labels = [example.label for part in data.parts for example in part]
    if objective == "classes" and values.are_measurements(labels):
        raise JaxprobeError(
            f"{where} has {len(set(labels)):,} different numbers as labels, such as "
            f"{', '.join(list(dict.fromkeys(labels))[:3])}. To predict them, use "
            "--set objective=numbers. If they are classes, give them names."
        )
    if objective == "numbers":
        _relabel([data], _numbers(dict.fromkeys(labels), where))
    return data


def _numbers(labels: Mapping[str, None], where: Path) -> dict[str, str]:
    numbers = {}
    for label in labels:
        if (number := values.as_number(label)) is None:
            raise JaxprobeError(
                f"{where} has the label {label!r}, which is not a number. Correct it, or use "
                "--set objective=classes."
            )
        numbers[label] = number
    commas = [label for label in labels if "," in label]
    if commas and all(re.fullmatch(r"[-−]?[1-9]\d{0,2},\d{3}", label) for label in commas):
        raise JaxprobeError(
            f"{where}: the comma in the label {commas[0]!r} could mark thousands or decimals. "
            "Write numbers with a decimal point and no separator."
        )
    return numbers
