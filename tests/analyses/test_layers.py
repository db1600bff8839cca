import numpy as np
import pandas as pd
import pytest

from jaxprobe.analyses.typology import geometry
from jaxprobe.analyses.typology.geometry import GeometrySettings
from tests.analyses.planted import (
    PAIR_NUMBER,
    SAMPLE,
    analyse,
    directions,
    findings_of,
    study_of,
    value_signal,
    values,
)

# 47A has two values, with two test languages each: chance accuracy is 0.5.
SIGNAL = value_signal("47A")
PLANTED, NOTHING = [0, 0, SIGNAL, 0, 0], [0, 0, 0, 0, 0]
# Four deviations of an accuracy over 1,080 sentences.
CHANCE = pytest.approx(0.5, abs=0.06)


def accuracies(analysis, study):
    return values(analyse(analysis, study), "accuracy", "layer", language="all").tolist()


def test_the_layer_curve_finds_the_one_layer():
    solved = pytest.approx(1, abs=0.01)
    assert accuracies("probe", study_of("47A", PLANTED)) == [CHANCE, CHANCE, solved, CHANCE, CHANCE]
    assert accuracies("probe", study_of("47A", NOTHING)) == [CHANCE] * 5


def test_shuffling_vectors_between_sentences_falls_to_chance():
    study = study_of("47A", [SIGNAL])
    assert accuracies("probe", study)[0] > 0.99
    assert accuracies("shuffled", study) == [CHANCE]


def test_accuracy_per_language_and_value_points_at_the_odd_language():
    rows = analyse(
        "probe",
        study_of(
            "47A",
            [
                directions(
                    {"da": 1, "hi": 1, "mr": 1} | dict.fromkeys(["sv", "pt", "es", "it", "fr"], 2)
                )
            ],
        ),
    )
    by_language = values(rows, "accuracy", "language").to_dict()
    assert by_language == pytest.approx({"all": 0.75, "sv": 0, "es": 1, "mr": 1, "fr": 1}, abs=0.02)
    by_value = values(rows, "value_accuracy", "condition").to_dict()
    assert by_value == pytest.approx({"1": 0.5, "2": 1}, abs=0.02)


def test_a_linear_head_misses_what_the_mlp_finds():
    signs = np.random.default_rng(1).choice([-1, 1], (len(SIGNAL), 1))
    study = study_of("47A", [signs * SIGNAL], heads=["mlp", "linear"])
    scores = values(analyse("probe", study), "accuracy", "head", language="all")
    assert scores["mlp"] > 0.95
    assert scores["linear"] < 0.8  # a line can get three of the four clusters at most


def test_the_mix_finds_the_one_layer():
    rows = analyse("scalar_mix", study_of("47A", PLANTED))
    shares = values(rows, "mix_weight", "condition", layer="mix")
    assert shares.index.tolist() == ["1", "2", "3", "4"]
    assert shares.sum() == pytest.approx(1)
    assert shares["2"] > 2 * shares.drop("2").max()
    divergence = values(rows, "kl_from_uniform", "layer").item()
    assert divergence == pytest.approx((shares * np.log(4 * shares)).sum())
    assert values(rows, "accuracy", "language")["all"] > 0.99


@pytest.mark.parametrize(
    "signals", [NOTHING, [SIGNAL] * 5, [SIGNAL, 0, 0, 0, 0]], ids=["none", "all", "layer 0"]
)
def test_the_mix_stays_even_when_no_mixed_layer_stands_out(signals):
    rows = analyse("scalar_mix", study_of("47A", signals))
    assert values(rows, "kl_from_uniform", "layer").item() < 0.01


def test_geometry_separates_languages_only_where_they_differ():
    languages = ["uk", "da", "de"]
    settings = GeometrySettings(sentences=150, languages=languages)
    study = study_of("47A", [0, directions(PAIR_NUMBER)], geometry=settings)
    for trial, expected in zip(geometry.plan(study), (1 / 3, 1), strict=True):
        *rows, (table, lines) = findings_of([trial])
        points = pd.DataFrame(lines, columns=table.columns)
        points = points.astype(dict.fromkeys(points.filter(regex=r"^(pc|tsne)\d"), float))
        assert points.language.value_counts().to_dict() == dict.fromkeys(languages, 50)
        assert not np.isin(points.id, SAMPLE.ids[SAMPLE.is_validation]).any()
        share = values(rows, "same_language_neighbours", "layer").item()
        assert share == pytest.approx(expected, abs=0.1)
        xy, names = points[["tsne1", "tsne2"]].to_numpy(), points.language.to_numpy()
        nearest = np.linalg.norm(xy[:, None] - xy, axis=-1).argsort(1)[:, 1]
        assert (names[nearest] == names).mean() == pytest.approx(expected, abs=0.15)

    vectors = next(reversed(study.vectors.values())).read()
    drawn = vectors[[SAMPLE.ids.tolist().index(one) for one in points.id]]
    variances = np.linalg.eigvalsh(np.cov(drawn.T))[::-1][:10]
    np.testing.assert_allclose(points.filter(like="pc").var(), variances, rtol=1e-5)
