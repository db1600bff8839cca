"""Which columns of a task table play which part."""

import pydantic


class Columns(pydantic.BaseModel, frozen=True, extra="forbid", coerce_numbers_to_str=True):
    """The headings of a task table's columns, where they are not the usual ones."""

    text: str | None = None
    label: str | None = None
    split: str | None = None
    language: str | None = None
    word: str | None = None
    start: str | None = None
    end: str | None = None
    group: str | None = None
