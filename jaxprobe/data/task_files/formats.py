"""Task files whose lines have fixed fields: SentEval's, X-PROBE's, and words with their tags."""

import collections
import itertools
import re
from collections.abc import Sequence
from pathlib import Path

from jaxprobe.data.io.records import holds_records
from jaxprobe.data.io.table import heading, shown_row
from jaxprobe.data.io.text import (
    Row,
    fault_at,
    opening_line,
    plain_name,
    read_all_lines,
    read_fields,
    read_lines,
)
from jaxprobe.data.io.workbook import is_workbook
from jaxprobe.data.task_files.columns import Named, names_of, spellings, starts_with_headings
from jaxprobe.data.task_files.examples import MAX_WORDS_IN_A_SENTENCE, TaskData, word_examples
from jaxprobe.data.task_files.names import PARTITIONS, Files, are_xprobe
from jaxprobe.data.task_files.names import SPLIT_SPELLINGS as SPLIT_SPELLINGS
from jaxprobe.errors import JaxprobeError

_LINES_TO_JUDGE_BY = 1_000
_USUAL_WORDS_IN_A_SENTENCE = 200
_DOCUMENT_START = "-DOCSTART-"
_COMMENT = re.compile(r"# \S+( id)? = |# new(doc|par)")
_CONLLU_COLUMNS = 10


def layout_of(path: Path, columns: Named) -> str:
    """`senteval`; `tagged` words; `headless` sentences or target words; or else `table`."""
    name = plain_name(path).lower()
    if is_workbook(path) or holds_records(path) or name.endswith(".csv"):
        return "senteval" if name.endswith(".csv") and _is_senteval(path) else "table"
    if _is_senteval(path):
        return "senteval"
    line = opening_line(path)
    cells = set(map(heading, re.split("[\t,;|]", line)))
    has = [
        any(heading(one) in cells for one in spellings(role, columns) if not one.isdecimal())
        for role in ("text", "label")
    ]
    if all(has):
        return "table"
    if _are_tagged_words(path):
        return "tagged"
    fields = line.strip().split("\t")
    is_pair = len(fields) == 2 and (" " in fields[0] or " " not in fields[1].strip())
    is_target = len(fields) == 4 and fields[2].isdecimal() and fields[1] in fields[0]
    is_header = (any(has) and name.endswith(".tsv")) or (is_pair and _has_own_header(path))
    is_named = names_of(columns, "text") or names_of(columns, "label")
    return "headless" if (is_pair or is_target) and not is_header and not is_named else "table"


def _has_own_header(path: Path) -> bool:
    lines = (line for _, line in itertools.islice(read_lines(path), _LINES_TO_JUDGE_BY))
    rows = [line.strip().rpartition("\t") for line in lines if line.strip()]
    return bool(rows) and starts_with_headings([row[0] for row in rows], [row[2] for row in rows])


def _is_senteval(path: Path) -> bool:
    first, tab, _ = opening_line(path).partition("\t")
    return bool(tab) and first.strip() in PARTITIONS


def read_senteval_file(path: Path) -> TaskData:
    """Lines of partition, label, any extra fields, and last the sentence."""
    data = TaskData()
    for number, fields in read_fields(path):
        if len(fields) < 3 or fields[0].strip() not in PARTITIONS:
            raise fault_at(
                path, number, "expected tr, va or te, a label and a sentence, between tabs."
            )
        data.add(PARTITIONS[fields[0].strip()], fields[-1].strip(), fields[1])
    if not any(data.splits.values()):
        raise JaxprobeError(
            f"{path}: no line has both a label and, after its last tab, a sentence."
        )
    return data


def read_headless_files(files: Files) -> TaskData:
    """A file per split, of labelled sentences or of target words."""
    is_xprobe = are_xprobe(files)
    data = TaskData(keeps_test=not is_xprobe)
    for split, path in files:
        if not (rows := list(read_fields(path))):
            raise JaxprobeError(f"{path} is empty.")
        if len(rows[0][1]) == 4 and not is_xprobe:
            _add_target_words(data, split, path, rows)
            continue
        for number, fields in rows:
            if len(fields) != 2:
                raise fault_at(path, number, "expected a sentence, one tab and its label.")
            # X-PROBE's sentences are tokens between spaces, so outer ones mean nothing.
            data.add(split, fields[0].strip() if is_xprobe else fields[0], fields[1])
    return data


