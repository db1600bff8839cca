"""`similarity`: linear CKA (Kornblith et al. 2019), between languages and between encoders.

For centred matrices with a row for each item, it is ‖XᵀY‖² / (‖XᵀX‖ ‖YᵀY‖). That is 1 if the two
differ only by a rotation and a scale. Unrelated vectors score above 0, the more so the fewer the
items, so each score has its `chance` beside it: its mean over all ways of pairing the rows.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jaxtyping import Float

from jaxprobe.analyses.base import Analysis, Findings, Study, Trial
from jaxprobe.analyses.general.retrieval import centred, padded
from jaxprobe.probes.calculation import Arrays, Calculation
from jaxprobe.results import scores as arrange
from jaxprobe.results.collection import Collection
from jaxprobe.results.tables import PROBE_COLUMNS, Row
from jaxprobe.results.views import Figure, Heatmaps, Panel, Scale, Table, View
from jaxprobe.tasks.items import Items
from jaxprobe.tasks.parallel import ParallelTask
from jaxprobe.tasks.task import ALL, Task
from jaxprobe.vectors.matrices import Vectors

# Two encoders are compared at every two layers, so on a sample.
_MOST_ITEMS = 2048
_NAME = "Linear CKA"

Side = Sequence[tuple[Vectors, np.ndarray]]


def plan(study: Study[Any]) -> Iterator[Trial[Any]]:
    parallel = [task for task in study.tasks if isinstance(task, ParallelTask)]
    if not parallel and not study.others:
        study.note("similarity needs two encoders in one command, or --config=alignment.")
    for task in (task for task in parallel if len(task.items) > 1):
        sides = [study.rows_of(side) for side in (task.items, task.translations)]
        for readout in study.readouts:
            ours, theirs = ([(study.vectors[readout], rows)] for rows in sides)
            yield _trial([study.key("similarity", task, readout)], task, ours, theirs)
    for other in study.others:
        if study.encoder < other.encoder and study.tasks:
            yield from _between_encoders(study, other)


def _between_encoders(study: Study[Any], other: Study[Any]) -> Iterator[Trial[Any]]:
    shared = Items.of(item for item in study.items.sentences if item in other.items.row_of)
    # Ids are hashes, so the least of them are a random sample that is the same in every run.
    sample = Items.of(shared.sentences[row] for row in np.argsort(shared.ids)[:_MOST_ITEMS])
    if len(sample) < 2:
        return
    task, keys = study.tasks[0], []
    for ours, theirs in itertools.product(study.readouts, other.readouts):
        differences = [its for own, its in zip(ours[1:], theirs[1:], strict=True) if own != its]
        condition = ":".join([other.encoder, str(theirs.layer), *differences])
        key = study.key("similarity", task, ours)
        keys.append(key._replace(task=ALL, language=ALL, condition=condition))
    sides = (
        [(own.vectors[readout], own.rows_of(sample)) for readout in own.readouts]
        for own in (study, other)
    )
    yield _trial(keys, task, *sides)


def _trial(keys: Sequence[Row], task: Task, ours: Side, theirs: Side) -> Trial[Any]:
    """`keys` has one for each of our matrices with each of theirs."""
    reads, count = [*ours, *theirs], len(ours[0][1])
    widths = [vectors.width for vectors, _ in reads]
    memory = 4 * (len(padded(ours[0][1])) * (sum(widths) + 2 * max(widths)) + max(widths) ** 2)
    compute = functools.partial(_compare, ours, theirs)
    calculation = Calculation(compute, ["cka", len(ours)], reads, memory)
    return Trial(keys[0], task, [calculation], functools.partial(_score, keys, count))


def _compare(ours: Side, theirs: Side) -> Arrays:
    first, second = (
        [normalised(vectors.take(padded(rows)), len(rows)) for vectors, rows in side]
        for side in (ours, theirs)
    )
    pairs = list(itertools.product(first, second))
    scores = [(_squared_product(x, y), x_trace * y_trace) for (x, x_trace), (y, y_trace) in pairs]
    cka, traces = np.array(jax.device_get(scores), float).T
    return {"cka": cka.clip(max=1), "chance": traces / (len(ours[0][1]) - 1)}


@jax.jit
def normalised(
    vectors: Float[jax.Array, "padded width"], count: int
) -> tuple[jax.Array, jax.Array]:
    """Centred, and scaled so that ‖XᵀX‖ is 1; with the trace of XᵀX. Equal rows give NaN."""
    vectors = centred(vectors, count)
    vectors /= jnp.abs(vectors).max()
    vectors /= _squared_product(vectors, vectors) ** 0.25
    return vectors, jnp.square(vectors).sum()


@jax.jit
def _squared_product(first: jax.Array, second: jax.Array) -> jax.Array:
    return jnp.square(jnp.matmul(first.T, second, precision="highest")).sum()


def _score(keys: Sequence[Row], count: int, _: Trial[Any], outcomes: Sequence[Arrays]) -> Findings:
    for key, cka, chance in zip(keys, outcomes[0]["cka"], outcomes[0]["chance"], strict=True):
        if not np.isnan(cka):
            yield from (key.scored("cka", cka, count), key.scored("chance", chance, count))


def show(runs: Collection) -> Iterator[View]:
    rows = arrange.select(runs.results, analysis="similarity")
    chances = rows.loc[rows.metric == "chance", [*PROBE_COLUMNS, "value"]]
    scores = rows[rows.metric == "cka"].merge(chances.rename(columns={"value": "chance"}))
    for target, own in scores[scores.language != ALL].groupby("condition", sort=False):
        subject = f"{_NAME} between sentences and their translations into {target},"
        name = f"similarity to {target}"
        yield from arrange.task_figures(runs, name, subject, own, _NAME, is_main=True)
        means = own.groupby(["layer", "series"], sort=False).value.mean().reset_index()
        cells = arrange.with_index(arrange.in_layer_order(arrange.pivot(means, "layer")), "Layer")
        note = f"Unrelated sentences would score about {own.chance.mean():.2f}."
        title = f"{subject} {arrange.mean_of(own) or 'by layer'}"
        yield Table(name, title, cells, note, is_main=True)
    between = scores[scores.language == ALL]
    if len(between):
        yield from _encoder_views(between)


def _encoder_views(scores: pd.DataFrame) -> Iterator[View]:
    parts = scores.condition.str.extract(r"(.*?):(\d+|mean)(?::(.*))?$")
    other = (parts[0] + " " + parts[2].fillna("").str.replace(":", " ")).str.strip()
    scores = scores.assign(other=other, other_layer=parts[1])
    for (suite, series, name), own in scores.groupby(["suite", "series", "other"], sort=False):
        cells = arrange.pivot(own, "layer", "other_layer")
        cells = arrange.in_layer_order(arrange.in_layer_order(cells).T).T
        title = f"{_NAME} between {series} and {name}, on {own.n.max():,} items"
        note = f"Unrelated items would score about {own.chance.mean():.2f}."
        chart = Heatmaps([Panel("", cells)], Scale(_NAME), f"Layer of {name}", f"Layer of {series}")
        label = f"{suite} similarity {series} {name}"
        yield Figure(label, f"{title}. {note}", chart, is_main=True)
        nearest = pd.DataFrame(
            {f"Nearest layer of {name}": cells.idxmax(axis=1), _NAME: cells.max(axis=1)}
        )
        yield Table(
            label, title, arrange.with_index(nearest, f"Layer of {series}"), note, is_main=True
        )


ANALYSIS = Analysis(
    plan=plan,
    show=show,
    method="Similarity is linear centred kernel alignment (CKA; Kornblith et al. 2019).",
    takes=Task,
)
