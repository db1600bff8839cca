"""Making the splits and folds that a task lacks, and cutting splits down to size.

A bundle is a set of examples that must stay on one side of every split: those that share a
sentence or a group, directly or through others. Sentences are the same if a reader would say so.
"""

import collections
import functools
import itertools
from collections.abc import Iterable, Sequence

import numpy as np

from jaxprobe.data.corpora.corpus import components, hashes
from jaxprobe.data.sameness import same_group, same_sentence
from jaxprobe.data.task_files.examples import SPLITS, Example, TaskData
from jaxprobe.errors import JaxprobeError
from jaxprobe.system.hashing import text_digest

Examples = dict[str, list[Example]]
# Each class is dealt out in these turns, which give the paper's ratio of 10:1:1.
_THREE_WAYS = ("train", "test", "validation", *["train"] * 9)
_TWO_WAYS = ("train", "validation", *["train"] * 9)
# From this many groups, chance alone makes folds or splits even enough.
_GROUPS_TO_FOLD_BY_NAME = 100
_GROUPS_TO_SPLIT_BY_NAME = 1_000
POOLED = "all sentences were pooled and divided 10:1:1"


def join_groups(parts: Sequence[TaskData]) -> None:
    """Gives each group of a task one name in all its languages and domains.

    Where the splits are ours to make, groups that share a sentence in any language become one.
    """
    if not any(row.group for data in parts for rows in data.parts for row in rows):
        return
    spelled = functools.cache(same_group)
    for rows in (rows for data in parts for rows in data.parts):
        rows[:] = [row._replace(group=spelled(row.group)) for row in rows]
    unsplit = [row for data in parts for row in data.unsplit]
    numbers, name_of = _bundle_numbers(unsplit, by_sentence=False), {}
    for number, group in sorted(
        zip(numbers, (row.group for row in unsplit), strict=True), reverse=True
    ):
        if group:
            name_of[number] = group
    joined = (name_of.get(number, "") for number in numbers)
    for data in parts:
        data.unsplit[:] = [row._replace(group=next(joined)) for row in data.unsplit]


def complete_splits(data: TaskData, seed: int, objective: str = "classes") -> tuple[Examples, str]:
    """All three splits, and how any were made or changed.

    A test split is kept, and never trained on. There are two exceptions, for which the caller
    must have the user's consent: it is all that there is, or it is one of X-PROBE's that is
    unusable beside its validation split. Splits that are made share no sentence with another.
    """
    train, validation, test = (data.splits[split] for split in SPLITS)
    is_bundled = any(example.span or example.group for part in data.parts for example in part)
    how = "the training split was divided 10:1 into training and validation"
    if train and validation and test:
        if len(unseen := _apart_from(validation, test)) * 2 >= len(validation) or (
            unseen and is_bundled
        ):
            return _without_leaks(data.splits) if is_bundled else (data.splits, "")
        how += ", since the given validation split repeats the test split"
    has_pairs = any(example.text2 for part in data.parts for example in part[:1])
    is_plain = not is_bundled and not has_pairs and objective == "classes"

    def deal(parts: Sequence[Sequence[Example]], turns: Sequence[str]) -> Examples:
        if is_plain:
            return _deal(_unambiguous(list(itertools.chain(*parts))), turns, seed)
        return _deal_bundles(_pooled(parts), turns, seed, objective)

    if test and (source := train or validation):
        how = how if train else how.replace("training", "validation", 1)
        fresh_test = _apart_from(test, source)
        if not is_bundled and 2 * len(fresh_test) > len(test):
            classes = {example.label for example in _unambiguous(source)}
            if not is_plain or len(classes & {example.label for example in fresh_test}) > 1:
                # Beside a published training split, test items that it has are scored apart.
                return deal([source], _TWO_WAYS) | {"test": test if train else fresh_test}, how
        if train or data.keeps_test or not is_plain:
            return deal([_apart_from(source, test)], _TWO_WAYS) | {"test": test}, how
    splits = deal([data.unsplit, train, validation, test], _THREE_WAYS)
    if is_plain and sum(map(len, splits.values())) < sum(map(len, data.parts)):
        return splits, f"{POOLED}, each once, and without any that had two labels"
    return splits, POOLED


