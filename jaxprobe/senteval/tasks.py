"""SentEval's tasks, and passing their sentences to a script's batcher as SentEval does."""

import collections
import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float
from numpy.typing import DTypeLike

from jaxprobe.data.task_files.examples import SPLITS, FoundTask, task_name
from jaxprobe.data.task_files.finding import find_tasks
from jaxprobe.errors import JaxprobeError, first_line, unknown
from jaxprobe.senteval.classifier import EmbeddedTask
from jaxprobe.system.progress import say
from jaxprobe.tasks.task import Split

PROBING_FILES = {
    "Length": "sentence_length",
    "WordContent": "word_content",
    "Depth": "tree_depth",
    "TopConstituents": "top_constituents",
    "BigramShift": "bigram_shift",
    "Tense": "past_present",
    "SubjNumber": "subj_number",
    "ObjNumber": "obj_number",
    "OddManOut": "odd_man_out",
    "CoordinationInversion": "coordination_inversion",
}
_DOWNSTREAM_TASKS = (
    *("CR", "MR", "MPQA", "SUBJ", "SST2", "SST5", "TREC", "MRPC", "SNLI"),
    *("SICKRelatedness", "SICKEntailment", "ImageCaptionRetrieval", "STSBenchmark"),
    *(f"STS{year}" for year in range(12, 17)),
)

Tokens = list[str]


@dataclasses.dataclass(frozen=True)
class Task:
    # Tokens and a class number. A label that training lacks has the number `classes`.
    splits: dict[str, list[tuple[Tokens, int]]]
    classes: int


def check_name(name: object) -> None:
    if name in _DOWNSTREAM_TASKS:
        raise JaxprobeError(
            f"{name} is one of SentEval's downstream tasks: run it with SentEval itself. "
            f"jaxprobe has the probing tasks: {', '.join(PROBING_FILES)}."
        )
    if not isinstance(name, str) or name not in PROBING_FILES:
        raise unknown("task", name, PROBING_FILES)


def find_task(task_path: Path, name: str) -> FoundTask:
    path, stem = task_path.expanduser(), PROBING_FILES[name]
    # Where SentEval would find its file, nothing else in the folder matters.
    own_file = path / "probing" / f"{stem}.txt"
    sources = find_tasks(own_file if own_file.is_file() else path)
    # Over all tasks, or one call could score each task in a different language.
    if len(languages := sorted({source.language for source in sources})) > 1:
        raise JaxprobeError(
            f"{path} holds tasks in several languages ({', '.join(languages)}). "
            "Set task_path to a folder that holds one."
        )
    for source in sources:
        if source.name == task_name(stem):
            return source
    raise JaxprobeError(f"{path} has no data for {name}, whose file is {stem}.txt.")


def read_task(source: FoundTask) -> Task:
    data = source.read()
    for split in SPLITS:
        if not data.splits[split]:
            raise JaxprobeError(f"{source.path} has no {split} split, and SE needs all three.")
    labels = sorted({example.label for example in data.splits["train"]})
    if len(labels) < 2:
        raise JaxprobeError(f"{source.path} trains on one class, so there is nothing to learn.")
    numbers = {label: number for number, label in enumerate(labels)}
    if not any(example.label in numbers for example in data.splits["validation"]):
        raise JaxprobeError(f"{source.path} validates on none of the classes that it trains on.")
    for notice in data.notices:
        say(notice)
    for kind, count in data.skipped.items():
        say(f"{source.path}: left out {count:,} lines that are {kind}.")
    unseen = collections.Counter(
        label for split in SPLITS for _, label, *_ in data.splits[split] if label not in numbers
    )
    if unseen:
        say(
            f"{source.path}: {unseen.total():,} sentences count as errors, because training "
            f"never sees their labels, such as {min(unseen)!r}."
        )
    splits = {
        split: [(text.split(), numbers.get(label, len(labels))) for text, label, *_ in examples]
        for split, examples in data.splits.items()
    }
    return Task(splits, len(labels))


def embed_task(
    task: Task, batcher: Callable[[list[Tokens]], Any], batch_size: int, dtype: DTypeLike
) -> EmbeddedTask:
    total = sum(map(len, task.splits.values()))
    vectors = np.empty((total, 0), dtype)
    splits = []
    row = 0
    for name in SPLITS:
        examples = sorted(task.splits[name], key=lambda pair: (len(pair[0]), pair[1]))
        splits.append(
            Split(row + np.arange(len(examples)), np.array([label for _, label in examples]))
        )
        for start in range(0, len(examples), batch_size):
            batch = [tokens for tokens, _ in examples[start : start + batch_size]]
            # The batcher gets a list of its own, since it may change it.
            block = _checked(batcher(list(batch)), batch, dtype)
            if not row:
                vectors = np.empty((total, block.shape[1]), dtype)
            if block.shape[1] != vectors.shape[1]:
                raise JaxprobeError(
                    f"batcher returned vectors of width {vectors.shape[1]}, then {block.shape[1]}."
                )
            vectors[row : row + len(batch)] = block
            row += len(batch)
    train, validation, test = splits
    return EmbeddedTask(vectors, train, validation, test, task.classes)


def _checked(
    returned: Any, batch: list[Tokens], dtype: DTypeLike
) -> Float[np.ndarray, "sentence width"]:
    try:
        # A squeezed batch of one sentence works in SentEval too.
        block = np.atleast_2d(np.asarray(returned)).astype(dtype, copy=False)
    except (TypeError, ValueError, RuntimeError) as error:
        raise JaxprobeError(f"batcher must return a NumPy array: {first_line(error)}") from error
    if returned is None or block.ndim != 2 or len(block) != len(batch) or not block.size:
        found = "None" if returned is None else f"an array of shape {np.shape(returned)}"
        raise JaxprobeError(
            f"batcher must return one vector per sentence, but for {len(batch)} sentences it "
            f"returned {found}."
        )
    if len(bad := np.flatnonzero(~np.isfinite(block).all(1))):
        sentence = " ".join(map(str, batch[bad[0]]))
        raise JaxprobeError(f"batcher returned a NaN or infinite vector for {sentence!r}.")
    return block
