"""Fetching a file over HTTP, carrying on where an earlier try stopped, and unpacking it."""

import hashlib
import lzma
import os
import zipfile
import zlib
from collections.abc import Callable
from http import HTTPStatus
from pathlib import Path, PureWindowsPath

import filelock

from jaxprobe.errors import JaxprobeError, first_line
from jaxprobe.system.files import atomic_folder
from jaxprobe.system.hashing import file_digest
from jaxprobe.system.memory import format_size
from jaxprobe.system.progress import progress_bar

_TIMEOUT_SECONDS = 60
_CHUNK_BYTES = 2**16
_ANSWERS_TO_A_RANGE = (HTTPStatus.PARTIAL_CONTENT, HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE)


def download(
    url: str,
    path: Path,
    starts_with: bytes = b"",
    sha256: str = "",
    digest_of: Callable[[Path], str] = file_digest,
) -> Path:
    """Fetches `url` unless `path` exists. The file appears only if it passes the checks.

    `starts_with` catches a login page sent in place of a file that has no fixed checksum.
    """
    if path.exists():
        return path
    partial, note = (path.with_name(f".{path.name}.{kind}") for kind in ("partial", "version"))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(path.with_name(f".{path.name}.lock")):
            while not path.exists():  # another process may have held the lock
                before = _kept_bytes(partial, note)
                try:
                    _fetch(url, partial, note)
                except OSError:
                    if _kept_bytes(partial, note) > before:
                        continue  # for as long as each try gets further than the last
                    raise
                note.unlink()
                with partial.open("rb") as file:
                    start = file.read(len(starts_with))
                if start != starts_with or (sha256 and digest_of(partial) != sha256):
                    partial.unlink()
                    fault = "kind of file" if start != starts_with else "file: its checksum differs"
                    raise OSError(f"the server sent some other {fault}")
                partial.replace(path)
    except OSError as error:  # which includes all of requests' errors
        raise JaxprobeError(
            f"Cannot download {url}: {first_line(error)}\n"
            f"Run again to retry, or fetch it yourself and save it as {path}."
        ) from error
    return path


def download_table(url: str, path: Path, sha256: str = "") -> Path:
    """A CLDF table. Its checksum is taken with plain line ends, since git may change those."""

    def digest_of(table: Path) -> str:
        return hashlib.sha256(table.read_bytes().replace(b"\r\n", b"\n")).hexdigest()

    return download(url, path, b"ID,", sha256, digest_of)


def _fetch(url: str, partial: Path, note: Path) -> None:
    """Adds to `partial`. `note` says which version of the file its bytes belong to."""
    import requests

    headers = {"Accept-Encoding": "identity"}
    if offset := _kept_bytes(partial, note):
        headers |= {"Range": f"bytes={offset}-", "If-Range": note.read_text("utf-8")}
    with requests.get(url, headers=headers, stream=True, timeout=_TIMEOUT_SECONDS) as response:
        # If the body is encoded, the server counts other bytes than those that are stored.
        plain = response.headers.get("Content-Encoding", "identity") == "identity"
        given = (response.headers if plain else requests.Response().headers).get
        tag = given("ETag", "")
        version = tag if tag.startswith('"') else given("Last-Modified", "")
        if not offset or response.status_code not in _ANSWERS_TO_A_RANGE:
            response.raise_for_status()
            partial.unlink(missing_ok=True)
            note.write_text(version, "utf-8")
        # Not every server heeds If-Range, and two versions must never be joined.
        elif version != headers["If-Range"] or f" {offset}-" not in given("Content-Range", ""):
            partial.unlink()
            return _fetch(url, partial, note)
        size = given("Content-Length", "")
        title = f"Downloading {url.rpartition('/')[2]}"
        with (
            progress_bar(title, int(size) if size.isdecimal() else None) as advance,
            partial.open("ab") as file,
        ):
            for chunk in response.iter_content(_CHUNK_BYTES):  # which raises on a short body
                advance(file.write(chunk))
            file.flush()
            return os.fsync(file.fileno())


def _kept_bytes(partial: Path, note: Path) -> int:
    """Bytes of an unknown version count for nothing."""
    known = partial.exists() and note.exists() and note.stat().st_size
    return partial.stat().st_size if known else 0


MAX_UNPACKED_BYTES = 4 * 10**9
MAX_MEMBERS = 10_000
# zipfile raises RuntimeError for a password or an unknown compression method.
ZIP_FAULTS = (OSError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error, lzma.LZMAError)


def unzip(archive: Path, folder: Path) -> Path:
    """Unpacks `archive` unless `folder` exists. The folder appears whole or not at all."""
    if folder.exists():
        return folder
    try:
        with zipfile.ZipFile(archive) as opened:
            _check_members(archive, opened.infolist())
            with atomic_folder(folder) as partial:
                # zipfile makes no links, and stops at each member's declared size.
                opened.extractall(partial)
    except ZIP_FAULTS as error:
        if not folder.exists():  # else another process unpacked it first
            raise JaxprobeError(f"Cannot unpack {archive}: {first_line(error)}.") from error
    return folder


def _check_members(archive: Path, members: list[zipfile.ZipInfo]) -> None:
    if len(members) > MAX_MEMBERS:
        raise JaxprobeError(f"{archive} holds more than the limit of {MAX_MEMBERS:,} files.")
    if (size := sum(member.file_size for member in members)) > MAX_UNPACKED_BYTES:
        raise JaxprobeError(
            f"{archive} unpacks to {format_size(size)}, "
            f"past the limit of {format_size(MAX_UNPACKED_BYTES)}."
        )
    for member in members:
        name = PureWindowsPath(member.filename)  # which knows both slashes, and drives
        if name.anchor or ".." in name.parts:
            raise JaxprobeError(f"{archive} would write {member.filename!r} outside its folder.")
