"""From a corpus and labels to the languages, values and sentences of a run."""

import collections
import dataclasses
from collections.abc import Callable
from typing import Any

from jaxprobe.analyses.held_out.tasks.atlas import Atlas, Language
from jaxprobe.analyses.held_out.tasks.creoles import place_creoles
from jaxprobe.analyses.held_out.tasks.sentences import HalvedSample, draw_halves
from jaxprobe.analyses.held_out.tasks.settings import HeldOutSettings
from jaxprobe.data.corpora.corpus import Corpus
from jaxprobe.data.labels.features import Labels
from jaxprobe.data.labels.matching import Match, Matching
from jaxprobe.data.languages import base_language, main_script
from jaxprobe.errors import JaxprobeError
from jaxprobe.system.hashing import digest
from jaxprobe.tasks.sources.base import LANGUAGE_NOTES, MOST_NAMED, listed
from jaxprobe.tasks.sources.labelling import values_by_language


@dataclasses.dataclass(frozen=True, eq=False)
class Survey:
    atlas: Atlas
    sample: HalvedSample
    # By feature, then by language code.
    values: dict[str, dict[str, str]]
    feature_names: dict[str, str]
    matches: dict[str, Match]
    # The corpus's other languages, each with the reason.
    left_out: dict[str, str]
    # The languages that each doubt is about.
    doubts: dict[str, list[str]]

    def notes(self) -> dict[str, list[str]]:
        """The doubts, after the languages that were left out for each reason."""
        by_reason = collections.defaultdict(list)
        for code, reason in self.left_out.items():
            by_reason[f"Left out: {reason}"].append(code)
        return {**by_reason, **self.doubts}

    def notices(self) -> list[str]:
        """A line for all that are left out, and one for each doubt."""
        lines = {"Languages left out": _with_reasons(self.left_out)} | self.doubts
        return [
            f"{note}: {listed(codes)}."
            + (f" See {LANGUAGE_NOTES}." if len(codes) > MOST_NAMED else "")
            for note, codes in lines.items()
            if codes
        ]

    def description(self) -> dict[str, Any]:
        """For run.json."""
        languages = {
            language.code: {
                "entry": self.matches[language.code].variety.id,
                "name": self.matches[language.code].variety.name,
                "matched_by": self.matches[language.code].rule,
                "lineage": list(language.lineage),
                "genus": language.genus,
                "script": language.script,
                "location": language.location and list(language.location),
                "sampled": self.sample.count(language.code),
                "fingerprint": self.sample.fingerprint(language.code),
            }
            for language in self.atlas.languages
        }
        features = {feature: digest(values) for feature, values in self.values.items()}
        entries = (match.variety for match in self.matches.values())
        return {
            "languages": languages,
            "unmatched": self.left_out,
            "features": features,
            "family_names": {
                entry.lineage[0]: entry.family_name for entry in entries if entry.family_name
            },
        }


def make_survey(
    corpus: Corpus,
    labels: Labels,
    matching: Matching,
    settings: HeldOutSettings,
    sentences: int,
    seed: int,
) -> Survey:
    matches, left_out = matching.matched, dict(matching.unmatched)
    sample = draw_halves(corpus, list(matches), sentences, seed)
    short = [code for code in matches if not sample.has_both_halves(code)]
    left_out |= dict.fromkeys(short, "too few sentences")
    matches = {code: match for code, match in matches.items() if code not in short}
    if (count := len(set(map(base_language, matches)))) < settings.min_languages:
        reasons = listed(_with_reasons(left_out))
        raise JaxprobeError(
            f"Only {count} languages have both sentences and labels, and held_out.min_languages "
            f"is {settings.min_languages}."
            + (f" Languages left out: {reasons}." if reasons else "")
        )
    creoles = place_creoles(matches, labels.varieties.values())
    matches |= creoles
    sample = sample.only(matches)
    texts = collections.defaultdict(list)
    for sentence in sample.sentences:
        texts[sentence.language].append(sentence.text)
    atlas = Atlas(
        [
            Language(code, entry.lineage, entry.genus, main_script(texts[code]), entry.location)
            for code, (entry, _) in matches.items()
        ]
    )

    doubts: dict[str, Callable[[Language], bool]] = {
        f"Fewer than {sentences:,} sentences": lambda language: (
            sample.count(language.code) < sentences
        ),
        "A creole, placed with the language that gave most of its words": lambda language: (
            language.code in creoles
        ),
        "In no family, so it counts as one": lambda language: not language.lineage,
        "No location is known, so area is not controlled for": lambda language: (
            not language.location
        ),
    }
    doubted = {
        doubt: [language.code for language in atlas.languages if applies(language)]
        for doubt, applies in doubts.items()
    }
    return Survey(
        atlas,
        sample,
        values_by_language(labels, matches),
        labels.feature_names,
        matches,
        left_out,
        doubted,
    )


def _with_reasons(left_out: dict[str, str]) -> list[str]:
    return [f"{code} ({reason})" for code, reason in left_out.items()]
