"""Measures the verdicts' error rates, on an encoder's real vectors of the languages that it saw.

python -m tests.analyses.held_out.calibration [--labels=grambank] [--encoder=mbert] [--runs=100]

Ridge depends on the vectors only through each fold's kernels, so the worlds are added to those.
"""

import argparse
import dataclasses
import functools
import math

import numpy as np
import threadpoolctl

import jaxprobe
from jaxprobe.analyses.held_out import breakdowns, ridge
from jaxprobe.analyses.held_out.conditional import Measurements, draw_signs, measure, weigh
from jaxprobe.analyses.held_out.confounds import Contrasts, find_confounds
from jaxprobe.analyses.held_out.tasks.atlas import Atlas
from jaxprobe.analyses.held_out.tasks.source import load, named_features
from jaxprobe.data.labels.features import Labels
from jaxprobe.data.languages import varieties_of
from jaxprobe.encoders.names import parse_encoder_name
from jaxprobe.runs.configs import load_config
from jaxprobe.system.devices import precisely
from tests.analyses.held_out import histories, worlds

# These runs share a draw of a world, such as its borders. Each has its own labels.
RUNS_PER_WORLD = 10
_TRIES_PER_LABELLING = 8
# In deviations. Even a feature that is tested alone needs about 1.6.
_TOO_LITTLE_EVIDENCE = 1.3


def changed(folds, change):
    return [
        fold._replace(kernels=ridge.Kernels(*(change(np.asarray(own)) for own in fold.kernels)))
        for fold in folds
    ]


def with_dimensions(folds, values, strength):
    """The languages' means gain these dimensions, at `strength` times the others' variance."""
    centred = values - values.mean(0)
    gram = centred @ centred.T
    variance = np.mean([np.trace(np.asarray(fold.kernels.train)[0]) for fold in folds])
    return changed(folds, lambda kernel: kernel + strength * variance * gram / gram.trace())


def fitted(level, folds, tasks):
    """The tasks' maps, and the confounds."""
    layer = swept(level, folds, tasks)
    return layer.maps, find_confounds(
        level.atlas, layer.similarity, np.ones(len(level.atlas), bool)
    )


def swept(level, folds, tasks):
    with precisely():
        return ridge.sweep(folds, tasks, np.ones(len(level.atlas), bool))


@functools.cache
def recorded_confounds(level):
    return fitted(level, [], [])[1]


def signs_for(level):
    return draw_signs(level.settings.draws, len(level.atlas))


def like(level, task, draw_labels, count):
    """Up to `count` labellings with a task's languages and class shares, that could be tested."""
    units = level.atlas.groups("language")
    first = np.unique(units, return_index=True)[1][units]  # a language's scripts share its label
    shares = np.bincount(task.labels) / len(task.labels)
    labels = draw_labels(shares, _TRIES_PER_LABELLING * count)[:, first[task.languages]]
    in_group = np.eye(level.groups.max() + 1)[level.groups[task.languages]]
    spreads = ((labels[:, None] == np.arange(task.classes)[:, None]) @ in_group > 0).sum(2)
    is_thin = (spreads > 0) & (spreads < level.settings.min_groups)
    return labels[~is_thin.any(1) & (np.count_nonzero(spreads, axis=1) > 1)][:count]


def false_alarms(level, fit, draw_labels, named=()):
    """For each run: any verdict among all features; any among those named; features tested."""
    (maps, confounds), signs = fit, signs_for(level)
    found = {}
    for task, map_ in zip(level.tasks, maps, strict=True):
        if len(labellings := like(level, task, draw_labels, RUNS_PER_WORLD)):
            found[task.feature] = measured_quickly(map_, task, confounds, signs, labellings)
    outcomes = []
    for run in range(RUNS_PER_WORLD):
        own = {
            name: all_runs.of([run]) for name, all_runs in found.items() if run < len(all_runs.z)
        }
        sets = (own.values(), [own[name] for name in named if name in own])
        outcomes.append([*(any_verdict(parts) for parts in sets), len(own)])
    return np.array(outcomes)


