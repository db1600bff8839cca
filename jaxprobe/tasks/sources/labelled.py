"""The sources of labelled tasks: task files and tables, and treebanks."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxprobe.config.loading import changed_keys
from jaxprobe.config.settings import Config
from jaxprobe.data.io import hub
from jaxprobe.data.io.records import is_frame
from jaxprobe.data.io.values import lookalikes
from jaxprobe.data.languages import language_code, select_languages
from jaxprobe.data.task_files.examples import (
    ENOUGH_TEST_SENTENCES,
    SENTEVAL_LANGUAGE,
    SPLITS,
    TASK_FILES,
    UNKNOWN_LANGUAGE,
    FoundTask,
    TaskData,
    task_name,
)
from jaxprobe.data.task_files.finding import find_tasks
from jaxprobe.data.treebanks.tasks import TREE_TASK, find_treebank_tasks
from jaxprobe.errors import JaxprobeError, unknown
from jaxprobe.system.hashing import digest
from jaxprobe.system.plugins import Plugins
from jaxprobe.tasks.items import Items
from jaxprobe.tasks.labelled import LabelledTask
from jaxprobe.tasks.numbering import numbered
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
from jaxprobe.tasks.sources.splitting import POOLED, join_groups

# `--task_data=python:NAME` takes its table from one of these.
TABLE_PREFIX = "python:"
TABLES = Plugins[Callable[[], Any]]("jaxprobe.task_sources")

Finder = Callable[[Config], list[FoundTask]]


def _load(
    find: Finder,
    config: Config,
    extra_languages: Sequence[str] = (),
    *,
    are_treebanks: bool = False,
) -> Experiment:
    sources = find(config)
    if config.languages:
        languages = select_languages(config.languages, [source.language for source in sources])
        sources = [source for source in sources if source.language in languages]
    tasks, counts, notices = [], {}, []
    for _, own in itertools.groupby(sources, key=lambda source: source.name):
        parts = [(source, source.read()) for source in own]
        notices += [notice for _, data in parts for notice in data.notices]
        for task, facts in _load_parts(config, parts, are_treebanks):
            tasks.append(task)
            counts[task.title] = facts

    tables = (table for task in tasks for table in (task.items, task.partners) if table)
    items = Items.of(sentence for table in tables for sentence in table.sentences)
    names = dict.fromkeys(task.name for task in tasks)
    outline = f"{', '.join(names)}, in {listed(sorted({task.language for task in tasks}))}"
    notices = [*dict.fromkeys(notices), *_doubts(config, tasks, counts)]
    return Experiment(config, items, tasks, {"tasks": counts}, notices, outline)


def _load_parts(
    config: Config, parts: Sequence[tuple[FoundTask, TaskData]], are_treebanks: bool
) -> list[tuple[LabelledTask, dict[str, Any]]]:
    """One task in each of its languages and domains."""
    join_groups([data for _, data in parts])
    has_training = any(data.splits["train"] for _, data in parts)
    for _, data in parts:
        # As in MCL-WiC, whose other languages have published only their validation labels.
        if has_training and sum(map(bool, data.parts)) == 1 and not config.resplit:
            data.splits["test"] += data.splits["validation"]
            data.splits["validation"] = []
    only_test = [bool(data.splits["test"]) and sum(map(bool, data.parts)) == 1 for _, data in parts]
    # Where another language has training rows, test rows stay what they are.
    spares = not all(only_test) and (are_treebanks or not config.resplit)
    loaded = []
    for (source, data), is_only_test in zip(parts, only_test, strict=True):
        task, facts = _load_task(config, source, data, spares and is_only_test)
        is_pooled = data.unsplit or (data.keeps_test and facts["split"].startswith(POOLED))
        if is_pooled and not are_treebanks:
            task = dataclasses.replace(task, has_given_splits=False)
        loaded.append((task, facts))
    return loaded


def check_groups(config: Config, tasks: Sequence[LabelledTask]) -> None:
    """A probe that trained on a row knows its translation's label, whatever the label means."""
    groups = [set(task.groups) for task in tasks]
    together = set().union(*groups)
    are_linked = "" not in together and len(together) < sum(map(len, groups))
    if len(tasks) > 1 and config.columns.group is None and not are_linked:
        kind = "rewordings" if tasks[0].domain else "translations"
        raise JaxprobeError(
            f"transfer needs to know whether rows of {tasks[0].name} are {kind} of each other, or "
            "it could test on one and train on the other. If they are, give such rows one value in "
            "a column, and name it with --set columns.group=HEADING. If none are, use "
            "--set columns.group=none."
        )


