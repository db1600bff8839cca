"""Finding or downloading a language's ELMoForManyLangs folder, and reading its settings."""

import abc
import os
from collections.abc import Iterable
from pathlib import Path, PureWindowsPath
from typing import Literal

import pydantic
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt

from jaxprobe.data.io.download import download, unzip
from jaxprobe.data.io.text import fault_at
from jaxprobe.data.languages import language_code
from jaxprobe.encoders.checkpoints.weight_files import read_json
from jaxprobe.encoders.tokens.languages import spelling_among
from jaxprobe.errors import JaxprobeError, first_line
from jaxprobe.system.hashing import file_digest

START, END, UNKNOWN, PADDING = "<bos>", "<eos>", "<oov>", "<pad>"


class LstmSettings(pydantic.BaseModel, frozen=True):
    name: Literal["elmo"]
    projection_dim: PositiveInt
    dim: PositiveInt
    n_layers: PositiveInt
    cell_clip: NonNegativeFloat | None
    proj_clip: NonNegativeFloat | None


class TokenSettings(pydantic.BaseModel, frozen=True):
    name: Literal["cnn"]
    activation: Literal["relu", "tanh"]
    # The width and number of each set of filters.
    filters: tuple[tuple[PositiveInt, PositiveInt], ...]
    n_highway: NonNegativeInt
    word_dim: NonNegativeInt
    char_dim: NonNegativeInt
    max_characters_per_token: int = pydantic.Field(gt=2)


class Settings(pydantic.BaseModel, frozen=True):
    encoder: LstmSettings
    token_embedder: TokenSettings


PUBLISHED_SETTINGS = Settings(
    encoder=LstmSettings(
        name="elmo", projection_dim=512, dim=4096, n_layers=2, cell_clip=3, proj_clip=3
    ),
    token_embedder=TokenSettings(
        name="cnn",
        activation="relu",
        filters=((1, 32), (2, 32), (3, 64), (4, 128), (5, 256), (6, 512), (7, 1024)),
        n_highway=2,
        word_dim=100,
        char_dim=50,
        max_characters_per_token=50,
    ),
)
# The makers' package has these two files, with the same settings in each.
_PUBLISHED_NAMES = ("cnn_50_100_512_4096_sample.json", "cnn_0_100_512_4096_sample.json")


def read_settings(folder: Path) -> Settings:
    """config.json only names the file of settings, often by a path on its makers' machine."""
    named = read_json(folder / "config.json").get("config_path")
    if not isinstance(named, str):
        raise JaxprobeError(f"{folder / 'config.json'} has no config_path.")
    name = PureWindowsPath(named).name
    path = next((place for place in (folder / named, folder / name) if _is_file(place)), None)
    if path is None:
        if name not in _PUBLISHED_NAMES:
            raise JaxprobeError(f"{folder} lacks {name}, which its config.json names.")
        return PUBLISHED_SETTINGS
    try:
        return Settings.model_validate(read_json(path))
    except pydantic.ValidationError as error:
        fault = error.errors()[0]
        raise JaxprobeError(f"{path}: {'.'.join(map(str, fault['loc']))}: {fault['msg']}") from None


def read_dictionary(path: Path, markers: tuple[str, ...]) -> dict[str, int]:
    """Rows of token and id.

    Not through `read_lines`: among tokens from the web are byte-order marks and NULs.
    """
    try:
        lines = path.read_bytes().decode("utf-8-sig").split("\n")
    except (OSError, UnicodeError) as error:
        raise JaxprobeError(f"Cannot read {path}: {first_line(error)}") from error
    ids = {}
    for number, line in enumerate(lines, 1):
        if line.strip():
            token, _, index = line.strip().rpartition("\t")
            if not index.isdecimal() or "\t" in token:
                raise fault_at(path, number, "expected a token, a tab and an id.")
            ids[token or "\u3000"] = int(index)  # the one space that was ever a token
    if missing := [marker for marker in (*markers, UNKNOWN, PADDING) if marker not in ids]:
        raise JaxprobeError(f"{path} lacks {', '.join(missing)}.")
    if sorted(ids.values()) != list(range(len(ids))):
        raise JaxprobeError(f"{path} is damaged: its ids are not 0 to {len(ids) - 1}, once each.")
    return ids


def _is_file(path: Path) -> bool:
    try:
        return path.is_file()
    except OSError:  # such as another user's home folder
        return False


class ElmoFolder:
    """All of one language's model but its weights."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.settings = read_settings(path)
        sizes = self.settings.token_embedder
        self.word_ids: dict[str, int] = {}
        self.character_ids: dict[str, int] = {}
        if sizes.word_dim:
            self.word_ids = read_dictionary(path / "word.dic", ())
        if sizes.char_dim:
            self.character_ids = read_dictionary(path / "char.dic", (START, END, "<bow>", "<eow>"))

    def tokens(self, text: str) -> list[str]:
        """Split at spaces. Long tokens are cut before any look-up."""
        longest = self.settings.token_embedder.max_characters_per_token - 2
        return [token[:longest] for token in text.split()]

    def is_unknown(self, token: str) -> bool:
        """A word that the dictionary lacks can still be spelled out."""
        return token not in self.word_ids and not self.character_ids.keys() >= set(token)

    def word_id(self, token: str) -> int:
        return self.word_ids.get(token, self.word_ids[UNKNOWN])

    def spelling(self, token: str) -> list[int]:
        """The models were trained with the word's start and end markers swapped."""
        row = ["<eow>", *([token] if token in (START, END) else token), "<bow>"]
        row += [PADDING] * (self.settings.token_embedder.max_characters_per_token - len(row))
        return [self.character_ids.get(mark, self.character_ids[UNKNOWN]) for mark in row]


