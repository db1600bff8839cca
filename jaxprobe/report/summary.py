"""The tables that end a run in the terminal."""

from collections.abc import Sequence

import pandas as pd
from rich.console import Console

from jaxprobe.data.task_data import ENOUGH_TEST_SENTENCES
from jaxprobe.report.scores import (
    by_task,
    headline_scores,
    highest_layers,
    in_layer_order,
    pivot,
)
from jaxprobe.report.terminal import print_table
from jaxprobe.report.verdicts import print_verdicts


def print_summary(
    results: pd.DataFrame, notices: Sequence[str], verdicts: pd.DataFrame | None = None
) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    printers = {"typology": _print_paired, "sentence": _print_sentence}
    for design, scores in headline_scores(results).items():
        printers.get(design, _print_held_out)(console, scores)
    if verdicts is not None:
        print_verdicts(console, verdicts)
    if others := [name for name in results.analysis.unique() if name != "probe"]:
        console.print(f"Also in results.csv: {', '.join(others)}.", soft_wrap=True)
    for notice in notices:
        console.print(f"Note: {notice}", soft_wrap=True)


def _print_paired(console: Console, scores: pd.DataFrame) -> None:
    table = by_task(highest_layers(scores, "\n"))
    table.loc["mean"] = table.mean(skipna=False)
    print_table(console, "Macro-F1 by task", table)
    _print_by_layer(console, "Mean macro-F1 by layer", scores)


def _print_sentence(console: Console, scores: pd.DataFrame) -> None:
    """A table for each language, so that every score stands beside its baselines."""
    for language, own in highest_layers(scores, "\n").groupby("language"):
        small = own[own.n < ENOUGH_TEST_SENTENCES]
        starred = set(zip(small.task, small.series, strict=True))
        print_table(console, f"Accuracy in {language}", pivot(own, "task"), starred)
    _print_by_layer(console, "Mean accuracy by layer", scores)
    if (scores.n < ENOUGH_TEST_SENTENCES).any():
        console.print(f"* Too small: under {ENOUGH_TEST_SENTENCES} test sentences.")


def _print_held_out(console: Console, scores: pd.DataFrame) -> None:
    level = scores.condition.iloc[0]
    overall = pivot(highest_layers(scores, " "), "task").mean(skipna=False).rename_axis("probe")
    title = f"Mean balanced accuracy over {scores.task.nunique()} features, by {level}"
    print_table(console, title, overall.to_frame("mean"))
    _print_by_layer(console, "The same by layer", scores)


def _print_by_layer(console: Console, title: str, scores: pd.DataFrame) -> None:
    """Only cells that have every task get a mean: others would not be comparable."""
    layered = scores[scores.layer != ""]
    if layered.groupby("series").layer.nunique().max() > 1:
        by_layer = pivot(layered, ["layer", "task", "language"]).groupby(level="layer")
        complete = by_layer.count() == len(layered.groupby(["task", "language"]))
        print_table(console, title, in_layer_order(by_layer.mean().where(complete)))
