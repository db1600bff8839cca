"""Building a Config from a TOML file and overrides, with errors that name the key."""

import os
import re
import tomllib
import typing
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import pydantic

from jaxprobe.config.settings import SAMPLE_CORPUS, Config
from jaxprobe.data.io.text import read_all_lines
from jaxprobe.errors import JaxprobeError, unknown

Model = TypeVar("Model", bound=pydantic.BaseModel)
_NOT_A_PATH = re.compile(f"{SAMPLE_CORPUS}|sib200|udhr|wals|grambank|https?://.*|python:.*|hf://.*")
_DEEPEST = 8
_KEYS_OF_A_WHOLE_RUN = (
    "dtype",
    "matmul_precision",
    "prompt",
    "chat",
    "platform",
    "cache_dir",
    "cache_limit",
    "memory_limit",
)


def bundled_configs() -> dict[str, Path]:
    package = Path(__file__).parents[1]
    # An installed package holds the folder; a checkout has it at the top.
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.toml"))}


def read_configs(
    model: type[Config], name: str | os.PathLike[str] | None, overrides: Mapping[str, Any]
) -> list[Config]:
    """The experiments of a config: one, or those that it names under `include`.

    `overrides` takes dotted keys, such as `probe.hidden`, or nested dicts.
    """
    name = name or ("custom" if overrides.get("task_data") else "demo")
    values = _read_file(name)
    if (included := values.pop("include", None)) is None:
        return [_overridden(model, values, overrides)]
    if not (included and isinstance(included, list) and all(isinstance(i, str) for i in included)):
        raise JaxprobeError(f'{name}: include takes a list of configs, such as ["choenni2022"].')
    configs = [
        _overridden(model, _read_file(part), flatten(values) | flatten(overrides))
        for part in included
    ]
    if len({config.design for config in configs}) < len(configs):
        raise JaxprobeError(f"{name} includes two configs of one design. Run them one at a time.")
    for key in _KEYS_OF_A_WHOLE_RUN:
        if len({getattr(config, key) for config in configs}) > 1:
            raise JaxprobeError(f"{name} includes configs that differ in {key}. Set it for all.")
    return configs


def _overridden(
    model: type[Config], values: dict[str, Any], overrides: Mapping[str, Any]
) -> Config:
    if isinstance(by_encoder := values.get("by_encoder"), dict):
        # What the user asks for holds for every encoder.
        values["by_encoder"] = {
            encoder: {key: value for key, value in choices.items() if key not in overrides}
            if isinstance(choices, dict)
            else choices
            for encoder, choices in by_encoder.items()
        }
    for key, value in flatten(overrides).items():
        *sections, last = key.split(".")
        section = values
        for part in sections:
            section = section.setdefault(part, {})
            if not isinstance(section, dict):
                raise unknown("config key", key, _keys(model))
        section[last] = os.fspath(value) if isinstance(value, os.PathLike) else value
    return validate(model, values)


def from_command_line(key: str, text: str, model: type[Config] = Config) -> Any:
    """A flag's text as a config value. Lists are split at commas; `validate` does the rest."""
    annotations = _keys(model)
    if key not in annotations or not _is_tuple(annotations[key]):
        return text
    if text.startswith("[") and text.endswith("]"):
        return [item.strip(" '\"") for item in text[1:-1].split(",") if item.strip()]
    return [item.strip() for item in text.split(",") if item.strip()]


def validate(model: type[Model], values: Mapping[str, Any]) -> Model:
    try:
        return model.model_validate(values)
    except pydantic.ValidationError as error:
        fault = error.errors()[0]
    key = ".".join(part for part in fault["loc"] if isinstance(part, str))
    given = fault["input"]
    if fault["type"] == "extra_forbidden":
        raise unknown("config key", key, _keys(model))
    if fault["type"] == "literal_error":
        raise unknown(key, given, re.findall(r"'([^']*)'", fault["ctx"]["expected"]))
    if fault["type"] == "tuple_type":
        raise JaxprobeError(f"{key} takes a list, such as [{given!r}], not {given!r}.")
    cause = "it cannot be empty" if fault["type"] == "too_short" else fault["msg"]
    cause = cause.removeprefix("Value error, ").replace("Input should", "it should")
    raise JaxprobeError(f"{given!r} will not do for {key}: {cause}.")


def changed_keys(before: Config, now: Config, keys: Iterable[str]) -> list[str]:
    """A phrase for each of these keys, or sections, that differs."""
    old, new = (flatten(config.model_dump(mode="json")) for config in (before, now))
    named = tuple(f"{key}." for key in keys)
    return [
        f"{key} was {old.get(key)}, not {new.get(key)}"
        for key in old | new
        if f"{key}.".startswith(named) and old.get(key) != new.get(key)
    ]


def _read_file(name: str | os.PathLike[str]) -> dict[str, Any]:
    bundled = bundled_configs()
    path = bundled.get(os.fspath(name), Path(name).expanduser())
    if not path.is_file():
        if path.suffix or len(path.parts) > 1:
            raise JaxprobeError(f"There is no config file {path}.")
        raise unknown("config", name, bundled)
    try:
        values = tomllib.loads("\n".join(read_all_lines(path)))
        is_too_deep = _is_deeper(values, _DEEPEST)
    except RecursionError:
        is_too_deep = True
    except tomllib.TOMLDecodeError as error:
        raise JaxprobeError(f"{path} is not valid TOML: {error}") from error
    if is_too_deep:
        raise JaxprobeError(f"{path} is nested too deeply to be a config.")
    # A file's paths are relative to the file, so that it means the same from any folder.
    for key in ("corpus", "task_data", "labels", "glottolog", "cache_dir"):
        if isinstance(value := values.get(key), str):
            beside = path.parent / Path(value).expanduser()
            if beside.exists() or not _NOT_A_PATH.fullmatch(value):
                values[key] = str(beside)
    if isinstance(included := values.get("include"), list):
        values["include"] = [
            str(path.parent / part) if isinstance(part, str) and part not in bundled else part
            for part in included
        ]
    return values


def _is_deeper(value: Any, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    inner = value.values() if isinstance(value, dict) else value
    return not levels or any(_is_deeper(item, levels - 1) for item in inner)


def flatten(values: Mapping[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, Mapping):
            flat |= {f"{key}.{inner}": item for inner, item in flatten(value).items()}
        else:
            flat[key] = value
    return flat


def _keys(model: type[pydantic.BaseModel]) -> dict[str, Any]:
    """Every dotted key, with its type."""
    return flatten(
        {
            name: _keys(type(field.default))
            if isinstance(field.default, pydantic.BaseModel)
            else field.annotation
            for name, field in model.model_fields.items()
        }
    )


def _is_tuple(annotation: Any) -> bool:
    return typing.get_origin(annotation) is tuple or any(
        map(_is_tuple, typing.get_args(annotation))
    )
