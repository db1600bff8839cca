"""The model reads what it is given: any string, a pair or a conversation."""

import json
import random
import shutil

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from tokenizers import normalizers, pre_tokenizers, processors

import jaxprobe
from jaxprobe import JaxprobeError
from jaxprobe.data.sentence import Sentence
from jaxprobe.encoders.tokens.tokenizer import make_tokenizer
from jaxprobe.encoders.tokens.tokenizer_files import read_tokenizer
from tests.support import command, sample_texts
from tests.tiny_models import edit_json, load, reference_model, save_family, save_xlm

FRAGMENTS = [
    *[" ", " ", "  ", "\n", "\n\n", "\r\n", "\t", "\u00a0", "\u3000", "\u200b", "\ufeff", "\0"],
    *["[CLS]", "[SEP]", "[MASK]", "<s>", "</s>", "<mask>", "<pad>", "<s", "Answer:", "12", "'s"],
    *["cafe\u0301", "ﬁ", "Мой", "中文", "👩‍🔬", "घर", "der"],
]
TEMPLATE = (
    "{{ bos_token }}{{ strftime_now('%Y') if messages[0].role == 'system' }}"
    "{% for m in messages %}{{ m.role }}: {{ m.content | trim }}.\n{% endfor %}"
    "{{ 'assistant:\n' if add_generation_prompt }}"
)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """It adds a start token, and its chat template has one too."""
    folder = save_family(tmp_path_factory.mktemp("llama"))
    splitter = file_of(folder)
    splitter.post_processor = processors.TemplateProcessing(
        "<s> $A", "<s> $A <s>:1 $B:1", [("<s>", 0)]
    )
    splitter.save(str(folder / "tokenizer.json"))
    edit_json(folder / "tokenizer_config.json", bos_token="<s>")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@pytest.fixture(scope="module")
def folders(tiny_bert, tiny_xlmr, llama):
    return {"wordpiece": tiny_bert, "sentencepiece": tiny_xlmr, "bytes": llama}


def file_of(folder):
    return tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))


def opened(folder, max_tokens=64):
    return make_tokenizer(*read_tokenizer(folder, None), max_tokens)


def our_ids(tokenizer, sentences):
    return [ids.tolist() for ids in tokenizer.token_ids(sentences)]


@torch.no_grad()
def top_states(model, input_ids, **others):
    inputs = {
        name: torch.tensor([row]) for name, row in (others | {"input_ids": input_ids}).items()
    }
    return model(**inputs).last_hidden_state[0].numpy()


def assert_vectors(ours, states, pool=lambda states: states.mean(0)):
    # The states are near 1 in size, and another token changes them by far more than this.
    np.testing.assert_allclose(ours[3], np.stack([pool(one) for one in states]), atol=1e-4)


@pytest.mark.parametrize("kind", ["wordpiece", "sentencepiece", "bytes"])
def test_any_string_gets_the_models_own_vectors(folders, kind):
    folder, draw = folders[kind], random.Random(0)
    splitter, model = file_of(folder), reference_model(folder)
    start, *end = splitter.encode("").ids
    texts = ["Answer:", "Answer:\n", " Answer:", "<s>", "[CLS] der [SEP]", "<s>der</s>", "\n"]
    texts += ["".join(draw.choices(FRAGMENTS, k=draw.randint(1, 6))) for _ in range(150)]
    pieces = {text: splitter.encode(text, add_special_tokens=False).ids for text in texts}
    encoder, states = load(folder), []
    assert encoder.screen([*map(Sentence, texts)]).empty.tolist() == [not pieces[t] for t in texts]
    texts = [text for text in texts if pieces[text]]
    for ids in map(pieces.get, texts):
        ids = ids if ids[0] == start else [start, *ids]
        states.append(top_states(model, ids if ids[-1:] == end else ids + end))
    assert_vectors(jaxprobe.encode(encoder, texts, layers=3), states)
    assert_vectors(
        jaxprobe.encode(encoder, texts, layers=3, pooling="last"), states, lambda s: s[-1]
    )


def test_the_command_and_a_function_keep_outer_spaces(llama, tmp_path):
    texts = [" der", "der", "der\t"]
    (tmp_path / "in.txt").write_bytes("\r\n".join([*texts, " "]).encode())
    flags = [f"--encoder={llama}", f"--input={tmp_path}/in.txt", f"--out={tmp_path}/out.npz"]
    assert command("encode", *flags, "--layers=3") == 0
    model, splitter = reference_model(llama), file_of(llama)
    with np.load(tmp_path / "out.npz") as arrays:
        states = [top_states(model, splitter.encode(text).ids) for text in texts]
        assert_vectors({3: arrays["layer_3"]}, states)
    lengths = jaxprobe.encode(lambda texts: [[len(text)] for text in texts], [" a\n", "a", " "])
    assert lengths[0].tolist() == [[3], [1], [1]]


