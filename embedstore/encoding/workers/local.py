"""The worker of one device, in this process."""

import logging
import threading
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from embedstore.encoding.messages import Encoded, Read, Settings, ShardRange
from embedstore.encoding.workers.decoders import CpuDecoder, Decoder
from embedstore.encoding.workers.loaders import Loaders
from embedstore.encoding.workers.slots import Span
from embedstore.errors import EmbedstoreError
from embedstore.formats.store.regions import COUNT, packed
from embedstore.formats.store.rows import encoder_name, made_from_bytes
from embedstore.models.checkpoint import checkpoint_for
from embedstore.sources.items import Item

if TYPE_CHECKING:
    from embedstore.models.image_encoder import ImageEncoder

log = logging.getLogger(__name__)

COMPILE_FROM = 600  # seconds of model time left. Compiling takes a minute or two, and saves perhaps a quarter.
TIMED_BATCHES = 3  # the fastest of which counts, because a first batch also loads kernels and allocates memory
ACCELERATED = ("cuda",)  # the devices that compile, and that decode JPEGs


class LocalWorker:
    def __init__(self, settings: Settings, device: str, cores: int) -> None:
        self.cores = cores
        self._settings = settings
        self._device = device
        checkpoint = checkpoint_for(settings.space, None, holder="The store", growing=True)
        self._checkpoint = replace(checkpoint, regions=settings.regions)
        if settings.fast and not self._checkpoint.vision_network:
            raise EmbedstoreError("--fast is for models whose image tower is a plain ViT. Run this model without it.")
        model_bytes = sum(file.stat().st_size for file in checkpoint.weights)
        is_exact = settings.precision == "float32"
        self._loaders = Loaders(checkpoint.preprocess, exact=is_exact, cores=cores, model_bytes=model_bytes)
        self._decoder: Decoder = CpuDecoder(self._loaders)
        self._spans: dict[int, list[Span]] = {}  # by slot
        self._loading = threading.Lock()
        self._encoder: ImageEncoder | None = None
        self._model_seconds: deque[float] = deque([0.0], TIMED_BATCHES)  # for an image, in the latest batches

    def is_ready(self) -> bool:
        return True

    def read(self, slot: int, what: Sequence[Item] | ShardRange) -> Read:
        loaders, memory = self._loaders, self._loaders.slots[slot]
        read, self._spans[slot] = (
            loaders.read_stretch(memory, what) if isinstance(what, ShardRange) else loaders.read_files(memory, what)
        )
        return read

    def encode(self, slot: int, positions: Sequence[int], images_left: int) -> Encoded:
        memory, spans = self._loaders.slots[slot], [self._spans[slot][n] for n in positions]
        decoded = self._decoder.decode(memory, spans)
        seconds = {"decode": decoded.seconds, "model": 0.0}
        vectors, engines = np.zeros((len(spans), self._checkpoint.dimension), np.float32), dict[int, str]()
        regions: dict[int, bytes] = {}
        for files, pixels in decoded.batches:
            encoder = self._encoder or self._load(images_left, seconds)
            long_enough = self._settings.compile is None and images_left * min(self._model_seconds) > COMPILE_FROM
            if encoder.engine.device.type in ACCELERATED and (self._settings.compile or long_enough):
                encoder.compile(pixels)
            embedded = encoder.embed(pixels)
            vectors[files], engines = embedded.vectors, engines | dict(zip(files, embedded.engines, strict=True))
            if self._settings.regions:
                regions.update(zip(files, packed(embedded.regions.reshape(len(files), COUNT, -1)), strict=True))
            seconds["model"] += embedded.seconds
        if self._encoder and engines:
            self._tune(self._encoder, seconds, len(engines))
        facts = {n: each for n, each in enumerate(decoded.outcomes) if not isinstance(each, str)}
        columns = made_from_bytes(
            vectors[list(facts)],
            [each[:2] for each in facts.values()],
            [encoder_name(engines[n], each[2], fast=self._settings.fast) for n, each in facts.items()],
            [each[4] for each in facts.values()],
            [regions[n] for n in facts if regions],
        )
        errors = {positions[n]: each for n, each in enumerate(decoded.outcomes) if isinstance(each, str)}
        return Encoded([positions[n] for n in facts], columns, errors, seconds)

    def close(self) -> None:
        self._loaders.close()

    def _load(self, images: int, seconds: dict[str, float]) -> "ImageEncoder":
        """Not before an image needs it: a run that meets only copies and broken files never imports torch."""
        with self._loading:
            if self._encoder is None:
                started, settings = time.perf_counter(), self._settings
                from embedstore.models.engine import engine_for
                from embedstore.models.image_encoder import ImageEncoder

                engine = engine_for(
                    self._checkpoint, self._device, settings.precision, fast=settings.fast, images=images
                )
                if settings.compile and engine.device.type not in ACCELERATED:
                    log.warning("--compile is for CUDA devices, and changes nothing on %s.", engine.device)
                self._encoder = ImageEncoder(self._checkpoint, engine, fast=settings.fast, cores=self.cores)
                if engine.device.type in ACCELERATED and settings.precision != "float32":
                    from embedstore.encoding.workers.nvjpeg import SharedDecoder

                    self._decoder = SharedDecoder(self._checkpoint.preprocess, self._encoder, self._loaders)
                seconds["load"] = time.perf_counter() - started
            return self._encoder

    def _tune(self, encoder: "ImageEncoder", seconds: dict[str, float], images: int) -> None:
        """A model on the CPU gets its share of the cores. With more, its threads would spin while loaders wait."""
        if images >= 64 or encoder.engine.device.type == "cpu":  # a GPU's small batches say little of its speed
            self._model_seconds.append(seconds["model"] / images)
        work = seconds["model"] * encoder.threads
        encoder.threads = min(encoder.most_threads, max(1, round(self.cores * work / (work + seconds["decode"]))))