def _find_in_files(config: Config) -> list[FoundTask]:
    sources = _all_in_files(config)
    known = dict.fromkeys(source.name for source in sources)
    for spelling in config.tasks or ():
        if task_name(spelling) not in known:
            raise unknown("task", spelling, known)
    wanted = set(map(task_name, config.tasks or known))
    return [source for source in sources if source.name in wanted]


def _all_in_files(config: Config) -> list[FoundTask]:
    find = functools.partial(
        find_tasks,
        columns=config.columns.model_dump(exclude_none=True),
        objective=config.objective,
        missing_labels=config.missing_labels,
    )
    given = config.task_data or ""
    if not given.startswith(TABLE_PREFIX):
        return find(given if given.startswith(hub.PREFIX) else _path(config))
    name = given.removeprefix(TABLE_PREFIX)
    if name not in TABLES.all():
        raise unknown("task source", name, TABLES.all())
    if not is_frame(table := TABLES.all()[name]()):
        raise JaxprobeError(f"The task source {name} gave {type(table).__name__}, not a DataFrame.")
    return find(table, name=name)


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
    if not any(data.parts):
        raise JaxprobeError(f"{source.path}: no row of {source.name} has both a text and a label.")
    folds, how_split = make_folds(config, source, data, is_test_only)
    task = make_task(source, folds, config.objective)
    has_no_training = bool(data.splits["train"]) and not len(task.folds[0].train)
    if not is_test_only and len(task.overlap) and (task.overlap.all() or has_no_training):
        raise JaxprobeError(
            f"{source.path}: the training and test rows of {task.title} have the same sentences or "
            "groups, so nothing unseen is left to test on. Correct the splits, or have new ones "
            "made: remove the split column, or ignore it with --set columns.split="
        )
    if not task.trainable and not is_test_only:
        train, validation, test, _ = min(task.folds, key=lambda fold: len(fold.validation))
        raise JaxprobeError(
            f"{source.path}: {task.title} needs two classes to train on, and validation and test "
            f"sentences. It has {len(np.unique(train.labels))}, {len(validation)} and {len(test)}."
        )
    return task, _counts(task, data) | {"split": how_split}


def _counts(task: LabelledTask, data: TaskData) -> dict[str, Any]:
    """For run.json. The sizes are those of the first fold."""
    parts = task.folds[0][:3]
    return {
        "suite": task.suite,
        "in_files": sum(map(len, data.parts)) + data.unlisted,
        "skipped": dict(data.skipped),
        "sampled": {split: len(part) for split, part in zip(SPLITS, parts, strict=True)},
        "repeated": sum(len(part) - len(np.unique(part.rows)) for part in parts),
        "test_sentences_seen": int(task.overlap.sum()),
        "kind": _kind(task),
        "domain": task.domain,
        "groups": digest(numbered(task.groups.tolist())),
        "fingerprint": task.fingerprint,
    }


def _kind(task: LabelledTask) -> str:
    """What one item is."""
    first = task.items.sentences[0]
    if task.partners and task.partners.sentences[0].text != first.text:
        return "word pair"
    if first.span:
        return "word"
    if first.messages:
        return "conversation"
    return "sentence" if first.text2 is None else "sentence pair"


