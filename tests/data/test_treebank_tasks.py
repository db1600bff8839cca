import re

import pytest

from jaxprobe import JaxprobeError
from jaxprobe.data.task_files.examples import Example
from jaxprobe.data.treebanks import tasks as treebank_tasks
from jaxprobe.data.treebanks.tasks import find_treebank_tasks

TEXT = "Im Haus."
GERMAN = """\
1-2\tIm\t_\t_\t_\t_\t_\t_\t_\t_
1\tIn\t_\tADP\t_\t_\t3\tcase\t_\t_
2\tdem\t_\tDET\t_\tCase=Dat\t3\tdet\t_\t_
3\tHaus\t_\tNOUN\t_\tCase=Dat|Number=Sing\t0\troot\t_\tSpaceAfter=No
4\t.\t_\tPUNCT\t_\t_\t3\tpunct\t_\t_

"""
IM, HAUS, STOP = (0, 2), (3, 7), (7, 8)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "de_a-ud-train.conllu").write_text(GERMAN * 2)
    (tmp_path / "de_b-ud-train.conllu").write_text(GERMAN.replace("Haus", "Wald"))
    # Only the comment tells the spacing here.
    without_misc = f"# text = {TEXT}\n" + GERMAN.replace("SpaceAfter=No", "_")
    (tmp_path / "de_b-ud-test.conllu").write_text(without_misc)
    (tmp_path / "tr_a-ud-dev.conllu").write_text(GERMAN)
    return tmp_path


@pytest.mark.parametrize(
    ("task", "expected"),
    [
        ("upos", [("ADP", IM), ("DET", IM), ("NOUN", HAUS), ("PUNCT", STOP)]),
        ("Deprel", [("case", IM, HAUS), ("det", IM, HAUS), ("punct", STOP, HAUS)]),
        ("Case", [("Dat", IM), ("Dat", HAUS)]),
        ("Tree", [("3 ADP", IM), ("3 DET", IM), ("0 NOUN", HAUS), ("3 PUNCT", STOP)]),
    ],
)
def test_each_task_labels_words_of_the_written_sentence(folder, task, expected):
    german, turkish = (source.read().splits for source in find_treebank_tasks(folder, [task]))
    examples = [Example(TEXT, *row) for row in expected]
    assert german["test"] == turkish["validation"] == examples
    assert german["train"] == examples + [row._replace(text="Im Wald.") for row in examples]


def test_a_file_is_parsed_once_and_only_for_its_language(folder, monkeypatch):
    parsed, read = [], treebank_tasks.read_conllu
    monkeypatch.setattr(
        treebank_tasks,
        "read_conllu",
        lambda *given, **_: parsed.append(given[0].name) or read(*given),
    )
    sources = [source for source in find_treebank_tasks(folder, None) if source.language == "tr"]
    assert [source.name for source in sources if source.read()] == ["UPOS", "Deprel"]
    assert parsed == ["tr_a-ud-dev.conllu"]


def test_one_unnamed_file_is_left_to_split_and_a_missing_feature_is_named(tmp_path):
    (path := tmp_path / "mine.conllu").write_text(GERMAN)
    number, tense = find_treebank_tasks(path, ["Number", "Tense"])
    assert (number.language, number.read().unsplit) == ("und", [Example(TEXT, "Sing", HAUS)])
    with pytest.raises(JaxprobeError, match=r"'Tense'.* UPOS, Deprel, Tree, Case, Number"):
        tense.read()


def test_tags_need_no_heads(tmp_path):
    (path := tmp_path / "mine.conllu").write_text(re.sub(r"\t[03]\t\w+\t", "\t_\t_\t", GERMAN))
    tags, case, relations = find_treebank_tasks(path, ["UPOS", "Case", "Deprel"])
    assert [word.label for word in tags.read().unsplit] == ["ADP", "DET", "NOUN", "PUNCT"]
    assert [word.span for word in case.read().unsplit] == [IM, HAUS] and not case.read().notices
    with pytest.raises(JaxprobeError, match="no annotation for Deprel"):
        relations.read()


@pytest.mark.parametrize("task", ["UPOS", "Deprel", "Number", "Tree"])
def test_with_all_three_splits_only_drawn_sentences_give_their_words(folder, task):
    whole = find_treebank_tasks(folder, [task])[0].read()
    (folder / "de_a-ud-dev.conllu").write_text(GERMAN)
    data = find_treebank_tasks(folder, [task])[0].read()
    assert [sentence.text for sentence in data.splits["train"]] == [TEXT, "Im Wald."]
    assert data.with_all_words(data.splits["train"]) == whole.splits["train"]
    assert sum(map(len, data.parts)) + data.unlisted == 4 * len(whole.splits["test"])


@pytest.mark.parametrize(("name", "language"), [("sc", "und"), ("de", "de"), ("German", "de")])
def test_a_folder_whose_name_is_a_code_by_chance_gives_no_language(tmp_path, name, language):
    (tmp_path / name).mkdir()
    (tmp_path / name / "train.conllu").write_text(GERMAN)
    assert find_treebank_tasks(tmp_path / name, ["UPOS"])[0].language == language
