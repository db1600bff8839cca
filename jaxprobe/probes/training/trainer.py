"""The compiled core: starting jobs in a device's slots, and training them until they stop.

The device itself picks which of its jobs take the next stretch of steps, and which are validated,
so each goes at its own pace and none waits for the host. Whatever differs between jobs, such as row
and class counts, is an array, so it causes no recompiling.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Shaped, UInt32

from jaxprobe.probes.heads import Head, Weights, cross_entropy, gather, input_scaling
from jaxprobe.probes.programs import choose, repeat
from jaxprobe.probes.training import optimizers, randomness
from jaxprobe.probes.training.layout import Bucket, Layout
from jaxprobe.probes.trees import Pack, Trees, next_pack, pack_loss

# What a check that fails to improve does to the rate of a structural probe.
_RATE_CUT = 0.1
# A row's validation costs about a quarter of its training.
_VALIDATED_PER_TRAINED = 4

# New values for some fields of a `JobState`.
Changes = dict[str, Any]


class Examples(NamedTuple):
    """What all of a bucket's jobs learn from: the vectors, and their splits laid end to end."""

    table: Float[Array, "row width"]
    rows: Int[Array, "item"]
    labels: Shaped[Array, "item"]
    weights: Float[Array, "item"]
    trees: Trees | None


class Span(NamedTuple):
    start: Int[Array, ""]
    size: Int[Array, ""]

    def block(self, first: Array, size: int) -> tuple[Int[Array, "item"], Bool[Array, "item"]]:
        """The places of a block, and which of them are not padding."""
        places = first + jnp.arange(size)
        real = places < self.size
        return self.start + places * real, real


class JobInputs(NamedTuple):
    """The part of a job on the device that training does not change."""

    key: UInt32[Array, "2"]
    starts: Int[Array, "layer"]
    # Items of `Examples`, or for distances, sentences of its trees.
    train: Span
    validation: Span
    # Always items.
    train_items: Span
    steps_per_epoch: Int[Array, ""]
    # How many jobs were given a slot before it.
    arrival: Int[Array, ""]
    classes: Int[Array, ""]
    learning_rate: Float[Array, ""]
    l2: Float[Array, ""]
    max_epochs: Int[Array, ""]
    epochs_per_check: Int[Array, ""]
    stop_on_accuracy: Bool[Array, ""]
    patience: Int[Array, ""]
    reset_misses: Bool[Array, ""]


class JobState(NamedTuple):
    """Checkpoints go by these names. A field that a job does not need holds no array."""

    weights: Weights
    optimizer_state: optimizers.Moments
    best_weights: Weights
    # Lower is better: the validation loss, or minus the accuracy.
    best_score: Float[Array, ""]
    best_epoch: Int[Array, ""]
    epochs: Int[Array, ""]
    # Steps since then. Once they make an epoch, the job waits to be validated.
    step: Int[Array, ""]
    misses: Int[Array, ""]
    running: Bool[Array, ""]
    input_scaling: Weights
    rate_factor: Float[Array, ""] | None


def _initial_state(bucket: Bucket, key: UInt32[Array, "2"]) -> JobState:
    head, zero = bucket.head, jnp.int32(0)
    weights = head.initial_weights(randomness.weights_key(key))
    unfitted = jnp.zeros((head.mixed_layers, head.width), jnp.float32)
    return JobState(
        weights=weights,
        optimizer_state=optimizers.first_moments(bucket.optimizer, weights),
        best_weights=weights,
        best_score=jnp.float32(jnp.inf),
        best_epoch=zero,
        epochs=zero,
        step=zero,
        misses=zero,
        running=jnp.bool(True),
        input_scaling={"input_mean": unfitted, "input_factor": unfitted}
        if head.standardise
        else {},
        rate_factor=jnp.float32(1) if head.objective == "distances" else None,
    )


@functools.cache
def state_layout(bucket: Bucket) -> JobState:
    """The shape and dtype of each array in a job's state."""
    return jax.eval_shape(functools.partial(_initial_state, bucket), np.zeros(2, np.uint32))


