"""Measures the error rates in docs/results.md, on the languages and features of a real run.

python -m tests.analyses.held_out.calibration [--runs=300] [--corpus=sib200] [--labels=grambank]
"""

import argparse
import concurrent.futures
import dataclasses
import multiprocessing
import os

import numpy as np
import threadpoolctl

from jaxprobe.analyses.held_out import conditional
from jaxprobe.analyses.held_out.judging import obstacles, weigh
from jaxprobe.analyses.held_out.ridge import votes
from jaxprobe.analyses.statistics.intervals import balanced_accuracy, resamples
from jaxprobe.runs.configs import load_configs
from jaxprobe.runs.experiments import load_experiments
from jaxprobe.tasks.held_out.features import Level
from tests.analyses.held_out import histories, worlds

# These runs share a draw of the vectors, whose sweep is the dearest step. Each has its own labels.
RUNS_PER_ENCODER = 10
# Planted runs take these features in turn.
TYPICAL_FEATURES = 10


def with_labels(real, labellings):
    """`labellings` gives the languages and their labels, by feature."""
    values = {
        feature: {real.atlas.codes[language]: str(labels[language]) for language in languages}
        for feature, (languages, labels) in labellings.items()
    }
    return dataclasses.replace(real, values=values)


def like(real, task, draw_labels):
    """Labels with a real task's class shares: the first draw that keeps all its languages."""
    units = real.atlas.groups("language")
    first = np.unique(units, return_index=True)[1][units]  # a language's scripts share its label
    for _ in range(20):
        labels = draw_labels(np.bincount(task.labels) / len(task.labels))[first]
        own, groups = labels[task.languages], real.groups[task.languages]
        spreads = [len(set(groups[own == value])) for value in set(own)]
        if len(spreads) > 1 and min(spreads) >= real.settings.min_groups:
            break
    return task.languages, labels


def like_real_features(real, draw_labels):
    return with_labels(real, {task.feature: like(real, task, draw_labels) for task in real.tasks})


