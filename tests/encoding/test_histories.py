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
from embedstore.formats.store.reader import Snapshot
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
    """Stands for a kill, so no `except Exception` catches it."""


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
    """Makes the write with this number, counted from 0, crash, and every later one."""
    count = itertools.count()
    publish = Disk.publish

    def publish_or_crash(*arguments):
        if next(count) >= write:
            raise Crash
        publish(*arguments)

    with mock.patch.object(Disk, "publish", publish_or_crash):
        yield


class World:
    """A folder and its store, beside what the store should hold. A content is the seed of a picture."""

    def __init__(self, folder, model, expected):
        self.folder = folder
        self.model = model
        self.expected = expected  # content -> vector
        self.root = folder / "root-0"
        self.store = folder / "store"
        self.clock = itertools.count(1)
        self.files = {}  # path -> content
        self.new_labels = {}  # path -> label, for the next run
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
        self.run(prune=True, crash_at=0)
        self.root = self.root.rename(self.folder / f"root-{next(self.clock)}")
        self.run(prune=False, crash_at=crash_at)

    def run(self, prune, crash_at):
        """Encodes with a crash at that write, if there are so many, and then again to the end."""
        table = "".join(f"{path},{label}\n" for path, label in self.new_labels.items())
        labels = put(self.folder / "labels.csv", f"path,label\n{table}") if table else None
        options = {"out": self.store, "model": self.model, "labels": labels, "prune": prune, "precision": "float32"}
        try:
            with crashing_at(crash_at):
                encode_images(self.root, **options)
        except Crash:
            assert not Snapshot.find(self.store) or verify(self.store).faults == {}
        assert encode_images(self.root, **options).failed == 0
        self.check(prune)

    def check(self, pruned):
        """Compares the store with the files, and remembers it for the next check."""
        store = Snapshot.open(self.store)
        rows = [row for part in store.parts for row in store.read(part, store.columns).to_pylist()]
        by_path = {row["path"]: row for row in rows}
        assert [row["uri"] for row in rows] == [f"{self.root}/{path}" for path in by_path]  # so no path is there twice

        for path, content in self.files.items():
            assert by_path[path]["label"] in self.allowed_labels(path, content)
            np.testing.assert_allclose(by_path[path]["embedding"], self.expected[content], atol=1e-5)

        # The row of a deleted file stays until it is pruned, unless it may have moved to a new file.
        deleted = {path: self.stored[path] for path in self.stored.keys() - self.files.keys()}
        added = {content for path, content in self.files.items() if self.stored_content(path) != content}
        kept = set() if pruned else {path for path, (content, _) in deleted.items() if content not in added}
        assert kept <= by_path.keys() - self.files.keys() <= (set() if pruned else deleted.keys())
        self.remember(by_path)

    def stored_content(self, path):
        content, _ = self.stored.get(path, (None, None))
        return content

    def allowed_labels(self, path, content):
        """Returns the labels that a file's row may have.

        With so many copies, the store may choose among equals. test_work_histories is exact, on distinct pictures.
        """
        if path in self.new_labels:
            return {self.new_labels[path]}
        old_content, old_label = self.stored.get(path, (None, None))
        if old_content == content and old_label:
            return self.labels_ever[content]
        return self.labels_ever[content] | self.labels_ever[path] | {None}

    def remember(self, rows_by_path):
        stored = {}
        for path, row in rows_by_path.items():
            content = self.files.get(path, self.stored_content(path))
            stored[path] = content, row["label"]
            self.labels_ever[path].add(row["label"])
            self.labels_ever[content].add(row["label"])
        self.stored = stored
        self.new_labels = {}


def test_every_history_leaves_the_store_that_it_should(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr("embedstore.formats.store.writer.PART_ROWS", 3)
    monkeypatch.setattr("embedstore.encoding.workers.loaders.Child", LoaderInProcess)
    for content in range(6):
        put(tmp_path / "all" / f"{content}.jpg", image_bytes(content))
    encode_images(tmp_path / "all", out=tmp_path / "once", model=tiny_model, precision="float32")
    once = Snapshot.open(tmp_path / "once")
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
