"""Measures what layer vectors add to the time of encode-images and of classify, and to the size of a store.

They add less to encoding than two whole runs differ by chance. So its added steps are timed alone, and compared with
one run.
"""

import argparse
import tempfile
import timeit
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import torch

import embedstore
from embedstore.classification.sampling import sample
from embedstore.formats.index import Index, write_index
from embedstore.formats.layer_classifier import LayerClassifier
from embedstore.formats.store.extras import LAYERS
from embedstore.formats.store.layers import layer_vectors
from embedstore.formats.store.reader import Snapshot
from embedstore.formats.store.rows import to_table
from embedstore.formats.store.writer import Writer, lock_store
from embedstore.learning.layer_features import transform_for
from embedstore.models.checkpoint import DEFAULT_MODEL
from embedstore.models.networks.vision import _layer_vectors
from embedstore.tables.parquet import serialise
from embedstore.vectors import from_column, unit
from pipelines.bench.search import made_up_row
from pipelines.report import machine, print_table

BATCH = 16  # images, as on a CPU
REPEATS = 20
PART_ROWS = 16_384
CLASSIFIED_ROWS = 8 * PART_ROWS
TEMPERATURE = 0.01


def best_seconds(step: Callable[[], object]) -> float:
    return min(timeit.repeat(step, number=1, repeat=REPEATS))


def bytes_in(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def measure(images: Path, model: str, tokens: int, store: Path) -> None:
    """Encodes the images into a new store, and prints both costs for each image."""
    summary = embedstore.encode_images(images, out=store, model=model)
    model_seconds = summary.seconds["model"] / summary.encoded
    sidecar = pq.read_table(store / LAYERS.folder)
    vectors, _ = layer_vectors(sidecar[LAYERS.column])
    stream = torch.randn(BATCH, tokens, vectors.shape[1])

    added_seconds = {
        "Normalising and averaging": best_seconds(lambda: _layer_vectors(stream, None)) / BATCH,
        "Packing": best_seconds(lambda: LAYERS.pack(vectors)) / len(vectors),
        "Serialising": best_seconds(lambda: serialise(sidecar)) / len(vectors),
    }
    steps = {"The model": model_seconds, **added_seconds, "All that is added": sum(added_seconds.values())}
    rows = [[name, f"{seconds * 1e6:,.0f}", f"{seconds / model_seconds:.2%}"] for name, seconds in steps.items()]
    print_table(["Step", "µs an image", "Share of the model's time"], rows)

    added_bytes = bytes_in(store / LAYERS.folder) / len(vectors)
    other_bytes = bytes_in(store) / len(vectors) - added_bytes
    print(f"\n{added_bytes:,.0f} bytes an image on top of {other_bytes:,.0f}: {added_bytes / other_bytes:.1%} more")


def write_store(real: Snapshot, root: Path) -> None:
    """Writes CLASSIFIED_ROWS rows, whose vectors are a real store's with some noise."""
    real_rows = sample(real, PART_ROWS)
    embeddings = from_column(real_rows["embedding"])
    layers, _ = layer_vectors(real_rows[LAYERS.column])
    random = np.random.default_rng(0)
    with lock_store(str(root)) as lock, Writer(str(root), real.space, lock) as writer:
        for numbers in np.array_split(np.arange(CLASSIFIED_ROWS), CLASSIFIED_ROWS // PART_ROWS):
            originals = numbers % len(real_rows)
            noise = random.standard_normal((len(numbers), embeddings.shape[1]), np.float32)
            vectors = unit(embeddings[originals] + 0.01 * noise)
            values = LAYERS.pack(layers[originals] * random.uniform(0.9, 1.1, layers[originals].shape))
            rows = map(made_up_row, numbers.tolist(), vectors)
            rows = [row | {LAYERS.column: value} for row, value in zip(rows, values, strict=True)]
            writer.append(to_table(rows, writer.schema))


def random_index(store: Snapshot, class_count: int) -> Index:
    """Returns an index with both classifiers. What they answer makes no difference to the time."""
    transform = transform_for(sample(store, PART_ROWS))
    dimension = store.space.dimension
    joined = unit(np.random.default_rng(0).normal(size=(class_count, dimension + transform.axes.shape[1])))
    ids = [str(number) for number in range(class_count)]
    bias = np.zeros(class_count, np.float32)
    layered = LayerClassifier(transform, joined, bias, TEMPERATURE)
    prototypes = unit(joined[:, :dimension])
    return Index(store.space, ids, ids, prototypes, bias, bias.astype(bool), [], TEMPERATURE, layered=layered)


def measure_classify(real_store: Path, work: Path) -> None:
    """Prints the time of `classify` by an index that sees the middle layer, and by one that does not."""
    store = work / "large"
    write_store(Snapshot.open(real_store), store)
    classify = partial(embedstore.classify, store, index=work / "index", out=work / "predictions.parquet")
    rows = []
    for class_count in (10, 100, 1000):
        index = random_index(Snapshot.open(store), class_count)
        seconds = []
        for version in (replace(index, layered=None), index):
            write_index(version, work / "index")
            seconds.append(min(timeit.repeat(classify, number=1, repeat=3)))
        without, with_layers = seconds
        rows.append([class_count, f"{without:.2f}", f"{with_layers:.2f}", f"{with_layers / without:.2f}"])
    print_table([f"Classes, on {CLASSIFIED_ROWS:,} rows", "Without, s", "With layers, s", "Ratio"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--tokens", type=int, default=196, help="of an image, in that model")
    options = parser.parse_args()
    print(machine())
    with tempfile.TemporaryDirectory() as work:
        measure(options.images, options.model, options.tokens, Path(work) / "store")
        measure_classify(Path(work) / "store", Path(work))


if __name__ == "__main__":
    main()