def false_alarms(real, world, runs, random, layers=worlds.LAYERS):
    """For each run of a confounded world: any positive verdict; features tested; mean score."""
    outcomes = []
    for encoder in range(runs // RUNS_PER_ENCODER):
        means, draw_labels = world(real.atlas, random)
        levels = [like_real_features(real, draw_labels) for _ in range(RUNS_PER_ENCODER)]
        swept = worlds.sweeps(levels, means, random, noise=(0.03, 0.3)[encoder % 2], layers=layers)
        for level, own in zip(levels, swept, strict=True):
            found = not all(map(obstacles, weigh(level, own)))
            scores = [first_layer(level, own, index)[1] for index in range(len(level.tasks))]
            outcomes.append((found, len(scores), np.mean(scores)))
    return np.array(outcomes)


def typical_features(real):
    """Two-class features from the middle half by the size of the smaller class, evenly spaced."""
    tasks = [task for task in real.tasks if task.classes == 2]
    tasks.sort(key=lambda task: np.bincount(task.labels).min())
    places = np.linspace(0.25, 0.75, TYPICAL_FEATURES) * (len(tasks) - 1)
    return [tasks[round(place)] for place in places]


def planted(real, task, strength, random, background, draw_labels=None, layers=worlds.LAYERS):
    """A level with one feature, and vectors that hold it. By default it has its real labels."""
    labels = np.zeros(len(real.atlas), int)
    labels[task.languages] = task.labels
    while True:
        if draw_labels:
            labels = like(real, task, draw_labels(real.atlas, random)[1])[1]
        level = with_labels(real, {"planted": (task.languages, labels)})
        if level.tasks:
            break
    means = worlds.plant(background(real.atlas, random), labels, strength, random)
    return level, worlds.sweeps([level], means, random, layers=layers)[0]


def first_layer(level, layers, index=0):
    """Which of a task's languages it gets right, and its balanced accuracy."""
    task = level.tasks[index]
    hits = votes(layers[0].maps[index][None], task, level.groups)[0] == task.labels
    return hits, balanced_accuracy(task, hits)


def strength_for(score, real, task, random, background, draw_labels=None):
    """The strength at which one layer has this balanced accuracy on average, from a pilot."""
    strengths, scores = np.linspace(1, 5.5, 40), []
    for strength in strengths:
        level, layers = planted(real, task, strength, random, background, draw_labels, layers=1)
        scores.append(first_layer(level, layers)[1])
    curve = np.polynomial.Polynomial.fit(strengths, scores, 3)(strengths)
    return float(np.interp(score, np.maximum.accumulate(curve), strengths))


def planted_runs(real, task, strength, runs, random, background, draw_labels=None, **options):
    """For each run: found; the score and its interval; the effect, its interval, the detectable.

    The feature is corrected for all the real features, on vectors that hold none of them.
    """
    (layers,) = worlds.sweeps([real], background(real.atlas, random), random, **options)
    others, outcomes = conditional.measure(real, layers), []
    for _ in range(runs):
        level, layers = planted(real, task, strength, random, background, draw_labels, **options)
        evidence = conditional.correct([*conditional.measure(level, layers), *others])[0]
        hits, score = first_layer(level, layers)
        interval = resamples(level, level.tasks[0]).interval(hits)
        outcomes.append((not obstacles(evidence), score, *interval, *evidence.effect))
    return np.array(outcomes)


def coverage(outcomes):
    """How often the intervals of the score and the effect hold what such a run has on average."""
    return [
        np.mean((lows <= values.mean()) & (values.mean() <= highs))
        for values, lows, highs in (outcomes[:, 1:4].T, outcomes[:, 4:7].T)
    ]


def report_alarms(real, world, options, random):
    alarms, features, score = false_alarms(real, world, options.runs, random, options.layers).T
    return (
        f"{world.__name__}: any verdict in {alarms.sum():.0f} of {len(alarms)} runs; "
        f"{features.mean():.0f} features a run, mean score {score.mean():.2f}"
    )


def report_by_genus(real, world, options, random):
    """Grambank's nearest thing to genera, with a fifth of the runs since it has more folds."""
    fewer = argparse.Namespace(**vars(options) | {"runs": max(options.runs // 5, RUNS_PER_ENCODER)})
    level = dataclasses.replace(real, name="subgroup:2")
    return f"subgroups held out, {report_alarms(level, world, fewer, random)}"


def report_planted(real, setting, options, random):
    (score, draw_labels), parts = setting, []
    world, runs = (histories.background, draw_labels), -(-options.runs // TYPICAL_FEATURES)
    for task in typical_features(real):
        strength = score and strength_for(score, real, task, random, *world)
        parts.append(
            planted_runs(real, task, strength, runs, random, *world, layers=options.layers)
        )
    found, mean, _, _, effect, _, _, detectable = (outcomes := np.vstack(parts)).mean(0)
    covered = np.mean([coverage(part) for part in parts], 0)
    return (
        f"planted at {score or 'nothing'}, {draw_labels.__name__ if draw_labels else 'real'} "
        f"labels: found in {found:.1%} of {len(outcomes)} runs; mean score {mean:.3f}, covered in "
        f"{covered[0]:.1%}; mean effect {effect:.2f}, covered in {covered[1]:.1%}; detectable "
        f"{detectable:.2f}"
    )


def _report(number, report, *arguments):
    with threadpoolctl.threadpool_limits(1):
        return report(*arguments, np.random.default_rng([arguments[-1].seed, number]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    defaults = {"corpus": "sib200", "labels": "grambank", "runs": 300, "layers": 2, "draws": 199}
    for name, default in (defaults | {"seed": 2718, "glottolog": ""}).items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    options = parser.parse_args()
    keys = {"corpus": options.corpus, "labels": options.labels, "held_out.draws": options.draws}
    (experiment,) = load_experiments(
        load_configs("world", keys | {"glottolog": options.glottolog or None})
    )
    level = experiment.tasks[0].level
    real = Level(level.atlas, level.name, level.values, level.settings)
    settings = [(0.85, None), (0.85, histories.blend), (0.7, None), (0, histories.blend)]
    work = [(report_alarms, world) for world in histories.CONFOUNDED]
    work += [(report_by_genus, histories.descent)]
    work += [(report_planted, setting) for setting in settings]
    context = multiprocessing.get_context("spawn")  # JAX does not survive a fork
    with concurrent.futures.ProcessPoolExecutor(os.cpu_count(), context) as pool:
        futures = [
            pool.submit(_report, number, report, real, subject, options)
            for number, (report, subject) in enumerate(work)
        ]
        for future in concurrent.futures.as_completed(futures):
            print(future.result(), flush=True)


if __name__ == "__main__":
    main()
