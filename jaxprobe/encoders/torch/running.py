"""Running a PyTorch network over batches of similar length, and pooling its states."""

import abc
import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any, TypeVar

import jax
import numpy as np
import torch
from jaxtyping import Bool, Float, Int

from jaxprobe.encoders.base import (
    EncodedBatch,
    EncoderOptions,
    Needed,
    Pooling,
    Readout,
    Screening,
    Site,
    any_needed,
)
from jaxprobe.encoders.tokens.tokenizer import Tokenised, runs, starts_of
from jaxprobe.errors import JaxprobeError
from jaxprobe.system.memory import core_limits
from jaxprobe.system.progress import say

CPU = torch.device("cpu")


def choose_device(devices: tuple[jax.Device, ...]) -> torch.device:
    """The run's first GPU; or any GPU, if the run is on the CPU only because JAX finds none."""
    if not torch.cuda.is_available():
        return CPU
    if devices[0].platform == "gpu":
        return torch.device("cuda", devices[0].local_hardware_id)
    chose_otherwise = jax.default_backend() != "cpu" or jax.config.values["jax_platforms"] == "cpu"
    return CPU if chose_otherwise else torch.device("cuda")


@contextlib.contextmanager
def placed(network: torch.nn.Module, device: torch.device) -> Iterator[torch.device]:
    """Holds the network on a GPU, if it fits, only while the block runs."""
    if device == CPU:
        torch.set_num_threads(min([torch.get_num_threads(), *core_limits()]))
        yield CPU
        return
    try:
        try:
            network.to(device)
        except torch.OutOfMemoryError:
            network.to(device := CPU)
            say(
                "The model does not fit in the GPU's free memory, so it runs on the CPU. JAX "
                "reserves three quarters of a GPU unless XLA_PYTHON_CLIENT_PREALLOCATE=false."
            )
        yield device
    finally:
        network.to(CPU)
        torch.cuda.empty_cache()  # else PyTorch keeps all that it ever used from JAX


@contextlib.contextmanager
def full_precision() -> Iterator[None]:
    """cuDNN's LSTMs and convolutions would otherwise round float32 to TF32."""
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
            yield
    finally:
        torch.set_float32_matmul_precision(before)


FLOAT32 = "float32-highest"
# An LSTM has no limit of its own. This one bounds memory.
MAX_RECURRENT_TOKENS = 4096
_TOKENS_PER_CPU_BATCH = 2048
_TOKENS_PER_GPU_BATCH = 16384

States = Float[torch.Tensor, "sentence token width"]
Stretches = Int[np.ndarray, "3 item"]
Result = TypeVar("Result")


class Network(torch.nn.Module, abc.ABC):
    # The layers whose average is the layer `mean`.
    averaged = slice(1, None)
    # If not, each batch holds sentences of just one length.
    takes_padding = True
    # Tokens that it adds to each sentence, and drops from the states.
    added_tokens = 0

    @abc.abstractmethod
    def forward(self, sequences: Sequence[Any], deepest: int) -> Sequence[States]:
        """Layers 0 to at least `deepest`: a state per token, with padding on the right."""

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device


def tokens_per_batch(options: EncoderOptions, device: torch.device = CPU) -> int:
    default = _TOKENS_PER_CPU_BATCH if device == CPU else _TOKENS_PER_GPU_BATCH
    return options.tokens_per_device or default


def encode_by_length(
    network: Network,
    sequences: Sequence[Sized],
    readouts: Sequence[Readout],
    depth: int,
    options: EncoderOptions,
    needed: Needed = None,
) -> Iterator[EncodedBatch]:
    """Pools each sequence whole."""
    deepest = max(depth if layer == "mean" else layer for layer, *_ in readouts)
    sizes = np.array([len(sequence) for sequence in sequences], np.int64)
    whole = Tokenised(sizes[:0], sizes, [], np.arange(len(sizes)), 0 * sizes, sizes)

    def run(texts: np.ndarray, stretches: Stretches) -> dict[Readout, np.ndarray]:
        layers = network([sequences[text] for text in texts], deepest)
        return pooled({"residual": layers}, network.averaged, stretches, readouts)

    for items, vectors in by_length(network, whole, options, needed, run):
        yield EncodedBatch(items, vectors)


