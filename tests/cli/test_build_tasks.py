import gzip
import json
import os
import pathlib
import subprocess
import sys

import pytest

from jaxprobe.data.task_files.finding import find_tasks
from tests.support import ROOT, command
from tests.tasks.building.rules import Source, check_task, read_record
from tests.tasks.building.treebanks import as_conllu, toy_treebank, write_treebank

SENTENCES = toy_treebank(350)


@pytest.fixture
def treebank(tmp_path):
    return write_treebank(tmp_path / "in put" / "toy.conllu", SENTENCES)


def build(source, out, *flags, language="eo"):
    return command(
        "build_tasks", f"--input={source}", f"--language={language}", f"--out={out}", *flags
    )


def contents(folder, pattern="*"):
    return {path.name: path.read_bytes() for path in folder.glob(pattern) if path.is_file()}


def test_only_the_sentences_and_the_seed_decide_the_output(treebank, tmp_path):
    assert build(treebank, tmp_path / "a") == 0
    expected = contents(tmp_path / "a" / "eo", "*.txt")
    assert len(expected) >= 3

    first = write_treebank(tmp_path / "parts" / "deep" / "one.txt", SENTENCES[:99:-1])
    (second := tmp_path / "two.gz").write_bytes(gzip.compress(as_conllu(SENTENCES[:150]).encode()))
    assert build(f"{first.parents[1]},{second}", tmp_path / "b", language="Esperanto") == 0
    assert contents(tmp_path / "b" / "eo", "*.txt") == expected
    assert read_record(tmp_path / "b" / "eo")["corpus"]["duplicates"] == 50

    assert build(treebank, tmp_path / "c", "--seed=1") == 0
    assert not set(contents(tmp_path / "c" / "eo", "*.txt").values()) & set(expected.values())


@pytest.mark.slow
def test_another_process_in_an_ascii_locale_writes_the_same_bytes(tmp_path):
    sentences = [[w._replace(form=w.form.replace("u", "ŭ")) for w in s] for s in toy_treebank(900)]
    treebank = write_treebank(tmp_path / "toy.conllu", sentences)
    assert build(treebank, tmp_path / "here") == 0
    flags = [f"--input={treebank}", "--language=eo", f"--out={tmp_path / 'there'}"]
    variables = {
        "PYTHONHASHSEED": "7",
        "LC_ALL": "C",
        "PYTHONCOERCECLOCALE": "0",
        "PYTHONUTF8": "0",
    }
    subprocess.run(
        [sys.executable, "-m", "jaxprobe", "build_tasks", *flags],
        cwd=ROOT,
        env=os.environ | variables,
        check=True,
    )
    assert contents(tmp_path / "there" / "eo") == contents(tmp_path / "here" / "eo")
    assert "SOMO" in read_record(tmp_path / "here" / "eo")["tasks"]


def test_run_reads_what_was_built(treebank, tmp_path):
    assert build(treebank, tmp_path / "out") == 0
    recorded = read_record(tmp_path / "out" / "eo")["tasks"]
    sizes = {
        (source.language, source.name): {
            name: len(rows) for name, rows in source.read().splits.items()
        }
        for source in find_tasks(tmp_path / "out")
    }
    assert sizes == {("eo", name): entry["sizes"] for name, entry in recorded.items()}


def test_same_sizes_cuts_every_language_to_the_smallest(tmp_path):
    corpora = {"en": toy_treebank(900), "fi": toy_treebank(450, 1)}
    for language, sentences in corpora.items():
        write_treebank(tmp_path / "in" / language / "toy.conllu", sentences)
    assert build(tmp_path / "in", tmp_path / "out", "--same_sizes", language="en,fi") == 0
    english, finnish = (read_record(tmp_path / "out" / language) for language in corpora)
    assert english["same_sizes_as"] == ["fi"] and len(finnish["tasks"]) >= 4
    assert english["corpus"]["usable"] > 1.5 * finnish["corpus"]["usable"]
    source = Source(corpora["en"])
    for name, entry in finnish["tasks"].items():
        assert [english["tasks"][name][key] for key in ("sizes", "classes")] == [
            entry["sizes"],
            entry["classes"],
        ]
        check_task(tmp_path / "out" / "en", name, source)


