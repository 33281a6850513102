"""For any model and any folder of class folders: the bare name, one prompt, a context prompt and the ensembles."""

import argparse
from pathlib import Path

import embedstore
from embedstore.cli.evaluation import show_evaluation


def main(options: argparse.Namespace) -> None:
    store, files = options.work / "store", []
    embedstore.encode_images(options.images, out=store, model=options.model, labels="folders")
    choices = {name: {"templates": name} for name in ("bare", "single", "context", "openai-7", "openai-80")}
    for name, prompts in (choices | {"context": {"template": [options.context]}}).items():
        embedstore.build_prototypes(store=store, classes=options.classes, out=options.work / name, **prompts)
        files.append(options.work / f"{name}.parquet")
        embedstore.classify(store, index=options.work / name, out=files[-1])
    show_evaluation(embedstore.evaluate(files), "table")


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
