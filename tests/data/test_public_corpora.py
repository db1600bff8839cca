import hashlib
import lzma
import tarfile
import zipfile

import pytest

from jaxprobe import JaxprobeError
from jaxprobe.data.corpora import public as public_corpora
from jaxprobe.data.corpora.files import read_corpus
from jaxprobe.data.io.download import download_table
from jaxprobe.data.labels import features as labels
from jaxprobe.data.labels import glottolog
from tests.support import SHARED, needs_shared

SIB = {
    f"{language}/train.tsv": f"index_id\tcategory\ttext\n7\ttravel\t{text}\n".encode()
    for language, text in (("eng_Latn", "A road."), ("fin_Latn", "Tie."))
}


@pytest.fixture
def serve(server, monkeypatch):
    def serve(name, files):
        with zipfile.ZipFile(server.root / name, "w") as archive:
            for path, content in (files | {"README.md": b""}).items():
                archive.writestr(f"repository-commit/{path}", content)
        monkeypatch.setitem(public_corpora.ARCHIVES, name, f"{server.url}/{name}")

    return serve


def test_sib200_is_fetched_once_and_only_if_it_is_right(serve, server, monkeypatch, tmp_path):
    serve("sib200", {f"data/annotated/{path}": content for path, content in SIB.items()})
    with pytest.raises(JaxprobeError, match="checksum of its sentences differs"):
        public_corpora.fetch_corpus("sib200", downloads := tmp_path / "downloads")
    assert not list(downloads.glob("sib200*"))
    monkeypatch.setattr(public_corpora, "SIB_CHECKSUM", public_corpora.sib_checksum(SIB))
    for _ in range(2):
        corpus = read_corpus(public_corpora.fetch_corpus("sib200", downloads), None)
    assert corpus.parallel("en", "fi") == (["A road."], ["Tie."])
    assert len(server.requested) == 2


def declaration(language, first, second):
    return (
        f'<udhr xmlns="http://efele.net/udhr" iso639-3="{language}" iso15924="Latn">'
        "<preamble><para>Not an article.</para></preamble>"
        f'<article number="1"><title>1</title><para>{first}</para></article><article number="2">'
        f"<orderedlist><listitem><para>{second}</para></listitem></orderedlist></article></udhr>"
    )


def test_the_udhr_takes_its_own_files_whole_and_drops_placeholders(serve, monkeypatch, tmp_path):
    served = {
        "eng": declaration("eng", 'All,\n   "free"', "And [are] equal"),
        "fin": declaration("fin", "Kaikki", "[Missing 2.1]"),
        "deu": declaration("deu", "@", "Und"),
    }
    lines = (
        f"udhr_{name}.xml {public_corpora.udhr_checksum(text.encode())}\n"
        for name, text in served.items()
    )
    (tmp_path / "sums").write_text("".join(lines))
    monkeypatch.setattr(public_corpora, "UDHR_CHECKSUMS", tmp_path / "sums")
    served["fin_old"] = declaration("fin", "Another", "version")
    files = {f"data/udhr/udhr_{name}.xml": text for name, text in served.items()}
    serve("udhr", files | {"data/udhr/udhr_deu.xml": declaration("deu", "Alle", "changed")})
    with pytest.raises(JaxprobeError, match=r"udhr_deu\.xml is missing or its checksum differs"):
        public_corpora.fetch_corpus("udhr", tmp_path)
    serve("udhr", files)
    corpus = read_corpus(public_corpora.fetch_corpus("udhr", tmp_path), None)
    english = ['All, "free"', "And [are] equal"]
    assert corpus.sentences == {"de": ["Und"], "en": english, "fi": ["Kaikki"]}
    assert corpus.parallel("de", "en") == (["Und"], english[1:])


@needs_shared
def test_the_udhr_as_published_gives_every_language(serve, tmp_path):
    with tarfile.open(SHARED / "udhr" / "published-xml.tar.xz") as tar:
        serve("udhr", {file.name: tar.extractfile(file).read() for file in tar if file.isfile()})
    corpus = read_corpus(public_corpora.fetch_corpus("udhr", tmp_path), None)
    cleaned = read_corpus(SHARED / "udhr" / "udhr.tsv.xz", None)
    assert len(corpus.sentences) == 440
    found, expected = (
        {(code, text) for code, texts in own.sentences.items() for text in texts}
        for own in (corpus, cleaned)
    )
    # The cleaned copy has two placeholders left, and lacks the short Chinese article 15.
    assert [text.endswith("not available]") for _, text in expected - found] == [True] * 2
    assert [text.endswith("国籍。") for _, text in found - expected] == [True] * 4


def test_a_table_passes_its_checksum_with_any_line_ends_but_no_other_change(server, tmp_path):
    checksum = hashlib.sha256(b"ID,Value\n1,2\n").hexdigest()
    (server.root / "same").write_bytes(b"ID,Value\r\n1,2\r\n")
    (server.root / "other").write_bytes(b"ID,Value\n1,3\n")
    assert download_table(f"{server.url}/same", tmp_path / "same", checksum).exists()
    with pytest.raises(JaxprobeError, match="its checksum differs"):
        download_table(f"{server.url}/other", tmp_path / "other", checksum)


@needs_shared
def test_the_checksums_are_those_of_the_real_data():
    def content(path):
        return lzma.decompress(path.read_bytes())

    files = {f"{p.parent.name}/{p.stem}": content(p) for p in SHARED.glob("sib200/*/*.tsv.xz")}
    assert public_corpora.sib_checksum(files) == public_corpora.SIB_CHECKSUM
    for url, checksum in (labels._CHECKSUMS | glottolog._CHECKSUMS).items():
        name = next(name for name in ("wals", "grambank", "glottolog") if f"/{name}/" in url)
        (path,) = (SHARED / name).glob(f"{url.rpartition('/')[2]}*")
        table = content(path) if path.suffix == ".xz" else path.read_bytes()
        assert hashlib.sha256(table).hexdigest() == checksum
