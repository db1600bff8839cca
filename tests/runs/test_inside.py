"""Sites, sparse probes, language neurons and the logit lens, through whole runs."""

import itertools
import shutil
import zlib

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy

import jaxprobe
from jaxprobe import JaxprobeError
from jaxprobe.analyses.causal.lens import script_of
from jaxprobe.data import SAMPLE_FOLDER
from jaxprobe.probes.calculation import Calculation
from tests.docs.test_pages import code_blocks, page
from tests.encoders.in_pytorch import Reference
from tests.support import devices

SPLITS = ["train", "train", "train", "validation", "test"]
INSIDE = {
    "analyses": ["probe", "sparse", "language_neurons", "lens"],
    "site": ["attention", "neurons"],
    "layers": [1, 3],
    "neuron_counts": [2],
    "lens_sentences": 1000,
}
FILES = ("neurons.csv", "language_neurons.csv", "lens_scripts.csv")


def run(table, encoder, out, **settings):
    settings = {"heads": ["ridge"], "penalties": [], "char_ngrams": False} | settings
    return jaxprobe.run(task_data=table, encoders=[encoder], out=out, report=False, **settings)


def planted(texts):
    """Unit 7 tells odd from even. Unit 3 does so far more clearly, but only in test rows."""
    numbers = np.array([zlib.crc32(text.encode()) for text in texts])
    noise = np.array([np.random.default_rng(number).normal(size=400) for number in numbers])
    signal, is_odd = noise.copy(), np.array([text.endswith("odd") for text in texts])
    signal[:, 7] += 6 * is_odd
    signal[:, 3] += 100 * is_odd * [text.startswith("test") for text in texts]
    return {0: noise, 1: signal}


def parities(count):
    splits, labels = np.resize(SPLITS, count), np.resize(["even", "odd"], count)
    texts = [f"{splits[n]} {n} {labels[n]}" for n in range(count)]
    return pd.DataFrame({"text": texts, "label": labels, "split": splits})


def test_sparse_finds_a_planted_unit_from_training_rows_alone(tmp_path):
    table = parities(500)
    results = run(table, planted, tmp_path, analyses=["sparse"], neuron_counts=[1, 4])
    scores = results.query("analysis == 'sparse' and metric == 'accuracy'")
    scores = scores.set_index(["layer", "condition"]).value
    assert set(scores["1"].index) == {"1", "4"}
    assert scores["1", "1"] > 0.95 and scores["0"].max() < 0.65
    train = table[table.split == "train"]
    means = pd.DataFrame(planted(list(train.text))[1]).groupby(train.label.to_numpy()).mean()
    expected = (means.loc["odd"] - means.loc["even"]).abs().nlargest(4)
    ranking = pd.read_csv(tmp_path / "neurons.csv").query("layer == 1")
    assert ranking.neuron.tolist() == expected.index.tolist()
    assert ranking.iloc[0][["rank", "neuron", "highest_for"]].tolist() == [1, 7, "odd"]
    np.testing.assert_allclose(ranking.difference, expected, rtol=1e-4)


def test_each_fold_chooses_its_own_units(tmp_path):
    """The best 16 of 400 on all these rows would make noise look like an answer."""
    table = parities(100).drop(columns="split")
    results = run(table, planted, tmp_path, analyses=["sparse"], neuron_counts=[16])
    scores = results.query("analysis == 'sparse' and metric == 'accuracy'").set_index("layer").value
    assert scores["0"] < 0.65 < 0.9 < scores["1"]


def words():
    """The first word of each sentence, with a label that means nothing."""
    rows = []
    for language in ("it", "ru"):
        lines = (SAMPLE_FOLDER / f"{language}.txt").read_text("utf-8").splitlines()
        for text, split in zip(sorted(lines, key=len)[:20], itertools.cycle(SPLITS)):
            end = len(text.split()[0])
            rows.append((text, 0, end, f"w{len(rows) % 2}", language, split))
    return pd.DataFrame(rows, columns=["text", "start", "end", "label", "language", "split"])


