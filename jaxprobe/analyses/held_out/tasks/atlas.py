"""The languages of a run: their ancestry, script and location."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxprobe.data.languages import base_language
from jaxprobe.errors import JaxprobeError
from jaxprobe.tasks.numbering import numbered

_EARTH_RADIUS_KM = 6371


class Language(NamedTuple):
    code: str
    # The family, then ever smaller groups. Empty for an isolate.
    lineage: tuple[str, ...] = ()
    genus: str = ""
    script: str = ""
    # Latitude and longitude, in degrees.
    location: tuple[float, float] | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class Atlas:
    """A language's index here is its index in every array."""

    languages: Sequence[Language]

    def __len__(self) -> int:
        return len(self.languages)

    @functools.cached_property
    def codes(self) -> list[str]:
        return [language.code for language in self.languages]

    @functools.cached_property
    def _bases(self) -> list[Language]:
        """One record for all the varieties of a language, so that no grouping parts them."""
        first: dict[str, Language] = {}
        return [first.setdefault(base_language(entry.code), entry) for entry in self.languages]

    @functools.cached_property
    def scripts(self) -> Int[np.ndarray, "language"]:
        return numbered([language.script for language in self.languages])

    @functools.cached_property
    def families(self) -> Int[np.ndarray, "language"]:
        return self.subgroups(0)

    def subgroups(self, depth: int) -> Int[np.ndarray, "language"]:
        """The group `depth` steps below the family, or the last one of a shorter lineage.

        A language of no family is a group by itself.
        """
        return numbered([base.lineage[: depth + 1] or base.code for base in self._bases])

    @functools.cached_property
    def branches(self) -> Int[np.ndarray, "language"]:
        """Close relatives: genera, or in a deeper tree the groups two steps below the family."""
        return self.subgroups(2)

    def groups(self, level: str) -> Int[np.ndarray, "language"]:
        """The groups that are held out together."""
        if level == "language":
            return numbered([base.code for base in self._bases])
        if level == "family":
            return self.families
        if level == "genus":
            if not any(language.genus for language in self.languages):
                raise JaxprobeError(
                    "The labels name no genera. Add a genus column, or hold out subgroup:N."
                )
            # A language without a genus might be in any, so its whole family stays together.
            unsure = {base.lineage[:1] for base in self._bases if not base.genus} - {()}
            return numbered(
                [
                    base.lineage[:1]
                    if base.lineage[:1] in unsure
                    else (base.lineage[:1], base.genus or base.code)
                    for base in self._bases
                ]
            )
        if all(len(language.lineage) < 2 for language in self.languages):
            raise JaxprobeError(
                "The labels name no groups within families. Add a lineage or genus column."
            )
        return self.subgroups(int(level.removeprefix("subgroup:")))

    @functools.cached_property
    def shared_ancestors(self) -> Int[np.ndarray, "language language"]:
        """How many groups of their lineages two languages share."""
        depths = np.array([len(base.lineage) for base in self._bases])
        shared = np.zeros((len(self), len(self)), int)
        for depth in range(depths.max()):
            groups = self.subgroups(depth)
            shared += (groups[:, None] == groups) & (depths > depth)
        return shared

    @functools.cached_property
    def located(self) -> Bool[np.ndarray, "language"]:
        return np.array([language.location is not None for language in self.languages])

    @functools.cached_property
    def points(self) -> Float[np.ndarray, "language 3"]:
        """Locations on the unit sphere."""
        north, east = np.radians([language.location or (0, 0) for language in self.languages]).T
        return np.c_[np.cos(north) * np.cos(east), np.cos(north) * np.sin(east), np.sin(north)]

    @functools.cached_property
    def kilometres(self) -> Float[np.ndarray, "language language"]:
        """Straight-line distances. A language with no location is infinitely far from any other."""
        distances = np.linalg.norm(self.points[:, None] - self.points, axis=2) * _EARTH_RADIUS_KM
        distances[~np.outer(self.located, self.located)] = np.inf
        np.fill_diagonal(distances, 0)
        return distances
