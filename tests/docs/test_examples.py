"""Runs the manual's commands and Python examples, a page at a time, on toy stand-ins.

The examples of TFDS, SentEval, table layouts, PyTorch hooks and adding an architecture run beside
their modules' tests.
"""

import importlib.metadata
import json
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
import types
from pathlib import Path

import numpy as np
import pytest
from absl import flags
from sklearn.decomposition import PCA

import jaxprobe
from jaxprobe.analyses.general import users
from jaxprobe.cli import main
from jaxprobe.report.writing import views
from jaxprobe.results.collection import collect
from jaxprobe.results.views import Figure
from jaxprobe.runs.configs import load_config
from jaxprobe.runs.experiments import load_experiments
from jaxprobe.tasks.sources.labelled import TABLES
from tests.docs import stand_ins
from tests.docs.test_pages import PAGES, code_blocks, each_page, page
from tests.support import ROOT, command

# These need a trained parser or other hosts, or time other tools.
CANNOT_RUN = re.compile(r"--udpipe_model|--coordinator|--distributed|^benchmark")
# These pages' commands are long runs of configs that other pages run too.
ONLY_PARSED = ("results.md",)
# CI has time only to parse these.
OF_MANY_RUNS = ("experiments.md", "data.md", "models.md", "inside.md", "using.md")
# These have tests of their own, which also look at what the commands made.
WITH_OWN_TESTS = ("start.md", "own-data.md", "extending.md")


def commands_in(text):
    text = "\n".join(code_blocks(text, "sh"))
    for name, value in re.findall(r'^(\w+)="(.*)"$', text, re.MULTILINE):
        text = text.replace(f"${name} ", f"{value} ")
    lines = (line.strip() for line in text.splitlines())
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("jaxprobe ")]


@pytest.fixture(scope="module")
def stand_in_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual")
    stand_ins.write_downloads(folder / "cache" / "downloads")
    (table,) = code_blocks(page("start.md"), "csv")
    return folder, stand_ins.write_inputs(folder / "work", table)


@pytest.fixture
def as_a_user(stand_in_folder, tmp_path, monkeypatch):
    folder, model = stand_in_folder
    monkeypatch.chdir(shutil.copytree(folder / "work", tmp_path / "work"))
    monkeypatch.setenv("JAXPROBE_CACHE_DIR", str(folder / "cache"))
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: str(model))
    for plugins in (users.MEASURES, TABLES):
        monkeypatch.setattr(plugins, "added", {})
    run = jaxprobe.run

    def brief_run(*config, **overrides):
        short = {"layers": [0, "top"], "penalties": [0.1], "probe": {"max_epochs": 1}}
        return run(*config, **(overrides if config else short | overrides))

    monkeypatch.setattr(jaxprobe, "run", brief_run)


def brief(arguments, layers):
    """With flags that keep a run short, where it does not set them itself."""
    if arguments[0] != "run":
        return arguments
    arguments = [flag for flag in arguments if flag != "--layers=all"]
    text = " ".join(arguments)
    extra = [f"--layers={layers}", "--sentences=40", "--set=probe.max_epochs=1"]
    if "--config=world" in text:
        extra.append("--set=held_out.draws=99")
    if "intervene" in text:
        extra.append("--set=random_edits=1")
    if "--config=choenni2022" in text:  # tests/runs has its other analyses
        extra.append("--analyses=probe")
    if "Tree" in text:
        extra.append("--set=tree.max_epochs=1")
    if "--task_data" in text and "--config" not in text:
        extra.append("--set=penalties=0.1")
    if re.search("--config=(ravishankar2019|all)", text):
        extra.append("--tasks=BiShift")
    elif not re.search("--task_data|--config=alignment", text):
        extra.append("--tasks=81A")
    return arguments + [flag for flag in extra if flag.rpartition("=")[0] not in text]


def run_commands(text, layers="top"):
    for arguments in commands_in(text):
        if arguments[-2:-1] == ["--encoders=mine=vectors:mine.npz"]:
            # The page has the reader make this file from the exported sentences.
            assert command("encode", "--encoder=mbert", "--input=mine.txt", "--out=mine.npz") == 0
        if "--config=world" in arguments:  # it would take this folder, which has four languages
            shutil.rmtree("sib200", ignore_errors=True)
        if not CANNOT_RUN.search(" ".join(arguments)):
            assert command(*brief(arguments, layers)) == 0, arguments


