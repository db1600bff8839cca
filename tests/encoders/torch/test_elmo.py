import argparse
import json
import shutil
from pathlib import Path

import elmoformanylangs
import numpy as np
import pytest
import torch

from jaxprobe import JaxprobeError
from jaxprobe.data.sentence import Sentence
from jaxprobe.encoders.base import Readout
from jaxprobe.encoders.loading import open_elmo
from jaxprobe.encoders.torch.elmo_files import Settings, read_settings
from jaxprobe.encoders.torch.references import reference_vectors
from jaxprobe.vectors import store
from jaxprobe.vectors.encoding import Encoding
from tests.tiny_models import worst_error
from tests.tiny_recurrent import encode, sample_sentences, save_elmo

TOP = Readout(2, "mean")
GERMAN = [
    *sample_sentences(12, ["de"]),
    Sentence("Donaudampfschifffahrtsgesellschaft 🙂 <bos> <pad> \0 .", "de"),
    Sentence("Ja", "de"),
]
RUSSIAN = sample_sentences(5, ["ru"])


@pytest.fixture
def copy(elmo_folder, tmp_path):
    return shutil.copytree(elmo_folder / "German", tmp_path / "models" / "de")


def zipped(folder, path):
    return Path(shutil.make_archive(path, "zip", folder))


@pytest.mark.parametrize(
    "settings",
    [{}, {"word_dim": 0, "activation": "tanh"}, {"char_dim": 0, "encoder": {"cell_clip": 0}}],
)
def test_the_layers_and_their_average_match_elmoformanylangs(tmp_path, options, settings):
    oracle = elmoformanylangs.Embedder(str(folder := save_elmo(tmp_path / "de", **settings)))
    expected = {}
    for layer, theirs in [(0, 0), (1, 1), (2, 2), ("mean", -1)]:
        oracle.model.encoder.reset_states()
        states = oracle.sents2elmo([sentence.text.split() for sentence in GERMAN], theirs)
        expected[Readout(layer, "mean")] = np.stack([tokens.mean(0) for tokens in states])
    assert worst_error(encode(open_elmo(folder, options), GERMAN, expected), expected) < 1e-4


def test_each_language_goes_through_its_own_model(elmo_folder, options):
    encoder = open_elmo(elmo_folder, options)
    sentences = [*GERMAN[-4:], *RUSSIAN, GERMAN[0], Sentence(GERMAN[0].text, "ru")]
    expected = reference_vectors(encoder, sentences)
    vectors = encode(encoder, sentences, expected)
    assert len(expected) == 4 * 5
    assert worst_error(vectors, expected) < 1e-4
    assert np.abs(vectors[TOP][-1] - vectors[TOP][-2]).max() > 0.1
    assert [encoder.folder(code).name for code in ("de", "ru")] == ["German", "170"]


def test_no_state_passes_between_batches(elmo_folder, options):
    encoder = open_elmo(elmo_folder, options._replace(tokens_per_device=1))
    first, *_, last = encode(encoder, [GERMAN[0], *GERMAN, GERMAN[0]], [TOP])[TOP]
    np.testing.assert_array_equal(first, last)


def test_weights_saved_from_a_gpu_load_without_one(copy, options):
    expected = encode(open_elmo(copy, options), GERMAN, [TOP])
    saved = (copy / "encoder.pkl").read_bytes()
    for old, new in [
        (b"ctorch\nFloat", b"ctorch.cuda\nFloat"),
        (b"\3\0\0\0cpu", b"\6\0\0\0cuda:0"),
    ]:
        assert old in saved
        saved = saved.replace(old, new)
    (copy / "encoder.pkl").write_bytes(saved)
    assert worst_error(encode(open_elmo(copy, options), GERMAN, [TOP]), expected) == 0


@pytest.mark.parametrize("name", ["cnn_50_100_512_4096_sample", "cnn_0_100_512_4096_sample"])
def test_the_built_in_settings_are_the_makers(tmp_path, name):
    (tmp_path / "config.json").write_text(json.dumps({"config_path": f"/not/here/{name}.json"}))
    theirs = Path(elmoformanylangs.__file__).with_name("configs") / f"{name}.json"
    assert read_settings(tmp_path) == Settings.model_validate_json(theirs.read_text())


def test_the_cache_survives_a_new_language_but_not_new_weights(copy, options, cache_dir):
    def newly_encoded(sentences):
        encoder = open_elmo(copy.parent, options)
        encoder.screen(sentences)  # as every run does first
        return store.fill(Encoding(cache_dir, encoder, "elmo", sentences), [TOP])

    assert newly_encoded(GERMAN) == len(GERMAN)
    save_elmo(copy.with_name("ru"), "ru")
    assert newly_encoded([*RUSSIAN, *GERMAN]) == len(RUSSIAN)
    save_elmo(copy, seed=7)
    assert newly_encoded([*RUSSIAN, *GERMAN]) == len(GERMAN)


def test_a_seed_gives_fresh_weights_that_repeat(elmo_folder, options):
    encoders = [open_elmo(elmo_folder, options, seed) for seed in (None, 0, 0, 1)]
    vectors = [encode(encoder, RUSSIAN, [TOP])[TOP].tobytes() for encoder in encoders]
    for values in (vectors, [encoder.fingerprint for encoder in encoders]):
        assert values[1] == values[2]
        assert len(set(values)) == 3


