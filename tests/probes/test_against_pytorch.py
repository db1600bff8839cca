"""The trainer beside a plain PyTorch loop that is given the same weights, batches and masks."""

import copy
import dataclasses

import jax
import numpy as np
import pytest
import scipy.sparse.csgraph
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

from jaxprobe.probes.heads import Head
from jaxprobe.probes.job import MinusCentroid
from jaxprobe.probes.training import randomness
from jaxprobe.tasks.task import Split
from tests.support import (
    cluster_job,
    devices,
    number_job,
    scheduler,
    tree_job,
    with_settings,
    with_vectors,
)

# float32 rounding, summed over up to a few hundred steps. One step moves a weight by about 1e-2.
TOLERANCE = 1e-4
FIRST_WEIGHTS = jax.jit(
    lambda head, key: head.initial_weights(randomness.weights_key(key)), static_argnums=0
)
SHUFFLED = jax.jit(randomness.shuffled)
DROPOUT_BITS = jax.jit(randomness.dropout_bits, static_argnums=(0, 4))


class TorchProbe:
    def __init__(self, job):
        self.job, self.settings, self.head = job, job.settings, Head.of(job)
        self.vectors = torch.tensor(np.stack([matrix.read() for matrix in job.vectors]))
        self.scalers = [
            StandardScaler().fit(layer, sample_weight=job.train.weights)
            for layer in self.vectors[:, job.train.rows].double().numpy()
        ]
        initial = jax.device_get(FIRST_WEIGHTS(self.head, job.random_key))
        self.weights = {
            name: torch.tensor(value, requires_grad=True)
            for name, value in self.unpadded(initial).items()
        }
        kind = {"adam": torch.optim.Adam, "sgd": torch.optim.SGD, "rmsprop": torch.optim.RMSprop}
        self.optimizer = kind[self.settings.optimizer](
            self.weights.values(), lr=self.settings.learning_rate, weight_decay=self.settings.l2
        )

    def unpadded(self, weights):
        last = [f"{kind}{len(self.settings.hidden)}" for kind in ("kernel", "bias")]
        return {
            name: np.array(value[: self.job.classes] if name in last else value)
            for name, value in weights.items()
        }

    def first_layer(self, x):
        w = self.weights
        if self.settings.standardise:
            x = torch.tensor(
                np.array(
                    [s.transform(a) for s, a in zip(self.scalers, x.double().numpy(), strict=True)]
                )
            ).float()
        if len(x) > 1:
            x = w["mix_scale"] * (w["mix_logits"].softmax(0)[:, None, None] * x).sum(0, True)
        return torch.nn.functional.linear(x[0], w["kernel0"], w.get("bias0"))

    def logits(self, x, masks=None):
        w, settings = self.weights, self.settings
        x = self.first_layer(x)
        activation = getattr(torch, settings.activation)
        for index in range(len(settings.hidden)):
            scale = (
                torch.tensor(np.array(masks[index]))[: len(x)] / (1 - settings.dropout)
                if masks
                else 1
            )
            x = (
                activation(x * scale)
                if settings.dropout_before_activation
                else activation(x) * scale
            )
            x = torch.nn.functional.linear(x, w[f"kernel{index + 1}"], w[f"bias{index + 1}"])
        return x

    def evaluate(self, split, items=slice(None), masks=None, shift=0):
        """Each item's prediction, and its loss times its weight."""
        logits = self.logits(self.vectors[:, split.rows[items]] - shift, masks)
        labels = torch.tensor(split.labels[items])
        weights = 1 if split.weights is None else torch.tensor(split.weights[items])
        if self.job.objective == "numbers":
            trained_on = self.job.train.labels.astype(float)
            mean, deviation = trained_on.mean(), trained_on.std()
            losses = (logits[:, 0] - (labels - mean) / deviation) ** 2
            return logits[:, 0].detach().numpy() * deviation + mean, losses * weights
        losses = torch.nn.functional.cross_entropy(logits, labels.long(), reduction="none")
        return logits.argmax(1).numpy(), losses * weights

    def train_epoch(self, epoch):
        job, size = self.job, self.settings.batch_size
        count = len(job.train if job.train.lengths is None else job.train.lengths)
        order = np.array(SHUFFLED(job.random_key, epoch, np.arange(count), np.int32(count)))
        for step, start in enumerate(range(0, count, size)):
            bits = DROPOUT_BITS(self.head, job.random_key, epoch, step, size)
            masks = randomness.kept_units(self.head, jax.device_get(bits))
            self.optimizer.zero_grad()
            self.evaluate(job.train, order[start : start + size], masks)[1].mean().backward()
            self.optimizer.step()

    def fit(self):
        settings, validation = self.settings, self.job.validation
        best, misses = (np.inf, None, None), 0
        for epoch in range(1, settings.max_epochs + 1):
            self.train_epoch(epoch - 1)
            if epoch % settings.epochs_per_check and epoch < settings.max_epochs:
                continue
            predictions, losses = self.evaluate(validation)
            errors = np.average(predictions != validation.labels, weights=validation.weights)
            score = losses.mean().item() if settings.stop_on == "loss" else errors
            if score < best[0]:
                best = (score, epoch, copy.deepcopy(self.weights))
                misses = 0 if settings.reset_misses else misses
            elif (misses := misses + 1) == settings.patience:
                break
            elif self.job.objective == "distances":
                self.optimizer.param_groups[0]["lr"] /= 10
        self.score, best_epoch, self.weights = best
        return best_epoch, epoch

    def distance_to(self, weights):
        ours = self.unpadded(weights)
        return max(
            np.abs(ours[name] - w.detach().numpy()).max() for name, w in self.weights.items()
        )


