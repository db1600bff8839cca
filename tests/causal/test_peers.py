"""That the benchmark's works on minimal pairs run, and agree with transformers."""

import json

import pytest

from tests.causal.toys import letter_pairs, planted_pairs, save_planted
from tests.support import command


@pytest.mark.slow
@pytest.mark.parametrize("is_causal", [False, True])
def test_both_sides_give_the_same_margins(tiny_bert, tmp_path, is_causal):
    model = save_planted(tmp_path / "model") if is_causal else tiny_bert
    (planted_pairs(0) if is_causal else letter_pairs()).to_csv(pairs := tmp_path / "pairs.csv")
    flags = [f"--encoder={model}", f"--pairs={pairs}", f"--out={tmp_path / 'times.json'}"]
    assert command("benchmark", "--work=scoring,edits", "--repeats=1", *flags) == 0
    comparisons = json.loads((tmp_path / "times.json").read_text())["comparisons"]
    assert [own["difference"] < 1e-4 for own in comparisons] == [True, True]
