"""The verdicts' figures: effects, scores beside the controls, and where the votes were right."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from jaxprobe.analyses.held_out.breakdowns import SEEN
from jaxprobe.analyses.held_out.verdicts import ENCODED
from jaxprobe.results import scores as arrange
from jaxprobe.results.collection import Collection
from jaxprobe.results.tables import Row
from jaxprobe.results.views import Dots, Figure, Heatmaps, Map, Panel, Ranked, Scale

# How many of the strongest features are named, and mapped, unless the report is given tasks.
_NAMED, _MAPPED = 16, 3
_EFFECT = "Partial correlation"
_AS_DOTS = {"effect": "value", "effect_low": "low", "effect_high": "high"}


def show(runs: Collection, tested: pd.DataFrame) -> Iterator[Figure]:
    """`tested` has the lines of verdicts.csv, with the strongest evidence first."""
    controls_of_any = set(tested.controls.str.split(";").explode())
    for (_, encoder), verdicts in tested.groupby(["condition", "encoder"]):
        if encoder in controls_of_any:
            continue
        named = verdicts
        if verdicts.effect.notna().any():
            named = verdicts.head(len(runs.choice.tasks) or _NAMED)
            yield from _effects(runs, verdicts, named)
        yield _controls(runs, named)
        for line in verdicts.head(len(runs.choice.tasks) or _MAPPED).itertuples():
            yield from _votes(runs, line)


def _titles(verdicts: pd.DataFrame) -> dict[str, str]:
    return {
        line["task"]: f"{'*' if line['verdict'] == ENCODED else ''}{line['task']} {line['name']}"
        for line in verdicts.to_dict("records")
    }


def _control_series(runs: Collection, line: pd.Series, metric: str) -> dict[str, pd.DataFrame]:
    """Each control's rows on the languages of an encoder's verdicts, by task."""
    beside = f"{line.condition} {runs.encoders[line.encoder]['label']}"
    rows = arrange.select(runs.results, metric=f"control_{metric}", condition=beside)
    if not len(rows):  # then the controls' own rows are on the same languages
        rows = arrange.select(
            runs.results, analysis="probe", metric=metric, condition=line.condition
        )
    best = rows.sort_values("value", kind="stable").drop_duplicates(
        ["encoder", "task"], keep="last"
    )
    series = {
        name: best[best.encoder == name].set_index("task") for name in line.controls.split(";")
    }
    return {arrange.in_words(name): own for name, own in series.items() if len(own)}


def _about(line: pd.Series) -> str:
    languages = ", on the languages that it saw" if line.trained_on == "seen" else ""
    return f"{line.encoder}{languages}, each {line.condition} held out"


def _effects(runs: Collection, own: pd.DataFrame, named: pd.DataFrame) -> Iterator[Figure]:
    first = own.iloc[0]
    level, encoder = first.condition, first.encoder
    lines = own.assign(marked=own.verdict == ENCODED).set_index("task").rename(columns=_AS_DOTS)
    series = {encoder: lines} | _control_series(runs, first, "effect")
    about = f"given ancestry, script and area ({_about(first)}), with 95% intervals."
    if len(own) > len(named):
        yield Figure(
            f"{level} held out effects {encoder}",
            f"The effect for all {len(own)} features, {about} Filled points are encoded.",
            Ranked(series, list(own.sort_values("effect").task[::-1]), "Feature, by rank", _EFFECT),
        )
    titles = _titles(named)
    shown = {name: lines[lines.index.isin(titles)].rename(titles) for name, lines in series.items()}
    yield Figure(
        f"{level} held out strongest effects {encoder}",
        f"The effect for the features with the strongest evidence, {about} * marks an encoded one.",
        Dots(shown, list(titles.values()), _EFFECT),
        is_main=True,
    )


def _controls(runs: Collection, verdicts: pd.DataFrame) -> Figure:
    first, titles = verdicts.iloc[0], _titles(verdicts)
    metric = SEEN if first.trained_on == "seen" else "balanced_accuracy"
    wanted = {"analysis": "probe", "head": "ridge", "metric": metric, "condition": first.condition}
    key = ["task", "encoder", "layer", "pooling", "site"]
    scores = arrange.select(runs.results, **wanted).merge(verdicts[key], on=key)
    series = {first.encoder: scores.set_index("task")}
    series |= _control_series(runs, first, "balanced_accuracy")
    return Figure(
        f"{first.condition} held out controls {first.encoder}",
        f"Features against their controls ({_about(first)}), at the layer of each verdict, with "
        "95% intervals. The strongest evidence comes first, and * marks an encoded feature.",
        Dots(
            {name: own[own.index.isin(titles)].rename(titles) for name, own in series.items()},
            list(titles.values()),
            "Balanced accuracy",
        ),
    )


def _votes(runs: Collection, line: Any) -> Iterator[Figure]:
    """One feature's held-out predictions, at the layer of its verdict."""
    key = Row("typology", line.task, "probe", line.encoder, line.layer, line.pooling, line.site)
    key = key._replace(head="ridge", condition=line.condition)
    votes, setups = runs.predictions(key.under("seen") if line.trained_on == "seen" else key)
    if not len(votes):
        return
    data = next(setup.data for setup in setups if "features" in setup.data)
    languages, names = votes.language.map(data["languages"]), data.get("family_names", {})
    votes = votes.astype({"label": str, "prediction": str}).assign(
        family=[(own["lineage"] or [own["name"] or own["entry"]])[0] for own in languages],
        latitude=[own["location"] and own["location"][0] for own in languages],
        longitude=[own["location"] and own["location"][1] for own in languages],
    )
    stem = f"{line.condition} held out {line.task}"
    feature = " ".join(filter(None, [line.task, line.name and f"({line.name})"]))
    about = f"Held-out predictions of {feature} by {line.encoder}, layer {line.layer}"
    is_right = votes.label == votes.prediction
    cells = is_right.groupby([votes.family.replace(names), votes.label])
    right, totals = cells.sum().unstack(), cells.size().unstack()
    order = totals.sum(axis=1).sort_values(ascending=False, kind="stable").index
    texts = right.map("{:.0f}/".format) + totals.map("{:.0f}".format)
    yield Figure(
        f"{stem} by family {line.encoder}",
        f"{about}: how many of each family's languages are right.",
        Heatmaps(
            [Panel("", (right / totals).loc[order], texts)],
            Scale("Share right", (0, 1)),
            "True value",
            "Family",
        ),
    )
    if len(located := votes.dropna(subset="latitude")):
        yield Figure(
            f"{stem} map {line.encoder}",
            f"{about}. The colour is the true value, and a cross is a wrong prediction. Grey marks "
            "where Glottolog has any language.",
            Map(located.astype({"latitude": float, "longitude": float})),
        )
