"""A run folder's predictions/: each probe's answer for each test item."""

import functools
import io
import weakref
import zipfile
import zlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float, Int, Shaped

from jaxprobe.data.languages import language_code
from jaxprobe.errors import JaxprobeError, first_line, unknown
from jaxprobe.results.tables import PROBE_COLUMNS, KeyedTable, Row
from jaxprobe.system.files import atomic_write
from jaxprobe.system.hashing import digest
from jaxprobe.tasks.items import Items
from jaxprobe.tasks.labelled import LabelledTask
from jaxprobe.tasks.task import ALL, Task

_REMEDY = "Run the same `jaxprobe run` again to rebuild it."


def check_key_columns(wanted: Iterable[str]) -> None:
    for column in wanted:
        if column not in PROBE_COLUMNS:
            raise unknown("column", column, PROBE_COLUMNS)


class Answers(NamedTuple):
    """What one probe or baseline predicts for each item on which a task is scored."""

    key: Row
    task: Task
    predictions: Shaped[np.ndarray, "answer"]
    # For two classes: how far the probe leans to the second.
    scores: Float[np.ndarray, "answer"] | None = None

    @classmethod
    def pooled(cls, key: Row, task: Task, outcomes: Sequence[Any]) -> "Answers":
        """From each fold's `Outcome`. Where a label is a whole language's, no scores are kept."""
        predictions = task.pool([outcome.predictions for outcome in outcomes])
        if not isinstance(task, LabelledTask) or len(task.classes) != 2:
            return cls(key, task, predictions)
        return cls(key, task, predictions, np.concatenate([outcome.scores for outcome in outcomes]))


class Packed(NamedTuple):
    """Answers that are compressed already, and their line for the index."""

    task: Task
    line: list[object]


class Predictions:
    """index.csv names each probe's arrays. They are stored by content, so probes share them."""

    def __init__(self, folder: Path, repair: bool = False) -> None:
        self._folder, self._repair = folder, repair
        columns = [*PROBE_COLUMNS, "ids", "labels", "predictions"]
        self.index = KeyedTable(folder / "index.csv", columns, len(PROBE_COLUMNS), repair)
        # This run's arrays, compressed, by file name.
        self._new: dict[str, bytes] = {}
        self._task_files = weakref.WeakKeyDictionary[Task, list[str]]()
        self._listed: dict[Items, np.ndarray] = {}

    def pack(self, answers: Answers) -> Packed:
        """The arrays are compressed now, and written by `save`."""
        key, task, predictions, _ = answers
        items, rows, labels = task.scored
        if task not in self._task_files:
            self._task_files[task] = [
                self._store(items.ids[rows]),
                self._store(task.values_of(labels)),
            ]
        names = [*self._task_files[task], self._store(task.values_of(predictions))]
        return Packed(task, [*key[: len(PROBE_COLUMNS)], *names])

    def add(self, answers: Answers | Packed) -> None:
        task, line = self.pack(answers) if isinstance(answers, Answers) else answers
        self.index.update([line])
        self.add_sentences(task.scored.items, task.scored.rows)

    def add_sentences(self, items: Items, rows: Int[np.ndarray, "row"]) -> None:
        listed = self._listed.setdefault(items, np.zeros(len(items), bool))
        new = rows[~listed[rows]]
        if len(new):
            listed[new] = True
            lines = [(items.ids[row], items.sentences[row]) for row in new.tolist()]
            self._sentences.update((id_, line.language, line.text) for id_, line in lines)
            self._words.update((id_, *line.span) for id_, line in lines if line.span)
            self.__dict__.pop("_sentence_frame", None)

    def save(self) -> None:
        for name, content in self._new.items():
            path = self._folder / "arrays" / name
            if not (path.exists() and path.read_bytes() == content):
                # The zip's own checksum shows any damage, and every run writes its arrays again.
                with atomic_write(path, durable=False) as file:
                    file.write(content)
        self._sentences.save()
        if len(self._words):
            self._words.save()
        self.index.save()

    def probes(self) -> list[Row]:
        """The key of each probe and baseline."""
        keys = []
        for cells in self.index.cells():
            fields: dict[str, Any] = dict(zip(PROBE_COLUMNS, cells, strict=False))
            fields["seed"] = int(fields["seed"]) if fields["seed"] else None
            keys.append(Row(**fields).probe)
        return keys

    def items(self, key: Row) -> pd.DataFrame:
        """One probe's test items, with their labels and its predictions."""
        ids, labels, predictions = map(self._load, self.index.line(key)[-3:])
        try:
            sentences = self._sentence_frame.loc[ids].reset_index()
        except KeyError:
            raise JaxprobeError(f"{self._sentences.path} lacks sentences. {_REMEDY}") from None
        if key.language != ALL:
            sentences["language"] = key.language  # SentEval's files are `co`, though English
        items = pd.DataFrame({"id": ids, "label": labels, "prediction": predictions})
        return items.join(sentences.drop(columns="id").dropna(axis=1))

    def read(self, wanted: Mapping[str, object]) -> pd.DataFrame:
        """One line per probe and item. `language` picks items, and other columns pick probes."""
        check_key_columns(wanted)
        frames = []
        for key in self.probes():
            cells = dict(zip(PROBE_COLUMNS, self.index.line(key), strict=False))
            del cells["language"]  # each sentence's own takes its place
            if all(cell == str(wanted.get(column, cell)) for column, cell in cells.items()):
                items = self.items(key)
                if "language" in wanted:
                    spelling = str(wanted["language"])
                    items = items[items.language == (language_code(spelling) or spelling)]
                if len(items):
                    frames.append(items.assign(**cells)[[*cells, *items]])
        if not frames:
            raise JaxprobeError(f"{self._folder} has no predictions that match {wanted}.")
        items = pd.concat(frames, ignore_index=True)
        return items.assign(seed=pd.to_numeric(items.seed).astype("Int64"))

    @functools.cached_property
    def _sentences(self) -> KeyedTable:
        return KeyedTable(
            self._folder / "sentences.csv", ["id", "language", "text"], 1, self._repair
        )

    @functools.cached_property
    def _sentence_frame(self) -> pd.DataFrame:
        words = self._words.frame().astype({"start": "Int64", "end": "Int64"})
        frame = self._sentences.frame().merge(words, how="left")
        return frame.astype({"id": np.int64}).set_index("id")

    @functools.cached_property
    def _words(self) -> KeyedTable:
        return KeyedTable(self._folder / "words.csv", ["id", "start", "end"], 1, self._repair)

    def _store(self, array: np.ndarray) -> str:
        if (name := f"{digest(array)}.npz") not in self._new:
            plain, packed = io.BytesIO(), io.BytesIO()
            np.save(plain, array)
            # np.savez_compressed takes several times as long, and writes the time of day.
            with zipfile.ZipFile(packed, "w") as archive:
                entry = zipfile.ZipInfo("array.npy")
                archive.writestr(entry, plain.getvalue(), zipfile.ZIP_DEFLATED, compresslevel=1)
            self._new[name] = packed.getvalue()
        return name

    def _load(self, name: str) -> np.ndarray:
        path = self._folder / "arrays" / name
        try:
            with np.load(io.BytesIO(self._new.get(name) or path.read_bytes())) as arrays:
                array = arrays["array"]
        except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            raise JaxprobeError(f"Cannot read {path}: {first_line(error)}. {_REMEDY}") from error
        return array.astype(np.int64) if array.dtype.kind in "iu" else array
