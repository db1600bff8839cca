"""Each language's sentences, in two halves that share no translation.

A probe trains on one half of the training languages' sentences, and is scored on the other half
of the held-out languages'. Then the halves change places.
"""

import collections
import dataclasses
import functools
from collections.abc import Collection, Container, Hashable, Mapping, Sequence

import numpy as np
from jaxtyping import Bool, Int

from jaxprobe.data.corpora.corpus import Corpus, components, hashes
from jaxprobe.data.sentence import Sentence
from jaxprobe.system.hashing import digest, text_digest

HALVES = (0, 1)


@dataclasses.dataclass(frozen=True, eq=False)
class HalvedSample:
    """A sentence's index is its row in every matrix."""

    sentences: list[Sentence]
    halves: Int[np.ndarray, "sentence"]

    @functools.cached_property
    def _rows(self) -> dict[tuple[str, int], list[int]]:
        rows = collections.defaultdict(list)
        for row, (sentence, half) in enumerate(zip(self.sentences, self.halves, strict=True)):
            rows[sentence.language, int(half)].append(row)
        return dict(rows)

    def rows_of(self, language: str, half: int) -> Int[np.ndarray, "row"]:
        return np.array(self._rows.get((language, half), []), int)

    def rows_by_half(self, languages: Sequence[str]) -> list[list[Int[np.ndarray, "row"]]]:
        return [[self.rows_of(language, half) for language in languages] for half in HALVES]

    def count(self, language: str) -> int:
        return sum(len(self.rows_of(language, half)) for half in HALVES)

    def has_both_halves(self, language: str) -> bool:
        return all((language, half) in self._rows for half in HALVES)

    def without(self, unwanted: Bool[np.ndarray, "sentence"]) -> "HalvedSample":
        kept = np.flatnonzero(~unwanted)
        return HalvedSample([self.sentences[row] for row in kept], self.halves[kept])

    def among(self, sentences: Container[Sentence]) -> "HalvedSample":
        return self.without(np.array([own not in sentences for own in self.sentences]))

    def only(self, languages: Collection[str]) -> "HalvedSample":
        return self.without(np.array([own.language not in languages for own in self.sentences]))

    def fingerprint(self, language: str) -> str:
        return digest(*([self.sentences[r].id for r in self.rows_of(language, h)] for h in HALVES))


def draw_halves(corpus: Corpus, languages: Sequence[str], size: int, seed: int) -> HalvedSample:
    """Up to `size` sentences per language, ranked by a seeded hash as in the paired design.

    Translations are known by their links. Lists and tables may be parallel line by line, so
    sentences at the same position stay together too, which does no harm if they are not.
    Sentences are ranked by position first, so that every language gets the same passages.
    """
    meanings = _linked_meanings(corpus, languages) if corpus.has_links else corpus.positions
    sentences: list[Sentence] = []
    ranks: list[bytes] = []
    rows_by_meaning = collections.defaultdict(list)
    for language in languages:
        texts = corpus.sentences[language]
        keys = [text_digest(str(seed), language, text) for text in texts]
        for index, place in enumerate(corpus.positions.get(language, ())):
            if place:
                keys[index] = text_digest(str(seed), place) + keys[index]
        for rank, index in sorted((key, index) for index, key in enumerate(keys))[:size]:
            rows_by_meaning[meanings[language][index]].append(len(sentences))
            sentences.append(Sentence(texts[index], language))
            ranks.append(rank)

    halves = np.empty(len(sentences), int)
    surplus: collections.Counter[str] = collections.Counter()  # of half 0 over half 1
    # The largest sets of translations go first, so that the small ones can even the halves out.
    for rows in sorted(rows_by_meaning.values(), key=lambda r: (-len(r), min(ranks[i] for i in r))):
        members = [sentences[row].language for row in rows]
        halves[rows] = half = int(sum(surplus[language] for language in members) > 0)
        for language in members:
            surplus[language] += -1 if half else 1
    in_first = {
        sentence.text for sentence, half in zip(sentences, halves, strict=True) if half == 0
    }
    in_both = np.array([sentence.text in in_first for sentence in sentences], bool) & (halves == 1)
    return HalvedSample(sentences, halves).without(in_both)


def _linked_meanings(corpus: Corpus, languages: Sequence[str]) -> Mapping[str, Sequence[Hashable]]:
    """Numbers that join sentences by their links and by their positions alike."""
    groups = [corpus.translation_groups[language] for language in languages]
    nodes = np.concatenate([np.empty(0, np.int64), *groups])
    positions = [place for language in languages for place in corpus.positions.get(language, ())]
    placed = np.flatnonzero(np.fromiter(map(bool, positions), bool))
    numbers = components(nodes[placed], hashes(positions)[placed], nodes)
    parts = np.split(numbers, np.cumsum([len(part) for part in groups], dtype=int))
    return {language: part.tolist() for language, part in zip(languages, parts, strict=False)}
