"""Pixels to unit vectors on one device, for any number of calling threads."""

import logging
import time
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from embedstore.errors import EmbedstoreError, first_line
from embedstore.images.preprocess import Pixels
from embedstore.models import compiled, guard
from embedstore.models.engine import Engine, is_out_of_memory, torch_threads
from embedstore.models.family import Checkpoint, ImageTower
from embedstore.resources import usable_cores
from embedstore.threads import ForkSafePool
from embedstore.vectors import Vectors

log = logging.getLogger(__name__)

CHECKED_IMAGES = 4


@dataclass(frozen=True)
class Embedded:
    vectors: Vectors  # [images, dim]
    regions: Vectors  # [images, COUNT * (dim + 4)], or [images, 0] if the checkpoint asks for none
    engines: list[str]  # what really made each one
    seconds: float  # for which the device worked on them


class ImageEncoder:
    """Callers upload their own batches side by side, then queue for the one thread that runs the model.

    One thread, because OpenMP keeps a team of workers for each thread that calls it. The tower is built for the
    first batch, whose images the engine has to prove itself on.
    """

    def __init__(self, checkpoint: Checkpoint, engine: Engine, *, fast: bool = False, cores: int | None = None) -> None:
        self.engine = self._wanted = self._compiled_engine = engine
        self.threads = self.most_threads = min(torch.get_num_threads(), cores or usable_cores())  # on a CPU
        self._checkpoint = checkpoint
        self.fast = fast
        self._uploads = torch.cuda.Stream(engine.device) if engine.device.type == "cuda" else None
        self._largest_batch = max(16, 2 * self.threads) if engine.device.type == "cpu" else 1024  # for the CPU's cache
        self._thread = ForkSafePool(1, "model")
        self._tower: ImageTower | None = None
        self._compiled: ImageTower | None = None
        self._may_compile = checkpoint.preprocess.fit != "patches"  # whose every aspect ratio is another shape
        self._in_float32: ImageEncoder | None = None

    def embed(self, pixels: Pixels | Tensor) -> Embedded:
        """uint8 [images, height, width, 3], on the host or already on the device."""
        pixels = torch.as_tensor(pixels)
        if self._tower is None:
            with self.engine.fitting("The model"):
                self._thread.submit(self._build, pixels[:CHECKED_IMAGES]).result()
        with self.engine.fitting("One image"):
            vectors, was_compiled, seconds = (
                self._on_cuda(pixels) if self._uploads else self._thread.submit(self._run, pixels).result()
            )
        engines = np.full(
            len(vectors), f"{self._compiled_engine}+compiled" if was_compiled else str(self.engine), object
        )

        if overflowed := np.flatnonzero(~np.isfinite(vectors).all(1)).tolist():
            if self.engine.dtype == torch.float32 and not self.engine.eight_bits:
                raise EmbedstoreError(f"{self._checkpoint.space} gives vectors that are not finite. Check its weights.")
            again = self._thread.submit(self._float32_encoder).result().embed(pixels[overflowed])
            vectors[overflowed], engines[overflowed] = np.hstack([again.vectors, again.regions]), again.engines
        whole, regions = np.hsplit(vectors, [self._checkpoint.dimension])
        return Embedded(whole, regions, engines.tolist(), seconds)

    def compile(self, pixels: Pixels | Tensor, **options: object) -> None:
        """Compile the tower, at most once, and use it from now on if it gives these pixels the same vectors sooner."""
        if self._may_compile:
            self._thread.submit(self._compile, torch.as_tensor(pixels), options).result()

    def _build(self, sample: Tensor) -> None:
        def run(tower: ImageTower, engine: Engine, count: int) -> Tensor:
            with _without_planning():
                return self._whole(tower, _repeated(sample, count).to(engine.device), fast=False)

        if self._tower is not None:
            return
        build = partial(self._checkpoint.family.image_tower, self._checkpoint)
        name = f"{self._checkpoint.space.id} vision {self._checkpoint.regions}"
        is_rough = self.fast and self.engine.eight_bits
        with torch_threads(self.threads):
            self.engine, self._tower = guard.proven(
                self.engine, build, run, inputs=len(sample), name=name, fast=is_rough
            )

    @torch.inference_mode()
    def _compile(self, pixels: Tensor, options: dict[str, object]) -> None:
        """Whatever goes wrong here, the run goes on with the tower that it had."""
        with self.engine.fitting("The model"):
            self._build(pixels[:CHECKED_IMAGES])
        if not self._may_compile:
            return
        self._may_compile = False
        log.info("Compiling the model, which takes a minute or two.")
        fits_large = self._largest_batch >= compiled.LARGE
        for size in [compiled.LARGE, compiled.SMALL] if fits_large else [compiled.SMALL]:
            try:
                self._try_compiled(_repeated(pixels, size).to(self.engine.device), options)
                return
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    guard.turn_off("compilation", f"it failed ({first_line(error)})")
                    return
                self._largest_batch = min(self._largest_batch, size // 2)
        guard.turn_off("compilation", f"a batch of {compiled.SMALL} does not fit in memory")

    def _try_compiled(self, batch: Tensor, options: dict[str, object]) -> None:
        """Keeps the fastest compiled tower that agrees with the uncompiled one on this batch."""
        eager = self._tower
        assert eager
        with _without_planning():
            expected = self._whole(eager, batch, self.fast)
            best = guard.seconds_of(partial(eager, batch, self.fast))
        floor = guard.FAST_FLOOR if self.fast else guard.FLOORS["compilation"]
        # Compiling fuses FP8's scaling into the layers around it, so FP8 gets a second chance.
        for engine in dict.fromkeys([self.engine, replace(self.engine, eight_bits=self._wanted.eight_bits)]):
            is_same = engine == self.engine
            uncompiled = eager if is_same else self._checkpoint.family.image_tower(self._checkpoint, engine)
            tower = compiled.Compiled(uncompiled, **options)
            small = partial(self._whole, tower, batch[: compiled.SMALL], self.fast)
            whole = partial(self._whole, tower, batch, self.fast)
            reason = (
                guard.disagreement(small, expected[: compiled.SMALL], floor)
                or guard.disagreement(whole, expected, floor)
                or guard.slowness(whole, best)
            )
            if reason:
                guard.turn_off("compilation" if is_same else "compiled FP8", reason)
            else:
                best = guard.seconds_of(whole)
                self._compiled = tower
                self._compiled_engine = engine

    def _whole(self, tower: ImageTower, pixels: Tensor, fast: bool) -> Tensor:
        """What the guard compares. Rounding may move a patch to another region, which is no fault."""
        return tower(pixels, fast)[:, : self._checkpoint.dimension]

    def _float32_encoder(self) -> "ImageEncoder":
        self._in_float32 = self._in_float32 or ImageEncoder(
            self._checkpoint, Engine(self.engine.device), fast=self.fast
        )
        return self._in_float32

    def _run(self, pixels: Tensor) -> tuple[Vectors, bool, float]:
        started = time.perf_counter()
        with torch_threads(self.threads):
            vectors, was_compiled = self._forward(pixels.to(self.engine.device))
            return vectors.cpu().numpy(), was_compiled, time.perf_counter() - started

    def _on_cuda(self, pixels: Tensor) -> tuple[Vectors, bool, float]:
        """The model's thread only queues kernels. It is the caller who waits, so the GPU always has a next batch."""
        device = self.engine.device
        started, finished = (torch.cuda.Event(enable_timing=True, blocking=True) for _ in range(2))

        def queue(uploaded: Tensor) -> tuple[Tensor, bool]:
            with torch.cuda.device(device):
                started.record()
                result = self._forward(uploaded)
                finished.record()
            return result

        # The device first, or leaving the stream would go back to GPU 0, and open a context there.
        with torch.cuda.device(device), torch.cuda.stream(self._uploads):
            uploaded = pixels.to(device)  # returns once the bytes are there, and waits for no other stream
            vectors, was_compiled = self._thread.submit(queue, uploaded).result()
            finished.synchronize()  # `uploaded` lives until now, so the allocator cannot hand its memory on too soon
            return vectors.cpu().numpy(), was_compiled, started.elapsed_time(finished) / 1000

    @torch.inference_mode()
    def _forward(self, pixels: Tensor) -> tuple[Tensor, bool]:
        """The vectors, and whether the compiled tower made them."""
        while True:
            pays = min(len(pixels), self._largest_batch) >= compiled.FEWEST
            tower = (pays and self._compiled) or self._tower
            assert tower
            try:
                with nullcontext() if tower is self._compiled else _without_planning():
                    output = torch.cat([tower(chunk, self.fast) for chunk in pixels.split(self._largest_batch)]).float()
                whole = output[:, : self._checkpoint.dimension]
                whole /= whole.norm(dim=-1, keepdim=True)
                return output, tower is self._compiled
            except RuntimeError as error:
                if not is_out_of_memory(error) or min(self._largest_batch, len(pixels)) == 1:
                    raise
                self._largest_batch = min(self._largest_batch, len(pixels)) // 2
                log.info("Out of memory on %s: batches are now of %d.", self.engine.device, self._largest_batch)


def _repeated(pixels: Tensor, count: int) -> Tensor:
    """A batch of `count` images, which are these over and over."""
    return pixels[torch.arange(count) % len(pixels)]


def _without_planning() -> AbstractContextManager[object]:
    """cuDNN's attention takes about 0.4 s to plan each new shape. Only compiled batches, of two shapes, may use it."""
    kernels: AbstractContextManager[object] = sdpa_kernel(
        [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    )
    return kernels
