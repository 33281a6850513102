"""Trains a small CLIP on Flickr8k, then classifies Imagenette zero-shot with one prompt and with 80."""

import argparse
import logging
import time
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import embedstore
from embedstore.cli.tuning import tune_process
from pipelines.report import BLUE, GREY, machine, print_table

# The accuracy with one prompt and with 80, in the experiment that this project began with. That was one run, which
# trained the backbones too.
ORIGINAL = {
    "tench": (0.5, 13.5),
    "English springer": (43.0, 50.4),
    "cassette player": (39.1, 42.2),
    "chain saw": (22.5, 58.2),
    "church": (20.1, 19.3),
    "French horn": (76.1, 79.3),
    "garbage truck": (91.2, 92.5),
    "gas pump": (11.7, 12.2),
    "golf ball": (72.8, 67.0),
    "parachute": (87.9, 87.6),
    "All": (46.4, 52.0),
}
CLASS_NAMES = [name for name in ORIGINAL if name != "All"]

# The WordNet ids of those classes, in the same order.
SYNSETS = [
    "n01440764",
    "n02102040",
    "n02979186",
    "n03000684",
    "n03028079",
    "n03394916",
    "n03417042",
    "n03425413",
    "n03445777",
    "n03888257",
]
PROMPTS = {"one": {"template": ["A photo of a {label}"]}, "eighty": {"templates": "openai-80"}}


def zero_shot(imagenette: Path, model: Path | None, work: Path) -> np.ndarray:
    """Returns the accuracy in percent, as [the classes and then All, one prompt and 80].

    Imagenette's folders may be named by their WordNet id or by their class.
    """
    store = work / "store"
    classes = work / "classes.csv"
    embedstore.encode_images(imagenette, out=store, model=model, labels="folders")
    folders = SYNSETS if (imagenette / SYNSETS[0]).is_dir() else CLASS_NAMES
    lines = [f"{folder},{name}\n" for folder, name in zip(folders, CLASS_NAMES, strict=True)]
    classes.write_text("id,name\n" + "".join(lines))

    columns = []
    for title, prompts in PROMPTS.items():
        index = work / title
        predictions = work / f"{title}.parquet"
        embedstore.build_prototypes(store=store, classes=classes, average="raw", out=index, **prompts)
        embedstore.classify(store, index=index, out=predictions)
        evaluation = embedstore.evaluate(predictions)
        accuracy_by_name = {row["name"]: row["accuracy"] for row in evaluation.classes.to_pylist()}
        accuracy_by_name["All"] = evaluation.overall["top1"][0].as_py()
        columns.append([100 * accuracy_by_name[name] for name in ORIGINAL])
    return np.array(columns).T


def mean_and_range(values: np.ndarray, sign: str = "") -> str:
    """Formats the mean, with the range in brackets. With `sign="+"`, positive numbers get a plus."""
    return f"{values.mean():{sign}.1f} ({values.min():{sign}.1f} to {values.max():{sign}.1f})"


def print_comparison(scores: np.ndarray) -> None:
    """Prints scores of [seeds, classes, prompts] next to those of the original run."""
    rows = []
    for position, (name, (original_one, original_eighty)) in enumerate(ORIGINAL.items()):
        one = scores[:, position, 0]
        eighty = scores[:, position, 1]
        original_cells = [original_one, original_eighty, f"{original_eighty - original_one:+.1f}"]
        our_cells = [mean_and_range(one), mean_and_range(eighty), mean_and_range(eighty - one, "+")]
        rows.append([name, *original_cells, *our_cells])
    print_table(["Class", "Original: one prompt", "80", "Difference", "Here: one prompt", "80", "Difference"], rows)


def draw(scores: np.ndarray, file: Path) -> None:
    """Draws scores of [seeds, classes, prompts] as two bars for each class, and marks the original run on them."""
    figure = Figure((9, 4), layout="constrained")
    axes = figure.subplots()
    ticks = np.arange(len(ORIGINAL))
    for column, (title, colour) in enumerate([("one prompt", GREY), ("80 prompts", BLUE)]):
        accuracies = scores[..., column]  # [seeds, classes]
        mean = accuracies.mean(axis=0)
        error_bars = np.abs([accuracies.min(axis=0) - mean, accuracies.max(axis=0) - mean])
        positions = ticks + 0.4 * column - 0.2
        bar_label = f"{title}: mean and range of {len(scores)} seeds"
        axes.bar(positions, mean, 0.38, yerr=error_bars, color=colour, label=bar_label)

        original = [row[column] for row in ORIGINAL.values()]
        marker_label = "the original run" if column == 1 else ""  # so that it is in the legend once
        axes.plot(positions, original, "D", color="#f59e0b", label=marker_label)
    axes.set_xticks(ticks, list(ORIGINAL), rotation=25, ha="right")
    axes.set(ylabel="top-1 on Imagenette, %", ylim=(0, 100))
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(file, dpi=100)


def main(options: argparse.Namespace) -> None:
    """Trains and scores a model for each seed, and then scores the default pretrained model for comparison."""
    print(machine(), flush=True)
    captions = options.captions or next(options.flickr8k.rglob("Flickr8k.token.txt"))
    imagenette = options.imagenette
    if (imagenette / "val").is_dir():
        imagenette = imagenette / "val"
    frozen = not options.train_backbones

    runs = []
    for seed in range(options.seeds):
        started = time.perf_counter()
        work = options.work / f"seed-{seed}"
        model = work / "model"
        summary = embedstore.train(options.flickr8k, captions=captions, out=model, seed=seed, freeze_backbones=frozen)
        accuracies = zero_shot(imagenette, model, work)
        runs.append(accuracies)
        minutes = (time.perf_counter() - started) / 60
        one, eighty = accuracies[-1]
        print(
            f"Seed {seed}: epoch {summary.best_epoch}, {one:.1f} and {eighty:.1f}, in {minutes:.1f} minutes", flush=True
        )

    scores = np.array(runs)  # [seeds, classes, prompts]
    print_comparison(scores)
    chart = options.work / "ensembling.png"
    draw(scores, chart)
    print(f"\nChart: {chart}", flush=True)
    one, eighty = zero_shot(imagenette, None, options.work / "default")[-1]
    print(f"The default pretrained model: {one:.1f} and {eighty:.1f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("flickr8k", type=Path, help="the folder of its images")
    parser.add_argument("imagenette", type=Path, help="its folder, or that of its validation images")
    parser.add_argument("--captions", type=Path, help="default: Flickr8k.token.txt, somewhere in the first folder")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--train-backbones", action="store_true", help="as the original did; needs a GPU")
    parser.add_argument("--work", type=Path, default=Path("build/flickr8k"))
    logging.basicConfig(format="%(message)s")
    logging.getLogger("embedstore").setLevel(logging.INFO)
    tune_process()
    main(parser.parse_args())
