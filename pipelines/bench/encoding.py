"""Images a second: embedstore beside its peers, on the same images and model, in interleaved rounds."""

import argparse
import json
import shutil
import statistics
import sys
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from embedstore.models.checkpoint import DEFAULT_MODEL, open_checkpoint
from pipelines.bench import inputs
from pipelines.bench.contenders import CONTENDERS, RUNTIMES
from pipelines.bench.processes import measure
from pipelines.report import machine, print_table, spread

USUAL = ["plain loop", "zero-shot pipeline", "tuned script", "embedstore", "embedstore --fast", "model alone"]
SLOW = ("plain loop", "zero-shot pipeline", "clip-retrieval", "ONNX Runtime")  # which get only the first images


@dataclass(frozen=True)
class Run:
    steady: float  # images/s after the first quarter, which is the warm-up
    whole: float  # images/s from the start of the process to its end
    seconds: float
    megabytes: float
    stages: dict[str, float]
    vectors: np.ndarray


def link_images(paths: list[Path], folder: Path) -> Path:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    for n, path in enumerate(paths):
        (folder / f"{n:07}.jpg").symlink_to(path.resolve())
    return folder


def run(name: str, images: Path, options: argparse.Namespace) -> Run:
    model, python, out = options.model, sys.executable, options.work / "run.npz"
    if name == "clip-retrieval":
        model, python = options.work / "trunk.pt", options.clip_retrieval
    elif name in RUNTIMES:
        model, python = options.work / "converted", options.runtimes
    process = measure("-m", "pipelines.bench.contenders", name, model, images, options.device, out, python=python)
    result = np.load(out)
    times, done = result["ticks"].T
    warm = np.searchsorted(done, done[-1] / 4)
    steady = (done[-1] - done[warm]) / max(times[-1] - times[warm], 1e-9)
    stages = json.loads(result["stages"].item())
    return Run(steady, done[-1] / process.seconds, process.seconds, process.megabytes, stages, result["vectors"])


def show(runs: dict[str, list[Run]], baseline: str) -> None:
    def median(name: str) -> float:
        return statistics.median(each.steady for each in runs[name])

    def cosine(vectors: np.ndarray) -> str:
        if not len(vectors) or "plain loop" not in runs:
            return ""
        vectors = vectors[: len(exact := runs["plain loop"][0].vectors)]
        found = (vectors * exact).sum(1) / np.linalg.norm(vectors, axis=1) / np.linalg.norm(exact, axis=1)
        return f"{found.mean():.5f} / {found.min():.5f}"

    print_table(
        [
            "Program",
            "Steady images/s",
            f"x {baseline}",
            "Whole process",
            "Peak MB",
            "Cosine, mean / worst",
            "Stages, s",
        ],
        (
            [
                *(name, spread([run.steady for run in each]), f"{median(name) / median(baseline):.2f}"),
                *(spread([run.whole for run in each]), f"{max(run.megabytes for run in each):,.0f}"),
                cosine(each[0].vectors),
                ", ".join(f"{stage} {seconds:.1f}" for stage, seconds in each[-1].stages.items()),
            ]
            for name, each in runs.items()
        ),
    )


def draw(runs: dict[str, list[Run]], file: Path, title: str) -> None:
    from matplotlib.figure import Figure

    rates = {name: sorted(run.steady for run in each) for name, each in runs.items() if name != "model alone"}
    names = sorted(rates, key=lambda name: statistics.median(rates[name]))
    medians = np.array([statistics.median(rates[name]) for name in names])
    errors = np.abs(np.array([[rates[name][0], rates[name][-1]] for name in names]).T - medians)
    axes = (figure := Figure((7.5, 0.9 + 0.36 * len(names)), layout="constrained")).subplots()
    colours = ["#2563eb" if name.startswith("embedstore") else "#9ca3af" for name in names]
    axes.bar_label(axes.barh(names, medians, xerr=errors, color=colours), [f"{m:,.1f}" for m in medians], padding=4)
    axes.set(xlabel="images/s: median and range", title=title)
    axes.margins(x=0.1)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(file, dpi=110)


def main(options: argparse.Namespace) -> None:
    import torch

    options.work.mkdir(parents=True, exist_ok=True)
    hardware = machine() if options.device == "cpu" else f"{torch.cuda.get_device_name(options.device)}; {machine()}"
    print(hardware, flush=True)
    if options.model == "random":
        options.model = inputs.random_model(options.work / "model")
    options.model, names = open_checkpoint(str(options.model)).folder, options.only or USUAL
    if options.clip_retrieval:
        inputs.as_open_clip(options.model, options.work / "trunk.pt")
        names = [*names, "clip-retrieval"]
    if options.images:
        paths = inputs.jpegs_in(options.images, options.count)
    else:
        paths = inputs.distinct_images(options.work / "made-up", options.count)
    one, some, every = (
        link_images(paths[:n], options.work / f"images-{n}")
        for n in (1, 64 if options.device == "cpu" else 1024, len(paths))
    )
    if options.runtimes:
        names = [*names, *RUNTIMES]
        if not (options.work / "converted/int8.onnx").exists():
            others = (
                [path for path in inputs.jpegs_in(options.images, 4 * 96) if path not in paths]
                if options.images
                else paths
            )
            calibration = link_images(others[:: max(1, len(others) // 96)][:96], options.work / "calibration")
            converting = "pipelines.bench.runtimes", options.model, calibration, options.work / "converted"
            measure("-m", *converting, python=options.runtimes)

    starts, runs = defaultdict(list), defaultdict(list)
    for name in ["plain loop", "embedstore"] * (options.rounds + 1):  # the first pair warms the caches
        starts[name].append(run(name, one, options).seconds)
    for name in list(dict.fromkeys(names)) * options.rounds:
        runs[name].append(run(name, some if name in SLOW else every, options))
        print(f"{name}: {runs[name][-1].steady:,.1f} images/s", file=sys.stderr, flush=True)
    show(runs, options.baseline)
    print_table(["Program", "Start to one vector, s"], ([name, spread(each[1:])] for name, each in starts.items()))
    if options.chart:
        draw(runs, options.chart, f"ViT-B/16 on {hardware.split(';')[0].split(', avx')[0]}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=Path, help="a folder of JPEGs; without it, 500-pixel JPEGs are made up")
    parser.add_argument("--count", type=int, default=256, help="a multiple of 4")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="or `random`, for its architecture without a download")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--only", action="append", choices=CONTENDERS)
    parser.add_argument("--baseline", default="plain loop", choices=CONTENDERS)
    parser.add_argument("--clip-retrieval", metavar="PYTHON", help="the interpreter of a venv that has it")
    parser.add_argument("--runtimes", metavar="PYTHON", help="that of a venv with OpenVINO, NNCF and ONNX Runtime")
    parser.add_argument("--chart", type=Path)
    parser.add_argument("--work", type=Path, default=Path("build/bench"))
    main(parser.parse_args())
