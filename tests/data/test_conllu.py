import bz2
import collections
import io
import lzma

import conllu
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxprobe.data.treebanks import conllu as reader
from jaxprobe.data.treebanks.conllu import Tree, read_conllu
from jaxprobe.errors import JaxprobeError
from tests.support import SHARED, needs_shared

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=50)


def line(number, form, head="_", feats="_"):
    return f"{number}\t{form}\t_\tX\t_\t{feats}\t{head}\tdep\t_\t_\n"


def read(folder, content, skipped=None):
    (path := folder / "sample.conllu").write_bytes(
        content.encode() if isinstance(content, str) else content
    )
    return list(read_conllu(path, collections.Counter() if skipped is None else skipped))


AWKWARD = (
    "# sent_id = 1\n# text = al 10 000 #\n"
    + line("1-2", "al")
    + line(1, "a", 3)
    + line(2, "él", 3)
    + line("2.1", "gone")
    + line(3, "10 000", 0, "Case=Acc,Nom|Number[psor]=Plur|Number=Sing")
    + line(4, "#\u2028\r_", 3)
    + "\n"
    + line("0.1", "gone")
    + line(1, "Yes", 0)
    + "\n"
)


def test_only_words_are_read(tmp_path):
    first, second = read(tmp_path, AWKWARD)
    assert (first.forms, second.forms) == (("a", "él", "10 000", "# _"), ("Yes",))
    assert (first.root, first.children(2, "dep"), first.depths()) == (2, [0, 1, 3], [2, 2, 1, 2])
    assert [first.feature(2, name) for name in ("Case", "Number", "Tense")] == [
        "Acc,Nom",
        "Sing",
        None,
    ]


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: bz2.compress(text.encode()),
        lambda text: text.rstrip(),
        lambda text: text.replace("\n\n", "\n"),
        lambda text: text.replace("\n", "\n\n"),
        lambda text: text.replace("\n", "\t \n"),
        lambda text: text.replace("é", "e\u0301"),
    ],
)
def test_ordinary_files_read_like_clean_ones(tmp_path, save):
    assert read(tmp_path, save(AWKWARD)) == read(tmp_path, AWKWARD)


def test_doubtful_sentences_are_counted(tmp_path):
    skipped = collections.Counter()
    two_roots, unparsed = line(1, "a", 0) + line(2, "b", 0), line(1, "c") + line(2, "d")
    trees = read(tmp_path, two_roots + line(1, "_", 0) + unparsed, skipped)
    assert trees == [Tree(forms, ("X", "X"), ("_", "_")) for forms in (("a", "b"), ("c", "d"))]
    assert skipped == {"without_one_tree": 2, "without_word_forms": 1}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "holds no sentences"),
        ("# only a comment\n", "holds no sentences"),
        (line(1, "_", 2) + line(2, "_", 0), "line 1: every word form is _"),
        (line(1, "a", 0) + line(2, "b", 3) + line(3, "c", 2), "line 2: the tree is cyclic"),
        (line(1, "a", 1), "line 1: the tree is cyclic"),
        (line(1, "a", 0) + line(2, "b", 3), "line 2: the head '3'"),
        (line(1, "a", 0) + line(2, "b"), "line 2: the head '_'"),
        (line(1, "a", 0) + line(3, "b", 1), "line 2: expected word 2"),
        (line(1, " ", 0), "line 1: the word form is empty"),
        (line(1, "a", 0).replace("\t", " "), "line 1: CoNLL-U has 10 tab-separated columns"),
        (line(1, "é", 0).encode("latin-1"), "line 1: this is not UTF-8"),
    ],
)
def test_bad_files_are_refused_by_file_and_line(tmp_path, content, message):
    with pytest.raises(JaxprobeError, match=f"sample.conllu.* {message}"):
        read(tmp_path, content)


@pytest.mark.parametrize("limit", range(13, 24))
def test_sentences_are_whole_wherever_a_batch_ends(tmp_path, monkeypatch, limit):
    expected = read(tmp_path, AWKWARD) * 5
    monkeypatch.setattr(reader, "MAX_SENTENCE_LINES", limit)
    assert read(tmp_path, AWKWARD * 5) == expected
    with pytest.raises(JaxprobeError, match="line 62: the head '9'"):
        read(tmp_path, AWKWARD * 5 + "\n" + line(1, "a", 9))
    with pytest.raises(JaxprobeError, match=f"this sentence has over {limit} lines"):
        read(tmp_path, AWKWARD + "".join(line(word + 1, "a", word) for word in range(30)))


