"""Words and prompts, against transformers' states and its own account of each character's token."""

import io
import random
import re
import shutil

import numpy as np
import pytest
import sentencepiece
import tokenizers
import torch
import transformers

import jaxprobe
from jaxprobe import JaxprobeError
from jaxprobe.data.sentence import Sentence
from jaxprobe.encoders.base import EncoderOptions, Readout
from jaxprobe.encoders.checkpoints.hub import open_checkpoint
from jaxprobe.encoders.loading import open_transformers
from jaxprobe.encoders.names import parse_encoder_name
from jaxprobe.encoders.tokens.tokenizer import make_tokenizer
from jaxprobe.encoders.tokens.tokenizer_files import read_tokenizer
from tests.support import command, devices
from tests.tiny_models import (
    edit_json,
    load,
    our_vectors,
    pooled,
    reference_model,
    reference_vectors,
    save_family,
    save_xlm,
    worst_error,
)

# Bars set off the words. The rest of each text belongs to none.
MARKED = [
    "|Er| |ist| |im| |Haus||.|",
    "|我们||喜欢||茶|。|ฉัน||ชอบ|",
    "|Ja| |🙂| |und||👩‍🔬| |cafe\u0301|",
    "|Мой|  |друг| |\u200b| |не| |пришёл|",
    "|dom| " * 70 + "|Ende|",
]
READOUTS = [
    Readout(layer, pooling)
    for layer in (0, 3)
    for pooling in ("first", "last", "mean", "max", "weighted")
]


def items():
    """Each word; the first again, as for a multiword token; two words at once; and the sentence."""
    for marked in MARKED:
        text, spans = marked.replace("|", ""), []
        for count, word in enumerate(re.finditer(r"\|[^|]+\|", marked)):
            spans.append((word.start() - 2 * count, word.end() - 2 * count - 2))
        for span in [*spans, spans[0], (spans[1][0], spans[2][1]), None]:
            yield Sentence(text, "", span)


@pytest.fixture(scope="module")
def folders(tiny_bert, tiny_xlmr, tmp_path_factory):
    llama = save_family(tmp_path_factory.mktemp("llama"))
    left = shutil.copytree(tiny_bert, tmp_path_factory.mktemp("left") / "model")
    edit_json(left / "tokenizer_config.json", truncation_side="left")
    return {"wordpiece": tiny_bert, "sentencepiece": tiny_xlmr, "bytes": llama, "left": left}


def expected(folder, sentences, prompt, max_tokens):
    """Each item's vectors; or "cut", or "none" for a word without a piece."""
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(folder), reference_model(folder)
    inputs, states = {}, {}
    for text in {sentence.text for sentence in sentences}:
        options = {"truncation": True, "max_length": max_tokens, "return_offsets_mapping": True}
        inputs[text] = tokenizer(prompt + text, **options)
        with torch.no_grad():
            output = model(torch.tensor([inputs[text].input_ids]), output_hidden_states=True)
        states[text] = torch.cat(output.hidden_states).numpy()

    def pieces(encoding, span):
        characters = {len(prompt) + place for place in range(*span)}
        return [
            token
            for token, (start, end) in enumerate(encoding.offset_mapping)
            if characters & {*range(start, end)} and encoding.tokens()[token] not in ("▁", "Ġ")
        ]

    for text, _, span, *_ in sentences:
        tokens = slice(None)
        if span:
            all_of_them = pieces(tokenizer(prompt + text, return_offsets_mapping=True), span)
            if (kept := pieces(inputs[text], span)) == [] or len(kept) < len(all_of_them):
                yield "cut" if all_of_them else "none"
                continue
            tokens = slice(kept[0], kept[-1] + 1)
        yield {key: pooled(states[text][key.layer, tokens])[key.pooling] for key in READOUTS}


