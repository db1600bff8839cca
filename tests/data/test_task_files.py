import gzip
import itertools

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxprobe import JaxprobeError
from jaxprobe.data.task_files.examples import Example
from jaxprobe.data.task_files.finding import find_tasks

EXPECTED = {
    "train": [Example('He said " no', "O"), Example("a\u2028b", "I")],
    "validation": [Example("NA", "O")],
    "test": [Example("last one", "I")],
}
SENTEVAL = 'tr\tO\textra\tHe said " no\ntr\tI\ta\u2028b\nva\tO\tNA\nte\tI\tlast one\n'
TABLE = 'Label,Text,split\nO,"He said "" no",train\nI,a\u2028b,TRAIN\nO,NA,dev\nI,last one,test'


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)


def tasks_of(folder, files, named="."):
    write(folder, files)
    return {task[:2]: task.read().splits for task in find_tasks(folder / named)}


@pytest.mark.parametrize(
    ("files", "key"),
    [
        ({"fi/bigram_shift.txt": SENTEVAL}, ("BiShift", "fi")),
        ({"probing/bigram_shift.txt": SENTEVAL.replace("\n", "\r\n")}, ("BiShift", "co")),
        ({"bigram_shift.txt.gz": gzip.compress(SENTEVAL.encode("utf-8-sig"))}, ("BiShift", "co")),
        ({"mine.csv": TABLE.encode("utf-16")}, ("mine", "und")),
        (
            {
                "tr/bigram_shift/tr.txt": 'He said " no\tO\na\u2028b\tI',
                "tr/bigram_shift/va.txt": "NA\tO\n\n",
                "tr/bigram_shift/te.txt": "last one\tI",
            },
            ("BiShift", "tr"),
        ),
    ],
)
def test_every_format_gives_the_same_examples(tmp_path, files, key):
    assert tasks_of(tmp_path, files) == {key: EXPECTED}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"fi/a.txt": SENTEVAL + "xx\tO\ttext"}, r"a\.txt, line 5: expected tr"),
        ({"fi/a.txt": SENTEVAL.replace("\n", "\t\n")}, "after its last tab"),
        ({"fi/a.txt": ""}, "is empty"),
        ({"fi/tense/te.txt": "no label"}, "line 1: expected a sentence"),
        ({"a.csv": "text,label,split\na,b,other"}, "line 2: the split is 'other'"),
        ({"fi/a.txt": SENTEVAL, "fi/a.csv": TABLE}, "both hold a in fi"),
        ({"fi/a.txt": SENTEVAL, "fi/tasks.json": '{"format_version": 2}'}, "format version 2"),
        ({"notes.md": "nothing"}, "holds no sentence tasks"),
    ],
)
def test_bad_files_are_refused(tmp_path, files, message):
    with pytest.raises(JaxprobeError, match=message):
        tasks_of(tmp_path, files)


def read_only(folder, files, named=".", **options):
    write(folder, files)
    (source,) = find_tasks(folder / named, **options)
    return source.read()


def labelled(labels):
    return {"t.csv": "text,label\n" + "".join(f'row {n},"{x}"\n' for n, x in enumerate(labels))}


def test_a_folder_of_splits_is_one_task(tmp_path):
    files = {f"cr/{name}.csv": f"text,label\n{name},a\n" for name in ("train", "valid", "test")}
    splits = {"train": "train", "validation": "valid", "test": "test"}
    expected = {("cr", "und"): {split: [Example(text, "a")] for split, text in splits.items()}}
    assert tasks_of(tmp_path / "in", files, "cr") == expected


def test_a_parent_folder_gives_the_language_only_among_other_languages(tmp_path):
    assert list(tasks_of(tmp_path, {"in/cr/a.csv": TABLE}, "in/cr/a.csv")) == [("a", "und")]
    assert list(tasks_of(tmp_path, {"in/fi/a.csv": TABLE}, "in/fi/a.csv")) == [("a", "fi")]


def test_languages_in_a_tasks_folder_are_read_only_when_asked(tmp_path):
    table = "index_id\tcategory\ttext\n7\tsports\tA\n"
    files = {f"topic/{name}/test.tsv": table for name in ("zho_Hans", "zho_Hant", "ceb_Latn")}
    write(tmp_path, files | {"topic/fin_Latn/train.tsv": b"\xff"})
    sources = find_tasks(tmp_path / "topic", {"label": "category"})
    assert [source[:2] for source in sources] == [
        ("topic", code) for code in ("ceb", "fi", "zh-Hans", "zh-Hant")
    ]
    only_test = {"train": [], "validation": [], "test": [Example("A", "sports", group="7")]}
    assert (sources[3].read().splits, sources[3].text_language) == (only_test, "zh")
    with pytest.raises(JaxprobeError, match=r"index_id, category, text.*columns\.label="):
        find_tasks(tmp_path / "topic")[0].read()


