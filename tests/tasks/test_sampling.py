import collections
import lzma

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxprobe import JaxprobeError
from jaxprobe.data.corpora.corpus import CorpusBuilder
from jaxprobe.data.corpora.files import read_corpus
from jaxprobe.data.languages import language_code
from jaxprobe.tasks.paired import draw_sample, remove_translations
from jaxprobe.tasks.typology import PAIRED_LANGUAGES, PAIRS
from tests.support import SHARED, needs_shared

TEXTS = [f"sentence {index}" for index in range(200)]


def drawn(texts, size, fraction=0.1, seed=0):
    sample = draw_sample({"uk": texts}, ["uk"], size, fraction, seed)
    return list(zip(sample.sentences, sample.is_validation, strict=True))


def test_translations_leave_the_test_side_and_german_gives_way():
    builder = CorpusBuilder([*PAIRED_LANGUAGES, "de"])
    for first, second in [
        (("ru", "r1"), ("fr", "direct")),
        (("it", "i1"), ("en", "pivot")),
        (("en", "pivot"), ("fr", "chained")),
        (("pt", "identical"), ("de", "with training")),
        (("fr", "identical"), ("en", "e1")),
        (("fr", "kept"), ("uk", "u1")),
        (("fr", "kept"), ("de", "with test")),
    ]:
        builder.link(builder.add(*first), builder.add(*second))
    texts = remove_translations(builder.build())
    assert {language: kept for language, kept in texts.items() if kept} == {
        "ru": ["r1"],
        "it": ["i1"],
        "pt": ["identical"],
        "fr": ["kept"],
        "uk": ["u1"],
        "de": ["with training"],
    }


@needs_shared
@pytest.mark.slow
def test_the_real_pairs_are_filtered_as_a_plain_search_filters_them():
    folder = SHARED / "tatoeba" / "pairs"
    texts, linked = collections.defaultdict(set), collections.defaultdict(list)
    for path in folder.glob("*.tsv.xz"):
        first, second = map(language_code, path.name[:7].split("-"))
        for line in lzma.decompress(path.read_bytes()).decode().rstrip("\n").split("\n"):
            one, other = (text.strip() for text in line.split("\t"))
            texts[first].add(one)
            texts[second].add(other)
            linked[one].append(other)
            linked[other].append(one)
    reached = frontier = set().union(*(texts[pair.train] for pair in PAIRS))
    while frontier := {other for one in frontier for other in linked[one]} - reached:
        reached = reached | frontier

    kept = remove_translations(read_corpus(folder, PAIRED_LANGUAGES))
    for train, test in PAIRS:
        assert set(kept[train]) == texts[train]
        assert set(kept[test]) == texts[test] - reached
        assert 0 < len(kept[test]) < len(texts[test])


@settings(derandomize=True, deadline=None, database=None, max_examples=30)
@given(st.integers(2, 200), st.floats(0.01, 0.5), st.permutations(TEXTS))
def test_a_larger_sample_extends_a_smaller_in_any_file_order(size, fraction, reordered):
    small = drawn(reordered, size, fraction)
    assert small == drawn(TEXTS, 200, fraction)[:size]
    assert abs(sum(is_validation for _, is_validation in small) - fraction * size) < 1.01


def test_the_sample_is_random_and_seeded():
    numbers = [int(sentence.text.split()[1]) for sentence, _ in drawn(TEXTS, 100)]
    assert np.mean(numbers) == pytest.approx(100, abs=15)
    assert drawn(TEXTS, 100) != drawn(TEXTS, 100, seed=1)


def test_a_missing_language_is_named():
    with pytest.raises(JaxprobeError, match=r"uk \(0\)"):
        drawn([], 10)
