"""Finding the tasks that `--task_data` names, from the names of its files and folders."""

import contextlib
import dataclasses
import functools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING

from jaxprobe.data.io.table import NoHeader
from jaxprobe.data.io.text import plain_name
from jaxprobe.data.languages import (
    base_language,
    distinct_codes,
    english_name,
    language_code,
    variety_code,
)
from jaxprobe.data.task_files import formats
from jaxprobe.data.task_files.examples import (
    SENTEVAL_LANGUAGE,
    SPLITS,
    UNKNOWN_LANGUAGE,
    FoundTask,
    TaskData,
    task_name,
    task_order,
)
from jaxprobe.data.tfds.reading import is_prepared
from jaxprobe.data.tfds.stored import find_prepared_tasks
from jaxprobe.errors import JaxprobeError, first_line, newer_format, unknown
from jaxprobe.system.progress import warn

if TYPE_CHECKING:
    import pandas as pd

# What `build_tasks` writes beside a language's task files.
RECORD_NAME = "tasks.json"
TASKS_FORMAT_VERSION = 1
FRAME_TASK = "table"
_TASK_FILE = re.compile(r"(?!readme|licen[cs]e).+\.(txt|csv|tsv|xlsx)", re.IGNORECASE)
# `any` leaves the labels unjudged, for commands that train nothing.
_OBJECTIVES = ("classes", "numbers", "any")
# As in word-tasks/morphology/case_noun/Finnish.
_DEEPEST = 3


def find_tasks(
    source: "Path | pd.DataFrame",
    columns: Mapping[str, str] = MappingProxyType({}),
    objective: str = "classes",
) -> list[FoundTask]:
    """The tasks in a table, a file or a folder, one source for each task and language.

    `columns` maps roles such as `label` to a table's headings. A source's `read` refuses labels
    that do not suit `objective`. Files whose names tell their task and language wait for it too.
    """
    if objective not in _OBJECTIVES:
        raise unknown("objective", objective, _OBJECTIVES[:2])
    finder = _Finder(columns)
    if isinstance(source, Path):
        if not source.exists():
            raise JaxprobeError(f"There is no {source}.")
        found = list(finder.sources(source))
    else:
        tasks = formats.read_task_tables([(None, source)], FRAME_TASK, UNKNOWN_LANGUAGE, columns)
        found = list(_already_read(tasks, Path("The DataFrame")))
    if not found:
        raise JaxprobeError(
            f"{source} holds no sentence tasks. Expected files such as en/bigram_shift.txt, "
            "a folder of train.csv and test.csv, or a table with text and label columns."
        )
    names = distinct_codes(task.language for task in found)
    sources: dict[tuple[str, str], FoundTask] = {}
    for task in found:
        read = functools.partial(_read_settled, task, objective)
        task = task._replace(language=names[task.language], read=read)
        if (other := sources.setdefault((task.name, task.language), task)) is not task:
            raise JaxprobeError(
                f"{other.path} and {task.path} both hold {task.name} in {task.language}."
            )
    return sorted(sources.values(), key=lambda task: (task_order(task.name), task.language))


def _read_settled(source: FoundTask, objective: str) -> TaskData:
    return formats.settled(source.read(), objective, source.path)


def _already_read(tasks: formats.Tasks, path: Path) -> Iterator[FoundTask]:
    for (name, code), data in tasks.items():
        yield FoundTask(task_name(name), code, path, functools.partial(lambda own: own, data))


