"""What all the benchmark's works share: the model, the sentences, fair timing and results."""

import dataclasses
import functools
import statistics
import tempfile
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import jax
import torch

from jaxprobe.benchmark.peers.encoders import Model
from jaxprobe.config.settings import Config
from jaxprobe.data.sentence import Sentence
from jaxprobe.encoders.base import EncoderOptions
from jaxprobe.encoders.flax.encoder import FlaxEncoder
from jaxprobe.encoders.loading import open_encoder
from jaxprobe.encoders.names import parse_encoder_name
from jaxprobe.errors import JaxprobeError, first_line
from jaxprobe.system.devices import core_count
from jaxprobe.system.progress import say
from jaxprobe.tasks import paired
from jaxprobe.vectors.cache import cache_folder

Result = TypeVar("Result")


@dataclasses.dataclass(frozen=True)
class Comparison:
    work: str
    peer: str
    # Our first pass, which compiles. It is not among `seconds`. None if every pass compiles.
    first_pass_seconds: float | None
    seconds: list[float]
    peer_seconds: list[float]
    # How far the two sides' outputs differ, and the most that counts as agreeing.
    difference: float
    tolerance: float
    profile: dict[str, Any]

    @property
    def speedup(self) -> float:
        return statistics.median(self.peer_seconds) / statistics.median(self.seconds)

    @property
    def agrees(self) -> bool:
        return self.difference <= self.tolerance


class Figure(NamedTuple):
    measure: str
    value: float
    peer_value: float | None = None


@dataclasses.dataclass(frozen=True)
class Sheet:
    """The figures of a work that is more than one race between two sides."""

    work: str
    figures: list[Figure]
    peer: str = ""
    agrees: bool = True


def timed(work: Callable[[], Result]) -> tuple[float, Result]:
    """`work` must return results that are on the host, so that no device is still busy."""
    started = time.perf_counter()
    result = work()
    return time.perf_counter() - started, result


def fastest(work: Callable[[int], object], settings: Sequence[int], start: int = 0) -> int:
    """Walks from `settings[start]` in each direction, for as long as that makes `work` faster."""
    if len(settings) == 1:
        return settings[0]
    best, best_seconds = start, timed(lambda: work(settings[start]))[0]
    for step in (1, -1):
        while 0 <= best + step < len(settings):
            seconds, _ = timed(lambda: work(settings[best + step]))  # noqa: B023
            if seconds >= best_seconds:
                break
            best, best_seconds = best + step, seconds
        if best != start:
            break
    return settings[best]


def interleave(
    sides: Mapping[str, Callable[[], Any]],
    repeats: int,
    after_turn: Callable[[], object] = lambda: None,
) -> tuple[dict[str, list[float]], dict[str, Any]]:
    """Each side's seconds and last result. They take turns, so a slow spell falls on them all."""
    seconds: dict[str, list[float]] = {name: [] for name in sides}
    results = {}
    for turn in range(1, repeats + 1):
        for name, work in sides.items():
            time_taken, results[name] = timed(work)
            seconds[name].append(time_taken)
            say(f"  Turn {turn} of {repeats}, {name}: {time_taken:.2f} s")
        after_turn()
    return seconds, results


@dataclasses.dataclass(frozen=True)
class Bench:
    # The paired design with the paper's probe, one encoder and the sweeps' number of sentences.
    config: Config
    devices: tuple[jax.Device, ...]
    repeats: int
    # As `--peers` names them.
    peers: Collection[str]
    scratch: Path

    @property
    def label(self) -> str:
        return parse_encoder_name(self.config.encoders[0]).label

    @property
    def platform(self) -> str:
        return self.devices[0].platform

    @functools.cached_property
    def peer_device(self) -> str:
        if self.platform != "gpu" or not torch.cuda.is_available():
            return "cpu"
        try:  # a build of PyTorch may see a GPU for which it has no kernels
            torch.ones(2, device="cuda").sum().item()
        except RuntimeError as error:
            say(f"PyTorch cannot use this GPU: {first_line(error)}")
            return "cpu"
        return "cuda"

    @property
    def peer_is_apart(self) -> bool:
        return self.platform != "cpu" and self.peer_device == "cpu"

    @property
    def thread_counts(self) -> list[int]:
        """For a peer to choose from, most first."""
        cores = core_count()
        return sorted({1, cores, *(count for count in (2, 4, 8, 16, 32) if count < cores)})[::-1]

    def peer_title(self, title: str) -> str:
        return f"{title}, on the CPU" if self.peer_is_apart else title

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.scratch))

    def encoder(self, dtype: str, precision: str = "auto") -> FlaxEncoder:
        name = parse_encoder_name(self.config.encoders[0])
        cache = cache_folder(self.config.cache_dir)
        encoder = open_encoder(name, EncoderOptions(self.devices, dtype, precision, None, cache))
        if not isinstance(encoder, FlaxEncoder) or not _peer_can_run(encoder):
            raise JaxprobeError(
                f"Cannot time {name.label}. The benchmark takes a trained model that runs in Flax, "
                "with its own tokenizer, no adapter and no language embeddings."
            )
        return encoder

    def peer_model(self, encoder: FlaxEncoder, dtype: str, precision: str = "highest") -> Model:
        folder = encoder.checkpoint.folder
        return Model(folder, dtype, precision, encoder.max_tokens, self.peer_device)

    def sentences(self, per_language: int) -> list[Sentence]:
        config = self.config.model_copy(update={"sentences": per_language})
        return paired.load(config).items.sentences


def _peer_can_run(encoder: FlaxEncoder) -> bool:
    checkpoint = encoder.checkpoint
    is_plain = checkpoint.seed is None and checkpoint.adapter is None
    return (
        is_plain and checkpoint.tokenizer_folder == checkpoint.folder and not encoder.uses_language
    )
