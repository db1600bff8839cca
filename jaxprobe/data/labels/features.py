"""Languages' values for features: from a user's own table, or a CLDF dataset such as WALS."""

import collections
import dataclasses
import re
from collections.abc import Collection, Mapping
from pathlib import Path

from jaxprobe.data.io.download import download_table
from jaxprobe.data.io.table import Columns, Table, heading, read_columns, read_table
from jaxprobe.data.io.text import fault_at, plain_name
from jaxprobe.data.io.values import (
    MISSING,
    as_number,
    gaps_among,
    lookalikes,
    respelling_notice,
    respellings,
    whole_number,
)
from jaxprobe.data.languages import is_glottocode, language_code, language_or_glottocode
from jaxprobe.data.task_files.examples import Example, TaskData
from jaxprobe.data.task_files.labels import tidy_labels
from jaxprobe.errors import JaxprobeError

# The columns that describe a language, in CLDF and in a user's table alike.
VARIETY_COLUMNS: Columns = {
    "name": ("name", "language_name"),
    "Glottocode": ("glottocode",),
    "ISO code": ("iso639p3code", "iso", "iso639-3", "iso_code"),
    "ISO codes": ("iso_codes",),
    "family": ("family", "family_name"),
    "subfamily": ("subfamily",),
    "genus": ("genus",),
    "lineage": ("lineage",),
    "latitude": ("latitude", "lat"),
    "longitude": ("longitude", "lon", "long"),
}
# These collect languages that are not related: WALS's creoles and sign languages, and Glottolog's
# artificial, bookkeeping, mixed, pidgin, sign, register, unattested and unclassifiable ones.
_NOT_FAMILIES = {
    *("other", "isolate"),
    *("arti1236", "book1242", "mixe1287", "pidg1258"),
    *("sign1238", "spee1234", "unat1236", "uncl1493"),
}


@dataclasses.dataclass(frozen=True)
class Variety:
    """A language or dialect, as a source of labels has it."""

    id: str
    name: str = ""
    glottocode: str = ""
    # Spelled as `language_code` spells them.
    iso_codes: tuple[str, ...] = ()
    # The family, then ever smaller groups. Empty for an isolate.
    lineage: tuple[str, ...] = ()
    genus: str = ""
    # Latitude and longitude, in degrees.
    location: tuple[float, float] | None = None
    # What people call its family, where the lineage is made of codes.
    family_name: str = dataclasses.field(default="", compare=False)


@dataclasses.dataclass(frozen=True)
class Labels:
    varieties: dict[str, Variety]
    # By feature, then by the variety's id. Missing values are absent.
    values: dict[str, dict[str, str]]
    feature_names: dict[str, str] = dataclasses.field(default_factory=dict)
    notices: list[str] = dataclasses.field(default_factory=list)

    @property
    def has_families(self) -> bool:
        return any(variety.lineage for variety in self.varieties.values())


def is_family(name: str) -> bool:
    return name not in MISSING and name.lower() not in _NOT_FAMILIES


def read_variety(path: Path, number: int, id_: str, given: Mapping[str, str]) -> Variety:
    """From one row's cells, under the names of `VARIETY_COLUMNS`."""
    cells = dict.fromkeys(VARIETY_COLUMNS, "")
    cells |= {column: cell for column, cell in given.items() if cell not in MISSING}
    for column in cells.keys() - {"ISO code", "ISO codes"}:
        if gaps_among([cells[column]]):
            cells[column] = ""
    glottocode = cells["Glottocode"].lower()
    if glottocode and not is_glottocode(glottocode):
        raise fault_at(path, number, f"{glottocode!r} is not a Glottocode.")
    spellings = f"{cells['ISO code']} {cells['ISO codes']}".split()
    groups = [cells["family"], cells["subfamily"], cells["genus"]]
    if cells["lineage"]:
        groups = [group.strip() for group in cells["lineage"].split("/")]
    related = is_family(groups[0])
    return Variety(
        id_,
        cells["name"],
        glottocode,
        tuple(dict.fromkeys(language_code(code.lower()) or code for code in spellings)),
        tuple(filter(None, groups)) if related else (),
        cells["genus"] if related or not groups[0] else "",
        read_location(path, number, cells["latitude"], cells["longitude"]),
        cells["family"] if related and cells["lineage"] else "",
    )


