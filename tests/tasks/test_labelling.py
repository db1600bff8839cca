import openpyxl
import pytest

from jaxprobe import JaxprobeError
from jaxprobe.analyses.held_out.tasks.atlas import Atlas, Language
from jaxprobe.analyses.held_out.tasks.sentences import draw_halves
from jaxprobe.data.corpora.files import read_corpus
from jaxprobe.tasks.sources import labelling
from jaxprobe.tasks.sources.labelling import language_codes, load_labels, match, values_by_language

# WALS's ids look like ISO codes, and are not.
WALS = """ID,Name,Glottocode,ISO639P3code,Family,Genus
gbe,German (Bern),bern1242,deu,Indo-European,Germanic
ger,German,stan1295,deu,Indo-European,Germanic
deu,Deuri,deor1238,der,Sino-Tibetan,Bodo-Garo
aeg,Arabic (Egyptian),egyp1253,arz,Afro-Asiatic,Semitic
ams,Arabic (Modern Standard),stan1318,arb,Afro-Asiatic,Semitic
swa,Swahili,swah1253,swh,Niger-Congo,Bantoid
xia,Xiamen,xiam1236,nan,Sino-Tibetan,Chinese
bsq,Basque,basq1248,eus,Basque,Basque
"""
GRAMBANK = """ID,Name,Glottocode,ISO639P3code,Family_name,lineage
finn1318,Finnish,finn1318,,Uralic,ural1272/finn1317
dutc1256,Dutch,dutc1256,,Indo-European,indo1319/germ1287
"""
GLOTTOLOG = """ID,ISO639P3code,Level,Family_ID,Language_ID,Latitude,Longitude
finn1318,fin,language,ural1272,,64.8,25.6
dutc1256,nld,language,indo1319,,52,5
"""


def cldf(folder, languages):
    ids = [line.split(",")[0] for line in languages.splitlines()[1:]]
    (folder / "languages.csv").write_text(languages)
    values = [f"{id_},F1,{id_}" for id_ in ids] + [f"{ids[0]},F2,1", f"{ids[1]},F2,?"]
    (folder / "values.csv").write_text("\n".join(["Language_ID,Parameter_ID,Value", *values]))
    return load_labels(str(folder), folder)


@pytest.fixture(autouse=True)
def glottolog(server, monkeypatch):
    (server.root / "languages.csv").write_text(GLOTTOLOG)
    monkeypatch.setattr(labelling, "GLOTTOLOG_URL", f"{server.url}/languages.csv")


def entries(labels, spellings, folder, assignments=()):
    matched, unmatched = match(language_codes(spellings), labels, assignments, None, folder)
    return [one.variety.id for one in matched.values()], list(unmatched)


@pytest.mark.parametrize(
    ("spelling", "entry"),
    [
        *((spelling, "ger") for spelling in ("de", "deu", "German", "deu_Latn", "stan1295")),
        ("bern1242", "gbe"),
        ("swh_Latn", "swa"),
        ("sw", "swa"),
        ("ara", "ams"),
        ("arz", "aeg"),
        ("nan", "xia"),
    ],
)
def test_any_spelling_finds_the_standard_variety(tmp_path, server, spelling, entry):
    assert entries(cldf(tmp_path, WALS), [spelling], tmp_path) == ([entry], [])
    assert server.requested == []


def test_overrides_and_what_stays_unmatched(tmp_path):
    labels = cldf(tmp_path, WALS)
    assert entries(labels, ["ara", "eo", "eu"], tmp_path, ["ara=aeg", "eu="]) == (
        ["aeg"],
        ["eo", "eu"],
    )
    assert entries(labels, ["ar", "arb"], tmp_path) == (["ams"], ["ar"])


def test_grambank_is_matched_through_glottolog(tmp_path, server):
    labels = cldf(tmp_path, GRAMBANK)
    matched, unmatched = match(["fi", "nl", "de"], labels, (), None, tmp_path)
    assert (list(unmatched), server.requested) == (["de"], ["/languages.csv"])
    assert values_by_language(labels, matched)["F2"] == {"fi": "1"}
    finnish = matched["fi"].variety
    assert (finnish.lineage, finnish.location) == (("ural1272", "finn1317"), (64.8, 25.6))


