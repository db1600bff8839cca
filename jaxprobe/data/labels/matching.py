"""Which entry of the labels describes each language of a corpus."""

import collections
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from jaxprobe.data.labels.features import Labels, Variety
from jaxprobe.data.labels.glottolog import Glottolog
from jaxprobe.data.languages import english_name, is_glottocode, macrolanguage, standard_form
from jaxprobe.errors import JaxprobeError

# From the surest to the loosest. A language takes the first that finds any entry.
RULES = ("override", "code", "standard variety", "same language", "macrolanguage")


class Match(NamedTuple):
    variety: Variety
    rule: str


class Matching(NamedTuple):
    matched: dict[str, Match]
    # The reason for each.
    unmatched: dict[str, str]


def needs_glottolog(languages: Sequence[str], labels: Labels) -> bool:
    """Whether the labels lack families, or the kind of code that some language goes by."""
    varieties = labels.varieties.values()
    if not labels.has_families:
        return True
    if any(map(is_glottocode, languages)) and not all(entry.glottocode for entry in varieties):
        return True
    only_glottocode = sum(bool(entry.glottocode) and not entry.iso_codes for entry in varieties)
    # Every large source has a few entries for which no ISO code exists.
    return only_glottocode > len(varieties) / 10 and not all(map(is_glottocode, languages))


def match_languages(
    languages: Sequence[str], labels: Labels, glottolog: Glottolog, overrides: Mapping[str, str]
) -> Matching:
    """No entry goes to two languages: held out, each would be the other's answer key."""
    counts = collections.Counter(id_ for values in labels.values.values() for id_ in values)
    take_family = not labels.has_families
    varieties = {id_: glottolog.complete(labels.varieties[id_], take_family) for id_ in counts}
    index = collections.defaultdict(list)
    for variety in varieties.values():
        for key in set(_keys_of_entry(variety, glottolog)):
            index[key].append(variety)
    for language, id_ in overrides.items():
        if id_ not in varieties:
            raise JaxprobeError(
                f"matches gives {language} the entry {id_!r}, but the labels have no "
                "language with that id and a value."
            )
        index["override", language].append(varieties[id_])

    candidates: dict[str, list[Match]] = {}
    for language in languages:
        keys = [key for key in _keys_of_language(language, glottolog) if key in index]
        name = english_name(glottolog.iso_code(language) or language).lower()
        found = [
            Match(entry, key[0]) for key in keys if key[0] == keys[0][0] for entry in index[key]
        ]
        candidates[language] = sorted(
            found,
            key=lambda m: (m.variety.name.lower() != name, -counts[m.variety.id], m.variety.id),
        )
    return _assign(candidates)


def _keys_of_entry(variety: Variety, glottolog: Glottolog) -> Iterator[tuple[str, str]]:
    for code in variety.iso_codes:
        yield "code", code
        yield "standard variety", standard_form(code)
        if macro := macrolanguage(code):
            yield "macrolanguage", macro
    if variety.glottocode:
        yield "code", variety.glottocode
        yield "same language", glottolog.language(variety.glottocode)


def _keys_of_language(language: str, glottolog: Glottolog) -> list[tuple[str, str]]:
    iso_code, glottocode = glottolog.iso_code(language), glottolog.glottocode(language)
    return [
        ("override", language),
        ("code", iso_code or glottocode),
        ("code", glottocode if glottolog.iso_code(glottocode) == iso_code else ""),
        ("standard variety", iso_code and standard_form(iso_code)),
        ("same language", glottolog.language(glottocode)),
        ("macrolanguage", iso_code),
    ]


def _assign(candidates: Mapping[str, Sequence[Match]]) -> Matching:
    unmatched = {code: "not in the labels" for code, found in candidates.items() if not found}
    matched: dict[str, Match] = {}
    owners: dict[str, str] = {}
    for language in sorted(
        candidates.keys() - unmatched.keys(),
        key=lambda code: (RULES.index(candidates[code][0].rule), code),
    ):
        found = candidates[language]
        if free := [match for match in found if match.variety.id not in owners]:
            matched[language] = free[0]
            owners[free[0].variety.id] = language
        else:
            unmatched[language] = f"its entry went to {owners[found[0].variety.id]}"
    return Matching(dict(sorted(matched.items())), dict(sorted(unmatched.items())))
