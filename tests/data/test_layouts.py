"""Task tables in each layout that publishers use, with model-written rows."""

import collections
import datetime
import hashlib
import http.server
import json
import threading
import types
import urllib.parse
import zipfile

import pandas as pd
import pytest

from jaxprobe import JaxprobeError
from jaxprobe.data.io import hub
from jaxprobe.data.task_files.examples import Example
from jaxprobe.data.task_files.finding import find_tasks
from jaxprobe.data.treebanks.tasks import find_treebank_tasks
from tests.data.test_task_files import labelled, read_only, write

TEXTS = ["Answer:\n", "Answer:", " Answer:", "Answer: ", 'a, "b"\r\nc\u2028d', "007", "null"]
FRAME = pd.DataFrame({"text": TEXTS, "label": [0, 1, 0, 1, 0, 1, 0]})
EXAMPLES = [Example(text, str(number % 2)) for number, text in enumerate(TEXTS)]
SAVERS = {
    "t.csv": lambda path: FRAME.to_csv(path, index=False),
    "t.tsv": lambda path: FRAME.to_csv(path, index=False, sep="\t", lineterminator="\r\n"),
    "t.jsonl.gz": lambda path: FRAME.to_json(path, orient="records", lines=True, force_ascii=False),
    "t.json": lambda path: FRAME.to_json(path, orient="records", indent=2),
    "columns.json": FRAME.to_json,
    "split.json": lambda path: FRAME.to_json(path, orient="split"),
    "index.json": lambda path: FRAME.to_json(path, orient="index"),
    "table.json": lambda path: FRAME.to_json(path, orient="table"),
    "lists.json": lambda path: path.write_text(json.dumps(FRAME.to_dict("list"))),
    "t.parquet": FRAME.to_parquet,
}


def lines(*objects):
    return "".join(f"{json.dumps(one)}\n" for one in objects)


def found(folder, files, named=".", **options):
    write(folder, files)
    return {task[:2]: task.read() for task in find_tasks(folder / named, **options)}


def texts_by_split(data):
    return {split: [row.text for row in rows] for split, rows in data.splits.items() if rows}


@pytest.mark.parametrize("name", SAVERS)
def test_every_format_keeps_the_text_exactly(tmp_path, name):
    SAVERS[name](tmp_path / name)
    assert find_tasks(tmp_path / name)[0].read().unsplit == EXAMPLES
    if name.startswith("t."):
        assert read_only(tmp_path, {}).unsplit == EXAMPLES


def test_padding_goes_only_where_the_header_shows_it(tmp_path):
    padded = 'label , text  \nx     , a b   \ny     , " c, d " \n'
    assert [row.text for row in read_only(tmp_path, {"t.csv": padded}).unsplit] == ["a b", " c, d "]
    typed = 'label,text\nx, a b \ny, "c, d"\n'
    assert [row.text for row in read_only(tmp_path, {"t.csv": typed}).unsplit] == [" a b ", "c, d"]


def test_a_data_frame_a_dataset_and_a_dict_of_them():
    def dataset(frame):
        classes = types.SimpleNamespace(names=["no", "yes"])
        return types.SimpleNamespace(to_pandas=lambda: frame, features={"label": classes})

    assert find_tasks(FRAME)[0].read().unsplit == EXAMPLES
    splits = {"test": dataset(FRAME[:2]), "train": dataset(FRAME[2:5].assign(label=[1, -1, 0]))}
    data = find_tasks(splits)[0].read()
    assert data.splits["test"] == [Example(TEXTS[0], "no"), Example(TEXTS[1], "yes")]
    assert data.splits["train"] == [Example(TEXTS[2], "yes"), Example(TEXTS[4], "no")]


@pytest.mark.parametrize(
    ("table", "word"),
    [
        ('text,start,end,label\r\n"Hi.\r\nSo.\r\nThe dog ran.",14,17,N\r\n', "dog"),
        ("text,word,label\n 10\u00a0000 dogs\u00a0! ran,2,N\n", "ran"),
        ("text,start,end,label\n  a dog,3,7,N\n", "dog"),
    ],
)
def test_positions_count_the_text_as_it_is_written(tmp_path, table, word):
    (row,) = read_only(tmp_path, {"t.csv": table}).unsplit
    assert row.text[slice(*row.span)] == word


