"""The worker of one device, in this process."""

import logging
import threading
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from embedstore.encoding.messages import Cut, Encoded, Read, Settings, ShardRange
from embedstore.encoding.workers.decoders import CpuDecoder, Decoded, Decoder
from embedstore.encoding.workers.loader import ImageInfo, Outcome
from embedstore.encoding.workers.loaders import FilesToCut, Loaders
from embedstore.encoding.workers.slots import Span
from embedstore.errors import EmbedstoreError
from embedstore.formats.store.extras import Extra
from embedstore.formats.store.fragments import split_name
from embedstore.formats.store.rows import content_table, encoder_name
from embedstore.models.checkpoint import checkpoint_for
from embedstore.sources.items import Item
from embedstore.sources.takeout import takeout_columns
from embedstore.vectors import Vectors

if TYPE_CHECKING:
    from embedstore.models.image_encoder import ImageEncoder

log = logging.getLogger(__name__)

# The model is compiled if it has more than these seconds of work left. Compiling takes a minute or two, and saves
# perhaps a quarter.
MIN_SECONDS_TO_COMPILE = 600
# The fastest of this many batches gives the model's speed, because a first one also loads kernels and allocates memory.
TIMED_BATCHES = 3
MIN_TIMED_GPU_BATCH = 64  # images. A GPU's smaller batches say little of its speed.
ACCELERATED_DEVICES = ("cuda",)  # the device types that compile, and that decode JPEGs


@dataclass(frozen=True)
class ModelOutput:
    """What the model made of some files, each of which is named by its position among them."""

    vectors: Vectors  # [files, dimension], with zeros for a file that did not decode
    engines: dict[int, str] = field(default_factory=dict)
    extras: dict[Extra, dict[int, bytes]] = field(default_factory=dict)  # the stored values of each kind that is made


@dataclass
class SlotContents:
    """What a slot holds: the files that were read, and later the latest fragments that were cut from them."""

    read: Read
    spans: list[Span]  # of the files
    is_loose: bool  # they are no members of a container
    files_to_cut: FilesToCut | None = None
    fragments: list[ImageInfo] = field(default_factory=list)

    def file_uri(self, position: int) -> str:
        uri = self.read.items[position].uri
        return split_name(uri)[0] if self.files_to_cut else uri


