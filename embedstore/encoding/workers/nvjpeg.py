"""Decodes and resizes JPEGs on the GPU, which takes the batches that the CPU has no free core for."""

import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from embedstore.encoding.workers.decoders import CpuDecoder, Decoded
from embedstore.encoding.workers.loader import Outcome
from embedstore.encoding.workers.loaders import Loaders
from embedstore.encoding.workers.slots import Slot, Span
from embedstore.images.plain_jpegs import PlainJpeg
from embedstore.images.preprocess import BICUBIC, BILINEAR, Pixels, Preprocess
from embedstore.models import guard
from embedstore.models.image_encoder import ImageEncoder

INTERPOLATION_MODES = {BILINEAR: "bilinear", BICUBIC: "bicubic"}
MAX_CHECKED_IMAGES = 32  # of one kind of JPEG, that a check decodes on both the CPU and the GPU
IMAGES_BETWEEN_CHECKS = 16_384  # images of that kind that a full check vouches for


class SharedDecoder:
    """Decodes on the CPU, and on the GPU too while every core is decoding already.

    The GPU takes only those kinds of JPEG for which a check has shown that it leads to the CPU's vectors.
    """

    def __init__(self, preprocess: Preprocess, encoder: ImageEncoder, loaders: Loaders) -> None:
        self._encoder = encoder
        self._loaders = loaders
        self._cpu = CpuDecoder(loaders)
        self._gpu = GpuDecoder(preprocess, encoder.engine.device)
        self._gpu_lock = threading.Lock()
        self._can_resize = preprocess.fit != "patches" and preprocess.resample in INTERPOLATION_MODES
        self._until_next_check: Counter[str] = Counter()  # by kind: the images that the GPU may still take
        self._refused_kinds: set[str] = set()

    def decode(self, slot: Slot, spans: Sequence[Span]) -> Decoded:
        wants_gpu = self._can_resize and self._loaders.are_all_decoding
        if wants_gpu and self._gpu_lock.acquire(blocking=False):
            try:
                with suppress(RuntimeError):  # one damaged file fails nvJPEG's whole batch
                    if gpu_jpegs := self._choose_for_gpu(slot, spans):
                        return self._decode_on_both(slot, spans, gpu_jpegs)
            finally:
                self._gpu_lock.release()
        return self._cpu.decode(slot, spans)

    def _choose_for_gpu(self, slot: Slot, spans: Sequence[Span]) -> dict[int, PlainJpeg]:
        """Returns the files that the GPU is trusted with, by position. Runs any check that is due."""
        by_kind: dict[str, dict[int, PlainJpeg]] = defaultdict(dict)
        for file, jpeg in enumerate(self._loaders.inspect(slot, spans)):
            if jpeg and jpeg.kind not in self._refused_kinds:
                by_kind[jpeg.kind][file] = jpeg

        chosen: dict[int, PlainJpeg] = {}
        for kind, jpegs in by_kind.items():
            if self._until_next_check[kind] <= 0:
                sample = list(jpegs)[:MAX_CHECKED_IMAGES]
                self._check(slot, {spans[file]: jpegs[file] for file in sample}, kind)
            if self._until_next_check[kind] > 0:
                self._until_next_check[kind] -= len(jpegs)
                chosen |= jpegs
        return chosen

    def _check(self, slot: Slot, sample: dict[Span, PlainJpeg], kind: str) -> None:
        """Decodes a sample both ways, and refuses its kind if the GPU is wrong or slow. Otherwise trusts it a while."""
        sample_spans = list(sample)
        on_cpu = self._cpu.decode(slot, sample_spans)
        for files, cpu_pixels in on_cpu.batches:  # none if all are damaged
            spans = [sample_spans[file] for file in files]
            decode_on_gpu = partial(self._gpu.decode, slot, spans, [sample[span] for span in spans])
            reason = self._disagreement(decode_on_gpu, cpu_pixels) or guard.slowness(decode_on_gpu, on_cpu.seconds)
            if reason:
                guard.turn_off(f"GPU decoding for {kind}", reason)
                self._refused_kinds.add(kind)
            else:
                # A small sample vouches for less.
                self._until_next_check[kind] = IMAGES_BETWEEN_CHECKS * len(spans) // MAX_CHECKED_IMAGES

    def _disagreement(self, decode_on_gpu: Callable[[], Tensor], cpu_pixels: Pixels | Tensor) -> str | None:
        """Says how the vectors of the GPU's pixels fall short of those of the CPU's, if they do."""

        def embed(pixels: Pixels | Tensor) -> Tensor:
            return torch.from_numpy(self._encoder.embed(pixels).vectors)

        floor = guard.MIN_FAST_COSINE if self._encoder.fast else guard.MIN_COSINES["GPU decoding"]
        return guard.disagreement(lambda: embed(decode_on_gpu()), embed(cpu_pixels), floor)

    def _decode_on_both(self, slot: Slot, spans: Sequence[Span], gpu_jpegs: dict[int, PlainJpeg]) -> Decoded:
        """Decodes `gpu_jpegs` on the GPU and the other files on the CPU, and merges the results."""
        started = time.perf_counter()
        gpu_files = list(gpu_jpegs)
        gpu_pixels = self._gpu.decode(slot, [spans[file] for file in gpu_files], list(gpu_jpegs.values()))
        seconds = time.perf_counter() - started

        shape = tuple(gpu_pixels.shape[1:])
        outcomes: dict[int, Outcome] = {}
        for file, jpeg in gpu_jpegs.items():
            width, height = jpeg.size
            outcomes[file] = (width, height, "nvjpeg", shape, jpeg.exif)
        batches: list[tuple[list[int], Pixels | Tensor]] = [(gpu_files, gpu_pixels)]

        cpu_files = [file for file in range(len(spans)) if file not in gpu_jpegs]
        if cpu_files:
            on_cpu = self._cpu.decode(slot, [spans[file] for file in cpu_files])
            outcomes.update(zip(cpu_files, on_cpu.outcomes, strict=True))
            for positions, pixels in on_cpu.batches:
                files = [cpu_files[position] for position in positions]
                batches.append((files, pixels))
            seconds += on_cpu.seconds
        return Decoded([outcomes[file] for file in range(len(spans))], batches, seconds)


