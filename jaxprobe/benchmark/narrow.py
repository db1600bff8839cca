"""What an accelerator would wait for, measured on a model that has almost no arithmetic.

The narrow model has the encoder's own tokenizer and depth, and a width of 8.
"""

import re
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tokenizers

from jaxprobe.benchmark import made_up, process
from jaxprobe.benchmark.bench import Bench, Figure, Sheet
from jaxprobe.encoders.tokens.tokenizer_files import read_tokenizer
from jaxprobe.errors import JaxprobeError
from jaxprobe.system.devices import tuning_for

_WIDTH = 8
_MOST_POSITIONS = 512
_NEGLIGIBLE_PROBE = {"hidden": [4], "max_epochs": 1, "batch_size": 1024}
_SIMULATED_DEVICES = 8
# Every task on every layer; and too few jobs to fill the devices, as a sentence sweep has.
_SWEEPS: Sequence[dict[str, Any]] = ({}, {"tasks": ["81A"], "layers": ["top"], "seeds": 23})


def measure_host(bench: Bench, per_language: int) -> Iterator[Sheet]:
    folder = bench.encoder("float32").checkpoint.tokenizer_folder
    splitter, _ = read_tokenizer(folder, bench.scratch)
    if not isinstance(splitter, tokenizers.Tokenizer):
        raise JaxprobeError(f"host needs a tokenizer that is not in Python, as {bench.label}'s is.")
    settings = _narrow_settings(bench, per_language) | {"probe": _NEGLIGIBLE_PROBE}
    run = process.run("choenni2022", settings, bench.new_folder())
    texts = [sentence.text for sentence in bench.sentences(per_language)]
    figures = [Figure("Processor time, s", run.processor_seconds)]
    # The first is the usual call. The second leaves out the offsets, as jaxprobe does.
    for call in ("encode_batch", "encode_batch_fast"):
        alone = _processor_seconds(getattr(splitter, call), texts, bench.repeats)
        figures += [
            Figure(f"Processor time of tokenizers' {call} alone, s", alone),
            Figure(f"The run ÷ {call}", run.processor_seconds / alone),
        ]
    figures += [Figure("Time on the clock, s", run.seconds), *stage_figures(run.record)]
    yield Sheet(f"The host's share of choenni2022, on {len(texts):,} sentences", figures)

    figures = []
    real = {"encoders": bench.config.encoders, "platform": bench.platform}
    for config, own in (("demo", {}), ("choenni2022", {"corpus": bench.config.corpus})):
        folder = bench.new_folder()
        for occasion in ("from an empty cache", "a second time"):
            seconds = process.run(config, real | own, folder, "--dry_run").seconds
            figures.append(Figure(f"{config}, {occasion}, s", seconds))
    yield Sheet(f"--dry_run with {bench.label}", figures)


def measure_devices(bench: Bench, per_language: int) -> Iterator[Sheet]:
    tuning, folder = tuning_for("gpu"), bench.new_folder()
    settings = _narrow_settings(bench, per_language) | {"platform": "cpu", "report": False}
    settings |= {key: getattr(tuning, key) for key in ("jobs_per_device", "tokens_per_device")}
    variables = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(_SIMULATED_DEVICES)}
    for sweep in _SWEEPS:
        run = process.run("choenni2022", settings | sweep, folder, **variables)
        (probes,) = set(re.findall(r"Training ([\d,]+) probes", run.output))
        # The second sweep finds its vectors in the cache, and so has no share of tokens.
        shares = run.record["utilisation"].items()
        figures = [Figure(f"utilisation.{name}", share) for name, share in shares if share]
        figures.append(Figure("Probe steps", run.record["probe_steps"]))
        yield Sheet(f"{probes} probes on {len(run.record['devices'])} simulated devices", figures)


def stage_figures(record: dict[str, Any], prefix: str = "Stage") -> list[Figure]:
    return [Figure(f"{prefix}: {stage}, s", taken) for stage, taken in record["seconds"].items()]


def paper_settings(bench: Bench, per_language: int) -> dict[str, Any]:
    """What leaves of `choenni2022` only the 25 tasks on every layer of one encoder."""
    chosen = bench.config.model_dump(include={"corpus", "encoders", "memory_limit"})
    own = {"sentences": per_language, "analyses": ["probe"], "char_ngrams": False}
    return chosen | own | {"platform": bench.platform}


def _narrow_settings(bench: Bench, per_language: int) -> dict[str, Any]:
    encoder, folder = bench.encoder("float32"), bench.new_folder()
    positions = min(encoder.max_tokens, _MOST_POSITIONS)
    made_up.save_bert(folder, encoder.tokenizer.facts.size, encoder.depth, _WIDTH, positions)
    name = f"narrow={folder}+tokenizer={encoder.checkpoint.tokenizer_folder}"
    return paper_settings(bench, per_language) | {"encoders": [name]}


def _processor_seconds(
    tokenise: Callable[[list[str]], object], texts: list[str], repeats: int
) -> float:
    turns = []
    for _ in range(repeats):
        started = time.process_time()
        tokenise(texts)
        turns.append(time.process_time() - started)
    return statistics.median(turns)
