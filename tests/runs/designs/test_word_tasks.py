"""Words in their sentences, relations and trees."""

import itertools
import shutil

import numpy as np
import pandas as pd
import pytest
import scipy.sparse.csgraph
import scipy.stats

import jaxprobe
from jaxprobe.analyses.general.baselines import lookups
from jaxprobe.analyses.statistics.scoring import score_answers
from jaxprobe.results.predictions import Answers
from jaxprobe.results.tables import Row
from jaxprobe.runs.configs import load_configs
from jaxprobe.runs.experiments import load_experiments
from jaxprobe.tasks.items import Items
from jaxprobe.tasks.trees import tree_distances
from tests.tasks.building.treebanks import toy_treebank, write_treebank


@pytest.fixture(scope="module")
def treebank(tmp_path_factory):
    folder = tmp_path_factory.mktemp("treebank") / "UD_English-Toy"
    trees = toy_treebank(150)
    for split, part in (("train", trees[:90]), ("dev", trees[90:110]), ("test", trees[110:])):
        write_treebank(folder / f"en_toy-ud-{split}.conllu", part)
    return folder


@pytest.fixture(scope="module")
def tree_task(treebank):
    (experiment,) = load_experiments(
        load_configs("syntax", {"task_data": treebank, "tasks": ["Tree"]})
    )
    return experiment.tasks[0]


def sentences_of(task):
    """Each test sentence's places, heads, and which of its words are not punctuation."""
    _, rows, heads = task.scored
    for places in np.split(np.arange(len(rows)), task.folds[0].test.lengths.cumsum()[:-1]):
        yield places, heads[places] - places[0], ~task.is_punctuation[rows[places]]


def tree_scores(task, answers):
    rows = score_answers(Answers(Row.of(task, "probe", "e"), task, answers))
    return {row.metric: row.value for row in rows}


@pytest.mark.parametrize("length", [500, 5000])
def test_a_tree_is_scored_up_to_the_limit_and_refused_past_it(treebank, tmp_path, length):
    shutil.copytree(treebank, tmp_path, dirs_exist_ok=True)
    rows = (f"{word + 1}\tw{word}\t_\tX\t_\t_\t{word}\tdep\t_\t_\n" for word in range(length))
    (tmp_path / "en_toy-ud-test.conllu").write_text("".join(rows))
    configs = load_configs("syntax", {"task_data": tmp_path, "tasks": ["Tree"]})
    if length > 500:
        with pytest.raises(jaxprobe.JaxprobeError, match=r"5,000 words, and the limit .* 'w0 w1"):
            load_experiments(configs)
    else:
        (task,) = load_experiments(configs)[0].tasks
        assert task.values_of(lookups(task)["chain"]).tolist() == list(range(length))


def test_uuas_and_spearman_match_a_direct_computation(tree_task):
    points = np.random.default_rng(0).normal(size=(len(tree_task.scored.rows), 4))
    found = edges = neighbouring = 0
    correlations = []
    for places, heads, is_word in sentences_of(tree_task):
        distances = np.square(points[places, None] - points[places]).sum(-1)
        words = np.flatnonzero(is_word)
        tree = scipy.sparse.csgraph.minimum_spanning_tree(distances[np.ix_(words, words)])
        predicted = {frozenset(words[list(edge)]) for edge in zip(*tree.nonzero(), strict=True)}
        gold = {frozenset([word, heads[word]]) for word in words if heads[word] in words} - {
            frozenset([word]) for word in words
        }
        chain = {frozenset(pair) for pair in itertools.pairwise(words)}
        found, edges = found + len(gold & predicted), edges + len(gold)
        neighbouring += len(gold & chain)
        pairs = zip(distances, tree_distances(heads), strict=True)
        rho = np.mean([scipy.stats.spearmanr(*pair).statistic for pair in pairs])
        correlations.append((len(heads), rho))
    by_length = pd.DataFrame(correlations).groupby(0)[1].mean().loc[5:50]
    assert tree_scores(tree_task, tree_task.pool([points])) == pytest.approx(
        {"uuas": found / edges, "spearman": by_length.mean()}, abs=1e-6
    )
    assert found / edges < 0.5
    assert tree_scores(tree_task, lookups(tree_task)["chain"])["uuas"] == neighbouring / edges


