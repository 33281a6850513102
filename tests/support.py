"""Pictures to encode, and ways to look at results that do not go through embedstore."""

import io
import json
import os
import subprocess
import sys
import tarfile
import time
import zipfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

SHARED = Path(__file__).parents[2] / "shared" / "data"
ROOT = Path(__file__).parents[1]
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="the public data sets are not beside the checkout")
HOSTILE = '<img src=x onerror="document.title=1">'
COMMAND = [sys.executable, "-m", "embedstore"]
QUIET_CHROMIUM = [
    *("--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"),
    *("--no-first-run", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"),
    *["--no-sandbox"] * (os.geteuid() == 0),
]


def picture(seed, size=(61, 47)):
    blobs = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), np.uint8)
    return Image.fromarray(blobs).resize(size, Image.Resampling.BICUBIC)


def image_bytes(seed, size=(61, 47), format="JPEG"):
    picture(seed, size).save(buffer := io.BytesIO(), format)
    return buffer.getvalue()


def put(path, content):
    """A number stands for that picture."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(
        image_bytes(content) if isinstance(content, int) else content.encode() if isinstance(content, str) else content
    )
    return path


def write_tar(path, members):
    with tarfile.open(put(path, b""), "w:gz" if path.suffix == ".gz" else "w") as archive:
        for name, data in members.items():
            (info := tarfile.TarInfo(f"./{name}")).size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return path


def write_zip(path, members):
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return path


def write_unflagged_zip(path, name, data):
    """With its name in UTF-8 and no flag that says so, as `zip -r` writes it."""
    stand_in = "x" * (len(name.encode()) - 4) + name[-4:]
    return put(path, write_zip(path, {stand_in: data}).read_bytes().replace(stand_in.encode(), name.encode()))


def write_dataset(path, members, labels=None):
    images = [
        {"bytes": data, "path": name} for name, data in (members.items() if isinstance(members, dict) else members)
    ]
    about = {
        "info": {"features": {"image": {"_type": "Image"}, "label": {"names": ["007", "owl"], "_type": "ClassLabel"}}}
    }
    table = pa.table(
        {"image": images, "label": labels or [-1] * len(images)}, metadata={"huggingface": json.dumps(about)}
    )
    pq.write_table(table, path)
    return path


MEMBERS = {"birds/hen.jpg": image_bytes(0), "birds/owl.jpg": image_bytes(1), "foxes/fox.jpg": image_bytes(2)}


def rows(store, folder="embeddings"):
    """As bare DuckDB reads them, by path."""
    import duckdb

    query = f"SELECT * FROM read_parquet('{store}/{folder}/*.parquet', hive_partitioning=false) ORDER BY path, uri"
    with duckdb.connect() as connection:
        return connection.sql(query).to_arrow_table().to_pylist()


def column(store, name, folder="embeddings"):
    found = rows(store, folder)
    assert len({row["uri"] for row in found}) == len(found)
    return [row[name] for row in found]


def labels_of(store):
    found = rows(store)
    assert len({row["uri"] for row in found}) == len(found)
    return {row["path"]: row["label"] for row in found}


def given_labels(store):
    """With those of changes that are not folded in yet."""
    from embedstore import sql

    return dict(
        zip(
            *sql("SELECT path, label FROM embeddings WHERE label IS NOT NULL", store=store).to_pydict().values(),
            strict=True,
        )
    )


def label_on_the_page(store, labels, question="label"):
    """Commits labels by uri as the page does: without the lock, and without folding them in."""
    from embedstore.formats.store.change import About
    from embedstore.formats.store.labelling import offers_of, set_labels
    from embedstore.formats.store.labels import Cells, Origin, Rule
    from embedstore.formats.store.reader import Snapshot

    def offer(rows):
        values = pa.array([labels.get(uri) for uri in rows["uri"].to_pylist()], pa.string())
        return Cells(values, np.where(values.is_valid(), Origin.CORRECTION, Origin.NOBODY).astype(np.int8))

    snapshot = Snapshot.open(store).asking(question)
    set_labels(snapshot, offers_of(snapshot, offer), Rule.ALWAYS, About("page"))


def work_of(store, *columns):
    """By path, the values of those columns as they lie in the files. A column that does not exist is null."""
    beside = {
        row["uri"]: row for file in Path(store).glob("metadata/*.parquet") for row in pq.read_table(file).to_pylist()
    }
    found = [beside.get(row["uri"], {}) | row for row in rows(store)]
    values = {row["path"]: tuple(row.get(name) for name in columns) for row in found}
    return values if len(columns) > 1 else {path: value for path, (value,) in values.items()}


def vectors(store):
    return np.array(column(store, "embedding"), np.float32)


def prototypes(index):
    return np.array(pq.read_table(f"{index}/classes.parquet")["prototype"].to_pylist(), np.float32)


def counts(summary):
    names = ("encoded", "unchanged", "reused", "failed", "relabelled", "moved", "pruned")
    return {name: getattr(summary, name) for name in names if getattr(summary, name)}


def unit(matrix):
    matrix = np.asarray(matrix, np.float64)
    return (matrix / np.linalg.norm(matrix, axis=-1, keepdims=True)).astype(np.float32)


def cosines(a, b):
    return (unit(a) * unit(b)).sum(-1)


def run(*arguments, **options):
    return subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=120, **options)


def command_with_checkpoints(seconds):
    imports = "import embedstore.cli, embedstore.encoding.coordinator as coordinator"
    return [sys.executable, "-c", f"{imports}; coordinator.CHECKPOINT_SECONDS = {seconds}; embedstore.cli.main()"]


def wait_for(condition, seconds=60):
    """Returns the first true result. A plain read of a store may fail during a write, and is tried again."""
    import duckdb

    deadline = time.monotonic() + seconds
    while True:
        with suppress(duckdb.Error):
            if result := condition():
                return result
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)


def stored_count(store):
    return sum(
        pq.read_metadata(pa.BufferReader(part.read_bytes())).num_rows for part in store.glob("embeddings/*.parquet")
    )


def make_store(root, embeddings, labels=None, *, space=None, sources=None, layers=None):
    """A store of given vectors, whose nth image is `{n:06}.jpg`. Any of the `layers` may be None."""
    from embedstore.formats.footer import Space
    from embedstore.formats.store.extras import LAYERS
    from embedstore.formats.store.rows import to_table
    from embedstore.formats.store.writer import Writer, lock_store

    space = space or Space("test", "none", None, embeddings.shape[1])
    records = []
    for n, vector in enumerate(embeddings):
        source, path = sources[n] if sources else "/images", f"{n:06}.jpg"
        records.append(
            {"uri": f"{source}/{path}", "source": source, "path": path, "label": labels[n] if labels else None}
            | {"embedding": vector, "size": 1, "version": "1", "content_hash": f"{n:016x}" * 4}
            | {"width": 1, "height": 1, "encoder": "test"}
        )
        if layers is not None and layers[n] is not None:
            [records[-1][LAYERS.column]] = LAYERS.pack(np.asarray(layers[n])[None])
    with lock_store(str(root)) as lock, Writer(str(root), space, lock) as writer:
        writer.append(to_table(records, writer.schema))
    return root


def make_index(root, matrix, ids=None, *, question="label", bias=None, temperature=0.01, backgrounds=0):
    from embedstore.formats.footer import Space
    from embedstore.formats.index import Index, write_index

    ids = ids or [f"c{n}" for n in range(len(matrix))]
    bias = np.zeros(len(ids), np.float32) if bias is None else bias
    space = Space("test", "none", None, matrix.shape[1])
    is_background = np.arange(len(ids)) >= len(ids) - backgrounds
    write_index(Index(space, ids, ids, matrix, bias, is_background, ["{label}"], temperature, question=question), root)
    return root


class World:
    """Made-up clusters, whose text prototypes point somewhat amiss."""

    def __init__(self, root, sizes, *, spread=0.15, amiss=0.3, seed=0):
        random, self.root = np.random.default_rng(seed), root
        centres = unit(random.normal(size=(len(sizes), 32)))
        self.classes = np.repeat(np.arange(len(sizes)), sizes)
        self.vectors = unit(centres[self.classes] + random.normal(0, spread, (len(self.classes), 32)))
        self.store = make_store(root / "store", self.vectors, [f"c{n}" for n in self.classes])
        self.index = make_index(root / "index", unit(centres + random.normal(0, amiss, centres.shape)), temperature=0.1)

    def labels(self, rows):
        return put(self.root / "labels.csv", "path,label\n" + "".join(f"{n:06}.jpg,c{self.classes[n]}\n" for n in rows))

    def score(self, index, **options):
        from embedstore import classify, evaluate

        classify(self.store, index=index, out=self.root / "p.parquet", **options)
        return evaluate(self.root / "p.parquet")

    def top1(self, index):
        return self.score(index).overall["top1"][0].as_py()
