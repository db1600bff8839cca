"""Building every task that a corpus supports, and writing a language's task files."""

import contextlib
import dataclasses
import hashlib
import json
import os
import random
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import jaxprobe
from jaxprobe.building import properties
from jaxprobe.building.matching import SHARES, BuiltTask, Request, Unsupported
from jaxprobe.building.odd_man_out import odd_man_out
from jaxprobe.building.store import SentenceStore, store_sentences
from jaxprobe.building.word_content import word_content
from jaxprobe.building.word_order import bigram_shift, coordination_inversion
from jaxprobe.data.io.text import plain_name
from jaxprobe.data.languages import base_language
from jaxprobe.data.task_files.examples import ENOUGH_TEST_SENTENCES, TASK_FILES
from jaxprobe.data.task_files.names import RECORD_NAME, TASKS_FORMAT_VERSION
from jaxprobe.data.treebanks.conllu import Tree
from jaxprobe.errors import JaxprobeError, newer_format
from jaxprobe.system.files import atomic_write
from jaxprobe.system.hashing import file_digest
from jaxprobe.system.progress import progress_bar

_BUILDERS: dict[str, Callable[[SentenceStore, Request], BuiltTask]] = {
    "SentLen": properties.sentence_length,
    "WC": word_content,
    "TreeDepth": properties.tree_depth,
    "BiShift": bigram_shift,
    "SubjNum": properties.subject_number,
    "ObjNum": properties.object_number,
    "CoordInv": coordination_inversion,
    "SOMO": odd_man_out,
    "Tense": properties.tense,
}
_NEED_ONLY_WORDS = ("SentLen", "WC")
_NEED_ONLY_TAGS = ("BiShift", "SOMO")


@dataclasses.dataclass(frozen=True)
class Build:
    """One language's tasks, and the reason for each that is missing."""

    language: str
    seed: int
    most_sentences: int
    corpus: dict[str, int]
    tasks: dict[str, BuiltTask]
    skipped: dict[str, str]
    same_sizes_as: tuple[str, ...] = ()


def build_tasks(trees: Iterable[Tree], language: str, seed: int, most_sentences: int) -> Build:
    """`most_sentences` bounds each training split."""
    tasks, skipped = {}, {}
    with (
        store_sentences(trees, seed) as store,
        progress_bar(f"Building the {language} tasks", len(_BUILDERS)) as advance,
    ):
        has_tags, has_trees = any(store.tagged()), any(store.parsed())
        for name, builder in _BUILDERS.items():
            rng = random.Random(f"{seed} {name}")
            try:
                if not has_tags and name in _NEED_ONLY_TAGS:
                    raise Unsupported("no sentence of 5 to 28 words has parts of speech.")
                if not has_trees and name not in (*_NEED_ONLY_WORDS, *_NEED_ONLY_TAGS):
                    raise Unsupported("no sentence of 5 to 28 words has a dependency tree.")
                tasks[name] = builder(
                    store, Request(base_language(language), most_sentences // SHARES["train"], rng)
                )
            except Unsupported as reason:
                skipped[name] = str(reason)
            advance(1)
        return Build(language, seed, most_sentences, dict(store.counts), tasks, skipped)


def with_same_sizes(builds: Sequence[Build]) -> list[Build]:
    """Cuts each task to its smallest size, and WC to its fewest words, in any language."""

    def cut(name: str, task: BuiltTask) -> BuiltTask:
        peers = [build.tasks[name] for build in builds if name in build.tasks]
        return task.cut(
            min(peer.test_sets for peer in peers), min(len(peer.labels) for peer in peers)
        )

    return [
        dataclasses.replace(
            build,
            tasks={name: cut(name, task) for name, task in build.tasks.items()},
            same_sizes_as=tuple(other.language for other in builds if other is not build),
        )
        for build in builds
    ]


_PARTITIONS = {"train": "tr", "validation": "va", "test": "te"}


def check_folder(folder: Path) -> None:
    """Finds out before the work, which can take hours, whether its result can be written."""
    _replaceable_files(folder)
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise JaxprobeError(f"Cannot write to {folder}: {nearest} is not a writable folder.")


def _replaceable_files(folder: Path) -> list[Path]:
    """An earlier build's task files. Refuses a folder where anything else has a task's name."""
    if not folder.is_dir():
        return []
    digests = _recorded_digests(folder / RECORD_NAME)
    files = [
        path
        for path in sorted(folder.iterdir())
        if plain_name(path).removesuffix(".txt") in TASK_FILES.values()
    ]
    for path in files:
        if not path.is_file() or digests.get(path.name) != file_digest(path):
            raise JaxprobeError(
                f"{path} was not written by build_tasks, or has been changed since. "
                "Move it away, or choose another --out."
            )
    return files


def write_build(folder: Path, build: Build, inputs: Sequence[Path]) -> None:
    """Whenever this is stopped, each task file in the folder is whole and in the record."""
    earlier = _replaceable_files(folder)
    tasks = {}
    with contextlib.ExitStack() as staged:

        def stage(name: str, content: bytes) -> None:
            file = staged.enter_context(atomic_write(folder / name))
            file.write(content)
            file.flush()
            os.fsync(file.fileno())  # a full disk must show before anything is removed

        for name, task in build.tasks.items():
            file_name = f"{TASK_FILES[name]}.txt"
            content = _lines(task, random.Random(f"{build.seed} {name} order"))
            stage(file_name, content)
            tasks[name] = {
                "file": file_name,
                "sha256": hashlib.sha256(content).hexdigest(),
                "classes": len(task.labels),
                "sizes": task.sizes,
                "too_small": task.sizes["test"] < ENOUGH_TEST_SENTENCES,
                **task.choices,
            }
        record: dict[str, Any] = {
            "format_version": TASKS_FORMAT_VERSION,
            "jaxprobe": jaxprobe.__version__,
            "language": build.language,
            "seed": build.seed,
            "sentences": build.most_sentences,
            "same_sizes_as": build.same_sizes_as,
            "inputs": [str(path) for path in inputs],
            "corpus": build.corpus,
            "tasks": tasks,
            "skipped": build.skipped,
        }
        # Staged last, so it takes its place first: after the old files go, before the new come.
        stage(RECORD_NAME, json.dumps(record, indent=2).encode() + b"\n")
        for path in earlier:
            path.unlink()


def _lines(task: BuiltTask, rng: random.Random) -> bytes:
    lines = []
    for split, sets in task.splits.items():
        rows = [
            f"{_PARTITIONS[split]}\t{label}\t{text}\n"
            for matched in sets
            for label, text in zip(task.labels, matched, strict=True)
        ]
        rng.shuffle(rows)
        lines += rows
    return "".join(lines).encode()


def _recorded_digests(path: Path) -> dict[str, str]:
    if not path.exists():
        return {}
    try:
        record = json.loads(path.read_bytes())
        if (version := int(record["format_version"])) > TASKS_FORMAT_VERSION:
            raise newer_format(path.parent, version, TASKS_FORMAT_VERSION, "choose another --out")
        return {task["file"]: task["sha256"] for task in record["tasks"].values()}
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise JaxprobeError(
            f"{path} was not written by build_tasks. Move it away, or choose another --out."
        ) from error
