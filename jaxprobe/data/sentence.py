"""The unit of text that every later stage handles."""

import json
from typing import NamedTuple

from jaxprobe.system.hashing import text_digest


class Sentence(NamedTuple):
    text: str
    language: str = ""
    # The first and one past the last character of a word in `text`, if only that word is meant.
    span: tuple[int, int] | None = None
    # A pair's second sentence, which the model reads together with the first.
    text2: str | None = None
    # A conversation's roles and contents, for the chat template. `text` then only shows it.
    messages: tuple[tuple[str, str], ...] = ()

    @property
    def id(self) -> int:
        """A signed 64-bit id that is the same in every run and release."""
        return int.from_bytes(self.key(self.language)[:8], "big", signed=True)

    @property
    def word(self) -> str:
        """The whole text, if there is no span."""
        return self.text[slice(*self.span)] if self.span else self.text

    def key(self, language: str) -> bytes:
        """16 bytes for the text and span, read in `language`. The cache is keyed by these."""
        place = "@{}:{}".format(*self.span) if self.span else ""
        if self.text2 is not None or self.messages:
            place += json.dumps([self.text2, self.messages])
        return text_digest(language + place, self.text)
