"""Measures images a second from a disk, and from web and S3 servers on loopback that wait before each answer."""

import argparse
import multiprocessing
import os
import tempfile
import time
from functools import partial
from pathlib import Path

import boto3

from embedstore.cli.tuning import tune_process
from pipelines.bench import inputs
from pipelines.bench.feed import whole_job_rate
from pipelines.bench.rounds import run_interleaved
from pipelines.report import machine, print_table, spread
from tests.s3_server import Server
from tests.web_server import Site

# How long the servers wait before each answer.
LATENCY_SECONDS = 0.1

CREDENTIALS = {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test", "AWS_EC2_METADATA_DISABLED": "true"}


def serve(paths: list[Path], addresses: multiprocessing.Queue) -> None:
    """Serves the images by HTTP and by S3 for an hour, and puts the addresses of both servers in the queue."""
    site = Site()
    bucket = Server()
    site.files = {path.name: path.read_bytes() for path in paths}
    client = boto3.client("s3", region_name="us-east-1", endpoint_url=bucket.url)
    client.create_bucket(Bucket="bench")
    for name, data in site.files.items():
        client.put_object(Bucket="bench", Key=f"images/{name}", Body=data)
    site.meddle = bucket.meddle = lambda *_: time.sleep(LATENCY_SECONDS)
    addresses.put((site.url, bucket.url))
    time.sleep(3600)


def main(work: Path, options: argparse.Namespace) -> None:
    """Starts the servers in a process of their own, and encodes the same images from each source."""
    os.environ.update(CREDENTIALS)
    paths = inputs.distinct_images(work / "images", options.count, options.images)
    context = multiprocessing.get_context("spawn")
    addresses = context.Queue()
    context.Process(target=serve, args=(paths, addresses), daemon=True).start()
    site_url, s3_url = addresses.get()
    os.environ["AWS_ENDPOINT_URL"] = s3_url
    (work / "urls.csv").write_text("url\n" + "".join(f"{site_url}/{path.name}\n" for path in paths))

    model = inputs.random_model(work / "model", tiny=True)
    programs = {
        "A disk": partial(whole_job_rate, work / "images", model),
        "A table of URLs": partial(whole_job_rate, work / "urls.csv", model),
        "S3": partial(whole_job_rate, "s3://bench/images", model),
    }
    rows = [[name, spread(rates, 0)] for name, rates in run_interleaved(programs, options.rounds).items()]
    print_table([f"{LATENCY_SECONDS * 1000:.0f} ms a request", "Steady images/s"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=Path, help="a folder of JPEGs; without it, 500-pixel JPEGs are made up")
    parser.add_argument("--count", type=int, default=3000)
    parser.add_argument("--rounds", type=int, default=3)
    tune_process()
    print(machine())
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder), parser.parse_args())