def run_inside(model, folder, device_count):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("jaxprobe.runs.workbench.select_devices", lambda _: devices(device_count))
        settings = {"cache_dir": str(folder / "cache"), "tokens_per_device": 256}
        return run(words(), str(model), folder / "out", **INSIDE, **settings)


@pytest.fixture(scope="module")
def tiny_bert(tiny_bert, tmp_path_factory):
    """Its neurons are made to fire seldom, as a trained model's do."""
    folder = shutil.copytree(tiny_bert, tmp_path_factory.mktemp("seldom") / "model")
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    lower = {name: bias - 2 for name, bias in tensors.items() if "intermediate.dense.bias" in name}
    safetensors.numpy.save_file(tensors | lower, folder / "model.safetensors")
    return folder


@pytest.fixture(scope="module")
def inside(tiny_bert, tmp_path_factory):
    folder = tmp_path_factory.mktemp("inside")
    return folder / "out", run_inside(tiny_bert, folder, 1), Reference(tiny_bert, causal=False)


@pytest.mark.parametrize("site", INSIDE["site"])
def test_a_run_probes_a_words_own_site(inside, site):
    out, _, reference = inside
    table, key = words().query("language == 'ru'"), {"site": site, "layer": 3, "language": "ru"}
    vectors = np.array(
        [
            reference.sites(row.text)[3, site][reference.tokens(row.text, (0, row.end))[1]].mean(0)
            for row in table.itertuples()
        ]
    )
    probe = jaxprobe.load_probe(out, **key)
    expected = vectors[table.split == "train"].mean(0)
    np.testing.assert_allclose(probe.weights["input_mean"][0], expected, atol=1e-4)


def test_sparse_reads_the_neurons_unless_a_site_is_named(inside, tiny_bert, tmp_path):
    settings = {"layers": [0, 3], "neuron_counts": [2], "tokens_per_device": 256}
    results = run(words(), str(tiny_bert), tmp_path, analyses=["sparse"], **settings)
    unnamed, named = (rows.query("analysis == 'sparse'") for rows in (results, inside[1]))
    assert set(zip(unnamed.layer, unnamed.site, strict=True)) == {("3", "neurons")}
    assert set(named.site) == {"attention", "neurons"}


def test_the_lens_at_the_top_is_the_models_output(inside):
    _, results, reference = inside
    table = words().query("language == 'ru'")
    parts = [
        reference.predictions(row.text, "pll_word_l2r", (0, row.end)) for row in table.itertuples()
    ]
    tokens, predicted = map(np.concatenate, zip(*parts, strict=True))
    right = predicted[range(len(tokens)), tokens]
    is_cyrillic, guess_is_too = (
        pd.Series(reference.tokenizer.convert_ids_to_tokens(ids)).str.contains("[\u0400-\u04ff]")
        for ids in (tokens, predicted.argmax(1))
    )
    expected = {
        "log_probability": right.mean(),
        "reciprocal_rank": np.mean(1 / (predicted >= right[:, None]).sum(1)),
        "same_script": guess_is_too[is_cyrillic].mean(),
    }
    rows = results.query("analysis == 'lens' and language == 'ru'").set_index(["layer", "metric"])
    assert rows.value["3"].to_dict() == pytest.approx(expected, rel=1e-4)
    assert rows.value["1"].to_dict() != pytest.approx(expected, rel=1e-3)


def test_scripts_of_pieces():
    pieces = {" the": "latin", "##ов": "cyrillic", "▁中": "cjk", "ि": "devanagari", "Ａ": "latin"}
    pieces |= {"[UNK]": "none", "<|endoftext|>": "none", " 12.": "none", "\ufffd": "unknown"}
    assert {piece: script_of(piece) for piece in pieces} == pieces


