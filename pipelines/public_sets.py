"""The public collections that `refine` and `suggest` are measured on, and harder versions of each.

DATA holds COCO_Tiny, and for each other name in SETS a folder with a folder for each class. Run by itself, this
encodes them.
"""

import argparse
import json
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

import embedstore
from embedstore.formats.index import Index, read_index
from embedstore.formats.store.labels import Origin
from embedstore.learning.linear import Linear
from embedstore.vectors import to_column

# Images taken from each class: as they are, and shrunk to 32 pixels.
SETS = {
    "eurosat": (100, 20),
    "caltech101": (20, 8),
    "dtd": (50, 25),
    "trashnet": (100, 40),
    "coco-objects": (25, 10),
    "imagenette": (50, 30),
}
CHOSEN_ON = ("eurosat", "caltech101", "dtd")  # settings were chosen on these alone


@dataclass(frozen=True)
class Collection:
    index: Index
    vectors: np.ndarray
    classes: np.ndarray

    def only(self, rows: np.ndarray) -> "Collection":
        return replace(self, vectors=self.vectors[rows], classes=self.classes[rows])

    def split(self, share: float, random: np.random.Generator) -> list["Collection"]:
        rows = random.permutation(len(self.classes))
        return [self.only(part) for part in np.split(rows, [int(share * len(rows))])]

    def labelled(self, rows: np.ndarray) -> pa.Table:
        """Those rows, as a `Learner` takes them."""
        labels, origins = pa.array(self.index.ids).take(self.classes[rows]), np.full(len(rows), Origin.FILE)
        columns = [pa.array(rows).cast(pa.string()), labels, origins, to_column(self.vectors[rows])]
        return pa.table(columns, ["content_hash", "label", "origin", "embedding"])

    def accuracy(self, index: Index, but: np.ndarray | None = None) -> float:
        right = Linear(index.prototypes, index.bias)(self.vectors).argmax(1) == self.classes
        return 100 * float(np.delete(right, [] if but is None else but).mean())

    def by_class(self, index: Index) -> np.ndarray:
        right = Linear(index.prototypes, index.bias)(self.vectors).argmax(1) == self.classes
        return 100 * np.bincount(self.classes, right) / np.bincount(self.classes)

    def with_sizes(self, sizes: np.ndarray, random: np.random.Generator) -> "Collection":
        return self.only(
            np.concatenate(
                [random.permutation(np.flatnonzero(self.classes == n))[:size] for n, size in enumerate(sizes)]
            )
        )

    def variants(self, draws: int) -> Iterator[tuple[str, "Collection"]]:
        count, most = len(self.index.ids), np.bincount(self.classes).max()
        yield "whole", self
        for random in map(np.random.default_rng, range(draws)):
            for size in (size for size in (5, 10, 20) if size < most):
                yield "thinned", self.with_sizes(np.full(count, size), random)
            yield "skewed", self.with_sizes(random.permutation(np.geomspace(most, 1, count).astype(int)), random)
            yield "lopsided", self.with_sizes(np.where(random.permutation(count) < 2, most, 1), random)
            yield "absent", self.with_sizes(most * (random.permutation(count) < 0.3 * count), random)


def load(data: Path, work: Path, name: str, *, degraded: bool = False) -> Collection:
    folder = work / (f"{name}-32px" if degraded else name)
    images, store, index = folder / "images", folder / "store", folder / "index"
    if not index.exists():
        for source in sorted((data / name).iterdir()):
            (images / source.name).mkdir(parents=True, exist_ok=True)
            for file in sorted(source.glob("[!.]*"))[: SETS[name][degraded]]:
                if degraded:
                    Image.open(file).convert("RGB").resize((32, 32)).save(images / source.name / f"{file.stem}.png")
                else:
                    shutil.copy2(file, images / source.name)
        embedstore.encode_images(images, out=store, labels="folders")
        embedstore.build_prototypes(store=store, templates="openai-7", out=index)
    rows, prototypes = pq.read_table(store / "embeddings").sort_by("path"), read_index(index)
    return Collection(
        prototypes,
        np.stack(rows["embedding"].to_numpy()),
        np.array([prototypes.ids.index(label) for label in rows["label"].to_pylist()]),
    )


def sets_in(data: Path) -> list[str]:
    return [name for name in SETS if (data / name).exists()]


def cut_out_objects(coco: Path, out: Path) -> None:
    """A skewed set of many classes: each annotated object of a COCO set that is 48 pixels or more on both sides."""
    for file in coco.glob("annotations/instances_*.json"):
        data, folder = json.loads(file.read_text()), coco / file.stem.removeprefix("instances_")
        names = {each["id"]: each["name"] for each in data["categories"]}
        photos = {each["id"]: folder / each["file_name"] for each in data["images"]}
        for each in data["annotations"]:
            left, top, width, height = each["bbox"]
            if min(width, height) >= 48 and not each["iscrowd"]:
                (target := out / names[each["category_id"]]).mkdir(parents=True, exist_ok=True)
                cut = Image.open(photos[each["image_id"]]).crop((left, top, left + width, top + height))
                cut.convert("RGB").save(target / f"{each['id']}.png")


def parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path)
    parser.add_argument("--work", type=Path, default=Path("build/collections"))
    return parser


if __name__ == "__main__":
    options = parser(__doc__).parse_args()
    if not (options.data / "coco-objects").exists():
        cut_out_objects(options.data / "COCO_Tiny", options.data / "coco-objects")
    for degraded in (False, True):
        for name in sets_in(options.data):
            collection = load(options.data, options.work, name, degraded=degraded)
            print(name, "32 px" * degraded, f"{collection.accuracy(collection.index):.1f}", flush=True)
