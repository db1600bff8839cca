"""`retrieval`: finding each sentence's translation by cosine, raw and less each language's mean."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from jaxprobe.analyses.base import Analysis, Findings, Study
from jaxprobe.analyses.general.baselines import ngram_study
from jaxprobe.analyses.statistics.scoring import main_score
from jaxprobe.results.folder import RunFolder
from jaxprobe.results.predictions import Answers
from jaxprobe.results.tables import Row
from jaxprobe.system.devices import next_power_of_two, select_devices
from jaxprobe.system.progress import progress_bar
from jaxprobe.tasks.parallel import ParallelTask

_QUERIES_PER_BLOCK = 1024


def finish(studies: Sequence[Study[ParallelTask]], folder: RunFolder) -> Findings:
    config = studies[0].config
    device = select_devices(config.platform)[0]
    baselines = [ngram_study(studies[0].experiment)] if config.char_ngrams else []
    for study in [*studies, *baselines]:
        tasks = [task for task in study.tasks if len(task.items) > 1]
        with progress_bar(f"Retrieving with {study.encoder}", len(tasks)) as advance:
            for task in tasks:
                folder.predictions.add_sentences(task.candidates, np.arange(len(task.candidates)))
                sides = [study.rows_of(side) for side in (task.items, task.candidates)]
                for readout in study.readouts:
                    key = Row.of(task, "retrieval", study.encoder)
                    if study not in baselines:
                        key = key._replace(layer=str(readout.layer), pooling=readout.pooling)
                    queries, candidates = map(study.vectors[readout].read, sides)
                    raw, centred = (
                        Answers(key, task, found) for found in nearest(queries, candidates, device)
                    )
                    yield from (
                        raw,
                        main_score(raw),
                        main_score(centred)._replace(metric="accuracy_centred"),
                    )
                advance(1)


def nearest(
    queries: Float[np.ndarray, "query width"],
    candidates: Float[np.ndarray, "candidate width"],
    device: jax.Device,
) -> Int[np.ndarray, "2 query"]:
    """Each query's nearest candidate: as they are, and after each side loses its mean."""

    def padded(vectors: np.ndarray, rows: int) -> jax.Array:
        both = np.stack([vectors, vectors - vectors.mean(0, np.float64).astype(np.float32)])
        return jax.device_put(np.pad(both, ((0, 0), (0, rows - len(vectors)), (0, 0))), device)

    blocks = -(-len(queries) // _QUERIES_PER_BLOCK)
    found = nearest_by_cosine(
        padded(queries, blocks * _QUERIES_PER_BLOCK),
        padded(candidates, next_power_of_two(max(len(candidates), _QUERIES_PER_BLOCK))),
        len(candidates),
    )
    return np.asarray(found)[:, : len(queries)]


@jax.jit
def nearest_by_cosine(
    queries: Float[jax.Array, "2 query width"],
    candidates: Float[jax.Array, "2 candidate width"],
    count: int,
) -> Int[jax.Array, "2 query"]:
    lengths = jnp.linalg.norm(candidates, axis=-1, keepdims=True)
    candidates = candidates / jnp.where(lengths > 0, lengths, 1)

    def block(part: jax.Array) -> jax.Array:
        cosines = jnp.einsum("vqw,vcw->vqc", part, candidates, precision="highest")
        return jnp.where(jnp.arange(cosines.shape[-1]) < count, cosines, -jnp.inf).argmax(-1)

    parts = queries.reshape(2, -1, _QUERIES_PER_BLOCK, queries.shape[-1]).swapaxes(0, 1)
    return jax.lax.map(block, parts).swapaxes(0, 1).reshape(2, -1)


# The figures are those that every headline gets, from `probe`.
ANALYSIS = Analysis(finish=finish, takes=ParallelTask)
