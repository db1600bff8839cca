"""Flags that set config keys, for any command that takes them."""

from collections.abc import Iterable, Mapping
from typing import Any

from absl import flags

from jaxprobe.config.loading import from_command_line
from jaxprobe.errors import JaxprobeError

HELP = {
    "encoders": "mbert, mbert-uncased, xlm, xlmr, laser[:PATH], elmo[:PATH], random:NAME, "
    "vectors:PATH, Hugging Face ids or model folders, as [LABEL=]SOURCE[@REVISION].",
    "corpus": "A Tatoeba export, a folder of AAA-BBB.tsv or LANG.txt files, or a table with "
    "language and text columns. Without it, the paper's config downloads Tatoeba.",
    "labels": "A CLDF folder, a language × feature table, or wals or grambank to download one.",
    "task_data": "A table with text and label columns, an hf:// data set, the output of "
    "build_tasks, a SentEval or X-PROBE folder, or treebanks.",
    "tasks": "Tasks to run, such as 81A,87A or BiShift,Tense.",
    "languages": "Languages to use, such as en,fi. The paired design takes whole pairs.",
    "analyses": "Analyses to run, such as probe,scalar_mix.",
    "layers": "all, or a list of numbers, top and mean (the average of layers 1 to top).",
    "pooling": "mean, max, first, last, weighted, or model: a sentence-transformers model's own.",
    "site": "Where in a block to read: residual, attention, mlp or neurons.",
    "prompt": "Text to put before each sentence, such as 'query: '.",
    "heads": "The probes to fit: mlp, linear or ridge.",
    "sentences": "At most this many per language (typology) or training split.",
    "eval_sentences": "At most this many in a sentence task's validation and test splits.",
    "seeds": "How many seeds to train each probe with.",
    "dtype": "The encoder's arithmetic: float32 or bfloat16.",
    "platform": "cpu, gpu or tpu. By default, the best one present.",
    "cache_dir": "Where vectors and downloads are kept.",
    "memory_limit": "A budget such as 8GB. By default, most of what is free.",
}


def define(values: flags.FlagValues, names: Iterable[str]) -> None:
    define_own(values, {name: HELP[name] for name in names})


def define_own(values: flags.FlagValues, help_texts: Mapping[str, str], **defaults: Any) -> None:
    """A flag takes text, unless its default is a truth value or a list."""
    definers: dict[type, Any] = {bool: flags.DEFINE_boolean, list: flags.DEFINE_list}
    for name, help_text in help_texts.items():
        default = defaults.get(name)
        definers.get(type(default), flags.DEFINE_string)(
            name, default, help_text, flag_values=values
        )


def overrides(values: flags.FlagValues, names: Iterable[str]) -> dict[str, Any]:
    """The config values of those flags that were given."""
    return {
        name: from_command_line(name, getattr(values, name))
        for name in names
        if values[name].present
    }


def require(values: flags.FlagValues, *names: str) -> None:
    for name in names:
        if not values[name].value:
            raise JaxprobeError(f"--{name} is required. {values[name].help}")
