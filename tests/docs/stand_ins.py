"""The files, downloads and hub models that the manual's commands name, at toy size."""

import bz2
import io
import tarfile

from jaxprobe.data.languages import three_letter_code
from jaxprobe.encoders.torch.elmo_files import _NUMBERS
from jaxprobe.tasks.typology import PAIRED_LANGUAGES
from tests.causal.toys import write_for_the_manual
from tests.runs import toy_world
from tests.support import command, sample_texts
from tests.tasks.building.treebanks import toy_treebank, write_treebank
from tests.tiny_models import save_bert
from tests.tiny_recurrent import save_elmo, save_laser1

_LANGUAGES = [*PAIRED_LANGUAGES, "de", "fi", "et", "tr", "az", "ar", "he"]


def write_inputs(folder, table):
    """`table` is the text of mine.csv. Returns the model that stands in for all on the hub."""
    treebank = toy_treebank(500)
    write_treebank(folder / "UD_Finnish-TDT/fi_tdt-ud-train.conllu", treebank)
    write_treebank(folder / "UD_English-EWT/en_ewt-ud-train.conllu", treebank)
    flags = [f"--input={folder / 'UD_Finnish-TDT'}", "--language=fi", f"--out={folder / 'tasks'}"]
    assert command("build_tasks", *flags) == 0
    toy_world.write(folder)["corpus"].rename(folder / "tatoeba-112")
    (folder / "mine.csv").write_text(table)
    _write_tables(folder)
    _write_word_task(folder / "word-tasks/morphology/case_noun/Finnish", treebank[:36])
    (folder / "sentences.txt").write_text("\n".join(sample_texts(1)), "utf-8")
    _write_tatoeba(folder / "tatoeba")
    write_for_the_manual(folder)
    (model := folder / "out" / "checkpoint-9000").mkdir(parents=True)
    save_bert(model, num_hidden_layers=6)
    (model / "chat_template.jinja").write_text("{{ messages[0].role }}: {{ messages[0].content }}")
    return model


def write_downloads(downloads):
    _write_tatoeba(downloads / "tatoeba")
    for name in ("wals", "grambank"):
        _write_wals(downloads / name)
    for name in ("sib200", "udhr-440"):
        toy_world.write(downloads / "toy")["corpus"].rename(downloads / name)
    save_laser1(downloads / "laser")
    for language in ("de", "en", "fi"):
        save_elmo(downloads / "elmo" / _NUMBERS[language])


def _write_tables(folder):
    reviews = ["review,verdict,stars,author"]
    reviews += [f"Review {n}.,{['bad', 'good'][n % 2]},{n % 5},author{n % 3}" for n in range(12)]
    (folder / "reviews.csv").write_text("\n".join(reviews))
    for language in ("eng_Latn", "deu_Latn", "fin_Latn", "tur_Latn"):
        rows = [f"{n}\t{['sports', 'travel'][n % 2]}\t{language} {n}." for n in range(12)]
        _write_splits(folder / "sib200" / language, rows, ["index_id\tcategory\ttext"])


def _write_word_task(folder, treebank):
    rows = [
        f"{' '.join(word.form for word in words)}\t{words[1].form}\t1\t{words[1].feats[7:]}"
        for words in treebank
    ]
    _write_splits(folder, rows)


def _write_splits(folder, rows, header=()):
    folder.mkdir(parents=True)
    for number, split in enumerate(("train", "dev", "test")):
        (folder / f"{split}.tsv").write_text("\n".join([*header, *rows[number::3]]) + "\n")


def _write_tatoeba(folder):
    folder.mkdir(parents=True)
    texts = iter(enumerate(dict.fromkeys(sample_texts(20)), 1))
    for code in map(three_letter_code, _LANGUAGES):
        rows = [
            f"{number}\t{code}\t{text}\n"
            for _, (number, text) in zip(range(8), texts, strict=False)
        ]
        (folder / f"{code}_sentences.tsv.bz2").write_bytes(bz2.compress("".join(rows).encode()))
    with tarfile.open(folder / "links.tar.bz2", "w:bz2") as archive:
        member = tarfile.TarInfo("links.csv")
        member.size = len(links := b"1\t9\n")
        archive.addfile(member, io.BytesIO(links))


def _write_wals(folder):
    folder.mkdir(parents=True)
    languages = ["ID,Name,ISO639P3code,Family,Genus"]
    values = ["ID,Language_ID,Parameter_ID,Value"]
    for code, family in toy_world.FAMILY.items():
        languages.append(f"{code},{code},{three_letter_code(code)},F{family},G{family}")
        values.append(f"81A-{code},{code},81A,{1 + family % 2}")
    (folder / "languages.csv").write_text("\n".join(languages))
    (folder / "values.csv").write_text("\n".join(values))
    (folder / "parameters.csv").write_text("ID,Name\n81A,Word order\n")
