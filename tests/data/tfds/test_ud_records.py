import collections

import pytest

from jaxprobe.data.tfds.reading import import_tfds
from jaxprobe.data.treebanks import files as tree_files
from jaxprobe.data.treebanks.conllu import read_conllu
from jaxprobe.errors import JaxprobeError
from tests.support import command
from tests.tasks.building.treebanks import as_conllu, toy_treebank

AWKWARD = """\
# sent_id = awkward
1-2\tdel\t_\t_\t_\t_\t_\t_\t_\t_
1\tde\t_\tADP\t_\t_\t3\tcase\t_\t_
2\tél\t_\tDET\t_\tCase=Acc,Nom|Number[psor]=Plur\t3\tdet\t_\t_
2.1\tgone\t_\tVERB\t_\tTense=Past\t_\t_\t3:dep\t_
3\tNone\t_\tNOUN\t_\tNumber=Sing\t0\troot\t_\t_

"""


@pytest.fixture(scope="module")
def treebank(tmp_path_factory):
    """A file, and what TFDS's own CoNLL-U builder makes of it."""
    root = tmp_path_factory.mktemp("treebank")
    (path := root / "toy.conllu").write_text(AWKWARD + as_conllu(toy_treebank(350)), "utf-8")
    tfds = import_tfds()
    from tensorflow_datasets.core.dataset_builders.conll import conllu_dataset_builder_utils as ud

    class Treebanks(tfds.dataset_builders.ConllUDatasetBuilder, skip_registration=True):
        __module__ = "jaxprobe.data.treebanks.files"  # TFDS wants a module that it can import
        VERSION = tfds.core.Version("1.0.2")
        BUILDER_CONFIGS = (
            ud.get_universal_morphology_config("eo_toy", ud.UNIVERSAL_DEPENDENCIES_FEATURES),
        )

        def _info(self):
            return self.create_dataset_info()

        def _split_generators(self, dl_manager):
            return {"train": self._generate_examples([path])}

    Treebanks(data_dir=root / "tfds", file_format="array_record").download_and_prepare(
        download_config=tfds.download.DownloadConfig(try_download_gcs=False)
    )
    return path, root / "tfds"


def test_records_give_the_trees_of_their_file(treebank):
    path, folder = treebank
    trees = sorted(tree_files.read_ud_records(folder, collections.Counter()))
    assert trees == sorted(read_conllu(path, collections.Counter()))


def test_records_give_the_tasks_of_their_file(treebank, tmp_path):
    written = []
    for source in treebank:
        out = tmp_path / source.name
        assert command("build_tasks", f"--input={source}", "--language=eo", f"--out={out}") == 0
        written.append({path.name: path.read_bytes() for path in out.glob("eo/*.txt")})
    assert written[0] == written[1] and "past_present.txt" in written[0]


def test_another_kind_of_dataset_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(tree_files, "read_records", lambda path: [{"tokens": [], "upos": []}])
    with pytest.raises(JaxprobeError, match="record 1: no feats, head, deprel"):
        list(tree_files.read_ud_records(tmp_path, collections.Counter()))
