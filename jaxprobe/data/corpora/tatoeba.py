"""Tatoeba's files: its exports, and lists of sentence pairs. Credit: https://tatoeba.org."""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np

from jaxprobe.data.corpora.corpus import CorpusBuilder, hashes
from jaxprobe.data.io.download import download
from jaxprobe.data.io.text import MAX_LINE_CHARACTERS, Block, fault_at
from jaxprobe.data.languages import base_language, is_glottocode, three_letter_code, variety_code
from jaxprobe.errors import JaxprobeError

# Tatoeba files these macrolanguages under their standard member, and Filipino as Tagalog.
_FILED_UNDER = {
    **{"zh": "cmn", "fa": "pes", "sw": "swh", "lv": "lvs", "ms": "zsm"},
    **{"no": "nob", "ne": "npi", "ku": "kmr", "fil": "tgl"},
}
_ID = "[0-9]{1,18}"
_CELL = r"[^\t\n]*"
_ESCAPE = re.compile(r"\\([\\\t\n])")
# In a MySQL dump a backslash escapes a line end, unless a row follows: then it is ordinary text.
# The last group catches any other line that is not blank.
_SENTENCE_ROW = re.compile(
    rf"^(?:({_ID})\t({_CELL})\t((?:[^\\\t\n]++|\\[\\\t]|\\\n(?!{_ID}\t{_CELL}\t)|\\)*+)|(.*\S.*))$",
    re.MULTILINE,
)
_LINK = re.compile(rf" *{_ID} *\t *{_ID} *")
# Tatoeba's id, text, id, text; Anki's text, text, attribution; and a spreadsheet's empty columns.
_LONG_PAIR = re.compile(
    rf"^(?:{_ID}\t({_CELL})\t{_ID}\t({_CELL})|({_CELL})\t({_CELL})\t(?:CC-BY{_CELL})?)\t*$",
    re.MULTILINE,
)
_QUOTED = re.compile(r'"(?:[^"]|"")*+"')


def download_sentences(base_url: str, languages: Iterable[str], folder: Path) -> list[Path]:
    return [
        _download(base_url, f"per_language/{code}/{code}_sentences.tsv.bz2", folder)
        for code in dict.fromkeys(map(_tatoeba_code, languages))
    ]


def _tatoeba_code(code: str) -> str:
    if is_glottocode(language := base_language(code)):
        raise JaxprobeError(f"Tatoeba has no Glottocodes. Write {code} as an ISO code.")
    return _FILED_UNDER.get(language) or three_letter_code(language)


def download_links(base_url: str, folder: Path) -> Path:
    return _download(base_url, "links.tar.bz2", folder)


def _download(base_url: str, name: str, folder: Path) -> Path:
    """Tatoeba rewrites its exports weekly, so there is no checksum, and the first copy is kept."""
    return download(f"{base_url.rstrip('/')}/{name}", folder / Path(name).name, starts_with=b"BZh")


def is_sentence_row(line: str) -> bool:
    return bool(re.match(rf"{_ID}\t{_CELL}\t", line))


def read_sentences(path: Path, blocks: Iterable[Block], corpus: CorpusBuilder) -> None:
    """Rows of id, language, text."""
    for first, lines in _whole_rows(path, blocks):
        if not (rows := _SENTENCE_ROW.findall(block := "\n".join(lines))):
            continue
        ids, spellings, texts, others = zip(*rows, strict=True)
        if any(others):
            start = next(row for row in _SENTENCE_ROW.finditer(block) if row[4]).start()
            number = first + block.count("\n", 0, start)
            raise fault_at(path, number, "expected an id, a language and a text, between tabs.")
        plain = [_ESCAPE.sub(r"\1", text) if "\\" in text else text for text in texts]
        code_of = {spelling: variety_code(spelling) for spelling in set(spellings)}
        codes = list(map(code_of.__getitem__, spellings))
        corpus.add_mixed(codes, plain, tatoeba_ids=np.fromiter(map(int, ids), np.int64))


def _whole_rows(path: Path, blocks: Iterable[Block]) -> Iterator[Block]:
    """Blocks that never end inside a sentence of several lines."""
    number, pending = 1, []
    for _, lines in blocks:
        pending += lines
        end = len(pending)
        while end and pending[end - 1].endswith("\\"):
            end -= 1
        yield number, pending[:end]
        number, pending = number + end, pending[end:]
        if sum(map(len, pending)) > MAX_LINE_CHARACTERS:
            raise fault_at(path, number, f"over {MAX_LINE_CHARACTERS:,} characters long.")
    yield number, pending


def read_links(path: Path, blocks: Iterable[Block], corpus: CorpusBuilder) -> None:
    """Rows of two ids. A link to a sentence that the export lacks still joins a chain."""
    for first, lines in blocks:
        try:
            if not _are_two_columns(list(filter(str.strip, lines))):
                raise ValueError("a line has not exactly one tab")
            ids = np.fromiter(map(int, _cells(lines)), np.int64)
        except (ValueError, OverflowError):
            number = _first_unlike(first, lines, _LINK.fullmatch)
            raise fault_at(path, number, "expected two ids with a tab between.") from None
        corpus.link_ids(ids[::2], ids[1::2])


def read_pairs(
    codes: tuple[str, str], path: Path, blocks: Iterable[Block], corpus: CorpusBuilder
) -> None:
    """Rows of text, text; Tatoeba's id, text, id, text; or Anki's text, text, attribution."""
    texts: list[str] = []
    for first, lines in blocks:
        if not _are_two_columns(lines):
            lines = _LONG_PAIR.sub(r"\1\3\t\2\4", "\n".join(lines)).split("\n")
            if not _are_two_columns(list(filter(str.strip, lines))):
                number = _first_unlike(first, lines, lambda line: line.count("\t") == 1)
                raise fault_at(path, number, "expected a sentence, one tab and its translation.")
        texts += _cells(lines)
    if _were_quoted(texts):
        texts = [text[1:-1].replace('""', '"') if '"' in text else text for text in texts]
    slots = hashes([path]) + np.arange(len(texts) // 2)
    if codes[0] == codes[1]:  # paraphrases, which keep the order of the file
        nodes = corpus.add(codes[0], texts)
        corpus.link(nodes[::2], nodes[1::2])
    else:
        corpus.link(*(corpus.add(codes[side], texts[side::2], slots=slots) for side in (0, 1)))


def _were_quoted(cells: list[str]) -> bool:
    """Tatoeba's quotation marks are text. A spreadsheet doubles them all, or quotes every cell."""
    if not all(_QUOTED.fullmatch(cell) for cell in cells if '"' in cell):
        return False
    return any('""' in cell for cell in cells) or all('"' in cell for cell in cells if cell)


def _are_two_columns(lines: list[str]) -> bool:
    return set(map(str.count, lines, itertools.repeat("\t"))) <= {1}


def _cells(lines: list[str]) -> list[str]:
    """Of the lines that are not blank, row after row."""
    text = "\t".join(filter(str.strip, lines))
    return text.split("\t") if text else []


def _first_unlike(first: int, lines: list[str], is_right: Callable[[str], object]) -> int:
    return next(at for at, line in enumerate(lines, first) if line.strip() and not is_right(line))
