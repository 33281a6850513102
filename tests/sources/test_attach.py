"""Users' own columns."""

import datetime
import json
import os
import re

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import ExifTags, Image
from support import ROOT, image_bytes, picture, put, write_tar
from test_histories import Crash, crashing_at

import embedstore
from embedstore import EmbedstoreError, attach, sql

CATALOGUE = "path,sku,price,Name\nbirds/hen.jpg,007,12.5,Hen\nbirds/owl.jpg,007,30,=Owl\nghost.jpg,9,1,x\n"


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
        *(([odd, "7", "8"], None, True) for odd in ("007", "1" * 20, "1.250", "1,250", "1.234,50", "12E3", "$5")),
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
    encode(put(manifest, "path,price\nbirds/owl.jpg,20\n"))
    assert values(store, "price")[:2] == [7, 20]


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
    embedstore.classify(store, index=tmp_path / "index", out=tmp_path / "p.parquet")
    for column in ([], ["latitude"]):
        embedstore.export(tmp_path / "p.parquet", out=tmp_path / "a.csv", column=column)
        assert ("-33.5" in (text := (tmp_path / "a.csv").read_text()), "NIKON" in text) == (bool(column), False)
