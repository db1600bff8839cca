import collections
import random

import pytest

from jaxprobe.building import properties, store, word_order
from jaxprobe.building.builder import Build, build_tasks, with_same_sizes
from jaxprobe.building.matching import (
    BuiltTask,
    Candidate,
    Request,
    Version,
    deal,
    disjoint_splits,
    spread,
)
from jaxprobe.data.treebanks.conllu import Tree
from tests.tasks.building.treebanks import sentence, toy_treebank


def tree_of(words):
    _, forms, upos, feats, heads, deprels = zip(*words, strict=True)
    return Tree(forms, upos, feats, tuple(head - 1 for head in heads), deprels)


def inversions(language, *notations):
    request = Request(language, 10, random.Random(0))
    with store.store_sentences([tree_of(sentence(one)) for one in notations], 0) as sentences:
        return [one.versions[1].text for one in word_order._candidates(sentences, request)]


def coordinated(first, second, end="./PUNCT/2/punct"):
    return f"{first}/2/nsubj ran/VERB/0/root and/CCONJ/5/cc {second}/5/nsubj sat/VERB/2/conj {end}"


@pytest.mark.parametrize(
    ("language", "first", "second", "expected"),
    [
        ("en", "They/PRON", "we/PRON", "We sat and they ran ."),
        ("en", "Mary/PROPN", "we/PRON", "We sat and Mary ran ."),
        ("en", "CEOs/NOUN", "we/PRON", "We sat and CEOs ran ."),
        ("tr", "Işık/NOUN", "ikisi/PRON", "İkisi sat and ışık ran ."),
        ("tr", "İkisi/PRON", "ışık/NOUN", "Işık sat and ikisi ran ."),
        ("ru", "Они/PRON", "мы/PRON", "Мы sat and они ran ."),
        ("hi", "वे/PRON", "हम/PRON", "हम sat and वे ran ."),
    ],
)
def test_casing_does_not_betray_an_inversion(language, first, second, expected):
    assert inversions(language, coordinated(first, second)) == [expected]


def test_the_corpus_tells_which_words_keep_their_capital():
    english = "So/ADV/3/advmod I/PRON/3/nsubj saw/VERB/0/root it/PRON/3/obj"
    assert inversions("en", coordinated("I/PRON", "we/PRON"), english) == ["We sat and I ran ."]
    german = "Die/DET/2/det Katze/NOUN/3/nsubj schläft/VERB/0/root"
    assert inversions("de", coordinated("Hunde/NOUN", "wir/PRON"), german) == [
        "Wir sat and Hunde ran ."
    ]


def test_the_full_stop_stays_last_whichever_clause_it_hangs_from():
    assert inversions("en", coordinated("They/PRON", "we/PRON", "./PUNCT/5/punct")) == [
        "We sat and they ran ."
    ]


@pytest.mark.parametrize(
    "notation",
    [
        coordinated("they/PRON", "we/PRON"),
        coordinated("They/PRON", "we/PRON", "today/NOUN/2/obl ./PUNCT/2/punct"),
        coordinated("They/PRON", "we/PRON", './PUNCT/2/punct "/PUNCT/2/punct'),
        coordinated("They/PRON", "we/PRON", "or/CCONJ/7/cc stood/VERB/5/conj"),
        coordinated("They/PRON", "we/PRON").replace("sat/VERB", "cats/NOUN"),
    ],
)
def test_sentences_that_would_invert_badly_are_left_out(notation):
    assert inversions("en", notation) == []


def test_an_edit_that_gives_a_real_sentence_is_left_out():
    other = (
        coordinated("We/PRON", "they/PRON")
        .replace("ran", "sat")
        .replace("sat/VERB/2", "ran/VERB/2")
    )
    assert inversions("en", coordinated("They/PRON", "we/PRON"), other) == []


def test_a_participle_gives_no_tense_even_where_verb_forms_are_not_marked():
    helped = tree_of(sentence("Er/PRON/3/nsubj wird/AUX/3/aux:pass gesehen/VERB/0/root"))
    assert properties._finite_root(helped) is None
    assert properties._finite_root(tree_of(sentence("Er/PRON/2/nsubj sah/VERB/0/root"))) == 1


def test_a_missing_feature_skips_only_its_task():
    trees = [tree_of(words) for words in toy_treebank(500)]
    trees = [t._replace(feats=tuple(f.replace("Tense", "Aspect") for f in t.feats)) for t in trees]
    build = build_tasks(trees, "eo", 0, 1000)
    assert build.skipped["Tense"] == "no finite root has the feature Tense."
    assert "SubjNum" in build.tasks


def test_a_feature_with_several_values_is_no_label():
    trees = [tree_of(words) for words in toy_treebank(500)]
    trees = [
        t._replace(feats=tuple(f.replace("=Plur", "=Plur,Sing") for f in t.feats)) for t in trees
    ]
    assert "Plur: 0" in build_tasks(trees, "eo", 0, 1000).skipped["SubjNum"]


