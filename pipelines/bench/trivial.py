"""encode-images with workers that cost next to nothing, so that what is left to measure is the serial part.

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
from embedstore.formats.store.rows import made_from_bytes
from embedstore.jobs import encode
from embedstore.sources.items import Item
from embedstore.storage.disk import Disk
from embedstore.vectors import unit


class TrivialWorker:
    cores = 2

    def __init__(self, dimension, members, placeholders):
        self._random = np.random.default_rng()
        vectors = unit(self._random.standard_normal((4096, dimension), np.float32))
        self._columns = made_from_bytes(vectors, [(500, 375)] * len(vectors), ["trivial"] * len(vectors))
        self._members, self._placeholders = members, placeholders

    def is_ready(self):
        return True

    def read(self, slot, what):
        items, has_ended = what, False
        if isinstance(what, ShardRange):
            root, numbers = what.source.root, range(self._members)[what.start : what.start + what.count]
            items = [Item(f"{root}#{n}.jpg", root, f"{n}.jpg", 100_000, "1:1", "7", 0) for n in numbers]
            has_ended = len(items) < what.count
        digits = self._random.bytes(32 * len(items)).hex()
        hashes = [digits[start : start + 64] for start in range(0, len(digits), 64)]
        if self._placeholders:
            hashes = [each if int(each[:8], 16) % self._placeholders else "0" * 64 for each in hashes]
        return Read(items, hashes, [], has_ended)

    def encode(self, slot, positions, images_left):
        start = self._random.integers(len(self._columns) - len(positions))
        return Encoded(list(positions), self._columns.slice(start, len(positions)), {}, {"model": 1e-3})

    def close(self):
        pass


def made_up_listing(count):
    return lambda _, root, __: (
        (f"{root}/{n % 1000}/image-{n:09}.jpg", 100_000, str(17 * 10**17 + n)) for n in range(count)
    )


def main(source, store, dimension, count=0, placeholders=0):
    tune_process()
    with ExitStack() as patches:
        space, worker = Space("trivial", "trivial", None, dimension), TrivialWorker(dimension, count, placeholders)
        patches.enter_context(mock.patch.object(encode, "_space_for", return_value=space))
        patches.enter_context(mock.patch("embedstore.encoding.run.local_workers", lambda *_: [worker]))
        if count:
            patches.enter_context(mock.patch.object(Disk, "walk", made_up_listing(count)))
        print(embedstore.encode_images(source, out=store, labels=None if source.endswith(".tar") else "folders"))


if __name__ == "__main__":
    main(*sys.argv[1:3], *map(int, sys.argv[3:]))
