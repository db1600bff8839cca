"""Encoding, beside its peers: text in, every layer's mean vector out."""

import collections
import functools
import math
import shutil
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import jax
import numpy as np
import torch

from jaxprobe.api.encoding import encode
from jaxprobe.benchmark.bench import Bench, Comparison, fastest, interleave, timed
from jaxprobe.benchmark.peers.encoders import ENCODERS, Model, SortedEncoder
from jaxprobe.data.sentence import Sentence
from jaxprobe.data.treebanks.conllu import read_conllu
from jaxprobe.encoders.base import EncoderOptions
from jaxprobe.encoders.flax.encoder import FlaxEncoder
from jaxprobe.encoders.flax.model import FlaxModel
from jaxprobe.errors import JaxprobeError, first_line
from jaxprobe.system.devices import mesh_of, replicate, shard
from jaxprobe.system.hashing import text_digest
from jaxprobe.system.progress import say

_ROWS_PER_CPU_DEVICE = 1024
_ROWS_PER_ACCELERATOR = 32768
_TRIES = 5
# NumPy's threads spin for a while after a product, and would slow whatever is timed next.
_SECONDS_FOR_THREADS_TO_REST = 0.3


def matmul_meter(
    bench: Bench, inputs: int, outputs: int, dtype: str
) -> Callable[[], dict[str, float]]:
    """Measures each library's GFLOP/s on products with an (inputs, outputs) matrix."""
    devices, on_cpu = bench.devices, bench.platform == "cpu"
    rows = len(devices) * (_ROWS_PER_CPU_DEVICE if on_cpu else _ROWS_PER_ACCELERATOR)
    random = np.random.default_rng(0)
    left = random.standard_normal((rows, inputs), np.float32)
    right = random.standard_normal((inputs, outputs), np.float32)

    mesh = mesh_of(devices)
    on_devices = shard(left.astype(dtype), mesh), replicate(right.astype(dtype), mesh)
    product = jax.jit(functools.partial(jax.numpy.dot, precision="highest"))
    tensors = [
        torch.tensor(array).to(bench.peer_device, getattr(torch, dtype)) for array in (left, right)
    ]
    libraries: dict[str, Callable[[], object]] = {
        "jax": lambda: product(*on_devices).block_until_ready(),
        "torch": lambda: torch.mm(*tensors)[0, 0].item(),
    }
    if on_cpu and dtype == "float32":
        libraries["numpy"] = lambda: left @ right

    def measure() -> dict[str, float]:
        torch.set_num_threads(bench.thread_counts[0])
        rates = {
            name: 2e-9 * rows * inputs * outputs / min(timed(work)[0] for _ in range(_TRIES))
            for name, work in libraries.items()
        }
        time.sleep(_SECONDS_FOR_THREADS_TO_REST)
        return rates

    return measure


_BATCH_SIZES = (4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048)
_FIRST_BATCH_SIZES = {"cpu": 32, "cuda": 256}
_SENTENCES_TO_CHOOSE_THREADS = 128
# Relative to a layer's largest value. bfloat16 keeps 8 bits, and errors add up over layers.
TOLERANCES = {"float32": 1e-4, "bfloat16": 5e-2}


class UncachedEncoding:
    """`jaxprobe.encode` of every layer, with its writes. `empty_cache` goes between two calls."""

    def __init__(self, bench: Bench, encoder: FlaxEncoder, texts: Sequence[str]) -> None:
        self._cache = bench.new_folder()
        self._encode = functools.partial(encode, encoder, texts, cache_dir=self._cache)
        encoder.prepare(encoder.readouts([encoder.depth], ["mean"]))
        self.first_pass_seconds, _ = timed(self)
        self.empty_cache()

    def __call__(self) -> list[np.ndarray]:
        return list(self._encode().values())

    def empty_cache(self) -> None:
        shutil.rmtree(self._cache)


