"""From the rows of task tables to examples: sentences, words, pairs and conversations."""

import collections
import functools
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from jaxprobe.data.io.records import Nested
from jaxprobe.data.io.table import NoHeader, Table, heading
from jaxprobe.data.io.values import respellings, whole_number
from jaxprobe.data.languages import distinct_codes, in_script, is_glottocode, variety_code
from jaxprobe.data.task_files import labels
from jaxprobe.data.task_files.columns import Named, names_of, open_table
from jaxprobe.data.task_files.examples import (
    MAX_WORDS_IN_A_SENTENCE,
    Example,
    Span,
    TaskData,
    word_examples,
)
from jaxprobe.data.task_files.names import split_marked

# A no-break space joins its neighbours into one word.
_WORD = re.compile("[\\S\u00a0\u2007\u202f]+")
_DECIMAL_COMMA = re.compile(r"[-−]?\d+,(\d\d?|\d{4,})")
_TRUTHS = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}
_SPEAKERS = {"human": "user", "gpt": "assistant"}

Value = TypeVar("Value")


class Reading(NamedTuple):
    """The config's keys that say how files are read."""

    columns: Named
    # `any` leaves the labels unjudged, for commands that train nothing.
    objective: str = "classes"
    missing_labels: Sequence[str] | None = None


class Key(NamedTuple):
    task: str
    language: str
    domain: str = ""


def task_names(task: str, columns: Named) -> list[str]:
    """Several label columns are tasks of their own, called after their headings."""
    names = names_of(columns, "label")
    if len(names) < 2:
        return [task]
    return [f"column {name}" if name.isdecimal() else name for name in names]


def read_task_tables(
    sources: Sequence[tuple[str | None, Any]], task: str, language: str, reading: Reading
) -> dict[Key, Callable[[], TaskData]]:
    """Each path or frame comes with its split, if its name gives one.

    `task` and `language` stand in for columns that the tables lack. A task's labels are judged
    only once it is asked for.
    """
    tasks: dict[Key, TaskData] = collections.defaultdict(lambda: TaskData(keeps_test=True))
    notices, names, may_have_commas = [], [], False
    for split, source in sources:
        try:
            table, places = open_table(source, reading.columns)
        except NoHeader:
            if split != "test" or not tasks:
                raise
            table, places = open_table(source, {**reading.columns, "label": ""}, ["text"])
            notices.append(f"{table.path.name}: left out, for lack of labels.")
            continue
        _add_rows(tasks, table, places, Key(task, language), split, reading.columns)
        notices += table.notices
        names.append(table.path.name)
        may_have_commas |= reading.objective == "numbers" and _may_have_commas(table)
    tasks = _merge_spellings_of_languages(tasks)
    by_name = collections.defaultdict(list)
    notices = _once_each(notices)
    for key, data in tasks.items():
        data.notices = list(notices)
        by_name[key.task].append(data)

    @functools.cache
    def settle(name: str) -> None:
        where = ", ".join(names) if name == task else f"{name} in {', '.join(names)}"
        labels.tidy_labels(by_name[name], where, reading.objective, reading.missing_labels)
        labels.suit_objective(by_name[name], where, reading.objective, may_have_commas)

    def read(key: Key) -> TaskData:
        settle(key.task)
        return tasks[key]

    return {key: functools.partial(read, key) for key in tasks}


def _once_each(notices: Sequence[str]) -> list[str]:
    """What is said of several files is said once, after all their names."""
    files = collections.defaultdict(list)
    for notice in dict.fromkeys(notices):
        file, _, said = notice.partition(": ")
        files[said].append(file)
    return [f"{', '.join(names)}: {said}" for said, names in files.items()]


def _may_have_commas(table: Table) -> bool:
    cells = (cell for _, cells in table.rows for cell in cells)
    return table.delimiter == ";" or (
        bool(table.delimiter) and any(map(_DECIMAL_COMMA.fullmatch, cells))
    )


def _add_rows(
    tasks: dict[Key, TaskData],
    table: Table,
    places: Mapping[str, int],
    own: Key,
    own_split: str | None,
    columns: Named,
) -> None:
    def column(role: str, parse: Callable[[str], Value], default: Value) -> list[Value]:
        """Each distinct cell is parsed once."""
        if role not in places:
            return [default] * len(table.rows)
        cells, parsed = table.column(places[role]), {}
        for cell in dict.fromkeys(cells):
            try:
                parsed[cell] = parse(cell)
            except ValueError as error:
                raise table.fault(table.rows[cells.index(cell)][0], str(error)) from None
        return list(map(parsed.__getitem__, cells))

    marked = table.header[places["split"]] if "split" in places else ""
    splits = column("split", functools.partial(parse_split, marked), own_split)
    codes = column("language", parse_language, own.language)
    codes = list(map(functools.cache(in_script), codes, column("script", str, "")))
    domains = column("domain", functools.partial(_filled, "domain"), "")
    domains = list(map(respellings(domains).get, domains, domains))
    groups = column("group", whole_number, "")
    named_tasks = column("task", functools.partial(_filled, "task"), "")
    label_roles = [f"label {name}" for name in names_of(columns, "label")] or ["label"]
    examples_of = _example_maker(table, places)
    for name, role in zip(task_names("", columns), label_roles, strict=True):
        rows = zip(
            table.rows,
            table.column(places[role], strip=False),
            named_tasks,
            codes,
            domains,
            splits,
            groups,
            strict=True,
        )
        for row, label, task, code, domain, split, group in rows:
            data = tasks[Key(f"{task} {name}".strip() or own.task, code, domain)]
            try:
                for example in examples_of(row[1], label, group):
                    data.append(split, example)
            except ValueError as error:
                raise table.fault(row[0], str(error)) from None


