"""Paired tasks (Choenni & Shutova 2022): train on one language of a pair, and test on the other."""

import dataclasses
import fractions
import functools
import hashlib
import itertools
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from jaxtyping import Bool, Int

from jaxprobe.config.loading import changed_keys
from jaxprobe.config.settings import SAMPLE_CORPUS, Config
from jaxprobe.data.corpora import tatoeba
from jaxprobe.data.corpora.corpus import Corpus
from jaxprobe.data.corpora.files import read_corpus, read_corpus_files
from jaxprobe.data.languages import language_or_glottocode, varieties_of
from jaxprobe.data.sentence import Sentence
from jaxprobe.errors import JaxprobeError
from jaxprobe.system.files import chosen_cache_folder
from jaxprobe.tasks.items import Items
from jaxprobe.tasks.sources.base import (
    Data,
    Description,
    Experiment,
    Fingerprints,
    Headline,
    Source,
    sample_outline,
    section_fingerprints,
)
from jaxprobe.tasks.sources.labelling import load_labels, match, values_by_language
from jaxprobe.tasks.task import Fold, Split, Task
from jaxprobe.tasks.typology import (
    PAIRED_LANGUAGES,
    PAIRS,
    PAPER,
    SWAP_LANGUAGE,
    Pair,
    PairedFeature,
    features_from_labels,
    languages_of,
    paper_features,
    parse_pairs,
    select_features,
    select_pairs,
)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class PairedTask(Task):
    """Every sentence carries its language's value for one feature."""

    feature: PairedFeature
    train_languages: Sequence[str]
    scored_languages: Sequence[str]
    # Narrows all three splits, if it is given.
    only: Bool[np.ndarray, "item"] | None = None

    @functools.cached_property
    def folds(self) -> tuple[Fold]:
        is_validation, values = self.items.is_validation, self.feature.values
        allowed = np.ones(len(self.items), bool) if self.only is None else self.only

        def split(languages: Sequence[str], among: np.ndarray) -> Split:
            parts = [rows[among[rows]] for rows in map(self.items.rows_of, languages)]
            labels = np.searchsorted(self.classes, [values[language] for language in languages])
            rows = np.concatenate([np.empty(0, int), *parts])
            return Split(rows, np.repeat(labels, [len(part) for part in parts]))

        train = split(self.train_languages, allowed)
        # The loss on a class that training never saw only grows, and would stop every probe.
        trained = self.classes[np.flatnonzero(np.bincount(train.labels))]
        validated = [code for code in self.feature.test_languages if values[code] in trained]
        validation = split(validated, allowed & is_validation)
        return (Fold(train, validation, split(self.scored_languages, allowed & ~is_validation)),)

    @functools.cached_property
    def test_places(self) -> dict[str, Int[np.ndarray, "_"]]:
        """Each scored language's places in the test split."""
        languages = self.items.languages[self.scored.rows]
        places = {code: np.flatnonzero(languages == code) for code in self.scored_languages}
        return {language: found for language, found in places.items() if len(found)}

    def among(self, items: Items) -> Self:
        return self if items is self.items else dataclasses.replace(self, items=items)


def paired_task(
    feature: PairedFeature,
    items: Items,
    *,
    train_languages: Sequence[str] | None = None,
    scored_languages: Sequence[str] | None = None,
    only: Bool[np.ndarray, "item"] | None = None,
) -> PairedTask:
    """The options swap training languages, or narrow the test split or all three."""
    train_languages = train_languages or feature.train_languages
    languages = [*train_languages, *feature.test_languages]
    return PairedTask(
        suite="typology",
        name=feature.id,
        items=items,
        classes=np.unique([feature.values[language] for language in languages]),
        feature=feature,
        train_languages=train_languages,
        scored_languages=scored_languages or feature.test_languages,
        only=only,
    )


def remove_translations(corpus: Corpus, pairs: Sequence[Pair] = PAIRS) -> dict[str, list[str]]:
    """Drops test-side sentences that are linked to any training-side one.

    The whole corpus is filtered, for all pairs, so the outcome depends on neither the sample
    size nor the languages chosen. German, which the partner swap trains on, gives way to the
    test side instead, so that the test sentences are the same with and without it.
    """
    kept = {language: np.ones(len(texts), bool) for language, texts in corpus.sentences.items()}
    groups = corpus.translation_groups
    train_side, test_side = zip(*pairs, strict=True)
    swapped_in = {SWAP_LANGUAGE}.difference(train_side, test_side)
    for losers, keepers in ((test_side, train_side), (swapped_in, test_side)):
        taken = np.concatenate([groups[language][kept[language]] for language in keepers])
        for language in kept.keys() & set(losers):
            kept[language] = ~np.isin(groups[language], taken)
    return {
        language: list(itertools.compress(texts, kept[language].tolist()))
        for language, texts in corpus.sentences.items()
    }


