"""The run folder. A run gathers its results here in memory, and then saves them together."""

import contextlib
import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import filelock

from jaxprobe.config.loading import changed_keys, validate
from jaxprobe.config.settings import Config
from jaxprobe.errors import JaxprobeError, first_line, newer_format
from jaxprobe.results.migration import upgrade_record
from jaxprobe.results.predictions import Answers, Packed, Predictions
from jaxprobe.results.tables import KeyedTable, ResultsTable, Row
from jaxprobe.system.files import atomic_write, remove_partial_files
from jaxprobe.tasks.sources.base import Data, Source
from jaxprobe.tasks.sources.registry import SOURCES

FORMAT_VERSION = 2
PROBES_FOLDER = "probes"
CALCULATIONS_FOLDER = "calculations"
EARLY_RESULTS = "results-so-far.csv"
# Whatever the source, these decide what a row means.
_FIXED_KEYS = (
    "sentences",
    "sample_seed",
    "dtype",
    "probe",
    "ridge_penalty",
    "penalties",
)
# They agree to within rounding.
_EXACT_PRECISIONS = {"auto", "highest"}


class Setup(NamedTuple):
    """What run.json says of one experiment."""

    config: Config
    data: Data
    versions: dict[str, str]
    devices: list[str]

    @property
    def source(self) -> Source:
        return SOURCES[self.config.design]

    def changes_to(self, config: Config) -> list[str]:
        """A phrase for each setting that would give its rows another meaning."""
        changes = changed_keys(self.config, config, _FIXED_KEYS)
        if {self.config.matmul_precision, config.matmul_precision} - _EXACT_PRECISIONS:
            changes += changed_keys(self.config, config, ["matmul_precision"])
        return changes + self.source.changes(self.config, config)

    def as_json(self) -> dict[str, Any]:
        return self._asdict() | {"config": self.config.model_dump(mode="json")}


class TableFormat(NamedTuple):
    """A CSV file of an analysis's own. Its first columns are the key."""

    file: str
    columns: Sequence[str]
    key_length: int


class Lines(NamedTuple):
    table: TableFormat
    lines: Iterable[Sequence[object]]


class RunFolder:
    """Opening one writes nothing. A run opens it with `repair`, to rebuild damaged tables."""

    def __init__(self, path: Path, repair: bool = False) -> None:
        if path.exists() and not path.is_dir():
            raise JaxprobeError(f"{path} is a file, not a run folder.")
        self.path, self._repair = path, repair
        self.record = self._read_record()
        self.results = ResultsTable(path / "results.csv", repair)
        self.predictions = Predictions(path / "predictions", repair)
        self._tables: dict[str, KeyedTable] = {}

    @classmethod
    def existing(cls, path: Path) -> "RunFolder":
        folder = cls(path)
        if not folder.results.path.exists():
            cause = "has not finished" if folder.record else "is not a run folder"
            raise JaxprobeError(f"{path} {cause}: it has no results.csv.")
        return folder

    @classmethod
    @contextlib.contextmanager
    def locked(cls, path: Path) -> Iterator["RunFolder"]:
        """The folder as it is now, which no other run may write to until the block ends."""
        path.mkdir(parents=True, exist_ok=True)
        try:
            held = filelock.FileLock(path / ".lock").acquire(blocking=False)
        except filelock.Timeout:
            raise JaxprobeError(
                f"Another run is writing to {path}. Wait, or use another --out."
            ) from None
        with held:
            _remove_leftovers(path)
            yield cls(path, repair=True)

    @property
    def setups(self) -> dict[str, Setup]:
        """Each design's latest. One is at the top of the record, and the rest under a key."""
        if not self.record:
            return {}
        try:
            stored = [*self.record.get("other_designs", {}).values(), self.record]
            return {setup.config.design: setup for setup in map(_read_setup, stored)}
        except (KeyError, TypeError, AttributeError, ValueError) as error:
            raise self.damaged_record(error) from error

    def table(self, table_format: TableFormat) -> KeyedTable:
        file, columns, key_length = table_format
        if file not in self._tables:
            self._tables[file] = KeyedTable(self.path / file, columns, key_length, self._repair)
        return self._tables[file]

    def add(self, findings: Iterable[Row | Answers | Packed | Lines]) -> None:
        for finding in findings:
            if isinstance(finding, Row):
                self.results.update([finding])
            elif isinstance(finding, Lines):
                self.table(finding.table).update(finding.lines)
            else:
                self.predictions.add(finding)

    def save(self) -> None:
        """Results go last, so that no row is ever without its predictions or its record."""
        tables = [*self._tables.values(), self.predictions.index, self.results]
        self.note(
            f"{table.path.name} was damaged, and is kept as {table.path.name}.damaged. Lines that "
            "it lost from other commands come back when those commands are run again."
            for table in tables
            if table.was_damaged
        )
        self.predictions.save()
        self.save_record(self.record)
        for table in self._tables.values():
            if len(table):
                table.save()
        self.results.save()

    def note(self, notices: Iterable[str]) -> None:
        self.record["notices"] = list(dict.fromkeys([*self.record["notices"], *notices]))

    def save_record(self, record: dict[str, Any]) -> None:
        self.record = record | {"format_version": FORMAT_VERSION}
        with atomic_write(self.path / "run.json") as file:
            file.write(json.dumps(self.record, indent=2, ensure_ascii=False).encode() + b"\n")

    def damaged_record(self, error: Exception) -> JaxprobeError:
        return JaxprobeError(
            f"{self.path / 'run.json'} is damaged ({first_line(error)}), so nothing says how the "
            "results were made. Move run.json and the .csv files out of the folder, and run the "
            "same command again: it reuses the stored vectors and probes."
        )

    def _read_record(self) -> dict[str, Any]:
        path = self.path / "run.json"
        if not path.exists():
            if (self.path / "results.csv").exists():
                raise JaxprobeError(
                    f"{self.path} has a results.csv but no run.json. Move results.csv elsewhere, "
                    "or use another --out."
                )
            return {}
        try:
            record = json.loads(path.read_bytes())
            if (version := int(record["format_version"])) == 1:
                upgrade_record(record)
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise self.damaged_record(error) from error
        if version > FORMAT_VERSION:
            raise newer_format(self.path, version, FORMAT_VERSION)
        return record


def _read_setup(stored: dict[str, Any]) -> Setup:
    config = validate(Config, stored["config"])
    return Setup(config, dict(stored["data"]), stored["versions"], stored["devices"])


def _remove_leftovers(path: Path) -> None:
    """What a run that was killed had half written."""
    for name in ("", "predictions", "predictions/arrays", PROBES_FOLDER, CALCULATIONS_FOLDER):
        remove_partial_files(path / name)
