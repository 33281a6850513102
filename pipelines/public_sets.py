"""Loads the public collections that `refine` and `suggest` are measured on, and harder versions of each.

DATA holds COCO_Tiny, and for each other name in SETS a folder with a folder for each class. Run by itself, this
encodes them.
"""

import argparse
import json
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
from PIL import Image

import embedstore
from embedstore.classification.prototype_scores import scores_of
from embedstore.formats.index import Index, read_index
from embedstore.formats.store.extras import LAYERS
from embedstore.formats.store.labels import Origin
from embedstore.formats.store.layers import layer_vectors
from embedstore.formats.store.reader import Snapshot
from embedstore.vectors import to_column

# How many images are taken from each class: as they are, and for the version that is shrunk to 32 pixels, if any.
SETS = {
    "steel": (80, 0),
    "dtd": (50, 25),
    "groceries": (10, 0),
    "imagenette": (50, 30),
    "eurosat": (60, 0),
    "trashnet": (80, 0),
    "brain-mri": (60, 0),
    "dogs": (10, 0),
    "coco-objects": (25, 10),
    "caltech101": (8, 8),
}

# The package's settings were chosen on these sets alone.
CHOSEN_ON = ("steel", "dtd", "dtd-32px", "groceries", "dogs", "imagenette-32px", "caltech101-32px")

# An object of COCO is cut out only if it has this many pixels on both sides.
MIN_OBJECT_SIDE = 48


@dataclass(frozen=True)
class Collection:
    """Holds the vectors and true classes of some images, with a zero-shot index of those classes."""

    index: Index
    vectors: np.ndarray  # [images, dim]
    layers: np.ndarray  # [images, width], from the middle of the network
    classes: np.ndarray  # [images], each a position in `index.ids`

    @property
    def class_count(self) -> int:
        return len(self.index.ids)

    def rows_by_class(self) -> list[np.ndarray]:
        return [np.flatnonzero(self.classes == number) for number in range(self.class_count)]

    def subset(self, rows: np.ndarray) -> "Collection":
        return replace(self, vectors=self.vectors[rows], layers=self.layers[rows], classes=self.classes[rows])

    def split(self, share: float, random: np.random.Generator) -> tuple["Collection", "Collection"]:
        """Returns a random `share` of the images, and the rest."""
        rows = random.permutation(len(self.classes))
        cut = int(share * len(rows))
        return self.subset(rows[:cut]), self.subset(rows[cut:])

    def labelled(self, rows: np.ndarray) -> pa.Table:
        """Returns those rows with their true labels, as the table that a `Learner` takes."""
        return pa.table(
            {
                "content_hash": pa.array(rows).cast(pa.string()),
                "label": pa.array(self.index.ids).take(self.classes[rows]),
                "origin": np.full(len(rows), Origin.FILE),
                "embedding": to_column(self.vectors[rows]),
                LAYERS.column: pa.array(LAYERS.pack(self.layers[rows]), pa.binary()),
            }
        )

    @cached_property
    def table(self) -> pa.Table:
        """All rows, as `labelled` gives them."""
        return self.labelled(np.arange(len(self.classes)))

    def accuracy(self, index: Index, excluded_rows: np.ndarray | None = None) -> float:
        """Returns the percentage of these images that `index` classifies correctly."""
        is_correct = self._is_correct(index)
        if excluded_rows is not None:
            is_correct = np.delete(is_correct, excluded_rows)
        return 100 * float(is_correct.mean())

    def accuracy_by_class(self, index: Index) -> np.ndarray:
        """Returns the percentage of each class's images that `index` classifies correctly."""
        return 100 * np.bincount(self.classes, weights=self._is_correct(index)) / np.bincount(self.classes)

    def with_sizes(self, sizes: np.ndarray, random: np.random.Generator) -> "Collection":
        """Returns a random sample that has up to `sizes[n]` images of class n."""
        sampled_rows = []
        for rows, size in zip(self.rows_by_class(), sizes, strict=True):
            sampled_rows.append(random.permutation(rows)[:size])
        return self.subset(np.concatenate(sampled_rows))

    def variants(self, draws: int) -> Iterator[tuple[str, "Collection"]]:
        """Yields the whole collection, and then `draws` random samples of each harder kind, with the kind's name."""
        count = self.class_count
        largest = np.bincount(self.classes).max()
        yield "whole", self
        for seed in range(draws):
            random = np.random.default_rng(seed)
            for size in (5, 10, 20):
                if size < largest:
                    yield "thinned", self.with_sizes(np.full(count, size), random)

            falling_sizes = np.geomspace(largest, 1, count).astype(int)
            yield "skewed", self.with_sizes(random.permutation(falling_sizes), random)

            is_large = random.permutation(count) < 2  # two classes stay whole, and the others keep one image
            yield "lopsided", self.with_sizes(np.where(is_large, largest, 1), random)

            is_present = random.permutation(count) < 0.3 * count  # the other 70% of the classes have no images
            yield "absent", self.with_sizes(np.where(is_present, largest, 0), random)

    def _is_correct(self, index: Index) -> np.ndarray:
        return scores_of(index, self.table).argmax(1) == self.classes