def _in_slots(
    layout: Layout,
    function: Callable[[JobState, JobInputs], Changes],
    states: JobState,
    jobs: JobInputs,
    slots: Int[Array, "chosen"],
) -> JobState:
    """Changes the states in some distinct slots. Those past the last slot are left out."""
    if layout.is_side_by_side:
        chosen = jax.tree.map(lambda held: held.at[slots].get(mode="clip"), (states, jobs))
        changes = jax.vmap(function)(*chosen)
    else:
        slots = slots[0]
        changes = function(*jax.tree.map(lambda held: held[slots], (states, jobs)))

    def write(held: Array, new: Array) -> Array:
        return held.at[slots].set(new, mode="drop", unique_indices=True)

    before = {name: getattr(states, name) for name in changes}
    return states._replace(**jax.tree.map(write, before, changes))


def start(
    layout: Layout,
    states: JobState,
    jobs: JobInputs,
    slots: Int[Array, "group"],
    examples: Examples,
) -> JobState:
    """Gives new jobs their first state. `states` and `jobs` lead with an axis of slots."""

    def first_state(_: JobState, job: JobInputs) -> Changes:
        def read(done: Array) -> tuple[Array, Array]:
            items, real = job.train_items.block(done, layout.block)
            shares = examples.weights[items] * real / job.train_items.size
            return gather(examples.table, job.starts, examples.rows[items]), shares

        first = _initial_state(layout.bucket, job.key)._asdict()
        if layout.bucket.head.standardise:
            size = jnp.where(slots[0] < layout.slots, job.train_items.size, 0)
            first["input_scaling"] = input_scaling(read, size, layout.block, layout.train_blocks)
        return first

    return _in_slots(layout, first_state, states, jobs, slots)


def read_out(states: JobState, slots: Int[Array, "group"]) -> JobState:
    """What a finished probe is made of."""
    needed = states._replace(weights={}, optimizer_state={})
    return jax.tree.map(lambda held: held.at[slots].get(mode="clip"), needed)


def advance(
    layout: Layout, states: JobState, jobs: JobInputs, examples: Examples, budget: Int[Array, ""]
) -> tuple[JobState, Int[Array, "slot 3"]]:
    """Trains for one stretch side by side, or in turn for about `budget` steps.

    Also gives each slot's `running`, `epochs` and `step`, which outlive the donated states.
    """

    def most_urgent(states: JobState, is_ready: Array, count: int) -> Array:
        urgency = -jobs.arrival.astype(jnp.float32)
        if layout.is_side_by_side:
            # Those with most steps to go, so that no long job is left to finish alone.
            epochs = (jobs.max_epochs - states.epochs).astype(jnp.float32)
            urgency = epochs * jobs.steps_per_epoch - states.step
        return jax.lax.top_k(jnp.where(states.running & is_ready, urgency, -jnp.inf), count)[1]

    def turn(carry: tuple[Array, JobState]) -> tuple[Array, JobState]:
        left, before = carry
        chosen = most_urgent(before, before.step < jobs.steps_per_epoch, layout.width)
        train = functools.partial(_train, layout, examples, left)
        states = _in_slots(layout, train, before, jobs, chosen)
        left -= (states.step - before.step).sum()
        chosen = most_urgent(states, states.step == jobs.steps_per_epoch, layout.checked)
        validated = jnp.where(_check_is_due(states, jobs), jobs.validation.size, 0).sum()
        left -= validated // (_VALIDATED_PER_TRAINED * layout.bucket.batch_size)
        end = functools.partial(_end_epoch, layout, examples)
        return left, _in_slots(layout, end, states, jobs, chosen)

    def goes_on(carry: tuple[Array, JobState]) -> Array:
        return (carry[0] > 0) & carry[1].running.any()

    with jax.default_matmul_precision(layout.bucket.matmul_precision):
        _, states = repeat(turn, (budget, states), goes_on, 1 if layout.is_side_by_side else None)
    return states, jnp.stack([states.running, states.epochs, states.step], 1)


def _item_losses(
    head: Head,
    weights: Weights,
    job: JobInputs,
    vectors: Float[Array, "layer item width"],
    labels: Shaped[Array, "item"],
    kept: Any = (),
) -> tuple[Float[Array, "item"], Float[Array, "item slot"]]:
    """For classes and numbers: each item's loss, and its logits."""
    projected = head.project(weights, head.standardised(weights, vectors))
    logits = head.logits(weights, projected, job.classes, kept)
    if head.objective == "classes":
        return cross_entropy(logits, labels), logits
    return jnp.square(logits[:, 0] - labels), logits


