"""Glottolog's table of languages: Glottocodes, ISO codes, families and locations.

Credit: Hammarström, Forkel, Haspelmath & Bank, Glottolog, https://glottolog.org (CC BY 4.0).
"""

import dataclasses
import functools
from pathlib import Path
from typing import NamedTuple

from jaxprobe.data.io.download import download_table
from jaxprobe.data.io.table import read_columns
from jaxprobe.data.io.text import plain_name
from jaxprobe.data.labels.features import Variety, is_family, read_location
from jaxprobe.data.languages import is_glottocode, language_code, standard_form
from jaxprobe.errors import JaxprobeError
from jaxprobe.system.hashing import digest

# Glottolog 5.1.
GLOTTOLOG_URL = (
    "https://raw.githubusercontent.com/glottolog/glottolog-cldf/"
    "b6d3ea20a1a305a94b1e8a1198943f26b7bd2756/cldf/languages.csv"
)
_CHECKSUMS = {GLOTTOLOG_URL: "b5cb2e35d74d97d590469d3a219e16dd93629adf1e247c25a3da27327758c5e7"}
_COLUMNS = ("ID", "ISO639P3code", "Level", "Family_ID", "Language_ID", "Latitude", "Longitude")


class Languoid(NamedTuple):
    iso_code: str
    # The Glottocode of a dialect's language; otherwise the languoid's own.
    language: str
    family: str
    location: tuple[float, float] | None


@dataclasses.dataclass(frozen=True)
class Glottolog:
    """By Glottocode. An empty one knows nothing, and stands in where the table is not needed."""

    languoids: dict[str, Languoid] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def _by_iso_code(self) -> dict[str, str]:
        coded = {entry.iso_code: code for code, entry in self.languoids.items() if entry.iso_code}
        return {standard_form(iso_code): code for iso_code, code in coded.items()} | coded

    def glottocode(self, code: str) -> str:
        return code if is_glottocode(code) else self._by_iso_code.get(code, "")

    def iso_code(self, code: str) -> str:
        if not is_glottocode(code):
            return code
        return self.languoids[code].iso_code if code in self.languoids else ""

    def language(self, glottocode: str) -> str:
        return self.languoids[glottocode].language if glottocode in self.languoids else glottocode

    def complete(self, variety: Variety, take_family: bool) -> Variety:
        """Fills the variety's gaps. Families come from one source only, or their names clash."""
        glottocode = variety.glottocode or next(map(self.glottocode, variety.iso_codes), "")
        if (known := self.languoids.get(glottocode)) is None:
            return variety
        lineage = variety.lineage
        if take_family:
            family = known.family if is_family(known.family) else known.language
            lineage = (family, variety.genus) if variety.genus else (family,)
        return dataclasses.replace(
            variety,
            glottocode=glottocode,
            iso_codes=variety.iso_codes or tuple(filter(None, [known.iso_code])),
            lineage=lineage,
            location=variety.location or known.location or self._location(known.language),
        )

    def _location(self, glottocode: str) -> tuple[float, float] | None:
        return self.languoids[glottocode].location if glottocode in self.languoids else None


def load_glottolog(source: str, downloads: Path) -> Glottolog:
    """`source` is the address of languages.csv, a copy of it, or a folder that holds one."""
    if source.startswith(("http://", "https://")):
        path = downloads / f"languages-{digest(source)[:8]}.csv"
        download_table(source, path, _CHECKSUMS.get(source, ""))
    elif (path := Path(source).expanduser()).is_dir():
        files = sorted([*path.glob("languages.csv*"), *path.glob("cldf/languages.csv*")])
        if not (files := [file for file in files if plain_name(file) == "languages.csv"]):
            raise JaxprobeError(f"{path} does not hold Glottolog's languages.csv.")
        path = files[0]
    languoids = {}
    for number, cells in read_columns(path, {name: (name.lower(),) for name in _COLUMNS}):
        code, iso_code, level, family, language, latitude, longitude = cells
        languoids[code] = Languoid(
            iso_code and (language_code(iso_code) or iso_code),
            language if level == "dialect" and language else code,
            family,
            read_location(path, number, latitude, longitude),
        )
    return Glottolog(languoids)
