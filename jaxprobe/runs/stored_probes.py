"""Finding a run's trained probes again by their key in the results."""

import contextlib
import functools
import io
import json
import zipfile
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from jaxprobe.analyses.base import Trial
from jaxprobe.errors import JaxprobeError
from jaxprobe.probes import applying
from jaxprobe.probes.erasing import ErasedVectors
from jaxprobe.probes.training.checkpoints import Checkpoints
from jaxprobe.results.folder import PROBES_FOLDER, RunFolder, TableFormat
from jaxprobe.results.predictions import check_key_columns
from jaxprobe.results.tables import PROBE_COLUMNS
from jaxprobe.system.files import atomic_write
from jaxprobe.tasks.sources.base import listed

_INDEX = TableFormat(
    f"{PROBES_FOLDER}/index.csv",
    [*PROBE_COLUMNS, "probe", "classes", "network"],
    len(PROBE_COLUMNS),
)


def list_probes(folder: RunFolder, trials: Iterable[Trial[Any]]) -> None:
    """A fold's name goes into the condition."""
    store_eraser = functools.cache(functools.partial(_store_eraser, folder))
    for trial in (trial for trial in trials if trial.is_loadable):
        for number, (fold, job) in enumerate(zip(trial.task.folds, trial.jobs, strict=True)):
            network = applying.network_of(job)
            if trial.erasers:
                network["eraser"] = store_eraser(trial.erasers[number])
            details = map(json.dumps, (trial.task.classes.tolist(), network))
            key = trial.key.under(fold.name)[: len(PROBE_COLUMNS)]
            folder.table(_INDEX).update([[*key, job.probe_id, *details]])


def _store_eraser(folder: RunFolder, vectors: ErasedVectors) -> str:
    name = f"erasers/{vectors.fingerprint(np.arange(0))}.npz"
    with atomic_write(folder.path / PROBES_FOLDER / name, durable=False) as file:
        np.savez(file, allow_pickle=False, **vectors.as_arrays())
    return name


def load_probe(folder: RunFolder, wanted: Mapping[str, object]) -> applying.Probe:
    check_key_columns(wanted)
    matches = folder.table(_INDEX).frame()
    for column, cell in wanted.items():
        matches = matches[matches[column] == str(cell)]
    is_erased = np.array(["eraser" in json.loads(network) for network in matches.network], bool)
    if "analysis" not in wanted and not is_erased.all():
        matches = matches[~is_erased]
    if len(matches) > 1:
        options = {column: list(matches[column].unique()) for column in PROBE_COLUMNS}
        differing = {column: cells for column, cells in options.items() if len(cells) > 1}
        raise JaxprobeError(
            f"{len(matches)} probes match {wanted}. Add {', '.join(differing)}. "
            + " ".join(
                f"{column} is one of: {listed(cells)}." for column, cells in differing.items()
            )
        )
    for line in matches.to_dict("records"):
        if trained := Checkpoints(folder.path / PROBES_FOLDER).load_trained(line["probe"]):
            network, classes = json.loads(line["network"]), json.loads(line["classes"])
            eraser = network.pop("eraser", None)
            probe = applying.restore(trained, network, np.array(classes))
            if not eraser:
                return probe
            with contextlib.suppress(OSError, ValueError, EOFError, zipfile.BadZipFile):
                stored = np.load(io.BytesIO((folder.path / PROBES_FOLDER / eraser).read_bytes()))
                return applying.with_erasers(probe, stored)
    raise JaxprobeError(
        f"{folder.path} has no probe that matches {wanted}. Only probe, scalar_mix, questions, "
        "leace and erase keep probes, and with groups held out `probe` keeps none for ridge. If it "
        "should be there, run the same command again: that trains only what is missing."
    )