def test_only_a_text_that_is_read_otherwise_has_another_key(tiny_bert):
    plain = [Sentence("der"), Sentence("a [SEP] b"), Sentence("a b", "", (0, 1))]
    marked = [Sentence("[CLS] der"), Sentence("der [SEP]"), Sentence("[CLS] der", "", (6, 9))]
    encoder = load(tiny_bert)
    is_kept = [encoder.keys([one]) == one.key("") for one in plain + marked]
    assert is_kept == [True] * 3 + [False] * 3
    assert encoder.keys(marked + plain) == b"".join(encoder.keys([one]) for one in marked + plain)


@pytest.mark.parametrize("kind", ["GPT2Tokenizer", "LlamaTokenizer"])
def test_the_file_decides_how_text_is_split(kind, tmp_path):
    texts = ["Room  12 12", " der", "<s>der 12", "der<s> der"]
    splitter = tokenizers.Tokenizer(tokenizers.models.BPE())
    if kind == "GPT2Tokenizer":
        stages = [pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
        splitter.pre_tokenizer = pre_tokenizers.Sequence(stages)
    else:
        stages = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        splitter.normalizer = normalizers.Sequence(stages)
    splitter.train_from_iterator(texts, tokenizers.trainers.BpeTrainer(show_progress=False))
    splitter.add_special_tokens([tokenizers.AddedToken("<s>", normalized=True)])
    splitter.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": kind}))
    expected, ours = [splitter.encode(text).ids for text in texts], opened(tmp_path)
    assert our_ids(ours, [*map(Sentence, texts)]) == expected
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert theirs(texts).input_ids != expected and ours.facts.was_restored


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("kind", ["wordpiece", "sentencepiece", "bytes", "python"])
def test_pairs_are_joined_and_cut_as_in_transformers(folders, kind, side, tmp_path):
    shutil.copytree(folders[kind], tmp_path, dirs_exist_ok=True) if kind in folders else save_xlm(
        tmp_path
    )
    edit_json(tmp_path / "tokenizer_config.json", truncation_side=side)
    theirs, letters = transformers.AutoTokenizer.from_pretrained(tmp_path), "abcdefghiklmnop"
    pairs = [(letters[:a], b and letters[-b:]) for a in range(1, 14) for b in [None, *range(1, 14)]]
    for limit in (15, 16):
        ours, screening = opened(tmp_path, limit).tokenise([Sentence(a, text2=b) for a, b in pairs])
        expected = [theirs(a, b, truncation=True, max_length=limit) for a, b in pairs]
        assert [ids.tolist() for ids in ours.sequences()] == [one.input_ids for one in expected]
        types = [kind for one in expected for kind in one.get("token_type_ids", [])]
        assert types == ([] if ours.type_ids is None else ours.type_ids.tolist())
        whole = [len(theirs(a, b, verbose=False).input_ids) for a, b in pairs]
        assert screening.truncated.tolist() == [length > limit for length in whole]


@pytest.mark.parametrize("kind", ["wordpiece", "sentencepiece"])
def test_pair_vectors_match_transformers(folders, kind):
    folder, texts = folders[kind], sample_texts(1)
    pairs = [
        *zip(texts[:4], texts[4:8], strict=True),
        (texts[0], texts[1] * 9),
        (texts[0], texts[5]),
    ]
    theirs, model = transformers.AutoTokenizer.from_pretrained(folder), reference_model(folder)
    inputs = [theirs(*pair, truncation=True, max_length=160) for pair in [*pairs, texts[:1]]]
    states = [top_states(model, **one) for one in inputs]
    assert_vectors(jaxprobe.encode(folder, [*pairs, texts[0]], layers=3), states)


def test_chat_vectors_match_transformers(llama):
    theirs, model = transformers.AutoTokenizer.from_pretrained(llama), reference_model(llama)

    def said(*turns):
        return [{"role": role, "content": content} for role, content in turns]

    def states(messages):
        is_open = messages[-1]["role"] == "user"
        return top_states(
            model, theirs.apply_chat_template(messages, add_generation_prompt=is_open).input_ids
        )

    encoder, answered = load(llama), said(("user", "Ja?"), ("assistant", "Nein"))
    expected = [states(said(("user", "der"))), states(answered)]
    assert_vectors(jaxprobe.encode(encoder, ["der", answered], layers=3, chat=True), expected)
    rendered = theirs.apply_chat_template(answered, tokenize=False)
    assert_vectors(jaxprobe.encode(encoder, [answered, rendered], layers=3), expected[1:] * 2)
    prompted = jaxprobe.encode(encoder, ["der"], layers=3, chat=True, prompt="Ja ")
    assert_vectors(prompted, [states(said(("user", "Ja der")))])

    # The word stands in the template too, and the template trims the message.
    word = jaxprobe.encode(
        encoder, ["  a user "], spans=[(4, 9)], layers=3, chat=True, pooling="last"
    )
    last = len(theirs("<s>user: a user", add_special_tokens=False).input_ids) - 1
    assert_vectors(word, [states(said(("user", "a user")))], lambda states: states[last])


def test_a_template_is_part_of_the_key_and_the_date_is_not(llama, tmp_path):
    edited = shutil.copytree(llama, tmp_path / "edited")
    (edited / "chat_template.jinja").write_text(TEMPLATE + " ")
    first, second = load(llama), load(edited)
    talk = [Sentence("a", messages=(("system", "a"),))]
    assert first.fingerprint == second.fingerprint and first.keys(talk) != second.keys(talk)
    assert (
        len({first.fingerprint, first.with_chat().fingerprint, second.with_chat().fingerprint}) == 3
    )
    assert (
        first.with_chat().with_prompt("a").fingerprint
        == first.with_prompt("a").with_chat().fingerprint
    )
    assert (
        file_of(llama).decode(our_ids(first.tokenizer, talk)[0]) == "2024system: a.\nassistant:\n"
    )


@pytest.mark.parametrize(
    ("kind", "given", "options", "message"),
    [
        ("wordpiece", "a", {"chat": True}, "no chat template"),
        ("wordpiece", ("a", ""), {}, "gives no tokens"),
        ("wordpiece", ["a", "b"], {}, "a tuple of two strings"),
        ("wordpiece", "a\ud800", {}, "not valid Unicode"),
        ("bytes", "", {"chat": True}, "gives no tokens"),
        ("bytes", ("a", "b"), {"chat": True}, "takes no pair"),
        ("bytes", [{"role": "user", "content": "a"}], {"spans": [(0, 1)]}, "list of messages"),
        ("function", ("a", "b"), {}, "no pairs"),
        ("function", "a", {"chat": True}, "chat is only for"),
    ],
)
def test_what_cannot_be_read_is_refused(folders, kind, given, options, message):
    encoder = folders.get(kind, lambda texts: np.ones((len(texts), 2)))
    with pytest.raises(JaxprobeError, match=message):
        jaxprobe.encode(encoder, [given], **options)


def test_a_site_from_python_and_from_the_command_line(llama, tmp_path):
    model, added = reference_model(llama), []
    model.layers[2].mlp.register_forward_hook(lambda *call: added.append(call[2][0].numpy()))
    top_states(model, file_of(llama).encode("der").ids)
    assert_vectors(jaxprobe.encode(llama, ["der"], site="mlp"), added)
    (tmp_path / "in.txt").write_text("der")
    flags = [f"--encoder={llama}", f"--input={tmp_path}/in.txt", f"--out={tmp_path}/out.npz"]
    assert command("encode", *flags, "--site=mlp", "--layers=3") == 0
    with np.load(tmp_path / "out.npz") as arrays:
        assert_vectors({3: arrays["layer_3"]}, added)


def test_lots_taken_after_one_screen_are_those_taken_alone(tiny_xlmr):
    sentences, tokenizer = [*map(Sentence, sample_texts(4))], opened(tiny_xlmr)
    lots = [sentences[::3], sentences[10:40], [Sentence("new"), *sentences[:5]], sentences]
    expected = [our_ids(opened(tiny_xlmr), lot) for lot in lots]
    tokenizer.screen(sentences)
    assert [our_ids(tokenizer, lot) for lot in lots] == expected


@pytest.mark.real_weights
def test_a_real_chat_model_reads_its_template_to_the_end():
    try:
        encoder = load("HuggingFaceTB/SmolLM2-135M-Instruct", 1)
    except JaxprobeError as error:
        pytest.skip(str(error))
    folder, talk = encoder.checkpoint.folder, [{"role": "user", "content": "Room  12?"}]
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    text = theirs.apply_chat_template(talk, add_generation_prompt=True, tokenize=False)
    expected = top_states(reference_model(folder), file_of(folder).encode(text).ids)[-1]
    for given in (text, talk):
        [ours] = jaxprobe.encode(encoder, [given], layers="top", pooling="last")[encoder.depth]
        error = np.abs(ours - expected).max() / np.abs(expected).max()
        print(f"{error:.1e}")
        assert error < 1e-4
