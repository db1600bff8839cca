"""Keys for what a reader calls the same text, sentence or group."""

import functools
import re
import unicodedata

from jaxprobe.data.io.values import whole_number
from jaxprobe.data.sentence import Sentence

_PLAIN_MARKS = (
    dict.fromkeys("‘’‚`´", "'")
    | dict.fromkeys("“”„«»", '"')
    | dict.fromkeys("‐‑–—", "-")
    | dict.fromkeys("\u00ad\u200b\u200e\u200f\u2060\ufeff", "")
)
_MARKS = re.compile(f"[{''.join(_PLAIN_MARKS)}]")
_FULL_STOPS = ".。।۔"
_LEADING_ZEROS = re.compile(r"(?<![\d.,])0+(?=\d)")


def same_text(text: str) -> str:
    """One key whatever the case, the spacing or the kind of quotes."""
    plain = _MARKS.sub(lambda mark: _PLAIN_MARKS[mark[0]], text)
    return "".join(unicodedata.normalize("NFKC", plain).casefold().split())


@functools.lru_cache(maxsize=2**17)
def same_sentence(text: str) -> str:
    """As `same_text`, with or without a closing full stop."""
    key = same_text(text)
    return key.rstrip(_FULL_STOPS) or key


def same_group(name: str) -> str:
    """As `same_text`, and one key for `7`, `7.0` and `007`."""
    return _LEADING_ZEROS.sub("", same_text(whole_number(name.strip())))


def same_content(text: str, text2: str | None) -> str:
    """For a sentence, or for a pair in either order."""
    if text2 is None:
        return same_sentence(text)
    return "\n".join(sorted(map(same_sentence, (text, text2))))


def same_item(sentence: Sentence) -> tuple[str, int, str]:
    """As `same_content`, with any word and its place."""
    content = same_content(sentence.text, sentence.text2)
    if sentence.span is None:
        return content, 0, ""
    return content, len(same_text(sentence.text[: sentence.span[0]])), same_text(sentence.word)
