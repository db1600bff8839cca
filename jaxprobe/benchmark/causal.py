"""Scoring minimal pairs, and a sweep of edits over all layers, beside transformers with hooks."""

import functools
import itertools
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from jaxprobe.benchmark.bench import Bench, Comparison, fastest, interleave, timed
from jaxprobe.benchmark.peers.hooks import Hooked
from jaxprobe.data.sentence import Sentence
from jaxprobe.data.task_files.pairs import Pair, read_pairs
from jaxprobe.encoders.base import EncoderOptions, Readout
from jaxprobe.encoders.edits import Edit
from jaxprobe.encoders.loading import open_encoder
from jaxprobe.encoders.names import parse_encoder_name
from jaxprobe.encoders.scoring import Scorer, Where
from jaxprobe.encoders.transformer import PretrainedEncoder
from jaxprobe.errors import JaxprobeError
from jaxprobe.system.hashing import text_digest
from jaxprobe.vectors.cache import cache_folder

_CONTROLS = 5
_BATCH_SIZES = (16, 32, 64, 128, 256, 512, 1024)
# In nats. A margin is the difference of two sums, each of about 50.
_TOLERANCES = {"float32": 5e-3, "bfloat16": 1.0}


def compare_pairs(bench: Bench, path: Path | None, count: int, sweeps: bool) -> Comparison:
    """A sweep edits each pair's `word`, or else its first. Neither side's time includes a fit."""
    config = bench.config
    options = EncoderOptions(
        bench.devices, config.dtype, "auto", None, cache_folder(config.cache_dir)
    )
    encoder = open_encoder(parse_encoder_name(config.encoders[0]), options)
    scorer = Scorer(encoder, None if encoder.causal else "masked_word" if sweeps else "pll")
    assert isinstance(encoder, PretrainedEncoder)
    pairs = _usable(scorer, _pairs(path), sweeps)[:count]
    sentences = [sentence for pair in pairs for sentence in _sentences(scorer, pair)]
    words = [pair.span for pair in pairs for _ in range(2)]
    edits: list[Edit | None] = [None]
    for layer in range(encoder.depth + 1) if sweeps else ():
        direction = np.random.default_rng(layer).normal(size=(1, encoder.width(Readout(0, "mean"))))
        mirror = Edit(layer, direction.T, -2 * direction / np.square(direction).sum())
        edits += [mirror, *map(mirror.at_random, range(_CONTROLS))]

    def ours(chosen: Sequence[Edit | None] = edits) -> np.ndarray:
        variants = [[edit] if edit else [] for edit in chosen]
        scores = scorer.score(sentences, variants, Where("word", words) if sweeps else Where())
        return scores[:, ::2] - scores[:, 1::2]

    # The edits of the lowest layer and the top two compile all that the others need.
    first_pass_seconds, _ = timed(lambda: ours(edits[:2] + edits[2:][-2 * (1 + _CONTROLS) :]))
    peer = Hooked(encoder.checkpoint.folder, encoder.causal, config.dtype, bench.peer_device)
    unedited = functools.partial(peer.margins, sentences, words, [None])
    unedited(_BATCH_SIZES[2], bench.thread_counts[0])  # warms it up
    threads = fastest(functools.partial(unedited, _BATCH_SIZES[2]), bench.thread_counts)
    size = fastest(lambda size: unedited(size, threads), _BATCH_SIZES, 2)
    theirs = functools.partial(peer.margins, sentences, words, edits, size, threads)
    seconds, results = interleave({"jaxprobe": ours, "transformers": theirs}, bench.repeats)
    work = f"One edit and {_CONTROLS} controls at each layer of" if sweeps else "Scoring"
    hooks = " with hooks" if sweeps else ""
    return Comparison(
        work=f"{work} {len(pairs):,} pairs with {bench.label}, {scorer.scoring}, {config.dtype}",
        peer=bench.peer_title(
            f"transformers{hooks}, length-sorted, batches of {size}, {threads} thread(s)"
        ),
        first_pass_seconds=None if sweeps else first_pass_seconds,
        seconds=seconds["jaxprobe"],
        peer_seconds=seconds["transformers"],
        difference=float(np.abs(results["jaxprobe"] - results["transformers"]).max()),
        tolerance=_TOLERANCES[config.dtype],
        profile={"accuracy": float((results["jaxprobe"][0] > 0).mean())},
    )


def _pairs(path: Path | None) -> list[Pair]:
    """In a fixed random order. Without a file, they are made from a model-written template."""
    if path:
        pairs = list(itertools.chain(*read_pairs(path, {})[0].values()))
    else:
        nouns = ("author", "doctor", "farmer", "manager", "officer", "pilot", "student", "teacher")
        places = ("near", "behind", "next to", "in front of")
        pairs = [
            Pair(
                f"the {noun} {place} the {other}s is {end} .",
                f"the {noun} {place} the {other}s are {end} .",
            )
            for noun, place, other, end in itertools.product(nouns, places, nouns, ("old", "here"))
        ]
    return sorted(pairs, key=lambda pair: text_digest(pair.good))


def _sentences(scorer: Scorer, pair: Pair) -> list[Sentence]:
    spans = pair.differing() if scorer.scoring == "masked_word" else (None, None)
    return [Sentence(text, span=span) for text, span in zip(pair[:2], spans, strict=True)]


def _usable(scorer: Scorer, pairs: Sequence[Pair], sweeps: bool) -> list[Pair]:
    if sweeps:
        firsts = (pair._replace(span=pair.span or (0, len(pair.good.split()[0]))) for pair in pairs)
        pairs = [pair for pair in firsts if pair.span and pair.span[1] <= pair.differing()[0][0]]
    fits = scorer.can_score([own for pair in pairs for own in _sentences(scorer, pair)])
    if not (usable := list(itertools.compress(pairs, fits[::2] & fits[1::2]))):
        raise JaxprobeError("The encoder can score none of the pairs. Give others with --pairs.")
    return usable
