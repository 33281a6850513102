"""What a nightly job needs in order to tell a replaced photo from the one that it has answered for."""

import hashlib
import os
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from support import World, put, work_of

import embedstore


def test_only_new_bytes_change_updated(photos, encode, store, tmp_path):
    put(photos / "birds/jay.jpg", 3)
    encode(photos)
    before = work_of(store, "updated")
    assert before == work_of(store, "added")

    put(photos / "birds/owl.jpg", 9)
    os.utime(photos / "birds/jay.jpg", (1, 1))
    (photos / "birds/hen.jpg").rename(photos / "birds/renamed.jpg")
    encode(photos, labels="folders")
    embedstore.label(store, put(tmp_path / "labels.csv", "path,label\nfoxes/fox.jpg,dog"))
    encode(photos.rename(tmp_path / "moved"), refresh=True)

    query = "SELECT path FROM embeddings WHERE updated > added"
    assert embedstore.sql(query, store=store)[0].to_pylist() == ["birds/owl.jpg"]
    after = work_of(store, "updated")
    assert (after["birds/renamed.jpg"], after["birds/jay.jpg"]) == (before["birds/hen.jpg"], before["birds/jay.jpg"])


def test_answers_carry_the_hash_of_the_bytes_and_exports_do_not(photos, encode, store, tmp_path):
    encode(photos)
    embedstore.build_prototypes(store=store, classes=["owl", "fox"], templates="bare", out=tmp_path / "index")
    for answer in (embedstore.classify, embedstore.tag):
        answer(store, index=tmp_path / "index", out=tmp_path / "answers.parquet")
        rows = pq.read_table(tmp_path / "answers.parquet").to_pylist()
        hashes = [hashlib.sha256(Path(row["uri"]).read_bytes()).hexdigest() for row in rows]
        assert [row["content_hash"] for row in rows] == hashes
        embedstore.export(tmp_path / "answers.parquet", out=tmp_path / "answers.csv")
        assert hashes[0] not in (tmp_path / "answers.csv").read_text()


def test_a_group_has_the_hash_of_the_image_that_it_names_even_if_another_was_fitted_on(tmp_path):
    world = World(tmp_path, [20, 20])
    embedstore.refine(world.store, index=world.index, labels=world.labels(np.r_[:4, 20:24]), out=tmp_path / "refined")
    embedstore.classify(world.store, index=tmp_path / "refined", out=tmp_path / "p.parquet", group_by="label")
    groups = pq.read_table(tmp_path / "p.parquet").to_pylist()
    assert [row["used_for_fit"] for row in groups] == [True, True]
    assert [int(row["content_hash"][:16], 16) for row in groups] == [int(row["path"][:6]) for row in groups]
