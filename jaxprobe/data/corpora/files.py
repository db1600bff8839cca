"""Working out what `--corpus` names, and reading it."""

import collections
import contextlib
import functools
import itertools
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from jaxprobe.data.corpora import tatoeba
from jaxprobe.data.corpora.corpus import Corpus, CorpusBuilder, hashes
from jaxprobe.data.io.table import Table, read_table
from jaxprobe.data.io.text import MAX_BYTES, Block, fault_at, opening_line, plain_name, read_blocks
from jaxprobe.data.io.values import gaps_among
from jaxprobe.data.io.workbook import is_workbook
from jaxprobe.data.languages import distinct_codes, in_script, variety_code
from jaxprobe.data.sameness import same_group
from jaxprobe.data.tfds.reading import is_prepared
from jaxprobe.data.tfds.stored import read_prepared_corpus
from jaxprobe.errors import JaxprobeError
from jaxprobe.system.hashing import digest, file_digest

# Raise this whenever the same files would give another corpus.
_CACHE_VERSION = 2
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

# FLORES and NTREX are parallel whatever the run needs. Other lists may never have been.
_PARALLEL_LISTS = "the parallel files"

# It takes a file's path, its lines unless it reads a table, and the corpus to add them to.
Reader = functools.partial[None]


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
    readers: dict[Path, Reader] = {path: functools.partial(_read_table, None)}
    if not is_workbook(path) and tatoeba.is_sentence_row(opening_line(path)):
        readers[path] = functools.partial(tatoeba.read_sentences)
        for sibling in filter(_is_links_file, sorted(path.parent.iterdir())):
            readers[sibling] = functools.partial(tatoeba.read_links)
    elif _PAIR_FILE.fullmatch(plain_name(path)) and not _has_header(path):
        return read_corpus_files([path], languages, cache_dir)
    return _read(readers, languages, cache_dir)


def read_corpus_files(
    files: Sequence[Path], languages: Collection[str] | None, cache_dir: Path | None = None
) -> Corpus:
    readers = {
        file: _reader_by_name(file) or functools.partial(_skip)
        for file in files
        if _may_be_data(file)
    }
    return _read(readers, languages, cache_dir)


def _read(
    readers: dict[Path, Reader], languages: Collection[str] | None, cache_dir: Path | None
) -> Corpus:
    entry = None
    builder = CorpusBuilder(languages)
    # Hashing and unpacking release the interpreter, so they go on beside the parsing.
    with ThreadPoolExecutor() as pool:
        if cache_dir is not None:
            stamps = list(pool.map(_stamp, readers, readers.values()))
            key = digest(_CACHE_VERSION, stamps, None if languages is None else list(languages))
            if corpus := Corpus.load(entry := cache_dir / "corpora" / f"{key}.npz"):
                return corpus
        for read in pool.map(_opened, readers, readers.values()):
            read(builder)
    corpus = builder.build()
    for series in corpus.list_lengths:
        if series.startswith(_PARALLEL_LISTS):
            corpus.check_aligned(series, corpus.sentences)
    if entry:
        with contextlib.suppress(OSError):  # a full disk costs only the time to parse again
            corpus.save(entry)
    return corpus


def _stamp(path: Path, reader: Reader) -> tuple[str, str]:
    with contextlib.suppress(OSError):  # its reader will say why
        if reader.func is not _skip and path.stat().st_size <= MAX_BYTES:
            return str(path.absolute()), file_digest(path)
    return str(path.absolute()), ""


def _opened(path: Path, reader: Reader) -> Callable[[CorpusBuilder], None]:
    if reader.func in (_read_table, _skip):
        return functools.partial(reader, path)
    return functools.partial(reader, path, read_blocks(path))


def _may_be_data(path: Path) -> bool:
    return path.is_file() and not re.match(r"\.|readme|licen[cs]e", path.name.lower())


def _has_header(path: Path) -> bool:
    names = re.split(r'[\s,;|"]', opening_line(path).lower())
    return bool(set(names) & set(_LANGUAGE["language"]))


def _is_links_file(path: Path) -> bool:
    return bool(re.fullmatch(r"(.+_)?links(\.[ct]sv)?", plain_name(path).lower()))


def _reader_by_name(path: Path) -> Reader | None:
    name = plain_name(path)
    if _is_links_file(path):
        return functools.partial(tatoeba.read_links)
    if re.fullmatch(r"(.+_)?sentences(\.[ct]sv)?", name.lower()):
        return functools.partial(tatoeba.read_sentences)
    if match := _PAIR_FILE.fullmatch(name.lower()):
        first, second = (variety_code(code) or code for code in match.groups()[:2])
        return functools.partial(tatoeba.read_pairs, (first, second))
    if re.fullmatch(r"(train|dev|test)\.tsv", name) and (code := variety_code(path.parent.name)):
        return functools.partial(_read_table, code)
    for pattern in _SENTENCE_LISTS:
        if (match := pattern.fullmatch(name)) and (code := variety_code(match["language"])):
            return functools.partial(_read_sentence_list, code, match["series"].lower())
    return None


