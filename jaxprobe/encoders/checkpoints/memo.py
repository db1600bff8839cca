"""What was worked out from a model's files, kept in the cache so that opening it again is quick."""

import contextlib
import hashlib
import json
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jaxprobe.system.files import atomic_write, chosen_cache_folder
from jaxprobe.system.hashing import digest, file_digest

# Clocks of file systems tick coarsely, so a file this new could change again without a trace.
_SETTLING_SECONDS = 3
_QUICKLY_HASHED_BYTES = 2**24


class Memo:
    """A JSON value about some files. It is void once any of them is written to or replaced.

    The time of a file's last change is set by the system, and not by a copy that keeps dates.
    """

    def __init__(self, cache_dir: Path | None, subject: object, paths: Sequence[Path]) -> None:
        name = digest(subject, [str(path.absolute()) for path in paths])
        self._path = chosen_cache_folder(cache_dir) / "models" / name
        statuses = [path.stat() for path in paths]
        self._state = digest(
            [(s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in statuses]
        )
        newest = max(max(status.st_ctime, status.st_mtime) for status in statuses)
        self.can_be_kept = time.time() - newest > _SETTLING_SECONDS

    @property
    def was_written(self) -> bool:
        """It may be out of date all the same."""
        return self._path.exists()

    def read(self) -> Any:
        """None if there is none, or it is out of date or damaged."""
        with contextlib.suppress(OSError):
            seal, _, content = self._path.read_bytes().partition(b"\n")
            if seal == self._seal(content):
                return json.loads(content)
        return None

    def write(self, value: object) -> None:
        if self.can_be_kept:
            content = json.dumps(value).encode()
            with contextlib.suppress(OSError), atomic_write(self._path) as file:
                file.write(self._seal(content) + b"\n" + content)

    def _seal(self, content: bytes) -> bytes:
        return hashlib.sha256(self._state.encode() + content).hexdigest().encode()


def remembered_digest(path: Path, cache_dir: Path | None) -> str:
    """`file_digest`, which reads a large file only once."""
    if path.stat().st_size < _QUICKLY_HASHED_BYTES:
        return file_digest(path)
    memo = Memo(cache_dir, "sha256", [path])
    if (value := memo.read()) is None:
        memo.write(value := file_digest(path))
    return value
