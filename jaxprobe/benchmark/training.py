"""A real sweep with early stopping, beside PyTorch: the 25 tasks on a middle and the top layer."""

import contextlib
import dataclasses
import statistics
from collections.abc import Callable, Sequence

import numpy as np
import torch

from jaxprobe.benchmark.bench import Bench, Comparison, fastest, interleave, timed
from jaxprobe.benchmark.peers import probes as peers
from jaxprobe.probes.job import Job, distinct
from jaxprobe.probes.metrics import macro_f1
from jaxprobe.probes.training.scheduler import Scheduler
from jaxprobe.runs.pipeline import prepare
from jaxprobe.system.devices import core_count
from jaxprobe.system.progress import say
from jaxprobe.tasks.task import Split
from jaxprobe.vectors import store
from jaxprobe.vectors.matrices import Vectors

# The sides draw different weights and batches. Their mean score should still be close.
SCORE_TOLERANCE = 0.02
_BRIEF_EPOCHS = 5


def compare_training(bench: Bench, train_rows: int) -> list[Comparison]:
    jobs = sweep_jobs(bench, train_rows)
    matrices = list(dict.fromkeys(job.vectors[0] for job in jobs))
    tasks = [peer_task(job, matrices.index(job.vectors[0])) for job in jobs]
    np.save(path := bench.scratch / "vectors.npy", [matrix.read() for matrix in matrices])
    first_pass, _ = timed(lambda: train(bench, jobs))
    theirs: dict[str, Callable[[], list[peers.Trained]]] = {}
    with contextlib.ExitStack() as stack:
        if "plain_loop" in bench.peers:
            vectors = torch.from_numpy(np.load(path)).to(bench.peer_device)
            threads = best_threads(bench, tasks[0], vectors)
            theirs[f"plain PyTorch loop, {threads} thread(s)"] = lambda: peers.plain_loop(
                tasks, vectors, threads
            )
        if "fused_adam" in bench.peers:
            processes = stack.enter_context(peers.new_processes(cores := core_count()))
            peers.fused_in_processes(tasks[:1] * 2 * cores, path, bench.peer_device, processes)
            theirs[f"fused Adam, {cores} process(es)"] = lambda: peers.fused_in_processes(
                tasks, path, bench.peer_device, processes
            )
        sides = {"jaxprobe": lambda: train(bench, jobs), **theirs}
        seconds, results = interleave(sides, bench.repeats)

    steps = {side: step_count(trained) for side, trained in results.items()}
    scores = {side: _mean_score(tasks, trained) for side, trained in results.items()}
    step_time = {side: 1e6 * statistics.median(seconds[side]) / steps[side] for side in seconds}
    rows = max(len(job.train) for job in jobs)
    return [
        Comparison(
            work=f"Training {len(jobs)} probes on up to {rows:,} rows",
            peer=bench.peer_title(title),
            first_pass_seconds=first_pass,
            seconds=seconds["jaxprobe"],
            peer_seconds=seconds[title],
            difference=abs(scores["jaxprobe"] - scores[title]),
            tolerance=SCORE_TOLERANCE,
            profile={
                "macro_f1": scores["jaxprobe"],
                "peer_macro_f1": scores[title],
                "steps": steps["jaxprobe"],
                "peer_steps": steps[title],
                "microseconds_per_step": step_time["jaxprobe"],
                "peer_microseconds_per_step": step_time[title],
            },
        )
        for title in theirs
    ]


def sweep_jobs(bench: Bench, train_rows: int, seeds: int = 1) -> list[Job]:
    """The distinct probes, with their vectors in the cache."""
    layers = (str(bench.encoder(bench.config.dtype).depth // 2), "top")
    plan, _ = prepare([bench.config.model_copy(update={"layers": layers, "seeds": seeds})], None)
    ((study, encoding),) = plan.encodings.items()
    store.fill(encoding, study.readouts)
    encoding.encoder.release()
    jobs = [job for trial in plan.trials for job in trial.jobs]
    # Jobs that shared a split go on sharing it, as they do in a run.
    thinned = {job.train: _thinned(job.train, train_rows) for job in jobs}
    return distinct(dataclasses.replace(job, train=thinned[job.train]) for job in jobs)


def train(bench: Bench, jobs: Sequence[Job]) -> list[peers.Trained]:
    matrices: set[Vectors] = {job.vectors[0] for job in jobs}
    budget = sum(matrix.nbytes for matrix in matrices)
    outcomes = Scheduler(bench.devices, budget).outcomes(jobs)
    return [
        peers.Trained(outcome.predictions, outcome.probe.epochs * job.steps_per_epoch)
        for job, outcome in zip(jobs, outcomes, strict=True)
    ]


def peer_task(job: Job, matrix: int, rows: np.ndarray | None = None) -> peers.Task:
    """The same job. `rows` says where its own are in the peer's matrix, if not in their places."""
    train, validation, test = (
        split if rows is None else Split(rows[split.rows], split.labels)
        for split in (job.train, job.validation, job.test)
    )
    return peers.Task(matrix, train, validation, test, job.classes, job.settings)


def briefly(task: peers.Task) -> peers.Task:
    return task._replace(settings=task.settings.model_copy(update={"max_epochs": _BRIEF_EPOCHS}))


def best_threads(bench: Bench, task: peers.Task, vectors: torch.Tensor) -> int:
    say("  Finding the best thread count for the plain loop")
    brief = [briefly(task)]
    peers.plain_loop(brief, vectors, 1)  # warms it up
    return fastest(lambda count: peers.plain_loop(brief, vectors, count), bench.thread_counts[::-1])


def step_count(trained: Sequence[peers.Trained]) -> int:
    return sum(probe.steps for probe in trained)


def _thinned(split: Split, most_rows: int) -> Split:
    kept = np.linspace(0, len(split) - 1, min(most_rows, len(split))).round().astype(int)
    return Split(split.rows[kept], split.labels[kept])


def _mean_score(tasks: Sequence[peers.Task], trained: Sequence[peers.Trained]) -> float:
    pairs = zip(tasks, trained, strict=True)
    return statistics.fmean(macro_f1(task.test.labels, probe.predictions) for task, probe in pairs)
