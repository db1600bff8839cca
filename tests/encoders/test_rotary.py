"""Llama, its kin and ModernBERT, against transformers."""

import shutil

import numpy as np
import pytest
import transformers

import jaxprobe
from jaxprobe import JaxprobeError
from jaxprobe.encoders.base import EncoderOptions, Readout
from jaxprobe.encoders.checkpoints.checkpoint import Checkpoint
from jaxprobe.encoders.checkpoints.hub import open_checkpoint
from jaxprobe.encoders.flax.architectures import find_port
from jaxprobe.encoders.loading import open_transformers
from jaxprobe.encoders.names import parse_encoder_name
from tests.support import devices, sample_texts
from tests.tiny_models import (
    SIZES,
    edit_json,
    load,
    our_vectors,
    reference_vectors,
    save_byte_pieces,
    save_family,
    save_random,
    worst_error,
)

# float32 rounding stays well under this, and a wrong weight or position is far over it.
TOLERANCE = 1e-4
# Most are longer than the sliding windows, and the last than the models.
TEXTS = [*sample_texts(1)[:8], "a", "🙂 <s>", " ".join(sample_texts(1))]
TOP = Readout(3, "mean")
MASKED = {"auto": transformers.AutoModelForMaskedLM}
GROUPED = {"num_key_value_heads": 2}
WINDOWED = GROUPED | {"head_dim": 16, "sliding_window": 6}
QWEN = {"sliding_window": 6, "use_sliding_window": True, "max_window_layers": 1} | GROUPED
GEMMA = WINDOWED | {"query_pre_attn_scalar": 5, "attention_bias": True}
BIASED = {"attention_bias": True, "mlp_bias": True}
LINEAR = {"rope_type": "linear", "factor": 3.0}
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 40, "beta_fast": 4}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 32}
# Each model's settings as transformers takes them; and then any as older releases wrote them.
MODELS = {
    "llama": (
        "llama",
        GROUPED | BIASED | {"head_dim": 16},
        {"rope_scaling": LLAMA3, "rope_theta": 99},
    ),
    "llama both ways": ("llama", {"is_causal": False, "rope_parameters": LINEAR}, None),
    "mistral": (
        "mistral",
        WINDOWED | {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}},
        None,
    ),
    "mistral both ways": ("mistral", WINDOWED | {"is_causal": False}, None),
    "qwen2": ("qwen2", QWEN, {"rope_scaling": YARN, "rope_theta": 50.0}),
    "qwen3": ("qwen3", QWEN | {"head_dim": 16, "attention_bias": True}, None),
    "gemma2": ("gemma2", GEMMA | {"attn_logit_softcapping": 2.0}, {}),
    "gemma3": (
        "gemma3_text",
        GEMMA,
        {"sliding_window_pattern": 2, "rope_scaling": LINEAR, "rope_local_base_freq": 20.0},
    ),
    "gemma3 embedder": ("gemma3_text", GEMMA | {"use_bidirectional_attention": True}, None),
    "eurobert": ("eurobert", MASKED | GROUPED | {"mask_token_id": 0}, None),
    "modernbert": ("modernbert", MASKED | BIASED | {"norm_bias": True, "local_attention": 6}, None),
    "mmbert": (
        "modernbert",
        MASKED | {"local_attention": 6},
        {
            "global_attn_every_n_layers": 2,
            "local_rope_theta": 30.0,
            "position_embedding_type": "sans_pos",
        },
    ),
}


def save(name, folder):
    kind, settings, older = MODELS[name]
    save_family(folder, kind, **settings)
    if older is not None:
        edit_json(folder / "config.json", without=["rope_parameters", "layer_types"], **older)
    return folder


def bridged(name):
    checkpoint = open_checkpoint(parse_encoder_name(str(name)))
    return open_transformers(checkpoint, EncoderOptions(devices(1)))


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    return save("gemma3", tmp_path_factory.mktemp("gemma"))


@pytest.mark.parametrize("name", MODELS)
def test_each_family_matches_transformers_and_keeps_its_key_from_pytorch(name, tmp_path):
    encoder, in_pytorch = load(save(name, tmp_path)), bridged(tmp_path)
    # Shortest first, since transformers keeps a longer text's dynamic scaling for the next.
    texts = sorted(TEXTS, key=encoder.tokenizer.count)
    scaled_lengths = {"mistral": 2 * 64, "qwen2": 4 * 40}
    reference = reference_vectors(tmp_path, texts, scaled_lengths.get(name, 64))
    assert encoder.backend == "flax"
    assert worst_error(our_vectors(encoder, texts, reference), reference) < TOLERANCE
    for attribute in ("fingerprint", "arithmetic", "causal", "max_tokens"):
        assert getattr(encoder, attribute) == getattr(in_pytorch, attribute)


def test_the_text_model_of_a_gemma_that_also_sees(tmp_path):
    text = SIZES | GEMMA | {"vocab_size": save_byte_pieces(tmp_path), "max_position_embeddings": 64}
    vision = SIZES | {"num_hidden_layers": 1, "image_size": 8, "patch_size": 4}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision, mm_tokens_per_image=4
    )
    save_random(transformers.Gemma3ForConditionalGeneration(config), tmp_path, seed=0)
    encoder, reference = load(tmp_path), reference_vectors(tmp_path, TEXTS, 64)
    assert encoder.backend == "flax"
    assert worst_error(our_vectors(encoder, TEXTS, [TOP]), reference) < TOLERANCE


