"""Labels and columns outlive their rows, change whole, and can be taken back."""

import itertools
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import World, label_on_the_page, make_store, put, unit, work_of

import embedstore
from embedstore import EmbedstoreError, attach, classify, history, label, remove, sql, undo
from embedstore.cli import run
from embedstore.formats.store.reader import Snapshot
from embedstore.formats.store.writer import lock_store
from embedstore.storage.disk import Disk

WORK = {"birds/hen.jpg": ("hen", 1), "birds/owl.jpg": ("owl", 2), "foxes/fox.jpg": ("fox", 3)}


@pytest.fixture
def worked(photos, encode, store, tmp_path):
    encode(photos)
    label(
        store, put(tmp_path / "l.csv", "path,label\n" + "".join(f"{path},{work[0]}\n" for path, work in WORK.items()))
    )
    attach(
        store, put(tmp_path / "p.csv", "path,price\n" + "".join(f"{path},{work[1]}\n" for path, work in WORK.items()))
    )
    return lambda: work_of(store, "label", "price")


@pytest.fixture
def four(store, tmp_path, monkeypatch):
    """Gives a function that writes a table for a store of four rows in two parts."""
    monkeypatch.setattr("embedstore.formats.store.writer.PART_ROWS", 2)
    make_store(store, unit(np.eye(4, 32)))
    names = itertools.count()

    def table(heading, *cells):
        lines = "".join(f"{n:06}.jpg,{cell}\n" for n, cell in enumerate(cells) if cell is not None)
        return put(tmp_path / f"{next(names)}.csv", f"path,{heading}\n{lines}")

    return table


def values(store, column):
    return sql(f"SELECT {column} FROM embeddings ORDER BY path", store=store)[0].to_pylist()


def test_a_file_that_fails_to_decode_once_keeps_its_work(worked, photos, encode):
    put(photos / "birds/hen.jpg", "half copied")
    assert encode(photos)["failed"] == 1
    assert "birds/hen.jpg" not in worked()
    put(photos / "birds/hen.jpg", 0)
    encode(photos)
    assert worked() == WORK


@pytest.mark.parametrize("unmounted", ["birds", "."])
def test_pruning_an_unmounted_disk_loses_no_work(unmounted, worked, photos, encode, tmp_path):
    folder = (photos / unmounted).resolve()
    folder.rename(tmp_path / "disk")
    put(folder / "stray.jpg", 10)
    assert encode(photos, prune=True)["pruned"] >= 2
    shutil.rmtree(folder)
    (tmp_path / "disk").rename(folder)
    encode(photos, prune=True)
    assert worked() == WORK


def test_the_work_of_a_deleted_folder_passes_to_its_copy(worked, photos, encode):
    shutil.copytree(photos / "birds", photos / "copy")
    encode(photos)
    shutil.rmtree(photos / "birds")
    encode(photos, prune=True)
    assert worked() == {path.replace("birds", "copy"): work for path, work in WORK.items()}


def test_work_follows_its_picture_when_files_are_renumbered(worked, photos, encode):
    moves = {"foxes/fox.jpg": "new.jpg", "birds/owl.jpg": "foxes/fox.jpg", "birds/hen.jpg": "birds/owl.jpg"}
    for old, new in moves.items():
        (photos / old).rename(photos / new)
    put(photos / "birds/hen.jpg", 10)
    assert encode(photos)["encoded"] == 1
    assert worked() == {moves[path]: work for path, work in WORK.items()} | {"birds/hen.jpg": (None, None)}


def test_an_edited_photo_keeps_its_work_unless_its_first_bytes_turn_up(worked, photos, encode, tmp_path):
    (photos / "birds/hen.jpg").rename(tmp_path / "hen.jpg")
    put(photos / "birds/hen.jpg", 10)
    encode(photos)
    assert worked() == WORK
    (tmp_path / "hen.jpg").rename(photos / "found.jpg")
    encode(photos)
    assert worked() == WORK | {"birds/hen.jpg": (None, None), "found.jpg": ("hen", 1)}


def test_removed_rows_return_with_their_work(worked, photos, encode, store):
    assert remove(store, where="price < 3").removed == 2
    assert (list(worked()), history(store)["command"][-1].as_py()) == (["foxes/fox.jpg"], "remove")
    assert undo(store).command == "remove"
    encode(photos)
    assert worked() == WORK
    with pytest.raises(EmbedstoreError, match="--where is empty"):
        remove(store, where=" ")


