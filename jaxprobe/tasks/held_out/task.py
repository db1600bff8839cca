"""Held-out tasks: a feature, predicted for each group of languages from all the others."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Self

import numpy as np
from jaxtyping import Bool, Int

from jaxprobe.config.loading import changed_keys
from jaxprobe.config.settings import Config
from jaxprobe.data.corpora.files import read_corpus
from jaxprobe.data.sentence import Sentence
from jaxprobe.errors import JaxprobeError
from jaxprobe.system.files import chosen_cache_folder
from jaxprobe.system.hashing import text_digest
from jaxprobe.tasks.held_out.features import HeldOutFeature, Level
from jaxprobe.tasks.held_out.sentences import HALVES, HalvedSample
from jaxprobe.tasks.held_out.settings import HeldOutKeys
from jaxprobe.tasks.held_out.survey import make_survey
from jaxprobe.tasks.items import Items
from jaxprobe.tasks.sources.base import (
    Data,
    Description,
    Experiment,
    Fingerprints,
    Headline,
    Source,
    corpus_path,
    sample_outline,
)
from jaxprobe.tasks.sources.labelling import language_codes, load_labels, match, select_features
from jaxprobe.tasks.task import Fold, Scored, Split, Task
from jaxprobe.tasks.typology import PAPER

_VALIDATION_SHARE = 0.2


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class HeldOutTask(Task):
    """It is scored on languages. Each votes for the class that most of its sentences get."""

    feature: HeldOutFeature
    level: Level
    # It has the same rows as `items`.
    halves: HalvedSample

    metric = "balanced_accuracy"
    has_joint_ridge = True
    trainable = True

    @functools.cached_property
    def folds(self) -> list[Fold]:
        """One for each group and half. They are made only if some analysis trains probes."""
        groups, folds = self.level.groups[self.feature.languages], []
        for group in np.unique(groups):
            held = groups == group
            first = self._codes[held.argmax()]
            stopping = _validation_languages(self.feature.labels, groups, ~held, salt=first)
            for half in HALVES:
                train, validation = (
                    self._split(~held & ~stopping, half),
                    self._split(stopping, half),
                )
                folds.append(
                    Fold(train, validation, self._split(held, 1 - half), f"{first}/{half}")
                )
        return folds

    @functools.cached_property
    def scored(self) -> Scored:
        """A language is stored as a sentence without text."""
        languages = Items.of(Sentence("", code) for code in self._codes)
        return Scored(languages, np.arange(len(languages)), self.feature.labels)

    def pool(self, predictions: Sequence[np.ndarray]) -> Int[np.ndarray, "voter"]:
        counts = np.zeros((len(self._codes), len(self.classes)), int)
        for fold, predicted in zip(self.folds, predictions, strict=True):
            np.add.at(counts, (self._voter_of_row[fold.test.rows], predicted), 1)
        return counts.argmax(1)

    def training_groups(self) -> tuple[Split, Int[np.ndarray, "item"]]:
        rows = np.flatnonzero(self._voter_of_row >= 0)
        voters = self._voter_of_row[rows]
        groups = self.level.groups[self.feature.languages]
        return Split(rows, self.feature.labels[voters]), groups[voters]

    def among(self, items: Items) -> Self:
        if items is self.items:
            return self
        return dataclasses.replace(self, items=items, halves=_halves_among(self.halves, items))

    @functools.cached_property
    def _codes(self) -> list[str]:
        return [self.level.atlas.codes[language] for language in self.feature.languages]

    @functools.cached_property
    def _voter_of_row(self) -> Int[np.ndarray, "item"]:
        """Each item's language, as an index into the feature's, or -1 if it has no value."""
        voters = np.full(len(self.items), -1)
        for voter, code in enumerate(self._codes):
            voters[self.items.rows_of(code)] = voter
        return voters

    def _split(self, chosen: Bool[np.ndarray, "voter"], half: int) -> Split:
        """Classes weigh the same, and so do the languages of a class."""
        codes = (self._codes[voter] for voter in np.flatnonzero(chosen))
        rows = np.concatenate([self.halves.rows_of(code, half) for code in codes])
        voters = self._voter_of_row[rows]
        labels = self.feature.labels[voters]
        sizes = np.bincount(voters)[voters] * np.bincount(self.feature.labels[chosen])[labels]
        return Split(rows, labels, 1 / sizes)


def held_out_task(
    feature: HeldOutFeature, level: Level, items: Items, halves: HalvedSample
) -> HeldOutTask:
    return HeldOutTask(
        suite="typology",
        name=feature.feature,
        condition=level.name,
        items=items,
        classes=np.array(feature.values),
        feature=feature,
        level=level,
        halves=halves,
    )


# All of an encoder's tasks ask for the same.
@functools.lru_cache(maxsize=1)
def _halves_among(halves: HalvedSample, items: Items) -> HalvedSample:
    kept = halves.among(items.row_of)
    codes = dict.fromkeys(sentence.language for sentence in halves.sentences)
    if lacking := [code for code in codes if not kept.has_both_halves(code)]:
        raise JaxprobeError(
            f"An encoder can take too few sentences of {', '.join(lacking)}. "
            f"Leave them out, as in --set matches={lacking[0]}="
        )
    return kept


def _validation_languages(
    labels: Int[np.ndarray, "voter"],
    groups: Int[np.ndarray, "voter"],
    available: Bool[np.ndarray, "voter"],
    salt: str,
) -> Bool[np.ndarray, "voter"]:
    """Whole groups, so that stopping rewards what carries over to another group.

    They are taken in a fixed random order, up to a fifth of the languages, while training keeps
    every class. Each class is in two or more of these groups, so one can always be spared.
    """
    order = sorted(np.unique(groups[available]), key=lambda group: text_digest(salt, str(group)))
    sizes = np.bincount(groups)
    limit = max(_VALIDATION_SHARE * available.sum(), sizes[order].min())
    chosen = np.zeros_like(available)
    for group in order:
        more = chosen | (groups == group)
        if more.sum() <= limit and set(labels[available & ~more]) == set(labels):
            chosen = more
    return chosen


_FIXED_KEYS = [
    f"held_out.{key}" for key in ("test", "min_groups", "min_languages", "resample", "draws")
]


def load(config: Config, extra_languages: Sequence[str] = ()) -> Experiment:
    settings = HeldOutKeys.of(config).held_out
    config = config.model_copy(update={"corpus": config.corpus or "sib200"})
    cache = chosen_cache_folder(config.cache_dir)
    downloads = cache / "downloads"
    labels = load_labels(config.labels or "wals", downloads)
    features = select_features(labels, config.tasks)
    languages = language_codes(config.languages) if config.languages else None
    path = corpus_path(config)
    assert path is not None
    corpus = read_corpus(path, languages, cache)
    matching = match(corpus.sentences, labels, config.matches, config.glottolog, downloads)
    survey = make_survey(corpus, labels, matching, settings, config.sentences, config.sample_seed)

    values = {feature: survey.values[feature] for feature in features}
    levels = [Level(survey.atlas, name, values, settings) for name in settings.levels]
    items = Items.of(survey.sample.sentences)
    tasks = [
        held_out_task(feature, level, items, survey.sample)
        for level in levels
        for feature in level.tasks
    ]
    names = {feature: survey.feature_names.get(feature, "") for feature in features}
    data = survey.description() | {"skipped": corpus.skipped, "feature_names": names}
    doubts = [notice for level in levels for notice in _doubts(level)]
    notices = [*corpus.notices, *labels.notices, *survey.notices(), *doubts]
    outline = "; ".join(
        f"{len(level.tasks)} features, by {level.name} in {len(set(level.groups))} groups"
        for level in levels
    )
    return Experiment(config, items, tasks, data, notices, outline, language_notes=survey.notes())


def _doubts(level: Level) -> Iterator[str]:
    if not level.tasks:
        first = level.all_tasks[0]
        raise JaxprobeError(
            f"No feature has enough data to hold out by {level.name}. "
            f"{first.feature}, for one: {level.lack(first)}."
        )
    dropped = len(level.all_tasks) - len(level.tasks)
    thinned = sum(bool(feature.thin_values) for feature in level.tasks)
    if dropped or thinned:
        yield (
            f"By {level.name}, {dropped} features have too little data, and {thinned} lose values "
            f"that under {level.settings.min_groups} groups have. See verdicts.csv."
        )
    if level.settings.test == "conditional" and level.name != "family":
        yield (
            f"Verdicts by {level.name} are less sure than by family: in simulations, smaller "
            "groups gave a false one in more than 5% of runs."
        )
    if level.settings.test == "controls" and level.settings.draws + 1 < 20 * len(level.tasks):
        yield (
            f"With {level.settings.draws:,} draws, none of {len(level.tasks)} features can be "
            "significant. Raise held_out.draws."
        )


def _fingerprints(data: Data) -> list[Fingerprints]:
    """Every language trains the probes of the others, so all of them count."""
    languages = "the languages, their entries or their sentences differ:"
    return [
        Fingerprints("sentences", data["languages"], languages, all_count=True),
        Fingerprints("labels", data["features"], "the labels gave other values for", True),
    ]


def _describe(config: Config, data: Data) -> Description:
    levels, draws = (
        " and ".join(HeldOutKeys.of(config).held_out.levels),
        HeldOutKeys.of(config).held_out.draws,
    )
    tests = {
        "conditional": "A feature counts as encoded if ridge probes' held-out scores correlate "
        "with it once ancestry, script and area are taken out of both, by a wild bootstrap of "
        f"{draws:,} refitted draws with Westfall and Young's correction over layers and features.",
        "controls": f"A feature counts as encoded if ridge probes beat up to {draws:,} labellings "
        "redrawn along the family tree, allowing for ancestry, script, area and the choice of "
        "layer, with Holm's correction over features, and also beat every control.",
    }
    return Description(
        f"Typological features with each {levels} held out: {sample_outline(config, data)}",
        "Each held-out language cast one vote, and the score is balanced accuracy over languages, "
        "with 95% intervals from a Bayesian bootstrap. "
        + tests[HeldOutKeys.of(config).held_out.test],
        PAPER,
        [config.corpus or "tatoeba", config.labels or "wals"],
    )


SOURCE = Source(
    HeldOutTask,
    load,
    keys=("corpus", "labels", "matches", "glottolog", "held_out"),
    example_config="world",
    changes=lambda before, now: changed_keys(before, now, _FIXED_KEYS),
    fingerprints=_fingerprints,
    headlines=[Headline("{condition} held out", "typology", "balanced_accuracy")],
    describe=_describe,
)
