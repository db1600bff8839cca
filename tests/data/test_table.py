import csv
import gzip
import io

import openpyxl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxprobe import JaxprobeError
from jaxprobe.data.io.table import read_columns
from jaxprobe.data.task_files.formats import read_senteval_file

COLUMNS = {"text": ("text",), "label": ("label",)}
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=60)
awkward = st.text("a é\u2028\x85\r\"',;न", max_size=6).map(lambda text: f"x{text}x")
rows = st.lists(st.tuples(awkward, st.sampled_from(["NA", "nan", "0", "b c"])), min_size=1)
savers = st.sampled_from(
    [
        str.encode,
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.rstrip("\n").encode("utf-16"),
        lambda text: gzip.compress(text.replace("\n", "\n\n").encode()),
    ]
)


@seeded
@given(rows, st.sampled_from(",;\t"), st.permutations(range(3)), st.booleans(), savers)
def test_any_table_is_read_back(tmp_path_factory, expected, delimiter, order, titled, save):
    buffer = io.StringIO("My data\n" * titled)
    buffer.seek(0, io.SEEK_END)
    writer = csv.writer(buffer, delimiter=delimiter, lineterminator="\n")
    for cells in [(" Text", "LABEL ", "note"), *((*row, "") for row in expected)]:
        writer.writerow(cells[place] for place in order)
    (path := tmp_path_factory.getbasetemp() / "any table").write_bytes(save(buffer.getvalue()))
    assert [tuple(cells) for _, cells in read_columns(path, COLUMNS)] == expected


@seeded
@given(rows, savers)
def test_any_task_file_keeps_its_sentences_with_their_labels(tmp_path_factory, expected, save):
    text = "".join(f"tr\t{label}\t{sentence}\n" for sentence, label in expected)
    (path := tmp_path_factory.getbasetemp() / "any task").write_bytes(save(text))
    assert [example[:2] for example in read_senteval_file(path).splits["train"]] == expected


def save_workbook(path, sheets):
    book = openpyxl.Workbook()
    for lines in sheets:
        sheet = book.create_sheet()
        for line in lines:
            sheet.append(line)
    book.save(path)
    return path


def test_a_workbook_reads_like_text_and_its_faults_are_refused(tmp_path, monkeypatch):
    lines = [["My data"], [], ["Label", "note", " text "], [3, None, "NA"], [], ["a", 1, "b"]]
    path = save_workbook(tmp_path / "one.xlsx", [lines])
    assert list(read_columns(path, COLUMNS)) == [(4, ["NA", "3"]), (6, ["b", "a"])]
    with pytest.raises(JaxprobeError, match="several sheets"):
        list(read_columns(save_workbook(tmp_path / "two.xlsx", [lines, lines]), COLUMNS))
    (cut := tmp_path / "cut.xlsx").write_bytes(path.read_bytes()[:500])
    with pytest.raises(JaxprobeError, match=r"cut\.xlsx"):
        list(read_columns(cut, COLUMNS))
    monkeypatch.setattr("jaxprobe.data.io.workbook.MAX_UNPACKED_BYTES", 100)
    with pytest.raises(JaxprobeError, match=r"one\.xlsx"):
        list(read_columns(path, COLUMNS))


def cells_of(folder, content):
    (path := folder / "table.txt").write_text(content)
    return [tuple(cells) for _, cells in read_columns(path, COLUMNS)]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ('text\tlabel\n"two\n\nlines"\ta\nb\tc\n', [("two\n\nlines", "a"), ("b", "c")]),
        ('label\ttext\na\t"two\nlines"\n', [("two\nlines", "a")]),
        ('"My\nnote",text,label\n1,a,b\n', [("a", "b")]),
        ("text,label\na,b\ntext,label\nc,d\nTotal,2\n", [("a", "b"), ("c", "d")]),
        ("text,label\nTotal,noun\n", [("Total", "noun")]),
        (
            'text\tlabel\n"a ""b"""\tc\n"bad\td\nend"\te\n',
            [('a "b"', "c"), ('"bad', "d"), ('end"', "e")],
        ),
    ],
)
def test_untidy_tables_give_their_rows(tmp_path, content, expected):
    assert cells_of(tmp_path, content) == expected


def test_a_long_cell_is_read_up_to_the_limit(tmp_path):
    assert cells_of(tmp_path, f'text,label\n"{"a" * 150_000}",b') == [("a" * 150_000, "b")]
    lines = "\n".join(["a" * 600_000] * 2)
    with pytest.raises(JaxprobeError, match="line 2: a cell has over 1,000,000"):
        cells_of(tmp_path, f'text,label\n"{lines}",b')


def test_a_stray_cell_at_the_far_corner_of_a_workbook_is_refused(tmp_path):
    path = save_workbook(tmp_path / "far.xlsx", [[["text", "label"], ["a", "b"]]])
    book = openpyxl.load_workbook(path)
    book.worksheets[1]["XFD1048576"] = "x"
    book.save(path)
    with pytest.raises(JaxprobeError, match="limit of 10,000 columns"):
        list(read_columns(path, COLUMNS))
