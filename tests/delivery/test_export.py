import csv
import json
import os

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import image_bytes, make_index, make_store, put, unit, write_tar

import embedstore
from embedstore import EmbedstoreError, build_prototypes, classify, export, label, refine, report


def files_in(folder):
    found = (file for file in folder.rglob("*.jpg"))
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in found}


@pytest.fixture
def run(store, tmp_path):
    make_store(store, unit([[1, 0], [1, 1], [0, 1]]))
    index = make_index(tmp_path / "index", np.eye(2, dtype=np.float32), ["=owl", "007"])
    classify(store, index=index, out=tmp_path / "p.parquet", min_probability=0.9)
    return tmp_path / "p.parquet"


def test_a_table_has_no_class_where_the_answer_is_not_accepted(run, tmp_path):
    assert export(run, out=tmp_path / "a.jsonl").not_sure == 1
    rows = [json.loads(line) for line in (tmp_path / "a.jsonl").read_text().splitlines()]
    assert [(row["path"], row["prediction"], row["name"]) for row in rows] == [
        ("000000.jpg", "=owl", "=owl"),
        ("000001.jpg", None, None),
        ("000002.jpg", "007", "007"),
    ]
    export(run, out=tmp_path / "a.CSV")
    with open(tmp_path / "a.CSV") as file:
        assert [row["name"] for row in csv.DictReader(file)] == ["'=owl", "", "007"]


def test_classify_writes_what_the_suffix_says_or_refuses(run, store, tmp_path):
    classify(store, index=tmp_path / "index", out=tmp_path / "direct.csv", min_probability=0.9)
    export(run, out=tmp_path / "exported.csv")
    assert (tmp_path / "direct.csv").read_text() == (tmp_path / "exported.csv").read_text()
    with pytest.raises(EmbedstoreError, match=r"\.parquet, \.csv or \.jsonl"):
        classify(store, index=tmp_path / "index", out=tmp_path / "a.xlsx")


def test_classify_where_answers_for_some_rows_and_names_their_source(run, store, tmp_path):
    classify(store, index=tmp_path / "index", out=run, where="path > '000001.jpg'")
    assert pq.read_table(run, columns=["path", "source"]).to_pylist() == [{"path": "000002.jpg", "source": "/images"}]


def test_the_users_label_is_delivered_and_the_prediction_stays_the_models(run, store, tmp_path):
    label(store, put(tmp_path / "l.csv", "path,label\n000000.jpg,007\n"))
    classify(store, index=tmp_path / "index", out=run)
    assert pq.read_table(run)["prediction"][0].as_py() == "=owl"
    for user_labels, expected in ((True, ("007", "user")), (False, ("=owl", "model"))):
        export(run, out=tmp_path / "a.jsonl", user_labels=user_labels)
        row = json.loads((tmp_path / "a.jsonl").read_text().splitlines()[0])
        assert (row["prediction"], row["answered_by"]) == expected


def test_a_report_without_labels_counts_rejected_answers_apart(run, tmp_path):
    report(run, out=tmp_path / "r.html")
    page = (tmp_path / "r.html").read_text()
    assert "1 answers are not accepted" in page
    assert 'data-sort="2"' not in page


@pytest.mark.parametrize("link", [False, True])
def test_folders_lose_nothing_stay_inside_and_can_be_made_again(link, encode, store, tmp_path):
    for n, name in enumerate(["a/1.jpg", "b/1.jpg"]):
        put(tmp_path / "in" / name, n)
    encode(tmp_path / "in", write_tar(tmp_path / "a.tar", {"1.jpg": image_bytes(2)}))
    build_prototypes(store=store, classes=["../x"], templates="bare", out=tmp_path / "index")
    classify(store, index=tmp_path / "index", out=tmp_path / "p.parquet")
    out, sources = tmp_path / "out/sorted", files_in(tmp_path / "in")
    export(tmp_path / "p.parquet", folders=out, link=link)
    first = files_in(out)
    assert sorted(first.values()) == sorted(map(image_bytes, range(3)))
    assert len(files_in(tmp_path / "out")) == 3
    export(tmp_path / "p.parquet", folders=out, link=link)
    assert files_in(out) == first

    (mine := out / min(first)).unlink()
    put(mine, b"the user's own")
    export(tmp_path / "p.parquet", folders=out, link=link)
    assert sorted(files_in(out).values()) == sorted([*first.values(), b"the user's own"])
    assert files_in(tmp_path / "in") == sources


