"""Times a warm call on one image, by Classifier and by transformers' zero-shot pipeline, in interleaved rounds."""

import argparse
import time
from collections import defaultdict
from pathlib import Path

import transformers

import embedstore
from embedstore.models.checkpoint import DEFAULT_MODEL
from embedstore.prompts.imagenet import imagenet_names
from pipelines.bench.inputs import jpegs_in
from pipelines.report import machine, print_table, spread

WARM_UP_CALLS = 3
TIMED_CALLS = 20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, help="a folder of JPEGs")
    options = parser.parse_args()
    print(machine())

    names = [f"{name} {number}" for number, name in enumerate(imagenet_names())]  # two of the names occur twice
    pipeline = transformers.pipeline("zero-shot-image-classification", DEFAULT_MODEL)
    calls = {
        "transformers' pipeline, 10 classes": lambda path: pipeline(str(path), candidate_labels=names[:10]),
        "Classifier, 10 classes": embedstore.Classifier(classes=names[:10], templates="single").predict,
        "Classifier, 1,000 classes": embedstore.Classifier(classes=names, templates="single").predict,
    }
    milliseconds = defaultdict(list)
    for path in jpegs_in(options.images, WARM_UP_CALLS + TIMED_CALLS):
        for name, call in calls.items():
            started = time.perf_counter()
            call(path)
            milliseconds[name].append(1000 * (time.perf_counter() - started))

    rows = [[name, spread(times[WARM_UP_CALLS:], 0)] for name, times in milliseconds.items()]
    print_table([f"One image, {TIMED_CALLS} calls", "Milliseconds"], rows)


if __name__ == "__main__":
    main()
