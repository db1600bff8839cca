import numpy as np
import pytest
import sklearn.metrics
from sklearn.linear_model import Ridge
from sklearn.preprocessing import StandardScaler

from jaxprobe.analyses.held_out import controls, ridge
from jaxprobe.analyses.held_out.scoring import balanced_accuracy, vote_hits
from jaxprobe.analyses.held_out.tasks.atlas import Atlas, Language
from jaxprobe.analyses.held_out.tasks.features import HeldOutFeature, make_task, same_tasks
from jaxprobe.system.devices import precisely
from jaxprobe.vectors.matrices import ArrayVectors

GROUPS = np.array([0, 0, 0, 0, 1, 1, 2, 3, 3, 4, 5, 5])
LABELS = np.array([0, 1, 2, 0, 1, 0, 2, 0, 1, 2, 0, 0])
TASK = HeldOutFeature("f", ("a", "b", "c"), np.arange(12), LABELS)


@pytest.mark.parametrize(
    ("standardise", "unseen"), [(False, []), (True, []), (True, [3, 7, 10, 11])]
)
def test_held_out_scores_match_scikit_learn_on_the_sentences(standardise, unseen):
    random = np.random.default_rng(0)
    sizes = random.integers(3, 12, size=24)
    parts = np.split(np.arange(sizes.sum()), sizes.cumsum()[:-1])
    rows, language_of = [parts[:12], parts[12:]], np.repeat(np.arange(24) % 12, sizes)
    inputs = 5 + random.normal(size=(12, 7))[language_of] + random.normal(size=(sizes.sum(), 7))
    if standardise:
        inputs *= [1, 1e4, 1, 1e-3, 1, 1, 0]
    may_train = ~np.isin(np.arange(12), unseen)
    with precisely():
        folds = ridge.kernel_folds(ArrayVectors(inputs), rows, GROUPS, may_train, 0.3, standardise)
        (found,) = ridge.sweep(folds, [TASK], may_train).maps
    trains_on = (GROUPS[:, None] != GROUPS) & may_train
    scores = ridge.class_scores(found, TASK, trains_on)

    expected = np.zeros((12, 3))
    for language, half in np.ndindex(12, 2):
        trained = np.flatnonzero(trains_on[language])
        train = np.concatenate([rows[half][other] for other in trained])
        owners = language_of[train]
        weights = 1 / np.bincount(owners)[owners] / len(trained)
        targets = np.eye(3)[LABELS[owners]] / np.bincount(LABELS[trained])
        scaler = StandardScaler(with_std=standardise).fit(inputs[train], sample_weight=weights)
        scaled = scaler.transform(inputs)
        variance = np.cov(scaled[train].T, aweights=weights, ddof=0).diagonal().mean()
        model = Ridge(0.3 * variance).fit(scaled[train], targets, weights)
        # Every class has the same mean target, which cannot change a vote.
        predicted = model.predict(scaled[rows[1 - half][language]]) - 1 / len(trained)
        expected[language] += predicted.mean(0) / 2
    np.testing.assert_allclose(scores, expected, atol=1e-6)
    assert not found[~trains_on].any()


def test_balanced_accuracy_matches_scikit_learn():
    votes = np.random.default_rng(0).integers(3, size=12)
    expected = sklearn.metrics.balanced_accuracy_score(LABELS, votes)
    assert balanced_accuracy(TASK, votes == LABELS) == pytest.approx(expected)


ATLAS = Atlas(
    [
        Language("a", ("F", "west"), "west", "Latin", (0, 0)),
        Language("b", ("F", "west"), "west", "Latin", (0, 50)),
        Language("c", ("F", "east"), "east", "Cyrillic", (0, 1)),
        Language("d", ("G",), "", "Cyrillic", (0, 49)),
        Language("e", (), "", "Latin", (0, 3)),
    ]
)
SMALL = HeldOutFeature("f", ("x", "y"), np.arange(5), np.array([0, 0, 1, 1, 0]))


@pytest.mark.parametrize(
    ("control", "level", "expected"),
    [
        (controls.nearest_relative, "language", [0, 0, 0, 0, 1]),
        (controls.nearest_relative, "genus", [1, 1, 0, 0, 1]),
        (controls.nearest_relative, "subgroup:1", [1, 1, 0, 0, 1]),
        (controls.nearest_relative, "family", [0, 1, 0, 0, 1]),
        (controls.script, "family", [0, 0, 1, 1, 0]),
        (controls.majority, "language", [0, 0, 0, 0, 0]),
    ],
)
def test_controls_see_only_training_languages(control, level, expected):
    assert control(SMALL, ATLAS, ATLAS.groups(level)).tolist() == expected


def test_only_the_majority_is_raised_to_chance():
    wrong = 1 - SMALL.labels
    assert balanced_accuracy(SMALL, vote_hits("majority", SMALL, wrong)) == pytest.approx(0.5)
    assert balanced_accuracy(SMALL, vote_hits("script", SMALL, wrong)) == 0


def test_thin_values_are_dropped_and_equal_tasks_flagged():
    def task(name, values):
        return make_task(name, dict(zip("abcde", values, strict=True)), ATLAS, np.arange(5), 2)

    first, renamed, other = task("f", "xxyyz"), task("g", "2211q"), task("h", "xyxyx")
    assert (first.values, first.thin_values, len(first.languages)) == (("x", "y"), ("z",), 4)
    assert same_tasks([first, renamed, other]) == {"f": ["g"], "g": ["f"], "h": []}
