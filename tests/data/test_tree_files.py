import pytest

from jaxprobe.data.treebanks.files import find_inputs
from jaxprobe.errors import JaxprobeError

WORD = "# comment\n1\tYes\t_\tX\t_\t_\t0\troot\t_\t_\n"


def found(root, names, languages):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(WORD if "conll" in name else "Some text.\n")
    return {
        language: [f"{one.path.relative_to(root)}:{one.format}" for one in inputs]
        for language, inputs in find_inputs([root], languages).items()
    }


def test_a_release_of_many_treebanks_gives_only_the_languages_own(tmp_path):
    names = [
        "UD_English-EWT/en_ewt-ud-dev.conllu",
        "UD_English-EWT/en_ewt-ud-dev.txt",
        "UD_English-EWT/stats.xml",
        "UD_English-EWT/not-to-release/draft.conllu",
        "UD_Gothic-PROIEL/got_proiel-ud-dev.conllu",
    ]
    assert found(tmp_path, names, ["en"]) == {"en": [f"{names[0]}:conllu"]}
    with pytest.raises(JaxprobeError, match="no files for fi, only for en, got"):
        find_inputs([tmp_path], ["fi"])


def test_languages_are_told_by_folder_or_file_name_and_formats_by_content(tmp_path):
    names = [
        "deu/AA/wiki_00",
        "deu/FI/wiki_00",
        "fi.txt",
        "French/conll_dump",
        "README.md",
        ".hidden",
    ]
    assert found(tmp_path, names, ["de", "fi", "fr"]) == {
        "de": ["deu/AA/wiki_00:text", "deu/FI/wiki_00:text"],
        "fi": ["fi.txt:text"],
        "fr": ["French/conll_dump:conllu"],
    }


def test_one_languages_text_is_not_lost_to_anothers_treebank(tmp_path):
    inputs = found(tmp_path, ["en/a.conllu", "en/a.txt", "fi/a.txt"], ["en", "fi"])
    assert inputs == {"en": ["en/a.conllu:conllu"], "fi": ["fi/a.txt:text"]}


def test_names_that_are_codes_by_chance_leave_nothing_out(tmp_path):
    names = ["dev.conllu", "new/a.conllu", "xaa.conllu", "xab.conllu"]
    assert found(tmp_path, names, ["en"]) == {"en": [f"{name}:conllu" for name in names]}


def test_input_named_after_one_other_language_is_read_with_a_warning(tmp_path, capsys):
    assert len(found(tmp_path, ["no_bokmaal-ud-dev.conllu"], ["nb"])["nb"]) == 1
    assert "suggest no" in capsys.readouterr().err


def test_links_that_lead_back_up_and_earlier_output_are_not_read(tmp_path):
    (tmp_path / "loop").symlink_to(tmp_path)
    names = ["text.txt", "out/en/tasks.json", "out/en/bigram_shift.txt", "model.udpipe"]
    assert found(tmp_path, names, ["en"]) == {"en": ["text.txt:text"]}


def test_files_that_are_given_by_name_are_all_read(tmp_path):
    for path in (paths := [tmp_path / "tr.conllu", tmp_path / "te.conllu"]):
        path.write_text(WORD)
    assert [one.path for one in find_inputs(paths, ["tr"])["tr"]] == paths
