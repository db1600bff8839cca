"""Labels as people type them: gaps, several spellings of one value, and numbers."""

import collections
import math
import re
import unicodedata
from collections.abc import Collection, Iterable

MISSING = ("", "?")
_NOT_AVAILABLE = re.compile(r"N/?A|n/a|NaN|nan|NULL|<NA>|#(N/A|VALUE!|DIV/0!|REF!|NAME\?|NUM!)")
_WHOLE_NUMBER = re.compile(r"(-?\d+)[.,]0+")


def gaps_among(values: Collection[str]) -> set[str]:
    """The values that mean "not available".

    NA is a value beside AN, where it is the order noun, adjective, and among two or more codes
    such as EU and AS that are not orders themselves.
    """
    if not (gaps := set(filter(_NOT_AVAILABLE.fullmatch, values))):
        return gaps
    codes = {value for value in values if re.fullmatch("[A-Z]{2}", value)} - gaps
    are_orders = any(code[::-1] in codes for code in codes)
    is_code = (
        len(codes) > 1 and not are_orders and len(codes) == len(set(values) - gaps - {*MISSING})
    )
    return gaps - {"NA"} if "AN" in codes or is_code else gaps


def whole_number(value: str) -> str:
    """`1` for `1.0`, as a spreadsheet or a column with gaps writes it."""
    return match[1] if (match := _WHOLE_NUMBER.fullmatch(value)) else value


def respellings(values: Iterable[str]) -> dict[str, str]:
    """For values that differ from another only in case, width, spaces or `.0`, the usual."""
    counts = collections.Counter(values)
    alike = collections.defaultdict(list)
    for value in sorted(
        counts, key=lambda value: (whole_number(value) != value, -counts[value], value)
    ):
        alike[
            unicodedata.normalize("NFKC", " ".join(whole_number(value).casefold().split()))
        ].append(value)
    return {value: usual for usual, *others in alike.values() for value in others}


def respelling_notice(where: str, respelled: dict[str, str]) -> list[str]:
    pairs = ", ".join(f"{value!r} as {usual!r}" for value, usual in list(respelled.items())[:5])
    more = f" and {len(respelled) - 5} more" if len(respelled) > 5 else ""
    return [f"{where}: read {pairs}{more}. Rename any that is meant to differ."] if pairs else []


def lookalikes(values: Iterable[str]) -> list[str]:
    """Those that differ from another only in case, width or a closing stop, as typing slips do."""
    alike = collections.defaultdict(list)
    for value in sorted(set(values)):
        alike[unicodedata.normalize("NFKC", value).casefold().rstrip(".") or value].append(value)
    return [value for group in alike.values() if len(group) > 1 for value in group]


def as_number(value: str) -> str | None:
    """A spelling that `float` reads, also for `0,37` and `−2`; None if it is no finite number."""
    plain = unicodedata.normalize("NFKC", value).replace("−", "-").replace(",", ".")
    try:
        return plain if math.isfinite(float(plain)) and "_" not in plain else None
    except ValueError:
        return None