@pytest.mark.parametrize("cell", ["#N/A", "", "-1", "1.5"])
def test_one_bad_position_is_refused_by_its_line(tmp_path, cell):
    with pytest.raises(JaxprobeError, match="line 3: the word is"):
        read_only(tmp_path, {"t.csv": f"text,word,label\na b,1,x\nc d,{cell},y\n"})


def numbers(folder, cells, delimiter):
    rows = "".join(f'row {n}{delimiter}"{cell}"\n' for n, cell in enumerate(cells))
    data = read_only(folder, {"t.csv": f"text{delimiter}label\n{rows}"}, objective="numbers")
    return [float(row.label) for row in data.unsplit]


@pytest.mark.parametrize(
    ("cells", "delimiter", "expected"),
    [
        (["1.250", "950", "12.500", "3,5"], ";", [1250, 950, 12500, 3.5]),
        (["1,250.75", "1,250", "12,34,567", "?"], ",", [1250.75, 1250, 1234567]),
        (["1 250,75", "1\u202f250", "1'250", "1,250"], ";", [1250.75, 1250, 1250, 1.25]),
        (["1.250", "950", "1700000001.25"], ",", [1.25, 950, 1700000001.25]),
        (["5.000", "3.800"], ",", [5, 3.8]),
        (["2020-07-02", "1999-01-01T01:00:00+01:00", "1850"], ",", [2020.5, 1999, 1850]),
        (["02/07/2020", "31/12/2020"], ",", [2020.5, 2020 + 365 / 366]),
        (["2.7.2020", "2 July 2020"], ";", [2020.5, 2020.5]),
    ],
)
def test_numbers_and_dates_keep_their_values(tmp_path, cells, delimiter, expected):
    assert numbers(tmp_path, cells, delimiter) == expected


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["1.250", "950"], "thousands or decimals"),
        (["1.250", "3,5", "2.5"], "thousands or decimals"),
        (["01/02/2020", "03/04/2020"], "day or its month first"),
        (["1.2.3"], "not a number"),
        (["2020-07-02", "44014"], "'44014' among dates"),
    ],
)
def test_numbers_and_dates_with_two_readings_are_refused(tmp_path, cells, message):
    with pytest.raises(JaxprobeError, match=message):
        numbers(tmp_path, cells, ";")


@pytest.mark.parametrize(
    "labels",
    [["?", ".", "!"], ["nan", "eng"], ["-", "neutral", "entailment"], ["-1", "0", "1", "2"]],
)
def test_a_label_that_could_be_a_gap_is_asked_about(tmp_path, labels):
    with pytest.raises(JaxprobeError, match="missing_labels="):
        read_only(tmp_path, labelled(labels))
    for missing, kept in (([], labels), (labels[:1], labels[1:])):
        data = read_only(tmp_path, {}, missing_labels=missing)
        assert [row.label for row in data.unsplit] == kept


def test_labels_that_differ_in_case(tmp_path):
    letters = ["I", "I", "I", "i", "None", "+", "-"]
    assert [row.label for row in read_only(tmp_path, labelled(letters)).unsplit] == letters
    with pytest.raises(JaxprobeError, match="could be one class or two"):
        read_only(tmp_path, labelled(["US", "us"]))
    assert [row.label for row in read_only(tmp_path, {}, missing_labels=[]).unsplit] == ["US", "us"]


def test_a_rare_spelling_is_a_slip_only_among_few_classes(tmp_path):
    words = ["the", "the", "the", "The"]
    assert {row.label for row in read_only(tmp_path, labelled(words)).unsplit} == {"the"}
    assert [row.label for row in read_only(tmp_path, {}, missing_labels=[]).unsplit] == words
    with pytest.raises(JaxprobeError, match="could be one class or two"):
        read_only(tmp_path, labelled(words + [f"word{number}" for number in range(40)]))


