"""Whole commands from an empty cache, beside the scripts that they replace, and at larger sizes."""

import re
import statistics
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import sklearn.metrics
import torch

from jaxprobe.analyses.base import Trial
from jaxprobe.benchmark import made_up, process
from jaxprobe.benchmark.bench import Bench, Comparison, interleave
from jaxprobe.benchmark.encoding import best_settings
from jaxprobe.benchmark.peers import probes as peers
from jaxprobe.benchmark.peers import script
from jaxprobe.benchmark.peers.encoders import Transformers
from jaxprobe.benchmark.training import SCORE_TOLERANCE, best_threads, peer_task, step_count
from jaxprobe.results.folder import RunFolder
from jaxprobe.runs.configs import load_config
from jaxprobe.runs.pipeline import prepare
from jaxprobe.system.memory import parse_size

_SENTENCES_TO_TUNE_ON = 1000
_TABLE_ROWS_PER_LANGUAGE = 20
_MOST_TEST_SENTENCES = 400
_METRICS = {
    "accuracy": sklearn.metrics.accuracy_score,
    "macro_f1": lambda *labels: sklearn.metrics.f1_score(*labels, average="macro"),
}


class Growth(NamedTuple):
    run: str
    seconds: float
    probe_steps: int
    peak_bytes: int
    estimated_bytes: int