_MAKERS_URL = "http://vectors.nlpl.eu/repository/11"
_PUBLISHED = (
    "ar bg ca cs cu da de el en es et eu fa fi fr ga gl grc he hi hr hu id it ja ko la lv nl nb "
    "nn pl pt ro ru sk sl sv tr ug uk ur vi zh"
)
# The makers' archives are numbered in that order.
_NUMBERS = {language: str(number) for number, language in enumerate(_PUBLISHED.split(), 136)}
_TELLTALE = "encoder.pkl"
_LAYOUT = "a folder or zip archive per language, named like de, German or 142"


class ElmoSource(abc.ABC):
    def __init__(self, downloads: Path) -> None:
        self._downloads = downloads

    @abc.abstractmethod
    def check(self, languages: Iterable[str]) -> None:
        """Refuses languages that have no model, without downloading or unpacking any."""

    @abc.abstractmethod
    def folder(self, language: str) -> Path: ...

    def _unpacked(self, path: Path) -> Path:
        """The user's archives are unpacked in the cache, never beside them."""
        if path.is_file():
            path = unzip(path, self._downloads / file_digest(path)[:32])
        return _model_within(path)


def elmo_source(path: Path | None, downloads: Path) -> ElmoSource:
    if path is None:
        return _Downloads(downloads)
    path = path.expanduser()
    if not path.exists():
        raise JaxprobeError(f"Cannot find the ELMo model {path}.")
    if path.is_file() or any((path / name).exists() for name in (_TELLTALE, "config.json")):
        return _OneModel(path, downloads)
    return _Collection(path, downloads)


class _Downloads(ElmoSource):
    def check(self, languages: Iterable[str]) -> None:
        _refuse_missing(languages, _NUMBERS, "ELMoForManyLangs")

    def folder(self, language: str) -> Path:
        number = _NUMBERS[_canonical(language)]
        folder, archive = self._downloads / number, self._downloads / f"{number}.zip"
        if not folder.exists():
            base = (os.environ.get("JAXPROBE_ELMO_URL") or _MAKERS_URL).rstrip("/")
            placed_by_hand = archive.exists()
            try:
                download(f"{base}/{archive.name}", archive, starts_with=b"PK")
            except JaxprobeError as error:
                raise JaxprobeError(
                    f"{error}\nOr write elmo:FOLDER, where FOLDER holds {_LAYOUT}."
                ) from error
            try:
                unzip(archive, folder)
            finally:
                if not placed_by_hand:
                    archive.unlink(missing_ok=True)
        return _model_within(folder)


class _Collection(ElmoSource):
    def __init__(self, root: Path, downloads: Path) -> None:
        super().__init__(downloads)
        self._root = root
        self._entries: dict[str, list[Path]] = {}
        for path in sorted(root.iterdir()):
            is_archive = path.suffix.lower() == ".zip" and not path.with_suffix("").is_dir()
            if (is_archive or path.is_dir()) and (language := _language_named(path)):
                self._entries.setdefault(language, []).append(path)
        if not self._entries:
            raise JaxprobeError(f"{root} is not an ELMoForManyLangs model, nor holds {_LAYOUT}.")

    def check(self, languages: Iterable[str]) -> None:
        _refuse_missing(languages, self._entries, str(self._root))

    def folder(self, language: str) -> Path:
        path, *others = self._entries[_canonical(language)]
        if others:
            raise JaxprobeError(f"{path} and {others[0]} are both models of {language}. Keep one.")
        return self._unpacked(path)


class _OneModel(ElmoSource):
    """Serves the language that it is named for, or else the first that it is asked for."""

    def __init__(self, path: Path, downloads: Path) -> None:
        super().__init__(downloads)
        self._path = path
        self._language = _language_named(path.absolute())

    def check(self, languages: Iterable[str]) -> None:
        asked = {_canonical(language) for language in languages if language}
        if self._language is None and len(asked) == 1:
            [self._language] = asked
        if asked - {self._language}:
            own = f"the model of {self._language}" if self._language else "one language's model"
            raise JaxprobeError(
                f"{self._path} is taken for {own}, but the sentences are in "
                f"{', '.join(sorted(asked))}. Write elmo:FOLDER, where FOLDER holds {_LAYOUT}."
            )

    def folder(self, language: str) -> Path:
        return self._unpacked(self._path)


def _refuse_missing(languages: Iterable[str], known: Iterable[str], owner: str) -> None:
    missing = sorted(language for language in languages if _canonical(language) not in known)
    if "" in missing:
        raise JaxprobeError("ELMo has a model per language, so it must be told the language.")
    if missing:
        raise JaxprobeError(
            f"{owner} has no ELMo model of {', '.join(missing)}. "
            f"It has: {', '.join(sorted(known))}."
        )


def _canonical(language: str) -> str:
    return spelling_among("nb" if language == "no" else language, tuple(_NUMBERS)) or language


def _language_named(path: Path) -> str | None:
    name = path.name if path.is_dir() else path.stem
    by_number = {number: language for language, number in _NUMBERS.items()}
    language = by_number.get(name) or language_code(name)
    return _canonical(language) if language else None


def _model_within(folder: Path) -> Path:
    """Unpacking often leaves the files one folder down."""
    if (folder / _TELLTALE).exists():
        return folder
    found = list(folder.glob(f"*/{_TELLTALE}"))
    if len(found) != 1:
        raise JaxprobeError(f"{folder} is not an ELMoForManyLangs model: it has no {_TELLTALE}.")
    return found[0].parent
