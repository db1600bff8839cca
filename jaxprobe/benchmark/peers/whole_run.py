"""An experiment from text to scores."""

from collections.abc import Sequence

import sklearn.metrics
import torch

from jaxprobe.benchmark.peers.encoders import Model, Transformers
from jaxprobe.benchmark.peers.probes import Task, plain_loop


def run(
    model: Model,
    texts: Sequence[str],
    encoding: tuple[int, int],
    tasks: Sequence[Task],
    threads: int,
) -> tuple[list[float], int]:
    """Each task's macro-F1, and the steps taken. `encoding` is a batch size and a thread count."""
    vectors = torch.from_numpy(Transformers(model).encode(texts, *encoding)).to(model.device)
    trained = plain_loop(tasks, vectors, threads)
    scores = [
        sklearn.metrics.f1_score(task.test.labels, one.predictions, average="macro")
        for task, one in zip(tasks, trained, strict=True)
    ]
    return scores, sum(one.steps for one in trained)
