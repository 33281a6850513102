"""Workbooks, and the CSV files that spreadsheets save."""

import datetime

import openpyxl
import pyarrow as pa
import pytest
from support import put

from embedstore import EmbedstoreError, attach, sql
from embedstore.sources.cells import warn_of_unread_values
from embedstore.tables.reading import read_all, read_rows

PATH = [("path",)]


def workbook(file, merged=None, hidden=(), **sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        sheet.sheet_state = "hidden" if name in hidden else "visible"
        for row in rows:
            sheet.append(row)
    if merged:
        sheet.merge_cells(merged)
    book.save(file)
    return str(file)


def everything(file):
    header, rows, _ = read_all(str(file), PATH)
    return [header, *rows]


def test_a_workbook_reads_as_its_csv_would(tmp_path):
    rows = [
        ["My list"],
        [],
        ["sku", "Path", "Weight\n(kg)", "day"],
        ["007", "a.jpg", 7, datetime.date(2025, 4, 3)],
        [None, "b.jpg", 19.99, True],
        [4006381333931, "c.jpg", "#DIV/0!", "=1+1"],
    ]
    file = workbook(tmp_path / "t.xlsx", "A4:A5", ["old"], notes=[["hello"]], old=[["path"], ["x.jpg"]], new=rows)
    assert everything(file) == [
        ["Path", "sku", "Weight (kg)", "day"],
        ["a.jpg", "007", "7", "2025-04-03"],
        ["b.jpg", "007", "19.99", "TRUE"],
        ["c.jpg", "4006381333931", "#DIV/0!", "#UNCALCULATED!"],
    ]


def test_an_unclear_or_broken_table_is_refused(tmp_path):
    with pytest.raises(EmbedstoreError, match=r"several sheets: .*one.*two"):
        everything(workbook(tmp_path / "t.xlsx", one=[["path"], ["a"]], two=[["path"], ["b"]]))
    with pytest.raises(EmbedstoreError, match="as an Excel workbook"):
        everything(put(tmp_path / "t.xlsx", "path\na.jpg"))
    with pytest.raises(EmbedstoreError, match="quote that is not closed"):
        everything(put(tmp_path / "t.csv", 'path,"note\na.jpg,x\nb.jpg,y\n'))


def test_a_workbook_is_a_manifest_a_label_file_and_an_attachment(photos, encode, store, tmp_path):
    manifest = workbook(photos / "m.xlsx", a=[["path", "price"], ["birds/hen.jpg", 4.5]])
    encode(manifest, labels=workbook(tmp_path / "l.xlsx", a=[["path", "label"], ["birds/hen.jpg", 3]]))
    attach(store, workbook(tmp_path / "c.xlsx", a=[["path", "stock"], ["birds/hen.jpg", 12]]))
    rows = sql("SELECT label, price, stock FROM embeddings", store=store).to_pylist()
    assert rows == [{"label": "3", "price": 4.5, "stock": 12}]


def test_wrapped_headings_long_headers_and_long_cells_are_read_whole(tmp_path):
    wrapped = put(tmp_path / "t.csv", 'Title\r\n"Weight\r\n(kg)";path;"a\nb"\r\n2;a.jpg;x\r\n')
    assert everything(wrapped) == [["path", "Weight (kg)", "a b"], ["a.jpg", "2", "x"]]
    headings = ",".join(f"column_{number}" for number in range(2000))
    wide = put(tmp_path / "t.csv", f"{headings},path\n{',' * 2000}{'x' * 200_000}\n")
    assert list(read_rows(str(wide), PATH)) == [["x" * 200_000]]


@pytest.mark.parametrize(
    ("cells", "blamed"),
    [
        ([*(f"{number}.5" for number in range(3000)), "#DIV/0!"], "#DIV/0!"),
        (["12,5", "3,5", "#DIV/0!"], "#DIV/0!"),
        (["12.5", "#DIV/0!", "#REF!"], "#DIV/0!"),
        (["5"] * 9 + ["ask", "soon"], "ask"),
        (["12.5", "007"], "007"),
        (["2025-01-01", "2025-02-31"], "2025-02-31"),
    ],
)
def test_the_warning_blames_the_cell_that_keeps_a_column_text(cells, blamed, caplog):
    warn_of_unread_values(pa.array(cells), "price")
    assert f"such as {blamed!r}" in caplog.text
