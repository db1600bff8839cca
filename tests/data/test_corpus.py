import os
import unicodedata

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

from jaxprobe import JaxprobeError
from jaxprobe.analyses.typology.subsets import is_question
from jaxprobe.data import SAMPLE_FOLDER
from jaxprobe.data.corpora.corpus import CorpusBuilder, components
from jaxprobe.data.corpora.files import read_corpus
from jaxprobe.data.languages import language_code
from jaxprobe.tasks.typology import PAIRED_LANGUAGES
from tests.support import SHARED, needs_shared


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text.encode())
    return folder


def linked(corpus):
    """The Swedish sentences that a chain joins to a Danish one."""
    danish, swedish = (corpus.translation_groups[language] for language in ("da", "sv"))
    return [
        text for text, group in zip(corpus.sentences["sv"], swedish, strict=True) if group in danish
    ]


@pytest.mark.parametrize(
    "spelling", ["de", "deu", "ger", "DE", "ｄｅ", "de-DE", "deu_Latn", " German "]
)
def test_language_spellings(spelling):
    assert language_code(spelling) == "de"


@pytest.mark.parametrize("spelling", ["", "\\N", "README", "German notes", "xx", "und"])
def test_non_languages(spelling):
    assert language_code(spelling) is None


def test_pair_files_link_through_other_languages(tmp_path):
    files = {
        "dan-eng.tsv": '"Hej.\tHello.\nTak.\t\n',
        "eng-fin_sentence_pairs.tsv": "1\tHello.\t2\tHei.\n",
        "fin-swe.tsv": "Hei.\tHallå.\tCC-BY 2.0 (France)\nMuu.\tAnnat.\nMuu.\tAnnat.\nEi.\tTak.\n",
    }
    corpus = read_corpus(write(tmp_path, files), ["da", "sv"])
    assert corpus.sentences == {"da": ['"Hej.', "Tak."], "sv": ["Hallå.", "Annat.", "Tak."]}
    assert linked(corpus) == ["Hallå.", "Tak."]
    assert corpus.skipped == {"empty": 1, "repeated": 1}


@pytest.mark.parametrize(
    "saved",
    [
        '"Ja."\tSäg "ja".\nNej.\tNä.\n',
        '"Ja."\tSäg "ja".\t\nNej.\tNä.\t\t\n',
        '"""Ja."""\t"Säg ""ja""."\nNej.\tNä.\n',
        '"""Ja."""\t"Säg ""ja""."\n"Nej."\t"Nä."\n',
    ],
)
def test_a_pair_file_may_have_been_through_a_spreadsheet(tmp_path, saved):
    corpus = read_corpus(write(tmp_path, {"dan-swe.tsv": saved}), None)
    assert corpus.parallel("da", "sv") == (['"Ja."', "Nej."], ['Säg "ja".', "Nä."])


@pytest.mark.parametrize("target", [".", "sentences.csv"])
def test_tatoeba_export(tmp_path, target):
    sentences = (
        '1\tdan\t"Hej.\n2\t\\N\tUkendt.\n3\tswe\tEtt\\\\två\\\ttre\\\nfyra\n'
        "4\tswe\tVia en borttagen mening.\n5\tswe\tEnsam.\\\n6\tswe\tSist.\n"
    )
    write(tmp_path, {"sentences.csv": sentences, "links.csv": "1\t2\n3\t2\n1\t99\n99\t4\n5\t98\n"})
    corpus = read_corpus(tmp_path / target, ["da", "sv"])
    assert corpus.sentences["da"] == ['"Hej.']
    assert corpus.sentences["sv"][2:] == ["Ensam.\\", "Sist."]
    assert linked(corpus) == ["Ett\\två\ttre\nfyra", "Via en borttagen mening."]
    assert corpus.skipped == {"unknown_language": 1}


def test_a_folder_of_language_files(tmp_path):
    files = {"dan.txt": "En.\n\n To. \n", "sv.txt": "Två.\n", "README.txt": "x", "notes.doc": "x"}
    corpus = read_corpus(write(tmp_path, files), ["da", "sv"])
    assert corpus.sentences == {"da": ["En.", "To."], "sv": ["Två."]}
    assert not corpus.has_links
    assert "notes.doc" in corpus.notices[0]


