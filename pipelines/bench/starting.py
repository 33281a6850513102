"""Measures how long a user waits for one answer: whole commands, from their start, in interleaved rounds."""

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
PIPELINE_SCRIPT = f"""
import glob, sys, transformers
pipeline = transformers.pipeline("zero-shot-image-classification", "{DEFAULT_MODEL}")
print(pipeline(glob.glob(sys.argv[1] + "/*"), candidate_labels={CLASSES}))
"""


def copy_photos(images: Path, count: int, folder: Path) -> Path:
    """Copies `count` of the JPEGs into a new folder, and returns it."""
    folder.mkdir()
    for path in jpegs_in(images, count):
        shutil.copy(path, folder)
    return folder


def time_commands(images: Path, work: Path) -> dict[str, float]:
    """Runs each command once, and returns its seconds. Commands that name the same cache share it. It starts empty."""

    def run(*arguments: object, cache: str) -> float:
        os.environ["EMBEDSTORE_CACHE"] = str(work / f"{cache}-cache")
        return measure("-m", "embedstore", *arguments).seconds

    five_photos = copy_photos(images, 5, work / "5")
    sixteen_photos = copy_photos(images, 16, work / "16")
    classes = [f"--class={name}" for name in CLASSES]
    store = work / "store"
    return {
        "transformers' pipeline, 5 photos and 4 classes": measure("-c", PIPELINE_SCRIPT, five_photos).seconds,
        "predict, the same, empty cache": run("predict", five_photos, *classes, cache="predict"),
        "predict again": run("predict", five_photos, *classes, cache="predict"),
        "encode-images, 16 photos": run("encode-images", sixteen_photos, "--out", store, cache="encode"),
        f"the same with {OPEN_CLIP_MODEL}": run(
            "encode-images", sixteen_photos, "--out", work / "other", "--model", OPEN_CLIP_MODEL, cache="open-clip"
        ),
        "search, empty cache": run("search", store, "a red bicycle", cache="search"),
        "search, a new text": run("search", store, "a dog on a beach", cache="search"),
        "search, a cached text": run("search", store, "a dog on a beach", cache="search"),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, help="a folder of JPEGs")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print(machine())

    times_by_command = defaultdict(list)
    for _ in range(options.rounds):
        with tempfile.TemporaryDirectory() as work:
            for command, seconds in time_commands(options.images, Path(work)).items():
                times_by_command[command].append(seconds)
    rows = [[command, spread(times)] for command, times in times_by_command.items()]
    print_table(["Command", "Seconds"], rows)


if __name__ == "__main__":
    main()
