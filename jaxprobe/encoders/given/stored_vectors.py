"""`vectors:PATH`: vectors that were computed elsewhere, matched to sentences by their text."""

import itertools
import json
import re
import struct
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from jaxprobe.data.io.text import fault_at, plain_name, read_all_lines
from jaxprobe.data.languages import language_code
from jaxprobe.data.sentence import Sentence
from jaxprobe.encoders.base import (
    EncodedBatch,
    Layer,
    Needed,
    Readout,
    Screening,
    any_needed,
    refuse_words,
)
from jaxprobe.encoders.given.base import Layers, PooledEncoder, check_matrix
from jaxprobe.errors import JaxprobeError, first_line
from jaxprobe.system.files import atomic_write
from jaxprobe.system.hashing import digest, file_digest

# A zip member starts with this header, which ends with the lengths of the two fields after it.
_MEMBER_HEADER = struct.Struct("<26xHH")


def read_arrays(path: Path, sole_name: str) -> dict[str, np.ndarray]:
    """An .npz file's arrays, or an .npy file's one array under `sole_name`."""
    try:
        with path.open("rb") as file:
            is_archive = file.read(2) == b"PK"
        if not is_archive:
            return {sole_name: _map(path, 0)}
        with zipfile.ZipFile(path) as archive:
            return {
                member.filename.removesuffix(".npy"): _read_member(path, archive, member)
                for member in archive.infolist()
            }
    except (OSError, ValueError, EOFError, struct.error, zipfile.BadZipFile, zlib.error) as error:
        cause = getattr(error, "strerror", None) or first_line(error)
        raise JaxprobeError(f"Cannot read {path} as a .npy or .npz file: {cause}") from error


