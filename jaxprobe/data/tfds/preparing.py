"""Turning task files or a corpus into a TFDS data folder."""

import contextlib
import io
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxprobe.data.corpora.files import read_corpus
from jaxprobe.data.task_files.examples import FoundTask
from jaxprobe.data.task_files.finding import find_tasks
from jaxprobe.data.tfds import builders
from jaxprobe.data.tfds.reading import Dataset, import_tfds, may_hold_datasets
from jaxprobe.errors import JaxprobeError


def prepare_tasks(path: Path, out: Path) -> Iterator[Path]:
    """Yields each task's folder once it is complete. One task is in memory at a time."""
    _check_out(path, out)
    configs: dict[str, FoundTask] = {}
    for source in find_tasks(path, objective="any"):
        config = re.sub(r"[^\w-]", "_", f"{source.name}_{source.language}").lower()
        if (other := configs.setdefault(config, source)) is not source:
            raise JaxprobeError(
                f"The tasks {other.name!r} and {source.name!r} would both be the TFDS config "
                f"{config}. Rename one."
            )
    for config, source in configs.items():
        builder = builders.TaskBuilder(out, config, source.name, source.language, source.read())
        yield _prepare(builder)


def prepare_corpus(path: Path, out: Path) -> Path:
    _check_out(path, out)
    return _prepare(builders.CorpusBuilder(out, read_corpus(path, None)))


def _check_out(path: Path, out: Path) -> None:
    if out.resolve().is_relative_to(path.resolve()):
        raise JaxprobeError(f"--out must lie outside {path}, or the two could not be read apart.")
    if out.exists() and not may_hold_datasets(out):
        raise JaxprobeError(f"--out must be a new folder or a TFDS data folder, not {out}.")


def _prepare(builder: Any) -> Path:
    folder = Path(builder.data_dir)
    # TFDS would keep whatever is there, and say nothing.
    if folder.exists():
        if Dataset(folder).metadata("fingerprint") != builder.fingerprint:
            raise JaxprobeError(
                f"{folder} was prepared from other data. Remove it, or choose another --out."
            )
        return folder
    tfds = import_tfds()
    tfds.display_progress_bar(sys.stderr.isatty())
    config = tfds.download.DownloadConfig(try_download_gcs=False)
    with contextlib.redirect_stdout(io.StringIO()):  # it announces downloads, and there are none
        builder.download_and_prepare(download_config=config)
    return folder
