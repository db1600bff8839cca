import argparse
import shutil
import sys

import laserembeddings
import numpy as np
import pytest
import sentencepiece
import torch

from jaxprobe import JaxprobeError
from jaxprobe.data.sentence import Sentence
from jaxprobe.encoders.base import Readout
from jaxprobe.encoders.loading import open_laser
from jaxprobe.encoders.torch import running
from jaxprobe.encoders.torch.references import reference_vectors
from tests.tiny_models import worst_error
from tests.tiny_recurrent import LASER_CHECKPOINT, encode, sample_sentences

TOP = Readout(5, "max")
OTHERS = [
    Sentence("Mr. O'Neil didn't pay $1,000.50 (really) -- or... did he?", "en"),
    Sentence("« L'été », dit M. Dupont : c'est 1\u00a0000 € !", "fr"),
    Sentence("Ο Μπάμπης έχει άγχος, και ούτε ο Άγγελος ξέρει.", "el"),
    Sentence("我们试试看！Tom是学生。", "cmn"),
    Sentence("トムは東京に住んでいます。", "ja"),
    Sentence("톰은 학생이다.", "ko"),
    Sentence("a", "sw"),
]


@pytest.fixture(scope="module")
def laser1(laser1_folder, options):
    return open_laser(laser1_folder, options)


@pytest.fixture
def copy(laser1_folder, tmp_path):
    return shutil.copytree(laser1_folder, tmp_path / "copy")


def test_sentence_vectors_match_laserembeddings(laser1, laser1_folder):
    """Its public call on raw text. test_laser_text.py has the text on which it departs."""
    sample = [
        s for s in sample_sentences(6) if s.language not in ("hi", "mr") and "’" not in s.text
    ]
    sentences = [*sample, *OTHERS]
    names = ("93langs.fcodes", "93langs.fvocab", LASER_CHECKPOINT)
    oracle = laserembeddings.Laser(*(str(laser1_folder / name) for name in names))
    texts, languages, *_ = map(list, zip(*sentences, strict=True))
    expected = oracle.embed_sentences(texts, languages)
    assert worst_error(encode(laser1, sentences, [TOP]), {TOP: expected}) < 1e-4
    wrong_language = [Sentence(text, "de") for text in texts]
    assert worst_error(encode(laser1, wrong_language, [TOP]), {TOP: expected}) > 1e-2


@pytest.mark.parametrize("folder", ["laser1_folder", "laser2_folder"])
def test_every_layer_and_pooling_matches_the_reference(request, options, folder):
    encoder = open_laser(request.getfixturevalue(folder), options)
    sentences = [*sample_sentences(2), *OTHERS, Sentence("‘l’été’\u200bक्या", "fr")]
    expected = reference_vectors(encoder, sentences)
    assert len(expected) == 7 * 5
    assert worst_error(encode(encoder, sentences, expected), expected) < 1e-4
    assert worst_error(encode(encoder, sentences, [Readout(2, "mean")]), expected) < 1e-4


def test_laser2_matches_laserembeddings_given_its_pieces(laser2_folder, options):
    prepared = {
        "Don’t  SAY “Ja”…": 'don\'t say "ja..."',
        "L’été\u200best là": 'l"été est là',
        "Я здесь (пока) 🙂": "я здесь (пока) 🙂",
    }
    model = sentencepiece.SentencePieceProcessor(model_file=str(laser2_folder / "laser2.spm"))
    lines = [" ".join(model.encode(text, out_type=str)) for text in prepared.values()]
    oracle = laserembeddings.embedding.BPESentenceEmbedding(str(laser2_folder / "laser2.pt"))
    encoder = open_laser(laser2_folder / "laser2.pt", options)
    vectors = encode(encoder, [Sentence(text, "fr") for text in prepared], [TOP])
    assert worst_error(vectors, {TOP: oracle.embed_bpe_sentences(lines)}) < 1e-4
    assert encoder.language_key("fr") == encoder.language_key("de")


def test_mean_pooling_adds_the_directions(laser1):
    readouts = [Readout(0, "mean"), Readout(0, "max"), Readout(3, "mean"), Readout("mean", "mean")]
    assert [laser1.width(readout) for readout in [*readouts, TOP]] == [10, 10, 8, 8, 16]


def test_screening_counts_and_long_sentences_are_cut(laser1, monkeypatch):
    monkeypatch.setattr(running, "MAX_RECURRENT_TOKENS", 3)
    sentences = [Sentence(text, "en") for text in ("a 🙂 a", "\u200b", "a 🙂 a a")]
    empty, truncated, tokens, unknown = map(list, laser1.screen(sentences)[:4])
    assert (empty, truncated) == ([False, True, False], [False, False, True])
    assert (tokens, unknown) == ([3, 0, 4], [1, 0, 1])
    np.testing.assert_allclose(*encode(laser1, sentences[::2], [TOP])[TOP], atol=1e-6)


