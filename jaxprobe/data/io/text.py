"""Reading text files as people have them. Every reader goes through here."""

import contextlib
import functools
import itertools
import math
import re
import tarfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

import webencodings

from jaxprobe.errors import JaxprobeError, first_line

MAX_LINE_CHARACTERS = 1_000_000
# For a file that is held in memory. Tatoeba's largest export has under half of either.
MAX_BYTES = 2 * 10**9
MAX_LINES = 60_000_000
# Text packs to about a quarter, and a treebank to a tenth. Small files are exempt.
MAX_PACKING_RATIO = 200
_SMALL_BYTES = 2**24
# The start of a file may pack better than the rest.
_FORECAST_MARGIN = 1.25
_CHUNK_BYTES = 2**18
_CHUNKS_AHEAD = (1, 8, 512)
_WRAPPER_SUFFIXES = re.compile(r"(\.(tar|gz|bz2|xz|zst))+$", re.IGNORECASE)
# Files joined with cat have byte-order marks in the middle too.
_LINE_EDGES = re.compile("\r+$|^\ufeff", re.MULTILINE)
_BYTE_ORDER_MARK = re.compile("^\ufeff", re.MULTILINE)
_OPENING_BYTES = 2**10
_NOT_TEXT = "this is not UTF-8 text. Save it as UTF-8."

# The number of its first line, from 1, and some whole lines.
Block = tuple[int, list[str]]
# The number of its line, and its cells.
Row = tuple[int, list[str]]


def plain_name(path: Path) -> str:
    """The file's name without the endings of archives and compression."""
    return _WRAPPER_SUFFIXES.sub("", path.name)


def fault_at(path: Path, line_number: int, cause: str) -> JaxprobeError:
    return JaxprobeError(f"{path}, line {line_number}: {cause}")