def test_the_work_of_a_damaged_part_returns_as_far_as_it_can_be_read(worked, photos, encode, store):
    for part in store.glob("embeddings/*.parquet"):
        os.truncate(part, 100)
    embedstore.verify(store, drop=True)
    encode(photos)
    assert worked() == {path: (None, price) for path, (_, price) in WORK.items()}


def test_undo_goes_back_change_by_change_and_can_be_undone(four, store, capsys):
    label(store, four("label", "a", "b"))
    attach(store, four("price", 1, 2, 3, 4))
    label(store, four("label", "x", None, "y"))
    assert run(["undo", str(store)]) == 0
    assert capsys.readouterr().out == "Undid change 3 (label): 2 images changed\n"
    assert values(store, "label") == ["a", "b", None, None]
    assert (undo(store).change, embedstore.info(store).columns) == (2, {})
    with pytest.raises(EmbedstoreError, match="undone already, by change 5"):
        undo(store, 2)
    undo(store, 5)
    assert list(work_of(store, "price").values()) == [1, 2, 3, 4]
    assert history(store).select(["change", "command", "images", "undone_by"]).to_pydict() == {
        "change": [1, 2, 3, 4, 5, 6],
        "command": ["label", "attach", "label", "undo", "undo", "undo"],
        "images": [2, 4, 2, 2, 4, 4],
        "undone_by": [None, None, 4, None, 6, None],
    }
    assert [undo(store).change, undo(store).change] == [2, 1]
    with pytest.raises(EmbedstoreError, match="no change to undo"):
        undo(store)


def test_undo_leaves_what_has_been_changed_since(four, store, caplog):
    label(store, four("label", "a", "b"))
    label(store, four("label", "x"))
    undo(store, 1)
    assert values(store, "label") == ["x", None, None, None]
    assert "1 values have been changed again since" in caplog.text


def test_undo_brings_back_a_dropped_column_and_a_columns_type(four, store):
    attach(store, four("price", 1, 2, 3, 4))
    attach(store, four("price", "ask"))
    attach(store, drop=["price"])
    undo(store)
    assert values(store, "price") == ["ask", "2", "3", "4"]
    undo(store)
    assert values(store, "price") == [1, 2, 3, 4]


@pytest.mark.parametrize(("command", "column"), [(label, "label"), (attach, "colour")])
def test_an_empty_cell_clears_only_when_asked_to(command, column, four, store):
    command(store, four(column, "a", "b"))
    command(store, gaps := four(column, "", "c"))
    assert values(store, column) == ["a", "c", None, None]
    command(store, gaps, clear_empty=True)
    assert values(store, column) == [None, "c", None, None]


@pytest.mark.parametrize(
    ("attached", "expected"),
    [
        ([["100.10", "100.1"]], ["100.10", "100.1"]),
        ([["19.90", "5", "5.0"]], [19.9, 5, 5]),
        ([["4006381333931", "4.00638E+12"]], ["4006381333931", "4.00638E+12"]),
        ([["123456789012345678", "1"], [None, "1.23457E+17"]], ["123456789012345678", "1.23457E+17"]),
        ([["1.5", "ask", "3"], [None, "2"]], [1.5, 2, 3]),
        ([["1.5", "ask", "3"], ["1.5", "2", "3"]], [1.5, 2, 3]),
        ([["007", "x"], [None, "8"]], ["007", "8"]),
    ],
)
def test_attaching_changes_no_value(attached, expected, four, store):
    for cells in attached:
        attach(store, four("code", *cells))
    assert values(store, "code")[: len(expected)] == expected


