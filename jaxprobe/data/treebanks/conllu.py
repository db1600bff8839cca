"""Sentences with Universal Dependencies annotation, and reading them from CoNLL-U."""

import bisect
import itertools
import operator
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxprobe.data.io.text import fault_at, read_blocks, read_lines
from jaxprobe.errors import JaxprobeError

ROOT = -1


class Tree(NamedTuple):
    """One entry per word in each column. Without one tree, `heads` and `deprels` are empty."""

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
        words, gaps = list(self.forms), [" "] * len(self.forms)
        for word in self.unspaced:
            gaps[word] = ""
        for first, last, form in self.contractions:
            words[first:last] = gaps[first:last] = [""] * (last - first)
            words[last] = form
        return "".join(map(operator.add, words, gaps)).rstrip(" ")

    @property
    def spans(self) -> list[tuple[int, int]]:
        """Each word's characters in `written`. Words that do not spell their token share it."""
        spans: list[tuple[int, int]] = []
        start, unspaced = 0, set(self.unspaced)
        for first, last, form in self.tokens():
            words = self.forms[first : last + 1]
            spelled = "".join(words) if first < last else ""
            if len(spelled) == len(form) and spelled.lower() == form.lower():
                spans += itertools.pairwise(itertools.accumulate(map(len, words), initial=start))
            else:
                spans += [(start, start + len(form))] * len(words)
            start += len(form) if last in unspaced else len(form) + 1
        return spans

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
        if not rest or rest == self.written:
            return self
        for _, last, form in self.tokens():
            if not rest.startswith(form):
                return self
            rest = rest[len(form) :]
            if rest[:1] not in ("", " "):
                unspaced.append(last)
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


MAX_SENTENCE_LINES = 20_000
_COLUMNS = 10
_NOT_A_WORD = re.compile(r"[0-9]{1,9}[-.][0-9]{1,9}")  # a multiword token or an empty node
_NUMBER = re.compile(r"[0-9]{1,9}")
_TEXT_COMMENT = re.compile(r"# *text *=(.*)")
_ABOVE_WORD_ONE = re.compile(r"\s*(#|1-|0\.|$)")
_BLANK, _NOT_A_NUMBER = -1, -2

# The number of its line or record, and its text.
Line = tuple[int, str]
Fault = Callable[[int, str], JaxprobeError]


def is_word_line(line: str) -> bool:
    return bool(re.match(r"[0-9]+([-.][0-9]+)?\t([^\t]*\t){4}", line))


def read_conllu(path: Path, skipped: Counter[str], *, to_hold: bool = False) -> Iterator[Tree]:
    """With `to_hold`, the file has the limits of one that is held in memory."""

    def fault(number: int, cause: str) -> JaxprobeError:
        return fault_at(path, number, cause)

    if not to_hold:
        return trees_of(path, read_lines(path), fault, skipped)
    blocks = (enumerate(lines, first) for first, lines in read_blocks(path))
    return trees_of(path, itertools.chain.from_iterable(blocks), fault, skipped)


def trees_of(
    path: Path, lines: Iterable[Line], fault: Fault, skipped: Counter[str]
) -> Iterator[Tree]:
    """Checks each sentence, and counts in `skipped` what it cannot use."""
    found = False
    first_without_forms = None
    for batch in _whole_sentences(iter(lines), fault):
        for number, tree in _parse(batch, fault):
            if tree.forms.count("_") == len(tree.forms):
                skipped["without_word_forms"] += 1
                first_without_forms = first_without_forms or number
                continue
            if not tree.heads:
                skipped["without_one_tree"] += 1
            found = True
            yield tree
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


def _whole_sentences(lines: Iterator[Line], fault: Fault) -> Iterator[list[Line]]:
    """Word 1 starts a sentence, so files joined without a blank line are read too."""
    batch: list[Line] = []
    while more := list(itertools.islice(lines, MAX_SENTENCE_LINES + 1 - len(batch))):
        batch += more
        if len(batch) <= MAX_SENTENCE_LINES:
            break
        end = next((at for at in range(len(batch))[::-1] if batch[at][1].lstrip()[:2] == "1\t"), 0)
        while end and _ABOVE_WORD_ONE.match(batch[end - 1][1]):
            end -= 1
        yield batch[: end or None]  # any other fault is the better explanation
        if not end:
            raise fault(batch[0][0], f"this sentence has over {MAX_SENTENCE_LINES:,} lines.")
        batch = batch[end:]
    yield batch


