"""Whole reports, of a run with every design and awkward names, and of several runs."""

import csv
import importlib
import inspect
import json
import shutil
import subprocess
import threading
from collections import defaultdict
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import jaxprobe
from jaxprobe.analyses.base import Analysis
from jaxprobe.analyses.general.probe import training_runs
from jaxprobe.analyses.registry import ANALYSES
from jaxprobe.data import SAMPLE_FOLDER
from jaxprobe.report import charts, methods, workers, writing
from jaxprobe.report.exports import as_latex
from jaxprobe.report.style import house_style
from jaxprobe.report.terminal import print_summary
from jaxprobe.results.collection import Choice, collect
from jaxprobe.results.tables import guarded, unguarded
from jaxprobe.results.views import Figure, Heatmaps, Panel, Scale, Table
from jaxprobe.system.helpers import Helper
from tests.report.cases.general import paired_run, toy_encoder
from tests.report.layout import drawn_texts, faults
from tests.runs import toy_tasks, toy_world
from tests.support import ROOT, SHARED, command, needs_shared

MARKUP, FORMULA = "<b>&_%$x$", "=1+1"


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"{program} is not installed")


@pytest.fixture(scope="module")
def everything(tmp_path_factory):
    """One folder with all three designs."""
    folder = tmp_path_factory.mktemp("everything")
    shared = {"out": folder / "run", "cache_dir": folder / "cache", "report": False}
    (labels := folder / "paired.csv").write_text(
        f"language,family,{FORMULA},92A\n"
        + "".join(
            f"{code},IE,{(MARKUP, FORMULA)[index // 2 % 2]},{index // 4}\n"
            for index, code in enumerate(["ru", "uk", "da", "sv", "cs", "pl", "pt", "es"])
        )
    )
    encoders = {MARKUP: toy_encoder(0)}
    jaxprobe.run(
        encoders=encoders,
        labels=labels,
        languages=["ru", "uk", "da", "sv", "cs", "pl", "pt", "es"],
        analyses=[
            *("probe", "scalar_mix", "shuffled", "mdl", "leace", "geometry"),
            *("self_neutralise", "cross_neutralise", "questions", "unseen"),
        ],
        geometry={"sentences": 40},
        probe={"max_epochs": 3},
        sentences=30,
        **shared,
    )
    jaxprobe.run(
        "ravishankar2019",
        encoders=encoders | {"other": toy_encoder(1)},
        task_data=toy_tasks.write(folder / "tasks"),
        analyses=["probe", "compare"],
        layers=["mean"],
        heads=["ridge"],
        char_ngrams=False,
        **shared,
    )
    jaxprobe.run(
        "world",
        encoders={"knows": toy_world.encoder(12)},
        char_ngrams=False,
        held_out={"draws": 199},
        **toy_world.write(folder) | shared | {"report": True},
    )
    return folder / "run"


def view_named(name, runs, kind=Table):
    (view,) = [view for view in writing.views(runs) if isinstance(view, kind) and view.name == name]
    return view


def folders_of_cases(request, tmp_path):
    """Runs each function `case_*` of tests/report/cases, with the fixtures that it names."""
    for path in sorted((ROOT / "tests" / "report" / "cases").glob("*.py")):
        module = importlib.import_module(f"tests.report.cases.{path.stem}")
        for name, case in inspect.getmembers(module, inspect.isfunction):
            if name.startswith("case_"):
                _, *fixtures = inspect.signature(case).parameters
                case(out := tmp_path / name, *map(request.getfixturevalue, fixtures))
                yield out


def test_every_analysis_has_figures_and_all_are_tidy(everything, request, tmp_path):
    drawn, texts, untidy = defaultdict(set), set(), []
    folders = [everything, *folders_of_cases(request, tmp_path)]
    with house_style():
        for runs in (collect([folder]) for folder in folders):
            assert methods.paragraph(runs, *runs.setups[-1])
            print_summary(runs)
            for name, analysis in ANALYSES.items():
                for view in analysis.show(runs):
                    if isinstance(view, Table):
                        assert view.rows and as_latex(view), view.name
                    if not isinstance(view, Figure):
                        continue
                    if isinstance(view.chart, Heatmaps):
                        assert view.chart.across and view.chart.down, view.name
                    for figure in charts.draw(view.chart):
                        found = drawn_texts(figure)
                        untidy += [(view.name, fault) for fault in faults(figure, found)]
                        texts |= {text for text, _ in found}
                        drawn[name].add(view.name)
    assert untidy == []
    # `probe` shows the headlines of every source, whichever analysis scored them.
    assert {"word by layer", "trees by layer", "retrieval into de by layer"} <= drawn["probe"]
    showing = [name for name, analysis in ANALYSES.items() if analysis.show is not Analysis().show]
    assert [name for name in showing if not drawn[name]] == [], "Add a case in tests/report/cases."
    assert {MARKUP, FORMULA, "*order", "Chance"} <= texts
    assert [text for text in texts if "char_ngrams" in text or "nearest_relative" in text] == []


