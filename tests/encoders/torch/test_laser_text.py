import random

import pytest
from laserembeddings.preprocessing import BPE
from transliterate import translit

from jaxprobe.encoders.torch import moses
from jaxprobe.encoders.torch.laser_text import BytePairs, romanise_greek
from tests.support import sample_texts


@pytest.mark.parametrize(
    ("language", "text", "expected"),
    [
        # As sacremoses 0.0.35 splits them. laserembeddings pins that release; later ones differ.
        ("hi", "क्या बड़ा है?", "क ् या बड ़ ा है ?"),
        ("hi", "डॉ. राम", "डॉ . राम"),
        ("fr", "l’été, c’est ‘ça’", 'l " été , c\' est " ça "'),
        ("en", "rock’n’roll", "rock 'n \" roll"),
        # LASER's own scripts remove non-printing characters, and laserembeddings does not.
        ("de", "ein\u200bWort\x07hier", "ein Wort hier"),
    ],
)
def test_text_is_split_as_by_moses_4(language, text, expected):
    assert moses.tokenise(text, moses.rules_for(language)) == expected


def test_greek_is_romanised_as_by_transliterate():
    letters = [chr(code) for code in range(0x370, 0x400)] + list("γκξμπουΓΚΜΠΟΥΕεαΑη " * 20)
    text = "".join(random.Random(0).choices(letters, k=50_000))
    assert romanise_greek(text).lower() == translit(text, "el", reversed=True).lower()


def test_words_are_split_as_by_subword_nmt(laser1_folder):
    files = [laser1_folder / "93langs.fcodes", laser1_folder / "93langs.fvocab"]
    ours, oracle = BytePairs(*files), BPE(*map(str, files))
    words = sorted(set(" ".join(sample_texts(100)).lower().split()))
    assert [" ".join(ours.split(word)) for word in words] == list(map(oracle.encode_tokens, words))
    oracle.bpe.vocab, oracle.bpe.cache = None, {}
    assert any(" ".join(ours.split(word)) != oracle.encode_tokens(word) for word in words)


def test_overlapping_pairs_merge_from_the_left(tmp_path):
    (tmp_path / "codes").write_text("a a 9\n")
    (tmp_path / "vocabulary").write_text("aa@@ 5\n")
    pairs = BytePairs(tmp_path / "codes", tmp_path / "vocabulary")
    assert pairs.split("aaab") == ("aa@@", "a@@", "b")
