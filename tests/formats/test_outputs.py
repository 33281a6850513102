"""No command destroys a file of the user's, and each can be run again."""

import os
import shutil
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import World, make_store, put

from embedstore import (
    EmbedstoreError,
    NoPromise,
    build_prototypes,
    calibrate,
    classify,
    export,
    refine,
    report,
    review,
    suggest,
    undo,
)
from embedstore.storage.disk import Disk


@pytest.fixture
def world(tmp_path):
    world = World(tmp_path, [60] * 3)
    classify(world.store, index=world.index, out=tmp_path / "p.parquet")
    return world


def writers(world, file):
    blind = make_store(world.root / "blind", world.vectors)
    common, run = {"index": world.index, "out": file}, world.root / "p.parquet"
    table = [lambda **o: classify(world.store, **common, **o)]
    records = [lambda **o: export(run, out=file, **o), lambda **o: suggest(blind, count=2, **common, **o)]
    return {".parquet": table, ".html": [lambda **o: report(run, out=file, **o)]}.get(file.suffix, table + records)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        *(("l.csv", "Path;Label\n000000.jpg;café".encode(codec)) for codec in ("utf-8", "cp1252", "utf-16")),
        ("l.csv", "path,tags\na.jpg,owl"),
        ("l.csv", "path,species\na.jpg,owl"),
        ("l.csv", "path,label,prediction,probability,uri\na.jpg,owl,hen,0.5,/a.jpg\n"),
        ("l.jsonl", '{"path": "a.jpg", "species": "owl"}'),
        ("index.html", "<title>Mine</title>"),
        ("labels.parquet", pa.table({"path": ["a.jpg"], "label": ["owl"]})),
    ],
)
def test_a_users_file_is_replaced_only_with_overwrite(name, content, world, tmp_path):
    for write in writers(world, file := tmp_path / name):
        pq.write_table(content, file) if isinstance(content, pa.Table) else put(file, content)
        before = file.read_bytes()
        with pytest.raises(EmbedstoreError, match="--overwrite"):
            write()
        assert file.read_bytes() == before
        write(overwrite=True)
        write()
        assert file.read_bytes() != before


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.parquet"])
def test_our_own_file_is_the_users_once_they_have_changed_it(name, world, tmp_path):
    (write := writers(world, file := tmp_path / name)[0])()
    if name == "a.parquet":
        pq.write_table(pq.read_table(file).append_column("note", [["fine"] * 180]), file)
    else:
        put(file, file.read_text().replace("c0", "c1", 1))
    shutil.rmtree(os.environ["EMBEDSTORE_CACHE"])
    with pytest.raises(EmbedstoreError, match="--overwrite"):
        write()


def test_a_corrected_copy_of_our_table_is_not_lost(world, tmp_path):
    export(tmp_path / "p.parquet", out=tmp_path / "a.csv")
    put(tmp_path / "fixed.csv", corrected := (tmp_path / "a.csv").read_text().replace("c0", "c1", 1))
    for _ in range(2):
        export(tmp_path / "p.parquet", out=tmp_path / "fixed.csv")
    assert [file.read_text() for file in tmp_path.glob("fixed.*.csv")] == [corrected]


def test_nothing_is_written_among_a_stores_own_files(world):
    with pytest.raises(EmbedstoreError, match="belongs to the store"):
        classify(world.store, index=world.index, out=world.store / "embeddings/new.parquet", overwrite=True)


def test_an_index_is_replaced_only_if_none_of_its_labels_is_lost(photos, encode, store, tmp_path):
    encode(photos)
    classes = {"store": store, "classes": ["a", "b"], "templates": "bare"}
    build_prototypes(**classes, out=(index := tmp_path / "index"))
    options = {"index": index, "out": tmp_path / "index-reviewed"}
    for _ in range(2):
        refine(store, **options, labels=put(tmp_path / "l.csv", "path,label\nbirds/hen.jpg,a\nfoxes/fox.jpg,b"))
    undo(store)  # so that the labels are only in the index
    before = (options["out"] / "classes.parquet").read_bytes()
    for write in (
        lambda: build_prototypes(**classes, out=options["out"]),
        lambda: refine(store, **options),
        lambda: review(store, index=index, ready=pytest.fail),
    ):
        with pytest.raises(EmbedstoreError, match="2 labels that would be lost"):
            write()
    assert (options["out"] / "classes.parquet").read_bytes() == before
    encode(photos, labels="folders")  # which are other labels
    with pytest.raises(EmbedstoreError, match="2 labels that would be lost"):
        refine(store, **options)
    encode(photos, labels=tmp_path / "l.csv")
    assert refine(store, **options).labelled == 0


def test_a_killed_writers_file_is_swept_and_a_live_ones_is_not(world, tmp_path):
    script = "import embedstore.storage.disk as d, os, sys\nwith d.Disk().writing(sys.argv[1]): os.kill(os.getpid(), 9)"
    subprocess.run([sys.executable, "-c", script, tmp_path / "dead.csv"])
    [dead] = tmp_path.glob(".*.tmp")
    with Disk().writing(str(tmp_path / "live.txt")) as live:
        export(tmp_path / "p.parquet", out=tmp_path / "a.csv")
        live.write(b"whole")
    assert (dead.exists(), (tmp_path / "live.txt").read_text()) == (False, "whole")


def test_a_file_that_goes_while_its_folder_is_listed_is_left_out(tmp_path, monkeypatch):
    monkeypatch.setattr("os.listdir", lambda _: ["gone", put(tmp_path / "here", "").name])
    assert [uri for uri, _, _ in Disk().files_in(str(tmp_path))] == [f"{tmp_path}/here"]


def test_what_calibrate_promises_does_not_depend_on_the_cache(tmp_path):
    stores = [
        make_store(tmp_path / name, (world := World(tmp_path / name, [100] * 3, amiss=0)).vectors) for name in "ab"
    ]
    picked = [int(path[:6]) for path in suggest(stores[0], index=world.index, count=90)["path"].to_pylist()]
    shutil.rmtree(os.environ["EMBEDSTORE_CACHE"])
    options = {"index": world.index, "labels": world.labels(picked), "out": tmp_path / "sure"}
    with pytest.raises(NoPromise, match="90 more were suggested"):
        calibrate(stores[0], **options)
    assert calibrate(stores[1], **options).rows == 90  # another store of the same images
