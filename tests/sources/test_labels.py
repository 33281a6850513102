"""Label files as they come, and labels that stay."""

import hashlib
import json
import os
import shutil
import unicodedata

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import SHARED, World, column, image_bytes, label_on_the_page, labels_of, needs_shared, put, rows, write_tar

from embedstore import (
    EmbedstoreError,
    LabelSummary,
    build_prototypes,
    calibrate,
    classify,
    evaluate,
    label,
    refine,
    sql,
    suggest,
)
from embedstore.formats.matching import ClassMatcher

NAMED = {"path_column": "photo", "label_column": "kind"}
WAGON = "Müllwagen"
DECOMPOSED = unicodedata.normalize("NFD", WAGON)


def shard(path, cls=b"7"):
    return write_tar(path, {"1.jpg": image_bytes(1), "1.cls": cls, "2.jpg": image_bytes(2), "2.cls": cls})


@pytest.mark.parametrize("by", ["--labels", "label"])
@pytest.mark.parametrize("event", ["rename", "touch", "full quality", "rewrite"])
def test_a_corrected_label_outlasts_its_containers_own(event, by, encode, store, tmp_path):
    tar, fix = shard(tmp_path / "a.tar"), put(tmp_path / "fix.csv", "path,label\n1.jpg,8")
    encode(tar, fast=True, labels=fix if by == "--labels" else None)
    if by == "label":
        assert label(store, fix) == LabelSummary(changed=1, unchanged=0)
    if event == "rename":
        tar = tar.rename(tmp_path / "b.tar")
    elif event == "touch":
        os.utime(tar, (1, 1))
    elif event == "rewrite":
        shard(tar, b"9")
    assert "unchanged" not in encode(tar, fast=event != "full quality")
    assert column(store, "label") == ["8", "9" if event == "rewrite" else "7"]


def test_confirming_a_label_protects_it_too(encode, store, tmp_path):
    encode(shard(tmp_path / "a.tar"))
    assert label(store, put(tmp_path / "fix.csv", "path,label\n1.jpg,7")) == LabelSummary(changed=0, unchanged=1)
    encode(shard(tmp_path / "a.tar", b"9"))
    assert column(store, "label") == ["7", "9"]


def test_a_label_outlasts_weaker_ones_and_the_run_says_so(photos, encode, store, tmp_path, caplog):
    encode(photos, labels="folders")
    label(store, put(tmp_path / "fix.csv", "path,label\nbirds/hen.jpg,hens\nghost.jpg,x"))
    assert "'ghost.jpg'" in caplog.text
    assert encode(photos, labels="folders") == {"unchanged": 3}
    encode(put(photos / "list.csv", "path,label\nbirds/hen.jpg,a\nbirds/owl.jpg,a"))
    assert column(store, "label") == ["hens", "birds", "foxes"]
    assert "2 images keep a label" in caplog.text
    encode(photos, labels=put(tmp_path / "fix.csv", "path,label\nbirds/hen.jpg,b"))
    encode(photos, labels="folders")
    assert column(store, "label") == ["b", "birds", "foxes"]


def test_running_with_the_same_file_again_undoes_no_correction(photos, encode, store, tmp_path):
    file = put(tmp_path / "labels.csv", "path,label\nbirds/hen.jpg,owl\nbirds/owl.jpg,owl")
    encode(photos, labels=file)
    label(store, put(tmp_path / "fix.csv", "path,label\nbirds/hen.jpg,hen\nbirds/owl.jpg,owl"))
    encode(photos, labels=file)
    assert column(store, "label") == ["hen", "owl", None]
    encode(photos, labels=put(file, "path,label\nbirds/owl.jpg,barn owl"))
    assert column(store, "label") == ["hen", "barn owl", None]


def test_a_correction_passes_to_the_copy_of_a_shard_that_is_gone(encode, store, tmp_path):
    encode(original := shard(tmp_path / "old/a.tar"))
    label(store, put(tmp_path / "fix.csv", "path,label\n1.jpg,8"))
    encode(copy := shard(tmp_path / "new/a.tar"))
    assert encode(copy) == {"unchanged": 2}
    original.unlink()
    assert encode(copy) == {"unchanged": 2, "moved": 2}
    assert (column(store, "label"), column(store, "source")) == (["8", "7"], [str(copy)] * 2)


