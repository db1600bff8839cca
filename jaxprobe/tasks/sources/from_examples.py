"""From the examples in a task's files to its folds, and to the task."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from jaxprobe.config.settings import Config
from jaxprobe.data.sentence import Sentence
from jaxprobe.data.task_files.examples import (
    SPLITS,
    Example,
    FoundTask,
    TaskData,
)
from jaxprobe.data.treebanks.tasks import TREE_TASK
from jaxprobe.errors import JaxprobeError
from jaxprobe.tasks.items import Items
from jaxprobe.tasks.labelled import LabelledTask
from jaxprobe.tasks.sources.splitting import (
    complete_splits,
    count_bundles,
    cross_validation_folds,
    draw,
    draw_sentences,
)
from jaxprobe.tasks.task import Fold, Split
from jaxprobe.tasks.trees import TreeTask

_MOST_FOLDS, _FEWEST_FOLDS = 10, 3

# A fold's examples, by split.
Examples = Mapping[str, Sequence[Example]]


def make_folds(
    config: Config, source: FoundTask, data: TaskData, is_test_only: bool
) -> tuple[list[Examples], str]:
    """With how the splits were made, if the files did not give them."""
    seed, objective = config.sample_seed, config.objective
    are_words = any(part and part[0].span for part in data.parts)
    choose = draw_sentences if are_words else functools.partial(draw, objective=objective)
    how = ""
    if is_test_only:
        whole: Examples = data.splits
    elif 0 < len(data.unsplit) < config.cross_validate_below and sum(map(bool, data.parts)) == 1:
        rows = choose(data.unsplit, config.sentences, seed)
        if (count := min(count_bundles(rows), _MOST_FOLDS)) < _FEWEST_FOLDS:
            raise JaxprobeError(
                f"{source.path}: {_FEWEST_FOLDS} folds need {_FEWEST_FOLDS} different sentences or "
                f"groups, and {source.domain or source.name} has {count}. Add rows, or use "
                "smaller groups."
            )
        parts = cross_validation_folds(rows, count, seed, objective)
        turns = [parts[turn:] + parts[:turn] for turn in range(count)]
        return [
            {
                "test": test,
                "validation": validation,
                "train": [row for part in rest for row in part],
            }
            for test, validation, *rest in turns
        ], f"every row was tested once, by {count}-fold cross-validation"
    elif (
        not config.resplit
        and not data.splits["test"]
        and data.splits["train"]
        and data.splits["validation"]
    ):
        # Publishers often keep the test labels to themselves, and papers then report on `dev`.
        splits = data.splits | {"validation": [], "test": data.splits["validation"]}
        whole, how = complete_splits(dataclasses.replace(data, splits=splits), seed, objective)
        how = f"the given validation split served as the test split, and {how}"
    else:
        missing = [split for split in ("train", "test") if not data.splits[split]]
        # A table without a split column leaves the splitting to us.
        if missing and not data.unsplit and not config.resplit:
            raise JaxprobeError(
                f"{source.name} in {source.path} has no {' or '.join(missing)} split. "
                "To only test on it, add a language that has training rows, and "
                "--analyses=transfer. To divide up the rows that it has, add --resplit."
            )
        whole, how = complete_splits(data, seed, objective)
    sizes = zip(
        SPLITS, (config.sentences, config.eval_sentences, config.eval_sentences), strict=True
    )
    drawn = {split: data.with_all_words(choose(whole[split], size, seed)) for split, size in sizes}
    return [drawn], how


def make_task(source: FoundTask, folds: Sequence[Examples], objective: str) -> LabelledTask:
    examples = [example for part in folds[0].values() for example in part]
    are_words = any(example.span for example in examples)
    if source.name == TREE_TASK and are_words and objective == "classes":
        return _tree_task(source, folds[0])
    classes: list[str] = []
    if objective == "classes":
        folds = [_with_trained_validation(fold) for fold in folds]
        classes = sorted({row.label for fold in folds for part in fold.values() for row in part})
    class_of = {label: number for number, label in enumerate(classes)}
    label_of: Callable[[str], float] = class_of.__getitem__ if classes else float
    in_order = (example for fold in folds for split in SPLITS for example in fold[split])
    distinct = {example._replace(label="", group=""): example for example in in_order}
    row_of = {key: row for row, key in enumerate(distinct)}

    def split_of(part: Sequence[Example]) -> Split:
        rows = [row_of[example._replace(label="", group="")] for example in part]
        return Split(np.array(rows), np.array([label_of(example.label) for example in part]))

    given = [
        Fold(split_of(fold["train"]), split_of(fold["validation"]), split_of(fold["test"]), name)
        for fold, name in zip(folds, _fold_names(len(folds)), strict=True)
    ]
    return LabelledTask(
        **_columns(source, list(distinct.values())),
        classes=np.array(classes),
        objective=objective,
        given_folds=given,
    )


def _tree_task(source: FoundTask, fold: Examples) -> TreeTask:
    examples = [example for split in SPLITS for example in fold[split]]
    splits, start = [], 0
    for part in (fold[split] for split in SPLITS):
        lengths = np.bincount(
            pd.factorize(pd.Series([word.text for word in part], dtype=object))[0]
        )
        numbers = np.array([int(word.label.split()[0]) for word in part], int)
        places, firsts = np.arange(len(part)), np.repeat(lengths.cumsum() - lengths, lengths)
        heads = np.where(numbers > 0, firsts + numbers - 1, places)
        splits.append(Split(start + places, heads, lengths=lengths))
        start += len(part)
    return TreeTask(
        **_columns(source, examples),
        classes=np.array([]),
        objective="distances",
        given_folds=[Fold(splits[0], splits[1], splits[2])],
        is_punctuation=np.array([word.label.endswith(" PUNCT") for word in examples], bool),
    )


def _columns(source: FoundTask, examples: Sequence[Example]) -> dict[str, Any]:
    """The fields of a task that has an item for each example."""

    language = source.text_language

    def items(sentence_of: Callable[[Example], Sentence]) -> Items:
        return Items(list(map(sentence_of, examples)), np.zeros(len(examples), bool))

    def whole(row: Example) -> Sentence:
        # Two words in two sentences are read each in its own.
        return Sentence(row.text, language, row.span, None if row.head else row.text2, row.messages)

    def second_word(row: Example) -> Sentence:
        return Sentence(row.text2 or row.text, language, row.head)

    return {
        "suite": "word" if any(example.span for example in examples) else "sentence",
        "name": source.name,
        "language": source.language,
        "condition": source.domain,
        "domain": source.domain,
        "items": items(whole),
        "partners": items(second_word) if examples and examples[0].head else None,
        "groups": np.array([example.group for example in examples], object),
    }


def _fold_names(count: int) -> list[str]:
    return [f"fold {number}" for number in range(count)] if count > 1 else [""]


def _with_trained_validation(fold: Examples) -> Examples:
    """The loss on a class that training never saw only grows, and would stop every probe."""
    trained = {example.label for example in fold["train"]}
    return {**fold, "validation": [row for row in fold["validation"] if row.label in trained]}
