import itertools
import json
import shutil

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch
import transformers

from jaxprobe import JaxprobeError, load_encoder
from jaxprobe.data.sentence import Sentence
from jaxprobe.encoders.base import Readout
from jaxprobe.encoders.checkpoints.checkpoint import Checkpoint
from tests.support import sample_texts
from tests.tiny_models import edit_json, our_vectors, reference_vectors, save_bert, worst_error

TEXTS = sample_texts(1)[:4]
DENSE = "bert.encoder.layer.2.output.dense.weight"


@pytest.fixture
def folder(tiny_bert, tmp_path):
    return shutil.copytree(tiny_bert, tmp_path / "model")


def edit_weights(folder, edit):
    path = folder / "model.safetensors"
    safetensors.numpy.save_file(edit(safetensors.numpy.load_file(path)), path, {"format": "pt"})


def error_against_transformers(folder):
    reference = reference_vectors(folder, TEXTS, 160)
    return worst_error(our_vectors(load_encoder(folder), TEXTS, reference), reference)


@pytest.mark.parametrize(
    "kind",
    [
        transformers.BertModel,
        transformers.BertForSequenceClassification,
        transformers.BertForQuestionAnswering,
    ],
)
def test_bare_and_fine_tuned_models(kind, tmp_path):
    assert error_against_transformers(save_bert(tmp_path, kind=kind)) < 1e-4


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_half_precision_files(folder, dtype):
    edit_weights(folder, lambda tensors: {k: v.astype(dtype) for k, v in tensors.items()})
    assert error_against_transformers(folder) < 1e-4


def test_sharded_files(folder):
    model = transformers.AutoModel.from_pretrained(folder)
    (folder / "model.safetensors").unlink()
    model.save_pretrained(folder, max_shard_size="50KB")
    assert len(list(folder.glob("*.safetensors"))) > 1
    assert error_against_transformers(folder) < 1e-4


@pytest.mark.parametrize("shards", [1, 2])
def test_pytorch_files(folder, tiny_bert, shards):
    tensors = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    (folder / "model.safetensors").unlink()
    files = [f"pytorch_model-0000{n}-of-00002.bin" for n in (1, 2)]
    files = files if shards > 1 else ["pytorch_model.bin"]
    places = dict(zip(tensors, itertools.cycle(files)))
    for file in files:
        torch.save({k: v for k, v in tensors.items() if places[k] == file}, folder / file)
    if shards > 1:
        (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": places}))
    top = Readout(3, "mean")
    ours, original = (our_vectors(load_encoder(f), TEXTS, [top])[top] for f in (folder, tiny_bert))
    np.testing.assert_array_equal(ours, original)


def test_tokenizer_config_overrides_tokenizer_json(folder, tiny_bert):
    edit_json(folder / "tokenizer_config.json", do_lower_case=True)
    assert error_against_transformers(folder) < 1e-4
    assert load_encoder(folder).fingerprint != load_encoder(tiny_bert).fingerprint


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda t: {k: v for k, v in t.items() if k != DENSE}, "missing encoder.layer.2.output"),
        (lambda t: t | {"bert.encoder.adapter.weight": t[DENSE]}, "unexpected encoder.adapter"),
        (lambda t: t | {DENSE: t[DENSE].T.copy()}, r"has shape \(48, 32\).*implies \(32, 48\)"),
    ],
)
def test_every_tensor_is_accounted_for(folder, edit, message):
    edit_weights(folder, edit)
    with pytest.raises(JaxprobeError, match=message):
        load_encoder(folder)


@pytest.mark.parametrize(
    "change",
    [{"auto_map": {"AutoModel": "code.Model"}}, {"position_embedding_type": "relative_key"}],
)
def test_models_that_transformers_would_run_wrongly_are_refused(folder, change):
    edit_json(folder / "config.json", **change)
    with pytest.raises(JaxprobeError, match=next(iter(change))):
        load_encoder(folder)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: (f / "model.safetensors").write_bytes(b"x" * 99), "damaged"),
        (lambda f: (f / "model.safetensors").unlink(), "no model.safetensors"),
        (lambda f: (f / "config.json").write_text("{"), "config.json"),
        (lambda f: [path.unlink() for path in f.glob("tokenizer*")], "tokenizer"),
    ],
)
def test_damaged_folders_are_refused(folder, damage, message):
    damage(folder)
    with pytest.raises(JaxprobeError, match=message):
        load_encoder(folder)


def test_layers_past_the_deepest_wanted_are_not_even_read(tiny_bert, monkeypatch):
    read, original = [], Checkpoint.mapped
    monkeypatch.setattr(Checkpoint, "mapped", lambda self, n: read.append(n) or original(self, n))
    our_vectors(load_encoder(tiny_bert), TEXTS, [Readout(1, "mean")])
    assert {name.split(".")[3] for name in read if ".layer." in name} == {"0"}


def test_fingerprint_follows_content_not_path(folder, tiny_bert):
    original = load_encoder(tiny_bert).fingerprint
    assert load_encoder(folder).fingerprint == original
    edit_weights(folder, lambda tensors: tensors | {DENSE: tensors[DENSE] * 2})
    assert load_encoder(folder).fingerprint != original


def test_a_model_opens_from_memory_until_its_files_change(folder, monkeypatch):
    monkeypatch.setattr("jaxprobe.encoders.checkpoints.memo._SETTLING_SECONDS", -1)
    first = load_encoder(folder)
    with monkeypatch.context() as patch:
        patch.setattr("jaxprobe.encoders.flax.architectures.find_port", None)
        patch.setattr("jaxprobe.encoders.tokens.tokenizer_files.load_tokenizer", None)
        again = load_encoder(folder)
        assert (again.fingerprint, again.notices(["en"])) == (first.fingerprint, [])
        assert again.memory_needed() == first.memory_needed()
    assert error_against_transformers(folder) < 1e-4
    assert load_encoder(f"random:{folder}").fingerprint != first.fingerprint
    edit_weights(folder, lambda tensors: tensors | {DENSE: tensors[DENSE] * 2})
    assert load_encoder(folder).fingerprint != first.fingerprint
    edit_json(folder / "config.json", intermediate_size=40)
    with pytest.raises(JaxprobeError, match="the config implies"):
        load_encoder(folder)


def test_screening(tiny_bert):
    texts = ["", "\u200b", "a " * 158, "a " * 159, "a ሰላም b"]
    screening = load_encoder(tiny_bert).screen([Sentence(text) for text in texts])
    assert screening.empty.tolist() == [True, True, False, False, False]
    assert screening.truncated.tolist() == [False, False, False, True, False]
    assert screening.tokens.tolist() == [0, 0, 158, 158, 3]
    assert screening.unknown_tokens.tolist() == [0, 0, 0, 0, 1]


def test_a_tokenizer_taken_from_another_model(folder, tiny_bert, tiny_xlmr):
    for path in folder.glob("tokenizer*"):
        path.unlink()
    with pytest.raises(JaxprobeError, match=r"\+tokenizer="):
        load_encoder(folder)
    borrowing = load_encoder(f"{folder}+tokenizer={tiny_bert}")
    assert borrowing.fingerprint == load_encoder(tiny_bert).fingerprint
    assert borrowing.notices(["en"]) == []
    mismatched = load_encoder(f"{tiny_bert}+tokenizer={tiny_xlmr}")
    assert mismatched.fingerprint != borrowing.fingerprint
    assert "Do they match?" in mismatched.notices(["en"])[0]
    with pytest.raises(JaxprobeError, match="but the model only"):
        load_encoder(f"{tiny_xlmr}+tokenizer={tiny_bert}")
