"""Images a second from a disk, and from an S3 server on loopback that waits 50 ms before each answer."""

import argparse
import os
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import boto3

import embedstore
from embedstore.cli.tuning import tune_process
from pipelines.report import machine, print_table, spread
from tests.s3_server import Server

LATENCY = 0.05


def steady_rate(source: Path | str, model: str | None) -> float:
    """After the first quarter, which is the warm-up."""
    ticks = []
    with tempfile.TemporaryDirectory() as store:
        embedstore.encode_images(
            source, out=store, model=model, progress=lambda done, _: ticks.append((time.perf_counter(), done))
        )
    end, total = ticks[-1]
    start, done = next(tick for tick in ticks if tick[1] >= total / 4)
    return (total - done) / (end - start)


def main(images: Path, model: str | None, rounds: int) -> None:
    server = Server()
    os.environ |= dict.fromkeys(["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"], "test")
    os.environ |= {"AWS_ENDPOINT_URL": server.url, "AWS_EC2_METADATA_DISABLED": "true"}
    client = boto3.client("s3", region_name="us-east-1")
    client.create_bucket(Bucket="bench")
    for file in filter(Path.is_file, images.rglob("*")):
        client.put_object(Bucket="bench", Key=f"images/{file.relative_to(images)}", Body=file.read_bytes())
    server.meddle = lambda *_: time.sleep(LATENCY)

    rates = defaultdict(list)
    for name, source in [("disk", images), ("S3, 50 ms a request", "s3://bench/images")] * rounds:
        rates[name].append(steady_rate(source, model))
    print_table(["Source", "Steady images/s"], ([name, spread(each)] for name, each in rates.items()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument("--model")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    tune_process()
    print(machine())
    main(options.images, options.model, options.rounds)
