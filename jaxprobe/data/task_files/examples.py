"""One sentence or word task in one language, as its files have it."""

import collections
import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from jaxprobe.data.languages import base_language
from jaxprobe.data.sameness import same_content
from jaxprobe.data.sameness import same_text as same_text

# From surface to syntax to semantics, as the paper orders them.
TASK_FILES = {
    "SentLen": "sentence_length",
    "WC": "word_content",
    "TreeDepth": "tree_depth",
    "BiShift": "bigram_shift",
    "SubjNum": "subj_number",
    "ObjNum": "obj_number",
    "CoordInv": "coordination_inversion",
    "SOMO": "odd_man_out",
    "Tense": "past_present",
}
# SentEval has one more. It needs constituency trees, so it can be read but not built.
_NAMES = {file: name for name, file in TASK_FILES.items()} | {"top_constituents": "TopConst"}


def task_name(spelling: str) -> str:
    """`BiShift` for `bigram_shift` or `bishift`. A user's own task keeps its name."""
    by_lower_case = {name.lower(): name for name in _NAMES.values()}
    return (_NAMES | by_lower_case).get(spelling.lower(), spelling)


def task_order(name: str) -> tuple[int, str]:
    """A sort key: the paper's tasks first, in its order."""
    return (list(TASK_FILES).index(name) if name in TASK_FILES else len(TASK_FILES), name)


SPLITS = ("train", "validation", "test")
# The paper's name for the column of SentEval's own English files, after Conneau et al.
SENTEVAL_LANGUAGE = "co"
UNKNOWN_LANGUAGE = "und"
# A score from fewer test sentences is marked as too small.
ENOUGH_TEST_SENTENCES = 100
# Where each word has a label, the work on a sentence grows with the square of its length.
MAX_WORDS_IN_A_SENTENCE = 5_000


# The first and one past the last character.
Span = tuple[int, int]


class Example(NamedTuple):
    text: str
    label: str
    # The word that is labelled, if it is not the whole sentence.
    span: Span | None = None
    # A second word, where the label is a relation between the two. It is in any `text2`.
    head: Span | None = None
    # Examples of one group stay in one split.
    group: str = ""
    # As in a `Sentence`.
    text2: str | None = None
    messages: tuple[tuple[str, str], ...] = ()

    @property
    def content(self) -> str:
        """Equal for examples whose sentence or pair a reader would call the same."""
        return same_content(self.text, self.text2)


def word_examples(words: Sequence[str], labels: Sequence[str], group: str = "") -> list[Example]:
    """Each word with its label, in the sentence that has a space between each two."""
    pairs = [
        (word.strip(), label) for word, label in zip(words, labels, strict=True) if word.strip()
    ]
    text, start, examples = " ".join(word for word, _ in pairs), 0, []
    for word, label in pairs:
        examples.append(Example(text, label.strip(), (start, start + len(word)), None, group))
        start += len(word) + 1
    return examples


@dataclasses.dataclass
class TaskData:
    """A split that the files lack is empty."""

    splits: dict[str, list[Example]] = dataclasses.field(
        default_factory=lambda: {split: [] for split in SPLITS}
    )
    # The rows of a table that has no split column.
    unsplit: list[Example] = dataclasses.field(default_factory=list)
    skipped: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    # Sentences for the user, about how the files were read.
    notices: list[str] = dataclasses.field(default_factory=list, compare=False)
    # False for X-PROBE's format, some of whose published test files cannot be used as such.
    keeps_test: bool = dataclasses.field(default=False, compare=False)
    # A treebank with all three splits lists only one word of each sentence, to be split and drawn
    # by. `with_all_words` then gives the drawn sentences whole, and `unlisted` counts the rest.
    with_all_words: Callable[[list[Example]], list[Example]] = dataclasses.field(
        default=list, compare=False
    )
    unlisted: int = dataclasses.field(default=0, compare=False)

    @property
    def parts(self) -> list[list[Example]]:
        return [self.unsplit, *self.splits.values()]

    def add(self, split: str | None, text: str, label: str, span: Span | None = None) -> None:
        self.append(split, Example(text, label.strip(), span))

    def append(self, split: str | None, example: Example) -> None:
        if not example.text.strip() or (example.text2 is not None and not example.text2.strip()):
            self.skipped["empty"] += 1
        elif not example.label:
            self.skipped["unlabelled"] += 1
        else:
            (self.splits[split] if split else self.unsplit).append(example)


class FoundTask(NamedTuple):
    name: str
    # As in the results: a language code, `co` or `und`.
    language: str
    path: Path
    read: Callable[[], TaskData]
    # The data set that its rows belong to, where a table names several.
    domain: str = ""

    @property
    def text_language(self) -> str:
        """The language that an encoder is told."""
        code = base_language(self.language)
        return {SENTEVAL_LANGUAGE: "en", UNKNOWN_LANGUAGE: ""}.get(code, code)
