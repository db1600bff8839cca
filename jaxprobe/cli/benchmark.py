"""Times whole commands beside the scripts that they replace, and their parts."""

import importlib.util
import os
import re
import tempfile
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from absl import flags

from jaxprobe.cli import config_flags
from jaxprobe.config.settings import Config
from jaxprobe.errors import JaxprobeError, unknown
from jaxprobe.system.progress import say

if TYPE_CHECKING:
    from jaxprobe.benchmark.bench import Bench
    from jaxprobe.benchmark.output import Result

_CONFIG_FLAGS = ("dtype", "platform", "cache_dir", "memory_limit")
_ENCODING_PEERS = ("transformers", "openvino", "onnxruntime")
_TRAINING_PEERS = ("plain_loop", "fused_adam")
_PEERS = (*_ENCODING_PEERS, *_TRAINING_PEERS)
_COMMANDS = ("table", "words", "whole_run")
# Each work, with the peers among which `--peers` chooses for it.
_WORK = {
    **dict.fromkeys(_COMMANDS, ()),
    **dict.fromkeys(["encoding", "long_encoding", "bfloat16"], _ENCODING_PEERS),
    "probes": _TRAINING_PEERS,
    **dict.fromkeys(["scoring", "edits", "scaling", "host", "devices", "accelerator"], ()),
}
_IN_NEW_PROCESSES = (*_COMMANDS, "scaling", "host", "devices")
# This many for each of --sentences come to about as many tokens as the 14 languages give.
_LONG_SENTENCES_PER_SENTENCE = 6


def define_flags(values: flags.FlagValues) -> None:
    help_texts = {
        "work": f"all, or some of {', '.join(_WORK)}. By default the first three on a CPU, "
        "and accelerator on a GPU or TPU.",
        "peers": f"For encoding and probes: all, or some of {', '.join(_PEERS)}. By default, all "
        "but onnxruntime.",
        "encoder": "The encoder to time.",
        "corpus": "As in run. By default, the model-written sample.",
        "table": "For table: a .csv or .tsv file with text and label columns.",
        "treebanks": "For long_encoding and words: a CoNLL-U file, or a folder of them.",
        "pairs": "For scoring and edits: minimal pairs, of which --sweep_sentences are taken.",
        "model_shape": "For accelerator: its random model's depth and width.",
        "out": "A JSON file for every measurement.",
    }
    defaults = {"encoder": "mbert", "model_shape": "12x768"}
    config_flags.define_own(values, help_texts, work=[], peers=[], **defaults)
    for name, default, least, help_text in (
        ("sentences", 20, 1, "Sentences to encode per language, in 14 languages."),
        ("sweep_sentences", 100, 2, "Per language in probes, whole_run, scaling and words."),
        ("paper_sentences", 10_000, 2, "Per language in host, devices and accelerator."),
        ("train_rows", 14_000, 10, "In probes and accelerator: at most this many training rows."),
        ("repeats", 3, 1, "Timed turns for each side."),
        ("whole_run_repeats", 1, 1, "The same for table, words and whole_run."),
    ):
        flags.DEFINE_integer(name, default, help_text, lower_bound=least, flag_values=values)
    config_flags.define(values, _CONFIG_FLAGS)


def execute(values: flags.FlagValues) -> None:
    overrides = config_flags.overrides(values, _CONFIG_FLAGS)
    overrides |= {"sentences": values.sweep_sentences, "encoders": [values.encoder]}
    overrides |= {"probe.standardise": False}  # the paper's probe
    from jaxprobe.runs.configs import load_config

    config = load_config("demo", overrides | ({"corpus": values.corpus} if values.corpus else {}))
    _check_flags(values)
    if importlib.util.find_spec("torch") is None:
        raise JaxprobeError(
            'The peers need PyTorch. In the checkout, run: pip install ".[benchmark]"'
        )
    # By default JAX takes most of a GPU's memory at once, and would leave PyTorch none.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

    from jaxprobe.vectors.cache import cache_folder

    # On the disk that a run's vectors would go to, since writing them is timed.
    (cache := cache_folder(config.cache_dir)).mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="benchmark-", dir=cache.absolute()) as scratch:
        _measure(values, config, Path(scratch))


def _check_flags(values: flags.FlagValues) -> None:
    work, peers = _named(values, "work", _WORK), _named(values, "peers", _PEERS)
    if values.work != ["all"]:
        if "long_encoding" in work:
            config_flags.require(values, "treebanks")
        for name in work:
            if peers and _WORK[name] and not set(peers).intersection(_WORK[name]):
                raise JaxprobeError(f"For {name}, --peers needs one of {', '.join(_WORK[name])}.")
    for name in ("table", "treebanks", "pairs"):
        if (path := values[name].value) and not Path(path).expanduser().exists():
            raise JaxprobeError(f"--{name}: there is no {path}.")
    if not re.fullmatch(r"[1-9]\d*x[1-9]\d*", values.model_shape):
        raise JaxprobeError(f"--model_shape takes DEPTHxWIDTH, not {values.model_shape!r}.")
    if values.out and Path(values.out).expanduser().is_dir():
        raise JaxprobeError(f"--out must name a JSON file, and {values.out} is a folder.")