def measured_quickly(map_, task, confounds, signs, labellings):
    """Areas only weaken evidence, so they are spared for labellings that have too little anyway."""
    found = measure(map_, task, confounds._replace(areas=confounds.areas[:0]), signs, labellings)
    strong = found.z - np.maximum(found.centre, 0) > _TOO_LITTLE_EVIDENCE * found.spread
    if strong.any():
        for field, own in zip(
            found, measure(map_, task, confounds, signs, labellings[strong]), strict=True
        ):
            field[strong] = own
    return found


def any_verdict(parts):
    return bool(parts) and not all(own.obstacles for own in weigh([Measurements.joined(parts)]))


def unrelated(level, folds, random):
    """The same vectors with each pattern of the confounds flipped at random.

    They follow ancestry, script and area as closely as before, but no longer the real labels.
    """
    centring, own = np.eye(len(level.atlas)) - 1 / len(level.atlas), recorded_confounds(level)
    covariance = own.recorded + 1e4 * (own.scripts.T @ own.scripts)
    patterns = np.linalg.eigh(centring @ covariance @ centring)[1]
    flip = patterns * random.choice([-1, 1], len(patterns)) @ patterns.T
    return changed(folds, lambda kernel: flip @ kernel @ flip.T)


def with_feature(level, background, task, strength):
    values = np.tile(np.bincount(task.labels) / len(task.labels), (len(level.atlas), 1))
    values[task.languages] = np.eye(task.classes)[task.labels]
    return with_dimensions(background, values, strength)


def planted(level, background, task, strength):
    """The measurement of a feature that is added to the vectors."""
    return measured(level, with_feature(level, background, task, strength), [task])[task]


def planted_effect(level, background, task, strength):
    """Each held-out score is what the probe reads from the added dimensions, plus noise from the
    rest. The planted effect is the correlation with noise that does not lean either way."""
    folds = with_feature(level, background, task, strength)
    without_signal = [
        fold._replace(kernels=fold.kernels._replace(test=plain.kernels.test))
        for fold, plain in zip(folds, background, strict=True)
    ]
    (map_,), (noise_map,) = (swept(level, own, [task]).maps for own in (folds, without_signal))
    confounds = recorded_confounds(level).among(task.languages)
    contrasts = Contrasts(confounds.units, confounds.recorded, confounds.scripts)
    labels = contrasts.of_labels(task.labels[None], task.classes)
    signal, noise = (labels @ contrasts.to_scores(own) for own in (map_ - noise_map, noise_map))
    labels, signal, noise = ((own * contrasts.weights).ravel() for own in (labels, signal, noise))
    return signal @ labels / np.sqrt((labels @ labels) * (signal @ signal + noise @ noise))


def strength_for(effect, level, backgrounds, task):
    """The strength that plants this effect on average."""
    low, high = np.log([1e-3, 30])
    for _ in range(7):
        middle = (low + high) / 2
        found = np.mean([planted_effect(level, own, task, np.exp(middle)) for own in backgrounds])
        low, high = (middle, high) if found < effect else (low, middle)
    return np.exp((low + high) / 2)


def planted_runs(level, backgrounds, tasks, effect):
    """For each run: found among `tasks`; among all; covered; planted; the estimate; its low end.

    The planted effect is the mean over the backgrounds, so it owes nothing to one run's noise.
    """
    others = measured(level, backgrounds[0], list(dict.fromkeys([*tasks, *level.tasks])))
    outcomes = []
    for task in tasks:
        strength = effect and strength_for(effect, level, backgrounds[:3], task)
        value = np.mean([planted_effect(level, own, task, strength) for own in backgrounds])
        for found in (planted(level, own, task, strength) for own in backgrounds):
            among_named, among_all = (
                judged(found, [others[other] for other in set_ if other is not task])
                for set_ in (tasks, level.tasks)
            )
            low, high = among_all.interval
            verdicts = not among_named.obstacles, not among_all.obstacles
            outcomes.append([*verdicts, low <= value <= high, value, among_all.effect, low])
    return np.array(outcomes)


def measured(level, folds, tasks):
    (maps, confounds), signs = fitted(level, folds, tasks), signs_for(level)
    pairs = zip(tasks, maps, strict=True)
    return {task: measure(map_, task, confounds, signs) for task, map_ in pairs}


def judged(found, others):
    return weigh([Measurements.joined([found, *others])])[0]


