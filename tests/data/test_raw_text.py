import bz2
import html
import itertools
import json
import lzma
import sys
import textwrap

import pytest

from jaxprobe.data.treebanks.raw_text import Parser, read_paragraphs
from jaxprobe.errors import JaxprobeError
from tests.support import SHARED, command, needs_shared
from tests.tasks.building.rules import read_record, read_rows

PARAGRAPHS = [
    "Salt & pepper stood on the table. "
    + "Nobody had touched either of them for some days. " * 6
    + "Why?",
    "A second paragraph follows <here>.",
]


def as_documents(paragraphs):
    body = "\n".join(html.escape(text, quote=False) for text in paragraphs)
    return (
        f'<doc id="1" url="?curid=1" title="A "long" title">\nA "long" title\n\n{body}\n\n</doc>\n'
    )


def as_json(paragraphs):
    body = "\n".join(html.escape(text, quote=False) for text in paragraphs)
    return "".join(json.dumps({"id": "1", "title": "Title", "text": t}) + "\n" for t in ("", body))


@pytest.mark.parametrize(
    "layout",
    [
        "\n".join,
        lambda texts: "\ufeff\r\n" + "\r\n\r\n".join(texts).replace(" of ", "\u2028of\t"),
        lambda texts: "\n\n".join(textwrap.fill(text, 60) for text in texts),
        lambda texts: as_documents(texts[:1]) + as_documents(texts[1:]),
        as_json,
    ],
)
def test_every_layout_gives_the_same_paragraphs(tmp_path, layout):
    (path := tmp_path / "wiki_00.bz2").write_bytes(bz2.compress(layout(PARAGRAPHS).encode()))
    assert list(read_paragraphs(path)) == PARAGRAPHS


def test_one_sentence_a_line_is_not_taken_for_wrapped_text(tmp_path):
    lines = [f"This is line number {number}." for number in range(20)]
    (path := tmp_path / "lines.txt").write_text("\n".join(lines))
    assert list(read_paragraphs(path)) == lines


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (" \n\n", "is empty"),
        ('{"text": "Fine."}\n{"text": "Cut sh', "line 2: expected a JSON object"),
        ('{"title": "No text"}', "line 1: expected a JSON object"),
        ("<mediawiki>\n", "Run WikiExtractor"),
    ],
)
def test_bad_text_is_refused(tmp_path, content, message):
    (path := tmp_path / "text").write_text(content)
    with pytest.raises(JaxprobeError, match=message):
        list(read_paragraphs(path))


def test_a_missing_or_damaged_model_and_a_missing_extra_are_refused(tmp_path, monkeypatch):
    with pytest.raises(JaxprobeError, match="no UDPipe model"):
        Parser(tmp_path / "en.udpipe", "en")
    (tmp_path / "en.udpipe").write_text("<html>Not found</html>")
    with pytest.raises(JaxprobeError, match="damaged"):
        Parser(tmp_path / "en.udpipe", "en")
    monkeypatch.setitem(sys.modules, "sacremoses", None)
    with pytest.raises(JaxprobeError, match=r"\.\[udpipe\]"):
        Parser(tmp_path / "en.udpipe", "en")


@pytest.fixture(scope="module")
def blocks():
    content = (SHARED / "ud" / "en" / "en_pud-ud-test.conllu.xz").read_bytes()
    return lzma.decompress(content).decode().strip().split("\n\n")


def train(path, blocks, tokenizer, tagger, parser):
    from ufal import udpipe

    reader, error = udpipe.InputFormat.newConlluInputFormat(), udpipe.ProcessingError()
    reader.setText(
        "".join(f"{block}\n\n" for block in blocks)
        .replace("# newdoc", "#")
        .replace("# newpar", "#")
    )
    sentences = udpipe.Sentences()
    while reader.nextSentence(sentence := udpipe.Sentence(), error):
        sentences.push_back(sentence)
    model = udpipe.Trainer.train(
        "morphodita_parsito", sentences, udpipe.Sentences(), tokenizer, tagger, parser, error
    )
    assert not error.occurred(), error.message
    path.write_bytes(model)
    return path


TOKENIZER = "epochs=1;dimension=16;segment_size=10;batch_size=20;learning_rate=0.01"
TAGGER = "iterations=1;use_lemma=0;provide_lemma=0;use_xpostag=0;provide_xpostag=0"


@pytest.fixture(scope="module")
def model(blocks, tmp_path_factory):
    path = tmp_path_factory.mktemp("udpipe") / "en.udpipe"
    return train(
        path,
        blocks[:60],
        TOKENIZER,
        TAGGER,
        "iterations=1;embedding_form=8;hidden_layer=10;structured_interval=0",
    )


@needs_shared
def test_text_is_segmented_tokenised_by_moses_and_parsed(model):
    text = "The firm didn't pay R&D costs in time. The plan was good, as it said. The end."
    first, second, third = Parser(model, "en").trees(text, range(5, 29))
    assert first.text == "The firm didn 't pay R & D costs in time ."
    assert first.written == "The firm didn't pay R&D costs in time."
    assert second.text == "The plan was good , as it said ."
    assert (first.upos[0], first.upos[-1], min(first.depths())) == ("DET", "PUNCT", 1)
    assert third.forms == ("The", "end", ".") and not third.heads


@needs_shared
def test_a_model_without_a_parser_is_refused_at_once(model, blocks, tmp_path):
    path = train(tmp_path / "tagger.udpipe", blocks[:5], *[f"from_model=file:{model}"] * 2, "none")
    with pytest.raises(JaxprobeError, match="cannot tag and parse"):
        Parser(path, "en")


@needs_shared
def test_tasks_are_built_from_wikiextractor_output(model, blocks, tmp_path):
    texts = iter(block.split("# text = ")[1].split("\n")[0] for block in blocks[120:520])
    paragraphs = [" ".join(itertools.islice(texts, 4)) for _ in range(100)]
    (tmp_path / "wiki" / "AA").mkdir(parents=True)
    (tmp_path / "wiki" / "AA" / "wiki_00").write_text(as_documents(paragraphs[:50]), "utf-8")
    (tmp_path / "wiki" / "AA" / "wiki_01").write_text(as_json(paragraphs[50:]), "utf-8")
    flags = [f"--input={tmp_path / 'wiki'}", "--language=en", f"--out={tmp_path / 'out'}"]
    assert command("build_tasks", *flags, f"--udpipe_model={model}") == 0
    # The tiny model misses some boundaries, but without it there would be 100 sentences.
    assert 300 < read_record(tmp_path / "out" / "en")["corpus"]["sentences"] < 500
    squeezed = "".join("".join(paragraphs).split())
    for _, label, text in read_rows(tmp_path / "out" / "en", "BiShift"):
        assert ("".join(text.split()) in squeezed) == (label == "O")
    assert command("audit", tmp_path / "out") == 0