def _pack_loss(
    head: Head, weights: Weights, job: JobInputs, examples: Examples, pack: Pack
) -> Float[Array, ""]:
    words, origins = (
        head.standardised(weights, gather(examples.table, job.starts, examples.rows[items]))
        for items in (pack.words, pack.first_words)
    )
    # Distances come from inner products, which are accurate only near the origin.
    return pack_loss(head.project(weights, words - origins), pack)


class _Batch(NamedTuple):
    """All that a step needs, besides the weights and the vectors. A stretch leads with steps."""

    is_real: Bool[Array, ""]
    # Rows of the job's matrices, or for distances, sentences.
    rows: Int[Array, "item"]
    labels: Shaped[Array, "item"] | None
    shares: Float[Array, "item"]
    dropout_bits: list[UInt32[Array, "item pair"]]
    schedule: tuple[Float[Array, ""], Float[Array, ""]]


class _Learner(NamedTuple):
    step: Int[Array, ""]
    weights: Weights
    optimizer_state: optimizers.Moments


def _draw(layout: Layout, examples: Examples, state: JobState, job: JobInputs, first: Array) -> Any:
    """The stretch of batches from step `first` on."""
    bucket, train = layout.bucket, job.train
    steps = first + jnp.arange(layout.stretch)
    places = steps[:, None] * bucket.batch_size + jnp.arange(bucket.batch_size)
    real = (places < train.size) & state.running
    items = train.start + randomness.shuffled(job.key, state.epochs, places * real, train.size)
    # An epoch's short last batch is averaged over the rows that it has.
    weighted = real if examples.trees else examples.weights[items] * real
    rate = job.learning_rate * (1 if state.rate_factor is None else state.rate_factor)
    counts = state.epochs.astype(jnp.float32) * job.steps_per_epoch + steps + 1
    bits = functools.partial(randomness.dropout_bits, bucket.head, job.key, state.epochs)
    return _Batch(
        is_real=real[:, 0],
        rows=items if examples.trees else examples.rows[items],
        labels=None if examples.trees else examples.labels[items],
        shares=weighted / jnp.maximum(real.sum(1, keepdims=True), 1).astype(jnp.float32),
        dropout_bits=jax.vmap(lambda step: bits(step, bucket.batch_size))(steps),
        schedule=optimizers.schedule(bucket.optimizer, rate, counts),
    )


def _train(
    layout: Layout, examples: Examples, budget: Array, state: JobState, job: JobInputs
) -> Changes:
    """One stretch side by side. In turn, the rest of the epoch, or of `budget`."""
    bucket, head, is_fixed = layout.bucket, layout.bucket.head, layout.is_side_by_side
    last = jnp.where(state.running, jnp.minimum(job.steps_per_epoch, state.step + budget), 0)

    def updated(learner: _Learner, gradients: Weights, batch: _Batch) -> _Learner:
        step, weights, moments = learner
        if bucket.has_l2:
            gradients = jax.tree.map(lambda g, w: g + job.l2 * w, gradients, weights)
        stepped = optimizers.update(bucket.optimizer, weights, moments, gradients, *batch.schedule)
        return _Learner(step + 1, *stepped)

    def take_step(learner: _Learner, batch: Any) -> _Learner:
        vectors = gather(examples.table, job.starts, batch.rows)
        kept = randomness.kept_units(head, batch.dropout_bits)

        def loss(weights: Weights) -> Array:
            weights = weights | state.input_scaling
            losses, _ = _item_losses(head, weights, job, vectors, batch.labels, kept)
            return (losses * batch.shares).sum()

        stepped = updated(learner, jax.grad(loss)(learner.weights), batch)
        return choose(batch.is_real, stepped, learner) if is_fixed else stepped

    def take_stretch(learner: _Learner) -> _Learner:
        first = learner.step
        batches = _draw(layout, examples, state, job, first)

        def batch_of(learner: _Learner) -> _Batch:
            number = jnp.minimum(learner.step - first, layout.stretch - 1)
            return jax.tree.map(lambda drawn: drawn[number], batches)

        def goes_on(learner: _Learner) -> Array:
            return learner.step < first + batches.is_real.sum()

        def take_pack(carry: tuple[_Learner, Any, Weights]) -> tuple[_Learner, Any, Weights]:
            """A batch's gradient is summed over its packs, and the last of them takes the step."""
            (learner, done, total), batch = carry, batch_of(carry[0])
            assert examples.trees
            pack, count = next_pack(examples.trees, batch.rows, batch.shares, done, layout.pack)
            gradients = jax.grad(
                lambda weights: _pack_loss(head, weights | state.input_scaling, job, examples, pack)
            )(learner.weights)
            total = jax.tree.map(lambda g, t: g + jnp.where(done > 0, t, 0), gradients, total)
            is_last = goes_on(learner) & (done + count == (batch.shares > 0).sum())
            learner = choose(is_last, updated(learner, total, batch), learner)
            return learner, jnp.where(is_last, 0, done + count), total

        if examples.trees:
            # A batch that is cut short begins again, so the turns must be enough for any one.
            turns = max(layout.stretch, bucket.batch_size) if is_fixed else None
            carry = (learner, 0, learner.weights)
            return repeat(take_pack, carry, lambda carry: goes_on(carry[0]), turns)[0]
        if is_fixed:
            return jax.lax.scan(lambda *pair: (take_step(*pair), None), learner, batches)[0]
        end = first + batches.is_real.sum()
        return jax.lax.while_loop(
            lambda learner: learner.step < end,
            lambda learner: take_step(learner, batch_of(learner)),
            learner,
        )

    learner = _Learner(state.step, state.weights, state.optimizer_state)
    turns = 1 if is_fixed else None
    return repeat(take_stretch, learner, lambda learner: learner.step < last, turns)._asdict()