def draw(
    examples: Sequence[Example], size: int | None, seed: int, objective: str = "classes"
) -> list[Example]:
    """Up to `size` examples, with the classes in proportion. A larger draw extends a smaller.

    The ranking depends on the text alone, so tasks that share sentences tend to draw the same
    ones, which are then encoded once.
    """
    places = [
        ((index + 0.5) / len(members), rank, example)
        for members in _ranked_classes(examples, str(seed), objective)
        for index, (rank, example) in enumerate(members)
    ]
    return [example for *_, example in sorted(places)[:size]]


def draw_sentences(examples: Sequence[Example], size: int | None, seed: int) -> list[Example]:
    """All the examples of up to `size` sentences, each sentence's together and in order."""
    by_text = collections.defaultdict(list)
    for example in examples:
        by_text[example.text].append(example)
    texts = sorted(by_text, key=lambda text: text_digest(str(seed), text))
    return [example for text in texts[:size] for example in by_text[text]]


def cross_validation_folds(
    examples: Sequence[Example], count: int, seed: int, objective: str = "classes"
) -> list[list[Example]]:
    """Every example in one of `count` folds, with classes as even as the bundles allow."""
    bundles = _bundles(examples, f"folds {seed}")
    if len(bundles) < count:
        raise JaxprobeError(
            f"{count} folds need {count} different sentences or groups, and there are "
            f"{len(bundles)}. Add rows, or use smaller groups."
        )
    if len(bundles) >= _GROUPS_TO_FOLD_BY_NAME and (folds := _by_name(bundles, count, seed)):
        return folds
    # The largest go first, so that the small ones can even the folds out.
    return _share_out(sorted(bundles, key=len, reverse=True), [1] * count, objective)


def count_bundles(examples: Sequence[Example]) -> int:
    return len(set(_bundle_numbers(examples)))


def _by_name(
    bundles: Sequence[Sequence[Example]], count: int, seed: int
) -> list[list[Example]] | None:
    """By their groups' names alone, so that parallel languages agree even if one lacks rows."""
    if not all(example.group for bundle in bundles for example in bundle):
        return None
    parts: list[list[Example]] = [[] for _ in range(count)]
    for bundle in bundles:
        name = min(example.group for example in bundle)
        parts[int.from_bytes(text_digest(f"folds {seed}", name)) % count] += bundle
    return parts if all(parts) else None


def _deal(examples: Sequence[Example], turns: Sequence[str], seed: int) -> Examples:
    """Other spellings of a sentence follow the first."""
    spellings = collections.defaultdict(list)
    for example in examples:
        spellings[example.content].append(example)
    twins = {min(rows): sorted(rows) for rows in spellings.values()}
    splits: Examples = {split: [] for split in SPLITS}
    for members in _ranked_classes(twins, f"split {seed}", "classes"):
        for index, (_, example) in enumerate(members):
            splits[turns[index % len(turns)]] += twins[example]
    return splits


def _deal_bundles(
    examples: Sequence[Example], turns: Sequence[str], seed: int, objective: str
) -> Examples:
    bundles = _bundles(examples, f"split {seed}")
    splits: Examples = {split: [] for split in SPLITS}
    if len(bundles) >= _GROUPS_TO_SPLIT_BY_NAME and (parts := _by_name(bundles, len(turns), seed)):
        for split, part in zip(turns, parts, strict=True):
            splits[split] += part
        return splits
    shares = collections.Counter(turns)
    parts = _share_out(bundles, list(shares.values()), objective)
    return splits | dict(zip(shares, parts, strict=True))