def test_points_that_embed_the_gold_trees_score_one(tree_task):
    points = np.zeros((len(tree_task.scored.rows), tree_task.lengths.max()))
    for places, heads, _ in sentences_of(tree_task):
        for word in range(len(heads)):
            above = word
            while heads[above] != above:
                points[places[word], above], above = 1, heads[above]
    assert tree_scores(tree_task, tree_task.pool([points])) == pytest.approx(
        {"uuas": 1, "spearman": 1}
    )


def test_a_sentence_that_loses_a_word_is_left_out_whole(tree_task):
    first, second, *_ = sentences_of(tree_task)
    lost = tree_task.items.sentences[tree_task.scored.rows[1]]
    narrowed = tree_task.among(Items.of(word for word in tree_task.items.sentences if word != lost))
    assert len(narrowed.scored.rows) == len(tree_task.scored.rows) - len(first[0])
    for found, expected in zip(next(sentences_of(narrowed))[1:], second[1:], strict=True):
        assert found.tolist() == expected.tolist()


def test_tags_relations_and_trees_from_a_treebank(treebank, tiny_bert, tmp_path):
    results = jaxprobe.run(
        "syntax",
        out=(out := tmp_path / "out"),
        task_data=treebank,
        tasks=["UPOS", "Deprel", "Tree"],
        encoders=[f"tiny={tiny_bert}"],
        analyses=["probe", "selectivity"],
        layers=[1],
        heads=["ridge"],
        tree={"hidden": [8], "max_epochs": 3},
    )
    assert set(results.suite) == {"word"}
    scores = results.set_index(["task", "analysis", "encoder", "metric"]).value.sort_index()
    assert {"tiny", "chain"} == set(results.query("metric == 'uuas'").encoder)
    assert (
        scores["UPOS", "probe", "word_type", "accuracy"]
        > 0.7
        > scores["UPOS", "probe", "majority", "accuracy"]
    )
    real, control, selectivity = (
        scores["UPOS", "selectivity", "tiny", metric]
        for metric in ("accuracy", "control_accuracy", "selectivity")
    )
    assert (real, selectivity) == (scores["UPOS", "probe", "tiny", "accuracy"], real - control)
    assert real > scores["UPOS", "probe", "majority", "accuracy"] + 0.15

    controls = jaxprobe.read_predictions(out, task="UPOS", encoder="tiny", condition="control")
    assert (controls.label == controls.prediction).mean() == control

    words = jaxprobe.read_predictions(out, task="UPOS", encoder="tiny", analysis="probe")
    vectors = jaxprobe.encode(
        tiny_bert, words.text, spans=words[["start", "end"]].values, layers=1
    )[1]
    assert (
        jaxprobe.load_probe(out, task="UPOS").predict(vectors).tolist() == words.prediction.tolist()
    )
    assert jaxprobe.load_probe(out, task="Deprel").directions.shape[1] == 2 * 32
    heads = jaxprobe.read_predictions(out, task="Tree", encoder="tiny")
    assert ((heads.label == 0).groupby(heads.text).sum() == 1).all()


def test_the_word_type_baseline_remembers_words_and_nothing_else(tmp_path, tiny_bert):
    rows = [("a cat", 1, "N", "train")] * 2 + [
        ("cats run", 1, "V", "train"),
        ("we run", 0, "P", "train"),
    ]
    rows += [(f"{word} dog", 1, "N", "train") for word in "bcd"] + [("e dog", 1, "N", "validation")]
    rows += [("they run", 1, "V", "test"), ("they walk", 1, "V", "test")]
    table = pd.DataFrame(rows, columns=["text", "word", "label", "split"])
    table.to_csv(path := tmp_path / "words.csv", index=False)
    (experiment,) = load_experiments(
        load_configs(None, {"task_data": path, "columns.word": "word"})
    )
    (task,) = experiment.tasks
    words = [task.items.sentences[row].word for row in task.scored.rows]
    guesses = task.values_of(lookups(task)["word_type"])
    assert dict(zip(words, guesses, strict=True)) == {"run": "V", "walk": "N"}
