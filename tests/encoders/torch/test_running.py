"""The GPU's part is played by stand-ins here."""

import sys
import types

import jax
import numpy as np
import pytest
import torch

from jaxprobe import JaxprobeError
from jaxprobe.encoders import loading
from jaxprobe.encoders.base import Readout
from jaxprobe.encoders.torch import running

READOUT = Readout(0, "mean")
SEQUENCES = [[length] * length for length in (2, 9, 3, 9, 8, 2, 2, 30)]


class Echo(running.Network):
    """Its states are its ids. It runs out of memory past `room` tokens."""

    def __init__(self, room=10**6, takes_padding=True):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))
        self.room, self.takes_padding, self.batches = room, takes_padding, []

    def forward(self, sequences, deepest):
        ids = running.padded(sequences, 1000, self.device)
        if ids.numel() > self.room:
            raise torch.OutOfMemoryError
        assert not torch.backends.cudnn.allow_tf32
        self.batches.append([len(sequence) for sequence in sequences])
        return [ids[..., None] * self.weight]


def batches_of(network, options, tokens):
    options = options._replace(tokens_per_device=tokens)
    for indices, vectors, _ in running.encode_by_length(network, SEQUENCES, [READOUT], 0, options):
        assert torch.is_grad_enabled()  # the caller's settings are its own
        np.testing.assert_array_equal(vectors[READOUT][:, 0], [SEQUENCES[i][0] for i in indices])
    return network.batches


def test_batches_hold_similar_lengths_within_the_budget(options):
    assert batches_of(Echo(), options, 27) == [[30], [9, 9, 8], [3, 2, 2, 2]]
    assert batches_of(Echo(takes_padding=False), options, 27) == [[30], [9, 9], [8], [3], [2, 2, 2]]


def test_batches_shrink_when_memory_runs_out(options):
    assert batches_of(Echo(room=30), options, 1000) == [[30], [9, 9, 8], [3, 2, 2, 2]]
    with pytest.raises(JaxprobeError, match="One sentence of 30 tokens"):
        batches_of(Echo(room=29), options, 1000)


@pytest.mark.parametrize(
    ("torch_has_gpu", "platform", "jax_default", "jax_platforms", "expected"),
    [
        (False, "gpu", "gpu", None, "cpu"),
        (True, "gpu", "gpu", None, "cuda:1"),
        (True, "cpu", "gpu", None, "cpu"),
        (True, "cpu", "cpu", None, "cuda"),
        (True, "cpu", "cpu", "cpu", "cpu"),
    ],
)
def test_a_gpu_is_used_unless_the_run_chose_otherwise(
    monkeypatch, torch_has_gpu, platform, jax_default, jax_platforms, expected
):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: torch_has_gpu)
    config = types.SimpleNamespace(values=jax.config.values | {"jax_platforms": jax_platforms})
    stand_in = types.SimpleNamespace(default_backend=lambda: jax_default, config=config)
    monkeypatch.setattr(running, "jax", stand_in)
    device = types.SimpleNamespace(platform=platform, local_hardware_id=1)
    assert str(running.choose_device((device,))) == expected


@pytest.mark.parametrize("fits", [True, False])
def test_the_gpu_is_handed_back_even_after_an_error(monkeypatch, capsys, fits):
    events = []

    def move(device):
        if device.type == "cuda" and not fits:
            raise torch.OutOfMemoryError
        events.append(device.type)

    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: events.append("released"))
    network = types.SimpleNamespace(to=move)
    with pytest.raises(KeyError), running.placed(network, torch.device("cuda")) as device:
        raise KeyError
    assert device.type == ("cuda" if fits else "cpu")
    assert events == [device.type, "cpu", "released"]
    assert ("runs on the CPU" in capsys.readouterr().err) != fits


@pytest.mark.parametrize("name", ["open_laser", "open_elmo", "open_transformers"])
def test_without_pytorch_the_message_says_what_to_install(monkeypatch, options, name):
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.delitem(sys.modules, loading.__name__)
    monkeypatch.delattr(sys.modules[loading.__package__], "loading")
    fresh = __import__(loading.__name__, fromlist=[name])
    source = types.SimpleNamespace(config={}) if name == "open_transformers" else None
    with pytest.raises(JaxprobeError, match=r'(?s)needs PyTorch.*pip install "\.\[torch\]"'):
        getattr(fresh, name)(source, options)
