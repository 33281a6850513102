"""Images and collections that are moved, renamed or copied."""

import shutil

from support import column, labels_of, put


def test_a_moved_collection_keeps_its_rows_and_labels(small_parts, photos, encode, store, tmp_path):
    for seed in range(10, 16):
        put(photos / f"elks/{seed}.jpg", seed)
    encode(photos, labels="folders")
    before = labels_of(store)
    moved = photos.rename(tmp_path / "moved")
    photos.mkdir()  # as a mount point would stay
    put(moved / "birds/hen.jpg", 20)
    (moved / "birds/owl.jpg").unlink()
    assert encode(moved, prune=True) == {"moved": 9, "encoded": 1, "unchanged": 7, "pruned": 1}
    del before["birds/owl.jpg"]
    assert labels_of(store) == before
    assert all(uri.startswith(f"{moved}/") for uri in column(store, "uri"))


def test_a_row_follows_an_image_that_is_renamed_or_moved_deeper(photos, encode, store, tmp_path):
    encode(photos, labels="folders")
    (photos / "birds/hen.jpg").rename(photos / "chicken.jpg")
    assert encode(photos) == {"unchanged": 2, "reused": 1, "moved": 1}
    shutil.move(photos, tmp_path / "archive/2020")
    assert encode(tmp_path / "archive") == {"reused": 3, "moved": 3}
    assert labels_of(store) == {
        "2020/birds/owl.jpg": "birds",
        "2020/chicken.jpg": "birds",
        "2020/foxes/fox.jpg": "foxes",
    }


def test_a_copy_is_no_move_and_nor_is_one_shared_logo(photos, encode, store, tmp_path):
    encode(photos)
    assert encode(shutil.copytree(photos, tmp_path / "copy")) == {"reused": 3}
    photos.rename(tmp_path / "unmounted")
    put(tmp_path / "unrelated/logo.jpg", 0)
    assert encode(tmp_path / "unrelated", prune=True) == {"reused": 1}
    assert len(column(store, "uri")) == 7


def test_a_copy_whose_original_goes_later_inherits_its_labels(small_parts, photos, encode, store, tmp_path):
    encode(photos, labels="folders")
    copy = shutil.copytree(photos, tmp_path / "copy")
    encode(copy, labels=put(tmp_path / "labels.csv", "path,label\nfoxes/fox.jpg,wolves"))
    shutil.rmtree(photos)
    assert encode(copy) == {"unchanged": 3, "moved": 3}
    assert encode(copy) == {"unchanged": 3}
    assert column(store, "label") == ["birds", "birds", "wolves"]


def test_a_copy_and_its_original_both_stay_if_the_users_labels_disagree(photos, encode, store, tmp_path):
    encode(photos, labels=put(tmp_path / "labels.csv", "path,label\nfoxes/fox.jpg,foxes"))
    copy = shutil.copytree(photos, tmp_path / "copy")
    encode(copy, labels=put(tmp_path / "labels.csv", "path,label\nfoxes/fox.jpg,wolves"))
    shutil.rmtree(photos)
    assert encode(copy) == {"unchanged": 3, "moved": 2}
    assert column(store, "label") == [None, None, "wolves", "foxes"]
