"""Compares the bare name, one prompt, a context prompt and the ensembles, on any folder of class folders."""

import argparse
from pathlib import Path

import embedstore
from embedstore.cli.evaluation import show_evaluation


def main(options: argparse.Namespace) -> None:
    """Classifies the images with each choice of prompts, and prints the evaluations side by side."""
    store = options.work / "store"
    embedstore.encode_images(options.images, out=store, model=options.model, labels="folders")
    choices = {
        "bare": {"templates": "bare"},
        "single": {"templates": "single"},
        "context": {"template": [options.context]},
        "openai-7": {"templates": "openai-7"},
        "openai-80": {"templates": "openai-80"},
    }
    prediction_files = []
    for name, prompts in choices.items():
        index = options.work / name
        predictions = options.work / f"{name}.parquet"
        embedstore.build_prototypes(store=store, classes=options.classes, out=index, **prompts)
        embedstore.classify(store, index=index, out=predictions)
        prediction_files.append(predictions)
    show_evaluation(embedstore.evaluate(prediction_files), "table")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument("--model")
    parser.add_argument("--classes", type=Path, help="default: the folders' names")
    parser.add_argument(
        "--context", default="a photo of a {label}, a type of object", help="say what kind of thing it is"
    )
    parser.add_argument("--work", type=Path, default=Path("build/prompts"))
    main(parser.parse_args())