@pytest.mark.parametrize("named", [".", "sc", "sc/t.csv"])
def test_a_folders_name_alone_makes_no_rare_language(tmp_path, named):
    table = "text,label\na,x\n"
    assert list(found(tmp_path, {"sc/t.csv": table}, named)) == [("t", "und")]
    assert ("t", "sc") in found(tmp_path, {"de/t.csv": table}, named)


ACCEPTABILITY = (
    'ab01\t1\t\tThe miller sold the flour.\nab01\t0\t*\t"Flour the sold," he miller.\n'
    'ab01\t1\t\t"The owl slept all day."\nab01\t1\t\tA goat ate my hat.\n'
)
SIMILARITY = '"A boy, alone, rows a boat.",A child is in a boat.,3.8\n' + "".join(
    f"The {n} hens eat the corn.,Some men are mending a roof.,0.{n}\n" for n in range(1, 5)
)


@pytest.mark.parametrize(
    ("name", "content", "first", "settings"),
    [
        (
            "a.tsv",
            ACCEPTABILITY,
            "ab01, 1, '', 'The miller sold the flour.'",
            "columns.text=4 --set columns.label=2",
        ),
        (
            "a.csv",
            SIMILARITY,
            "'A boy, alone, rows a boat.', 'A child is in a boat.', '3.8'",
            "columns.text=1 --set columns.text2=2 --set columns.label=3 --set objective=numbers",
        ),
        (
            "a.jsonl",
            lines({"review": "a fine old film", "label": 1}),
            "review, label",
            "columns.text=review",
        ),
        ("a.csv", "id,topic,text\n1,a,x\n2,b,y\n", "id, topic, text", "columns.label=topic"),
    ],
)
def test_a_refusal_shows_the_first_row_and_a_setting_that_works(
    tmp_path, name, content, first, settings
):
    with pytest.raises(JaxprobeError) as refusal:
        read_only(tmp_path, {name: content})
    assert f"Its first row is: {first}." in str(refusal.value)
    assert str(refusal.value).endswith(f"--set {settings}")
    given = dict(one.removeprefix("columns.").split("=") for one in settings.split(" --set "))
    objective = given.pop("objective", "classes")
    assert read_only(tmp_path, {}, columns=given, objective=objective).unsplit


def test_columns_by_number_and_splits_in_the_names_of_files(tmp_path):
    files = {f"in_domain_{split}.tsv": ACCEPTABILITY for split in ("train", "dev")}
    files["stress_test.tsv"] = ACCEPTABILITY
    tasks = found(tmp_path, files, columns={"text": "4", "label": "2"})
    rows = [line.split("\t") for line in ACCEPTABILITY.splitlines()]
    expected = [Example(row[3], row[1]) for row in rows]
    assert tasks["stress_test", "und"].unsplit == expected
    assert tasks["in_domain", "und"].splits == {
        "train": expected,
        "validation": expected,
        "test": [],
    }
    with pytest.raises(JaxprobeError, match=r"no column 5 for columns\.text: its 4 columns"):
        found(tmp_path, {}, columns={"text": "5", "label": "2"})


def test_numbers_name_the_columns_under_a_header_too(tmp_path):
    rows = "".join(f"row {number},{number % 2}\n" for number in range(20))
    files = {"t.csv": f"review,verdict\n{rows}", "classes.json": '["no", "yes"]'}
    data = read_only(tmp_path, files, columns={"text": "1", "label": "2"})
    assert data.unsplit == [Example(f"row {number}", str(number % 2)) for number in range(20)]


@pytest.mark.parametrize("labels", [["no", "yes"] * 10, [0.5, 1.5, 2.5]])
def test_a_header_of_ones_own_is_never_read_as_a_row(tmp_path, labels):
    rows = "".join(f"row {number}\t{label}\n" for number, label in enumerate(labels))
    files = dict.fromkeys(("t/train.tsv", "t/test.tsv"), f"review\tverdict\n{rows}")
    with pytest.raises(JaxprobeError, match="Its first row is: review, verdict"):
        read_only(tmp_path, files, objective="any")
    for columns in ({"text": "review", "label": "verdict"}, {"text": "1", "label": "2"}):
        data = read_only(tmp_path, {}, columns=columns, objective="any")
        assert [row.label for row in data.splits["test"]] == list(map(str, labels))


