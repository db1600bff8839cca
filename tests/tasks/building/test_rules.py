import collections
import lzma
import re

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from jaxprobe.data.task_files.examples import TASK_FILES
from tests.support import SHARED, command, needs_shared
from tests.tasks.building.rules import Source, check_task, read_record, read_rows, root_of
from tests.tasks.building.treebanks import read_treebanks, toy_treebank, write_treebank


def build(source, language, out, *flags):
    assert (
        command(
            "build_tasks", f"--input={source}", f"--language={language}", f"--out={out}", *flags
        )
        == 0
    )
    return out / language


@pytest.fixture(scope="module")
def english(tmp_path_factory):
    """With a space after every word, so that the checks can undo each edit word by word."""
    root = tmp_path_factory.mktemp("tasks")
    sentences = read_treebanks(sorted((SHARED / "ud" / "en").iterdir()))
    folder = build(write_treebank(root / "spaced.conllu", sentences), "en", root / "out")
    return folder, Source(sentences)


@needs_shared
@pytest.mark.slow
@pytest.mark.parametrize("task", TASK_FILES)
def test_every_english_label_follows_from_the_source_trees(english, task):
    folder, source = english
    check_task(folder, task, source)


@needs_shared
@pytest.mark.slow
def test_the_english_tasks_pass_the_audit(tmp_path, capsys):
    assert command("audit", build(SHARED / "ud", "en", tmp_path).parent) == 0
    assert "9 of 9 tasks passed" in capsys.readouterr().out


@needs_shared
def test_no_one_verb_dominates_a_test_split(english):
    folder, source = english
    rows = [row for row in read_rows(folder, "Tense") if row[0] == "te"]
    verbs = collections.Counter(root_of(source.trees[text]).form for _, _, text in rows)
    assert max(verbs.values()) < len(rows) / 4


@needs_shared
def test_a_small_treebank_gives_what_it_can_and_says_why_not_the_rest(tmp_path, capsys):
    folder = build(SHARED / "ud" / "de", "de", tmp_path)
    record, output = read_record(folder), capsys.readouterr().out
    assert "too few examples" in record["skipped"]["TreeDepth"]
    assert "TreeDepth skipped: too few examples" in output
    assert record["tasks"]["ObjNum"]["too_small"] and not record["tasks"]["BiShift"]["too_small"]
    assert "too small" in output
    assert {*record["tasks"], *record["skipped"]} == set(TASK_FILES)
    assert command("audit", folder) == 0

    files = (
        lzma.decompress(path.read_bytes()).decode() for path in (SHARED / "ud" / "de").iterdir()
    )
    written = {" ".join(text.split()) for text in re.findall("# text = (.*)", "\n".join(files))}
    letters = {"".join(sorted(text)) for text in written}
    for _, label, text in read_rows(folder, "BiShift"):
        assert (text in written) == (label == "O") and "".join(sorted(text)) in letters
    texts = {text for *_, text in read_rows(folder, "SentLen")}
    assert texts <= written and any(" im " in text for text in texts)


@settings(derandomize=True, deadline=None, database=None, max_examples=3, phases=[Phase.generate])
@given(st.integers(0, 10**6), st.integers(700, 1300), st.sampled_from([120, 370, 100_000]))
def test_the_rules_hold_for_any_corpus_seed_and_size(tmp_path_factory, seed, count, most):
    sentences = toy_treebank(count, seed)
    sentences += sentences[::7]
    root = tmp_path_factory.mktemp("toy")
    source = write_treebank(root / "toy.conllu", sentences)
    folder = build(source, "eo", root, f"--seed={seed}", f"--sentences={most}")
    tasks, trees = read_record(folder)["tasks"], Source(sentences)
    assert {"BiShift", "SubjNum", "ObjNum", "Tense"} <= set(tasks)
    for task, entry in tasks.items():
        check_task(folder, task, trees)
        assert entry["sizes"]["train"] <= most


def test_enough_text_fills_all_nine_tasks_to_the_size_asked_for(tmp_path):
    sentences = toy_treebank(5000)
    folder = build(
        write_treebank(tmp_path / "toy.conllu", sentences), "eo", tmp_path, "--sentences=500"
    )
    tasks, source = read_record(folder)["tasks"], Source(sentences)
    assert list(tasks) == list(TASK_FILES)
    for task, entry in tasks.items():
        check_task(folder, task, source)
        size = 50 - 50 % entry["classes"]
        assert entry["sizes"] == {"train": 10 * size, "validation": size, "test": size}, task
