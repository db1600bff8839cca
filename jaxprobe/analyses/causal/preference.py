"""`preference`: how often the model gives the good sentence of a pair the higher score."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from jaxprobe.analyses.base import Analysis, Findings, Study, Trial
from jaxprobe.analyses.causal.scoring import ScoringKeys, in_lots, scorer_of
from jaxprobe.analyses.statistics.intervals import accuracy_interval, mean_interval
from jaxprobe.analyses.statistics.units import Units
from jaxprobe.config.settings import Config
from jaxprobe.data.sentence import Sentence
from jaxprobe.encoders.scoring import Scorer
from jaxprobe.probes.calculation import Arrays, Calculation
from jaxprobe.results import scores as arrange
from jaxprobe.results.collection import Collection
from jaxprobe.results.folder import Lines, RunFolder, TableFormat
from jaxprobe.results.tables import Row
from jaxprobe.results.views import Dots, Figure, Table, View
from jaxprobe.tasks.items import Items
from jaxprobe.tasks.minimal_pairs import SUITE, PairTask

MARGINS = TableFormat("margins.csv", ["encoder", "task", "language", "good", "bad", "margin"], 5)
_PAIRS_PER_JOB = 1024
_MOST_LINES_SHOWN_FIRST = 80
_METHODS = {
    None: "the log-probability under a causal model, and under a masked one the word-l2r "
    "pseudo-log-likelihood (Kauf & Ivanova 2023)",
    "sentence": "the log-probability",
    "pll_word_l2r": "the word-l2r pseudo-log-likelihood (Kauf & Ivanova 2023)",
    "pll": "the pseudo-log-likelihood (Salazar et al. 2020)",
    "masked_word": "the log-probability of the word that differs, masked, where both its forms "
    "were single pieces",
}


def sentences_of(task: PairTask, only_what_differs: bool) -> list[Sentence]:
    """Each pair's good sentence, and then its bad one."""
    language = task.items.sentences[0].language if len(task.items) else ""
    return [
        Sentence(text, language, span)
        for pair in task.pairs
        for text, span in zip(
            pair[:2], pair.differing() if only_what_differs else (None, None), strict=True
        )
    ]


def plan(study: Study[PairTask]) -> Iterator[Trial[PairTask]]:
    scorer = scorer_of(study)
    for task in study.tasks:
        sentences, jobs = sentences_of(task, scorer.scoring == "masked_word"), []
        for lot in in_lots(len(task.pairs), _PAIRS_PER_JOB):
            own = sentences[2 * lot.start : 2 * lot.stop]
            identity = ["preference", scorer.fingerprint, [sentence.id for sentence in own]]
            compute = functools.partial(margins_of, scorer, own)
            jobs.append(Calculation(compute, identity, runs_model=True))
        key = Row.of(task, "preference", study.encoder)
        yield Trial(key, task, jobs, functools.partial(_score, study))


def margins_of(scorer: Scorer, sentences: Sequence[Sentence]) -> Arrays:
    """NaN for a pair that cannot be scored."""
    good, bad = scorer.score(sentences)[0].reshape(-1, 2).T
    # Equal sentences are a tie, but have no word to mask.
    is_same = [one == other for one, other in zip(sentences[::2], sentences[1::2], strict=True)]
    tie = np.nan if scorer.scoring == "masked_word" else 0 * good
    return {"margins": np.where(is_same, tie, good - bad)}


def _units(task: PairTask, chosen: np.ndarray) -> Units:
    bundles = dict(zip((own.text for own in task.items.sentences), task.bundles, strict=True))
    return Units(np.array([bundles.get(pair.good, "") for pair in task.pairs], object)[chosen])


def _score(study: Study[Any], trial: Trial[PairTask], outcomes: Sequence[Arrays]) -> Findings:
    key, task = trial.key, trial.task
    margins = np.concatenate([outcome["margins"] for outcome in outcomes])
    is_scored = ~np.isnan(margins)
    cells = [
        float(margin) if scored else "" for margin, scored in zip(margins, is_scored, strict=True)
    ]
    place = key.encoder, key.task, key.language
    yield Lines(
        MARGINS, [(*place, *pair[:2], c) for pair, c in zip(task.pairs, cells, strict=True)]
    )
    yield key.scored("unscored", int((~is_scored).sum()), len(margins))
    if not is_scored.all():
        study.note(
            f"{key.encoder} cannot score some pairs, which the rows `unscored` count: they are too "
            "long, or under masked_word do not differ in just one word of one piece."
        )
    if len(margins := margins[is_scored]):
        units, hits = _units(task, is_scored), margins > 0
        yield key.scored("accuracy", hits.mean(), len(hits)).within(accuracy_interval(hits, units))
        yield key.scored("margin", margins.mean(), len(hits)).within(mean_interval(margins, units))


