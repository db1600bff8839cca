"""The sources of labelled tasks: task files and tables, and treebanks."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from jaxprobe.config.loading import changed_keys
from jaxprobe.config.settings import Config
from jaxprobe.data.io.values import lookalikes
from jaxprobe.data.languages import language_code, select_languages
from jaxprobe.data.task_files.examples import (
    ENOUGH_TEST_SENTENCES,
    SENTEVAL_LANGUAGE,
    SPLITS,
    TASK_FILES,
    FoundTask,
    TaskData,
    same_text,
    task_name,
)
from jaxprobe.data.task_files.finding import find_tasks
from jaxprobe.data.treebanks.tasks import TREE_TASK, find_treebank_tasks
from jaxprobe.errors import JaxprobeError, unknown
from jaxprobe.system.plugins import Plugins
from jaxprobe.tasks.items import Items
from jaxprobe.tasks.labelled import LabelledTask
from jaxprobe.tasks.sources.base import (
    Data,
    Description,
    Experiment,
    Fingerprints,
    Headline,
    Source,
    listed,
    section_fingerprints,
    short_name,
    size_range,
)
from jaxprobe.tasks.sources.from_examples import make_folds, make_task

# `--task_data=python:NAME` takes its table from one of these.
TABLE_PREFIX = "python:"
TABLES = Plugins[Callable[[], pd.DataFrame]]("jaxprobe.task_sources")

Finder = Callable[[Config], list[FoundTask]]


def _load(
    find: Finder,
    config: Config,
    extra_languages: Sequence[str] = (),
    *,
    spares_test_only: bool = False,
) -> Experiment:
    """With `spares_test_only`, not even `resplit` trains on a language that has only test rows."""
    sources = find(config)
    if config.languages:
        languages = select_languages(config.languages, [source.language for source in sources])
        sources = [source for source in sources if source.language in languages]
    loaded: dict[int, tuple[LabelledTask, dict[str, Any]]] = {}
    test_only, notices = {}, []
    for place, source in enumerate(sources):
        notices += (data := source.read()).notices
        if data.splits["test"] and sum(map(bool, data.parts)) == 1:
            test_only[place] = data
        else:
            loaded[place] = _load_task(config, source, data)
    # Where another language has training rows, test rows stay what they are.
    trained = {task.name for task, _ in loaded.values() if spares_test_only or not config.resplit}
    for place, data in test_only.items():
        loaded[place] = _load_task(config, sources[place], data, sources[place].name in trained)
    tasks = [loaded[place][0] for place in sorted(loaded)]
    counts = {task.title: loaded[place][1] for place, task in enumerate(tasks)}

    tables = (table for task in tasks for table in (task.items, task.partners) if table)
    items = Items.of(sentence for table in tables for sentence in table.sentences)
    names = dict.fromkeys(task.name for task in tasks)
    outline = f"{', '.join(names)}, in {listed(sorted({task.language for task in tasks}))}"
    notices += _doubts(config, tasks, counts)
    return Experiment(config, items, tasks, {"tasks": counts}, notices, outline)


def _find_in_files(config: Config) -> list[FoundTask]:
    sources = _all_in_files(config)
    known = dict.fromkeys(source.name for source in sources)
    for spelling in config.tasks or ():
        if task_name(spelling) not in known:
            raise unknown("task", spelling, known)
    wanted = set(map(task_name, config.tasks or known))
    return [source for source in sources if source.name in wanted]


def _all_in_files(config: Config) -> list[FoundTask]:
    columns = config.columns.model_dump(exclude_none=True)
    if config.task_data is None or not config.task_data.startswith(TABLE_PREFIX):
        return find_tasks(_path(config), columns, config.objective)
    name = config.task_data.removeprefix(TABLE_PREFIX)
    if name not in TABLES.all():
        raise unknown("task source", name, TABLES.all())
    if not isinstance(table := TABLES.all()[name](), pd.DataFrame):
        raise JaxprobeError(f"The task source {name} gave {type(table).__name__}, not a DataFrame.")
    sources = find_tasks(table, columns, config.objective)
    has_one_task = len({source.name for source in sources}) == 1 and "task" not in table
    return [source._replace(name=name) for source in sources] if has_one_task else sources


def _path(config: Config) -> Path:
    if config.task_data is None:
        raise JaxprobeError(
            "These tasks need --task_data: a table with text and label columns, the output of "
            "`jaxprobe build_tasks`, a SentEval or X-PROBE folder, or for `syntax`, treebanks."
        )
    return Path(config.task_data).expanduser()


def _load_task(
    config: Config, source: FoundTask, data: TaskData, is_test_only: bool = False
) -> tuple[LabelledTask, dict[str, Any]]:
    """With its counts for run.json."""
    folds, how_split = make_folds(config, source, data, is_test_only)
    task = make_task(source, folds, config.objective)
    if not task.trainable and not is_test_only:
        train, validation, test, _ = min(task.folds, key=lambda fold: len(fold.validation))
        raise JaxprobeError(
            f"{source.path}: {task.title} needs two classes to train on, and validation and test "
            f"sentences. It has {len(np.unique(train.labels))}, {len(validation)} and {len(test)}."
        )
    return task, _counts(task, data) | {"split": how_split}


def _counts(task: LabelledTask, data: TaskData) -> dict[str, Any]:
    """For run.json. The sizes are those of the first fold."""
    train, validation, test = parts = task.folds[0][:3]
    keys = [(same_text(sentence.text), sentence.span) for sentence in task.items.sentences]
    seen = {keys[row] for row in np.r_[train.rows, validation.rows].tolist()}
    return {
        "suite": task.suite,
        "in_files": sum(map(len, data.parts)) + data.unlisted,
        "skipped": dict(data.skipped),
        "sampled": {split: len(part) for split, part in zip(SPLITS, parts, strict=True)},
        "repeated": sum(len(part) - len(np.unique(part.rows)) for part in parts),
        "test_sentences_seen": sum(keys[row] in seen for row in test.rows.tolist()),
        "fingerprint": task.fingerprint,
    }


def _doubts(config: Config, tasks: Sequence[LabelledTask], counts: dict[str, Any]) -> list[str]:
    def counted(count_of: Callable[[LabelledTask], int]) -> list[str]:
        return [f"{task.title} ({count:,})" for task in tasks if (count := count_of(task))]

    def shortfall(task: LabelledTask) -> int:
        is_asked_for = task.suite == "sentence" and not config.cross_validate_below
        return len(task.folds[0].train) % config.sentences * is_asked_for

    doubts = {
        f"Too small to trust, with under {ENOUGH_TEST_SENTENCES} test sentences": [
            task.title for task in tasks if len(task.scored.rows) < ENOUGH_TEST_SENTENCES
        ],
        "With test rows only, so scored only by --analyses=transfer": [
            task.title for task in tasks if task.is_test_only
        ],
        "Test sentences that training or validation also has (see `jaxprobe audit`)": counted(
            lambda task: counts[task.title]["test_sentences_seen"]
        ),
        "Test classes that training never sees": counted(
            lambda task: len(task.untrained_values) if len(task.classes) and task.trainable else 0
        ),
        "Labels that look alike, and are kept apart": [
            f"{task.title} ({', '.join(alike[:2])})"
            for task in tasks
            if (alike := lookalikes(task.classes.tolist()))
        ],
        "Sentences repeated within a split": counted(
            lambda task: counts[task.title]["repeated"] * (task.suite == "sentence")
        ),
        "Rows left out for an empty sentence or label": counted(
            lambda task: sum(counts[task.title]["skipped"].values())
        ),
        f"Fewer than {config.sentences:,} training sentences": counted(shortfall),
        f"Taken as SentEval's English files, `{SENTEVAL_LANGUAGE}`": [
            task.name for task in tasks if task.language == SENTEVAL_LANGUAGE
        ],
    }
    for title, facts in counts.items():
        if facts["split"]:
            doubts.setdefault(f"To make three splits, {facts['split']}", []).append(title)
    return [f"{doubt}: {listed(titles)}." for doubt, titles in doubts.items() if titles]


def _claim(config: Config) -> dict[str, Sequence[str]]:
    # Without task data, a run may still be narrowed to the other suite.
    sources = _all_in_files(config) if config.task_data else []
    names, codes = {source.name for source in sources}, {source.language for source in sources}
    return {
        "tasks": [task for task in config.tasks or () if task_name(task) in names],
        "languages": [
            name for name in config.languages or () if {name, language_code(name)} & codes
        ],
    }


def _fingerprints(data: Data) -> list[Fingerprints]:
    sentences = section_fingerprints(data["tasks"])
    return [Fingerprints("sentences", sentences, "the task data gave other sentences for")]


def _describe(config: Config, data: Data) -> Description:
    tasks = data["tasks"].values()
    kind = "word" if any(facts.get("suite") == "word" for facts in tasks) else "sentence"
    sizes = [facts["sampled"]["train"] for facts in tasks]
    score = "R²" if config.objective == "numbers" else "accuracy"
    method = f"Each task and language had a probe of its own, scored by {score} on its test split."
    for how in dict.fromkeys(filter(None, (facts["split"] for facts in tasks))):
        method += f" In making the splits, {how}."
    if kind == "word":
        method += " A word's vector was pooled over its pieces, with the whole sentence as context."
    if any(title.split()[0] == TREE_TASK for title in data["tasks"]):
        method += (
            f" Trees were predicted by a structural probe of rank {config.tree.hidden[-1]} (Hewitt "
            "& Manning 2019), and scored by UUAS without punctuation."
        )
    is_papers = (
        any(title.split()[0] in TASK_FILES for title in data["tasks"]) and kind == "sentence"
    )
    return Description(
        f"{len(sizes)} {kind} tasks, counting each language's, from "
        f"{short_name(config.task_data)}, with {size_range(sizes)} training {kind}s each",
        "The tasks follow Ravishankar et al. (2019) and Conneau et al. (2018). " * is_papers
        + method,
        _PAPER * is_papers,
        [config.task_data or ""],
    )


_PAPER = "Ravishankar et al. 2019. Multilingual Probing of Deep Pre-Trained Contextual Encoders."
_NOTE = "A task counts once for each language."
SENTENCE_HEADLINE = Headline("sentence", "sentence", "accuracy", _NOTE, True, main_layer="mean")
FILES = Source(
    LabelledTask,
    functools.partial(_load, _find_in_files),
    keys=(
        *("task_data", "resplit", "eval_sentences", "columns", "objective", "cross_validate_below"),
        *("train_languages", "centre_languages", "erase"),
    ),
    example_config="custom",
    changes=lambda before, now: changed_keys(before, now, ["eval_sentences", "objective", "tree"]),
    fingerprints=_fingerprints,
    headlines=[
        SENTENCE_HEADLINE,
        Headline("sentence regression", "sentence", "r2", _NOTE, by_language=True),
        Headline("word", "word", "accuracy", _NOTE, by_language=True),
        Headline("word regression", "word", "r2", _NOTE, by_language=True),
        Headline("trees", "word", "uuas", "chain links each word to the next.", by_language=True),
    ],
    describe=_describe,
    claim=_claim,
)
TREEBANKS = FILES._replace(
    load=functools.partial(
        _load,
        lambda config: find_treebank_tasks(_path(config), config.tasks),
        spares_test_only=True,
    ),
    keys=("tree", *set(FILES.keys) - {"columns", "objective", "cross_validate_below"}),
    example_config="syntax",
    claim=Source._field_defaults["claim"],
)
