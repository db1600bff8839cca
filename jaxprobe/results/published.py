"""The typology paper's figures, for the rows of ours that are made in the same way.

published.csv holds them, from Tables 4, 5, 6, F.1 and H.1 of Choenni & Shutova 2022.
"""

import functools
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from jaxprobe.config.probes import ProbeSettings
from jaxprobe.config.settings import SAMPLE_CORPUS
from jaxprobe.encoders.names import ALIASES
from jaxprobe.results.collection import Collection
from jaxprobe.results.folder import Setup
from jaxprobe.tasks.typology import paper_features

_KEY = ["analysis", "metric", "encoder", "condition", "task"]
_BY_HUB_ID = {hub_id: alias for alias, hub_id in ALIASES.items()}
_TOP_LAYERS = {"laser": ("5", "max")} | dict.fromkeys(("mbert", "xlm", "xlmr"), ("12", "mean"))


def published(runs: Collection, scores: pd.DataFrame) -> pd.Series:
    """For each row, the paper's figure or NaN."""
    setups = [setup for _, setup in runs.setups if "labels" in setup.data]
    tasks = set(paper_features()).intersection(*map(_tasks_as_published, setups))
    is_alike = (scores.suite == "typology") & (scores.language == "all") & scores.task.isin(tasks)
    figures = []
    for row in scores[is_alike].itertuples():
        key = (row.analysis, row.metric, _name_in_paper(runs, row), row.condition, row.task)
        figures.append(_figures().get(key, np.nan))
    found = np.full(len(scores), np.nan)
    found[is_alike.to_numpy(bool)] = figures
    return pd.Series(found, scores.index)


def _name_in_paper(runs: Collection, row: Any) -> str:
    """Empty if the paper read the encoder in another way."""
    if row.encoder == "majority":
        return row.encoder
    source = runs.encoders.get(row.encoder, {}).get("source", "")
    # Another path may hold LASER2, which the paper did not run.
    is_laser = source.startswith("laser:") and "93langs" in source
    name = "laser" if is_laser else _BY_HUB_ID.get(source, source)
    theirs = (*_TOP_LAYERS.get(name, ()), "residual", "mlp")
    return name if (row.layer, row.pooling, row.site, row.head) == theirs else ""


def beside_published(runs: Collection, scores: pd.DataFrame) -> pd.DataFrame:
    """Adds a series after each of ours that the paper has."""
    parts = []
    for series, own in scores.groupby("series", sort=False):
        theirs = own.assign(series=f"{series}, published", value=published(runs, own))
        parts += [own, theirs.dropna(subset="value")]
    return pd.concat(parts, ignore_index=True) if parts else scores


def _tasks_as_published(setup: Setup) -> set[str]:
    # `solve` is for linear probes, and the paper's is an MLP.
    ours, papers = (
        probe.model_dump(exclude={"solve"})
        for probe in (setup.config.probe, ProbeSettings(standardise=False))
    )
    if setup.config.corpus == SAMPLE_CORPUS or ours != papers:
        return set()
    theirs = {id_: feature.labels for id_, feature in paper_features().items()}
    return {
        id_ for id_, labels in theirs.items() if setup.data["labels"].get(id_, labels) == labels
    }


@functools.cache
def _figures() -> dict[tuple[Any, ...], float]:
    table = pd.read_csv(Path(__file__).with_suffix(".csv")).fillna({"condition": ""})
    long = table.melt(_KEY[:-1], var_name="task").dropna()
    return dict(zip(long[_KEY].itertuples(index=False, name=None), long.value, strict=True))
