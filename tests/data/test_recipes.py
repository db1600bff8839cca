"""The manual's recipe for each layout, on model-written files."""

import json
import re

import pandas as pd
import pytest

from jaxprobe.config.loading import from_command_line
from jaxprobe.runs.configs import RunConfig, load_configs
from jaxprobe.runs.experiments import load_experiments
from tests.data.test_layouts import lines
from tests.data.test_task_files import write
from tests.support import ROOT

MANUAL = (ROOT / "docs" / "own-data.md").read_text("utf-8")
# tests/data/test_layouts.py has the hub.
RECIPES = re.findall(r"\| `(--task_data=(?!hf:).*)` \|", MANUAL)
ROWS = {"train": range(40), "dev": range(40, 50), "test": range(50, 60)}
# Each recipe's tasks, with their kind of item and their classes.
EXPECTED = [
    [("reviews in und", "sentence", "0 1")],
    [("in_domain in und", "sentence", "0 1")],
    [("eng in und", "word", "B-PER O")],
    [("eng in und", "word", "NNP VBZ")],
    [("art in und", "sentence", "")],
    [("latitude in und", "sentence", ""), ("longitude in und", "sentence", "")],
    [("stsb in de", "sentence pair", ""), ("stsb in en", "sentence pair", "")],
    [("snli_1.0 in und", "sentence pair", "no yes")],
    [("mcl-wic in en", "word pair", "F T"), ("mcl-wic in fr", "word pair", "F T")],
    [("prompts in und", "conversation", "0 1")],
    [(f"facts in und ({domain})", "sentence", "0 1") for domain in ("cities", "negated")],
]


def word_pairs(stem, rows):
    places = {"start1": "0", "end1": "3", "start2": "2", "end2": "5"}
    pairs = [{"id": n, "sentence1": f"Bat {n}", "sentence2": f"A bat {n}"} | places for n in rows]
    tags = [{"id": n, "tag": "TF"[n % 2]} for n in rows]
    return {f"mcl-wic/{stem}.data": json.dumps(pairs), f"mcl-wic/{stem}.gold": json.dumps(tags)}


def files():
    rows = ROWS["train"]
    table = pd.DataFrame({"title": [f"Work {n}" for n in rows], "label": [n % 2 for n in rows]})
    facts = table.rename(columns={"title": "statement"}).assign(city=rows, domain="cities")
    negated = facts.assign(statement="Not " + facts.statement, domain="negated")
    found = {
        "reviews.jsonl": lines(*({"text": f"Review {n}", "label": n % 2} for n in rows)),
        "art.csv": table.assign(
            release_date=[f"{1950 + n}-07-02" for n in rows], is_test=[n > 29 for n in rows]
        ).to_csv(),
        "places.csv": table.assign(name=table.title, latitude=rows, longitude=rows[::-1]).to_csv(),
        "prompts.jsonl": lines(
            *({"messages": [{"role": "user", "content": f"Hi {n}"}], "label": n % 2} for n in rows)
        ),
        "facts.csv": pd.concat([facts, negated]).to_csv(),
    }
    for (split, rows), ending in zip(ROWS.items(), ("train", "testa", "testb"), strict=True):
        found[f"cola/in_domain_{split}.tsv"] = "".join(f"a\t{n % 2}\t\tRow {n}.\n" for n in rows)
        found[f"conll2003/eng.{ending}"] = "-DOCSTART- -X- O O\n\n" + "".join(
            f"Ada{n} NNP B-NP B-PER\nsings VBZ B-VP O\n\n" for n in rows
        )
        for code in ("de", "en"):
            scored = (f"{code} {n}.,Other {n}.,{n % 9 / 2}\n" for n in rows)
            found[f"stsb/stsb-{code}-{split}.csv"] = "".join(scored)
        pairs = ({"sentence1": f"A {n}", "sentence2": f"B {n}"} for n in rows)
        found[f"snli/snli_1.0_{split}.jsonl"] = lines(
            *(pair | {"gold_label": ["yes", "no", "-"][n % 3]} for n, pair in enumerate(pairs))
        )
        found |= word_pairs(f"{split}.en-en", rows)
    return found | word_pairs("dev.fr-fr", ROWS["dev"])


@pytest.mark.parametrize(("recipe", "expected"), list(zip(RECIPES, EXPECTED, strict=True)))
def test_a_recipe_gives_its_tasks(recipe, expected, tmp_path, monkeypatch):
    write(tmp_path, files())
    monkeypatch.chdir(tmp_path)
    given = re.findall(r"--(?:set )?([\w.]+)=(\S*)", recipe)
    overrides = {key: from_command_line(key, text, RunConfig) for key, text in given}
    (experiment,) = load_experiments(load_configs(None, overrides))
    assert [
        (task.title, experiment.data["tasks"][task.title]["kind"], " ".join(task.classes))
        for task in experiment.tasks
    ] == expected
