"""Measures what layer vectors add to the time of encode-images, and to the size of a store.

They add less than two whole runs differ by chance. So the added steps are timed alone, and compared with one run.
"""

import argparse
import tempfile
import timeit
from collections.abc import Callable
from pathlib import Path

import pyarrow.parquet as pq
import torch

import embedstore
from embedstore.formats.store.extras import LAYERS
from embedstore.formats.store.layers import layer_vectors
from embedstore.models.checkpoint import DEFAULT_MODEL
from embedstore.models.networks.vision import _layer_vectors
from embedstore.tables.parquet import serialise
from pipelines.report import machine, print_table

BATCH = 16  # images, as on a CPU
REPEATS = 20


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--tokens", type=int, default=196, help="of an image, in that model")
    options = parser.parse_args()
    print(machine())
    with tempfile.TemporaryDirectory() as work:
        measure(options.images, options.model, options.tokens, Path(work) / "store")


if __name__ == "__main__":
    main()
