"""How fast images reach a model that costs next to nothing: the whole job, its serial part, and each stage."""

import argparse
import hashlib
import io
import multiprocessing
import shutil
import statistics
import tarfile
import tempfile
import time
from collections import defaultdict
from functools import partial
from pathlib import Path

from PIL import Image

import embedstore
from embedstore.cli.tuning import tune_process
from embedstore.images.decode import decode
from embedstore.models.checkpoint import open_checkpoint
from embedstore.resources import usable_cores
from pipelines.bench import inputs
from pipelines.bench.processes import measure
from pipelines.report import machine, print_table, spread


def steady(ticks: list[tuple[float, int]]) -> float:
    """Images a second after the first quarter, which is the warm-up. `ticks` are times and images done."""
    end, total = ticks[-1]
    start, done = next(tick for tick in ticks if tick[1] >= total / 4)
    return (total - done) / (end - start)


def whole_job(source: Path | str, model: Path | str | None, device: str = "cpu") -> float:
    ticks = []
    with tempfile.TemporaryDirectory() as store:
        embedstore.encode_images(
            source,
            out=store,
            model=model,
            device=device,
            progress=lambda done, _: ticks.append((time.perf_counter(), done)),
        )
    return steady([*ticks, (time.perf_counter(), ticks[-1][1])])


def open_and_resize(file: Path | io.BytesIO) -> None:
    Image.open(file).convert("RGB").resize((224, 224), Image.Resampling.BILINEAR)


def pillow_pool(paths: list[Path]) -> float:
    with multiprocessing.get_context("spawn").Pool(usable_cores()) as pool:
        return steady(
            [(time.perf_counter(), n) for n, _ in enumerate(pool.imap_unordered(open_and_resize, paths, 64), 1)]
        )


def feed(paths: list[Path], model: Path, options: argparse.Namespace) -> None:
    with tarfile.open(shard := options.work / "shard.tar", "w", format=tarfile.USTAR_FORMAT) as archive:
        for path in paths:
            archive.add(path, path.name)
    programs = {
        "Pillow in a process pool": partial(pillow_pool, paths),
        "embedstore, a folder": partial(whole_job, paths[0].parent, model, options.device),
        "embedstore, one tar": partial(whole_job, shard, model, options.device),
    }
    rates = defaultdict(list)
    for name, program in list(programs.items()) * options.rounds:
        rates[name].append(program())
    first = next(iter(rates.values()))
    ratios = {name: statistics.median(a / b for a, b in zip(each, first, strict=True)) for name, each in rates.items()}
    title = f"{len(paths):,} JPEGs of {statistics.mean(path.stat().st_size for path in paths) / 1000:.0f} kB"
    print_table(
        [title, "Steady images/s", "Ratio"], ([name, spread(rates[name], 0), f"{ratios[name]:.2f}"] for name in rates)
    )


def serial(_: list[Path], __: Path, options: argparse.Namespace, rows: int = 500_000) -> None:
    for n in range(rows // 10_000):
        (options.work / f"made-up-{n}.tar").touch()
    cases = {"A folder": (options.work, rows), "Shards of 10,000": (options.work / "made-up-*.tar", 10_000)}
    rates = defaultdict(list)
    for name, (source, count) in list(cases.items()) * options.rounds:
        with tempfile.TemporaryDirectory(dir=options.work) as store:
            rates[name].append(rows / measure("-m", "pipelines.bench.trivial", source, store, 768, count).seconds)
    print_table(
        [f"The serial part, {rows:,} rows", "Images/s"], ([name, spread(each, 0)] for name, each in rates.items())
    )


def stages(paths: list[Path], model: Path, options: argparse.Namespace) -> None:
    preprocess, files = open_checkpoint(str(model)).preprocess, [path.read_bytes() for path in paths[:500]]
    work = {
        "Reading and hashing": lambda: [hashlib.sha256(path.read_bytes()).digest() for path in paths[:500]],
        "Decoding and resizing": lambda: [decode(data, preprocess).width for data in files],
        "The same by Pillow": lambda: [open_and_resize(io.BytesIO(data)) for data in files],
    }
    costs = defaultdict(list)
    for name, stage in list(work.items()) * options.rounds:
        started = time.thread_time()
        stage()
        costs[name].append(1e6 * (time.thread_time() - started) / len(files))
    print_table(["One core", "Microseconds an image"], ([name, spread(each, 0)] for name, each in costs.items()))


PARTS = {"feed": feed, "serial": serial, "stages": stages}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=Path, help="a folder of JPEGs; without it, 500-pixel JPEGs are made up")
    parser.add_argument("--count", type=int, default=8000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--only", action="append", choices=PARTS)
    parser.add_argument("--work", type=Path, default=Path("build/feed").resolve())
    options = parser.parse_args()
    tune_process()
    print(machine())
    shutil.rmtree(options.work / "images", ignore_errors=True)
    images = inputs.distinct_images(options.work / "images", options.count, options.images)
    for part in options.only or PARTS:
        PARTS[part](images, inputs.random_model(options.work / "model", tiny=True), options)
