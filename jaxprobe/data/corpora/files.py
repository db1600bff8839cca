"""Working out what `--corpus` names, and reading it."""

import collections
import contextlib
import functools
import itertools
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path

import numpy as np

from jaxprobe.data.corpora import tatoeba
from jaxprobe.data.corpora.corpus import Corpus, CorpusBuilder, hashes
from jaxprobe.data.io.table import Table, is_workbook, read_table
from jaxprobe.data.io.text import fault_at, opening_line, plain_name, read_all_lines
from jaxprobe.data.io.values import whole_number
from jaxprobe.data.languages import distinct_codes, in_script, variety_code
from jaxprobe.data.tfds.reading import is_prepared
from jaxprobe.data.tfds.stored import read_prepared_corpus
from jaxprobe.errors import JaxprobeError
from jaxprobe.system.hashing import digest

# Raise this whenever the same files would give another corpus.
_CACHE_VERSION = 1
_LANGUAGE = {"language": ("language", "lang")}
_TEXT = {"text": ("text", "sentence")}
# By preference. SIB-200's index_id and the UDHR's article are known to mark translations.
_ID_COLUMNS = ("sentence_id", "id", "index_id", "article")
_LINKING_COLUMNS = ("index_id", "article")
_NO_LANGUAGE = ("", "?", "\\N")
_SUBFOLDERS = (
    *("per_language/*/*", "*/*_sentences.tsv*", "*/*_links.tsv*"),  # Tatoeba
    *("dev/*", "devtest/*", "NTREX-128/*"),  # FLORES and NTREX
    *("*/train.tsv*", "*/dev.tsv*", "*/test.tsv*"),  # SIB-200
)
_CODE = "[a-z]{2,3}(?:_[a-z]{4})?"
_PAIR_FILE = re.compile(rf"({_CODE})-({_CODE})(_sentence_pairs)?\.tsv", re.IGNORECASE)
# Lists of one series are parallel: swh_Latn.dev, dev.swh_Latn, newstest2019-ref.fin.txt, fi.txt.
_SENTENCE_LISTS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        r"(?P<series>.+)-(src|ref)\.(?P<language>.+)\.txt",
        r"(?P<language>.+)\.(?P<series>txt|dev|devtest)",
        r"(?P<series>dev|devtest)\.(?P<language>[a-z]{3}_.+)",
    )
]

Reader = Callable[[CorpusBuilder], None]


def read_corpus(
    path: Path, languages: Collection[str] | None, cache_dir: Path | None = None
) -> Corpus:
    """Reads a folder of corpus files or TFDS data, one Tatoeba sentences file, or one table.

    With None for `languages`, it keeps every language that it finds. A language that the corpus
    has in several varieties comes back as those. `cache_dir` keeps the result for next time.
    """
    if is_prepared(path):
        return read_prepared_corpus(path, languages)
    if path.is_dir():
        files = [*sorted(path.iterdir()), *(f for p in _SUBFOLDERS for f in sorted(path.glob(p)))]
        files = [file for file in dict.fromkeys(files) if _may_be_data(file)]
        if any(map(_reader_by_name, files)):
            return read_corpus_files(files, languages, cache_dir)
        if len(files) != 1 or not re.search(r"\.(csv|tsv|xlsx)$", plain_name(files[0]).lower()):
            raise JaxprobeError(
                f"{path} holds no corpus. Expected a Tatoeba export, pair files such as "
                "eng-rus.tsv, files of sentences such as ru.txt, or one table."
            )
        path = files[0]
    readers: dict[Path, Reader] = {path: functools.partial(_read_table, path)}
    if not is_workbook(path) and tatoeba.is_sentence_row(opening_line(path)):
        readers[path] = functools.partial(tatoeba.read_sentences, path)
        for sibling in filter(_is_links_file, sorted(path.parent.iterdir())):
            readers[sibling] = functools.partial(tatoeba.read_links, sibling)
    elif _PAIR_FILE.fullmatch(plain_name(path)) and not _has_header(path):
        return read_corpus_files([path], languages, cache_dir)
    return _read(readers, languages, cache_dir)


def read_corpus_files(
    files: Sequence[Path], languages: Collection[str] | None, cache_dir: Path | None = None
) -> Corpus:
    readers = {
        file: _reader_by_name(file) or functools.partial(_skip, file)
        for file in files
        if _may_be_data(file)
    }
    return _read(readers, languages, cache_dir)


def _read(
    readers: dict[Path, Reader], languages: Collection[str] | None, cache_dir: Path | None
) -> Corpus:
    entry = None
    if cache_dir is not None:
        stamps = [(str(f.absolute()), f.stat().st_size, f.stat().st_mtime_ns) for f in readers]
        key = digest(_CACHE_VERSION, stamps, None if languages is None else list(languages))
        if corpus := Corpus.load(entry := cache_dir / "corpora" / f"{key}.npz"):
            return corpus
    builder = CorpusBuilder(languages)
    for reader in readers.values():
        reader(builder)
    corpus = builder.build()
    if entry:
        with contextlib.suppress(OSError):  # a full disk costs only the time to parse again
            corpus.save(entry)
    return corpus