def test_spaces_inside_forms_never_blur_a_length():
    trees = [tree_of(words) for words in toy_treebank(1500)]
    trees = [Tree(tuple(form.replace("!", "! ?") for form in tree.forms)) for tree in trees]
    build, words = build_tasks(trees, "eo", 0, 1000), {t.text: len(t.forms) for t in trees}
    texts = [
        pair for matched in build.tasks["SentLen"].splits["train"] for pair in enumerate(matched)
    ]
    assert any("! ?" in text for _, text in texts)
    for label, text in texts:
        assert {len(text.split()), words[text]} <= set(range(5 + 4 * label, 9 + 4 * label))
    assert "parts of speech" in build.skipped["BiShift"]
    assert "dependency tree" in build.skipped["TreeDepth"]


def test_tasks_that_need_only_tags_are_the_same_without_heads():
    trees = [tree_of(words) for words in toy_treebank(1500)]
    tagged = [tree._replace(heads=(), deprels=()) for tree in trees]
    whole, partial = (build_tasks(own, "eo", 0, 1000).tasks for own in (trees, tagged))
    assert [partial[name] for name in ("BiShift", "SOMO")] == [whole["BiShift"], whole["SOMO"]]


def test_frequencies_are_the_papers_for_a_large_corpus_and_shrink_with_it():
    with store.store_sentences([], 0) as sentences:
        for words, expected in (10**9, [100, 50_000]), (2 * 10**6, [10, 5000]), (10**4, [1, 25]):
            sentences.counts["words"] = words
            assert [sentences.scaled(100), sentences.scaled(50_000)] == expected


def test_forms_first_met_late_in_a_long_stream_stay_in_one_split():
    rng = random.Random(0)
    # One class is rare, so far more is read than the sample from which forms are assigned.
    rows = [("ab"[rng.random() < 0.05], rng.randrange(2000), number) for number in range(50_000)]
    candidates = (
        Candidate((Version(label, f"{form} {n}", ()),), str(form)) for label, form, n in rows
    )
    splits = disjoint_splits(candidates, "ab", Request("eo", 40, rng))
    assert [len(sets) for sets in splits.values()] == [200, 20, 20]
    forms = [{text.split()[0] for matched in sets for text in matched} for sets in splits.values()]
    assert len(set.union(*forms)) == sum(map(len, forms))
    assert next(candidates, None), "it should stop reading once the splits are full"


def test_every_first_part_of_a_spread_has_each_kinds_share():
    items = spread([(kind, kind) for kind in "a" * 300 + "b" * 100], random.Random(0))
    assert all(abs(collections.Counter(items[:n])["b"] - n / 4) <= 1 for n in range(401))


def test_same_sizes_gives_word_content_the_same_number_of_words():
    def build(language, words, per_word):
        labels = tuple(f"word{n}" for n in range(words))
        sets = [tuple(f"{label} {n}" for label in labels) for n in range(12 * per_word)]
        return Build(language, 0, 1000, {}, {"WC": BuiltTask(labels, deal(sets))}, {})

    without = Build("de", 0, 1000, {}, {}, {"WC": "too few examples."})
    *built, skipped = with_same_sizes([build("en", 60, 2), build("fi", 50, 3), without])
    for task in (one.tasks["WC"] for one in built):
        assert task.sizes == {"train": 1000, "validation": 100, "test": 100}
        assert tuple(text.split()[0] for text in task.splits["test"][-1]) == task.labels
    assert not skipped.tasks


def test_a_language_without_spaces_gets_none_in_any_task():
    trees = [tree_of(words) for words in toy_treebank(900)]
    trees = [tree._replace(unspaced=tuple(range(len(tree.forms) - 1))) for tree in trees]
    tasks = build_tasks(trees, "ja", 0, 1000).tasks
    assert {"SentLen", "BiShift", "Tense", "SOMO"} <= set(tasks)
    texts = [text for task in tasks.values() for texts in task.splits["train"] for text in texts]
    assert not any(" " in text for text in texts)


def test_edits_keep_contractions_and_leave_no_trace_in_the_spacing():
    notation = "On/PRON/2/nsubj va/VERB/0/root à/ADP/5/case le/DET/5/det bar/NOUN/2/obl "
    notation += "et/CCONJ/9/cc l'/DET/8/det eau/NOUN/9/nsubj coule/VERB/2/conj "
    notation += "très/ADV/11/advmod vite/ADV/9/advmod ./PUNCT/2/punct"
    tree = tree_of(sentence(notation))._replace(unspaced=(6, 10), contractions=((2, 3, "au"),))
    assert tree.written == "On va au bar et l'eau coule très vite."
    assert [tree.forms[word] for word in word_order._places(tree)] == ["bar", "coule", "très"]
    with store.store_sentences([tree], 0) as sentences:
        (found,) = word_order._candidates(sentences, Request("fr", 10, random.Random(0)))
    assert found.versions[1].text == "L'eau coule très vite et on va au bar."