class TorchTreeProbe(TorchProbe):
    """A sentence at a time, with every pair's difference written out."""

    def evaluate(self, split, items=slice(None), masks=None):
        projected, losses = self.first_layer(self.vectors[:, split.rows]), []
        ends = split.lengths.cumsum()
        for end, length in zip(ends[items], split.lengths[items], strict=True):
            words = projected[end - length : end]
            edges = np.eye(length)[split.labels[end - length : end] - (end - length)]
            gold = torch.tensor(scipy.sparse.csgraph.shortest_path(edges, directed=False))
            predicted = (words[:, None] - words).square().sum(-1)
            losses.append((predicted - gold).abs().sum() / length**2)
        self.projected = projected.detach().numpy()
        return split.labels, torch.stack(losses)


def weighted(job):
    def weigh(split):
        return Split(split.rows, split.labels, 1 + 3 * split.labels)

    return dataclasses.replace(job, train=weigh(job.train), validation=weigh(job.validation))


def uneven(job):
    return with_vectors(job, lambda vectors: (vectors + 5) * np.geomspace(1e-3, 1e4, 12))


JOBS = {
    "one step per epoch": lambda: cluster_job(rows=32),
    "the paper's probe": lambda: cluster_job(
        300, 5, width=768, gap=0.1, hidden=(100,), learning_rate=0.001
    ),
    "linear with l2": lambda: cluster_job(hidden=(), l2=0.05, solve=False),
    "two layers, many classes": lambda: cluster_job(classes=11, hidden=(9, 7), activation="tanh"),
    "senteval's head": lambda: cluster_job(activation="sigmoid", dropout_before_activation=True),
    "sgd": lambda: cluster_job(optimizer="sgd", learning_rate=0.3, dropout=0.0, batch_size=7),
    "rmsprop": lambda: cluster_job(optimizer="rmsprop", learning_rate=0.003),
    "scalar mix": lambda: cluster_job(layers=3),
    "weighted rows": lambda: weighted(cluster_job()),
    "standardised and weighted": lambda: weighted(uneven(cluster_job(300, standardise=True))),
    "standardised mix": lambda: uneven(cluster_job(layers=3, standardise=True)),
    "numbers": number_job,
    "long stretches": lambda: cluster_job(300, batch_size=2, learning_rate=0.001),
}


@pytest.mark.parametrize("name", JOBS)
def test_weights_follow_pytorch(name):
    reference = TorchProbe(job := JOBS[name]())
    lengths = range(1, 21 if job.steps_per_epoch == 1 else 5)
    jobs = [with_settings(job, max_epochs=epochs, epochs_per_check=epochs) for epochs in lengths]
    for epoch, outcome in enumerate(scheduler().outcomes(jobs)):
        # An epoch behind, the reference is far off: the comparison can fail.
        assert reference.distance_to(outcome.probe.weights) > 10 * TOLERANCE
        reference.train_epoch(epoch)
        assert reference.distance_to(outcome.probe.weights) < TOLERANCE


@pytest.mark.parametrize(
    "rule",
    [
        {"patience": 1},
        {"patience": 4},
        {"patience": 4, "reset_misses": False},
        {"patience": 3, "stop_on": "accuracy"},
        {"patience": 2, "epochs_per_check": 3},
        {"patience": 9, "epochs_per_check": 4, "max_epochs": 6},
    ],
)
@pytest.mark.parametrize("prepare", [lambda job: job, weighted], ids=["plain", "weighted"])
def test_stopping_and_predictions_follow_pytorch(rule, prepare):
    job = prepare(cluster_job(**rule))
    reference = TorchProbe(job)
    (outcome,) = scheduler().outcomes([job])
    assert (outcome.probe.best_epoch, outcome.probe.epochs) == reference.fit()
    assert reference.distance_to(outcome.probe.weights) < TOLERANCE
    error_rate_or_loss = outcome.validation_score + (job.settings.stop_on == "accuracy")
    assert error_rate_or_loss == pytest.approx(reference.score, abs=TOLERANCE)
    predictions, losses = reference.evaluate(job.test)
    np.testing.assert_array_equal(outcome.predictions, predictions)
    np.testing.assert_allclose(outcome.losses, losses.detach(), atol=TOLERANCE)


