import json
import zipfile

import numpy as np
import pandas as pd
import pytest
import sklearn.metrics

import jaxprobe
from jaxprobe import JaxprobeError
from jaxprobe.analyses.held_out import ridge
from jaxprobe.analyses.held_out.tasks.source import named_features
from jaxprobe.data.corpora import public as public_corpora
from jaxprobe.data.corpora.files import read_corpus
from jaxprobe.data.labels import features as labels
from jaxprobe.data.languages import three_letter_code
from jaxprobe.runs.configs import load_configs
from jaxprobe.runs.experiments import load_experiments
from tests.runs import toy_world
from tests.support import SHARED, command, needs_shared


@pytest.fixture
def run(tmp_path):
    files = toy_world.write(tmp_path)

    def run(out="out", **overrides):
        """Returns the results, and the verdicts by encoder and task."""
        defaults = {"encoders": {"knows": toy_world.encoder(12)}, "char_ngrams": False}
        options = files | defaults | {"held_out.draws": 999} | overrides
        results = jaxprobe.run("world", out=tmp_path / out, **options)
        verdicts = pd.read_csv(tmp_path / out / "verdicts.csv", keep_default_na=False)
        return results, verdicts.set_index(["encoder", "task"])

    return run


def test_only_a_feature_that_crosses_families_is_encoded(run, tmp_path):
    encoders = {"knows": toy_world.encoder(12), "blind": toy_world.encoder(0)}
    results, verdicts = run(encoders=encoders)
    assert verdicts.verdict.to_dict() == {
        ("knows", "order"): "encoded",
        ("knows", "inherited"): "not_shown",
        ("knows", "rare"): "too_little_data",
        ("blind", "order"): "not_shown",
        ("blind", "inherited"): "not_shown",
        ("blind", "rare"): "too_little_data",
    }
    assert verdicts.layer["knows", "order"] == "1"
    assert "redrawn_labels" in verdicts.not_shown_to_beat["blind", "order"]

    scores = results.query("analysis == 'probe' and metric == 'balanced_accuracy'")
    assert set(scores.encoder) == {*encoders, "majority", "nearest_relative", "script"}
    assert set(zip(scores.condition, scores.n, strict=True)) == {("family", 36)}
    assert ((scores.low <= scores.value) & (scores.value <= scores.high)).all()
    for row in scores[scores.encoder != "majority"].itertuples():
        key = {"task": row.task, "encoder": row.encoder, "layer": row.layer}
        votes = jaxprobe.read_predictions(tmp_path / "out", **key)
        assert sorted(votes.language) == sorted(toy_world.CODES)
        expected = sklearn.metrics.balanced_accuracy_score(votes.label, votes.prediction)
        assert row.value == pytest.approx(expected)

    compared = results.query("analysis == 'compare' and task == 'order'")
    compared = compared.set_index(["condition", "metric"])
    assert compared.high["family knows:1", "balanced_accuracy_difference"] < 0
    assert compared.value["family knows:1", "q_value"] < 0.05
    assert compared.value["family knows:0", "p_value"] == 1


def test_holding_out_languages_rewards_ancestry_and_gives_no_verdict(run):
    results, verdicts = run(layers=[0], held_out={"levels": ["language", "genus", "family"]})
    scores = results.query("task == 'inherited' and metric == 'balanced_accuracy' and layer != '1'")
    scores = scores.set_index(["encoder", "condition"]).value
    assert scores["nearest_relative", "language"] == 1
    assert scores["knows", "language"] > scores["knows", "family"] + 0.15
    lines = verdicts.set_index("condition", append=True).verdict.sort_index()
    assert lines["knows", "order"].to_dict() == {
        "family": "encoded",
        "genus": "not_tested",
        "language": "not_tested",
    }
    assert lines["knows", "inherited", "family"] == "not_shown"


def test_the_verdict_is_at_half_the_depth_unless_layers_are_searched(run):
    encoders = {"late": toy_world.encoder(12, knowing=4)}
    fixed, verdicts = run(encoders=encoders, layers=[4])
    assert tuple(verdicts.loc[("late", "order"), ["layer", "verdict"]]) == ("2", "not_shown")
    searched, verdicts = run("searched", encoders=encoders, **{"held_out.search_layers": True})
    assert tuple(verdicts.loc[("late", "order"), ["layer", "verdict"]]) == ("4", "encoded")
    few, many = (
        rows[rows.metric == "layer_effect"].set_index(["task", "layer"])[["value", "low", "high"]]
        for rows in (fixed, searched)
    )
    assert len(few) < len(many)
    pd.testing.assert_frame_equal(few, many.loc[few.index])