@pytest.mark.parametrize("stem", ["nli_1.0_", ""])
def test_one_training_file_serves_several_test_sets(tmp_path, stem):
    parts = ("train", "dev_matched", "dev_mismatched")
    tasks = found(
        tmp_path, {f"{stem}{one}.jsonl": lines({"text": one, "label": 1}) for one in parts}
    )
    assert {name: texts_by_split(data) for (name, _), data in tasks.items()} == {
        f"{stem}{kind}": {"train": ["train"], "validation": [f"dev_{kind}"]}
        for kind in ("matched", "mismatched")
    }


def test_a_json_object_with_a_list_for_each_split(tmp_path):
    splits = {split: [{"text": split, "label": 1}] for split in ("train", "test")}
    data = read_only(tmp_path, {"t.json": json.dumps(splits)})
    assert texts_by_split(data) == {"train": ["train"], "test": ["test"]}


def test_parquet_from_the_hub_gives_its_classes_names(tmp_path):
    import pyarrow.parquet

    table = pyarrow.table({"tokens": [["Ada", "ran"]], "ner_tags": [[1, 0]]})
    features = {"ner_tags": {"feature": {"names": ["O", "PER"]}}, "other": [{"role": {}}]}
    about = {"huggingface": json.dumps({"info": {"features": features}})}
    pyarrow.parquet.write_table(table.replace_schema_metadata(about), tmp_path / "t.parquet")
    assert [row.label for row in read_only(tmp_path, {}).unsplit] == ["PER", "O"]


@pytest.mark.parametrize("name", ["t.csv", "t.tsv", "t.jsonl", "t.json", "t.txt", "t.conllu"])
def test_a_file_of_three_gigabytes_is_refused_by_its_size(tmp_path, name):
    row = {"t.jsonl": '{"text": "a"}\n', "t.json": '[{"text": "a"},', "t.txt": "a O\nb O\n\n"}
    with (path := tmp_path / name).open("w") as file:
        file.write(row.get(name, "text\tlabel\n") * 50_000)
        file.truncate(3 * 10**9)  # which takes no disk
    with pytest.raises(JaxprobeError, match="past the limit of 2,000,000,000 bytes"):
        (find_treebank_tasks(path, None) if name == "t.conllu" else find_tasks(path))[0].read()


def test_pairs_of_sentences_in_several_languages(tmp_path):
    names = [f"sts-{code}-{split}.csv" for code in ("en", "it") for split in ("train", "test")]
    columns = {"text": "1", "text2": "2", "label": "3"}
    tasks = found(tmp_path, dict.fromkeys(names, SIMILARITY), columns=columns, objective="numbers")
    assert list(tasks) == [("sts", "en"), ("sts", "it")]
    first = Example("A boy, alone, rows a boat.", "3.8", text2="A child is in a boat.")
    assert tasks["sts", "it"].splits["test"][0] == first


def test_pairs_by_their_headings_and_a_test_file_with_no_labels(tmp_path):
    pair = {"premise": "It rains.", "hypothesis": "It is wet."}
    files = {"nli/train.jsonl": lines(pair | {"gold_label": "yes"}), "nli/test.jsonl": lines(pair)}
    data = read_only(tmp_path, files)
    assert data.splits["train"] == [Example("It rains.", "yes", text2="It is wet.")]
    assert not data.splits["test"]


def test_pairs_of_words_with_their_labels_in_another_file(tmp_path):
    pair = {"sentence1": "A bat flew.", "sentence2": "He swung the bat."}
    pair |= {"start1": "2", "end1": "5", "start2": "13", "end2": "16"}
    files = {
        "dev.en-en.data": json.dumps([pair | {"id": "a"}, pair | {"id": "b"}]),
        "dev.en-en.gold": json.dumps([{"id": "b", "tag": "T"}, {"id": "a", "tag": "F"}]),
    }
    assert read_only(tmp_path, files).unsplit == [
        Example("A bat flew.", tag, (2, 5), (13, 16), text2="He swung the bat.") for tag in "FT"
    ]
    with pytest.raises(JaxprobeError, match="must have the same ids"):
        read_only(tmp_path, {"dev.en-en.gold": json.dumps([{"id": "b", "tag": "T"}])})


