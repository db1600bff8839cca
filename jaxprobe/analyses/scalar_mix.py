"""`scalar_mix`: one probe on λ·Σ softmax(a)ₗ·hₗ over layers 1 to L, learning λ and a with it."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy

from jaxprobe.analyses.rows import Row
from jaxprobe.analyses.scoring import score_probe
from jaxprobe.analyses.study import Probe, Study
from jaxprobe.probes.heads import mix_shares
from jaxprobe.probes.job import Outcome


def mixed_layers(depth: int) -> range:
    return range(1, depth + 1)


def plan(study: Study[Any]) -> Iterator[Probe[Any]]:
    inputs = {"mix": mixed_layers(study.depth)}
    for splits in study.splits:
        yield from study.probes("scalar_mix", splits, _score, inputs, trained_heads_only=True)


def _score(probe: Probe[Any], outcome: Outcome) -> Iterator[Row]:
    yield from score_probe(probe, outcome)
    shares = mix_shares(outcome.probe.weights)
    for layer, share in zip(mixed_layers(len(shares)), shares, strict=True):
        yield probe.key.under(layer)._replace(metric="mix_weight", value=float(share))
    divergence = scipy.stats.entropy(shares, np.full_like(shares, 1 / len(shares)))
    yield probe.key._replace(metric="kl_from_uniform", value=float(divergence))
