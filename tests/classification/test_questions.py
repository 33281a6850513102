"""Several questions for one image, and labels that stay with their own question."""

import csv
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest
from support import World, make_index, make_store, put, unit, work_of

import embedstore
from embedstore import EmbedstoreError, attach, calibrate, classify, evaluate, export, label, refine, suggest
from embedstore.cli import run
from embedstore.storage.disk import Disk


@pytest.fixture
def shop(store, tmp_path, monkeypatch):
    """Four images: a red shoe, a blue shoe, a red hat and a blue hat."""
    monkeypatch.chdir(tmp_path)
    shoe, hat, red, blue = axes = np.eye(4, 32, dtype=np.float32)
    make_store(store, unit([shoe + red, shoe + blue, hat + red, hat + blue]))
    make_index(tmp_path / "category", axes[:2], ["shoe", "hat"], question="category")
    make_index(tmp_path / "colour", axes[2:], ["red", "blue"], question="colour")
    make_index(tmp_path / "plain", axes[2:], ["red", "blue"])
    return store


def read_csv(file):
    with open(file) as stream:
        rows = list(csv.DictReader(stream))
    return {name: [row[name] for row in rows] for name in rows[0]}


def test_a_label_that_is_no_class_is_never_delivered(shop, tmp_path, caplog):
    label(shop, put(tmp_path / "l.csv", "path,label\n000000.jpg,tench\n000001.jpg,RED"))
    classify(shop, index="plain", out="direct.csv")
    classify(shop, index="plain", out="p.parquet")
    export("p.parquet", out="exported.csv")
    for file in ("direct.csv", "exported.csv"):
        assert read_csv(file)["prediction"] == ["red", "red", "red", "blue"]
        assert read_csv(file)["answered_by"] == ["model", "user", "model", "model"]
    assert "'tench'" in caplog.text


def test_each_question_has_its_own_labels(shop, tmp_path):
    label(shop, put(tmp_path / "l.csv", "path,label\n000000.jpg,blue"))
    label(shop, put(tmp_path / "c.csv", "path,label,Colour\n000001.jpg,x,red"), question="colour")
    attach(shop, put(tmp_path / "a.csv", "path,COLOUR\n000002.jpg,red"))
    assert list(work_of(shop, "label", "colour").values()) == [
        ("blue", None),
        (None, "red"),
        (None, "red"),
        (None, None),
    ]
    classify(shop, index="colour", out="p.parquet")
    assert evaluate("p.parquet").overall.select(["count", "top1"]).to_pylist() == [{"count": 2, "top1": 0.5}]
    export("p.parquet", out="p.csv")
    assert read_csv("p.csv")["prediction"] == ["red", "red", "red", "blue"]


def test_several_indexes_give_one_wide_table(shop, tmp_path):
    attach(shop, put(tmp_path / "a.csv", "path,colour,sku\n000000.jpg,,s\n000001.jpg,red,s\n000002.jpg,green,h"))
    assert run(["classify", str(shop), "--index", "category", "--index", "colour", "--out", "wide.parquet"]) == 0
    wide = pq.read_table("wide.parquet").to_pydict()
    assert (wide["category"], wide["colour"]) == (["shoe", "shoe", "hat", "hat"], ["red", "blue", "red", "blue"])
    classify(shop, index="colour", out="one.parquet")
    assert wide["colour_probability"] == pq.read_table("one.parquet")["probability"].to_pylist()

    classify(shop, index=["category", "colour"], out="wide.csv")
    assert export("wide.parquet", out="exported.csv").by_user == 1
    table = read_csv("wide.csv")
    assert table == read_csv("exported.csv")
    assert list(table) == ["path", "category", "category_probability", "colour", "colour_probability", "uri", "sku"]
    assert (table["colour"], table["colour_probability"][:2]) == (["red", "red", "red", "blue"], ["1.0", ""])

    classify(shop, index=["category", "colour"], out="groups.csv", group_by="sku")
    groups = read_csv("groups.csv")
    assert (groups["category"], groups["colour"]) == (["shoe", "hat", "hat"], ["red", "red", "blue"])
    with pytest.raises(EmbedstoreError, match="several questions"):
        evaluate("wide.parquet")
    with pytest.raises(EmbedstoreError, match="Two of the indexes answer the question 'colour'"):
        classify(shop, index=["colour", "colour"], out="twice.csv")


def test_predict_and_a_classifier_take_several_indexes(photos, tiny_model, tmp_path):
    indexes, hen = [tmp_path / "kind", tmp_path / "colour"], photos / "birds/hen.jpg"
    for index, classes in zip(indexes, (["hen", "owl"], ["red", "blue"]), strict=True):
        embedstore.build_prototypes(classes=classes, question=index.name, templates="bare", model=tiny_model, out=index)
    together = embedstore.predict(hen, index=indexes, model=tiny_model)
    in_memory = embedstore.Classifier(indexes).predict([hen, b"broken"])
    for index in indexes:
        alone = embedstore.predict(hen, index=index, model=tiny_model)["prediction"][0]
        assert together[index.name][0] == in_memory[index.name][0] == alone
    assert in_memory["colour_accepted"].to_pylist() == [True, False]


