"""How Hugging Face's DistilBERT checkpoints map onto our BERT, without its token types."""

from jaxprobe.encoders.flax.architectures import (
    Architecture,
    Settings,
    refuse_what_transformers_would_ignore,
)
from jaxprobe.encoders.flax.models.bert import Bert, BertConfig
from jaxprobe.encoders.flax.models.head import HeadLayout
from jaxprobe.encoders.flax.models.layers import ACTIVATIONS
from jaxprobe.encoders.flax.porting import WeightTable, dense, embedding, norm


def read_config(settings: Settings) -> BertConfig | None:
    refuse_what_transformers_would_ignore(settings)
    activation = settings.get("activation", "gelu")
    if activation not in ACTIVATIONS or settings.get("sinusoidal_pos_embds"):
        return None
    return BertConfig(
        vocabulary_size=settings["vocab_size"],
        width=settings["dim"],
        depth=settings["n_layers"],
        heads=settings["n_heads"],
        feed_forward_width=settings["hidden_dim"],
        positions=settings["max_position_embeddings"],
        token_types=0,
        norm_epsilon=1e-12,  # fixed in transformers, whatever the config says
        activation=activation,
        kernel_deviation=settings.get("initializer_range", 0.02),
        embedding_deviation=settings.get("initializer_range", 0.02),
    )


def weight_table(config: BertConfig) -> WeightTable:
    table = (
        embedding("embeddings.words", "embeddings.word_embeddings")
        | embedding("embeddings.positions", "embeddings.position_embeddings")
        | norm("embeddings.norm", "embeddings.LayerNorm")
    )
    for index in range(config.depth):
        ours, theirs = f"blocks.{index}", f"transformer.layer.{index}"
        projections = [f"{theirs}.attention.{part}_lin" for part in "qkv"]
        table |= dense(f"{ours}.query_key_value", *projections)
        table |= dense(f"{ours}.attention_output", f"{theirs}.attention.out_lin")
        table |= norm(f"{ours}.attention_norm", f"{theirs}.sa_layer_norm")
        table |= dense(f"{ours}.expand", f"{theirs}.ffn.lin1")
        table |= dense(f"{ours}.contract", f"{theirs}.ffn.lin2")
        table |= norm(f"{ours}.output_norm", f"{theirs}.output_layer_norm")
    return table


def head(settings: Settings, config: BertConfig) -> HeadLayout:
    return HeadLayout(
        output="vocab_projector",
        is_tied=settings.get("tie_word_embeddings", True),
        biases=("vocab_projector.bias",),
        dense="vocab_transform",
        activation=config.activation,
        norm="vocab_layer_norm",
    )


ARCHITECTURE = Architecture(
    model_types=("distilbert",),
    read_config=read_config,
    model=Bert,
    weight_table=weight_table,
    head=head,
    prefixes=("distilbert.",),
    unused=r"embeddings\.position_ids",
)