def read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Streams each line's number, from 1, and its text without the line end.

    Only a line feed ends a line, so that Unicode separators and stray carriage returns never
    shift rows. The exception is a file that has carriage returns and no line feed.
    """
    chunks = _chunks(path)
    # Reading ahead finds a file that unpacks without end before its lines have cost any time.
    ahead = (chunk for count in _CHUNKS_AHEAD for chunk in list(itertools.islice(chunks, count)))
    for number, lines in _blocks(path, itertools.chain(ahead, chunks)):
        yield from enumerate(lines, number)


def read_blocks(path: Path) -> Iterator[Block]:
    """The same lines, many at a time, of a file that is first checked to fit in memory."""
    return _blocks(path, _fitting_chunks(path))


def read_all_lines(path: Path, *, keep_returns: bool = False) -> list[str]:
    """With `keep_returns`, a line keeps any carriage return before its line feed."""
    blocks = _blocks(path, _fitting_chunks(path), _BYTE_ORDER_MARK if keep_returns else _LINE_EDGES)
    return list(itertools.chain.from_iterable(lines for _, lines in blocks))


def read_text(path: Path) -> str:
    """For formats in which a line may be as long as the file."""
    try:
        return "".join(
            map(str, webencodings.iter_decode(_fitting_chunks(path), "utf-8", "strict")[0])
        )
    except UnicodeDecodeError:
        raise JaxprobeError(f"{path}: {_NOT_TEXT}") from None


def opening_text(path: Path) -> str:
    """Enough to tell the format by."""
    return str(webencodings.decode(next(_chunks(path), b"")[:_OPENING_BYTES], "utf-8")[0])


def read_fields(path: Path) -> Iterator[tuple[int, list[str]]]:
    """The rows of an unquoted, tab-separated file, in which `"` is ordinary text."""
    for first, lines in read_blocks(path):
        for number, line in enumerate(lines, first):
            if line.strip():
                yield number, line.split("\t")


def opening_line(path: Path) -> str:
    """The first line that is not blank."""
    for _, line in read_lines(path):
        if line.strip():
            return line
    raise JaxprobeError(f"{path} is empty.")


def _fitting_chunks(path: Path) -> list[bytes]:
    if path.is_file() and path.stat().st_size > MAX_BYTES:
        raise _too_large(path)
    chunks, size, count = [], 0, 0
    for chunk in _chunks(path, _FORECAST_MARGIN * MAX_BYTES):
        chunks.append(chunk)
        size, count = size + len(chunk), count + chunk.count(b"\n")
        if size > MAX_BYTES or count > MAX_LINES:
            raise _too_large(path)
    return chunks


def _too_large(path: Path) -> JaxprobeError:
    limit = f"{MAX_BYTES:,} bytes or {MAX_LINES:,} lines of text"
    return JaxprobeError(f"{path} is past the limit of {limit}. Take a sample of it.")


def _blocks(
    path: Path, chunks: Iterable[bytes], unwanted: re.Pattern[str] = _LINE_EDGES
) -> Iterator[Block]:
    number, rest, newline = 1, "", ""
    try:
        pieces, _ = webencodings.iter_decode(chunks, "utf-8", "strict")
        for piece in itertools.chain(map(str, pieces), [""]):
            newline = newline or ("\r" if "\r" in piece and "\n" not in piece else "\n")
            text = rest + piece.replace(newline, "\n")
            if rest and not piece:  # the last line has no ending
                text += "\n"
            if "\0" in text:
                raise fault_at(path, number + text.count("\n", 0, text.index("\0")), _NOT_TEXT)
            text, ended, rest = text.rpartition("\n")
            if "\r" in text or "\ufeff" in text:
                text = unwanted.sub("", text)
            lines = text.split("\n") if ended else []
            if len(longest := max([*lines, rest], key=len)) > MAX_LINE_CHARACTERS:
                place = number + [*lines, rest].index(longest)
                raise fault_at(path, place, f"over {MAX_LINE_CHARACTERS:,} characters long.")
            if lines:
                yield number, lines
            number += len(lines)
    except UnicodeDecodeError as error:
        raise fault_at(
            path, number + error.object.count(b"\n", 0, error.start), _NOT_TEXT
        ) from None


def _chunks(path: Path, most_bytes: float = math.inf) -> Iterator[bytes]:
    """It stops early if the whole file, packed as its start is, would be over `most_bytes`."""
    try:
        # Opened by number, so that the content and not the name tells the compression.
        with path.open("rb") as named, open(named.fileno(), "rb", closefd=False) as file:
            size = 0
            for stream in _streams(path, file):
                for chunk in iter(functools.partial(stream.read, _CHUNK_BYTES), b""):
                    size += len(chunk)
                    if size > _SMALL_BYTES and file.seekable():
                        _check_ratio(path, ratio := size / file.tell())
                        if ratio * path.stat().st_size > most_bytes:
                            raise _too_large(path)
                    yield chunk
    except JaxprobeError:
        raise
    except Exception as error:  # each decompressor has errors of its own
        cause = getattr(error, "strerror", None) or first_line(error)
        raise JaxprobeError(f"Cannot read {path}: {cause}.") from error


def _check_ratio(path: Path, ratio: float) -> None:
    if ratio > MAX_PACKING_RATIO:
        raise JaxprobeError(
            f"{path} unpacks to more than the limit of {MAX_PACKING_RATIO} times its size. "
            "If it is the right file, unpack it first."
        )


def _streams(path: Path, file: IO[bytes]) -> Iterator[IO[bytes]]:
    """The file's content, or that of an archive's one file. Nothing is extracted to disk."""
    from xopen import xopen

    if not (path.is_file() and tarfile.is_tarfile(path)):
        with xopen(file, "rb", threads=0) as stream:
            yield stream
        return
    with contextlib.closing(tarfile.open(fileobj=file)) as archive:
        members = (m for m in archive if m.isfile() and not Path(m.name).name.startswith("."))
        yield from filter(None, map(archive.extractfile, itertools.islice(members, 1)))
        if others := sum(1 for _ in members):
            raise JaxprobeError(f"{path} holds {others + 1} files, not one. Unpack it first.")