class LocalWorker:
    """A `Worker` that runs the model in this process, and reads and decodes in loader processes."""

    def __init__(self, settings: Settings, device: str, cores: int) -> None:
        self.cores = cores
        self._settings = settings
        self._device = device
        checkpoint = checkpoint_for(settings.space, None, holder="The store", growing=True)
        self._checkpoint = checkpoint.with_extras(settings.extras)
        if settings.fast and not self._checkpoint.vision_network:
            raise EmbedstoreError("--fast is for models whose image tower is a plain ViT. Run this model without it.")
        model_bytes = sum(file.stat().st_size for file in checkpoint.weights)
        is_exact = settings.precision == "float32"
        self._loaders = Loaders(
            checkpoint.preprocess, exact=is_exact, cores=cores, model_bytes=model_bytes, kinds=settings.cuts.kinds
        )
        self._cpu_decoder = CpuDecoder(self._loaders)
        self._decoder: Decoder = self._cpu_decoder
        self._contents: dict[int, SlotContents] = {}  # by slot
        self._load_lock = threading.Lock()
        self._encoder: ImageEncoder | None = None
        # In the latest batches. The zero holds off compiling until TIMED_BATCHES have been timed.
        self._seconds_per_image: deque[float] = deque([0.0], maxlen=TIMED_BATCHES)

    def is_ready(self) -> bool:
        return True

    def read(self, slot: int, images: Sequence[Item] | ShardRange) -> Read:
        """Reads images into a slot, and hashes them."""
        memory = self._loaders.slots[slot]
        if isinstance(images, ShardRange):
            read, spans = self._loaders.read_shard_range(memory, images)
        else:
            read, spans = self._loaders.read_files(memory, images)
        self._contents[slot] = SlotContents(read, spans, is_loose=not isinstance(images, ShardRange))
        return read

    def cut(self, slot: int, cuts: Sequence[Cut], count: int) -> Read:
        """Starts or goes on to cut files of a slot, and leaves the fragments' pictures in it."""
        contents = self._contents[slot]
        if cuts:
            files = ((cut, contents.spans[cut.position], contents.read.content_hashes[cut.position]) for cut in cuts)
            contents.files_to_cut = FilesToCut(deque(files))
        assert contents.files_to_cut
        contents.read, contents.fragments = self._loaders.cut(self._loaders.slots[slot], contents.files_to_cut, count)
        return contents.read

    def encode(self, slot: int, positions: Sequence[int], images_left: int) -> Encoded:
        """Decodes the images at these positions of a slot, and runs the model on those that have a picture."""
        contents = self._contents[slot]
        memory = self._loaders.slots[slot]
        if contents.files_to_cut:
            outcomes: list[Outcome] = [contents.fragments[position] for position in positions]
            decoded = self._cpu_decoder.from_rows(memory, outcomes, positions, contents.read.seconds)
        else:
            decoded = self._decoder.decode(memory, [contents.spans[position] for position in positions])
        seconds = {"decode": decoded.seconds, "model": 0.0}
        output = self._run_model(decoded, images_left, seconds)
        if self._encoder and output.engines:
            self._tune(self._encoder, seconds, images=len(output.engines))

        pictures: dict[int, ImageInfo] = {}
        errors = {}
        for file, outcome in enumerate(decoded.outcomes):
            if isinstance(outcome, str):
                errors[positions[file]] = outcome
            else:
                pictures[file] = outcome
        encoded_positions = [positions[file] for file in pictures]
        uris = [contents.file_uri(position) for position in encoded_positions] if contents.is_loose else []
        return Encoded(encoded_positions, self._columns(pictures, output, uris), errors, seconds)

    def close(self) -> None:
        self._loaders.close()

    def _run_model(self, decoded: Decoded, images_left: int, seconds: dict[str, float]) -> ModelOutput:
        """Embeds each batch of pixels, and adds the time that it takes to `seconds`."""
        output = ModelOutput(np.zeros((len(decoded.outcomes), self._checkpoint.dimension), np.float32))
        for files, pixels in decoded.batches:
            encoder = self._encoder or self._load_encoder(images_left, seconds)
            if encoder.engine.device.type in ACCELERATED_DEVICES and self._should_compile(images_left):
                encoder.compile(pixels)
            embedded = encoder.embed(pixels)
            output.vectors[files] = embedded.vectors
            output.engines.update(zip(files, embedded.engines, strict=True))
            for extra, values in embedded.extras.items():
                output.extras.setdefault(extra, {}).update(zip(files, extra.pack(values), strict=True))
            seconds["model"] += embedded.seconds
        return output

    def _should_compile(self, images_left: int) -> bool:
        """Returns the user's choice, or else whether enough work is left for compiling to pay."""
        if self._settings.compile is not None:
            return self._settings.compile
        return images_left * min(self._seconds_per_image) > MIN_SECONDS_TO_COMPILE

    def _columns(self, pictures: dict[int, ImageInfo], output: ModelOutput, uris: list[str]) -> pa.Table:
        """Returns the columns that come from an image's bytes, with a row for each picture. Loose files have `uris`."""
        sizes = []
        encoder_names = []
        exifs = []
        for file, (width, height, decoder, _shape, exif) in pictures.items():
            sizes.append((width, height))
            encoder_names.append(encoder_name(output.engines[file], decoder, fast=self._settings.fast))
            exifs.append(exif)
        for exif, uri in zip(exifs, uris, strict=False):
            exif |= takeout_columns(uri)
        extras = {extra: [values[file] for file in pictures] for extra, values in output.extras.items()}
        return content_table(output.vectors[list(pictures)], sizes, encoder_names, exifs, extras)

    def _load_encoder(self, images_left: int, seconds: dict[str, float]) -> "ImageEncoder":
        """Loads the model unless another thread has, and notes the time in `seconds`.

        It waits until an image needs it, so a run that meets only copies and broken files never imports torch.
        """
        with self._load_lock:
            if self._encoder is not None:
                return self._encoder
            started = time.perf_counter()
            from embedstore.models.engine import engine_for
            from embedstore.models.image_encoder import ImageEncoder

            settings = self._settings
            engine = engine_for(
                self._checkpoint, self._device, settings.precision, fast=settings.fast, images=images_left
            )
            is_accelerated = engine.device.type in ACCELERATED_DEVICES
            if settings.compile and not is_accelerated:
                log.warning("--compile is for CUDA devices, and changes nothing on %s.", engine.device)
            self._encoder = ImageEncoder(self._checkpoint, engine, fast=settings.fast, cores=self.cores)
            if is_accelerated and settings.precision != "float32":
                from embedstore.encoding.workers.nvjpeg import SharedDecoder

                self._decoder = SharedDecoder(self._checkpoint.preprocess, self._encoder, self._loaders)
            seconds["load"] = time.perf_counter() - started
            return self._encoder

    def _tune(self, encoder: "ImageEncoder", seconds: dict[str, float], images: int) -> None:
        """Notes the model's speed, and gives it a share of the cores that matches its share of the work.

        With more, the threads of a model on the CPU would spin while loaders wait.
        """
        if images >= MIN_TIMED_GPU_BATCH or encoder.engine.device.type == "cpu":
            self._seconds_per_image.append(seconds["model"] / images)
        model_core_seconds = seconds["model"] * encoder.threads
        fair_threads = round(self.cores * model_core_seconds / (model_core_seconds + seconds["decode"]))
        encoder.threads = min(encoder.max_threads, max(1, fair_threads))
