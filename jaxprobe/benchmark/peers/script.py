"""The script that a command replaces: it reads the files, encodes with transformers, and fits.

It is told which items are in which split, so that its scores can be checked against ours.
"""

import lzma
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch

from jaxprobe.benchmark.peers import probes
from jaxprobe.benchmark.peers.encoders import Model, Transformers
from jaxprobe.data.sentence import Sentence

# In place of a layer's number.
NGRAMS = -1

# For each fold, its task under each penalty.
Folds = Sequence[Sequence[probes.Task]]


class Script(NamedTuple):
    source: Path
    items: Sequence[Sentence]
    model: Model
    # A batch size and a thread count.
    encoding: tuple[int, int]
    trials: Sequence[Folds]
    threads: int


def run(script: Script) -> list[probes.Trained]:
    """Each trial's predictions, over all its folds."""
    if not sum(1 for _ in _records(script.source)):
        raise ValueError(f"{script.source} has nothing to read.")
    items, encoder = script.items, Transformers(script.model)
    texts = [item.text for item in items]
    if items[0].span:
        vectors = encoder.encode_words(items, *script.encoding)
    else:
        vectors = encoder.encode(texts, *script.encoding)
    if not script.trials[0][0][0].settings.l2:
        tasks = [task for ((task,),) in script.trials]
        return probes.plain_loop(
            tasks, torch.from_numpy(vectors).to(script.model.device), script.threads
        )
    matrices = dict(enumerate(vectors)) | {NGRAMS: _ngrams(texts)}
    return [
        probes.Trained(np.concatenate([_best_logistic(fold, matrices) for fold in folds]), 0)
        for folds in script.trials
    ]


def _records(source: Path) -> Iterator[Sequence[str]]:
    """The fields of each row of a table, or of each line of a corpus or a treebank."""
    if {".csv", ".tsv"} & set(source.suffixes):
        separator = "," if ".csv" in source.suffixes else "\t"
        yield from pd.read_csv(source, sep=separator).itertuples(index=False)
        return
    for path in [source] if source.is_file() else sorted(source.rglob("*.*")):
        opener = lzma.open if path.suffix == ".xz" else open
        with opener(path, "rt", encoding="utf-8") as lines:
            yield from (line.rstrip("\n").split("\t") for line in lines)


def _ngrams(texts: Sequence[str]) -> np.ndarray:
    from sklearn.feature_extraction.text import HashingVectorizer

    hasher = HashingVectorizer(
        analyzer="char", ngram_range=(1, 4), lowercase=False, n_features=2048, norm=None
    )
    sums = hasher.transform(f" {text} " for text in texts).toarray().astype(np.float32)
    return np.sign(sums) * np.log1p(np.abs(sums))


def _best_logistic(tasks: Sequence[probes.Task], matrices: dict[int, np.ndarray]) -> np.ndarray:
    """scikit-learn with its own defaults, and the penalty that does best on validation."""
    from sklearn.linear_model import LogisticRegression
    from sklearn.metrics import log_loss
    from sklearn.preprocessing import StandardScaler

    matrix, train, validation, test, *_ = tasks[0]
    scaler = StandardScaler().fit(matrices[matrix][train.rows])
    train_x, validation_x, test_x = (
        scaler.transform(matrices[matrix][split.rows]) for split in (train, validation, test)
    )
    fits = [
        LogisticRegression(C=1 / (task.settings.l2 * len(train))).fit(train_x, train.labels)
        for task in tasks
    ]
    best = min(
        fits,
        key=lambda fit: log_loss(
            validation.labels, fit.predict_proba(validation_x), labels=fit.classes_
        ),
    )
    return best.predict(test_x)
