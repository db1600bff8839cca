"""Finding or downloading LASER's checkpoint and the tokenizer files that go with it."""

import os
from pathlib import Path
from typing import NamedTuple

from jaxprobe.data.io.download import download
from jaxprobe.errors import JaxprobeError

_MAKERS_URL = "https://dl.fbaipublicfiles.com/laser/models"
_CHECKPOINT = "bilstm.93langs.2018-12-26.pt"
_TOKENIZER = ("93langs.fcodes", "93langs.fvocab")
_PICKLE_START = b"\x80"


class LaserFiles(NamedTuple):
    checkpoint: Path
    # LASER 1's BPE codes and vocabulary, or LASER2's SentencePiece model.
    tokenizer: tuple[Path, ...]

    @property
    def is_laser2(self) -> bool:
        return len(self.tokenizer) == 1


def find_laser(path: Path) -> LaserFiles:
    """`path` is a checkpoint, or a folder with just one."""
    path = path.expanduser()
    if not path.exists():
        raise JaxprobeError(f"Cannot find the LASER model {path}.")
    checkpoint = _only(path, ".pt", "Name one with laser:FILE.") if path.is_dir() else path
    if checkpoint is None:
        raise JaxprobeError(f"{path} holds no LASER checkpoint, such as {_CHECKPOINT}.")
    if (model := checkpoint.with_suffix(".spm")).exists():
        return LaserFiles(checkpoint, (model,))
    codes = _only(checkpoint.parent, ".fcodes", "Keep each model in a folder of its own.")
    if not codes or not codes.with_suffix(".fvocab").exists():
        raise JaxprobeError(
            f"{checkpoint} has no tokenizer beside it. LASER 1 needs {' and '.join(_TOKENIZER)}, "
            f"and LASER2 needs {model.name}. LASER3 is not supported."
        )
    return LaserFiles(checkpoint, (codes, codes.with_suffix(".fvocab")))


def _only(folder: Path, suffix: str, advice: str) -> Path | None:
    found = sorted(path for path in folder.glob(f"*{suffix}") if not path.name.startswith("."))
    if len(found) > 1:
        raise JaxprobeError(f"{folder} holds {', '.join(path.name for path in found)}. {advice}")
    return found[0] if found else None


def download_laser(folder: Path) -> LaserFiles:
    base = (os.environ.get("JAXPROBE_LASER_URL") or _MAKERS_URL).rstrip("/")
    try:
        return LaserFiles(
            download(f"{base}/{_CHECKPOINT}", folder / _CHECKPOINT, _PICKLE_START),
            tuple(download(f"{base}/{name}", folder / name) for name in _TOKENIZER),
        )
    except JaxprobeError as error:
        raise JaxprobeError(
            f"{error}\nLASER needs {_CHECKPOINT}, {' and '.join(_TOKENIZER)}: "
            "put them in that folder, or in any other and write laser:FOLDER."
        ) from error
