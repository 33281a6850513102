"""encode-images with an encoder that costs nothing, so that what is left to measure is the coordinator.

python -m pipelines.bench.trivial SOURCE STORE DIMENSION [COUNT]

With COUNT the source's listing is made up too, as that many files.
"""

import hashlib
import sys
from contextlib import ExitStack
from unittest import mock

import numpy as np

import embedstore
from embedstore.cli.tuning import tune_process
from embedstore.footer import Space
from embedstore.jobs import encode
from embedstore.storage.disk import Disk
from embedstore.vectors import unit
from embedstore.workers.messages import Appetite, Encoded, Results


class TrivialWorker:
    def __init__(self, dimension):
        self._vectors = unit(np.random.default_rng(0).standard_normal((4093, dimension), np.float32))

    def wait_until_ready(self):
        return True

    def encode(self, tasks):
        digests = [hashlib.sha256(task.item.uri.encode()).hexdigest() for task in tasks]
        outcomes = [
            Encoded(
                digest, task.item.size, 500, 375, self._vectors[int(digest[:8], 16) % len(self._vectors)], "trivial"
            )
            for task, digest in zip(tasks, digests, strict=True)
        ]
        return Results(outcomes, {}, Appetite(batch=256))

    def close(self):
        pass


def made_up_listing(count):
    return lambda _, root, __: (
        (f"{root}/{n % 1000}/image-{n:09}.jpg", 100_000, str(17 * 10**17 + n)) for n in range(count)
    )


def main(source, store, dimension, count=None):
    tune_process()
    with ExitStack() as patches:
        space = Space("trivial", "trivial", None, int(dimension))
        patches.enter_context(mock.patch.object(encode, "_space_for", return_value=space))
        patches.enter_context(mock.patch.object(encode, "local_workers", lambda *_: [TrivialWorker(space.dimension)]))
        if count:
            patches.enter_context(mock.patch.object(Disk, "walk", made_up_listing(int(count))))
        print(embedstore.encode_images(source, out=store, labels="folders"))


if __name__ == "__main__":
    main(*sys.argv[1:])
