"""What was run, in words: its encoders, a paragraph for a paper, and credits."""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import PurePath
from typing import Any

import pandas as pd

from jaxprobe.analyses.registry import ANALYSES
from jaxprobe.config.probes import ProbeSettings
from jaxprobe.config.settings import SAMPLE_CORPUS
from jaxprobe.encoders.names import ALIASES
from jaxprobe.results import scores as arrange
from jaxprobe.results.collection import Collection
from jaxprobe.results.folder import Setup
from jaxprobe.results.views import Table
from jaxprobe.tasks.sources.base import Description, short_name

# Each is given if its pattern is in the name of a run's corpus, labels or task data.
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
    "(?<!multi)blimp": "Pairs: BLiMP (Warstadt et al. 2020). CC BY 4.0.",
    "multiblimp": "Pairs: MultiBLiMP 1.0 (Jumelet et al. 2025).",
    "clams": "Pairs: CLAMS (Mueller et al. 2020). Apache 2.0.",
    "senteval": "Task format: SentEval (Conneau et al. 2018).",
    SAMPLE_CORPUS: "Sentences: jaxprobe's bundled sample, which is model-written.",
}
_POOLINGS = {
    "mean": "the mean of its {}",
    "max": "the maximum over its {} in each dimension",
    "first": "the first of its {}",
    "last": "the last of its {}",
    "weighted": "a mean of its {}, weighted by their position",
    "model": "the one that the model itself pools from its {}",
}
_MIXED_LAYERS = {"mean": "the mean of its layers", "mix": "a learned mix of its layers"}
_OPTIMISERS = {"adam": "Adam", "rmsprop": "RMSprop", "sgd": "SGD"}


def describe(setup: Setup) -> Description:
    return setup.source.describe(setup.config, setup.data)


def encoders(runs: Collection) -> Table:
    lines = [
        {
            "Encoder": name,
            "Source": runs.without_folders(_source(facts)),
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
    found = set(rows.analysis.unique())
    methods = [
        analysis.method
        for name, analysis in ANALYSES.items()
        if name in found and issubclass(setup.source.task_type, analysis.takes)
    ]
    # Two experiments in a folder may share a suite, but never a headline metric.
    own = rows.metric.isin([headline.metric for headline in setup.source.headlines])
    rows = rows[own] if own.any() else rows[rows.layer != ""]
    sentences = [
        f"We used jaxprobe {setup.versions.get('jaxprobe', '')}.",
        *(
            sentence
            for name, own in rows.groupby("encoder", sort=False)
            for sentence in _encoder(runs, str(name), own)
        ),
        f"We tested {outline[0].lower()}{outline[1:]}.",
        method,
        *_heads(setup, set(rows["head"].unique()), set(rows.layer.unique())),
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
            known = [credit for key, credit in _DATA_CREDITS.items() if re.search(key, ending)]
            found += known or [
                f"Data: {short_name(source)}, supplied for this run. Credit its makers."
            ]
    return list(dict.fromkeys(filter(None, found)))


def _source(facts: dict[str, Any]) -> str:
    source = ALIASES.get(facts["source"], facts["source"])
    return source + (f"@{facts['revision'][:8]}" if facts.get("revision") else "")


def _encoder(runs: Collection, name: str, rows: pd.DataFrame) -> Iterator[str]:
    facts = runs.encoders[name]
    at_layers = _at_layers(set(rows.layer.unique()), facts["depth"])
    if facts["arithmetic"] == "given":
        origin = "a Python function" if facts["source"].startswith("python:") else "a file"
        yield f"The vectors of {name}{at_layers} came from {origin}, already pooled."
        return
    source = runs.without_folders(_source(facts))
    subject = name if name == source else f"{name} ({source})"
    if (sites := list(rows.site.unique())) != ["residual"]:
        subject = f"the {_listed(arrange.SITES[site] for site in sites)} of {subject}"
    weights = "had random weights" if runs.is_untrained(name) else "was frozen"
    dtype = facts["arithmetic"].partition("-")[0]
    yield f"We read {subject}{at_layers}. The model {weights}, and ran in {dtype}."
    if facts.get("prompt"):
        yield f"Each text followed the prompt {facts['prompt']!r}."
    if facts.get("chat"):
        yield "Texts went through the model's chat template."
    for suite, own in rows[rows.pooling != ""].groupby("suite", sort=False):
        unit, tokens = ("word", "pieces") if suite == "word" else ("sentence", "tokens")
        ways = (_POOLINGS[way.split()[0]].format(tokens) for way in own.pooling.unique())
        context = "only the text up to it" if facts.get("causal") else "the whole sentence"
        yield f"A {unit}'s vector was {', or '.join(ways)}, where each token saw {context}."


def _at_layers(layers: set[str], depth: int) -> str:
    numbers = sorted(int(layer) for layer in layers if layer.isdecimal())
    named = [f"0 to {depth}"] if depth > 1 and len(numbers) > depth else map(str, numbers)
    places = [f"{'layers' if len(numbers) > 1 else 'layer'} {_listed(named)}"] if numbers else []
    places += [words for layer, words in _MIXED_LAYERS.items() if layer in layers]
    return f" at {_listed(places)}" if places else ""


def _heads(setup: Setup, heads: set[str], layers: set[str]) -> Iterator[str]:
    config, probe = setup.config, setup.config.probe
    penalties = config.penalties
    if "mlp" in heads:
        units = f"{' and '.join(map(str, probe.hidden))} {probe.activation} units"
        yield f"The MLP probe had {units}, and was {_training(probe, penalties)}"
    if "linear" in heads and getattr(probe, "solve", False) and (penalties or probe.l2):
        loss = "least-squares" if config.objective == "numbers" else "logistic"
        fixed = "" if penalties else f" of {probe.l2:g}"
        yield f"The linear probe was a {loss} regression with an L2 penalty{fixed}, solved exactly."
        if "mix" in layers:
            yield f"On a mix of layers, it was instead {_training(probe, penalties)}"
    elif "linear" in heads:
        yield f"The linear probe was {_training(probe, penalties)}"
    if "ridge" in heads:
        yield "The ridge probe was a ridge regression, solved in closed form."
        if not penalties:
            yield f"Its penalty was {config.ridge_penalty:g} times the mean variance."
    if heads - {"", "structural"}:
        if len(penalties) > 1:
            choices = _listed(f"{penalty:g}" for penalty in penalties)
            yield f"The L2 penalty was chosen on validation data among {choices}."
        elif penalties:
            yield f"The L2 penalty was {penalties[0]:g}."
        if probe.standardise:
            yield "Each dimension was standardised by the training rows."
    if "structural" in heads:
        yield f"The structural probe was {_training(config.tree, ())}"


def _training(probe: ProbeSettings, penalties: Sequence[float]) -> str:
    details = [f"rate {probe.learning_rate:g}", f"batches of {probe.batch_size}"]
    if probe.dropout:
        details.append(f"dropout {probe.dropout:g}")
    if probe.l2 and not penalties:
        details.append(f"L2 penalty {probe.l2:g}")
    return (
        f"trained with {_OPTIMISERS[probe.optimizer]} ({', '.join(details)}) for up to "
        f"{arrange.counted(probe.max_epochs, 'epoch')}. It stopped early on validation "
        f"{probe.stop_on} with patience {probe.patience}, and kept its best weights."
    )


def _listed(items: Iterable[str]) -> str:
    *first, last = list(items) or [""]
    return f"{', '.join(first)} and {last}" if first else last
