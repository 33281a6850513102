"""How long a user waits for one answer: whole commands, from the start of the process, in interleaved rounds."""

import argparse
import os
import shutil
import tempfile
from collections import defaultdict
from pathlib import Path

from embedstore.models.checkpoint import DEFAULT_MODEL
from pipelines.bench.inputs import jpegs_in
from pipelines.bench.processes import measure
from pipelines.report import machine, print_table, spread

CLASSES = ["dog", "fish", "church", "truck"]
OPEN_CLIP_MODEL = "timm/ViT-B-16-SigLIP2"
PIPELINE = f"""
import glob, sys, transformers
pipeline = transformers.pipeline("zero-shot-image-classification", "{DEFAULT_MODEL}")
print(pipeline(glob.glob(sys.argv[1] + "/*"), candidate_labels={CLASSES}))
"""


def copied(images: Path, count: int, folder: Path) -> Path:
    folder.mkdir()
    for path in jpegs_in(images, count):
        shutil.copy(path, folder)
    return folder


def one_round(five: Path, sixteen: Path, work: Path) -> dict[str, float]:
    """The seconds of each command. Each group starts with an empty cache."""

    def embedstore(cache: str, *arguments: object) -> float:
        os.environ["EMBEDSTORE_CACHE"] = str(work / cache)
        return measure("-m", "embedstore", *arguments).seconds

    classes = [f"--class={name}" for name in CLASSES]
    store = work / "store"
    return {
        "transformers' pipeline, 5 photos and 4 classes": measure("-c", PIPELINE, five).seconds,
        "predict, the same, empty cache": embedstore("a", "predict", five, *classes),
        "predict again": embedstore("a", "predict", five, *classes),
        "encode-images, 16 photos": embedstore("b", "encode-images", sixteen, "--out", store),
        f"the same with {OPEN_CLIP_MODEL}": embedstore(
            "c", "encode-images", sixteen, "--out", work / "other", "--model", OPEN_CLIP_MODEL
        ),
        "search, empty cache": embedstore("d", "search", store, "a red bicycle"),
        "search, a new text": embedstore("d", "search", store, "a dog on a beach"),
        "search, a cached text": embedstore("d", "search", store, "a dog on a beach"),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, help="a folder of JPEGs")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print(machine())
    times = defaultdict(list)
    for _ in range(options.rounds):
        with tempfile.TemporaryDirectory() as name:
            work = Path(name)
            five, sixteen = (copied(options.images, count, work / str(count)) for count in (5, 16))
            for command, seconds in one_round(five, sixteen, work).items():
                times[command].append(seconds)
    print_table(["Command", "Seconds"], ([command, spread(each)] for command, each in times.items()))
