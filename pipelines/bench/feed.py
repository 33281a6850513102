"""Measures how fast images reach a model that costs next to nothing: the whole job, its serial part, and each stage."""

import argparse
import hashlib
import io
import multiprocessing
import shutil
import statistics
import tarfile
import tempfile
import time
from collections.abc import Callable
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
from pipelines.bench.rounds import median_ratio, run_interleaved
from pipelines.report import machine, print_table, spread

# The rows on which the serial part is measured.
SERIAL_ROWS = 500_000

# The members of each made-up shard.
SHARD_SIZE = 10_000


def steady_rate(ticks: list[tuple[float, int]]) -> float:
    """Returns the images a second after the first quarter, which is the warm-up. A tick is `(time, images done)`."""
    end, total = ticks[-1]
    start, done_at_start = next((when, done) for when, done in ticks if done >= total / 4)
    return (total - done_at_start) / (end - start)


def whole_job_rate(source: Path | str, model: Path | str | None, device: str = "cpu") -> float:
    """Encodes a source into a temporary store, and returns the steady images a second."""
    ticks = []

    def record(done: int, _total: int) -> None:
        ticks.append((time.perf_counter(), done))

    with tempfile.TemporaryDirectory() as store:
        embedstore.encode_images(source, out=store, model=model, device=device, progress=record)
    _, total = ticks[-1]
    record(total, total)  # so that the time to finish the job counts too
    return steady_rate(ticks)


def open_and_resize(file: Path | io.BytesIO) -> None:
    Image.open(file).convert("RGB").resize((224, 224), Image.Resampling.BILINEAR)


def pillow_pool_rate(paths: list[Path]) -> float:
    """Returns the steady images a second that Pillow decodes and resizes, with a process on each core."""
    with multiprocessing.get_context("spawn").Pool(usable_cores()) as pool:
        results = pool.imap_unordered(open_and_resize, paths, chunksize=64)
        ticks = [(time.perf_counter(), done) for done, _ in enumerate(results, start=1)]
    return steady_rate(ticks)


def measure_feed(paths: list[Path], model: Path, options: argparse.Namespace) -> None:
    """Prints the speed of the whole job on a folder and on a tar file, next to that of Pillow alone."""
    shard = options.work / "shard.tar"
    with tarfile.open(shard, "w", format=tarfile.USTAR_FORMAT) as archive:
        for path in paths:
            archive.add(path, path.name)

    baseline = "Pillow in a process pool"
    programs = {
        baseline: partial(pillow_pool_rate, paths),
        "embedstore, a folder": partial(whole_job_rate, paths[0].parent, model, options.device),
        "embedstore, one tar": partial(whole_job_rate, shard, model, options.device),
    }
    rates_by_name = run_interleaved(programs, options.rounds)
    rows = []
    for name, rates in rates_by_name.items():
        ratio = median_ratio(rates, rates_by_name[baseline])
        rows.append([name, spread(rates, 0), f"{ratio:.2f}"])
    kilobytes = statistics.mean(path.stat().st_size for path in paths) / 1000
    print_table([f"{len(paths):,} JPEGs of {kilobytes:.0f} kB", "Steady images/s", "Ratio"], rows)


def measure_serial_part(_paths: list[Path], _model: Path, options: argparse.Namespace) -> None:
    """Prints the speed of the coordinator, with a made-up listing and workers that do nothing."""
    for number in range(SERIAL_ROWS // SHARD_SIZE):
        (options.work / f"made-up-{number}.tar").touch()

    def rate(source: Path, count: int) -> float:
        with tempfile.TemporaryDirectory(dir=options.work) as store:
            return SERIAL_ROWS / measure("-m", "pipelines.bench.trivial", source, store, 768, count).seconds

    programs = {
        "A folder": partial(rate, options.work, SERIAL_ROWS),
        f"Shards of {SHARD_SIZE:,}": partial(rate, options.work / "made-up-*.tar", SHARD_SIZE),
    }
    rows = [[name, spread(rates, 0)] for name, rates in run_interleaved(programs, options.rounds).items()]
    print_table([f"The serial part, {SERIAL_ROWS:,} rows", "Images/s"], rows)


def measure_stages(paths: list[Path], model: Path, options: argparse.Namespace) -> None:
    """Prints the CPU time that each stage of a loader takes for one image."""
    preprocess = open_checkpoint(str(model)).preprocess
    paths = paths[:500]
    jpegs = [path.read_bytes() for path in paths]

    def microseconds_per_image(stage: Callable, images: list) -> float:
        started = time.thread_time()
        for image in images:
            stage(image)
        return 1e6 * (time.thread_time() - started) / len(images)

    def read_and_hash(path: Path) -> None:
        hashlib.sha256(path.read_bytes()).digest()

    programs = {
        "Reading and hashing": partial(microseconds_per_image, read_and_hash, paths),
        "Decoding and resizing": partial(microseconds_per_image, lambda jpeg: decode(jpeg, preprocess), jpegs),
        "The same by Pillow": partial(microseconds_per_image, lambda jpeg: open_and_resize(io.BytesIO(jpeg)), jpegs),
    }
    rows = [[name, spread(costs, 0)] for name, costs in run_interleaved(programs, options.rounds).items()]
    print_table(["One core", "Microseconds an image"], rows)


PARTS = {"feed": measure_feed, "serial": measure_serial_part, "stages": measure_stages}


def main() -> None:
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
    model = inputs.random_model(options.work / "model", tiny=True)
    for part in options.only or PARTS:
        PARTS[part](images, model, options)


if __name__ == "__main__":
    main()