def read_location(
    path: Path, number: int, latitude: str, longitude: str
) -> tuple[float, float] | None:
    if not latitude or not longitude:
        return None
    try:
        north, east = (float(as_number(cell) or "") for cell in (latitude, longitude))
        if abs(north) <= 90 and abs(east) <= 360:
            return north, east
    except ValueError:
        pass
    raise fault_at(
        path, number, f"{latitude!r} and {longitude!r} are not a latitude and longitude in degrees."
    )


def add_value(
    values: dict[str, str], path: Path, number: int, language: str, feature: str, value: str
) -> None:
    if value not in MISSING and values.setdefault(language, value) != value:
        raise fault_at(
            path, number, f"{language} has two values for {feature}: {values[language]}, {value}."
        )


_LANGUAGE = {"language": ("language", "lang")}
# Without a language column, one of these names the language.
_CODE_COLUMNS = ("ISO code", "Glottocode")
_LONG_FORM = {"feature": ("feature", "parameter", "parameter_id"), "value": ("value",)}
_REMARKS = re.compile(r"(remark|note|comment|source|reference|citation|unnamed:\d+)s?|id|index")


def read_label_table(path: Path, missing: Collection[str] | None = None) -> Labels:
    """`missing` names the values that mark a gap, beside an empty cell and `?`."""
    names = [name for column in _CODE_COLUMNS for name in VARIETY_COLUMNS[column]]
    table = read_table(path, {"language": (*_LANGUAGE["language"], *names)})
    described = table.places({**_LANGUAGE, **VARIETY_COLUMNS})
    long_form = table.places(_LONG_FORM)
    is_long = len(long_form) == len(_LONG_FORM)
    places = long_form if is_long else _feature_places(table, set(described.values()))
    entries = []
    for (number, about), (_, cells) in zip(
        table.select(described), table.select(places), strict=True
    ):
        given = {cells["feature"]: cells["value"]} if is_long else cells
        entries.append((number, _read_language(path, number, about), given))

    notices = table.notices
    groups = respellings(name for _, entry, _ in entries for name in (*entry.lineage, entry.genus))
    notices += respelling_notice(f"{path.name}, families", groups)
    varieties: dict[str, Variety] = {}
    by_feature = collections.defaultdict[str, TaskData](TaskData)
    for number, variety, given in entries:
        *lineage, genus = (groups.get(name, name) for name in (*variety.lineage, variety.genus))
        variety = dataclasses.replace(variety, lineage=tuple(lineage), genus=genus)
        if varieties.setdefault(variety.id, variety) != variety:
            raise fault_at(path, number, f"an earlier row describes {variety.id} differently.")
        for feature, value in given.items():
            known = by_feature[feature].unsplit
            if value not in MISSING:
                known.append(Example(str(number), whole_number(value), group=variety.id))
    values = {}
    for feature, data in by_feature.items():
        values[feature] = _feature_values(path, feature, data, missing)
        notices += data.notices
    if not any(values.values()):
        raise JaxprobeError(f"{path} has no feature with a value.")
    return Labels(varieties, values, notices=notices)


def _feature_values(
    path: Path, feature: str, data: TaskData, missing: Collection[str] | None
) -> dict[str, str]:
    """By language. They are settled as a task's labels are, with a line number for a text."""
    tidy_labels([data], where := f"{path.name}, {feature}", "classes", missing)
    values: dict[str, str] = {}
    for cell in data.unsplit:
        add_value(values, path, int(cell.text), cell.group, feature, cell.label)
    if alike := lookalikes(values.values()):
        data.notices.append(
            f"{where} has values that look alike, and are kept apart: {', '.join(alike)}"
        )
    return values


def _feature_places(table: Table, taken: set[int]) -> dict[str, int]:
    others = [
        (name, place) for place, name in enumerate(table.header) if name and place not in taken
    ]
    if remarks := [name for name, _ in others if _REMARKS.fullmatch(heading(name))]:
        table.notices.append(
            f"{table.path.name}: not read as features: {', '.join(remarks)}. Rename any that is."
        )
    features = [(name, place) for name, place in others if name not in remarks]
    if not features:
        raise fault_at(table.path, table.header_line, "no column is a feature.")
    [(name, count)] = collections.Counter(name.lower() for name, _ in features).most_common(1)
    if count > 1:
        raise fault_at(table.path, table.header_line, f"several columns could be the {name}.")
    return dict(features)