@pytest.mark.parametrize(
    ("kind", "backend", "prompt"),
    [
        ("wordpiece", "flax", ""),
        ("sentencepiece", "flax", ""),
        ("sentencepiece", "flax", "query: "),
        ("bytes", "flax", ""),
        ("bytes", "flax", "query: "),
        ("left", "flax", "query: "),
        ("bytes", "torch", "query: "),
        ("left", "torch", ""),
    ],
)
def test_words_and_sentences_match_transformers(folders, kind, backend, prompt):
    encoder = load(folder := folders[kind])
    if backend == "torch":
        checkpoint = open_checkpoint(parse_encoder_name(str(folder)))
        encoder = open_transformers(checkpoint, EncoderOptions(devices(1)))
    encoder, sentences = encoder.with_prompt(prompt), list(items())
    rows = list(expected(folder, sentences, prompt, encoder.max_tokens))
    screening = encoder.screen(sentences)
    is_word = np.array([sentence.span is not None for sentence in sentences])
    assert "cut" in rows and ("none" in rows or kind in ("bytes", "sentencepiece"))
    assert screening.empty.tolist() == [row in ("cut", "none") for row in rows]
    assert (screening.truncated & is_word).tolist() == [row == "cut" for row in rows]

    usable = np.flatnonzero(~screening.empty)
    vectors = our_vectors(encoder, [sentences[index] for index in usable], READOUTS)
    reference = {key: np.stack([rows[index][key] for index in usable]) for key in READOUTS}
    assert worst_error(vectors, reference) < 1e-4
    assert worst_error(vectors, {key: np.roll(reference[key], 1, 0) for key in READOUTS}) > 0.1


def test_a_text_is_run_once_for_all_its_words(tiny_bert):
    encoder = load(tiny_bert)
    our_vectors(
        encoder, [Sentence("ab c", "", span) for span in [(0, 2), (3, 4), None]], READOUTS[:1]
    )
    assert encoder.real_tokens == 5


def save_shifting_tokenizer(folder):
    """SentencePiece's normaliser loses count if it deletes a text's first character."""
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["der Hund ist fine café"]),
        model_writer=(model := io.BytesIO()),
        model_type="char",
        minloglevel=2,
    )
    (folder / "sentencepiece.bpe.model").write_bytes(model.getvalue())
    transformers.XLMRobertaTokenizer.from_pretrained(folder).save_pretrained(folder)


def save_trimming_tokenizer(folder):
    """It trims a space from the offsets of a word that follows a special token, and has none."""
    splitter = tokenizers.ByteLevelBPETokenizer(add_prefix_space=True, trim_offsets=True)
    splitter.train_from_iterator(["der Hund ist"] * 2, show_progress=False, special_tokens=["<s>"])
    backend = tokenizers.Tokenizer.from_str(splitter.to_str())
    transformers.TokenizersBackend(tokenizer_object=backend).save_pretrained(folder)


@pytest.mark.parametrize("save", [save_shifting_tokenizer, save_trimming_tokenizer])
def test_a_word_gets_its_own_pieces_whatever_the_offsets_say(save, tmp_path):
    save(tmp_path)
    tokenizer, draw = make_tokenizer(*read_tokenizer(tmp_path, None), 99), random.Random(0)
    splitter, words = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json")), []
    for _ in range(200):
        text = draw.choice(["", "\x01 ", "\x01\x7f ", "a <s>"])
        spans = []
        for word in draw.choices(["der", "Hund", "ist", "ﬁne", "cafe\u0301", "🙂", "e"], k=4):
            spans.append((len(text), len(text) + len(word)))
            text += word + draw.choice([" ", "  ", " \x01 ", " <s>"])
        words += [Sentence(text, "", span) for span in spans]
    ours, screening = tokenizer.tokenise(words)
    sequences, misled = ours.sequences(), []

    def spelt(ids):
        return splitter.decode(list(ids), skip_special_tokens=False).strip()

    for word, text, first, stop in zip(words, ours.texts, ours.first, ours.stop, strict=True):
        alone = spelt(splitter.encode(word.word, add_special_tokens=False).ids)
        assert spelt(sequences[text][first:stop]) == alone, word
        whole = splitter.encode(word.text)
        claims = zip(whole.ids, whole.offsets, strict=True)
        claimed = [
            piece
            for piece, (start, end) in claims
            if max(start, word.span[0]) < min(end, word.span[1])
        ]
        if spelt(claimed) != alone:
            misled.append(word)
    assert misled or save is save_trimming_tokenizer
    assert not screening.shared.any()
    assert all(tokenizer.keys([word], str) != word.key("") for word in misled)


