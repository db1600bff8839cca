"""Moses 4.0, which LASER's training text went through, on top of today's sacremoses.

sacremoses has since changed in three ways, which are undone here: it turns curly single quotes
into apostrophes, it keeps Indic viramas and nuktas inside words, and it knows the abbreviations
of more languages. The second changes most Hindi and Marathi sentences.
"""

import functools
import re
import unicodedata

import sacremoses
from sacremoses import indic

GENERAL_RULES = ""
_OWN_RULES = "ca cs de el en es fi fr ga hu is it ja ko lt lv nl pl pt ro ru sk sl sv ta zh"
_CHINESE = ("cmn", "wuu", "yue")
_INNER_QUOTES = [re.compile(f"([a-zA-Z]){quote}([a-zA-Z])") for quote in "‘’"]
_OTHER_QUOTES = str.maketrans("‘’‚", '"""')


def rules_for(language: str) -> str:
    """The language whose tokenising rules apply."""
    language = "zh" if language in _CHINESE else language
    return language if language in _OWN_RULES.split() else GENERAL_RULES


def clean(text: str) -> str:
    """Makes non-printing characters spaces, and curly single quotes what Moses 4.0 made them."""
    if not text.isprintable():
        text = "".join(" " if unicodedata.category(mark)[0] == "C" else mark for mark in text)
    for pattern in _INNER_QUOTES:
        text = pattern.sub(r"\1'\2", text)
    return text.translate(_OTHER_QUOTES)


def detach_marks(text: str) -> str:
    return text.translate(_spaced_marks())


def normalise(text: str, rules: str) -> str:
    return _normaliser(rules).normalize(clean(text))


def tokenise(text: str, rules: str) -> str:
    text = detach_marks(normalise(text, rules))
    return _tokeniser(rules).tokenize(text, return_str=True, escape=False)


@functools.cache
def _spaced_marks() -> dict[int, str]:
    letters = set(sacremoses.corpus.Perluniprops().chars("IsAlnum"))
    marks = set("".join([*indic.VIRAMAS, *indic.NUKTAS])) - letters
    return {ord(mark): f" {mark} " for mark in marks}


@functools.cache
def _normaliser(rules: str) -> sacremoses.MosesPunctNormalizer:
    return sacremoses.MosesPunctNormalizer(rules, perl_parity=True)


@functools.cache
def _tokeniser(rules: str) -> sacremoses.MosesTokenizer:
    return sacremoses.MosesTokenizer(rules)
