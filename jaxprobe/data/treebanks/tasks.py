"""Word tasks from Universal Dependencies treebanks: tags, features, relations and trees."""

import collections
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from jaxprobe.data.io.text import plain_name
from jaxprobe.data.task_files.examples import UNKNOWN_LANGUAGE, Example, FoundTask, TaskData
from jaxprobe.data.task_files.names import SPLIT_SPELLINGS
from jaxprobe.data.treebanks.conllu import ROOT, Tree, read_conllu
from jaxprobe.data.treebanks.files import find_treebanks
from jaxprobe.errors import JaxprobeError, unknown

TREE_TASK = "Tree"
_DEFAULT_TASKS = ("UPOS", "Deprel")
_OWN_TASKS = (*_DEFAULT_TASKS, TREE_TASK)
# The universal features, so that they can be typed in any case. A treebank may add its own.
_FEATURES = (
    *("Abbr", "Animacy", "Aspect", "Case", "Clusivity", "Definite", "Degree", "Deixis"),
    *("Evident", "Foreign", "Gender", "Mood", "NounClass", "Number", "NumType", "Person"),
    *("Polarity", "Polite", "Poss", "PronType", "Reflex", "Tense", "Typo", "VerbForm", "Voice"),
)
_SPELLINGS = {name.lower(): name for name in (*_OWN_TASKS, *_FEATURES)}

# The Parallel UD treebanks have the same sentences in the same order, and no training split.
_PARALLEL_FILE = re.compile(r"_pud-", re.IGNORECASE)

# Each split's distinct sentences by their text, counts of those that were left out, and the group
# that a sentence shares with its translations.
Treebank = tuple[dict[str | None, dict[str, Tree]], collections.Counter[str], dict[str, str]]


def find_treebank_tasks(path: Path, tasks: Sequence[str] | None) -> list[FoundTask]:
    """Each of `tasks` in each language. A language's files are parsed once, when first read."""
    names = dict.fromkeys(_SPELLINGS.get(name.lower(), name) for name in tasks or _DEFAULT_TASKS)
    treebanks = {
        language or UNKNOWN_LANGUAGE: functools.cache(functools.partial(_read_treebank, files))
        for language, files in find_treebanks(path).items()
    }
    return [
        FoundTask(name, language, path, functools.partial(_read_task, read, name, language))
        for name in names
        for language, read in sorted(treebanks.items())
    ]


def _read_treebank(files: Sequence[Path]) -> Treebank:
    sentences: dict[str | None, dict[str, Tree]] = collections.defaultdict(dict)
    skipped: collections.Counter[str] = collections.Counter()
    splits, groups = list(map(_split_of, files)), {}
    for file, split in zip(files, splits, strict=True):
        # Beside files that name their splits, one that names none is training data.
        known = sentences[split or ("train" if any(splits) else None)]
        is_parallel = _PARALLEL_FILE.search(file.name)
        for number, tree in enumerate(read_conllu(file, skipped, to_hold=True)):
            earlier = known.setdefault(text := tree.written, tree)
            if is_parallel:
                groups[text] = str(number)
            if earlier is not tree:
                skipped["repeated"] += 1
                if tree.heads and not earlier.heads:
                    known[text] = tree
    return sentences, skipped, groups


def _split_of(path: Path) -> str | None:
    """`tr` and `te` are languages here."""
    words = re.findall("[a-z]{3,}", plain_name(path).lower())
    return next((SPLIT_SPELLINGS[word] for word in words[::-1] if word in SPLIT_SPELLINGS), None)


def _read_task(read: Callable[[], Treebank], name: str, language: str) -> TaskData:
    sentences, skipped, groups = read()
    if name not in ("Deprel", TREE_TASK):
        skipped = skipped - collections.Counter(without_one_tree=skipped["without_one_tree"])

    def words_of(split: str | None, text: str) -> Iterator[Example]:
        return _examples(name, text, sentences[split][text], groups.get(text, ""))

    sizes = {
        split: {text: size for text, tree in known.items() if (size := _size(name, tree))}
        for split, known in sentences.items()
    }
    data = TaskData(keeps_test=True)
    if all(map(sizes.get, data.splits)):
        # No split is to be made, so labels play no part in the draw. A sentence stands in for
        # its words, under the name of its split, until it is drawn.
        for split in data.splits:
            data.splits[split] = [Example(text, split, (0, len(text))) for text in sizes[split]]
            data.unlisted += sum(sizes[split].values()) - len(sizes[split])
        data.with_all_words = lambda drawn: [
            word for sentence in drawn for word in words_of(sentence.label, sentence.text)
        ]
    else:
        for part, texts in sizes.items():
            examples = data.splits[part] if part else data.unsplit
            examples += (word for text in texts for word in words_of(part, text))
    if skipped:
        counts = ", ".join(f"{count:,} {kind.replace('_', ' ')}" for kind, count in skipped.items())
        data.notices.append(f"Sentences left out of the {language} treebanks: {counts}.")
    if not any(data.parts):
        trees = (tree for known in sentences.values() for tree in known.values())
        found = {key for tree in trees for key in re.findall(r"([^|=]+)=", "|".join(tree.feats))}
        if name in _OWN_TASKS:
            raise JaxprobeError(f"The {language} treebanks have no annotation for {name}.")
        raise unknown(f"task for the {language} treebanks", name, [*_OWN_TASKS, *sorted(found)])
    return data


def _labels(name: str, tree: Tree) -> Sequence[str]:
    """Each word's, or _ for none. For a tree, its head and whether it is punctuation."""
    if name == "UPOS":
        return tree.upos
    syntax = zip(tree.heads, tree.deprels, tree.upos, strict=False)
    if name == "Deprel":
        return ["_" if head == ROOT else deprel for head, deprel, _ in syntax]
    if name == TREE_TASK:
        return [
            f"{head + 1} {'PUNCT' if (tag, deprel) == ('_', 'punct') else tag}"
            for head, deprel, tag in syntax
        ]
    return [
        (name in feats and tree.feature(word, name)) or "_" for word, feats in enumerate(tree.feats)
    ]


def _size(name: str, tree: Tree) -> int:
    labels = _labels(name, tree)
    return len(labels) - labels.count("_") - labels.count("")


def _examples(name: str, text: str, tree: Tree, group: str) -> Iterator[Example]:
    spans = tree.spans
    for word, label in enumerate(_labels(name, tree)):
        if label not in ("_", ""):
            head = spans[tree.heads[word]] if name == "Deprel" else None
            yield Example(text, label, spans[word], head, group)
