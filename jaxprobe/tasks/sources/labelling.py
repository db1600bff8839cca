"""From `--labels` to the values of a run's languages."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

from jaxprobe.data.labels.features import (
    DATASETS,
    Labels,
    download_cldf,
    read_cldf,
    read_label_table,
)
from jaxprobe.data.labels.glottolog import GLOTTOLOG_URL, Glottolog, load_glottolog
from jaxprobe.data.labels.matching import Match, Matching, match_languages, needs_glottolog
from jaxprobe.data.languages import base_language, varieties_of, variety_code
from jaxprobe.errors import JaxprobeError, unknown


def load_labels(source: str, downloads: Path, missing: Collection[str] | None = None) -> Labels:
    """`source` is a CLDF folder, a table, or the name of a dataset to download."""
    path = Path(source).expanduser()
    if source in DATASETS and not path.exists():
        path = download_cldf(source, downloads)
    return read_cldf(path) if path.is_dir() else read_label_table(path, missing)


def language_codes(spellings: Iterable[str]) -> list[str]:
    """With any script or region, for `read_corpus` to narrow a corpus by."""
    codes = {spelling: variety_code(spelling) for spelling in spellings}
    for spelling, code in codes.items():
        if code is None:
            raise JaxprobeError(f"{spelling!r} is not a language code, name or Glottocode.")
    return list(dict.fromkeys(filter(None, codes.values())))


def select_features(labels: Labels, features: Sequence[str] | None) -> list[str]:
    """In the order of the labels. Case does not matter."""
    known = {feature.lower() for feature in labels.values}
    for feature in features or ():
        if feature.lower() not in known:
            raise unknown("task", feature, labels.values)
    wanted = {feature.lower() for feature in features or known}
    return [feature for feature in labels.values if feature.lower() in wanted]


def match(
    languages: Collection[str],
    labels: Labels,
    assignments: Iterable[str],
    glottolog_source: str | None,
    downloads: Path,
) -> Matching:
    """An assignment `LANGUAGE=ID` overrides the rules, and `LANGUAGE=` leaves a language out.

    The varieties of a language share its entry, unless an assignment gives one its own.
    """
    overrides: dict[str, str] = {}
    for assignment in assignments:
        spelling, id_ = (part.strip() for part in assignment.split("="))
        if not (codes := varieties_of(language_codes([spelling])[0], languages)):
            raise unknown("language in matches", spelling, languages)
        if any(overrides.setdefault(code, id_) != id_ for code in codes):
            raise JaxprobeError(f"matches gives {spelling} two entries.")
    excluded = {code: "by matches" for code, id_ in overrides.items() if not id_}
    # Varieties with the same language and assignment are matched once, under one name.
    names: dict[tuple[str, str], str] = {}
    name_of = {}
    for code in sorted(set(languages) - excluded.keys()):
        name = code if code in overrides else base_language(code)
        name_of[code] = names.setdefault((base_language(code), overrides.get(code, "")), name)
    wanted = sorted(set(names.values()))
    glottolog = Glottolog()
    if glottolog_source or needs_glottolog(wanted, labels):
        glottolog = load_glottolog(glottolog_source or GLOTTOLOG_URL, downloads / "glottolog")
    assigned = {name: id_ for (_, id_), name in names.items() if id_}
    matched, unmatched = match_languages(wanted, labels, glottolog, assigned)
    return Matching(
        {code: matched[name] for code, name in name_of.items() if name in matched},
        {code: unmatched[name] for code, name in name_of.items() if name in unmatched} | excluded,
    )


def values_by_language(labels: Labels, matches: Mapping[str, Match]) -> dict[str, dict[str, str]]:
    """By feature, then by language code."""
    return {
        feature: {
            code: given[entry.id] for code, (entry, _) in matches.items() if entry.id in given
        }
        for feature, given in labels.values.items()
    }