def test_a_label_in_an_earlier_releases_inbox_follows_its_own_image_and_no_copy(photos, encode, store, tmp_path):
    shutil.copy(photos / "birds/hen.jpg", photos / "copy.jpg")
    encode(photos)
    [row] = [row for row in rows(store) if row["path"] == "birds/hen.jpg"]
    encode(moved := photos.rename(tmp_path / "moved"))
    put(store / "inbox/1.json", json.dumps([[row["uri"], row["content_hash"], "hen", None]]))
    encode(moved)
    assert column(store, "label") == ["hen", None, None, None]


def test_a_labelled_name_with_other_bytes_is_reported(photos, encode, tmp_path, caplog):
    encode(photos, labels=put(tmp_path / "labels.csv", "path,label\nbirds/hen.jpg,hen\nbirds/owl.jpg,owl"))
    os.utime(photos / "birds/owl.jpg", (1, 1))
    put(photos / "birds/hen.jpg", 10)
    encode(photos)
    assert "1 images have changed since you labelled them, and keep their labels" in caplog.text
    assert "birds/hen.jpg" in caplog.text


@pytest.mark.parametrize(
    ("name", "text", "options"),
    [
        ("photos/birds/metadata.csv", "file_name,label\nhen.jpg,7", {}),
        ("photos/metadata.jsonl", json.dumps({"file_name": "birds/hen.jpg", "label": 7}) + "\n\n", {}),
        ("train.csv", "id,label\nhen,7", {}),
        ("train.csv", "image_id,label\nhen.jpg,7", {}),
        ("train.csv", "path,label\nbirds/hen,7", {}),
        ("train.csv", "path,label\nphotos/birds/hen.jpg,7", {}),
        ("train.csv", "Photo;Species\nhen;7", {"path_column": "photo", "label_column": "Species"}),
    ],
)
def test_the_usual_layouts_name_their_image(name, text, options, photos, encode, store, tmp_path):
    encode(photos, labels=put(tmp_path / name, text), **options)
    assert column(store, "label") == ["7", None, None]


def test_an_id_that_fits_two_files_is_refused_with_both(small_parts, photos, encode, store, tmp_path):
    put(photos / "birds/hen.png", 10)
    put(photos / "zebra.jpg", 11)
    table = put(tmp_path / "train.csv", "id,label\nfox,1\nhen,7")
    for call in (lambda: encode(photos, labels=table), lambda: encode(photos) and label(store, table)):
        with pytest.raises(EmbedstoreError, match=r"hen\.(jpg|png) or .*hen\.(jpg|png)"):
            call()
    assert set(column(store, "label")) == {None}


def test_a_refused_file_has_written_nothing_though_its_second_match_came_late(
    photos, encode, store, tmp_path, monkeypatch
):
    monkeypatch.setattr("embedstore.encoding.plan.AT_ONCE", 1)
    put(photos / "zebras/hen.jpg", 10)
    encode(photos)
    with pytest.raises(EmbedstoreError, match="could be"):
        encode(photos, labels=put(tmp_path / "train.csv", "id,label\nhen,7"))
    assert set(column(store, "label")) == {None}


def test_neither_folders_nor_a_file_replace_a_first_label_from_review(photos, encode, store, tmp_path, caplog):
    encode(photos)
    label_on_the_page(store, {rows(store)[0]["uri"]: "mine"})
    encode(photos, labels=put(tmp_path / "l.csv", "path,label\nbirds/hen.jpg,x\nbirds/owl.jpg,x"))
    assert label(store, "folders") == LabelSummary(changed=1, unchanged=0)
    assert column(store, "label") == ["mine", "x", "foxes"]
    assert "2 images keep a label" in caplog.text


def test_a_label_in_an_earlier_releases_inbox_waits_for_its_image(photos, encode, store):
    encode(photos)
    put(store / "inbox/1.json", json.dumps([["/gone.jpg", hashlib.sha256(image_bytes(10)).hexdigest(), "owl"]]))
    encode(photos)
    assert not list(store.glob("inbox/*"))
    put(photos / "back.jpg", 10)
    encode(photos)
    assert labels_of(store)["back.jpg"] == "owl"