@pytest.mark.parametrize(
    "text",
    [
        "language,order,cases\nfi,VO,15\nDutch,OV,?\n",
        "\ufeffMy survey\r\n Language ;order;cases\r\nFIN;VO;15,0\r\n\r\nnld;OV;\r\n",
        "glottocode\torder\tcases\nfinn1318\tVO\t15\ndutc1256\tOV\tNA",
        "lang,feature,value\nfi,order,VO\nnl,order,OV\nfi,cases,15",
        None,
    ],
)
def test_a_users_table_in_any_shape(tmp_path, text):
    if text is None:
        workbook = openpyxl.Workbook()
        for row in (["language", "order", "cases"], ["fi", "VO", 15], ["nl", "OV", None]):
            workbook.active.append(row)
        workbook.save(path := tmp_path / "labels.xlsx")
    else:
        (path := tmp_path / "labels.csv").write_bytes(text.encode())
    labels = load_labels(str(path), tmp_path, ["NA"] if text and text.endswith("NA") else None)
    matched, _ = match(["fi", "nl"], labels, (), None, tmp_path)
    expected = {"order": {"fi": "VO", "nl": "OV"}, "cases": {"fi": "15"}}
    assert values_by_language(labels, matched) == expected
    assert matched["nl"].variety.lineage == ("indo1319",)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("language,order\nfi,VO\nfin,OV", "line 3: fi has two values"),
        ("language,order\nFinnishh,VO", "line 2: 'Finnishh' is not a language"),
        ("language,latitude,longitude,order\nfi,95,3,VO", "not a latitude"),
        ("language,order\nfi,?", "no feature with a value"),
        ("order,cases\nVO,15", "no header row"),
    ],
)
def test_a_bad_table_is_refused(tmp_path, text, message):
    (path := tmp_path / "labels.csv").write_text(text)
    with pytest.raises(JaxprobeError, match=message):
        load_labels(str(path), tmp_path)


def test_a_value_that_could_be_a_gap_is_asked_about_and_letters_keep_their_case(tmp_path):
    (path := tmp_path / "labels.csv").write_text(
        "language,source language,letter\nfi,nan,i\nnl,yue,I\nde,?,I\nfr,#N/A,I"
    )
    with pytest.raises(JaxprobeError, match=r"source language: 'nan' could be .*missing_labels"):
        load_labels(str(path), tmp_path)
    assert load_labels(str(path), tmp_path, ["#N/A"]).values == {
        "source language": {"fi": "nan", "nl": "yue"},
        "letter": {"fi": "i", "nl": "I", "de": "I", "fr": "I"},
    }
    assert load_labels(str(path), tmp_path, ["#N/A", "nan"]).values["source language"] == {
        "nl": "yue"
    }


def test_values_that_look_alike_are_pointed_out(tmp_path):
    (path := tmp_path / "labels.csv").write_text(
        "language,order,cases\nfi,VO,1\nnl,vo.,10\nde,OV,2"
    )
    (notice,) = load_labels(str(path), tmp_path).notices
    assert notice.endswith("order has values that look alike, and are kept apart: VO, vo.")


def test_case_totals_and_remarks_make_no_new_family_value_language_or_feature(tmp_path):
    (path := tmp_path / "labels.csv").write_text(
        "language,family,order,Remarks\nfi,Uralic,VO,x\net,uralic,vo,\nhu,Uralic,VO,y\nTotal,,3,"
    )
    labels = load_labels(str(path), tmp_path)
    assert {variety.lineage for variety in labels.varieties.values()} == {("Uralic",)}
    assert labels.values == {"order": dict.fromkeys(["fi", "et", "hu"], "VO")}
    assert len(labels.notices) == 4


def test_varieties_share_their_languages_entry_and_every_group(tmp_path):
    labels, codes = cldf(tmp_path, WALS), ["arb_Arab", "arb_Latn", "de"]
    assert entries(labels, codes, tmp_path) == (["ams", "ams", "ger"], [])
    assert entries(labels, codes, tmp_path, ["arb=aeg"]) == (["aeg", "aeg", "ger"], [])
    assert entries(labels, codes, tmp_path, ["arb-Latn="]) == (["ams", "ger"], ["arb-Latn"])
    atlas = Atlas([Language("eu-Latn"), Language("de", ("F", "G"), "G"), Language("eu-Cyrl")])
    for level in ("language", "family", "genus", "subgroup:1"):
        assert atlas.groups(level).tolist() == [0, 1, 0]


def test_a_pair_file_among_parallel_lists_lets_no_translation_cross_the_halves(tmp_path):
    for code in ("da", "fi", "sv"):
        (tmp_path / f"{code}.txt").write_text("".join(f"{code} {n}\n" for n in range(40)))
    (tmp_path / "dan-swe.tsv").write_text("da 0\tsv 0\nda 77\tsv 77\n")
    sample = draw_halves(read_corpus(tmp_path, None), ["da", "fi", "sv"], 50, 0)
    pairs = zip(sample.sentences, sample.halves, strict=True)
    halves = [half for _, half in {(sentence.text[3:], half) for sentence, half in pairs}]
    assert sorted(map(halves.count, (0, 1))) == [20, 21]


def test_half_a_location_is_no_location(tmp_path):
    (path := tmp_path / "labels.csv").write_text(
        "language,lat,lon,order\nfi,６２．５,−25,VO\net,#DIV/0!,25,VO\nhu,47,,VO", "utf-8"
    )
    varieties = load_labels(str(path), tmp_path).varieties.values()
    assert [variety.location for variety in varieties] == [(62.5, -25), None, None]
