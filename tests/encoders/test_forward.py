"""How the forward pass runs: on the devices, ahead of time, and for other platforms."""

import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
import torch
import transformers

from jaxprobe.data.sentence import Sentence
from jaxprobe.encoders.base import Readout
from jaxprobe.encoders.edits import Edit
from jaxprobe.encoders.flax import forward
from jaxprobe.encoders.scoring import Scorer, Where
from tests.support import sample_texts
from tests.tiny_models import (
    edit_json,
    load,
    our_vectors,
    pooled_states,
    reference_model,
    reference_vectors,
    save_bert,
    save_family,
    worst_error,
)

# float32 rounding stays well under this, and a wrong weight or position is far over it.
TOLERANCE = 1e-4
TEXTS = sample_texts(1)[:4]
READOUTS = [Readout(0, "mean"), Readout(3, "mean")]


@pytest.fixture
def compilations():
    """The names of the programs that are compiled, or loaded from the cache, from now on."""
    names = []

    def listen(event, _, fun_name="", **__):
        if event.endswith("backend_compile_duration"):
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield names
    jax.monitoring.unregister_event_duration_listener(listen)


def test_vectors_stay_on_the_devices_and_prepare_leaves_nothing_to_do(tiny_bert, compilations):
    encoder = load(tiny_bert, tokens_per_device=192)
    assert encoder.resident_bytes() == 0
    encoder.with_prompt("a ").prepare(READOUTS)
    held = encoder.resident_bytes()
    assert compilations and held > 0
    compilations.clear()
    encoder.prepare(READOUTS)
    # Each is 16 tokens, so they fill rows of the usual width.
    texts = [f"Ja, das sind {a}{b}e." for a in "adeinrst" for b in "adeinrst"]
    batches = list(encoder.encode([*map(Sentence, texts)], READOUTS))
    assert (compilations, encoder.resident_bytes()) == ([], held)
    assert all(
        isinstance(array, jax.Array) for batch in batches for array in batch.vectors.values()
    )
    encoder.release()
    assert encoder.resident_bytes() == 0


def test_preparing_beside_encoding_changes_nothing(tiny_bert):
    encoder = load(tiny_bert)
    with ThreadPoolExecutor(1) as thread:
        prepared = thread.submit(encoder.prepare, READOUTS)
        vectors = our_vectors(encoder, TEXTS, READOUTS)
    prepared.result()
    assert worst_error(vectors, our_vectors(load(tiny_bert), TEXTS, READOUTS)) == 0


def test_new_edits_compile_nothing(tiny_bert, compilations):
    scorer, sentences = Scorer(load(tiny_bert, 1, tokens_per_device=256)), [Sentence("Ja, da.")]
    before = scorer.score(sentences, [[Edit(1, np.eye(32, 1), np.eye(1, 32))]])
    compilations.clear()
    after = scorer.score(
        sentences, [[Edit(2, np.eye(32, 3), np.eye(3, 32))]], Where("word", [(0, 2)])
    )
    assert not compilations and before != after


def test_the_stamp_lasts_until_a_file_changes(tiny_bert, tmp_path, monkeypatch):
    folder = shutil.copytree(tiny_bert, tmp_path / "model")
    assert load(folder).stamp is None  # the files could still change within one tick of the clock
    now = time.time
    monkeypatch.setattr(time, "time", lambda: now() + 60)
    encoder = load(folder)
    stamp = encoder.stamp
    assert stamp and stamp == load(folder).stamp != load(f"random:{folder}").stamp
    edit_json(folder / "tokenizer_config.json", truncation_side="left")
    assert encoder.stamp is None and load(folder).stamp not in (None, stamp)


@pytest.mark.parametrize("activation", ["gelu", "silu"], ids=["flax", "bridge"])
def test_a_pair_is_read_with_its_token_types(tmp_path, activation):
    encoder = load(save_bert(tmp_path, hidden_act=activation))
    tokenizer, model = (
        transformers.AutoTokenizer.from_pretrained(tmp_path),
        reference_model(tmp_path),
    )
    pairs = [("Ja, da.", "Nein."), ("Nein.", "Ja, da."), ("Ja.", None)]
    outputs = (
        model(**tokenizer(*pair, return_tensors="pt"), output_hidden_states=True) for pair in pairs
    )
    ours = our_vectors(encoder, [Sentence(text, text2=second) for text, second in pairs], READOUTS)
    assert worst_error(ours, pooled_states(outputs)) < TOLERANCE


