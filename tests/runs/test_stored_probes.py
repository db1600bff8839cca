import numpy as np
import pytest

import jaxprobe
from jaxprobe import JaxprobeError


def test_a_loaded_probe_repeats_its_predictions(tiny_bert, tmp_path):
    out = tmp_path / "run"
    jaxprobe.run(
        out=out,
        encoders=[f"tiny={tiny_bert}"],
        tasks=["37A"],
        layers=[2],
        sentences=40,
        analyses=["probe", "scalar_mix"],
        heads=["mlp", "ridge"],
    )
    for key in ({"layer": 2, "head": "mlp"}, {"layer": 2, "head": "ridge"}, {"layer": "mix"}):
        items = jaxprobe.read_predictions(out, **key)
        layers = jaxprobe.encode(tiny_bert, items.text)
        vectors = np.stack([layers[n] for n in (1, 2, 3)]) if key["layer"] == "mix" else layers[2]
        probe = jaxprobe.load_probe(out, **key)
        assert items.prediction.nunique() > 1
        assert probe.predict(vectors).tolist() == items.prediction.tolist()
    with pytest.raises(JaxprobeError, match=r"\(3, sentences, 32\)"):
        probe.predict(layers[2])
    with pytest.raises(JaxprobeError, match="Add head, seed"):
        jaxprobe.load_probe(out, layer=2)
    with pytest.raises(JaxprobeError, match="no probe that matches"):
        jaxprobe.load_probe(out, layer=1)
