"""How Hugging Face's XLM checkpoints map onto our model."""

from jaxprobe.encoders.flax.architectures import (
    Architecture,
    Settings,
    refuse_what_transformers_would_ignore,
)
from jaxprobe.encoders.flax.models.head import HeadLayout
from jaxprobe.encoders.flax.models.layers import TransformerConfig
from jaxprobe.encoders.flax.models.xlm import Xlm
from jaxprobe.encoders.flax.porting import WeightTable, dense, embedding, norm
from jaxprobe.errors import JaxprobeError


def read_config(settings: Settings) -> TransformerConfig | None:
    refuse_what_transformers_would_ignore(settings)
    languages = _languages(settings)
    if settings.get("causal") or settings.get("sinusoidal_embeddings"):
        if languages:
            # The bridge gives a model no languages, and XLM would quietly go without.
            raise JaxprobeError("causal or sinusoidal XLM with language embeddings is not ported.")
        return None
    return TransformerConfig(
        vocabulary_size=settings.get("n_words") or settings["vocab_size"],
        width=settings["emb_dim"],
        depth=settings["n_layers"],
        heads=settings["n_heads"],
        feed_forward_width=4 * settings["emb_dim"],
        positions=settings.get("max_position_embeddings", 512),
        norm_epsilon=settings.get("layer_norm_eps", 1e-12),
        activation="gelu" if settings.get("gelu_activation", True) else "relu",
        kernel_deviation=settings.get("init_std", 0.02),
        embedding_deviation=settings.get("embed_init_std", 2048**-0.5),
        languages=languages,
    )


def _languages(settings: Settings) -> tuple[str, ...]:
    count = settings.get("n_langs", 1)
    if count == 1 or not settings.get("use_lang_emb", True):
        return ()
    rows = settings.get("lang2id") or {}
    if sorted(rows.values()) != list(range(count)):
        raise JaxprobeError(f"lang2id must give a language to each of the {count} embeddings.")
    return tuple(sorted(rows, key=lambda language: rows[language]))


def weight_table(config: TransformerConfig) -> WeightTable:
    table = (
        embedding("embeddings.words", "embeddings")
        | embedding("embeddings.positions", "position_embeddings")
        | norm("embeddings.norm", "layer_norm_emb")
    )
    if config.languages:
        table |= embedding("embeddings.languages", "lang_embeddings")
    for index in range(config.depth):
        ours, attention = f"blocks.{index}", f"attentions.{index}"
        table |= dense(f"{ours}.query_key_value", *(f"{attention}.{part}_lin" for part in "qkv"))
        table |= dense(f"{ours}.attention_output", f"{attention}.out_lin")
        table |= norm(f"{ours}.attention_norm", f"layer_norm1.{index}")
        table |= dense(f"{ours}.expand", f"ffns.{index}.lin1")
        table |= dense(f"{ours}.contract", f"ffns.{index}.lin2")
        table |= norm(f"{ours}.output_norm", f"layer_norm2.{index}")
    return table


def head(settings: Settings, config: TransformerConfig) -> HeadLayout | None:
    if settings.get("asm"):  # an adaptive softmax
        return None
    is_tied = settings.get("tie_word_embeddings", True)
    return HeadLayout("pred_layer.proj", is_tied, biases=("pred_layer.proj.bias",))


ARCHITECTURE = Architecture(
    model_types=("xlm",),
    read_config=read_config,
    model=Xlm,
    weight_table=weight_table,
    head=head,
    prefixes=("transformer.",),
    # A constant buffer, and language embeddings that `use_lang_emb` turns off.
    unused=r"position_ids|lang_embeddings\.weight",
)
