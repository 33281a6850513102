"""Measures how long a fast model waits for work, in the whole job with a free feed and a stand-in for the model.

The stand-in is a GPU that takes 100 µs an image. Its thread launches 150 kernels for a batch, needs the GIL back after
each of them, and then sleeps until the last would have finished.
"""

import os
import tempfile
import time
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
from pipelines.bench.trivial import PICTURE_SIZE, made_up_listing, split_into_hashes
from pipelines.report import machine, print_table, spread

# The time that the pretended GPU takes for an image.
SECONDS_PER_IMAGE = 100e-6

# The kernels that are launched for each batch.
KERNELS_PER_BATCH = 150

# The images of one job.
IMAGES = 100_000

# The jobs that each kind of worker runs.
ROUNDS = 3


class StandIn(LocalWorker):
    """Runs the real worker and the real encoder, with stand-ins for the loaders and the tower."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self._loaders.read_files = self._pretend_to_read
        self._loaders.decode = self._pretend_to_decode
        self._encoder = ImageEncoder(self._checkpoint, Engine(torch.device("cpu")), cores=1)
        self._encoder._forward = self._pretend_to_run
        self._encoder._tower = self._pretend_to_run
        self._made_up_vectors = torch.nn.functional.normalize(torch.randn(256, 768))
        self._batch_log = []  # (start time, images)

    def waiting_share(self):
        """Returns the share of the time in which the model had no work, after the first quarter of the batches."""
        warm_batches = self._batch_log[len(self._batch_log) // 4 :]
        start_times, sizes = np.array(warm_batches).T
        busy_seconds = SECONDS_PER_IMAGE * sizes[:-1].sum()
        return 1 - busy_seconds / (start_times[-1] - start_times[0])

    def _pretend_to_read(self, _slot, items):
        hashes = split_into_hashes(os.urandom(32 * len(items)))
        spans = [(0, 0)] * len(items)
        return Read(items, hashes), spans

    def _pretend_to_decode(self, _slot, spans):
        width, height = PICTURE_SIZE
        decoded = (width, height, "none", (224, 224, 3), {})
        return [decoded] * len(spans), 0.0

    def _pretend_to_run(self, pixels):
        """Launches tiny operations as a GPU's thread would, and sleeps until the GPU would have finished."""
        self._batch_log.append((time.perf_counter(), len(pixels)))
        kernel_seconds = SECONDS_PER_IMAGE * len(pixels) / KERNELS_PER_BATCH
        finish_time = 0.0
        for _ in range(KERNELS_PER_BATCH):
            self._made_up_vectors[0].neg_()  # which releases the GIL, as a launch does
            finish_time = max(finish_time, time.perf_counter()) + kernel_seconds
        time.sleep(max(0.0, finish_time - time.perf_counter()))
        return self._made_up_vectors[: len(pixels)], False


class StandInProcess(ProcessWorker):
    """Runs a `StandIn` in a process of its own."""

    kind = StandIn

    def waiting_share(self):
        return self._call("waiting_share")


def percent_waiting(worker_class, model):
    """Runs one job with this kind of worker, and returns the percentage of the time that its model waited."""
    shares = []

    class MeasuredWorker(worker_class):
        def close(self):
            shares.append(self.waiting_share())
            super().close()

    with (
        tempfile.TemporaryDirectory() as work,
        mock.patch.object(
            backlog, "MAX_QUEUED_FILES", 20_000
        ),  # so that the listing goes on throughout, as in a long job
        mock.patch.object(Disk, "walk", made_up_listing(IMAGES)),
        mock.patch("embedstore.encoding.run.local_workers", lambda settings, _: [MeasuredWorker(settings, "cpu", 16)]),
    ):
        embedstore.encode_images(work, out=f"{work}/store", model=model, labels="folders")
    return 100 * shares[0]


def main():
    tune_process()
    print(machine())
    model = inputs.random_model(Path("build/waiting").resolve())
    worker_classes = {"In the coordinator's process": StandIn, "In its own, as on a GPU": StandInProcess}
    rows = []
    for title, worker_class in worker_classes.items():
        percentages = [percent_waiting(worker_class, model) for _ in range(ROUNDS)]
        rows.append([title, spread(percentages)])
    print_table(["The worker", "The model waits, % of the time"], rows)


if __name__ == "__main__":
    # The classes must belong to a module that a child process can import by name, which `__main__` is not.
    from pipelines.bench import waiting

    waiting.main()
