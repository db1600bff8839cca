import zlib

import numpy as np
import pytest

import jaxprobe
from jaxprobe import JaxprobeError

PAIRS = ["fi:et", "fi:hu", "tr:az"]
VALUES = {"fi": "VO", "et": "VO", "hu": "OV", "tr": "OV", "az": "OV"}


def knows_the_value(texts, language):
    noise = [np.random.default_rng(zlib.crc32(text.encode())).normal(size=4) for text in texts]
    return np.array(noise) + 20 * (VALUES.get(language) == "OV")


@pytest.fixture
def run(tmp_path):
    for language in VALUES:
        lines = [f"{language} {index}" for index in range(30)] + ["The same everywhere"]
        (tmp_path / f"{language}.txt").write_text("\n".join(lines))

    def run(values=VALUES, **overrides):
        rows = [f"{language},Uralic,{value},x" for language, value in values.items()]
        (labels := tmp_path / "labels.csv").write_text("\n".join(["lang,family,order,same", *rows]))
        options = {
            "corpus": tmp_path,
            "labels": labels,
            "pairs": PAIRS,
            "heads": ["ridge"],
            "analyses": ["probe", "partner_swap", "self_neutralise"],
            "encoders": [jaxprobe.load_encoder(knows_the_value, version="1")],
        }
        return jaxprobe.run(out=tmp_path / "out", **options | overrides)

    return run


def test_each_test_language_is_scored_against_its_own_partner(run, tmp_path):
    results = run().query("analysis == 'probe' and metric == 'accuracy' and language != 'all'")
    scores = results.set_index(["encoder", "language"]).value
    assert set(results.task) == {"order"}
    assert scores["knows_the_value"].to_dict() == {"et": 1, "hu": 1, "az": 1}
    assert scores["nearest_relative"].to_dict() == {"et": 1, "hu": 0, "az": 1}
    items = jaxprobe.read_predictions(tmp_path / "out", encoder="majority")
    assert (len(items), set(items.label)) == (3 * 27, {"OV", "VO"})
    assert "The same everywhere" not in set(items.text)


def test_other_pairs_or_labels_cannot_extend_the_folder(run):
    run()
    with pytest.raises(JaxprobeError, match="other values for order"):
        run(VALUES | {"hu": "VO"})
    with pytest.raises(JaxprobeError, match="pairs was"):
        run(pairs=["fi:et", "tr:hu", "tr:az"])


@pytest.mark.parametrize(
    ("pairs", "message"),
    [
        (["fi-et"], "TRAIN:TEST"),
        (["fi:et", "et:hu"], "et can be in one pair only"),
        (["fi:et", "tr:et"], "et can be in one pair only"),
        (["fi:et"], "fewer than two values"),
    ],
)
def test_bad_pairs_are_refused(run, pairs, message):
    with pytest.raises(JaxprobeError, match=message):
        run(pairs=pairs)