def _read_member(path: Path, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> np.ndarray:
    if member.compress_type != zipfile.ZIP_STORED:
        with archive.open(member) as stream:
            return np.lib.format.read_array(stream, allow_pickle=False)
    with path.open("rb") as file:
        file.seek(member.header_offset)
        lengths = _MEMBER_HEADER.unpack(file.read(_MEMBER_HEADER.size))
        return _map(path, file.tell() + sum(lengths))


def _map(path: Path, start: int) -> np.ndarray:
    with path.open("rb") as file:
        file.seek(start)
        if np.lib.format.read_magic(file) == (1, 0):
            shape, is_fortran, dtype = np.lib.format.read_array_header_1_0(file)
        else:
            shape, is_fortran, dtype = np.lib.format.read_array_header_2_0(file)
        if dtype.hasobject:
            raise ValueError("it holds Python objects, not numbers.")
        return np.memmap(path, dtype, "r", file.tell(), shape, "F" if is_fortran else "C")


SUFFIXES = (".jsonl", ".txt")


def export_sentences(path: Path, sentences: Iterable[Sentence]) -> int:
    """Writes each distinct sentence on a line of its own, and returns how many there were."""
    if path.suffix.lower() not in SUFFIXES:
        raise JaxprobeError(
            f"{path} must end in .txt, for the sentences alone, or .jsonl, for their languages too."
        )
    with_languages = has_languages(path)
    distinct = dict.fromkeys(as_listed(sentence, with_languages) for sentence in sentences)
    listed = [sentence for sentence in distinct if sentence.text]
    lines = map(_json_line if with_languages else _plain_line, listed)
    content = "".join(f"{line}\n" for line in lines).encode()
    if path.exists() and path.read_bytes() != content:
        # Vectors made for the old list could be matched, row by row, to the wrong sentences.
        raise JaxprobeError(f"{path} exists, and lists other sentences. Choose another name.")
    with atomic_write(path) as file:
        file.write(content)
    return len(listed)


def read_sentence_list(path: Path) -> list[Sentence]:
    """A sentence for each line. A blank line gives an empty one."""
    with_languages = has_languages(path)
    sentences = [
        _parse(path, number, line) if with_languages and line.strip() else Sentence(line)
        for number, line in enumerate(read_all_lines(path), 1)
    ]
    if not any(sentence.text.strip() for sentence in sentences):
        raise JaxprobeError(f"{path} is empty.")
    return [as_listed(sentence, with_languages) for sentence in sentences]


def has_languages(path: Path) -> bool:
    return plain_name(path).lower().endswith(".jsonl")


def as_listed(sentence: Sentence, with_languages: bool) -> Sentence:
    """What is left of a sentence in a list. Plain text holds no language, and no blank one."""
    text, language, _, text2, messages = sentence
    if with_languages:
        return Sentence(text, language, None, text2, messages)
    return Sentence(text if text.strip() else "", "", None, text2, messages)


def _plain_line(sentence: Sentence) -> str:
    text = sentence.text
    if sentence != Sentence(text) or text.splitlines() != [text] or text[0] == "\ufeff":
        raise JaxprobeError(
            f"A line of a .txt file cannot hold a pair, a conversation or a line break, as for "
            f"{text!r}. Name a .jsonl file."
        )
    return text


def _json_line(sentence: Sentence) -> str:
    """JSON escapes all but ASCII, so that no reader's encoding or line ends can shift rows."""
    fields: dict[str, object] = {"text": sentence.text, "language": sentence.language}
    if sentence.text2 is not None:
        fields["text2"] = sentence.text2
    if sentence.messages:
        fields["messages"] = [{"role": role, "content": said} for role, said in sentence.messages]
    return json.dumps(fields)


def _parse(path: Path, number: int, line: str) -> Sentence:
    try:
        fields = json.loads(line)
        text, language, text2 = fields["text"], fields["language"], fields.get("text2")
        messages = tuple((one["role"], one["content"]) for one in fields.get("messages", ()))
        "".join(
            [text, language, "" if text2 is None else text2, *itertools.chain(*messages)]
        )  # all must be strings
    except (ValueError, LookupError, TypeError, RecursionError):
        cause = 'this is not a JSON object with "text" and "language".'
        raise fault_at(path, number, cause) from None
    if (code := language and language_code(language)) is None:
        raise fault_at(path, number, f"{language!r} is not a language code or name.")
    return Sentence(text, code, None, text2, messages)


_LAYER_NAME = re.compile(r"layer_(0|[1-9][0-9]*|mean)")
_ROWS_PER_BATCH = 1024
_NO_ROW = -1


class StoredVectors(PooledEncoder):
    backend = "vectors"

    def __init__(self, path: Path, list_path: Path | None) -> None:
        arrays = read_arrays(path, sole_name="layer_0")
        self._list_path = list_path = list_path or _list_beside(path)
        self.uses_language = has_languages(list_path)
        listed = read_sentence_list(list_path)
        if "spans" in arrays:
            raise JaxprobeError(
                f"{path} holds vectors of words, and vectors:PATH takes sentences'."
            )
        given_lines = arrays.pop("lines", None)
        self._layers = _layers(path, arrays)
        super().__init__(str(path), self._layers)
        lines = self._line_of_each_row(given_lines, listed)
        self._check_finite(lines)
        self._rows = dict.fromkeys(listed, _NO_ROW)
        self._rows |= {listed[line - 1]: row for row, line in enumerate(lines)}
        keys = [one[:2] if one.text2 is None and not one.messages else one for one in listed]
        self.fingerprint = digest("vectors", file_digest(path), keys)

    def memory_needed(self) -> int:
        """Mapped layers take next to none, and compressed ones were unpacked on opening."""
        return 0

    def screen(self, sentences: Sequence[Sentence]) -> Screening:
        refuse_words([sentence for sentence in sentences if sentence.span], self._origin)
        return Screening(self._find(sentences) == _NO_ROW, np.zeros(len(sentences), bool))

    def encode(
        self, sentences: Sequence[Sentence], readouts: Sequence[Readout], needed: Needed = None
    ) -> Iterator[EncodedBatch]:
        rows = self._find(sentences)
        order = np.argsort(rows)
        for start in range(0, len(order), _ROWS_PER_BATCH):
            batch = order[start : start + _ROWS_PER_BATCH]
            if any_needed(needed, batch):
                yield EncodedBatch(batch, self._read_out(self._layers, rows[batch], readouts))

    def _find(self, sentences: Sequence[Sentence]) -> np.ndarray:
        keys = [as_listed(sentence, self.uses_language) for sentence in sentences]
        if absent := [key for key in dict.fromkeys(keys) if key.text and key not in self._rows]:
            language = f" ({absent[0].language or 'no language'})" if self.uses_language else ""
            raise JaxprobeError(
                f"{self._list_path} lacks {len(absent):,} of the sentences needed, such as "
                f"{absent[0].text!r}{language}. A text must match exactly, with any spaces around "
                "it. `run --export_sentences=FILE` lists them all."
            )
        return np.array([self._rows[key] if key.text else _NO_ROW for key in keys], np.int64)

    def _line_of_each_row(self, lines: np.ndarray | None, listed: list[Sentence]) -> list[int]:
        rows = len(self._layers[self.depth])
        if lines is not None:
            is_sound = lines.shape == (rows,) and lines.dtype.kind in "iu"
            if not is_sound or len({*lines.tolist()} & {*range(1, len(listed) + 1)}) != rows:
                raise JaxprobeError(
                    f"{self._origin}: `lines` must give each of the {rows:,} rows its own line of "
                    f"{self._list_path}, from 1 to {len(listed):,}."
                )
            return lines.tolist()
        if rows == len(listed):
            return list(range(1, rows + 1))
        filled = [line for line, sentence in enumerate(listed, 1) if sentence.text]
        if rows != len(filled):
            raise JaxprobeError(
                f"{self._origin} has {rows:,} rows, but {self._list_path} has "
                f"{len(filled):,} sentences."
            )
        return filled

    def _check_finite(self, lines: list[int]) -> None:
        for layer, array in self._layers.items():
            for start in range(0, len(array), _ROWS_PER_BATCH):
                is_finite = np.isfinite(array[start : start + _ROWS_PER_BATCH]).all(axis=1)
                if not is_finite.all():
                    raise JaxprobeError(
                        f"{self._origin}: layer {layer} has NaN or infinite values for line "
                        f"{lines[start + is_finite.argmin()]} of {self._list_path}."
                    )


def _list_beside(path: Path) -> Path:
    names = [path.with_suffix(suffix) for suffix in SUFFIXES]
    if len(found := [name for name in names if name.exists()]) != 1:
        raise JaxprobeError(
            f"{path} needs one list of its sentences: either {' or '.join(map(str, names))}, "
            "or a file named with +sentences=FILE."
        )
    return found[0]


def _layers(path: Path, arrays: dict[str, np.ndarray]) -> Layers:
    if len(arrays) == 1 and not any(map(_LAYER_NAME.fullmatch, arrays)):
        arrays = {"layer_0": next(iter(arrays.values()))}
    layers: dict[Layer, np.ndarray] = {}
    for name, array in arrays.items():
        if not (found := _LAYER_NAME.fullmatch(name)):
            raise JaxprobeError(f"{path} has an array {name!r}. Name them layer_0, layer_1, ...")
        check_matrix(array, f"{path}: {name}")
        layers["mean" if found[1] == "mean" else int(found[1])] = array
    if len({len(array) for array in layers.values()}) > 1:
        raise JaxprobeError(f"{path}: the layers differ in their number of rows.")
    return layers
