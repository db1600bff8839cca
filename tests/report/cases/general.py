"""Small runs whose figures are all drawn. Each `case_*` writes a run folder to `out`."""

import zlib

import numpy as np

import jaxprobe
from jaxprobe.data import SAMPLE_FOLDER
from tests.runs import toy_tasks
from tests.tasks.building.treebanks import toy_treebank, write_treebank

BRIEF = {"report": False, "layers": [0, 1], "heads": ["ridge"]}


def toy_encoder(seed, depth=2):
    def vectors(texts, language):
        def noise(text):
            return np.random.default_rng([seed, zlib.crc32(text.encode())]).normal(
                size=(depth + 1, 8)
            )

        return dict(enumerate(np.stack([noise(text) + noise(language) for text in texts], 1)))

    return jaxprobe.load_encoder(vectors, version=f"{seed} {depth}")


def paired_run(out, encoders, **overrides):
    options = {"tasks": ["37A", "81A"], "heads": ["ridge"], "sentences": 20, "report": False}
    jaxprobe.run(out=out, encoders=encoders, **options | {"layers": "top"} | overrides)
    return out


def two_encoders():
    return {"encoders": {"a": toy_encoder(0), "b": toy_encoder(1)}, "char_ngrams": False} | BRIEF


def case_words(out, tiny_bert, tmp_path):
    jaxprobe.run(
        "syntax",
        encoders=[f"tiny={tiny_bert}"],
        task_data=write_treebank(tmp_path / "en_toy-ud-train.conllu", toy_treebank(60)),
        tasks=["UPOS", "Number", "Tree"],
        analyses=["probe", "selectivity", "erase"],
        erase="UPOS",
        tree={"max_epochs": 1},
        out=out,
        **BRIEF,
    )


def case_transfer(out, tmp_path):
    tasks = {"task_data": toy_tasks.write(tmp_path / "toy tasks"), "tasks": ["Tense"]}
    jaxprobe.run(analyses=["probe", "transfer", "compare"], out=out, **tasks, **two_encoders())


def case_retrieval(out):
    corpus = {"corpus": SAMPLE_FOLDER, "languages": ["da", "sv"], "target_language": "de"}
    jaxprobe.run("alignment", out=out, **corpus, **two_encoders())


def case_partner_swap(out):
    paired_run(out, {"a": toy_encoder(0)}, analyses=["partner_swap"])
