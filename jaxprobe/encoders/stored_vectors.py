"""`vectors:PATH`: vectors that were computed elsewhere, matched to sentences by their text."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from jaxprobe.data.sentence import Sentence
from jaxprobe.encoders import sentence_list
from jaxprobe.encoders.array_files import read_arrays
from jaxprobe.encoders.base import EncodedBatch, Layer, Needed, Readout, Screening, any_needed
from jaxprobe.encoders.pooled import Layers, PooledEncoder, check_matrix
from jaxprobe.errors import JaxprobeError
from jaxprobe.hashing import digest, file_digest

_LAYER_NAME = re.compile(r"layer_(0|[1-9][0-9]*|mean)")
_ROWS_PER_BATCH = 1024
_NO_ROW = -1


class StoredVectors(PooledEncoder):
    backend = "vectors"

    def __init__(self, path: Path, list_path: Path | None) -> None:
        arrays = read_arrays(path, sole_name="layer_0")
        self._list_path = list_path = list_path or _list_beside(path)
        self.uses_language = sentence_list.has_languages(list_path)
        listed = sentence_list.read_sentence_list(list_path)
        given_lines = arrays.pop("lines", None)
        self._layers = _layers(path, arrays)
        super().__init__(str(path), self._layers)
        lines = self._line_of_each_row(given_lines, listed)
        self._check_finite(lines)
        self._rows = dict.fromkeys(listed, _NO_ROW)
        self._rows |= {listed[line - 1]: row for row, line in enumerate(lines)}
        self.fingerprint = digest("vectors", file_digest(path), listed)

    def memory_needed(self) -> int:
        """Mapped layers take next to none, and compressed ones were unpacked on opening."""
        return 0

    def screen(self, sentences: Sequence[Sentence]) -> Screening:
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
        keys = [sentence_list.as_listed(sentence, self.uses_language) for sentence in sentences]
        if absent := [key for key in dict.fromkeys(keys) if key.text and key not in self._rows]:
            language = f" ({absent[0].language or 'no language'})" if self.uses_language else ""
            raise JaxprobeError(
                f"{self._list_path} lacks {len(absent):,} of the sentences needed, such as "
                f"{absent[0].text!r}{language}. `run --export_sentences=FILE` lists them all."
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
    names = [path.with_suffix(suffix) for suffix in sentence_list.SUFFIXES]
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
