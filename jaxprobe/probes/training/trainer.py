"""The jitted core: starting a batch of jobs, and training them until they stop.

Epochs and steps loop on the device, jobs are vmapped, and the batch is sharded over devices.
Whatever differs between jobs, such as row and class counts, is an array, so it causes no
recompiling.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Int, Shaped, UInt32

from jaxprobe.probes.heads import Head, Weights, cross_entropy, gather, input_factors
from jaxprobe.probes.job import Job
from jaxprobe.probes.training import randomness
from jaxprobe.probes.trees import Pack, Trees, pack_loss, sum_over_packs
from jaxprobe.system.devices import jit_by_platform, per_device

# Random draws are made for this many steps at once.
_STEPS_PER_DRAW = 8
_BLOCK = 256
_PACK_MULTIPLE = 64
# What a check that fails to improve does to the rate of a structural probe.
_RATE_CUT = 0.1


@dataclasses.dataclass(frozen=True)
class Bucket:
    """What jobs must agree on to train side by side."""

    head: Head
    optimizer: str
    # Even a zero L2 term makes XLA copy the weights at every step, so it is compiled out.
    has_l2: bool
    batch_size: int
    matmul_precision: str
    # For distances: the longest sentence, rounded up.
    pack_words: int = 0

    @classmethod
    def of(cls, job: Job, matmul_precision: str) -> "Bucket":
        settings, longest = job.settings, 0
        if job.objective == "distances":
            longest = max(
                int(np.asarray(split.lengths).max()) for split in (job.train, job.validation)
            )
        return cls(
            Head.of(job),
            settings.optimizer,
            settings.l2 > 0,
            settings.batch_size,
            matmul_precision,
            longest + -longest % _PACK_MULTIPLE,
        )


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

    def block(self, index: Array) -> tuple[Int[Array, "item"], Bool[Array, "item"]]:
        """The places of a block, and which of them are not padding."""
        places = index * _BLOCK + jnp.arange(_BLOCK)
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
    classes: Int[Array, ""]
    target_scaling: Weights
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
    optimizer_state: Any
    best_weights: Weights
    # Lower is better: the validation loss, or minus the accuracy.
    best_score: Float[Array, ""]
    best_epoch: Int[Array, ""]
    epochs: Int[Array, ""]
    misses: Int[Array, ""]
    running: Bool[Array, ""]
    input_scaling: Weights
    rate_factor: Float[Array, ""] | None


def _optimizer(bucket: Bucket, learning_rate: Any, l2: Any) -> optax.GradientTransformation:
    """Each has PyTorch's default constants."""
    scaling = {
        "adam": optax.scale_by_adam(),
        "rmsprop": optax.scale_by_rms(decay=0.99, eps=1e-8, eps_in_sqrt=False),
        "sgd": optax.identity(),
    }[bucket.optimizer]
    decay = optax.add_decayed_weights(l2) if bucket.has_l2 else optax.identity()
    return optax.chain(decay, scaling, optax.scale(-learning_rate))


