"""True tags as flags, between spaces, and in Pascal VOC."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import put

from embedstore import EmbedstoreError
from embedstore.sources.truth import TrueTags

CLASSES = {"0": "dog", "1": "church", "2": "fire truck"}
IMAGES = pa.table({"uri": ["/x/a.jpg", "/x/b.jpg", "/x/c.jpg"], "path": ["a.jpg", "b.jpg", "c.jpg"]})
EXPECTED = {"tags": [["0"], ["1", "2"], None], "verified": [None] * 3}


def verdicts(file, classes=CLASSES):
    truth = TrueTags(file, classes)
    return truth.verdicts(truth.entries(IMAGES)).to_pydict()


@pytest.mark.parametrize(
    "text",
    [
        "image\tlabels\na.jpg\t1,0,0\nb.jpg\t0,1,1\nc.jpg\t",
        "image,label\na.jpg,[1. 0. 0.]\nb.jpg,[0. 1. 1.]",
        'image,tags\na.jpg,"[True, False, False]"\nb.jpg,"[False, True, True]"',
        "image,tags\na.jpg,0\nb.jpg,1 2",
        "filename, Dog, church, fire_truck, note\na.jpg, 1, 0, 0, hm\nb.jpg, 0, 1, 1,",
        "id,dog,church,fire truck\na,x,,\nb,,x,x",
        "id,dog,church,fire truck\na,1,-1,-1\nb,-1,1,1",
        "image,label,present\na,dog,yes\na,1,no\na,2,no\nb,dog,no\nb,1,yes\nb,2,yes",
        "image,labels\na.jpg,dog grass\nb.jpg,church road fire truck",
    ],
)
def test_every_layout_gives_the_same_tags(text, tmp_path):
    assert verdicts(put(tmp_path / "t.csv", text)) == EXPECTED


def test_class_columns_in_parquet(tmp_path):
    table = pa.table({"path": ["a.jpg", "b.jpg"], "dog": [True, False], "church": [0, 1], "2": [0.0, 1.0]})
    pq.write_table(table, tmp_path / "t.parquet")
    assert verdicts(tmp_path / "t.parquet") == EXPECTED


@pytest.mark.parametrize(
    ("rows", "tags"), [("a,1|0\nb,0|0", [["0"], [], None]), ("a,0|1\nb,0|1\nc,1", [["0", "1"], ["0", "1"], ["1"]])]
)
def test_two_classes_may_be_vectors_or_ids(rows, tags, tmp_path):
    assert verdicts(put(tmp_path / "t.csv", f"image,tags\n{rows}"), {"1": "church", "0": "dog"})["tags"] == tags


@pytest.mark.parametrize("other", ["church", "church|dog grass"])
def test_a_hot_dog_is_no_dog(other, tmp_path):
    assert verdicts(put(tmp_path / "t.csv", f"image,tags\na,hot dog\nb,{other}"))["tags"] == [[], ["1"], None]


@pytest.mark.parametrize("text", ["image,dog,church\na,1,0\nb,,1", "image,label,present\na,dog,1\na,1,0\nb,1,1"])
def test_what_a_table_of_flags_leaves_out_is_unknown(text, tmp_path):
    file = put(tmp_path / "t.csv", text)
    assert verdicts(file) == {"tags": [["0"], ["1"], None], "verified": [["0", "1"], ["1"], None]}
    group = TrueTags(file, CLASSES).verdicts(pa.array([[0, 1]]))
    assert group.to_pylist() == [{"tags": ["0", "1"], "verified": ["0", "1"]}]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("image,tags\na,1 0 0 0\nb,0 1 0 0", "each of the 3 classes"),
        ("image,tags\na,1 0 0\nb,0 1 0\nc,0 1", "'0 1' does not have"),
        ("image,dog\na,0.7", "'0.7' where 1 or 0"),
        ("image,dog\na,0\nb,-1\nc,1", "both 0 and -1"),
        ("image,elk\na,1", "where a header"),
    ],
)
def test_ambiguous_flags_are_refused(text, message, tmp_path):
    with pytest.raises(EmbedstoreError, match=message):
        TrueTags(put(tmp_path / "t.csv", text), CLASSES)


@pytest.mark.parametrize("named", ["", "Annotations", "ImageSets/Main/val.txt"])
def test_pascal_voc(named, tmp_path):
    dog = "<object><name>dog</name><part><name>church</name></part></object>"
    both = "<object><name>church</name></object><object><name>fire truck</name></object>"
    put(tmp_path / "Annotations/a.xml", f"<annotation><filename>a.jpg</filename>{dog}</annotation>")
    put(tmp_path / "Annotations/b.xml", f"<annotation><filename>c.jpg</filename>{both}</annotation>")
    put(tmp_path / "JPEGImages/b.jpg", 0)  # it was renamed after it was annotated
    put(tmp_path / "ImageSets/Main/val.txt", "a\nb\n")
    assert verdicts(tmp_path / named) == EXPECTED
    put(tmp_path / "Annotations/b.xml", "<annotation>")
    with pytest.raises(EmbedstoreError, match=r"b\.xml as Pascal VOC"):
        verdicts(tmp_path / named)
