"""How a run shares out and sizes its work, and that its cost does not grow with the store."""

import numpy as np
import pytest
from support import column, image_bytes, put, vectors, wait_for, write_tar

from embedstore.encoding.batch_sizer import BatchSizer
from embedstore.encoding.messages import Read
from embedstore.encoding.workers.devices import ProcessWorker
from embedstore.formats.store.writer import Writer
from embedstore.sources.items import Item


@pytest.mark.parametrize("packed", [False, True], ids=["folder", "one tar"])
def test_two_devices_share_the_work_and_make_the_same_store_as_one(
    packed, photos, encode, store, tmp_path, monkeypatch
):
    for seed in range(10, 70):
        put(photos / f"{seed}.jpg", seed)
    put(photos / "copy.jpg", 10)
    source = photos
    if packed:
        members = {str(file.relative_to(photos)): file.read_bytes() for file in photos.rglob("*.jpg")}
        source = write_tar(tmp_path / "a.tar", members)
    encode(source, precision="float32")
    working = set()
    real_encode = ProcessWorker.encode

    def once_both_have_work(worker, *arguments):
        working.add(worker._child._process.pid)
        wait_for(lambda: len(working) == 2)
        return real_encode(worker, *arguments)

    monkeypatch.setattr(ProcessWorker, "encode", once_both_have_work)
    assert encode(source, out=tmp_path / "two", device="cpu,cpu", precision="float32") == {"encoded": 63, "reused": 1}
    np.testing.assert_allclose(vectors(tmp_path / "two"), vectors(store), atol=1e-5)
    assert encode(source, out=tmp_path / "two") == {"unchanged": 64}


@pytest.mark.parametrize(
    ("model_rate", "decode_rate", "batch", "at_once"),
    [(0.2, 100, 2, 3), (1, 100, 4, 3), (2.5, 100, 8, 3), (16, 100, 16, 3), (16, 1, 4, 18), (10_000, 400, 256, 27)],
)
def test_batches_follow_the_pace_of_the_model_and_of_decoding(model_rate, decode_rate, batch, at_once):
    read = Read([Item("", "", "", 100_000, "")] * 8)
    sizer = BatchSizer().after(read, 8, {"decode": 8 / decode_rate, "model": 8 / model_rate}, cores=16)
    assert (sizer.read_size, sizer.encode_size, sizer.at_once) == (batch, batch, at_once)


def test_a_run_of_copies_reads_more_at_a_time_but_does_not_encode_more():
    sizer = BatchSizer()
    read = Read([Item("", "", "", 100_000, "")] * 8)
    for _ in range(3):
        sizer = sizer.after(read, 0, {}, cores=2)
    assert (sizer.read_size, sizer.encode_size) == (256, 8)


def test_a_picture_that_recurs_is_read_from_one_part_only(small_parts, photos, encode, store, monkeypatch):
    for n in range(20):
        put(photos / f"placeholder-{n:02}.jpg", 99)
    encode(photos)
    put(photos / "placeholder-new.jpg", 99)
    parts_read = []
    real_read = Writer.read

    def noting_read(writer, part):
        parts_read.append(part)
        return real_read(writer, part)

    monkeypatch.setattr(Writer, "read", noting_read)
    assert encode(photos) == {"reused": 1, "unchanged": 23}
    assert len(set(parts_read)) == 2  # one that has its vector, and the last


def test_a_new_failure_leaves_the_full_files_of_old_ones_alone(photos, encode, store, monkeypatch):
    monkeypatch.setattr("embedstore.formats.store.failures.FILE_ROWS", 2)
    for n in range(4):
        put(photos / f"bad-{n}.jpg", f"rot {n}")
    encode(photos)
    before = {file: file.stat().st_ino for file in store.glob("failures/*")}
    put(photos / "bad-4.jpg", "rot")
    assert encode(photos) == {"unchanged": 3, "failed": 5}
    assert {file: file.stat().st_ino for file in before} == before
    assert (len(before), column(store, "path", "failures")) == (2, [f"bad-{n}.jpg" for n in range(5)])


def test_the_coordinator_never_opens_a_shard(encode, tmp_path, monkeypatch):
    shard = write_tar(tmp_path / "a.tar", {f"{n}.jpg": image_bytes(n % 300) for n in range(700)})
    monkeypatch.setattr("tarfile.open", None)
    assert encode(shard) == {"encoded": 300, "reused": 400}
