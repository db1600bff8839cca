import gzip
import json

import numpy as np
import pytest

import jaxprobe
from jaxprobe import JaxprobeError, load_encoder
from jaxprobe.data.sentence import Sentence
from jaxprobe.encoders.base import Readout
from jaxprobe.encoders.given.stored_vectors import StoredVectors, export_sentences
from jaxprobe.system.hashing import digest, file_digest
from tests.support import command
from tests.tiny_models import our_vectors

TEXTS = ["Ja.", 'Tab\tand "quote', " Ja. ", "Нет."]
ROWS = np.arange(12, dtype=np.float32).reshape(4, 3)


@pytest.fixture
def stem(tmp_path):
    export_sentences(tmp_path / "my vectors.txt", map(Sentence, TEXTS))
    return tmp_path / "my vectors"


def encode(name, texts=TEXTS, **options):
    return jaxprobe.encode(f"vectors:{name}", texts, **options)


@pytest.mark.parametrize("array", [ROWS, np.asfortranarray(ROWS), ROWS.astype(">f2")])
def test_rows_are_found_by_text(stem, array):
    assert len(stem.with_suffix(".txt").read_text("utf-8").splitlines()) == 4
    np.save(stem, array)
    layers = encode(f"{stem}.npy", [TEXTS[2], TEXTS[0], TEXTS[2]])
    assert list(layers) == [0]
    np.testing.assert_array_equal(layers[0], ROWS[[2, 0, 2]])


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_layers(stem, save):
    save(stem, layer_1=ROWS, layer_2=3 * ROWS, layer_0=ROWS[:, :2])
    layers = encode(f"{stem}.npz", layers=["all", "mean"])
    for layer, expected in {0: ROWS[:, :2], 1: ROWS, 2: 3 * ROWS, "mean": 2 * ROWS}.items():
        np.testing.assert_array_equal(layers[layer], expected)

    save(stem, layer_4=ROWS, layer_8=-ROWS)
    assert list(encode(f"{stem}.npz")) == [4, 8]
    np.testing.assert_array_equal(encode(f"{stem}.npz", layers="top")[8], -ROWS)
    for absent in (5, "mean"):
        with pytest.raises(JaxprobeError, match="only 4, 8"):
            encode(f"{stem}.npz", layers=absent)


def test_a_json_list_keeps_languages_and_every_character(tmp_path):
    sentences = [Sentence("Ja.", "de"), Sentence("Ja.", "sv"), Sentence(" Zoë\u2028a\rb\n", "en")]
    path = tmp_path / "list.jsonl"
    assert export_sentences(path, sentences * 2) == 3
    assert [Sentence(**json.loads(x)) for x in path.read_text("ascii").splitlines()] == sentences
    np.save(tmp_path / "v.npy", ROWS[:3])
    encoder, only = load_encoder(f"vectors:{tmp_path}/v.npy+sentences={path}"), Readout(0, "max")
    np.testing.assert_array_equal(our_vectors(encoder, sentences[::-1], [only])[only], ROWS[2::-1])
    for row, language in enumerate(["German", "swe"]):
        assert (jaxprobe.encode(encoder, ["Ja."], language=language)[0] == ROWS[row]).all()
    with pytest.raises(JaxprobeError, match=r"lacks 1 of the sentences needed.*'Ja.' \(da\)"):
        encoder.screen([*sentences, Sentence("Ja.", "da")])

    path.write_text('{"text": "Ja.", "language": "de"}\n["Ja."]\n')
    with pytest.raises(JaxprobeError, match="line 2"):
        load_encoder(f"vectors:{tmp_path}/v.npy+sentences={path}")


def test_pairs_conversations_and_line_ends_need_a_json_list(tmp_path):
    talk = [{"role": "user", "content": "a"}]
    sentences = [Sentence("a"), Sentence("a\n"), Sentence("a", text2="b")]
    sentences.append(Sentence("a", messages=(("user", "a"),)))
    for sentence in sentences[1:]:
        with pytest.raises(JaxprobeError, match=r"Name a \.jsonl file"):
            export_sentences(tmp_path / "v.txt", [sentence])
    assert export_sentences(tmp_path / "v.jsonl", sentences) == 4
    np.save(path := tmp_path / "v.npy", ROWS)
    np.testing.assert_array_equal(encode(path, [talk, ("a", "b"), "a\n", "a"])[0], ROWS[::-1])
    for absent in (" a", ("a", "c")):
        with pytest.raises(JaxprobeError, match="must match exactly"):
            encode(path, [absent])


