"""All that is known of earlier formats. A folder is brought up to date in memory as it opens.

Nothing is written until a run extends the folder. Caches and probe files need no migration: their
keys are of content, and what a correction has changed has a new key.
"""

from collections.abc import Callable, Sequence
from typing import Any

import pandas as pd

from jaxprobe.data.sentence import Sentence
from jaxprobe.tasks.typology import paper_features, select_features, select_pairs

Json = dict[str, Any]
Cells = list[str]

# In a setup's `data`: why its rows cannot be joined by new ones.
SUPERSEDED = "superseded"

# What a table of format 1 lacks, and what its lines then hold.
_ADDED_COLUMNS = {"site": "residual", "scores": "", "details": ""}
_CORRECTED_DESIGNS = {
    "sentence": "its splits, intervals and linear probes",
    "treebank": "its words' vectors and its intervals",
    "held_out": "its verdicts",
}
_HELD_OUT_TESTS = {
    "controls": "A feature counts as encoded if ridge probes beat labellings redrawn along the "
    "family tree, allowing for ancestry, script, area and the choice of layer, with Holm's "
    "correction over features, and also beat every control.",
    "conditional": "A feature counts as encoded if ridge probes' held-out scores, on all "
    "languages, correlate with it once ancestry, script and area are taken out of both, by a wild "
    "bootstrap with Westfall and Young's correction over layers and features.",
}


def upgrade_record(record: Json) -> None:
    """From run.json in format 1."""
    setups = [record, *record.get("other_designs", {}).values()]
    configs = [setup["config"] for setup in (*setups, *record.get("earlier", ()))]
    for setup in setups:
        design = setup["config"].get("design", "paired")
        own = [config for config in configs if config.get("design", "paired") == design]
        if corrected := _CORRECTED_DESIGNS.get(design) or _corrected_parts(own, record):
            setup["data"][SUPERSEDED] = corrected
            record["notices"].append(
                f"These results are from jaxprobe 0.1, and {corrected} have since been corrected. "
                "Before you quote them, run the command again into a new folder."
            )
        _name_labels(setup["config"], setup["data"])
        if design == "held_out":
            test = setup["config"].get("held_out", {}).get("test", "controls")
            setup["data"]["test"] = _HELD_OUT_TESTS[test]
    for config in configs:
        config.setdefault("probe", {}).setdefault("standardise", False)
        if _has_penalised_linear_probes(config):
            config["probe"]["solve"] = False
        config.setdefault("matmul_precision", "highest")
        config.get("held_out", {}).pop("test", None)
    for facts in record.get("encoders", {}).values():
        facts.setdefault("prompt", "")
        facts.setdefault("chat", False)


def line_upgrade(header: Sequence[str], columns: Sequence[str]) -> Callable[[Cells], Cells] | None:
    """What gives today's `columns` to a line under an earlier `header`. None if it is not one."""
    if [name for name in columns if name in header or name not in _ADDED_COLUMNS] != list(header):
        return None

    def upgrade(cells: Cells) -> Cells:
        by_column = _ADDED_COLUMNS | dict(zip(header, cells, strict=True))
        return [by_column[name] for name in columns]

    return upgrade


def with_own_apostrophes(sentences: pd.DataFrame) -> pd.DataFrame:
    """The earliest files guard no formulas, so reading takes a text's own `'` off. Its id tells."""
    texts = sentences.text.copy()
    for row, line in sentences[texts.str.match(r"'*\s*[=+\-@]").astype(bool)].iterrows():
        if Sentence(f"'{line.text}", line.language).id == int(line.id):
            texts.at[row] = f"'{line.text}"
    return sentences.assign(text=texts)


def _corrected_parts(configs: Sequence[Json], record: Json) -> str:
    """In a design that is otherwise as it was."""
    for config in configs:
        if _has_penalised_linear_probes(config):
            return "its linear probes"
        if "compare" in config["analyses"]:
            return "its comparisons"
    if any(facts.get("causal") for facts in record.get("encoders", {}).values()):
        return "causal models' pooling and some of their vectors"
    return ""


def _has_penalised_linear_probes(config: Json) -> bool:
    is_penalised = config.get("penalties") or config.get("probe", {}).get("l2")
    return "linear" in config.get("heads", ()) and bool(is_penalised)


def _name_labels(config: Json, data: Json) -> None:
    if not data.keys() & {"labels", "tasks", "features"}:
        # The earliest records name no labels, because they could only have the paper's.
        features = select_features(None, select_pairs(config.get("languages")))[0]
        data["labels"] = {feature.id: feature.labels for feature in features}
    if "feature_names" not in data and "labels" in data and config.get("labels") is None:
        data["feature_names"] = {id_: feature.name for id_, feature in paper_features().items()}
