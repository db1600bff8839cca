"""The tables that open the report: what was run, the main result, and the verdicts."""

from collections.abc import Iterator

import pandas as pd

from jaxprobe.analyses.held_out.verdicts import ENCODED, NOT_SHOWN, TOO_LITTLE_DATA
from jaxprobe.report import scores as arrange
from jaxprobe.report.collection import Collection
from jaxprobe.report.published import published
from jaxprobe.report.tables.table import Table

_VERDICTS = {ENCODED: "Encoded", NOT_SHOWN: "Not shown", TOO_LITTLE_DATA: "Too little data"}
_VERDICT_TEXTS = {"task": "Task", "name": "Feature", "verdict": "Verdict", "layer": "Layer"}
_VERDICT_NUMBERS = {
    "balanced_accuracy": "Score",
    "best_control_score": "Best control",
    "adjusted_p_value": "Adjusted p",
}
_NOTES = {
    "typology": "nearest_relative copies the partner language's value, with no encoder. To match "
    "it shows no more than recognising a relative.",
    "sentence": "A task counts once for each language. The paper's own values are not available, "
    "so none stand beside these.",
}


def encoders(runs: Collection) -> Table:
    lines = [
        {
            "Encoder": name,
            "Source": one["source"]
            + f"@{(one.get('revision') or '')[:8]}" * bool(one.get("revision")),
            "Runs in": one["backend"],
            "Arithmetic": one["arithmetic"],
            "Layers": one["depth"],
            "Sentences skipped": one.get("sentences_skipped", 0),
            "Sentences cut": one.get("sentences_truncated", 0),
        }
        for name, one in runs.encoders.items()
    ]
    return Table("encoders", "Encoders", pd.DataFrame(lines))


def main_results(runs: Collection) -> Iterator[Table]:
    for design, scores in arrange.headline_scores(runs.results).items():
        everything = arrange.main_readouts(design, scores)
        if not len(shared := arrange.shared_cells(everything)):
            continue
        metric, note = arrange.METRIC_NAMES[scores.metric.iloc[0]], _NOTES.get(design, "")
        cells = arrange.means(shared, "series").to_frame(metric)
        theirs = shared.assign(value=published(runs, shared))
        complete = theirs.value.notna().groupby(theirs.series).transform("all")
        if complete.any():
            cells["Published"] = arrange.means(theirs[complete], "series")
            note += " Published: Choenni & Shutova 2022, on 10,000 Tatoeba sentences a language."
        if left_out := arrange.cell_count(everything) - arrange.cell_count(shared):
            note += f" {left_out} tasks that some encoder lacks are left out."
        title = f"{design.capitalize()}: mean over {arrange.cell_count(shared)} tasks"
        cells = cells.rename_axis("Encoder or baseline").reset_index()
        yield Table(f"{design} summary", title, cells, note.strip())


def verdict_counts(runs: Collection) -> Iterator[Table]:
    if len(verdicts := runs.verdicts):
        counts = pd.crosstab([verdicts.condition, verdicts.encoder], verdicts.verdict)
        counts = counts.reindex(columns=list(_VERDICTS), fill_value=0).rename(columns=_VERDICTS)
        yield Table(
            "verdict counts",
            "Features by verdict",
            counts.rename_axis(["Held out", "Encoder"]).reset_index(),
            "Encoded: significant, and above every control. Not shown: no evidence either way.",
        )


def verdicts(runs: Collection) -> Iterator[Table]:
    ranked = arrange.strongest_first(runs.verdicts)
    for (level, encoder), own in ranked.groupby(["condition", "encoder"]):
        cells = own[list(_VERDICT_TEXTS)].rename(columns=_VERDICT_TEXTS)
        cells["Verdict"] = own.verdict.map(_VERDICTS)
        for column, heading in _VERDICT_NUMBERS.items():
            cells[heading] = pd.to_numeric(own[column], errors="coerce").astype(float)
        cells["Not shown to beat"] = own.not_shown_to_beat.str.replace(";", ", ")
        same = ("same task as " + own.same_task_as.str.replace(";", ", ")).where(
            own.same_task_as != "", ""
        )
        cells["Note"] = (same + "; " + own.note).str.strip("; ")
        title = f"Verdicts for {encoder}, with each {level} held out"
        yield Table(f"verdicts {level} {encoder}", title, cells)
