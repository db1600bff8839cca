import pandas as pd

from jaxprobe.report.terminal import print_parts, score_tables
from jaxprobe.results.tables import Row


def printed_lines(capsys, scores):
    rows = [
        Row("typology", task, "probe", "e", layer, "mean", head="mlp", seed=seed).scored(
            "macro_f1", value, 9
        )
        for (task, layer, seed), value in scores.items()
    ]
    print_parts(list(score_tables(pd.DataFrame(rows).assign(collapsed=False))))
    return [line.split() for line in capsys.readouterr().out.splitlines()]


def test_it_shows_the_highest_layer_averaged_over_seeds(capsys):
    lines = printed_lines(
        capsys, {("81A", "9", 0): 0.1, ("81A", "12", 0): 0.5, ("81A", "12", 1): 0.7}
    )
    assert ["task", "layer", "12"] in lines
    assert ["81A", "0.600"] in lines
    assert lines.index(["9", "0.100"]) < lines.index(["12", "0.600"])


def test_a_layer_that_lacks_a_task_gets_no_mean(capsys):
    lines = printed_lines(
        capsys, {("81A", "1", 0): 0.2, ("81A", "2", 0): 0.4, ("87A", "2", 0): 0.8}
    )
    assert ["1"] in lines
    assert ["2", "0.600"] in lines
