"""Small random models in Hugging Face's formats, and transformers as the reference for ours."""

import json

import numpy as np
import tokenizers
import torch
import transformers

from jaxprobe.data.sentence import Sentence
from jaxprobe.encoders.base import EncoderOptions, Readout
from jaxprobe.encoders.loading import open_encoder
from jaxprobe.encoders.names import parse_encoder_name
from tests.support import devices, sample_texts

SIZES = {
    "hidden_size": 32,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "intermediate_size": 48,
}
CHARACTERS = sorted(set("".join(sample_texts(1000))) - {" "})
XLM_LANGUAGES = "ar bg de el en es fr hi ru sw th tr ur vi zh".split()  # noqa: SIM905


def save_word_pieces(folder):
    """Returns how many pieces the tokenizer has."""
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *CHARACTERS]
    pieces += [f"##{character}" for character in CHARACTERS]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    transformers.BertTokenizer(vocabulary, do_lower_case=False).save_pretrained(folder)
    return len(pieces)


def save_byte_pieces(folder, **settings):
    """A byte-level tokenizer that adds no special token, as GPT-2's. Returns its size."""
    splitter = tokenizers.ByteLevelBPETokenizer()
    splitter.train_from_iterator(sample_texts(20), 500, show_progress=False, special_tokens=["<s>"])
    backend = tokenizers.Tokenizer.from_str(splitter.to_str())
    transformers.TokenizersBackend(tokenizer_object=backend, **settings).save_pretrained(folder)
    return backend.get_vocab_size()


def save_family(folder, kind="llama", auto=transformers.AutoModelForCausalLM, **settings):
    """A model with rotary positions, over byte-level pieces."""
    usual = SIZES | {"vocab_size": save_byte_pieces(folder), "max_position_embeddings": 64}
    usual |= {"pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 0}
    config = transformers.AutoConfig.for_model(kind, **usual | settings)
    return save_random(auto.from_config(config), folder, seed=0)


def edit_json(path, without=(), **changes):
    content = json.loads(path.read_text("utf-8")) | changes
    path.write_text(json.dumps({key: content[key] for key in content if key not in without}))


def load(source, device_count=2, **options):
    name = parse_encoder_name(str(source))
    return open_encoder(name, EncoderOptions(devices(device_count), **options))


def save_bert(folder, seed=0, kind=transformers.BertForMaskedLM, **settings):
    config = transformers.BertConfig(
        vocab_size=save_word_pieces(folder), max_position_embeddings=160, **SIZES | settings
    )
    return save_random(kind(config), folder, seed)


def save_xlmr(folder):
    pieces = ["<s>", "<pad>", "</s>", "<unk>", "▁", *CHARACTERS, "<mask>"]
    transformers.XLMRobertaTokenizer([(piece, -1.0) for piece in pieces]).save_pretrained(folder)
    config = transformers.XLMRobertaConfig(
        vocab_size=len(pieces),
        max_position_embeddings=162,
        type_vocab_size=1,
        layer_norm_eps=1e-5,
        **SIZES,
    )
    return save_random(transformers.XLMRobertaForMaskedLM(config), folder, seed=0)


def save_distilbert(folder):
    config = transformers.DistilBertConfig(
        vocab_size=save_word_pieces(folder),
        max_position_embeddings=160,
        dim=32,
        n_layers=3,
        n_heads=4,
        hidden_dim=48,
    )
    return save_random(transformers.DistilBertForMaskedLM(config), folder, seed=0)


def save_xlm(folder, **settings):
    """Laid out as the XNLI-15 model is: vocab.json, merges.txt with counts, no tokenizer.json."""
    merges = ["e s", "e r</w>", "d e</w>", "l '</w>", "н е</w>", "es t</w>"]
    characters = sorted({*"".join(CHARACTERS).lower(), *"'\"我们喜欢茶ฉนชอบา"})
    pieces = ["<s>", "</s>", "<pad>", "<unk>", *(f"<special{n}>" for n in range(10))]
    pieces += [*characters, *(f"{character}</w>" for character in characters)]
    pieces += [merge.replace(" ", "") for merge in merges]
    languages = {
        "lang2id": {language: row for row, language in enumerate(XLM_LANGUAGES)},
        "id2lang": dict(enumerate(XLM_LANGUAGES)),
    }
    (folder / "vocab.json").write_text(json.dumps({p: i for i, p in enumerate(pieces)}))
    (folder / "merges.txt").write_text("".join(f"{merge} 9\n" for merge in merges), "utf-8")
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"do_lowercase_and_remove_accent": True} | languages)
    )
    sizes = {"emb_dim": 32, "n_layers": 3, "n_heads": 4, "max_position_embeddings": 160}
    config = transformers.XLMConfig(
        vocab_size=len(pieces), n_langs=len(XLM_LANGUAGES), **sizes | languages | settings
    )
    return save_random(transformers.XLMWithLMHeadModel(config), folder, seed=0)


def save_random(model, folder, seed):
    """Biases and norm scales are random too, so that mixing them up would show."""
    torch.manual_seed(seed)
    for name, parameter in model.named_parameters():
        is_scale = "norm" in name.lower() and name.endswith("weight")
        torch.nn.init.normal_(parameter, float(is_scale), 0.2)
    model.save_pretrained(folder)
    return folder


def reference_model(folder):
    options = {"dtype": torch.float32, "attn_implementation": "eager"}
    return transformers.AutoModel.from_pretrained(folder, **options).eval()


def pooled(states):
    """Every pooling of some tokens' states."""
    ranks = np.arange(1, len(states) + 1)
    ways = {"mean": states.mean(0), "max": states.max(0), "first": states[0], "last": states[-1]}
    return ways | {"weighted": ranks @ states / ranks.sum()}


def reference_vectors(folder, texts, max_tokens):
    """Every layer and pooling, one sentence at a time: no padding and no neighbours."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = reference_model(folder)
    options = {"truncation": True, "max_length": max_tokens, "return_tensors": "pt"}
    with torch.no_grad():
        return pooled_states(
            model(**tokenizer(text, **options), output_hidden_states=True) for text in texts
        )


def pooled_states(outputs):
    """Every layer and pooling, from a model's output for each sentence."""
    vectors = {}
    for output in outputs:
        layers = torch.cat(output.hidden_states).detach().numpy()
        for layer, states in [*enumerate(layers), ("mean", layers[1:].mean(0))]:
            for pooling, vector in pooled(states).items():
                vectors.setdefault(Readout(layer, pooling), []).append(vector)
    return {readout: np.stack(rows) for readout, rows in vectors.items()}


def our_vectors(encoder, texts, readouts):
    """`texts` are strings, or Sentences."""
    sentences = [text if isinstance(text, Sentence) else Sentence(text) for text in texts]
    vectors = {key: np.full((len(texts), encoder.width(key)), np.nan) for key in readouts}
    for batch in encoder.encode(sentences, list(readouts)):
        for readout, rows in batch.on_host().items():
            vectors[readout][batch.indices] = rows
    return vectors


def worst_error(vectors, reference):
    """The largest difference in any layer, relative to that layer's largest value."""
    return np.max(
        [
            np.abs(vectors[readout] - reference[readout]).max() / np.abs(reference[readout]).max()
            for readout in vectors
        ]
    )