def unable_to_pass(level, background):
    """The features that get no verdict among all the others, at any of four strong signals.

    A star marks those whose labels scripts and areas explain.
    """
    others = list(measured(level, background, level.tasks).values())
    for task in level.tasks:
        for strength in (0.3, 0.1, 1, 30):
            if not (found := judged(planted(level, background, task, strength), others)).obstacles:
                break
        else:
            yield task.feature + "*" * math.isnan(found.retained)


def seen_vectors(options):
    """The level on the encoder's own languages, and the folds of its middle layer."""
    keys = {key: getattr(options, key) for key in ("corpus", "labels", "glottolog", "cache_dir")}
    config = load_config("world", keys | {"held_out.draws": options.draws})
    task = load(config).tasks[0]
    listed = breakdowns.pretrained_on(config, parse_encoder_name(options.encoder))
    seen = {own for code in listed for own in varieties_of(code, task.level.atlas.codes)}
    atlas = Atlas([language for language in task.level.atlas.languages if language.code in seen])
    level, halves = dataclasses.replace(task.level, atlas=atlas), task.halves.only(seen)
    texts = [sentence.text for sentence in halves.sentences]
    encoded = jaxprobe.encode(
        options.encoder, texts, layers=options.layer, cache_dir=config.cache_dir
    )
    rows, everyone = halves.rows_by_half(atlas.codes), np.ones(len(atlas), bool)
    with precisely():
        vectors = worlds.ArrayVectors(encoded[options.layer])
        return level, list(ridge.kernel_folds(vectors, rows, level.groups, everyone, 0.3, True))


def report_false_verdicts(level, folds, named, runs, random, strength=0):
    """With a `strength`, the vectors hold each world's own confound beside the real ones."""
    fit = fitted(level, folds, level.tasks)
    print("| World | Features | Runs with any verdict | With word_order |")
    for world in (*histories.CONFOUNDED, *worlds.CONFOUNDED):
        outcomes = []
        for _ in range(runs // RUNS_PER_WORLD):
            means, draw_labels = world(level.atlas, random)
            if strength:
                fit = fitted(level, with_dimensions(folds, means, strength), level.tasks)
            outcomes.extend(false_alarms(level, fit, draw_labels, named))
        any_, any_named, features = np.sum(outcomes, 0)
        print(
            f"| {world.__name__} | {features / len(outcomes):.0f} | {any_} | {any_named} |",
            flush=True,
        )


def report_planted(level, folds, named, runs, random):
    tasks = [task for task in level.tasks if task.feature in named]
    backgrounds = [unrelated(level, folds, random) for _ in range(-(-runs // len(tasks)))]
    print("| Runs | Planted | Estimated | Covered | Found with word_order | Among all features |")
    for effect in (0.8, 0, 0.5):
        outcomes = planted_runs(level, backgrounds, tasks, effect)
        among_named, among_all, covered, value, estimate, _ = outcomes.mean(0)
        shares = " | ".join(f"{share:.0%}" for share in (covered, among_named, among_all))
        print(f"| {len(outcomes)} | {value:.2f} | {estimate:.2f} | {shares} |", flush=True)
    print(f"Unable to pass: {', '.join(unable_to_pass(level, backgrounds[0])) or 'none'}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    defaults = {"corpus": "sib200", "labels": "grambank", "encoder": "mbert", "layer": 6}
    for name, default in (defaults | {"runs": 100, "draws": 199, "seed": 2718}).items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    parser.add_argument("--added", type=float, help="each world's strength in the vectors")
    parser.add_argument("--glottolog")
    parser.add_argument("--cache_dir")
    options = parser.parse_args()
    level, folds = seen_vectors(options)
    named = named_features(Labels({}, level.values), ["word_order"])
    print(f"{len(level.atlas)} varieties, {len(level.tasks)} features, {options.runs} runs")
    reports = [report_false_verdicts, report_planted]
    if options.added:
        reports = [functools.partial(report_false_verdicts, strength=options.added)]
    with threadpoolctl.threadpool_limits(1):
        for report in reports:
            report(level, folds, named, options.runs, np.random.default_rng(options.seed))


if __name__ == "__main__":
    main()
