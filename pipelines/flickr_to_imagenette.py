"""Train a small CLIP on Flickr8k, then classify Imagenette zero-shot with one prompt and with 80."""

import argparse
import logging
import time
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import embedstore
from embedstore.cli.tuning import tune_process
from pipelines.report import machine, print_table

# One prompt, 80 prompts: the experiment that this project began with, in one run that trained the backbones too.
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
SYNSETS = ["n01440764", "n02102040", "n02979186", "n03000684", "n03028079"]
SYNSETS += ["n03394916", "n03417042", "n03425413", "n03445777", "n03888257"]
PROMPTS = {"one": {"template": ["A photo of a {label}"]}, "eighty": {"templates": "openai-80"}}


def zero_shot(imagenette: Path, model: Path | None, work: Path) -> np.ndarray:
    """Accuracy in percent [the classes and All, one prompt and 80]. The folders may be named either way."""
    embedstore.encode_images(imagenette, out=work / "store", model=model, labels="folders")
    ids = SYNSETS if (imagenette / SYNSETS[0]).is_dir() else list(ORIGINAL)[:-1]
    (work / "classes.csv").write_text("id,name\n" + "".join(f"{a},{b}\n" for a, b in zip(ids, ORIGINAL, strict=False)))
    columns = []
    for name, prompts in PROMPTS.items():
        index, predictions = work / name, work / f"{name}.parquet"
        embedstore.build_prototypes(
            store=work / "store", classes=work / "classes.csv", average="raw", out=index, **prompts
        )
        embedstore.classify(work / "store", index=index, out=predictions)
        result = embedstore.evaluate(predictions)
        by_name = {row["name"]: row["accuracy"] for row in result.classes.to_pylist()}
        by_name["All"] = result.overall["top1"][0].as_py()
        columns.append([100 * by_name[name] for name in ORIGINAL])
    return np.array(columns).T


def mean_and_range(values: np.ndarray, sign: str = "") -> str:
    return f"{values.mean():{sign}.1f} ({values.min():{sign}.1f} to {values.max():{sign}.1f})"


def draw(scores: np.ndarray, file: Path) -> None:
    axes, places = (figure := Figure((9, 4), layout="constrained")).subplots(), np.arange(len(ORIGINAL))
    for n, (title, colour) in enumerate({"one prompt": "#9ca3af", "80 prompts": "#2563eb"}.items()):
        mean, x = scores[..., n].mean(0), places + 0.4 * n - 0.2
        errors = np.abs([scores[..., n].min(0) - mean, scores[..., n].max(0) - mean])
        axes.bar(x, mean, 0.38, yerr=errors, color=colour, label=f"{title}: mean and range of {len(scores)} seeds")
        axes.plot(x, [row[n] for row in ORIGINAL.values()], "D", color="#f59e0b", label="the original run" * n)
    axes.set_xticks(places, list(ORIGINAL), rotation=25, ha="right")
    axes.set(ylabel="top-1 on Imagenette, %", ylim=(0, 100))
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(file, dpi=100)


def main(options: argparse.Namespace) -> None:
    print(machine(), flush=True)
    captions, runs = options.captions or next(options.flickr8k.rglob("Flickr8k.token.txt")), []
    imagenette = options.imagenette / "val" if (options.imagenette / "val").is_dir() else options.imagenette
    for seed in range(options.seeds):
        started, work = time.perf_counter(), options.work / f"seed-{seed}"
        frozen = not options.train_backbones
        summary = embedstore.train(
            options.flickr8k, captions=captions, out=work / "model", seed=seed, freeze_backbones=frozen
        )
        runs.append(zero_shot(imagenette, work / "model", work))
        minutes, (one, eighty) = (time.perf_counter() - started) / 60, runs[-1][-1]
        print(
            f"Seed {seed}: epoch {summary.best_epoch}, {one:.1f} and {eighty:.1f}, in {minutes:.1f} minutes", flush=True
        )

    scores = np.array(runs)  # [seeds, classes, prompts]
    rows = [
        [
            name,
            one,
            eighty,
            f"{eighty - one:+.1f}",
            *map(mean_and_range, ours.T),
            mean_and_range(ours[:, 1] - ours[:, 0], "+"),
        ]
        for (name, (one, eighty)), ours in zip(ORIGINAL.items(), scores.swapaxes(0, 1), strict=True)
    ]
    print_table(["Class", "Original: one prompt", "80", "Difference", "Here: one prompt", "80", "Difference"], rows)
    draw(scores, options.work / "ensembling.png")
    print(f"\nChart: {options.work / 'ensembling.png'}", flush=True)
    print(
        "The default pretrained model: {:.1f} and {:.1f}".format(
            *zero_shot(imagenette, None, options.work / "default")[-1]
        )
    )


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
