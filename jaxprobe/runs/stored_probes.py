"""Finding a run's trained probes again by their key in the results, and applying them."""

import dataclasses
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from jaxprobe.analyses.study import Probe
from jaxprobe.errors import JaxprobeError
from jaxprobe.probes.checkpoints import Checkpoints
from jaxprobe.probes.heads import Head
from jaxprobe.runs.predictions import PROBE_COLUMNS, check_key_columns
from jaxprobe.runs.tables import KeyedTable

# The others train on altered vectors, or train several probes for one row.
_LOADABLE_ANALYSES = ("probe", "scalar_mix", "questions")


@dataclasses.dataclass(frozen=True, eq=False)
class StoredProbe:
    weights: dict[str, np.ndarray]
    # The labels, in the order of the outputs.
    classes: np.ndarray
    _head: Head

    def predict(self, vectors: ArrayLike) -> np.ndarray:
        """A label for each row of (sentences, width), or for a mix (layers, sentences, width)."""
        return self.classes[self._logits(vectors).argmax(-1)]

    def _logits(self, vectors: ArrayLike) -> Float[np.ndarray, "sentence slot"]:
        head, array = self._head, np.asarray(vectors, np.float32)
        stacked = array[None] if array.ndim == 2 else array
        if stacked.ndim != 3 or stacked.shape[::2] != (head.mixed_layers, head.width):
            layers = f"{head.mixed_layers}, " if head.mixed_layers > 1 else ""
            raise JaxprobeError(
                f"This probe takes the shape ({layers}sentences, {head.width}), not {array.shape}."
            )
        if not np.isfinite(array).all():
            raise JaxprobeError("The vectors have NaN or infinite values.")
        weights, inputs, classes = jax.device_put((self.weights, stacked, len(self.classes)))
        with jax.default_matmul_precision("highest"):
            return np.asarray(head.logits(weights, head.project(weights, inputs), classes))


def list_probes(folder: Path, probes: Iterable[Probe[Any]]) -> None:
    """Adds to the index of the checkpoints in `folder`."""
    index = _index(folder)
    for probe in probes:
        key = probe.key
        if key.analysis in _LOADABLE_ANALYSES and key.layer and not key.condition:
            head = dataclasses.asdict(Head.of(probe.job))
            details = (json.dumps(one) for one in (probe.splits.values.tolist(), head))
            index.update([[*key[: len(PROBE_COLUMNS)], probe.job.probe_id, *details]])
    if index:
        index.save()


def load_probe(folder: Path, wanted: dict[str, object]) -> StoredProbe:
    check_key_columns(wanted)
    matches = _index(folder).frame()
    for column, cell in wanted.items():
        matches = matches[matches[column] == str(cell)]
    if len(matches) > 1:
        differing = [column for column in PROBE_COLUMNS if matches[column].nunique() > 1]
        raise JaxprobeError(f"{len(matches)} probes match {wanted}. Add {', '.join(differing)}.")
    for line in matches.to_dict("records"):
        if trained := Checkpoints(folder).load_trained(line["probe"]):
            head = json.loads(line["network"])
            head["hidden"] = tuple(head["hidden"])
            return StoredProbe(trained.weights, np.array(json.loads(line["classes"])), Head(**head))
    raise JaxprobeError(
        f"{folder} has no probe that matches {wanted}. If the results have its rows, run the same "
        "command again: that lists every probe, and trains only those that are missing."
    )


def _index(folder: Path) -> KeyedTable:
    columns = [*PROBE_COLUMNS, "probe", "classes", "network"]
    return KeyedTable(folder / "index.csv", columns, len(PROBE_COLUMNS))
