"""Images a second from a disk, and from a web server and an S3 server on loopback that wait before each answer."""

import argparse
import multiprocessing
import os
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import boto3

from embedstore.cli.tuning import tune_process
from pipelines.bench import inputs
from pipelines.bench.feed import whole_job
from pipelines.report import machine, print_table, spread
from tests.s3_server import Server
from tests.web_server import Site

LATENCY = 0.1
CREDENTIALS = {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test", "AWS_EC2_METADATA_DISABLED": "true"}


def serve(paths: list[Path], addresses: multiprocessing.Queue) -> None:
    site, bucket = Site(), Server()
    site.files = {path.name: path.read_bytes() for path in paths}
    client = boto3.client("s3", region_name="us-east-1", endpoint_url=bucket.url)
    client.create_bucket(Bucket="bench")
    for name, data in site.files.items():
        client.put_object(Bucket="bench", Key=f"images/{name}", Body=data)
    site.meddle = bucket.meddle = lambda *_: time.sleep(LATENCY)
    addresses.put((site.url, bucket.url))
    time.sleep(3600)


def main(work: Path, options: argparse.Namespace) -> None:
    os.environ |= CREDENTIALS
    paths, context = (
        inputs.distinct_images(work / "images", options.count, options.images),
        multiprocessing.get_context("spawn"),
    )
    context.Process(target=serve, args=(paths, addresses := context.Queue()), daemon=True).start()
    site, os.environ["AWS_ENDPOINT_URL"] = addresses.get()
    (work / "urls.csv").write_text("url\n" + "".join(f"{site}/{path.name}\n" for path in paths))
    model, rates = inputs.random_model(work / "model", tiny=True), defaultdict(list)
    sources = {"A disk": work / "images", "A table of URLs": work / "urls.csv", "S3": "s3://bench/images"}
    for name, source in list(sources.items()) * options.rounds:
        rates[name].append(whole_job(source, model))
    print_table(
        [f"{LATENCY * 1000:.0f} ms a request", "Steady images/s"],
        ([name, spread(each, 0)] for name, each in rates.items()),
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=Path, help="a folder of JPEGs; without it, 500-pixel JPEGs are made up")
    parser.add_argument("--count", type=int, default=3000)
    parser.add_argument("--rounds", type=int, default=3)
    tune_process()
    print(machine())
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder), parser.parse_args())
