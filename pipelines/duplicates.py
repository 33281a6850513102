"""Measures `duplicates` on a folder of distinct images, to which resized and re-saved copies of some are added."""

import argparse
import random
import shutil
import tempfile
from collections import Counter
from pathlib import Path

from PIL import Image

import embedstore
from pipelines.report import machine, print_table

COPIES = {"quality 40": (1, 40), "half the size": (0.5, 75), "a quarter of the size": (0.25, 75)}  # scale, quality


def write_copies(originals: list[Path], folder: Path) -> None:
    """Writes one copy of each original, into a subfolder for each kind of copy."""
    for number, file in enumerate(originals):
        kind = list(COPIES)[number % len(COPIES)]
        scale, quality = COPIES[kind]
        image = Image.open(file).convert("RGB")
        (folder / kind).mkdir(exist_ok=True)
        size = round(image.width * scale), round(image.height * scale)
        image.resize(size).save(folder / kind / f"{number}.jpg", quality=quality)


def main(store: str, count: int) -> None:
    originals = sorted(map(Path, embedstore.sql("SELECT uri FROM embeddings", store=store)["uri"].to_pylist()))
    with tempfile.TemporaryDirectory() as work:
        copies = Path(work, "copies")
        copies.mkdir()
        write_copies(random.Random(0).sample(originals, count), copies)
        embedstore.encode_images(copies, out=shutil.copytree(store, f"{work}/store"))
        rows = embedstore.duplicates(f"{work}/store").to_pylist()
    dropped = Counter(
        row["path"].partition("/")[0] if row["source"].endswith("/copies") else "original"
        for row in rows
        if not row["keep"]
    )
    table = [[kind, count // len(COPIES), dropped[kind]] for kind in COPIES]
    print_table(["Images", "Count", "Dropped"], [*table, ["the originals", len(originals), dropped["original"]]])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store", help="of the distinct images, which must be local files")
    parser.add_argument("--count", type=int, default=90, help="of copies, a multiple of three")
    options = parser.parse_args()
    print(machine())
    main(options.store, options.count)
