"""Tokenizer files: which settings are followed, which are refused, and what is remembered."""

import io
import json
import os
import shutil
import sys
import time

import pytest
import sentencepiece
import torch
import transformers

from jaxprobe import JaxprobeError
from jaxprobe.data.sentence import Sentence
from jaxprobe.encoders.base import Readout
from jaxprobe.encoders.checkpoints import memo
from jaxprobe.encoders.tokens import tokenizer_files
from jaxprobe.encoders.tokens.tokenizer import make_tokenizer
from jaxprobe.encoders.tokens.tokenizer_files import read_tokenizer
from jaxprobe.system.hashing import file_digest
from tests.support import sample_texts
from tests.tiny_models import (
    CHARACTERS,
    edit_json,
    load,
    our_vectors,
    pooled_states,
    reference_model,
    save_byte_pieces,
    save_random,
    save_xlm,
    worst_error,
)

TEXTS = ["Été 中文 [SEP] <s> </s> a", " ".join(sample_texts(1)), "a"]


@pytest.fixture
def folder(tiny_bert, tmp_path):
    return shutil.copytree(tiny_bert, tmp_path / "model")


def opened(folder, max_tokens=30):
    return make_tokenizer(*read_tokenizer(folder, None), max_tokens)


def our_ids(tokenizer, texts=TEXTS, language=""):
    return [ids.tolist() for ids in tokenizer.token_ids([Sentence(t, language) for t in texts])]


def their_ids(folder, **settings):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **settings)
    return tokenizer(TEXTS, truncation=True, max_length=30).input_ids


@pytest.mark.parametrize(
    "setting",
    [
        {"truncation_side": "left"},
        {"split_special_tokens": True},
        {"strip_accents": True},
        {"tokenize_chinese_chars": False},
        {"cls_token": "[MASK]"},
    ],
    ids=str,
)
def test_a_setting_that_changes_the_pieces_is_followed_and_remembered(folder, setting, monkeypatch):
    monkeypatch.setattr(memo, "_SETTLING_SECONDS", -1)
    plain = opened(folder)
    edit_json(folder / "tokenizer_config.json", **setting)
    fresh, expected = opened(folder), their_ids(folder)
    monkeypatch.setattr(tokenizer_files, "load_tokenizer", None)
    remembered = opened(folder)
    assert our_ids(fresh) == our_ids(remembered) == expected != our_ids(plain)
    assert fresh.fingerprint == remembered.fingerprint != plain.fingerprint


def test_a_new_tokenizer_is_read_in_another_process(tiny_bert, monkeypatch):
    expected, fingerprint = their_ids(tiny_bert), opened(tiny_bert).fingerprint
    time.sleep(max(0, max(p.stat().st_ctime for p in tiny_bert.iterdir()) + 3.1 - time.time()))
    monkeypatch.setenv("JAXPROBE_CACHE_DIR", os.environ["JAXPROBE_CACHE_DIR"] + "-empty")
    monkeypatch.setattr(tokenizer_files, "load_tokenizer", None)
    monkeypatch.delitem(sys.modules, "transformers")
    tokenizer_files.read_in_helper(tiny_bert, None)
    assert our_ids(tokenizer := opened(tiny_bert)) == expected
    assert tokenizer.fingerprint == fingerprint


def test_a_tokenizer_in_python_cuts_on_the_left_too(tmp_path):
    edit_json(save_xlm(tmp_path) / "tokenizer_config.json", truncation_side="left")
    assert our_ids(opened(tmp_path)) == their_ids(tmp_path)
    assert our_ids(opened(tmp_path)) != their_ids(tmp_path, truncation_side="right")


def test_padding_and_cutting_saved_in_the_file_play_no_part(folder):
    expected = their_ids(folder)
    saved = transformers.AutoTokenizer.from_pretrained(folder)
    saved(TEXTS, padding="max_length", truncation=True, max_length=8)
    saved.backend_tokenizer.save(str(folder / "tokenizer.json"))
    assert our_ids(opened(folder)) == expected


@pytest.mark.parametrize(
    ("pieces", "stated", "keeps_case", "is_flagged"),
    [
        ("Été ete été the", None, True, False),
        ("ete the", None, False, False),
        ("Été ete été the", {"do_lower_case": True}, False, True),
    ],
)
def test_the_vocabulary_shows_whether_a_model_is_cased(
    folder, pieces, stated, keeps_case, is_flagged
):
    for path in folder.glob("tokenizer*"):
        path.unlink()
    lines = f"[PAD] [UNK] [CLS] [SEP] [MASK] {pieces}".replace(" ", "\n")
    (folder / "vocab.txt").write_text(lines, "utf-8")
    if stated:
        (folder / "tokenizer_config.json").write_text(json.dumps(stated))
    tokenizer = opened(folder)
    capital, plain = our_ids(tokenizer, ["Été", "ete"])
    assert (capital != plain, 1 in capital) == (keeps_case, False)
    assert any("do_lower_case" in notice for notice in tokenizer.notices([])) == is_flagged


