"""Conversations as text, by a model's own chat template."""

import datetime
import re
from collections.abc import Sequence
from typing import Any

from jaxprobe.data.sentence import Sentence
from jaxprobe.errors import JaxprobeError, first_line

# For templates that state today's date, which would change the vectors every day.
_TODAY = datetime.date(2024, 7, 26)
_DATE_CALL = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_MARK = "\ue000"


class ChatTemplate:
    def __init__(self, settings: dict[str, Any] | None, prompt: str) -> None:
        """`settings` are the template, and the special tokens that it may name."""
        if not settings:
            raise JaxprobeError(
                "This model's tokenizer has no chat template. Choose an instruction-tuned model, "
                "or take its tokenizer with +tokenizer=MODEL."
            )
        source = _DATE_CALL.sub(lambda call: repr(f"{_TODAY:{call[2]}}"), settings["chat_template"])
        self._settings: dict[str, Any] = settings | {"chat_template": source}
        self._prompt = prompt
        self._opening = self._apply([("user", _MARK)]).find(_MARK)

    def text(self, sentence: Sentence) -> str:
        """A plain sentence is a user's message. The prompt opens the first of those."""
        if sentence.text2 is not None:
            raise JaxprobeError("A chat template takes no pair. Join the two in one message.")
        messages = list(sentence.messages or [("user", sentence.text)])
        for turn, (role, content) in enumerate(messages):
            if role == "user":
                messages[turn] = (role, self._prompt + content)
                break
        return self._apply(messages)

    def span(self, sentence: Sentence, text: str, span: Sequence[int]) -> tuple[int, int]:
        """Where a span of the sentence lies in its `text`. Many templates trim a message."""
        if sentence.messages:
            raise JaxprobeError("A word's place is given in one text, not in a list of messages.")
        message = self._prompt + sentence.text
        for kept in (message, message.strip()):
            if self._opening >= 0 and text.startswith(kept, self._opening):
                shift = len(self._prompt) - message.index(kept)
                start, end = (self._opening + min(max(at + shift, 0), len(kept)) for at in span)
                return start, end
        raise JaxprobeError(f"The chat template rewrites {message!r}, so its words have no place.")

    def _apply(self, messages: Sequence[tuple[str, str]]) -> str:
        from transformers.utils.chat_template_utils import render_jinja_template

        try:
            rendered: Any = render_jinja_template(
                [[{"role": role, "content": content} for role, content in messages]],
                add_generation_prompt=messages[-1][0] != "assistant",
                **self._settings,
            )
        except Exception as error:  # a template may raise anything
            roles = ", ".join(role for role, _ in messages)
            raise JaxprobeError(
                f"The model's chat template refuses messages from {roles}: {first_line(error)}"
            ) from error
        [text], _ = rendered
        return text
