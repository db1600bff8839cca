"""How checkpoints of ModernBERT and mmBERT map onto the rotary block."""

from jaxprobe.encoders.flax.architectures import Architecture, Settings
from jaxprobe.encoders.flax.models.head import HeadLayout
from jaxprobe.encoders.flax.models.llama_weights import (
    FULL,
    SLIDING,
    has_unported_settings,
    positional_fields,
    ropes_by_layer_type,
)
from jaxprobe.encoders.flax.models.rotary import GATE_ACTIVATIONS, Rotary, RotaryConfig
from jaxprobe.encoders.flax.porting import WeightTable, dense, embedding, norm

_DEFAULTS = {
    "hidden_activation": "gelu",
    "max_position_embeddings": 8192,
    "initializer_range": 0.02,
    "norm_eps": 1e-5,
    "local_attention": 128,
    "global_attn_every_n_layers": 3,
    "global_rope_theta": 160_000.0,
    "local_rope_theta": 10_000.0,
}


def read_config(stated: Settings) -> RotaryConfig | None:
    settings = {**_DEFAULTS, **stated}
    thetas = {FULL: settings["global_rope_theta"], SLIDING: settings["local_rope_theta"]}
    is_variant = {"is_causal", "sliding_window", "head_dim"} & stated.keys()
    if has_unported_settings(stated) or is_variant or None in thetas.values():
        return None
    depth, heads = settings["num_hidden_layers"], settings["num_attention_heads"]
    head_width = settings["hidden_size"] // heads
    period = settings["global_attn_every_n_layers"]
    usual = [SLIDING if layer % period else FULL for layer in range(depth)]
    scalings = dict.fromkeys(thetas, settings.get("rope_scaling") or {})
    positional = positional_fields(
        settings,
        settings.get("layer_types") or usual,
        {FULL: None, SLIDING: settings["local_attention"] // 2},
        ropes_by_layer_type(settings.get("rope_parameters") or {}, thetas, scalings),
        head_width,
    )
    if positional is None or settings["hidden_activation"] not in GATE_ACTIVATIONS:
        return None
    return RotaryConfig(
        vocabulary_size=settings["vocab_size"],
        width=settings["hidden_size"],
        depth=depth,
        heads=heads,
        key_value_heads=heads,
        head_width=head_width,
        feed_forward_width=settings["intermediate_size"],
        norm_epsilon=settings["norm_eps"],
        activation=settings["hidden_activation"],
        kernel_deviation=settings["initializer_range"],
        embedding_deviation=settings["initializer_range"],
        score_scale=head_width**-0.5,
        norm="layer",
        norms_embeddings=True,
        query_key_value_bias=bool(settings.get("attention_bias")),
        output_bias=bool(settings.get("attention_bias")),
        feed_forward_bias=bool(settings.get("mlp_bias")),
        norm_bias=bool(settings.get("norm_bias")),
        **positional,
    )


def weight_table(config: RotaryConfig) -> WeightTable:
    table = embedding("embeddings.words", "embeddings.tok_embeddings")
    norms = {"embeddings.norm": "embeddings.norm", "final_norm": "final_norm"}
    for index in range(config.depth):
        ours, theirs = f"blocks.{index}", f"layers.{index}"
        if index:
            norms[f"{ours}.before_attention"] = f"{theirs}.attn_norm"
        norms[f"{ours}.before_feed_forward"] = f"{theirs}.mlp_norm"
        table |= dense(f"{ours}.query_key_value", f"{theirs}.attn.Wqkv", bias=config.output_bias)
        table |= dense(f"{ours}.attention_output", f"{theirs}.attn.Wo", bias=config.output_bias)
        table |= dense(f"{ours}.expand", f"{theirs}.mlp.Wi", bias=config.feed_forward_bias)
        table |= dense(f"{ours}.contract", f"{theirs}.mlp.Wo", bias=config.feed_forward_bias)
    for name, stored in norms.items():
        table |= norm(name, stored, bias=config.norm_bias)
    return table


def head(settings: Settings, config: RotaryConfig) -> HeadLayout | None:
    if (activation := settings.get("classifier_activation", "gelu")) not in GATE_ACTIVATIONS:
        return None
    return HeadLayout(
        output="decoder",
        is_tied=settings.get("tie_word_embeddings", True),
        biases=("decoder.bias",) if settings.get("decoder_bias", True) else (),
        dense="head.dense",
        activation=activation,
        norm="head.norm",
        dense_bias=bool(settings.get("classifier_bias")),
        norm_bias=config.norm_bias,
    )


ARCHITECTURE = Architecture(
    model_types=("modernbert",),
    read_config=read_config,
    model=Rotary,
    weight_table=weight_table,
    head=head,
    prefixes=("model.",),
    unused=r"(head|decoder|classifier)\..*",
)
