"""What the names of files and folders say about splits and languages."""

import collections
import contextlib
import functools
import json
import re
from collections.abc import Sequence
from pathlib import Path

from jaxprobe.data.io.text import opening_text, plain_name
from jaxprobe.data.languages import base_language, language_code, variety_code
from jaxprobe.data.task_files.examples import SENTEVAL_LANGUAGE, SPLITS, TASK_FILES
from jaxprobe.errors import JaxprobeError, first_line, newer_format

# What `build_tasks` writes beside a language's task files.
RECORD_NAME = "tasks.json"
TASKS_FORMAT_VERSION = 1
PARTITIONS = {"tr": "train", "va": "validation", "te": "test"}
SPLIT_SPELLINGS = (
    PARTITIONS
    | dict.fromkeys(("train", "training"), "train")
    | dict.fromkeys(("validation", "valid", "val", "dev", "development", "testa"), "validation")
    | dict.fromkeys(("test", "testing", "testb"), "test")
)
_MARKS = SPLIT_SPELLINGS | {"trial": "validation", "devtest": "test"}
_ENDING = re.compile(r"\.(txt|csv|tsv|xlsx|jsonl?|ndjson|parquet|conll|data)$", re.IGNORECASE)
_NO_TASK = re.compile(rf"(readme|licen[cs]e).*|{RECORD_NAME}|dataset_infos?\.json", re.IGNORECASE)
_HOLDS_OBJECTS = re.compile(r'\[\s*\{|\}\s*\{|^\{".{500}')
_SHARD = re.compile(r"[-_]\d+-of-\d+(-[0-9a-f]+)?$")
# Codes that are seldom a folder's name for another reason, as `sc`, `ml`, `my` and `it` are.
_ONLY_LANGUAGES = {
    *("ar", "bg", "cs", "da", "de", "el", "en", "es", "et", "eu", "fa", "fi", "fr", "he", "hi"),
    *("hu", "ja", "ko", "nl", "pl", "pt", "ro", "ru", "sv", "th", "tr", "uk", "ur", "vi", "zh"),
}

# A task's files, each with its split if its name gives one.
Files = list[tuple[str | None, Path]]


@functools.cache
def split_marked(mark: str) -> str | None:
    """`test` for `TEST`, `test_matched` or `is_test`."""
    splits = {_MARKS.get(word) for word in re.findall("[a-z]+", mark.lower())} - {None}
    return splits.pop() if len(splits) == 1 else None


def entries(folder: Path) -> list[Path]:
    return [entry for entry in sorted(folder.iterdir()) if not entry.name.startswith((".", "~$"))]


def is_task_file(path: Path) -> bool:
    name = plain_name(path)
    if not (path.is_file() and _ENDING.search(name)) or _NO_TASK.fullmatch(name):
        return False
    # JSON beside task files is often their notes, such as a list of classes or a few counts.
    return not name.endswith(".json") or bool(_HOLDS_OBJECTS.search(opening_text(path)))


def split_files(folder: Path) -> Files:
    """Those that are called after a split alone. A lone training file is left for us to split."""
    files = _in_order([(split, file) for file, split, rest in _marked(folder) if not rest])
    splits = {split for split, _ in files}
    if len(splits) != 1 or are_xprobe(files):
        return files
    if set(filter(is_task_file, entries(folder))) - {file for _, file in files}:
        return []  # it is one task among others
    return [(None, file) for _, file in files] if "train" in splits else files


def marked_tasks(folder: Path) -> dict[tuple[str, str | None], Files]:
    """Files such as `stsb-en-train.csv` and `eng.testa`, by their task and any language.

    A name gives a language only if other files differ from it in just that.
    """
    everything = _marked(folder)
    marked = [(file, split, rest) for file, split, rest in everything if rest]
    readings = {}
    for _, _, rest in marked:
        words = re.split(r"[-_. ]", rest)
        codes = {
            word for word in words if len(word) == 2 and word.islower() and language_code(word)
        }
        if len(codes) == 1:
            readings[rest] = "-".join(word for word in words if word not in codes), codes.pop()
    rivals = collections.defaultdict(set)
    for name, code in readings.values():
        rivals[name].add(code)
    tasks: dict[tuple[str, str | None], Files] = collections.defaultdict(list)
    splits = collections.defaultdict(set)
    for file, split, rest in marked:
        name, code = readings.get(rest, ("", ""))
        is_language = code and len(rivals[name]) > 1 and rivals[name] & _ONLY_LANGUAGES
        key = (name or folder.resolve().name, code) if is_language else (rest, None)
        tasks[key].append((split, file))
        splits[key[0]].add(split)
    for (name, _), files in tasks.items():
        if "train" not in splits[name] and (shared := _shared_training(name, everything)):
            files += shared
            splits[name].add("train")
    # By itself, `stress_test.csv` is no split.
    return {key: _in_order(files) for key, files in tasks.items() if len(splits[key[0]]) > 1}


