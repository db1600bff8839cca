"""Word tasks from Universal Dependencies treebanks: tags, features, relations and trees."""

import collections
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from jaxprobe.data.io.text import plain_name
from jaxprobe.data.task_files.examples import UNKNOWN_LANGUAGE, Example, FoundTask, Span, TaskData
from jaxprobe.data.task_files.formats import SPLIT_SPELLINGS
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

# Each split's distinct sentences by their text, and counts of those that were left out.
Treebank = tuple[dict[str | None, dict[str, tuple[Tree, list[Span]]]], collections.Counter[str]]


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
    sentences: dict[str | None, dict[str, tuple[Tree, list[Span]]]] = collections.defaultdict(dict)
    skipped: collections.Counter[str] = collections.Counter()
    splits = list(map(_split_of, files))
    for file, split in zip(files, splits, strict=True):
        # Beside files that name their splits, one that names none is training data.
        known = sentences[split or ("train" if any(splits) else None)]
        for tree in read_conllu(file, skipped):
            text, spans = tree.as_written()
            if text in known:
                skipped["repeated"] += 1
            elif tree.heads:
                known[text] = tree, spans
    return sentences, skipped


def _split_of(path: Path) -> str | None:
    """`tr` and `te` are languages here."""
    words = re.findall("[a-z]{3,}", plain_name(path).lower())
    return next((SPLIT_SPELLINGS[word] for word in words[::-1] if word in SPLIT_SPELLINGS), None)


def _read_task(read: Callable[[], Treebank], name: str, language: str) -> TaskData:
    sentences, skipped = read()
    data = TaskData(keeps_test=True)
    for split, known in sentences.items():
        examples = data.splits[split] if split else data.unsplit
        for text, (tree, spans) in known.items():
            examples += _examples(name, text, tree, spans)
    if skipped:
        counts = ", ".join(f"{count:,} {kind.replace('_', ' ')}" for kind, count in skipped.items())
        data.notices.append(f"Sentences left out of the {language} treebanks: {counts}.")
    if not any(data.parts):
        trees = (tree for known in sentences.values() for tree, _ in known.values())
        found = {key for tree in trees for key in re.findall(r"([^|=]+)=", "|".join(tree.feats))}
        if name in _OWN_TASKS:
            raise JaxprobeError(f"The {language} treebanks have no annotation for {name}.")
        raise unknown(f"task for the {language} treebanks", name, [*_OWN_TASKS, *sorted(found)])
    return data


def _examples(name: str, text: str, tree: Tree, spans: Sequence[Span]) -> Iterator[Example]:
    for word, (span, head) in enumerate(zip(spans, tree.heads, strict=True)):
        if name == TREE_TASK:
            yield Example(text, f"{head + 1} {tree.upos[word]}", span)
        elif name == "Deprel":
            if head != ROOT and tree.deprels[word] != "_":
                yield Example(text, tree.deprels[word], span, spans[head])
        elif (
            label := tree.upos[word] if name == "UPOS" else tree.feature(word, name)
        ) and label != "_":
            yield Example(text, label, span)