def _read_language(path: Path, number: int, cells: dict[str, str]) -> Variety:
    spellings = [cells.pop("language", ""), *(cells.get(column, "") for column in _CODE_COLUMNS)]
    spellings = [spelling for spelling in spellings if spelling not in MISSING]
    if not spellings:
        raise fault_at(path, number, "this row names no language.")
    variety = read_variety(path, number, spellings[0], cells)
    # Codes beside a name outrank it: many a language's name is another's code.
    if variety.iso_codes or variety.glottocode:
        return dataclasses.replace(variety, name=variety.name or variety.id)
    if (code := language_or_glottocode(variety.id)) is None:
        raise fault_at(path, number, f"{variety.id!r} is not a language code or name.")
    if is_glottocode(code):
        return dataclasses.replace(variety, id=code, glottocode=code)
    return dataclasses.replace(variety, id=code, iso_codes=(code,))


# WALS v2020 (Dryer & Haspelmath, eds.) and Grambank (Skirgård et al. 2023), both CC BY 4.0.
_GITHUB = "https://raw.githubusercontent.com"
DATASETS = {
    "wals": f"{_GITHUB}/cldf-datasets/wals/014143f81be70ab2923a009035e03e051f4cc2f6/cldf",
    "grambank": f"{_GITHUB}/grambank/grambank/37f73da55cf8b426c82383f46a972bc59ce6cf76/cldf",
}
# By address. We have none for Grambank's values, which only its commit pins.
_CHECKSUMS = {
    f"{DATASETS[name]}/{table}.csv": checksum
    for name, table, checksum in map(
        str.split,
        (
            "wals languages 1e7a9f5355e0f405a6f1190583d3e83f69c425f91cc165ab1155a687b037adc2",
            "wals parameters d6137fa210292a80398989dcab1772d55deaa3592cf37d130eb577bf37023b31",
            "wals values 0b2f5e315598ba85f9e57de4d67ffa32b6310bb675cf486379163e1db15b77a5",
            "grambank languages 25042195d5fb84806fba3877fd47ad47b4946c84e32a822adcf5bb4832a5b416",
            "grambank parameters ff5a675e6e2417b6e1746230b6649429be688f4e16df0da99bbabe4eff52dc80",
        ),
    )
}
_ID = {"ID": ("id",)}
_VALUE_COLUMNS = {
    "Language_ID": ("language_id",),
    "Parameter_ID": ("parameter_id",),
    "Value": ("value",),
}


def download_cldf(name: str, downloads: Path) -> Path:
    for table in ("languages.csv", "parameters.csv", "values.csv"):
        url = f"{DATASETS[name]}/{table}"
        download_table(url, downloads / name / table, _CHECKSUMS.get(url, ""))
    return downloads / name


def read_cldf(folder: Path) -> Labels:
    """Reads the folder of the tables, or a repository that has them in cldf/."""
    if (folder / "cldf").is_dir():
        folder /= "cldf"
    files = {plain_name(path).lower(): path for path in sorted(folder.iterdir(), reverse=True)}
    if lacking := [name for name in ("languages.csv", "values.csv") if name not in files]:
        raise JaxprobeError(f"{folder} is not a CLDF dataset: it has no {' or '.join(lacking)}.")
    varieties = _read_varieties(files["languages.csv"])
    names = {}
    if path := files.get("parameters.csv"):
        rows = read_columns(path, _ID | {"Name": ("name",)}, absent={"Name": ""})
        names = {id_: name for _, (id_, name) in rows}
    values: dict[str, dict[str, str]] = {feature: {} for feature in names}
    path = files["values.csv"]
    for number, (language, feature, value) in read_columns(path, _VALUE_COLUMNS):
        if language not in varieties:
            raise fault_at(path, number, f"languages.csv has no language {language!r}.")
        add_value(values.setdefault(feature, {}), path, number, language, feature, value)
    return Labels(varieties, values, names)


def _read_varieties(path: Path) -> dict[str, Variety]:
    table = read_table(path, _ID)
    varieties = {}
    for number, cells in table.select(table.places({**_ID, **VARIETY_COLUMNS})):
        if (id_ := cells.pop("ID")) in varieties:
            raise fault_at(path, number, f"the ID {id_!r} is used twice.")
        varieties[id_] = read_variety(path, number, id_, cells)
    return varieties
