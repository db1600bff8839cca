"""SE beside SentEval's loop, written out in plain PyTorch."""

import copy
import functools
import itertools

import jax
import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression

from jaxprobe import senteval
from jaxprobe.probes.heads import Head
from jaxprobe.probes.training import randomness
from jaxprobe.probes.training.scheduler import Scheduler
from jaxprobe.senteval.classifier import Classifier
from tests.senteval.planted import Planted

DEFAULTS = {"optim": "adam", "tenacity": 5, "epoch_size": 4, "max_epoch": 200, "dropout": 0.0}
OPTIMIZERS = {"adam": torch.optim.Adam, "rmsprop": torch.optim.RMSprop}
# Each head costs seconds of compiling, so all tests share these two.
LINEAR = {"nhid": 0}
MLP = {"nhid": 16, "dropout": 0.1, "optim": "rmsprop"}
TASK = Planted((150, 250, 2000))
X, Y = torch.tensor(TASK.vectors[0]), torch.tensor(TASK.labels[0])
FIRST_WEIGHTS = jax.jit(Head.initial_weights, static_argnums=0)
SHUFFLED = jax.jit(randomness.shuffled)
DROPOUT_BITS = jax.jit(randomness.dropout_bits, static_argnums=(0, 4))


class OwnDraws:
    """PyTorch's own first weights, batches and dropout."""

    def __init__(self, seed):
        self.seed = seed

    def layers(self, sizes):
        torch.manual_seed(self.seed)
        return [torch.nn.Linear(*pair) for pair in itertools.pairwise(sizes)]

    def order(self, epoch):
        return torch.randperm(len(X))

    def drop(self, hidden, rate, epoch, step):
        return torch.nn.functional.dropout(hidden, rate)


class JobDraws:
    """The draws that the trainer makes for a job."""

    def __init__(self, job):
        self.head, self.key = Head.of(job), job.random_key

    def layers(self, sizes):
        weights = jax.device_get(FIRST_WEIGHTS(self.head, randomness.weights_key(self.key)))
        layers = OwnDraws(0).layers(sizes)
        for index, layer in enumerate(layers):
            for name, tensor in (("kernel", layer.weight), ("bias", layer.bias)):
                tensor.data = torch.tensor(weights[f"{name}{index}"][: len(tensor)])
        return layers

    def order(self, epoch):
        order = SHUFFLED(self.key, epoch, np.arange(len(X)), np.int32(len(X)))
        return torch.tensor(np.array(order))

    def drop(self, hidden, rate, epoch, step):
        bits = DROPOUT_BITS(self.head, self.key, epoch, step, 64)
        (kept,) = randomness.kept_units(self.head, jax.device_get(bits))
        return hidden * torch.tensor(np.array(kept)[: len(hidden)]) / (1 - rate)


def logits(layers, x, drop=lambda hidden: hidden):
    return layers[0](x) if len(layers) == 1 else layers[1](drop(layers[0](x)).sigmoid())


def percent_right(layers, split):
    predictions = logits(layers, torch.tensor(TASK.vectors[split])).argmax(1).numpy()
    return round(100 * (predictions == TASK.labels[split]).mean(), 2)


def fit(options, l2, draws):
    """Returns the best layers, and how many passes were made."""
    layers = draws.layers([size for size in (X.shape[1], options["nhid"], 3) if size])
    weights = torch.nn.ModuleList(layers).parameters()
    optimizer = OPTIMIZERS[options["optim"]](weights, weight_decay=l2)
    best, passes, misses = -1, 0, 0
    while misses <= options["tenacity"] and passes <= options["max_epoch"]:
        for _ in range(options["epoch_size"]):
            for step, rows in enumerate(draws.order(passes).split(64)):
                drop = functools.partial(
                    draws.drop, rate=options["dropout"], epoch=passes, step=step
                )
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(logits(layers, X[rows], drop), Y[rows]).backward()
                optimizer.step()
            passes += 1
        if (score := percent_right(layers, 1)) > best:
            best, saved = score, copy.deepcopy(layers)
        else:
            misses += 1
    return saved, passes


