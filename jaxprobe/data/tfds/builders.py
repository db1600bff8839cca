"""The TFDS builders for a sentence task and for a corpus. Importing this imports TFDS."""

import importlib.util
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxprobe.data.corpora.corpus import Corpus
from jaxprobe.data.task_files.examples import Example, TaskData
from jaxprobe.data.tfds import stored
from jaxprobe.data.tfds.reading import import_tfds, local_path
from jaxprobe.errors import JaxprobeError
from jaxprobe.system.hashing import digest

tfds = import_tfds()

# The key of a record is its place, so that TFDS keeps the order.
Records = Iterator[tuple[int, dict[str, Any]]]


def _file_format() -> str:
    """Both work without TensorFlow. TFDS installs ArrayRecord on Linux only."""
    return "array_record" if importlib.util.find_spec("array_record") else "parquet"


class TaskBuilder(tfds.core.GeneratorBasedBuilder, skip_registration=True):  # type: ignore[name-defined,call-arg]
    """One sentence task in one language, as one config of the dataset."""

    name = stored.TASKS_DATASET
    VERSION = tfds.core.Version(stored.VERSION)

    def __init__(
        self, data_dir: Path, config: str, task: str, language: str, data: TaskData
    ) -> None:
        parts = data.splits | {stored.UNSPLIT: data.unsplit}
        self._examples = {split: examples for split, examples in parts.items() if examples}
        everything = [example for examples in parts.values() for example in examples]
        if any(any(example[2:]) for example in everything):
            raise JaxprobeError(
                f"{task} in {language} has words, pairs, messages or groups, which the TFDS "
                "dataset cannot hold. Give its files to --task_data as they are."
            )
        self._labels = sorted({example.label for example in everything})
        if not self._labels:
            raise JaxprobeError(f"{task} in {language} has no labelled sentences.")
        # TFDS lists a task's labels in a text file, one a line.
        if broken := [label for label in self._labels if "\n" in label or "\r" in label]:
            raise JaxprobeError(f"{task} has a line break in the label {broken[0]!r}.")
        pairs = {split: [row[:2] for row in rows] for split, rows in self._examples.items()}
        self.fingerprint = digest(task, language, pairs)
        self._metadata = {"task": task, "language": language, "skipped": dict(data.skipped)}
        super().__init__(
            data_dir=local_path(data_dir),
            config=tfds.core.BuilderConfig(name=config, description=f"{task} in {language}."),
            file_format=_file_format(),
        )

    def _create_builder_config(self, builder_config: Any, version: Any) -> Any:
        """Configs follow the user's files. TFDS would warn that each is not built in."""
        return builder_config

    def _info(self) -> Any:
        return _dataset_info(
            self,
            "A sentence-level probing task, prepared by jaxprobe.",
            {"text": tfds.features.Text(), "label": tfds.features.ClassLabel(names=self._labels)},
            supervised_keys=("text", "label"),
        )

    def _split_generators(self, dl_manager: Any) -> dict[str, Records]:
        return {split: self._generate_examples(part) for split, part in self._examples.items()}

    def _generate_examples(self, examples: list[Example]) -> Records:
        return enumerate({"text": example.text, "label": example.label} for example in examples)


class CorpusBuilder(tfds.core.GeneratorBasedBuilder, skip_registration=True):  # type: ignore[name-defined,call-arg]
    """A corpus, with a split for each language.

    Links are stored as their outcome: sentences that any chain of links joins share a group.
    """

    name = stored.CORPUS_DATASET
    VERSION = tfds.core.Version(stored.VERSION)

    def __init__(self, data_dir: Path, corpus: Corpus) -> None:
        self._corpus = corpus
        self._groups = _numbered_in_order(corpus.translation_groups)
        languages = [language for language, texts in corpus.sentences.items() if texts]
        if not languages:
            raise JaxprobeError("The corpus has no sentence in a known language.")
        self.fingerprint = digest(
            corpus.sentences, corpus.positions, corpus.has_links, *self._groups.values()
        )
        self._metadata: dict[str, Any] = {
            "languages": languages,
            "has_links": corpus.has_links,
            "skipped": corpus.skipped,
        }
        super().__init__(data_dir=local_path(data_dir), file_format=_file_format())

    def _info(self) -> Any:
        return _dataset_info(
            self,
            "Sentences by language, with their translation links, prepared by jaxprobe.",
            {
                "language": tfds.features.Text(),
                "text": tfds.features.Text(),
                "translation_group": np.int64,
                "position": tfds.features.Text(),
            },
        )

    def _split_generators(self, dl_manager: Any) -> dict[str, Records]:
        return {
            stored.split_of(language): self._generate_examples(language)
            for language in self._metadata["languages"]
        }

    def _generate_examples(self, language: str) -> Records:
        columns = self._corpus.sentences, self._groups, self._corpus.positions
        rows = zip(*(column[language] for column in columns), strict=True)
        return enumerate(
            {"language": language, "text": text, "translation_group": group, "position": position}
            for text, group, position in rows
        )


def _dataset_info(builder: Any, description: str, features: dict[str, Any], **more: Any) -> Any:
    return tfds.core.DatasetInfo(
        builder=builder,
        description=description,
        features=tfds.features.FeaturesDict(features),
        metadata=tfds.core.MetadataDict(builder._metadata, fingerprint=builder.fingerprint),
        disable_shuffling=True,
        **more,
    )


def _numbered_in_order(groups: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Numbers groups by where they first occur. As read, they differ from process to process."""
    joined = np.concatenate([np.empty(0, np.int64), *groups.values()])
    _, first_place, group = np.unique(joined, return_index=True, return_inverse=True)
    ends = np.cumsum([len(part) for part in groups.values()])
    return dict(zip(groups, np.split(first_place[group], ends), strict=False))
