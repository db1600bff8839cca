"""Where the cache lives, what it holds, and removing what has gone unused."""

import contextlib
import os
import shutil
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from jaxprobe.errors import newer_format
from jaxprobe.system.files import atomic_write, chosen_cache_folder

FORMAT_VERSION = 1
_FORMAT_PREFIX = "features-v"
FORMAT_FOLDER = f"{_FORMAT_PREFIX}{FORMAT_VERSION}"


def cache_folder(chosen: str | os.PathLike[str] | None = None) -> Path:
    """Refuses a folder that a later release has written vectors to."""
    folder = chosen_cache_folder(chosen)
    for path in folder.glob(f"{_FORMAT_PREFIX}*"):
        version = path.name.removeprefix(_FORMAT_PREFIX)
        if version.isdecimal() and int(version) > FORMAT_VERSION:
            raise newer_format(folder, version, FORMAT_VERSION, "choose another --cache_dir")
    return folder


_NOTE = "last-used-as.txt"
_SECONDS_PER_DAY = 86_400


class Entry(NamedTuple):
    """One encoder's vectors at one precision."""

    path: Path
    label: str
    size: int
    idle_days: float


def note_use(path: Path, label: str) -> None:
    """A cache that cannot be written can still be read."""
    with contextlib.suppress(OSError), atomic_write(path / _NOTE) as file:
        file.write(label.encode(errors="replace"))


def entries(cache: Path) -> list[Entry]:
    """The most recently used first."""
    found = []
    for path in (cache / FORMAT_FOLDER).glob("*"):
        if path.is_dir() and not path.is_symlink():
            note = path / _NOTE
            label = note.read_text("utf-8", "replace") if note.is_file() else "?"
            idle = time.time() - (note if note.is_file() else path).stat().st_mtime
            found.append(Entry(path, label, size_of(path), idle / _SECONDS_PER_DAY))
    return sorted(found, key=lambda entry: entry.idle_days)


def size_of(folder: Path) -> int:
    total = 0
    for path in folder.rglob("*"):
        with contextlib.suppress(FileNotFoundError):  # a run may be renaming it
            total += path.lstat().st_size if not path.is_dir() else 0
    return total


def surplus(found: Sequence[Entry], most_bytes: float, most_idle_days: float) -> list[Entry]:
    """Those idle for too long, and the least recently used until the rest fit."""
    total = 0
    for index, entry in enumerate(found):
        total += entry.size
        if total > most_bytes or entry.idle_days > most_idle_days:
            return list(found[index:])
    return []


def remove(entry: Entry) -> None:
    shutil.rmtree(entry.path)