def _add_target_words(data: TaskData, split: str | None, path: Path, rows: Sequence[Row]) -> None:
    for number, fields in rows:
        if len(fields) != 4 or not fields[2].strip().isdecimal():
            cause = "expected a sentence, a word, its index and a label, between tabs."
            raise fault_at(path, number, cause)
        text, word, index, label = map(str.strip, fields)
        start = sum(len(before) + 1 for before in text.split(" ")[: int(index)])
        if not word or not f"{text} ".startswith(f"{word} ", start):
            raise fault_at(path, number, f"word {index}, counted from 0, is not {word!r}.")
        data.add(split, text, label, (start, start + len(word)))


def read_tagged_words(files: Files, word: str | None, label: str | None) -> TaskData:
    """A word and its tags on each line. `word` and `label` are columns' numbers, from 1."""
    data = TaskData(keeps_test=True)
    for split, path in files:
        if not (sentences := _sentences(read_all_lines(path))):
            raise JaxprobeError(f"{path} is empty.")
        places = _tagged_places(path, sentences[0], word, label)
        width = len(sentences[0][0][1])
        for rows in sentences:
            if len(rows) > MAX_WORDS_IN_A_SENTENCE:
                cause = f"over {MAX_WORDS_IN_A_SENTENCE:,} words with no empty line to end them."
                raise fault_at(path, rows[0][0], cause)
            for number, fields in rows:
                if len(fields) != width:
                    cause = f"expected a word and its tags in {width} columns: {shown_row(fields)}"
                    raise fault_at(path, number, cause)
            words, tags = ([fields[place] for _, fields in rows] for place in places)
            for example in word_examples(words, tags):
                data.append(split, example)
    return data


def _tagged_places(
    path: Path, rows: Sequence[Row], word: str | None, label: str | None
) -> list[int]:
    """The word comes first, or after its number. The label comes last."""
    first = rows[0][1]
    is_numbered = (
        len(first) > 2
        and all(re.fullmatch(r"[\d.-]+", row[0]) for _, row in rows)
        and first[0].startswith("1")
    )
    if is_numbered and len(first) == _CONLLU_COLUMNS and not label:
        raise JaxprobeError(f"{path} is a treebank. Read it with --config=syntax.")
    numbers = [word or ("2" if is_numbered else "1"), label or str(len(first))]
    for role, number in zip(("text", "label"), numbers, strict=True):
        if not (number.isdecimal() and 1 <= int(number) <= len(first)):
            raise JaxprobeError(
                f"{path} has a word on each line and no header. Its first row is: "
                f"{shown_row(first)}. Set columns.{role} to a number from 1 to {len(first)}."
            )
    return [int(number) - 1 for number in numbers]


def _sentences(lines: Sequence[str]) -> list[list[Row]]:
    """The runs of rows between blank lines, without comments and the marks of new documents."""
    sentences: list[list[Row]] = [[]]
    for number, line in enumerate(lines, 1):
        if not line.strip() or line.startswith(_DOCUMENT_START):
            if sentences[-1]:
                sentences.append([])
        elif sentences[-1] or not _COMMENT.match(line):
            fields = line.split("\t") if "\t" in line else list(filter(None, line.split(" ")))
            sentences[-1].append((number, fields))
    return sentences if sentences[-1] else sentences[:-1]


def _are_tagged_words(path: Path) -> bool:
    """Nearly all lines have one word first and equally many fields, and blank lines part them."""
    lines = [line for _, line in itertools.islice(read_lines(path), _LINES_TO_JUDGE_BY)]
    if any(line.startswith(_DOCUMENT_START) for line in lines):
        return True
    sentences = _sentences(lines)
    rows = [fields for rows in sentences for _, fields in rows]
    widths = collections.Counter(
        len(row) for row in rows if len(row) > 1 and not any(" " in field.strip() for field in row)
    )
    is_regular = 10 * max(widths.values(), default=0) > 9 * len(rows)
    count = len(sentences)
    return is_regular and 1 < count < len(rows) < count * _USUAL_WORDS_IN_A_SENTENCE