def test_features_named_beforehand_are_the_only_ones_corrected_for(run):
    _, among_all = run()
    _, named = run("named", tasks=["inherited"], **{"held_out.features": "order"})
    assert named.verdict["knows"].to_dict() == {"order": "encoded", "inherited": "not_tested"}
    assert named.effect["knows", "inherited"] != ""
    least = [float(one.detectable_effect["knows", "order"]) for one in (named, among_all)]
    assert least[0] < least[1]
    with pytest.raises(JaxprobeError, match=r"held_out\.features was None"):
        run(**{"held_out.features": "order"})


def test_a_narrower_second_run_cannot_inflate_a_verdict(run):
    search = {"held_out.search_layers": True}
    whole, verdicts = run(**search)
    again, narrowed = run(tasks=["order"], layers=[1], **search)
    pd.testing.assert_frame_equal(again, whole)
    pd.testing.assert_frame_equal(narrowed, verdicts)
    _, alone = run("alone", tasks=["order"], layers=[1], **search)
    least = [float(one.detectable_effect["knows", "order"]) for one in (alone, verdicts)]
    assert least[0] < least[1]


def test_a_second_run_fits_nothing_again(run, monkeypatch):
    first, _ = run()
    monkeypatch.delattr(ridge, "sweep")
    pd.testing.assert_frame_equal(run()[0], first)


def test_the_verdict_rests_on_the_seen_languages_alone(run, tmp_path):
    seen = [code for code in toy_world.CODES[:30] if code not in ("nl", "it", "cs")]
    by_encoder = {"knows": {"pretraining_languages": ["English", *seen[1:]]}}
    results, verdicts = run(layers=[1], by_encoder=by_encoder)
    for name, languages in {"seen": seen, "unseen": set(toy_world.CODES) - set(seen)}.items():
        votes = jaxprobe.read_predictions(
            tmp_path / "out", task="order", condition=f"family {name}"
        )
        assert sorted(votes.language) == sorted(languages)
        rows = results[(results.metric == f"balanced_accuracy_{name}") & (results.task == "order")]
        expected = sklearn.metrics.balanced_accuracy_score(votes.label, votes.prediction)
        assert (rows.value.item(), rows.n.item()) == (pytest.approx(expected), len(votes))
    _, alone = run("alone", layers=[1], languages=seen)
    assert list(verdicts.verdict) == list(alone.verdict)
    for column in ("languages", "balanced_accuracy", "best_control_score", "effect", "effect_low"):
        ours, theirs = (pd.to_numeric(one[column]) for one in (verdicts, alone))
        np.testing.assert_allclose(ours, theirs, atol=1e-3)
    with pytest.raises(JaxprobeError, match="the same pretraining_languages"):
        run()
    with pytest.raises(JaxprobeError, match="'Englsh' is not a language"):
        run(**{"held_out.pretraining_languages": ["Englsh"]})


def test_an_encoder_that_saw_too_few_languages_gets_scores_and_no_verdict(run):
    results, verdicts = run(layers=[1], **{"held_out.pretraining_languages": ["haw"]})
    assert set(verdicts.verdict) == {"too_little_data"}
    assert len(results.query("encoder == 'knows' and metric == 'balanced_accuracy'")) == 2


@pytest.mark.parametrize(("reads_script", "agreement"), [(False, 1), (True, 0)])
def test_two_scripts_are_held_out_together_and_compared(run, tmp_path, reads_script, agreement):
    cyrillic = str.maketrans("abcdefghx", "абвгдежзх")
    for code in ["en", "es", "cs"]:
        text = (tmp_path / "corpus" / f"{code}.txt").read_text().translate(cyrillic)
        (tmp_path / "corpus" / f"{code}_Cyrl.txt").write_text(text, "utf-8")

    def vectors(texts, language):
        order = toy_world.ORDER[language.split("-")[0]] ^ (reads_script and not texts[0].isascii())
        return np.random.default_rng(0).normal(size=(len(texts), 4)) + 9 * order

    encoders = {"own": jaxprobe.load_encoder(vectors, version=str(reads_script))}
    results, _ = run(tasks=["order"], encoders=encoders)
    (row,) = results[results.metric == "script_agreement"].itertuples()
    assert (row.value, row.n) == (agreement, 3)


