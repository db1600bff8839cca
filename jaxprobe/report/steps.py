"""Recognising checkpoints of one training run by the steps in their names."""

import re
from collections import defaultdict

from jaxprobe.report.collection import Collection

_STEP = re.compile(r"(?:checkpoint|ckpt|steps?)[-_=]?(\d+)(k(?![a-z]))?", re.IGNORECASE)


def training_runs(runs: Collection) -> dict[str, dict[str, int]]:
    """Each encoder's step, for each family of names that differ in nothing else."""
    families: dict[str, dict[str, int]] = {}
    left = {name: one for name, one in runs.encoders.items() if not is_untrained(runs, name)}
    for field in ("label", "source", "run"):
        found: dict[str, dict[str, int]] = defaultdict(dict)
        for name, description in left.items():
            text = description[field]
            if field == "source" and (revision := description.get("named_revision")):
                text += f"@{revision}"
            if matches := list(_STEP.finditer(text)):
                last = matches[-1]
                family = f"{text[: last.start(1)]}N{text[last.end() :]}"
                family += f" {description['label']}" * (field == "run")
                found[family][name] = int(last[1]) * (1000 if last[2] else 1)
        for family, steps in found.items():
            if 1 < len(steps) == len(set(steps.values())):
                families[family] = steps
                left = {name: one for name, one in left.items() if name not in steps}
    return families


def is_untrained(runs: Collection, encoder: str) -> bool:
    return runs.encoders.get(encoder, {}).get("source", "").startswith("random:")
