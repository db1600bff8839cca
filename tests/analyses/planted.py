"""Synthetic studies in which the answer is known."""

import numpy as np
import pandas as pd

from jaxprobe.analyses.base import Study, Trial
from jaxprobe.analyses.registry import ANALYSES
from jaxprobe.config.probes import ProbeSettings
from jaxprobe.config.settings import Config
from jaxprobe.encoders.base import Readout
from jaxprobe.probes.job import Job
from jaxprobe.results.tables import Row
from jaxprobe.tasks.paired import draw_sample, paired_task
from jaxprobe.tasks.sources.base import Experiment
from jaxprobe.tasks.typology import PAIRED_LANGUAGES, PAIRS, paper_features
from jaxprobe.vectors.matrices import ArrayVectors
from tests.support import scheduler

LANGUAGES = [*PAIRED_LANGUAGES, "de"]
TEXTS = {one: [f"{one} {index}{'?..'[index % 3]}" for index in range(300)] for one in LANGUAGES}
SAMPLE = draw_sample(TEXTS, LANGUAGES, 300, 0.1, seed=0)
WIDTH = 16
PAIR_NUMBER = {language: number for number, pair in enumerate(PAIRS) for language in pair} | {
    "de": 7
}


def directions(axis_of):
    """Each sentence points far along the axis that its language is given."""
    return 6 * np.eye(WIDTH)[[axis_of.get(language, WIDTH - 1) for language in SAMPLE.languages]]


def value_signal(feature):
    """Languages with one value share a direction."""
    return directions(paper_features()[feature].values)


def study_of(feature, signals, items=SAMPLE, **settings):
    """Layer i is signals[i] plus noise."""
    random = np.random.default_rng(0)
    shape = (len(items), WIDTH)
    vectors = {
        Readout(layer, "mean"): ArrayVectors(signal + random.normal(size=shape))
        for layer, signal in enumerate(signals)
    }
    config = Config(
        probe=ProbeSettings(hidden=(32,), learning_rate=0.003, standardise=False), **settings
    )
    tasks = [paired_task(paper_features()[feature], items)]
    experiment = Experiment(config, items, tasks, {}, [], "")
    return Study(experiment, "planted", len(signals) - 1, items, tasks, list(vectors), vectors)


def findings_of(trials):
    """Through every round, and without the baselines."""
    trials, findings = [trial for trial in trials if trial.key.encoder == "planted"], []
    probes = [job for trial in trials for job in trial.jobs if isinstance(job, Job)]
    fitted = dict(zip(probes, scheduler().outcomes(probes), strict=True))
    for trial in trials:
        outcomes = [fitted[job] if job in fitted else job.compute() for job in trial.jobs]
        for found in trial.score(trial, outcomes):
            findings += findings_of([found]) if isinstance(found, Trial) else [found]
    return findings


def analyse(name, study):
    return [row for row in findings_of(ANALYSES[name].plan(study)) if isinstance(row, Row)]


def values(rows, metric, by, **where):
    """The metric's values as a Series, indexed by one column."""
    frame = pd.DataFrame(rows)
    for column, cell in (where | {"metric": metric}).items():
        frame = frame[frame[column] == cell]
    assert len(frame)
    return frame.set_index(by).value