def _may_be_data(path: Path) -> bool:
    return path.is_file() and not re.match(r"\.|readme|licen[cs]e", path.name.lower())


def _has_header(path: Path) -> bool:
    return bool(set(opening_line(path).lower().split()) & set(_LANGUAGE["language"]))


def _is_links_file(path: Path) -> bool:
    return bool(re.fullmatch(r"(.+_)?links(\.[ct]sv)?", plain_name(path).lower()))


def _reader_by_name(path: Path) -> Reader | None:
    name = plain_name(path)
    if _is_links_file(path):
        return functools.partial(tatoeba.read_links, path)
    if re.fullmatch(r"(.+_)?sentences(\.[ct]sv)?", name.lower()):
        return functools.partial(tatoeba.read_sentences, path)
    if match := _PAIR_FILE.fullmatch(name.lower()):
        first, second = (variety_code(code) or code for code in match.groups()[:2])
        return functools.partial(tatoeba.read_pairs, path, (first, second))
    if re.fullmatch(r"(train|dev|test)\.tsv", name) and (code := variety_code(path.parent.name)):
        return functools.partial(_read_language_table, path, code)
    for pattern in _SENTENCE_LISTS:
        if (match := pattern.fullmatch(name)) and (code := variety_code(match["language"])):
            return functools.partial(_read_sentence_list, path, code, match["series"].lower())
    return None


def _skip(path: Path, corpus: CorpusBuilder) -> None:
    corpus.skipped["unrecognised_files"] += 1
    corpus.notices.append(f"Skipped {path}: its name is not that of a corpus file.")


def _read_sentence_list(path: Path, code: str, series: str, corpus: CorpusBuilder) -> None:
    lines = read_all_lines(path)
    filled = list(filter(str.strip, lines))
    if filled and all("\tCC-BY" in line for line in filled):  # Anki's lists have such names too
        tatoeba.read_pairs(path, ("en", code), corpus)
    elif filled and all("\t" in line.strip() for line in filled):
        raise JaxprobeError(f"{path} should have one sentence a line, but every line has a tab.")
    else:
        numbers = list(map(str, range(1, len(lines) + 1)))
        corpus.add(code, lines, numbers, hashes(zip(itertools.repeat(series), numbers)))


def _read_language_table(path: Path, code: str, corpus: CorpusBuilder) -> None:
    """One of SIB-200's files, whose language is its folder's."""
    if corpus.keeps(code):
        table = read_table(path, _TEXT)
        _add_table(table, [code] * len(table.rows), corpus, is_one_of_many=True)


def _read_table(path: Path, corpus: CorpusBuilder) -> None:
    table = read_table(path, _LANGUAGE | _TEXT)
    if not any(table.column(table.places(_TEXT)["text"])):
        raise JaxprobeError(f"{path} has no sentences below its header.")
    places = table.places(_LANGUAGE | {"script": ("script",)})
    scripts = table.column(places["script"]) if "script" in places else [""] * len(table.rows)
    spellings = list(zip(table.column(places["language"]), scripts, strict=True))
    code_of = {}
    for spelling, script in dict.fromkeys(spellings):
        if (code := variety_code(spelling)) is None and spelling not in _NO_LANGUAGE:
            number = table.rows[spellings.index((spelling, script))][0]
            raise fault_at(path, number, f"{spelling!r} is not a language code or name.")
        code_of[spelling, script] = code and in_script(code, script)
    _add_table(table, list(map(code_of.__getitem__, spellings)), corpus, is_one_of_many=False)


def _add_table(
    table: Table, codes: Sequence[str | None], corpus: CorpusBuilder, *, is_one_of_many: bool
) -> None:
    places = table.places(_TEXT | {name: (name,) for name in _ID_COLUMNS})
    names = [name for name in _ID_COLUMNS if name in places]
    columns = [table.column(places[name]) for name in names]
    ids = [whole_number(next(filter(None, cells), "")) for cells in zip(*columns, strict=True)]
    # Ids that never repeat only number the rows. Then a language's nth row matches another's.
    ids_align = bool(ids) and all(ids) and (is_one_of_many or len(set(ids)) < len(ids))
    if not ids_align:
        name_of = distinct_codes(filter(None, codes))
        counters = collections.defaultdict[str | None, Iterator[int]](lambda: itertools.count(1))
        ids = [str(next(counters[name_of.get(code or "")])) for code in codes]
    slots = hashes(zip(itertools.repeat(plain_name(table.path)), ids))
    meanings = {"meanings": slots} if ids_align and names[0] in _LINKING_COLUMNS else {}
    texts = table.column(places["text"])
    corpus.add_mixed(codes, texts, position=np.array(ids, object), slots=slots, **meanings)
    corpus.notices += table.notices