def draw_sample(
    texts: dict[str, list[str]],
    languages: Sequence[str],
    size: int,
    validation_fraction: float,
    seed: int,
    pairs: Sequence[Pair] = PAIRS,
) -> Items:
    """Up to `size` sentences per language. A larger sample extends a smaller one, splits and all.

    Sentences are ranked by a seeded hash of their text, so the order of the files plays no part.
    """
    if short := [
        f"{language} ({len(texts[language])})" for language in languages if len(texts[language]) < 2
    ]:
        raise JaxprobeError(
            "The corpus has too few sentences, once translations of training sentences are "
            f"removed, in: {', '.join(short)}. Add some, or narrow --languages or --analyses."
        )
    fraction = fractions.Fraction(validation_fraction).limit_denominator(10_000)
    test_side = [pair.test for pair in pairs]
    sentences: list[Sentence] = []
    is_validation = []
    for language in languages:
        drawn = _first_by_digest(texts[language], f"{seed}\0{language}\0", size)
        sentences += [Sentence(text, language) for text in drawn]
        # Evenly spaced through the ranking: at a tenth, the 1st, the 11th, and so on.
        spaced = np.arange(len(drawn)) * fraction.numerator % fraction.denominator
        is_validation.append((spaced < fraction.numerator) & (language in test_side))
    return Items(sentences, np.concatenate(is_validation))


def _first_by_digest(texts: list[str], salt: str, size: int) -> list[str]:
    """Ranks as `text_digest` does, without its cost for each of a million sentences."""
    salted, digests = hashlib.blake2b(salt.encode(), digest_size=16), []
    for text in texts:
        (state := salted.copy()).update(text.encode())
        digests.append(state.digest())
    ranks = np.frombuffer(b"".join(digests), ">u8")[::2].astype(np.uint64)
    return [texts[index] for index in ranks.argsort()[:size].tolist()]


DEMO_NOTICE = (
    "These scores are a demonstration, not a finding: they come from a small bundled sample of "
    "model-written sentences."
)


def load(config: Config, extra_languages: Sequence[str] = ()) -> Experiment:
    all_pairs = parse_pairs(config.pairs)
    known, label_notices = _known_features(config)
    pairs = select_pairs(config.languages, all_pairs)
    features, one_valued = select_features(config.tasks, pairs, known)
    probed = languages_of(pair for feature in features for pair in feature.pairs)
    languages = list(dict.fromkeys([*probed, *extra_languages]))

    corpus = _load_corpus(config, all_pairs, languages)
    for language in languages:
        if language not in corpus.sentences:
            varieties = ", ".join(varieties_of(language, corpus.sentences))
            raise JaxprobeError(
                f"The corpus has {language} in several varieties: {varieties}. Keep one of them."
            )
    texts = remove_translations(corpus, all_pairs)
    items = draw_sample(
        texts,
        languages,
        config.sentences,
        config.validation_fraction,
        config.sample_seed,
        all_pairs,
    )
    tasks = [paired_task(feature, items) for feature in features]
    counts = {
        language: {
            "in_corpus": len(corpus.sentences[language]),
            "removed_as_translations": len(corpus.sentences[language]) - len(texts[language]),
            "sampled": len(items.rows_of(language)),
            "fingerprint": items.fingerprint(language),
        }
        for language in languages
    }
    data = {
        "languages": counts,
        "skipped": corpus.skipped,
        "labels": {feature.id: feature.labels for feature in features},
        "feature_names": {feature.id: feature.name for feature in features},
    }

    notices = [DEMO_NOTICE] if config.corpus == SAMPLE_CORPUS else _doubts(config, corpus, counts)
    notices += label_notices
    if one_valued:
        notices.append(f"Skipped, with under two values to train on: {', '.join(one_valued)}.")
    notices += [
        f"{task.name}: no training language has the value {values}."
        for task in tasks
        if (values := task.untrained_values)
    ]
    outline = ", ".join(task.name for task in tasks)
    return Experiment(config, items, tasks, data, notices, outline, languages[len(probed) :])


def _known_features(config: Config) -> tuple[dict[str, PairedFeature], list[str]]:
    """With any notices. The paper's labels serve unless others are named, or a pair needs more."""
    languages = languages_of(parse_pairs(config.pairs))
    if config.labels is None and set(languages) <= {*PAIRED_LANGUAGES, SWAP_LANGUAGE}:
        if config.matches:
            raise JaxprobeError("matches needs --labels: the built-in labels have no entries.")
        return paper_features(), []
    downloads = chosen_cache_folder(config.cache_dir) / "downloads"
    labels = load_labels(config.labels or "wals", downloads, config.missing_labels)
    matched, unmatched = match(languages, labels, config.matches, config.glottolog, downloads)
    notices = [*labels.notices]
    if unmatched:
        notices.append(f"Pairs are left out for lack of labels in: {', '.join(unmatched)}.")
    return features_from_labels(values_by_language(labels, matched), labels.feature_names), notices


