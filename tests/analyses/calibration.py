"""Measures how often each kind of interval covers the truth, for the table in docs/statistics.md.

python -m tests.analyses.calibration [--runs=1000] [--treebanks FILE.conllu ...]

A world draws one test set, and gives its scores with their intervals. The truth is the score on a
very large test set; for a cross-validated table, it is the mean score over tables of that size.
"""

import argparse
import collections
import functools
from pathlib import Path

import numpy as np
import threadpoolctl

from jaxprobe.analyses.statistics import intervals
from jaxprobe.analyses.statistics.units import Units
from jaxprobe.data.treebanks.conllu import read_conllu
from jaxprobe.probes.metrics import macro_f1, r2

FOLDS, WIDTH = 10, 24
LARGE = 100_000


def sentences(random, count):
    """Each item's unit, and how much the difficulty of units varies."""
    return np.arange(count), 0


def words(random, count):
    return np.repeat(np.arange(count), 1 + random.negative_binomial(2, 0.13, count)), 0.35


def edges(random, count):
    return np.repeat(np.arange(count), 1 + random.negative_binomial(2, 0.15, count)), 0.5


def groups(random, count):
    return np.repeat(np.arange(count), 1 + random.negative_binomial(2, 0.2, count)), 1


def languages(random, count):
    """Nearly all of a language's sentences are right, or nearly all are wrong."""
    return np.repeat(np.arange(count), 20), 4


def noise(random, names, spread):
    """Standard normal, with a part that a unit's items share."""
    shared = spread * random.normal(size=names[-1] + 1)[names]
    return (shared + random.normal(size=len(names))) / np.hypot(spread, 1)


def accuracy(layout, ease, random, count):
    names, spread = layout(random, count)
    hits = noise(random, names, spread) < ease
    if layout is languages:
        return hits.mean(), intervals.share_interval(hits.mean(), count)
    return hits.mean(), intervals.accuracy_interval(hits, Units(names))


def f1(layout, classes, random, count):
    """The second class is about a third as common as the first, and the last is rare."""
    names, spread = layout(random, count)
    shares = np.arange(1, classes + 1) ** -1.5
    labels, guesses = random.choice(classes, (2, len(names)), p=shares / shares.sum())
    if layout is languages:
        labels = names % classes
    predictions = np.where(noise(random, names, spread) < 0.7, labels, guesses)
    score = macro_f1(labels, predictions)
    if layout is languages:
        worth = intervals.effective_size(Units(names).sums(1 / np.bincount(labels)[labels]))
        return score, intervals.share_interval(score, worth)
    return score, intervals.macro_f1_interval(labels, predictions, Units(names), classes)


def measured(metric, labels, outputs, units):
    if metric == "r2":
        return r2(labels, outputs), intervals.r2_interval(labels, outputs, units)
    if metric == "spearman":
        return intervals.spearman_with_interval(labels, outputs, units)
    if metric == "auroc":
        return intervals.auroc_with_interval(labels > 0, outputs, units)
    if metric == "margin":
        return outputs.mean(), intervals.mean_interval(outputs, units)
    labels, predictions = (labels > 0).astype(int), (outputs > 0).astype(int)
    if metric == "f1":
        return macro_f1(labels, predictions), intervals.macro_f1_interval(
            labels, predictions, units, 2
        )
    hits = labels == predictions
    return hits.mean(), intervals.accuracy_interval(hits, units)


def numbers(layout, metric, random, count):
    names, spread = layout(random, count)
    outputs = noise(random, names, spread)
    return measured(metric, outputs + noise(random, names, spread), outputs, Units(names))


def contrast(differences, units):
    p_value = intervals.sign_flip_test(units.sums(differences), units.inflation)
    return differences.mean(), intervals.difference_interval(differences, units), p_value


def difference(layout, lead, random, count):
    """Two probes find the same items hard, and each has units that suit it."""
    names, spread = layout(random, count)
    shared = noise(random, names, spread)
    ours, theirs = (shared + noise(random, names, spread) < 1.2 + gain for gain in (lead, 0))
    return contrast(ours.astype(float) - theirs, Units(names))


