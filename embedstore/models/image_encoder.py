"""Pictures to unit vectors on one device, for any number of calling threads."""

import logging
import time
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from embedstore.errors import EmbedstoreError
from embedstore.models.checkpoint import Checkpoint
from embedstore.models.engine import Engine
from embedstore.models.preprocess import Pixels
from embedstore.models.towers import image_tower
from embedstore.vectors import Vectors

log = logging.getLogger(__name__)


class ImageEncoder:
    """Callers stack and upload their own batches side by side, then queue for the one thread that runs the model.

    One thread, because OpenMP keeps a team of workers for each thread that calls it, and CUDA graphs belong to
    the thread that recorded them.
    """

    def __init__(self, checkpoint: Checkpoint, engine: Engine, *, fast: bool = False, compile: bool = False) -> None:
        self.engine = engine
        self._checkpoint = checkpoint
        self._fast = fast
        self._cuda = engine.device.type == "cuda"
        self._compiled = compile and self._cuda  # a CPU already has the compiler's kernels, and weights it cannot take
        self._uploads = torch.cuda.Stream(engine.device) if self._cuda else None
        self._largest_batch = 1024
        self._thread = ThreadPoolExecutor(1, "model")

        mean, std = torch.tensor(checkpoint.preprocess.mean), torch.tensor(checkpoint.preprocess.std)
        self._gain, self._offset = (1 / (255 * std)).to(engine.device), (-mean / std).to(engine.device)
        self._tower = self._thread.submit(image_tower, checkpoint, engine, fast=fast).result()
        if self._compiled:
            self._tower = torch.compile(self._tower, mode="reduce-overhead", dynamic=False)
        elif compile:
            log.warning("--compile is for CUDA devices, and changes nothing on %s.", engine.device)

    def embed(self, pictures: Sequence[Pixels]) -> tuple[Vectors, float]:
        """[pictures, dim], and the seconds for which the device worked on them."""
        vectors = np.empty((len(pictures), self._checkpoint.space.dimension), np.float32)
        seconds = 0.0
        by_shape = defaultdict(list)  # one shape, unless the model keeps each picture's aspect ratio
        for row, picture in enumerate(pictures):
            by_shape[picture.shape].append(row)
        for shape, rows in by_shape.items():
            pixels = torch.empty(len(rows), *shape, dtype=torch.uint8, pin_memory=self._cuda)
            np.stack([pictures[row] for row in rows], out=pixels.numpy())
            with self.engine.fitting("One image"):
                vectors[rows], spent = self._on_cuda(pixels) if self._cuda else self._in_step(pixels)
            seconds += spent

        if overflowed := np.flatnonzero(~np.isfinite(vectors).all(1)).tolist():
            if self.engine.dtype == torch.float32:
                raise EmbedstoreError(f"{self._checkpoint.space} gives vectors that are not finite. Check its weights.")
            vectors[overflowed], _ = self._in_float32.embed([pictures[row] for row in overflowed])
        return vectors, seconds

    @cached_property
    def _in_float32(self) -> "ImageEncoder":
        with self.engine.fitting("A second copy of the model, in float32,"):
            return ImageEncoder(self._checkpoint, Engine(self.engine.device, torch.float32), fast=self._fast)

    def _in_step(self, pixels: Tensor) -> tuple[Vectors, float]:
        def run() -> tuple[Vectors, float]:
            started = time.perf_counter()
            return self._forward(pixels.to(self.engine.device)).cpu().numpy(), time.perf_counter() - started

        return self._thread.submit(run).result()

    def _on_cuda(self, pixels: Tensor) -> tuple[Vectors, float]:
        """The model's thread only queues kernels. It is the caller who waits, so the GPU always has a next batch."""
        device = self.engine.device
        vectors = torch.empty(len(pixels), self._checkpoint.space.dimension, pin_memory=True)
        started, finished = (torch.cuda.Event(enable_timing=True, blocking=True) for _ in range(2))
        with torch.cuda.device(device), torch.cuda.stream(self._uploads):
            uploaded = pixels.to(device, non_blocking=True)
            arrived = torch.cuda.current_stream().record_event()

        def queue() -> None:
            with torch.cuda.device(device):
                stream = torch.cuda.current_stream()
                stream.wait_event(arrived)
                uploaded.record_stream(stream)  # or the allocator would hand its memory to the next upload too soon
                started.record()
                vectors.copy_(self._forward(uploaded), non_blocking=True)
                finished.record()

        self._thread.submit(queue).result()
        finished.synchronize()
        return vectors.numpy(), started.elapsed_time(finished) / 1000

    @torch.inference_mode()
    def _forward(self, pixels: Tensor) -> Tensor:
        while True:
            try:
                return torch.cat([self._run_tower(chunk) for chunk in pixels.split(self._largest_batch)])
            except torch.OutOfMemoryError:
                self._largest_batch = min(self._largest_batch, len(pixels)) // 2
                if not self._largest_batch:
                    raise
                log.info("Out of memory on %s: batches are now of %d.", self.engine.device, self._largest_batch)

    def _run_tower(self, pixels: Tensor) -> Tensor:
        count = len(pixels)
        if self._compiled:  # each new shape is compiled anew, so only powers of two are shown to the compiler
            pixels = F.pad(pixels, (0, 0) * 3 + (0, (1 << (count - 1).bit_length()) - count))
        output = self._tower(torch.addcmul(self._offset, pixels, self._gain))[:count].float()
        return output.div(output.norm(dim=-1, keepdim=True))
