"""`retrieval`: finding each sentence's translation by cosine, raw and less each language's mean."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from jaxprobe.analyses.base import Analysis, Findings, Study, Trial
from jaxprobe.analyses.general.baselines import ngram_study
from jaxprobe.analyses.statistics.scoring import main_score
from jaxprobe.probes.calculation import Arrays, Calculation
from jaxprobe.results.predictions import Answers
from jaxprobe.system.devices import next_power_of_two
from jaxprobe.tasks.parallel import ParallelTask
from jaxprobe.vectors.matrices import Vectors

_QUERIES_PER_BLOCK = 1024


def plan(study: Study[ParallelTask]) -> Iterator[Trial[ParallelTask]]:
    yield from _trials(study)
    if study.config.char_ngrams and study.is_first:
        for trial in _trials(ngram_study(study.experiment)):
            yield trial._replace(key=trial.key._replace(layer="", pooling=""))


def _trials(study: Study[ParallelTask]) -> Iterator[Trial[ParallelTask]]:
    for task in (task for task in study.tasks if len(task.items) > 1):
        sides = [study.rows_of(side) for side in (task.items, task.candidates)]
        queries, candidates = (len(padded(rows)) for rows in sides)
        for readout in study.readouts:
            vectors = study.vectors[readout]
            calculation = Calculation(
                functools.partial(_nearest, vectors, *sides),
                ["retrieval"],
                [(vectors, rows) for rows in sides],
                memory=16
                * ((queries + candidates) * vectors.width + _QUERIES_PER_BLOCK * candidates),
                is_stored=False,
            )
            yield Trial(study.key("retrieval", task, readout), task, [calculation], _score)


def padded(rows: Int[np.ndarray, "row"]) -> Int[np.ndarray, "padded"]:
    """Repeated up to one of a few lengths, so that few programs are compiled."""
    step = max(next_power_of_two(len(rows)) // 4, _QUERIES_PER_BLOCK)
    return np.resize(rows, -(-len(rows) // step) * step)


def centred(
    vectors: Float[jax.Array, "padded width"], count: int
) -> Float[jax.Array, "padded width"]:
    """The first `count` rows less their mean, and then zeros."""
    is_real = jnp.arange(len(vectors))[:, None] < count
    # Less the first row first, so that a large mean costs no digits and equal rows give zeros.
    near = jnp.where(is_real, vectors - vectors[0], 0)
    return jnp.where(is_real, near - near.sum(0) / count, 0)


def _nearest(vectors: Vectors, queries: np.ndarray, candidates: np.ndarray) -> Arrays:
    sides = (vectors.take(padded(rows)) for rows in (queries, candidates))
    found = nearest_by_cosine(*sides, len(queries), len(candidates))
    return {"found": np.asarray(found)[:, : len(queries)]}


@jax.jit
def nearest_by_cosine(
    queries: Float[jax.Array, "query width"],
    candidates: Float[jax.Array, "candidate width"],
    query_count: int,
    count: int,
) -> Int[jax.Array, "2 query"]:
    """Each query's nearest candidate: as they are, and after each side loses its mean."""
    queries = jnp.stack([queries, centred(queries, query_count)])
    candidates = jnp.stack([candidates, centred(candidates, count)])
    lengths = jnp.linalg.norm(candidates, axis=-1, keepdims=True)
    candidates = candidates / jnp.where(lengths > 0, lengths, 1)

    def block(part: jax.Array) -> jax.Array:
        cosines = jnp.einsum("vqw,vcw->vqc", part, candidates, precision="highest")
        return jnp.where(jnp.arange(cosines.shape[-1]) < count, cosines, -jnp.inf).argmax(-1)

    parts = queries.reshape(2, -1, _QUERIES_PER_BLOCK, queries.shape[-1]).swapaxes(0, 1)
    return jax.lax.map(block, parts).swapaxes(0, 1).reshape(2, -1)


def _score(trial: Trial[Any], outcomes: Sequence[Arrays]) -> Findings:
    raw, less_means = (Answers(trial.key, trial.task, found) for found in outcomes[0]["found"])
    return [raw, main_score(raw), main_score(less_means)._replace(metric="accuracy_centred")]


# The figures are those that every headline gets, from `probe`.
ANALYSIS = Analysis(plan=plan, takes=ParallelTask)
