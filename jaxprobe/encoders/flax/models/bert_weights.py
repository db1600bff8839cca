"""How Hugging Face's BERT and RoBERTa checkpoints map onto our model."""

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
    activation = settings.get("hidden_act", "gelu")
    if activation not in ACTIVATIONS or settings.get("is_decoder"):
        return None
    is_roberta = settings["model_type"] != "bert"
    return BertConfig(
        vocabulary_size=settings["vocab_size"],
        width=settings["hidden_size"],
        depth=settings["num_hidden_layers"],
        heads=settings["num_attention_heads"],
        feed_forward_width=settings["intermediate_size"],
        positions=settings["max_position_embeddings"],
        token_types=settings.get("type_vocab_size", 2),
        norm_epsilon=settings.get("layer_norm_eps", 1e-12),
        activation=activation,
        kernel_deviation=settings.get("initializer_range", 0.02),
        embedding_deviation=settings.get("initializer_range", 0.02),
        roberta_padding_id=settings.get("pad_token_id", 1) if is_roberta else None,
    )


def weight_table(config: BertConfig) -> WeightTable:
    table = (
        embedding("embeddings.words", "embeddings.word_embeddings")
        | embedding("embeddings.positions", "embeddings.position_embeddings")
        | embedding("embeddings.token_types", "embeddings.token_type_embeddings")
        | norm("embeddings.norm", "embeddings.LayerNorm")
    )
    for index in range(config.depth):
        ours, theirs = f"blocks.{index}", f"encoder.layer.{index}"
        projections = [f"{theirs}.attention.self.{part}" for part in ("query", "key", "value")]
        table |= dense(f"{ours}.query_key_value", *projections)
        table |= dense(f"{ours}.attention_output", f"{theirs}.attention.output.dense")
        table |= norm(f"{ours}.attention_norm", f"{theirs}.attention.output.LayerNorm")
        table |= dense(f"{ours}.expand", f"{theirs}.intermediate.dense")
        table |= dense(f"{ours}.contract", f"{theirs}.output.dense")
        table |= norm(f"{ours}.output_norm", f"{theirs}.output.LayerNorm")
    return table


def head(settings: Settings, config: BertConfig) -> HeadLayout:
    is_bert = settings["model_type"] == "bert"
    name = "cls.predictions" if is_bert else "lm_head"
    return HeadLayout(
        output=f"{name}.decoder",
        is_tied=settings.get("tie_word_embeddings", True),
        biases=(f"{name}.decoder.bias", f"{name}.bias"),
        dense=f"{name}.transform.dense" if is_bert else f"{name}.dense",
        activation=config.activation if is_bert else "gelu",
        norm=f"{name}.transform.LayerNorm" if is_bert else f"{name}.layer_norm",
    )


ARCHITECTURE = Architecture(
    model_types=("bert", "roberta", "xlm-roberta"),
    read_config=read_config,
    model=Bert,
    weight_table=weight_table,
    head=head,
    prefixes=("bert.", "roberta."),
    # Task heads, and constant buffers that older releases saved.
    unused=r"(pooler|cls|lm_head|classifier|qa_outputs)\..*|embeddings\.(position|token_type)_ids",
)
