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

FILES, MEMBERS = ["a/0.jpg", "a/1.jpg", "b/2.jpg"], ["3.jpg", "4.jpg"]
CONTAINER, MANIFEST, FOLDERS, FILE, CORRECTION = range(5)
IMAGE, LABEL = st.sampled_from(FILES + MEMBERS), st.sampled_from(["a", "b", "7"])
STEPS = st.one_of(
    st.tuples(st.sampled_from(["review", "label", "encode_with_file"]), IMAGE, LABEL),
    st.tuples(st.sampled_from(["encode_manifest", "predict_manifest"]), st.sampled_from(FILES), LABEL),
    st.tuples(st.just("repack"), LABEL),
    st.tuples(st.sampled_from(["encode_with_folders", "label_by_folders", "prune"])),
)


class World:
    def __init__(self, root, model, index):
        self.root, self.store, self.model, self.index, self.clock = (
            root,
            root / "store",
            model,
            index,
            itertools.count(1),
        )
        self.labels = {}  # path -> label, origin
        for n, path in enumerate(FILES):
            put(root / "photos" / path, n)
        self.repack("7")

    def offer(self, path, label, origin):
        if origin >= self.labels.get(path, (None, -1))[1]:
            self.labels[path] = label, origin

    def encode(self, *sources, **options):
        sources = sources or [self.root / "photos", self.root / "a.tar"]
        embedstore.encode_images(sources, out=self.store, model=self.model, precision="float32", **options)

    def table(self, path, label):
        return put(self.root / "table.csv", f"path,label\n{path},{label}")

    def uri(self, path):
        return f"{self.root}/{'photos/' if path in FILES else 'a.tar#'}{path}"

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
        embedstore.label(self.store, "folders") if by_label else self.encode(labels="folders")
        for path in FILES:
            self.offer(path, path[0], FOLDERS)

    def label_by_folders(self):
        self.encode_with_folders(by_label=True)

    def prune(self):
        self.encode(prune=True)

    def check(self):
        expected, out = {path: self.labels.get(path, [None])[0] for path in FILES + MEMBERS}, self.root / "p.parquet"

        def seen(table):
            return dict(zip(table["path"].to_pylist(), table["label"].to_pylist(), strict=True))

        others = {path: label for path, label in expected.items() if label != "a"}
        embedstore.classify(self.store, index=self.index, out=out, where="label IS DISTINCT FROM 'a'")
        assert seen(pq.read_table(out)) == others
        searcher, query = embedstore.Searcher(self.store), [[1.0] * 32]
        assert seen(searcher.search(query)) == expected
        assert seen(searcher.search(query, where="label IS DISTINCT FROM 'a'")) == others
        assert seen(embedstore.sql("FROM embeddings", store=self.store)) == expected
        given = embedstore.sql("FROM embeddings", store=self.store, labels=self.table("4.jpg", "x"))
        assert seen(given) == expected | {"4.jpg": "x"}
        assert embedstore.info(self.store).labels == Counter(filter(None, expected.values()))
        mine = {path: label for path, (label, origin) in self.labels.items() if origin >= FILE and label != "a"}
        assert {row["path"]: row["user_label"] for row in pq.read_table(out).to_pylist() if row["user_label"]} == mine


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
