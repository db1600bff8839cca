"""What transformers makes of some sentences, one at a time, to check our encoders against."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import transformers

from jaxprobe.data.sentence import Sentence
from jaxprobe.encoders.base import Encoder, Layer, Pooling, Readout
from jaxprobe.encoders.checkpoints.checkpoint import Checkpoint
from jaxprobe.encoders.checkpoints.lora import Adapter
from jaxprobe.encoders.tokens.tokenizer_files import load_tokenizer
from jaxprobe.encoders.torch.packages import require


@torch.no_grad()
def transformers_vectors(
    encoder: Encoder, checkpoint: Checkpoint, max_tokens: int, sentences: Sequence[Sentence]
) -> dict[Readout, np.ndarray]:
    """Of `encoder`, only what it says it does for each language is used."""
    transformers.logging.set_verbosity_error()  # it lists the unused task head
    transformers.logging.disable_progress_bar()
    tokenizer = load_tokenizer(checkpoint.tokenizer_folder)
    model = _load_model(checkpoint)
    facts = encoder.describe(sorted({sentence.language for sentence in sentences}))
    rows: dict[Readout, list[np.ndarray]] = {}
    for text, language, *_ in sentences:
        if token := facts.get(language, {}).get("language_token"):
            tokenizer.src_lang = token
        if rules := facts.get(language, {}).get("word_rules"):
            pieces = tokenizer._tokenize(text, lang=rules)[: max_tokens - 2]
            ids = tokenizer.build_inputs_with_special_tokens(
                tokenizer.convert_tokens_to_ids(pieces)
            )
        else:
            ids = tokenizer(
                _without_own_marks(tokenizer, text), truncation=True, max_length=max_tokens
            ).input_ids
        inputs = {"input_ids": torch.tensor([ids])}
        inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
        if embedded := facts.get(language, {}).get("language_embedding"):
            inputs["langs"] = inputs["attention_mask"] * model.config.lang2id[embedded]
        output = model(**inputs, output_hidden_states=True)
        layers = [states[0].numpy() for states in output.hidden_states]
        has_mean = len({states.shape for states in layers[1:]}) == 1
        for readout, vector in pooled(layers, np.mean(layers[1:], 0) if has_mean else None).items():
            rows.setdefault(readout, []).append(vector)
    return {readout: np.stack(vectors) for readout, vectors in rows.items()}


def _without_own_marks(tokenizer: Any, text: str) -> str:
    """Without a start or end token that the tokenizer adds anyway."""
    if tokenizer.split_special_tokens:
        return text
    added = tokenizer.convert_ids_to_tokens(tokenizer("a").input_ids)
    start, end = (
        mark if mark in tokenizer.all_special_tokens else "" for mark in (added[0], added[-1])
    )
    return text.removeprefix(start).removesuffix(end)


def _load_model(checkpoint: Checkpoint) -> Any:
    # The fused kernels leave out what they cannot do, such as Gemma 2's soft cap.
    model = transformers.AutoModel.from_pretrained(
        checkpoint.folder, dtype=torch.float32, trust_remote_code=False, attn_implementation="eager"
    )
    if checkpoint.adapter:
        _attach_adapter(model, checkpoint.adapter)
    return (model.get_encoder() if model.config.is_encoder_decoder else model).eval()


def _attach_adapter(model: Any, adapter: Adapter) -> None:
    """peft runs the adapter beside the weights, unmerged."""
    peft = require("peft", "Checking an adapter", "pip install peft")
    config = peft.LoraConfig.from_pretrained(str(adapter.folder))
    config.task_type = None  # there is no task head here
    prefix = model.base_model_prefix
    if any(name.startswith(f"base_model.model.{prefix}.") for name in adapter.files.shapes):
        # It was trained under a task head, and its names start as that model's do.
        model = torch.nn.ModuleDict({prefix: model})
    peft.PeftModel.from_pretrained(model, str(adapter.folder), config=config, torch_device="cpu")


def pooled(layers: Sequence[np.ndarray], average: np.ndarray | None) -> dict[Readout, np.ndarray]:
    """Every pooling of one sentence's states, in each layer and in their average."""
    named: dict[Layer, np.ndarray] = dict(enumerate(layers))
    if average is not None:
        named["mean"] = average
    vectors: dict[Readout, np.ndarray] = {}
    for layer, states in named.items():
        ways: dict[Pooling, np.ndarray] = {
            "mean": states.mean(0),
            "max": states.max(0),
            "first": states[0],
            "last": states[-1],
            "weighted": np.average(states, 0, np.arange(1, len(states) + 1, dtype=np.float32)),
        }
        vectors |= {Readout(layer, pooling): vector for pooling, vector in ways.items()}
    return vectors