def _validation_score(
    layout: Layout, examples: Examples, state: JobState, job: JobInputs, is_due: Array
) -> Float[Array, ""]:
    head, weights, span = layout.bucket.head, state.weights | state.input_scaling, job.validation

    def add_block(carry: tuple[Any, Array]) -> tuple[Any, Array]:
        done, total = carry
        items, real = span.block(done, layout.pack or layout.block)
        if examples.trees:
            shares = real.astype(jnp.float32)
            pack, count = next_pack(examples.trees, items, shares, jnp.int32(0), layout.pack)
            return done + count, total + _pack_loss(head, weights, job, examples, pack)
        vectors = gather(examples.table, job.starts, examples.rows[items])
        losses, logits = _item_losses(head, weights, job, vectors, labels := examples.labels[items])
        # A diverged probe still has an argmax, which must not pass for an accuracy.
        hits = jnp.where(jnp.isnan(losses), jnp.nan, logits.argmax(-1) == labels)
        scores = jnp.where(job.stop_on_accuracy, -hits, losses)
        return done + layout.block, total + (scores * examples.weights[items]).sum(where=real)

    def goes_on(carry: tuple[Any, Array]) -> Array:
        return is_due & (carry[0] < span.size)

    _, total = repeat(add_block, (0, jnp.float32(0)), goes_on, layout.validation_blocks)
    return total / span.size


def _check_is_due(state: JobState, job: JobInputs) -> Bool[Array, "*slot"]:
    epochs = state.epochs + 1
    is_time = (epochs % job.epochs_per_check == 0) | (epochs >= job.max_epochs)
    return state.running & (state.step == job.steps_per_epoch) & is_time


def _end_epoch(layout: Layout, examples: Examples, state: JobState, job: JobInputs) -> Changes:
    """Applies the stopping rule, if the job has taken all of an epoch's steps."""
    has_ended, due = state.running & (state.step == job.steps_per_epoch), _check_is_due(state, job)
    score, epochs = _validation_score(layout, examples, state, job, due), state.epochs + has_ended
    improved = due & (score < state.best_score)
    missed = due & ~improved
    misses = jnp.where(improved & job.reset_misses, 0, state.misses + missed)
    changes = {
        "best_weights": choose(improved, state.weights, state.best_weights),
        "best_score": jnp.where(improved, score, state.best_score),
        "best_epoch": jnp.where(improved, epochs, state.best_epoch),
        "epochs": epochs,
        "step": jnp.where(has_ended, 0, state.step),
        "misses": misses,
        "running": state.running & (misses < job.patience) & (epochs < job.max_epochs),
    }
    if state.rate_factor is not None:
        changes["rate_factor"] = state.rate_factor * jnp.where(missed, _RATE_CUT, 1)
    return changes
