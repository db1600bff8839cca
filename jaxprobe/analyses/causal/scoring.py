"""What the analyses that run a model's head share."""

from typing import Any, ClassVar

from jaxprobe.analyses.base import Study
from jaxprobe.config.settings import Settings
from jaxprobe.encoders.scoring import Scorer, Scoring
from jaxprobe.errors import JaxprobeError


class ScoringKeys(Settings, frozen=True):
    # By default, the one that suits the model.
    scoring: Scoring | None = None

    fixed_keys: ClassVar[tuple[str, ...]] = ("scoring",)


def scorer_of(study: Study[Any]) -> Scorer:
    assert study.model
    try:
        return Scorer(study.model, ScoringKeys.of(study.config).scoring)
    except JaxprobeError as error:
        raise JaxprobeError(f"Cannot score with {study.encoder}. {error}") from error


def in_lots(count: int, most: int) -> list[slice]:
    """Of even size. Each is a job, so a run that is stopped loses only one."""
    size = -(-count // -(-count // most)) if count else 1
    return [slice(start, start + size) for start in range(0, count, size)]