def test_screening_counts_tokens_and_notices_raw_text(elmo_folder, options):
    encoder = open_elmo(elmo_folder, options)
    screening = encoder.screen([Sentence("niemand 🙂 eine", "de"), Sentence(" ", "de"), *RUSSIAN])
    assert list(screening.empty[:2]) == [False, True]
    assert (screening.tokens[0], screening.unknown_tokens[0]) == (3, 1)
    assert encoder.notices(["de"]) == []
    assert "in ru does not look tokenised" in encoder.notices(["de", "ru"])[0]


def test_a_language_with_no_model_is_refused_in_screening(elmo_folder, options):
    encoder = open_elmo(elmo_folder, options)
    with pytest.raises(JaxprobeError, match=r"no ELMo model of fi, tr\. It has: de, ru"):
        encoder.screen([*GERMAN, Sentence("a", "tr"), Sentence("a", "fi")])
    with pytest.raises(JaxprobeError, match="must be told the language"):
        encoder.screen([Sentence("a")])


@pytest.mark.parametrize("name", ["de", "my_model"])
def test_one_model_serves_one_language(copy, options, name):
    encoder = open_elmo(copy.rename(copy.with_name(name)), options)
    with pytest.raises(JaxprobeError, match="sentences are in de, ru"):
        encoder.screen([*GERMAN, *RUSSIAN])
    assert not encoder.screen([*GERMAN, Sentence("Ja")]).empty.any()
    with pytest.raises(JaxprobeError, match="the model of de"):
        encoder.screen(RUSSIAN)


def test_archives_serve_as_folders(copy, tmp_path, options):
    key = open_elmo(copy, options).language_key("de")
    flat = zipped(copy, tmp_path / "archives" / "142")
    nested = zipped(copy.parent, tmp_path / "nested")
    for path in (flat, flat.parent, nested):
        assert open_elmo(path, options).language_key("de") == key
    assert list(flat.parent.iterdir()) == [flat]


def write(name, content):
    return lambda folder: (folder / name).write_text(content)


def add_word(folder):
    count = (folder / "word.dic").read_bytes().count(b"\n")
    with (folder / "word.dic").open("a") as file:
        file.write(f"new\t{count}\n")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (shutil.rmtree, "not an ELMoForManyLangs model, nor holds"),
        (lambda folder: shutil.copytree(folder, folder.with_name("deu")), "both models of de"),
        (lambda folder: (folder / "encoder.pkl").unlink(), "has no encoder.pkl"),
        (lambda folder: (folder / "token_embedder.pkl").unlink(), "token_embedder.pkl is damaged"),
        (lambda folder: (folder / "small.json").unlink(), "lacks small.json"),
        (lambda folder: torch.save(argparse.Namespace(), folder / "encoder.pkl"), "Python object"),
        (lambda folder: save_elmo(folder, encoder={"projection_dim": 4}), "of one width"),
        (lambda folder: save_elmo(folder, encoder={"n_layers": 3}), "must have 2"),
        (write("config.json", "{}"), "no config_path"),
        (write("small.json", '{"encoder": {"name": "lstm"}}'), "encoder.name"),
        (write("word.dic", "a\t0\nb\n"), "word.dic, line 2"),
        (write("word.dic", "<oov>\t0\n<pad>\t2\n"), "ids are not 0 to 1"),
        (write("char.dic", ""), "char.dic lacks <bos>"),
        (add_word, "word_emb_layer.embedding.weight has the shape"),
    ],
)
def test_a_bad_model_is_refused_in_screening(copy, elmo_folder, options, spoil, message):
    spoil(copy)
    if copy.exists():
        shutil.copytree(elmo_folder / "170", copy.with_name("ru"))
    with pytest.raises(JaxprobeError, match=message):
        open_elmo(copy.parent, options).screen([*RUSSIAN, *GERMAN])


def test_only_the_languages_in_use_are_downloaded(copy, server, options, monkeypatch, cache_dir):
    zipped(copy, server.root / "142")
    monkeypatch.setenv("JAXPROBE_ELMO_URL", server.url)
    with pytest.raises(JaxprobeError, match="no ELMo model of mr"):
        open_elmo(None, options).screen([*GERMAN, Sentence("a", "mr")])
    assert server.requested == []
    expected = encode(open_elmo(copy, options), GERMAN, [TOP])
    for _ in range(2):
        assert worst_error(encode(open_elmo(None, options), GERMAN, [TOP]), expected) == 0
        assert server.requested == ["/142.zip"]
    assert list(cache_dir.rglob("*.zip")) == []


@pytest.mark.parametrize(
    ("language", "number"),
    {"en": 144, "es": 145, "fi": 149, "fr": 150, "no": 165, "tr": 174, "cmn": 179}.items(),
)
def test_a_failed_download_says_where_the_file_goes(copy, options, cache_dir, language, number):
    place = cache_dir / "downloads" / "elmo" / f"{number}.zip"
    with pytest.raises(JaxprobeError, match=f"blocked://tests/{number}.zip") as refusal:
        open_elmo(None, options).screen([Sentence("a", language)])
    assert f"save it as {place}" in str(refusal.value)
    zipped(copy, place.with_suffix(""))
    assert list(open_elmo(None, options).screen([Sentence("a", language)]).tokens) == [1]
    assert place.exists()
