"""The verdicts' figures: effects, scores beside the controls, and where the votes were right."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from jaxprobe.analyses.held_out.judging import ENCODED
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
    for (level, encoder), verdicts in tested.groupby(["condition", "encoder"]):
        if encoder in controls_of_any:
            continue
        named = verdicts
        if verdicts.effect.notna().any():
            named = verdicts.head(len(runs.choice.tasks) or _NAMED)
            yield from _effects(tested[tested.condition == level], verdicts, named)
        yield _controls(runs, named)
        for line in verdicts.head(len(runs.choice.tasks) or _MAPPED).itertuples():
            yield from _votes(runs, line)


def _titles(verdicts: pd.DataFrame) -> dict[str, str]:
    return {
        line["task"]: f"{'*' * (line['verdict'] == ENCODED)}{line['task']} {line['name']}"
        for line in verdicts.to_dict("records")
    }


def _effects(tested: pd.DataFrame, own: pd.DataFrame, named: pd.DataFrame) -> Iterator[Figure]:
    level, encoder, controls = own.iloc[0][["condition", "encoder", "controls"]]
    tested = tested.assign(marked=tested.verdict == ENCODED).set_index("task")
    series = {
        name: tested[tested.encoder == name].rename(columns=_AS_DOTS)
        for name in (encoder, *controls.split(";"))
        if name in set(tested.encoder)
    }
    about = (
        f"given ancestry, script and area ({encoder}, each {level} held out). Each encoder is at "
        "the layer with its best evidence, and the 95% intervals allow for that choice."
    )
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
    )


def _controls(runs: Collection, verdicts: pd.DataFrame) -> Figure:
    level, encoder, controls = verdicts.iloc[0][["condition", "encoder", "controls"]]
    scores = arrange.select(
        runs.results, analysis="probe", metric="balanced_accuracy", condition=level
    )
    scores = scores[(scores["head"] == "ridge") | (scores.layer == "")]
    key, titles = ["task", "encoder", "layer", "pooling"], _titles(verdicts)
    series = {encoder: scores.merge(verdicts[key], on=key)}
    for control in controls.split(";"):
        own = scores[scores.encoder == control].sort_values("value", kind="stable")
        series[control] = own.drop_duplicates("task", keep="last")
    return Figure(
        f"{level} held out controls {encoder}",
        f"Features against their controls ({encoder}, each {level} held out), with 95% "
        "intervals; the strongest evidence comes first. * marks an encoded feature. Encoders "
        "are at the layer chosen for each feature, which the verdicts allow for and these "
        "intervals do not.",
        Dots(
            {name: own.set_index("task").rename(titles) for name, own in series.items()},
            list(titles.values()),
            "Balanced accuracy",
        ),
    )


def _votes(runs: Collection, line: Any) -> Iterator[Figure]:
    """One feature's held-out predictions, at the layer of its verdict."""
    key = Row("typology", line.task, "probe", line.encoder, line.layer, line.pooling, head="ridge")
    votes, setups = runs.predictions(key.under(line.condition))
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
            [Panel("", (right / totals).loc[order], texts)], Scale("Share right"), "True value"
        ),
    )
    if len(located := votes.dropna(subset="latitude")):
        yield Figure(
            f"{stem} map {line.encoder}",
            f"{about}. The colour is the true value, and a cross is a wrong prediction. Grey marks "
            "where Glottolog has any language.",
            Map(located.astype({"latitude": float, "longitude": float})),
        )
