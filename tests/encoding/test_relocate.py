"""relocate, and attach from another store."""

import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from support import MEMBERS, column, labels_of, put, work_of, write_tar

import embedstore
from embedstore import EmbedstoreError, attach, label, relocate
from embedstore.cli import run


@pytest.fixture
def labelled(photos, encode, store, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    put(photos / "empty.jpg", b"")
    encode(photos, labels="folders")
    label(store, put(Path("mine.csv"), "path,label\nbirds/owl.jpg,owls"))
    attach(store, put(Path("prices.csv"), "path,price\nbirds/hen.jpg,3"))
    return work_of(store, "label", "price")


def test_a_copy_takes_the_place_of_an_original_that_is_still_there(labelled, photos, store, encode, tmp_path, capsys):
    copy = shutil.copytree(photos, tmp_path / "colleague/pictures")
    updated = work_of(store, "updated")
    assert run(["relocate", str(store), str(copy)]) == 0
    assert capsys.readouterr().out == f"{photos} is now {copy}\n3 moved\n"
    assert column(store, "uri") == [str(copy / path) for path in labelled]
    assert column(store, "uri", "failures") == []
    assert relocate(store, copy).moved == 0
    assert encode(copy) == {"unchanged": 3, "failed": 1}
    assert (work_of(store, "label", "price"), work_of(store, "updated")) == (labelled, updated)
    embedstore.undo(store)
    assert set(work_of(store, "price").values()) == {None}


def test_rows_that_have_doubled_are_warned_of_and_merged(labelled, photos, store, encode, tmp_path, caplog):
    copy = shutil.copytree(photos, tmp_path / "copy")
    encode(copy)
    assert f"embedstore relocate {store} {copy}" in caplog.text
    summary = relocate(store, copy)
    assert (summary.moved, summary.merged, summary.kept) == (0, 3, 0)
    assert set(column(store, "source")) == {str(copy)} and work_of(store, "label", "price") == labelled


def test_the_error_for_missing_images_names_the_command_and_a_wrong_place_changes_nothing(labelled, photos, store):
    embedstore.build_prototypes(store=store, templates="bare", out="index")
    embedstore.classify(store, index="index", out="predictions.parquet")
    photos.rename("moved")
    with pytest.raises(EmbedstoreError, match="embedstore relocate"):
        embedstore.export("predictions.parquet", folders="sorted")
    for seed, path in enumerate(labelled):
        put(Path("namesakes") / path, seed + 10)
    for place, options, message in [
        ("namesakes", {}, "does not hold the images"),
        ("nowhere", {}, "does not exist"),
        ("moved", {"old": "other"}, "has no source other"),
    ]:
        with pytest.raises(EmbedstoreError, match=message):
            relocate(store, place, **options)
    assert set(column(store, "source")) == {str(photos)}


def test_a_folder_above_moves_archives_and_manifests_and_leaves_other_sources(small_parts, encode, store, tmp_path):
    old, new = tmp_path / "old", tmp_path / "new"
    image = put(old / "images/a.jpg", 10)
    sources = [write_tar(old / "shards/0.tar", MEMBERS), put(old / "list.csv", f"path\n{image}")]
    twins = [put(old / name / "b.jpg", 11).parent for name in ("one", "two")]
    encode(*sources, *twins, put(tmp_path / "old#2/c.jpg", 12).parent)
    before = column(store, "uri")
    shutil.copytree(old, new)
    with pytest.raises(EmbedstoreError, match="Say which with --from"):
        relocate(store, new / "one")
    assert relocate(store, new / "one", old=old / "one").sources == {f"{old}/one": f"{new}/one"}
    assert relocate(store, new).moved == 5
    assert column(store, "uri") == [uri.replace(f"{old}/", f"{new}/") for uri in before]
    assert str(new / "images/a.jpg") in column(store, "path")
    assert "encoded" not in encode(new / "shards/0.tar")


def test_work_is_carried_to_another_models_store_by_content_with_its_rank(
    labelled, photos, store, encode, build_model, tmp_path, caplog
):
    put(photos / "gone.jpg", 20)
    put(photos / "pruned.jpg", 21)
    encode(photos)
    label(store, put(Path("more.csv"), "path,label\ngone.jpg,lost\npruned.jpg,waiting"))
    embedstore.remove(store, where="path = 'pruned.jpg'")
    for name, seed in {"x/hen.jpg": 0, "x/owl.jpg": 1, "x/fox.jpg": 2, "back.jpg": 21, "gone.jpg": 22}.items():
        put(tmp_path / "renamed" / name, seed)
    encode("renamed", out="new", model=build_model("clip"))
    label("new", put(Path("newer.csv"), "path,label\nx/fox.jpg,vixen"))
    before = work_of("new", "label", "price")

    summary = attach("new", store)
    assert (summary.images, summary.columns) == (4, ["label", "price"])
    assert "1 images with a label or a value" in caplog.text and "1 values stay" in caplog.text
    assert work_of("new", "label", "price") == {
        "back.jpg": ("waiting", None),
        "gone.jpg": (None, None),  # another picture under the same name
        "x/fox.jpg": ("vixen", None),
        "x/hen.jpg": ("birds", 3),
        "x/owl.jpg": ("owls", None),
    }
    label("new", "folders")  # which replaces a folder's label, and not the user's
    assert (labels_of("new")["x/hen.jpg"], labels_of("new")["x/owl.jpg"]) == ("x", "owls")
    embedstore.undo("new")
    embedstore.undo("new")
    assert work_of("new", "label", "price") == before


def test_copies_keep_their_own_labels_and_columns_of_two_types_lose_nothing(encode, store, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, seed in {"a/1.jpg": 0, "b/1.jpg": 0, "c/1.jpg": 0, "a/2.jpg": 1, "b/2.jpg": 1}.items():
        put(Path("old") / name, seed)
    encode("old")
    attach(store, put(Path("old.csv"), "path,code\na/1.jpg,1\nb/1.jpg,2\nb/2.jpg,3"))
    shutil.copytree("old", "copy")
    Path("copy/b/2.jpg").unlink()
    encode("copy", out="new")
    attach("new", put(Path("new.csv"), "path,Code\nc/1.jpg,x"))

    attach("new", store, where="path <> 'b/1.jpg'")
    assert work_of("new", "Code")["b/1.jpg"] is None
    attach("new", store)
    assert work_of("new", "Code") == {"a/1.jpg": "1", "b/1.jpg": "2", "c/1.jpg": "x", "a/2.jpg": "3"}

    encode(put(Path("other/3.jpg"), 5), out="unrelated")
    for arguments, message in [
        (("new", "new"), "itself"),
        (("unrelated", store), "no image"),
        (("new", "old"), "not a"),
    ]:
        with pytest.raises(EmbedstoreError, match=message):
            attach(*arguments)


def test_an_index_is_built_again_for_another_model_from_all_that_defined_it(tiny_model, build_model, tmp_path):
    classes = put(tmp_path / "classes.csv", 'id,name,parent\nb,bird,\n1,owl|owlet,b\n2,not a fox,\n3,"""no entry""",')
    options = {"template": ["a {label}"], "background": ["sky"], "question": "kind", "allow_none": True}
    embedstore.build_prototypes(classes=classes, model=tiny_model, out=tmp_path / "old", **options)
    embedstore.build_prototypes(classes=classes, model=build_model("clip"), out=tmp_path / "direct", **options)
    command = ["--classes", tmp_path / "old", "--model", build_model("clip"), "--out", tmp_path / "new"]
    assert run(["build-prototypes", *map(str, command)]) == 0
    new, direct = (pq.read_table(tmp_path / name / "classes.parquet") for name in ("new", "direct"))
    assert new.equals(direct, check_metadata=True)
