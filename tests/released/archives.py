"""Archives that hold only files' contents: no owners, times or paths of this machine."""

import io
import tarfile
from pathlib import Path

HERE = Path(__file__).parent


def pack(folder, names, archive):
    with tarfile.open(archive, "w:xz") as packed:
        for path in sorted(path for name in names for path in (folder / name).rglob("*")):
            if path.is_file():
                content = path.read_bytes()
                if path.name == "commit_success.txt":  # orbax's note to people, which nothing reads
                    content = content.replace(f"{folder}/".encode(), b"")
                assert str(folder).encode() not in content, f"{path} names this machine's folder"
                member = tarfile.TarInfo(path.relative_to(folder).as_posix())
                member.size = len(content)
                packed.addfile(member, io.BytesIO(content))


def unpack(archive, folder):
    with tarfile.open(archive) as packed:
        packed.extractall(folder, filter="data")
