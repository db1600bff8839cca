"""Held-out votes, looked at apart: seen and unseen languages, and the two scripts of a language."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
from jaxtyping import Bool

from jaxprobe.analyses.base import Study
from jaxprobe.analyses.held_out.tasks.settings import HeldOutKeys
from jaxprobe.analyses.held_out.tasks.task import HeldOutTask
from jaxprobe.analyses.statistics.intervals import share_interval
from jaxprobe.config.settings import Config, EncoderChoices
from jaxprobe.data.languages import varieties_of
from jaxprobe.encoders.names import EncoderName, parse_encoder_name
from jaxprobe.encoders.seen_languages import pretraining_languages
from jaxprobe.results import scores as arrange
from jaxprobe.results.collection import Collection
from jaxprobe.results.predictions import Answers
from jaxprobe.results.tables import Row
from jaxprobe.results.views import Table, View
from jaxprobe.tasks.sources.labelling import language_codes

SEEN, UNSEEN = "balanced_accuracy_seen", "balanced_accuracy_unseen"
EFFECT = "layer_effect"
_AGREEMENT, _CHANCE = "script_agreement", "script_agreement_chance"


def pretrained_on(config: Config, name: EncoderName) -> list[str]:
    """An untrained twin has its model's list, so that the two are scored on the same languages."""
    own = config.by_encoder.get(name.label) or config.by_encoder.get(
        name.label.removeprefix("random:"), EncoderChoices()
    )
    given = own.pretraining_languages or HeldOutKeys.of(config).held_out.pretraining_languages
    return language_codes(given or pretraining_languages(name.location))


def seen_languages(study: Study[HeldOutTask]) -> Bool[np.ndarray, "language"] | None:
    """None if nothing says what the encoder was pretrained on."""
    names = {name.label: name for name in map(parse_encoder_name, study.config.encoders)}
    if not (listed := pretrained_on(study.config, names[study.encoder])):
        return None
    codes = study.tasks[0].level.atlas.codes
    return np.isin(codes, [own for code in listed for own in varieties_of(code, codes)])


def by_script(task: HeldOutTask, layers: Sequence[Answers]) -> Iterator[Row]:
    """How often a language gets the same vote in two scripts.

    Chance is how often it agrees with the other languages that are written in its second script.
    """
    atlas, voters = task.level.atlas, task.feature.languages
    units, scripts = atlas.groups("language")[voters], atlas.scripts[voters]
    twice = np.flatnonzero(np.bincount(units)[units] > 1)
    pairs = [
        (first, second)
        for first, second in itertools.permutations(twice, 2)
        if units[first] == units[second] and scripts[first] != scripts[second]
    ]
    if not pairs:
        return
    firsts, seconds = np.array(pairs).T
    strangers = (scripts[seconds, None] == scripts) & (units[seconds, None] != units)
    has_strangers, count = strangers.any(1), len(set(units[firsts]))
    for key, _, votes, _ in layers:
        share = float(np.mean(votes[firsts] == votes[seconds]))
        yield key.scored(_AGREEMENT, share, count).within(share_interval(share, count))
        if has_strangers.any():
            agree = (votes[firsts, None] == votes)[has_strangers]
            chance = float(agree.mean(1, where=strangers[has_strangers]).mean())
            yield key.scored(_CHANCE, chance, count).within(share_interval(chance, count))


def show(runs: Collection) -> Iterator[View]:
    for name, subject, up, endings in (
        ("layer effects", "The effect given ancestry, script and area", "Effect", {EFFECT: ""}),
        (
            "pretraining",
            "Balanced accuracy on languages in and outside the pretraining",
            "Balanced accuracy",
            {SEEN: ", seen", UNSEEN: ", unseen"},
        ),
        (
            "scripts",
            "How often a language gets one vote in two scripts, and how often by chance,",
            "Agreement",
            {_AGREEMENT: "", _CHANCE: ", chance"},
        ),
    ):
        rows = runs.results[runs.results.metric.isin(endings) & (runs.results.layer != "")]
        rows = rows[rows.value.notna() & ~rows.encoder.map(runs.is_untrained).astype(bool)]
        for level, own in rows.groupby("condition", sort=False):
            scores = arrange.with_series(own)
            scores = scores.assign(series=scores.series + scores.metric.map(endings))
            yield from arrange.layer_curves(runs, f"{level} held out {name}", subject, scores, up)
            if len(shared := arrange.shared_cells(scores)):
                means = arrange.means(shared, "layer", "series").reset_index()
                cells = arrange.in_layer_order(arrange.pivot(means, "layer"))
                yield Table(
                    f"{level} held out {name}",
                    f"{subject} by layer: mean over {arrange.cell_count(shared)} tasks",
                    arrange.with_index(cells, "Layer"),
                )
