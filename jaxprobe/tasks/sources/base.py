"""A source: what turns a config into items and tasks, and says what it made."""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from jaxprobe.config.settings import SAMPLE_CORPUS, Config
from jaxprobe.data.corpora.public import ARCHIVES, fetch_corpus
from jaxprobe.system.files import chosen_cache_folder
from jaxprobe.tasks.items import Items
from jaxprobe.tasks.task import Task

# What run.json records of an experiment's inputs.
Data = dict[str, Any]

LANGUAGE_NOTES = "language_notes.csv"
MOST_NAMED = 8


@dataclasses.dataclass(frozen=True, eq=False)
class Experiment:
    """A source's work for one config. Making it loads no model."""

    config: Config
    items: Items
    # On all the items.
    tasks: Sequence[Task]
    data: Data
    notices: list[str]
    # Its tasks, in a line for `--dry_run`.
    outline: str
    # Languages that are among the items only because an analysis asked for them.
    extra_languages: Collection[str] = ()
    # For language_notes.csv: the languages that each note is about.
    language_notes: Mapping[str, Sequence[str]] = dataclasses.field(default_factory=dict)


class Fingerprints(NamedTuple):
    """One kind of input, such as the sentences, with a fingerprint for each language or task."""

    kind: str
    by_name: Mapping[str, object]
    # Stands before the names of those that changed.
    complaint: str
    # Whether a name that comes or goes changes the results of the others too.
    all_count: bool = False

    def differing(self, other: "Fingerprints") -> list[str]:
        ours, theirs = self.by_name, other.by_name
        names = {**ours, **theirs} if self.all_count else [name for name in ours if name in theirs]
        return [name for name in names if ours.get(name) != theirs.get(name)]


class Headline(NamedTuple):
    """The score that sums up some of a source's tasks in the terminal and the report."""

    # If it has `{condition}`, each condition in the results gets a headline of its own.
    name: str
    suite: str
    metric: str
    note: str = ""
    # Whether each language has tasks of its own.
    by_language: bool = False
    # The layer that stands for an encoder where it was probed. Otherwise the highest does.
    main_layer: str = ""
    analysis: str = "probe"


class Description(NamedTuple):
    """For the report."""

    outline: str
    method: str
    paper: str
    # The paths or names of the data, which are credited.
    inputs: Sequence[str]


class Source(NamedTuple):
    task_type: type[Task]
    # Takes the config, and the languages that its analyses need beyond those of the tasks.
    load: Callable[[Config, Sequence[str]], Experiment]
    # Config keys that it reads and some other source does not, and a bundled config that has them.
    keys: Collection[str]
    example_config: str
    # How two configs differ in its own keys, where that changes what a row means.
    changes: Callable[[Config, Config], list[str]]
    fingerprints: Callable[[Data], Sequence[Fingerprints]]
    headlines: Sequence[Headline]
    describe: Callable[[Config, Data], Description]
    # In a run of several sources: which of the `tasks` and `languages` named are its own.
    claim: Callable[[Config], dict[str, Sequence[str]]] = lambda config: {
        "tasks": config.tasks or (),
        "languages": config.languages or (),
    }


def corpus_path(config: Config) -> Path | None:
    """A public corpus is downloaded, unless a file or folder has its name."""
    path = config.corpus_path
    if path and config.corpus in ARCHIVES and not path.exists():
        return fetch_corpus(path.name, chosen_cache_folder(config.cache_dir) / "downloads")
    return path


def section_fingerprints(section: Mapping[str, Mapping[str, Any]]) -> dict[str, object]:
    return {name: facts.get("fingerprint") for name, facts in section.items()}


def listed(names: Sequence[str]) -> str:
    shown, rest = names[:MOST_NAMED], names[MOST_NAMED:]
    return ", ".join(shown) + (f" and {len(rest)} more" if rest else "")


def short_name(path: str | None) -> str:
    """Of a corpus or task data, for a reader of the report."""
    if path == SAMPLE_CORPUS:
        return "the bundled sample"
    if not path or "://" in path:
        return path or "Tatoeba"
    # Near the root, the folder may be a person's name.
    parts = PurePath(path).parts
    return parts[-1] if PurePath(path).is_absolute() and len(parts) <= 4 else "/".join(parts[-2:])


def size_range(sizes: Sequence[int]) -> str:
    least, most = min(sizes, default=0), max(sizes, default=0)
    return f"{most:,}" if least == most else f"{least:,} to {most:,}"


def sample_outline(config: Config, data: Data) -> str:
    sizes = [counts["sampled"] for counts in data.get("languages", {}).values()]
    return (
        f"{len(sizes)} languages, with {size_range(sizes)} sentences each from "
        f"{short_name(config.corpus)}"
    )
