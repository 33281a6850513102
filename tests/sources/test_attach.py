"""Users' own columns."""

import datetime
import json
import os
import re
from decimal import Decimal

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import ExifTags, Image
from support import ROOT, image_bytes, picture, put, write_tar
from test_histories import Crash, crashing_at

import embedstore
from embedstore import EmbedstoreError, attach, sql

CATALOGUE = "file,sku,price,Name\nbirds/hen.jpg,007,12.5,Hen\nbirds/owl.jpg,007,30,=Owl\nghost.jpg,9,1,x\n"


def values(store, column):
    return sql(f'SELECT "{column}" FROM embeddings ORDER BY path', store=store)[0].to_pylist()


def by_the_manuals_query(store, column):
    query = re.search(r"```sql\n(.*?)```", (ROOT / "docs/formats.md").read_text(), re.S)[1].replace(
        "store/", f"{store}/"
    )
    return [row[0] for row in duckdb.sql(query).order("path").select(column).fetchall()]


def test_attached_columns_reach_every_command_and_no_vector_is_written(photos, encode, store, tmp_path, caplog):
    encode(photos)
    before = (store / "embeddings/part-000000.parquet").stat()
    summary = attach(store, put(tmp_path / "c.csv", CATALOGUE))
    assert (summary.images, summary.columns) == (2, ["sku", "price", "Name_user"])
    assert "'ghost.jpg'" in caplog.text and "yours is called 'Name_user'" in caplog.text
    assert (store / "embeddings/part-000000.parquet").stat().st_ino == before.st_ino
    assert by_the_manuals_query(store, "sku") == values(store, "sku") == ["007", "007", None]

    embedstore.build_prototypes(store=store, classes=["a"], templates="bare", out=tmp_path / "index")
    embedstore.classify(store, index=tmp_path / "index", out=tmp_path / "p.parquet", where="price > 20")
    embedstore.export(tmp_path / "p.parquet", out=tmp_path / "a.csv")
    header, row = (tmp_path / "a.csv").read_text().splitlines()
    assert (header.split(",")[6:], row.split(",")[6:]) == (summary.columns, ["007", "30.0", "'=Owl"])
    searcher = embedstore.Searcher(store)
    assert searcher.search([[1.0] * 32], where="price < 20")["Name_user"].to_pylist() == ["Hen"]

    attach(store, put(tmp_path / "c.csv", "file_name,PRICE,sku\nbirds/owl.jpg,3,12\n"), drop="name_user")
    assert searcher.search([[1.0] * 32], where="price < 20").sort_by("path")["sku"].to_pylist() == ["007", "12"]
    assert embedstore.info(store).columns == {"sku": "string", "price": "double"}


@pytest.mark.parametrize(
    ("cells", "expected", "warns"),
    [
        (["1", "-20", ""], [1, -20, None], False),
        (["1.5", "N/A", "2"], [1.5, None, 2.0], False),
        (["12,50", "3", "0,125"], [12.5, 3.0, 0.125], False),
        (["TRUE", "false", ""], [True, False, None], False),
        (["2025-04-03", "", ""], [datetime.date(2025, 4, 3), None, None], False),
        (
            ["2025-04-03T10:00:00+02:00", "", ""],
            [datetime.datetime(2025, 4, 3, 8, tzinfo=datetime.UTC), None, None],
            False,
        ),
        *(([odd, "7", "8"], None, True) for odd in ("1.250", "1,250", "1.234,50", "12E3", "$5", "unknown")),
        *(([code, "7", "8"], None, False) for code in ("007", "1" * 20)),
        (["00012", "00013", "A-14"], None, False),
        (["1" * 20, "2" * 20, "3" * 20], None, False),
        (["978-3-16-148410-0", "555-1234", "1.2.3"], None, False),
        (["12,50", "11.90", "9,99"], None, True),
        (["$11.90", "$1,200.00", "$3"], None, True),
        (["100.10", "100.1", "7"], None, True),
        (["1.23457E+17", "1" * 20, "2" * 20], None, True),
        (["03/04/2025", "13/04/2025", "01/01/2025"], None, True),
        (["2025-02-31"] * 3, None, True),
        (["NA", "DE", "FR"], None, False),
    ],
)
def test_a_column_is_typed_rightly_or_stays_text(cells, expected, warns, photos, encode, store, tmp_path, caplog):
    encode(photos)
    rows = "".join(f"{name};{cell}\r\n" for name, cell in zip(["hen", "owl", "fox"], cells, strict=True))
    attach(store, put(tmp_path / "c.csv", f"\ufeffMy list\r\nid;x\r\n{rows}"))
    assert (values(store, "x"), "stays text" in caplog.text) == (expected or cells, warns)


