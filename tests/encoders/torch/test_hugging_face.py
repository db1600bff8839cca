import argparse
import json
import shutil

import numpy as np
import peft
import pytest
import safetensors.torch
import torch
import transformers

import jaxprobe
from jaxprobe import JaxprobeError
from jaxprobe.data.sentence import Sentence
from jaxprobe.encoders.base import Readout
from jaxprobe.encoders.checkpoints.hub import open_checkpoint
from jaxprobe.encoders.loading import open_transformers
from jaxprobe.encoders.names import parse_encoder_name
from jaxprobe.encoders.torch import hugging_face
from tests.support import sample_texts
from tests.tiny_models import CHARACTERS, pooled, save_word_pieces, worst_error
from tests.tiny_recurrent import encode

TOP = Readout(2, "mean")
SENTENCES = [Sentence(text) for text in [*sample_texts(1)[:5], "ab", "ba", "a b " * 300]]
SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
SHORT = SIZES | {"max_position_embeddings": 40}
GEMMA = SHORT | {"intermediate_size": 24, "num_key_value_heads": 1, "head_dim": 8}
GEMMA |= {"vocab_size": 5 + 2 * len(CHARACTERS), "sliding_window": 8}
CAUSAL, MASKED = transformers.AutoModelForCausalLM, transformers.AutoModelForMaskedLM
SEQ2SEQ = transformers.AutoModelForSeq2SeqLM
# The class that saves each, its settings, and the most tokens that it takes.
MODELS = {
    "gpt2": (CAUSAL, SHORT, 40),
    "llama": (CAUSAL, SHORT | {"intermediate_size": 24}, 40),
    # Its top layer is narrower than the others.
    "opt": (CAUSAL, SHORT | {"ffn_dim": 24, "word_embed_proj_dim": 8}, 40),
    "t5": (SEQ2SEQ, {"d_model": 16, "d_kv": 4, "d_ff": 24, "num_layers": 2}, 512),
    "t5gemma": (SEQ2SEQ, {"encoder": GEMMA, "decoder": GEMMA}, 40),
    # Its positions are not saved.
    "marian": (SEQ2SEQ, SHORT | {"pad_token_id": 0, "decoder_attention_heads": 2}, 40),
    # Its positions start at 2, and its checkpoint has no pooler.
    "mpnet": (MASKED, SHORT | {"intermediate_size": 24}, 38),
    # It ignores the attention mask.
    "fnet": (MASKED, SHORT | {"intermediate_size": 24}, 40),
    # Its tokenizer gives token types.
    "xlnet": (CAUSAL, {"d_model": 16, "n_layer": 2, "n_head": 2, "d_inner": 24}, 512),
}


def save(kind, folder):
    """Returns the model, which has never been through a file."""
    if kind == "xlnet":
        pieces = ["<unk>", "<s>", "</s>", "<cls>", "<sep>", "<pad>", "<mask>", "▁", *CHARACTERS]
        names = ["input_ids", "token_type_ids", "attention_mask"]
        tokenizer = transformers.XLNetTokenizer(
            [(p, -1.0) for p in pieces], model_input_names=names
        )
        tokenizer.save_pretrained(folder)
        size = len(tokenizer)
    else:
        size = save_word_pieces(folder)
    auto, settings, _ = MODELS[kind]
    torch.manual_seed(0)
    model = auto.from_config(
        transformers.AutoConfig.for_model(kind, vocab_size=size, **settings),
        attn_implementation="eager",
    )
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter) * parameter.requires_grad
    model.save_pretrained(folder)
    return model.eval()


def reference(model, folder, max_tokens, with_types=False):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = model.get_encoder() if model.config.is_encoder_decoder else model.base_model
    vectors = {}
    for text, *_ in SENTENCES:
        inputs = tokenizer(
            [text], truncation=True, max_length=max_tokens, return_token_type_ids=with_types
        ).convert_to_tensors("pt")
        with torch.no_grad():
            layers = [
                states[0].numpy()
                for states in model(**inputs, output_hidden_states=True).hidden_states
            ]
        named = dict(enumerate(layers))
        if layers[1].shape == layers[2].shape:
            named["mean"] = np.mean(layers[1:], 0)
        for layer, states in named.items():
            for pooling, vector in pooled(states).items():
                vectors.setdefault(Readout(layer, pooling), []).append(vector)
    return {readout: np.stack(rows) for readout, rows in vectors.items()}


