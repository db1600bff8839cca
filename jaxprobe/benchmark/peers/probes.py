"""A probe in a PyTorch loop: alone, or in a process for each core."""

import copy
import functools
import multiprocessing
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Int

from jaxprobe.config.probes import ProbeSettings
from jaxprobe.tasks.task import Split


class Task(NamedTuple):
    # Its place on the first axis of the vectors.
    matrix: int
    train: Split
    validation: Split
    test: Split
    classes: int
    settings: ProbeSettings


class Trained(NamedTuple):
    predictions: Int[np.ndarray, "item"]
    steps: int


def train(task: Task, vectors: torch.Tensor, *, fused: bool = False) -> Trained:
    """With early stopping on validation loss, and the best epoch's weights restored."""
    torch.manual_seed(0)
    settings, device, steps = task.settings, vectors.device, 0
    layers: list[torch.nn.Module] = []
    width = vectors.shape[-1]
    for units in settings.hidden:
        layers += [
            torch.nn.Linear(width, units),
            torch.nn.ReLU(),
            torch.nn.Dropout(settings.dropout),
        ]
        width = units
    model = torch.nn.Sequential(*layers, torch.nn.Linear(width, task.classes)).to(device)
    optimizer = torch.optim.Adam(model.parameters(), settings.learning_rate, fused=fused or None)
    loss = torch.nn.CrossEntropyLoss()
    (train_x, train_y), (validation_x, validation_y), (test_x, _) = (
        (vectors[task.matrix][split.rows], torch.tensor(split.labels, device=device).long())
        for split in (task.train, task.validation, task.test)
    )
    if settings.standardise:
        deviation, mean = torch.std_mean(train_x, 0, correction=0)
        for inputs in (train_x, validation_x, test_x):
            inputs.sub_(mean).div_(deviation.where(deviation > 0, 1))
    best_loss, best_weights, misses = float("inf"), model.state_dict(), 0
    for _ in range(settings.max_epochs):
        model.train()
        for batch in torch.randperm(len(train_y), device=device).split(settings.batch_size):
            optimizer.zero_grad()
            loss(model(train_x[batch]), train_y[batch]).backward()
            optimizer.step()
            steps += 1
        model.eval()
        with torch.no_grad():
            validation_loss = loss(model(validation_x), validation_y).item()
        misses += 1
        if validation_loss < best_loss:
            best_loss, best_weights, misses = validation_loss, copy.deepcopy(model.state_dict()), 0
        if misses == settings.patience:
            break
    model.load_state_dict(best_weights)
    with torch.no_grad():
        return Trained(model(test_x).argmax(1).cpu().numpy(), steps)


def plain_loop(tasks: Sequence[Task], vectors: torch.Tensor, threads: int) -> list[Trained]:
    torch.set_num_threads(threads)
    return [train(task, vectors) for task in tasks]


def new_processes(count: int) -> ProcessPoolExecutor:
    return ProcessPoolExecutor(count, multiprocessing.get_context("spawn"))


def fused_in_processes(
    tasks: Sequence[Task], vectors: Path, device: str, processes: ProcessPoolExecutor
) -> list[Trained]:
    return list(processes.map(functools.partial(_train_fused, vectors, device), tasks))


def _train_fused(vectors: Path, device: str, task: Task) -> Trained:
    torch.set_num_threads(1)
    return train(task, _loaded(vectors, device), fused=True)


@functools.cache
def _loaded(path: Path, device: str) -> torch.Tensor:
    return torch.from_numpy(np.load(path, mmap_mode="c")).to(device)
