"""Random histories of a folder, against a dictionary: edits, moves and crashes."""

import itertools
import os
import shutil
import tempfile
from collections import defaultdict
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
from hypothesis import HealthCheck, given, settings, strategies as st
from support import image_bytes, put

from embedstore import encode_images, verify
from embedstore.formats.store.reader import Store
from embedstore.storage.disk import Disk

NAMES = st.sampled_from([f"{folder}/{n}.jpg" for folder in "ab" for n in range(4)])
STEPS = st.one_of(
    st.tuples(st.just("write"), NAMES, st.integers(0, 5)),  # few contents, so that copies are common
    st.tuples(st.just("delete"), NAMES),
    st.tuples(st.just("relabel"), NAMES, st.sampled_from(["007", "7"])),
    st.tuples(st.just("move"), st.integers(0, 4)),
    st.tuples(st.just("run"), st.booleans(), st.integers(0, 4)),
)


class Crash(BaseException):
    pass


class LoaderInProcess:
    """The real loader, without the half second that its process takes to start."""

    def __init__(self, kind, *arguments, **_):
        self._loader = kind(*arguments)

    def call(self, method, *arguments, **_):
        return getattr(self._loader, method)(*arguments)

    def kill(self):
        pass


@contextmanager
def crashing_at(write):
    count, publish = itertools.count(), Disk.publish

    def publish_or_crash(*arguments):
        if next(count) >= write:
            raise Crash
        publish(*arguments)

    with mock.patch.object(Disk, "publish", publish_or_crash):
        yield


class World:
    def __init__(self, folder, model, expected):
        self.folder, self.model, self.expected = folder, model, expected
        self.root, self.store, self.clock = folder / "root-0", folder / "store", itertools.count(1)
        self.files, self.new_labels = {}, {}  # path -> content, and path -> label
        self.stored = {}  # path -> content, label
        self.labels_ever = defaultdict(set)  # by path, and by content
        for n in range(5):
            self.write(f"a/{n}.jpg", n)

    def write(self, path, content):
        os.utime(put(self.root / path, content), (0, next(self.clock)))
        self.files[path] = content

    def delete(self, path):
        if self.files.pop(path, None) is not None:
            (self.root / path).unlink()

    def relabel(self, path, label):
        self.new_labels[path] = label

    def move(self, crash_at):
        self.run(True, 0)
        self.root = self.root.rename(self.folder / f"root-{next(self.clock)}")
        self.run(False, crash_at)

    def run(self, prune, crash_at):
        """A run that crashes at that write, if it makes so many, and then the same run to its end."""
        table = "".join(f"{path},{label}\n" for path, label in self.new_labels.items())
        labels = put(self.folder / "labels.csv", f"path,label\n{table}") if table else None
        options = {"out": self.store, "model": self.model, "labels": labels, "prune": prune, "precision": "float32"}
        try:
            with crashing_at(crash_at):
                encode_images(self.root, **options)
        except Crash:
            assert not Store.find(self.store) or verify(self.store).faults == {}
        assert encode_images(self.root, **options).failed == 0
        self.check(prune)

    def check(self, pruned):
        store = Store.open(self.store)
        rows = [row for part in store.parts for row in store.read(part, store.columns).to_pylist()]
        found = {row["path"]: row for row in rows}
        assert [row["uri"] for row in rows] == [f"{self.root}/{path}" for path in found]  # so no path is there twice

        # With so many copies, the store may choose among equals. test_work_histories is exact, on distinct pictures.
        deleted = {path: self.stored[path] for path in self.stored.keys() - self.files.keys()}
        for path, content in self.files.items():
            is_same = self.stored.get(path, [None])[0] == content
            allowed = (
                {self.new_labels[path]}
                if path in self.new_labels
                else self.labels_ever[content] | self.labels_ever[path] | {None}
                if not is_same or not self.stored[path][1]
                else self.labels_ever[content]
            )
            assert found[path]["label"] in allowed
            np.testing.assert_allclose(found[path]["embedding"], self.expected[content], atol=1e-5)
        added = {content for path, content in self.files.items() if self.stored.get(path, [None])[0] != content}
        kept = set() if pruned else {path for path, (content, _) in deleted.items() if content not in added}
        assert kept <= found.keys() - self.files.keys() <= (set() if pruned else deleted.keys())
        self.stored = {
            path: (self.files.get(path, deleted.get(path, [None])[0]), row["label"]) for path, row in found.items()
        }
        for path, (content, label) in self.stored.items():
            self.labels_ever[path].add(label)
            self.labels_ever[content].add(label)
        self.new_labels = {}


def test_every_history_leaves_the_store_that_it_should(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr("embedstore.formats.store.writer.PART_ROWS", 3)
    monkeypatch.setattr("embedstore.encoding.workers.loaders.Child", LoaderInProcess)
    for content in range(6):
        put(tmp_path / "all" / f"{content}.jpg", image_bytes(content))
    encode_images(tmp_path / "all", out=tmp_path / "once", model=tiny_model, precision="float32")
    once = Store.open(tmp_path / "once")
    expected = {int(row["path"][0]): row["embedding"] for part in once.scan(once.columns) for row in part.to_pylist()}

    @settings(
        max_examples=40,
        deadline=None,
        derandomize=True,
        database=None,
        phases=["generate"],
        suppress_health_check=list(HealthCheck),
    )
    @given(st.lists(STEPS, min_size=6, max_size=16))
    def play(history):
        world = World(Path(tempfile.mkdtemp(dir=tmp_path)), tiny_model, expected)
        for name, *arguments in [("run", False, 9), *history, ("run", True, 1)]:
            getattr(world, name)(*arguments)
        shutil.rmtree(world.folder)

    play()