@pytest.mark.parametrize(
    ("kind", "settings"), [("mamba", {}), ("llama", {"tie_last_hidden_states": False})]
)
def test_layer_0_is_the_embeddings_and_the_top_is_normed(tmp_path, kind, settings):
    encoder, model = load(save_family(tmp_path, kind, **settings)), reference_model(tmp_path)
    ids = torch.tensor([transformers.AutoTokenizer.from_pretrained(tmp_path)(TEXTS[0]).input_ids])
    outputs = []
    model.layers[0].register_forward_hook(lambda _, __, output: outputs.append(output))
    top = model(ids).last_hidden_state
    layers = {0: model.get_input_embeddings()(ids), 1: outputs[0], 3: top}
    expected = {Readout(n, "mean"): states.mean(1).detach().numpy() for n, states in layers.items()}
    assert encoder.depth == 3
    assert worst_error(our_vectors(encoder, TEXTS[:1], expected), expected) < TOLERANCE


@pytest.mark.parametrize("activation", ["silu", "mish"], ids=["flax", "bridge"])
@pytest.mark.parametrize("scaling", ["yarn", "dynamic"])
def test_a_scaled_model_reads_its_whole_length(tmp_path, scaling, activation):
    rope = {"rope_type": scaling, "factor": 3.0}
    save_family(tmp_path, rope_parameters=rope, hidden_act=activation, max_position_embeddings=20)
    # Shortest first, since transformers keeps a longer text's scaling for the next.
    texts = ["Ja.", "🙂" * 7, "🙂 ☃" * 5, " ".join(sample_texts(1))]
    reference, encoder = reference_vectors(tmp_path, texts, 60), load(tmp_path, 1)
    assert encoder.screen([*map(Sentence, texts)]).truncated.tolist() == [False] * 3 + [True]
    assert worst_error(our_vectors(encoder, texts, READOUTS), reference) < TOLERANCE


@pytest.fixture
def lowered(monkeypatch):
    """Programs are lowered for a TPU and a GPU, and answer with zeros. Yields their products."""
    products = []

    def lowering(program):
        def lower(*arguments):
            exported = jax.export.export(program, platforms=["tpu", "cuda"])(*arguments)
            lines = exported.mlir_module().splitlines()
            products.append([line for line in lines if "stablehlo.dot_general" in line])
            zeros = [np.zeros(array.shape, array.dtype) for array in exported.out_avals]
            return jax.tree.unflatten(exported.out_tree, zeros)

        return lower

    apply_module = lowering(forward.apply_module("tpu"))
    monkeypatch.setattr(forward, "apply_module", lambda _: apply_module)
    monkeypatch.setattr(forward, "pool", lowering(forward.pool))
    monkeypatch.setattr(forward, "apply_edit", lowering(forward.apply_edit))
    return products


@pytest.mark.parametrize(
    ("dtype", "precision", "mark"),
    [
        ("float32", "highest", "HIGHEST, HIGHEST"),
        ("float32", "BF16_BF16_F32_X3", "num_primitive_operations = 3"),
        ("bfloat16", "auto", "xbf16>, tensor"),
    ],
)
@pytest.mark.parametrize("kind", ["bert", "gemma2", "qwen3", "modernbert"])
def test_blocks_and_pooling_lower_for_accelerators(kind, dtype, precision, mark, tmp_path, lowered):
    if kind == "bert":
        save_bert(tmp_path)
    else:
        save_family(tmp_path, kind, transformers.AutoModel, num_key_value_heads=2)
    encoder = load(tmp_path, dtype=dtype, matmul_precision=precision)
    readouts = encoder.readouts([2], ["mean", "max", "first"], ["residual", "neurons"])
    list(encoder.encode([Sentence("Ja.")], readouts))
    embeddings, *blocks, pooling = lowered
    count = 9 if kind != "bert" and dtype == "float32" else 6
    assert not embeddings and [len(block) for block in blocks] == [2 * count] * 2  # two platforms
    assert all(mark in line for block in blocks for line in block)
    assert any("HIGHEST" in line for block in blocks for line in block) == (precision == "highest")
    assert pooling and all("HIGHEST, HIGHEST" in line for line in pooling)


def test_edits_and_the_head_lower_for_accelerators(tiny_bert, lowered):
    edit = Edit(2, np.eye(32, 1), np.eye(1, 32))
    Scorer(load(tiny_bert)).score([Sentence("Ja.")], [[edit]])
    # The embeddings, two blocks, the edit, the last block, and the head.
    assert [len(products) // 2 for products in lowered] == [0, 6, 6, 3, 6, 3]
    assert all("HIGHEST, HIGHEST" in line for products in lowered for line in products)
