"""Measures how well COCO's boxes are classified among its 80 names: by margin, and beside crops cut by Pillow.

COCO is a copy of github.com/zzowenzz/COCO_Tiny. The margin is chosen on train2017, and the comparison is on val2017.
"""

import argparse
import json
import random
import tempfile
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from PIL import Image

import embedstore
from embedstore.formats.index import read_index
from embedstore.images.crops import MARGIN
from pipelines.report import machine, print_table

MARGINS = (0, 0.1, 0.25, 0.5)
TEMPLATE = "a photo of a {label}"


def sampled(coco: Path, split: str, count: int) -> dict:
    """Returns a split's annotations with only some of its boxes, and only their images."""
    data = json.loads((coco / f"annotations/instances_{split}.json").read_text())
    boxes = random.Random(0).sample([box for box in data["annotations"] if not box["iscrowd"]], count)
    image_ids = {box["image_id"] for box in boxes}
    return data | {"annotations": boxes, "images": [image for image in data["images"] if image["id"] in image_ids]}


def pillow_top1(folder: Path, data: dict, margin: float, index: Path, embedder: embedstore.Embedder) -> float:
    """Returns the accuracy, in percent, on crops that Pillow cuts with a margin."""
    files = {image["id"]: folder / image["file_name"] for image in data["images"]}
    names = {category["id"]: category["name"] for category in data["categories"]}
    crops = []
    for box in data["annotations"]:
        image = Image.open(files[box["image_id"]])
        x, y, width, height = box["bbox"]
        left, top = max(0, x - margin * width), max(0, y - margin * height)
        right, bottom = min(image.width, x + (1 + margin) * width), min(image.height, y + (1 + margin) * height)
        crops.append(image.crop((left, top, max(right, left + 1), max(bottom, top + 1))))
    classes = read_index(index)
    predictions = np.array(classes.ids)[(embedder.images(crops) @ classes.prototypes.T).argmax(1)]
    return 100 * np.mean(predictions == [names[box["category_id"]] for box in data["annotations"]])


def our_top1(folder: Path, data: dict, index: Path, work: Path) -> float:
    """Returns the accuracy, in percent, on the rows of --boxes."""
    (work / "boxes.json").write_text(json.dumps(data))
    files = [folder / image["file_name"] for image in data["images"]]
    embedstore.encode_images(files, out=work / "store", boxes=work / "boxes.json", labels="boxes", layers=False)
    embedstore.classify(work / "store", index=index, out=work / "predictions.parquet")
    rows = pq.read_table(work / "predictions.parquet").to_pylist()
    return 100 * np.mean([row["prediction"] == row["label"] for row in rows])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("coco", type=Path)
    parser.add_argument("--choose-on", type=int, default=80, help="boxes of train2017, or 0")
    parser.add_argument("--compare-on", type=int, default=100, help="boxes of val2017, or 0")
    options = parser.parse_args()

    print(machine())
    embedder = embedstore.Embedder()
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        index = work / "index"
        train = sampled(options.coco, "train2017", options.choose_on)
        names = [category["name"] for category in train["categories"]]
        embedstore.build_prototypes(classes=names, template=[TEMPLATE], out=index)

        if options.choose_on:
            scores = [pillow_top1(options.coco / "train2017", train, margin, index, embedder) for margin in MARGINS]
            rows = [[f"{margin:.0%}", f"{score:.1f}"] for margin, score in zip(MARGINS, scores, strict=True)]
            print_table([f"Margin, {options.choose_on} boxes", "Top-1, %"], rows)
        if options.compare_on:
            images = options.coco / "val2017"
            val = sampled(options.coco, "val2017", options.compare_on)
            rows = [
                ["Cut by Pillow", f"{pillow_top1(images, val, 0, index, embedder):.1f}"],
                [f"--boxes, with its margin of {MARGIN:.0%}", f"{our_top1(images, val, index, work):.1f}"],
            ]
            print_table([f"{options.compare_on} boxes", "Top-1, %"], rows)


if __name__ == "__main__":
    main()
