"""Which columns of a task table play which part."""

from typing import Any

import pydantic


class Columns(pydantic.BaseModel, frozen=True, extra="forbid", coerce_numbers_to_str=True):
    """Each is a heading, or in a table that has no header, a number from 1."""

    text: str | None = None
    text2: str | None = None
    good: str | None = None
    bad: str | None = None
    # Several columns make several tasks.
    label: str | tuple[str, ...] | None = None
    split: str | None = None
    language: str | None = None
    domain: str | None = None
    word: str | None = None
    start: str | None = None
    end: str | None = None
    word2: str | None = None
    start2: str | None = None
    end2: str | None = None
    group: str | None = None

    @pydantic.field_validator("label", mode="before")
    @classmethod
    def _one_is_no_list(cls, label: Any) -> Any:
        is_short_list = isinstance(label, list | tuple) and len(label) < 2
        return next(iter(label), "") if is_short_list else label
