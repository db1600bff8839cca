"""`mdl`: the online code length of the training labels (Voita & Titov 2020).

The labels are sent in blocks that double in size. The first costs log₂(classes) bits a label, and
each later one its cross-entropy under a probe trained on all before it. That probe stops early
on a tenth of those earlier rows, so it uses nothing that a receiver would lack.
Where items come in groups, such as families or a sentence's words, a block is whole groups.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from jaxtyping import Int

from jaxprobe.analyses.base import (
    Analysis,
    Study,
    Trial,
)
from jaxprobe.probes.job import Outcome
from jaxprobe.results import scores as arrange
from jaxprobe.results.tables import Row
from jaxprobe.tasks.task import Split

_MOST_HALVINGS = 10
_SMALLEST_FIRST_BLOCK = 20


def plan(study: Study[Any]) -> Iterator[Trial[Any]]:
    heads = study.trained_heads("mdl")
    for task in (task for task in study.tasks if heads and not task.is_test_only):
        train, groups = task.training_groups()
        blocks = [_blocks(train, groups, seed) for seed in range(study.config.seeds)]
        if not all(blocks):
            study.note(f"mdl skips {task.title}: too few training sentences.")
            continue
        score = functools.partial(_score, len(np.unique(train.labels)))
        for trial in study.trials("mdl", task, score, heads=heads):
            job = trial.jobs[0]
            yield trial._replace(
                jobs=[
                    dataclasses.replace(job, checked=False, **parts) for parts in blocks[job.seed]
                ]
            )


def _blocks(
    train: Split, groups: Int[np.ndarray, "item"] | None, seed: int
) -> list[dict[str, Any]]:
    """The splits of the job that sends each block but the first."""
    random = np.random.default_rng(seed)
    order = random.permutation(len(train))
    ends = len(train) >> np.arange(_MOST_HALVINGS, -1, -1)
    ends = ends[ends >= _SMALLEST_FIRST_BLOCK]
    if groups is not None:
        turns = random.permutation(groups.max() + 1)[groups]
        in_turn = np.sort(turns)
        ends = np.unique(np.searchsorted(in_turn, in_turn[ends - 1], "right"))
        # Within a block the order stays random, so that validation is not one group's.
        block_of = np.searchsorted(in_turn[ends - 1], turns[order])
        order = order[np.argsort(block_of, kind="stable")]
    return [
        {
            name: Split(train.rows[places], train.labels[places])
            for name, places in zip(
                ("validation", "train", "test"),
                np.split(order[:end], [sent // 10, sent]),
                strict=True,
            )
        }
        for sent, end in itertools.pairwise(ends)
    ]


def _score(classes: int, trial: Trial[Any], outcomes: Sequence[Outcome]) -> Iterator[Row]:
    """Each block's bits, the whole code's, and how much shorter that is than the uniform code."""
    sizes = [len(trial.jobs[0].train) + len(trial.jobs[0].validation)]
    sizes += [len(job.test) for job in trial.jobs]
    costs = [sizes[0] * math.log2(classes)]
    costs += [outcome.losses.sum(dtype=np.float64) / math.log(2) for outcome in outcomes]
    for block, (bits, size) in enumerate(zip(costs, sizes, strict=True)):
        yield trial.key.under(sum(sizes[:block])).scored("block_bits", bits, size)
    yield trial.key.scored("codelength_bits", sum(costs), sum(sizes))
    yield trial.key.scored("compression", sum(sizes) * math.log2(classes) / sum(costs), sum(sizes))


ANALYSIS = Analysis(
    plan=plan,
    objectives=("classes",),
    show=lambda runs: arrange.task_views(runs, "mdl", "the online code", "compression"),
    method="Description lengths are online codes (Voita & Titov 2020).",
)
