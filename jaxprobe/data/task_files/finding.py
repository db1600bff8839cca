"""Finding the tasks that `--task_data` names: in a frame, a file, a folder or a hub data set."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any

from jaxprobe.data.io.hub import fetch_dataset
from jaxprobe.data.io.records import FRAME_PATH
from jaxprobe.data.io.table import NoHeader
from jaxprobe.data.languages import distinct_codes, english_name
from jaxprobe.data.task_files import formats, labels, names
from jaxprobe.data.task_files.columns import Named, names_of
from jaxprobe.data.task_files.examples import (
    SENTEVAL_LANGUAGE,
    TASK_FILES,
    UNKNOWN_LANGUAGE,
    FoundTask,
    TaskData,
    task_name,
    task_order,
)
from jaxprobe.data.task_files.names import RECORD_NAME as RECORD_NAME
from jaxprobe.data.task_files.names import TASKS_FORMAT_VERSION as TASKS_FORMAT_VERSION
from jaxprobe.data.task_files.names import Files
from jaxprobe.data.task_files.tables import Reading, read_task_tables, task_names
from jaxprobe.data.tfds.reading import is_prepared
from jaxprobe.data.tfds.stored import find_prepared_tasks
from jaxprobe.errors import JaxprobeError, unknown
from jaxprobe.system.progress import warn

FRAME_TASK = "table"
_OBJECTIVES = ("classes", "numbers", "any")
# As in word-tasks/morphology/case_noun/Finnish.
_DEEPEST = 3


def find_tasks(
    source: Any,
    columns: Named = MappingProxyType({}),
    objective: str = "classes",
    missing_labels: Sequence[str] | None = None,
    *,
    name: str = FRAME_TASK,
) -> list[FoundTask]:
    """The tasks at a path or an `hf://` address, or in a frame, whose task is called `name`.

    There is one for each task, language and domain. Its `read` refuses labels that do not suit
    `objective`. Files whose names tell their task and language are not opened until then.
    """
    if objective not in _OBJECTIVES:
        raise unknown("objective", objective, _OBJECTIVES[:2])
    finder = _Finder(Reading(columns, objective, missing_labels))
    if isinstance(source, str):
        found = finder.hub(source)
    elif not isinstance(source, Path):
        found = list(finder.tables(_frames(source), name, UNKNOWN_LANGUAGE, FRAME_PATH))
    elif source.exists():
        found = list(finder.sources(source))
    else:
        raise JaxprobeError(f"There is no {source}.")
    if not found:
        raise JaxprobeError(
            f"{source} holds no sentence tasks. Expected files such as en/bigram_shift.txt, "
            "a folder of train.csv and test.csv, or a table with text and label columns."
        )
    codes = distinct_codes(task.language for task in found)
    sources: dict[tuple[object, ...], FoundTask] = {}
    for task in found:
        task = task._replace(language=codes[task.language])
        key = task_order(task.name), task.language, task.domain
        if (other := sources.setdefault(key, task)) is not task:
            remedy = (
                " Rename one, or name its language." if task.language == UNKNOWN_LANGUAGE else ""
            )
            raise JaxprobeError(
                f"{other.path} and {task.path} both hold {task.name} in {task.language}.{remedy}"
            )
    return [sources[key] for key in sorted(sources)]


def _frames(source: Any) -> list[tuple[str | None, Any]]:
    if not isinstance(source, Mapping):
        return [(None, source)]
    frames = [(names.split_marked(str(key)), frame) for key, frame in source.items()]
    if len(frames) == 1:
        return [(None, frames[0][1])]
    for key, (split, _) in zip(source, frames, strict=True):
        if not split:
            raise JaxprobeError(
                f"The data set's split {key!r} is not train, validation or test. Remove it."
            )
    return sorted(frames, key=lambda pair: pair[0] == "test")


@dataclasses.dataclass(frozen=True)
class _Finder:
    reading: Reading

    def hub(self, address: str) -> list[FoundTask]:
        path, name = fetch_dataset(address)
        # The cache calls the top folder after its commit, and the hub puts splits in `data`.
        nameless = {
            *("data", "default", "plain_text"),
            *(one.name for one in (path, *path.parents) if one.parent.name == "snapshots"),
        }
        return [
            task._replace(name=name) if task.name in nameless else task
            for task in self.sources(path)
        ]

    def sources(self, path: Path) -> Iterator[FoundTask]:
        if is_prepared(path):
            for task in find_prepared_tasks(path):
                yield self._lazy(
                    task.name, task.language, task.path, functools.partial(self._as_table, task)
                )
            return
        around = names.folder_language(path.absolute().parent, needs_neighbour=True)
        files = names.split_files(path)
        if not path.is_dir():
            yield from self._file(path, around)
        elif names.are_xprobe(files):
            yield from self._task(path, names.folder_language(path.absolute().parent))
        elif files and names.folder_language(path, needs_neighbour=True):
            yield from self._language_of_task(path)
        elif len(files) > 1:
            yield from self._task(path, around)
        else:
            yield from self._folder(path, names.folder_language(path), _DEEPEST)

    def _as_table(self, prepared: FoundTask) -> TaskData:
        """Preparing keeps labels that could be gaps, so they are asked about now."""
        data = prepared.read()
        if prepared.name not in TASK_FILES:
            labels.tidy_labels([data], prepared.name, *self.reading[1:])
        return data

    def _folder(self, folder: Path, language: str | None, depth: int) -> Iterator[FoundTask]:
        """Its files are tasks. Its folders are tasks, languages, or further such folders."""
        entries = names.entries(folder)
        split = [entry for entry in entries if names.split_files(entry)]
        by_language = (
            all(map(names.named_language, split))
            and any(map(names.folder_language, split))
            and not (folder / RECORD_NAME).exists()
        )
        found: list[FoundTask] = []
        for entry in filter(Path.is_dir, entries):
            if entry in split:
                found += (
                    self._language_of_task(entry) if by_language else self._task(entry, language)
                )
            elif depth == _DEEPEST and (
                (code := names.folder_language(entry)) or names.named_language(entry)
            ):
                found += self._folder(entry, code, 0)
            elif depth and _holds_splits(entry, depth - 1):
                found += self._folder(entry, None, depth - 1)
            elif depth == _DEEPEST and entry.name != "downstream":  # SentEval's other tasks
                warn(f"Skipping {entry}: its name is not that of a language.")
        marked = names.marked_tasks(folder)
        for (name, code), files in marked.items():
            found += self._files(files, name, code or language or UNKNOWN_LANGUAGE, folder)
        taken = {file for files in marked.values() for _, file in files}
        refused: dict[Path, NoHeader] = {}
        has_folders = bool(found)
        for file in filter(names.is_task_file, entries):
            try:
                found += self._file(file, language) if file not in taken else ()
            except NoHeader as error:
                # Beside tasks, a JSON file is likelier to be their notes than one of them.
                if not has_folders and file.suffix != ".json":
                    raise
                refused[file] = error
        if refused and not found:
            raise next(iter(refused.values()))
        for file in refused:
            warn(f"Skipping {file}: it has no text and label columns.")
        yield from found

    def _file(self, path: Path, language: str | None) -> Iterator[FoundTask]:
        stem = names.task_stem(path)
        layout = formats.layout_of(path, self.reading.columns)
        if layout == "senteval":
            default = SENTEVAL_LANGUAGE if task_name(stem) != stem else UNKNOWN_LANGUAGE
            read = functools.partial(formats.read_senteval_file, path)
            yield self._lazy(stem, language or default, path, read)
            return
        code = language or UNKNOWN_LANGUAGE
        # By itself, a file of two columns could have either first, or a header of its own.
        read_files = self._files if layout == "tagged" else self.tables
        for task in read_files([(None, path)], stem, code, path):
            if (
                task.language == UNKNOWN_LANGUAGE
                and len(doubted := names.named_language(path.absolute().parent) or "") == 2
            ):
                warn(
                    f"{path} is taken to be in no known language. If it is in "
                    f"{english_name(doubted)}, as its folder's name could mean, add a language "
                    "column, or spell out the folder's name."
                )
            yield task

    def _task(self, folder: Path, language: str | None) -> Iterator[FoundTask]:
        """A folder of splits that is named after its task."""
        files = names.split_files(folder)
        yield from self._files(files, folder.resolve().name, language or UNKNOWN_LANGUAGE, folder)
        if not names.are_xprobe(files):
            for file in sorted(
                set(filter(names.is_task_file, names.entries(folder))) - {file for _, file in files}
            ):
                warn(f"Skipping {file}: its name is not that of a split.")

    def _language_of_task(self, folder: Path) -> Iterator[FoundTask]:
        """A folder of splits that is named after its language, in one named after the task."""
        name, code = folder.absolute().parent.resolve().name, names.named_language(folder) or ""
        name = "POS" if name.lower() == "pos" else name
        if names_of(self.reading.columns, "domain"):
            yield from self._files(names.split_files(folder), name, code, folder)
            return
        own_names = task_names(name, self.reading.columns)

        @functools.cache
        def opened() -> list[FoundTask]:
            return list(self._files(names.split_files(folder), name, code, folder))

        def read(place: int) -> TaskData:
            if len(opened()) != len(own_names):
                raise JaxprobeError(
                    f"{folder} is named after one language, but its tables hold several "
                    "languages or tasks. Put them in a folder with another name."
                )
            return opened()[place].read()

        for place, own in enumerate(own_names):
            yield FoundTask(task_name(own), code, folder, functools.partial(read, place))

    def _files(self, files: Files, name: str, language: str, where: Path) -> Iterator[FoundTask]:
        columns = self.reading.columns
        layout = "headless" if names.are_xprobe(files) else formats.layout_of(files[0][1], columns)
        if layout == "headless":
            yield self._lazy(
                name, language, where, functools.partial(formats.read_headless_files, files)
            )
        elif layout == "tagged":
            word = next(iter(names_of(columns, "text")), None)
            tags = names_of(columns, "label") or (None,)
            for own, tag in zip(task_names(name, columns), tags, strict=True):
                read = functools.partial(formats.read_tagged_words, files, word, tag)
                yield self._lazy(own, language, where, read)
        elif layout == "senteval":
            for _, file in files:
                yield from self._file(file, language)
        else:
            yield from self.tables(files, name, language, where)

    def tables(
        self, sources: Sequence[tuple[str | None, Any]], name: str, language: str, where: Path
    ) -> Iterator[FoundTask]:
        for key, read in read_task_tables(sources, name, language, self.reading).items():
            yield FoundTask(task_name(key.task), key.language, where, read, key.domain)

    def _lazy(
        self, name: str, language: str, where: Path, read: Callable[[], TaskData]
    ) -> FoundTask:
        """Of a format in which every label is as it is written."""

        def settled() -> TaskData:
            labels.drop_hidden_test(data := read(), str(where))
            labels.drop_labels([data], self.reading.missing_labels or ())
            labels.suit_objective([data], str(where), self.reading.objective)
            return data

        return FoundTask(task_name(name), language, where, settled)


def _holds_splits(folder: Path, depth: int) -> bool:
    folders = [entry for entry in names.entries(folder) if entry.is_dir()] if depth else []
    return bool(names.marked_tasks(folder)) or any(
        names.split_files(entry) or _holds_splits(entry, depth - 1) for entry in folders
    )