def run_python(blocks):
    exec("\n".join(blocks), variables := {})
    return variables


def figures_of(*folders):
    """Their file names, without drawing them."""
    declared = (view for folder in folders for view in views(collect([Path(folder)])))
    return {
        "-".join(re.findall("[a-z0-9]+", view.name.lower()))
        for view in declared
        if isinstance(view, Figure)
    }


def figures_named_in(text):
    return set(re.findall(r"`figures/([\w-]+)\.pdf`", text))


@each_page
def test_the_commands_have_only_flags_that_exist(path):
    for arguments in commands_in(path.read_text("utf-8")):
        main._COMMANDS[arguments[0]].define_flags(values := flags.FlagValues())
        values.set_gnu_getopt()
        leftover = values(arguments)[1:]
        assert not leftover or hasattr(main._COMMANDS[arguments[0]], "ARGUMENTS")


@pytest.mark.slow
@pytest.mark.parametrize(
    "path",
    [
        pytest.param(path, marks=[pytest.mark.thorough] * (path.name in OF_MANY_RUNS))
        for path in PAGES
        if commands_in(path.read_text("utf-8")) and path.name not in ONLY_PARSED + WITH_OWN_TESTS
    ],
    ids=lambda path: path.name,
)
def test_the_commands(path, as_a_user):
    run_commands(path.read_text("utf-8"))


@pytest.mark.slow
def test_the_first_page_ends_in_its_figure(as_a_user):
    run_commands(text := page("start.md"), layers="0,top")
    assert {"sentence-by-layer"} == figures_named_in(text) <= figures_of("runs/mine")
    scores = jaxprobe.read_results("runs/mine").query("metric == 'accuracy'")
    assert set(scores.encoder) == {"mbert", "majority", "char_ngrams"}
    assert set(scores.n) == {12}


@pytest.mark.slow
@pytest.mark.parametrize(
    "section", page("own-data.md").split("\n## ")[1:], ids=lambda text: text.split("\n")[0]
)
def test_each_job_gives_its_figures(section, as_a_user):
    run_commands(section, layers="0,top")
    variables = run_python(["import jaxprobe", *code_blocks(section, "python")])
    folders = list(Path("runs").iterdir())
    assert set() < figures_named_in(section) <= figures_of(*folders)
    metrics = {metric for folder in folders for metric in jaxprobe.read_results(folder).metric}
    assert {metric for metric in metrics if f"`{metric}`" not in page("run-folder.md")} == set()
    if "eraser" in variables:
        vectors = variables["vectors"]
        assert not np.allclose(variables["eraser"](vectors), vectors)


@pytest.mark.slow
def test_the_python_page(as_a_user):
    # Its one `python` block is the SentEval script, which tests/senteval runs.
    variables = run_python(code_blocks(page("python.md"), "py"))
    assert set(variables["items"].task) == {"37A"}
    assert set(variables["result"].predictions) <= {"present", "past"}
    assert set(variables["values"]) <= set(variables["items"].label)
    assert max(variables["good"], variables["bad"]) < 0
    assert variables["without_subject"][0] != variables["good"]
    assert variables["words"].shape == (2, variables["vectors"].shape[1])


@pytest.mark.slow
def test_scores_with_an_edit(as_a_user):
    variables = run_python(code_blocks(page("using.md"), "python"))
    plain = jaxprobe.score(variables["model"], variables["sentences"])
    assert (variables["halved"] != plain).all()


@pytest.mark.slow
def test_the_function_on_the_models_page(as_a_user):
    variables = run_python(["import jaxprobe", *code_blocks(page("models.md"), "python")])
    assert variables["vectors"].tolist()[0][:5] == [0, 4, 0, 0, 0]
    assert "counts" in set(jaxprobe.read_results("runs/letters").encoder)