def by_length(
    network: Network,
    items: Tokenised,
    options: EncoderOptions,
    needed: Needed,
    run: Callable[[Int[np.ndarray, "text"], Stretches], Result],
) -> Iterator[tuple[Int[np.ndarray, "item"], Result]]:
    """Longest first, so that a lack of memory shows at once. Batches then shrink to fit.

    `run` takes a batch's texts, and the row, first token and stop of each of their items.
    """
    sizes, texts, first, stop = items.lengths, items.texts, items.first, items.stop
    by_text, counts = np.argsort(texts, kind="stable"), np.bincount(texts, minlength=len(sizes))
    starts = starts_of(counts)
    lengths = sizes + network.added_tokens
    waiting = np.argsort(-lengths, kind="stable")
    with placed(network.eval(), choose_device(options.devices)) as device:
        budget = tokens_per_batch(options, device)
        while len(waiting):
            longest = int(lengths[waiting[0]])
            indices = waiting[: max(budget // longest, 1)]
            if not network.takes_padding:
                indices = indices[lengths[indices] == longest]
            own = by_text[runs(starts[indices], counts[indices])]
            if not (len(own) and any_needed(needed, own)):
                waiting = waiting[len(indices) :]
                continue
            rows = np.repeat(np.arange(len(indices)), counts[indices])
            stretches = np.stack([rows, first[own], stop[own]])
            try:
                with torch.no_grad(), full_precision():
                    result = run(indices, stretches)
            except torch.OutOfMemoryError:
                if len(indices) == 1:
                    raise JaxprobeError(
                        f"One sentence of {longest:,} tokens does not fit in the GPU's free "
                        "memory. Set XLA_PYTHON_CLIENT_PREALLOCATE=false, or use --platform=cpu."
                    ) from None
                budget = len(indices) // 2 * longest
                continue
            waiting = waiting[len(indices) :]
            yield own, result


def pooled(
    sites: Mapping[Site, Sequence[States]],
    averaged: slice,
    stretches: Stretches,
    readouts: Sequence[Readout],
) -> dict[Readout, np.ndarray]:
    """From each site's states by layer. The layer `mean` is the average of `averaged`."""
    device = sites["residual"][-1].device
    rows, first, stop = torch.from_numpy(stretches).to(device)[..., None]
    places = first + torch.arange(int((stop - first).max()), device=device)
    # Past its end, a stretch repeats its last token, so padding is never read.
    real, places = places < stop, torch.minimum(places, stop - 1)
    vectors = {}
    for readout in readouts:
        layers = sites[readout.site]
        chosen = layers[averaged] if readout.layer == "mean" else [layers[readout.layer]]
        states = sum((layer.float() for layer in chosen[1:]), chosen[0].float()) / len(chosen)
        vectors[readout] = _pool(states[rows, places], real, readout.pooling).cpu().numpy()
    return vectors


def _pool(
    states: Float[torch.Tensor, "item token width"],
    real: Bool[torch.Tensor, "item token"],
    pooling: Pooling,
) -> Float[torch.Tensor, "item width"]:
    if pooling in ("first", "last"):
        return states[:, 0 if pooling == "first" else -1].clone()  # a view would keep all alive
    if pooling == "max":
        return states.amax(1)
    weights = real * real.cumsum(1) if pooling == "weighted" else real
    return (states * weights[..., None]).sum(1) / weights.sum(1, keepdim=True)


def real_tokens(
    sequences: Sequence[Sized], device: torch.device
) -> Bool[torch.Tensor, "sentence token"]:
    lengths = torch.tensor([len(sequence) for sequence in sequences], device=device)
    return torch.arange(max(map(len, sequences)), device=device) < lengths[:, None]


def padded(
    sequences: Sequence[Any], padding: int, device: torch.device
) -> Int[torch.Tensor, "sentence token"]:
    ids = np.full((len(sequences), max(map(len, sequences))), padding, np.int64)
    for row, sequence in zip(ids, sequences, strict=True):
        row[: len(sequence)] = sequence
    return torch.from_numpy(ids).to(device)


def recurrent_screening(counts: Iterable[tuple[int, int]]) -> Screening:
    """From each sentence's count of tokens, and of unknown ones."""
    tokens, unknown = np.array(list(counts), np.int64).reshape(-1, 2).T
    return Screening(tokens == 0, tokens > MAX_RECURRENT_TOKENS, tokens, unknown)


def float32_notices(options: EncoderOptions) -> list[str]:
    """Rounding would build up along a sentence, so LSTMs take no other number format."""
    return [] if options.dtype == "float32" else [f"runs in float32, not {options.dtype}."]