class GpuDecoder:
    """Decodes JPEGs with nvJPEG and resizes them, on a CUDA stream of its own."""

    def __init__(self, preprocess: Preprocess, device: torch.device) -> None:
        self._preprocess = preprocess
        self._device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def decode(self, slot: Slot, spans: Sequence[Span], jpegs: Sequence[PlainJpeg]) -> Tensor:
        """Returns uint8 [files, height, width, 3], on the device."""
        from torchcodec.decoders import decode_jpeg  # here, where the guard turns a failure into a warning

        # A stream of None and a device of -1 do nothing.
        with torch.cuda.device(self._device if self._stream else -1), torch.cuda.stream(self._stream):
            encoded = [torch.frombuffer(bytearray(slot.read(span)), dtype=torch.uint8) for span in spans]
            decoded = decode_jpeg(encoded, mode="RGB", device=self._device)
            resized = torch.cat([self._resize(image, jpeg.size) for image, jpeg in zip(decoded, jpegs, strict=True)])
            resized.round_().clamp_(0, 255)  # float [files, 3, height, width]
            pixels = resized.permute(0, 2, 3, 1).to(torch.uint8, memory_format=torch.contiguous_format)
        if self._stream:
            self._stream.synchronize()  # the model reads them on another stream
        return pixels

    def _resize(self, image: Tensor, original_size: tuple[int, int]) -> Tensor:
        """Scales a whole image and then crops it: [3, height, width] -> float [1, 3, model's height, model's width]."""
        original_width, original_height = original_size
        (width, height), (left, top, right, bottom) = self._preprocess.plan(original_width, original_height)
        x_scale = width / (right - left)
        y_scale = height / (bottom - top)
        scaled_shape = round(original_height * y_scale), round(original_width * x_scale)
        mode = INTERPOLATION_MODES[self._preprocess.resample]
        scaled = F.interpolate(image[None].float(), scaled_shape, mode=mode, antialias=True)
        return scaled.narrow(2, round(top * y_scale), height).narrow(3, round(left * x_scale), width)
