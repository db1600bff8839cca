"""`run`, and reading what a run stored."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from jaxprobe.api.encoding import EncoderLike, PathLike, as_encoder
from jaxprobe.config.settings import Config
from jaxprobe.data.io.records import is_frame
from jaxprobe.data.task_files.finding import FRAME_TASK
from jaxprobe.encoders.base import Encoder
from jaxprobe.encoders.given.function import FunctionEncoder
from jaxprobe.errors import JaxprobeError
from jaxprobe.probes.applying import Probe
from jaxprobe.report.workers import warm_up
from jaxprobe.results.folder import RunFolder
from jaxprobe.runs import pipeline, stored_probes
from jaxprobe.runs.configs import load_configs
from jaxprobe.tasks.sources.labelled import TABLE_PREFIX, TABLES
from jaxprobe.vectors.cache import cache_folder
from jaxprobe.vectors.texts import unversioned_vectors_removed


def run(config: PathLike | None = None, *, out: PathLike, **overrides: Any) -> pd.DataFrame:
    """Does what `jaxprobe run` does: encodes, probes, and writes or extends a run folder.

    Args:
        config: A bundled config's name, or a TOML file. By default `demo`, or `custom` if
            `task_data` is given.
        out: The run folder.
        **overrides: Config keys. A section takes a dict, as in `probe={"hidden": [300]}`.
            `encoders` may also hold functions and loaded encoders, in a list or in a dict by
            label. `task_data` may also be a DataFrame, a `Dataset` or a `DatasetDict`.

    Returns:
        The folder's results, as `read_results` gives them.

    Example:
        >>> results = jaxprobe.run(out="runs/mine", task_data=table, encoders=["mbert"])
        >>> results.query("metric == 'accuracy'")[["encoder", "layer", "value"]]
    """
    opened: dict[str, Encoder] = {}
    if isinstance(given := overrides.get("encoders"), Mapping | list | tuple):
        labelled = given.items() if isinstance(given, Mapping) else [(None, item) for item in given]
        overrides["encoders"] = [_entry(label, encoder, opened) for label, encoder in labelled]
    if is_frame(table := overrides.get("task_data")):
        TABLES.add(FRAME_TASK, lambda: table)
        overrides["task_data"] = TABLE_PREFIX + FRAME_TASK
    configs = load_configs(config, overrides)
    try:
        with unversioned_vectors_removed(cache_folder(configs[0].cache_dir), opened.values()):
            folder = pipeline.run(
                configs, Path(out).expanduser(), opened, report=_report, warm_up_report=warm_up
            )
    finally:
        TABLES.added.pop(FRAME_TASK, None)
    return folder.results.frame()


def read_results(folder: PathLike) -> pd.DataFrame:
    """Reads a run folder's results.csv.

    Args:
        folder: The run folder.

    Returns:
        A row for each number. Text columns, `layer` among them, hold "" where they are empty.

    Example:
        >>> results = jaxprobe.read_results("runs/demo")
        >>> results.query("metric == 'macro_f1' and layer == '8'").value.mean()
    """
    return RunFolder.existing(Path(folder).expanduser()).results.frame()


def read_predictions(folder: PathLike, **key: object) -> pd.DataFrame:
    """Reads what probes and baselines predicted for each test item.

    Args:
        folder: The run folder.
        **key: Columns of the results, such as `task="81A"` or `layer=8`, which choose the probes.
            `language` chooses the items.

    Returns:
        A row for each probe and item, with its `label`, `prediction`, `language` and `text`. A word
        also has its `start` and `end` in the text.

    Example:
        >>> items = jaxprobe.read_predictions("runs/demo", task="37A", layer=8)
        >>> items[items.label != items.prediction].text
    """
    return RunFolder.existing(Path(folder).expanduser()).predictions.read(key)


def load_probe(folder: PathLike, **key: object) -> Probe:
    """Loads one trained probe from a run folder.

    Args:
        folder: The run folder.
        **key: Columns of the results, enough of them to leave one probe. Where a task has several
            folds, `condition` names the fold; the error for too few columns lists the choices.

    Returns:
        A probe with `predict(vectors)`, `classes`, `weights`, and, if it is linear, `directions`.
        One from `analysis="leace"` or `"erase"` also has its `eraser`, a function of vectors.

    Example:
        >>> probe = jaxprobe.load_probe("runs/demo", task="37A", layer=8)
        >>> probe.predict(jaxprobe.encode("mbert", ["Hej då."], layers=8)[8])
    """
    return stored_probes.load_probe(RunFolder.existing(Path(folder).expanduser()), key)


def _report(folder: RunFolder) -> None:
    from jaxprobe.report import writing  # matplotlib is slow to import

    writing.report_on_run(folder)


def _entry(label: str | None, encoder: EncoderLike, opened: dict[str, Encoder]) -> str:
    """The encoder as `--encoders` would name it. One that has no name is added to `opened`."""
    if label is not None and (not isinstance(label, str) or not label or "=" in label):
        raise JaxprobeError(f"A label is some text without an equals sign, not {label!r}.")
    if isinstance(encoder, str | os.PathLike):
        return "=".join(filter(None, [label, os.fspath(encoder)]))
    ready = as_encoder(encoder, Config())
    label = label or (ready.name if isinstance(ready, FunctionEncoder) else None)
    if label is None or label in opened:
        raise JaxprobeError('Give each loaded encoder its own label: encoders={"mine": encoder}.')
    opened[label] = ready
    return f"{label}=python:{ready.backend}"
