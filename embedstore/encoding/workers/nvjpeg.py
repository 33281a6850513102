"""Decoding and resizing JPEGs on the GPU, which takes the batches that the CPU has no free core for."""

import threading
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from embedstore.encoding.workers.decoders import CpuDecoder, Decoded
from embedstore.encoding.workers.loader import Facts
from embedstore.encoding.workers.loaders import Loaders
from embedstore.encoding.workers.slots import Slot, Span
from embedstore.images.plain_jpegs import PlainJpeg
from embedstore.images.preprocess import BICUBIC, BILINEAR, Pixels, Preprocess
from embedstore.models import guard
from embedstore.models.image_encoder import ImageEncoder

MODES = {BILINEAR: "bilinear", BICUBIC: "bicubic"}
CHECKED_IMAGES, CHECK_EVERY = 32, 16_384  # of each kind


class SharedDecoder:
    """When every core is decoding already, the GPU takes those kinds of JPEG that it gives the CPU's vectors for."""

    def __init__(self, preprocess: Preprocess, encoder: ImageEncoder, loaders: Loaders) -> None:
        self._encoder, self._loaders = encoder, loaders
        self._cpu, self._gpu = CpuDecoder(loaders), GpuDecoder(preprocess, encoder.engine.device)
        self._busy = threading.Lock()
        self._can_resize = preprocess.fit != "patches" and preprocess.resample in MODES
        self._credit = Counter[str]()  # by kind: the images that the GPU may take before its next check
        self._refused = set[str]()

    def decode(self, slot: Slot, spans: Sequence[Span]) -> Decoded:
        if self._can_resize and self._loaders.are_all_decoding and self._busy.acquire(blocking=False):
            try:
                with suppress(RuntimeError):  # one damaged file fails nvJPEG's whole batch
                    if taken := self._trusted(slot, spans):
                        return self._together(slot, spans, taken)
            finally:
                self._busy.release()
        return self._cpu.decode(slot, spans)

    def _trusted(self, slot: Slot, spans: Sequence[Span]) -> dict[int, PlainJpeg]:
        kinds = defaultdict[str, dict[int, PlainJpeg]](dict)
        for n, jpeg in enumerate(self._loaders.inspect(slot, spans)):
            if jpeg and jpeg.kind not in self._refused:
                kinds[jpeg.kind][n] = jpeg
        taken: dict[int, PlainJpeg] = {}
        for kind, jpegs in kinds.items():
            if self._credit[kind] <= 0:
                self._check(slot, {spans[n]: jpegs[n] for n in list(jpegs)[:CHECKED_IMAGES]}, kind)
            if self._credit[kind] > 0:
                self._credit[kind] -= len(jpegs)
                taken |= jpegs
        return taken

    def _check(self, slot: Slot, jpegs: dict[Span, PlainJpeg], kind: str) -> None:
        def vectors(pixels: Pixels | Tensor) -> Tensor:
            return torch.from_numpy(self._encoder.embed(pixels).vectors)

        for files, pixels in (decoded := self._cpu.decode(slot, list(jpegs))).batches:  # none if all are damaged
            spans = [list(jpegs)[n] for n in files]
            attempt = partial(self._gpu, slot, spans, [jpegs[span] for span in spans])
            floor = guard.FAST_FLOOR if self._encoder.fast else guard.FLOORS["GPU decoding"]
            reason = guard.disagreement(lambda: vectors(attempt()), vectors(pixels), floor)  # noqa: B023
            if reason := reason or guard.slowness(attempt, decoded.seconds):
                guard.turn_off(f"GPU decoding for {kind}", reason)
                self._refused.add(kind)
            else:
                self._credit[kind] = CHECK_EVERY * len(spans) // CHECKED_IMAGES  # a small sample vouches for less

    def _together(self, slot: Slot, spans: Sequence[Span], taken: dict[int, PlainJpeg]) -> Decoded:
        started, pixels = time.perf_counter(), self._gpu(slot, [spans[n] for n in taken], list(taken.values()))
        seconds, others = time.perf_counter() - started, [n for n in range(len(spans)) if n not in taken]
        rest = self._cpu.decode(slot, [spans[n] for n in others]) if others else Decoded([], [], 0)
        outcomes: dict[int, Facts | str] = dict(zip(others, rest.outcomes, strict=True))
        outcomes |= {n: (*jpeg.size, "nvjpeg", tuple(pixels.shape[1:]), jpeg.exif) for n, jpeg in taken.items()}
        batches = [(list(taken), pixels), *(([others[n] for n in which], batch) for which, batch in rest.batches)]
        return Decoded([outcomes[n] for n in range(len(spans))], batches, seconds + rest.seconds)


class GpuDecoder:
    def __init__(self, preprocess: Preprocess, device: torch.device) -> None:
        self._preprocess, self._device = preprocess, device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def __call__(self, slot: Slot, spans: Sequence[Span], jpegs: Sequence[PlainJpeg]) -> Tensor:
        """uint8 [files, height, width, 3], on the device."""
        from torchcodec.decoders import decode_jpeg  # here, where the guard turns a failure into a warning

        # A stream of None and a device of -1 do nothing.
        with torch.cuda.device(self._device if self._stream else -1), torch.cuda.stream(self._stream):
            encoded = [torch.frombuffer(bytearray(slot.read(span)), dtype=torch.uint8) for span in spans]
            decoded = decode_jpeg(encoded, mode="RGB", device=self._device)
            resized = torch.cat([self._resized(image, jpeg.size) for image, jpeg in zip(decoded, jpegs, strict=True)])
            pixels = (
                resized.round_()
                .clamp_(0, 255)
                .permute(0, 2, 3, 1)
                .to(torch.uint8, memory_format=torch.contiguous_format)
            )
        if self._stream:
            self._stream.synchronize()  # the model reads them on another stream
        return pixels

    def _resized(self, image: Tensor, original: tuple[int, int]) -> Tensor:
        """[3, height, width] -> float [1, 3, model's height, model's width]"""
        (width, height), (left, top, right, bottom) = self._preprocess.plan(*original)
        across, down = width / (right - left), height / (bottom - top)
        whole = round(original[1] * down), round(original[0] * across)
        scaled = F.interpolate(image[None].float(), whole, mode=MODES[self._preprocess.resample], antialias=True)
        return scaled.narrow(2, round(top * down), height).narrow(3, round(left * across), width)
