"""The source of held-out tasks: what it loads, and what it says of them."""

import re
from collections.abc import Iterator, Sequence

from jaxprobe.analyses.held_out.tasks.features import Level
from jaxprobe.analyses.held_out.tasks.settings import HeldOutKeys, HeldOutSettings
from jaxprobe.analyses.held_out.tasks.survey import make_survey
from jaxprobe.analyses.held_out.tasks.task import HeldOutTask, held_out_task
from jaxprobe.config.loading import changed_keys
from jaxprobe.config.settings import Config
from jaxprobe.data.corpora.files import read_corpus
from jaxprobe.data.labels.features import Labels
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
    corpus_path,
    sample_outline,
)
from jaxprobe.tasks.sources.labelling import language_codes, load_labels, match, select_features
from jaxprobe.tasks.typology import PAPER

# The features with a value in Grambank's column Word_Order, and those in WALS's area Word Order.
_WORD_ORDER = re.compile(
    "GB(022|023|074|075|131|133|262|327|328|421|422)|(8[1-9]|9[0-7]|143|144)[A-Z]"
)
_FIXED_KEYS = [
    f"held_out.{key}"
    for key in ("features", "search_layers", "min_groups", "min_languages", "resample", "draws")
]


def load(config: Config, extra_languages: Sequence[str] = ()) -> Experiment:
    settings = HeldOutKeys.of(config).held_out
    config = config.model_copy(update={"corpus": config.corpus or "sib200"})
    cache = chosen_cache_folder(config.cache_dir)
    downloads = cache / "downloads"
    labels = load_labels(config.labels or "wals", downloads, config.missing_labels)
    named = named_features(labels, settings.features)
    features = select_features(labels, config.tasks and [*config.tasks, *named])
    languages = language_codes(config.languages) if config.languages else None
    path = corpus_path(config)
    assert path is not None
    corpus = read_corpus(path, languages, cache)
    matching = match(corpus.sentences, labels, config.matches, config.glottolog, downloads)
    survey = make_survey(corpus, labels, matching, settings, config.sentences, config.sample_seed)

    values = {feature: survey.values[feature] for feature in features}
    levels = [Level(survey.atlas, name, values, settings, named) for name in settings.levels]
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


def named_features(labels: Labels, names: Sequence[str] | None) -> list[str]:
    """Those of `held_out.features`. A feature that is itself called word_order comes first."""
    known = {feature.lower(): feature for feature in labels.values}
    names = list(names or ())
    if "word_order" in names and "word_order" not in known:
        names.remove("word_order")
        if not (built_in := list(filter(_WORD_ORDER.fullmatch, labels.values))):
            raise JaxprobeError(
                "held_out.features=word_order is for the features of WALS and Grambank. "
                "With other labels, list the features."
            )
        names += built_in
    return select_features(labels, names) if names else []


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
    if not level.has_verdicts:
        yield f"By {level.name} there are scores but no verdicts, which need families held out."


def _fingerprints(data: Data) -> list[Fingerprints]:
    """Every language trains the probes of the others, so all of them count."""
    languages = "the languages, their entries or their sentences differ:"
    return [
        Fingerprints("sentences", data["languages"], languages, all_count=True),
        Fingerprints("labels", data["features"], "the labels gave other values for", True),
    ]


def _test(settings: HeldOutSettings) -> str:
    layer = "the layer with its best evidence" if settings.search_layers else "half the depth"
    features = "the features named beforehand" if settings.features else "all features"
    return (
        "Verdicts were trained and tested on the languages of an encoder's pretraining, where "
        f"those are known. A feature counts as encoded if, at {layer}, ridge probes' held-out "
        "scores correlate with it once ancestry, script and area are taken out of both. It was "
        f"tested against {settings.draws:,} refitted draws by Moran spectral randomisation, with "
        f"Westfall and Young's correction over {features} and any choice of layer or pooling."
    )


def _describe(config: Config, data: Data) -> Description:
    settings = HeldOutKeys.of(config).held_out
    levels = " and ".join(settings.levels)
    test = data.get("test") or _test(settings)  # a migrated folder describes its own
    method = (
        "Each held-out language cast one vote, and the score is balanced accuracy over languages, "
        f"with 95% intervals from a Bayesian bootstrap. {test}"
    )
    if config.penalties:
        method += f" Those ridge probes chose no penalty: theirs was {config.ridge_penalty:g}."
    return Description(
        f"Typological features with each {levels} held out: {sample_outline(config, data)}",
        method,
        PAPER,
        [config.corpus or "tatoeba", config.labels or "wals"],
    )


SOURCE = Source(
    HeldOutTask,
    load,
    keys=("corpus", "labels", "matches", "glottolog", "missing_labels", "held_out"),
    example_config="world",
    changes=lambda before, now: changed_keys(before, now, _FIXED_KEYS),
    fingerprints=_fingerprints,
    headlines=[Headline("{condition} held out", "typology", "balanced_accuracy")],
    describe=_describe,
)
