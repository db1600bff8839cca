"""Sentences with Universal Dependencies annotation, and reading them from CoNLL-U."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from jaxprobe.data.io.text import fault_at, read_lines
from jaxprobe.errors import JaxprobeError

ROOT = -1


class Tree(NamedTuple):
    """One entry per word in each column. A sentence that was not parsed has only `forms`."""

    forms: tuple[str, ...]
    upos: tuple[str, ...] = ()
    feats: tuple[str, ...] = ()
    heads: tuple[int, ...] = ()  # positions from 0, or ROOT
    deprels: tuple[str, ...] = ()
    # The words that no space follows, other than the last.
    unspaced: tuple[int, ...] = ()
    # The first word, the last word and the written form of each token such as German `im`.
    contractions: tuple[tuple[int, int, str], ...] = ()

    @property
    def text(self) -> str:
        """The words with a space between each two, whether or not they are written so."""
        return " ".join(self.forms)

    @property
    def written(self) -> str:
        return self.as_written()[0] if self.unspaced or self.contractions else self.text

    def as_written(self) -> tuple[str, list[tuple[int, int]]]:
        """The sentence, and each word's characters. A contraction's words share all of its."""
        text, spans = "", []
        for first, last, form in self.tokens():
            spans += [(len(text), len(text) + len(form))] * (last + 1 - first)
            text += form if last in self.unspaced else f"{form} "
        return text.rstrip(" "), spans

    def tokens(self) -> Iterator[tuple[int, int, str]]:
        by_first = {token[0]: token for token in self.contractions}
        word = 0
        while word < len(self.forms):
            yield (token := by_first.get(word) or (word, word, self.forms[word]))
            word = token[1] + 1

    def is_contracted(self, word: int) -> bool:
        return any(first <= word <= last for first, last, _ in self.contractions)

    def spaced_as(self, text: str) -> "Tree":
        """With the spacing of `text`, if that is these tokens and nothing else."""
        rest, unspaced = _plain(text), []
        for _, last, form in self.tokens():
            if not rest.startswith(form):
                return self
            rest = rest[len(form) :]
            unspaced += [last] * (rest[:1] not in ("", " "))
            rest = rest.lstrip(" ")
        return self if rest else self._replace(unspaced=tuple(unspaced))

    @property
    def root(self) -> int:
        return self.heads.index(ROOT)

    def children(self, head: int, deprel: str, *, subtypes: bool = False) -> list[int]:
        return [
            word
            for word, found in enumerate(self.deprels)
            if self.heads[word] == head
            and (found == deprel or (subtypes and found.startswith(f"{deprel}:")))
        ]

    def feature(self, word: int, name: str) -> str | None:
        """The value as written, so `Plur,Sing` where there are several."""
        for entry in self.feats[word].split("|"):
            key, _, value = entry.partition("=")
            if key == name:
                return value
        return None

    def depths(self) -> list[int]:
        """The words on the path from the root to each word, or 0 if it never reaches one."""
        children: dict[int, list[int]] = {}
        for word, head in enumerate(self.heads):
            children.setdefault(head, []).append(word)
        depths = [0] * len(self.heads)
        level, depth = children.get(ROOT, []), 1
        while level:
            for word in level:
                depths[word] = depth
            level = [child for word in level for child in children.get(word, ())]
            depth += 1
        return depths


_COLUMNS = 10
_NOT_A_WORD = re.compile(r"[0-9]+[-.][0-9]+")  # a multiword token or an empty node
_NUMBER = re.compile(r"[0-9]{1,9}")

_TEXT_COMMENT = re.compile(r"# *text *=(.*)")

# A word's ID, FORM, UPOS, FEATS, HEAD, DEPREL and MISC, after the number of its line or record.
Word = tuple[int, str, str, str, str, str, str, str]
# The text as it is written, where that is given, and the rows.
Rows = tuple[str, Sequence[Word]]
Fault = Callable[[int, str], JaxprobeError]


def is_word_line(line: str) -> bool:
    return bool(re.match(r"[0-9]+([-.][0-9]+)?\t([^\t]*\t){4}", line))


def read_conllu(path: Path, skipped: Counter[str]) -> Iterator[Tree]:
    def fault(number: int, cause: str) -> JaxprobeError:
        return fault_at(path, number, cause)

    return trees_of(path, sentences_in(read_lines(path), fault), fault, skipped)


def sentences_in(lines: Iterable[tuple[int, str]], fault: Fault) -> Iterator[Rows]:
    """Word 1 starts a sentence, so files joined without a blank line are read too."""
    words: list[Word] = []
    text = next_text = ""
    for number, line in lines:
        if not (line := line.strip()) or line.startswith("#"):
            next_text = match[1] if (match := _TEXT_COMMENT.match(line)) else next_text
            continue
        fields = line.split("\t")
        if len(fields) != _COLUMNS:
            raise fault(
                number, f"CoNLL-U has 10 tab-separated columns, and this has {len(fields)}."
            )
        id_, form, _, upos, _, feats, head, deprel, _, misc = fields
        if id_ == "1":
            # A contraction's row comes before its first word.
            opening = [words.pop()] if words and words[-1][1].startswith("1-") else []
            yield text, words
            words, text, next_text = opening, next_text, ""
        words.append((number, id_, form, upos, feats, head, deprel, misc))
    yield text, words


def trees_of(
    path: Path, sentences: Iterable[Rows], fault: Fault, skipped: Counter[str]
) -> Iterator[Tree]:
    """Checks each sentence, and counts in `skipped` what it cannot use."""
    found = False
    first_without_forms = None
    for text, rows in sentences:
        words = [word for word in rows if not _NOT_A_WORD.fullmatch(word[1])]
        if not words:
            continue
        tree = _tree(words, fault)
        if set(tree.forms) == {"_"}:
            skipped["without_word_forms"] += 1
            first_without_forms = first_without_forms or words[0][0]
            continue
        if tree.heads.count(ROOT) != 1:
            skipped["without_one_tree"] += 1
            tree = Tree(tree.forms)
        found = True
        yield _with_spelling(tree, rows).spaced_as(text)
    if not found and first_without_forms:
        raise fault(
            first_without_forms,
            "every word form is _. Some treebanks come without their text: add it, or leave "
            "this one out.",
        )
    if not found:
        raise JaxprobeError(f"{path} holds no sentences.")


def _plain(text: str) -> str:
    """Any kind of space becomes a plain one, so that no form can break a line."""
    return unicodedata.normalize("NFC", " ".join(text.split()))


def _with_spelling(tree: Tree, rows: Sequence[Word]) -> Tree:
    unspaced, contractions, covered = [], [], -1
    for _, id_, form, _, _, _, _, misc in rows:
        if "." in id_ or not ("-" in id_ or "SpaceAfter=No" in misc):
            continue
        first, last = (int(id_.split("-")[end]) - 1 for end in (0, -1))
        if covered < first <= last < len(tree.forms) and form.strip():
            covered = last
            contractions += [(first, last, _plain(form))] * (first < last)
            unspaced += [last] * ("SpaceAfter=No" in misc and last + 1 < len(tree.forms))
    return tree._replace(unspaced=tuple(unspaced), contractions=tuple(contractions))


def _tree(words: Sequence[Word], fault: Fault) -> Tree:
    numbers, ids, forms, upos, feats, heads, deprels, _ = zip(*words, strict=True)
    forms = tuple(map(_plain, forms))
    for position, (number, found, form) in enumerate(zip(numbers, ids, forms, strict=True), 1):
        if found != str(position):
            raise fault(number, f"expected word {position}, but the ID is {found!r}.")
        if not form:
            raise fault(number, "the word form is empty.")
    if set(heads) == {"_"}:
        return Tree(forms)
    for number, head in zip(numbers, heads, strict=True):
        if not _NUMBER.fullmatch(head) or int(head) > len(words):
            raise fault(number, f"the head {head!r} is not one of the {len(words)} words, or 0.")
    tree = Tree(forms, upos, feats, tuple(int(head) - 1 for head in heads), deprels)
    if 0 in (depths := tree.depths()):
        raise fault(numbers[depths.index(0)], "the tree is cyclic: this word never reaches a root.")
    return tree
