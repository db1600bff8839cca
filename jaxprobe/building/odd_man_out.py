"""SOMO: whether a noun or verb was replaced by one that fits its neighbours as well."""

import itertools
import math
import random
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator

from jaxprobe.building.matching import BuiltTask, Candidate, Request, disjoint_splits, version
from jaxprobe.building.store import SentenceStore, fold
from jaxprobe.data.treebanks.conllu import Tree

_LABELS = ("O", "C")
_TAGS = ("NOUN", "VERB")
_LOWEST_FREQUENCY, _LOWEST_SCALED_FREQUENCY = 40, 4
_FREQUENCY_RATIO = 10
# A bound, so that the work per sentence does not grow with the vocabulary.
_MOST_TRIES = 64

# A UPOS, and whether the word has a capital. A replacement shares both.
Kind = tuple[str, bool]


def odd_man_out(store: SentenceStore, request: Request) -> BuiltTask:
    lowest = max(_LOWEST_SCALED_FREQUENCY, store.scaled(_LOWEST_FREQUENCY))
    frequency = [lowest, lowest * _FREQUENCY_RATIO]
    replacements = _Replacements(store, *frequency)

    def candidates() -> Iterator[Candidate]:
        for tree in store.tagged():
            if not (edit := replacements.choose(tree, request.random)):
                continue
            word, form = edit
            forms = (*tree.forms[:word], form, *tree.forms[word + 1 :])
            changed = tree._replace(forms=forms).written
            if changed not in store:
                yield Candidate(
                    (version("O", tree.written, tree), version("C", changed, tree)), form
                )

    splits = disjoint_splits(candidates(), _LABELS, request)
    return BuiltTask(_LABELS, splits, {"frequency": frequency})


class _Replacements:
    """Bigrams are counted only around words of bounded frequency, so they follow the vocabulary."""

    def __init__(self, store: SentenceStore, lowest: int, highest: int) -> None:
        tagged: Counter[str] = Counter()
        for (form, _), count in store.tags.items():
            tagged[form] += count
        self._kinds: dict[str, Kind] = {
            form: (tag, form[0].isupper())
            for (form, tag), count in store.tags.items()
            if tag in _TAGS
            and lowest <= store.frequency[form] <= highest
            and 2 * count > tagged[form]  # its usual tag
            and " " not in form
        }
        self._left: dict[str, Counter[str]] = {form: Counter() for form in self._kinds}
        self._right: dict[str, Counter[str]] = {form: Counter() for form in self._kinds}
        for forms in store.all_forms():
            for left, right in itertools.pairwise(forms):
                if right in self._left:
                    self._left[right][sys.intern(left)] += 1
                if left in self._right:
                    self._right[left][sys.intern(right)] += 1
        self._after = self._by_neighbour(self._left)
        self._before = self._by_neighbour(self._right)

    def choose(self, tree: Tree, rng: random.Random) -> tuple[int, str] | None:
        """A random word of those that can be replaced, and a form to replace it with."""
        words = [
            word
            for word in range(1, len(tree.forms) - 1)
            if (kind := self._kinds.get(tree.forms[word]))
            and kind[0] == tree.upos[word]
            and not tree.is_contracted(word)
        ]
        for word in rng.sample(words, len(words)):
            left, old, right = tree.forms[word - 1 : word + 2]
            kind = self._kinds[old]
            options = min(self._after[left, kind], self._before[right, kind], key=len)
            for new in rng.sample(options, min(len(options), _MOST_TRIES)):
                if (
                    _alike(self._left[new][left], self._left[old][left])
                    and _alike(self._right[new][right], self._right[old][right])
                    and fold(new) not in map(fold, tree.forms)
                ):
                    return word, new
        return None

    def _by_neighbour(
        self, neighbours: dict[str, Counter[str]]
    ) -> dict[tuple[str, Kind], list[str]]:
        forms = defaultdict(list)
        for form in sorted(neighbours):
            for neighbour in neighbours[form]:
                forms[neighbour, self._kinds[form]].append(form)
        return forms


def _alike(count: int, reference: int) -> bool:
    return count > 0 and abs(math.log(count / reference)) <= 1
