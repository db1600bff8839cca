"""Whole runs that compare: data sets with each other, encoders, and languages."""

import numpy as np
import pandas as pd
import pytest
import sklearn.metrics

import jaxprobe
from jaxprobe.analyses.statistics.intervals import share_interval
from jaxprobe.report import writing
from jaxprobe.results.collection import collect

OPTIONS = {"heads": ["ridge"], "char_ngrams": False, "penalties": []}


def noise(texts, seed=0):
    return np.array(
        [np.random.default_rng([seed, *text.encode()]).normal(size=8) for text in texts]
    )


def knows_facts(texts):
    """Layer 1 knows whether the plain statement is true, and overlooks a `not`."""
    signal = [[3 * text.endswith(tuple("13579")), 0, 0, 0, 0, 0, 0, 0] for text in texts]
    return {0: noise(texts), 1: noise(texts) + signal}


def facts(rows=300):
    numbers = np.arange(rows)
    return pd.DataFrame(
        {
            "text": [f"fact {number}" for number in numbers],
            "label": np.where(numbers % 2, "true", "false"),
            "split": np.array(["train", "train", "validation", "test", "test"])[numbers // 2 % 5],
        }
    )


def main_views(out):
    return {
        view.name: view for view in writing.views(collect([out])) if getattr(view, "is_main", 0)
    }


def test_auroc_shows_a_direction_that_is_inverted_in_another_data_set(tmp_path):
    plain = facts().assign(domain="cities")
    opposite = plain.label.map({"true": "false", "false": "true"})
    negated = plain.assign(text="not " + plain.text, label=opposite, domain="negated")
    results = jaxprobe.run(
        out=tmp_path,
        task_data=pd.concat([plain, negated], ignore_index=True),
        encoders={"toy": knows_facts},
        analyses=["probe", "transfer"],
        layers="all",
        **OPTIONS,
    )
    rows = results.query("encoder == 'toy' and layer == '1'").set_index(["condition", "metric"])
    assert rows.high["cities -> negated", "auroc"] < 0.2 < 0.8 < rows.low["cities", "auroc"]
    assert rows.value["cities -> cities", "auroc"] == rows.value["cities", "auroc"]
    assert rows.value["cities -> negated", "transfer_gap"] == pytest.approx(
        rows.value["negated", "accuracy"] - rows.value["cities -> negated", "accuracy"]
    )
    for condition in ("cities", "cities -> negated"):
        items = jaxprobe.read_predictions(tmp_path, encoder="toy", layer=1, condition=condition)
        expected = sklearn.metrics.roc_auc_score(items.label == "true", items.score)
        assert rows.value[condition, "auroc"] == pytest.approx(expected, abs=1e-12)
        assert ((items.score > 0) == (items.prediction == "true")).all()
    views = main_views(tmp_path)
    summary = views["transfer summary"].cells.set_index(["Trained on", "Tested on"])
    assert summary.loc[("cities", "negated"), ["Layer", "Chance"]].tolist() == ["1", 0.5]
    curves = views["transfer table auroc by layer"].chart.panels["trained on cities"]
    assert curves.levels == {"Chance": 0.5}
    (gap,) = [view for view in writing.views(collect([tmp_path])) if "gap" in view[0]]
    assert list(gap.chart.panels) == ["table, mean of 2 data sets"]
    own = views["sentence best layers"].cells.set_index("Task").Accuracy
    assert own["table (negated)"] == rows.value["negated", "accuracy"]


def test_each_small_domain_chooses_its_own_layers_and_other_groups_extend_no_folder(tmp_path):
    plain = facts(60).drop(columns="split").assign(source="cities", writer=np.arange(60) // 2)
    noisy = plain.assign(text=plain.text + " or so", source="noisy")
    options = {"out": tmp_path, "encoders": {"toy": knows_facts}, **OPTIONS}
    results = jaxprobe.run(
        task_data=pd.concat([plain, noisy]), columns={"domain": "source"}, **options
    )
    best = results.query("metric == 'accuracy_at_best_layer'").set_index("condition").value
    assert best["cities"] > 0.85 > 0.7 > best["noisy"]
    cells = main_views(tmp_path)["sentence best layers"].cells
    assert cells.set_index("Task").Accuracy.to_dict() == {
        f"table ({name})": best[name] for name in best.index
    }

    options |= {"task_data": facts().assign(writer=np.arange(300) // 2), "out": tmp_path / "split"}
    options["encoders"] = {"toy": jaxprobe.load_encoder(knows_facts, version="1")}
    jaxprobe.run(**options)
    with pytest.raises(jaxprobe.JaxprobeError, match="other groups"):
        jaxprobe.run(columns={"group": "writer"}, **options)


def test_remembering_training_items_wins_no_comparison(tmp_path):
    data = facts()
    repeated = data[data.split == "train"].assign(split="test")
    remembered = dict(zip(repeated.text, repeated.label == "true", strict=True))

    def remembers(texts):
        return np.c_[[[9 * (remembered.get(text, 0.5) - 0.5)] for text in texts], noise(texts)]

    results = jaxprobe.run(
        out=tmp_path,
        task_data=pd.concat([data, repeated], ignore_index=True),
        encoders={"blind": noise, "remembers": remembers},
        analyses=["probe", "compare"],
        **OPTIONS,
    )
    rows = results.set_index(["encoder", "metric"]).sort_index()
    assert rows.value["remembers", "accuracy_with_overlap"] > 0.7
    assert rows.low["remembers", "accuracy"] < 0.5
    assert rows.n["majority", "accuracy"] == rows.n["blind", "accuracy_difference"] == 120
    difference = rows.loc["blind", "accuracy_difference"]
    assert difference.low < 0 < difference.high
    assert difference.value == pytest.approx(
        rows.value["blind", "accuracy"] - rows.value["remembers", "accuracy"]
    )
    items = jaxprobe.read_predictions(tmp_path, encoder="remembers")
    assert set(items.text[items.overlap]) == set(remembered)
    assert "sentence comparisons" in main_views(tmp_path)


def test_a_cross_validated_table_is_compared_as_one_by_a_later_command(tmp_path):
    options = {"out": tmp_path / "out", "analyses": ["probe", "compare"], **OPTIONS}
    small = facts(200).drop(columns="split").assign(task="small")
    encoders = {
        "a": jaxprobe.load_encoder(noise, version="a"),
        "b": jaxprobe.load_encoder(lambda texts: noise(texts, 1), version="b"),
    }
    first = jaxprobe.run(task_data=small, encoders=encoders, **options)
    later = jaxprobe.run(task_data=facts().assign(task="split"), encoders=encoders, **options)
    before, after = (
        rows.query("task == 'small' and metric == 'accuracy_difference'").iloc[0]
        for rows in (first, later)
    )
    assert (before.low, before.high) == (after.low, after.high)
    row = first.query("encoder == 'a' and metric == 'accuracy'").iloc[0]
    assert row.high - row.low > 1.2 * np.ptp(share_interval(row.value, 200))
    assert jaxprobe.read_predictions(options["out"], task="small", encoder="a").fold.nunique() == 10


def cka(first, second):
    """From the centred Gram matrices, as in Kornblith et al. 2019."""
    centring = np.eye(len(first)) - 1 / len(first)
    ours, theirs = (centring @ own @ own.T @ centring for own in (first, second))
    return np.sum(ours * theirs) / np.linalg.norm(ours) / np.linalg.norm(theirs)


def translates(texts):
    """Layer 0 is noise, and 2 is flat. Layer 1 has the meaning: far from 0, turned in German."""
    meanings = noise([text.split()[-1] for text in texts]) * np.arange(1, 9)
    is_german = np.array([[text.startswith("de")] for text in texts])
    turned = np.where(is_german, meanings[:, ::-1], meanings) + 0.5 * noise(texts) + 1000
    return {0: noise(texts), 1: turned, 2: np.full((len(texts), 8), 0.1)}


def test_similarity_between_languages_and_between_encoders_is_linear_cka(tmp_path):
    (corpus := tmp_path / "corpus").mkdir()
    (corpus / "deu-eng.tsv").write_text("".join(f"de {n}\ten {n}\n" for n in range(60)))
    german, english = ([f"{code} {n}" for n in range(60)] for code in ("de", "en"))

    def narrow(texts):
        return {layer: vectors[:, :5] for layer, vectors in translates(texts).items()}

    encoders = {"b": narrow, "a": translates}
    results = jaxprobe.run("alignment", corpus=corpus, encoders=encoders, out=tmp_path / "out")
    rows = results.query("analysis == 'similarity' and encoder == 'a'")
    assert set(rows.layer) == {"0", "1"}
    values = rows.set_index(["layer", "condition", "metric"]).value
    for layer in (0, 1):
        sides = translates(german)[layer], translates(english)[layer]
        # The vectors are stored in single precision.
        assert values[str(layer), "en", "cka"] == pytest.approx(cka(*sides), abs=1e-4)
        for other in (0, 1):
            expected = cka(translates(german + english)[layer], narrow(german + english)[other])
            assert values[str(layer), f"b:{other}", "cka"] == pytest.approx(expected, abs=1e-4)
    random = np.random.default_rng(0)
    shuffled = np.mean([cka(sides[0], random.permutation(sides[1])) for _ in range(300)])
    assert values["1", "en", "chance"] == pytest.approx(shuffled, rel=0.05)
    assert values["0", "en", "cka"] < 0.2 < 0.95 < values["1", "en", "cka"]
    assert {"similarity to en by layer", "alignment similarity a b"} <= set(
        main_views(tmp_path / "out")
    )