def save_m2m100_tokenizer(folder, **settings):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(sample_texts(3)),
        model_writer=(model := io.BytesIO()),
        model_type="char",
        minloglevel=2,
    )
    (folder / "pieces.model").write_bytes(model.getvalue())
    pieces = ["<s>", "<pad>", "</s>", "<unk>", "▁", *CHARACTERS]
    (folder / "pieces.json").write_text(json.dumps({p: i for i, p in enumerate(pieces)}))
    files = (str(folder / name) for name in ("pieces.json", "pieces.model"))
    transformers.M2M100Tokenizer(*files, **settings).save_pretrained(folder)


def test_splitting_at_random_is_refused_by_name(tmp_path):
    save_byte_pieces(tmp_path / "bytes")
    path = tmp_path / "bytes" / "tokenizer.json"
    assert our_ids(opened(path.parent)) == their_ids(path.parent)
    edit_json(path, model=json.loads(path.read_text("utf-8"))["model"] | {"dropout": 0.1})
    with pytest.raises(JaxprobeError, match=r"dropout in tokenizer\.json"):
        opened(path.parent)
    save_m2m100_tokenizer(tmp_path, sp_model_kwargs={"enable_sampling": True})
    with pytest.raises(JaxprobeError, match="enable_sampling"):
        opened(tmp_path)


def save_translator_tokenizer(kind, folder):
    pieces = ["<s>", "<pad>", "</s>", "<unk>", "▁", *CHARACTERS]
    if kind == "M2M100":
        return save_m2m100_tokenizer(folder)
    if kind == "Nllb":
        codes = ["eng_Latn", "deu_Latn", "zho_Hans", "zho_Hant", "arb_Arab", "ary_Arab"]
        vocabulary = {piece: index for index, piece in enumerate(pieces)}
        tokenizer = transformers.NllbTokenizer(vocabulary, [], extra_special_tokens=codes)
    else:
        tokenizer = getattr(transformers, f"{kind}Tokenizer")([(piece, -1.0) for piece in pieces])
    return tokenizer.save_pretrained(folder)


@pytest.mark.parametrize(
    ("kind", "tokens"),
    [
        ("Nllb", {"de": "deu_Latn", "cmn": "zho_Hans", "zh-Hant": "zho_Hant", "ar": "arb_Arab"}),
        ("MBart", {"de": "de_DE", "cmn": "zh_CN", "arb": "ar_AR"}),
        ("MBart50", {"de": "de_DE", "zh": "zh_CN"}),
        ("M2M100", {"de": "de", "cmn": "zh", "fil": "tl"}),
    ],
)
def test_each_sentence_gets_its_own_language_token(kind, tokens, tmp_path):
    save_translator_tokenizer(kind, tmp_path)
    tokenizer = opened(tmp_path)
    for language, token in tokens.items():
        assert our_ids(tokenizer, language=language) == their_ids(tmp_path, src_lang=token)
        assert tokenizer.describe(language) == {"language_token": token}
    assert our_ids(tokenizer, language="nv") == their_ids(tmp_path)
    assert tokenizer.notices(list(tokens)) == []
    assert "no language token for nv, and marks that as en" in tokenizer.notices(["de", "nv"])[0]


def test_a_translation_model_reads_one_text_in_two_languages(tmp_path):
    save_translator_tokenizer("Nllb", tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    sizes = {"d_model": 16, "encoder_layers": 2, "decoder_layers": 1, "encoder_ffn_dim": 8}
    config = transformers.M2M100Config(vocab_size=len(tokenizer), decoder_ffn_dim=8, **sizes)
    save_random(transformers.M2M100ForConditionalGeneration(config), tmp_path, seed=0)
    model, outputs = reference_model(tmp_path).get_encoder(), []
    for tokenizer.src_lang in ("deu_Latn", "eng_Latn"):
        outputs.append(model(torch.tensor([tokenizer("die").input_ids]), output_hidden_states=True))
    reference, top = pooled_states(outputs), Readout(2, "mean")
    encoder = load(tmp_path)
    vectors = our_vectors(encoder, [Sentence("die", "de"), Sentence("die", "en")], [top])
    assert (
        worst_error(vectors, reference) < 1e-4 < worst_error(vectors, {top: reference[top][::-1]})
    )
    assert encoder.language_key("de") != encoder.language_key("en")


def test_a_file_is_hashed_again_once_it_or_the_memo_has_changed(tmp_path, cache_dir, monkeypatch):
    hashed = []
    monkeypatch.setattr(memo, "file_digest", lambda path: hashed.append(path) or file_digest(path))
    monkeypatch.setattr(memo, "_QUICKLY_HASHED_BYTES", 0)
    (path := tmp_path / "weights").write_text("old")

    def is_hashed():
        hashed.clear()
        assert memo.remembered_digest(path, None) == file_digest(path)
        return bool(hashed)

    assert [is_hashed(), is_hashed()] == [True, True]  # it is too new to be trusted
    monkeypatch.setattr(memo, "_SETTLING_SECONDS", -1)
    assert [is_hashed(), is_hashed()] == [True, False]
    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        path.write_text("new")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert [is_hashed(), is_hashed()] == [True, False]
    [stored] = (cache_dir / "models").iterdir()
    stored.write_bytes(stored.read_bytes()[:-2] + b'x"')
    assert is_hashed()