def load(data: Path, work: Path, name: str, *, degraded: bool = False) -> Collection:
    """Returns one of SETS, and encodes it into `work` on first use. With `degraded`, its images have 32 pixels."""
    folder = work / (f"{name}-32px" if degraded else name)
    store = folder / "store"
    index_folder = folder / "index"
    if not index_folder.exists():
        copy_images(data, name, folder / "images", degraded=degraded)
        embedstore.encode_images(folder / "images", out=store, labels="folders")
        embedstore.build_prototypes(store=store, templates="openai-7", out=index_folder)

    columns = ["path", "label", "embedding", LAYERS.column]
    rows = pa.concat_tables(Snapshot.open(store).scan(columns)).sort_by("path")
    index = read_index(index_folder)
    vectors = np.stack(rows["embedding"].to_numpy())
    layers, _ = layer_vectors(rows[LAYERS.column])
    classes = np.array([index.ids.index(label) for label in rows["label"].to_pylist()])
    return Collection(index, vectors, layers, classes)


def copy_images(data: Path, name: str, out: Path, *, degraded: bool) -> None:
    """Copies the first images of each class of a set to `out`. With `degraded`, it shrinks them to 32 pixels."""
    full_size_count, degraded_count = SETS[name]
    count = degraded_count if degraded else full_size_count
    for class_folder in sorted((data / name).iterdir()):
        target = out / class_folder.name
        target.mkdir(parents=True, exist_ok=True)
        for file in sorted(class_folder.glob("[!.]*"))[:count]:
            if degraded:
                Image.open(file).convert("RGB").resize((32, 32)).save(target / f"{file.stem}.png")
            else:
                shutil.copy2(file, target)


def sets_in(data: Path) -> list[str]:
    """Returns the names of the sets that are present in `data`."""
    return [name for name in SETS if (data / name).exists()]


def load_all(data: Path, work: Path) -> Iterator[tuple[str, Collection]]:
    """Yields each set that is present in `data`, and then its version at 32 pixels if it has one, with their names."""
    for name in sets_in(data):
        yield name, load(data, work, name)
        _, degraded_count = SETS[name]
        if degraded_count:
            yield f"{name}-32px", load(data, work, name, degraded=True)


def cut_out_objects(coco: Path, out: Path) -> None:
    """Saves each annotated object of a COCO set in the folder of its class. That makes a skewed set of many classes."""
    for file in coco.glob("annotations/instances_*.json"):
        instances = json.loads(file.read_text())
        photo_folder = coco / file.stem.removeprefix("instances_")
        class_names = {category["id"]: category["name"] for category in instances["categories"]}
        photos = {image["id"]: photo_folder / image["file_name"] for image in instances["images"]}
        for annotation in instances["annotations"]:
            left, top, width, height = annotation["bbox"]
            if min(width, height) < MIN_OBJECT_SIDE or annotation["iscrowd"]:
                continue
            class_folder = out / class_names[annotation["category_id"]]
            class_folder.mkdir(parents=True, exist_ok=True)
            photo = Image.open(photos[annotation["image_id"]])
            crop = photo.crop((left, top, left + width, top + height))
            crop.convert("RGB").save(class_folder / f"{annotation['id']}.png")


def make_parser(description: str | None) -> argparse.ArgumentParser:
    """Returns a parser with the arguments of every recipe that uses these sets."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path)
    parser.add_argument("--work", type=Path, default=Path("build/collections"))
    return parser


def main() -> None:
    options = make_parser(__doc__).parse_args()
    if not (options.data / "coco-objects").exists():
        cut_out_objects(options.data / "COCO_Tiny", options.data / "coco-objects")
    for name, collection in load_all(options.data, options.work):
        print(name, f"{collection.accuracy(collection.index):.1f}", flush=True)


if __name__ == "__main__":
    main()
