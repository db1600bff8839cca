"""`lens`: what the model's final norm and head make of each layer (nostalgebraist 2020)."""

import functools
import re
import unicodedata
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pydantic

from jaxprobe.analyses.base import Analysis, Findings, Study, Trial
from jaxprobe.analyses.causal.scoring import ScoringKeys, in_lots, scorer_of
from jaxprobe.analyses.statistics import intervals
from jaxprobe.analyses.statistics.units import Units
from jaxprobe.data.sentence import Sentence
from jaxprobe.encoders.scoring import Scorer
from jaxprobe.encoders.transformer import PretrainedEncoder
from jaxprobe.errors import JaxprobeError
from jaxprobe.probes.calculation import Arrays, Calculation
from jaxprobe.results import scores as arrange
from jaxprobe.results.collection import Collection
from jaxprobe.results.folder import Lines, TableFormat
from jaxprobe.results.tables import Row
from jaxprobe.results.views import CurvePanels, Curves, Figure, Table, View
from jaxprobe.tasks.items import Items
from jaxprobe.tasks.labelled import LabelledTask
from jaxprobe.tasks.minimal_pairs import PairTask
from jaxprobe.tasks.task import ALL, Task

_KEY = ["suite", "task", "encoder", "layer", "language", "condition"]
_SCRIPTS = TableFormat("lens_scripts.csv", [*_KEY, "script", "share"], len(_KEY) + 1)
_METRICS = {
    "log_probability": "Log-probability of the right token",
    "reciprocal_rank": "Reciprocal rank of the right token",
    "same_script": "Best guesses in the right token's script",
}
_NO_LETTERS, _PART_OF_A_LETTER = "none", "unknown"
_ITEMS_PER_JOB, _MOST_LINES = 128, 8


class Keys(ScoringKeys, frozen=True):
    # For each task and language. The head reads every token at every layer, which is slow.
    lens_sentences: pydantic.PositiveInt = 100

    fixed_keys = ("scoring", "lens_sentences")


def plan(study: Study[Any]) -> Iterator[Trial[Any]]:
    scorer, model = scorer_of(study), study.model
    assert isinstance(model, PretrainedEncoder)
    if scorer.scoring == "masked_word":  # the same, but for any number of pieces
        scorer = Scorer(model, "pll")
    layers = sorted({readout.layer for readout in study.readouts if readout.layer != "mean"})
    if not layers:
        raise JaxprobeError("lens reads numbered layers, and not `mean`.")
    for key, items in _texts(study):
        # Ids are hashes, so the least of them are a random sample that is the same in every run.
        order = np.argsort(items.ids)[: Keys.of(study.config).lens_sentences]
        drawn = [items.sentences[row] for row in order]
        sample = [drawn[place] for place in np.flatnonzero(scorer.can_score(drawn))]
        if lost := len(drawn) - len(sample):
            study.note(f"lens skips {lost:,} in {key.language}: too long for {study.encoder}.")
        jobs = [
            Calculation(
                functools.partial(_look, scorer, sample[lot], layers, model),
                ["lens", scorer.fingerprint, layers, model.keys(sample[lot]).hex()],
                runs_model=True,
            )
            for lot in in_lots(len(sample), _ITEMS_PER_JOB)
        ]
        if jobs:
            yield Trial(key, study.tasks[0], jobs, functools.partial(_score, layers))


def _texts(study: Study[Any]) -> Iterator[tuple[Row, Items]]:
    """Those of each task that has its own, and otherwise each language's."""
    for task in study.tasks:
        key = Row.of(task, "lens", study.encoder)
        if isinstance(task, PairTask):
            yield key, Items.of(Sentence(pair.good, task.language) for pair in task.pairs)
        elif isinstance(task, LabelledTask):
            yield key, Items.of(task.items.sentences)
        else:
            for language, rows in study.items.rows_by_language.items():
                own = key._replace(task=ALL, language=language, condition="")
                yield own, Items.of(study.items.sentences[row] for row in rows)
            return


