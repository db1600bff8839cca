import shutil

import numpy as np
import pytest
import torch
import transformers

from jaxprobe import load_encoder
from jaxprobe.encoders.base import Readout
from jaxprobe.encoders.flax.models import bert_weights
from jaxprobe.encoders.flax.porting import parameter_shapes
from tests.support import sample_texts
from tests.tiny_models import our_vectors, reference_vectors, worst_error

TEXTS = sample_texts(1)[:4]
FIRST, TOP = Readout(1, "mean"), Readout(3, "mean")


@pytest.fixture
def weightless(tiny_bert, tmp_path):
    ignore = shutil.ignore_patterns("*.safetensors")
    return shutil.copytree(tiny_bert, tmp_path / "model", ignore=ignore)


def test_the_seed_alone_decides_the_weights(tiny_bert, weightless):
    names = [f"random:{tiny_bert}", f"random:{weightless}+seed=0", f"random:{tiny_bert}+seed=1"]
    encoders = [load_encoder(name) for name in (*names, tiny_bert)]
    fingerprints = [encoder.fingerprint for encoder in encoders]
    assert fingerprints[0] == fingerprints[1]
    assert len(set(fingerprints)) == 3
    first, same, other_seed, trained = (
        our_vectors(encoder, TEXTS, [FIRST, TOP]) for encoder in encoders
    )
    assert worst_error(first, same) == 0
    assert worst_error(our_vectors(encoders[0], TEXTS, [FIRST]), first) == 0
    assert min(worst_error(first, other_seed), worst_error(first, trained)) > 0.1


def test_it_is_a_model_that_transformers_could_have_initialised(weightless):
    encoder = load_encoder(f"random:{weightless}")
    model = transformers.AutoModel.from_config(transformers.AutoConfig.from_pretrained(weightless))
    table, fresh = bert_weights.weight_table(encoder.config), model.state_dict()
    for path, shape in parameter_shapes(encoder._model.outline).items():
        encoder._model.weights.read_into(drawn := np.empty(shape, np.float32), path)
        for name, part in zip(table[path], np.split(drawn, len(table[path]), -1), strict=True):
            # The smallest random tensor has 64 numbers, so its deviation is known to about 9%.
            assert part.std() == pytest.approx(fresh[name].numpy().std(), rel=0.5)
            assert part.mean() == pytest.approx(fresh[name].numpy().mean(), abs=0.015)
            fresh[name].copy_(torch.tensor(part.T if path.endswith("kernel") else part))
    model.save_pretrained(weightless)
    reference = reference_vectors(weightless, TEXTS, 160)
    assert worst_error(our_vectors(encoder, TEXTS, reference), reference) < 1e-4
