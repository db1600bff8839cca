"""Minimal pairs as they are published and typed, and the tasks made from them."""

import json
import lzma

import numpy as np
import pandas as pd
import pytest

from jaxprobe import JaxprobeError, run
from jaxprobe.data.task_files.pairs import Pair, read_pairs
from jaxprobe.runs.configs import load_config
from jaxprobe.tasks import minimal_pairs

GOOD, BAD = "The dogs bark.", "The dogs barks."


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(lzma.compress(text.encode()) if path.suffix == ".xz" else text.encode())
    return path


def read(source, **columns):
    return {key[:2]: pairs for key, pairs in read_pairs(source, columns)[0].items()}


def tasks_of(path, **settings):
    return minimal_pairs.load(load_config("minimal_pairs", {"task_data": path, **settings})).tasks


def test_published_layouts(tmp_path):
    blimp = {"sentence_good": GOOD, "sentence_bad": BAD, "linguistics_term": "agreement"}
    blimp |= {"simple_LM_method": True, "pairID": "0"}
    write(tmp_path / "blimp/data/plural.jsonl.xz", f"{json.dumps(blimp)}\n" * 2)
    write(tmp_path / "blimp/published.csv", "paradigm,accuracy\nplural,0.9\n")
    write(tmp_path / "clams/de_evalset/simple.txt", "True\ter ist\nFalse\ter sind\nFalse\ter bin")
    for code in ("deu", "abk"):
        write(tmp_path / f"multi/{code}/data.tsv", f"sen\tverb\twrong_sen\n{GOOD}\tbark\t{BAD}\n")
    assert read(tmp_path) == {
        ("plural", "en"): [Pair(GOOD, BAD)] * 2,
        ("simple", "de"): [Pair("er ist .", "er sind ."), Pair("er ist .", "er bin .")],
        ("data", "de"): [Pair(GOOD, BAD)],
        ("data", "ab"): [Pair(GOOD, BAD)],
    }
    assert read_pairs(tmp_path, {})[1] == ["Skipped published.csv: it has no good and bad columns."]


def test_tables_frames_and_files_of_splits(tmp_path):
    row = {"Right": f" {GOOD} ", "Wrong": BAD, "label": "plural", "start": 5, "end": 9, "group": 7}
    frame, named = pd.DataFrame([row | {"language": "English"}]), {"good": "Right", "bad": "Wrong"}
    expected = Pair(GOOD, BAD, "plural", (4, 8), "7")
    assert read(frame, **named) == {("", "en"): [expected]}
    for split in ("train", "test"):
        write(tmp_path / f"mine/{split}.csv", frame.to_csv(sep=";"))
    both = [expected._replace(split=split) for split in ("test", "train")]
    assert read(tmp_path, **named) == {("mine", "en"): both}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("True\ta\nTrue\tb\nFalse\tc\n", "line 1: each line with True"),
        ("False\ta\nTrue\tb\nFalse\tc\n", "line 1: each line with True"),
        ("good,bad\na,b\nc,\n", "line 3: a pair needs both"),
        ("good,bad,word\na b,a c,a\n", "line 2: the word is 'a', not a position"),
        ("good,bad,word\na b,a c,2\n", "there is no word 2"),
        ("right,wrong\na b,a c\n", "--set columns.good=HEADING"),
    ],
)
def test_faults_are_named(tmp_path, text, message):
    with pytest.raises(JaxprobeError, match=message):
        read(write(tmp_path / "pairs.txt", text))


def test_two_files_are_never_merged_into_one_task(tmp_path):
    for folder in ("first", "second"):
        write(tmp_path / folder / "pairs.csv", "good,bad\na,b\n")
    with pytest.raises(JaxprobeError, match="both hold pairs"):
        read(tmp_path)


@pytest.mark.parametrize(
    ("good", "bad", "expected"),
    [
        (GOOD, BAD, ("bark", "barks")),
        ("Ann hurt herself.", "Ann hurt himself.", ("herself", "himself")),
        ("ils sont jeunes .", "ils est jeune .", ("sont jeunes", "est jeune")),
        ("who had left", "who left", ("had left", "left")),
        ("she left", "she left it", ("left", "left it")),
        ("वह जाता है", "वह जाती है", ("जाता", "जाती")),
        ("他伤了他自己。", "他伤了她自己。", ("他", "她")),
    ],
)
def test_the_words_that_differ(good, bad, expected):
    spans = Pair(good, bad).differing()
    assert (good[slice(*spans[0])], bad[slice(*spans[1])]) == expected


@pytest.mark.parametrize("settings", [{}, {"cross_validate_below": 0}, {"sentences": 30}])
def test_a_pair_and_all_that_share_its_sentences_stay_in_one_split(tmp_path, settings):
    lines = [f"good {number // 2},bad {number}" for number in range(60)]
    (task,) = tasks_of(write(tmp_path / "pairs.csv", "\n".join(["good,bad", *lines])), **settings)
    assert len(task.pairs) == settings.get("sentences", 60)
    texts = np.array([sentence.text for sentence in task.items.sentences])
    for fold in task.folds:
        splits = [set(texts[split.rows]) for split in fold[:3]]
        assert all(splits)
        for pair in task.pairs:
            assert sorted(len(own & {pair.good, pair.bad}) for own in splits) == [0, 0, 2]


def test_labels_are_tidied_and_a_pair_without_one_is_kept(tmp_path):
    text = "good,bad,label\na,b,plural\nc,d,plural\ne,f,Plural\ng,h,\ni,j,singular\n"
    (task,) = tasks_of(write(tmp_path / "pairs.csv", text))
    assert [pair.label for pair in task.pairs] == [*["plural"] * 3, "", "singular"]


def test_transfer_asks_whether_pairs_are_translations(tiny_bert, tmp_path):
    lines = [f"{code} {n},{code} {n}s,{code}" for code in ("en", "de") for n in range(9)]
    path = write(tmp_path / "pairs.csv", "\n".join(["good,bad,language", *lines]))
    with pytest.raises(JaxprobeError, match="translations of each other"):
        run(
            "minimal_pairs",
            task_data=path,
            encoders=[tiny_bert],
            analyses=["transfer"],
            out=tmp_path / "run",
        )
