import itertools
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxprobe import JaxprobeError
from jaxprobe.data.task_files.examples import Example, TaskData
from jaxprobe.tasks.sources.splitting import (
    complete_splits,
    cross_validation_folds,
    draw,
    draw_sentences,
)

EXAMPLES = [Example(f"sentence {index}", "aab"[index % 3]) for index in range(360)]


def test_a_draw_keeps_proportions_ignores_order_and_extends_a_smaller_one():
    drawn = draw(EXAMPLES, 90, seed=0)
    assert Counter(example.label for example in drawn) == {"a": 60, "b": 30}
    assert draw(EXAMPLES[::-1], 30, seed=0) == drawn[:30]
    assert set(draw(EXAMPLES, 90, seed=1)) != set(drawn)


def test_made_splits_are_ten_to_one_to_one_without_repeats_or_double_labels():
    doubtful = [EXAMPLES[0], Example("both", "a"), Example("both", "b")]
    splits, _ = complete_splits(TaskData(unsplit=EXAMPLES + doubtful), seed=0)
    assert [len(part) for part in splits.values()] == [300, 30, 30]
    assert {example for part in splits.values() for example in part} == set(EXAMPLES)


def test_a_test_split_is_kept_unless_it_copies_the_validation_split():
    def made(validation, test):
        return complete_splits(TaskData({"train": [], "validation": validation, "test": test}), 0)[
            0
        ]

    assert made(EXAMPLES[:300], EXAMPLES[295:])["test"] == EXAMPLES[300:]
    copied = made(EXAMPLES, EXAMPLES)
    assert len(copied["test"]) == 30
    assert not set(copied["test"]) & {*copied["train"], *copied["validation"]}


@pytest.mark.parametrize("test", [EXAMPLES[:40], EXAMPLES[2::3]], ids=["a copy", "one class"])
@pytest.mark.parametrize("source", ["train", "validation"])
def test_rows_that_the_user_marked_as_test_are_never_trained_on(source, test):
    given = {"train": [], "validation": [], "test": test} | {source: EXAMPLES}
    splits, _ = complete_splits(TaskData(given, keeps_test=True), 0)
    assert splits["test"] == test
    assert {*splits["train"], *splits["validation"]} == set(EXAMPLES) - set(test)


rows = st.tuples(st.integers(0, 40), st.sampled_from("ab"), st.integers(0, 3), st.integers(0, 60))


@settings(derandomize=True, deadline=None, database=None, max_examples=40)
@given(st.lists(rows), st.sampled_from(["classes", "numbers"]), st.integers(0, 9))
def test_no_group_or_sentence_straddles_splits_or_folds(given_rows, objective, seed):
    examples = [
        Example(f"s{text}", label, (word, word + 1), group=f"g{group}" * (group < 20))
        for text, label, word, group in given_rows
    ] + [Example(f"alone {index}", "a", (0, 1)) for index in range(3)]
    splits, _ = complete_splits(TaskData(unsplit=examples), seed, objective)
    for parts in (splits.values(), cross_validation_folds(examples, 3, seed, objective)):
        assert all(parts) and Counter(itertools.chain(*parts)) == Counter(examples)
        keys = [{key for row in part for key in (row.text, row.group) if key} for part in parts]
        assert sum(map(len, keys)) == len(set.union(*keys))


def test_given_splits_lose_the_training_rows_of_a_tested_group():
    train, validation, test = (
        [Example(f"{n}{g}", "a", group=g) for g in gs] for n, gs in enumerate(["xyz", "y", "z"])
    )
    splits, how = complete_splits(
        TaskData({"train": train, "validation": validation, "test": test}), 0
    )
    assert list(splits.values()) == [train[:1], validation, test] and "left out" in how


def test_folds_are_stratified_and_parallel_languages_are_dealt_alike():
    folds = cross_validation_folds(EXAMPLES, 5, 0)
    assert [Counter(row.label for row in fold) for fold in folds] == [{"a": 48, "b": 24}] * 5
    assert folds != cross_validation_folds(EXAMPLES, 5, 1)

    def tested(language):
        rows = [Example(f"{language} {row.text}", row.label, group=row.text) for row in EXAMPLES]
        return {row.group for row in complete_splits(TaskData(unsplit=rows), 0)[0]["test"]}

    assert tested("de") == tested("fi") and len(tested("de")) == 30
    with pytest.raises(JaxprobeError, match="5 folds need 5"):
        cross_validation_folds([row._replace(group=row.label) for row in EXAMPLES], 5, 0)


def test_numbers_are_not_treated_as_classes():
    examples = [Example(f"sentence {index}", str(index / 7)) for index in range(120)]
    splits, _ = complete_splits(TaskData(unsplit=examples), 0, "numbers")
    assert [len(part) for part in splits.values()] == [100, 10, 10]
    # As classes, the one common value would fill a draw before any other came.
    examples += [Example(f"other {index}", "0") for index in range(120)]
    assert 15 < sum(row.label == "0" for row in draw(examples, 50, 0, "numbers")) < 35


def test_drawn_sentences_keep_all_their_words_in_order():
    words = [Example(f"s{n}", "ba"[w % 2], (w, w + 1)) for n in range(20) for w in range(3)]
    drawn = draw_sentences(words, 5, 0)
    assert [row.span[0] for row in drawn] == [0, 1, 2] * 5
    assert [len(list(run)) for _, run in itertools.groupby(row.text for row in drawn)] == [3] * 5
    assert draw_sentences(words, 9, 0)[:15] == drawn != draw_sentences(words, 5, 1)
