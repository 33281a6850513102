"""Measures what the stored code of layer vectors loses, on folders of images that have a subfolder for each class."""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from embedstore.formats.store.extras import LAYERS
from embedstore.formats.store.layers import layer_vectors
from embedstore.images.decode import decode
from embedstore.models.checkpoint import DEFAULT_MODEL, open_checkpoint
from embedstore.models.engine import engine_for
from embedstore.models.image_encoder import ImageEncoder
from embedstore.vectors import Vectors, unit
from pipelines.report import print_table

LABELS_PER_CLASS = 2
DRAWS = 200  # of the labelled images, which are the same for every code


def stored(vectors: Vectors) -> Vectors:
    """Returns the vectors as a store gives them back."""
    restored, _ = layer_vectors(pa.array(LAYERS.pack(vectors)))
    return restored


def linear(vectors: Vectors, bits: int) -> Vectors:
    """Rounds each vector to evenly spaced levels that reach its largest channel."""
    steps = np.abs(vectors).max(1, keepdims=True) / (2 ** (bits - 1) - 1)
    return np.rint(vectors / steps) * steps


CODES: dict[str, Callable[[Vectors], Vectors]] = {
    "float32": lambda vectors: vectors,
    "8 bits": partial(linear, bits=8),
    "stored": stored,
    "6 bits": partial(linear, bits=6),
    "4 bits": partial(linear, bits=4),
}


def unquantised(folder: Path, encoder: ImageEncoder, model: str) -> tuple[Vectors, np.ndarray]:
    """Returns the layer vector and the class of each image in a folder."""
    preprocess = open_checkpoint(model).preprocess
    files = sorted(folder.glob("*/*"))
    pixels = np.stack([decode(file.read_bytes(), preprocess, exact=False).pixels for file in files])
    return encoder.embed(pixels).extras[LAYERS], np.array([file.parent.name for file in files])


def few_shot_accuracy(vectors: Vectors, labels: np.ndarray) -> float:
    """Returns the top-1, in percent, of the nearest mean of a few standardised vectors of each class."""
    features = unit((vectors - vectors.mean(0)) / vectors.std(0).clip(min=1e-9))
    names, classes = np.unique(labels, return_inverse=True)
    members = [np.flatnonzero(classes == number) for number in range(len(names))]
    random = np.random.default_rng(0)
    accuracies = []
    for _ in range(DRAWS):
        labelled = np.stack([random.choice(rows, LABELS_PER_CLASS, replace=False) for rows in members])
        predictions = (features @ unit(features[labelled].mean(1)).T).argmax(1)
        accuracies.append(np.delete(predictions == classes, labelled.ravel()).mean())
    return 100 * float(np.mean(accuracies))


def measure(vectors: Vectors, labels: np.ndarray) -> list[str]:
    """Returns for each code the accuracy, and in brackets the RMS error in standard deviations of each channel."""
    cells = []
    for code in CODES.values():
        restored = code(vectors)
        errors = (restored - vectors) / vectors.std(0)
        cells.append(f"{few_shot_accuracy(restored, labels):.1f} ({np.sqrt(np.mean(errors**2)):.2f})")
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", type=Path, nargs="+")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    options = parser.parse_args()

    checkpoint = open_checkpoint(options.model).with_extras([LAYERS])
    encoder = ImageEncoder(checkpoint, engine_for(checkpoint, "auto", "auto", fast=False))
    rows = [[folder.name, *measure(*unquantised(folder, encoder, options.model))] for folder in options.folders]
    print_table(["Images", *CODES], rows)


if __name__ == "__main__":
    main()
