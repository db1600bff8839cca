"""What all the benchmark's comparisons share: the model, the devices and the sentences."""

import dataclasses
import functools
from pathlib import Path

import jax
import torch

from jaxprobe.benchmark.peers.encoders import Model
from jaxprobe.data.sentence import Sentence
from jaxprobe.devices import core_count
from jaxprobe.encoders.base import EncoderOptions
from jaxprobe.encoders.flax_encoder import FlaxEncoder
from jaxprobe.encoders.loading import open_encoder
from jaxprobe.encoders.names import parse_encoder_name
from jaxprobe.errors import JaxprobeError
from jaxprobe.runs.config import Config
from jaxprobe.runs.designs.paired_inputs import load_inputs


@dataclasses.dataclass(frozen=True)
class Bench:
    # The paired design, with one encoder and as many sentences as the sweeps use.
    config: Config
    devices: tuple[jax.Device, ...]
    repeats: int
    scratch: Path

    @property
    def label(self) -> str:
        return parse_encoder_name(self.config.encoders[0]).label

    @property
    def platform(self) -> str:
        return self.devices[0].platform

    @functools.cached_property
    def peer_device(self) -> str:
        return "cuda" if self.platform == "gpu" and torch.cuda.is_available() else "cpu"

    @property
    def thread_counts(self) -> list[int]:
        """For a peer to choose from, most first."""
        cores = core_count()
        return sorted({1, cores, *(count for count in (2, 4, 8, 16, 32) if count < cores)})[::-1]

    def peer_title(self, title: str) -> str:
        is_apart = self.platform != "cpu" and self.peer_device == "cpu"
        return f"{title}, on the CPU" if is_apart else title

    def encoder(self, dtype: str) -> FlaxEncoder:
        name = parse_encoder_name(self.config.encoders[0])
        encoder = open_encoder(name, EncoderOptions(self.devices, dtype))
        if not isinstance(encoder, FlaxEncoder) or not _peer_can_run(encoder):
            raise JaxprobeError(
                f"Cannot time {name.label}. The benchmark takes a trained model that runs in Flax, "
                "with its own tokenizer, no adapter and no language embeddings."
            )
        return encoder

    def peer_model(self, encoder: FlaxEncoder, dtype: str) -> Model:
        return Model(encoder.checkpoint.folder, dtype, encoder.max_tokens, self.peer_device)

    def sentences(self, per_language: int) -> list[Sentence]:
        config = self.config.model_copy(update={"sentences": per_language})
        return load_inputs(config).sample.sentences


def _peer_can_run(encoder: FlaxEncoder) -> bool:
    checkpoint = encoder.checkpoint
    is_plain = checkpoint.seed is None and checkpoint.adapter is None
    return (
        is_plain and checkpoint.tokenizer_folder == checkpoint.folder and not encoder.uses_language
    )