def test_the_language_is_keyed_and_recorded_by_its_rules(laser1):
    assert laser1.language_key("fr") != laser1.language_key("uk") == laser1.language_key("bg")
    assert laser1.describe(["cmn", "uk"]) == {
        "cmn": {"tokenizer_rules": "zh"},
        "uk": {"tokenizer_rules": "general"},
    }
    assert (len(laser1.notices([""])), laser1.notices(["uk"])) == (1, [])


def test_the_fingerprint_follows_content(laser1, copy, options):
    assert open_laser(copy, options).fingerprint == laser1.fingerprint
    with (copy / "93langs.fcodes").open("a") as file:
        file.write("q q 1\n")
    assert open_laser(copy, options).fingerprint != laser1.fingerprint


def test_a_seed_gives_fresh_weights_that_repeat(laser1, laser1_folder, options):
    encoders = [laser1, *(open_laser(laser1_folder, options, seed) for seed in (0, 0, 1))]
    state = torch.get_rng_state()
    vectors = [encode(encoder, OTHERS[:2], [TOP])[TOP].tobytes() for encoder in encoders]
    assert torch.equal(torch.get_rng_state(), state)
    for values in (vectors, [encoder.fingerprint for encoder in encoders]):
        assert values[1] == values[2]
        assert len(set(values)) == 3


def edit(change):
    def spoil(folder):
        saved = torch.load(folder / LASER_CHECKPOINT)
        change(saved)
        torch.save(saved, folder / LASER_CHECKPOINT)

    return spoil


def write(name, content):
    return lambda folder: (folder / name).write_text(content)


def cut_short(folder):
    (path := folder / LASER_CHECKPOINT).write_bytes(path.read_bytes()[:-100])


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (shutil.rmtree, "Cannot find"),
        (lambda folder: (folder / LASER_CHECKPOINT).unlink(), "holds no LASER checkpoint"),
        (lambda folder: (folder / "93langs.fvocab").unlink(), "no tokenizer beside it"),
        (write("laser2.pt", ""), "Name one with laser:FILE"),
        (write(LASER_CHECKPOINT, "<html>"), "damaged or unreadable: not a PyTorch file"),
        (write(LASER_CHECKPOINT, ""), "damaged"),
        (cut_short, "damaged"),
        (write("93langs.fcodes", "a b 1\na b\n"), r"fcodes, line 2: expected"),
        (write("93langs.fcodes", ""), "is empty"),
        (write("93langs.fvocab", "a 1\n"), "does not belong"),
        (write("bilstm.93langs.2018-12-26.spm", "text"), "spm is damaged"),
        (edit(lambda saved: saved.update(cfg=argparse.Namespace())), "object .argparse.Namespace"),
        (edit(lambda saved: saved.pop("params")), "not a LASER 1 or LASER2"),
        (edit(lambda saved: saved["params"].pop("embed_dim")), "unusable"),
        (edit(lambda saved: saved["params"].update(num_layers=4)), "does not have"),
        (edit(lambda saved: saved["params"].update(hidden_size=9)), "has the shape"),
        (edit(lambda saved: saved["model"].popitem()), "lacks the tensor"),
        (edit(lambda saved: saved["dictionary"].update(x=10**6)), "ids outside"),
    ],
)
def test_a_bad_model_is_refused_on_opening(copy, options, spoil, message):
    spoil(copy)
    with pytest.raises(JaxprobeError, match=message):
        open_laser(copy, options)


def test_without_a_path_it_is_downloaded_once(laser1, laser1_folder, server, options, monkeypatch):
    shutil.copytree(laser1_folder, server.root, dirs_exist_ok=True)
    monkeypatch.setenv("JAXPROBE_LASER_URL", server.url)
    for _ in range(2):
        assert open_laser(None, options).fingerprint == laser1.fingerprint
        assert len(server.requested) == 3


def test_a_failed_download_says_where_the_files_go(laser1, laser1_folder, options, cache_dir):
    folder = cache_dir / "downloads" / "laser"
    with pytest.raises(JaxprobeError, match=r"(?s)blocked://.*93langs\.fvocab") as refusal:
        open_laser(None, options)
    assert str(folder) in str(refusal.value)
    shutil.copytree(laser1_folder, folder, dirs_exist_ok=True)
    assert open_laser(None, options).fingerprint == laser1.fingerprint


def test_a_missing_package_is_named_with_its_command(laser1, monkeypatch):
    monkeypatch.setitem(sys.modules, "laserembeddings", None)
    with pytest.raises(JaxprobeError, match="pip install --no-deps laserembeddings"):
        reference_vectors(laser1, OTHERS)
