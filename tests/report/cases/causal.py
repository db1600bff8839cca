"""Minimal pairs and interventions."""

import jaxprobe
from tests.causal.toys import letter_pairs


def case_minimal_pairs(out, tiny_bert):
    analyses = ["preference", "probe", "intervene"]
    settings = {"layers": [1, 3], "intervention": ["swap", "steer"], "random_edits": 1}
    jaxprobe.run(
        "minimal_pairs",
        task_data=letter_pairs(),
        encoders=[f"tiny={tiny_bert}"],
        analyses=analyses,
        out=out,
        report=False,
        **settings,
    )


def case_interventions_on_words(out, tiny_bert):
    words = letter_pairs().rename(columns={"good": "text"}).drop(columns="bad")
    settings = {"layers": [1, 3], "random_edits": 1, "char_ngrams": False, "report": False}
    jaxprobe.run(
        task_data=words, encoders=[f"tiny={tiny_bert}"], analyses=["intervene"], out=out, **settings
    )