def test_building_again_leaves_no_stale_task_and_keeps_other_files(treebank, tmp_path):
    folder = treebank.parent / "eo"
    assert build(treebank.parent, treebank.parent) == 0
    assert (folder / "past_present.txt").exists()
    (folder / "notes.md").write_text("mine")
    treebank.write_text(treebank.read_text().replace("Tense=", "Aspect="))
    assert build(treebank.parent, treebank.parent) == 0
    record = read_record(folder)
    assert "Tense" in record["skipped"] and record["inputs"] == [str(treebank)]
    assert set(contents(folder)) == {"notes.md", "tasks.json"} | {
        t["file"] for t in record["tasks"].values()
    }


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("bigram_shift.txt", "tr\tO\tEdited by its user .\n", "has been changed since"),
        ("word_content.txt", "tr\tword\tSomeone else 's word .\n", "not written by build_tasks"),
        ("past_present.txt.gz", "", "not written by build_tasks"),
        ("tasks.json", '{"version": "2.0.0", "tasks": []}', "not written by build_tasks"),
        ("tasks.json", '{"format_version": 2}', "format version 2"),
    ],
)
def test_files_that_are_not_ours_stop_the_build(treebank, tmp_path, capsys, name, content, message):
    assert build(treebank, tmp_path) == 0
    (tmp_path / "eo" / name).write_text(content)
    before = contents(tmp_path / "eo")
    assert build(treebank, tmp_path, "--seed=1") == 1
    assert message in capsys.readouterr().err
    assert contents(tmp_path / "eo") == before


@pytest.mark.parametrize("renames", [0, 1, 3])
def test_a_build_stopped_while_writing_mixes_nothing_and_can_be_repeated(
    treebank, tmp_path, monkeypatch, renames
):
    assert build(treebank, tmp_path / "clean", "--seed=1") == build(treebank, tmp_path) == 0
    expected, remaining, rename = (
        contents(tmp_path / "clean" / "eo"),
        iter(range(renames)),
        pathlib.Path.replace,
    )

    def rename_or_stop(path, target):
        if next(remaining, None) is None:
            raise KeyboardInterrupt
        return rename(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(pathlib.Path, "replace", rename_or_stop)
        assert build(treebank, tmp_path, "--seed=1") == 130
    assert contents(tmp_path / "eo", "*.txt").items() <= expected.items()
    assert build(treebank, tmp_path, "--seed=1") == 0
    assert contents(tmp_path / "eo") == expected


def test_a_full_disk_keeps_the_earlier_build(treebank, tmp_path, monkeypatch):
    assert build(treebank, tmp_path) == 0
    before = contents(tmp_path / "eo")

    def no_room(descriptor):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", no_room)
    assert build(treebank, tmp_path, "--seed=1") == 1
    assert contents(tmp_path / "eo") == before


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        (as_conllu(SENTENCES[:20]), [], "too few for any task"),
        (as_conllu(SENTENCES) + "1\tcut\n", [], "10 tab-separated columns"),
        ("Just some text.\n", [], "give --udpipe_model"),
        ("", [], "holds no sentences"),
        (None, ["--language=Elvish"], "not a language"),
        (None, ["--language=eo,epo"], "names eo twice"),
        (None, ["--language=eo,fi"], "Cannot tell the language"),
        (None, ["--same_sizes"], "needs several languages"),
        (None, ["--sentences=5"], "sentences"),
        (None, ["--udpipe_model=eo.udpipe"], "none does"),
        (None, ["--input=absent"], "There is no absent"),
        (None, ["--out=corpus"], "not a writable folder"),
    ],
    ids=lambda value: str(value)[:25],
)
def test_bad_input_is_refused_and_nothing_is_lost(
    treebank, tmp_path, monkeypatch, capsys, content, flags, message
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "eo").mkdir()
    record = json.dumps({"format_version": 1, "tasks": {}})
    (tmp_path / "eo" / "tasks.json").write_text(record)
    (tmp_path / "corpus").write_text(treebank.read_text() if content is None else content)
    assert build("corpus", ".", *flags) == 1
    assert message in capsys.readouterr().err.splitlines()[-1]
    assert contents(tmp_path / "eo") == {"tasks.json": record.encode()}


def test_a_language_with_too_little_text_fails_without_stopping_the_others(tmp_path, capsys):
    write_treebank(tmp_path / "in" / "en.conllu", SENTENCES[:20])
    write_treebank(tmp_path / "in" / "fi.conllu", SENTENCES)
    assert build(tmp_path / "in", tmp_path / "out", language="en,fi") == 1
    assert "Nothing was written for en" in capsys.readouterr().err
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["fi"]