def test_words_that_share_a_piece_are_marked(folders):
    words = [
        Sentence("a 🙂🙂 bc", "", span) for span in [(0, 1), (2, 3), (3, 4), (2, 4), (5, 6), None]
    ]
    # One unknown piece holds both faces.
    shared = load(folders["wordpiece"]).screen(words).shared
    assert shared.tolist() == [False, True, True, False, False, False]
    assert not load(folders["bytes"]).screen(words[:4]).shared.any()


def test_a_prompt_is_part_of_the_key_and_not_of_the_sentence(tiny_bert):
    plain = load(tiny_bert)
    prompted = plain.with_prompt("ja: ")
    assert plain.with_prompt("") is plain and (plain.prompt, prompted.prompt) == ("", "ja: ")
    assert len({plain.fingerprint, prompted.fingerprint, plain.with_prompt("a").fingerprint}) == 3
    assert plain.with_prompt("a").with_prompt("ja: ").fingerprint == prompted.fingerprint
    screening = prompted.screen([Sentence("\u200b"), Sentence("a"), Sentence("ab")])
    assert (screening.empty.tolist(), screening.tokens.tolist()) == (
        [True, False, False],
        [0, 1, 2],
    )
    reference = reference_vectors(tiny_bert, ["Oui.", "ja: Oui."], 160)[Readout(3, "mean")]
    for prompt, vector in zip(["", "ja: "], reference, strict=True):
        ours = jaxprobe.encode(plain, ["Oui."], layers=3, prompt=prompt)[3]
        np.testing.assert_allclose(ours[0], vector, atol=1e-4)
    with pytest.raises(JaxprobeError, match="leaves no room"):
        plain.with_prompt("a " * 158)


def test_a_function_is_given_the_prompt():
    def lengths(texts):
        return [[len(text)] for text in texts]

    assert jaxprobe.encode(lengths, ["abc"], prompt="q: ")[0].tolist() == [[6]]
    with pytest.raises(JaxprobeError, match="gives no vectors for words"):
        jaxprobe.encode(lengths, ["abc"], spans=[(0, 1)])


def test_words_from_python_and_from_the_command_line(tiny_bert, tmp_path):
    words = [Sentence("Er ist", "", span) for span in [(0, 2), (3, 6)]]
    last = Readout(3, "last")
    reference = np.stack([row[last] for row in expected(tiny_bert, words, "ja ", 160)])
    spans = np.array([(2, 4), (5, 8)])
    options = {"layers": 3, "pooling": "last", "prompt": "ja "}
    vectors = jaxprobe.encode(tiny_bert, ["  Er ist "] * 2, spans=spans, **options)
    np.testing.assert_allclose(vectors[3], reference, atol=1e-4)

    (tmp_path / "in.txt").write_text("\n  Er ist \n\u200b\n", "utf-8")
    (tmp_path / "spans.tsv").write_text("2\t2\t4\n2\t0\t1\n2\t5\t8\n")
    flags = [f"--{name}={value}" for name, value in options.items()]
    flags += [f"--encoder={tiny_bert}", f"--input={tmp_path}/in.txt", f"--out={tmp_path}/out.npz"]
    for source in ("words", tmp_path / "spans.tsv"):
        assert command("encode", *flags, f"--spans={source}") == 0
        with np.load(tmp_path / "out.npz") as arrays:
            assert (arrays["lines"].tolist(), arrays["spans"].tolist()) == ([2, 2], spans.tolist())
            np.testing.assert_allclose(arrays["layer_3"], reference, atol=1e-4)
    (tmp_path / "spans.tsv").write_text("2 5 80\n")
    assert command("encode", *flags, f"--spans={tmp_path}/spans.tsv") == 1


@pytest.mark.parametrize(
    ("spans", "message"),
    [
        ([(2, 2)], "not a stretch"),
        ([(0, 9)], "not a stretch"),
        ([(1, 2)], "has no piece"),
        ([], "0 spans for 1 sentences"),
        ((0, 1), "list of"),
        ([(0.5, 1)], "whole numbers"),
    ],
)
def test_bad_spans_are_refused(tiny_bert, spans, message):
    with pytest.raises(JaxprobeError, match=message):
        jaxprobe.encode(tiny_bert, ["a b"], spans=spans)


def test_a_tokenizer_without_offsets_refuses_words(tmp_path):
    with pytest.raises(JaxprobeError, match="no vectors for words"):
        load(save_xlm(tmp_path)).screen([Sentence("a b", "en", (0, 1))])