@pytest.mark.parametrize(
    "table",
    [
        'language,text\nda,"Ja, ""nej"""\nsv,NA\n',
        'My corpus\n\n Text ;id; LANG \n"Ja, ""nej""";1;Danish\n;;\nNA;2;swe\n',
        'language\ttext\nda\tJa, "nej"\nsv\tNA\nfi\t"unmatched\nfi\tend"\n',
        'language\ttext\nda\t"Ja, ""nej"""\nsv\tNA',
    ],
)
def test_tables(tmp_path, table):
    corpus = read_corpus(write(tmp_path, {"table.csv": table}) / "table.csv", ["da", "sv"])
    assert corpus.sentences == {"da": ['Ja, "nej"'], "sv": ["NA"]}


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("t.csv", "", "t.csv is empty"),
        ("t.csv", "a,b\n1,2\n", "no header row"),
        ("t.csv", "language,text,sentence\n", "line 1: several columns"),
        ("t.csv", "language,text\nda,\n", "no sentences below its header"),
        ("t.csv", "language,text\nda,Ja, tak\n", "line 2: 3 cells"),
        ("t.csv", 'language,text\nda,"Ja\nsv,Nej\n', "line 2: a quotation mark"),
        ("t.csv", "language,text\nDansih,Ja\n", "line 2: 'Dansih'"),
        ("dan-swe.tsv", "a\tb\nc\n", "dan-swe.tsv, line 2"),
        ("sentences.csv", "1\tdan\tJa\n2\tswe\tJa\textra\n", "sentences.csv, line 2"),
        pytest.param(
            "sentences.csv",
            "1\tdan\tJa\n2\tdan\t" + f"{'a' * 999}\\\n" * 2000,
            "line 2: over 1,000,000",
            id="a long sentence of many lines",
        ),
        ("da.txt", "1\tJa\n2\tNej\n", "every line has a tab"),
        ("links.csv", "1\tx\n", "links.csv, line 1"),
        ("notes.doc", "", "holds no corpus"),
    ],
)
def test_faults(tmp_path, name, text, message):
    write(tmp_path, {name: text})
    with pytest.raises(JaxprobeError, match=message):
        read_corpus(tmp_path / name if name == "t.csv" else tmp_path, ["da"])


def test_the_bundled_sample():
    sentences = read_corpus(SAMPLE_FOLDER, [*PAIRED_LANGUAGES, "de"]).sentences
    everything = [text for texts in sentences.values() for text in texts]
    assert len(set(everything)) == len(everything) == 15 * 110
    assert all(unicodedata.is_normalized("NFC", text) for text in everything)
    assert all(sum(map(is_question, texts)) >= 15 for texts in sentences.values())


@needs_shared
def test_real_exports_give_the_documented_counts():
    corpus = read_corpus(SHARED / "tatoeba" / "export-format", ["en", "bg", "hi"])
    assert [len(texts) for texts in corpus.sentences.values()] == [21_251, 14_741, 12_698]
    swedish = read_corpus(SHARED / "tatoeba" / "original" / "swe_sentences.tsv.bz2", ["sv"])
    assert len(swedish.sentences["sv"]) + swedish.skipped.get("repeated", 0) == 42_688


def test_anki_lists_are_pairs_despite_their_names(tmp_path):
    files = {"dan.txt": "Hi.\tHej.\tCC-BY 2.0\n", "swe.txt": "Hi.\tTjena.\tCC-BY 2.0\n"}
    assert linked(read_corpus(write(tmp_path, files), ["da", "sv"])) == ["Tjena."]


@pytest.mark.parametrize("target", [".", "per_language"])
def test_tatoebas_folders_per_language(tmp_path, target):
    for code in ("dan", "swe"):
        (tmp_path / "per_language" / code).mkdir(parents=True)
    files = {
        "dan/dan_sentences.tsv": "1\tdan\tHej.\n",
        "dan/dan-swe_links.tsv": "1\t2\n",
        "swe/swe_sentences.tsv": "2\tswe\tTjena.\n3\tswe\tNej.\n",
    }
    write(tmp_path / "per_language", files)
    assert linked(read_corpus(tmp_path / target, ["da", "sv"])) == ["Tjena."]


def test_scripts_stay_apart_in_floress_top_folder(tmp_path):
    files = {"dev/arb_Arab.dev": "ا\nب", "dev/arb_Latn.dev": "a\nb", "dev/fin_Latn.dev": "x\ny"}
    files |= {"devtest/arb_Latn.devtest": "c", "devtest/fin_Latn.devtest": "z"}
    corpus = read_corpus(write(tmp_path, files), None)
    assert list(corpus.sentences) == ["arb-Arab", "arb-Latn", "fi"]
    assert "arb-Arab, arb-Latn" in corpus.notices[0]
    assert corpus.parallel("arb-Latn", "fi") == (["a", "b", "c"], ["x", "y", "z"])
    assert list(read_corpus(tmp_path, ["arb-Latn", "fi-Latn"]).sentences) == ["arb-Latn", "fi"]
    assert list(read_corpus(tmp_path, ["arb"]).sentences) == ["arb-Arab", "arb-Latn"]


