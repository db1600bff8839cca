"""Parallel tasks: a language's sentences beside their translations into a target language."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Self

import numpy as np

from jaxprobe.config.settings import Config
from jaxprobe.data.corpora.files import read_corpus
from jaxprobe.data.languages import select_languages
from jaxprobe.data.sentence import Sentence
from jaxprobe.errors import JaxprobeError
from jaxprobe.system.files import chosen_cache_folder
from jaxprobe.system.hashing import digest, text_digest
from jaxprobe.tasks.items import Items
from jaxprobe.tasks.sources.base import (
    Data,
    Description,
    Experiment,
    Fingerprints,
    Headline,
    Source,
    corpus_path,
    listed,
    section_fingerprints,
    short_name,
    size_range,
)
from jaxprobe.tasks.sources.labelling import language_codes
from jaxprobe.tasks.task import Fold, Scored, Task


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class ParallelTask(Task):
    """It trains nothing. A label is the place of the right translation among the candidates."""

    translations: Items

    trainable = False

    @property
    def folds(self) -> Sequence[Fold]:
        return ()

    @functools.cached_property
    def candidates(self) -> Items:
        return Items.of(self.translations.sentences)

    @functools.cached_property
    def scored(self) -> Scored:
        labels = [self.candidates.row_of[sentence] for sentence in self.translations.sentences]
        return Scored(self.items, np.arange(len(labels)), np.array(labels, int))

    def values_of(self, labels: np.ndarray) -> np.ndarray:
        """The ids of those translations."""
        return self.candidates.ids[labels]

    def among(self, items: Items) -> Self:
        pairs = zip(self.items.sentences, self.translations.sentences, strict=True)
        lost = np.array([not all(map(items.row_of.__contains__, pair)) for pair in pairs])
        return dataclasses.replace(
            self, items=self.items.without(lost), translations=self.translations.without(lost)
        )


def load(config: Config, extra_languages: Sequence[str] = ()) -> Experiment:
    if (path := corpus_path(config)) is None:
        raise JaxprobeError("Retrieval needs --corpus: sentences with their translations.")
    wanted = config.languages and language_codes([*config.languages, config.target_language])
    corpus = read_corpus(path, wanted, chosen_cache_folder(config.cache_dir))
    target, *others = select_languages([config.target_language], corpus.sentences)
    if others:
        raise JaxprobeError(f"Set target_language to one of: {', '.join([target, *others])}.")
    tasks, unpaired = [], []
    for language in (code for code in corpus.sentences if code != target):
        pairs = list(zip(*corpus.parallel(language, target), strict=True))
        # Ranked by the translation, so that the languages of a parallel corpus keep the same ones.
        pairs.sort(key=lambda pair: text_digest(str(config.sample_seed), pair[1]))
        if len(pairs) < 2:
            unpaired.append(language)
        else:
            tasks.append(_task(pairs[: config.sentences], language, target))
    if not tasks:
        raise JaxprobeError(
            f"{config.corpus} has no language with direct translations into {target}. Give pair "
            "files, parallel lists or a table whose translations share an id, or set "
            "target_language."
        )
    notices = [*corpus.notices]
    if unpaired:
        notices.append(f"Left out, for lack of translations into {target}: {listed(unpaired)}.")
    counts = {
        f"{task.language} into {target}": {
            "sampled": len(task.items),
            "fingerprint": digest(task.items.ids, task.translations.ids),
        }
        for task in tasks
    }
    tables = (table for task in tasks for table in (task.items, task.translations))
    items = Items.of(sentence for table in tables for sentence in table.sentences)
    outline = f"retrieval from {len(tasks)} languages into {target}"
    return Experiment(config, items, tasks, {"tasks": counts}, notices, outline)


def _task(pairs: Sequence[tuple[str, str]], language: str, target: str) -> ParallelTask:
    items, translations = (
        Items([Sentence(text, code) for text in texts], np.zeros(len(texts), bool))
        for texts, code in zip(zip(*pairs, strict=True), (language, target), strict=True)
    )
    return ParallelTask(
        suite="alignment",
        name="retrieval",
        language=language,
        condition=target,
        items=items,
        classes=np.array([]),
        translations=translations,
    )


def _describe(config: Config, data: Data) -> Description:
    sizes = [facts["sampled"] for facts in data["tasks"].values()]
    return Description(
        f"Retrieval of translations in {len(sizes)} pairs of languages from "
        f"{short_name(config.corpus)}, with {size_range(sizes)} sentences each",
        "For each sentence we took the nearest of the target language's sentences, by cosine. The "
        "score is how often that was its translation.",
        "",
        [config.corpus or ""],
    )


SOURCE = Source(
    ParallelTask,
    load,
    keys=("corpus", "target_language"),
    example_config="alignment",
    changes=lambda before, now: [],
    fingerprints=lambda data: [
        Fingerprints(
            "sentences", section_fingerprints(data["tasks"]), "the corpus gave other pairs for"
        )
    ],
    headlines=[
        Headline(
            "retrieval into {condition}",
            "alignment",
            "accuracy",
            by_language=True,
            analysis="retrieval",
        ),
        Headline(
            "centred retrieval into {condition}",
            "alignment",
            "accuracy_centred",
            "Each language's mean vector was subtracted first.",
            by_language=True,
            analysis="retrieval",
        ),
    ],
    describe=_describe,
)
