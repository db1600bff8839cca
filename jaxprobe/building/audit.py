"""Checking a sentence task for leakage, imbalance and shortcuts that need no encoder."""

import itertools
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from jaxprobe.data.task_files.examples import ENOUGH_TEST_SENTENCES, Example, TaskData
from jaxprobe.tasks.numbering import numbered

# A task's examples by split, without the splits that are empty.
Splits = Mapping[str, Sequence[Example]]


class Finding(NamedTuple):
    check: str
    message: str
    is_fault: bool = True


# Other tasks need two. SentEval's TreeDepth has eight, and WC's number depends on the corpus.
_FEWEST_CLASSES = {"SentLen": 6, "TreeDepth": 5, "TopConst": 20}
_TOLERANCE = 0.1
_LABELS_NAMED = 5


def find_imbalance(task: str, splits: Splits) -> Iterator[Finding]:
    counts = {
        name: Counter(example.label for example in examples) for name, examples in splits.items()
    }
    classes = {label for found in counts.values() for label in found}
    if len(classes) < (needed := _FEWEST_CLASSES.get(task, 2)):
        yield Finding(
            "missing_class", f"the task needs {needed} classes, and has only {_list(classes)}."
        )
    for name, found in counts.items():
        if missing := classes - set(found):
            yield Finding("missing_class", f"{name} has no {_list(missing)}.")
        (largest, most), (smallest, fewest) = found.most_common()[0], found.most_common()[-1]
        if most - fewest > max(1, _TOLERANCE * fewest):
            yield Finding(
                "imbalance",
                f"{name} has {most:,} of {largest} ({most / found.total():.1%}) and {fewest:,} of "
                f"{smallest} ({fewest / found.total():.1%}).",
            )


def _list(labels: set[str]) -> str:
    more = f" and {len(labels) - _LABELS_NAMED:,} more" if len(labels) > _LABELS_NAMED else ""
    return ", ".join(sorted(labels)[:_LABELS_NAMED]) + more


_QUOTED_CHARACTERS = 60


def find_leakage(splits: Splits) -> Iterator[Finding]:
    spellings: dict[str, str] = {}
    first_spelling = {
        row: spellings.setdefault(row.content, _whole(row))
        for rows in splits.values()
        for row in rows
    }
    counts = {name: Counter(map(first_spelling.__getitem__, rows)) for name, rows in splits.items()}
    for first, second in itertools.combinations(counts, 2):
        if shared := [text for text in counts[second] if text in counts[first]]:
            if len(shared) == len(counts[first]) == len(counts[second]):
                yield Finding("overlap", f"{first} and {second} hold the same sentences.")
            else:
                amount = _amount(
                    sum(counts[second][text] for text in shared), counts[second].total()
                )
                yield Finding(
                    "overlap", f"{amount} in {second} also in {first}{_such_as(shared[0])}"
                )
    for name, examples in splits.items():
        seen = Counter((first_spelling[row], row.span, row.head) for row in examples)
        if repeats := seen.total() - len(seen):
            amount, example = _amount(repeats, seen.total()), _such_as(seen.most_common(1)[0][0][0])
            yield Finding("repeats", f"{amount} in {name} seen earlier in it{example}")
    yield from _find_conflicts(splits)


def _whole(row: Example) -> str:
    return row.text if row.text2 is None else f"{row.text} | {row.text2}"


def _find_conflicts(splits: Splits) -> Iterator[Finding]:
    examples = list(itertools.chain(*splits.values()))
    items = [(_whole(example), example.span, example.head) for example in examples]
    labels = defaultdict(set)
    for item, example in zip(items, examples, strict=True):
        labels[item].add(example.label)
    if doubtful := [item for item in items if len(labels[item]) > 1]:
        both = " and ".join(sorted(labels[doubtful[0]]))
        yield Finding(
            "conflict",
            f"{_amount(len(doubtful), len(examples))} with a sentence that has another label "
            f"elsewhere{_such_as(doubtful[0][0])} ({both})",
        )


def _amount(count: int, total: int) -> str:
    return f"{count:,} of {total:,} lines ({count / total:.1%})"


def _such_as(text: str) -> str:
    shown = f"{text[:_QUOTED_CHARACTERS]}..." if len(text) > _QUOTED_CHARACTERS else text
    return f", such as {shown!r}"


_FOLDS = 5
# A fault must be both large and beyond luck.
_SMALLEST_GAIN = 0.05
_STANDARD_ERRORS = 4
_LONGEST = 100
_USUAL_RATIO = 10


class _Cue(NamedTuple):
    check: str
    description: str
    values: Callable[[Sequence[str]], list[Hashable]]
    grows_with_length: bool = False


