import json

import pandas as pd
import pytest

import jaxprobe
from jaxprobe import JaxprobeError
from jaxprobe.results.tables import KEY_COLUMNS
from tests import tiny_recurrent
from tests.runs import toy_tasks
from tests.support import command

TYPOLOGY = {"corpus": "builtin:sample", "tasks": ["81A"], "languages": ["ru", "uk", "hi", "mr"]}


def in_order(results):
    return results.sort_values(KEY_COLUMNS, ignore_index=True)


def test_all_gives_the_rows_of_both_suites_with_flax_and_bridged_encoders(tiny_bert, tmp_path):
    laser = tiny_recurrent.save_laser1(tmp_path / "laser")
    sentence = {"task_data": toy_tasks.write(tmp_path / "tasks", ["ru"]), "tasks": ["Tense"]}
    shared = {
        "encoders": [f"bert={tiny_bert}", f"lstm=laser:{laser}"],
        "analyses": ["probe"],
        "layers": [0, "top"],
        "sentences": 40,
        "char_ngrams": False,
    }
    both = TYPOLOGY | sentence | {"tasks": ["81A", "Tense"]}
    together = jaxprobe.run("all", out=tmp_path / "all", **shared, **both)
    apart = [
        jaxprobe.run("choenni2022", out=tmp_path / "typology", **shared, **TYPOLOGY),
        jaxprobe.run("ravishankar2019", out=tmp_path / "sentence", **shared, **sentence),
    ]
    pd.testing.assert_frame_equal(in_order(together), in_order(pd.concat(apart)), check_exact=True)

    record = json.loads((tmp_path / "all" / "run.json").read_text())
    bert, lstm = (record["encoders"][label] for label in ("bert", "lstm"))
    assert (bert["backend"], lstm["backend"]) == ("flax", "torch")
    assert bert["depth"] != lstm["depth"]
    poolings = together[together.layer != ""].groupby(["suite", "encoder"]).pooling.agg(set)
    assert poolings.to_dict() == {
        ("sentence", "bert"): {"first"},
        ("sentence", "lstm"): {"max"},
        ("typology", "bert"): {"mean"},
        ("typology", "lstm"): {"max", "mean"},
    }
    with pytest.raises(JaxprobeError, match="sentences was 40"):
        jaxprobe.run(
            "ravishankar2019", out=tmp_path / "all", **shared | {"sentences": 50}, **sentence
        )


def test_an_encoder_that_cannot_load_stops_the_run_at_once(tiny_bert, tmp_path, cache_dir, capsys):
    assert command("run", f"--encoders=ok={tiny_bert},laser", f"--out={tmp_path / 'out'}") == 1
    message = capsys.readouterr().err
    assert "Cannot load laser" in message
    assert f"--encoders=ok={tiny_bert}" in message
    assert not (tmp_path / "out").exists()
    assert not list(cache_dir.glob("features-*"))


def test_a_high_share_of_unknown_tokens_is_recorded_and_flagged(tiny_bert, tmp_path):
    rows = [
        f"{language},{word} {word}{'a' * index},{index % 2}"
        for language, word in (("am", "ሰላም"), ("de", "gut"))
        for index in range(30)
    ]
    (table := tmp_path / "mine.csv").write_text("\n".join(["language,text,label", *rows]), "utf-8")
    options = {"encoders": [f"bert={tiny_bert}"], "layers": [0], "heads": ["ridge"]}
    jaxprobe.run("ravishankar2019", out=tmp_path / "out", task_data=table, **options)
    record = json.loads((tmp_path / "out" / "run.json").read_text())
    languages = record["encoders"]["bert"]["languages"]
    assert (languages["am"]["unknown_share"], languages["de"]["unknown_share"]) == (1, 0)
    assert "bert has a high share of unknown tokens in: am (100%)." in record["notices"]
