import jaxprobe
from jaxprobe.analyses.held_out import figures, views
from jaxprobe.report import style
from jaxprobe.report.charts import draw
from jaxprobe.results.collection import Choice, collect
from jaxprobe.results.views import Figure
from tests.report.layout import faults
from tests.runs import toy_world


def test_effects_families_and_the_map_show_the_stored_numbers(tmp_path, monkeypatch):
    monkeypatch.setattr(figures, "_NAMED", 1)
    options = {"char_ngrams": False, "report": False, "out": tmp_path / "out"}
    options |= toy_world.write(tmp_path) | {"held_out.pretraining_languages": toy_world.CODES[:27]}
    results = jaxprobe.run("world", encoders={"knows": toy_world.encoder(12)}, **options)

    def charts(*tasks):
        shown = views.show(collect([tmp_path / "out"], Choice(tasks=tasks)))
        figures = (view for view in shown if isinstance(view, Figure))
        return {view.name.removeprefix("family held out "): view.chart for view in figures}

    found = charts()
    ranked, effects = found["effects knows"], results[results.metric == "effect"].set_index("task")
    assert ranked.rows == ["order", "inherited"]
    assert ranked.series["knows"].marked.to_dict() == {"order": True, "inherited": False}
    assert abs(ranked.series["knows"].low - effects.low).max() < 1e-9
    curves = found["pretraining"].panels["order"]
    assert list(curves.lines) == ["knows, seen", "knows, unseen"]

    places = found["order map knows"].places.set_index("language")
    assert places.label.eq("VO").to_dict() == dict(list(toy_world.ORDER.items())[:27])
    assert places.loc["en", ["latitude", "longitude"]].tolist() == list(toy_world._LOCATIONS[0])
    (panel,) = found["order by family knows"].panels
    assert panel.texts.loc["F0"].to_dict() == {"OV": "2/2", "VO": "1/1"}
    assert [name for name in charts("inherited") if "map" in name] == ["inherited map knows"]
    with style.house_style():
        for name in ("effects knows", "order map knows"):
            assert [faults(figure) for figure in draw(found[name])] == [[]]