def find_shortcuts(task: str, splits: Splits) -> Iterator[Finding]:
    # Repeats are dropped, or a lookup could memorise them.
    examples = sorted({(_tidy(_whole(row)), row.label) for rows in splits.values() for row in rows})
    texts = [text for text, _ in examples]
    labels = numbered([label for _, label in examples])
    sizes = np.bincount(labels)
    if len(sizes) < 2:
        return
    chance = 1 / len(sizes)
    standard_error = chance * np.sqrt(np.sum(chance * (1 - chance) / sizes))
    for cue in _CUES:
        if cue.grows_with_length and task == "SentLen":
            continue
        score = _lookup_score(numbered(cue.values(texts)), labels)
        if score - chance >= max(_SMALLEST_GAIN, _STANDARD_ERRORS * standard_error):
            yield Finding(
                cue.check,
                f"{cue.description} alone gives a balanced accuracy of {score:.1%}, where chance "
                f"is {chance:.1%}.",
            )


def _lookup_score(
    values: Int[np.ndarray, " example"], labels: Int[np.ndarray, " example"]
) -> float:
    """The cross-validated mean recall of guessing the class in which a value is most usual."""
    shuffled = np.random.default_rng(0).permutation(len(labels))
    by_class = shuffled[np.argsort(labels[shuffled], kind="stable")]
    correct = np.zeros(len(labels), bool)
    table = np.zeros((values.max() + 1, labels.max() + 1))
    np.add.at(table, (values, labels), 1)
    for held_out in (by_class[fold::_FOLDS] for fold in range(_FOLDS)):
        seen = table.copy()
        np.subtract.at(seen, (values[held_out], labels[held_out]), 1)
        guesses = (seen / np.maximum(seen.sum(axis=0), 1)).argmax(axis=1)
        correct[held_out] = guesses[values[held_out]] == labels[held_out]
    return float(np.mean(np.bincount(labels, correct) / np.bincount(labels)))


def _word_counts(texts: Sequence[str]) -> list[Hashable]:
    return [min(text.count(" ") + 1, _LONGEST) for text in texts]


def _overall_case(texts: Sequence[str]) -> list[Hashable]:
    return [(text[0].isupper(), text[0].islower(), text.isupper()) for text in texts]


def _has_capital_inside(texts: Sequence[str]) -> list[Hashable]:
    return [text[1:] != text[1:].lower() for text in texts]


def _has_word_in_odd_case(texts: Sequence[str]) -> list[Hashable]:
    """Such as `The` or `paris` after the first word."""
    later_words = [text.split(" ")[1:] for text in texts]
    counts = Counter(word for words in later_words for word in words)
    odd = {
        word
        for word, count in counts.items()
        if (other := word[0].swapcase() + word[1:]) != word
        and counts[other] >= _USUAL_RATIO * count
    }
    return [not odd.isdisjoint(words) for words in later_words]


def _final_marks(texts: Sequence[str]) -> list[Hashable]:
    return [text[-1] if unicodedata.category(text[-1]).startswith("P") else "" for text in texts]


_CUES = (
    _Cue("length", "the number of words", _word_counts, grows_with_length=True),
    _Cue("casing", "the case of the first letter, or of the whole,", _overall_case),
    _Cue("casing", "a capital after the first letter", _has_capital_inside, grows_with_length=True),
    _Cue("casing", "a word in an unusual case", _has_word_in_odd_case, grows_with_length=True),
    _Cue("punctuation", "the final punctuation mark", _final_marks),
)


FAULTS = (
    "overlap",
    "repeats",
    "conflict",
    "missing_class",
    "missing_split",
    "imbalance",
    "length",
    "casing",
    "punctuation",
)


def audit_task(name: str, data: TaskData, allowed: Collection[str] = ()) -> list[Finding]:
    """Faults first. What the checks in `allowed` find is only noted."""
    splits = {
        split: [row if row.span else row._replace(text=_tidy(row.text)) for row in examples]
        for split, examples in (data.splits | {"the table": data.unsplit}).items()
        if examples
    }
    findings = list(_describe(data, splits))
    if splits:
        findings += [
            *find_leakage(splits),
            *find_imbalance(name, splits),
            *find_shortcuts(name, splits),
        ]
    findings = [
        found._replace(is_fault=found.is_fault and found.check not in allowed) for found in findings
    ]
    return sorted(findings, key=lambda found: not found.is_fault)


def _tidy(text: str) -> str:
    return unicodedata.normalize("NFC", " ".join(text.split()))


def _describe(data: TaskData, splits: Splits) -> Iterator[Finding]:
    # A table without splits, or X-PROBE without its training files, can still be split anew.
    if not data.unsplit and (missing := [name for name in data.splits if name not in splits]):
        yield Finding(
            "missing_split", f"there is no {' or '.join(missing)} split.", "test" in missing
        )
    if 0 < (size := len(data.splits["test"])) < ENOUGH_TEST_SENTENCES:
        yield Finding("size", f"{size} test sentences are too few for a reliable score.", False)
    for notice in data.notices:
        yield Finding("reading", notice, False)
    for reason, count in data.skipped.items():
        yield Finding("skipped", f"{reason} lines: {count:,}.", False)
