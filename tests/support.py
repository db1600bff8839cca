"""Helpers that several test folders use."""

import dataclasses
from pathlib import Path

import jax
import numpy as np
import pytest

from jaxprobe.cli.main import main
from jaxprobe.config.probes import ProbeSettings
from jaxprobe.data import SAMPLE_FOLDER
from jaxprobe.probes.job import Job
from jaxprobe.probes.training.scheduler import Scheduler
from jaxprobe.probes.training.slots import Slots
from jaxprobe.probes.training.trainer import Bucket
from jaxprobe.probes.waves import VectorTable
from jaxprobe.system.devices import mesh_of
from jaxprobe.tasks.task import Split
from jaxprobe.vectors.matrices import ArrayVectors

ROOT = Path(__file__).parents[1]
SHARED = ROOT.parent / "shared" / "data"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="../shared/data is absent")


def devices(count=2):
    """The default platform's devices: an accelerator, if the tests were pointed at one."""
    return tuple(jax.local_devices()[:count])


def scheduler(**options):
    return Scheduler(**{"devices": devices(), "memory_budget": 10**9} | options)


def sample_texts(per_language):
    return [
        line
        for path in sorted(SAMPLE_FOLDER.glob("*.txt"))
        for line in path.read_text(encoding="utf-8").splitlines()[:per_language]
    ]


def cluster_job(rows=150, classes=3, *, layers=1, width=12, gap=0.6, seed=0, **settings):
    """Noisy clusters: `rows` to train on, 60 to validate and 200 to test."""
    random = np.random.default_rng([rows, classes])
    labels = random.integers(classes, size=rows + 260)
    centres = gap * random.normal(size=(layers, classes, width))
    arrays = centres[:, labels] + random.normal(size=(layers, len(labels), width))
    splits = [
        Split(part, labels[part]) for part in np.split(np.arange(len(labels)), [rows, rows + 60])
    ]
    settings = ProbeSettings(
        **{"hidden": (16,), "learning_rate": 0.02, "patience": 2, "standardise": False} | settings
    )
    return Job(tuple(map(ArrayVectors, arrays)), *splits, classes, settings, seed)


def with_settings(job, **changes):
    return dataclasses.replace(job, settings=job.settings.model_copy(update=changes))


def with_vectors(job, change):
    changed = tuple(ArrayVectors(change(matrix.read())) for matrix in job.vectors)
    return dataclasses.replace(job, vectors=changed)


def number_job(rows=150, **settings):
    """Labels that are a noisy linear function of the vectors, in units far from 0 and 1."""
    job, random = cluster_job(rows, **settings), np.random.default_rng(1)
    vectors = job.vectors[0].read()
    labels = 5000 + 300 * (vectors[:, :4].sum(1) + 0.3 * random.normal(size=len(vectors)))
    splits = [
        Split(split.rows, labels[split.rows]) for split in (job.train, job.validation, job.test)
    ]
    return Job(job.vectors, *splits, 1, job.settings, objective="numbers")


def tree_job(sentences=30, longest=12, *, width=12, **settings):
    """Random trees. Each word's vector is its head's plus a step of length one."""
    random, vectors, splits = np.random.default_rng(0), [], []
    for count in (sentences, 10, 10):
        lengths, heads = np.r_[1, longest, random.integers(2, longest, count - 2)], []
        for length in lengths:
            order, own, words = (
                random.permutation(length),
                np.zeros(length, int),
                np.zeros((length, width)),
            )
            for number, word in enumerate(order):
                own[word] = order[random.integers(number)] if number else word
                words[word] = words[own[word]] + random.normal(size=width) / width**0.5
            heads += list(len(heads) + own)
            vectors += list(words + 3)
        splits.append(
            Split(np.arange(len(vectors) - len(heads), len(vectors)), heads, lengths=lengths)
        )
    settings = ProbeSettings(
        **{"hidden": (8,), "learning_rate": 0.05, "batch_size": 20, "standardise": False} | settings
    )
    return Job((ArrayVectors(np.array(vectors)),), *splits, 1, settings, objective="distances")


def slots_holding(job, on=None, width=1):
    slots = Slots(
        Bucket.of(job, "highest"), [job], VectorTable(job.vectors, mesh_of(on or devices()))
    )
    slots.hold([job], width, {})
    return slots


def command(*arguments):
    """Runs the command line in this process, and returns its exit status."""
    with pytest.raises(SystemExit) as stopped:
        main([str(argument) for argument in arguments])
    return stopped.value.code
