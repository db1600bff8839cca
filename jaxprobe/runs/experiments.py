"""From a run's configs to its experiments."""

import dataclasses
from collections.abc import Mapping, Sequence

from jaxprobe.analyses.base import UnsuitedError
from jaxprobe.analyses.registry import chosen, offered
from jaxprobe.config.settings import Config
from jaxprobe.errors import JaxprobeError, unknown
from jaxprobe.results.folder import RunFolder
from jaxprobe.runs.encoders import RunEncoder
from jaxprobe.tasks.sources.base import Experiment
from jaxprobe.tasks.sources.registry import SOURCES


def load_experiments(
    configs: Sequence[Config], earlier: RunFolder | None = None
) -> list[Experiment]:
    """`earlier` is the folder that the run will extend."""
    known = dict.fromkeys(name for config in configs for name in offered(config.design))
    for config in configs:
        _refuse_unused_keys(config, [other.design for other in configs])
        for name in config.analyses:
            if name not in known:
                raise unknown("analysis", name, known)
    if len(configs) > 1:
        configs = _shared_out(configs)
    return [_load(config, earlier) for config in configs]


def _load(config: Config, earlier: RunFolder | None) -> Experiment:
    notices = []
    for name, analysis in chosen(config).items():
        try:
            config = analysis.adjust(config, earlier)
        except UnsuitedError as reason:
            if not (others := tuple(other for other in config.analyses if other != name)):
                raise JaxprobeError(str(reason)) from None
            config = config.model_copy(update={"analyses": others})
            notices.append(f"Skipped: {reason}")
    languages = [
        code for analysis in chosen(config).values() for code in analysis.languages(config)
    ]
    experiment = SOURCES[config.design].load(config, languages)
    experiment.notices[:0] = notices
    return experiment


def suited_to_encoders(
    experiment: Experiment, encoders: Mapping[str, RunEncoder], earlier: RunFolder | None
) -> Experiment:
    """A paper's probe takes raw vectors only from that paper's architectures. Others can fail.

    All encoders of a folder get the same probe, so those that join one follow it.
    """
    config = experiment.config
    if "standardise" in config.probe.model_fields_set:
        return experiment
    own = [named.encoder for named in encoders.values() if named.entry in config.encoders]
    standardise = any(encoder.architecture not in config.paper_architectures for encoder in own)
    if earlier and earlier.results and (setup := earlier.setups.get(config.design)):
        is_foreign = standardise and bool(config.paper_architectures)
        standardise = setup.config.probe.standardise or is_foreign
    probe = config.probe.model_copy(update={"standardise": standardise})
    return dataclasses.replace(experiment, config=config.model_copy(update={"probe": probe}))


def _refuse_unused_keys(config: Config, designs: Sequence[str]) -> None:
    """A flag that would be ignored is a mistake."""
    used = {key for design in designs for key in SOURCES[design].keys}
    for source in SOURCES.values():
        for key in source.keys:
            if key not in used and getattr(config, key) != type(config).model_fields[key].default:
                raise JaxprobeError(
                    f"This config has no use for {key}. "
                    f"Did you mean --config={source.example_config}?"
                )


def _shared_out(configs: Sequence[Config]) -> list[Config]:
    """Each config keeps the tasks, languages and analyses that it has; one with none drops out."""
    shares = []
    for config in configs:
        analyses = [name for name in config.analyses if name in offered(config.design)]
        names = SOURCES[config.design].claim(config) | {"analyses": analyses}
        shares.append({key: tuple(own) for key, own in names.items() if getattr(config, key)})
    for config, share in zip(configs, shares, strict=True):
        for key in share:
            claimed = {name for other in shares for name in other.get(key, ())}
            if stray := [name for name in getattr(config, key) if name not in claimed]:
                raise JaxprobeError(
                    f"Neither suite has {', '.join(stray)} among its {key}. The sentence tasks are "
                    "those of --task_data, and typology takes languages in whole pairs."
                )
    kept = [
        config.model_copy(update=share)
        for config, share in zip(configs, shares, strict=True)
        if all(share.values())
    ]
    if not kept:
        raise JaxprobeError("No suite has these tasks, languages and analyses together.")
    return kept