@pytest.mark.parametrize(("layers", "standardise"), [(1, False), (3, False), (3, True)])
def test_views_match_subtracting_the_centroid_directly(layers, standardise):
    job = cluster_job(layers=layers, standardise=standardise)
    groups = [job.test.rows[job.test.labels == label] for label in (0, 2)]
    (outcome,) = scheduler().outcomes(
        [dataclasses.replace(job, views=tuple(map(MinusCentroid, groups)))]
    )
    reference = TorchProbe(job)
    reference.fit()
    for index, rows in enumerate(groups):
        centroid = reference.vectors[:, rows].mean(1, keepdim=True)
        predictions, losses = reference.evaluate(job.test, shift=centroid)
        np.testing.assert_array_equal(outcome.view_predictions[index], predictions)
        np.testing.assert_allclose(outcome.view_losses[index], losses.detach(), atol=TOLERANCE)
        assert (predictions != outcome.predictions).any()


def test_a_linear_probe_converges_to_scikit_learns():
    epochs = {"max_epochs": 400, "epochs_per_check": 400}
    job = cluster_job(
        hidden=(), optimizer="sgd", learning_rate=0.5, l2=0.1, batch_size=150, solve=False, **epochs
    )
    (outcome,) = scheduler().outcomes([job])
    # A constant feature stands for the bias, which we penalise too.
    x = np.pad(job.vectors[0].read().astype(float), ((0, 0), (0, 1)), constant_values=1)
    model = LogisticRegression(C=1 / (0.1 * 150), fit_intercept=False, tol=1e-9)
    model.fit(x[job.train.rows], job.train.labels)
    np.testing.assert_allclose(
        outcome.probe.weights["kernel0"][:3], model.coef_[:, :-1], atol=TOLERANCE
    )


def test_numbers_come_back_in_their_own_units():
    # With seed 0, a ReLU's input lands within rounding of zero, and the two loops part there.
    reference = TorchProbe(job := dataclasses.replace(number_job(), seed=1))
    (outcome,) = scheduler().outcomes([job])
    assert (outcome.probe.best_epoch, outcome.probe.epochs) == reference.fit()
    expected, _ = reference.evaluate(job.test)
    np.testing.assert_allclose(
        outcome.predictions, expected, atol=TOLERANCE * job.test.labels.std()
    )
    np.testing.assert_allclose(
        outcome.losses, (outcome.predictions - job.test.labels) ** 2, rtol=1e-6
    )
    assert outcome.losses.mean() < 0.3 * job.test.labels.var()


def test_a_structural_probe_trains_and_cuts_its_rate_as_in_pytorch():
    reference = TorchTreeProbe(job := tree_job(learning_rate=0.1, patience=3))
    (outcome,) = scheduler().outcomes([job])
    assert (outcome.probe.best_epoch, outcome.probe.epochs) == reference.fit()
    assert reference.optimizer.param_groups[0]["lr"] < job.settings.learning_rate / 10
    assert reference.distance_to(outcome.probe.weights) < TOLERANCE
    assert outcome.validation_score == pytest.approx(reference.score, abs=TOLERANCE)
    reference.evaluate(job.test)
    assert outcome.predictions.dtype == np.float32
    np.testing.assert_allclose(outcome.predictions, reference.projected, atol=10 * TOLERANCE)


def test_structural_probes_of_full_size_are_right_side_by_side():
    """The size and the vmap at which a compiler's fault in fused sums would show."""
    # Plain gradient descent, because Adam would hide a gradient of the wrong size.
    settings = {"hidden": (128,), "optimizer": "sgd", "learning_rate": 0.01, "max_epochs": 1}
    job = tree_job(24, 150, width=768, standardise=True, **settings)
    jobs = [job, dataclasses.replace(job, train=job.test)]
    outcomes = scheduler(devices=devices(1), jobs_per_device=2).outcomes(jobs)
    for reference, outcome in zip(map(TorchTreeProbe, jobs), outcomes, strict=True):
        assert reference.distance_to(outcome.probe.weights) > 10 * TOLERANCE
        reference.fit()
        assert reference.distance_to(outcome.probe.weights) < TOLERANCE
        assert outcome.validation_score == pytest.approx(reference.score, rel=TOLERANCE)


@pytest.mark.parametrize("change", [{}, {"hidden": (), "l2": 0.01}, {"hidden": ()}])
def test_numbers_far_from_zero_lose_no_precision(change):
    near = number_job(**change)
    if change == {"hidden": ()}:
        near = dataclasses.replace(near, ridge_penalty=0.1)
    splits = {name: getattr(near, name) for name in ("train", "validation", "test")}
    far = {name: Split(split.rows, 1e9 + split.labels / 1000) for name, split in splits.items()}
    outcomes = scheduler().outcomes([near, dataclasses.replace(near, **far)])
    unexplained = [outcome.losses.mean() / near.test.labels.var() for outcome in outcomes]
    # Other labels have other random draws, so trained probes differ a little.
    assert 1e6 * unexplained[1] == pytest.approx(unexplained[0], abs=1e-4 if change else 0.05)
