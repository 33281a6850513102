"""Frames and pages as rows of a store."""

import io
import logging
import shutil
import subprocess

import duckdb
import numpy as np
import pyarrow as pa
import pytest
from examples import code_blocks
from films import document, film, put_film, scene, shots, shows
from PIL import Image
from support import (
    ROOT,
    column,
    command_with_checkpoints,
    cosines,
    image_bytes,
    labels_of,
    make_index,
    picture,
    put,
    rows,
    stored_count,
    unit,
    vectors,
    wait_for,
    work_of,
    write_dataset,
    write_zip,
)

from embedstore import Embedder, attach, classify, duplicates, export, label, predict, search, sql, verify
from embedstore.formats.footer import Space
from embedstore.formats.store.rows import to_table
from embedstore.formats.store.writer import Writer, lock_store
from embedstore.sources.fetch import fetch

# The test that is killed has a model that never finishes its third batch.
STALLS = """
import itertools, sys, time
if "encode-images" in sys.orig_argv:
    from embedstore.encoding.workers.local import LocalWorker
    real_encode, calls = LocalWorker.encode, itertools.count()
    LocalWorker.encode = lambda *arguments: time.sleep(600) if next(calls) >= 2 else real_encode(*arguments)
"""


def failures_of(store):
    return dict(zip(column(store, "path", "failures"), column(store, "error", "failures"), strict=True))


def encrypted(pdf):
    """The PDF with a security handler whose password is not the empty one."""
    handler = b"/Encrypt << /Filter /Standard /V 1 /R 2 /P -4 /O (%s) /U (%s) >>" % (b"o" * 32, b"u" * 32)
    return pdf.replace(b"/Root", handler + b" /Root")