@dataclasses.dataclass(frozen=True)
class _Finder:
    columns: Mapping[str, str]

    def sources(self, path: Path) -> Iterator[FoundTask]:
        parent = path.absolute().parent
        if is_prepared(path):
            yield from find_prepared_tasks(path)
        elif not path.is_dir():
            yield from self._file(path, _own_language(parent), _is_among_languages(parent))
        elif (
            len(files := _split_files(path)) > 1
            or _are_xprobe(files)
            or (files and _names_language(path))
        ):
            if _names_language(path) and not _are_xprobe(files):
                yield self._language_of_task(path)
            else:
                is_sure = _are_xprobe(files) or _is_among_languages(parent)
                yield from self._task(path, _own_language(parent) if is_sure else None)
        else:
            yield from self._folder(path, _own_language(path.absolute()), _DEEPEST)

    def _folder(self, folder: Path, language: str | None, depth: int) -> Iterator[FoundTask]:
        """Its files are tasks. Its folders are tasks, languages, or further such folders."""
        entries = _entries(folder)
        split = [entry for entry in entries if _split_files(entry)]
        by_language = _are_languages(split) and not (folder / RECORD_NAME).exists()
        nested: list[FoundTask] = []
        for entry in filter(Path.is_dir, entries):
            if entry in split:
                nested += (
                    [self._language_of_task(entry)] if by_language else self._task(entry, language)
                )
            elif depth == _DEEPEST and (
                code := _recorded_language(entry) or _named_language(entry)
            ):
                nested += self._folder(entry, code, 0)
            elif depth and _holds_splits(entry, depth - 1):
                nested += self._folder(entry, None, depth - 1)
            elif depth == _DEEPEST and entry.name != "downstream":  # SentEval's other tasks
                warn(f"Skipping {entry}: its name is not that of a language.")
        for file in filter(_is_task_file, entries):
            try:
                yield from self._file(file, language, is_sure=True)
            except NoHeader:
                if not nested:
                    raise
                warn(f"Skipping {file}: it has no text and label columns.")
        yield from nested

    def _file(self, path: Path, language: str | None, is_sure: bool) -> Iterator[FoundTask]:
        """Unless `is_sure`, the name of the file's folder may be a language's by chance."""
        stem = Path(plain_name(path)).stem
        if formats.is_senteval_file(path):
            read = functools.partial(formats.read_senteval_file, path)
            default = SENTEVAL_LANGUAGE if task_name(stem) != stem else UNKNOWN_LANGUAGE
            yield FoundTask(task_name(stem), language or default, path, read)
            return
        code = language if language and is_sure else UNKNOWN_LANGUAGE
        tasks = formats.read_task_tables([(None, path)], stem, code, self.columns)
        for (_, found), data in tasks.items():
            if language and found == UNKNOWN_LANGUAGE:
                data.notices.append(
                    f"{path} is taken to be in no known language. If it is in "
                    f"{english_name(language)}, as its folder's name could mean, give --task_data "
                    "the folder, or add a language column."
                )
        yield from _already_read(tasks, path)

    def _task(self, folder: Path, language: str | None) -> Iterator[FoundTask]:
        """A folder of splits that is named after its task."""
        files, name, code = (
            _split_files(folder),
            folder.resolve().name,
            language or UNKNOWN_LANGUAGE,
        )
        if self._are_tables(files):
            tasks = formats.read_task_tables(list(files.items()), name, code, self.columns)
            yield from _already_read(tasks, folder)
        else:
            read = functools.partial(formats.read_headless_files, files)
            yield FoundTask(task_name(name), code, folder, read)
        if not _are_xprobe(files):
            for file in set(filter(_is_task_file, _entries(folder))) - set(files.values()):
                warn(f"Skipping {file}: its name is not that of a split.")

    def _language_of_task(self, folder: Path) -> FoundTask:
        """A folder of splits that is named after its language, in one named after the task."""
        name, code = folder.absolute().parent.resolve().name, _named_language(folder) or ""
        name = "POS" if name.lower() == "pos" else task_name(name)

        def read() -> TaskData:
            if not self._are_tables(files := _split_files(folder)):
                return formats.read_headless_files(files)
            tasks = formats.read_task_tables(list(files.items()), name, code, self.columns)
            if len(tasks) > 1:
                raise JaxprobeError(
                    f"{folder} is named after one language, but its tables hold several "
                    "languages or tasks. Put them in a folder with another name."
                )
            return next(iter(tasks.values()))

        return FoundTask(name, code, folder, read)

    def _are_tables(self, files: Mapping[str | None, Path]) -> bool:
        return not _are_xprobe(files) and formats.is_table(next(iter(files.values())), self.columns)