def test_names_in_a_file_may_start_at_a_named_subfolder(photos, encode, store, tmp_path):
    encode(photos)
    assert encode(photos / "birds", labels=put(tmp_path / "l.csv", "path,label\nhen.jpg,7"))["relabelled"] == 1
    assert labels_of(store)["birds/hen.jpg"] == "7"


@pytest.mark.parametrize(
    ("labels", "classes", "expected"),
    [
        (["Owl", "HEN", "fox"], {"owl": "owl", "1": "hen|chicken"}, {"Owl": "owl", "HEN": "1"}),
        (["Owl", "OWL"], {"owl": "a", "Owl": "b"}, {"Owl": "Owl"}),
        (["a/b/owl", "a/b/hen", "hen"], {"owl": "", "hen": ""}, {"a/b/owl": "owl", "a/b/hen": "hen", "hen": "hen"}),
        (["a/men/shoes", "a/men/hats"], {"men/shoes": ""}, {"a/men/shoes": "men/shoes"}),
        (["men/shoes", "women/shoes"], {"shoes": ""}, {}),
        (["owl", "junk/owl"], {"owl": ""}, {"owl": "owl"}),
        (["7"], {"007": "a"}, {}),
    ],
)
def test_a_label_finds_its_class(labels, classes, expected):
    assert ClassMatcher(classes).ids(labels) == expected


def test_every_command_matches_labels_to_classes_alike(tmp_path, caplog):
    world = World(tmp_path, [60] * 3)
    expected, file = world.top1(world.index), tmp_path / "l.csv"
    label(world.store, put(file, "Photo,Kind\n" + "".join(f"{n:06}.jpg,x/C{n // 60}\n" for n in range(180))), **NAMED)
    assert world.top1(world.index) == expected
    options = {"index": world.index, "labels": file, **NAMED}
    assert refine(world.store, out=tmp_path / "refined", **options).labelled == 180
    assert calibrate(world.store, out=tmp_path / "sure", min_probability=0.5, **options).rows == 180
    label(world.store, put(file, "path,label\n" + "".join(f"{n:06}.jpg,elk\n" for n in range(180))))
    with pytest.raises(EmbedstoreError, match=r"labels are 'elk', and the classes are 'c0', 'c1', 'c2'\. Name"):
        world.top1(world.index)
    assert len(suggest(world.store, index=world.index, count=2)) == 2
    assert "count as having none: 'elk'" in caplog.text
    with pytest.raises(EmbedstoreError, match="--path-column"):
        label(world.store, put(file, "Photo,label\n"))


def test_a_bare_name_that_is_also_a_whole_path_is_refused(photos, encode, tmp_path):
    put(photos / "hen.jpg", 10)
    with pytest.raises(EmbedstoreError, match=r"birds/hen\.jpg or hen\.jpg"):
        encode(photos, labels=put(tmp_path / "train.csv", "filename,label\nhen.jpg,7"))


def test_a_metadata_file_that_was_not_used_earns_a_hint(photos, encode, caplog):
    file = put(photos / "metadata.csv", "file_name,label\n")
    encode(photos)
    assert f"add --labels {file}" in caplog.text


@pytest.mark.parametrize(("on_disk", "typed"), [(DECOMPOSED, WAGON), (WAGON, DECOMPOSED)])
def test_both_forms_of_an_accent_are_one_name(on_disk, typed, encode, store, tmp_path):
    file = put(tmp_path / "photos" / on_disk / "a.jpg", 0)
    encode(tmp_path / "photos", labels=put(tmp_path / "labels.csv", f"path,label\n{typed}/a.jpg,{typed}"))
    assert encode(put(tmp_path / "list.txt", f"photos/{typed}/a.jpg"), out=tmp_path / "listed") == {"encoded": 1}
    assert column(store, "uri") == column(tmp_path / "listed", "uri") == [str(file)]

    build_prototypes(
        store=store, classes=put(tmp_path / "classes.txt", typed), templates="bare", out=tmp_path / "index"
    )
    classify(store, index=tmp_path / "index", out=tmp_path / "p.parquet")
    for labels in (None, "folders"):
        assert evaluate(tmp_path / "p.parquet", labels=labels).overall["top1"].to_pylist() == [1]


