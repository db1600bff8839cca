import stat
import zipfile

import pytest

from jaxprobe import JaxprobeError
from jaxprobe.data.io import download


def make_zip(folder, members):
    with zipfile.ZipFile(folder / "in.zip", "w", zipfile.ZIP_DEFLATED) as opened:
        for name, content in members:
            opened.writestr(name, content)
    return folder / "in.zip"


def test_an_archive_is_unpacked_once(tmp_path):
    path = make_zip(tmp_path, [("a", "1"), ("sub folder/b..c", "2")])
    folder = download.unzip(path, tmp_path / "new" / "out")
    assert [(folder / name).read_text() for name in ("a", "sub folder/b..c")] == ["1", "2"]
    path.unlink()
    assert download.unzip(path, folder) == folder


@pytest.mark.parametrize("name", ["../x", "a/../../x", "{root}/x", "..\\x", "C:x"])
def test_a_member_outside_the_folder_is_refused(tmp_path, name):
    path = make_zip(tmp_path, [("fine", "1"), (name.format(root=tmp_path), "2")])
    with pytest.raises(JaxprobeError, match="outside its folder"):
        download.unzip(path, tmp_path / "out")
    assert list(tmp_path.iterdir()) == [path]


def test_a_link_becomes_a_plain_file(tmp_path):
    link = zipfile.ZipInfo("link")
    link.external_attr = (stat.S_IFLNK | 0o777) << 16
    folder = download.unzip(make_zip(tmp_path, [(link, "..")]), tmp_path / "out")
    assert not (folder / "link").is_symlink()


@pytest.mark.parametrize(("limit", "value"), [("MAX_UNPACKED_BYTES", 2000), ("MAX_MEMBERS", 2)])
def test_the_limits_are_kept(tmp_path, monkeypatch, limit, value):
    path = make_zip(tmp_path, [("a", "0" * 1000), ("b", "0" * 1000)])
    monkeypatch.setattr(download, limit, value - 1)
    with pytest.raises(JaxprobeError, match="the limit of"):
        download.unzip(path, tmp_path / "out")
    monkeypatch.setattr(download, limit, value)
    assert download.unzip(path, tmp_path / "out").is_dir()


@pytest.mark.parametrize("spoil", [lambda b: b[:-30], lambda b: b[:31] + b"??" + b[33:]])
def test_a_damaged_archive_leaves_nothing(tmp_path, spoil):
    path = make_zip(tmp_path, [("a", "text " * 100)])
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(JaxprobeError, match="Cannot unpack"):
        download.unzip(path, tmp_path / "out")
    assert list(tmp_path.iterdir()) == [path]
