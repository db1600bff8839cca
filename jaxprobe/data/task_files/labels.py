"""Settling a task's labels: gaps, spellings, and the numbers and dates to predict."""

import calendar
import collections
import contextlib
import datetime
import math
import re
import unicodedata
from collections.abc import Collection, Mapping, Sequence

from jaxprobe.data.io import values
from jaxprobe.data.task_files.examples import Example, TaskData
from jaxprobe.errors import JaxprobeError

MAX_CLASSES = 10_000
_MOST_CLASSES_OF_FRACTIONS = 10
_MOST_CLASSES_OF_INTEGERS = 50
_MOST_CLASSES_WITH_SLIPS = 30
_HIDDEN_LABEL = "-1"
_SPREADSHEET_GAP = re.compile(r"#.+|<NA>")
_GAP_MARKS = {"?", "-", "–", "—", "null"}
# For each decimal mark, a number with any marks between its thousands.
_NUMBERS = {
    mark: re.compile(
        rf"[-+]?(?:[1-9]\d{{0,2}}(?:[{others}]\d{{2,3}})*[{others}]\d{{3}}|\d*)"
        rf"(?:[{mark}]\d*)?(?:[eE][-+]?\d+)?"
    )
    for mark, others in ((".", ", '’"), (",", ". '’"))
}
_DATES = {
    "%Y-%m": "any",
    "%Y/%m/%d": "any",
    "%d.%m.%Y": "any",
    "%d %B %Y": "any",
    "%d %b %Y": "any",
    "%B %d, %Y": "any",
    "%b %d, %Y": "any",
    "%d/%m/%Y": "day first",
    "%m/%d/%Y": "month first",
}


def tidy_labels(
    tasks: Sequence[TaskData], where: str, objective: str, missing: Collection[str] | None
) -> None:
    """Of a table, in all a task's languages at once, so that classes keep matching by name."""
    for data in tasks:
        drop_hidden_test(data, where)
    counts = _counts(tasks)
    if objective == "classes" and len(counts) > 2 * MAX_CLASSES:
        suit_objective(tasks, where, objective)  # which refuses them, before the slower steps
    gaps = _gaps(counts, where, objective) if missing is None else counts.keys() & set(missing)
    known = {label: count for label, count in counts.items() if label not in gaps}
    respelled = {} if objective == "numbers" else _respellings(known, where, missing)
    notices = values.respelling_notice(where, respelled)
    if gaps:
        notices.append(f"{where}: rows with {', '.join(sorted(gaps))} are left out as unlabelled.")
    for data in tasks:
        data.notices += notices
    _relabel(tasks, respelled | dict.fromkeys(gaps, ""))


def drop_labels(tasks: Sequence[TaskData], missing: Collection[str]) -> None:
    _relabel(tasks, dict.fromkeys(missing, ""))


def drop_hidden_test(data: TaskData, where: str) -> None:
    test = data.splits["test"]
    others = (example.label for part in data.parts if part is not test for example in part)
    if (
        test
        and all(values.whole_number(example.label) == _HIDDEN_LABEL for example in test)
        and _HIDDEN_LABEL not in map(values.whole_number, set(others))
    ):
        data.skipped["unlabelled"] += len(test)
        data.notices.append(
            f"{where}: every test label is -1, which marks hidden labels, so its {len(test):,} "
            "test rows are left out."
        )
        test.clear()


def suit_objective(
    tasks: Sequence[TaskData], where: str, objective: str, may_have_commas: bool = False
) -> None:
    """Refuses labels that do not suit it. Numbers get a spelling that `float` reads.

    With `may_have_commas`, something else in the file suggests that decimals follow a comma.
    """
    counts = _counts(tasks)
    if objective == "numbers":
        _relabel(tasks, _numbers(counts, where, may_have_commas))
    elif objective == "classes" and are_measurements(counts):
        raise JaxprobeError(
            f"{where} has {len(counts):,} different numbers or dates as labels, such as "
            f"{', '.join(list(counts)[:3])}. To predict them, use --set objective=numbers. "
            "If they are classes, give them names."
        )
    elif objective == "classes" and len(counts) > MAX_CLASSES:
        raise JaxprobeError(
            f"{where} has {len(counts):,} classes, past the limit of {MAX_CLASSES:,}. Check that "
            "columns.label names the right column, or keep the most frequent classes."
        )


def are_measurements(counts: Mapping[str, int]) -> bool:
    """Whether labels are numbers or dates, too many of them distinct to be classes."""
    some = list(counts)[:MAX_CLASSES]
    numbers = [min(found.values()) for found in map(_readings, some) if found]
    if len(numbers) < max(3, 0.9 * len(some)):
        return False
    seldom_repeat = 2 * len(counts) > sum(counts.values())
    if all(number.is_integer() for number in numbers):
        return seldom_repeat and len(numbers) > _MOST_CLASSES_OF_INTEGERS
    return seldom_repeat or len(numbers) > _MOST_CLASSES_OF_FRACTIONS


def _counts(tasks: Sequence[TaskData]) -> collections.Counter[str]:
    return collections.Counter(row.label for data in tasks for part in data.parts for row in part)


