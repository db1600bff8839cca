"""Balancing classes by matching sentences that look alike, and dealing them to splits.

A matched set has one sentence of each class, all with the same surface. Splits take whole sets,
so classes are exactly balanced, and what was matched says nothing about the label.
"""

import dataclasses
import itertools
import random
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from jaxprobe.building.store import fold
from jaxprobe.data.treebanks.conllu import Tree
from jaxprobe.system.hashing import text_digest

# Each split's size, in test splits.
SHARES = {"train": 10, "validation": 1, "test": 1}
FEWEST_TEST_SENTENCES = 10

# One sentence of each class, in the order of the task's labels.
MatchedSet = tuple[str, ...]


class Unsupported(Exception):
    """The corpus cannot give this task. The message is the reason."""


@dataclasses.dataclass(frozen=True)
class Request:
    language: str
    test_size: int
    random: random.Random


@dataclasses.dataclass(frozen=True)
class BuiltTask:
    """Splits hold whole sets, in an order that leaves any first part of them balanced."""

    labels: tuple[str, ...]
    splits: dict[str, list[MatchedSet]]
    choices: dict[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def test_sets(self) -> int:
        return len(self.splits["test"])

    @property
    def sizes(self) -> dict[str, int]:
        return {name: len(sets) * len(self.labels) for name, sets in self.splits.items()}

    def cut(self, test_sets: int, classes: int) -> "BuiltTask":
        splits = {
            name: [matched[:classes] for matched in sets[: test_sets * SHARES[name]]]
            for name, sets in self.splits.items()
        }
        return dataclasses.replace(self, labels=self.labels[:classes], splits=splits)


# Sentences come shuffled, so a class that is this far ahead will never be short.
_MOST_WAITING = 1000
# Matching wastes more of a small split, so those are offered more than their share.
_SHARES_OF_FORMS = {"train": 8, "validation": 1, "test": 1}
_WHOLE = sum(SHARES.values())

Item = TypeVar("Item")


class Version(NamedTuple):
    label: str
    text: str
    surface: Hashable


class Candidate(NamedTuple):
    """A source sentence. An edit gives it two versions, of which at most one is used."""

    versions: tuple[Version, ...]
    form: str = ""  # the word that must stay within one split, if the task has one


def length_bin(words: int) -> int:
    return (words - 1) // 4 - 1


def ends(text: str) -> tuple[bool, str]:
    """Whether a sentence starts with a capital, and its final punctuation mark."""
    return text[0].isupper(), text[-1] if unicodedata.category(text[-1]).startswith("P") else ""


def version(label: str, text: str, source: Tree) -> Version:
    """A written sentence, to be matched on its number of words, casing and final punctuation."""
    return Version(label, text, (length_bin(source.text.count(" ") + 1), *ends(text)))


class Matcher:
    def __init__(self, labels: Sequence[str], rng: random.Random) -> None:
        self.labels = labels
        self.offered: Counter[str] = Counter()
        self._random = rng
        self._waiting: dict[tuple[str, Hashable, str], list[str]] = defaultdict(list)
        self._used: set[str] = set()

    def add(self, candidate: Candidate, split: str = "") -> tuple[Hashable, MatchedSet] | None:
        """Returns the set that this sentence completes, with its surface."""
        self.offered.update(option.label for option in candidate.versions)

        def lead(option: Version) -> tuple[int, float]:
            waiting = [len(self._waiting[split, option.surface, label]) for label in self.labels]
            return 2 * waiting[self.labels.index(option.label)] - sum(
                waiting
            ), self._random.random()

        # Which version is used depends on what is waiting, and never on the sentence itself.
        label, text, surface = min(candidate.versions, key=lead)
        if len(queue := self._waiting[split, surface, label]) < _MOST_WAITING:
            queue.append(text)
        queues = [self._waiting[split, surface, label] for label in self.labels]
        if not all(queues):
            return None
        matched = tuple(queue.pop() for queue in queues)
        folded = set(map(fold, matched))
        if len(folded) < len(matched) or folded & self._used:  # two edits gave the same text
            return None
        self._used |= folded
        return surface, matched

    def sets(self, candidates: Iterable[Candidate]) -> Iterator[tuple[Hashable, MatchedSet]]:
        return filter(None, map(self.add, candidates))

    def require(self, test_sets: int) -> None:
        if (size := test_sets * len(self.labels)) < FEWEST_TEST_SENTENCES:
            offered = ", ".join(f"{label}: {self.offered[label]:,}" for label in self.labels)
            raise Unsupported(
                f"too few examples. The eligible sentences ({offered}) give {size} to test on, "
                f"and {FEWEST_TEST_SENTENCES} are needed."
            )


def sets_wanted(labels: Sequence[str], request: Request) -> int:
    """For all three splits together."""
    return request.test_size // len(labels) * _WHOLE


def balanced_splits(
    candidates: Iterable[Candidate], labels: Sequence[str], request: Request
) -> dict[str, list[MatchedSet]]:
    matcher = Matcher(labels, request.random)
    sets = list(itertools.islice(matcher.sets(candidates), sets_wanted(labels, request)))
    matcher.require(len(sets) // _WHOLE)
    return deal(spread(sets, request.random))


def disjoint_splits(
    candidates: Iterator[Candidate], labels: Sequence[str], request: Request
) -> dict[str, list[MatchedSet]]:
    """Like `balanced_splits`, with all the candidates of a form in one split."""
    wanted = sets_wanted(labels, request) // _WHOLE
    sample = list(itertools.islice(candidates, request.test_size * _WHOLE))
    split_of = _assign_forms(sample, request.random)
    matcher = Matcher(labels, request.random)
    found: dict[str, list[tuple[Hashable, MatchedSet]]] = {name: [] for name in SHARES}
    unfilled = set(SHARES)
    for candidate in itertools.chain(sample, candidates):
        split = split_of(fold(candidate.form))
        if split in unfilled and (matched := matcher.add(candidate, split)):
            found[split].append(matched)
            if len(found[split]) >= wanted * SHARES[split]:
                unfilled.remove(split)
            if not unfilled:
                break
    test_sets = min(len(found[name]) // share for name, share in SHARES.items())
    matcher.require(test_sets)
    return {
        name: spread(found[name], request.random)[: test_sets * share]
        for name, share in SHARES.items()
    }


def spread(items: Iterable[tuple[Hashable, Item]], rng: random.Random) -> list[Item]:
    """Shuffles so that every stretch of the result has its share of each kind."""
    by_kind: dict[Hashable, list[Item]] = defaultdict(list)
    for kind, item in items:
        by_kind[kind].append(item)
    placed = []
    for alike in by_kind.values():
        rng.shuffle(alike)
        offset = rng.random()
        placed += [((index + offset) / len(alike), item) for index, item in enumerate(alike)]
    return [item for _, item in sorted(placed, key=lambda pair: pair[0])]


def deal(sets: Sequence[MatchedSet]) -> dict[str, list[MatchedSet]]:
    remaining = iter(sets)
    return {
        name: list(itertools.islice(remaining, len(sets) // _WHOLE * share))
        for name, share in SHARES.items()
    }


def _assign_forms(sample: Sequence[Candidate], rng: random.Random) -> Callable[[str], str]:
    """Gives each form of the sample to the split that most lacks its class, and others by lot."""
    by_form: dict[str, Counter[str]] = defaultdict(Counter)
    for candidate in sample:
        by_form[fold(candidate.form)][candidate.versions[0].label] += 1
    totals = Counter(candidate.versions[0].label for candidate in sample)
    filled: Mapping[str, Counter[str]] = {name: Counter() for name in SHARES}
    assigned = {}
    for form in rng.sample(list(by_form), len(by_form)):
        label, count = by_form[form].most_common(1)[0]
        # No one form may make up more than about a fifth of a class in a small split.
        options = list(SHARES) if count <= max(2, totals[label] / 50) else ["train"]
        assigned[form] = min(options, key=lambda name: filled[name][label] / _SHARES_OF_FORMS[name])
        filled[assigned[form]].update(by_form[form])
    lots = [name for name, share in _SHARES_OF_FORMS.items() for _ in range(share)]
    salt = str(rng.random())
    return lambda form: (
        assigned.get(form) or lots[int.from_bytes(text_digest(salt, form)) % len(lots)]
    )