def test_a_long_list_of_languages_goes_to_a_file(run, tmp_path):
    run(layers=[1], matches=[f"{code}=" for code in toy_world.CODES[:10]])
    notes = pd.read_csv(tmp_path / "out" / "language_notes.csv")
    assert list(notes.language[notes.note == "Left out: by matches"]) == toy_world.CODES[:10]
    notices = json.loads((tmp_path / "out" / "run.json").read_text())["notices"]
    assert sum(notice.endswith("and 2 more. See language_notes.csv.") for notice in notices) == 1


def test_missing_labels_leave_languages_out_of_a_feature(run, tmp_path):
    table = pd.read_csv(path := tmp_path / "labels.csv")
    table.loc[[0, 5, 10, 15], "order"] = "unclear"
    table.to_csv(path, index=False)
    for missing, expected in {"": (36, 3), "unclear": (32, 2)}.items():
        _, verdicts = run(f"out {missing}", tasks=["order"], layers=[1], missing_labels=[missing])
        assert tuple(verdicts.loc[("knows", "order"), ["languages", "classes"]]) == expected


def test_other_labels_or_languages_are_refused(run, tmp_path):
    run(layers=[1])
    with pytest.raises(JaxprobeError, match="their sentences differ: fi"):
        run(matches=["fi="])
    with pytest.raises(JaxprobeError, match=r"held_out\.min_groups was 3"):
        run(**{"held_out.min_groups": 4})
    toy_world.write(tmp_path, toy_world.ORDER | {"fi": 1 - toy_world.ORDER["fi"]})
    with pytest.raises(JaxprobeError, match="other values for order"):
        run()


def test_a_trained_head_finds_the_same_layer_and_serves_mdl_leace_and_loading(run, tmp_path):
    options = {"analyses": ["probe", "mdl", "leace"], "probe": {"learning_rate": 0.05}}
    results, _ = run(tasks=["order"], heads=["linear"], **options)
    scores = results.query("head == 'linear' and condition == 'family'")
    scores = scores.set_index(["analysis", "metric", "layer"]).value
    assert scores["probe", "balanced_accuracy", "1"] > 0.9
    assert scores["probe", "balanced_accuracy", "0"] < 0.7
    assert scores["leace", "balanced_accuracy_before", "1"] > 0.9
    assert scores["leace", "balanced_accuracy", "1"] < 0.7
    assert scores["mdl", "compression", "1"] > 1.1 > scores["mdl", "compression", "0"]
    blocks = results.query("metric == 'block_bits' and layer == '1'").n
    assert (blocks % 36 == 0).all()  # whole families, of three languages with 12 sentences each
    probe = jaxprobe.load_probe(tmp_path / "out", layer=1, condition="family et/0")
    assert probe.weights["kernel0"].shape == (2, 16)


def test_the_command_adds_every_control(tiny_bert, tmp_path, capsys):
    files = toy_world.write(tmp_path)
    flags = [f"--{key}={path}" for key, path in files.items()]
    flags += [f"--encoders=tiny={tiny_bert}", "--layers=top", f"--out={tmp_path / 'out'}"]
    assert command("run", "--config=world", *flags) == 0
    assert "Features for tiny, by family: 0 encoded" in capsys.readouterr().out
    verdicts = pd.read_csv(tmp_path / "out" / "verdicts.csv").set_index(["encoder", "task"])
    controls = verdicts.controls["tiny", "order"]
    assert controls == "majority;nearest_relative;script;char_ngrams;random:tiny"
    assert verdicts.effect[["tiny", "random:tiny", "char_ngrams"]].count() == 6
    before = (tmp_path / "out" / "verdicts.csv").read_bytes()
    flags += ["--set=char_ngrams=false", "--set=held_out.random_control=false"]
    assert command("run", "--config=world", *flags) == 0
    assert (tmp_path / "out" / "verdicts.csv").read_bytes() == before