def test_word_tasks(tmp_path):
    files = {
        "morphology/case_noun/Finnish/dev.tsv": "on talo ja talo\ttalo\t3\tNom\n",
        "pos/English/dev": "I\tPRON\nran\tVERB\n\nGo\tVERB\n",
        "published.csv": "task,accuracy\nPOS,1\n",
    }
    found = {key: splits["validation"] for key, splits in tasks_of(tmp_path, files).items()}
    words = [("I ran", "PRON", (0, 1)), ("I ran", "VERB", (2, 5)), ("Go", "VERB", (0, 2))]
    assert found == {
        ("POS", "en"): [Example(*word) for word in words],
        ("case_noun", "fi"): [Example("on talo ja talo", "Nom", (11, 15))],
    }
    for named in ("pos", "pos/English"):
        assert list(tasks_of(tmp_path, {}, named)) == [("POS", "en")]
    with pytest.raises(JaxprobeError, match="line 1: word 0, counted from 0, is not 'b'"):
        read_only(tmp_path, {"bad/fi/test.tsv": "a b\tb\t0\tx"}, "bad")


@settings(derandomize=True, deadline=None, database=None, max_examples=30)
@given(st.lists(st.text('aé,"😀', min_size=1, max_size=3), min_size=1), st.data())
def test_a_span_is_its_word_however_it_is_given(tmp_path_factory, words, data):
    index = data.draw(st.integers(0, len(words) - 1))
    before = "  " + "".join(f"{word}  " for word in words[:index])
    row = {"s": before + " ".join(words[index:]), "y": "x", "at": index, "from": len(before)}
    frame = pd.DataFrame([row | {"to": len(before) + len(words[index])}])
    frame.to_csv(path := tmp_path_factory.getbasetemp() / "words.csv")
    for source, place in itertools.product(
        [frame, path], [{"word": "at"}, {"start": "from", "end": "to"}]
    ):
        (task,) = find_tasks(source, {"text": "s", "label": "y"} | place)
        span = (len(before), len(before) + len(words[index]))
        assert task.read().unsplit == [Example(row["s"], "x", span)]


def test_columns_that_are_not_used_are_named(tmp_path):
    with pytest.raises(JaxprobeError, match=r"the word is 'b', not a position.*columns\.word="):
        read_only(tmp_path, {"t.csv": "id,text,word,position,label\n1,a b,b,1,x"})
    data = read_only(tmp_path, {}, columns={"word": ""})
    assert data.unsplit == [Example("a b", "x")]
    assert "not used: word, position." in data.notices[0]
    data = read_only(tmp_path, {}, columns={"word": "position"})
    assert data.unsplit == [Example("a b", "x", (2, 3))]
    with pytest.raises(JaxprobeError, match="names the columns text and label and speaker"):
        read_only(tmp_path, {}, columns={"group": "speaker"})
    with pytest.raises(JaxprobeError, match="line 2: there is no word 2"):
        read_only(tmp_path, {"t.csv": "text,word,label\na b,2,x"})


@pytest.mark.parametrize(
    ("labels", "objective", "expected"),
    [
        (["0", "1", "1.0", "1.0", "NA", "#N/A"], "classes", ["0", "1", "1", "1"]),
        (["Past", "past", "past", "Pres"], "classes", ["past", "past", "past", "Pres"]),
        (["EU", "NA", "AS"], "classes", ["EU", "NA", "AS"]),
        (["0.5", "1.0", "1.5"] * 3, "classes", ["0.5", "1.0", "1.5"] * 3),
        (["0,37", "−2", "1e3", "NaN"], "numbers", ["0.37", "-2.0", "1000.0"]),
    ],
)
def test_labels_as_people_type_them(tmp_path, labels, objective, expected):
    data = read_only(tmp_path, labelled(labels), objective=objective)
    assert [example.label for example in data.unsplit] == expected
    assert bool(data.notices) == (labels != expected)


@pytest.mark.parametrize(
    ("labels", "objective", "message"),
    [
        (["0.37", "2.9", "1.4"], "classes", "--set objective=numbers"),
        (range(60), "classes", "--set objective=numbers"),
        (["1", "high"], "numbers", "'high', which is not a number"),
        (["1", "inf"], "numbers", "'inf', which is not a number"),
        (["1,234", "980"], "numbers", "thousands or decimals"),
    ],
)
def test_labels_that_do_not_suit_the_objective_are_refused(tmp_path, labels, objective, message):
    with pytest.raises(JaxprobeError, match=message):
        read_only(tmp_path, labelled(labels), objective=objective)


@pytest.mark.parametrize(("trained", "tested"), [("0", 0), ("-1", 1)])
def test_hidden_test_labels_are_no_class(tmp_path, trained, tested):
    table = f"text,label,split\na,{trained},train\nb,1,train\nc,-1,test"
    data = read_only(tmp_path, {"t.csv": table})
    assert (len(data.splits["test"]), len(data.notices)) == (tested, 1 - tested)


def test_a_data_frame_with_gaps_and_languages():
    frame = pd.DataFrame({"text": [*"abcd"], "label": [1, None, 2, 1]})
    frame["language"] = ["de", "de", "deu_Latn", "sr-Latn"]
    german, serbian = find_tasks(frame)
    assert (german.language, serbian.language) == ("de", "sr")
    assert german.read().unsplit == [Example("a", "1"), Example("c", "2")]
    assert german.read().skipped == {"unlabelled": 1}
