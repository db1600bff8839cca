"""What was run, in words: its encoders, a paragraph for a paper, and credits."""

from collections.abc import Iterable, Iterator
from pathlib import PurePath
from typing import Any

import pandas as pd

from jaxprobe.analyses.registry import ANALYSES
from jaxprobe.config.settings import SAMPLE_CORPUS
from jaxprobe.encoders.names import ALIASES
from jaxprobe.results import scores as arrange
from jaxprobe.results.collection import Collection
from jaxprobe.results.folder import Setup
from jaxprobe.results.views import Table
from jaxprobe.tasks.sources.base import Description, short_name

# Each is given if its key is in the name of a run's corpus, labels or task data.
_DATA_CREDITS = {
    "wals": "Labels: Dryer & Haspelmath (eds.), The World Atlas of Language Structures Online, "
    "wals.info. CC BY 4.0.",
    "grambank": "Labels: Grambank (Skirgård et al. 2023). CC BY 4.0.",
    "tatoeba": "Sentences: the Tatoeba contributors, tatoeba.org. CC BY 2.0 FR.",
    "sib200": "Sentences: SIB-200 (Adelani et al. 2023), from FLORES-200 (NLLB Team 2022). "
    "CC BY-SA 4.0.",
    "udhr": "Sentences: the Universal Declaration of Human Rights, by the United Nations and its "
    "translators, as Eric Muller collected it.",
    "xprobe": "Tasks: X-PROBE (Ravishankar et al. 2019), from Wikipedia.",
    "senteval": "Task format: SentEval (Conneau et al. 2018).",
    SAMPLE_CORPUS: "Sentences: jaxprobe's bundled sample, which is model-written.",
}


def describe(setup: Setup) -> Description:
    return setup.source.describe(setup.config, setup.data)


def encoders(runs: Collection) -> Table:
    lines = [
        {
            "Encoder": name,
            "Source": _source(facts),
            "Runs in": facts["backend"],
            "Arithmetic": facts["arithmetic"],
            "Layers": facts["depth"],
            "Sentences skipped": facts.get("sentences_skipped", 0),
            "Sentences cut": facts.get("sentences_truncated", 0),
        }
        for name, facts in runs.encoders.items()
    ]
    return Table("encoders", "Encoders", pd.DataFrame(lines))


def paragraph(runs: Collection, run: str, setup: Setup) -> str:
    outline, method, *_ = describe(setup)
    names = [name for name, facts in runs.encoders.items() if run in facts["runs"]]
    rows = runs.results[runs.results.encoder.isin(names)]
    rows = rows[rows.suite.isin([headline.suite for headline in setup.source.headlines])]
    methods = [
        analysis.method
        for name, analysis in ANALYSES.items()
        if name in set(rows.analysis) and issubclass(setup.source.task_type, analysis.takes)
    ]
    # Two experiments in a folder may share a suite, but never a headline metric.
    own = rows.metric.isin([headline.metric for headline in setup.source.headlines])
    rows = rows[own] if own.any() else rows[rows.layer != ""]
    sentences = [
        f"We used jaxprobe {setup.versions.get('jaxprobe', '')}.",
        *(
            _encoder(name, runs.encoders[str(name)], own)
            for name, own in rows.groupby("encoder", sort=False)
        ),
        f"We tested {outline[0].lower()}{outline[1:]}.",
        method,
        *_heads(setup, set(rows["head"])),
        *(text(setup.config) if callable(text) else text for text in methods),
    ]
    if (seeds := rows.seed.nunique()) > 1:
        sentences.append(f"Scores are means over up to {seeds} seeds.")
    return " ".join(filter(None, sentences))


def credits(runs: Collection) -> list[str]:
    found = []
    for description in (describe(setup) for _, setup in runs.setups):
        found.append(description.paper)
        for source in description.inputs:
            ending = "/".join(PurePath(source).parts[-2:]).lower().replace("-", "")
            known = [credit for key, credit in _DATA_CREDITS.items() if key in ending]
            found += known or [
                f"Data: {short_name(source)}, supplied for this run. Credit its makers."
            ]
    return list(dict.fromkeys(filter(None, found)))


def _source(facts: dict[str, Any]) -> str:
    source = ALIASES.get(facts["source"], facts["source"])
    return source + (f"@{facts['revision'][:8]}" if facts.get("revision") else "")


def _encoder(name: object, facts: dict[str, Any], rows: pd.DataFrame) -> str:
    layers = arrange.in_layer_order(rows.groupby("layer").size().to_frame()).index.tolist()
    is_all = layers[: facts["depth"] + 1] == list(map(str, range(facts["depth"] + 1)))
    if is_all and facts["depth"] > 1:
        layers[: facts["depth"] + 1] = [f"0 to {facts['depth']}"]
    at_layers = f"at layer{'s' * (rows.layer.nunique() > 1)} {_listed(layers)}"
    if facts["arithmetic"] == "given":
        origin = "a Python function" if facts["source"].startswith("python:") else "a file"
        return f"The vectors of {name}, {at_layers}, came from {origin}, already pooled."
    prompt = f", after the prompt {facts['prompt']!r}" if facts.get("prompt") else ""
    dtype = facts["arithmetic"].partition("-")[0]
    return (
        f"We probed {name} ({_source(facts)}), frozen and in {dtype}, {at_layers}, "
        f"with {_listed(rows.pooling.unique())} pooling over tokens{prompt}."
    )


def _heads(setup: Setup, heads: set[str]) -> Iterator[str]:
    probe = setup.config.probe
    networks = {
        "mlp": f"an MLP with {' and '.join(map(str, probe.hidden))} {probe.activation} units and "
        f"dropout {probe.dropout:g}",
        "linear": "linear",
    }
    if trained := [text for head, text in networks.items() if head in heads]:
        penalty = f", L2 {probe.l2:g}" * (probe.l2 > 0 and not setup.config.penalties)
        yield (
            f"The probe was {', or '.join(trained)}, trained with {probe.optimizer.capitalize()} "
            f"(rate {probe.learning_rate:g}, batches of {probe.batch_size}{penalty}) for up to "
            f"{probe.max_epochs} epochs. It stopped early on validation {probe.stop_on} with "
            f"patience {probe.patience}, and kept its best weights."
        )
    if probe.standardise and heads - {"", "structural"}:
        yield "Each dimension was standardised by the training rows."
    is_joint = setup.source.task_type.has_joint_ridge
    penalties = setup.config.penalties
    if penalties and heads - {"", "structural", *["ridge"] * is_joint}:
        choices = _listed(f"{penalty:g}" for penalty in penalties)
        yield f"The penalty was chosen on validation data among {choices}."
    if "ridge" in heads and (is_joint or not penalties):
        yield f"The ridge penalty was {setup.config.ridge_penalty:g} times the mean variance."


def _listed(items: Iterable[str]) -> str:
    *first, last = list(items) or [""]
    return f"{', '.join(first)} and {last}" if first else last
