"""Placing creoles, to which WALS gives no family, beside the languages that gave their words.

Left as a family of its own, Haitian would be tested by a probe that had trained on French.
"""

import dataclasses
from collections.abc import Iterable, Mapping

from jaxprobe.data.labels.features import Variety
from jaxprobe.data.labels.matching import Match
from jaxprobe.data.languages import standard_form

# Where most of each creole's words come from.
_LEXIFIERS = {
    creole: lexifier
    for lexifier, creoles in {
        "ar": "kcn",
        "as": "nag",
        "en": "bi bzj djk hwc jam kri pcm pih pis rop srm srn tcs tpi wes",
        "es": "cbk pap",
        "fr": "acf cks crs gcf gcr ht lou mfe rcf",
        "kg": "ktu",
        "ms": "bew",
        "nl": "brc",
        "pt": "aoa kea mcm pov pre",
    }.items()
    for creole in creoles.split()
}


def place_creoles(matches: Mapping[str, Match], known: Iterable[Variety]) -> dict[str, Match]:
    """The creoles that have no family, with the lineage and genus of their lexifiers."""
    placed = {}
    by_code = {
        standard_form(code): entry for entry in known if entry.lineage for code in entry.iso_codes
    }
    for code, match in matches.items():
        lexifier = by_code.get(_LEXIFIERS.get(standard_form(code), ""))
        if lexifier and not match.variety.lineage:
            entry = dataclasses.replace(
                match.variety, lineage=lexifier.lineage, genus=lexifier.genus
            )
            placed[code] = match._replace(variety=entry)
    return placed
