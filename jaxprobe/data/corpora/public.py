"""SIB-200 and the UDHR, fetched from fixed commits into the forms that `--corpus` reads.

GitHub may pack a commit anew at any time, so the checksums are of the files and not the archive.
"""

import csv
import hashlib
import io
import re
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from xml.etree import ElementTree

from jaxprobe.data.io.download import ZIP_FAULTS, download
from jaxprobe.errors import JaxprobeError, first_line
from jaxprobe.system.files import atomic_folder

_GITHUB = "https://codeload.github.com"
ARCHIVES = {
    "sib200": f"{_GITHUB}/dadelani/sib-200/zip/593cea88519930f776c1a4a1980b6a35b39dca57",
    "udhr": f"{_GITHUB}/eric-muller/udhr/zip/f93dd614154c47fc4b85ec03d8d6f1abe97869ef",
}
SIB_CHECKSUM = "819c3f1ee81f1f888287b5edec82b51ea8f7ca672b363445e0bab06886266d41"
# A line for each language: the file of the one translation that is used, and its checksum.
UDHR_CHECKSUMS = Path(__file__).with_name("udhr_checksums.txt")

_SIB_FILE = re.compile(r"[^/]+/data/annotated/([a-z]{3}_[A-Za-z]{4}/(?:train|dev|test)\.tsv)")
_UDHR_FILE = re.compile(r"[^/]+/data/udhr/(udhr_[^/]+\.xml)")
# What stands for a paragraph that a translation lacks: [Missing 15.2], (missing), [?], @.
_PLACEHOLDER = re.compile(r".|[\[(](missing.*|.*not available|\?)[\])]", re.IGNORECASE)
# A folder named just udhr may be there already, with only some of the languages.
_FOLDERS = {"sib200": "sib200", "udhr": "udhr-440"}

# Contents by path.
Files = dict[str, bytes]


def fetch_corpus(name: str, downloads: Path) -> Path:
    """The folder appears whole or not at all, and the archive is then deleted."""
    if (folder := downloads / _FOLDERS[name]).exists():
        return folder
    archive = download(ARCHIVES[name], downloads / f"{name}.zip", b"PK")
    try:
        with atomic_folder(folder) as partial:
            for path, content in _unpacked(archive, name).items():
                (partial / path).parent.mkdir(exist_ok=True)
                (partial / path).write_bytes(content)
    except (OSError, JaxprobeError):
        if not folder.exists():  # else another process unpacked it first
            raise
    archive.unlink(missing_ok=True)
    return folder


def _unpacked(archive: Path, name: str) -> Files:
    try:
        with zipfile.ZipFile(archive) as opened:
            return _UNPACKERS[name](opened)
    except (*ZIP_FAULTS, ValueError, ElementTree.ParseError) as error:
        archive.unlink(missing_ok=True)
        raise JaxprobeError(
            f"Cannot use {ARCHIVES[name]}: {first_line(error)}. Run again to retry, or fetch the "
            "corpus yourself and name its folder with --corpus."
        ) from error


def _members(archive: zipfile.ZipFile, pattern: re.Pattern[str]) -> Iterator[tuple[str, bytes]]:
    for name in sorted(archive.namelist()):
        if found := pattern.fullmatch(name):
            yield found[1], archive.read(name)


def sib_checksum(files: Files) -> str:
    state = hashlib.sha256()
    for path, content in sorted(files.items()):
        state.update(b"\0".join([path.encode(), content.replace(b"\r\n", b"\n"), b""]))
    return state.hexdigest()


def _unpack_sib(archive: zipfile.ZipFile) -> Files:
    files = dict(_members(archive, _SIB_FILE))
    if sib_checksum(files) != SIB_CHECKSUM:
        raise ValueError("the checksum of its sentences differs")
    return files


def udhr_checksum(content: bytes) -> str:
    return hashlib.sha256(content.replace(b"\r\n", b"\n")).hexdigest()[:16]


def _unpack_udhr(archive: zipfile.ZipFile) -> Files:
    files, found = dict(_members(archive, _UDHR_FILE)), {}
    for name, checksum in map(str.split, UDHR_CHECKSUMS.read_text("utf-8").splitlines()):
        if udhr_checksum(files.get(name, b"")) != checksum:
            raise ValueError(f"{name} is missing or its checksum differs")
        root = ElementTree.fromstring(files[name])
        language, script = root.get("iso639-3", ""), root.get("iso15924", "")
        found[language] = [
            (language, script, article.get("number", ""), text)
            for article in root.iterfind(".//{*}article")
            for paragraph in article.iterfind(".//{*}para")
            if (text := " ".join("".join(paragraph.itertext()).split()))
            and not _PLACEHOLDER.fullmatch(text)
        ]
    writer = csv.writer(table := io.StringIO(), lineterminator="\n")
    writer.writerow(["language", "script", "article", "text"])
    writer.writerows(row for language in sorted(found) for row in found[language])
    return {"udhr.csv": table.getvalue().encode()}


_UNPACKERS: dict[str, Callable[[zipfile.ZipFile], Files]] = {
    "sib200": _unpack_sib,
    "udhr": _unpack_udhr,
}
