import bz2
import gzip
import io
import lzma
import tarfile
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxprobe import JaxprobeError
from jaxprobe.data.io import text
from jaxprobe.data.io.text import MAX_LINE_CHARACTERS, read_all_lines, read_lines

LINES = ['Příliš "žluťoučký', "", "one\u2028line\x85with\x0bodd\rbreaks", "नमस्ते"]
TEXT = "\n".join(LINES) + "\n"


def tarred(*contents):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:bz2") as archive:
        for index, content in enumerate(contents):
            info = tarfile.TarInfo(f"{index}.csv")
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return buffer.getvalue()


FORMS = {
    "plain": TEXT.encode(),
    "no final newline": TEXT[:-1].encode(),
    "byte-order mark and CRLF": TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
    "UTF-16": TEXT.encode("utf-16"),
    "gzip": gzip.compress(TEXT.encode()),
    "bzip2": bz2.compress(TEXT.encode()),
    "xz of UTF-16": lzma.compress(TEXT.encode("utf-16")),
    "tar": tarred(TEXT.encode()),
}
FAULTS = {
    "line 2: this is not UTF-8": "fine\nsmørrebrød\n".encode("latin-1"),
    "line 1: this is not UTF-8": TEXT.encode("utf-16-le"),
    "line 1: over 1,000,000": b"a" * (MAX_LINE_CHARACTERS + 1),
    "Cannot read": lzma.compress(TEXT.encode())[:-9],
    "holds 2 files": tarred(b"a", b"b"),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_lines(form, tmp_path):
    (path := tmp_path / "a file").write_bytes(FORMS[form])
    assert list(read_lines(path)) == list(enumerate(LINES, 1))


def test_carriage_returns_end_lines_only_in_a_file_without_line_feeds(tmp_path):
    (path := tmp_path / "mac.txt").write_bytes(b"a\rb\r")
    assert list(read_lines(path)) == [(1, "a"), (2, "b")]


@pytest.mark.parametrize("message", FAULTS)
def test_faults_name_the_file_and_cause(message, tmp_path):
    (path := tmp_path / "bad.txt").write_bytes(FAULTS[message])
    with pytest.raises(JaxprobeError, match=message) as raised:
        list(read_lines(path))
    assert "bad.txt" in str(raised.value)


def test_a_file_that_unpacks_to_far_more_than_its_size_is_refused_before_its_end(tmp_path):
    megabyte = gzip.compress(b"a\n" * 2**19)
    (path := tmp_path / "lines.gz").write_bytes(megabyte * 10_000)
    with pytest.raises(JaxprobeError, match="limit of 200 times its size"):
        read_all_lines(path)
    path.write_bytes(megabyte)
    assert len(read_all_lines(path)) == 2**19


@pytest.mark.parametrize(("limit", "value"), [("MAX_BYTES", 6), ("MAX_LINES", 3)])
def test_a_file_held_in_memory_has_limits(tmp_path, monkeypatch, limit, value):
    (path := tmp_path / "lines").write_text("a\nb\nc\n")
    monkeypatch.setattr(text, limit, value)
    assert read_all_lines(path) == ["a", "b", "c"]
    monkeypatch.setattr(text, limit, value - 1)
    with pytest.raises(JaxprobeError, match="past the limit"):
        read_all_lines(path)


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(
    st.lists(st.text("aé\t न\u2028😀", max_size=4)),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.integers(20, 30),
)
def test_lines_do_not_depend_on_where_chunks_end(tmp_path_factory, lines, end, encoding, size):
    lines = ["first", *lines]
    path = tmp_path_factory.getbasetemp() / "chunked"
    path.write_bytes("".join(line + end for line in lines).encode(encoding))
    with mock.patch.object(text, "_CHUNK_BYTES", size):
        assert list(read_lines(path)) == list(enumerate(lines, 1))


def test_a_packed_file_far_past_the_limit_is_refused_from_its_start(tmp_path, monkeypatch):
    packed = gzip.compress("".join(f"{number}\n" for number in range(300_000)).encode())
    (path := tmp_path / "lines.gz").write_bytes(packed * 4)
    monkeypatch.setattr(text, "_SMALL_BYTES", 2**19)
    monkeypatch.setattr(text, "MAX_BYTES", 9 * 10**6)
    assert len(read_all_lines(path)) == 1_200_000
    path.write_bytes(packed + bytes(range(256)) * (len(packed) // 50))  # no unpacker gets so far
    with pytest.raises(JaxprobeError, match="past the limit"):
        read_all_lines(path)
