"""run.json: what a run was, and whether a new one may add to its rows."""

import importlib.metadata
import platform
from collections.abc import Sequence
from typing import Any

import jaxprobe
from jaxprobe.analyses.base import Analysis
from jaxprobe.analyses.registry import ANALYSES, chosen
from jaxprobe.config.loading import changed_keys
from jaxprobe.errors import JaxprobeError
from jaxprobe.results.folder import RunFolder, Setup
from jaxprobe.results.migration import SUPERSEDED
from jaxprobe.runs.configs import RunConfig
from jaxprobe.runs.plan import Plan
from jaxprobe.tasks.sources.base import Data, Experiment, listed

_LIBRARIES = (
    "jax",
    "jaxlib",
    "flax",
    "optax",
    "numpy",
    "scikit-learn",
    "tokenizers",
    "transformers",
)


def check_same_setup(folder: RunFolder, experiments: Sequence[Experiment]) -> None:
    """Refuses settings or inputs that differ from those behind the folder's rows."""
    setups = _setups_with_rows(folder)
    # Designs share tables, so one that is superseded closes the whole folder.
    if corrected := [own.data[SUPERSEDED] for own in setups.values() if SUPERSEDED in own.data]:
        raise JaxprobeError(
            f"{folder.path} was made by an earlier jaxprobe, and {corrected[0]} have since "
            "been corrected. It still opens, but new rows would not be comparable with its "
            "own. Nothing was changed. Use another --out: cached vectors are reused."
        )
    for experiment in experiments:
        config = experiment.config
        if setup := setups.get(config.design):
            owners = [
                own for name, own in _analyses_with_rows(folder).items() if name in config.analyses
            ]
            keys = [key for own in owners for key in own.settings.fixed_keys]
            _refuse(folder, setup.changes_to(config) + changed_keys(setup.config, config, keys))
            _refuse(folder, _changed_inputs(folder, setup, experiment.data)[:1])


def check_same_encoders(folder: RunFolder, plan: Plan) -> None:
    changes = []
    for label, earlier in _encoders_with_rows(folder).items():
        if label in plan.encoders:
            now = plan.encoders[label].description()
            before, after = _fingerprints(earlier), _fingerprints(now)
            if (prompt := earlier["prompt"]) != now["prompt"]:
                changes.append(f"the prompt of {label} was {prompt!r}")
            elif earlier["chat"] != now["chat"]:
                changes.append(f"chat was {str(earlier['chat']).lower()} for {label}")
            elif any(before.get(part, value) != value for part, value in after.items()):
                changes.append(f"{label} was another model ({earlier['source']})")
            # The rest of `arithmetic` follows from the config's keys and the platform.
            elif (dtype := earlier["arithmetic"].partition("-")[0]) not in now["arithmetic"]:
                changes.append(f"the dtype of {label} was {dtype}")
    _refuse(folder, changes)


def make_record(folder: RunFolder, plan: Plan, hosts: int) -> dict[str, Any]:
    """Describes this invocation, and keeps what describes the rows of earlier ones."""
    versions = {"jaxprobe": jaxprobe.__version__, "python": platform.python_version()}
    versions |= {name: importlib.metadata.version(name) for name in _LIBRARIES}
    devices = [f"{device.platform}:{device.id} ({device.device_kind})" for device in plan.devices]
    before = _setups_with_rows(folder)
    setups = dict(before)
    for experiment in plan.experiments:
        config, data = experiment.config, experiment.data
        if setup := before.get(config.design):
            # An analysis's keys stay as its rows had them, though this run does not name it.
            owners = _analyses_with_rows(folder).values()
            sections = {key.partition(".")[0] for own in owners for key in own.settings.fixed_keys}
            stored = RunConfig.model_validate(setup.config.model_dump(exclude_unset=True))
            named = {key for own in chosen(config).values() for key in own.settings.model_fields}
            fixed = {key: getattr(stored, key) for key in sections - named}
            config, data = config.model_copy(update=fixed), _merged(setup.data, data)
        setups[config.design] = Setup(config, data, versions, devices)

    kept = folder.record if folder.results else {"earlier": [], "notices": []}
    current = [_without_data(setup) for setup in setups.values()]
    earlier = [*kept["earlier"], *map(_without_data, before.values())]
    encoders = _encoders_with_rows(folder)
    for label, encoder in plan.encoders.items():
        description = encoder.description()
        languages = encoders.get(label, {}).get("languages", {}) | description["languages"]
        encoders[label] = description | {"languages": languages}
    return setups.pop(plan.config.design).as_json() | {
        "other_designs": {design: setup.as_json() for design, setup in setups.items()},
        "earlier": [setup for setup in earlier if setup not in current],
        "encoders": encoders,
        "notices": list(dict.fromkeys(kept["notices"] + plan.notices)),
        "hosts": hosts,
        "complete": False,
    }


def _changed_inputs(folder: RunFolder, setup: Setup, data: Data) -> list[str]:
    changes, with_rows = [], {row.task for row in folder.results.rows()}
    for before, now in zip(*map(setup.source.fingerprints, (setup.data, data)), strict=True):
        names = before.differing(now)
        if before.kind == "labels":  # a feature without rows may come, go or change
            names = [name for name in names if name in with_rows and name in before.by_name]
        if names:
            changes.append(f"{now.complaint} {listed(names)}")
    return changes


def _merged(before: Data, now: Data) -> Data:
    """So that it still describes the earlier rows. The counts of what was skipped start afresh."""
    return {
        section: facts if section == "skipped" else before.get(section, {}) | facts
        for section, facts in now.items()
    }


def _analyses_with_rows(folder: RunFolder) -> dict[str, Analysis]:
    names = {row.analysis for row in folder.results.rows()} & ANALYSES.keys()
    return {name: ANALYSES[name] for name in names}


def _setups_with_rows(folder: RunFolder) -> dict[str, Setup]:
    return folder.setups if folder.results else {}


def _without_data(setup: Setup) -> dict[str, Any]:
    return {key: value for key, value in setup.as_json().items() if key != "data"}


def _encoders_with_rows(folder: RunFolder) -> dict[str, Any]:
    labels = {row.encoder for row in folder.results.rows()}
    recorded = folder.record.get("encoders", {})
    return {label: facts for label, facts in recorded.items() if label in labels}


def _fingerprints(description: dict[str, Any]) -> dict[str | None, str | None]:
    """The whole encoder's, and each language's where it has a model for each."""
    parts = {None: description} | description.get("languages", {})
    return {part: entry.get("fingerprint") for part, entry in parts.items()}


def _refuse(folder: RunFolder, changes: list[str]) -> None:
    if changes:
        raise JaxprobeError(
            f"{folder.path} holds results that this run would not be comparable with: "
            f"{'; '.join(changes)}. Nothing was changed. Use another --out."
        )
