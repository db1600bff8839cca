"""Writing files so that a crash or a second process never exposes half of one."""

import contextlib
import os
import shutil
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import platformdirs


def chosen_cache_folder(chosen: str | os.PathLike[str] | None = None) -> Path:
    """The chosen folder, else $JAXPROBE_CACHE_DIR, else the user's cache folder."""
    given = chosen or os.environ.get("JAXPROBE_CACHE_DIR")
    return Path(given).expanduser() if given else platformdirs.user_cache_path("jaxprobe")


@contextlib.contextmanager
def atomic_write(path: Path, durable: bool = True) -> Iterator[BinaryIO]:
    """Yields a file that replaces `path` only if the block finishes.

    Waiting for the disk is slow. A file that has a checksum, and can be made again, need not.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        if error.errno and error.filename in (None, str(partial)):
            raise OSError(error.errno, error.strerror, str(path)) from error
        raise
    finally:
        partial.unlink(missing_ok=True)


@contextlib.contextmanager
def atomic_folder(folder: Path) -> Iterator[Path]:
    """Yields an empty folder that becomes `folder` only if the block finishes."""
    partial = folder.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        partial.mkdir(parents=True)
        yield partial
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def remove_partial_files(folder: Path, older_than_seconds: float = 0) -> None:
    """What `atomic_write` and `atomic_folder` left when their process was killed."""
    for path in folder.glob(f".{'?' * 32}.partial"):
        with contextlib.suppress(OSError):
            if not older_than_seconds or time.time() - path.stat().st_mtime > older_than_seconds:
                (shutil.rmtree if path.is_dir() else Path.unlink)(path)
