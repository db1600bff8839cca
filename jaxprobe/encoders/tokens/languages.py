"""Matching a sentence's language to those that a model was trained on."""

import functools
from collections.abc import Sequence

import langcodes
import numpy as np
from jaxtyping import Int

from jaxprobe.data.languages import standard_form


@functools.cache
def spelling_among(language: str, known: tuple[str, ...]) -> str | None:
    """How `known` spells this language, or else its macrolanguage, as `zh` is for Mandarin."""
    if language in known:
        return language
    if not (known and (code := _plain_code(language))):
        return None
    # A code with a suffix, such as zh_yue, is a variety of the language that it starts with.
    by_code = {_plain_code(spelling): spelling for spelling in known if spelling.isalpha()}
    return by_code.get(code) or by_code.get(standard_form(code))


def embedding_rows(languages: Sequence[str], known: tuple[str, ...]) -> Int[np.ndarray, "text"]:
    """The place of each language in `known`, or -1."""
    rows = {spelling: row for row, spelling in enumerate(known)} | {None: -1}
    row_of = {language: rows[spelling_among(language, known)] for language in set(languages)}
    return np.fromiter(map(row_of.__getitem__, languages), np.int32, len(languages))


@functools.cache
def language_token(language: str, tokens: tuple[str, ...]) -> str | None:
    """Which of a translation model's codes, such as `zho_Hant`, `de_DE` or `de`, is for this."""
    if not (code := _plain_code(language)):
        return None
    codes = {token: _plain_code(token.strip("_").partition("_")[0]) for token in tokens}
    fitting = [token for token in tokens if codes[token] == code] or [
        token
        for token, other in codes.items()
        if other and standard_form(other) == standard_form(code)
    ]
    script = langcodes.Language.get(language).maximize().script
    return min(fitting, key=lambda token: not token.endswith(f"_{script}"), default=None)


def _plain_code(language: str) -> str | None:
    """Without a script or a region. None for a Glottocode, or for no language."""
    return langcodes.Language.get(language).language if langcodes.tag_is_valid(language) else None
