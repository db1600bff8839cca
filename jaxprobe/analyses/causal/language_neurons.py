"""`language_neurons`: the neurons that fire for few languages, by LAPE (Tang et al. 2024)."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import scipy
from jaxtyping import Bool, Float

from jaxprobe.analyses.base import Analysis, Findings, Study, Trial
from jaxprobe.analyses.causal.scoring import in_lots
from jaxprobe.config.settings import Settings
from jaxprobe.data.sentence import Sentence
from jaxprobe.encoders.base import Encoder
from jaxprobe.encoders.edits import FIRING
from jaxprobe.encoders.scoring import firing_counts
from jaxprobe.errors import JaxprobeError
from jaxprobe.probes.calculation import Arrays, Calculation
from jaxprobe.results import scores as arrange
from jaxprobe.results.collection import Collection
from jaxprobe.results.folder import Lines, TableFormat
from jaxprobe.results.tables import Row
from jaxprobe.results.views import Figure, Heatmaps, Panel, Scale, Table, View
from jaxprobe.tasks.items import Items
from jaxprobe.tasks.task import ALL, Task

_NAME = "language_neurons"
_COLUMNS = [
    "suite",
    "encoder",
    "layer",
    "neuron",
    "language",
    "share",
    "share_elsewhere",
    "entropy",
]
_LIST = TableFormat(f"{_NAME}.csv", _COLUMNS, 5)
_OFTEN_QUANTILE, _SHARE_KEPT = 0.95, 0.01
_SENTENCES_PER_JOB = 2048


class Keys(Settings, frozen=True):
    # Which neurons are kept depends on all the text.
    fixed_keys = ("tasks", "languages", "target_language")


def plan(study: Study[Any]) -> Iterator[Trial[Any]]:
    model = _model(study)
    items = Items.of(Sentence(own.text, own.language) for own in study.items.sentences)
    sizes = {code: len(rows) for code, rows in items.rows_by_language.items()}
    if len(sizes) < 2:
        raise JaxprobeError(f"{_NAME} needs sentences in two or more languages.")
    key = Row(study.tasks[0].suite, ALL, _NAME, study.encoder, site="neurons")
    earlier = study.earlier.results.rows() if study.earlier else []
    if {row.language: row.n for row in earlier if row[:4] == key[:4]} not in ({}, sizes):
        raise JaxprobeError(f"This folder has {_NAME} for other sentences. Use another --out.")
    languages, jobs = [], []
    for language, rows in items.rows_by_language.items():
        for lot in in_lots(len(rows), _SENTENCES_PER_JOB):
            own = [items.sentences[row] for row in rows[lot]]
            identity = ["firing", model.fingerprint, model.arithmetic, model.keys(own).hex()]
            compute = functools.partial(_count, model, own)
            jobs.append(Calculation(compute, identity, runs_model=True))
            languages.append(language)
    yield Trial(key, study.tasks[0], jobs, functools.partial(_score, sizes, np.array(languages)))


def _model(study: Study[Any]) -> Encoder:
    assert study.model
    if study.model.chat:
        raise JaxprobeError(f"{_NAME} needs chat off: a template's words are in one language.")
    try:
        study.model.check_site(FIRING)
    except JaxprobeError:
        raise JaxprobeError(
            f"{_NAME} needs feed-forward neurons, and those of {study.encoder} cannot be read."
        ) from None
    return study.model


def _count(model: Encoder, sentences: Sequence[Sentence]) -> Arrays:
    """In every block, whatever layers were chosen, since the neurons compete across them."""
    counts, tokens = firing_counts(model, sentences, range(1, model.depth + 1))
    layers = np.repeat(list(counts), [len(own) for own in counts.values()])
    return {
        "counts": np.concatenate([*counts.values()]),
        "layers": layers,
        "tokens": np.array(tokens),
    }


def specific(
    shares: Float[np.ndarray, "language neuron"],
) -> tuple[Bool[np.ndarray, "language neuron"], Float[np.ndarray, "neuron"]]:
    """Which neurons belong to each language, and each neuron's entropy over the languages."""
    is_often = shares > np.quantile(shares, _OFTEN_QUANTILE)
    candidates, entropies = is_often.any(0), np.full(shares.shape[1], np.inf)
    entropies[candidates] = scipy.stats.entropy(shares[:, candidates])
    ranks = np.argsort(np.argsort(entropies, kind="stable"))
    return is_often & (ranks < max(round(_SHARE_KEPT * len(ranks)), 1)), entropies


def _score(
    sizes: Mapping[str, int], languages: np.ndarray, trial: Trial[Any], outcomes: Sequence[Arrays]
) -> Findings:
    counts, tokens = (np.array([own[name] for own in outcomes]) for name in ("counts", "tokens"))
    is_own, key, layers = np.array([*sizes])[:, None] == languages, trial.key, outcomes[0]["layers"]
    shares = is_own @ counts / np.maximum(is_own @ tokens, 1)[:, None]
    belongs, entropies = specific(shares)
    lines = []
    for place, (language, size) in enumerate(sizes.items()):
        for layer in np.unique(layers):
            own = key._replace(layer=str(layer), language=language)
            yield own.scored("neurons", belongs[place, layers == layer].sum(), size)
        for unit in np.flatnonzero(belongs[place]):
            elsewhere = np.delete(shares[:, unit], place).mean()
            numbers = (f"{x:.4f}" for x in (shares[place, unit], elsewhere, entropies[unit]))
            neuron = unit - np.searchsorted(layers, layers[unit])
            lines.append([key.suite, key.encoder, layers[unit], neuron, language, *numbers])
    yield Lines(_LIST, lines)


def show(runs: Collection) -> Iterator[View]:
    rows = arrange.select(runs.results, analysis=_NAME, metric="neurons")
    for (suite, encoder), own in rows.groupby(["suite", "encoder"], sort=False):
        cells = arrange.in_layer_order(arrange.pivot(own, "layer", "language")).T.astype(int)
        name, title = f"{suite} language neurons {encoder}", f"Language neurons of {encoder}"
        note = (
            "They are the 1% of all neurons whose firing is least even over the languages. One "
            "counts for each language in which it fires often."
        )
        panel = Panel(str(encoder), cells, texts=cells.astype(str))
        chart = Heatmaps([panel], Scale("Neurons"), "Layer", "Language")
        yield Figure(name, f"{title}. {note}", chart, is_main=True)
        totals = cells.sum(axis=1).to_frame("Neurons")
        totals["Most in layer"] = cells.idxmax(axis=1).where(totals.Neurons > 0, "")
        note += f" {_LIST.file} lists any that there are."
        yield Table(name, title, arrange.with_index(totals, "Language"), note, is_main=True)


ANALYSIS = Analysis(
    plan=plan,
    show=show,
    method="Language neurons were chosen by the entropy of their firing over languages (LAPE; Tang "
    "et al. 2024).",
    takes=Task,
    settings=Keys,
)
