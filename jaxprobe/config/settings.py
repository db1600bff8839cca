"""An experiment's settings. Reading them imports nothing heavy."""

from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

import pydantic
from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt

from jaxprobe.config.columns import Columns
from jaxprobe.config.probes import ProbeSettings, TreeSettings
from jaxprobe.data import SAMPLE_FOLDER
from jaxprobe.system.memory import parse_size

SAMPLE_CORPUS = "builtin:sample"
_NOT_EMPTY = Field(min_length=1)


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str | int) else value


def _as_texts(value: Any) -> Any:
    value = _as_list(value)
    return [str(item) for item in value] if isinstance(value, list | tuple | range) else value


_Layers = Annotated[tuple[str, ...], _NOT_EMPTY, BeforeValidator(_as_texts)]
_Poolings = Annotated[
    tuple[Literal["mean", "max", "first", "last", "weighted", "model"], ...],
    _NOT_EMPTY,
    BeforeValidator(_as_list),
]
_Sites = Annotated[
    tuple[Literal["residual", "attention", "mlp", "neurons"], ...],
    _NOT_EMPTY,
    BeforeValidator(_as_list),
]


class EncoderChoices(pydantic.BaseModel, frozen=True, extra="forbid"):
    """What one encoder has in place of the config's own keys of these names."""

    layers: _Layers | None = None
    pooling: _Poolings | None = None
    prompt: str | None = None
    pretraining_languages: Annotated[tuple[str, ...], _NOT_EMPTY] | None = None


class Settings(pydantic.BaseModel, frozen=True, allow_inf_nan=False):
    """Config keys that one analysis or source owns. It reads them with `of(config)`."""

    # Keys, its own or the config's, that may not change once a folder has the analysis's rows.
    fixed_keys: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def of(cls, config: "Config") -> Self:
        given = (name for name in cls.model_fields if hasattr(config, name))
        return cls.model_validate({name: getattr(config, name) for name in given})


class Config(pydantic.BaseModel, frozen=True, extra="allow", allow_inf_nan=False):
    """The keys that all analyses share. Others belong to `Settings`. See docs/reference.md."""

    design: Literal["paired", "sentence", "held_out", "treebank", "parallel", "minimal_pairs"] = (
        "paired"
    )

    # More of these extend a run folder.
    encoders: Annotated[tuple[str, ...], _NOT_EMPTY] = ("mbert",)
    tasks: Annotated[tuple[str, ...], _NOT_EMPTY] | None = None
    analyses: Annotated[tuple[str, ...], _NOT_EMPTY] = ("probe",)
    layers: _Layers = ("all",)
    pooling: _Poolings = ("mean",)
    site: _Sites = ("residual",)
    by_encoder: dict[str, EncoderChoices] = {}
    heads: Annotated[tuple[Literal["mlp", "linear", "ridge"], ...], _NOT_EMPTY] = ("mlp",)
    char_ngrams: bool = False
    seeds: PositiveInt = 1
    target_language: str = "en"

    # These decide what a row means.
    corpus: Annotated[str, _NOT_EMPTY] | None = None
    task_data: Annotated[str, _NOT_EMPTY] | None = None
    resplit: bool = False
    columns: Columns = Columns()
    missing_labels: Annotated[tuple[str, ...], BeforeValidator(_as_texts)] | None = None
    objective: Literal["classes", "numbers"] = "classes"
    cross_validate_below: NonNegativeInt = 0
    prompt: str = ""
    chat: bool = False
    labels: Annotated[str, _NOT_EMPTY] | None = None
    matches: Annotated[tuple[str, ...], BeforeValidator(_as_list)] = ()
    glottolog: Annotated[str, _NOT_EMPTY] | None = None
    pairs: Annotated[tuple[str, ...], _NOT_EMPTY] | None = None
    languages: Annotated[tuple[str, ...], _NOT_EMPTY] | None = None
    sentences: int = Field(default=10_000, ge=2)
    eval_sentences: PositiveInt | None = None
    sample_seed: NonNegativeInt = 0
    validation_fraction: float = Field(default=0.1, ge=0.001, le=0.5)
    dtype: Literal["float32", "bfloat16"] = "float32"
    matmul_precision: Literal["auto", "highest", "high", "default"] = "auto"
    probe: ProbeSettings = ProbeSettings()
    # Unless `probe.standardise` is set, it is off only if every encoder has one of these.
    paper_architectures: tuple[str, ...] = ()
    ridge_penalty: float = Field(default=0.3, gt=0)
    penalties: tuple[pydantic.PositiveFloat, ...] = ()
    tree: TreeSettings = TreeSettings()

    # These may change freely.
    platform: Literal["cpu", "gpu", "tpu"] | None = None
    cache_dir: str | None = None
    cache_limit: str | None = None
    memory_limit: str | None = None
    jobs_per_device: PositiveInt | None = None
    tokens_per_device: PositiveInt | None = None
    checkpoint_seconds: float = Field(default=30, ge=0)
    report: bool = True
    tatoeba_url: str = "https://downloads.tatoeba.org/exports"

    @property
    def corpus_path(self) -> Path | None:
        if self.corpus is None:
            return None
        return SAMPLE_FOLDER if self.corpus == SAMPLE_CORPUS else Path(self.corpus).expanduser()

    @pydantic.field_validator("matches")
    @classmethod
    def _are_assignments(cls, matches: tuple[str, ...]) -> tuple[str, ...]:
        if not all(match.count("=") == 1 for match in matches):
            raise ValueError("write each as LANGUAGE=ID, such as ara=aeg")
        return matches

    @pydantic.field_validator("encoders", "analyses", "pooling", "site", "heads")
    @classmethod
    def _without_repeats(cls, items: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(dict.fromkeys(items))

    @pydantic.field_validator("memory_limit", "cache_limit")
    @classmethod
    def _is_a_size(cls, limit: str | None) -> str | None:
        if limit is not None:
            parse_size(limit)
        return limit

    @pydantic.field_validator("probe")
    @classmethod
    def _mlp_has_hidden_units(cls, probe: ProbeSettings) -> ProbeSettings:
        if not probe.hidden:
            raise ValueError("hidden cannot be empty; for a linear probe, set heads=linear")
        return probe
