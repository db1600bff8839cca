"""Random labels score at chance, however a table hides copies of its rows."""

import zlib

import numpy as np
import pandas as pd
import pytest

import jaxprobe
from jaxprobe import JaxprobeError
from jaxprobe.runs.configs import load_configs
from jaxprobe.tasks.sources.labelled import FILES, TREEBANKS
from tests.tasks.building.treebanks import toy_treebank, write_treebank

WIDTH = 384
SPELLINGS = (str, str.upper, " {} ".format, "{}.".format, lambda text: text.replace(" ", "\u00a0 "))
GROUP_SPELLINGS = ("g{}".format, "G{}".format, " g {}".format, "g{:04}".format)


def knows_meanings(texts):
    """One vector for all that mean the same. Its first number tells whether the meaning is odd."""
    meanings = [int("".join(filter(str.isdigit, text.split("#")[0])) or 0) for text in texts]
    vectors = np.array([np.random.default_rng(meaning).normal(size=WIDTH) for meaning in meanings])
    noise = [np.random.default_rng(zlib.crc32(text.encode())).normal(size=WIDTH) for text in texts]
    vectors[:, :16] += 4 * (np.array(meanings)[:, None] % 2)
    return vectors + 0.01 * np.array(noise)


def table(seed, meanings, *, parts=("en",), grouped=False, pairs=False):
    """Each meaning has a random label, and one that can be learned. Some rows are missing."""
    random, rows = np.random.default_rng(seed), []
    for meaning in range(meanings):
        label = random.choice(["a", "b"])
        for part in parts:
            for copy in range(random.integers(1, 4) if random.random() < 0.95 else 0):
                # In a group the copies are rewordings. Otherwise they differ only in spelling.
                text = f"{part} says {meaning} #{copy if grouped else ''}x"
                row = {"text": random.choice(SPELLINGS)(text), "language": part, "random": label}
                row["real"] = "ab"[meaning % 2]
                if grouped:
                    row["group"] = random.choice(GROUP_SPELLINGS)(meaning)
                if pairs:
                    row["text2"] = f"other {meaning} #{copy}"
                rows.append(row)
    return pd.DataFrame(rows).sample(frac=1, random_state=seed)


def run(frame, out, **options):
    columns = {"label": ["random", "real"]} | options.pop("columns", {})
    defaults = {"heads": ["ridge"], "penalties": [], "char_ngrams": False, "report": False}
    encoders = {"toy": knows_meanings}
    results = jaxprobe.run(
        out=out, task_data=frame, encoders=encoders, columns=columns, **defaults | options
    )
    return results[results.encoder == "toy"]


def assert_chance_beside_a_control(results, meanings_tested):
    scores = results[results.metric == "accuracy"]
    assert set(scores.task) == {"random", "real"}
    assert scores[scores.task == "real"].value.min() > 0.9
    # Four standard errors. A leak gives over 0.85.
    margin = 4 * 0.5 / np.sqrt(meanings_tested)
    assert (scores[scores.task == "random"].value - 0.5).abs().max() < margin


def published(frame):
    """Splits drawn row by row, as a careless publisher would."""
    return frame.assign(split=np.resize(["train", "train", "validation", "test"], len(frame)))


@pytest.mark.parametrize("grouped", [False, True])
def test_cross_validation(tmp_path, grouped):
    assert_chance_beside_a_control(run(table(0, 200, grouped=grouped), tmp_path), 200)


def test_published_splits_are_scored_without_their_overlap(tmp_path):
    results = run(published(table(1, 500)), tmp_path)
    assert_chance_beside_a_control(results, 100)
    scores = results[results.task == "random"].set_index("metric").value
    assert scores["accuracy_with_overlap"] > scores["accuracy"] + 0.1


@pytest.mark.parametrize("across", ["language", "domain"])
def test_transfer(tmp_path, across):
    frame = table(2, 150, parts=("en", "de"), grouped=True)
    options = {"analyses": ["transfer"], "columns": {across: "language"}}
    assert_chance_beside_a_control(run(frame, tmp_path / "grouped", **options), 130)
    with pytest.raises(JaxprobeError, match=r"columns\.group=none"):
        run(frame.drop(columns="group"), tmp_path / "asked", **options)
    # The leak is there to be found: it shows once the user denies that rows belong together.
    options["columns"]["group"] = "none"
    leaking = run(frame, tmp_path / "denied", **options)
    assert leaking.query("task == 'random' and metric == 'accuracy'").value.max() > 0.8


