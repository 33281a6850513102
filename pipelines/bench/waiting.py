"""How long a fast model waits for work: the whole job, with a free feed and a stand-in for the model.

The stand-in is a GPU that takes 100 µs an image. Its thread launches 150 kernels for a batch, needs the GIL back after
each of them, and then sleeps until the last would have finished.
"""

import os
import tempfile
import time
from itertools import repeat
from pathlib import Path
from unittest import mock

import numpy as np
import torch

import embedstore
from embedstore.cli.tuning import tune_process
from embedstore.encoding import backlog
from embedstore.encoding.messages import Read
from embedstore.encoding.workers.devices import ProcessWorker
from embedstore.encoding.workers.local import LocalWorker
from embedstore.models.engine import Engine
from embedstore.models.image_encoder import ImageEncoder
from embedstore.storage.disk import Disk
from pipelines.bench import inputs
from pipelines.bench.trivial import made_up_listing
from pipelines.report import machine, print_table, spread

SECONDS_AN_IMAGE, KERNELS, IMAGES, ROUNDS = 100e-6, 150, 100_000, 3


class StandIn(LocalWorker):
    """The real worker and the real encoder, less the loaders and the tower."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self._loaders.read_files = self._read
        self._loaders.decode = lambda _, spans: ([(500, 375, "none", (224, 224, 3), {})] * len(spans), 0.0)
        self._encoder = ImageEncoder(self._checkpoint, Engine(torch.device("cpu")), cores=1)
        self._encoder._forward, self._encoder._tower = self._model, self._model
        self._vectors, self._batches = torch.nn.functional.normalize(torch.randn(256, 768)), []

    def _read(self, slot, items):
        digits = os.urandom(32 * len(items)).hex()
        return Read(items, [digits[n : n + 64] for n in range(0, len(digits), 64)]), list(repeat((0, 0), len(items)))

    def _model(self, pixels):
        self._batches.append((time.perf_counter(), len(pixels)))
        finished = 0.0
        for _ in range(KERNELS):
            self._vectors[0].neg_()
            finished = max(finished, time.perf_counter()) + SECONDS_AN_IMAGE * len(pixels) / KERNELS
        time.sleep(max(0.0, finished - time.perf_counter()))
        return self._vectors[: len(pixels)], False

    def waiting(self):
        """The share of the time, after the first quarter of the batches."""
        times, sizes = np.array(self._batches[len(self._batches) // 4 :]).T
        return 1 - SECONDS_AN_IMAGE * sizes[:-1].sum() / (times[-1] - times[0])


class StandInProcess(ProcessWorker):
    kind = StandIn

    def waiting(self):
        return self._call("waiting")


def share_waiting(kind, model):
    shares = []

    class Measured(kind):
        def close(self):
            shares.append(self.waiting())
            super().close()

    with (
        tempfile.TemporaryDirectory() as work,
        mock.patch.object(backlog, "MOST_FILES", 20_000),  # so that the listing goes on throughout, as in a long job
        mock.patch.object(Disk, "walk", made_up_listing(IMAGES)),
        mock.patch("embedstore.encoding.run.local_workers", lambda settings, _: [Measured(settings, "cpu", 16)]),
    ):
        embedstore.encode_images(work, out=f"{work}/store", model=model, labels="folders")
    return 100 * shares[0]


if __name__ == "__main__":
    from pipelines.bench import waiting  # under a name by which a child process can import it

    tune_process()
    print(machine())
    model = inputs.random_model(Path("build/waiting").resolve())
    workers = {"In the coordinator's process": waiting.StandIn, "In its own, as on a GPU": waiting.StandInProcess}
    shares = ([name, spread([share_waiting(kind, model) for _ in range(ROUNDS)])] for name, kind in workers.items())
    print_table(["The worker", "The model waits, % of the time"], shares)