def _example_maker(
    table: Table, places: Mapping[str, int]
) -> Callable[[Sequence[str], str, str], Iterator[Example]]:
    """A function from a row's cells, label and group to its examples."""
    table.column(max(places.values()))  # which refuses a row that is too short
    is_chat = heading(table.header[places["text"]]) in ("messages", "conversations")
    first, second = (
        {role: places[role] for role in (f"word{n}", f"start{n}", f"end{n}") if role in places}
        for n in ("", "2")
    )

    def examples_of(cells: Sequence[str], label: str, group: str) -> Iterator[Example]:
        text = cells[places["text"]]
        text2 = cells[places["text2"]] if "text2" in places else None
        if isinstance(text, Nested) or (is_chat and text.lstrip().startswith("[")):
            yield from _list_examples(text, label, group)
        elif isinstance(label, Nested) or isinstance(text2, Nested):
            raise ValueError("a list or an object stands where one label or text should.")
        elif (first or second) and text.strip() and label.strip() and text2 != "":
            span = parse_span(text, {role: cells[at] for role, at in first.items()})
            head = parse_span(text2 or text, {role: cells[at] for role, at in second.items()})
            if head and not span:
                raise ValueError("the second word has a place, and the first has none.")
            yield Example(text, label.strip(), span, head, group, text2)
        else:
            yield Example(text, label.strip(), None, None, group, text2)

    return examples_of


def _list_examples(text: str, label: str, group: str) -> list[Example]:
    """Of a conversation with one label, or of a sentence's words with a label for each."""
    try:
        items = json.loads(text)
    except (ValueError, RecursionError):
        raise ValueError(
            'the messages are not JSON, as [{"role": "user", "content": "Hi"}] is.'
        ) from None
    if items and isinstance(items, list) and all(isinstance(item, str) for item in items):
        if len(items) > MAX_WORDS_IN_A_SENTENCE:
            raise ValueError(f"over {MAX_WORDS_IN_A_SENTENCE:,} words. Split it into sentences.")
        tags = json.loads(label) if isinstance(label, Nested) else None
        if not isinstance(tags, list) or len(tags) != len(items):
            raise ValueError(f"a list of {len(items)} words needs a list of as many labels.")
        return word_examples(items, ["" if tag is None else str(tag) for tag in tags], group)
    if isinstance(label, Nested) and items:
        raise ValueError("a conversation has one label, and not a list.")
    messages = tuple(map(_message, items if isinstance(items, list) else [items]))
    shown = "\n".join(f"{role}: {content}" for role, content in messages)
    return [Example(shown, label.strip(), group=group, messages=messages)]


def _message(item: Any) -> tuple[str, str]:
    match item:
        case {"role": str(role), "content": str(content)}:
            return role, content
        case {"from": str(role), "value": str(content)}:
            return _SPEAKERS.get(role, role), content
    raise ValueError(
        'each message needs a role and a text, as {"role": "user", "content": "Hi"} has.'
    )


def _filled(role: str, cell: str) -> str:
    if not cell:
        raise ValueError(f"the {role} is empty.")
    return cell


def parse_split(header: str, cell: str) -> str | None:
    """Under a heading such as `is_test`, a cell is true or false."""
    if (is_so := _TRUTHS.get(whole_number(cell).lower())) is not None and (
        asked := split_marked(header)
    ):
        return asked if is_so else ("test" if asked == "train" else "train")
    if not (split := split_marked(cell)) and cell != "unsplit":
        raise ValueError(
            f"the split is {cell!r}, not train, validation or test. To ignore the column, use "
            "--set columns.split="
        )
    return split


def parse_language(spelling: str) -> str:
    if spelling == "und":
        return spelling
    if (code := variety_code(spelling)) is None or is_glottocode(code):
        raise ValueError(f"{spelling!r} is not a language code or name.")
    return code


def parse_span(text: str, cells: Mapping[str, str]) -> Span | None:
    """From a word's number, or its start and its end. Spaces at its edges are no part of it."""
    positions = []
    for role, cell in cells.items():
        if not (position := whole_number(cell.strip())).isdecimal():
            raise ValueError(
                f"the {role} is {cell!r}, not a position counted from 0. Correct it, or to label "
                f"whole sentences, use --set columns.{role}="
            )
        positions.append(int(position))
    if len(positions) == 1:
        words = [word.span() for word in _WORD.finditer(text) if word[0].strip()]
        if positions[0] >= len(words):
            raise ValueError(
                f"there is no word {positions[0]}: the {len(words)} words count from 0."
            )
        positions = list(words[positions[0]])
    if not positions:
        return None
    start, end = positions
    if end > len(text) or not (word := text[start:end].strip()):
        raise ValueError(
            f"characters {start} to {end} are no word of a text of {len(text)}. They count from 0, "
            "and the end is one past the last."
        )
    start = text.index(word, start)
    return start, start + len(word)


def _merge_spellings_of_languages(tasks: dict[Key, TaskData]) -> dict[Key, TaskData]:
    """`de` and `deu_Latn` are one language. It keeps its full code, to set beside other files'."""
    names = distinct_codes(key.language for key in tasks)
    code_of = {name: code for code, name in names.items()}
    merged: dict[Key, TaskData] = {}
    for key, data in tasks.items():
        key = key._replace(language=code_of[names[key.language]])
        if (first := merged.setdefault(key, data)) is not data:
            for examples, more in zip(first.parts, data.parts, strict=True):
                examples += more
            first.skipped += data.skipped
    return merged
