"""Turns pixels into unit vectors on one device, for any number of calling threads."""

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
from embedstore.formats.store.extras import LAYERS, REGIONS, Extra
from embedstore.formats.store.regions import COUNT
from embedstore.images.preprocess import Pixels
from embedstore.models import compiled, guard
from embedstore.models.engine import Engine, is_out_of_memory, torch_threads
from embedstore.models.family import Checkpoint, ImageTower
from embedstore.resources import usable_cores
from embedstore.threads import ForkSafePool
from embedstore.vectors import Vectors

log = logging.getLogger(__name__)

CHECKED_IMAGES = 4  # of the first batch, on which the guard checks the engine
MAX_GPU_BATCH = 1024  # halved whenever the device runs out of memory


@dataclass(frozen=True)
class Embedded:
    """Holds the result of embedding one batch."""

    vectors: Vectors  # [images, dim]
    extras: dict[Extra, Vectors]  # [images, any] for each kind that the checkpoint asks for
    engines: list[str]  # the name of the engine that really made each vector
    seconds: float  # that the device spent on them


class ImageEncoder:
    """Embeds images. Callers upload their batches in parallel, then queue for the one thread that runs the model.

    There is one thread because OpenMP keeps a team of workers for each thread that calls it. The tower is built when
    the first batch arrives, because the guard checks the engine on its images.
    """

    def __init__(self, checkpoint: Checkpoint, engine: Engine, *, fast: bool = False, cores: int | None = None) -> None:
        self.engine = engine  # loses the steps that the guard turns off
        self._wanted_engine = engine
        self._compiled_engine = engine
        self.max_threads = min(torch.get_num_threads(), cores or usable_cores())
        self.threads = self.max_threads  # on a CPU. The caller may lower it.
        self._checkpoint = checkpoint
        self.fast = fast
        self._upload_stream = torch.cuda.Stream(engine.device) if engine.device.type == "cuda" else None
        if engine.device.type == "cpu":
            self._largest_batch = max(16, 2 * self.threads)  # small, for the CPU's cache
        else:
            self._largest_batch = MAX_GPU_BATCH
        self._thread = ForkSafePool(1, "model")
        self._tower: ImageTower | None = None
        self._compiled: ImageTower | None = None
        self._may_compile = checkpoint.preprocess.fit != "patches"  # there each aspect ratio is another shape
        self._fallback_encoder: ImageEncoder | None = None

    def embed(self, pixels: Pixels | Tensor) -> Embedded:
        """Embeds uint8 [images, height, width, 3], which may be on the host or already on the device."""
        pixels = torch.as_tensor(pixels)
        if self._tower is None:
            with self.engine.fitting("The model"):
                self._thread.submit(self._build, pixels[:CHECKED_IMAGES]).result()
        with self.engine.fitting("One image"):
            if self._upload_stream:
                output, was_compiled, seconds = self._on_cuda(pixels)
            else:
                output, was_compiled, seconds = self._thread.submit(self._run, pixels).result()
        engine_name = f"{self._compiled_engine}+compiled" if was_compiled else str(self.engine)
        engines = np.full(len(output), engine_name, object)

        vectors, extras = self._split(output)
        is_finite = np.isfinite(output).all(1)
        if overflowed := np.flatnonzero(~is_finite).tolist():
            redone = self._embed_in_float32(pixels[overflowed])
            vectors[overflowed] = redone.vectors
            engines[overflowed] = redone.engines
            for extra, values in extras.items():
                values[overflowed] = redone.extras[extra]
        return Embedded(vectors, extras, engines.tolist(), seconds)

    def compile(self, pixels: Pixels | Tensor, **options: object) -> None:
        """Compiles the tower, at most once, and keeps it if it gives these pixels the same vectors sooner."""
        if self._may_compile:
            self._thread.submit(self._compile, torch.as_tensor(pixels), options).result()

    def _split(self, output: Vectors) -> tuple[Vectors, dict[Extra, Vectors]]:
        """Cuts the rows that an `ImageTower` returns into the embeddings and each kind of extra vectors."""
        dimension = self._checkpoint.dimension
        vectors, rest = np.hsplit(output, [dimension])
        extras = {}
        if REGIONS in self._checkpoint.extras:
            extras[REGIONS], rest = np.hsplit(rest, [COUNT * (dimension + 4)])
        if LAYERS in self._checkpoint.extras:
            extras[LAYERS] = rest
        return vectors, extras

    def _build(self, sample: Tensor) -> None:
        """Builds the tower, unless that is done, on as much of the engine as passes the guard on `sample`."""

        def run(tower: ImageTower, engine: Engine, count: int) -> Tensor:
            with _without_cudnn_attention():
                return self._image_vectors(tower, _repeat_to(sample, count).to(engine.device), fast=False)

        if self._tower is not None:
            return
        build = partial(self._checkpoint.family.image_tower, self._checkpoint)
        name = f"{self._checkpoint.space.id} vision {REGIONS in self._checkpoint.extras}"
        is_approximate = self.fast and self.engine.eight_bits
        with torch_threads(self.threads):
            self.engine, self._tower = guard.verify_engine(
                self.engine, build, run, inputs=len(sample), name=name, fast=is_approximate
            )

    @torch.inference_mode()
    def _compile(self, pixels: Tensor, options: dict[str, object]) -> None:
        """Compiles for the largest batch that fits. If that fails, the run goes on with the tower that it had."""
        with self.engine.fitting("The model"):
            self._build(pixels[:CHECKED_IMAGES])
        if not self._may_compile:
            return
        self._may_compile = False
        log.info("Compiling the model, which takes a minute or two.")
        sizes = [compiled.SMALL_BATCH]
        if self._largest_batch >= compiled.LARGE_BATCH:
            sizes.insert(0, compiled.LARGE_BATCH)
        for size in sizes:
            try:
                self._try_compiled(_repeat_to(pixels, size).to(self.engine.device), options)
                return
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    guard.turn_off("compilation", f"it failed ({first_line(error)})")
                    return
                self._largest_batch = min(self._largest_batch, size // 2)
        guard.turn_off("compilation", f"a batch of {compiled.SMALL_BATCH} does not fit in memory")

    def _try_compiled(self, batch: Tensor, options: dict[str, object]) -> None:
        """Keeps the fastest compiled tower that agrees with the uncompiled one on this batch."""
        eager = self._tower
        assert eager
        with _without_cudnn_attention():
            expected = self._image_vectors(eager, batch, self.fast)
            best_seconds = guard.best_seconds(partial(eager, batch, self.fast))
        floor = guard.MIN_FAST_COSINE if self.fast else guard.MIN_COSINES["compilation"]
        # Compiling fuses FP8's scaling into the layers around it, so FP8 gets a second chance.
        engines = [self.engine]
        if self.engine.eight_bits != self._wanted_engine.eight_bits:
            engines.append(replace(self.engine, eight_bits=self._wanted_engine.eight_bits))

        for engine in engines:
            is_current = engine == self.engine
            uncompiled = eager if is_current else self._checkpoint.family.image_tower(self._checkpoint, engine)
            tower = compiled.CompiledTower(uncompiled, **options)
            run_small = partial(self._image_vectors, tower, batch[: compiled.SMALL_BATCH], self.fast)
            run_full = partial(self._image_vectors, tower, batch, self.fast)
            reason = (
                guard.disagreement(run_small, expected[: compiled.SMALL_BATCH], floor)
                or guard.disagreement(run_full, expected, floor)
                or guard.slowness(run_full, best_seconds)
            )
            if reason:
                guard.turn_off("compilation" if is_current else "compiled FP8", reason)
            else:
                best_seconds = guard.best_seconds(run_full)
                self._compiled = tower
                self._compiled_engine = engine

    def _image_vectors(self, tower: ImageTower, pixels: Tensor, fast: bool) -> Tensor:
        """Returns the embeddings alone, for the guard. Rounding may harmlessly move a patch between regions."""
        return tower(pixels, fast)[:, : self._checkpoint.dimension]

    def _embed_in_float32(self, pixels: Tensor) -> Embedded:
        """Embeds again the images whose vectors overflowed in a lower precision."""
        if self.engine.dtype == torch.float32 and not self.engine.eight_bits:
            raise EmbedstoreError(f"{self._checkpoint.space} gives vectors that are not finite. Check its weights.")
        encoder = self._thread.submit(self._float32_encoder).result()
        return encoder.embed(pixels)

    def _float32_encoder(self) -> "ImageEncoder":
        if self._fallback_encoder is None:
            self._fallback_encoder = ImageEncoder(self._checkpoint, Engine(self.engine.device), fast=self.fast)
        return self._fallback_encoder

    def _run(self, pixels: Tensor) -> tuple[Vectors, bool, float]:
        """Runs a batch without CUDA. Returns the output, whether it ran compiled, and the seconds that it took."""
        started = time.perf_counter()
        with torch_threads(self.threads):
            vectors, was_compiled = self._forward(pixels.to(self.engine.device))
            return vectors.cpu().numpy(), was_compiled, time.perf_counter() - started

    def _on_cuda(self, pixels: Tensor) -> tuple[Vectors, bool, float]:
        """Runs a batch on CUDA, and returns the same as `_run`.

        The model's thread only queues kernels. It is the caller who waits, so the GPU always has a next batch.
        """
        device = self.engine.device
        started = torch.cuda.Event(enable_timing=True, blocking=True)
        finished = torch.cuda.Event(enable_timing=True, blocking=True)

        def queue(uploaded: Tensor) -> tuple[Tensor, bool]:
            with torch.cuda.device(device):
                started.record()
                result = self._forward(uploaded)
                finished.record()
            return result

        # The device first, or leaving the stream would go back to GPU 0, and open a context there.
        with torch.cuda.device(device), torch.cuda.stream(self._upload_stream):
            uploaded = pixels.to(device)  # returns once the bytes are there, and waits for no other stream
            vectors, was_compiled = self._thread.submit(queue, uploaded).result()
            finished.synchronize()  # `uploaded` lives until now, so the allocator cannot hand its memory on too soon
            return vectors.cpu().numpy(), was_compiled, started.elapsed_time(finished) / 1000

    @torch.inference_mode()
    def _forward(self, pixels: Tensor) -> tuple[Tensor, bool]:
        """Returns the tower's output, and whether it ran compiled. Batches are halved until they fit in memory."""
        while True:
            is_large_enough = min(len(pixels), self._largest_batch) >= compiled.MIN_BATCH
            tower = self._compiled if is_large_enough and self._compiled else self._tower
            assert tower
            try:
                with nullcontext() if tower is self._compiled else _without_cudnn_attention():
                    output = torch.cat([tower(chunk, self.fast) for chunk in pixels.split(self._largest_batch)]).float()
                vectors = output[:, : self._checkpoint.dimension]  # a view, without the extra vectors
                vectors /= vectors.norm(dim=-1, keepdim=True)
                return output, tower is self._compiled
            except RuntimeError as error:
                if not is_out_of_memory(error) or min(self._largest_batch, len(pixels)) == 1:
                    raise
                self._largest_batch = min(self._largest_batch, len(pixels)) // 2
                log.info("Out of memory on %s: batches are now of %d.", self.engine.device, self._largest_batch)


def _repeat_to(pixels: Tensor, count: int) -> Tensor:
    """Repeats the images until they make a batch of `count`."""
    return pixels[torch.arange(count) % len(pixels)]


def _without_cudnn_attention() -> AbstractContextManager[object]:
    """Returns a context that rules out cuDNN's attention, which takes about 0.4 s to plan each new shape.

    Only compiled batches may use it, since they have just two shapes.
    """
    kernels: AbstractContextManager[object] = sdpa_kernel(
        [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    )
    return kernels
