"""How checkpoints of Llama, Mistral, Qwen, Gemma and EuroBERT map onto the rotary block."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from jaxprobe.encoders.flax.architectures import Architecture, Settings
from jaxprobe.encoders.flax.models.head import HeadLayout
from jaxprobe.encoders.flax.models.rotary import (
    GATE_ACTIVATIONS,
    Attention,
    Rotary,
    RotaryConfig,
    Stretch,
    rotation,
)
from jaxprobe.encoders.flax.porting import WeightTable, dense, embedding, norm
from jaxprobe.encoders.transformer import scaled_length

FULL, SLIDING = "full_attention", "sliding_attention"
# transformers computes something else for a model that has one of these.
_UNPORTED = ("quantization_config", "per_layer_config", "partial_rotary_factor")


class Family(NamedTuple):
    # What transformers takes for a key that config.json lacks, where that is not as for Llama.
    defaults: Settings
    # From the settings to those fields of the config that are not as for Llama.
    fields: Callable[[Settings], Mapping[str, Any]]
    # Whether a layer has a sliding window, if config.json has no `layer_types`.
    slides: Callable[[Settings, int], bool] | None = None


def _attention_biases(settings: Settings) -> dict[str, Any]:
    return dict.fromkeys(("query_key_value_bias", "output_bias"), bool(settings["attention_bias"]))


def _all_biases(settings: Settings) -> dict[str, Any]:
    return _attention_biases(settings) | {"feed_forward_bias": bool(settings["mlp_bias"])}


def _gemma(settings: Settings) -> dict[str, Any]:
    return _attention_biases(settings) | {
        "activation": settings["hidden_activation"],
        "norm": "gemma",
        "norms_outputs": True,
        "embedding_scale": math.sqrt(settings["hidden_size"]),
        "score_scale": settings["query_pre_attn_scalar"] ** -0.5,
        "score_cap": settings["attn_logit_softcapping"],
    }


def _qwen_slides(settings: Settings, layer: int) -> bool:
    has_window = settings["use_sliding_window"] and settings["sliding_window"]
    return bool(has_window) and layer >= settings["max_window_layers"]


_LLAMA = {
    "num_key_value_heads": None,
    "head_dim": None,
    "hidden_act": "silu",
    "max_position_embeddings": 2048,
    "initializer_range": 0.02,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10_000.0,
    "attention_bias": False,
    "mlp_bias": False,
    "sliding_window": 4096,
}
_QWEN = {
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "use_sliding_window": False,
    "max_window_layers": 28,
}
_GEMMA = {
    "vocab_size": 256_000,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "query_pre_attn_scalar": 256,
}
_FAMILIES = {
    "llama": Family({}, _all_biases),
    "eurobert": Family(
        {"max_position_embeddings": 8192, "rms_norm_eps": 1e-5},
        lambda settings: _all_biases(settings) | {"causal": False},
    ),
    "mistral": Family(
        {"num_key_value_heads": 8, "max_position_embeddings": 131_072},
        lambda settings: {},
        lambda settings, layer: settings["sliding_window"] is not None,
    ),
    "qwen2": Family(_QWEN, lambda settings: {"query_key_value_bias": True}, _qwen_slides),
    "qwen3": Family(
        _QWEN | {"head_dim": 128},
        lambda settings: _attention_biases(settings) | {"norms_heads": True},
        _qwen_slides,
    ),
    "gemma2": Family(
        _GEMMA | {"max_position_embeddings": 8192, "attn_logit_softcapping": 50.0},
        _gemma,
        lambda settings, layer: layer % 2 == 0,
    ),
    "gemma3_text": Family(
        _GEMMA
        | {"vocab_size": 262_208, "max_position_embeddings": 131_072}
        | {"rope_theta": 1_000_000.0, "rope_local_base_freq": 10_000.0}
        | {"attn_logit_softcapping": None, "sliding_window_pattern": 6},
        lambda settings: _gemma(settings) | {"norms_heads": True},
        lambda settings, layer: (layer + 1) % settings["sliding_window_pattern"] > 0,
    ),
}


def read_config(stated: Settings) -> RotaryConfig | None:
    if stated["model_type"] == "gemma3":  # its text model, without the one for images
        if has_unported_settings(stated) or "is_causal" in stated:
            return None
        stated = {"model_type": "gemma3_text", **stated["text_config"]}
    if (family := _FAMILIES.get(kind := stated["model_type"])) is None or _is_variant(stated):
        return None
    settings = {**_LLAMA, **family.defaults, **stated}
    heads, depth = settings["num_attention_heads"], settings["num_hidden_layers"]
    head_width = settings["head_dim"] or settings["hidden_size"] // heads
    is_embedder = kind == "gemma3_text" and bool(settings.get("use_bidirectional_attention"))
    fields = {
        "activation": settings["hidden_act"],
        "causal": settings.get("is_causal", True) and not is_embedder,
        "score_scale": head_width**-0.5,
        **family.fields(settings),
    }

    layer_types = [FULL] * depth
    if family.slides:
        usual = [SLIDING if family.slides(settings, layer) else FULL for layer in range(depth)]
        layer_types = settings.get("layer_types") or usual
    reaches: dict[str, int | None] = {FULL: None}
    if (window := settings["sliding_window"]) and settings.get("use_sliding_window", True):
        # A causal window counts the token itself. An embedder's is shared between the two sides.
        reaches[SLIDING] = window - 1 if fields["causal"] else window // (1 + is_embedder)
    positional = positional_fields(settings, layer_types, reaches, _ropes(settings), head_width)
    if positional is None or fields["activation"] not in GATE_ACTIVATIONS:
        return None
    return RotaryConfig(
        vocabulary_size=settings["vocab_size"],
        width=settings["hidden_size"],
        depth=depth,
        heads=heads,
        key_value_heads=settings["num_key_value_heads"] or heads,
        head_width=head_width,
        feed_forward_width=settings["intermediate_size"],
        norm_epsilon=settings["rms_norm_eps"],
        kernel_deviation=settings["initializer_range"],
        embedding_deviation=settings["initializer_range"],
        **positional,
        **fields,
    )


def has_unported_settings(stated: Settings) -> bool:
    is_untied = stated.get("tie_last_hidden_states") is False  # its top layer is before the norm
    return is_untied or any(stated.get(key) not in (None, 1, {}) for key in _UNPORTED)


def _is_variant(stated: Settings) -> bool:
    """Whether transformers reads a setting of this model in a way that is not followed here."""
    peculiar = {
        "mistral": "layer_types" in stated,  # it is run as Ministral
        "gemma2": stated.get("use_bidirectional_attention"),  # it depends on the attention kernel
        "gemma3_text": stated.get("attn_logit_softcapping"),  # it is not applied
    }
    is_unclear = stated.get("is_causal", True) is None
    return has_unported_settings(stated) or is_unclear or bool(peculiar.get(stated["model_type"]))


def _ropes(settings: Settings) -> dict[str, Settings]:
    """`rope_parameters` for each type of layer. Older configs spread them over several keys."""
    stated, scaling = settings.get("rope_parameters") or {}, settings.get("rope_scaling") or {}
    if settings["model_type"] != "gemma3_text":
        rope = {"rope_theta": settings["rope_theta"], **(scaling or stated)}
        if trained := settings.get("original_max_position_embeddings"):
            rope["original_max_position_embeddings"] = trained
        return {} if rope.keys() & {FULL, SLIDING} else {FULL: rope, SLIDING: rope}
    thetas = {FULL: settings["rope_theta"], SLIDING: settings["rope_local_base_freq"]}
    return ropes_by_layer_type(stated, thetas, {FULL: scaling})


def ropes_by_layer_type(
    stated: Settings, thetas: Mapping[str, float], scalings: Mapping[str, Settings]
) -> dict[str, Settings]:
    if stated.keys() - thetas.keys():
        return {}
    return {
        kind: {"rope_theta": theta, **(stated.get(kind) or {"rope_type": "default"})}
        | dict(scalings.get(kind, {}))
        for kind, theta in thetas.items()
    }


def positional_fields(
    settings: Settings,
    layer_types: list[str],
    reaches: Mapping[str, int | None],
    ropes: Mapping[str, Settings],
    head_width: int,
) -> dict[str, Any] | None:
    """None if a layer's type or scaling is one that the block does not compute."""
    attentions, used, positions = {}, [], settings["max_position_embeddings"]
    for kind in set(layer_types):
        if kind not in reaches or kind not in ropes:
            return None
        usual = {
            "rope_type": ropes[kind].get("type", "default"),
            "original_max_position_embeddings": positions,
        }
        used.append({**usual, **ropes[kind]})
        if (turning := rotation(used[-1], head_width)) is None:
            return None
        attentions[kind] = Attention(reaches[kind], *turning)
    growths = {rope.get("factor") if rope["rope_type"] == "dynamic" else None for rope in used}
    if len(layer_types) != settings["num_hidden_layers"] or len(growths) > 1:
        return None
    longest = scaled_length(used, positions)
    return {
        "attentions": tuple(attentions[kind] for kind in layer_types),
        "positions": longest,
        "stretch": Stretch(positions, growths.pop()) if longest > positions else None,
    }


