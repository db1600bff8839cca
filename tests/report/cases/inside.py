"""Runs for the figures of sparse probes, language neurons and the logit lens."""

from tests.runs.test_inside import INSIDE, run, words


def case_inside(out, tiny_bert):
    settings = {"analyses": ["sparse", "language_neurons", "lens"], "site": ["neurons"]}
    run(words(), str(tiny_bert), out, **INSIDE | settings, tokens_per_device=256)