def test_a_table_that_contradicts_itself_changes_nothing(photos, encode, store, tmp_path):
    encode(photos)
    with pytest.raises(EmbedstoreError, match="two values of 'price'"):
        attach(store, put(tmp_path / "c.csv", f"{CATALOGUE}birds/hen.jpg,007,13,Hen"))
    with pytest.raises(EmbedstoreError, match="not one of your columns"):
        attach(store, drop=["label"])
    assert embedstore.info(store).columns == {}


@pytest.mark.parametrize("crash_at", range(4))
def test_columns_follow_a_moved_and_a_changed_image_through_a_crash(crash_at, photos, encode, store, tmp_path):
    encode(photos)
    attach(store, put(tmp_path / "c.csv", CATALOGUE))
    added = values(store, "added")
    (photos / "birds/hen.jpg").rename(photos / "birds/hen-2.jpg")
    os.utime(put(photos / "birds/owl.jpg", 9), (1, 1))
    try:
        with crashing_at(crash_at):
            encode(photos)
    except Crash:
        assert by_the_manuals_query(store, "price") == [12.5, 30, None]
    encode(photos)
    encode(photos.rename(tmp_path / "moved"))
    assert (by_the_manuals_query(store, "price"), values(store, "added")) == ([12.5, 30, None], added)


def test_sources_bring_their_columns_and_undo_no_attach(small_parts, photos, encode, store, tmp_path):
    manifest = put(photos / "list.csv", "path,label,price\nbirds/hen.jpg,a,1\nbirds/owl.jpg,a,2\n")
    note = json.dumps({"price": 2.5, "width": 9, "tags_": ["x"]}).encode()
    shard = write_tar(
        tmp_path / "a.tar", {"c.json": note, "c.jpg": image_bytes(5), "c.txt": b"A caption", "d.jpg": image_bytes(6)}
    )
    pq.write_table(
        pa.table({"jpg": [image_bytes(7)], "key": ["e"], "price": [4], "mask": [b"x"]}), tmp_path / "a.parquet"
    )
    encode(manifest, shard, tmp_path / "a.parquet")
    assert embedstore.info(store).columns.keys() == {"price", "width_user", "tags_", "txt", "key"}
    assert (values(store, "price"), values(store, "txt")[2:4]) == ([1, 2, 2.5, None, 4], ["A caption", None])
    attach(store, put(tmp_path / "c.csv", "path,price\nbirds/hen.jpg,7"))
    encode(manifest)
    assert values(store, "price")[:2] == [7, 2]
    attach(store, put(tmp_path / "c.csv", "path,price\nc.jpg,9"), drop="txt")
    os.utime(shard, (1, 1))
    encode(put(manifest, "path,price,txt,sku\nbirds/hen.jpg,,a,x\nbirds/owl.jpg,20,b,y\n"), shard)
    assert values(store, "price")[:3] == [7, 20, 9] and "txt" not in embedstore.info(store).columns
    encode(put(manifest, "path,sku\nbirds/owl.jpg,new\n"))
    assert values(store, "sku")[:2] == ["x", "new"]


def test_a_manifests_columns_are_for_its_own_images(encode, store, tmp_path, caplog):
    for n, split in enumerate(["train", "valid", "twice"]):
        put(tmp_path / split / "1.jpg", n)
        encode(put(tmp_path / split / "l.csv", f"path,sku{',sku' * (n == 2)}\n1.jpg,{split}"))
    assert sql("SELECT sku FROM embeddings ORDER BY uri", store=store)[0].to_pylist() == ["train", None, "valid"]
    assert "two columns called 'sku'" in caplog.text


def test_a_mended_image_gets_its_columns_whatever_fails_in_another_source(encode, store, photos, tmp_path):
    put(tmp_path / "a.jpg", 7)
    put(tmp_path / "b.jpg", b"broken")
    manifest = put(tmp_path / "list.csv", "path,sku\na.jpg,A\nb.jpg,B\n")
    encode(manifest, photos)
    put(tmp_path / "b.jpg", 8)
    put(photos / "bad.jpg", b"broken")
    encode(manifest, photos)
    assert sql("SELECT sku FROM embeddings WHERE path = 'b.jpg'", store=store)[0].to_pylist() == ["B"]


