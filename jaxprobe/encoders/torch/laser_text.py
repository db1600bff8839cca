"""From text to LASER's pieces, with fastBPE's files and rules."""

import functools
import itertools
import logging
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

from jaxprobe.data.io.text import fault_at, read_lines
from jaxprobe.encoders.torch import moses
from jaxprobe.encoders.torch.packages import require
from jaxprobe.errors import JaxprobeError, first_line

_WORD_END = "</w>"
_CONTINUES = "@@"


class BytePairs:
    def __init__(self, codes: Path, vocabulary: Path) -> None:
        self._ranks: dict[tuple[str, str], int] = {}
        for left, right in _counted_rows(codes, ("left", "right")):
            self._ranks.setdefault((left, right), len(self._ranks))
        self._parts = {left + right: (left, right) for left, right in self._ranks}
        self.vocabulary = {piece for (piece,) in _counted_rows(vocabulary, ("piece",))}
        self.split = functools.lru_cache(2**17)(self._split)

    def _split(self, word: str) -> tuple[str, ...]:
        """A word's pieces. All but the last end in `@@`."""
        symbols = [*word[:-1], word[-1] + _WORD_END]
        while pairs := self._ranks.keys() & itertools.pairwise(symbols):
            symbols = _merge(symbols, *min(pairs, key=self._ranks.__getitem__))
        *others, last = symbols
        pieces = [piece for symbol in others for piece in self._spell(symbol, is_last=False)]
        return (*pieces, *self._spell(last, is_last=True))

    def _spell(self, symbol: str, is_last: bool) -> Iterator[str]:
        """Undoes merges until each piece is in the vocabulary, or is one character."""
        piece = symbol.removesuffix(_WORD_END) if is_last else symbol + _CONTINUES
        if piece in self.vocabulary or symbol not in self._parts:
            yield piece
        else:
            left, right = self._parts[symbol]
            yield from self._spell(left, is_last=False)
            yield from self._spell(right, is_last)


def _merge(symbols: list[str], left: str, right: str) -> list[str]:
    merged: list[str] = []
    for symbol in symbols:
        if merged and symbol == right and merged[-1] == left:
            merged[-1] += symbol
        else:
            merged.append(symbol)
    return merged


def _counted_rows(path: Path, names: tuple[str, ...]) -> list[list[str]]:
    """Rows of fields and then a count, which is dropped. Only a plain space separates them."""
    rows = []
    for number, line in read_lines(path):
        if line.strip(" \t"):
            *fields, count = filter(None, line.split(" "))
            if len(fields) != len(names) or not count.isdecimal():
                raise fault_at(path, number, f"expected `{' '.join(names)} count`.")
            rows.append(fields)
    if not rows:
        raise JaxprobeError(f"{path} is empty.")
    return rows


_CJK_EXTRA = 'pip install ".[laser-cjk]"'
# The Latin spelling of Greek that LASER 1 was trained on. Accented capitals stay Greek in it.
_GREEK_PAIRS = {"γκ": "gk", "γξ": "gch", "γγ": "ng", "μπ": "b", "Μπ": "b", "ου": "oy", "Ου": "oy"}
_GREEK_SPELLINGS = {
    **{"a": "αάΑ", "v": "βΒ", "g": "γΓ", "d": "δΔ", "e": "εέϵΕ", "z": "ζΖ", "th": "θΘ"},
    **{"i": "ηήιίϊΐΗΙ", "k": "κΚ", "l": "λΛ", "m": "μΜ", "n": "νΝ", "x": "ξΞ", "o": "οόωώΟΩ"},
    **{"p": "πΠ", "r": "ρϱΡ", "s": "σςΣ", "t": "τΤ", "u": "υΥ", "y": "ύϋΰ", "f": "φΦ"},
    **{"ch": "χΧ", "ps": "ψΨ"},
}
_GREEK_LETTERS = {
    ord(letter): latin for latin, greek in _GREEK_SPELLINGS.items() for letter in greek
}


class Laser1Text:
    """Moses, word splitting for Chinese and Japanese, romanised Greek, lower case, BPE."""

    def __init__(self, codes: Path, vocabulary: Path) -> None:
        self._byte_pairs = BytePairs(codes, vocabulary)
        self.vocabulary = self._byte_pairs.vocabulary

    def pieces(self, text: str, rules: str) -> list[str]:
        text = moses.tokenise(text, rules)
        if rules == "zh":
            text = _chinese_splitter()(text)
        elif rules == "ja":
            text = _japanese_splitter()(text)
        elif rules == "el":
            text = romanise_greek(text)
        return [piece for word in text.lower().split() for piece in self._byte_pairs.split(word)]


class Laser2Text:
    """Moses' punctuation rules for English, whatever the language; lower case; SentencePiece."""

    def __init__(self, model: Path) -> None:
        library = require("sentencepiece", "LASER2")
        try:
            self._model = library.SentencePieceProcessor(model_file=str(model))
        except (OSError, RuntimeError) as error:
            raise JaxprobeError(f"{model} is damaged or unreadable: {first_line(error)}") from error
        self.vocabulary = {self._model.id_to_piece(row) for row in range(len(self._model))}

    def pieces(self, text: str, rules: str) -> list[str]:
        return self._model.encode(moses.normalise(text, "en").lower(), out_type=str)


def romanise_greek(text: str) -> str:
    for greek, latin in _GREEK_PAIRS.items():
        text = text.replace(greek, latin)
    return text.translate(_GREEK_LETTERS)


@functools.cache
def _chinese_splitter() -> Callable[[str], str]:
    with warnings.catch_warnings(action="ignore"):  # about its old Python idioms
        jieba = require("jieba", "LASER, for Chinese,", _CJK_EXTRA)
    jieba.setLogLevel(logging.WARNING)
    return lambda text: " ".join(jieba.cut(text))


@functools.cache
def _japanese_splitter() -> Callable[[str], str]:
    mecab = require("MeCab", "LASER, for Japanese,", _CJK_EXTRA)
    dictionary = require("ipadic", "LASER, for Japanese,", _CJK_EXTRA)
    return mecab.Tagger(f"{dictionary.MECAB_ARGS} -Owakati").parse