def test_the_papers_figures_are_written(everything):
    stems = {path.stem for path in everything.glob("figures/*.pdf")}
    assert stems == {path.stem for path in everything.glob("figures/*.png")}
    for kind in [
        "typology-labels",
        "typology-task-by-encoder",
        "typology-language-by-task",
        "typology-by-layer",
        "typology-mixing-weights",
        "typology-tsne",
        "typology-self-neutralising",
        "typology-cross-neutralising-b",
        "typology-cross-neutralising-by-layer",
        "sentence-1",
        "sentence-2",
        "sentence-3",
        "sentence-4",
        "sentence-5",
        "sentence-6",
        "family-held-out-controls",
        "family-held-out-by-layer",
    ]:
        assert any(stem.startswith(kind) for stem in stems), kind


def test_helpers_draw_the_same_files_and_show_their_errors(monkeypatch):
    wanted = [Heatmaps([Panel(title, pd.DataFrame(np.eye(3)))], Scale("Score")) for title in "abc"]
    monkeypatch.setattr(workers, "_waiting", [])
    here = workers.render_all(wanted, 4)
    monkeypatch.setattr(workers, "core_count", lambda: 2)
    monkeypatch.setattr(workers, "_CHARTS_PER_HELPER", 1)
    asked, drawn, call, draw = threading.Event(), [], Helper.call, charts.draw
    monkeypatch.setattr(Helper, "call", lambda *arguments: asked.set() or call(*arguments))
    monkeypatch.setattr(
        charts, "draw", lambda chart: asked.wait(30) and (drawn.append(chart) or draw(chart))
    )
    assert workers.render_all(wanted, 4) == here
    assert len(drawn) < len(wanted)
    broken = wanted[0]._replace(scale=Scale("Score", colours="no such colours"))
    with pytest.raises(KeyError, match="no such colours"):
        workers.render_all([broken, wanted[0]], 4)


@needs("pdftotext")
def test_a_figure_shows_markup_literally(everything):
    first = min(everything.glob("figures/typology-labels*.pdf"))
    assert MARKUP in subprocess.check_output(["pdftotext", first, "-"]).decode()


@needs("chromium")
def test_the_page_in_a_browser(everything, tmp_path):
    from playwright.sync_api import sync_playwright

    alone = shutil.copy(everything / "report.html", tmp_path)
    errors, requests = [], []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"),
            args=["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND"],
        )
        page = browser.new_page(offline=True)
        page.on("console", lambda message: errors.append(message.text))
        page.on("pageerror", lambda error: errors.append(str(error)))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(f"file://{alone}")
        widths = page.evaluate("Array.from(document.images, image => image.naturalWidth)")
        assert len(widths) == len(list(everything.glob("figures/*.png")))
        assert min(widths) > 900
        assert page.locator("b").count() == 0
        assert page.locator("#encoders td").first.inner_text() == MARKUP
        text = page.inner_text("body")
        for part in ("A demonstration", "Choenni & Shutova 2022", "Belrose", "100 relu units"):
            assert part in text

        table = page.locator("#family-held-out-summary")
        scores = table.locator("tbody td:nth-child(2)")
        before = scores.all_inner_texts()
        assert before != sorted(before)
        for descending in (False, True):
            table.locator("th").nth(1).click()
            assert scores.all_inner_texts() == sorted(before, reverse=descending)
        table.locator("th").first.click()
        assert table.locator("tbody td").first.inner_text() == "knows, layer 1"
        browser.close()
    assert errors == []
    assert [url for url in requests if not url.startswith("data:")] == [f"file://{alone}"]


