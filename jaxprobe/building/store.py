"""A corpus's distinct sentences, shuffled on disk, and the counts that the tasks need."""

import contextlib
import marshal
import sqlite3
from collections import Counter
from collections.abc import Iterable, Iterator

from jaxprobe.data.sameness import same_text
from jaxprobe.data.treebanks.conllu import Tree
from jaxprobe.errors import JaxprobeError, first_line
from jaxprobe.system.hashing import text_digest

LENGTHS = range(5, 29)
# From this many words on, frequency ranges are the paper's.
_FULL_SIZE_WORDS = 20_000_000


class SentenceStore:
    """Sentences that differ only in case or spacing are one, and the first read is kept."""

    def __init__(self, database: sqlite3.Connection, seed: int) -> None:
        self._database = database
        self._seed = str(seed)
        self.frequency: Counter[str] = Counter()
        self.first_words: Counter[str] = Counter()
        self.tags: Counter[tuple[str, str]] = Counter()  # by form and UPOS
        self.counts = Counter(dict.fromkeys(("sentences", "duplicates", "words", "usable"), 0))
        database.execute(
            "CREATE TABLE sentences (key BLOB UNIQUE, text BLOB UNIQUE, usable INTEGER, tree BLOB)"
        )

    def add(self, tree: Tree) -> None:
        text = tree.text
        # A form may hold spaces, and then the text has more tokens than the tree has words.
        usable = len(tree.forms) in LENGTHS and text.count(" ") + 1 in LENGTHS
        keys = text_digest(self._seed, fold(text)), self._identity(tree.written)
        row = (*keys, usable, marshal.dumps(tuple(tree) if usable else (tree.forms,)))
        if not self._database.execute(
            "INSERT OR IGNORE INTO sentences VALUES (?,?,?,?)", row
        ).rowcount:
            self.counts["duplicates"] += 1
            return
        self.counts["sentences"] += 1
        self.counts["words"] += len(tree.forms)
        self.counts["usable"] += usable
        self.frequency.update(tree.forms)
        self.first_words[tree.forms[0]] += 1
        self.tags.update(zip(tree.forms, tree.upos, strict=False))

    def __contains__(self, text: str) -> bool:
        query = "SELECT 1 FROM sentences WHERE text = ?"
        return self._database.execute(query, (self._identity(text),)).fetchone() is not None

    def shuffled(self) -> Iterator[Tree]:
        """The sentences of usable length, in an order that only the seed and their text decide."""
        for (tree,) in self._database.execute(
            "SELECT tree FROM sentences WHERE usable ORDER BY key"
        ):
            yield Tree(*marshal.loads(tree))

    def parsed(self) -> Iterator[Tree]:
        return (tree for tree in self.shuffled() if tree.heads)

    def tagged(self) -> Iterator[Tree]:
        return (tree for tree in self.shuffled() if tree.heads or set(tree.upos) - {"_"})

    def all_forms(self) -> Iterator[tuple[str, ...]]:
        for (tree,) in self._database.execute("SELECT tree FROM sentences"):
            yield marshal.loads(tree)[0]

    def scaled(self, frequency: int) -> int:
        """One of the paper's frequencies, in proportion to the size of this corpus."""
        return max(1, round(frequency * min(1, self.counts["words"] / _FULL_SIZE_WORDS)))

    def _identity(self, written: str) -> bytes:
        return text_digest(same_text(fold(written)))


def fold(text: str) -> str:
    """One spelling for every casing, with Turkish dotted and dotless i as one letter."""
    return text.replace("İ", "i").replace("ı", "i").casefold()


@contextlib.contextmanager
def store_sentences(trees: Iterable[Tree], seed: int) -> Iterator[SentenceStore]:
    try:
        # SQLite keeps a database with no name in a temporary file, which no crash leaves behind.
        with contextlib.closing(sqlite3.connect("")) as database:
            store = SentenceStore(database, seed)
            for tree in trees:
                store.add(tree)
            yield store
    except sqlite3.OperationalError as error:
        raise JaxprobeError(
            f"Cannot keep the corpus in a temporary file: {first_line(error)}. "
            "Set TMPDIR to a folder with more room."
        ) from error


_DOTTED_I_LANGUAGES = {"tr", "az", "crh", "gag"}
_USUAL_RATIO = 4


class Casing:
    def __init__(self, store: SentenceStore, language: str) -> None:
        self._store = store
        self._has_dotted_i = language in _DOTTED_I_LANGUAGES
        lead_of_capitals: Counter[str] = Counter()
        for (form, tag), count in store.tags.items():
            inside = count * self._count_inside(form) // store.frequency[form]
            lead_of_capitals[tag] += inside if form[0].isupper() else -_USUAL_RATIO * inside
        # The tags that nearly always have a capital: in German, nouns.
        self._capitalised_tags = {"PROPN", *(+lead_of_capitals)}

    def at_start(self, form: str) -> str:
        return ("İ" if self._has_dotted_i and form[0] == "i" else form[0].title()) + form[1:]

    def inside(self, form: str, tag: str) -> str:
        """Lowers the first letter, unless that would give it away: `i`, `nASA`, `haus`."""
        special = {"I": "ı", "İ": "i"} if self._has_dotted_i else {"İ": "i"}
        lowered = special.get(form[0], form[0].lower()) + form[1:]
        keeps_capital = (
            tag in self._capitalised_tags
            or form[1:] != form[1:].lower()
            or self._count_inside(form) > self._count_inside(lowered)
        )
        return form if keeps_capital else lowered

    def _count_inside(self, form: str) -> int:
        return self._store.frequency[form] - self._store.first_words[form]