def cross_validated(random, labels, signal, are_classes):
    """Ridge on the folds that jaxprobe makes: one tests, the next validates, and the rest train."""
    count = len(labels)
    vectors = np.c_[random.normal(size=(count, WIDTH)), np.ones(count)]
    vectors[:, 0] += signal * labels
    folds = np.arange(count) % FOLDS
    if are_classes:
        folds[np.argsort(labels, kind="stable")] = folds.copy()
    parts = [(vectors[folds == fold], labels[folds == fold]) for fold in range(FOLDS)]
    grams = np.array([own.T @ own for own, _ in parts])
    moments = np.array([own.T @ targets for own, targets in parts])
    grams, moments = (sums.sum(0) - sums - np.roll(sums, -1, 0) for sums in (grams, moments))
    penalty = 0.3 * 0.8 * count * np.diag([1] * WIDTH + [0])
    weights = np.linalg.solve(grams + penalty, moments[..., None])[..., 0]
    return np.vecdot(vectors, weights[folds])


def folds(metric, signal, random, count):
    are_classes = metric not in ("r2", "spearman")
    labels = np.arange(count) % 2 * 2.0 - 1 if are_classes else random.normal(size=count)
    outputs = cross_validated(random, labels, signal, are_classes)
    return measured(metric, labels, outputs, Units(np.arange(count), is_cross_validated=True))


def fold_difference(signal, random, count):
    labels = np.arange(count) % 2 * 2.0 - 1
    ours, theirs = (cross_validated(random, labels, signal, True) * labels > 0 for _ in range(2))
    return contrast(ours.astype(float) - theirs, Units(np.arange(count), is_cross_validated=True))


# Each has its arguments, and a small and a usual number of units.
WORLDS = {
    "Accuracy, sentences": (accuracy, sentences, 0.8, 40, 1000),
    "Accuracy, words": (accuracy, words, 1.35, 40, 1000),
    "UUAS, trees": (accuracy, edges, 0.3, 40, 1000),
    "Accuracy, groups": (accuracy, groups, 0.8, 30, 200),
    "Accuracy, folds of noise": (folds, "accuracy", 0, 100, 1000),
    "Accuracy, folds with signal": (folds, "accuracy", 0.7, 100, 1000),
    "Macro-F1, sentences": (f1, sentences, 4, 60, 1000),
    "Macro-F1, words": (f1, words, 15, 40, 1000),
    "Macro-F1, folds of noise": (folds, "f1", 0, 100, 1000),
    "AUROC, sentences": (numbers, sentences, "auroc", 40, 1000),
    "AUROC, groups": (numbers, groups, "auroc", 30, 200),
    "AUROC, folds of noise": (folds, "auroc", 0, 100, 1000),
    "AUROC, folds with signal": (folds, "auroc", 0.7, 100, 1000),
    "R², sentences": (numbers, sentences, "r2", 40, 1000),
    "R², groups": (numbers, groups, "r2", 30, 200),
    "R², folds of noise": (folds, "r2", 0, 100, 1000),
    "R², folds with signal": (folds, "r2", 0.7, 100, 1000),
    "Spearman, sentences": (numbers, sentences, "spearman", 40, 1000),
    "Spearman, groups": (numbers, groups, "spearman", 30, 200),
    "Spearman, folds of noise": (folds, "spearman", 0, 100, 1000),
    "A mean, groups": (numbers, groups, "margin", 30, 200),
    "A lead, words": (difference, words, 0.5, 40, 1000),
    "No difference, sentences": (difference, sentences, 0, 40, 1000),
    "No difference, words": (difference, words, 0, 40, 1000),
    "No difference, groups": (difference, groups, 0, 30, 200),
    "No difference, folds of noise": (fold_difference, 0, 100, 1000),
    "No difference, folds with signal": (fold_difference, 0.7, 100, 1000),
    "Too few: accuracy, groups": (accuracy, groups, 0.8, 5, 12),
    "Too few: R², groups": (numbers, groups, "r2", 5, 12),
    "Too few: no difference, groups": (difference, groups, 0, 5, 12),
    "Too few: accuracy, paired languages": (accuracy, languages, 0.8, 4, 7),
    "Too few: macro-F1, paired languages": (f1, languages, 2, 4, 7),
}