@needs("pdflatex")
def test_the_latex_tables_compile_and_show_text_literally(everything, tmp_path):
    awkward = ["[a]", "*b", r"\input{x}~^#", 'a--b "c" |d| !`', "Čeština, é", "中文 й", "e\n\nf"]
    for name, repeats in (("short", 1), ("long", 20)):
        cells = pd.DataFrame({"a, [b": awkward * repeats, "n": -1.5})
        (tmp_path / f"{name}.tex").write_text(as_latex(Table("", "x\n\\y", cells)), "utf-8")
    paths = [*everything.glob("tables/*.tex"), *tmp_path.glob("*.tex")]
    (tmp_path / "paper.tex").write_text(
        r"\documentclass{article}\usepackage{booktabs,longtable}\begin{document}"
        + "".join(f"\\input{{{path}}}\n\n" for path in paths)
        + r"\end{document}"
    )
    latex = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "-no-shell-escape", "paper"]
    compiled = subprocess.run(latex, cwd=tmp_path, capture_output=True, check=False)
    assert compiled.returncode == 0, compiled.stdout[-2000:]
    text = subprocess.check_output(["pdftotext", tmp_path / "paper.pdf", "-"]).decode()
    # LaTeX draws an underscore as a rule, which is no text.
    for literal in ("<b>&", "%$x$", FORMULA, "[a]", "*b", r"\input{x}", "a--b", "U+4E2D"):
        assert literal in text
    assert "Macro-F1" in (everything / "tables" / "typology-summary.tex").read_text("utf-8")


def test_exports_hold_no_formulas(everything):
    cells = set()
    for path in everything.glob("tables/*.csv"):
        with path.open(encoding="utf-8", newline="") as file:
            cells |= {
                cell for row in csv.reader(file, quoting=csv.QUOTE_NONNUMERIC) for cell in row
            }
    texts = {cell for cell in cells if isinstance(cell, str)}
    assert {f"'{FORMULA}", MARKUP} <= texts
    assert not [text for text in texts if text.startswith(("=", "+", "-", "@"))]
    assert min(cells - texts) < 0  # a negative number is left a number


def test_the_run_folders_own_tables_hold_no_formulas_and_read_back(everything):
    for name in ("probes/index.csv", "predictions/index.csv"):
        cells = pd.read_csv(everything / name, dtype=str).task
        assert f"'{FORMULA}" in set(cells)
        assert FORMULA not in set(cells)
    assert set(jaxprobe.read_predictions(everything, task=FORMULA, encoder="majority").task) == {
        FORMULA
    }
    for cell in ("=1", "'=1", "''+a", " -a", "-1", "'a", "-1.5e-3", ""):
        assert unguarded(guarded(cell)) == cell
    assert [guarded(cell) for cell in ("-1.5e-3", "-1+1", "@a")] == ["-1.5e-3", "'-1+1", "'@a"]


def test_a_report_of_some_encoders_and_tasks_at_another_width(tmp_path, capsys):
    encoders = {"deep": toy_encoder(0, 4), "shallow": toy_encoder(1), "hidden": toy_encoder(2)}
    out = paired_run(tmp_path / "run", encoders, layers="all")
    runs = collect([out], Choice(["deep", "shallow"], ["81A"]))
    assert set(runs.results.encoder) == {"deep", "shallow", "majority", "nearest_relative"}
    assert set(runs.results.task) == {"81A"}
    lines = view_named("typology by layer", runs, Figure).chart.panels["81A"].lines
    assert [line.index.tolist() for line in lines.values()] == [
        [0, 0.25, 0.5, 0.75, 1],
        [0, 0.5, 1],
    ]
    text = methods.paragraph(runs, *runs.setups[0])
    assert "The vectors of deep at layers 0 to 4 came from a Python function" in text
    assert "hidden" not in text and "vector was" not in text
    with house_style(6):
        (figure,) = charts.draw(view_named("typology by layer", runs, Figure).chart)
        assert (figure.get_figwidth(), faults(figure)) == (6, [])
        assert not list(charts.draw(Heatmaps([Panel("", pd.DataFrame([[0.5]]))], Scale("Score"))))
    assert command("report", out, "--encoders=depe") == 1
    assert "Did you mean 'deep'" in capsys.readouterr().err


def test_tables_hold_the_results(everything):
    results = jaxprobe.read_results(everything).query("analysis == 'probe' and condition == ''")
    typology = results.query("suite == 'typology' and metric == 'macro_f1' and layer == '2'")
    table = pd.read_csv(everything / "tables" / "typology-scores.csv")
    assert table[f"{MARKUP}, layer 2"].tolist() == pytest.approx(typology.value.tolist())
    summary = pd.read_csv(everything / "tables" / "sentence-summary.csv", index_col=0).Accuracy
    other = results.query("encoder == 'other' and metric == 'accuracy'").value
    assert summary["other, layer mean"] == pytest.approx(other.mean())


