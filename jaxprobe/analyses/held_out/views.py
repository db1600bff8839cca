"""The verdicts in the report and in the terminal."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from jaxprobe.analyses.general.baselines import CHAR_NGRAMS
from jaxprobe.analyses.held_out import breakdowns, figures
from jaxprobe.analyses.held_out.judging import ENCODED, NOT_SHOWN, TABLES, TOO_LITTLE_DATA
from jaxprobe.results import scores as arrange
from jaxprobe.results.collection import Collection
from jaxprobe.results.views import Table, View

_VERDICTS = {ENCODED: "Encoded", NOT_SHOWN: "Not shown", TOO_LITTLE_DATA: "Too little data"}
_VERDICT_TEXTS = {"task": "Task", "name": "Feature", "verdict": "Verdict", "layer": "Layer"}
_VERDICT_NUMBERS = {
    "balanced_accuracy": "Score",
    "best_control_score": "Best control",
    "adjusted_p_value": "Adjusted p",
}
_EFFECTS = {
    "effect": "Effect",
    "effect_low": "From",
    "effect_high": "To",
    "detectable_effect": "Detectable",
}
_WORDINGS = {
    ENCODED: "significant and above every control",
    NOT_SHOWN: "not shown to beat some control",
    TOO_LITTLE_DATA: "with too little data",
}
_CONDITIONAL_WORDINGS = _WORDINGS | {
    ENCODED: "significant given ancestry, script and area",
    NOT_SHOWN: "not shown",
}
_NEAR_MISSES = 5


def show(runs: Collection) -> Iterator[View]:
    if len(verdicts := _strongest_first(runs)):
        yield _counts(verdicts)
        yield from _tables(verdicts)
        yield from figures.show(runs, verdicts[verdicts.verdict != TOO_LITTLE_DATA])
        yield from breakdowns.show(runs)


def summarise(runs: Collection) -> Iterator[str | Table]:
    """Lists the features that are encoded, and then the few with the next best evidence."""
    for (level, encoder), own in _by_encoder(_strongest_first(runs)):
        has_effects = own.effect.notna().any()
        wordings = _CONDITIONAL_WORDINGS if has_effects else _WORDINGS
        counts = (f"{(own.verdict == kind).sum()} {words}" for kind, words in wordings.items())
        yield f"Features for {encoder}, by {level}: {'; '.join(counts)}."
        near = own[(own.verdict == NOT_SHOWN) & (own.adjusted_p_value < 1)].head(_NEAR_MISSES)
        if has_effects and (encoder == CHAR_NGRAMS or runs.is_untrained(encoder)):
            near = near[:0]
        if len(shown := pd.concat([own[own.verdict == ENCODED], near])):
            same = " (= " + shown.same_task_as.str.replace(";", ", ") + ")"
            cells = {
                "task": shown.task + same.where(shown.same_task_as != "", ""),
                "layer": shown.layer,
                "score": shown.balanced_accuracy,
                "best control": shown.best_control + shown.best_control_score.map(" {:.2f}".format),
                **({"effect": shown.effect} if has_effects else {}),
                "adjusted p": shown.adjusted_p_value,
                "not shown to beat": shown.not_shown_to_beat.str.replace(";", " "),
            }
            yield Table("", "", pd.DataFrame(cells))


def _strongest_first(runs: Collection) -> pd.DataFrame:
    file, columns, key_length = TABLES["controls"]
    verdicts = runs.table(file, columns, columns[:key_length], ["controls"], list(_EFFECTS))
    for column in _VERDICT_NUMBERS | _EFFECTS:
        verdicts[column] = pd.to_numeric(verdicts[column], errors="coerce").astype(float)
    return verdicts.assign(is_encoded=verdicts.verdict == ENCODED).sort_values(
        ["is_encoded", "adjusted_p_value", "effect", "balanced_accuracy"],
        ascending=[False, True, False, False],
    )


def _by_encoder(verdicts: pd.DataFrame) -> list[tuple[Any, pd.DataFrame]]:
    """By level and encoder, with those that serve as controls last."""
    controls = set(verdicts.controls.str.split(";").explode())
    groups: list[tuple[Any, pd.DataFrame]] = list(verdicts.groupby(["condition", "encoder"]))
    return sorted(groups, key=lambda group: group[0][1] in controls)


def _counts(verdicts: pd.DataFrame) -> Table:
    counts = pd.crosstab([verdicts.condition, verdicts.encoder], verdicts.verdict)
    counts = counts.reindex(columns=list(_VERDICTS), fill_value=0).rename(columns=_VERDICTS)
    return Table(
        "verdict counts",
        "Features by verdict",
        arrange.with_index(counts, "Held out", "Encoder"),
        "Encoded: predicted beyond what ancestry, script and area explain. Not shown: the effect, "
        "if there is one, is probably below the detectable size."
        if verdicts.effect.notna().any()
        else "Encoded: significant, and above every control. Not shown: no evidence either way.",
        "verdicts",
    )


def _tables(verdicts: pd.DataFrame) -> Iterator[Table]:
    for (level, encoder), own in _by_encoder(verdicts):
        headings = _VERDICT_TEXTS | _VERDICT_NUMBERS
        headings |= _EFFECTS if own.effect.notna().any() else {}
        cells = own[list(headings)].rename(columns=headings)
        cells["Verdict"] = own.verdict.map(_VERDICTS)
        cells["Not shown to beat"] = own.not_shown_to_beat.str.replace(";", ", ")
        same = ("same task as " + own.same_task_as.str.replace(";", ", ")).where(
            own.same_task_as != "", ""
        )
        cells["Note"] = (same + "; " + own.note).str.strip("; ")
        title = f"Verdicts for {encoder}, with each {level} held out"
        yield Table(f"verdicts {level} {encoder}", title, cells, section="verdicts")