def _doubts(config: Config, corpus: Corpus, counts: dict[str, Any]) -> list[str]:
    notices = [*corpus.notices]
    if not corpus.has_links:
        notices.append(
            "The corpus has no translation links, so only identical sentences could be kept out "
            "of the test languages."
        )
    for kind, wording in (("empty", "empty"), ("unknown_language", "in no known language")):
        if count := corpus.skipped.get(kind):
            notices.append(f"Left out {count:,} sentences of the corpus that are {wording}.")
    sizes = {language: found["sampled"] for language, found in counts.items()}
    if short := [f"{code} ({size:,})" for code, size in sizes.items() if size < config.sentences]:
        notices.append(f"Fewer than {config.sentences:,} sentences in: {', '.join(short)}.")
    return notices


def _load_corpus(config: Config, pairs: Sequence[Pair], languages: list[str]) -> Corpus:
    """The translation filter sees the same languages whichever of them this run uses."""
    filtered = list(dict.fromkeys([*languages_of(pairs), SWAP_LANGUAGE]))
    others = [language for language in languages if language not in filtered]
    cache = chosen_cache_folder(config.cache_dir)
    if config.corpus_path is not None:
        # The bundled sample is read as quickly as a stored copy of it would be.
        keep_in = None if config.corpus == SAMPLE_CORPUS else cache
        return read_corpus(config.corpus_path, filtered + others, keep_in)
    folder = cache / "downloads" / "tatoeba"
    files = tatoeba.download_sentences(config.tatoeba_url, filtered, folder)
    corpus = read_corpus_files(
        [*files, tatoeba.download_links(config.tatoeba_url, folder)], filtered, cache
    )
    # Read apart, or a string that they share with another language could join two chains.
    extra = read_corpus_files(
        tatoeba.download_sentences(config.tatoeba_url, others, folder), others
    )
    return dataclasses.replace(corpus, sentences=corpus.sentences | extra.sentences)


def _claim(config: Config) -> dict[str, Sequence[str]]:
    codes = {spelling: language_or_glottocode(spelling) for spelling in config.languages or ()}
    whole = [pair for pair in parse_pairs(config.pairs) if set(pair) <= set(codes.values())]
    features = {feature.lower() for feature in _known_features(config)[0]}
    return {
        "tasks": [task for task in config.tasks or () if task.lower() in features],
        "languages": [spelling for spelling, code in codes.items() if code in languages_of(whole)],
    }


def _changes(before: Config, now: Config) -> list[str]:
    changes = changed_keys(before, now, ["validation_fraction"])
    if parse_pairs(before.pairs) != (pairs := parse_pairs(now.pairs)):
        changes += changed_keys(before, now, ["pairs"])
    elif select_pairs(before.languages, pairs) != select_pairs(now.languages, pairs):
        changes.append(f"languages was {', '.join(before.languages or ['all'])}")
    return changes


def _fingerprints(data: Data) -> list[Fingerprints]:
    sentences = section_fingerprints(data["languages"])
    return [
        Fingerprints("sentences", sentences, "the corpus gave other sentences in"),
        Fingerprints("labels", data["labels"], "the labels gave other values for"),
    ]


def _describe(config: Config, data: Data) -> Description:
    return Description(
        f"Typological features in pairs of related languages: {sample_outline(config, data)}",
        "As in Choenni & Shutova (2022), each sentence carried its language's value, and a "
        "probe was trained on one language of each pair and tested on the other. Known "
        "translations of training sentences were removed from the test languages, of which "
        f"{config.validation_fraction:.0%} served for validation. The score is macro-F1.",
        PAPER,
        [config.corpus or "tatoeba", config.labels or "wals"],
    )


HEADLINE = Headline(
    "typology",
    "typology",
    "macro_f1",
    "nearest_relative copies the partner language's value, with no encoder. To match it shows no "
    "more than recognising a relative.",
)
SOURCE = Source(
    PairedTask,
    load,
    keys=(
        *("corpus", "labels", "missing_labels", "matches", "glottolog"),
        *("pairs", "validation_fraction", "geometry"),
    ),
    example_config="choenni2022",
    changes=_changes,
    fingerprints=_fingerprints,
    headlines=[HEADLINE],
    describe=_describe,
    claim=_claim,
)