def _skip(path: Path, corpus: CorpusBuilder) -> None:
    corpus.skipped["unrecognised_files"] += 1
    corpus.notices.append(f"Skipped {path}: its name is not that of a corpus file.")


def _read_sentence_list(
    code: str, series: str, path: Path, blocks: Iterable[Block], corpus: CorpusBuilder
) -> None:
    lines = [line for _, block in blocks for line in block]
    filled = list(filter(str.strip, lines))
    if filled and all("\tCC-BY" in line for line in filled):  # Anki's lists have such names too
        tatoeba.read_pairs(("en", code), path, [(1, lines)], corpus)
    elif filled and all("\t" in line.strip() for line in filled):
        raise JaxprobeError(f"{path} should have one sentence a line, but every line has a tab.")
    else:
        numbers = list(map(str, range(1, len(lines) + 1)))
        slots = hashes(zip(itertools.repeat(series), numbers))
        corpus.add(code, lines, numbers, slots, meanings=None if series == "txt" else slots)
        name = "the .txt files" if series == "txt" else f"{_PARALLEL_LISTS} {series}"
        blank_end = itertools.takewhile(lambda line: not line.strip(), reversed(lines))
        corpus.list_lengths[name][code] = len(lines) - len(list(blank_end))


def _read_table(folder_language: str | None, path: Path, corpus: CorpusBuilder) -> None:
    """SIB-200's files have no column for the language, which is their folder's."""
    if folder_language and not corpus.keeps(folder_language) and not _has_header(path):
        return
    table = read_table(path, _TEXT if folder_language else _LANGUAGE | _TEXT)
    if not table.places(_LANGUAGE):
        _add_table(table, [folder_language] * len(table.rows), corpus, is_one_of_many=True)
        return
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
    codes = list(map(code_of.__getitem__, spellings))
    _add_table(table, codes, corpus, is_one_of_many=folder_language is not None)


def _add_table(
    table: Table, codes: Sequence[str | None], corpus: CorpusBuilder, *, is_one_of_many: bool
) -> None:
    places = table.places(_TEXT | {name: (name,) for name in _ID_COLUMNS})
    texts, series = table.column(places["text"]), plain_name(table.path)
    columns = {name: _ids(table.column(places[name])) for name in _ID_COLUMNS if name in places}
    columns = {name: ids for name, ids in columns.items() if any(ids)}
    shared = [name for name, ids in columns.items() if is_one_of_many or _has_repeats(ids)]
    name_of, counts = distinct_codes(filter(None, codes)), collections.Counter[str | None]()
    ids = []
    for code in codes:
        counts[language := name_of.get(code or "")] += 1
        ids.append(str(counts[language]))
    # Ids that only number each language's rows may mean nothing more than their order does.
    are_links = bool(shared) and not _same_numbers(columns[shared[0]], ids)
    if shared:
        ids = columns[shared[0]]
        # Such a row could be anything's translation.
        if lacking := [at for at, id_ in enumerate(ids) if texts[at] and not id_]:
            corpus.skipped["without_id"] += len(lacking)
            corpus.notices.append(
                f"{table.path}: left out the rows with no {shared[0]} ({len(lacking):,}), such as "
                f"line {table.rows[lacking[0]][0]}."
            )
        codes, texts = list(itertools.compress(codes, ids)), list(itertools.compress(texts, ids))
        ids = list(filter(None, ids))
    else:
        corpus.list_lengths[series] |= {code: counts[name] for code, name in name_of.items()}
    links = {}
    # Ids that no two rows share say that there are no translations, unless they only count rows.
    numbers = list(map(str, range(1, len(ids) + 1)))
    if shared or all(_same_numbers(own, numbers) for own in columns.values()):
        links["slots"] = hashes(zip(itertools.repeat(series), ids))
    if shared and shared[0] in _LINKING_COLUMNS:
        links["meanings"] = links["slots"]
    elif are_links:
        corpus.link(links["slots"], hashes(texts))
    corpus.add_mixed(codes, texts, position=np.array(ids, object), **links)
    corpus.notices += table.notices


def _ids(cells: list[str]) -> list[str]:
    """One spelling for 7, 007 and 7.0, and none for a gap."""
    distinct = set(cells)
    plain = {cell: same_group(cell) for cell in distinct - gaps_among(distinct)}
    return [plain.get(cell, "") for cell in cells]


def _has_repeats(ids: list[str]) -> bool:
    return len(set(filled := list(filter(None, ids)))) < len(filled)


def _same_numbers(ids: list[str], numbers: list[str]) -> bool:
    """Whether they count from 1 or from 0."""
    return ids == numbers or ids == [str(int(number) - 1) for number in numbers]
