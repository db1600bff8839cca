"""Working out what `build_tasks --input` names, and reading it as trees.

TFDS stores what `str` makes of each parsed CoNLL-U field, and drops the IDs. So features look
like `{'Number': 'Sing'}`, and multiword tokens and empty nodes are the rows whose head is `None`.
"""

import contextlib
import functools
import itertools
import re
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from jaxprobe.data.io.text import plain_name, read_lines
from jaxprobe.data.languages import (
    base_language,
    distinct_codes,
    language_code,
    varieties_of,
    variety_code,
)
from jaxprobe.data.task_files.names import RECORD_NAME, folder_language
from jaxprobe.data.tfds.reading import find_datasets, read_records
from jaxprobe.data.treebanks.conllu import Line, Tree, is_word_line, read_conllu, trees_of
from jaxprobe.data.treebanks.raw_text import Parser, read_paragraphs
from jaxprobe.errors import JaxprobeError
from jaxprobe.system.progress import say, warn

_COLUMNS = ("tokens", "upos", "feats", "head", "deprel")
_NO_HEAD = ("None", "_")
_MOST_FURTHER_WORDS = 3
_FEATURE = re.compile(r"'([^']+)'[:,] '([^']*)'")  # in a dict, or in an OrderedDict's pairs


def read_ud_records(path: Path, skipped: Counter[str]) -> Iterator[Tree]:
    def fault(number: int, cause: str) -> JaxprobeError:
        return JaxprobeError(f"{path}, record {number}: {cause}")

    def lines() -> Iterator[Line]:
        for number, record in enumerate(read_records(path), 1):
            if missing := [name for name in _COLUMNS if not isinstance(record.get(name), list)]:
                raise fault(number, f"no {', '.join(missing)}. Expected universal_dependencies.")
            if len({len(record[name]) for name in _COLUMNS}) > 1:
                raise fault(number, "its columns differ in length.")
            if all(head in _NO_HEAD for head in record["head"]):
                skipped["without_heads"] += 1
            else:
                yield number, f"# text = {' '.join(record.get('text', '').split())}"
                for cells in _rows_of_record(record):
                    yield number, "\t".join(cell.replace("\t", " ") for cell in cells)

    return trees_of(path, lines(), fault, skipped)


def _rows_of_record(record: dict[str, Any]) -> Iterator[tuple[str, ...]]:
    """A contraction has two words, and any more that the written text does not go on with."""
    misc = record.get("misc") or [""] * len(record["tokens"])
    rows = zip(*(record[name] for name in _COLUMNS), misc, strict=True)
    kept = [row for row in rows if row[3] not in _NO_HEAD or row[1] in _NO_HEAD]
    rest: str | None = "".join(record.get("text", "").split())
    position = covered = 0
    for index, (form, tag, feats, head, deprel, note) in enumerate(kept):
        if position >= covered:
            squeezed = "".join(form.split())
            rest = rest[len(squeezed) :] if rest and rest.startswith(squeezed) else None
        if head in _NO_HEAD:
            later = itertools.takewhile(lambda row: row[3] not in _NO_HEAD, kept[index + 3 :])
            forms = ["".join(row[0].split()) for row in later][:_MOST_FURTHER_WORDS]
            ends = [bool(rest and rest.startswith(word)) for word in forms]
            more = len(forms) if rest == "" else 0
            if any(ends):
                more = ends.index(True)
            covered = position + 2 + more
            id_ = f"{position + 1}-{covered}"
        else:
            id_ = str(position := position + 1)
        yield id_, form, "_", tag, "_", _features(feats), str(head), deprel, "_", _features(note)


def _features(stored: str) -> str:
    return "|".join(map("=".join, _FEATURE.findall(stored))) or "_"


_NOT_A_CORPUS = re.compile(
    r"\.|readme|licen[cs]e|__MACOSX|not-to-release|.*\.udpipe$", re.IGNORECASE
)
_TREEBANK_NAME = re.compile(r"([a-z]{2,3})_[a-z0-9]+-ud-")  # as in fr_gsd-ud-dev.conllu
_SENTENCES_BETWEEN_MESSAGES = 50_000


class Input(NamedTuple):
    path: Path
    format: Literal["conllu", "text", "tfds"]
    language: str | None  # if its name, or its folder's, gives one


def find_inputs(paths: Sequence[Path], languages: Sequence[str]) -> dict[str, list[Input]]:
    """Each language's input. Files that are named after other languages are left out."""
    found = _with_distinct_codes(
        [source for path in paths for source in _inputs_in(path, languages)]
    )
    for language in languages:
        codes = varieties_of(language, {source.language or "" for source in found} - {""})
        if len(codes) > 1:
            raise JaxprobeError(
                f"The input has {language} in several varieties. Name them in --language: "
                f"{','.join(sorted(codes))}."
            )
        if (
            codes
            and codes[0] not in languages
            and base_language(codes[0]) == base_language(language)
        ):
            found = [s._replace(language=language) if s.language in codes else s for s in found]
    named = sorted({source.language for source in found if source.language})
    if len(languages) == 1 and len(named) <= 1:
        if named and named != list(languages):
            say(f"The input's names suggest {named[0]}, but --language is {languages[0]}.")
        return {languages[0]: found}
    if len(languages) > 1 and (unnamed := [source.path for source in found if not source.language]):
        raise JaxprobeError(
            f"Cannot tell the language of {unnamed[0]}. To build several languages at once, put "
            f"each one's files in a folder named after it, such as {languages[0]}/."
        )
    for language in languages:
        if language not in named:
            raise JaxprobeError(
                f"The input has no files for {language}, only for {', '.join(named)}."
            )
    if others := [language for language in named if language not in languages]:
        warn(f"Leaving out the files named after other languages: {', '.join(others)}.")
    return {
        code: [source for source in found if source.language in (code, None)] for code in languages
    }