def compare_encoding(
    bench: Bench, sentences: Sequence[Sentence], dtype: str, kind: str = "sentences"
) -> list[Comparison]:
    encoder = bench.encoder(dtype)
    # The cache would encode a repeated text only once, and the peers each time.
    texts = list(dict.fromkeys(sentence.text for sentence in sentences))
    theirs = {}
    for peer in _open_peers(bench, bench.peer_model(encoder, dtype)):
        batch_size, threads = best_settings(bench, peer, texts)
        title = f"{peer.name}, length-sorted, batches of {batch_size}, {threads} thread(s)"
        theirs[title] = functools.partial(peer.encode, texts, batch_size, threads)
    if not theirs:
        return []
    ours = UncachedEncoding(bench, encoder, texts)
    meter = matmul_meter(bench, encoder.config.width, encoder.config.feed_forward_width, dtype)
    turns = []

    def after_turn() -> None:
        ours.empty_cache()
        turns.append(meter())

    seconds, results = interleave({"jaxprobe": ours, **theirs}, bench.repeats, after_turn)

    tokens = token_count(encoder, texts)
    gflop = 2e-9 * tokens * dense_weight_count(bench, encoder)
    rates = {library: statistics.median(turn[library] for turn in turns) for library in turns[0]}
    floor = gflop / max(rates.values())
    return [
        Comparison(
            work=f"Encoding {len(texts):,} {kind} with {bench.label}, {dtype}",
            peer=bench.peer_title(title),
            first_pass_seconds=ours.first_pass_seconds,
            seconds=seconds["jaxprobe"],
            peer_seconds=seconds[title],
            difference=relative_error(np.stack(results["jaxprobe"]), results[title]),
            tolerance=TOLERANCES[dtype],
            profile={
                "tokens": tokens,
                "gflop_in_dense_layers": gflop,
                "matmul_gflops": rates,
                "seconds_at_best_matmul_rate": floor,
                "share_of_matmul_rate": floor / statistics.median(seconds["jaxprobe"]),
                "peer_share_of_matmul_rate": floor / statistics.median(seconds[title]),
                "highest_possible_speedup": statistics.median(seconds[title]) / floor,
            },
        )
        for title in theirs
    ]


def _open_peers(bench: Bench, model: Model) -> Iterator[SortedEncoder]:
    for kind in (kind for name, kind in ENCODERS.items() if name in bench.peers):
        if obstacle := kind.obstacle(model):
            say(f"Leaving out {kind.name}: {obstacle}")
            continue
        say(f"  Loading the model in {kind.name}")
        try:
            yield kind(model, bench.scratch)
        except Exception as error:  # the converters' errors share no base class
            say(f"Leaving out {kind.name}, which cannot load this model: {first_line(error)}")


def token_count(encoder: FlaxEncoder, texts: Sequence[str]) -> int:
    return int(encoder.tokenizer.take([Sentence(text) for text in texts]).lengths.sum())


def dense_weight_count(bench: Bench, encoder: FlaxEncoder) -> int:
    """Of the matrices in all the blocks. Each weight is multiplied once by each token."""
    blocks = FlaxModel(encoder.checkpoint, EncoderOptions(bench.devices)).outline.blocks
    return sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(blocks) if leaf.ndim > 1)


def best_settings(bench: Bench, peer: SortedEncoder, texts: Sequence[str]) -> tuple[int, int]:
    """Its batch size and thread count. Batch sizes are tried on all the texts, for the padding."""
    say(f"  Finding the best settings for {peer.name}")
    first = _FIRST_BATCH_SIZES[bench.peer_device]
    few = texts[:: max(len(texts) // _SENTENCES_TO_CHOOSE_THREADS, 1)]
    for count in bench.thread_counts:
        peer.encode(few[:first], first, count)  # warms it up
    threads = fastest(lambda count: peer.encode(few, first, count), bench.thread_counts)
    start = _BATCH_SIZES.index(first)
    return fastest(lambda size: peer.encode(texts, size, threads), _BATCH_SIZES, start), threads


def treebank_sentences(path: Path, count: int) -> list[Sentence]:
    """A fixed random sample from a CoNLL-U file, or from all those under a folder."""
    files = [path] if path.is_file() else sorted(path.rglob("*.conllu*"))
    texts = {tree.text for file in files for tree in read_conllu(file, collections.Counter())}
    if not texts:
        raise JaxprobeError(f"--treebanks: there are no CoNLL-U sentences in {path}.")
    return [Sentence(text) for text in sorted(texts, key=text_digest)[:count]]


def relative_error(vectors: np.ndarray, reference: np.ndarray) -> float:
    """In the worst layer, relative to that layer's largest value."""
    return float((np.abs(vectors - reference).max((1, 2)) / np.abs(reference).max((1, 2))).max())