def _initial_state(bucket: Bucket, key: UInt32[Array, "2"]) -> JobState:
    head, zero = bucket.head, jnp.int32(0)
    weights = head.initial_weights(randomness.weights_key(key))
    unfitted = jnp.zeros((head.mixed_layers, head.width), jnp.float32)
    return JobState(
        weights=weights,
        optimizer_state=_optimizer(bucket, 0.0, 0.0).init(weights),
        best_weights=weights,
        best_score=jnp.float32(jnp.inf),
        best_epoch=zero,
        epochs=zero,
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


@jit_by_platform(is_intricate=True, static_argnames=("bucket", "mesh"), donate_argnames="states")
def start(
    bucket: Bucket,
    mesh: jax.sharding.Mesh,
    states: JobState,
    jobs: JobInputs,
    is_new: Bool[Array, "slot"],
    examples: Examples,
) -> JobState:
    """Gives the slots of new jobs their first state. `states` and `jobs` lead with a slot axis."""

    def on_device(slots: tuple[JobState, JobInputs, Array], examples: Examples) -> JobState:
        states, jobs, is_new = slots
        blocks = _most_blocks(jobs.train_items, _BLOCK, is_new)

        def first_state(state: JobState, job: JobInputs, is_new: Array) -> JobState:
            first = _initial_state(bucket, job.key)
            if bucket.head.standardise:
                first = first._replace(input_scaling=_input_scaling(job, examples, blocks))
            return _choose(is_new, first, state)

        return jax.vmap(first_state)(states, jobs, is_new)

    return per_device(on_device, mesh, (states, jobs, is_new), examples)


def _input_scaling(job: JobInputs, examples: Examples, blocks: Array) -> Weights:
    """Each layer's weighted mean and deviation over the training rows."""
    span = job.train_items

    def refine(_: Array, estimate: tuple[Array, Array]) -> tuple[Array, Array]:
        origin = estimate[0]

        def add_block(index: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
            items, real = span.block(index)
            offsets = gather(examples.table, job.starts, examples.rows[items]) - origin[:, None]
            weighted = offsets * (examples.weights[items] * real / span.size)[:, None]
            return sums[0] + weighted.sum(1), sums[1] + (weighted * offsets).sum(1)

        shift, squares = jax.lax.fori_loop(0, blocks, add_block, (jnp.zeros_like(origin),) * 2)
        return origin + shift, squares - shift**2

    # Sums go around one vector, then around the mean, so that a large mean costs no precision.
    first = gather(examples.table, job.starts, examples.rows[span.start][None])[:, 0]
    mean, variance = jax.lax.fori_loop(0, 2, refine, (first, jnp.zeros_like(first)))
    return {"input_mean": mean, "input_factor": input_factors(mean, variance)}


@jit_by_platform(is_intricate=True, static_argnames=("bucket", "mesh"), donate_argnames="states")
def advance(
    bucket: Bucket,
    mesh: jax.sharding.Mesh,
    states: JobState,
    jobs: JobInputs,
    examples: Examples,
    epochs: Int[Array, ""],
) -> JobState:
    """Trains each running job for `epochs`, or until it stops. No device waits for another."""

    def on_device(slots: tuple[JobState, JobInputs], examples: Examples, epochs: Array) -> JobState:
        states, jobs = slots

        def run_epoch(carry: tuple[Array, JobState]) -> tuple[Array, JobState]:
            done, states = carry
            # A device loops for as long as its own longest running job needs.
            steps = _most_blocks(jobs.train, bucket.batch_size, states.running)
            train = functools.partial(_train_epoch, bucket, examples, steps)
            states = jax.vmap(train)(states, jobs)
            blocks = _most_blocks(jobs.validation, _BLOCK, _check_is_due(states, jobs))
            score = functools.partial(_validation_score, bucket, examples, blocks)
            return done + 1, jax.vmap(_check)(states, jobs, jax.vmap(score)(states, jobs))

        def goes_on(carry: tuple[Array, JobState]) -> Array:
            return (carry[0] < epochs) & carry[1].running.any()

        return jax.lax.while_loop(goes_on, run_epoch, (jnp.int32(0), states))[1]

    with jax.default_matmul_precision(bucket.matmul_precision):
        return per_device(on_device, mesh, (states, jobs), examples, epochs)


def _most_blocks(spans: Span, size: int, counted: Bool[Array, "slot"]) -> Int[Array, ""]:
    return jnp.where(counted, -(-spans.size // size), 0).max()


def _item_losses(
    head: Head, weights: Weights, job: JobInputs, examples: Examples, items: Array, kept: Any = ()
) -> tuple[Float[Array, "item"], Float[Array, "item slot"]]:
    """For classes and numbers: each item's loss, and its logits."""
    vectors = head.standardised(weights, gather(examples.table, job.starts, examples.rows[items]))
    logits = head.logits(weights, head.project(weights, vectors), job.classes, kept)
    labels, scaling = examples.labels[items], job.target_scaling
    if head.objective == "classes":
        return cross_entropy(logits, labels), logits
    targets = (labels - scaling["target_mean"]) / scaling["target_deviation"]
    return jnp.square(logits[:, 0] - targets), logits


def _pack_loss(
    head: Head, weights: Weights, job: JobInputs, examples: Examples, pack: Pack
) -> Float[Array, ""]:
    words, origins = (
        head.standardised(weights, gather(examples.table, job.starts, examples.rows[items]))
        for items in (pack.words, pack.first_words)
    )
    # Distances come from inner products, which are accurate only near the origin.
    return pack_loss(head.project(weights, words - origins), pack)


def _train_epoch(
    bucket: Bucket,
    examples: Examples,
    step_count: Array,
    state: JobState,
    job: JobInputs,
) -> JobState:
    head, batch_size, train = bucket.head, bucket.batch_size, job.train
    rate = job.learning_rate * (1 if state.rate_factor is None else state.rate_factor)
    optimizer = _optimizer(bucket, rate, job.l2)

    def gradients_of(weights: Weights, items: Array, shares: Array, kept: list) -> Weights:
        def loss(weights: Weights, pack: Pack | None = None) -> Array:
            weights = weights | state.input_scaling
            if pack:
                return _pack_loss(head, weights, job, examples, pack)
            return (_item_losses(head, weights, job, examples, items, kept)[0] * shares).sum()

        gradients = functools.partial(jax.grad(loss), weights)
        if examples.trees is None:
            return gradients()
        zeros = jax.tree.map(jnp.zeros_like, weights)
        return sum_over_packs(gradients, zeros, examples.trees, items, shares, bucket.pack_words)

    def draw_and_step(index: Array, carry: tuple[Weights, Any]) -> tuple[Weights, Any]:
        steps = index * _STEPS_PER_DRAW + jnp.arange(_STEPS_PER_DRAW)
        places = steps[:, None] * batch_size + jnp.arange(batch_size)
        real = (places < train.size) & state.running
        items = train.start + randomness.shuffled(job.key, state.epochs, places * real, train.size)
        # An epoch's short last batch is averaged over the rows that it has.
        weighted = real if examples.trees else examples.weights[items] * real
        shares = weighted / jnp.maximum(real.sum(1, keepdims=True), 1).astype(jnp.float32)
        kept = jax.vmap(
            lambda step: randomness.kept_units(head, job.key, state.epochs, step, batch_size)
        )(steps)

        def step(number: Array, carry: tuple[Weights, Any]) -> tuple[Weights, Any]:
            weights, optimizer_state = carry
            batch = jax.tree.map(lambda drawn: drawn[number], (items, shares, kept))
            gradients = gradients_of(weights, *batch)
            updates, optimizer_state = optimizer.update(gradients, optimizer_state, weights)
            stepped = (optax.apply_updates(weights, updates), optimizer_state)
            return _choose(real[number, 0], stepped, carry)

        return jax.lax.fori_loop(
            0, jnp.minimum(step_count - steps[0], _STEPS_PER_DRAW), step, carry
        )

    weights, optimizer_state = jax.lax.fori_loop(
        0, -(-step_count // _STEPS_PER_DRAW), draw_and_step, (state.weights, state.optimizer_state)
    )
    return state._replace(
        weights=weights, optimizer_state=optimizer_state, epochs=state.epochs + state.running
    )


def _validation_score(
    bucket: Bucket, examples: Examples, blocks: Array, state: JobState, job: JobInputs
) -> Float[Array, ""]:
    head, weights = bucket.head, state.weights | state.input_scaling

    def add_block(index: Array, total: Array) -> Array:
        items, real = job.validation.block(index)
        if examples.trees:
            loss = functools.partial(_pack_loss, head, weights, job, examples)
            shares = real.astype(jnp.float32)
            return sum_over_packs(loss, total, examples.trees, items, shares, bucket.pack_words)
        losses, logits = _item_losses(head, weights, job, examples, items)
        # A diverged probe still has an argmax, which must not pass for an accuracy.
        hits = jnp.where(jnp.isnan(losses), jnp.nan, logits.argmax(-1) == examples.labels[items])
        scores = jnp.where(job.stop_on_accuracy, -hits, losses)
        return total + (scores * examples.weights[items]).sum(where=real)

    return jax.lax.fori_loop(0, blocks, add_block, jnp.float32(0)) / job.validation.size


def _check_is_due(state: JobState, job: JobInputs) -> Bool[Array, "*slot"]:
    is_time = (state.epochs % job.epochs_per_check == 0) | (state.epochs >= job.max_epochs)
    return state.running & is_time


def _check(state: JobState, job: JobInputs, score: Float[Array, ""]) -> JobState:
    """Applies the stopping rule after an epoch."""
    due = _check_is_due(state, job)
    improved = due & (score < state.best_score)
    missed = due & ~improved
    misses = jnp.where(improved & job.reset_misses, 0, state.misses + missed)
    if state.rate_factor is not None:
        state = state._replace(rate_factor=state.rate_factor * jnp.where(missed, _RATE_CUT, 1))
    return state._replace(
        best_weights=_choose(improved, state.weights, state.best_weights),
        best_score=jnp.where(improved, score, state.best_score),
        best_epoch=jnp.where(improved, state.epochs, state.best_epoch),
        misses=misses,
        running=state.running & (misses < job.patience) & (state.epochs < job.max_epochs),
    )


def _choose(condition: Bool[Array, ""], if_true: Any, if_false: Any) -> Any:
    return jax.tree.map(functools.partial(jnp.where, condition), if_true, if_false)
