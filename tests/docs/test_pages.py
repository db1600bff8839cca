"""The manual's links lead somewhere, and it names everything that a user can name."""

import re

import pytest
from absl import flags

import jaxprobe
from jaxprobe.analyses.general.baselines import BASELINE_NAMES
from jaxprobe.analyses.registry import ANALYSES
from jaxprobe.cli import main
from jaxprobe.config.loading import bundled_configs, flatten
from jaxprobe.runs.configs import RunConfig, load_configs
from tests.support import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
each_page = pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
_BLOCK = re.compile(r"```(\w*)\n(.*?)```", re.DOTALL)


def page(name):
    return (ROOT / "docs" / name).read_text("utf-8")


def code_blocks(text, *languages):
    return [code for language, code in _BLOCK.findall(text) if language in languages]


def prose(path):
    return _BLOCK.sub("", path.read_text("utf-8"))


def test_the_example_configs_load(tmp_path):
    configs = []
    for code in code_blocks(page("reference.md"), "toml"):
        (path := tmp_path / "example.toml").write_text(code)
        configs += load_configs(path, {})
    assert configs[0].probe.hidden == (300,)
    assert configs[1].by_encoder["e5"].prompt == "query: "


def test_every_key_analysis_and_config_is_documented():
    analyses = [name for name, analysis in ANALYSES.items() if not analysis.follows]
    names = [*flatten(RunConfig().model_dump()), *bundled_configs()]
    reference = page("reference.md")
    of_analyses, of_configs = reference.split("\n## Analyses\n")[1].split("\n## Config files\n")
    assert [name for name in analyses if f"\n| `{name}` |" not in of_analyses] == []
    assert [name for name in names if f"| `{name}` |" not in of_configs] == []


def test_every_command_is_documented():
    assert [name for name in main._COMMANDS if f"| [`{name}`](" not in page("reference.md")] == []


@pytest.mark.parametrize("name", ["run", "report", "encode", "cache"])
def test_every_flag_is_documented(name):
    main._COMMANDS[name].define_flags(values := flags.FlagValues())
    section = page("reference.md").split(f"\n### {name}\n")[1].split("\n#")[0]
    assert set(values) == set(re.findall(r"--(\w+)", section))


def test_every_function_and_baseline_is_documented():
    assert [name for name in jaxprobe.__all__ if f"{name}`" not in page("python.md")] == []
    assert [name for name in BASELINE_NAMES if f"`{name}`" not in page("run-folder.md")] == []


def test_the_version_is_the_same_everywhere():
    patterns = {"setup.py": 'version="(.*)"', "CITATION.cff": "\nversion: (.*)"}
    for name, pattern in (patterns | {"CHANGELOG.md": "\n## (.*)"}).items():
        assert re.search(pattern, (ROOT / name).read_text("utf-8"))[1] == jaxprobe.__version__


def test_the_readme_leads_to_every_page():
    readme = prose(ROOT / "README.md")
    assert [path for path in ROOT.glob("docs/*.md") if f"(docs/{path.name})" not in readme] == []


@each_page
def test_links_lead_somewhere(path):
    broken = []
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose(path)):
        linked = path.parent / target if target else path
        if not linked.exists() or (anchor and anchor not in anchors(linked)):
            broken.append(f"{target}#{anchor}")
    assert broken == []


def anchors(path):
    headings = re.findall(r"^#+ (.*)", prose(path), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_pictures_exist():
    shown = {
        path.parent / source
        for path in PAGES
        for source in re.findall(r'<img src="([^"]*)"', prose(path))
    }
    assert sorted(picture.name for picture in shown if not picture.exists()) == []


@each_page
def test_no_page_needs_a_folder_outside_the_repository(path):
    assert [line for line in path.read_text("utf-8").splitlines() if "../shared" in line] == []
