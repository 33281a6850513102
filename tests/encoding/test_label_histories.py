"""Random histories of labels from every origin. After each step, every reading command agrees with a dictionary."""

import itertools
import os
import tempfile
from collections import Counter
from pathlib import Path

import pyarrow.parquet as pq
from hypothesis import HealthCheck, given, settings, strategies as st
from support import image_bytes, label_on_the_page, put, write_tar
from test_histories import LoaderInProcess

import embedstore

FILES = ["a/0.jpg", "a/1.jpg", "b/2.jpg"]
MEMBERS = ["3.jpg", "4.jpg"]  # of a tar
CONTAINER, MANIFEST, FOLDERS, FILE, CORRECTION = range(5)  # origins, from the lowest rank
IMAGE = st.sampled_from(FILES + MEMBERS)
LABEL = st.sampled_from(["a", "b", "7"])
STEPS = st.one_of(
    st.tuples(st.sampled_from(["review", "label", "encode_with_file"]), IMAGE, LABEL),
    st.tuples(st.sampled_from(["encode_manifest", "predict_manifest"]), st.sampled_from(FILES), LABEL),
    st.tuples(st.just("repack"), LABEL),
    st.tuples(st.sampled_from(["encode_with_folders", "label_by_folders", "prune"])),
)


class World:
    """A folder, a tar and their store, beside the label that each image should have."""

    def __init__(self, root, model, index):
        self.root = root
        self.store = root / "store"
        self.model = model
        self.index = index
        self.clock = itertools.count(1)
        self.labels = {}  # path -> label, origin
        for n, path in enumerate(FILES):
            put(root / "photos" / path, n)
        self.repack("7")

    def offer(self, path, label, origin):
        """Applies the rule: a label wins unless the present one outranks it."""
        if origin >= self.labels.get(path, (None, -1))[1]:
            self.labels[path] = label, origin

    def encode(self, *sources, **options):
        sources = sources or [self.root / "photos", self.root / "a.tar"]
        embedstore.encode_images(sources, out=self.store, model=self.model, precision="float32", **options)

    def table(self, path, label):
        return put(self.root / "table.csv", f"path,label\n{path},{label}")

    def uri(self, path):
        prefix = "photos/" if path in FILES else "a.tar#"
        return f"{self.root}/{prefix}{path}"

    def repack(self, label):
        members = {"3.jpg": image_bytes(3), "3.cls": label.encode(), "4.jpg": image_bytes(4)}
        os.utime(write_tar(self.root / "a.tar", members), (0, next(self.clock)))
        self.encode()
        self.offer("3.jpg", label, CONTAINER)

    def review(self, path, label):
        label_on_the_page(self.store, {self.uri(path): label})
        self.offer(path, label, CORRECTION)

    def label(self, path, label):
        embedstore.label(self.store, self.table(path, label))
        old, origin = self.labels.get(path, (None, -1))
        self.offer(path, label, CORRECTION if origin >= FILE and old != label else FILE)

    def encode_with_file(self, path, label):
        self.encode(labels=self.table(path, label))
        self.offer(path, label, FILE)

    def encode_manifest(self, path, label):
        self.encode(self.table(f"photos/{path}", label), prune=True)
        self.offer(path, label, MANIFEST)

    def predict_manifest(self, path, label):
        embedstore.predict(self.table(f"photos/{path}", label), index=self.index, store=self.store)
        self.offer(path, label, MANIFEST)

    def encode_with_folders(self, by_label=False):
        if by_label:
            embedstore.label(self.store, "folders")
        else:
            self.encode(labels="folders")
        for path in FILES:
            self.offer(path, path[0], FOLDERS)

    def label_by_folders(self):
        self.encode_with_folders(by_label=True)

    def prune(self):
        self.encode(prune=True)

    def check(self):
        expected = {path: self.labels.get(path, [None])[0] for path in FILES + MEMBERS}
        out = self.root / "p.parquet"

        def labels_in(table):
            return dict(zip(table["path"].to_pylist(), table["label"].to_pylist(), strict=True))

        others = {path: label for path, label in expected.items() if label != "a"}
        embedstore.classify(self.store, index=self.index, out=out, where="label IS DISTINCT FROM 'a'")
        assert labels_in(pq.read_table(out)) == others
        searcher = embedstore.Searcher(self.store)
        query = [[1.0] * 32]
        assert labels_in(searcher.search(query)) == expected
        assert labels_in(searcher.search(query, where="label IS DISTINCT FROM 'a'")) == others
        assert labels_in(embedstore.sql("FROM embeddings", store=self.store)) == expected
        overlaid = embedstore.sql("FROM embeddings", store=self.store, labels=self.table("4.jpg", "x"))
        assert labels_in(overlaid) == expected | {"4.jpg": "x"}
        assert embedstore.info(self.store).labels == Counter(filter(None, expected.values()))
        by_user = {path: label for path, (label, origin) in self.labels.items() if origin >= FILE and label != "a"}
        predictions = pq.read_table(out).to_pylist()
        assert {row["path"]: row["user_label"] for row in predictions if row["user_label"]} == by_user


def test_every_command_sees_the_labels_that_the_rule_gives(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr("embedstore.formats.store.writer.PART_ROWS", 3)
    monkeypatch.setattr("embedstore.encoding.workers.loaders.Child", LoaderInProcess)
    embedstore.build_prototypes(classes=["a", "b"], templates="bare", model=tiny_model, out=tmp_path / "index")

    @settings(
        max_examples=7,
        deadline=None,
        derandomize=True,
        database=None,
        phases=["generate"],
        suppress_health_check=list(HealthCheck),
    )
    @given(st.lists(STEPS, min_size=8, max_size=14))
    def play(history):
        world = World(Path(tempfile.mkdtemp(dir=tmp_path)), tiny_model, tmp_path / "index")
        for name, *arguments in history:
            getattr(world, name)(*arguments)
            world.check()

    play()
