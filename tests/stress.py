"""`kill -9` at random moments, on a collection that keeps changing. Run by `make stress`, not by pytest.

Most kills come just after a run has begun to write, however slow the machine. It makes a checkpoint every 20 ms, with
parts of 16 rows. Each run is a fork of this process, which has imported torch already.
"""

import multiprocessing
import os
import random
import sys
import tempfile
import time
from pathlib import Path

import pyarrow.parquet as pq

import embedstore
import embedstore.models.image_encoder
from embedstore.encoding import coordinator
from embedstore.formats.store import writer
from tests import tiny_models
from tests.support import put, rows


def committed(store):
    """uri -> content hash, with every file read whole and by itself."""
    found = [
        row for part in store.glob("embeddings/*.parquet") for row in pq.read_table(part, use_threads=False).to_pylist()
    ]
    assert len(found) == len({row["uri"] for row in found}), "a uri is there twice"
    return {row["uri"]: row["content_hash"] for row in found}


def in_a_fork(function, *arguments, **options):
    (process := multiprocessing.get_context("fork").Process(target=function, args=arguments, kwargs=options)).start()
    return process


def wait_for_a_write(run, folder):
    def changed():
        return folder.exists() and folder.stat().st_mtime_ns

    at_first = changed()
    while run.is_alive() and changed() == at_first:
        time.sleep(0.001)


def main(work, kills):
    coordinator.CHECKPOINT_SECONDS, writer.PART_ROWS = 0.02, 16
    os.environ["EMBEDSTORE_CACHE"] = str(work / "cache")
    in_a_fork(tiny_models.siglip, work / "model").join()
    images, store, dice = work / "images", work / "store", random.Random(0)
    options = {"model": work / "model", "labels": "folders", "precision": "float32"}
    before, killed, after_a_write, made = {}, 0, 0, 0
    while killed < kills:
        for _ in range(40):  # new files, changed files and copies
            made += 1
            put(images / str(dice.randrange(5)) / f"{dice.randrange(300)}.jpg", made - dice.randrange(2))
        run = in_a_fork(embedstore.encode_images, images, out=store, **options)
        if dice.random() < 0.9:
            wait_for_a_write(run, store / "embeddings")
        time.sleep(dice.uniform(0, 0.4) ** 2)
        run.kill()
        run.join()
        assert run.exitcode in (0, -9), "a run failed"
        after = committed(store)
        assert before.keys() <= after.keys(), "a committed row is lost"
        killed += run.exitcode == -9
        after_a_write += run.exitcode == -9 and after != before
        before = after

    assert after_a_write >= kills / 4, "too few kills came late enough to prove anything"
    for out in (store, work / "in-one-go"):
        embedstore.encode_images(images, out=out, **options)
    assert embedstore.verify(store).faults == {}
    for ours, theirs in zip(rows(store), rows(work / "in-one-go"), strict=True):
        assert max(abs(a - b) for a, b in zip(ours.pop("embedding"), theirs.pop("embedding"), strict=True)) < 1e-5
        assert ours == theirs
    print(f"{killed} kills, {after_a_write} of them between a run's first write and its end; {len(before)} rows.")
    print("No duplicate, no torn file, no committed row lost; the finished store equals one made in one go.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder), kills=int(sys.argv[1]) if sys.argv[1:] else 200)