@pytest.fixture
def sort_as(store, tmp_path):
    """Exports the whole store as one class, and gives the files in sorted/."""

    def sort(name):
        build_prototypes(store=store, classes=[name], templates="bare", out=tmp_path / "index")
        classify(store, index=tmp_path / "index", out=tmp_path / "p.parquet")
        export(tmp_path / "p.parquet", folders=tmp_path / "sorted")
        return files_in(tmp_path / "sorted")

    return sort


def test_an_image_moves_to_the_folder_of_its_new_answer(photos, encode, sort_as, tmp_path):
    encode(photos)
    sort_as("owl")
    assert sorted(sort_as("hen")) == ["hen/fox.jpg", "hen/hen.jpg", "hen/owl.jpg"]
    assert not (tmp_path / "sorted/owl").exists()


def test_the_last_copy_of_an_image_stays(encode, sort_as, tmp_path):
    encode(write_tar(tmp_path / "a.tar", {"1.jpg": image_bytes(1), "2.jpg": image_bytes(2)}))
    sort_as("owl")
    write_tar(tmp_path / "a.tar", {"1.jpg": image_bytes(1)})
    assert sort_as("hen") == {"hen/1.jpg": image_bytes(1), "owl/2.jpg": image_bytes(2)}


def test_images_are_found_again_in_the_columns_that_were_named(encode, sort_as, tmp_path):
    columns = {"name": ["2.jpg", "1.jpg"], "a/b": [image_bytes(2), image_bytes(1)], "jpg": [image_bytes(0)] * 2}
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    encode(tmp_path / "a.parquet", path_column="name", image_column="a/b")
    assert sort_as("owl") == {"owl/1.jpg": image_bytes(1), "owl/2.jpg": image_bytes(2)}


def test_folders_may_lie_beside_a_manifest_or_a_named_file(photos, encode, sort_as, tmp_path):
    encode(put(tmp_path / "list.txt", "photos/birds/hen.jpg"), put(tmp_path / "elk.jpg", 10))
    assert sorted(sort_as("owl")) == ["owl/elk.jpg", "owl/hen.jpg"]


def test_labels_that_would_surprise_are_reported(run, store, tmp_path, caplog):
    label(store, put(tmp_path / "l.csv", "path,label\n000000.jpg,=ELK"))
    classify(store, index=tmp_path / "index", out=run)
    export(run, out=tmp_path / "a.csv")
    assert "the model answers for those images: '=ELK'" in caplog.text
    newer = put(tmp_path / "l.csv", "path,label\n000000.jpg,007\n000002.jpg,007")
    refine(store, index=tmp_path / "index", labels=newer, out=tmp_path / "refined")
    assert "1 of these images keep another label" in caplog.text


def test_folders_are_named_after_classes_and_files_keep_their_format_and_dates(site, encode, store, tmp_path):
    site.files = {"photo": image_bytes(2, format="PNG")}
    site.meddle = lambda answer: "sig=x" not in answer.path and answer.reply(403)
    os.utime(put(tmp_path / "in/1/a.jpg", 0), (1000, 1000))
    put(tmp_path / "in/2/A.JPG", 1)
    encode(tmp_path / "in", put(tmp_path / "urls.txt", f"{site.url}/photo?sv=1&sig=x"))
    classes = put(tmp_path / "classes.csv", "id,name\n/m/01,AC/DC|band")
    embedstore.build_prototypes(store=store, classes=classes, templates="bare", out=tmp_path / "named")
    classify(store, index=tmp_path / "named", out=tmp_path / "p.parquet")
    export(tmp_path / "p.parquet", folders=tmp_path / "sorted", out=tmp_path / "a.csv")
    files = {file.name.lower(): file for file in (tmp_path / "sorted/AC_DC").iterdir()}
    assert (len(files), "photo.png" in files, files["a.jpg"].stat().st_mtime) == (3, True, 1000)
    assert (tmp_path / "a.csv").read_text().count("AC/DC") == 3