def test_sql_takes_labels_and_says_when_it_has_none(photos, encode, store, tmp_path, caplog):
    encode(photos)
    build_prototypes(store=store, classes=["birds", "foxes"], templates="bare", out=tmp_path / "index")
    classify(store, index=tmp_path / "index", out=(file := tmp_path / "p.parquet"))
    assert len(sql("FROM class_accuracy", predictions=file)) == 0
    assert "Try --truth" in caplog.text
    assert sql("FROM class_accuracy", predictions=file, labels="folders")["count"].to_pylist() == [2, 1]
    assert (
        sql("SELECT label FROM embeddings ORDER BY path", store=store, labels="folders")[0].to_pylist()[-1] == "foxes"
    )


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("cam.01.cls cam.01.jpg cam.02.jpg cam.02.cls cam.03.jpg", ["cam.01", "cam.02", None]),
        ("a.cls a.left.jpg a.right.jpg b.jpg", ["a", "a", None]),
        ("1.input.jpg 1.output.cls", ["1.output"]),
        ("b.cls a.jpg b.jpg", [None, "b"]),
        (" ".join(f"f.{n:02}.{kind}" for n in range(40) for kind in ("jpg", "cls")), [f"f.{n:02}" for n in range(40)]),
    ],
    ids=["dots", "views", "fields", "apart", "frames"],
)
def test_a_cls_file_labels_its_own_images_only(names, expected, encode, store, tmp_path):
    members = {name: name[:-4].encode() if name.endswith("cls") else image_bytes(0) for name in names.split()}
    encode(write_tar(tmp_path / "a.tar", members))
    assert column(store, "label") == expected


def test_a_cls_file_that_comes_too_late_is_reported(encode, tmp_path, caplog):
    encode(write_tar(tmp_path / "a.tar", {"a.jpg": image_bytes(0), "b.jpg": image_bytes(1), "a.cls": b"7"}))
    assert "1 .cls files" in caplog.text


ONE, TWO = image_bytes(1), image_bytes(2)


@pytest.mark.parametrize(
    ("columns", "options", "expected"),
    [
        ({"key": ["01", "02", "03"], "url": ["a"] * 3, "webp": [ONE, None, TWO]}, {}, {"01": None, "03": None}),
        (
            {"images": [[{"bytes": ONE, "path": None}, {"bytes": TWO, "path": "b.jpg"}], []], "label": ["x", "y"]},
            {},
            {"0.0": "x", "b.jpg": "x"},
        ),
        (
            {"scan": [ONE], "jpg": [b""], "kind": [3], "name": ["n"]},
            {"image_column": "scan", "label_column": "kind", "path_column": "name"},
            {"n": "3"},
        ),
    ],
    ids=["img2dataset", "list of images", "named columns"],
)
def test_parquet_data_sets_as_they_come(columns, options, expected, encode, store, tmp_path):
    pq.write_table(pa.table(columns), file := tmp_path / "a.parquet")
    failed = encode(file, **options).get("failed", 0)
    assert labels_of(store) == expected
    assert encode(file, **options) == {"unchanged": len(expected)}  # an empty row does not get the file read again
    assert len(column(store, "uri", "failures")) == failed == ("webp" in columns)


def test_naming_another_label_column_relabels_without_encoding(encode, store, tmp_path):
    pq.write_table(
        pa.table({"jpg": [ONE, TWO], "label": ["a", "b"], "kind": ["x", "y"]}), file := tmp_path / "a.parquet"
    )
    encode(file)
    assert "encoded" not in encode(file, label_column="kind")
    assert encode(file) == {"unchanged": 2}
    assert column(store, "label") == ["x", "y"]


@needs_shared
@pytest.mark.parametrize(
    ("source", "labels"),
    [
        ("dots.tar", None),
        ("imagefolder", "imagefolder/metadata.csv"),
        ("imagefolder-jsonl", "imagefolder-jsonl/metadata.jsonl"),
        ("ids", "ids.csv"),
        ("accents/names", "accents/nfc_labels.csv"),
        ("accents/nfc_manifest.csv", None),
    ],
)
def test_the_labels_from_the_field(source, labels, encode, store):
    encode(SHARED / "field" / source, labels=labels and SHARED / "field" / labels)
    assert column(store, "label") == ["truck", "parachute"]
