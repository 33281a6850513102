"""A warm call on one image: Classifier beside transformers' zero-shot pipeline, in interleaved rounds."""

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

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, help="a folder of JPEGs")
    print(machine())
    names = [f"{name} {n}" for n, name in enumerate(imagenet_names())]  # two of the names occur twice
    pipeline = transformers.pipeline("zero-shot-image-classification", DEFAULT_MODEL)
    calls = {
        "transformers' pipeline, 10 classes": lambda path: pipeline(str(path), candidate_labels=names[:10]),
        "Classifier, 10 classes": embedstore.Classifier(classes=names[:10], templates="single").predict,
        "Classifier, 1,000 classes": embedstore.Classifier(classes=names, templates="single").predict,
    }
    times = defaultdict(list)
    for path in jpegs_in(parser.parse_args().images, 23):
        for name, call in calls.items():
            started = time.perf_counter()
            call(path)
            times[name].append(1000 * (time.perf_counter() - started))
    print_table(["One image, 20 calls", "Milliseconds"], ([name, spread(each[3:], 0)] for name, each in times.items()))