def test_suggested_images_are_labelled_for_their_own_question(shop, tmp_path):
    suggest(shop, index="colour", count=1, out="next.csv")
    label(shop, put(tmp_path / "done.csv", (tmp_path / "next.csv").read_text().replace(".jpg,,", ".jpg,red,")))
    assert set(work_of(shop, "label", "colour").values()) == {(None, None), (None, "red")}


def test_a_nested_label_means_the_same_class_in_every_part(tmp_path, monkeypatch):
    monkeypatch.setattr("embedstore.formats.store.writer.PART_ROWS", 2)
    axes = np.eye(4, 32, dtype=np.float32)
    store, index = make_store(tmp_path / "store", axes), make_index(tmp_path / "index", axes[:2], ["glass", "tin"])
    for labels, expected in [
        (["photos/glass", "tin", "photos/tin", "photos/glass"], ["user"] * 4),
        (["photos/glass", "photos/glass", "junk/glass", "junk/tin"], ["model"] * 4),
    ]:
        lines = "".join(f"{n:06}.jpg,{name}\n" for n, name in enumerate(labels))
        label(store, put(tmp_path / "l.csv", f"path,label\n{lines}"))
        classify(store, index=index, out=tmp_path / "p.csv")
        assert read_csv(tmp_path / "p.csv")["answered_by"] == expected


def test_labels_that_an_index_is_fitted_on_are_saved_in_the_store(shop, tmp_path):
    label(shop, put(tmp_path / "l.csv", "path,label\n000003.jpg,red"), question="colour")
    file = put(tmp_path / "fit.csv", "path,colour\n000000.jpg,red\n000001.jpg,blue\n000003.jpg,blue")
    refine(shop, index="colour", labels=file, out="refined")
    assert list(work_of(shop, "colour").values()) == ["red", "blue", None, "red"]
    assert (embedstore.history(shop)["command"][-1].as_py(), embedstore.info("refined").question) == (
        "refine",
        "colour",
    )


def test_a_read_only_store_still_knows_what_was_suggested(tmp_path, monkeypatch):
    world, writing = World(tmp_path, [200, 200], amiss=0.05), Disk.writing
    monkeypatch.setenv("EMBEDSTORE_CACHE", str(tmp_path / "cache"))

    def refuse(disk, uri):
        if uri.startswith(str(world.store)):
            raise EmbedstoreError(f"Cannot write {uri}: Read-only file system.")
        return writing(disk, uri)

    world.store = make_store(tmp_path / "unlabelled", world.vectors)
    monkeypatch.setattr(Disk, "writing", refuse)
    picked = suggest(world.store, index=world.index, count=100)
    rows = [int(path[:6]) for path in picked["path"].to_pylist()]
    assert refine(world.store, index=world.index, labels=world.labels(rows), out=tmp_path / "a").suggested == 100
    shutil.rmtree(tmp_path / "cache")
    filled = picked.set_column(1, "label", [[f"c{world.classes[n]}" for n in rows]])
    pq.write_table(filled, tmp_path / "filled.parquet")
    with pytest.raises(embedstore.NoPromise, match="suggest"):
        calibrate(world.store, index=world.index, labels=tmp_path / "filled.parquet", precision=0.8, out=tmp_path / "b")


def test_edited_predictions_are_not_replaced(shop, tmp_path):
    for _ in range(2):
        classify(shop, index="colour", out="p.parquet")
    shutil.copy("p.parquet", "copy.parquet")
    classify(shop, index="colour", out="copy.parquet")
    table = pq.read_table("p.parquet")
    pq.write_table(table.set_column(3, "prediction", [["green"] * 4]), "p.parquet")
    with pytest.raises(EmbedstoreError, match="has been changed since"):
        classify(shop, index="colour", out="p.parquet")
    assert sorted(file.name for file in tmp_path.glob("*.parquet")) == ["copy.parquet", "p.parquet"]


def test_refine_does_not_replace_another_indexs_calibration(tmp_path):
    world = World(tmp_path, [60, 60])
    for name, threshold in (("first", 0.6), ("second", 0.9)):
        calibrate(world.store, index=world.index, min_probability=threshold, out=tmp_path / name)
    with pytest.raises(EmbedstoreError, match="it is calibrated"):
        refine(world.store, index=tmp_path / "first", out=tmp_path / "second")
    for _ in range(2):
        refine(world.store, index=tmp_path / "first", out=tmp_path / "third")
    assert embedstore.info(tmp_path / "second").min_probability == 0.9


def test_a_large_group_gets_the_answer_that_it_would_in_memory(tmp_path, monkeypatch):
    world = World(tmp_path, [50, 70])
    attach(world.store, put(tmp_path / "g.csv", "path,g\n" + "".join(f"{n:06}.jpg,{n % 7 > 1}\n" for n in range(120))))
    classify(world.store, index=world.index, group_by="g", out=tmp_path / "whole.parquet")
    monkeypatch.setattr("embedstore.classification.group_by.ROWS_AT_ONCE", 8)
    monkeypatch.setattr("embedstore.classification.group_by.VECTORS_AT_ONCE", 5)
    classify(world.store, index=world.index, group_by="g", out=tmp_path / "blocks.parquet")
    whole, blocks = (pq.read_table(tmp_path / f"{name}.parquet") for name in ("whole", "blocks"))
    assert blocks.select(["uri", "prediction", "uris"]).equals(whole.select(["uri", "prediction", "uris"]))
    np.testing.assert_allclose(blocks["score"], whole["score"], atol=1e-5)
