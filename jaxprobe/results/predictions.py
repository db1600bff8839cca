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
from jaxprobe.results.migration import with_own_apostrophes
from jaxprobe.results.tables import PROBE_COLUMNS, KeyedTable, Row
from jaxprobe.system.files import atomic_write
from jaxprobe.system.hashing import digest
from jaxprobe.tasks.details import details_of
from jaxprobe.tasks.items import Items
from jaxprobe.tasks.labelled import LabelledTask
from jaxprobe.tasks.parallel import ParallelTask
from jaxprobe.tasks.task import ALL, Task

_REMEDY = "Run the same `jaxprobe run` again to rebuild it."
# The last columns of index.csv. Each names an array, and the last two may be empty.
ARRAY_COLUMNS = ("ids", "labels", "predictions", "scores", "details")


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


class _Sentences(KeyedTable):
    """A table of 100,000 lines or more, so they are added a column at a time."""

    def extend(self, ids: Sequence[str], *columns: Sequence[str]) -> None:
        # Tuples of strings, unlike lists, cost the garbage collector nothing.
        lines: Iterable[Any] = zip(ids, *columns, strict=True)
        self._lines.update(zip(zip(ids), lines, strict=True))


class Predictions:
    """index.csv names each probe's arrays. They are stored by content, so probes share them."""

    def __init__(self, folder: Path, repair: bool = False) -> None:
        self._folder, self._repair = folder, repair
        columns = [*PROBE_COLUMNS, *ARRAY_COLUMNS]
        self.index = KeyedTable(folder / "index.csv", columns, len(PROBE_COLUMNS), repair)
        # This run's arrays, compressed, by file name.
        self._new: dict[str, bytes] = {}
        self._task_files = weakref.WeakKeyDictionary[Task, list[str]]()
        self._listed: dict[Items, np.ndarray] = {}
        self._has_new_sentences = False

    def pack(self, answers: Answers) -> Packed:
        """The arrays are compressed now, and written by `save`."""
        key, task, predictions, scores = answers
        items, rows, labels = task.scored
        if task not in self._task_files:
            self._task_files[task] = [
                self._store(items.ids[rows]),
                self._store(task.values_of(labels)),
                self._store(details_of(task)) if isinstance(task, LabelledTask) else "",
            ]
        ids, truth, details = self._task_files[task]
        found = self._store(task.values_of(predictions))
        leanings = "" if scores is None else self._store(scores)
        return Packed(task, [*key[: len(PROBE_COLUMNS)], ids, truth, found, leanings, details])

    def add(self, answers: Answers | Packed) -> None:
        task, line = self.pack(answers) if isinstance(answers, Answers) else answers
        self.index.update([line])
        self.add_sentences(task.scored.items, task.scored.rows)
        if isinstance(task, ParallelTask):
            self.add_sentences(task.candidates, np.arange(len(task.candidates)))

    def add_sentences(self, items: Items, rows: Int[np.ndarray, "row"]) -> None:
        if items not in self._listed:
            self._listed[items] = np.zeros(len(items), bool)
        new = rows[~self._listed[items][rows]]
        if len(new):
            self._listed[items][new] = self._has_new_sentences = True
            ids = list(map(str, items.ids[new].tolist()))
            chosen = map(items.sentences.__getitem__, new.tolist())
            texts, languages, spans, seconds, _ = zip(*chosen, strict=True)
            self._sentences.extend(ids, languages, texts)
            if any(spans):
                self._words.update(
                    (id_, *span) for id_, span in zip(ids, spans, strict=True) if span
                )
            if any(seconds):
                self._pairs.update(pair for pair in zip(ids, seconds, strict=True) if pair[1])
            self.__dict__.pop("_sentence_frame", None)

    def save(self) -> None:
        for name, content in self._new.items():
            path = self._folder / "arrays" / name
            if not (path.exists() and path.read_bytes() == content):
                # The zip's own checksum shows any damage, and every run writes its arrays again.
                with atomic_write(path, durable=False) as file:
                    file.write(content)
        if self._has_new_sentences:
            for table in filter(len, (self._sentences, self._words, self._pairs)):
                table.save()
            self._has_new_sentences = False
        self.index.save()

    def probes(self) -> list[Row]:
        """The key of each probe and baseline."""
        keys = []
        for cells in self.index.cells():
            fields: dict[str, Any] = dict(zip(PROBE_COLUMNS, cells, strict=False))
            fields["seed"] = int(fields["seed"]) if fields["seed"] else None
            keys.append(Row(**fields).probe)
        return keys

    def answers(self, key: Row) -> pd.DataFrame:
        """One probe's arrays: `id`, `label` and `prediction`, with any `score` and `DETAILS`."""
        *names, details = self.index.line(key)[len(PROBE_COLUMNS) :]
        named = zip(("id", "label", "prediction", "score"), names, strict=True)
        frame = pd.DataFrame({column: self._load(name) for column, name in named if name})
        return frame.join(pd.DataFrame(self._load(details))) if details else frame

    def items(self, key: Row) -> pd.DataFrame:
        """Those with their sentences, less the details that tell none of these items apart."""
        items = self.answers(key)
        if "unit" in items:
            idle = [name for name in ("fold", "overlap", "shared_word") if not items[name].any()]
            items = items.drop(columns=[*idle, "unit"] if items.unit.is_unique else idle)
        try:
            sentences = self._sentence_frame.loc[items.id].reset_index()
        except KeyError:
            raise JaxprobeError(f"{self._sentences.path} lacks sentences. {_REMEDY}") from None
        if key.language != ALL:
            sentences["language"] = key.language  # SentEval's files are `co`, though English
        return items.join(sentences.drop(columns="id").dropna(axis=1, how="all"))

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
        for flag in items.columns.intersection(["overlap", "shared_word"]):
            items[flag] = items[flag].eq(True)  # some tasks have no such column
        return items.assign(seed=pd.to_numeric(items.seed).astype("Int64"))

    @functools.cached_property
    def _sentences(self) -> "_Sentences":
        columns = ["id", "language", "text"]
        return _Sentences(self._folder / "sentences.csv", columns, 1, self._repair)

    @functools.cached_property
    def _sentence_frame(self) -> pd.DataFrame:
        words = self._words.frame().astype({"start": "Int64", "end": "Int64"})
        frame = with_own_apostrophes(self._sentences.frame()).merge(words, how="left")
        frame = frame.merge(self._pairs.frame(), how="left")
        return frame.astype({"id": np.int64}).set_index("id")

    @functools.cached_property
    def _words(self) -> KeyedTable:
        return KeyedTable(self._folder / "words.csv", ["id", "start", "end"], 1, self._repair)

    @functools.cached_property
    def _pairs(self) -> KeyedTable:
        return KeyedTable(self._folder / "pairs.csv", ["id", "text2"], 1, self._repair)

    def _store(self, array: np.ndarray) -> str:
        if (name := f"{digest(array)}.npz") not in self._new:
            plain, packed = io.BytesIO(), io.BytesIO()
            np.save(plain, array)
            # np.savez_compressed takes several times as long, and writes the time of day.
            with zipfile.ZipFile(packed, "w") as archive:
                entry = zipfile.ZipInfo("array.npy")
                # Ids are hashes, and floats are nearly as random, so neither would shrink.
                is_random = array.dtype.kind == "f" or array.dtype == np.int64
                method = zipfile.ZIP_STORED if is_random else zipfile.ZIP_DEFLATED
                archive.writestr(entry, plain.getvalue(), method, compresslevel=1)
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
