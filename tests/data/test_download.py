import bz2
import tarfile

import pytest

from jaxprobe import JaxprobeError
from jaxprobe.data.corpora.files import read_corpus_files
from jaxprobe.data.corpora.tatoeba import download_sentences
from jaxprobe.data.languages import language_code
from jaxprobe.runs.configs import load_config
from jaxprobe.runs.experiments import load_experiments
from jaxprobe.tasks import paired

CODES = [
    "rus",
    "ukr",
    "dan",
    "swe",
    "ces",
    "pol",
    "por",
    "spa",
    "hin",
    "mar",
    "mkd",
    "bul",
    "ita",
    "fra",
    "deu",
    "eng",
]


@pytest.fixture
def config(server, tmp_path):
    """The paper's config, pointed at a small export in which one Ukrainian sentence is linked."""
    for number, code in enumerate(CODES, 1):
        rows = "".join(f"{number}0{index}\t{code}\t{code} {index}\n" for index in range(5))
        (folder := server.root / "per_language" / code).mkdir(parents=True)
        (folder / f"{code}_sentences.tsv.bz2").write_bytes(bz2.compress(rows.encode()))
    (links := tmp_path / "links.csv").write_text("100\t7777\n7777\t203\n")
    with tarfile.open(server.root / "links.tar.bz2", "w:bz2") as archive:
        archive.add(links, "links.csv")
    return load_config("choenni2022", {"tatoeba_url": server.url, "analyses": ["probe"]})


def test_tatoeba_is_downloaded_once_and_filtered(config, server):
    for _ in range(2):
        sample = paired.load(config).items
        ukrainian = {sentence.text for sentence in sample.sentences if sentence.language == "uk"}
        assert ukrainian == {"ukr 0", "ukr 1", "ukr 2", "ukr 4"}
        assert len(server.requested) == 16


def test_a_broken_download_leaves_no_file_and_the_retry_fetches_only_the_rest(
    config, server, cache_dir
):
    server.broken.add("/links.tar.bz2")
    with pytest.raises(JaxprobeError, match=r"save it as .*links\.tar\.bz2"):
        paired.load(config)
    assert len(list((cache_dir / "downloads" / "tatoeba").glob("[!.]*"))) == 15
    server.broken.clear()
    paired.load(config)
    assert server.requested[16:] == ["/links.tar.bz2"]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [(lambda path: path.unlink(), "404"), (lambda path: path.write_text("<html>"), "other kind")],
)
def test_a_missing_or_wrong_file_is_refused(config, server, spoil, message):
    spoil(server.root / "links.tar.bz2")
    with pytest.raises(JaxprobeError, match=message):
        paired.load(config)


def test_other_languages_are_fetched_when_drawn(config):
    drawing = {"analyses": ["geometry"], "geometry.languages": ["English"]}
    (inputs,) = load_experiments(
        [load_config("choenni2022", drawing | {"tatoeba_url": config.tatoeba_url})]
    )
    assert len(inputs.items.rows_of("en")) == 5


@pytest.mark.parametrize(
    "pair",
    ["zh cmn", "fa pes", "sw swh", "lv lvs", "ms zsm", "no nob", "ne npi", "ku kmr", "Tagalog tgl"],
)
def test_languages_are_fetched_under_the_code_that_tatoeba_files_them_by(server, tmp_path, pair):
    spelling, filed = pair.split()
    (folder := server.root / "per_language" / filed).mkdir(parents=True)
    (folder / f"{filed}_sentences.tsv.bz2").write_bytes(bz2.compress(f"1\t{filed}\tA\n".encode()))
    files = download_sentences(server.url, [code := language_code(spelling)], tmp_path / "here")
    assert read_corpus_files(files, [code]).sentences == {code: ["A"]}
