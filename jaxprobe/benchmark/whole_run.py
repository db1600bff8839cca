"""Whole runs on sentences and on words, beside the peers, and at ten times the size."""

import re
import statistics
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import sklearn.metrics
import torch

from jaxprobe.benchmark import made_up, process
from jaxprobe.benchmark.bench import Bench, Comparison, interleave
from jaxprobe.benchmark.encoding import best_settings
from jaxprobe.benchmark.peers import probes as peers
from jaxprobe.benchmark.peers.encoders import Transformers
from jaxprobe.benchmark.training import SCORE_TOLERANCE, best_threads, peer_task, step_count
from jaxprobe.results.folder import RunFolder
from jaxprobe.runs.configs import load_config
from jaxprobe.runs.pipeline import prepare
from jaxprobe.system.memory import parse_size

_SENTENCES_TO_TUNE_ON = 1000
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


def compare_words(bench: Bench, treebanks: Path | None, repeats: int) -> Comparison:
    """Parts of speech in every layer. Without treebanks, made-up tags on the corpus's words."""
    count = bench.config.sentences
    treebanks = treebanks or made_up.write_treebank(bench.new_folder(), bench.sentences(count))
    settings = _settings(bench) | {"task_data": str(treebanks), "tasks": ["UPOS"]}
    settings |= {"sentences": count, "eval_sentences": count}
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
    """Each side is a new process. The peer is handed the items and splits that our run reads."""
    # This process holds PyTorch too, so the limit is not for it.
    planning = {**settings, "memory_limit": None, "cache_dir": bench.config.cache_dir}
    plan, _ = prepare([load_config(config, planning)], None)
    study = plan.encodings[0].study
    items = study.items.sentences
    texts = list(dict.fromkeys(item.text for item in items))
    probes = {job.probe_id: (trial, job) for trial in plan.trials for job in trial.jobs}.values()
    rows_of = {task: study.rows_of(task.items) for task in study.tasks}
    tasks = [peer_task(job, int(trial.key.layer), rows_of[trial.task]) for trial, job in probes]

    encoder = bench.encoder(bench.config.dtype)
    model = bench.peer_model(encoder, bench.config.dtype)
    sample = texts[:: max(len(texts) // _SENTENCES_TO_TUNE_ON, 1)]
    encoding = best_settings(bench, Transformers(model), sample)
    noise = torch.randn(1, len(items), encoder.config.width, device=bench.peer_device)
    threads = best_threads(bench, tasks[0]._replace(matrix=0), noise)

    def theirs() -> list[peers.Trained]:
        with peers.new_processes(1) as worker:
            return worker.submit(peers.run, model, items, encoding, tasks, threads).result()

    runs = []
    sides = {
        "jaxprobe": lambda: runs.append(process.run(config, settings, bench.new_folder())),
        "peer": theirs,
    }
    seconds, results = interleave(sides, repeats)
    scores = {
        (row.task, row.language, row.layer): row.value
        for row in RunFolder(runs[-1].out).results.rows()
        if (row.analysis, row.encoder, row.metric) == ("probe", study.encoder, metric)
    }
    keys = [trial.key for trial, _ in probes]
    score = statistics.fmean(scores[key.task, key.language, key.layer] for key in keys)
    peer_score = statistics.fmean(
        _METRICS[metric](task.test.labels, probe.predictions)
        for task, probe in zip(tasks, results["peer"], strict=True)
    )
    size = f"{len(items):,} sentences"
    if items[0].span:
        size = f"{len(items):,} words in {len(texts):,} sentences"
    limit = bench.config.memory_limit
    return Comparison(
        work=f"A whole run: {size}, {len(tasks)} distinct probes",
        peer=bench.peer_title(
            f"transformers, batches of {encoding[0]}, then the plain loop, {threads} thread(s)"
        ),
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
