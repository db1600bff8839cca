"""With groups held out: each feature against its controls."""

from collections.abc import Iterator

from jaxprobe.analyses.held_out.verdicts import ENCODED, TOO_LITTLE_DATA
from jaxprobe.report import scores as arrange
from jaxprobe.report.collection import Collection
from jaxprobe.report.figures.plots import dots
from jaxprobe.report.figures.style import Drawing


def draw(runs: Collection) -> Iterator[Drawing]:
    tested = arrange.strongest_first(runs.verdicts[runs.verdicts.verdict != TOO_LITTLE_DATA])
    controls_of_any = set(tested.controls.str.split(";").explode())
    scores = arrange.select(runs.results, analysis="probe", metric="balanced_accuracy")
    scores = scores[(scores["head"] == "ridge") | (scores.layer == "")]
    for (level, encoder), verdicts in tested.groupby(["condition", "encoder"]):
        if encoder in controls_of_any:
            continue
        at_level = scores[scores.condition == level]
        key = ["task", "encoder", "layer", "pooling"]
        series = {str(encoder): at_level.merge(verdicts[key], on=key)}
        for control in verdicts.controls.iloc[0].split(";"):
            own = at_level[at_level.encoder == control].sort_values("value", kind="stable")
            series[control] = own.drop_duplicates("task", keep="last")
        titles = {
            line["task"]: f"{'*' * (line['verdict'] == ENCODED)}{line['task']} {line['name']}"
            for line in verdicts.to_dict("records")
        }
        yield Drawing(
            f"{level} held out controls {encoder}",
            f"Each feature against its controls ({encoder}, each {level} held out), with 95% "
            "intervals; the strongest evidence comes first. * marks an encoded feature. Encoders "
            "are at the layer chosen for each feature, which the verdicts allow for and these "
            "intervals do not.",
            dots(
                {name: own.set_index("task").rename(titles) for name, own in series.items()},
                list(titles.values()),
                "Balanced accuracy",
            ),
        )
