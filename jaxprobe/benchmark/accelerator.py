"""One table for a GPU or a TPU, from no data, no network and a single process."""

import dataclasses
import functools
import itertools
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
import torch

from jaxprobe.api.running import run
from jaxprobe.benchmark import made_up, training
from jaxprobe.benchmark.bench import Bench, Figure, Sheet, interleave
from jaxprobe.benchmark.encoding import (
    TOLERANCES,
    UncachedEncoding,
    best_settings,
    relative_error,
    token_count,
)
from jaxprobe.benchmark.narrow import paper_settings, stage_figures
from jaxprobe.benchmark.output import describe_figure, versions
from jaxprobe.benchmark.peers import probes as peers
from jaxprobe.benchmark.peers.encoders import Transformers
from jaxprobe.results.folder import RunFolder
from jaxprobe.system.memory import release_memory
from jaxprobe.system.progress import say

# Multilingual BERT's. A model of another width has pieces in proportion.
_PIECES, _WIDTH = 119_547, 768
_FEWEST_PIECES = 1000
_SENTENCES_TO_ENCODE = 10_000
# For a peer that has only the CPU, beside a TPU.
_SENTENCES_FOR_A_SLOW_PEER = 250
# The first is the reference for the errors.
_ARITHMETICS = {
    "float32": ("float32", "auto"),
    "float32, matmul_precision=highest": ("float32", "highest"),
    "float32, matmul_precision=high": ("float32", "high"),
    "bfloat16": ("bfloat16", "highest"),
}
# Two layers with this many seeds are about as many probes as 13 layers with one.
_SEEDS_TO_FILL_AN_ACCELERATOR = 6
_ERROR = "Error in {}"


def measure_accelerator(
    bench: Bench, shape: tuple[int, int], per_language: int, train_rows: int
) -> Sheet:
    """`shape` is the random model's depth and width."""
    depth, width = shape
    say(f"  Making a random BERT of {depth} layers and width {width}, and its sentences")
    pieces = max(_PIECES * min(width, _WIDTH) // _WIDTH, _FEWEST_PIECES)
    lexicon, model = made_up.Lexicon(pieces), bench.new_folder()
    lexicon.save_tokenizer(model)
    made_up.save_bert(model, pieces, depth, width)
    sentences = lexicon.sentences(per_language)
    inputs = {
        "encoders": (f"made-up={model}",),
        "corpus": str(made_up.write_corpus(bench.new_folder(), sentences)),
        "sentences": per_language,
        "cache_dir": str(bench.new_folder()),
    }
    bench = dataclasses.replace(bench, config=bench.config.model_copy(update=inputs))
    texts = _spread(list(dict.fromkeys(text for text, *_ in sentences)), _SENTENCES_TO_ENCODE)

    figures = []
    # The run goes first, so that it has to compile, as a user's first does.
    for figure in itertools.chain(_run(bench), _probes(bench, train_rows), _encoding(bench, texts)):
        say(f"  {describe_figure(figure)}")
        figures.append(figure)
    error = next(value for measure, value, _ in figures if measure == _ERROR.format("float32"))
    libraries = ", ".join(f"{name} {version}" for name, version in versions().items())
    return Sheet(
        f"A random BERT of {depth} layers and width {width}, on {len(sentences):,} made-up "
        f"sentences. {bench.devices[0].device_kind}; {libraries}",
        figures,
        bench.peer_title("PyTorch"),
        agrees=error <= TOLERANCES["float32"],
    )


def _run(bench: Bench) -> Iterator[Figure]:
    config, out = bench.config, bench.new_folder() / "run"
    settings = paper_settings(bench, config.sentences)
    run("choenni2022", out=out, cache_dir=config.cache_dir, dtype=config.dtype, **settings)
    record, devices = RunFolder(out).record, jax.local_device_count(bench.platform)
    yield from stage_figures(record, f"The paper's run in {config.dtype} on {devices} device(s)")
    yield Figure("Its waited.compile, s", record["waited"]["compile"])
    yield Figure("Its probe steps", record["probe_steps"])
    for name, share in record["utilisation"].items():
        yield Figure(f"Its utilisation.{name}", share)


def _probes(bench: Bench, train_rows: int) -> Iterator[Figure]:
    """PyTorch trains one probe at a time, so a few epochs of one give its rate."""
    seeds = 1 if bench.platform == "cpu" else _SEEDS_TO_FILL_AN_ACCELERATOR
    jobs = training.sweep_jobs(bench, train_rows, seeds)
    task = training.briefly(training.peer_task(max(jobs, key=lambda job: job.work), 0))
    vectors = torch.from_numpy(jobs[0].vectors[0].read())[None].to(bench.peer_device)
    torch.set_num_threads(training.best_threads(bench, task, vectors))
    sides = {
        "jaxprobe": lambda: training.train(bench, jobs),
        "the plain loop": lambda: [peers.train(task, vectors)],
        "fused Adam": lambda: [peers.train(task, vectors, fused=True)],
    }
    for work in sides.values():
        work()  # compiles it, or warms it up
    seconds, results = interleave(sides, bench.repeats)
    rates = {
        side: training.step_count(results[side]) / statistics.median(seconds[side])
        for side in sides
    }
    ours = rates.pop("jaxprobe")
    for side, rate in rates.items():
        yield Figure(f"Probe steps a second, beside {side}", ours, rate)


def _encoding(bench: Bench, texts: Sequence[str]) -> Iterator[Figure]:
    """Errors are against PyTorch in full float32, relative to a layer's largest value."""
    shared = _spread(texts, _SENTENCES_FOR_A_SLOW_PEER) if bench.peer_is_apart else texts
    rows, reference = np.flatnonzero(np.isin(texts, shared)), None
    for name, arithmetic in _ARITHMETICS.items():
        encoder = bench.encoder(*arithmetic)
        ours = UncachedEncoding(bench, encoder, texts)
        sides: dict[str, Callable[[], Any]] = {"jaxprobe": ours}
        # A CPU's other precisions say nothing about the accelerator, and may be emulated slowly.
        if reference is None or not bench.peer_is_apart:
            peer = Transformers(bench.peer_model(encoder, *arithmetic))
            sides["PyTorch"] = functools.partial(
                peer.encode, shared, *best_settings(bench, peer, shared)
            )
        seconds, results = interleave(sides, bench.repeats, ours.empty_cache)
        tokens = {"jaxprobe": token_count(encoder, texts), "PyTorch": token_count(encoder, shared)}
        rates = (tokens[side] / statistics.median(seconds[side]) for side in sides)
        yield Figure(f"Tokens a second in {name}", *rates)

        vectors = [np.stack([layer[rows] for layer in results["jaxprobe"]])]
        if reference is None:
            reference = results["PyTorch"]
        elif "PyTorch" in results:
            vectors.append(results["PyTorch"])
        yield Figure(_ERROR.format(name), *(relative_error(side, reference) for side in vectors))
        encoder.release()
        release_memory()


def _spread(texts: Sequence[str], most: int) -> Sequence[str]:
    return texts[:: -(-len(texts) // most)]
