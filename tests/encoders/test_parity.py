import numpy as np
import pytest

from jaxprobe.encoders.base import Readout
from jaxprobe.encoders.checkpoints.hub import open_checkpoint
from jaxprobe.encoders.names import parse_encoder_name
from jaxprobe.errors import JaxprobeError
from tests.support import sample_texts
from tests.tiny_models import (
    load,
    our_vectors,
    reference_vectors,
    save_bert,
    save_distilbert,
    worst_error,
)

# float32 rounding stays well under this, and a wrong weight or position is far over it.
TOLERANCE = 1e-4
TEXTS = [
    *sample_texts(2),
    "a",
    "Special tokens typed as text: <pad> then [PAD] then </s> and [SEP] ሰላም 🙂",
    " ".join(sample_texts(1)[:5]),
    " ".join(sample_texts(4)),  # past every model's length
]


@pytest.fixture(
    params=[
        "tiny_bert",
        "tiny_xlmr",
        pytest.param("mbert", marks=pytest.mark.real_weights),
        pytest.param("xlmr", marks=pytest.mark.real_weights),
    ]
)
def model(request):
    """A model's folder, and the most tokens that it takes."""
    if request.param.startswith("tiny"):
        return request.getfixturevalue(request.param), 160
    try:
        return open_checkpoint(parse_encoder_name(request.param)).folder, 512
    except JaxprobeError as error:
        pytest.skip(str(error))


def test_every_layer_and_pooling_matches_transformers_whatever_the_neighbours(model):
    folder, max_tokens = model
    reference = reference_vectors(folder, TEXTS, max_tokens)
    encoder = load(folder)
    together = our_vectors(encoder, TEXTS, reference)
    assert worst_error(together, reference) < TOLERANCE

    for chosen in ([3], list(range(29, -1, -3))):
        apart = our_vectors(encoder, [TEXTS[index] for index in chosen], reference)
        assert worst_error(apart, {k: rows[chosen] for k, rows in together.items()}) < TOLERANCE


def test_distilbert(tmp_path):
    reference = reference_vectors(save_distilbert(tmp_path), TEXTS[:4], 160)
    encoder = load(tmp_path)
    assert encoder.backend == "flax"
    assert worst_error(our_vectors(encoder, TEXTS[:4], reference), reference) < TOLERANCE


def test_the_comparison_notices_other_weights(tiny_bert, tmp_path):
    reference = reference_vectors(save_bert(tmp_path, seed=1), TEXTS, 160)
    assert worst_error(our_vectors(load(tiny_bert), TEXTS, reference), reference) > 0.1


@pytest.mark.parametrize("activation", ["gelu_new", "relu"])
def test_other_activations(activation, tmp_path):
    reference = reference_vectors(save_bert(tmp_path, hidden_act=activation), TEXTS[:4], 160)
    assert worst_error(our_vectors(load(tmp_path), TEXTS[:4], reference), reference) < TOLERANCE


@pytest.mark.parametrize(
    "model",
    [
        "tiny_bert",
        "tiny_xlmr",
        pytest.param("mbert", marks=pytest.mark.real_weights),
        pytest.param("xlmr", marks=[pytest.mark.real_weights, pytest.mark.thorough]),
    ],
    indirect=True,
)
def test_bfloat16_is_close_but_not_the_same(model):
    folder, _ = model
    exact_encoder = load(folder)
    top = Readout(exact_encoder.depth, "mean")
    exact = our_vectors(exact_encoder, TEXTS[:10], [top])[top]
    rough = our_vectors(load(folder, dtype="bfloat16"), TEXTS[:10], [top])[top]
    # bfloat16 rounds to 0.4%; a few such errors add up.
    errors = np.linalg.norm(rough - exact, axis=1) / np.linalg.norm(exact, axis=1)
    assert 1e-5 < errors.max() < 0.03


@pytest.mark.parametrize("device_count", [1, 3, 8])
def test_any_number_of_devices(tiny_xlmr, device_count):
    reference = reference_vectors(tiny_xlmr, TEXTS[:30], 160)
    vectors = our_vectors(load(tiny_xlmr, device_count), TEXTS[:30], [Readout(3, "max")])
    assert worst_error(vectors, reference) < TOLERANCE


def test_sentences_keep_their_places_across_batches_and_repeats(tiny_xlmr):
    texts = [*TEXTS[:30], *TEXTS[5:10]]
    reference = reference_vectors(tiny_xlmr, texts, 160)
    vectors = our_vectors(load(tiny_xlmr, 1, tokens_per_device=256), texts, [Readout(3, "max")])
    assert worst_error(vectors, reference) < TOLERANCE
