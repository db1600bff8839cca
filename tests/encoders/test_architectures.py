import json
import re
import shutil
import sys
from pathlib import Path

import pytest
import transformers

from jaxprobe import load_encoder
from jaxprobe.encoders.checkpoints.checkpoint import Checkpoint
from jaxprobe.encoders.flax import models
from jaxprobe.encoders.flax.architectures import find_port
from tests.support import ROOT, sample_texts
from tests.tiny_models import (
    SIZES,
    our_vectors,
    reference_vectors,
    save_random,
    save_word_pieces,
    worst_error,
)

TEXTS = sample_texts(1)[:4]


@pytest.fixture
def add_the_documented_files(tmp_path, monkeypatch):
    page = (ROOT / "docs" / "extending.md").read_text("utf-8")
    files = {Path(p): code for p, code in re.findall(r"```python\n# (\S+)\n(.*?)```", page, re.S)}

    def add():
        for path, code in files.items():
            (tmp_path / path.name).write_text(code)
        monkeypatch.setattr(models, "__path__", [*models.__path__, str(tmp_path)])

    yield add
    for path in files:
        sys.modules.pop(f"{models.__name__}.{path.stem}", None)


def test_the_two_files_in_the_docs_port_electra(add_the_documented_files, tmp_path):
    folder = tmp_path / "model"
    config = transformers.ElectraConfig(
        vocab_size=save_word_pieces(folder), embedding_size=16, **SIZES
    )
    save_random(transformers.ElectraForPreTraining(config), folder, seed=0)
    assert load_encoder(folder).backend == "torch"
    add_the_documented_files()
    encoder, reference = load_encoder(folder), reference_vectors(folder, TEXTS, 160)
    assert encoder.backend == load_encoder(f"random:{folder}").backend == "flax"
    assert worst_error(our_vectors(encoder, TEXTS, reference), reference) < 1e-4


@pytest.mark.parametrize(
    "change", [{"model_type": "gpt2"}, {"is_decoder": True}, {"hidden_act": "silu"}]
)
def test_variants_that_a_port_does_not_compute_are_left_to_the_bridge(tiny_bert, tmp_path, change):
    path = Path(shutil.copy(tiny_bert / "config.json", tmp_path))
    assert find_port(Checkpoint(tmp_path))
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    assert find_port(Checkpoint(tmp_path)) is None