def _doubts(config: Config, tasks: Sequence[LabelledTask], counts: dict[str, Any]) -> list[str]:
    def counted(count_of: Callable[[LabelledTask], int]) -> list[str]:
        return [f"{task.title} ({count:,})" for task in tasks if (count := count_of(task))]

    def shortfall(task: LabelledTask) -> int:
        is_asked_for = task.suite == "sentence" and not config.cross_validate_below
        return len(task.folds[0].train) % config.sentences if is_asked_for else 0

    doubts = {
        f"Too small to trust, with under {ENOUGH_TEST_SENTENCES} test sentences": [
            task.title
            for task in tasks
            if len(np.unique(task.scored.rows[~task.overlap])) < ENOUGH_TEST_SENTENCES
        ],
        "With test rows only, so scored only by --analyses=transfer": [
            task.title for task in tasks if task.is_test_only
        ],
        "Test items that training also has, which only accuracy_with_overlap counts": counted(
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
            lambda task: counts[task.title]["repeated"] if task.suite == "sentence" else 0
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
            doubts.setdefault(facts["split"].capitalize(), []).append(title)
    return [
        f"{doubt}: {listed([title.replace(f' in {UNKNOWN_LANGUAGE}', '') for title in titles])}."
        for doubt, titles in doubts.items()
        if titles
    ]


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
    groups = {title: facts["groups"] for title, facts in data["tasks"].items() if "groups" in facts}
    return [
        Fingerprints("sentences", sentences, "the task data gave other sentences for"),
        Fingerprints("groups", groups, "the task data gave other groups for"),
    ]


def _describe(config: Config, data: Data) -> Description:
    tasks = data["tasks"].values()
    names = {title.split()[0] for title in data["tasks"]}
    kinds = sorted({facts.get("kind") or facts.get("suite", "sentence") for facts in tasks})
    kind = " and ".join(kinds)
    has_domains = any(facts.get("domain") for facts in tasks)
    each = "task, language and domain" if has_domains else "task and language"
    score = "R²" if config.objective == "numbers" else "accuracy"
    is_papers = kinds == ["sentence"] and not names.isdisjoint(TASK_FILES)
    method = (
        ["The tasks follow Ravishankar et al. (2019) and Conneau et al. (2018)."]
        if is_papers
        else []
    )
    if names != {TREE_TASK}:
        method.append(f"Each {each} had a probe of its own, scored by {score} on its test items.")
    if TREE_TASK in names:
        method.append(
            f"Trees were predicted by a structural probe of rank {config.tree.hidden[-1]} (Hewitt "
            "& Manning 2019), and scored by UUAS without punctuation."
        )
    for how in dict.fromkeys(filter(None, (facts["split"] for facts in tasks))):
        method.append(f"{how.capitalize()}.")
    # Only folders that record `kind` have scores without the overlap.
    if any("kind" in facts and facts["test_sentences_seen"] for facts in tasks):
        method.append("Test items that training also had were left out of the scores.")
    method += [_HOW_READ[own] for own in kinds if own in _HOW_READ]
    sizes = [facts["sampled"]["train"] for facts in tasks]
    source = f"from {short_name(config.task_data)}, with {size_range(sizes)} training {kind}s"
    outline = f"1 {kind} task {source}"
    if len(sizes) > 1:
        is_repeated = len({title.rpartition(" in ")[0] for title in data["tasks"]}) < len(sizes)
        counting = f", counting each {each} apart," if is_repeated else ""
        outline = f"{len(sizes)} {kind} tasks{counting} {source} each"
    return Description(
        outline, " ".join(method), _PAPER if is_papers else "", [config.task_data or ""]
    )


_HOW_READ = {
    "sentence pair": "The two sentences of a pair were encoded together.",
    "word pair": "Each word of a pair was encoded in its own sentence, and their vectors joined.",
}
_PAPER = "Ravishankar et al. 2019. Multilingual Probing of Deep Pre-Trained Contextual Encoders."
SENTENCE_HEADLINE = Headline(
    "sentence", "sentence", "accuracy", by_language=True, main_layer="mean"
)
FILES = Source(
    LabelledTask,
    functools.partial(_load, _find_in_files),
    keys=(
        *("task_data", "resplit", "eval_sentences", "columns", "objective", "cross_validate_below"),
        *("missing_labels", "train_languages", "centre_languages", "erase"),
    ),
    example_config="custom",
    changes=lambda before, now: changed_keys(before, now, ["eval_sentences", "objective", "tree"]),
    fingerprints=_fingerprints,
    headlines=[
        SENTENCE_HEADLINE,
        Headline("sentence regression", "sentence", "r2", by_language=True),
        Headline("word", "word", "accuracy", by_language=True),
        Headline("word regression", "word", "r2", by_language=True),
        Headline("trees", "word", "uuas", "chain links each word to the next.", by_language=True),
    ],
    describe=_describe,
    claim=_claim,
)
TREEBANKS = FILES._replace(
    load=functools.partial(
        _load,
        lambda config: find_treebank_tasks(_path(config), config.tasks),
        are_treebanks=True,
    ),
    keys=(
        "tree",
        *set(FILES.keys) - {"columns", "missing_labels", "objective", "cross_validate_below"},
    ),
    example_config="syntax",
    claim=Source._field_defaults["claim"],
)
