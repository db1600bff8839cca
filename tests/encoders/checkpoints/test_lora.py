import json
import shutil

import peft
import pytest
import torch
import transformers

from jaxprobe import JaxprobeError, load_encoder
from jaxprobe.data.sentence import Sentence
from tests.support import sample_texts
from tests.tiny_models import (
    SIZES,
    our_vectors,
    pooled_states,
    save_bert,
    save_byte_pieces,
    save_random,
    worst_error,
)

TEXTS = sample_texts(1)[:4]
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def save_adapter(base, folder, kind=transformers.AutoModel, **settings):
    """Returns the vectors that peft gives, running the adapter unmerged."""
    torch.manual_seed(0)
    config = peft.LoraConfig(**{"r": 2, "lora_alpha": 6} | settings)
    model = peft.get_peft_model(kind.from_pretrained(base), config).eval()
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    inputs = (tokenizer(text, return_tensors="pt") for text in TEXTS)
    return pooled_states(model(**batch, output_hidden_states=True) for batch in inputs)


@pytest.fixture
def adapter(tiny_bert, tmp_path):
    save_adapter(tiny_bert, tmp_path / "adapter")
    return tmp_path / "adapter"


def edit_settings(adapter, **changes):
    path = adapter / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"kind": transformers.AutoModelForSequenceClassification, "task_type": "SEQ_CLS"},
        {"use_rslora": True, "rank_pattern": {"value": 3}, "alpha_pattern": {r"1\..*query": 1}},
        {"target_modules": ["dense", "word_embeddings"], "use_dora": True},
        {"bias": "all", "modules_to_save": ["LayerNorm"], "layers_to_transform": [1]},
    ],
    ids=["plain", "under a head", "scales", "dora", "whole tensors"],
)
def test_merged_adapters_match_peft(tiny_bert, tmp_path, settings):
    reference = save_adapter(tiny_bert, tmp_path, **settings)
    assert worst_error(our_vectors(load_encoder(tmp_path), TEXTS, reference), reference) < 1e-4
    assert worst_error(our_vectors(load_encoder(tiny_bert), TEXTS, reference), reference) > 0.01


@pytest.mark.parametrize("kind", [transformers.AutoModel, transformers.AutoModelForImageTextToText])
def test_an_adapter_of_a_gemma_that_also_sees(tmp_path, kind):
    text = SIZES | {"vocab_size": save_byte_pieces(base := tmp_path / "base")}
    text |= {"num_key_value_heads": 2, "head_dim": 8, "max_position_embeddings": 128}
    vision = SIZES | {"num_hidden_layers": 1, "image_size": 8, "patch_size": 4}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision, mm_tokens_per_image=4
    )
    save_random(transformers.Gemma3ForConditionalGeneration(config), base, seed=0)
    reference = save_adapter(base, tmp_path / "adapter", kind, target_modules="all-linear")
    assert (
        worst_error(our_vectors(load_encoder(tmp_path / "adapter"), TEXTS, reference), reference)
        < 1e-4
    )
    assert worst_error(our_vectors(load_encoder(base), TEXTS, reference), reference) > 0.01


def test_a_base_saved_without_its_head(tmp_path):
    base = save_bert(tmp_path / "base", kind=transformers.BertModel)
    reference = save_adapter(base, tmp_path / "adapter", transformers.AutoModelForMaskedLM)
    ours = our_vectors(load_encoder(tmp_path / "adapter"), TEXTS, reference)
    assert worst_error(ours, reference) < 1e-4


def test_an_adapter_brings_its_own_tokenizer_if_it_has_one(adapter, tiny_bert):
    assert load_encoder(adapter).screen([Sentence("Ω")]).unknown_tokens == [1]
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_bert)
    pieces = {"Ω" if piece == "a" else piece: row for piece, row in tokenizer.vocab.items()}
    transformers.BertTokenizer(pieces, do_lower_case=False).save_pretrained(adapter)
    assert load_encoder(adapter).screen([Sentence("Ω")]).unknown_tokens == [0]


def test_the_fingerprint_follows_the_base_the_adapter_and_its_scale(adapter, tiny_bert, tmp_path):
    original = load_encoder(adapter).fingerprint
    moved = shutil.copytree(tiny_bert, tmp_path / "moved")
    edit_settings(adapter, base_model_name_or_path=str(tmp_path / "gone"))
    with pytest.raises(JaxprobeError, match=r"\+base="):
        load_encoder(adapter)
    assert load_encoder(f"{adapter}+base={moved}").fingerprint == original

    save_adapter(tiny_bert, tmp_path / "other", target_modules=["key"])
    names = [tiny_bert, tmp_path / "other", f"{adapter}+base={save_bert(moved, seed=1)}"]
    others = [load_encoder(name).fingerprint for name in names]
    edit_settings(adapter, lora_alpha=7)
    others.append(load_encoder(f"{adapter}+base={tiny_bert}").fingerprint)
    assert len({original, *others}) == 5


@pytest.mark.parametrize(
    "change", [{"peft_type": "IA3"}, {"init_lora_weights": "pissa"}, {"lora_bias": True}]
)
def test_variants_that_would_merge_wrongly_are_refused(adapter, change):
    edit_settings(adapter, **change)
    with pytest.raises(JaxprobeError, match=f"whose {next(iter(change))} is"):
        load_encoder(adapter)


@pytest.mark.parametrize(
    ("sizes", "message"), [({"num_hidden_layers": 2}, "lacks"), ({"hidden_size": 16}, "shapes")]
)
def test_the_wrong_base_is_refused(adapter, tmp_path, sizes, message):
    with pytest.raises(JaxprobeError, match=message):
        load_encoder(f"{adapter}+base={save_bert(tmp_path / 'base', **sizes)}")


def test_an_adapter_is_never_ignored(adapter, tiny_bert):
    with pytest.raises(JaxprobeError, match="is for an adapter"):
        load_encoder(f"{tiny_bert}+base={tiny_bert}")
    shutil.copytree(tiny_bert, adapter, dirs_exist_ok=True)
    with pytest.raises(JaxprobeError, match="both an adapter and a whole model"):
        load_encoder(adapter)