def script_of(piece: str) -> str:
    """That of its first letter, as Unicode's name for the letter begins: `latin`, `cjk`."""
    if not re.fullmatch(r"\s*(<.+>|\[.+\])\s*", piece):  # a special token
        for letter in unicodedata.normalize("NFKC", piece):
            name = re.split("[ -]", unicodedata.name(letter, ""))[0].lower()
            is_shared = name in ("", "combining", "modifier", "variation")
            if unicodedata.category(letter)[0] in "LM" and not is_shared:
                return name
    return _PART_OF_A_LETTER if "\ufffd" in piece else _NO_LETTERS


def _look(
    scorer: Scorer, sentences: Sequence[Sentence], layers: list[int], model: PretrainedEncoder
) -> Arrays:
    lens = scorer.lens(sentences, layers)
    pieces, places = np.unique(np.vstack([lens.tokens, lens.best]), return_inverse=True)
    scripts = np.array([script_of(piece) for piece in scorer.spell(pieces.tolist())])[places]
    arrays = {
        "texts": np.array([Sentence(own.text).id for own in sentences])[lens.sentences],
        "log_probabilities": lens.log_probabilities,
        "ranks": lens.ranks,
        "scripts": scripts.reshape(len(layers) + 1, -1),
    }
    # Text that the model cannot read is all one token, which would be easy to predict.
    is_known = lens.tokens != model.tokenizer.facts.unknown_id
    return {name: array[..., is_known] for name, array in arrays.items()}


def _score(layers: list[int], trial: Trial[Any], outcomes: Sequence[Arrays]) -> Findings:
    found = {name: np.concatenate([own[name] for own in outcomes], -1) for name in outcomes[0]}
    texts, (right, *guesses) = found["texts"], found["scripts"]
    for place, layer in enumerate(layers if len(texts) else ()):
        key, guessed = trial.key._replace(layer=str(layer)), guesses[place]
        values = found["log_probabilities"][place].astype(float)
        bounds = intervals.mean_interval(values, Units(texts))
        yield key.scored("log_probability", values.mean(), len(texts)).within(bounds)
        yield _share(key, "reciprocal_rank", 1 / found["ranks"][place], texts)
        told = ~np.isin(right, [_NO_LETTERS, _PART_OF_A_LETTER]) & (guessed != _PART_OF_A_LETTER)
        if told.any():
            yield _share(key, "same_script", (guessed == right)[told], texts[told])
        cells = [getattr(key, column) for column in _KEY]
        counts = zip(*np.unique(guessed, return_counts=True), strict=True)
        yield Lines(_SCRIPTS, [[*cells, name, f"{n / len(texts):.4f}"] for name, n in counts])


def _share(key: Row, metric: str, values: np.ndarray, texts: np.ndarray) -> Row:
    bounds = intervals.accuracy_interval(values, Units(texts))
    return key.scored(metric, values.mean(), len(values)).within(bounds)


def show(runs: Collection) -> Iterator[View]:
    rows = arrange.select(runs.results, analysis="lens")
    for (suite, encoder), own in rows.groupby(["suite", "encoder"], sort=False):
        own, over = arrange.titled(own).assign(place=own.layer.astype(int)), arrange.mean_of(own)
        if own.title.nunique() > _MOST_LINES:
            own = own.assign(title=own.language if own.language.nunique() <= _MOST_LINES else over)
        name, title = f"{suite} lens {encoder}", f"The logit lens on {encoder}"
        panels = {}
        for metric, scores in own.groupby("metric", sort=False):
            lines = scores.groupby("title", sort=False)
            curves = {str(label): arrange.curve(line, "place") for label, line in lines}
            panels[_METRICS[str(metric)]] = Curves(curves, {}, "Layer", "Mean over tokens")
        caption = f"{title}: what its head predicts from each layer. A band is a 95% interval."
        yield Figure(name, caption, CurvePanels(panels), is_main=True)
        cells = arrange.in_layer_order(arrange.pivot(own, "layer", "metric"))
        cells = arrange.with_index(cells.rename(columns=arrange.metric_name), "Layer")
        note = "The top layer is the model's own output."
        yield Table(name, f"{title}: {over or own.title.iloc[0]}", cells, note, is_main=True)


ANALYSIS = Analysis(
    plan=plan,
    show=show,
    method="The logit lens (nostalgebraist 2020) applied the model's final norm and head to each "
    "layer.",
    takes=Task,
    settings=Keys,
)
