"""Folders such as train/ and val/, which name a split and not a class."""

import pyarrow as pa
import pytest
from support import labels_of, put, work_of

from embedstore import attach, history, label, undo
from embedstore.sources.labels import open_labels

WORK = {
    "train/dog/0.jpg": ("dog", "train"),
    "train/train/1.jpg": ("train", "train"),
    "val/dog/2.jpg": ("dog", "val"),
    "test/3.jpg": (None, "test"),
    "cat/4.jpg": ("cat", None),
}


@pytest.fixture
def dataset(tmp_path):
    for seed, path in enumerate(WORK):
        put(tmp_path / "dataset" / path, seed)
    return tmp_path / "dataset"


def test_the_true_class_is_the_folder_below_the_split():
    classes = {
        "Validation/men/shoes/1.jpg": "men/shoes",
        "val2017/dog/1.jpg": "dog",
        "training_set/dog/1.jpg": "dog",
        "train/1.jpg": "train",
        "valid/1.jpg": "valid",
        "vehicles/train/1.jpg": "vehicles/train",
        "trains/steam/1.jpg": "trains/steam",
        "1.jpg": None,
    }
    assert open_labels("folders").of(pa.table({"path": list(classes)})).to_pylist() == list(classes.values())


def test_a_split_becomes_a_column_and_follows_its_image(dataset, encode, store):
    encode(dataset, labels="folders")
    assert work_of(store, "label", "split") == WORK
    changes = len(history(store))
    assert encode(dataset, labels="folders") == {"unchanged": 5}
    assert len(history(store)) == changes

    (dataset / "train/dog/0.jpg").rename(dataset / "val/dog/0.jpg")
    (dataset / "test/3.jpg").rename(dataset / "cat/3.jpg")
    encode(dataset, labels="folders")
    splits = work_of(store, "split")
    assert (splits["val/dog/0.jpg"], splits["cat/3.jpg"]) == ("val", None)


def test_label_upgrades_a_store_whose_labels_include_the_split(dataset, encode, store, monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setattr("embedstore.encoding.plan.folder_of", lambda path: path.rpartition("/")[0])
        earlier.setattr("embedstore.encoding.run.record_splits", lambda *_: None)
        encode(dataset, labels="folders")
    label(store, "folders")
    assert work_of(store, "label", "split") == WORK
    undo(store)
    assert labels_of(store)["val/dog/2.jpg"] == "val/dog"


def test_the_users_split_stays_and_a_dropped_column_stays_away(dataset, encode, store, tmp_path):
    encode(dataset)
    attach(store, put(tmp_path / "splits.csv", "path,split\nval/dog/2.jpg,mine\n"))
    encode(dataset, labels="folders")
    splits = work_of(store, "split")
    assert (splits["val/dog/2.jpg"], splits["train/dog/0.jpg"]) == ("mine", "train")
    attach(store, drop=["split"])
    encode(dataset, labels="folders")
    assert set(work_of(store, "split").values()) == {None}
