"""Run by `make.py` with a release's own jaxprobe. It uses nothing but the public interface.

It writes runs/ and cache/, and puts in read/ each command and what that release read back.
"""

import json
from pathlib import Path

import numpy as np
import pandas as pd

import jaxprobe

BERT, UNTRAINED = "tiny=inputs/models/bert", "untrained=random:inputs/models/bert"
BRIEF = {"encoders": [BERT], "layers": [1, 2], "probe": {"max_epochs": 2}, "report": False}
PAIRED = {
    "config": "choenni2022",
    "corpus": "builtin:sample",
    "tasks": ["81A"],
    "sentences": 10,
    "char_ngrams": False,
    "analyses": ["probe"],
    "probe": {"max_epochs": 2, "hidden": [4]},
}
RUNS = {
    "paired": PAIRED
    | {
        "analyses": [
            *("probe", "scalar_mix", "geometry", "self_neutralise", "cross_neutralise"),
            *("partner_swap", "unseen", "shuffled", "leace", "mdl"),
        ],
        "layers": [2],
        "geometry": {"sentences": 30, "dimensions": 3},
    },
    "compared": PAIRED
    | {"encoders": [BERT, UNTRAINED], "analyses": ["compare"], "heads": ["ridge"]},
    "penalised": PAIRED | {"heads": ["linear"], "probe": {"max_epochs": 2, "l2": 0.1}},
    "sentence": {"config": "ravishankar2019", "task_data": "inputs/probing", "char_ngrams": False},
    "held_out": {
        "config": "world",
        "corpus": "inputs/world/corpus",
        "labels": "inputs/world/labels.csv",
        "sentences": 4,
        "held_out": {"draws": 99},
    },
}
ENCODINGS = [
    {"encoder": "inputs/models/bert", "sentences": ["Tea.", "[CLS] Tea."]},
    {"encoder": "inputs/models/digits", "sentences": ["Room  12", "Answer:\n", " Answer:"]},
    {"encoder": "random:inputs/models/digits", "sentences": ["Tea."]},
    {"encoder": "inputs/models/yarn", "sentences": ["Tea.", "q" * 70 + "z" * 30]},
    {"encoder": "random:inputs/models/yarn", "sentences": ["Tea."]},
    {"encoder": "inputs/models/mamba", "sentences": ["Tea."]},
]
if hasattr(jaxprobe, "add_analysis"):  # the release that added words, trees and retrieval
    RUNS["table"] = {
        "config": "custom",
        "task_data": "inputs/=table.csv",
        "analyses": ["probe", "transfer", "erase"],
        "penalties": [0.1, 1],
        "char_ngrams": False,
    }
    RUNS["treebank"] = {
        "config": "syntax",
        "task_data": "inputs/UD_Finnish-Toy",
        "tasks": ["UPOS", "Tree"],
        "analyses": ["probe", "selectivity"],
        "tree": {"hidden": [4], "max_epochs": 2},
    }
    RUNS["parallel"] = {"config": "alignment", "corpus": "inputs/pairs"}


def read_probes(folder):
    """Each probe's key, and its output for vectors that the test can draw again."""
    if not (index := folder / "probes" / "index.csv").exists():
        return
    keys = pd.read_csv(index, dtype=str, na_filter=False).loc[:, :"seed"]
    for key in keys.to_dict("records"):
        key["task"] = key["task"].removeprefix("'")
        shape = (2, 20, 8) if key["layer"] == "mix" else (20, 8)
        probe = jaxprobe.load_probe(folder, **key)
        outputs = probe.predict(np.random.default_rng(0).normal(size=shape).astype(np.float32))
        weights = {name: array.tolist() for name, array in probe.weights.items()}
        yield {"key": key, "shape": shape, "outputs": outputs.tolist(), "weights": weights}


def run():
    Path("read").mkdir()
    for name, settings in RUNS.items():
        command, folder = BRIEF | settings, Path("runs", name)
        jaxprobe.run(out=folder, **command)
        jaxprobe.read_results(folder).to_parquet(f"read/{name}-results.parquet")
        items = jaxprobe.read_predictions(folder).astype({"label": str, "prediction": str})
        items.to_parquet(f"read/{name}-predictions.parquet")
        facts = {"command": command, "probes": list(read_probes(folder))}
        Path(f"read/{name}.json").write_text(json.dumps(facts))


def encode():
    encoded = [
        {"call": call, "vectors": [own.tolist() for own in jaxprobe.encode(**call).values()]}
        for call in ENCODINGS
    ]
    Path("read/encodings.json").write_text(json.dumps(encoded))


if __name__ == "__main__":
    run()
    encode()