def measure_growth(bench: Bench) -> Iterator[Growth]:
    """Each run has an empty cache. The larger in sentences has as many as the sweeps."""
    most = bench.config.sentences
    few = max(most // 10, 2)
    for sentences, seeds in ((few, 1), (most, 1), (few, 10)):
        settings = _typology_settings(bench, sentences) | {"seeds": seeds}
        plan = process.run("demo", settings, bench.new_folder(), "--dry_run").output
        (estimate,) = re.findall(r"Memory: +about (.*)", plan)
        run = process.run("demo", settings, bench.new_folder())
        title = f"{sentences:,} sentences a language, {seeds} seed(s)"
        steps = run.record["probe_steps"]
        yield Growth(title, run.seconds, steps, run.peak_bytes, parse_size(estimate))


def compare_whole_run(bench: Bench, repeats: int) -> Comparison:
    settings = _typology_settings(bench, bench.config.sentences)
    return _compare(bench, "demo", settings, "macro_f1", repeats)


def compare_table(bench: Bench, table: Path | None, repeats: int) -> Comparison:
    """The default settings. Without a table, the corpus's sentences with their languages."""
    if table is None:
        table = bench.new_folder() / "languages.csv"
        rows = [
            (text, language) for text, language, *_ in bench.sentences(_TABLE_ROWS_PER_LANGUAGE)
        ]
        pd.DataFrame(rows, columns=["text", "label"]).to_csv(table, index=False)
    return _compare(
        bench, "custom", _settings(bench) | {"task_data": str(table)}, "accuracy", repeats
    )


def compare_words(bench: Bench, treebanks: Path | None, repeats: int) -> Comparison:
    """Parts of speech in every layer. Without treebanks, made-up tags on the corpus's words."""
    count = bench.config.sentences
    treebanks = treebanks or made_up.write_treebank(bench.new_folder(), bench.sentences(count))
    settings = _settings(bench) | {"task_data": str(treebanks), "tasks": ["UPOS"]}
    settings |= {"sentences": count, "eval_sentences": min(count, _MOST_TEST_SENTENCES)}
    return _compare(bench, "syntax", settings, "accuracy", repeats)


def _settings(bench: Bench) -> dict[str, Any]:
    chosen = bench.config.model_dump(include={"encoders", "dtype", "memory_limit"})
    return chosen | {"platform": bench.platform}


def _typology_settings(bench: Bench, per_language: int) -> dict[str, Any]:
    """For a run on a corpus of just the sentences that it uses, so that no side reads more."""
    corpus = made_up.write_corpus(bench.new_folder(), bench.sentences(per_language))
    own = {"corpus": str(corpus), "sentences": per_language, "probe.standardise": False}
    return _settings(bench) | own


def _compare(
    bench: Bench, config: str, settings: Mapping[str, Any], metric: str, repeats: int
) -> Comparison:
    """Each side is a new process, and reads the same files."""
    # This process holds PyTorch too, so the limit is not for it.
    planning = {**settings, "memory_limit": None, "cache_dir": bench.config.cache_dir}
    plan, _ = prepare([load_config(config, planning)], None)
    (study,) = plan.encodings
    items = study.items.sentences
    texts = list(dict.fromkeys(item.text for item in items))
    trials = list({trial.jobs[0].probe_id: trial for trial in plan.trials if trial.jobs}.values())
    rows_of = {trial.task: study.rows_of(trial.task.items) for trial in trials}
    folds = [_peer_folds(trial, rows_of[trial.task]) for trial in trials]

    encoder = bench.encoder(bench.config.dtype)
    model = bench.peer_model(encoder, bench.config.dtype)
    sample = texts[:: max(len(texts) // _SENTENCES_TO_TUNE_ON, 1)]
    encoding = best_settings(bench, Transformers(model), sample)
    noise = torch.randn(1, len(items), encoder.config.width, device=bench.peer_device)
    threads = best_threads(bench, folds[0][0][0]._replace(matrix=0), noise)

    source = Path(settings.get("task_data") or settings["corpus"])
    peer = script.Script(source, items, model, encoding, folds, threads)

    def theirs() -> list[peers.Trained]:
        with peers.new_processes(1) as worker:
            return worker.submit(script.run, peer).result()

    runs = []
    sides = {
        "jaxprobe": lambda: runs.append(process.run(config, settings, bench.new_folder())),
        "peer": theirs,
    }
    seconds, results = interleave(sides, repeats)
    rows = RunFolder(runs[-1].out).results.rows()
    scores = {row.probe: row.value for row in rows if row.metric == metric}
    # The script scores every test item, and we leave out those that training has too.
    scores |= {row.probe: row.value for row in rows if row.metric == f"{metric}_with_overlap"}
    score = statistics.fmean(scores[trial.key.probe] for trial in trials)
    peer_score = statistics.fmean(
        _METRICS[metric](trial.task.scored.labels, probe.predictions)
        for trial, probe in zip(trials, results["peer"], strict=True)
    )
    size = f"{len(items):,} sentences"
    if items[0].span:
        size = f"{len(items):,} words in {len(texts):,} sentences"
    probes = sum(len(trial.candidates()) for trial in trials)
    limit = bench.config.memory_limit
    fitter = "scikit-learn" if trials[0].penalties else f"the plain loop, {threads} thread(s)"
    return Comparison(
        work=f"A whole run: {size}, {probes} distinct probes",
        peer=bench.peer_title(f"transformers, batches of {encoding[0]}, then {fitter}"),
        first_pass_seconds=None,
        seconds=seconds["jaxprobe"],
        peer_seconds=seconds["peer"],
        difference=abs(score - peer_score),
        tolerance=SCORE_TOLERANCE,
        profile={
            metric: score,
            f"peer_{metric}": peer_score,
            "steps": runs[-1].record["probe_steps"],
            "peer_steps": step_count(results["peer"]),
            "seconds_by_stage": runs[-1].record["seconds"],
            "peak_bytes": max(run.peak_bytes for run in runs),
            "memory_limit_bytes": parse_size(limit) if limit else None,
        },
    )


def _peer_folds(trial: Trial[Any], rows: np.ndarray) -> script.Folds:
    matrix = int(trial.key.layer) if trial.key.layer else script.NGRAMS
    tasks = [peer_task(job, matrix, rows) for job in trial.candidates()]
    size = len(tasks) // len(trial.jobs)
    return [tasks[first : first + size] for first in range(0, len(tasks), size)]