@functools.cache
def truth(name):
    world, *arguments, _, _ = WORLDS[name]
    return world(*arguments, np.random.default_rng(1), LARGE)[0]


def measure(name, size, runs):
    """The share of intervals that cover the truth; their mean width, over the width that the
    scores' own spread calls for; and, where there is no difference, the share with p <= 0.05."""
    world, *arguments, _, _ = WORLDS[name]
    random = np.random.default_rng(0)
    values, bounds, *tests = zip(
        *(world(*arguments, random, size) for _ in range(runs)), strict=True
    )
    is_null = "no difference" in name.lower()
    true = 0 if is_null else np.mean(values) if world is folds else truth(name)
    rejected = np.mean(np.array(tests) <= 0.05) if is_null else None
    return *judged(true, values, *np.transpose(bounds)), rejected


def judged(true, values, low, high):
    width = np.median(high - low) / np.ptp(np.quantile(values, [0.025, 0.975]))
    return np.mean((low <= true) & (true <= high)), width


def on_treebank(path, size, runs):
    """Coverage and width, as in `measure`, on test sets that resample a treebank's sentences.

    A word gets the tag that it has most often in 400 other sentences, and its neighbours as edges.
    """
    random, trees = np.random.default_rng(0), list(read_conllu(path, collections.Counter()))
    trees = [trees[index] for index in random.permutation(len(trees))]
    train, test = (
        [w for tree in part for w in zip(tree.forms, tree.upos, strict=True)]
        for part in (trees[:400], trees[400:])
    )
    usual = {form: tag for (form, tag), _ in reversed(collections.Counter(train).most_common())}
    tags, numbers = np.unique([(tag, usual.get(form, "NOUN")) for form, tag in test], False, True)
    labels, guesses = numbers.reshape(-1, 2).T
    is_chained = np.concatenate([abs(t.heads - np.arange(len(t.heads))) == 1 for t in trees[400:]])
    lengths = np.array([len(tree.forms) for tree in trees[400:]])
    members = np.split(np.arange(len(test)), lengths.cumsum()[:-1])

    def scores(sentences):
        rows = np.concatenate([members[index] for index in sentences])
        units = Units(np.repeat(np.arange(len(sentences)), lengths[sentences]))
        pair = labels[rows], guesses[rows]
        for hits in (np.equal(*pair), is_chained[rows]):
            yield hits.mean(), *intervals.accuracy_interval(hits, units)
        yield macro_f1(*pair), *intervals.macro_f1_interval(*pair, units, len(tags))

    truths = [own[0] for own in scores(np.arange(len(members)))]
    found = np.array([list(scores(random.integers(len(members), size=size))) for _ in range(runs)])
    return [judged(true, *own) for true, own in zip(truths, found.transpose(1, 2, 0), strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1000)
    parser.add_argument("--only", default="", help="a part of the worlds' names")
    parser.add_argument("--treebanks", type=Path, nargs="*", default=[])
    options = parser.parse_args()
    print("| Score and items | Units | Coverage, % | Width | p ≤ 0.05, % |\n|---|--:|--:|--:|--:|")
    for name in (name for name in WORLDS if options.only in name):
        sizes = WORLDS[name][-2:]
        covered, widths, rejected = zip(
            *(measure(name, n, options.runs) for n in sizes), strict=True
        )
        cells = [
            [f"{size:,}" for size in sizes],
            [f"{100 * share:.1f}" for share in covered],
            [f"{width:.2f}" for width in widths],
            [f"{100 * share:.1f}" for share in rejected if share is not None],
        ]
        print(f"| {name} | {' | '.join(map(' / '.join, cells))} |", flush=True)
    for path in options.treebanks:
        found = np.array([on_treebank(path, size, options.runs) for size in (150, 1000)])
        for score, (small, usual) in zip(
            ("Accuracy", "Edges", "Macro-F1"), found.swapaxes(0, 1), strict=True
        ):
            cells = f"{100 * small[0]:.1f} / {100 * usual[0]:.1f} | {small[1]:.2f} / {usual[1]:.2f}"
            print(f"| {score}, {path.name} | 150 / 1,000 | {cells} | |", flush=True)


if __name__ == "__main__":
    with threadpoolctl.threadpool_limits(1):
        main()