def _named(values: flags.FlagValues, flag: str, known: Collection[str]) -> list[str]:
    """Empty if the flag was not given."""
    given = getattr(values, flag)
    names = list(known if given == ["all"] else dict.fromkeys(given))
    for name in names or ([""] if values[flag].present else []):
        if name not in known:
            raise unknown(flag.removesuffix("s"), name, ["all", *known])
    return names


def _chosen_work(values: flags.FlagValues, platform: str, peers: Collection[str]) -> list[str]:
    usual = list(_COMMANDS) if platform == "cpu" else ["accelerator"]
    work = []
    for name in _named(values, "work", _WORK) or usual:
        if name == "long_encoding" and not values.treebanks:
            say(f"Leaving out {name}, which needs --treebanks.")
        elif name == "accelerator" and platform == "cpu" and values.work == ["all"]:
            say(f"Leaving out {name}, which would take hours on a CPU.")
        elif name in _IN_NEW_PROCESSES and platform == "tpu":
            say(f"Leaving out {name}: it starts processes, and a TPU serves only one.")
        elif _WORK[name] and not set(peers).intersection(_WORK[name]):
            say(f"Leaving out {name}, since --peers names none of its peers.")
        else:
            work.append(name)
    return work


def _works(values: flags.FlagValues, bench: "Bench") -> dict[str, Callable[[], Iterable["Result"]]]:
    from jaxprobe.benchmark.accelerator import measure_accelerator
    from jaxprobe.benchmark.causal import compare_pairs
    from jaxprobe.benchmark.encoding import compare_encoding, treebank_sentences
    from jaxprobe.benchmark.narrow import measure_devices, measure_host
    from jaxprobe.benchmark.training import compare_training
    from jaxprobe.benchmark.whole_run import (
        compare_table,
        compare_whole_run,
        compare_words,
        measure_growth,
    )

    dtype, treebanks = bench.config.dtype, Path(values.treebanks or "").expanduser()
    table = Path(values.table).expanduser() if values.table else None
    pairs = Path(values.pairs).expanduser() if values.pairs else None
    long_count = _LONG_SENTENCES_PER_SENTENCE * values.sentences
    depth, width = map(int, values.model_shape.split("x"))
    return {
        "encoding": lambda: compare_encoding(bench, bench.sentences(values.sentences), dtype),
        "long_encoding": lambda: compare_encoding(
            bench, treebank_sentences(treebanks, long_count), dtype, "treebank sentences"
        ),
        "bfloat16": lambda: compare_encoding(bench, bench.sentences(values.sentences), "bfloat16"),
        "probes": lambda: compare_training(bench, values.train_rows),
        "table": lambda: [compare_table(bench, table, values.whole_run_repeats)],
        "whole_run": lambda: [compare_whole_run(bench, values.whole_run_repeats)],
        "words": lambda: [
            compare_words(bench, treebanks if values.treebanks else None, values.whole_run_repeats)
        ],
        "scoring": lambda: [compare_pairs(bench, pairs, values.sweep_sentences, sweeps=False)],
        "edits": lambda: [compare_pairs(bench, pairs, values.sweep_sentences, sweeps=True)],
        "scaling": lambda: measure_growth(bench),
        "host": lambda: measure_host(bench, values.paper_sentences),
        "devices": lambda: measure_devices(bench, values.paper_sentences),
        "accelerator": lambda: [
            measure_accelerator(bench, (depth, width), values.paper_sentences, values.train_rows)
        ],
    }


def _measure(values: flags.FlagValues, config: Config, scratch: Path) -> None:
    from jaxprobe.benchmark import output
    from jaxprobe.benchmark.bench import Bench
    from jaxprobe.benchmark.whole_run import Growth
    from jaxprobe.system.devices import select_devices

    devices = select_devices(config.platform)
    if devices[0].platform != "cpu":
        devices = devices[:1]  # the peers use one accelerator
    peers = _named(values, "peers", _PEERS) or set(_PEERS) - {"onnxruntime"}
    bench = Bench(config, devices, values.repeats, peers, scratch)
    works, results = _works(values, bench), []
    chosen = _chosen_work(values, bench.platform, peers)
    for number, name in enumerate(chosen, 1):
        say(f"Timing {name} ({number} of {len(chosen)})")
        for result in works[name]():
            output.print_result(result)
            results.append(result)
            if values.out:  # after each, so that an interruption loses only one
                output.save_results(Path(values.out).expanduser(), results, devices)
    if not results:
        raise JaxprobeError("Nothing could be timed.")
    output.print_summary(results)
    checked = (result for result in results if not isinstance(result, Growth))
    if disagreeing := [f"{result.work}, {result.peer}" for result in checked if not result.agrees]:
        raise JaxprobeError(f"Outputs differ from the peer's, so the times are void: {disagreeing}")
