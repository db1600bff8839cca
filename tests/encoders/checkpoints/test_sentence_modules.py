"""The pooling `model`, against the sentence-transformers package."""

import json
import shutil

import numpy as np
import pytest
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import jaxprobe
from jaxprobe import JaxprobeError
from jaxprobe.data.sentence import Sentence
from jaxprobe.encoders.base import Readout
from tests.support import sample_texts
from tests.tiny_models import edit_json, load, our_vectors, reference_vectors, worst_error

TEXTS = [*sample_texts(1)[:6], "A", " ".join(sample_texts(3))]
OWN, MEAN = Readout(3, "model"), Readout(3, "mean")
ALL_MODES = ["lasttoken", "cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean"]


@pytest.fixture(scope="module")
def made_up(tiny_bert, tmp_path_factory):
    torch.manual_seed(0)
    stack = [
        modules.Transformer(str(tiny_bert), max_seq_length=40),
        modules.Pooling(32, ALL_MODES),
        modules.Dense(6 * 32, 24, activation_function=torch.nn.Identity(), bias=False),
        modules.Dense(24, 16),
        modules.Normalize(),
    ]
    model = SentenceTransformer(modules=stack, prompts={"ask": "Ja: "}, default_prompt_name="ask")
    model.save(str(folder := tmp_path_factory.mktemp("made up")), create_model_card=False)
    return folder


@pytest.fixture
def folder(made_up, tmp_path):
    return shutil.copytree(made_up, tmp_path / "model")


def theirs(folder, texts=TEXTS, **options):
    return SentenceTransformer(str(folder), device="cpu").encode(texts, **options)


@pytest.mark.parametrize(
    ("file", "change"),
    [
        ("1_Pooling/config.json", {}),
        ("1_Pooling/config.json", {"include_prompt": False}),
        ("sentence_bert_config.json", {"do_lower_case": True, "max_seq_length": 25}),
        ("config_sentence_transformers.json", {"default_prompt_name": None, "truncate_dim": 9}),
    ],
)
def test_its_own_vector_beside_the_transformers(folder, tiny_bert, file, change):
    key = load(folder).readout_key(OWN)
    edit_json(folder / file, **change)
    encoder = load(folder)
    # Its own prompt and length limit are no part of the other poolings.
    reference = {OWN: theirs(folder), MEAN: reference_vectors(tiny_bert, TEXTS, 160)[MEAN]}
    assert worst_error(our_vectors(encoder, TEXTS, [MEAN, OWN]), reference) < 1e-4
    assert (encoder.readout_key(OWN) != key, encoder.readout_key(MEAN)) == (bool(change), "")


def test_a_prompt_takes_the_place_of_the_default(made_up):
    vectors = jaxprobe.encode(load(made_up), TEXTS, pooling="model", prompt="Nein, ")
    assert list(vectors) == [3]
    assert worst_error(vectors, {3: theirs(made_up, prompt="Nein, ")}) < 1e-4
    assert worst_error(vectors, {3: theirs(made_up)}) > 1e-2


def test_one_pass_serves_all_poolings_where_the_tokens_are_the_same(made_up):
    encoder = load(made_up).with_prompt("a ")
    vectors = our_vectors(encoder, ["Oui."], [MEAN, OWN])
    assert encoder.real_tokens == 7
    np.testing.assert_allclose(vectors[OWN], theirs(made_up, ["Oui."], prompt="a "), atol=1e-5)


def test_readouts(made_up, tiny_bert):
    readouts = load(made_up).readouts([0, 1], ["model", "last"])
    assert readouts == [Readout(0, "last"), Readout(1, "last"), OWN]
    with pytest.raises(JaxprobeError, match=r"has no modules\.json"):
        load(tiny_bert).readouts([0], ["model"])
    with pytest.raises(JaxprobeError, match="For words, choose"):
        our_vectors(load(made_up), [Sentence("a b", "", (0, 1))], [OWN])


def test_what_is_not_followed_is_refused_by_name_and_only_for_this_pooling(folder):
    def check(message):
        assert load(folder).readouts([3], ["mean"]) == [MEAN]
        with pytest.raises(JaxprobeError, match=message):
            load(folder).readouts([3], ["model"])

    edit_json(folder / "3_Dense" / "config.json", out_features=5)
    check("its settings imply")
    edit_json(folder / "2_Dense" / "config.json", activation_function="torch.nn.Mish")
    check("torch.nn.Mish")
    edit_json(folder / "2_Dense" / "config.json", use_residual=True)
    check("use_residual")
    listed = json.loads((folder / "modules.json").read_text())
    listed[1]["type"] = "own_code.Pooling"
    (folder / "modules.json").write_text(json.dumps(listed))
    check("own_code.Pooling")


@pytest.mark.real_weights
@pytest.mark.parametrize("name", ["all-MiniLM-L6-v2", "paraphrase-multilingual-MiniLM-L12-v2"])
def test_real_weights(name):
    try:
        encoder = load(f"sentence-transformers/{name}", 1)
    except JaxprobeError as error:
        pytest.skip(str(error))
    ours = jaxprobe.encode(encoder, TEXTS, pooling="model")
    error = worst_error(ours, {encoder.depth: theirs(encoder.checkpoint.folder)})
    print(f"{name}: {error:.1e}")
    assert error < 1e-4
