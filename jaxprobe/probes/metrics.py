"""Scores, as fractions."""

import numpy as np
from jaxtyping import Int


def accuracy(labels: Int[np.ndarray, "item"], predictions: Int[np.ndarray, "item"]) -> float:
    return float(np.mean(labels == predictions))


def macro_f1(labels: Int[np.ndarray, "item"], predictions: Int[np.ndarray, "item"]) -> float:
    """Mean F1 over the classes that occur in the labels or in the predictions."""
    import sklearn.metrics  # too slow to import for a dry run

    return float(sklearn.metrics.f1_score(labels, predictions, average="macro", zero_division=0))