def beside_probes(studies: Sequence[Study[PairTask]], folder: RunFolder) -> Iterator[Row]:
    """A probe and the model make the same choice, on the pairs that both have answered."""
    margins = {tuple(cells[:-1]): cells[-1] for cells in folder.table(MARGINS).cells()}
    probes = [key for key in folder.predictions.probes() if key[:3:2] == (SUITE, "probe")]
    for encoder, task in ((study.encoder, task) for study in studies for task in study.tasks):
        place = encoder, task.name, task.language
        if not (keys := [key for key in probes if (key.encoder, key.task, key.language) == place]):
            continue
        model = np.array([margins[*place, *pair[:2]] or np.nan for pair in task.pairs], float)
        sentences = sentences_of(task, only_what_differs=False)
        ids = Items(sentences, np.zeros(len(sentences), bool)).ids
        for key in keys:
            answers = folder.predictions.answers(key)
            leanings = answers[~answers.overlap].groupby("id").score.first().reindex(ids)
            good, bad = leanings.to_numpy().reshape(-1, 2).T
            if not (both := ~np.isnan(good - bad + model)).any():
                continue
            for metric, wins in (("pair_accuracy", good > bad), ("model_accuracy", model > 0)):
                is_fitted = metric == "pair_accuracy" and len(task.folds) > 1
                units = Units(_units(task, both).numbers, is_cross_validated=is_fitted)
                row = key.scored(metric, wins[both].mean(), both.sum())
                yield row.within(accuracy_interval(wins[both], units))


def show(runs: Collection) -> Iterator[View]:
    rows = arrange.select(runs.results, analysis="preference")
    if not len(rows):
        return
    keys = ["task", "language", "encoder"]
    cells = arrange.pivot(rows, keys, "metric").reindex(columns=["unscored", "accuracy", "margin"])
    scores = rows[rows.metric == "accuracy"]
    cells = cells.join(scores.set_index(keys)[["n", "low", "high"]]).fillna({"n": 0})
    cells = cells.astype({"n": int, "unscored": int})
    cells = cells[["n", "unscored", "accuracy", "low", "high", "margin"]].rename(
        columns=lambda name: "Pairs scored" if name == "n" else name.capitalize()
    )
    title = "How often the good sentence scores higher"
    note = (
        "Low and High bound a 95% interval. Margin is the mean difference of the scores, in nats."
    )
    cells = arrange.with_index(cells, "Task", "Language", "Encoder")
    yield Table("preference", title, cells, note, is_main=len(cells) <= _MOST_LINES_SHOWN_FIRST)
    if not len(scores := arrange.titled(scores)):
        return
    if len(cells) > _MOST_LINES_SHOWN_FIRST:
        means = arrange.means(arrange.shared_cells(scores), "encoder").to_frame("Accuracy")
        subject = f"{title}: {arrange.mean_of(arrange.shared_cells(scores))}"
        yield Table(
            "preference summary", subject, arrange.with_index(means, "Encoder"), is_main=True
        )
    series = {
        str(name): own.set_index("title") for name, own in scores.groupby("encoder", sort=False)
    }
    chart = Dots(series, list(scores.title.unique()), "Accuracy")
    yield Figure("preference", f"{title}. A bar is a 95% interval.", chart, is_main=True)
    yield from _beside_probes(runs)


def _beside_probes(runs: Collection) -> Iterator[Figure]:
    probes, models = (
        arrange.select(runs.results, suite=SUITE, analysis="probe", metric=metric)
        for metric in ("pair_accuracy", "model_accuracy")
    )
    if len(probes):
        models = models.drop_duplicates(["task", "language", "encoder"])
        lines = [
            probes.assign(series="Probe on " + probes.series),
            models.assign(layer="", series="Preference of " + models.encoder),
        ]
        subject = (
            "The share of pairs in which a probe, and the model itself, pick the good sentence,"
        )
        scores = pd.concat(lines, ignore_index=True)
        for figure in arrange.task_figures(
            runs, "probe and preference", subject, scores, "Accuracy"
        ):
            caption = f"{figure.caption.partition(' Grey')[0]} Both are scored on the same pairs."
            yield figure._replace(caption=caption, is_main=True)


def _method(config: Config) -> str:
    how = _METHODS[ScoringKeys.of(config).scoring]
    return f"A pair counted as right if its good sentence scored higher. The score was {how}."


ANALYSIS = Analysis(
    plan=plan, finish=beside_probes, show=show, method=_method, takes=PairTask, settings=ScoringKeys
)
