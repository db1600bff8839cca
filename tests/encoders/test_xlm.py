import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

import jaxprobe
from jaxprobe import JaxprobeError, load_encoder
from jaxprobe.data.sentence import Sentence
from jaxprobe.encoders.base import Readout
from jaxprobe.encoders.tokens.tokenizer import _SEGMENTERS
from tests.tiny_models import (
    XLM_LANGUAGES,
    edit_json,
    our_vectors,
    pooled_states,
    save_xlm,
    worst_error,
)

TOP = Readout(3, "mean")
# Each sentence, with the rules that should split it and the embedding that it should get.
CASES = [
    (Sentence("L'été est là, n'est-ce pas ?", "fr"), "fr", "fr"),
    (Sentence("L'été est là, n'est-ce pas ?", "en"), "en", "en"),
    (Sentence("Er kam z.B. am 3. Mai „spät“.", "de"), "de", "de"),
    (Sentence("Мой друг не пришёл…", "ru"), "ru", "ru"),
    (Sentence("मैं चाय पीता हूँ।", "hi"), "hi", "hi"),
    (Sentence("شكرا", "ar"), "ar", "ar"),
    (Sentence("我们喜欢茶。", "cmn"), "zh", "zh"),
    (Sentence("ฉันชอบชา", "th"), "th", "th"),
    (Sentence("L'estate è qui.", "it"), "it", None),
    (Sentence("我们喜欢茶。", "ja"), "en", None),
    (Sentence("No language was given."), "en", None),
]


@pytest.fixture(scope="module")
def tiny_xlm(tmp_path_factory):
    return save_xlm(tmp_path_factory.mktemp("tiny_xlm"))


@pytest.fixture
def folder(tiny_xlm, tmp_path):
    return shutil.copytree(tiny_xlm, tmp_path / "model")


def reference_vectors(folder, cases):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModel.from_pretrained(folder, dtype=torch.float32).eval()
    outputs = []
    for sentence, rules, embedding in cases:
        pieces = tokenizer._tokenize(sentence.text, lang=rules)
        ids = torch.tensor([[0, *tokenizer.convert_tokens_to_ids(pieces), 1]])
        langs = torch.full_like(ids, XLM_LANGUAGES.index(embedding)) if embedding else None
        outputs.append(model(ids, langs=langs, output_hidden_states=True))
    return pooled_states(outputs)


def error(folder, cases):
    reference = reference_vectors(folder, cases)
    sentences = [sentence for sentence, _, _ in cases]
    return worst_error(our_vectors(load_encoder(folder), sentences, reference), reference)


def test_languages_that_share_a_row_each_match_transformers(tiny_xlm):
    assert error(tiny_xlm, CASES) < 1e-4


@pytest.mark.parametrize(("rules", "embedding"), [("en", "fr"), ("fr", None), ("fr", "es")])
def test_the_comparison_notices_other_rules_and_embeddings(tiny_xlm, rules, embedding):
    assert error(tiny_xlm, [(CASES[0][0], rules, embedding)]) > 0.01


def test_the_published_format_a_float16_pickle_from_before_pytorch_1_6(folder):
    tensors = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    tensors["pred_layer.proj.weight"] = tensors["transformer.embeddings.weight"]
    (folder / "model.safetensors").unlink()
    halves = {name: tensor.half() for name, tensor in tensors.items()}
    torch.save(halves, folder / "pytorch_model.bin", _use_new_zipfile_serialization=False)
    assert error(folder, CASES[:4]) < 1e-4


def test_a_model_without_language_embeddings(tmp_path):
    save_xlm(tmp_path, use_lang_emb=False, gelu_activation=False)
    assert error(tmp_path, CASES[:4]) < 1e-4
    assert load_encoder(tmp_path).notices(["it"]) == []


def test_english_is_tokenised_and_cut_as_by_the_public_call(tiny_xlm):
    texts = ["Dr. Zoë isn't here.", "Typed <pad> and <special1> tokens", "a " * 158, "a " * 159]
    expected = transformers.AutoTokenizer.from_pretrained(tiny_xlm)(
        texts, truncation=True, max_length=160
    )
    encoder = load_encoder(tiny_xlm)
    sentences = [Sentence(text, "en") for text in texts]
    assert [ids.tolist() for ids in encoder.tokenizer.token_ids(sentences)] == expected.input_ids
    screening = encoder.screen([*sentences[2:], Sentence("\u200b", "en"), Sentence("a ሰ", "am")])
    assert screening.truncated.tolist() == [False, True, False, False]
    assert screening.empty.tolist() == [False, False, True, False]
    assert screening.unknown_tokens.tolist() == [0, 0, 0, 1]


def test_the_authors_start_token_can_be_chosen(folder, tiny_xlm):
    edit_json(folder / "tokenizer_config.json", bos_token="</s>")
    usual, authors = load_encoder(tiny_xlm), load_encoder(folder)
    assert [model.tokenizer.token_ids([Sentence("a")])[0][0] for model in (usual, authors)] == [
        0,
        1,
    ]
    assert usual.fingerprint != authors.fingerprint


def test_the_fallback_is_recorded_and_announced(tiny_xlm, capsys):
    encoder = load_encoder(tiny_xlm)
    assert encoder.describe(["cmn", "uk"]) == {
        "cmn": {"word_rules": "zh", "language_embedding": "zh"},
        "uk": {"word_rules": "uk", "language_embedding": None},
    }
    assert encoder.notices(["fr", "cmn"]) == []
    assert "never saw uk, pl," in encoder.notices(["fr", "uk", "pl"])[0]
    jaxprobe.encode(encoder, ["Oui."], layers="top")
    assert "was not told the language" in capsys.readouterr().err


def test_the_cache_keeps_languages_apart(tiny_xlm):
    encoder = load_encoder(tiny_xlm)
    french, spanish = (
        jaxprobe.encode(encoder, ["Si."], layers="top", language=code)[3] for code in ("fra", "es")
    )
    np.testing.assert_array_equal(french, our_vectors(encoder, [Sentence("Si.", "fr")], [TOP])[TOP])
    assert np.abs(french - spanish).max() > 0.01


def test_the_order_of_the_languages_is_part_of_the_fingerprint(folder, tiny_xlm):
    edit_json(folder / "config.json", lang2id={v: k for k, v in enumerate(XLM_LANGUAGES[::-1])})
    assert load_encoder(folder).fingerprint != load_encoder(tiny_xlm).fingerprint


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"lang2id": None}, "lang2id"),
        ({"causal": True}, "causal"),
        ({"model_type": "flaubert"}, "has language embeddings"),
    ],
)
def test_language_embeddings_are_never_dropped_quietly(folder, change, message):
    edit_json(folder / "config.json", **change)
    with pytest.raises(JaxprobeError, match=message):
        load_encoder(folder)


def test_a_missing_segmenter_is_named(tiny_xlm, monkeypatch):
    monkeypatch.setitem(_SEGMENTERS, "th", ("not_installed", "pythainlp"))
    with pytest.raises(JaxprobeError, match="pip install pythainlp"):
        load_encoder(tiny_xlm).screen([Sentence("ชา", "th")])