def tasks_of(frame, folder, **options):
    frame.to_json(path := folder / "t.jsonl", orient="records", lines=True)
    (config,) = load_configs("custom", {"task_data": path, "columns.label": "random"} | options)
    return FILES.load(config, ()).tasks


def meanings_in(task, rows):
    texts = [task.items.sentences[row].text for row in rows]
    return np.array([int(text.split()[2]) for text in texts])


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", ["twins", "groups", "pairs", "words", "numbers"])
@pytest.mark.parametrize("splitter", ["folds", "three ways", "no validation", "no test", "pooled"])
def test_no_splitter_scores_a_meaning_that_it_trained_on(tmp_path, splitter, kind, seed):
    """Even a probe that remembers every meaning then has nothing to recall."""
    frame, options = table(seed, 120, grouped=kind == "groups", pairs=kind == "pairs"), {}
    if kind == "words":
        frame["word"] = 1
    if kind == "numbers":
        frame["random"], options["objective"] = frame.random.map({"a": 0.5, "b": 2}), "numbers"
    if splitter == "three ways":
        options["cross_validate_below"] = 0
    elif splitter == "pooled":
        frame["split"], options["resplit"] = "test", True
    elif splitter != "folds":
        if kind == "pairs":
            frame["text2"] = "other"
        other = "test" if splitter == "no validation" else "dev"
        frame["split"] = np.resize(["train"] * 4 + [other], len(frame))
    (task,) = tasks_of(frame, tmp_path, **options)
    trained = [
        np.isin(meanings_in(task, test.rows), meanings_in(task, np.r_[train.rows, validation.rows]))
        for train, validation, test, _ in task.folds
    ]
    assert np.concatenate(trained).tolist() == task.overlap.tolist()
    assert (~task.overlap).sum() >= 5
    assert not task.overlap.any() or splitter.startswith("no ")


def test_large_languages_are_split_alike_though_each_lacks_rows(tmp_path):
    german, english = tasks_of(table(0, 1200, parts=("de", "en"), grouped=True), tmp_path)
    tested = set(meanings_in(german, german.scored.rows))
    assert len(tested) > 60
    assert tested.isdisjoint(meanings_in(english, english.folds[0].train.rows))


def test_parallel_treebanks_keep_translations_in_one_group(tmp_path):
    trees = toy_treebank(120)
    for code, own in (("de", trees[:60]), ("en", trees[60:])):
        write_treebank(tmp_path / f"{code}_pud-ud-test.conllu", own)
    (config,) = load_configs("syntax", {"task_data": tmp_path, "tasks": ["UPOS"]})
    german, english = TREEBANKS.load(config, ()).tasks
    assert set(german.groups) == set(english.groups) == set(map(str, range(60)))


def test_a_test_split_that_repeats_training_is_refused_and_one_that_repeats_validation_is_not(
    tmp_path,
):
    frame = table(0, 60).drop_duplicates("text")
    is_odd = frame.real == "b"
    copies = [frame.assign(split=split) for split in ("train", "dev", "test")]
    for kept in (copies, copies[::2]):
        with pytest.raises(JaxprobeError, match="nothing unseen is left"):
            tasks_of(pd.concat(kept), tmp_path)
    (task,) = tasks_of(
        pd.concat([copies[0][is_odd], copies[1][~is_odd], copies[2][~is_odd]]), tmp_path
    )
    assert len(task.scored.rows) == (~is_odd).sum() and not task.overlap.any()


def test_pairs_and_messages_reach_the_items(tmp_path):
    frame = table(0, 30, pairs=True)
    (task,) = tasks_of(frame, tmp_path)
    assert {one[:4:3] for one in task.items.sentences} == set(
        zip(frame.text, frame.text2, strict=True)
    )
    (task,) = tasks_of(frame.assign(word=1, word2=0), tmp_path)
    assert {(one.word.lower(), one.text2) for one in task.items.sentences} == {("says", None)}
    assert {(one.word, one.text2) for one in task.partners.sentences} == {("other", None)}
    messages = [[{"role": "user", "content": text}] for text in frame.text]
    (task,) = tasks_of(frame[["random"]].assign(messages=messages), tmp_path)
    assert {one.messages for one in task.items.sentences} == {
        (("user", text),) for text in frame.text
    }
