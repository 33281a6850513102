"""What a run does to a store, as bare DuckDB sees it."""

import hashlib
import os

import numpy as np
import pyarrow.parquet as pq
import pytest
from support import column, cosines, image_bytes, put, rows, vectors

from embedstore import EmbedstoreError, encode_images, info
from embedstore.formats.store.writer import lock_store

ALL = ["birds/hen.jpg", "birds/owl.jpg", "foxes/fox.jpg"]


def test_a_row_describes_its_image(photos, encode, store):
    assert encode(photos, labels="folders") == {"encoded": 3}
    row = rows(store)[0]
    file = photos / "birds/hen.jpg"
    assert np.linalg.norm(row.pop("embedding")) == pytest.approx(1, abs=1e-6)
    assert row.pop("encoder").startswith("torch-")
    assert row == {
        "uri": str(file),
        "source": str(photos),
        "path": "birds/hen.jpg",
        "label": "birds",
        "size": file.stat().st_size,
        "version": f"{file.stat().st_mtime_ns}+{file.stat().st_ctime_ns}",
        "content_hash": hashlib.sha256(file.read_bytes()).hexdigest(),
        "width": 61,
        "height": 47,
    }
    assert rows(store, "failures") == []


def test_a_second_run_encodes_only_new_bytes(photos, encode, store):
    encode(photos)
    before = vectors(store)
    put(photos / "birds/hen.jpg", 10)
    os.utime(photos / "birds/owl.jpg", (1, 1))
    put(photos / "new/copy.jpg", 2)
    put(photos / "new/twin-1.jpg", 11)
    put(photos / "new/twin-2.jpg", 11)
    assert encode(photos) == {"encoded": 2, "unchanged": 1, "reused": 3}
    after = vectors(store)
    assert (after[0] != before[0]).any()
    assert (after[1:4] == before[[1, 2, 2]]).all()
    assert (after[4] == after[5]).all()
    assert encode(photos) == {"unchanged": 6}


def test_two_images_that_swap_names_swap_vectors(photos, encode, store):
    encode(photos)
    before = vectors(store)
    put(photos / "birds/hen.jpg", 1)
    put(photos / "birds/owl.jpg", 0)
    assert encode(photos) == {"reused": 2, "unchanged": 1}
    assert (vectors(store) == before[[1, 0, 2]]).all()


def test_parts_are_topped_up_and_no_row_changes_part(small_parts, photos, encode, store):
    def part_by_uri():
        parts = {}
        for part in store.glob("embeddings/*"):
            for uri in pq.read_table(part)["uri"].to_pylist():
                parts[uri] = part.name
        return parts

    encode(photos)
    first = part_by_uri()
    for seed in range(10, 16):
        put(photos / f"{seed}.jpg", seed)
        put(photos / "birds/hen.jpg", seed + 100)
        encode(photos)
    assert first.items() <= part_by_uri().items()
    assert [pq.read_metadata(part).num_rows for part in sorted(store.glob("embeddings/*"))] == [4, 4, 1]


def test_overlapping_sources_and_links_give_each_image_once(photos, encode, store, tmp_path):
    (photos / "birds/loop").symlink_to(photos)
    (photos / "birds/up").symlink_to(tmp_path)
    (photos / "again").symlink_to(photos / "foxes")
    (photos / "outside").symlink_to(put(tmp_path / "elsewhere/elk.jpg", 10).parent)
    (tmp_path / "alias").symlink_to(photos)
    assert encode(photos, photos / "birds", photos / "foxes/fox.jpg", f"{tmp_path}/alias/") == {"encoded": 4}
    assert encode(photos / "birds/owl.jpg", photos / "foxes") == {"unchanged": 2}
    assert column(store, "path") == [*ALL, "outside/elk.jpg"]


def test_content_decides_what_is_an_image(photos, encode, store):
    for name in (".DS_Store", "._x.jpg", "notes.txt", "README", "film.mp4", ".git/x.jpg", "__MACOSX/x.jpg"):
        put(photos / name, "not an image")
    os.mkfifo(photos / "pipe.jpg")
    put(photos / "no-suffix", 10)
    put(photos / "really-png.JPG", image_bytes(11, format="PNG"))
    put(photos / "it's #1 [é] 100%.jpg", 12)
    assert encode(photos) == {"encoded": 6}


def test_bad_images_are_recorded_and_retried(photos, encode, store):
    put(photos / "cut.jpg", image_bytes(10)[:-300])
    put(photos / "cut-too.jpg", image_bytes(10)[:-300])
    put(photos / "empty.png", b"")
    put(photos / os.fsdecode(b"caf\xe9.jpg"), 11)
    (photos / "dangling.jpg").symlink_to("nowhere")
    os.truncate(put(photos / "huge.tif", b""), 2 << 30)
    assert encode(photos) == {"encoded": 3, "failed": 6}
    reasons = ["UTF-8", "truncated", "truncated", "No such file", "empty", "1 GiB"]
    assert all(word in error for word, error in zip(reasons, column(store, "error", "failures"), strict=True))
    with pytest.raises(EmbedstoreError, match="6 of 9 images failed"):
        encode(photos, strict=True)

    put(photos / "cut.jpg", 10)
    for name in ("cut-too.jpg", "huge.tif", "dangling.jpg", os.fsdecode(b"caf\xe9.jpg")):
        (photos / name).unlink()
    assert encode(photos) == {"encoded": 1, "unchanged": 3, "failed": 1}
    assert column(store, "path", "failures") == ["empty.png"]