def test_a_list_as_an_editor_saves_it(tmp_path):
    (path := tmp_path / "list.txt.gz").write_bytes(gzip.compress("a\r\n \r\nb".encode("utf-16")))
    np.save(tmp_path / "v.npy", ROWS[:2])
    layers = encode(f"{tmp_path}/v.npy+sentences={path}", ["b", "a"])
    np.testing.assert_array_equal(layers[0], ROWS[[1, 0]])


def test_what_encode_writes_can_be_read_back(tiny_bert, tmp_path):
    (source := tmp_path / "v.txt").write_text("En.\n\u200b\nTo tre.\n", "utf-8")
    out = tmp_path / "v.npz"
    assert command("encode", f"--encoder={tiny_bert}", f"--input={source}", f"--out={out}") == 0
    np.testing.assert_array_equal(encode(out, ["To tre."])[3], np.load(out)["layer_3"][1:])
    assert load_encoder(f"vectors:{out}").screen([Sentence("\u200b")]).empty.all()


def test_changed_files_are_never_served_from_the_cache(stem):
    for rows in (ROWS, -ROWS):
        np.save(stem, rows)
        np.testing.assert_array_equal(encode(f"{stem}.npy")[0], rows)
    stem.with_suffix(".txt").unlink()
    export_sentences(stem.with_suffix(".txt"), map(Sentence, TEXTS[::-1]))
    np.testing.assert_array_equal(encode(f"{stem}.npy")[0], -ROWS[::-1])


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"layer_0": ROWS[:3]}, "has 3 rows, but .* has 4 sentences"),
        ({"layer_0": np.where(ROWS == 7, np.nan, ROWS)}, "NaN .* line 3"),
        ({"layer_0": ROWS, "layer_1": ROWS[:3]}, "differ in their number of rows"),
        ({"layer_0": ROWS[None]}, r"shape \(sentences, width\)"),
        ({"layer_0": ROWS.astype(object)}, "Python objects"),
        ({"first": ROWS, "second": ROWS}, "layer_0, layer_1"),
        ({"layer_0": ROWS, "lines": np.arange(4)}, "from 1 to 4"),
        ({}, "no numbered layer"),
    ],
)
def test_bad_vectors_are_refused(stem, arrays, message):
    np.savez(stem, **arrays)
    with pytest.raises(JaxprobeError, match=message):
        load_encoder(f"vectors:{stem}.npz")


def test_missing_and_damaged_files_are_refused(stem):
    np.save(path := stem.with_name("other.npy"), ROWS)
    with pytest.raises(JaxprobeError, match=r"\+sentences="):
        load_encoder(f"vectors:{path}")
    for content in (path.read_bytes()[:-4], b"", b"0.1 0.2\n"):
        stem.with_suffix(".npy").write_bytes(content)
        with pytest.raises(JaxprobeError, match="Cannot read"):
            load_encoder(f"vectors:{stem}.npy")


def test_export_never_replaces_another_list(stem):
    path = stem.with_suffix(".txt")
    assert export_sentences(path, map(Sentence, TEXTS)) == 4
    with pytest.raises(JaxprobeError, match="lists other sentences"):
        export_sentences(path, map(Sentence, TEXTS[::-1]))
    assert path.read_text("utf-8").startswith("Ja.")
    with pytest.raises(JaxprobeError, match="must end in"):
        export_sentences(stem.with_suffix(".csv"), [])


def test_a_list_and_its_key_hold_only_texts_and_languages(tmp_path):
    export_sentences(listed := tmp_path / "mine.jsonl", [Sentence("Ja.", "de")])
    assert listed.read_text() == '{"text": "Ja.", "language": "de"}\n'
    np.save(path := tmp_path / "mine.npy", np.ones((1, 2)))
    encoder = StoredVectors(path, None)
    assert encoder.fingerprint == digest("vectors", file_digest(path), [["Ja.", "de"]])
    with pytest.raises(JaxprobeError, match="no vectors for words"):
        encoder.screen([Sentence("Ja.", "de", (0, 2))])