@pytest.mark.parametrize("gap", [" ", "\t"])
def test_a_word_on_each_line(tmp_path, gap):
    text = "-DOCSTART- -X- O O\n\nAda NNP B-NP B-PER\n# # O O\n\nOslo NNP B-NP B-LOC\n"
    files = dict.fromkeys(("eng.train", "eng.testa", "eng.testb"), text.replace(" ", gap))
    words = [("Ada #", (0, 3)), ("Ada #", (4, 5)), ("Oslo", (0, 4))]

    def expected(*tags):
        return [Example(text, tag, span) for (text, span), tag in zip(words, tags, strict=True)]

    assert list(read_only(tmp_path, files).splits.values()) == [expected("B-PER", "O", "B-LOC")] * 3
    tasks = found(tmp_path, {}, "eng.train", columns={"label": ["2", "3"]})
    assert tasks["column 2", "und"].unsplit == expected("NNP", "#", "NNP")
    assert tasks["column 3", "und"].unsplit == expected("B-NP", "O", "B-NP")
    with pytest.raises(JaxprobeError, match="line 7: expected a word and its tags in 4 columns"):
        read_only(tmp_path, {"eng.testb": files["eng.testb"] + "lost O\n"})


def test_lists_of_words_and_of_messages(tmp_path):
    words = read_only(tmp_path, {"t.jsonl": lines({"tokens": ["I", "ran"], "labels": [0, 3]})})
    assert words.unsplit == [Example("I ran", "0", (0, 1)), Example("I ran", "3", (2, 5))]
    messages = [{"role": "system", "content": "Be brief. "}, {"role": "user", "content": "Hi\n"}]
    frame = pd.DataFrame({"messages": [messages], "label": ["safe"]})
    frame.to_parquet(tmp_path / "t.parquet")
    frame.assign(messages=json.dumps(messages)).to_csv(tmp_path / "t.csv")
    for source in (frame, tmp_path / "t.parquet", tmp_path / "t.csv"):
        (row,) = find_tasks(source)[0].read().unsplit
        assert row.messages == (("system", "Be brief. "), ("user", "Hi\n"))
    with pytest.raises(JaxprobeError, match="row 1: each message needs a role"):
        find_tasks(frame.assign(messages=[[{"role": "user"}]]))


@pytest.mark.parametrize(
    ("heading", "marks"),
    [("is_test", [False, True]), ("is_train", [1, 0]), ("SemEval_set", ["TRAIN", "TEST"])],
)
def test_splits_as_publishers_mark_them(heading, marks):
    (task,) = find_tasks(pd.DataFrame({"text": ["a", "b"], "label": "x", heading: marks}))
    assert texts_by_split(task.read()) == {"train": ["a"], "test": ["b"]}


def test_several_labels_and_domains_are_tasks_of_their_own():
    frame = pd.DataFrame({"text": [*"abc"], "height": [1.5, None, 3], "from": [*"xXy"]})
    frame["day"] = datetime.date(2020, 7, 2)
    tasks = find_tasks(frame, {"label": ["height", "day"], "domain": "from"}, "numbers")
    labels = {
        (task.name, task.domain): [row.label for row in task.read().unsplit] for task in tasks
    }
    assert labels == {
        ("day", "X"): ["2020.5", "2020.5"],
        ("day", "y"): ["2020.5"],
        ("height", "X"): ["1.5"],
        ("height", "y"): ["3.0"],
    }


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"text": "a", "label": 1}\n{"text": "b" "label": 2}', "line 2: this is not valid JSON"),
        ('{"text": "a", "label": 1}\n\n7', "line 3: expected an object"),
        ('{"text": "\\ud83d", "label": 1}', "half of a character"),
        ('{"text": "a", "label": [1]}', "a list or an object stands where"),
        ("[" * 200_000, "nested too deeply"),
        (lines({"text": "a" * 1_000_001, "label": 1}), "over 1,000,000 characters"),
        (lines(*({"text": "a", "label": f"c{n}"} for n in range(10_001))), "limit of 10,000"),
        (lines({"tokens": ["a"] * 5_001, "labels": [0] * 5_001}), "over 5,000 words"),
        (lines(*({"text": "a", "label": 1, f"set{n}": 1} for n in range(5_000))), "000 cells"),
    ],
    ids=range(9),
)
def test_bad_json_and_input_past_a_limit_are_refused(tmp_path, content, message):
    with pytest.raises(JaxprobeError, match=message):
        read_only(tmp_path, {"t.jsonl": content})


