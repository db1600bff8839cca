"""The verdicts in the report and in the terminal."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from jaxprobe.analyses.general.baselines import CHAR_NGRAMS
from jaxprobe.analyses.held_out import breakdowns, figures
from jaxprobe.analyses.held_out.verdicts import (
    ENCODED,
    NOT_SHOWN,
    NOT_TESTED,
    TOO_LITTLE_DATA,
    VERDICTS,
)
from jaxprobe.results import scores as arrange
from jaxprobe.results.collection import Collection
from jaxprobe.results.views import Remark, Table, View

_VERDICTS = {
    ENCODED: "Encoded",
    NOT_SHOWN: "Not shown",
    NOT_TESTED: "Not tested",
    TOO_LITTLE_DATA: "Too little data",
}
_TEXTS = {"task": "Task", "name": "Feature", "verdict": "Verdict", "layer": "Layer"}
_NUMBERS = {
    "balanced_accuracy": "Score",
    "balanced_accuracy_unseen": "Score, unseen",
    "best_control_score": "Best control",
    "adjusted_p_value": "Adjusted p",
    "effect": "Effect",
    "effect_low": "From",
    "effect_high": "To",
    "detectable_effect": "Detectable",
}
_MAIN_NUMBERS = ("balanced_accuracy", "best_control_score", "effect", "adjusted_p_value")
_NEAR_MISSES = 5


def show(runs: Collection) -> Iterator[View]:
    if len(verdicts := _strongest_first(runs)):
        yield from _main_findings(runs, verdicts)
        yield _counts(verdicts)
        yield from _tables(verdicts)
        yield from figures.show(runs, verdicts[verdicts.verdict != TOO_LITTLE_DATA])
        yield from breakdowns.show(runs)


def _main_findings(runs: Collection, verdicts: pd.DataFrame) -> Iterator[Remark | Table]:
    """The features that are encoded, and then the few with the next best evidence."""
    for (level, encoder), own in _by_encoder(verdicts):
        counts = own.verdict.value_counts()
        found = (f"{counts.get(kind, 0)} {words.lower()}" for kind, words in _VERDICTS.items())
        on = ", on the languages that it saw" if (own.trained_on == "seen").any() else ""
        yield Remark(f"Features for {encoder}, by {level}{on}: {', '.join(found)}.")
        shown = own[own.verdict == ENCODED]
        if encoder != CHAR_NGRAMS and not runs.is_untrained(encoder):
            near = own[(own.verdict == NOT_SHOWN) & (own.adjusted_p_value < 1)]
            shown = own.loc[[*shown.index, *near.index[:_NEAR_MISSES]]]
        if len(shown):
            same = " (= " + shown.same_task_as.str.replace(";", ", ") + ")"
            cells = {
                "Task": shown.task + same.where(shown.same_task_as != "", ""),
                "Feature": shown.name,
                "Verdict": shown.verdict.map(_VERDICTS),
                **{_NUMBERS[column]: shown[column] for column in _MAIN_NUMBERS},
            }
            title = f"The strongest evidence for {encoder}"
            name, frame = f"strongest {level} {encoder}", pd.DataFrame(cells)
            yield Table(name, title, frame.dropna(axis=1, how="all"), is_main=True)


def _strongest_first(runs: Collection) -> pd.DataFrame:
    file, columns, key_length = VERDICTS
    # Every version has written the columns before `effect`.
    first = columns.index("effect")
    verdicts = runs.table(
        file, columns[:first], columns[:key_length], ["controls"], columns[first:]
    )
    for column in _NUMBERS:
        verdicts[column] = pd.to_numeric(verdicts[column], errors="coerce").astype(float)
    verdicts["site"] = verdicts.site.replace("", "residual")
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
        "Encoded: predicted beyond what ancestry, script and area explain. Not shown: that was not "
        "found, which does not show that it is absent.",
    )


def _tables(verdicts: pd.DataFrame) -> Iterator[Table]:
    for (level, encoder), own in _by_encoder(verdicts):
        headings = _TEXTS | _NUMBERS
        cells = own[list(headings)].dropna(axis=1, how="all").rename(columns=headings)
        cells["Verdict"] = own.verdict.map(_VERDICTS)
        cells["Not shown to beat"] = own.not_shown_to_beat.str.replace(";", ", ")
        same = ("same task as " + own.same_task_as.str.replace(";", ", ")).where(
            own.same_task_as != "", ""
        )
        cells["Note"] = (same + "; " + own.note).str.strip("; ")
        title = f"Verdicts for {encoder}, with each {level} held out"
        yield Table(f"verdicts {level} {encoder}", title, cells)