def test_ntrex_as_published(tmp_path):
    names = ["src.eng", "ref.fin", "ref.spa", "ref.spa-MX", "ref-2.spa"]
    files = {f"NTREX-128/newstest2019-{name}.txt": name for name in names}
    corpus = read_corpus(write(tmp_path, files), ["en", "fi", "es", "es-MX"])
    assert list(corpus.sentences.values()) == [[name] for name in names[:4]]


def test_ids_and_articles_join_translations(tmp_path):
    header = "index_id\tcategory\ttext\n"
    files = {
        "sib/dan_Latn/train.tsv": f"{header}7\tx\tSyv\n8\tx\tOtte\n",
        "sib/swe_Latn/train.tsv": f"{header}9\tx\tNio\n7\tx\tSju\n",
        "udhr/all.tsv": "language\tscript\tarticle\ttext\ndan\tLatn\t7\tSyv\nswe\tLatn\t7\tSju\n"
        "swe\tLatn\t9\tNio\nsrp\tLatn\t9\ta\nsrp\tCyrl\t9\tб\nsrp\tCyrl\t9\tв\n",
    }
    for name in ("sib", "udhr"):
        corpus = read_corpus(write(tmp_path, files) / name, None)
        assert (linked(corpus), corpus.parallel("da", "sv")) == (["Sju"], (["Syv"], ["Sju"]))
    assert corpus.parallel("sv", "sr-Latn") == (["Nio"], ["a"])
    assert corpus.parallel("sv", "sr-Cyrl") == ([], [])


def test_a_text_that_two_articles_share_does_not_join_them(tmp_path):
    table = "language,article,text\nda,1,En\nda,2,To\nsv,1,Ett\nsv,2.0,Två\nfi,1,-\nfi,2,-\n"
    corpus = read_corpus(write(tmp_path, {"t.csv": table}) / "t.csv", None)
    danish, swedish, _ = (groups.tolist() for groups in corpus.translation_groups.values())
    assert corpus.has_links and danish == swedish and len(set(danish)) == 2


def test_only_one_to_one_links_of_an_export_are_parallel(tmp_path):
    sentences = "1\tdan\td1\n2\tdan\td2\n3\tdan\td3\n4\tswe\ts1\n5\tswe\ts2\n6\tswe\ts2b\n"
    sentences += "7\teng\te\n8\tswe\ts3\n"
    links = "1\t4\n4\t1\n1\t7\n2\t5\n2\t6\n3\t99\n99\t8\n"
    corpus = read_corpus(write(tmp_path, {"sentences.csv": sentences, "links.csv": links}), None)
    assert corpus.parallel("da", "sv") == (["d1"], ["s1"])
    assert corpus.parallel("en", "da") == (["e"], ["d1"])


cells = st.sampled_from(["a", "b", " a", '"c', "d\u2028e", "f\xa0", ""])
pair_files = st.dictionaries(
    st.sampled_from(["dan-eng", "dan-swe", "eng-swe", "swe-swe"]),
    st.lists(st.tuples(cells, cells), max_size=6),
    min_size=1,
)


@settings(derandomize=True, deadline=None, database=None, max_examples=40)
@given(pair_files)
def test_any_pair_files_read_as_a_plain_loop_reads_them(tmp_path_factory, files):
    folder = tmp_path_factory.mktemp("pairs")
    texts, joined = {"dan": {}, "eng": {}, "swe": {}}, {}
    for name, rows in sorted(files.items()):
        write(folder, {f"{name}.tsv": "".join(f"{a}\t{b}\n" for a, b in rows)})
        for row in rows:
            row = [cell.strip() for cell in row]
            for code, text in zip(name.split("-"), row, strict=True):
                texts[code] |= {text: None} if text else {}
            chain = set().union(*(joined.get(text, {text}) for text in row if text))
            joined |= dict.fromkeys(chain, chain)
    corpus = read_corpus(folder, ["da", "sv"])
    assert corpus.sentences == {"da": list(texts["dan"]), "sv": list(texts["swe"])}
    assert linked(corpus) == [text for text in texts["swe"] if joined[text] & set(texts["dan"])]
    direct = [(a.strip(), b.strip()) for a, b in files.get("dan-swe", ()) if a and b]
    assert list(zip(*corpus.parallel("da", "sv"), strict=True)) == direct


