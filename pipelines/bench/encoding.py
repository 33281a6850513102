"""Measures the images a second of embedstore and its peers, on the same images and model, in interleaved rounds."""

import argparse
import json
import shutil
import statistics
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from embedstore.models.checkpoint import DEFAULT_MODEL, open_checkpoint
from pipelines.bench import inputs
from pipelines.bench.contenders import CONTENDERS, RUNTIMES
from pipelines.bench.processes import measure
from pipelines.bench.rounds import run_interleaved
from pipelines.report import BLUE, GREY, machine, print_table, spread

DEFAULT_CONTENDERS = [
    "plain loop",
    "zero-shot pipeline",
    "tuned script",
    "embedstore",
    "embedstore --fast",
    "model alone",
]

# These get only the first images.
SLOW_CONTENDERS = ("plain loop", "zero-shot pipeline", "clip-retrieval", "ONNX Runtime")

# The images from which NNCF chooses its int8 scales.
CALIBRATION_IMAGES = 96


@dataclass(frozen=True)
class Run:
    """Holds the measurements of one process of one contender."""

    steady_rate: float  # images/s after the first quarter, which is the warm-up
    overall_rate: float  # images/s from the start of the process to its end
    seconds: float
    megabytes: float
    stages: dict[str, float]  # seconds
    vectors: np.ndarray


