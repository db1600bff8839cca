"""The settings of a run that holds out groups of languages."""

import re
from typing import Any, Literal

import pydantic
from pydantic import Field

from jaxprobe.config.settings import Settings


class HeldOutSettings(pydantic.BaseModel, frozen=True, extra="forbid", allow_inf_nan=False):
    """docs/reference.md explains each key."""

    # More of these extend a run folder.
    levels: tuple[str, ...] = Field(default=("family",), min_length=1)
    random_control: bool = True
    pretraining_languages: tuple[str, ...] | None = Field(default=None, min_length=1)

    # These decide what a row means.
    features: tuple[str, ...] | None = Field(default=None, min_length=1)
    search_layers: bool = False
    min_groups: int = Field(default=3, ge=3)
    min_languages: int = Field(default=20, ge=6)
    resample: Literal["families", "languages"] = "families"
    draws: int = Field(default=1999, ge=99)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _has_no_test(cls, given: Any) -> Any:
        if isinstance(given, dict) and "test" in given:
            raise ValueError(
                "there is only one test now, so remove held_out.test. For a verdict at each "
                "feature's best layer, set held_out.search_layers=true"
            )
        return given

    @pydantic.field_validator("levels", "features", "pretraining_languages", mode="before")
    @classmethod
    def _one_or_several(cls, names: Any) -> Any:
        return [names] if isinstance(names, str) else names

    @pydantic.field_validator("levels")
    @classmethod
    def _are_levels(cls, levels: tuple[str, ...]) -> tuple[str, ...]:
        if not all(re.fullmatch("family|genus|language|subgroup:[1-9][0-9]?", x) for x in levels):
            raise ValueError("a level is family, genus, language, or subgroup:N with N from 1")
        return tuple(dict.fromkeys(levels))


class HeldOutKeys(Settings, frozen=True):
    held_out: HeldOutSettings = HeldOutSettings()