def test_a_parsed_corpus_is_kept_until_it_is_damaged_or_its_files_change(tmp_path, monkeypatch):
    files = {"dan-swe.tsv": "Hej.\tHallå.\nHej.\tTjena.\n", "fi.txt": "Hei.\n", "x.doc": ""}
    folder = write(tmp_path / "in", files)
    builds = []
    build = CorpusBuilder.build
    monkeypatch.setattr(CorpusBuilder, "build", lambda self: builds.append(1) or build(self))

    def read(languages=("da", "sv", "fi", "zu")):
        corpus = read_corpus(folder, languages, tmp_path / "kept")
        return repr(corpus), len(builds)

    first, _ = read()
    assert read() == (first, 1)
    (entry,) = (tmp_path / "kept").rglob("*.npz")
    entry.write_bytes(entry.read_bytes().replace(b"Tjena", b"Tjeno"))
    assert [read(), read()] == [(first, 2)] * 2
    assert read(["da"])[1] == 3
    before = (folder / "fi.txt").stat()
    write(folder, {"fi.txt": "Moi.\n"})
    os.utime(folder / "fi.txt", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert "Moi." in read()[0]


@pytest.mark.parametrize("edges", [0, 300, 600, 2000])
def test_components_are_scipys(edges):
    first, second = np.random.default_rng(edges).integers(1000, size=(2, edges))
    graph = sparse.coo_array((np.ones(edges), (first, second)), (1000, 1000))
    expected = sparse.csgraph.connected_components(graph, directed=False)[1]
    found = components(-first, -second, -np.arange(1000))
    assert np.array_equal(found[:, None] == found, expected[:, None] == expected)


@pytest.mark.parametrize("gap", ["", " ", "#N/A", "NaN"])
def test_a_row_without_its_id_is_left_out_and_the_others_keep_theirs(tmp_path, gap):
    table = f"language,id,text\nda,1,En\nda,2,To\nda,3,Tre\nsv,02,Två\nsv,{gap},Trea\nsv,1,Ett\n"
    corpus = read_corpus(write(tmp_path, {"t.csv": table}) / "t.csv", None)
    assert corpus.parallel("da", "sv") == (["En", "To"], ["Ett", "Två"])
    assert corpus.sentences["sv"] == ["Två", "Ett"]
    assert corpus.skipped == {"without_id": 1} and "line 6" in corpus.notices[0]


@pytest.mark.parametrize(
    ("header", "ids", "expected"),
    [
        ("id,article", ["1,1", "2,2", "3,2", "4,1"], ["Ett", "Två"]),
        ("sentence_id,id", [",1", ",2", ",2", ",1"], ["Ett", "Två"]),
        ("id", ["1", "2", "3", "4"], ["Två", "Ett"]),
        ("id", ["70", "12", "55", "31"], []),
    ],
)
def test_the_ids_that_rows_share_pair_them(tmp_path, header, ids, expected):
    rows = zip(["da,En", "da,To", "sv,Två", "sv,Ett"], ids, strict=True)
    table = "\n".join([f"language,text,{header}", *map(",".join, rows)])
    corpus = read_corpus(write(tmp_path, {"t.csv": table}) / "t.csv", None)
    assert corpus.parallel("da", "sv")[1] == expected


@pytest.mark.parametrize(
    "files",
    [
        {"da.txt": "En\nTo\nTre\n", "sv.txt": "Ett\nTrea\n\n", "fi.txt": "Yksi\n\nKolme\n\n"},
        {"t.csv": "lang,text\nda,En\nda,To\nda,Tre\nsv,Ett\nsv,Trea\nfi,Yksi\nfi,\nfi,Kolme\n"},
    ],
)
def test_lists_of_different_lengths_are_not_paired(tmp_path, files):
    for _ in range(2):  # the second is from the cache
        corpus = read_corpus(write(tmp_path / "in", files), None, tmp_path / "kept")
        assert corpus.parallel("da", "fi") == (["En", "Tre"], ["Yksi", "Kolme"])
        with pytest.raises(JaxprobeError, match="paired by their order: da has 3, sv has 2"):
            corpus.parallel("da", "sv")


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"dan_Latn.dev": "En", "swe_Latn.dev": "Ett", "swe_Latn.devtest": "Två"}, ["Ett"]),
        ({"t.csv": "lang,id,text\nda,7,En\nsv,8,Två\nsv,7,Ett\n"}, ["Ett"]),
        ({"t.csv": "lang,id,text\nda,0,En\nsv,0,Två\nsv,1,Ett\n"}, []),
    ],
)
def test_known_translations_are_linked_for_the_paired_design(tmp_path, files, expected):
    assert linked(read_corpus(write(tmp_path, files), None)) == expected


def test_flores_with_a_line_missing_is_refused(tmp_path):
    with pytest.raises(JaxprobeError, match="da has 2, sv has 1"):
        read_corpus(write(tmp_path, {"dan_Latn.dev": "En\nTo", "swe_Latn.dev": "Två"}), None)


@pytest.mark.parametrize("delimiter", ["\t", ","])
def test_a_language_column_outranks_the_folders_name(tmp_path, delimiter):
    write(tmp_path, {"sc/train.tsv": "language,text\nda,En\nsv,Ett\n".replace(",", delimiter)})
    assert read_corpus(tmp_path / "sc", None).sentences == {"da": ["En"], "sv": ["Ett"]}
