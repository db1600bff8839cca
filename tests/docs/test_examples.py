"""Runs the manual's commands and Python examples, a page at a time, on toy stand-ins.

The examples in tfds.md, senteval.md and adding-an-architecture.md run beside their modules' tests.
"""

import re
import shlex
import shutil

import pytest
from absl import flags

import jaxprobe
from jaxprobe.cli import main
from tests.docs import stand_ins
from tests.docs.test_pages import PAGES, code_blocks
from tests.support import command

# These need data from outside the repository, a trained parser, or other hosts.
CANNOT_RUN = re.compile(r"\.\./shared|--udpipe_model|--coordinator|--distributed")
# Added to a run that does not set them, to keep it short.
BRIEF = ["--layers=top", "--sentences=40", "--set=probe.max_epochs=1", "--set=held_out.draws=99"]


def commands_in(page):
    text = "\n".join(code_blocks(page, "sh"))
    for name, value in re.findall(r'^(\w+)="(.*)"$', text, re.MULTILINE):
        text = text.replace(f"${name} ", f"{value} ")
    lines = [shlex.split(line, comments=True) for line in text.splitlines()]
    return [line[1:] for line in lines if line[:1] == ["jaxprobe"]]


@pytest.fixture(scope="module")
def stand_in_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual")
    stand_ins.write_downloads(folder / "cache" / "downloads")
    return folder, stand_ins.write_inputs(folder / "work")


@pytest.fixture
def as_a_user(stand_in_folder, tmp_path, monkeypatch):
    folder, model = stand_in_folder
    monkeypatch.chdir(shutil.copytree(folder / "work", tmp_path / "work"))
    monkeypatch.setenv("JAXPROBE_CACHE_DIR", str(folder / "cache"))
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: str(model))


def brief(arguments):
    if arguments[0] != "run":
        return arguments
    text = " ".join(arguments)
    extra = [flag for flag in BRIEF if flag.rpartition("=")[0] not in text]
    if "--config=world" not in text:
        extra.remove("--set=held_out.draws=99")
    if "--tasks" not in text:
        extra.append("--tasks=BiShift" if "--task_data" in text else "--tasks=81A")
    return arguments + extra


@pytest.mark.parametrize("page", list(filter(commands_in, PAGES)), ids=lambda page: page.name)
def test_the_commands(page, as_a_user, capsys):
    for arguments in commands_in(page):
        if CANNOT_RUN.search(" ".join(arguments)) or page.name.endswith("results.md"):
            main._COMMANDS[arguments[0]].define_flags(values := flags.FlagValues())
            assert values(arguments) == arguments[:1]
        elif arguments[-2:-1] == ["--encoders=mine=vectors:mine.npz"]:
            # The page has the reader make this file from the exported sentences.
            assert command("encode", "--encoder=mbert", "--input=mine.txt", "--out=mine.npz") == 0
            assert command(*brief(arguments)) == 0, capsys.readouterr().err
        else:
            assert command(*brief(arguments)) == 0, (arguments, capsys.readouterr().err)


def run_python(name):
    page = next(page for page in PAGES if page.name == name)
    exec("\n".join(code_blocks(page, "python")), variables := {})
    return variables


def test_the_python_page(as_a_user):
    variables = run_python("python.md")
    assert set(variables["items"].task) == {"37A"}
    assert set(variables["result"].predictions) <= {"present", "past"}
    assert set(variables["values"]) <= set(variables["items"].label)


def test_the_function_on_the_own_model_page(as_a_user):
    variables = run_python("own-model.md")
    assert variables["vectors"].tolist()[0][:5] == [0, 4, 0, 0, 0]
    assert "counts" in set(jaxprobe.read_results("runs/letters").encoder)
