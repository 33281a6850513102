"""Runs encode-images with workers that cost next to nothing, so that what is left to measure is the serial part.

python -m pipelines.bench.trivial SOURCE STORE DIMENSION [COUNT [PLACEHOLDERS]]

With COUNT the listing is made up too, as that many files, or as that many members of each .tar that SOURCE names.
With PLACEHOLDERS, one image in so many has the same bytes.
"""

import sys
from contextlib import ExitStack
from unittest import mock

import numpy as np

import embedstore
from embedstore.cli.tuning import tune_process
from embedstore.encoding.messages import Encoded, Read, ShardRange
from embedstore.formats.footer import Space
from embedstore.formats.store.rows import content_table
from embedstore.jobs import encode
from embedstore.sources.items import Item
from embedstore.storage.disk import Disk
from embedstore.vectors import unit

# The sizes that every made-up image claims to have: of its file in bytes, and of its picture in pixels.
FILE_SIZE = 100_000
PICTURE_SIZE = (500, 375)

PLACEHOLDER_HASH = "0" * 64


def split_into_hashes(random_bytes):
    """Returns what looks like a SHA-256 for each 32 bytes."""
    digits = random_bytes.hex()
    return [digits[start : start + 64] for start in range(0, len(digits), 64)]


class TrivialWorker:
    """Stands in for a worker. It reads no files and runs no model, and answers with random hashes and vectors."""

    cores = 2

    def __init__(self, dimension, shard_size, placeholder_period):
        self._shard_size = shard_size
        self._placeholder_period = placeholder_period
        self._random = np.random.default_rng()
        vectors = unit(self._random.standard_normal((4096, dimension), np.float32))
        self._columns = content_table(vectors, [PICTURE_SIZE] * len(vectors), ["trivial"] * len(vectors))

    def is_ready(self):
        return True

    def read(self, slot, request):
        """Pretends to read and hash a list of files, or a range of a shard's members."""
        items = request
        has_ended = False
        if isinstance(request, ShardRange):
            root = request.source.root
            numbers = range(request.start, min(request.start + request.count, self._shard_size))
            items = [
                Item(f"{root}#{number}.jpg", root, f"{number}.jpg", FILE_SIZE, "1:1", "7", 0) for number in numbers
            ]
            has_ended = len(items) < request.count

        hashes = split_into_hashes(self._random.bytes(32 * len(items)))
        if self._placeholder_period:
            for position, content_hash in enumerate(hashes):
                if int(content_hash[:8], 16) % self._placeholder_period == 0:
                    hashes[position] = PLACEHOLDER_HASH
        return Read(items, hashes, [], has_ended)

    def encode(self, slot, positions, images_left):
        """Pretends to encode images, by returning a random slice of the prepared rows."""
        start = self._random.integers(len(self._columns) - len(positions))
        return Encoded(list(positions), self._columns.slice(start, len(positions)), {}, {"model": 1e-3})

    def close(self):
        pass


def made_up_listing(count):
    """Returns a replacement for `Disk.walk` that yields `count` files in 1,000 folders."""

    def walk(_disk, root, _path_filter):
        for number in range(count):
            modified_ns = 17 * 10**17 + number
            yield f"{root}/{number % 1000}/image-{number:09}.jpg", FILE_SIZE, str(modified_ns)

    return walk


def main(source, store, dimension, count=0, placeholder_period=0):
    """Runs the job with one trivial worker, and prints its summary."""
    tune_process()
    space = Space("trivial", "trivial", None, dimension)
    worker = TrivialWorker(dimension, count, placeholder_period)
    labels = None if source.endswith(".tar") else "folders"
    with ExitStack() as patches:
        patches.enter_context(mock.patch.object(encode, "_space_for", return_value=space))
        patches.enter_context(mock.patch("embedstore.encoding.run.local_workers", lambda *_: [worker]))
        if count:
            patches.enter_context(mock.patch.object(Disk, "walk", made_up_listing(count)))
        print(embedstore.encode_images(source, out=store, labels=labels))


if __name__ == "__main__":
    source, store, *numbers = sys.argv[1:]
    main(source, store, *map(int, numbers))
