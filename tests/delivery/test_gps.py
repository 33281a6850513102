"""GPS positions stay out of files of answers unless --column names them."""

import csv
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner
from PIL import ExifTags, Image
from support import make_index, make_store, picture

from embedstore import EmbedstoreError, Searcher, classify, evaluate, export, tag
from embedstore.cli import answer as commands
from embedstore.formats.footer import Space
from embedstore.formats.index import read_index, write_index
from embedstore.formats.store.rows import to_table
from embedstore.formats.store.writer import Writer, lock_store

AXES = np.eye(8, dtype=np.float32)
GPS = {"latitude", "longitude"}


def record(store, **columns):
    """Makes a store of two images, with columns that encode-images would have recorded."""
    with lock_store(str(store)) as lock, Writer(str(store), Space("test", "none", None, 8), lock) as writer:
        records = [
            {"uri": f"/images/{n}.jpg", "source": "/images", "path": f"{n}.jpg", "label": "c0", "embedding": AXES[n]}
            | {"size": 1, "version": "1", "content_hash": f"{n:064x}", "width": 1, "height": 1, "encoder": "test"}
            | columns
            for n in range(2)
        ]
        writer.append(to_table(records, writer.schema))


@pytest.fixture
def index(tmp_path):
    index = make_index(tmp_path / "index", AXES[:2])
    write_index(replace(read_index(index), vocabulary=AXES[3:]), index)
    return index


@pytest.fixture(params=["predictions", "tags", "questions", "groups"])
def answer(request, store, index, tmp_path):
    """Writes one kind of file of answers."""
    if request.param == "tags":
        return partial(tag, store, index=index)
    if request.param == "questions":
        return partial(classify, store, index=[index, make_index(tmp_path / "colour", AXES[:2], question="colour")])
    return partial(classify, store, index=index, group_by="source" if request.param == "groups" else None)


def first_row(file):
    return next(csv.DictReader(file.read_text().splitlines()))


def test_a_position_is_written_only_if_it_is_named(answer, store, tmp_path):
    record(store, latitude=-33.5, longitude=151.25, camera="D70")
    out, table = tmp_path / "p.parquet", tmp_path / "a.csv"
    answer(out=out)
    assert not GPS & set(pq.read_schema(out).names)
    assert pq.read_table(out)["camera"][0].as_py() == "D70"
    with pytest.raises(EmbedstoreError, match="classify or tag again with --column latitude"):
        export(out, out=table, column=["Latitude"])
    assert not table.exists()

    answer(out=out, column=["Latitude"])
    assert GPS & set(pq.read_schema(out).names) == {"latitude"}
    export(out, out=table)
    assert not GPS & set(first_row(table))
    export(out, out=table, column=["latitude"])
    assert first_row(table)["latitude"] == "-33.5"

    answer(out=table, column=["longitude", "camera"])
    row = first_row(table)
    assert (row.get("latitude"), row["longitude"], row["camera"]) == (None, "151.25", "D70")


def test_a_named_position_is_empty_if_no_image_has_one(answer, store, tmp_path):
    make_store(store, AXES[:2])
    answer(out=tmp_path / "p.parquet", column=["latitude"])
    export(tmp_path / "p.parquet", out=tmp_path / "a.csv", column=["latitude"])
    assert first_row(tmp_path / "a.csv")["latitude"] == ""


def test_a_column_that_cannot_be_had_is_refused(store, index, tmp_path):
    record(store, latitude=-33.5, longitude=151.25)
    out = tmp_path / "p.parquet"
    with pytest.raises(EmbedstoreError, match="column is 'altitude'"):
        classify(store, index=index, out=out, column=["altitude"])
    classify(store, index=index, out=out)
    with pytest.raises(EmbedstoreError, match="--column longitude"):
        evaluate(out, by="longitude")


@pytest.mark.parametrize("command", [commands.classify, commands.tag])
def test_the_command_line_takes_a_column(command, store, index, tmp_path):
    record(store, latitude=-33.5, longitude=151.25)
    out = tmp_path / "p.parquet"
    CliRunner().invoke(command, [str(store), f"--index={index}", f"--out={out}", "--column=longitude"])
    assert pq.read_table(out)["longitude"].to_pylist() == [151.25, 151.25]


def test_the_matches_of_a_search_are_saved_without_positions(photos, encode, store, tmp_path):
    exif = Image.Exif()
    exif.get_ifd(ExifTags.IFD.GPSInfo).update({1: "S", 2: (33, 30, 0), 3: "E", 4: (151, 15, 0)})
    picture(9).save(photos / "a.jpg", exif=exif)
    encode(photos)
    Searcher(store).all_matches("a hen", 1e-12, "latitude < 0", out=tmp_path / "t.parquet")
    matches = pq.read_table(tmp_path / "t.parquet")
    assert matches["path"].to_pylist() == ["a.jpg"]
    assert not GPS & set(matches.column_names)
