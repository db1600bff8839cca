import json
import os
import re
import shutil
import sys

import numpy as np
import pandas as pd
import pytest

import jaxprobe
from jaxprobe import JaxprobeError
from jaxprobe.data import SAMPLE_FOLDER
from jaxprobe.data.corpora.files import read_corpus
from jaxprobe.data.task_files.finding import find_tasks
from jaxprobe.data.tfds import builders
from jaxprobe.data.tfds.preparing import prepare_corpus, prepare_tasks
from jaxprobe.data.tfds.reading import import_tfds, read_records
from tests.support import ROOT, command

TABLE = 'task,text,label\nMy tâsk,"two\nlines",süß\nMy tâsk,b,no\nMy tâsk,,no\nMy tâsk,c,?\n'


def sample(language):
    return (SAMPLE_FOLDER / f"{language}.txt").read_text("utf-8").splitlines()


def write(path, lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(lines), "utf-8")
    return path


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Task files in `tasks`, a corpus in `corpus`, and both as TFDS data in `tfds`."""
    folder = tmp_path_factory.mktemp("with spaces")
    for language in ("de", "ru"):
        write(
            folder / "tasks" / language / "sentence_length.txt",
            [
                f"{['tr', 'tr', 'va', 'te'][row % 4]}\t{len(text) // 12}\t{text}"
                for row, text in enumerate(sample(language))
            ],
        )
    write(folder / "tasks" / "mine.csv", [TABLE])
    shutil.copytree(SAMPLE_FOLDER, folder / "corpus")
    # Only a chain through English joins these Russian and Ukrainian sentences.
    for code, language in (("rus", "ru"), ("ukr", "uk")):
        pairs = [f"English {row}\t{text}" for row, text in enumerate(sample(language)[:30])]
        write(folder / "corpus" / f"eng-{code}.tsv", pairs)
    write(folder / "corpus" / "all.txt", ["a name that TFDS reserves", "", "so it is renamed"])
    flags = {"task_data": "tasks", "corpus": "corpus", "out": "tfds"}
    assert (
        command("prepare_tfds", *(f"--{key}={folder / name}" for key, name in flags.items())) == 0
    )
    return folder


def tasks_in(path):
    return {
        (source.name, source.language): source.read()
        for source in find_tasks(path, missing_labels=["?"])
    }


def partition(corpus):
    """Which sentences share a group, whatever the groups' numbers."""
    return pd.factorize(np.concatenate(list(corpus.translation_groups.values())))[0].tolist()


def test_tasks_come_back_as_they_were(folder):
    for name in ("tasks", "tfds"):
        with pytest.raises(JaxprobeError, match="missing_labels="):
            [task.read() for task in find_tasks(folder / name)]
    expected = tasks_in(folder / "tasks")
    assert [row[:2] for row in expected["My tâsk", "und"].unsplit] == [
        ("two\nlines", "süß"),
        ("b", "no"),
    ]
    assert list(tasks_in(folder / "tfds").items()) == list(expected.items())
    assert list(tasks_in(folder / "tfds/jaxprobe_tasks/sentlen_ru")) == [("SentLen", "ru")]
    assert "tensorflow" not in sys.modules


@pytest.mark.parametrize("languages", [None, ["uk", "all", "zu", "ru"]])
def test_a_corpus_comes_back_as_it_was(folder, languages):
    expected, found = (read_corpus(folder / name, languages) for name in ("corpus", "tfds"))
    assert list(found.sentences.items()) == list(expected.sentences.items())
    assert partition(found) == partition(expected)
    assert len(np.intersect1d(found.translation_groups["ru"], found.translation_groups["uk"])) >= 30
    # Repeats were counted once, over all languages.
    assert found.skipped == read_corpus(folder / "corpus", None).skipped
    for field in vars(expected).keys() - {"translation_groups", "skipped", "slots", "list_lengths"}:
        assert getattr(found, field) == getattr(expected, field), field


@pytest.mark.parametrize(
    ("key", "files", "config", "narrowed"),
    [
        ("task_data", "tasks", "ravishankar2019", {"tasks": ["SentLen"], "char_ngrams": False}),
        ("corpus", "corpus", "demo", {"tasks": ["93A", "81A"], "sentences": 40}),
    ],
)
def test_a_run_gives_the_same_results(folder, tiny_bert, tmp_path, key, files, config, narrowed):
    def run(name):
        options = {"encoders": [f"tiny={tiny_bert}"], "layers": ["top"], key: folder / name}
        results = jaxprobe.run(config, out=tmp_path / name, **options, **narrowed)
        return results, jaxprobe.read_predictions(tmp_path / name)

    for from_files, from_tfds in zip(run(files), run("tfds"), strict=True):
        assert "tiny" in set(from_files.encoder)
        pd.testing.assert_frame_equal(from_tfds, from_files, check_exact=True)