def reference(classifier, draws):
    """Returns the result, and the fit for each L2."""
    fits = [fit(DEFAULTS | classifier, l2, draws) for l2 in (1e-5, 1e-4, 1e-3, 1e-2)]
    scores = [percent_right(layers, 1) for layers, _ in fits]
    acc = percent_right(fits[np.argmax(scores)][0], 2)
    return {"devacc": max(scores), "acc": acc, "ndev": 250, "ntest": 2000}, fits


@pytest.fixture(scope="module")
def evaluate(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    for name in ("tree_depth", "word_content"):
        TASK.write(folder / "probing" / f"{name}.txt")
    return lambda name="Depth", **params: senteval.SE(
        {"task_path": str(folder), **params}, TASK.batcher
    ).eval(name)


@pytest.fixture
def batches(monkeypatch):
    """The jobs and outcomes of each call to the trainer."""
    calls, outcomes = [], Scheduler.outcomes

    def record(self, jobs):
        calls.append((jobs, outcomes(self, jobs)))
        return calls[-1][1]

    monkeypatch.setattr(Scheduler, "outcomes", record)
    return calls


def test_scores_agree_within_sampling_error(evaluate):
    def scores(results):
        return np.array([[result["devacc"], result["acc"]] for result in results])

    def standard_errors_apart(first, second):
        error = np.sqrt((first.var(0, ddof=1) + second.var(0, ddof=1)) / len(first))
        return np.abs(first.mean(0) - second.mean(0)) / error

    seeds = range(6)
    ours = scores(evaluate(classifier=MLP, seed=seed) for seed in seeds)
    theirs = scores(reference(MLP, OwnDraws(seed))[0] for seed in seeds)
    # Welch's t, with about 10 degrees of freedom, passes 3.2 once in a hundred times.
    assert (standard_errors_apart(ours, theirs) < 3.2).all()
    # The comparison is sharp enough to notice three points.
    assert (standard_errors_apart(ours - 3, theirs) > 3.2).all()


@pytest.mark.parametrize(
    "classifier",
    [
        LINEAR,
        LINEAR | {"max_epoch": 0},
        LINEAR | {"max_epoch": 8},
        LINEAR | {"max_epoch": 7, "epoch_size": 3, "dropout": 0.5},
        MLP,
        MLP | {"tenacity": 0, "epoch_size": 1},
    ],
    ids=str,
)
def test_results_are_equal_given_the_same_random_draws(evaluate, batches, classifier):
    result = evaluate(classifier=classifier)
    ((jobs, outcomes),) = batches  # the whole grid, at once
    expected, fits = reference(classifier, JobDraws(jobs[0]))
    assert result == expected
    for outcome, (layers, passes) in zip(outcomes, fits, strict=True):
        assert outcome.probe.epochs == passes
        kernel = layers[0].weight.detach().numpy()
        # float32 rounding over a few hundred steps, each of which moves a weight by about 1e-3.
        np.testing.assert_allclose(
            outcome.probe.weights["kernel0"][: len(kernel)], kernel, atol=2e-5
        )


@pytest.mark.parametrize(
    ("optim", "expected"),
    [
        ("sgd,lr=0.1", ("sgd", 0.1)),
        ("adam,lr=.02", ("adam", 0.02)),
        ("rmsprop,lr=1e-3", ("rmsprop", 0.001)),
    ],
)
def test_an_optimiser_takes_a_rate(optim, expected):
    settings = Classifier(nhid=0, optim=optim).probe_settings(l2=0.1)
    assert (settings.optimizer, settings.learning_rate) == expected


def test_word_content_is_always_linear(evaluate):
    classifier = {"nhid": 16, "max_epoch": 8}
    linear = evaluate("Depth", classifier=classifier | LINEAR)
    assert evaluate("WordContent", classifier=classifier) == linear
    assert classifier["nhid"] == 16


def test_without_usepytorch_it_is_scikit_learns_grid(evaluate):
    train, validation, test = zip([x.astype(float) for x in TASK.vectors], TASK.labels, strict=True)
    models = [LogisticRegression(C=2.0**power).fit(*train) for power in range(-2, 4)]
    scores = [round(100 * model.score(*validation), 2) for model in models]
    acc = round(100 * models[np.argmax(scores)].score(*test), 2)
    assert evaluate(usepytorch=False) == {
        "devacc": max(scores),
        "acc": acc,
        "ndev": 250,
        "ntest": 2000,
    }
