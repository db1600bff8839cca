"""What a Flax port consists of, and finding the one for a checkpoint."""

import importlib
import pkgutil
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from flax import nnx

from jaxprobe.encoders.checkpoints.checkpoint import Checkpoint
from jaxprobe.encoders.flax import models
from jaxprobe.encoders.flax.models.head import HeadLayout
from jaxprobe.encoders.flax.models.layers import TransformerConfig
from jaxprobe.encoders.flax.porting import WeightTable
from jaxprobe.errors import JaxprobeError

Settings = Mapping[str, Any]


class Architecture(NamedTuple):
    """docs/extending.md has a worked example."""

    # Values of `model_type` in config.json.
    model_types: tuple[str, ...]
    # From config.json to the model's config, or None for a variant that the model does not compute.
    read_config: Callable[[Settings], TransformerConfig | None]
    # From (config, depth, dtype, rngs) to a module with `embeddings`, `depth` `blocks`, and
    # perhaps a `final_norm` for the top layer.
    model: Callable[[Any, int, str, nnx.Rngs], nnx.Module]
    weight_table: Callable[[Any], WeightTable]
    # What a model with a task head puts before the table's names. Tensors outside it are ignored.
    prefixes: tuple[str, ...]
    # A pattern for the other tensors that may be left unread.
    unused: str
    # From config.json and the model's config to its language-model head, if that is ported.
    head: Callable[[Settings, Any], HeadLayout | None] = lambda settings, config: None


class Port(NamedTuple):
    architecture: Architecture
    config: TransformerConfig


def find_port(checkpoint: Checkpoint) -> Port | None:
    """None if no Flax model computes what transformers would."""
    settings, path = checkpoint.config, checkpoint.folder / "config.json"
    for architecture in _architectures():
        if settings.get("model_type") not in architecture.model_types:
            continue
        try:
            config = architecture.read_config(settings)
        except KeyError as error:
            raise JaxprobeError(f"{path} lacks the key {error}.") from error
        except (JaxprobeError, TypeError, ZeroDivisionError) as error:
            raise JaxprobeError(f"{path}: {error}") from error
        return None if config is None else Port(architecture, config)
    return None


def refuse_what_transformers_would_ignore(settings: Settings) -> None:
    """In BERT and its kin, these mean another model than the one that transformers runs."""
    if settings.get("auto_map"):
        raise JaxprobeError("auto_map asks for the repository's own code, which is never run.")
    if (kind := settings.get("position_embedding_type", "absolute")) != "absolute":
        raise JaxprobeError(f"position_embedding_type is {kind!r}, and only 'absolute' is run.")


def _architectures() -> Iterator[Architecture]:
    for module in pkgutil.iter_modules(models.__path__, f"{models.__name__}."):
        if module.name.endswith("_weights"):
            yield importlib.import_module(module.name).ARCHITECTURE