def test_frames_and_pages_are_ordinary_rows(encode, store, tiny_model, tmp_path, caplog):
    folder = tmp_path / "files"
    put_film(folder / "a/clip.mp4", (1, 4), (2, 3))
    shutil.copy(folder / "a/clip.mp4", folder / "a/no suffix")
    put(folder / "b/scan.pdf", document("PDF", 3, 4))
    put(folder / "b/fax.tif", document("TIFF", 5, 6))
    put(folder / "b/one.tif", document("TIFF", 7))
    put(folder / "b/photo.jpg#t=1", 8)
    with caplog.at_level(logging.INFO):
        assert encode(folder) == {"encoded": 3}
    assert "To read videos, add --video. To read PDFs, add --pages." in caplog.text
    label(store, pa.table({"path": ["b/fax.tif"], "label": ["fax"]}))

    put(folder / "locked.pdf", encrypted(document("PDF", 3)))
    put(folder / "list.mp4", "#EXTM3U\n#EXTINF:1,\na/clip.mp4\n")
    whole = film(shots(*((seed, 3) for seed in range(10, 18))), "matroska")
    put(folder / "short.mkv", whole[: len(whole) // 2])
    encode(folder, video=True, pages=True, labels="folders")
    failures = failures_of(store)
    assert "encrypted" in failures["locked.pdf"] and "not a video" in failures["list.mp4"]
    assert "damaged" in failures["short.mkv"] and "short.mkv#t=3" in column(store, "path")

    query = "SELECT path, label, time, frame_seconds, page, file_uri FROM embeddings WHERE label NOT NULL ORDER BY 1"
    assert [tuple(row.values()) for row in sql(query, store=store).to_pylist()] == [
        ("a/clip.mp4#t=0", "a", 0, 4, None, f"{folder}/a/clip.mp4"),
        ("a/clip.mp4#t=4", "a", 4, 3, None, f"{folder}/a/clip.mp4"),
        ("a/no suffix#t=0", "a", 0, 4, None, f"{folder}/a/no suffix"),
        ("a/no suffix#t=4", "a", 4, 3, None, f"{folder}/a/no suffix"),
        ("b/fax.tif#page=1", "fax", None, None, 1, f"{folder}/b/fax.tif"),
        ("b/fax.tif#page=2", "fax", None, None, 2, f"{folder}/b/fax.tif"),
        ("b/one.tif", "b", None, None, None, f"{folder}/b/one.tif"),
        ("b/photo.jpg#t=1", "b", None, None, None, f"{folder}/b/photo.jpg#t=1"),
        ("b/scan.pdf#page=1", "b", None, None, 1, f"{folder}/b/scan.pdf"),
        ("b/scan.pdf#page=2", "b", None, None, 2, f"{folder}/b/scan.pdf"),
    ]
    assert not verify(store).faults
    [plain_query] = [block for block in code_blocks((ROOT / "docs/formats.md").read_text(), "sql") if "xywh" in block]
    plain_rows = duckdb.sql(plain_query.replace("'store/", f"'{store}/")).fetchall()
    assert {(f"{folder}/a/clip.mp4", 4, None), (f"{folder}/b/scan.pdf", None, 2)} < set(plain_rows)

    # Each row's picture can be had again, is the right one, and is the one that was encoded.
    pictures = dict(fetch(column(store, "uri")))
    assert shows(Image.open(io.BytesIO(pictures[f"{folder}/a/clip.mp4#t=4"])), scene(2))
    assert shows(Image.open(io.BytesIO(pictures[f"{folder}/b/fax.tif#page=2"])), picture(6))
    assert shows(Image.open(io.BytesIO(pictures[f"{folder}/b/scan.pdf#page=2"])).resize((61, 47)), picture(4))
    again = Embedder(tiny_model).images([pictures[uri] for uri in column(store, "uri")])
    assert (vectors(store) @ again.T).max(1) == pytest.approx(cosines(vectors(store), again), abs=1e-6)

    [hit] = search(store, image="a/clip.mp4#t=4", top_k=1, where="file_uri LIKE '%.mp4'").to_pylist()
    assert (hit["file_uri"], hit["time"]) == (f"{folder}/a/clip.mp4", 4)
    assert set(duplicates(store)["path"].to_pylist()) == {
        f"a/{name}#t={t}" for name in ("clip.mp4", "no suffix") for t in (0, 4)
    }

    # The store remembers the options, and only what failed is read again.
    for name in failures:
        (folder / name).unlink()
    assert set(encode(folder, prune=True)) == {"unchanged", "pruned"}
    assert len(rows(store)) == 10 and not failures_of(store)

    # Without the options, a TIFF is one picture again, and the files that are skipped keep their rows.
    assert encode(folder, video=False, pages=False, prune=True)["encoded"] == 1
    assert labels_of(store)["b/fax.tif"] == "fax" and len(rows(store)) == 9


def test_a_video_that_moves_or_changes_keeps_its_work(encode, store, tmp_path):
    folder = tmp_path / "clips"
    put_film(folder / "a.mp4", (1, 3), (2, 3))
    put_film(folder / "b.mp4", (3, 2), (4, 3))
    encode(folder, video=True)
    label(store, pa.table({"path": ["a.mp4#t=3"], "label": ["own"]}))
    label(store, pa.table({"path": ["a.mp4", "b.mp4"], "label": ["wrong", "b"]}))
    label(store, pa.table({"path": ["a.mp4"], "label": ["a"]}))
    attach(store, pa.table({"path": ["a.mp4", "a.mp4#t=3"], "site": ["wood", None], "time": ["dawn", "noon"]}))
    attach(store, pa.table({"path": ["a.mp4"], "time": ["dusk"]}))
    work = {"#t=0": ("a", "wood", "dusk"), "#t=3": ("own", "wood", "noon")}

    def work_by_fragment(name):
        found = work_of(store, "label", "site", "time_user")
        return {path.removeprefix(name): values for path, values in found.items() if path.startswith(name)}

    assert work_by_fragment("a.mp4") == work

    folder = folder.rename(tmp_path / "moved")
    (folder / "a.mp4").rename(folder / "c.mp4")
    assert "encoded" not in encode(folder)
    assert work_by_fragment("c.mp4") == work and len(rows(store)) == 4

    (folder / "c.mp4").rename(folder / "spare")
    (folder / "b.mp4").rename(folder / "c.mp4")
    (folder / "spare").rename(folder / "b.mp4")
    encode(folder)
    assert work_by_fragment("b.mp4") == work
    assert work_by_fragment("c.mp4") == {"#t=0": ("b", None, None), "#t=2": ("b", None, None)}

    put_film(folder / "b.mp4", (5, 5), (6, 3))
    assert encode(folder) == {"encoded": 2, "unchanged": 2}
    assert work_by_fragment("b.mp4") == {"#t=0": work["#t=0"], "#t=5": work["#t=0"]}

    encode(folder, fps=0.5)
    assert list(work_by_fragment("b.mp4").items()) == [(f"#t={time}", work["#t=0"]) for time in (0, 2, 4, 6)]


def test_videos_come_from_containers_and_links(encode, store, site, tmp_path):
    clips = [film(shots((seed, 3), (seed + 1, 3))) for seed in (10, 20, 30)]
    site.files["web.mp4"] = clips[0]
    manifest = put(tmp_path / "links.csv", f"url,label,time\n{site.url}/web.mp4?a=1,linked,noon\n")
    archive = write_zip(tmp_path / "all.zip", {"zipped.mp4": clips[1], "photo.jpg": image_bytes(1)})
    dataset = write_dataset(tmp_path / "set.parquet", {"row": clips[2]}, labels=[1])
    assert encode(manifest, archive) == {"encoded": 1}
    assert encode(manifest, archive, dataset, video=True)["encoded"] == 6
    files = {f"{site.url}/web.mp4?a=1": "linked", "row": "owl", "zipped.mp4": None}
    assert labels_of(store) == {f"{name}#t={t}": files[name] for name in files for t in (0, 3)} | {"photo.jpg": None}
    assert sql("SELECT DISTINCT time_user FROM embeddings WHERE label = 'linked'", store=store)[0][0].as_py() == "noon"

    site.asked.clear()
    assert encode(manifest, archive, dataset, prune=True) == {"unchanged": 7} and not site.asked
    pictures = dict(fetch([uri for uri in column(store, "uri") if uri.endswith("#t=3")]))
    frames = [Image.open(io.BytesIO(pictures[uri])) for uri in sorted(pictures)]
    assert len(frames) == 3 and all(map(shows, frames, map(scene, [21, 31, 11])))

    del site.files["web.mp4"]  # a file that merely cannot be read keeps its rows
    assert encode(manifest, archive, refresh=True, prune=True)["failed"] == 1 and len(rows(store)) == 7


def test_a_video_resumes_after_a_kill(encode, store, tiny_model, in_every_process, tmp_path):
    clip = put_film(tmp_path / "long.mp4", *((seed, 1) for seed in range(300)))
    in_every_process(STALLS)
    arguments = ["encode-images", clip, "--out", store, "--model", tiny_model, "--fps", "1"]
    with subprocess.Popen([*command_with_checkpoints(0.1), *arguments]) as process:
        try:
            wait_for(lambda: stored_count(store), 120)
        finally:
            process.kill()
    survivors = len(rows(store))
    assert encode(clip) == {"unchanged": survivors, "encoded": 300 - survivors}
    assert sorted(column(store, "path")) == sorted(f"long.mp4#t={time}" for time in range(300))
    assert encode(clip) == {"unchanged": 300}


def test_predict_takes_videos(tiny_model, tmp_path):
    put_film(tmp_path / "clips/a.mp4", (1, 3), (2, 3))
    options = {"classes": ["cat", "dog"], "templates": "bare", "model": tiny_model}
    assert predict(tmp_path / "clips", **options)["time"].to_pylist() == [0, 3]
    [answer] = predict(tmp_path / "clips", group_by="file_uri", **options).to_pylist()
    assert (answer["file_uri"], answer["images"]) == (f"{tmp_path}/clips/a.mp4", 2)

    put(tmp_path / "clips/b.tif", document("TIFF", 3, 4))
    assert predict(tmp_path / "clips", pages=True, video=False, **options)["page"].to_pylist() == [1, 2]
    assert predict(tmp_path / "clips", **options)["path"].to_pylist() == ["a.mp4#t=0", "a.mp4#t=3", "b.tif"]


@pytest.mark.parametrize("group_by", [None, "file_uri"])
def test_a_video_is_what_it_shows_longest_and_is_exported_once(group_by, tmp_path):
    clip = put(tmp_path / "clips/a.mp4", b"any bytes")
    frames = {0: (1, [1, 0]), 1: (1, [1, 0]), 2: (1, [1, 0]), 3: (9, unit([0.4, 1]))}  # by time: seconds and vector
    records = [
        {"uri": f"{clip}#t={time}", "source": str(clip.parent), "path": f"a.mp4#t={time}", "frame_seconds": seconds}
        | {"embedding": np.float32(vector), "size": 1, "version": "1|frames", "content_hash": f"{time:064}"}
        for time, (seconds, vector) in frames.items()
    ]
    root = str(tmp_path / "store")
    with lock_store(root) as lock, Writer(root, Space("test", "none", None, 2), lock) as writer:
        writer.append(to_table(records, writer.schema))
        writer.state.fragment_kinds = ["frames"]
        writer.save_state()
    index = make_index(tmp_path / "index", np.eye(2, dtype=np.float32), ["brief", "long"])
    classify(root, index=index, out=tmp_path / "p.parquet", group_by=group_by)
    export(tmp_path / "p.parquet", folders=tmp_path / "sorted")
    copies = {f"{file.parent.name}/{file.name}": file.read_bytes() for file in tmp_path.glob("sorted/*/*")}
    assert copies == {"long/a.mp4": b"any bytes"}
