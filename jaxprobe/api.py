"""The Python interface. docs/python.md has examples."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from jaxprobe.cache.encoding import encode_texts, unversioned_vectors_removed
from jaxprobe.cache.location import cache_folder
from jaxprobe.devices import select_devices
from jaxprobe.encoders.base import Encoder, EncoderOptions
from jaxprobe.encoders.function import FunctionEncoder
from jaxprobe.encoders.loading import open_encoder
from jaxprobe.encoders.names import parse_encoder_name
from jaxprobe.errors import JaxprobeError
from jaxprobe.probes.arrays import Labelled, ProbeResult, probe_arrays
from jaxprobe.probes.settings import ProbeSettings
from jaxprobe.runs import pipeline, stored_probes
from jaxprobe.runs.config import Config
from jaxprobe.runs.config_loading import load_configs, validate
from jaxprobe.runs.folder import RunFolder

PathLike = str | os.PathLike[str]
EncoderLike = Encoder | PathLike | Callable[..., Any]


def load_encoder(
    name: PathLike | Callable[..., Any],
    *,
    dtype: str = "float32",
    platform: str | None = None,
    version: str | None = None,
) -> Encoder:
    """Opens an encoder, named as in `--encoders`, or a function. Its attributes are private.

    A function takes a list of sentences, and returns a row for each, or a dict of such arrays by
    layer. Its vectors are cached only under a `version`, which must change whenever they would.
    """
    config = validate(Config, {"dtype": dtype, "platform": platform})
    if version is not None and not (callable(name) and isinstance(version, str) and version):
        raise JaxprobeError("version takes some text, and is only for a function.")
    return FunctionEncoder(name, version) if callable(name) else _open(name, config)


def encode(
    encoder: EncoderLike,
    sentences: Iterable[str],
    *,
    layers: Sequence[int | str] | int | str = "all",
    pooling: str = "mean",
    language: str | None = None,
    cache_dir: PathLike | None = None,
) -> dict[int | str, np.ndarray]:
    """Returns a float32 array of shape (sentences, width) for each layer, by its number."""
    if isinstance(sentences, str):
        raise JaxprobeError(f"sentences takes a list, such as [{sentences!r}], not one string.")
    texts = list(sentences)
    for index, text in enumerate(texts):
        if not isinstance(text, str):
            raise JaxprobeError(f"Sentence {index} is {text!r}, not a string.")
    config = validate(Config, {"layers": layers, "pooling": [pooling]})
    cache = cache_folder(cache_dir)
    opened = _open(encoder, config, cache)
    with unversioned_vectors_removed(cache, [opened]):
        encoded = encode_texts(
            opened,
            "the encoder",
            texts,
            layers=config.layers,
            pooling=config.pooling[0],
            language=language,
            cache_dir=cache,
        )
        if len(empty := np.setdiff1d(np.arange(len(texts)), encoded.kept)):
            # Leaving a row out would shift the rest against the caller's labels.
            raise JaxprobeError(f"Sentence {empty[0]} gives no tokens. Remove it with its label.")
        return {layer: vectors.read() for layer, vectors in encoded.layers.items()}


def probe(
    train: Labelled,
    validation: Labelled,
    test: Labelled,
    *,
    seed: int = 0,
    platform: str | None = None,
    **settings: Any,
) -> ProbeResult:
    """Trains one probe. Each split is a pair of (rows, width) vectors and a label per row.

    `settings` are the config's `probe` keys; `hidden=[]` gives a linear probe. The result has
    `accuracy`, `macro_f1` and `predictions`, for the test split.
    """
    devices = select_devices(validate(Config, {"platform": platform}).platform)
    return probe_arrays(
        train, validation, test, validate(ProbeSettings, settings), int(seed), devices
    )


def run(config: PathLike = "demo", *, out: PathLike, **overrides: Any) -> pd.DataFrame:
    """Does what `jaxprobe run` does, and returns the results. `overrides` are config keys.

    `encoders` may also hold functions and loaded encoders, in a list or in a dict by label.
    """
    opened: dict[str, Encoder] = {}
    if isinstance(given := overrides.get("encoders"), Mapping | list | tuple):
        labelled = given.items() if isinstance(given, Mapping) else [(None, one) for one in given]
        overrides["encoders"] = [_entry(label, encoder, opened) for label, encoder in labelled]
    configs = load_configs(config, overrides)
    with unversioned_vectors_removed(cache_folder(configs[0].cache_dir), opened.values()):
        folder = pipeline.run(configs, Path(out).expanduser(), opened)
    if configs[0].report:
        from jaxprobe.report import writing  # matplotlib is slow to import

        writing.report_on_run(folder.path)
    return folder.results.frame()


def read_results(folder: PathLike) -> pd.DataFrame:
    """A run folder's results.csv. Text columns, `layer` among them, hold "" where empty."""
    return RunFolder.existing(Path(folder).expanduser()).results.frame()


def read_predictions(folder: PathLike, **key: object) -> pd.DataFrame:
    """One line per probe and test sentence, for probes that match `key`, such as task="81A"."""
    return RunFolder.existing(Path(folder).expanduser()).predictions.read(key)


def load_probe(folder: PathLike, **key: object) -> stored_probes.StoredProbe:
    """The one trained probe that matches `key`. It has `predict`, `weights` and `classes`."""
    return stored_probes.load_probe(RunFolder.existing(Path(folder).expanduser()).probes_path, key)


def _entry(label: str | None, encoder: EncoderLike, opened: dict[str, Encoder]) -> str:
    """The encoder as `--encoders` would name it. One that has no name is added to `opened`."""
    if label is not None and (not isinstance(label, str) or not label or "=" in label):
        raise JaxprobeError(f"A label is some text without an equals sign, not {label!r}.")
    if isinstance(encoder, str | os.PathLike):
        return "=".join(filter(None, [label, os.fspath(encoder)]))
    ready = _open(encoder, Config())
    label = label or (ready.name if isinstance(ready, FunctionEncoder) else None)
    if label is None or label in opened:
        raise JaxprobeError('Give each loaded encoder its own label: encoders={"mine": encoder}.')
    opened[label] = ready
    return f"{label}=python:{ready.backend}"


def _open(encoder: EncoderLike, config: Config, cache: Path | None = None) -> Encoder:
    if isinstance(encoder, FunctionEncoder) or callable(encoder):
        return _open_function(encoder)
    if isinstance(encoder, Encoder):
        return encoder
    if not isinstance(encoder, str | os.PathLike):
        raise JaxprobeError(f"An encoder is a name, a path or a function, not {encoder!r}.")
    options = EncoderOptions(select_devices(config.platform), config.dtype, cache_dir=cache)
    return open_encoder(parse_encoder_name(os.fspath(encoder)), options)


def _open_function(function: FunctionEncoder | Callable[..., Any]) -> FunctionEncoder:
    """Afresh for each use, because its model may have changed since the last."""
    if isinstance(function, FunctionEncoder):
        return FunctionEncoder(function.function, function.version)
    return FunctionEncoder(function, None)
