import csv

import pytest

from jaxprobe import JaxprobeError
from jaxprobe.analyses.general.baselines import lookups
from jaxprobe.probes.metrics import macro_f1
from jaxprobe.tasks.paired import draw_sample, paired_task
from jaxprobe.tasks.typology import PAIRED_LANGUAGES, paper_features, select_features, select_pairs
from tests.support import SHARED, needs_shared

LANGUAGES = [*PAIRED_LANGUAGES, "de"]
TEXTS = {language: [f"{language} {index}" for index in range(20)] for language in LANGUAGES}
SAMPLE = draw_sample(TEXTS, LANGUAGES, 20, 0.1, seed=0)


def published(name):
    with (SHARED / "published" / name).open() as file:
        return {row.pop("feature"): row for row in csv.DictReader(file)}


def baseline_f1(baseline, task):
    splits = paired_task(task, SAMPLE)
    return macro_f1(splits.scored.labels, lookups(splits)[baseline])


@needs_shared
def test_labels_are_the_papers():
    expected = {
        feature: {language: int(value) for language, value in row.items() if value}
        for feature, row in published("task_labels.csv").items()
    }
    assert {feature: task.values for feature, task in paper_features().items()} == expected


@needs_shared
def test_majority_gives_the_published_baseline():
    for feature, row in published("top_layer_macro_f1.csv").items():
        score = baseline_f1("majority", paper_features()[feature])
        assert score == pytest.approx(float(row["baseline"]), abs=0.002)


def test_nearest_relative_copies_the_partner():
    # 38A: Swedish alone differs from its partner, so classes 1, 2 and 5 score 0, 0.8 and 1.
    assert baseline_f1("nearest_relative", paper_features()["38A"]) == pytest.approx(0.6)
    assert baseline_f1("nearest_relative", paper_features()["81A"]) == 1


def test_splits_keep_languages_apart_and_carry_their_values():
    for task in paper_features().values():
        splits = paired_task(task, SAMPLE)
        (fold,) = splits.folds
        trained, tested = (set(side) for side in zip(*task.pairs, strict=True))
        for split, languages, each in (
            (fold.train, trained, 20),
            (fold.validation, tested, 2),
            (fold.test, tested, 18),
        ):
            found = SAMPLE.languages[split.rows]
            assert (set(found), len(split)) == (languages, each * len(languages))
            assert splits.classes[split.labels].tolist() == [task.values[one] for one in found]
        assert not set(fold.validation.rows) & set(fold.test.rows)


def test_a_value_missing_from_training_is_tested_but_not_validated_on():
    splits = paired_task(paper_features()["81A"], SAMPLE, train_languages=["ru", "de"])
    assert splits.untrained_values == [1]
    assert "mr" in splits.test_places
    assert "mr" not in SAMPLE.languages[splits.folds[0].validation.rows]


def test_narrowing_languages_skips_tasks_with_one_value():
    tasks, skipped = select_features(None, select_pairs(["rus", "Ukrainian", "hi", "MR"]))
    assert "81A" in [task.id for task in tasks]
    assert "37A" in skipped
    assert all(len(task.pairs) == 2 for task in tasks)
    with pytest.raises(JaxprobeError, match="37A"):
        select_features(["81a", "37A"], select_pairs(["ru", "uk", "hi", "mr"]))