@needs_shared
def test_published_figures_stand_beside_the_same_readout_only(tmp_path):
    encoders = {"bert": toy_encoder(0, 12), "mbert": toy_encoder(1, 12)}
    out = paired_run(
        tmp_path / "run",
        encoders,
        corpus=SAMPLE_FOLDER,
        heads=["mlp", "ridge"],
        tasks=["37A", "38A"],
        probe={"standardise": False},
    )
    record = json.loads((out / "run.json").read_text())
    record["encoders"]["bert"]["source"] = "mbert"
    (out / "run.json").write_text(json.dumps(record))
    cells = view_named("typology scores", collect([out])).cells.set_index("Task")
    theirs = pd.read_csv(SHARED / "published" / "top_layer_macro_f1.csv", index_col=0)[:2]
    assert cells.filter(like="published").to_dict() == {
        "bert mlp, layer 12, published": theirs.mbert.to_dict(),
        "Majority class, published": theirs.baseline.to_dict(),
    }
    assert cells.Feature["37A"] == "Definite Articles"


def test_means_leave_out_tasks_that_an_encoder_lacks(tmp_path):
    paired_run(tmp_path / "a", {"a": toy_encoder(0)})
    paired_run(tmp_path / "b", {"b": toy_encoder(1)}, tasks=["81A"])
    runs = collect([tmp_path / "a", tmp_path / "b"])
    summary = view_named("typology summary", runs)
    means = dict(summary.rows)
    own = runs.results.query("encoder == 'a' and task == '81A' and metric == 'macro_f1'").value
    assert (means["a, layer 2"], means["Majority class"]) == pytest.approx((own.item(), 6 / 13))
    assert "1 task that some encoder lacks" in summary.note
    assert runs.differences == []


def test_comparing_checkpoints_and_runs_whose_data_differ(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(["step500", "step2k"]):
        paired_run(name, {"mine": toy_encoder(seed)}, tasks=["81A"])
    assert command("report", "step500", "step2k") == 0
    assert "Warning" not in capsys.readouterr().err
    assert (tmp_path / "comparison" / "figures" / "typology-by-step.pdf").exists()
    runs = collect([tmp_path / "step500", tmp_path / "step2k"])
    assert training_runs(runs) == {"stepN mine": {"mine (step500)": 500, "mine (step2k)": 2000}}

    paired_run("other", {"mine": toy_encoder(0)}, tasks=["81A"], sample_seed=1)
    (own := tmp_path / "comparison" / "figures" / "own.pdf").write_text("mine")
    assert command("report", "step500", "other") == 0
    warning = "step500 and other have different data: the sentences of ru"
    assert warning in capsys.readouterr().err
    page = (tmp_path / "comparison" / "report.html").read_text("utf-8")
    assert warning in page
    assert "Majority class (other)" in page
    assert own.exists()
    assert not own.with_name("typology-by-step.pdf").exists()
    assert command("report", "step500", "other", "--out=other") == 1


def test_steps_are_found_in_revisions_and_sources():
    def encoder(label, source, revision=None):
        return {"label": label, "source": source, "named_revision": revision, "run": "run"}

    encoders = {
        "early": encoder("early", "org/model", "step10"),
        "late": encoder("late", "org/model", "step200"),
        "alone": encoder("alone", "out/checkpoint-5"),
    }
    expected = {"org/model@stepN": {"early": 10, "late": 200}}
    assert (
        training_runs(SimpleNamespace(encoders=encoders, is_untrained=lambda name: False))
        == expected
    )


def test_a_folder_without_probes(tmp_path):
    options = {"analyses": ["partner_swap"], "layers": "all"}
    assert command("report", paired_run(tmp_path / "swap", {"a": toy_encoder(0)}, **options)) == 0
    assert (tmp_path / "swap" / "tables" / "typology-partner-swap.tex").exists()


@pytest.mark.parametrize("record", [None, "{", '{"format_version": 1}'])
def test_a_folder_that_is_no_run(everything, record, tmp_path, capsys):
    if record:
        shutil.copy(everything / "results.csv", tmp_path)
        (tmp_path / "run.json").write_text(record)
    assert command("report", tmp_path) == 1
    assert str(tmp_path) in capsys.readouterr().err
    assert not (tmp_path / "report.html").exists()


def test_a_failing_figure_is_an_error_that_loses_no_results(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(workers, "_waiting", [])
    monkeypatch.setattr(charts, "draw", lambda chart: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        paired_run(tmp_path / "run", {"a": toy_encoder(0)}, report=True)
    assert "The results are saved" in capsys.readouterr().err
    assert len(jaxprobe.read_results(tmp_path / "run"))