def test_too_many_cells_are_refused_before_they_are_parsed(tmp_path, monkeypatch):
    for module in ("workbook", "records"):
        monkeypatch.setattr(f"jaxprobe.data.io.{module}.MAX_CELLS", 10)
    with zipfile.ZipFile(tmp_path / "t.xlsx", "w") as book:
        book.writestr("xl/worksheets/sheet1.xml", '<c r="A1"/>' * 11)  # which no parser would take
    FRAME.to_parquet(tmp_path / "t.parquet")
    for name in ("t.xlsx", "t.parquet"):
        with pytest.raises(JaxprobeError, match=r"past the limit of .*10 cells"):
            find_tasks(tmp_path / name)


@pytest.fixture
def hub_files(tmp_path, monkeypatch):
    """The files of the data set `lab/reviews` on a hub of our own."""
    import huggingface_hub.constants

    files, commit, fetched = {}, "c0ffee" + "0" * 34, collections.Counter()

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            path = urllib.parse.unquote(urllib.parse.urlsplit(self.path).path)
            name = path.partition("/resolve/")[2].partition("/")[2]
            if "/tree/" in path:
                listing = [
                    {
                        "type": "file",
                        "path": name,
                        "size": len(body),
                        "oid": hashlib.sha1(body).hexdigest(),
                    }
                    for name, body in files.items()
                ]
            else:
                siblings = [{"rfilename": name} for name in files]
                listing = {"id": "lab/reviews", "sha": commit, "siblings": siblings}
            body = files.get(name, json.dumps(listing).encode())
            self.send_response(200 if "/lab/reviews" in path else 404)
            self.send_header("Content-Length", str(len(body)))
            self.send_header("X-Repo-Commit", commit)
            self.send_header("ETag", f'"{hashlib.sha1(body).hexdigest()}"')
            self.end_headers()
            if self.command == "GET":
                fetched[name] += 1
                self.wfile.write(body)

        do_HEAD = do_GET

        def log_message(self, *arguments):
            pass

    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    endpoint = f"http://127.0.0.1:{server.server_port}"
    template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
    for name, value in {
        "ENDPOINT": endpoint,
        "HUGGINGFACE_CO_URL_TEMPLATE": template,
        "HF_HUB_CACHE": str(tmp_path / "hub"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }.items():
        monkeypatch.setattr(huggingface_hub.constants, name, value)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    yield files, fetched
    server.shutdown()
    server.server_close()
    hub.fetch_dataset.cache_clear()


def test_a_data_set_on_the_hub(hub_files, monkeypatch):
    files, fetched = hub_files
    files["pictures.zip"] = b"never fetched"
    files["data/train-00000-of-00002.parquet"] = FRAME[:2].to_parquet()
    files["data/train-00001-of-00002.parquet"] = FRAME[2:5].to_parquet()
    files["data/test-00000-of-00001.parquet"] = FRAME[5:].to_parquet()
    with monkeypatch.context() as patch:
        patch.setattr(hub, "MAX_BYTES", 100)
        with pytest.raises(JaxprobeError, match="past the limit of 100"):
            find_tasks("hf://datasets/lab/reviews")
    assert not fetched.keys() & files.keys()
    (task,) = find_tasks("hf://datasets/lab/reviews")
    assert task.name == "reviews" and "pictures.zip" not in fetched
    assert texts_by_split(task.read()) == {"train": TEXTS[:5], "test": TEXTS[5:]}
    (task,) = find_tasks("hf://datasets/lab/reviews@main/data/test-00000-of-00001.parquet")
    assert task.read().unsplit == EXAMPLES[5:]
    for address, message in (("lab/other", "Check the name"), ("lab", "no data set's address")):
        with pytest.raises(JaxprobeError, match=message):
            find_tasks(f"hf://datasets/{address}")
