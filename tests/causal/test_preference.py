"""`preference`, against transformers, and beside a probe."""

import numpy as np
import pandas as pd
import pytest

import jaxprobe
from jaxprobe.data.sentence import Sentence
from jaxprobe.encoders.edits import Edit
from jaxprobe.encoders.scoring import Scorer, Where
from tests.causal.toys import letter_pairs
from tests.docs.test_pages import code_blocks, page
from tests.encoders.in_pytorch import Reference
from tests.tiny_models import edit_json, load, save_family


def run(model, pairs, out, **settings):
    return jaxprobe.run(
        "minimal_pairs", task_data=pairs, encoders=[f"tiny={model}"], out=out, **settings
    )


@pytest.mark.parametrize(("scoring", "scored"), [(None, [0, 1, 2, 3]), ("masked_word", [0, 1])])
def test_margins_match_transformers_and_the_rest_are_counted(tiny_bert, tmp_path, scoring, scored):
    pairs = [("ab c.", "ab d."), ("ab d.", "ab c."), ("a ce", "a d"), ("a b", "a b")]
    table = pd.DataFrame([*pairs, ("a " * 200 + "b", "a " * 200 + "c")], columns=["good", "bad"])
    results = run(tiny_bert, table, tmp_path, analyses=["preference"], scoring=scoring)
    reference, span = Reference(tiny_bert, causal=False), (3, 4) if scoring else None
    scores = [[reference.score(text, "pll_word_l2r", span) for text in pairs[n]] for n in scored]
    expected = np.subtract(*np.transpose(scores))
    margins = pd.read_csv(tmp_path / "margins.csv").margin
    np.testing.assert_allclose(margins.dropna(), expected, atol=1e-3)
    rows = results.set_index("metric")
    assert set(rows.encoder) == {"tiny"}
    assert (rows.value.accuracy, rows.n.accuracy) == (np.mean(expected > 0), len(scored))
    assert rows.value.margin == pytest.approx(expected.mean(), abs=1e-3)
    assert (rows.value.unscored, rows.n.unscored) == (5 - len(scored), 5)


def test_a_probe_and_the_model_are_compared_on_the_same_pairs(tiny_bert, tmp_path):
    pairs = letter_pairs().query("language == 'en'")
    # Only a bad sentence has this mark, so a probe can always tell.
    pairs = pairs.assign(bad=pairs.bad + "!!!")
    results = run(tiny_bert, pairs, tmp_path, layers=[0], char_ngrams=False)
    rows = results.query("encoder == 'tiny'").set_index(["analysis", "metric"])
    is_tested = (pairs.split == "test").to_numpy()
    wins = pd.read_csv(tmp_path / "margins.csv").margin > 0
    assert rows.n["preference", "accuracy"] == len(pairs)
    assert rows.n["probe", "pair_accuracy"] == rows.n["probe", "model_accuracy"] == is_tested.sum()
    assert rows.value["probe", "pair_accuracy"] == 1
    assert rows.value["probe", "model_accuracy"] == wins[is_tested].mean()


def test_a_model_without_a_head_is_refused_by_name(tiny_bert, tmp_path):
    with pytest.raises(jaxprobe.JaxprobeError, match=r"Cannot score with tiny\..*are random"):
        run(f"random:{tiny_bert}", letter_pairs(), tmp_path)


def test_sentences_that_begin_alike_score_as_they_do_alone(tmp_path):
    save_family(tmp_path, num_key_value_heads=2)
    edit_json(tmp_path / "tokenizer_config.json", bos_token="<s>")
    scorer = Scorer(load(tmp_path, 1, tokens_per_device=256))
    texts = ["Die Hunde sind alt.", "Die Hunde ist alt.", "Die Hunde", "Die Hund da", "Die Hunde"]
    words = [(4, 9), (4, 9), (0, 3), (4, 8), (4, 9)]
    variants = [(), [Edit(1, np.ones((32, 1)), np.eye(1, 32))]]
    for kind in ("tokens", "word", "prediction"):
        together = scorer.score(list(map(Sentence, texts)), variants, Where(kind, words))
        alone = [
            scorer.score([Sentence(text)], variants, Where(kind, [word]))
            for text, word in zip(texts, words, strict=True)
        ]
        np.testing.assert_allclose(together, np.hstack(alone), rtol=1e-5)


def test_the_manuals_python_example(tiny_bert, monkeypatch):
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: str(tiny_bert))
    exec(*code_blocks(page("using.md"), "python"), variables := {})
    expected = Reference(tiny_bert, causal=False).score(
        "The dogs are old.", "pll_word_l2r", (9, 12)
    )
    assert variables["good"] == pytest.approx(expected, rel=1e-4)
    assert variables["halved"].shape == (2,)