def link_images(paths: list[Path], folder: Path) -> Path:
    """Makes a new folder of links to the images, numbered in their order, and returns it."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    for number, path in enumerate(paths):
        (folder / f"{number:07}.jpg").symlink_to(path.resolve())
    return folder


def run_contender(name: str, images: Path, options: argparse.Namespace) -> Run:
    """Runs a contender on a folder of images, in a process of its own."""
    model = options.model
    python = sys.executable
    if name == "clip-retrieval":
        model = options.work / "trunk.pt"
        python = options.clip_retrieval
    elif name in RUNTIMES:
        model = options.work / "converted"
        python = options.runtimes
    out = options.work / "run.npz"
    process = measure("-m", "pipelines.bench.contenders", name, model, images, options.device, out, python=python)

    result = np.load(out)
    times, done = result["ticks"].T
    first_warm = np.searchsorted(done, done[-1] / 4)
    warm_seconds = max(times[-1] - times[first_warm], 1e-9)
    return Run(
        steady_rate=(done[-1] - done[first_warm]) / warm_seconds,
        overall_rate=done[-1] / process.seconds,
        seconds=process.seconds,
        megabytes=process.megabytes,
        stages=json.loads(result["stages"].item()),
        vectors=result["vectors"],
    )


def steady_rates(runs: list[Run]) -> list[float]:
    return [run.steady_rate for run in runs]


def format_cosines(vectors: np.ndarray, reference: np.ndarray) -> str:
    """Formats the mean and the worst cosine between the first vectors and those of the reference."""
    vectors = vectors[: len(reference)]
    products = (vectors * reference).sum(axis=1)
    cosines = products / np.linalg.norm(vectors, axis=1) / np.linalg.norm(reference, axis=1)
    return f"{cosines.mean():.5f} / {cosines.min():.5f}"


def print_rates(runs_by_name: dict[str, list[Run]], baseline: str) -> None:
    """Prints each contender's speed and memory, and how close its vectors are to the plain loop's."""
    baseline_rate = statistics.median(steady_rates(runs_by_name[baseline]))
    rows = []
    for name, runs in runs_by_name.items():
        rates = steady_rates(runs)
        ratio = statistics.median(rates) / baseline_rate
        overall_rates = [run.overall_rate for run in runs]
        peak_megabytes = max(run.megabytes for run in runs)
        cosines = ""
        if len(runs[0].vectors) and "plain loop" in runs_by_name:
            cosines = format_cosines(runs[0].vectors, runs_by_name["plain loop"][0].vectors)
        stages = ", ".join(f"{stage} {seconds:.1f}" for stage, seconds in runs[-1].stages.items())
        rows.append(
            [name, spread(rates), f"{ratio:.2f}", spread(overall_rates), f"{peak_megabytes:,.0f}", cosines, stages]
        )
    header = [
        "Program",
        "Steady images/s",
        f"x {baseline}",
        "Whole process",
        "Peak MB",
        "Cosine, mean / worst",
        "Stages, s",
    ]
    print_table(header, rows)


def draw(runs_by_name: dict[str, list[Run]], file: Path, title: str) -> None:
    """Draws a bar for each contender's median speed, with its range."""
    from matplotlib.figure import Figure

    rates = {name: steady_rates(runs) for name, runs in runs_by_name.items() if name != "model alone"}
    names = sorted(rates, key=lambda name: statistics.median(rates[name]))
    medians = np.array([statistics.median(rates[name]) for name in names])
    lowest = np.array([min(rates[name]) for name in names])
    highest = np.array([max(rates[name]) for name in names])
    colours = [BLUE if name.startswith("embedstore") else GREY for name in names]

    figure = Figure((7.5, 0.9 + 0.36 * len(names)), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(names, medians, xerr=[medians - lowest, highest - medians], color=colours)
    axes.bar_label(bars, [f"{median:,.1f}" for median in medians], padding=4)
    axes.set(xlabel="images/s: median and range", title=title)
    axes.margins(x=0.1)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(file, dpi=110)


def describe_hardware(device: str) -> str:
    import torch

    if device == "cpu":
        return machine()
    return f"{torch.cuda.get_device_name(device)}; {machine()}"


def convert_for_runtimes(measured_paths: list[Path], options: argparse.Namespace) -> None:
    """Converts the model for OpenVINO and ONNX Runtime, unless an earlier run has done so."""
    converted = options.work / "converted"
    if (converted / "int8.onnx").exists():
        return
    candidates = measured_paths
    if options.images:  # with real photos, it is calibrated on others than those that are measured
        photos = inputs.jpegs_in(options.images, 4 * CALIBRATION_IMAGES)
        candidates = [path for path in photos if path not in measured_paths]
    calibration = link_images(inputs.evenly_spaced(candidates, CALIBRATION_IMAGES), options.work / "calibration")
    measure("-m", "pipelines.bench.runtimes", options.model, calibration, converted, python=options.runtimes)


def measure_start_up(one_image: Path, options: argparse.Namespace) -> list[list[str]]:
    """Returns the rows of a table of the seconds that a whole process takes for one image."""
    programs = {name: partial(run_contender, name, one_image, options) for name in ("plain loop", "embedstore")}
    rows = []
    for name, runs in run_interleaved(programs, options.rounds + 1).items():
        warm_runs = runs[1:]  # the first round warms the caches
        rows.append([name, spread([run.seconds for run in warm_runs])])
    return rows


def measure_rates(names: list[str], few_images: Path, all_images: Path, options: argparse.Namespace) -> dict:
    """Returns the runs of each contender, and reports each run as it ends."""

    def run_and_report(name: str) -> Run:
        images = few_images if name in SLOW_CONTENDERS else all_images
        run = run_contender(name, images, options)
        print(f"{name}: {run.steady_rate:,.1f} images/s", file=sys.stderr, flush=True)
        return run

    return run_interleaved({name: partial(run_and_report, name) for name in names}, options.rounds)


def main(options: argparse.Namespace) -> None:
    """Prepares the model and the images, runs the contenders, and prints both tables."""
    options.work.mkdir(parents=True, exist_ok=True)
    hardware = describe_hardware(options.device)
    print(hardware, flush=True)
    if options.model == "random":
        options.model = inputs.random_model(options.work / "model")
    options.model = open_checkpoint(str(options.model)).folder

    if options.images:
        paths = inputs.jpegs_in(options.images, options.count)
    else:
        paths = inputs.distinct_images(options.work / "made-up", options.count)
    few = 64 if options.device == "cpu" else 1024
    one_image = link_images(paths[:1], options.work / "images-1")
    few_images = link_images(paths[:few], options.work / f"images-{few}")
    all_images = link_images(paths, options.work / f"images-{len(paths)}")

    names = list(options.only or DEFAULT_CONTENDERS)
    if options.baseline not in names:
        names.insert(0, options.baseline)
    if options.clip_retrieval:
        inputs.save_as_open_clip(options.model, options.work / "trunk.pt")
        names.append("clip-retrieval")
    if options.runtimes:
        convert_for_runtimes(paths, options)
        names.extend(RUNTIMES)

    start_up_rows = measure_start_up(one_image, options)
    runs_by_name = measure_rates(names, few_images, all_images, options)
    print_rates(runs_by_name, options.baseline)
    print_table(["Program", "Start to one vector, s"], start_up_rows)
    if options.chart:
        processor = hardware.split(";")[0].split(", avx")[0]  # without the versions and the instruction sets
        draw(runs_by_name, options.chart, f"ViT-B/16 on {processor}")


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