def _shared_training(name: str, marked: Sequence[tuple[Path, str, str]]) -> Files:
    """As in MultiNLI, whose one training file goes with `dev_matched` and `dev_mismatched`."""
    tested = {rest for _, split, rest in marked if split != "train"}
    return [
        (split, file)
        for file, split, rest in marked
        if rest not in tested
        and (re.match(rf"{re.escape(rest)}[-_. ]", name) if rest else len(tested) > 1)
    ]


def task_stem(path: Path) -> str:
    """The name of the task that one file holds."""
    return _SHARD.sub("", Path(plain_name(path)).stem)


def _marked(folder: Path) -> list[tuple[Path, str, str]]:
    """The files whose names have one split, each with that and the rest of its name."""
    found = []
    for file in entries(folder) if folder.is_dir() else ():
        stem = _SHARD.sub("", _ENDING.sub("", name := plain_name(file)))
        parts = re.split(r"([-_. ])", stem)
        # tr.csv and te.csv could be Turkish and Telugu.
        is_xprobe = name.lower().removesuffix(".txt") in PARTITIONS
        marks = [
            place
            for place, word in enumerate(parts)
            if word.lower() in SPLIT_SPELLINGS and (len(word) > 2 or is_xprobe)
        ]
        if len(marks) == 1 and file.is_file() and (is_task_file(file) or marks == [len(parts) - 1]):
            rest = "".join(parts[: marks[0]] + parts[marks[0] + 2 :]).strip("-_. ")
            found.append((file, SPLIT_SPELLINGS[parts[marks[0]].lower()], rest))
    return found


def _in_order(files: Sequence[tuple[str | None, Path]]) -> Files:
    first: dict[str | None, Path] = {}
    for split, file in files:
        other = first.setdefault(split, file)
        are_shards = all(_SHARD.search(_ENDING.sub("", plain_name(one))) for one in (file, other))
        if other != file and not are_shards:
            raise JaxprobeError(f"{other} and {file} both hold the {split} split.")
    return [(split, file) for name in SPLITS for split, file in files if split == name]


def are_xprobe(files: Files) -> bool:
    return any(plain_name(path).removesuffix(".txt") in PARTITIONS for _, path in files)


def named_language(folder: Path) -> str | None:
    """The language that its name would stand for, be it by chance."""
    if (name := folder.absolute().name) == "probing":
        return SENTEVAL_LANGUAGE
    with contextlib.suppress(JaxprobeError):
        return variety_code(name) if language_code(name) else None
    return None


def folder_language(folder: Path, *, needs_neighbour: bool = False) -> str | None:
    """Its language, if a record, the paper's tasks or its neighbours show that it is named for one.

    Without `needs_neighbour`, a code such as `de` is enough.
    """
    folder = folder.absolute()
    if recorded := _recorded_language(folder):
        return recorded
    if not (code := named_language(folder)):
        return None
    if any(Path(plain_name(entry)).stem in TASK_FILES.values() for entry in entries(folder)):
        return code
    if _is_only_language(folder) and (len(folder.name) > 3 or not needs_neighbour):
        return code
    with contextlib.suppress(OSError):
        others = [other for other in entries(folder.parent) if other != folder and other.is_dir()]
        codes = [other for other in others if len(named_language(other) or "") == 2]
        is_sure = _is_only_language(folder) and codes
        if is_sure or len(codes) > 2 or any(map(_is_only_language, others)):
            return code
    return None


def _is_only_language(folder: Path) -> bool:
    """Names such as `out`, `pos` and `bench` are those of small languages by chance."""
    code = named_language(folder) or ""
    is_spelled_out = len(folder.name) > 3 and (len(base_language(code)) == 2 or "-" in code)
    return code in _ONLY_LANGUAGES or is_spelled_out


def _recorded_language(folder: Path) -> str | None:
    """`build_tasks` names a folder after its language, and leaves a record in it."""
    path = folder / RECORD_NAME
    if not path.is_file():
        return None
    try:
        record = json.loads(path.read_bytes())
        version = int(record["format_version"])
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise JaxprobeError(f"{path} is not a jaxprobe record: {first_line(error)}") from error
    if version > TASKS_FORMAT_VERSION:
        raise newer_format(folder, version, TASKS_FORMAT_VERSION)
    return variety_code(str(record.get("language", folder.name)))