def _parse(batch: Sequence[Line], fault: Fault) -> Iterator[tuple[int, Tree]]:
    """Checks whole columns at a time, and gives each sentence with the number of its line."""
    import pyarrow as pa
    import pyarrow.compute as pc

    lines = [line.strip() for _, line in batch]
    is_row = np.array([line[:1] not in "#" for line in lines], bool)
    places = np.flatnonzero(is_row)
    rows = pc.split_pattern(pa.array(lines, pa.large_string()).filter(is_row), "\t")

    def column(place: int, read: Callable[[str], Any] = str, dtype: type = object) -> np.ndarray:
        """Each distinct cell is read once."""
        cells = pc.list_element(rows, place).dictionary_encode()
        values: np.ndarray = np.fromiter(map(read, cells.dictionary.to_pylist()), dtype)
        return values[cells.indices.to_numpy()]

    def refuse(is_wrong: np.ndarray, among: np.ndarray, cause: Callable[[int], str]) -> None:
        if is_wrong.any():
            raise fault(batch[among[first := int(is_wrong.argmax())]][0], cause(first))

    widths = pc.list_value_length(rows).to_numpy()
    refuse(
        widths != _COLUMNS,
        places,
        lambda at: f"CoNLL-U has 10 tab-separated columns, and this has {widths[at]}.",
    )
    is_word = column(0, lambda id_: not _NOT_A_WORD.fullmatch(id_), bool)
    if not is_word.any():
        return
    ids, all_forms, words = column(0), column(1, _plain), places[is_word]
    numbers, heads = (column(place, _number, int)[is_word] for place in (0, 6))
    starts = np.union1d([0], np.flatnonzero(numbers == 1))
    lengths = np.diff(starts, append=len(words))
    first, length = np.repeat(starts, lengths), np.repeat(lengths, lengths)
    expected = np.arange(len(words)) - first + 1
    refuse(
        numbers != expected,
        words,
        lambda at: f"expected word {expected[at]}, but the ID is {ids[is_word][at]!r}.",
    )
    refuse(all_forms[is_word] == "", words, lambda _: "the word form is empty.")
    is_parsed = np.repeat(np.logical_or.reduceat(heads != _BLANK, starts), lengths)
    refuse(
        is_parsed & ((heads < 0) | (heads > length)),
        words,
        lambda at: (
            f"the head {column(6)[is_word][at]!r} is not one of the {length[at]} words, or 0."
        ),
    )
    # One more place stands above every root. Each step doubles how far up a word has gone.
    above = np.append(np.where(heads > 0, first + heads - 1, len(words)), len(words))
    for _ in range(int(lengths.max()).bit_length()):
        above = above[above]
    refuse(
        above < len(words), words, lambda _: "the tree is cyclic: this word never reaches a root."
    )

    comments = ((at, _TEXT_COMMENT.match(lines[at])) for at in np.flatnonzero(~is_row).tolist())
    openings = words[starts].tolist()
    texts = {bisect.bisect(openings, at): match[1] for at, match in comments if match}
    is_unspaced = column(9, lambda misc: "SpaceAfter=No" in misc, bool)
    tokens = np.flatnonzero(is_unspaced | ~is_word)
    about = (
        own[tokens].tolist() for own in (is_word.cumsum() - is_word, ids, all_forms, is_unspaced)
    )
    spellings = _spellings(zip(*about, strict=True), [*starts.tolist(), len(words)])
    forms, upos, feats, deprels = (
        tuple(own[is_word].tolist()) for own in (all_forms, *map(column, (3, 5, 7)))
    )
    root_counts, from_zero = np.add.reduceat(heads == 0, starts), tuple((heads - 1).tolist())
    for sentence, bounds in enumerate(itertools.pairwise([*starts.tolist(), len(words)])):
        own = slice(*bounds)
        syntax = (from_zero[own], deprels[own]) if root_counts[sentence] == 1 else ((), ())
        tree = Tree(forms[own], upos[own], feats[own], *syntax, *spellings.get(sentence, ((), ())))
        yield batch[openings[sentence]][0], tree.spaced_as(texts.get(sentence, ""))


def _number(cell: str) -> int:
    if cell == "_":
        return _BLANK
    return int(cell) if _NUMBER.fullmatch(cell) else _NOT_A_NUMBER


def _spellings(tokens: Iterable[tuple[int, str, str, bool]], starts: list[int]) -> dict[int, Any]:
    """By sentence, `unspaced` and `contractions`. Each token comes with its first word's place."""
    spellings: dict[int, Any] = {}
    covered = -1
    for word, id_, form, is_unspaced in tokens:
        if "." in id_ or not covered < word < starts[-1]:
            continue
        start = starts[sentence := bisect.bisect(starts, word) - 1]
        low, _, high = id_.partition("-")
        first, last, length = int(low) - 1, int(high or low) - 1, starts[sentence + 1] - start
        if word - start == first <= last < length and form:
            covered = start + last
            unspaced, contractions = spellings.get(sentence, ((), ()))
            if first < last:
                contractions += ((first, last, form),)
            if is_unspaced and last + 1 < length:
                unspaced += (last,)
            spellings[sentence] = unspaced, contractions
    return spellings
