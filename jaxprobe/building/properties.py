"""SentLen, TreeDepth, SubjNum, ObjNum and Tense: properties of a sentence as it stands."""

import functools
from collections.abc import Callable, Iterator

from jaxprobe.building.matching import (
    BuiltTask,
    Candidate,
    Request,
    Unsupported,
    Version,
    balanced_splits,
    disjoint_splits,
    ends,
    length_bin,
    version,
)
from jaxprobe.building.store import SentenceStore
from jaxprobe.data.treebanks.conllu import Tree

_LENGTH_BINS = tuple("012345")
_DEPTHS = tuple("34567")


def sentence_length(store: SentenceStore, request: Request) -> BuiltTask:
    def candidates() -> Iterator[Candidate]:
        for tree in store.shuffled():
            text, label = tree.written, length_bin(len(tree.forms))
            if label == length_bin(
                tree.text.count(" ") + 1
            ):  # spaces inside forms can blur the label
                yield Candidate((Version(str(label), text, ends(text)),))

    return BuiltTask(_LENGTH_BINS, balanced_splits(candidates(), _LENGTH_BINS, request))


def tree_depth(store: SentenceStore, request: Request) -> BuiltTask:
    def candidates() -> Iterator[Candidate]:
        for tree in store.parsed():
            if (label := str(max(tree.depths()))) in _DEPTHS:
                # Depth grows with length even inside a bin, so match the exact length.
                yield Candidate((Version(label, tree.written, len(tree.forms)),))

    return BuiltTask(_DEPTHS, balanced_splits(candidates(), _DEPTHS, request))


_FREQUENCY = (100, 50_000)
_LOWEST_UPPER_BOUND = 50


def subject_number(store: SentenceStore, request: Request) -> BuiltTask:
    target = functools.partial(_only_noun, "nsubj")
    return _build(store, request, target, "subject noun", "Number", ("Sing", "Plur"))


def object_number(store: SentenceStore, request: Request) -> BuiltTask:
    target = functools.partial(_only_noun, "obj")
    return _build(store, request, target, "object noun", "Number", ("Sing", "Plur"))


def tense(store: SentenceStore, request: Request) -> BuiltTask:
    return _build(store, request, _finite_root, "finite root", "Tense", ("Past", "Pres"))


def _only_noun(deprel: str, tree: Tree) -> int | None:
    """Pronouns are too few to split by form, and names are nearly all singular."""
    words = tree.children(tree.root, deprel)
    return words[0] if len(words) == 1 and tree.upos[words[0]] == "NOUN" else None


def _finite_root(tree: Tree) -> int | None:
    """A participle's tense is not its clause's: `is made` would be Past."""
    root = tree.root
    if verb_form := tree.feature(root, "VerbForm"):
        return root if verb_form == "Fin" else None
    helped = any(tree.children(root, deprel, subtypes=True) for deprel in ("aux", "cop"))
    return None if helped else root


def _build(
    store: SentenceStore,
    request: Request,
    target: Callable[[Tree], int | None],
    target_name: str,
    feature: str,
    labels: tuple[str, str],
) -> BuiltTask:
    lowest, highest = map(store.scaled, _FREQUENCY)
    highest = max(highest, _LOWEST_UPPER_BOUND)

    def candidates() -> Iterator[Candidate]:
        annotated = False
        for tree in store.parsed():
            if (word := target(tree)) is None or not (label := tree.feature(word, feature)):
                continue
            annotated = True
            if label in labels and lowest <= store.frequency[tree.forms[word]] <= highest:
                yield Candidate((_version(label, tree),), tree.forms[word])
        if not annotated:
            raise Unsupported(f"no {target_name} has the feature {feature}.")

    splits = disjoint_splits(candidates(), labels, request)
    return BuiltTask(labels, splits, {"frequency": [lowest, highest]})


def _version(label: str, tree: Tree) -> Version:
    """Sentences with names in them lean to the past and the singular, so match on capitals too."""
    _, text, surface = version(label, tree.written, tree)
    return Version(label, text, (surface, text[1:] != text[1:].lower()))