def _entries(folder: Path) -> list[Path]:
    return [entry for entry in sorted(folder.iterdir()) if not entry.name.startswith((".", "~$"))]


def _is_task_file(path: Path) -> bool:
    return path.is_file() and bool(_TASK_FILE.fullmatch(plain_name(path)))


def _split_files(folder: Path) -> dict[str | None, Path]:
    """A folder's files by split, in order. A lone training file is left for us to split."""
    files: dict[str, Path] = {}
    entries = _entries(folder) if folder.is_dir() else []
    for entry in entries:
        stem, _, ending = plain_name(entry).lower().partition(".")
        # tr.csv and te.csv could be Turkish and Telugu.
        endings = ("", "txt") if stem in formats.PARTITIONS else ("", "txt", "tsv", "csv", "xlsx")
        split = formats.SPLIT_SPELLINGS.get(stem) if ending in endings else None
        if split and entry.is_file() and files.setdefault(split, entry) != entry:
            raise JaxprobeError(f"{files[split]} and {entry} both hold the {split} split.")
    ordered: dict[str | None, Path] = {split: files[split] for split in SPLITS if split in files}
    if len(files) != 1 or _are_xprobe(ordered):
        return ordered
    if any(_is_task_file(entry) and entry not in files.values() for entry in entries):
        return {}  # it is one task among others
    return {None: files["train"]} if "train" in files else ordered


def _are_xprobe(files: Mapping[str | None, Path]) -> bool:
    return any(
        plain_name(path).removesuffix(".txt") in formats.PARTITIONS for path in files.values()
    )


def _holds_splits(folder: Path, depth: int) -> bool:
    folders = [entry for entry in _entries(folder) if entry.is_dir()] if depth else []
    return any(_split_files(entry) or _holds_splits(entry, depth - 1) for entry in folders)


def _named_language(folder: Path) -> str | None:
    if (name := folder.absolute().name) == "probing":
        return SENTEVAL_LANGUAGE
    return variety_code(name) if language_code(name) else None


def _is_plainly_language(folder: Path) -> bool:
    """Names such as `out`, `pos` and `bench` are those of small languages by chance."""
    with contextlib.suppress(JaxprobeError):
        code = _named_language(folder)
        return bool(code and (len(base_language(code)) == 2 or "-" in code))
    return False


def _are_languages(folders: Sequence[Path]) -> bool:
    return any(map(_is_plainly_language, folders)) and all(map(_named_language, folders))


def _is_among_languages(folder: Path) -> bool:
    """Whether a short name such as `cr` has a record or a neighbour to show it is a language."""
    with contextlib.suppress(OSError):
        neighbours = (
            other for other in _entries(folder.parent) if other != folder and other.is_dir()
        )
        is_spelled_out = len(folder.name) > 3 or (folder / RECORD_NAME).exists()
        return is_spelled_out or any(map(_is_plainly_language, neighbours))
    return False


def _names_language(folder: Path) -> bool:
    folder = folder.absolute()
    return _is_plainly_language(folder) and _is_among_languages(folder)


def _own_language(folder: Path) -> str | None:
    """For a folder that is given directly, or that holds what is."""
    named = _named_language(folder) if _is_plainly_language(folder) else None
    return _recorded_language(folder) or named


def _recorded_language(folder: Path) -> str | None:
    """`build_tasks` names a folder after its language, and leaves a record in it."""
    path = folder / RECORD_NAME
    if not path.is_file():
        return None
    try:
        record = json.loads(path.read_bytes())
        version = int(record["format_version"])
    except (ValueError, KeyError, TypeError) as error:
        raise JaxprobeError(f"{path} is not a jaxprobe record: {first_line(error)}") from error
    if version > TASKS_FORMAT_VERSION:
        raise newer_format(folder, version, TASKS_FORMAT_VERSION)
    return variety_code(str(record.get("language", folder.name)))