def weight_table(config: RotaryConfig) -> WeightTable:
    norms = {"before_attention": "input_layernorm"}
    if config.norms_outputs:
        norms["after_attention"] = "post_attention_layernorm"
        norms["before_feed_forward"] = "pre_feedforward_layernorm"
        norms["after_feed_forward"] = "post_feedforward_layernorm"
    else:
        norms["before_feed_forward"] = "post_attention_layernorm"
    if config.norms_heads:
        norms |= {"query_norm": "self_attn.q_norm", "key_norm": "self_attn.k_norm"}
    weights = "gain" if config.norm == "gemma" else "scale"
    table = embedding("embeddings.words", "embed_tokens")
    table |= norm("final_norm", "norm", weights, bias=False)
    for index in range(config.depth):
        ours, theirs = f"blocks.{index}", f"layers.{index}"
        for name, stored in norms.items():
            table |= norm(f"{ours}.{name}", f"{theirs}.{stored}", weights, bias=False)
        projections = (f"{theirs}.self_attn.{part}_proj" for part in "qkv")
        table |= dense(f"{ours}.query_key_value", *projections, bias=config.query_key_value_bias)
        output = f"{theirs}.self_attn.o_proj"
        table |= dense(f"{ours}.attention_output", output, bias=config.output_bias)
        gate, up, down = (f"{theirs}.mlp.{part}_proj" for part in ("gate", "up", "down"))
        table |= dense(f"{ours}.expand", gate, up, bias=config.feed_forward_bias)
        table |= dense(f"{ours}.contract", down, bias=config.feed_forward_bias)
    return table


def head(settings: Settings, config: RotaryConfig) -> HeadLayout | None:
    kind = settings["model_type"]
    if config.causal == (kind == "eurobert"):  # a decoder that was made into an embedder
        return None
    caps = {"gemma2": 30.0, "gemma3_text": None}
    return HeadLayout(
        output="lm_head",
        is_tied=settings.get("tie_word_embeddings", kind.startswith("gemma")),
        biases=("lm_head.bias",) if kind == "eurobert" and config.feed_forward_bias else (),
        cap=settings.get("final_logit_softcapping", caps[kind]) if kind in caps else None,
    )


ARCHITECTURE = Architecture(
    model_types=(*_FAMILIES, "gemma3"),
    read_config=read_config,
    model=Rotary,
    weight_table=weight_table,
    head=head,
    prefixes=("language_model.model.", "model.language_model.", "language_model.", "model."),
    # Task heads, and constant buffers that older releases saved.
    unused=r"(lm_head|score|classifier)\..*|.*rotary_emb\.inv_freq",
)