@pytest.mark.parametrize("suffix", ["parquet", "jsonl"])
def test_floats_and_lists_keep_their_type(suffix, tmp_path):
    world, file = World(tmp_path, [2, 2]), tmp_path / f"t.{suffix}"
    row = {"path": ["000000.jpg"], "price": pa.array([19.99], pa.float32()), "sizes": [["S", "M"]], "xy": [[0.5, 2]]}
    pq.write_table(pa.table(row), tmp_path / "t.parquet")
    put(tmp_path / "t.jsonl", '{"path": "000000.jpg", "price": 19.99, "sizes": ["S", "M"], "xy": [0.5, 2]}')
    attach(world.store, file)
    where = "price = 19.99 AND list_contains(sizes, 'M') AND xy[1] = 0.5"
    for group_by in (None, "price"):
        classify(world.store, index=world.index, out=tmp_path / "p.csv", where=where, group_by=group_by)
        assert {"19.99", "S|M", "0.5|2.0"} <= {*(tmp_path / "p.csv").read_text().splitlines()[1].split(",")}


def test_a_reader_sees_one_state_whatever_is_written_meanwhile(four, store):
    attach(store, four("price", 10, 10, 10, 10))
    label(store, four("label", *"aaaa"))
    snapshot = Snapshot.open(store)
    first = snapshot.read(snapshot.parts[0], ["label", "price"])
    attach(store, four("price", *[19.99] * 4))
    label(store, four("label", *"bbbb"))
    attach(store, drop=["price"])
    assert snapshot.read(snapshot.parts[1], ["label", "price"]).to_pylist() == first.to_pylist()
    assert first.to_pylist() == [{"label": "a", "price": 10}] * 2


@pytest.mark.parametrize("write", range(5))
def test_a_killed_attach_is_whole_or_absent_and_can_be_run_again(write, four, store, monkeypatch):
    attach(store, four("old", 1, 2, 3, 4))
    table, count, publish = four("new", 5, 6, 7, 8), itertools.count(), Disk.publish

    def publish_or_stop(*arguments):
        if next(count) >= write:
            raise KeyboardInterrupt
        publish(*arguments)

    with monkeypatch.context() as patch, suppress(KeyboardInterrupt):
        patch.setattr(Disk, "publish", publish_or_stop)
        attach(store, table, drop=["old"])
    (name,) = embedstore.info(store).columns
    assert values(store, name) == {"old": [1, 2, 3, 4], "new": [5, 6, 7, 8]}[name]
    attach(store, table, drop=["old"])
    assert list(work_of(store, "old", "new").values()) == [(None, n) for n in (5, 6, 7, 8)]


def test_a_label_is_saved_and_seen_while_another_run_holds_the_lock(four, store):
    with lock_store(str(store)):
        label_on_the_page(store, {"/images/000001.jpg": "mine"})
        assert values(store, "label") == [None, "mine", None, None]
    label(store, four("label", "a"))
    assert list(work_of(store, "label").values()) == ["a", "mine", None, None]


def test_of_writers_that_race_each_gets_a_change_of_its_own(four, store):
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda n: label_on_the_page(store, {f"/images/{n:06}.jpg": str(n)}), range(4)))
    assert (values(store, "label"), len(history(store))) == (list("0123"), 4)


def test_old_changes_are_deleted_but_never_the_latest(four, store, monkeypatch):
    monkeypatch.setattr("embedstore.formats.store.history.KEPT_CHANGES", 2)
    for name in "abc":
        label(store, four("label", name))
    assert len(history(store)) == 3
    monkeypatch.setattr("embedstore.formats.store.history.KEPT_FOR", timedelta(0))
    label(store, four("label", "d"))
    assert (history(store)["change"].to_pylist(), values(store, "label")[0]) == ([3, 4], "d")


def test_a_damaged_change_is_named_and_can_be_dropped(four, store):
    label(store, four("label", "a"))
    label(store, four("label", None, "b"))
    os.truncate(store / "history/00000001.parquet", 10)
    with pytest.raises(EmbedstoreError, match=r"00000001\.parquet.*verify"):
        history(store)
    assert len(embedstore.verify(store, drop=True).faults) == 1
    assert (history(store)["change"].to_pylist(), values(store, "label")[:2]) == ([2], ["a", "b"])


def test_a_lost_pictures_work_never_passes_to_the_picture_that_took_its_name(worked, photos, encode, store, tmp_path):
    put(photos / "plain.jpg", 10)
    encode(photos)
    (photos / "plain.jpg").replace(photos / "birds/hen.jpg")
    for seed in (11, 12):
        encode(photos)
        assert worked()["birds/hen.jpg"] == (None, None)
        put(photos / f"{seed}.jpg", seed)