@pytest.fixture
def bridged(options):
    def open_it(name, **changes):
        checkpoint = open_checkpoint(parse_encoder_name(str(name)))
        return open_transformers(checkpoint, options._replace(**changes))

    return open_it


@pytest.fixture(scope="module")
def saved_gpt2(tmp_path_factory):
    model = save("gpt2", folder := tmp_path_factory.mktemp("gpt2"))
    return folder, reference(model, folder, 40)


@pytest.fixture
def gpt2(saved_gpt2, tmp_path):
    return shutil.copytree(saved_gpt2[0], tmp_path / "gpt2")


def configure(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def replace_weights(folder, change):
    """With a pytorch_model.bin."""
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    torch.save(change(tensors), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()


@pytest.mark.parametrize("kind", MODELS)
def test_every_layer_and_pooling_matches_transformers(bridged, tmp_path, kind):
    model, max_tokens = save(kind, tmp_path), MODELS[kind][2]
    expected = reference(model, tmp_path, max_tokens, with_types=kind == "xlnet")
    encoder = bridged(tmp_path)
    assert (encoder.backend, encoder.depth, encoder.max_tokens) == ("torch", 2, max_tokens)
    assert worst_error(encode(encoder, SENTENCES, expected), expected) < 1e-4
    assert list(encoder.screen(SENTENCES[-2:]).truncated) == [False, True]
    if kind == "opt":
        with pytest.raises(JaxprobeError, match="have no mean"):
            encoder.width(Readout("mean", "mean"))


def test_bfloat16_is_close_and_cached_apart(bridged, saved_gpt2):
    folder, expected = saved_gpt2
    encoder = bridged(folder, dtype="bfloat16")
    # bfloat16 keeps 8 bits, and a few roundings add up.
    assert 1e-4 < worst_error(encode(encoder, SENTENCES, [TOP]), expected) < 3e-2
    assert encoder.arithmetic != bridged(folder).arithmetic


def test_a_bin_file_of_bfloat16_is_read(bridged, gpt2):
    replace_weights(
        gpt2, lambda tensors: {name: tensor.bfloat16() for name, tensor in tensors.items()}
    )
    expected = reference(CAUSAL.from_pretrained(gpt2, dtype=torch.float32), gpt2, 40)
    assert worst_error(encode(bridged(gpt2), SENTENCES, [TOP]), expected) < 1e-4


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_an_adapter_is_merged(bridged, saved_gpt2, tmp_path):
    folder, unadapted = saved_gpt2
    settings = peft.LoraConfig(r=2, target_modules=["c_attn", "c_proj"], init_lora_weights=False)
    model = peft.get_peft_model(CAUSAL.from_pretrained(folder), settings).eval()
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    encoder = bridged(f"mine={tmp_path / 'adapter'}+base={folder}")
    vectors = encode(encoder, SENTENCES, [TOP])
    assert worst_error(vectors, reference(model.base_model.model, folder, 40)) < 1e-4
    assert worst_error(vectors, unadapted) > 1e-2
    assert encoder.fingerprint != bridged(folder).fingerprint


def test_a_tokenizer_is_borrowed(bridged, gpt2, saved_gpt2):
    for path in gpt2.glob("tokenizer*"):
        path.unlink()
    encoder = bridged(f"mine={gpt2}+tokenizer={saved_gpt2[0]}")
    assert worst_error(encode(encoder, SENTENCES, [TOP]), saved_gpt2[1]) < 1e-4


def test_a_seed_gives_fresh_weights_that_repeat(bridged, gpt2):
    (gpt2 / "model.safetensors").unlink()
    encoders = [bridged(f"random:{gpt2}+seed={seed}") for seed in (0, 0, 1)]
    vectors = [encode(encoder, SENTENCES, [TOP])[TOP].tobytes() for encoder in encoders]
    for values in (vectors, [encoder.fingerprint for encoder in encoders]):
        assert values[0] == values[1] != values[2]


def test_the_fingerprint_follows_settings_and_not_names(bridged, gpt2):
    before = bridged(gpt2).fingerprint
    configure(gpt2, _name_or_path="another/name", transformers_version="4.0.0")
    assert bridged(gpt2).fingerprint == before
    configure(gpt2, activation_function="relu")
    assert bridged(gpt2).fingerprint != before


def test_a_repositorys_code_is_never_run(bridged, gpt2, saved_gpt2):
    (gpt2 / "own.py").write_text(f"open({str(gpt2 / 'ran')!r}, 'w')")
    configure(gpt2, auto_map={"AutoModel": "own.BidirectionalGPT2"})
    with pytest.raises(JaxprobeError, match="needs BidirectionalGPT2"):
        bridged(gpt2)
    classes = {"AutoConfig": "own.Own", "AutoModel": "own.GPT2Model"}
    configure(gpt2, auto_map=classes, _attn_implementation_internal="no such kernel")
    encoder = bridged(gpt2)
    assert worst_error(encode(encoder, SENTENCES, [TOP]), saved_gpt2[1]) < 1e-4
    assert "not with its repository's own code" in encoder.notices([])[0]
    configure(gpt2, model_type="own")
    with pytest.raises(JaxprobeError, match="never runs"):
        bridged(gpt2)
    assert not (gpt2 / "ran").exists()


def test_first_pooling_of_a_decoder_is_flagged(bridged, gpt2, tiny_bert, capsys):
    for folder, is_flagged in [(gpt2, True), (tiny_bert, False)]:
        encoder = bridged(folder)
        assert encoder.causal == is_flagged
        jaxprobe.encode(encoder, ["Ja."], layers=1, pooling="first")
        assert ("only the first token" in capsys.readouterr().err) == is_flagged


def test_tensors_that_have_no_place_are_never_dropped_quietly(bridged, gpt2):
    tensors = safetensors.torch.load((gpt2 / "model.safetensors").read_bytes())

    def notices_with(name):
        safetensors.torch.save_file(tensors | {name: torch.ones(2)}, gpt2 / "model.safetensors")
        return bridged(gpt2).notices([])

    assert notices_with("transformer.h.0.attn.masked_bias") == notices_with("score.weight") == []
    assert "without its tensors projector.weight" in notices_with("projector.weight")[0]
    with pytest.raises(JaxprobeError, match=r"holds .*h\.1\.adapter\.weight.* no place for"):
        notices_with("transformer.h.1.adapter.weight")


def without_a_norm(tensors):
    return {name: tensor for name, tensor in tensors.items() if "ln_f" not in name}


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda folder: configure(folder, model_type="gpt99"), "no architecture 'gpt99'"),
        (lambda folder: configure(folder, n_layer=1), r"holds .*h\.1.* no place for"),
        (lambda folder: configure(folder, n_inner=8), "do not fit config.json"),
        (lambda folder: configure(folder, n_head=3), "Cannot load"),
        (lambda folder: configure(folder, quantization_config={"bits": 4}), "is quantised"),
        (lambda folder: replace_weights(folder, without_a_norm), "lacks the tensors ln_f"),
        (lambda folder: replace_weights(folder, lambda _: argparse.Namespace()), "Namespace"),
        (lambda folder: (folder / "model.safetensors").write_text("x"), "damaged"),
    ],
)
def test_a_bad_model_is_refused_on_opening(bridged, gpt2, spoil, message):
    spoil(gpt2)
    with pytest.raises(JaxprobeError, match=message):
        bridged(gpt2)


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"vocab_size": 50}, "but the model only 50"), ({"model_type": "vit"}, "plain text")],
)
def test_a_model_that_cannot_take_the_text_is_refused(bridged, gpt2, changes, message):
    configure(gpt2, **SIZES | changes)
    with pytest.raises(JaxprobeError, match=message):
        bridged(f"random:{gpt2}")


def test_a_model_too_large_for_memory_is_refused_before_loading(bridged, gpt2, monkeypatch):
    monkeypatch.setattr(hugging_face, "default_memory_limit", lambda: 1000)
    with pytest.raises(JaxprobeError, match="of memory to load"):
        bridged(gpt2)