def test_data_is_downloaded_once_when_none_is_named(run, server, monkeypatch, tmp_path):
    files = {}
    for path in (tmp_path / "corpus").iterdir():
        rows = [f"{id_}\t{text}" for id_, text in enumerate(path.read_text().splitlines())]
        name = f"{three_letter_code(path.stem)}_Latn/dev.tsv"
        files[name] = "\n".join(["index_id\ttext", *rows]).encode()
    with zipfile.ZipFile(server.root / "sib200", "w") as archive:
        for name, content in files.items():
            archive.writestr(f"sib-200/data/annotated/{name}", content)
    monkeypatch.setitem(public_corpora.ARCHIVES, "sib200", f"{server.url}/sib200")
    monkeypatch.setattr(public_corpora, "SIB_CHECKSUM", public_corpora.sib_checksum(files))
    monkeypatch.setitem(labels.DATASETS, "wals", server.url)
    languages = [f"w{code},{code},F{family}" for code, family in toy_world.FAMILY.items()]
    values = [f"{code},w{code},83A,{value + 1}" for code, value in toy_world.ORDER.items()]
    for name, lines in {
        "languages.csv": ["ID,ISO639P3code,Family", *languages],
        "values.csv": ["ID,Language_ID,Parameter_ID,Value", *values],
        "parameters.csv": ["ID,Name", "83A,Order of Object and Verb"],
    }.items():
        (server.root / name).write_text("\n".join(lines))
    for _ in range(2):
        _, verdicts = run(corpus=None, labels=None, layers=[1])
    assert verdicts.name["knows", "83A"] == "Order of Object and Verb"
    assert len(server.requested) == 4
    record = json.loads((tmp_path / "out" / "run.json").read_text())
    assert record["data"]["languages"]["fi"]["entry"] == "wfi"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"tasks": ["ordre"]}, "order"),
        ({"tasks": ["rare"]}, "No feature has enough data"),
        ({"languages": ["en", "fi"]}, "Only 2 languages"),
        ({"held_out.levels": ["clan"]}, "a level is family"),
        ({"held_out.test": "controls"}, r"remove held_out\.test"),
        ({"held_out.features": "word_order"}, "list the features"),
        ({"held_out.features": ["ordre"]}, "order"),
        ({"analyses": ["geometry"]}, "analysis"),
        ({"matches": ["fi=nowhere"]}, "no language with that id"),
    ],
)
def test_bad_input_is_refused(run, overrides, message):
    with pytest.raises(JaxprobeError, match=message):
        run(**overrides)


@needs_shared
def test_word_order_is_what_wals_and_grambank_call_so():
    wals = pd.read_csv(SHARED / "wals" / "parameters.csv")
    grambank = pd.read_csv(SHARED / "grambank" / "parameters.csv.xz")
    known = labels.Labels({}, {feature: {} for feature in [*wals.ID, *grambank.ID]})
    expected = [*wals.ID[wals.Area == "Word Order"], *grambank.ID[grambank.Word_Order.notna()]]
    assert named_features(known, ["word_order"]) == expected


@needs_shared
def test_real_languages_get_their_standard_varieties():
    files = {"corpus": SHARED / "tatoeba" / "wide", "labels": SHARED / "wals"}
    (experiment,) = load_experiments(load_configs("world", files))
    entries = {code: one["entry"] for code, one in experiment.data["languages"].items()}
    standard = {"de": "ger", "it": "ita", "es": "spa", "sv": "swe", "mr": "mhi", "ar": "ams"}
    assert {code: entries.get(code, entry) for code, entry in standard.items()} == standard
    assert len(set(entries.values())) == len(entries)
    assert "eo" not in entries


@needs_shared
def test_sib200_keeps_translations_scripts_and_creoles_together():
    files = {"corpus": SHARED / "sib200", "labels": SHARED / "wals", "sentences": 10}
    (experiment,) = load_experiments(load_configs("world", files))
    level, halves = experiment.tasks[0].level, experiment.tasks[0].halves
    group = dict(zip(level.atlas.codes, level.groups, strict=True))
    assert group["ht"] == group["pap"] == group["tpi"] == group["fr"] != group["fi"]
    assert group["arb-Latn"] == group["arb-Arab"]
    pairs = read_corpus(files["corpus"], ["en", "fi"]).parallel("en", "fi")
    finnish = dict(zip(*pairs, strict=True))
    for half in (0, 1):
        en, fi = ([halves.sentences[r].text for r in halves.rows_of(c, half)] for c in ("en", "fi"))
        assert {finnish[text] for text in en} == set(fi)
        assert len(fi) == 5