def _share_out(
    bundles: Sequence[Sequence[Example]], shares: Sequence[int], objective: str
) -> list[list[Example]]:
    """Each bundle goes to the part that has least of its classes, for that part's share."""
    counts = [collections.Counter(_stratum(row, objective) for row in rows) for rows in bundles]
    totals = collections.Counter(_stratum(row, objective) for rows in bundles for row in rows)
    parts: list[list[Example]] = [[] for _ in shares]
    held: list[collections.Counter[str]] = [collections.Counter() for _ in shares]
    for bundle, own in zip(bundles, counts, strict=True):
        fullness = [
            (
                sum(n * has[label] / totals[label] for label, n in own.items()) / share,
                len(part) / share,
            )
            for part, has, share in zip(parts, held, shares, strict=True)
        ]
        emptiest = fullness.index(min(fullness))
        parts[emptiest] += bundle
        held[emptiest].update(own)
    return parts


def _bundle_numbers(examples: Sequence[Example], by_sentence: bool = True) -> list[int]:
    """Pairs that share either sentence are one bundle, unless that chains most of them together."""
    if not examples:
        return []
    contents = hashes(example.content for example in examples)
    groups = hashes((example.group,) for example in examples)
    grouped = np.array([bool(example.group) for example in examples], bool)
    starts, ends = contents[grouped], groups[grouped]
    if by_sentence and examples[0].text2:
        sentences = hashes(
            same_sentence(text or "") for row in examples for text in (row.text, row.text2)
        )
        numbers = components(np.r_[starts, contents.repeat(2)], np.r_[ends, sentences], contents)
        if np.unique(numbers, return_counts=True)[1].max() * len(_THREE_WAYS) <= len(examples):
            return numbers.tolist()
    return components(starts, ends, contents).tolist()


def _bundles(examples: Sequence[Example], salt: str) -> list[list[Example]]:
    """Ranked by group where there is one, so that the languages of parallel data rank alike."""
    bundles = collections.defaultdict(list)
    for number, example in zip(_bundle_numbers(examples), examples, strict=True):
        bundles[number].append(example)
    return sorted(
        bundles.values(),
        key=lambda bundle: text_digest(salt, min(row.group or row.text for row in bundle)),
    )


def _apart_from(examples: Sequence[Example], others: Sequence[Example]) -> list[Example]:
    """Those that share neither a sentence nor a group with `others`."""
    contents, groups = {row.content for row in others}, {row.group for row in others} - {""}
    return [row for row in examples if row.content not in contents and row.group not in groups]


def _without_leaks(splits: Examples) -> tuple[Examples, str]:
    """The test split stays whole, so that scores remain comparable with published ones."""
    train, validation, test = (splits[split] for split in SPLITS)
    kept_validation = _apart_from(validation, test)
    kept_train = _apart_from(train, [*kept_validation, *test])
    if len(kept_train) + len(kept_validation) == len(train) + len(validation):
        return splits, ""
    how = "rows that share a sentence or group with a later split were left out of the earlier one"
    return dict(zip(SPLITS, (kept_train, kept_validation, test), strict=True)), how


def _pooled(parts: Sequence[Sequence[Example]]) -> list[Example]:
    """A sentence that two parts have is taken from the first, so that no tree is doubled."""
    pooled: list[Example] = []
    for part in parts:
        texts = {(example.text, example.text2) for example in pooled}
        pooled += [example for example in part if (example.text, example.text2) not in texts]
    return pooled


def _stratum(example: Example, objective: str) -> str:
    return example.label if objective == "classes" else ""


def _ranked_classes(
    examples: Iterable[Example], salt: str, objective: str
) -> list[list[tuple[bytes, Example]]]:
    classes = collections.defaultdict(list)
    for example in examples:
        rank = text_digest(salt, example.text + (example.text2 or ""))
        classes[_stratum(example, objective)].append((rank, example))
    return [sorted(members) for members in classes.values()]


def _unambiguous(examples: Sequence[Example]) -> list[Example]:
    """Each sentence once, leaving out any that has two labels."""
    distinct = dict.fromkeys(examples)
    labels_of = collections.Counter(example.text for example in distinct)
    return [example for example in distinct if labels_of[example.text] == 1]