def test_tfds_itself_reads_the_folder_as_the_docs_show(folder, monkeypatch):
    import_tfds()  # before the example does, to turn off the cloud lookups
    monkeypatch.chdir(folder)
    page = (ROOT / "docs" / "data.md").read_text("utf-8")
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], variables := {})
    text = sample("de")[0]
    assert (variables["text"], variables["label"]) == (text, str(len(text) // 12))


def test_without_array_record_it_writes_parquet(folder, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "array_record", None)
    (prepared,) = prepare_tasks(folder / "tasks" / "ru", tmp_path)
    assert any(prepared.glob("*.parquet*"))
    assert tasks_in(tmp_path) == tasks_in(folder / "tasks" / "ru")


def test_preparing_again_keeps_the_same_data_and_refuses_other_data(folder, tmp_path):
    out = shutil.copytree(folder / "tfds", tmp_path / "out")
    before = {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}
    assert len(list(prepare_tasks(folder / "tasks", out))) == 3
    assert prepare_corpus(folder / "corpus", out) == out / "jaxprobe_corpus" / "1.0.0"
    with pytest.raises(JaxprobeError, match="prepared from other data"):
        list(prepare_tasks(write(tmp_path / "mine.csv", [TABLE.replace("b,", "B,")]), out))
    relinked = shutil.copytree(folder / "corpus", tmp_path / "relinked")
    write(relinked / "rus-ukr.tsv", [f"{sample('ru')[50]}\t{sample('uk')[60]}"])
    with pytest.raises(JaxprobeError, match="prepared from other data"):
        prepare_corpus(relinked, out)
    assert before == {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}


def test_a_corpus_replaced_by_one_of_the_same_size_and_time_is_noticed(tmp_path):
    before = (path := write(tmp_path / "in" / "da.txt", ["Hej."])).stat()
    prepare_corpus(path.parent, tmp_path / "out")
    os.utime(write(path, ["Tak."]), ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(JaxprobeError, match="prepared from other data"):
        prepare_corpus(path.parent, tmp_path / "out")


def test_groups_are_numbered_alike_in_every_process():
    for first, second, third in ((7, 3, 5), (0, 9, 1)):
        groups = {"ru": np.array([first, second]), "uk": np.array([third, first])}
        numbered = builders._numbered_in_order(groups)
        assert {key: value.tolist() for key, value in numbered.items()} == {
            "ru": [0, 1],
            "uk": [2, 0],
        }


def test_the_wrong_kind_and_a_newer_version_are_refused(folder, tmp_path):
    with pytest.raises(JaxprobeError, match=r"\(jaxprobe_corpus\), but not jaxprobe_tasks"):
        find_tasks(folder / "tfds" / "jaxprobe_corpus")
    with pytest.raises(JaxprobeError, match=r"\(jaxprobe_tasks\), but not jaxprobe_corpus"):
        read_corpus(folder / "tfds" / "jaxprobe_tasks", ["ru"])
    newer = shutil.copytree(folder / "tfds/jaxprobe_corpus/1.0.0", tmp_path / "newer")
    assert next(read_records(newer, "ru"))["language"] == "ru"
    info = json.loads((newer / "dataset_info.json").read_text())
    (newer / "dataset_info.json").write_text(json.dumps(info | {"version": "2.0.0"}))
    with pytest.raises(JaxprobeError, match=r"format version 2\.0\.0"):
        read_corpus(newer, ["ru"])


def test_damaged_metadata_is_refused(folder, tmp_path):
    out = shutil.copytree(folder / "tfds", tmp_path / "out")
    for path in out.rglob("1.0.0/metadata.json"):
        path.write_text("{}")
    with pytest.raises(JaxprobeError, match=r"metadata\.json lacks task"):
        find_tasks(out)
    with pytest.raises(JaxprobeError, match=r"metadata\.json lacks languages"):
        read_corpus(out, ["ru"])


@pytest.mark.parametrize(
    ("table", "flags", "message"),
    [
        (TABLE, ["--out=new"], "Give --task_data, --corpus or both"),
        (TABLE, ["--task_data=in"], "--out is required"),
        (TABLE, ["--task_data=in", "--out=in/tfds"], "--out must lie outside in"),
        (TABLE, ["--task_data=in/t.csv", "--out=in"], "a new folder or a TFDS data folder"),
        (TABLE + "my-TÂSK,a,b\nmy_tâsk,a,b", ["--task_data=in", "--out=new"], "Rename one"),
        ('text,label\na,"b\nc"', ["--task_data=in", "--out=new"], "line break in the label"),
        ("text,label\na,#N/A", ["--task_data=in", "--out=new"], "no labelled sentences"),
        ("text,language\na,?", ["--corpus=in/t.csv", "--out=new"], "no sentence in a known"),
    ],
)
def test_bad_input_is_refused(tmp_path, monkeypatch, capsys, table, flags, message):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "in" / "t.csv", [table])
    assert command("prepare_tfds", *flags) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "new").exists()
