import pytest
from support import put

from embedstore import EmbedstoreError
from embedstore.prompts.classes import Class, gather_classes


@pytest.mark.parametrize(
    "text",
    [
        "id\tname\tnotes\r\n1\tdog\tpets\r\n2\tchurch\tbuildings\r\n",
        "Name;ID\ndog;1\nchurch;2\n",
        '\n"notes","id","name"\n"a, b",1,dog\n,2,church\n',
        "id | name\n1 | dog\n2 | church\n",
    ],
)
def test_a_text_file_with_a_header_is_a_table(text, tmp_path):
    classes = gather_classes(put(tmp_path / "classes.txt", text), None)
    assert classes == [Class("1", ("dog",)), Class("2", ("church",))]


@pytest.mark.parametrize("text", ["id name\n1 dog\n", "1\tdog\n", "Pets\nid,name\n1,dog\n", "class_id,label\n1,dog\n"])
def test_a_table_that_cannot_be_read_does_not_become_prompts(text, tmp_path):
    with pytest.raises(EmbedstoreError, match="header"):
        gather_classes(put(tmp_path / "classes.txt", text), None)


def test_names_that_resemble_headings_are_still_names(tmp_path):
    names = ["id", "name", "ID card, name tag", "tench, Tinca tinca"]
    classes = gather_classes(put(tmp_path / "classes.txt", "\n".join(names)), None)
    assert [class_.id for class_ in classes] == names
