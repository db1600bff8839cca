"""BiShift and CoordInv: whether two words, or two clauses, have changed places."""

import itertools
import re
import unicodedata
from collections.abc import Iterator
from typing import cast

from jaxprobe.building.matching import (
    BuiltTask,
    Candidate,
    MatchedSet,
    Matcher,
    Request,
    Version,
    balanced_splits,
    deal,
    sets_wanted,
    spread,
    version,
)
from jaxprobe.building.store import Casing, SentenceStore, fold
from jaxprobe.data.treebanks.conllu import ROOT, Tree

_LABELS = ("O", "I")
_QUOTES = re.compile("[\"«»“”„]|``|''")


def bigram_shift(store: SentenceStore, request: Request) -> BuiltTask:
    def candidates() -> Iterator[Candidate]:
        for tree in store.tagged():
            if _QUOTES.search(tree.text) or not (places := _places(tree)):
                continue
            first, forms = request.random.choice(places), list(tree.forms)
            forms[first], forms[first + 1] = forms[first + 1], forms[first]
            if (shifted := tree._replace(forms=tuple(forms)).written) not in store:
                yield Candidate((version("O", tree.written, tree), version("I", shifted, tree)))

    return BuiltTask(_LABELS, balanced_splits(candidates(), _LABELS, request))


def _places(tree: Tree) -> list[int]:
    """The words that may change places with the next, while the spaces stay where they are."""
    movable = [
        tag != "PUNCT" and " " not in form and not tree.is_contracted(word)
        for word, (form, tag) in enumerate(zip(tree.forms, tree.upos, strict=True))
    ]

    def is_evenly_spaced(word: int) -> bool:
        """Or moving a word such as `l'` would leave a trace in the spacing."""
        gaps = range(word - 1, min(word + 2, len(movable) - 1))
        inner = [gap for gap in gaps if "PUNCT" not in tree.upos[gap : gap + 2]]
        return len({gap in tree.unspaced for gap in inner}) == 1

    return [
        word
        for word in range(1, len(movable) - 1)
        if movable[word]
        and movable[word + 1]
        and fold(tree.forms[word]) != fold(tree.forms[word + 1])
        and is_evenly_spaced(word)
    ]


_FIRST_LONGER, _EQUAL, _SECOND_LONGER = 1, 0, -1
# Quotes and brackets, which an inversion could leave facing the wrong way.
_PAIRED_CATEGORIES = {"Ps", "Pe", "Pi", "Pf"}
_PAIRED_MARKS = set('"`¿¡')


def coordination_inversion(store: SentenceStore, request: Request) -> BuiltTask:
    wanted = sets_wanted(_LABELS, request)
    matcher = Matcher(_LABELS, request.random)
    found: dict[int, list[MatchedSet]] = {_FIRST_LONGER: [], _SECOND_LONGER: [], _EQUAL: []}
    for surface, matched in matcher.sets(_candidates(store, request)):
        if len(alike := found[cast(tuple, surface)[0]]) < wanted // 2:
            alike.append(matched)
        if min(map(len, found.values())) >= wanted // 3:
            break
    # Clauses of equal length are rare. They get a third if there are that many, or else all.
    unequal = min(len(found[_FIRST_LONGER]), len(found[_SECOND_LONGER]))
    equal = min(len(found[_EQUAL]), unequal, wanted // 3) // 2 * 2
    unequal = min(unequal, (wanted - equal) // 2)
    kept = [
        (kind, matched)
        for kind, sets in found.items()
        for matched in sets[: equal if kind == _EQUAL else unequal]
    ]
    splits = deal(spread(kept, request.random))
    matcher.require(len(splits["test"]))
    return BuiltTask(_LABELS, splits, {"share_of_equal_clauses": round(equal / len(kept), 3)})


def _candidates(store: SentenceStore, request: Request) -> Iterator[Candidate]:
    casing = Casing(store, request.language)
    for tree in store.parsed():
        if not (bounds := _clause_bounds(tree)):
            continue
        first_end, second_start, second_end = bounds
        first, second = tree.forms[:first_end], tree.forms[second_start:second_end]
        # Every inverted sentence starts with a capital, so every original must.
        if not (first[0][0].isalpha() and second[0][0].isalpha()) or first[0][0].islower():
            continue
        text, spans = tree.written, tree.spans
        cuts = [0, spans[first_end - 1][1], spans[second_start][0], spans[second_end - 1][1], None]
        # A clause cannot be moved if it ends inside a contraction.
        if any(start < word <= last for start, last, _ in tree.contractions for word in bounds):
            continue
        front, joint, back, ending = (text[start:end] for start, end in itertools.pairwise(cuts))
        if (lowered := casing.inside(first[0], tree.upos[0])) != first[0]:
            front = (lowered[0] if front[0] == first[0][0] else front[0].lower()) + front[1:]
        inverted = casing.at_start(back) + joint + front + ending
        if inverted not in store:
            longer = (len(first) > len(second)) - (len(first) < len(second))
            versions = version("O", text, tree), version("I", inverted, tree)
            yield Candidate((_with_order(versions[0], longer), _with_order(versions[1], -longer)))


def _with_order(sentence: Version, longer: int) -> Version:
    return sentence._replace(surface=(longer, sentence.surface))


def _clause_bounds(tree: Tree) -> tuple[int, int, int] | None:
    """Where the first clause ends, and where the second starts and ends."""
    joiners = [word for word, deprel in enumerate(tree.deprels) if deprel.split(":")[0] == "cc"]
    if len(joiners) != 1 or len(conjuncts := tree.children(tree.root, "conj", subtypes=True)) != 1:
        return None
    root, joiner, conjunct = tree.root, joiners[0], conjuncts[0]
    if (
        tree.deprels[joiner] != "cc"
        or tree.heads[joiner] != conjunct
        or not root < joiner < conjunct
    ):
        return None
    if not (_is_clause(tree, root) and _is_clause(tree, conjunct)) or _has_paired_marks(tree.text):
        return None
    is_mark = [deprel == "punct" for deprel in tree.deprels]
    first_end = joiner - is_mark[joiner - 1]
    second_end = 1 + max(word for word, mark in enumerate(is_mark) if not mark)
    # Each clause must be all of its side, or words would be torn from their heads.
    for word, mark in enumerate(is_mark):
        if not mark and _descends_from(tree, word, conjunct) != (word >= joiner):
            return None
    return None if is_mark[first_end - 1] else (first_end, joiner + 1, second_end)


def _is_clause(tree: Tree, head: int) -> bool:
    return tree.upos[head] == "VERB" or bool(tree.children(head, "cop", subtypes=True))


def _has_paired_marks(text: str) -> bool:
    return any(
        mark in _PAIRED_MARKS or unicodedata.category(mark) in _PAIRED_CATEGORIES
        for mark in set(text) - {"’"}  # also an apostrophe
    )


def _descends_from(tree: Tree, word: int, ancestor: int) -> bool:
    while word not in (ancestor, ROOT):
        word = tree.heads[word]
    return word == ancestor