@pytest.mark.parametrize("change", [{"sliding_window": 7}, {"rope_scaling": None}])
def test_the_comparison_notices_another_window_or_scaling(gemma, tmp_path, change):
    edit_json((folder := shutil.copytree(gemma, tmp_path / "model")) / "config.json", **change)
    reference = reference_vectors(folder, TEXTS, 64)
    assert worst_error(our_vectors(load(gemma), TEXTS, [TOP]), reference) > 10 * TOLERANCE


def test_a_row_too_long_to_attend_at_once(tmp_path):
    save_family(tmp_path, "mistral", **GROUPED, sliding_window=700, max_position_embeddings=1300)
    texts = [" ".join(sample_texts(10)), "Ja."]
    reference = reference_vectors(tmp_path, texts, 1300)
    readouts = [Readout(3, "last"), Readout(3, "max")]
    encoder = load(tmp_path, 1)
    assert worst_error(our_vectors(encoder, texts, readouts), reference) < TOLERANCE
    assert encoder.real_tokens > 1300


@pytest.mark.parametrize(
    "change",
    [
        {"rope_scaling": {"rope_type": "longrope"}},
        {"rope_scaling": YARN | {"rope_type": "yarn", "mscale": 2.0}},
        {"partial_rotary_factor": 0.5},
        {"hidden_activation": "mish"},
        {"attn_logit_softcapping": 5.0},
        {"layer_types": ["chunked_attention"] * 3},
        {"tie_last_hidden_states": False},
        {"quantization_config": {"bits": 4}},
        {"per_layer_config": {"1": {"sliding_window": 3}}},
    ],
)
def test_a_setting_that_is_not_ported_goes_to_pytorch(gemma, tmp_path, change):
    path = tmp_path / "config.json"
    shutil.copy(gemma / "config.json", path)
    assert find_port(Checkpoint(tmp_path))
    edit_json(path, **change)
    assert find_port(Checkpoint(tmp_path)) is None


def test_a_tensor_that_the_config_leaves_out_is_refused(gemma, tmp_path):
    folder = shutil.copytree(gemma, tmp_path / "model")
    edit_json(folder / "config.json", attention_bias=False)
    with pytest.raises(JaxprobeError, match=r"unexpected layers\.0\.self_attn\.k_proj\.bias"):
        load(folder)


def test_random_weights_are_drawn_in_flax(gemma):
    first, other = (load(f"random:{gemma}+seed={seed}") for seed in (0, 1))
    assert first.backend == "flax" and first.fingerprint != other.fingerprint
    # Gemma's norms start as the identity, so each token leaves the last with a mean square of 1.
    last = Readout(3, "last")
    np.testing.assert_allclose((our_vectors(first, TEXTS, [last])[last] ** 2).mean(1), 1, rtol=1e-3)


def test_first_pooling_is_flagged_even_from_the_cache(gemma, capsys):
    for pooling, is_flagged in [("first", True), ("first", True), ("last", False)]:
        jaxprobe.encode(load(gemma), TEXTS, layers="top", pooling=pooling)
        assert ("means nothing" in capsys.readouterr().err) == is_flagged


def test_streamed_weights_give_the_same_bits_and_are_not_kept(gemma, tiny_xlmr, monkeypatch):
    read, mapped = [], Checkpoint.mapped
    monkeypatch.setattr(Checkpoint, "mapped", lambda self, n: read.append(n) or mapped(self, n))
    readouts = [Readout(0, "last"), TOP, Readout("mean", "weighted")]
    for folder in (gemma, tiny_xlmr, f"random:{tiny_xlmr}"):
        whole = load(folder, tokens_per_device=256)
        expected = our_vectors(whole, sample_texts(3), readouts)
        budget = whole.memory_needed() - 1
        streamed = load(folder, tokens_per_device=256, memory_budget=budget)
        assert "held whole" in whole.plan_note() and "a block at a time" in streamed.plan_note()
        assert streamed.memory_needed() <= budget
        assert worst_error(our_vectors(streamed, sample_texts(3), readouts), expected) == 0
        if folder == gemma:
            for encoder, reads_again in [(whole, False), (streamed, True), (whole, True)]:
                read.clear()
                our_vectors(encoder, TEXTS[:1], readouts)
                assert bool(read) == reads_again
                encoder.release()


def test_eight_devices_agree_with_one(gemma):
    single, eight = (our_vectors(load(gemma, count), TEXTS, [TOP]) for count in (1, 8))
    assert worst_error(eight, single) < 1e-5  # other shapes sum in another order


@pytest.mark.real_weights
@pytest.mark.parametrize(
    "name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "answerdotai/ModernBERT-base"]
)
def test_real_weights(name):
    try:
        folder = open_checkpoint(parse_encoder_name(name)).folder
    except JaxprobeError as error:
        pytest.skip(str(error))
    # The last is longer than ModernBERT's window.
    texts = [*sample_texts(1)[::2], " ".join(sample_texts(1)[:7])]
    encoder, reference = load(folder, 1), reference_vectors(folder, texts, 8192)
    assert encoder.backend == "flax"
    error = worst_error(our_vectors(encoder, texts, reference), reference)
    print(f"{name}: {error:.1e}, longest {encoder.tokenizer.longest}")
    assert error < TOLERANCE