@pytest.mark.slow
def test_an_analysis_and_a_source_from_a_notebook_and_from_a_package(as_a_user, monkeypatch):
    text = page("extending.md").split("\n## An analysis in the repository\n")[0]
    variables = run_python(code_blocks(text, "python"))
    own = variables["results"].query("analysis == 'neighbour'")
    assert list(zip(own.task, own.layer, own.n, strict=True)) == [
        ("tenses", "0", 24),
        ("tenses", "6", 24),
    ]
    assert "neighbour-neighbour-accuracy" in figures_of("runs/own")

    groups = tomllib.loads(code_blocks(text, "toml")[0])["project"]["entry-points"]

    def entry_points(group):
        return [importlib.metadata.EntryPoint(*entry, group) for entry in groups[group].items()]

    monkeypatch.setitem(sys.modules, "my_package", types.SimpleNamespace(**variables))
    for plugins in (users.MEASURES, TABLES):
        with monkeypatch.context() as patch:
            patch.setattr(importlib.metadata, "entry_points", entry_points)
            installed = type(plugins)(plugins._group).all()
        monkeypatch.setattr(plugins, "added", {})
        monkeypatch.setattr(plugins, "_installed", installed)
    run_commands(text, layers="0,top")
    packaged = jaxprobe.read_results("runs/package").query("analysis == 'neighbour'")
    assert packaged.value.tolist() == own.value.tolist()


@pytest.mark.slow
def test_an_analysis_in_the_repository_is_one_file_and_one_entry(as_a_user, stand_in_folder):
    text = page("extending.md").split("\n## An analysis in the repository\n")[1].split("\n## ")[0]
    for folder in ("jaxprobe", "configs"):
        shutil.copytree(ROOT / folder, folder)
    (code,) = code_blocks(text, "python")
    Path(code.split("\n")[0].removeprefix("# ")).write_text(code)
    registry, opening = Path("jaxprobe/analyses/registry.py"), "\nANALYSES: dict[str, Analysis] = {"
    entry = re.search("add the line `(.*?)`", text)[1]
    added = f"\nfrom jaxprobe.analyses.general import axes{opening}{entry}"
    registry.write_text(registry.read_text().replace(opening, added))
    (arguments,) = commands_in(text)
    extra = [f"--encoders=tiny={stand_in_folder[1]}", "--set=char_ngrams=false"]
    subprocess.run([sys.executable, "-m", "jaxprobe", *arguments, *extra], check=True)
    assert figures_named_in(text) == {"axes-by-layer"}
    assert Path("runs/axes/figures/axes-by-layer.pdf").exists()

    config = load_config("custom", {"task_data": "mine.csv"})
    (task,) = load_experiments([config])[0].tasks
    train, _, test = ([task.items.sentences[row].text for row in s.rows] for s in task.folds[0][:3])
    encoder = jaxprobe.load_encoder("mbert")
    pca = PCA(2).fit(jaxprobe.encode(encoder, train, layers=2)[2])
    axes = pca.components_
    edits = {2: lambda states: states - (states - pca.mean_) @ axes.T @ axes}
    fall = np.mean(jaxprobe.score(encoder, test) - jaxprobe.score(encoder, test, edits=edits))
    (found,) = jaxprobe.read_results("runs/axes").query("metric == 'fall' and layer == '2'").value
    assert abs(fall) > 0.01
    assert found == pytest.approx(fall, abs=1e-3)


@pytest.mark.slow
def test_the_notebook_ends_in_a_figure_and_a_direction(as_a_user):
    cells = json.loads(page("notebook.ipynb"))["cells"]
    made = run_python("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    assert made["axes"].lines[0].get_xdata().tolist() == [0, 6]
    assert Path("tense.pdf").exists()
    assert set(made["curve"].n) == {len(made["table"])}
    # Along the direction, the items that the probe calls past lie beyond all the others.
    vectors = jaxprobe.encode("mbert", made["table"].text, layers=made["layer"])[made["layer"]]
    along, is_past = vectors @ made["past"], made["probe"].predict(vectors) == "past"
    assert along[is_past].min() > along[~is_past].max()


@pytest.mark.slow
def test_checking_a_new_architecture(as_a_user):
    run_commands(page("extending.md").split("\n## Adding an architecture\n")[1])