def test_odd_values_are_kept_and_no_credential_is(encode, store, tmp_path):
    link, day = "https://example.org/a.jpg", datetime.date(2025, 4, 3)
    odd = {"at": pa.array([1001], pa.timestamp("ns")), "id": [Decimal("1" * 20)], "url": [f"{link}?X-Amz-Signature=S"]}
    pq.write_table(pa.table({"jpg": [image_bytes(7)], "key": ["a"], **odd}), tmp_path / "a.parquet")
    note = json.dumps({"caption": "cut \ud83d", "day": str(day)}).encode()
    encode(tmp_path / "a.parquet", write_tar(tmp_path / "a.tar", {"b.json": note, "b.jpg": image_bytes(5)}))
    expected = [datetime.datetime(1970, 1, 1, microsecond=1), "1" * 20, link]
    assert [values(store, name)[0] for name in odd] == expected
    assert [values(store, name)[1] for name in ("caption", "day")] == ["cut ?", day]
    pq.write_table(pa.table({"path": ["b.jpg"], **odd}), tmp_path / "b.parquet")
    attach(store, tmp_path / "b.parquet")
    attach(store, put(tmp_path / "b.jsonl", json.dumps({"path": "a", "caption": "\ud83d", "name": 1, "name_user": 2})))
    assert [values(store, name)[1] for name in odd] == expected
    assert [values(store, name)[0] for name in ("caption", "name_user_2", "name_user")] == ["?", 1, 2]


def test_a_column_gets_its_type_once_its_values_are_mended(photos, encode, store, tmp_path, caplog):
    encode(photos)
    for price in ('"12,50"', "12.50"):
        attach(store, put(tmp_path / "c.csv", f"path,price\nbirds/hen.jpg,{price}"))
    assert values(store, "price") == [12.5, None, None]
    attach(store, put(tmp_path / "c.csv", "path,price\nbirds/owl.jpg,tbd"))
    assert values(store, "price") == ["12.5", "tbd", None] and "'price' becomes text" in caplog.text
    for rows in ("", "ghost.jpg,1"):
        with pytest.raises(EmbedstoreError, match="names no image"):
            attach(store, put(tmp_path / "c.csv", f"path,x\n{rows}"), drop="price")
    assert embedstore.info(store).columns == {"price": "string"}


@pytest.mark.parametrize("job", [embedstore.classify, embedstore.tag])
def test_no_name_of_a_column_gets_in_the_way_of_our_sql(job, photos, encode, store, tmp_path):
    encode(photos, labels="folders")
    code = "".join(file.read_text() for file in (ROOT / "embedstore/analysis").glob("*.py"))
    sql_lines = [line for line in code.splitlines() if re.search(r"\b(SELECT|FROM|AS|BY|JOIN|WHERE|USING)\b", line)]
    words = sorted(
        {*re.findall(r"\b[a-z][a-z_0-9]*", " ".join(sql_lines)), "run0", "leaf0", "prediction0"} - {"path", "uri"}
    )
    attach(store, put(tmp_path / "c.csv", f"path,{','.join(words)}\nbirds/hen.jpg{',x' * len(words)}"))
    embedstore.build_prototypes(store=store, templates="bare", out=tmp_path / "index")
    job(store, index=tmp_path / "index", out=(out := tmp_path / "p.parquet"))
    assert embedstore.evaluate([out, out], by="status").overall["count"].to_pylist() == [3, 3]
    embedstore.report(out, out=tmp_path / "r.html", labels=put(tmp_path / "l.csv", "path,label\nbirds/hen.jpg,birds"))
    assert sum(sql("FROM class_accuracy", predictions=out)["count"].to_pylist()) == 3


def test_exif_is_recorded_and_exported_only_when_asked_for(photos, encode, store, tmp_path):
    exif = Image.Exif()
    exif.update({ExifTags.Base.Make: "NIKON CORPORATION", ExifTags.Base.Model: "NIKON D70\0"})
    exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeOriginal] = "2024:05:06 07:08:09"
    exif.get_ifd(ExifTags.IFD.GPSInfo).update({1: "S", 2: (33, 30, 0), 3: "E", 4: (151, 15, 0)})
    encode(photos)
    picture(9).save(photos / "a.jpg", exif=exif)
    encode(photos)
    newest = "SELECT path, taken, camera, latitude, longitude FROM embeddings QUALIFY added = max(added) OVER ()"
    [row] = sql(newest, store=store).to_pylist()
    assert list(row.values()) == ["a.jpg", datetime.datetime(2024, 5, 6, 7, 8, 9), "NIKON D70", -33.5, 151.25]
    embedstore.build_prototypes(store=store, classes=["a"], templates="bare", out=tmp_path / "index")
    embedstore.classify(store, index=tmp_path / "index", out=tmp_path / "p.parquet", column=["latitude"])
    for column in ([], ["latitude"]):
        embedstore.export(tmp_path / "p.parquet", out=tmp_path / "a.csv", column=column)
        assert ("-33.5" in (text := (tmp_path / "a.csv").read_text()), "NIKON" in text) == (bool(column), False)
