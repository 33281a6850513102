"""Containers and manifests."""

import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import MEMBERS, column, image_bytes, labels_of, put, rows, vectors, write_dataset, write_tar, write_zip

from embedstore import EmbedstoreError, verify
from embedstore.encoding.backlog import Backlog

CLUTTER = {"__MACOSX/._hen.jpg": b"x", "notes.txt": b"x", "README": b"x"}


@pytest.fixture(params=["a.tar", "a.tar.gz", "a.zip", "a.parquet"])
def container(request, tmp_path):
    path = tmp_path / request.param
    if path.suffix == ".parquet":
        return write_dataset(path, MEMBERS)
    return (write_zip if path.suffix == ".zip" else write_tar)(path, MEMBERS | CLUTTER)


def test_a_container_gives_a_folders_vectors_and_is_read_once(container, photos, encode, store, tmp_path, monkeypatch):
    encode(photos, out=tmp_path / "loose", precision="float32")
    assert encode(container, precision="float32") == {"encoded": 3}
    assert column(store, "uri") == [f"{container}#{name}" for name in MEMBERS]
    np.testing.assert_allclose(vectors(store), vectors(tmp_path / "loose"), atol=1e-5)

    monkeypatch.setattr(Backlog, "take", None)
    assert encode(container, labels="folders", prune=True) == {"unchanged": 3, "relabelled": 3}


def test_a_moved_container_keeps_its_rows_and_labels(container, encode, store, tmp_path):
    encode(container, labels="folders")
    moved = container.rename(tmp_path / f"renamed-{container.name}")
    assert encode(moved) == {"reused": 3, "moved": 3}
    assert column(store, "uri") == [f"{moved}#{name}" for name in MEMBERS]
    assert column(store, "label") == ["birds", "birds", "foxes"]
    assert encode(moved) == {"unchanged": 3}


def test_shards_by_range_and_by_glob_with_their_cls_labels(encode, store, tmp_path):
    for n in range(3):
        samples = {
            f"{n}a.cls": b"007\n",
            f"{n}a.jpg": image_bytes(n),
            f"{n}b.jpg": image_bytes(10 + n),
            f"{n}b.cls": b"7",
        }
        write_tar(tmp_path / f"shards/{n:03}.tar", samples | {f"{n}c.jpg": image_bytes(20 + n)})
    assert encode(tmp_path / "shards/{000..001}.tar") == {"encoded": 6}
    assert encode(tmp_path / "shards/*.tar") == {"encoded": 3, "unchanged": 6}
    assert column(store, "label") == ["007", "7", None] * 3
    with pytest.raises(EmbedstoreError, match=r"003\.tar does not exist"):
        encode(tmp_path / "shards/{000..003}.tar")


def test_a_changed_container_encodes_only_what_is_new(encode, store, tmp_path):
    encode(write_tar(tmp_path / "a.tar", MEMBERS))
    changed = {"birds/hen.jpg": image_bytes(0), "elk.jpg": image_bytes(3)}
    assert encode(write_tar(tmp_path / "a.tar", changed), prune=True) == {"encoded": 1, "reused": 1, "pruned": 2}
    assert encode(tmp_path / "a.tar") == {"unchanged": 2}


@pytest.mark.parametrize("into_member", [0, 100, 600], ids=["between members", "in a header", "in the bytes"])
def test_a_cut_tar_gives_what_it_can_and_a_failure(into_member, encode, store, tmp_path):
    whole = write_tar(path := tmp_path / "a.tar", MEMBERS).read_bytes()
    with tarfile.open(path) as archive:
        put(path, whole[: archive.getmembers()[2].offset + into_member])
    assert encode(path) == {"encoded": 2, "failed": 1}
    assert column(store, "uri", "failures") == [str(path)]
    assert encode(put(path, whole)) == {"encoded": 1, "reused": 2}
    assert rows(store, "failures") == []
    assert encode(put(path, whole[:2000]), put(tmp_path / "x.jpg", 9), prune=True).get("pruned") is None


def test_a_bad_member_or_container_fails_alone(encode, store, tmp_path):
    archive = write_zip(tmp_path / "a.zip", MEMBERS | {"empty.jpg": b""}).read_bytes()
    owl = MEMBERS["birds/owl.jpg"]
    put(tmp_path / "a.zip", archive.replace(owl, owl[:-1] + b"!"))
    broken = [put(tmp_path / f"broken.{kind}", "rot") for kind in ("zip", "tar", "parquet")]
    assert encode(tmp_path / "a.zip", *broken) == {"encoded": 2, "failed": 5}
    assert encode(tmp_path / "a.zip") == {"unchanged": 2, "failed": 2}
    assert len(rows(store, "failures")) == 5


def test_a_container_is_read_again_once_a_part_of_it_is_dropped(small_parts, encode, store, tmp_path):
    encode(shard := write_tar(tmp_path / "a.tar", {f"{n}.jpg": image_bytes(n) for n in range(10)}))
    put(store / "embeddings/part-000000.parquet", "rot")
    verify(store, drop=True)
    assert encode(shard) == {"encoded": 4, "unchanged": 6}


def test_a_data_set_names_its_classes_and_needs_no_paths(encode, store, tmp_path):
    members = [("1.jpg", image_bytes(0)), ("1.jpg", image_bytes(1)), (None, image_bytes(2)), ("gone.jpg", None)]
    assert encode(write_dataset(tmp_path / "train.parquet", members, [1, 0, -1, 0])) == {"encoded": 3, "failed": 1}
    assert labels_of(store) == {"1.jpg": "owl", "1.jpg~1": "007", "2": None}


@pytest.mark.parametrize("kind", ["csv", "parquet", "txt"])
def test_a_manifest_names_images_near_and_far(kind, photos, encode, store, tmp_path):
    paths = ["photos/birds/hen.jpg", f"file://{photos}/foxes/fox.jpg", "photos/birds/../birds/hen.jpg", "missing.jpg"]
    if kind == "parquet":
        pq.write_table(pa.table({"uri": paths, "label": ["007", None, None, None]}), tmp_path / "list.parquet")
    else:
        put(
            tmp_path / f"list.{kind}",
            "\r\n".join(paths if kind == "txt" else ["Path;Label", f"{paths[0]};007", *paths[1:]]),
        )
    assert encode(tmp_path / f"list.{kind}") == {"encoded": 2, "failed": 1}
    assert {row["uri"]: row["label"] for row in rows(store)} == {
        str(photos / "birds/hen.jpg"): None if kind == "txt" else "007",
        str(photos / "foxes/fox.jpg"): None,
    }
    assert encode(photos) == {"encoded": 1, "unchanged": 2}


def test_notes_caught_by_a_shells_star_are_no_manifest(photos, encode):
    put(photos / "notes.txt", "Taken in May.\nMostly birds.")
    put(photos / "older notes.txt", "Café".encode("cp1252"))
    put(photos / "cameras.csv", "make,model")
    put(photos / "raw.NEF", image_bytes(9, format="TIFF"))
    assert encode(*photos.iterdir()) == {"encoded": 3}


def test_a_corrected_label_outlasts_another_reading_of_its_shard(encode, store, tmp_path):
    shard = write_tar(tmp_path / "a.tar", {"1.jpg": image_bytes(1), "1.cls": b"7", "2.jpg": b""})
    encode(shard, labels=put(tmp_path / "labels.csv", "path,label\n1.jpg,8"))
    assert encode(shard) == {"unchanged": 1, "failed": 1}
    assert column(store, "label") == ["8"]