def test_language_neurons_are_those_that_hooks_give(inside):
    out, results, reference = inside
    shares = {}
    for language, texts in words().groupby("language").text:
        sites = list(map(reference.sites, texts))
        tokens = [np.hstack([own[layer, "act"][1:-1] for layer in (1, 2, 3)]) for own in sites]
        shares[language] = (np.vstack(tokens) > 0).mean(0)
    shares = pd.DataFrame(shares)
    is_often, width = shares > np.percentile(shares, 95), len(shares) // 3
    # Of two languages' shares, the more unequal have the lower entropy.
    evenness = (shares.min(axis=1) / shares.max(axis=1))[is_often.any(axis=1)]
    kept = is_often.loc[evenness.nsmallest(round(len(shares) / 100)).index].stack()
    expected = {(unit // width + 1, unit % width, code) for unit, code in kept.index[kept]}
    found = pd.read_csv(out / "language_neurons.csv")
    assert set() < expected == set(zip(found.layer, found.neuron, found.language, strict=True))
    counts = results.query("analysis == 'language_neurons'").set_index(["layer", "language"]).value
    assert len(counts) == 6 and counts.sum() == len(expected)
    assert all(counts[str(layer), code] for layer, _, code in expected)


def test_a_stopped_run_resumes_to_the_same_files(inside, tiny_bert, tmp_path, monkeypatch):
    out, expected, _ = inside
    shutil.copytree(out.parent / "cache", tmp_path / "cache")
    calculate, done = Calculation.run, []

    def stopping(job, folder):
        if job.runs_model:
            done.append(job.id)
            if len(done) == 3:
                raise KeyboardInterrupt
        return calculate(job, folder)

    monkeypatch.setattr(Calculation, "run", stopping)
    with pytest.raises(KeyboardInterrupt):
        run_inside(tiny_bert, tmp_path, 1)
    pd.testing.assert_frame_equal(run_inside(tiny_bert, tmp_path, 1), expected)
    assert len(done) == len(set(done)) + 1 == 5
    for name in FILES:
        assert (tmp_path / "out" / name).read_bytes() == (out / name).read_bytes()


@pytest.mark.slow
def test_eight_devices_agree_with_one(inside, tiny_bert, tmp_path):
    out, expected, _ = inside
    pd.testing.assert_frame_equal(run_inside(tiny_bert, tmp_path, 8), expected, rtol=1e-4)
    for name in FILES:
        tables = (pd.read_csv(folder / name) for folder in (tmp_path / "out", out))
        pd.testing.assert_frame_equal(*tables, rtol=1e-4)


def test_what_cannot_be_looked_into_is_refused(inside, tiny_bert, tmp_path):
    for table, encoder, analysis, message in [
        (parities(50), planted, "lens", "planted.* Only a Hugging Face language model"),
        (parities(50), planted, "language_neurons", "those of planted cannot be read"),
        (parities(50), f"random:{tiny_bert}", "lens", "weights are random"),
        (parities(50), str(tiny_bert), "language_neurons", "two or more languages"),
    ]:
        with pytest.raises(JaxprobeError, match=message):
            run(table, encoder, tmp_path, analyses=[analysis])
    out, table = shutil.copytree(inside[0], tmp_path / "out"), words()
    more = pd.concat([table, table.query("language == 'it'").assign(language="es")])
    with pytest.raises(JaxprobeError, match="language_neurons for other sentences"):
        run(more, str(tiny_bert), out, **INSIDE)


def test_the_manuals_hook_edits_the_layer_that_it_names(tiny_bert, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = words().query("language == 'ru'")
    run(table, str(tiny_bert), "runs/leace", analyses=["leace"], layers=[2], tokens_per_device=256)
    (code,) = code_blocks(page("inside.md"), "python")
    exec(code.replace("google-bert/bert-base-multilingual-cased", str(tiny_bert)), found := {})
    piece = (
        found["transformers"].AutoTokenizer.from_pretrained(tiny_bert).convert_tokens_to_ids("a")
    )
    hooked = found["logits"][0, -3].log_softmax(-1)[piece].item()
    plain, erased = (
        jaxprobe.score(tiny_bert, ["Asun a."], spans=[(5, 6)], edits=edits)[0]
        for edits in ({}, {2: found["eraser"]})
    )
    assert hooked == pytest.approx(erased, rel=1e-5)
    assert hooked != pytest.approx(plain, rel=1e-4)