@pytest.mark.parametrize(
    ("token", "words", "expected"),
    [
        ("Anna's", ["Anna", "'s"], ["Anna", "'s"]),
        ("Dárselo", ["dár", "se", "lo"], ["Dár", "se", "lo"]),
        ("im", ["in", "dem"], ["im", "im"]),
    ],
)
def test_words_have_their_own_characters_if_they_spell_their_token(
    tmp_path, token, words, expected
):
    rows = [line(number, word, 1) for number, word in enumerate([*words, "end"], 2)]
    (tree,) = read(tmp_path, line(1, "So", 0) + line(f"2-{len(words) + 1}", token) + "".join(rows))
    assert tree.written == f"So {token} end"
    assert [tree.written[start:end] for start, end in tree.spans] == ["So", *expected, "end"]


@needs_shared
def test_every_word_of_ewts_multiword_tokens_has_its_own_characters():
    path = SHARED / "ud" / "en" / "en_ewt-ud-test.conllu.xz"
    trees = list(read_conllu(path, collections.Counter()))
    assert sum(len(tree.contractions) for tree in trees) == 354
    for tree in trees:
        assert tuple(tree.written[start:end] for start, end in tree.spans) == tree.forms


@st.composite
def trees(draw):
    forms = draw(
        st.lists(st.sampled_from(["a", "#", '"', "я", "1-2", "1.1", "a b"]), min_size=1, max_size=8)
    )
    order = draw(st.permutations(range(len(forms))))
    heads = {word: draw(st.sampled_from(order[:i])) if i else -1 for i, word in enumerate(order)}
    count = len(forms)
    return Tree(
        tuple(forms),
        ("X",) * count,
        ("_",) * count,
        tuple(map(heads.get, range(count))),
        ("dep",) * count,
    )


@seeded
@given(st.lists(trees(), min_size=1, max_size=3), st.randoms(use_true_random=False))
def test_any_trees_are_read_back(tmp_path_factory, expected, rng):
    text = ""
    for tree in expected:
        for number, (form, head) in enumerate(zip(tree.forms, tree.heads, strict=True), 1):
            text += rng.choice(
                ["", "# note\n", line(f"{number}-{number + 1}", "x"), line(f"{number - 1}.1", "x")]
            )
            text += line(number, form, head + 1)
        text += "\n" * rng.randrange(3)
    found = read(tmp_path_factory.getbasetemp(), text)
    assert [tree._replace(contractions=()) for tree in found] == expected


@seeded
@given(st.lists(st.integers(0, 5), min_size=1, max_size=5))
def test_any_heads_give_a_tree_or_a_refusal(tmp_path_factory, heads):
    def reaches_root(word):
        for _ in heads:
            word = heads[word - 1] if 0 < word <= len(heads) else word
        return word == 0

    text = "".join(line(number, "a", head) for number, head in enumerate(heads, 1))
    if all(reaches_root(word) for word in range(1, len(heads) + 1)):
        (tree,) = read(tmp_path_factory.getbasetemp(), text)
        assert bool(tree.heads) == (heads.count(0) == 1)
    else:
        with pytest.raises(JaxprobeError, match=r"cyclic|the head"):
            read(tmp_path_factory.getbasetemp(), text)


@needs_shared
def test_a_real_treebank_reads_as_in_the_conllu_package():
    path = SHARED / "ud" / "fi" / "fi_pud-ud-test.conllu.xz"
    sentences = conllu.parse_incr(io.StringIO(lzma.decompress(path.read_bytes()).decode()))
    for tree, tokens in zip(read_conllu(path, collections.Counter()), sentences, strict=True):
        expected = [
            (
                word["form"],
                word["upos"],
                word["head"] - 1,
                word["deprel"],
                (word["feats"] or {}).get("Number"),
            )
            for word in tokens
            if isinstance(word["id"], int)
        ]
        numbers = [tree.feature(word, "Number") for word in range(len(tree.forms))]
        assert (
            list(zip(tree.forms, tree.upos, tree.heads, tree.deprels, numbers, strict=True))
            == expected
        )
