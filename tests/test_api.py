import numpy as np
import pytest

import jaxprobe
from jaxprobe import JaxprobeError

RANDOM = np.random.default_rng(0)
LABELS = RANDOM.choice(["past", "present"], 900)
NOISE = RANDOM.normal(size=(900, 8))
SIGNAL = NOISE + 3 * (LABELS == "past")[:, None]


def splits(vectors, labels=LABELS):
    return zip(np.split(vectors, 3), np.split(labels, 3), strict=True)


def test_the_public_names():
    assert jaxprobe.__all__ == [
        "JaxprobeError",
        "add_analysis",
        "add_task_source",
        "encode",
        "load_encoder",
        "load_probe",
        "probe",
        "read_predictions",
        "read_results",
        "run",
        "score",
    ]
    assert all(callable(getattr(jaxprobe, name)) for name in jaxprobe.__all__)


def test_probe_finds_a_signal_and_only_a_signal():
    found = jaxprobe.probe(*splits(SIGNAL))
    assert found.accuracy == (found.predictions == LABELS[600:]).mean() > 0.98
    assert found.macro_f1 > 0.98
    assert jaxprobe.probe(*splits(NOISE)).accuracy == pytest.approx(0.5, abs=0.1)


@pytest.mark.parametrize(
    ("vectors", "labels", "settings", "message"),
    [
        (np.where(SIGNAL > 5, np.nan, SIGNAL), LABELS, {}, "NaN"),
        (SIGNAL, LABELS[:600], {}, "one label per row"),
        (SIGNAL, np.zeros(900), {}, "one class"),
        (SIGNAL, np.where(LABELS == "past", np.nan, 1), {}, "missing labels"),
        (SIGNAL, LABELS, {"droput": 0}, "Did you mean 'dropout'"),
    ],
)
def test_probe_refuses_bad_input(vectors, labels, settings, message):
    with pytest.raises(JaxprobeError, match=message):
        jaxprobe.probe(*splits(vectors, labels), **settings)


def test_encode_keeps_rows_in_step(tiny_bert):
    encoder = jaxprobe.load_encoder(tiny_bert)
    layers = jaxprobe.encode(encoder, ["En.", "To tre fire.", "En."])
    assert {layer: array.shape for layer, array in layers.items()} == dict.fromkeys(
        range(4), (3, 32)
    )
    np.testing.assert_array_equal(
        jaxprobe.encode(tiny_bert, ["To tre fire."], layers=["top"])[3], layers[3][1:2]
    )
    for sentences, message in [
        ("En.", "takes a list"),
        (["En.", " "], "Sentence 1"),
        ([None], "not a string"),
    ]:
        with pytest.raises(JaxprobeError, match=message):
            jaxprobe.encode(encoder, sentences)
