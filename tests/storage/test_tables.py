"""Files as people really save them."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import put

from embedstore import EmbedstoreError
from embedstore.sources.labels import FileLabels
from embedstore.tables.reading import read_lines, read_rows

COLUMNS = [("id",), ("name",)]


@pytest.mark.parametrize(
    "text",
    [
        'id,name\n007,"owl, barn"\nNA,café\n',
        '\ufeffid,name\r\n007,"owl, barn"\r\nNA,café\r\n',
        'id,name\r007,"owl, barn"\rNA,café',
        "sep=;\nID;Name\n007;owl, barn\n;\nNA;café\n",
        "My classes, by name\n\nname\tnotes\tid\nowl, barn\tx\t007\n\ncafé\t\tNA\n",
        ' Id , NAME ,\n 007 , "owl, barn",\n Id , NAME ,\nNA,café ,\n',
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(text, tmp_path):
    assert list(read_rows(str(put(tmp_path / "t.csv", text)), COLUMNS)) == [["007", "owl, barn"], ["NA", "café"]]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("id,name\n1,owl, barn\n", "line 2: 3 cells under 2 headings"),
        ('id,name\n1,"owl\n2,hen\n', "line 3: unexpected end"),
        ("1,owl\n2,hen\n", "'1,owl' where a header with id and name"),
        ("id,name\n1,café\n".encode("cp1252"), "not UTF-8"),
        ("id,name\n1,owl\n".encode("utf-16"), "not UTF-8"),
    ],
)
def test_an_ambiguous_table_gets_its_cause(content, cause, tmp_path):
    with pytest.raises(EmbedstoreError, match=cause):
        list(read_rows(str(put(tmp_path / "t.csv", content)), COLUMNS))


def test_parquet_numbers_become_text(tmp_path):
    pq.write_table(pa.table({"Name": ["owl", None], "ID": [7, 8]}), tmp_path / "t.parquet")
    assert list(read_rows(str(tmp_path / "t.parquet"), COLUMNS)) == [["7", "owl"], ["8", ""]]


def test_a_list_loses_its_mark_and_its_blank_lines(tmp_path):
    assert list(read_lines(str(put(tmp_path / "t.txt", "\ufeffowl \r\n\r\nhen")))) == ["owl", "hen"]


def test_two_labels_for_one_image_are_refused(tmp_path):
    with pytest.raises(EmbedstoreError, match="both 'x' and 'y'"):
        FileLabels(put(tmp_path / "t.csv", "path,label\na.jpg,x\n./a.jpg,y\n"))


def test_a_missing_column_is_asked_for_by_all_its_names(tmp_path):
    with pytest.raises(EmbedstoreError, match=r"a header with uri \(or path, file_name.*, id, file\) and label"):
        FileLabels(put(tmp_path / "t.csv", "photo,label\na.jpg,x\n"))
