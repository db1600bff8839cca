"""Reading the sentence tasks and the corpus that builders.py stores."""

import collections
import functools
from collections.abc import Collection
from pathlib import Path

import numpy as np

from jaxprobe.data.corpora.corpus import Corpus, narrowed
from jaxprobe.data.task_files.examples import FoundTask, TaskData
from jaxprobe.data.tfds.reading import Dataset, find_datasets, only_dataset
from jaxprobe.errors import JaxprobeError, newer_format

TASKS_DATASET = "jaxprobe_tasks"
CORPUS_DATASET = "jaxprobe_corpus"
# The datasets' version is their format version.
VERSION = "1.0.0"
# The split for rows of a table that has no split column.
UNSPLIT = "unsplit"


def split_of(language: str) -> str:
    """TFDS reserves `all`, which is also the code of Allar, and allows no hyphen."""
    return "all_" if language == "all" else language.replace("-", "_")


def find_prepared_tasks(path: Path) -> list[FoundTask]:
    return [
        FoundTask(
            dataset.metadata("task"),
            dataset.metadata("language"),
            dataset.folder,
            functools.partial(_read_task, dataset),
        )
        for dataset in _find(path, TASKS_DATASET, "task_data")
    ]


def read_prepared_corpus(path: Path, languages: Collection[str] | None) -> Corpus:
    """Reads only `languages`. Their groups were traced through all the others beforehand."""
    dataset = only_dataset(_find(path, CORPUS_DATASET, "corpus"), path, "corpus")
    stored = dataset.metadata("languages")
    sentences, groups, positions = {}, {}, {}
    for language, code in narrowed(stored, languages).items():
        records = list(dataset.records(split_of(code))) if code in stored else []
        sentences[language] = [record["text"] for record in records]
        groups[language] = np.array([record["translation_group"] for record in records], np.int64)
        positions[language] = [record["position"] for record in records]
    has_links, skipped = dataset.metadata("has_links"), dataset.metadata("skipped")
    return Corpus(sentences, groups, has_links, dict(skipped), positions)


def _read_task(dataset: Dataset) -> TaskData:
    data = TaskData(skipped=collections.Counter(dataset.metadata("skipped")))
    for split in dataset.splits:
        for record in dataset.records(split):
            data.add(None if split == UNSPLIT else split, record["text"], record["label"])
    return data


def _find(path: Path, name: str, flag: str) -> list[Dataset]:
    found = find_datasets(path)
    ours = [dataset for dataset in found if dataset.name == name]
    if not ours:
        others = ", ".join(sorted({dataset.name for dataset in found}))
        raise JaxprobeError(
            f"{path} holds TFDS data ({others}), but not {name}, which --{flag} needs. "
            f"Make it with: jaxprobe prepare_tfds --{flag}=FILES --out=DIR"
        )
    for dataset in ours:
        if dataset.version.split(".")[0] != VERSION.split(".")[0]:
            raise newer_format(dataset.folder, dataset.version, VERSION)
    return ours
