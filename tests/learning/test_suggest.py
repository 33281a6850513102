import csv

import numpy as np
import pytest
from support import World, labels_of, make_index, make_store, put, run, unit

from embedstore import EmbedstoreError, calibrate, label, refine, suggest, undo


@pytest.fixture
def world(tmp_path):
    return World(tmp_path, [400, 200, 100, 50, 25, 25])


@pytest.fixture
def blind(world, tmp_path):
    return make_store(tmp_path / "blind", world.vectors)


def numbers(table):
    return [int(path[:6]) for path in table["path"].to_pylist()]


def test_small_clusters_are_covered_as_well_as_large_ones(world, blind):
    assert set(world.classes[numbers(suggest(blind, index=world.index, count=12))]) == set(range(6))


def test_the_picks_go_where_the_index_is_in_doubt(store, tmp_path):
    centres = np.eye(32, dtype=np.float32)[:4]
    make_store(store, unit(np.repeat(centres, 100, 0) + np.random.default_rng(0).normal(0, 0.1, (400, 32))))
    index = make_index(tmp_path / "index", unit([centres[0], centres[1], *[centres[2] + centres[3]] * 2]))
    assert min(numbers(suggest(store, index=index, count=10))) >= 200


def test_labelled_images_and_near_copies_are_left_out(store, tmp_path, caplog):
    random = np.random.default_rng(0)
    scenes = unit(random.normal(size=(10, 32)))
    make_store(store, unit(np.repeat(scenes, 3, 0) + random.normal(0, 0.01, (30, 32))), ["c0", *[None] * 29])
    picks = suggest(store, index=make_index(tmp_path / "index", scenes[:2]), count=20)
    assert sorted(n // 3 for n in numbers(picks)) == list(range(1, 10))
    assert "Only 9 images are left" in caplog.text


def test_the_file_is_filled_in_and_given_back_as_it_is(world, blind, tmp_path):
    file = tmp_path / "to-label.csv"
    assert run("suggest", blind, "--index", world.index, "--count", 30, "--out", file).returncode == 0
    rows = list(csv.DictReader(file.read_text("utf-8-sig").splitlines()))
    for row in rows[:24]:
        row["label"] = f"c{world.classes[int(row['path'][:6])]}"
    put(file, "\ufeff" + "\r\n".join(";".join(row) for row in [rows[0].keys(), *map(dict.values, rows)]))
    with pytest.raises(EmbedstoreError, match="has been changed since"):
        suggest(blind, index=world.index, count=30, out=file)

    summary = refine(blind, index=world.index, labels=file, out=tmp_path / "refined")
    assert summary.labelled == summary.suggested == 24
    assert world.top1(tmp_path / "refined") > 0.95 > world.top1(world.index)
    done = {row["path"]: row["label"] for row in rows[:24]}
    assert done.keys().isdisjoint(suggest(blind, index=tmp_path / "refined", count=100)["path"].to_pylist())
    label(blind, file)
    assert {path: label for path, label in labels_of(blind).items() if label} == done


def test_only_a_random_sample_supports_a_promise(world, blind, tmp_path):
    def calibrated(random):
        labels = world.labels(numbers(suggest(blind, index=world.index, count=150, random=random)))
        refine(blind, index=world.index, labels=labels, out=tmp_path / "refined", overwrite=True)
        return calibrate(blind, index=tmp_path / "refined", out=tmp_path / "sure", precision=0.9, overwrite=True)

    assert calibrated(random=True).rows == 150
    undo(blind)
    with pytest.raises(EmbedstoreError, match="150 more were suggested"):
        calibrated(random=False)


@pytest.mark.parametrize(("count", "message"), [(0, "count"), (5001, "limit is 5,000"), (5, "has a label already")])
def test_what_cannot_be_suggested_is_refused(world, count, message):
    with pytest.raises(EmbedstoreError, match=message):
        suggest(world.store, index=world.index, count=count)