def test_an_undecodable_image_loses_its_row_and_an_unreadable_one_keeps_it(photos, encode, store):
    encode(photos)
    put(photos / "birds/hen.jpg", "rot")
    (photos / "birds/owl.jpg").unlink()
    (photos / "birds/owl.jpg").symlink_to("nowhere")
    assert encode(photos, prune=True) == {"unchanged": 1, "failed": 2}
    assert column(store, "path") == ALL[1:]


def test_no_image_is_an_error_that_leaves_no_store(encode, store, tmp_path):
    put(tmp_path / "shards/0.tar", b"")
    put(tmp_path / "notes/a.txt", "a")
    with pytest.raises(EmbedstoreError, match="No image"):
        encode(tmp_path / "notes")
    with pytest.raises(EmbedstoreError, match="does not exist"):
        encode(tmp_path / "typo")
    assert not store.exists()
    with pytest.raises(EmbedstoreError, match=r"shards/\*\.tar"):
        encode(tmp_path / "shards")


def test_pruning_removes_deleted_images_of_the_named_sources_only(photos, encode, store, tmp_path):
    encode(photos, put(tmp_path / "other/elk.jpg", 10).parent)
    (photos / "birds/owl.jpg").unlink()
    (tmp_path / "other/elk.jpg").unlink()
    assert encode(photos) == {"unchanged": 2}
    assert encode(photos, tmp_path / "other", prune=True) == {"unchanged": 2, "pruned": 1}  # `other` lists nothing
    assert column(store, "path") == ["birds/hen.jpg", "elk.jpg", "foxes/fox.jpg"]


def test_nothing_is_pruned_after_a_listing_with_an_error(photos, encode, store, monkeypatch, caplog):
    encode(photos)
    real_open = os.open

    def refuse_birds(path, *arguments, **options):
        if str(path).endswith("birds"):
            raise PermissionError(13, "Permission denied")
        return real_open(path, *arguments, **options)

    monkeypatch.setattr(os, "open", refuse_birds)
    assert encode(photos, prune=True) == {"unchanged": 1, "failed": 1}
    assert column(store, "path") == ALL
    assert "Nothing is pruned" in caplog.text


def test_labels_change_only_when_and_where_they_are_given(photos, encode, store, tmp_path, caplog):
    put(photos / "men/shoes/1.jpg", 10)
    encode(photos)
    assert set(column(store, "label")) == {None}
    assert encode(photos, labels="folders") == {"unchanged": 4, "relabelled": 4}
    table = f"path,label\nbirds\\hen.jpg,007\n{photos}/birds/owl.jpg,NA\nfoxes/fox.jpg,\nghost.jpg,x\n"
    assert encode(photos, labels=put(tmp_path / "labels.csv", table)) == {"unchanged": 4, "relabelled": 2}
    assert "'ghost.jpg'" in caplog.text
    put(photos / "birds/hen.jpg", 11)
    encode(photos)
    assert column(store, "label") == ["007", "NA", "foxes", "men/shoes"]


def test_a_second_writer_is_refused(photos, encode, store):
    encode(photos)
    with lock_store(str(store)), pytest.raises(EmbedstoreError, match="Another run"):
        encode(photos)


def test_a_full_disk_is_a_clear_error_and_damages_nothing(photos, encode, store, monkeypatch):
    encode(photos)
    put(photos / "new.jpg", 10)

    def full(_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(EmbedstoreError, match="No space left"):
        patch.setattr(os, "fsync", full)
        encode(photos)
    assert column(store, "path") == ALL
    assert os.listdir(store / "embeddings") == ["part-000000.parquet"]
    assert encode(photos) == {"encoded": 1, "unchanged": 3}


def test_a_newer_format_is_refused(photos, encode, store):
    encode(photos)
    part = next(store.glob("embeddings/*"))
    table = pq.read_table(part)
    pq.write_table(table.replace_schema_metadata(table.schema.metadata | {b"format_version": b"2"}), part)
    for call in (lambda: encode(photos), lambda: info(store)):
        with pytest.raises(EmbedstoreError, match=r"format version 2.*Upgrade"):
            call()


def test_progress_ends_at_the_total(photos, store, tiny_model):
    reports = []
    encode_images(photos, out=store, model=tiny_model, progress=lambda *report: reports.append(report))
    assert reports[-1] == (3, 3)


def test_a_linked_folder_that_is_unmounted_is_not_pruned(photos, encode, store, tmp_path):
    (photos / "2023.05").symlink_to(put(tmp_path / "disk/elk.jpg", 10).parent)
    encode(photos)
    (tmp_path / "disk").rename(tmp_path / "unmounted")
    assert encode(photos, prune=True) == {"unchanged": 3, "failed": 1}


def test_a_part_that_cannot_be_seen_stops_the_run(photos, encode, store):
    encode(photos)
    (store / "embeddings/part-000001.parquet").symlink_to("unmounted")
    with pytest.raises(FileNotFoundError):
        encode(photos)
    assert pq.read_metadata(store / "embeddings/part-000000.parquet").num_rows == 3


@pytest.mark.parametrize("fast", [False, True])
def test_compile_changes_nothing_on_a_cpu(fast, encode, photos, store, tmp_path, caplog):
    encode(photos, device="cpu", fast=fast)
    encode(photos, device="cpu", fast=fast, compile=True, out=tmp_path / "compiled")
    assert cosines(vectors(tmp_path / "compiled"), vectors(store)).min() > 0.9999
    assert "--compile is for CUDA" in caplog.text
