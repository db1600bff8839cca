"""A run's configs: the shared keys, with those of every analysis and source."""

import os
from collections.abc import Mapping
from typing import Any

import pydantic

from jaxprobe.analyses.registry import ANALYSES
from jaxprobe.config.loading import read_configs
from jaxprobe.config.settings import Config

_OWNED = dict.fromkeys(analysis.settings for analysis in ANALYSES.values())
_FIELDS: dict[str, Any] = {
    name: (field.annotation, field)
    for owned in _OWNED
    for name, field in owned.model_fields.items()
}
RunConfig: type[Config] = pydantic.create_model(
    "RunConfig", __base__=Config, __cls_kwargs__={"extra": "forbid"}, **_FIELDS
)


def load_configs(name: str | os.PathLike[str] | None, overrides: Mapping[str, Any]) -> list[Config]:
    return read_configs(RunConfig, name, overrides)


def load_config(name: str | os.PathLike[str], overrides: Mapping[str, Any]) -> Config:
    (config,) = load_configs(name, overrides)
    return config
