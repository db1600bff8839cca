"""Gathering a checkpoint's parts, from local folders or the Hugging Face hub."""

import contextlib
import functools
import glob
from collections.abc import Sequence
from pathlib import Path

from jaxprobe.encoders.checkpoints.checkpoint import Checkpoint
from jaxprobe.encoders.checkpoints.lora import ADAPTER_CONFIG, ADAPTER_FILES, Adapter
from jaxprobe.encoders.checkpoints.weight_files import (
    MODEL_FILES,
    SHARD_INDEX,
    find_weights,
    read_json,
)
from jaxprobe.encoders.names import SYNTAX, EncoderName, ModelName
from jaxprobe.encoders.tokens.tokenizer_files import TOKENIZER_FILES
from jaxprobe.errors import JaxprobeError, first_line

_CONFIGS = ("config.json", ADAPTER_CONFIG)
_SMALL_FILES = (*_CONFIGS, *TOKENIZER_FILES, "chat_template.jinja", "*.model", "*.codes", "*.spm")
_LOG_IN = "log in with `hf auth login` or set HF_TOKEN"


def open_checkpoint(name: EncoderName) -> Checkpoint:
    """Downloads only what is needed: for a random model or a borrowed tokenizer, no weights."""
    model, adapter = name.model, None
    tokenizer_folder = _fetch(name.tokenizer, "tokenizer") if name.tokenizer else None
    folder = _fetch(model, "encoder")
    fetch = functools.partial(_fetch_more, model, folder)
    if (folder / ADAPTER_CONFIG).exists():
        adapter = _open_adapter(model, folder)
        if not tokenizer_folder and any((folder / file).exists() for file in TOKENIZER_FILES):
            tokenizer_folder = folder
        model = name.base or _base_of(adapter)
        folder = _fetch(model, f"base model (+base= names another) of {name.location},")
        if (folder / ADAPTER_CONFIG).exists():
            raise JaxprobeError(f"The base of {name.location} is an adapter too: {folder}.")
    elif name.base:
        raise JaxprobeError(f"+base= is for an adapter, and {folder} has no {ADAPTER_CONFIG}.")
    _refuse_quantised(model, folder, is_base=adapter is not None)
    _refuse_own_classes(model, folder)
    if name.seed is not None:
        return Checkpoint(folder, tokenizer_folder=tokenizer_folder, seed=name.seed, fetch=fetch)
    _fetch_weights(model, folder, MODEL_FILES)
    return Checkpoint(folder, tokenizer_folder=tokenizer_folder, adapter=adapter, fetch=fetch)


def _refuse_quantised(model: ModelName, folder: Path, is_base: bool) -> None:
    config = read_json(folder / "config.json")
    for settings in (config, config.get("text_config")):
        # The second key is MLX's.
        if isinstance(settings, dict) and any(
            map(settings.get, ("quantization_config", "quantization"))
        ):
            remedy = (
                "Name the unquantised one with +base=" if is_base else "Use the unquantised one"
            )
            raise JaxprobeError(f"The model {model.location} is quantised. {remedy}.")


def _refuse_own_classes(model: ModelName, folder: Path) -> None:
    """A class that transformers has since taken in keeps its name. Any other is another model."""
    classes = read_json(folder / "config.json").get("auto_map")
    if not isinstance(classes, dict):
        return
    import transformers  # takes seconds

    for auto in ("AutoModel", "AutoModelForCausalLM", "AutoModelForMaskedLM"):
        if (name := str(classes.get(auto, auto)).rpartition(".")[2]) not in dir(transformers):
            raise JaxprobeError(
                f"The model {model.location} needs {name}, from the repository's own code "
                "(auto_map), which jaxprobe never runs. Hand jaxprobe a function that runs it."
            )


def _open_adapter(model: ModelName, folder: Path) -> Adapter:
    if find_weights(folder, MODEL_FILES):
        raise JaxprobeError(
            f"{folder} holds both an adapter and a whole model, which may have it merged already. "
            "Give each a folder of its own."
        )
    _fetch_weights(model, folder, ADAPTER_FILES)
    return Adapter(folder)


def _base_of(adapter: Adapter) -> ModelName:
    if not (location := adapter.settings.get("base_model_name_or_path")):
        raise JaxprobeError(f"{adapter.folder} does not name its base model. Add +base=MODEL.")
    return ModelName(location, adapter.settings.get("revision"))


def _fetch_weights(model: ModelName, folder: Path, names: Sequence[str]) -> None:
    """Only the first format that the repository has, and only the shards that its index names."""
    for name in names:
        if not find_weights(folder, [name]):
            _fetch_more(model, folder, [name + SHARD_INDEX])
        paths = find_weights(folder, [name]) or [folder / name]
        if missing := [path.relative_to(folder).as_posix() for path in paths if not path.exists()]:
            # PyTorch's format is here only if the repository had no other: that is no download.
            is_download = not find_weights(folder, names[names.index(name) + 1 :])
            _fetch_more(model, folder, list(map(glob.escape, missing)), with_bars=is_download)
        if find_weights(folder, [name]):
            return


def _fetch_more(
    model: ModelName, folder: Path, patterns: Sequence[str], with_bars: bool = False
) -> None:
    """From the same commit as `folder`."""
    if not _is_local(model):
        # The client warns unless some file matches, and a config always does.
        _fetch(
            ModelName(model.location, folder.name), "files of", [*_CONFIGS, *patterns], with_bars
        )


def _fetch(
    model: ModelName, role: str, patterns: Sequence[str] = _SMALL_FILES, with_bars: bool = False
) -> Path:
    """A local folder as it is; anything else through the hub and its cache."""
    folder = Path(model.location).expanduser()
    if _is_local(model):
        if model.revision:
            raise JaxprobeError(f"{folder} is a local folder, so it has no revisions.")
        return folder
    if model.location.startswith((".", "/", "~")) or folder.exists():
        raise JaxprobeError(f"Cannot get the {role} {model.location!r}: it is not a model folder.")
    import huggingface_hub.utils  # only here, since it takes a while

    # The client draws its bars even for files that it has already.
    is_as_wanted = with_bars or huggingface_hub.utils.are_progress_bars_disabled()
    try:
        with contextlib.ExitStack() as stack:
            if not is_as_wanted:
                huggingface_hub.utils.disable_progress_bars()
                stack.callback(huggingface_hub.utils.enable_progress_bars)
            return Path(
                huggingface_hub.snapshot_download(
                    model.location, revision=model.revision, allow_patterns=list(patterns)
                )
            )
    except huggingface_hub.utils.GatedRepoError as error:
        raise JaxprobeError(
            f"Cannot get the {role} {model.location!r}: it is gated. Ask for access at "
            f"https://huggingface.co/{model.location}. Once that is granted, {_LOG_IN}."
        ) from error
    except Exception as error:  # the hub client's errors share no base class
        hint = f"\nAn encoder is one of {SYNTAX}." if role == "encoder" else ""
        if isinstance(error, huggingface_hub.utils.RepositoryNotFoundError):
            hint = f"\nThe hub shows no such model. If it is private, {_LOG_IN}.{hint}"
        raise JaxprobeError(
            f"Cannot get the {role} {model.location!r}: {first_line(error)}{hint}"
        ) from error


def _is_local(model: ModelName) -> bool:
    return Path(model.location).expanduser().is_dir()