def _relabel(tasks: Sequence[TaskData], changes: Mapping[str, str]) -> None:
    """An empty label leaves its rows out."""
    for data in tasks if changes else ():
        for rows in data.parts:
            changed = [
                Example(row.text, changes.get(row.label, row.label), *row[2:]) for row in rows
            ]
            rows[:] = [row for row in changed if row.label]
            data.skipped += collections.Counter(unlabelled=len(changed) - len(rows))


def _gaps(labels: Collection[str], where: str, objective: str) -> set[str]:
    """A spreadsheet's error is a gap, and so is any usual mark of one among numbers."""
    doubtful = values.gaps_among(labels) | _GAP_MARKS.intersection(labels)
    if "+" in labels:
        doubtful.discard("-")
    others = [label for label in labels if label not in doubtful]
    are_numbers = objective == "numbers" or (len(others) > 1 and all(map(_readings, others)))
    gaps = doubtful if are_numbers else set(filter(_SPREADSHEET_GAP.fullmatch, doubtful))
    doubtful = doubtful - gaps
    # Data sets that number their classes from 0 give -1 to a row that has none.
    numbered = {str(number) for number in range(-1, len(others) - 1)}
    if objective != "numbers" and len(others) > 3 and set(others) == numbered:
        doubtful.add(_HIDDEN_LABEL)
    if doubtful and objective != "any":
        leaving, keeping = (",".join(sorted(own)) for own in (doubtful | gaps, gaps))
        raise JaxprobeError(
            f"{where}: {' and '.join(map(repr, sorted(doubtful)))} could be a label, or mean that "
            f"a row has none. To leave such rows out, use --set 'missing_labels={leaving}'. To "
            f"keep them as a class, use --set 'missing_labels={keeping}'."
        )
    return gaps


def _respellings(
    counts: Mapping[str, int], where: str, missing: Collection[str] | None
) -> dict[str, str]:
    """Among few classes, a rare spelling is a slip. Single characters, as `i` and `I`, never are.

    Many classes are likely to be words, whose case matters. An empty `missing` keeps any case.
    """
    has_slips = len(counts) <= _MOST_CLASSES_WITH_SLIPS and (missing is None or bool(missing))
    respelled = {}
    for label, usual in values.respellings(collections.Counter(counts).elements()).items():
        plain, other = (
            unicodedata.normalize("NFC", " ".join(values.whole_number(one).split()))
            for one in (label, usual)
        )
        is_slip = has_slips and len(plain) > 1 and 2 * counts[label] <= counts[usual]
        if plain == other or is_slip:
            respelled[label] = usual
        elif len(plain) > 1 and missing is None:
            raise JaxprobeError(
                f"{where}: {usual!r} and {label!r} could be one class or two. If they are one, "
                "spell them alike. To keep both as they are written, use --set missing_labels="
            )
    return respelled


def _numbers(labels: Collection[str], where: str, may_have_commas: bool) -> dict[str, str]:
    """A label with two readings takes the one that the other labels show."""
    readings = {label: _readings(label) for label in labels}
    shown = {way for found in readings.values() if len(found) == 1 for way in found}
    if not shown.isdisjoint(_DATES.values()):
        # Among dates a number is a year. A spreadsheet's count of days has five digits.
        for label, found in readings.items():
            if abs(min(found.values(), default=0)) > datetime.MAXYEAR:
                raise JaxprobeError(
                    f"{where} has the label {label!r} among dates. Write it as 2020-12-31."
                )
    is_plain = not may_have_commas and not any("," in label for label in labels)
    numbers = {}
    for label, found in readings.items():
        if not found:
            raise JaxprobeError(
                f"{where} has the label {label!r}, which is not a number or a date. Correct it, "
                "name it in missing_labels, or use --set objective=classes."
            )
        choices = set(found.values())
        if len(choices) > 1:
            choices = {found[way] for way in found if way in shown or (is_plain and way == ".")}
        if len(choices) != 1 and "." in found:
            raise JaxprobeError(
                f"{where}: the mark in the label {label!r} could be for thousands or decimals. "
                "Write thousands with no mark, or decimals with other than three digits."
            )
        if len(choices) != 1:
            raise JaxprobeError(
                f"{where}: the date {label!r} could have its day or its month first. Write dates "
                "as 2020-12-31."
            )
        numbers[label] = repr(choices.pop())
    return numbers


def _readings(label: str) -> dict[str, float]:
    """Its value under each way of writing that fits it. A date is a year with its fraction."""
    plain = unicodedata.normalize("NFKC", label).replace("−", "-")
    found = {}
    for mark, pattern in _NUMBERS.items():
        if pattern.fullmatch(plain):
            with contextlib.suppress(ValueError):
                found[mark] = float(re.sub(rf"[^-+\deE{mark}]", "", plain).replace(",", "."))
    if found or not re.search(r"\d{4}", plain):
        return {mark: number for mark, number in found.items() if math.isfinite(number)}
    with contextlib.suppress(ValueError):
        return {"any": _year(datetime.datetime.fromisoformat(plain))}
    for spelling, order in _DATES.items():
        with contextlib.suppress(ValueError):
            found[order] = _year(datetime.datetime.strptime(plain, spelling))
    return found


def _year(moment: datetime.datetime) -> float:
    passed = moment.replace(tzinfo=None) - datetime.datetime(moment.year, 1, 1)
    passed -= moment.utcoffset() or datetime.timedelta()
    return moment.year + passed / datetime.timedelta(365 + calendar.isleap(moment.year))