def find_treebanks(path: Path) -> dict[str | None, list[Path]]:
    """The CoNLL-U files of each language, or under None of those whose names give none."""
    inputs = _with_distinct_codes(_inputs_in(path, ()))
    if len(inputs) == 1 and not inputs[0].language and path.is_file():
        inputs = [inputs[0]._replace(language=_language([path.name], ()))]
    treebanks: dict[str | None, list[Path]] = {}
    for source in inputs:
        if source.format == "conllu":
            treebanks.setdefault(source.language, []).append(source.path)
    if not treebanks:
        raise JaxprobeError(
            f"{path} holds no CoNLL-U. Expected files such as en_ewt-ud-train.conllu."
        )
    return treebanks


def _with_distinct_codes(inputs: Sequence[Input]) -> list[Input]:
    names = distinct_codes(source.language for source in inputs if source.language)
    return [source._replace(language=names.get(source.language or "")) for source in inputs]


def read_trees(
    inputs: Iterable[Input], parser: Parser | None, lengths: Container[int], skipped: Counter[str]
) -> Iterator[Tree]:
    """Of raw text, only sentences with one of `lengths` are parsed."""

    def trees_in(source: Input) -> Iterator[Tree]:
        if source.format == "conllu":
            return read_conllu(source.path, skipped)
        if source.format == "tfds":
            return read_ud_records(source.path, skipped)
        assert parser is not None
        return (
            tree for text in read_paragraphs(source.path) for tree in parser.trees(text, lengths)
        )

    count = 0
    for source in inputs:
        for tree in trees_in(source):
            yield tree
            if (count := count + 1) % _SENTENCES_BETWEEN_MESSAGES == 0:
                say(f"Read {count:,} sentences, and reached {source.path}")


def _inputs_in(path: Path, languages: Sequence[str]) -> list[Input]:
    if not path.exists():
        raise JaxprobeError(f"There is no {path}.")
    if not path.is_dir():
        if not path.is_file():
            raise JaxprobeError(f"{path} is not a regular file. Save the stream to a file first.")
        # A file given for one language is wanted, even if it is called tr.txt or te.txt.
        is_telling = len(languages) > 1 or _TREEBANK_NAME.match(path.name)
        parts = path.absolute().parts[-2:] if is_telling else ()
        return [Input(path, _format(path), _language(parts, languages))]
    if datasets := find_datasets(path):
        return [Input(data.folder, "tfds", _config_language(data.folder)) for data in datasets]
    is_named = functools.cache(lambda folder: bool(languages or folder_language(folder)))
    files = {}
    for file in _files_under(path, set()):
        folders = [(path / folder).absolute() for folder in file.relative_to(path).parents[::-1]]
        names = [folder.name for folder in folders if is_named(folder)]
        files[file] = _language([*names, file.name], languages)
    if not files:
        raise JaxprobeError(f"{path} holds no files to read.")
    # A treebank's folder also has its text, statistics and scripts.
    parsed = {language for file, language in files.items() if _has_conllu_name(file)}
    kept = [
        file
        for file, language in files.items()
        if _has_conllu_name(file) or not parsed or language not in {*parsed, None}
    ]
    if others := len(files) - len(kept):
        warn(f"Leaving out {others:,} files in {path} that lie beside .conllu files.")
    return [Input(file, _format(file), files[file]) for file in kept]


def _has_conllu_name(path: Path) -> bool:
    return plain_name(path).lower().endswith((".conllu", ".conll"))


def _files_under(folder: Path, above: set[Path]) -> Iterator[Path]:
    """Leaves out links that lead back up, and our own output."""
    above = above | {folder.resolve()}
    for entry in sorted(folder.iterdir()):
        if _NOT_A_CORPUS.match(entry.name):
            continue
        if not entry.is_dir():
            yield entry
        elif entry.resolve() not in above and not (entry / RECORD_NAME).exists():
            yield from _files_under(entry, above)


def _format(path: Path) -> Literal["conllu", "text"]:
    if _has_conllu_name(path):
        return "conllu"
    for _, line in read_lines(path):
        if line.strip() and not line.startswith("#"):
            return "conllu" if is_word_line(line) else "text"
    raise JaxprobeError(f"{path} holds no sentences.")


def _language(names: Sequence[str], wanted: Sequence[str]) -> str | None:
    """The language of a file, from its own name or else from the nearest folder's."""
    for name in reversed(names):
        if match := _TREEBANK_NAME.match(name):
            return language_code(match[1])
        stem = name.split(".")[0]
        if re.fullmatch("[A-Z]{2}", stem):  # WikiExtractor's folders: AA, AB, ...
            continue
        # Many short words, such as `dev` and `new`, are three-letter codes by chance.
        with contextlib.suppress(JaxprobeError):  # a name such as Dan, which could be either
            code = language_code(stem)
            if code and (code in map(base_language, wanted) or len(code) == 2):
                return variety_code(stem)
    return None


def _config_language(version_folder: Path) -> str | None:
    """TFDS keeps a treebank in a folder such as fr_gsd/1.0.2."""
    code, separator, _ = version_folder.absolute().parent.name.partition("_")
    return language_code(code) if separator and len(code) <= 3 else None
