"""Decoding and resizing JPEGs on the GPU, which takes the batches that the CPU has no free core for."""

import threading
import time
import warnings
from collections.abc import Sequence
from contextlib import suppress

import torch
import torch.nn.functional as F
from torch import Tensor

from embedstore.encoding.workers.decoders import CpuDecoder, Decoded, Decoder
from embedstore.encoding.workers.loader import Facts
from embedstore.encoding.workers.loaders import Loaders
from embedstore.encoding.workers.slots import Slot, Span
from embedstore.images.decode import draft_divisor, open_image, orientation_of
from embedstore.images.preprocess import BICUBIC, BILINEAR, Preprocess
from embedstore.models import guard
from embedstore.models.image_encoder import ImageEncoder

MODES = {BILINEAR: "bilinear", BICUBIC: "bicubic"}
CHECKED_IMAGES = 32
END_OF_IMAGE = b"\xff\xd9"

warnings.filterwarnings("ignore", message=".*image decoding and encoding capabilities of TorchVision")


class SharedDecoder:
    """The GPU takes a batch when every core is decoding one already, once it has given the CPU's vectors."""

    def __init__(self, preprocess: Preprocess, encoder: ImageEncoder, loaders: Loaders) -> None:
        self._encoder, self._loaders = encoder, loaders
        self._cpu = CpuDecoder(loaders)
        self._gpu = GpuDecoder(preprocess, encoder.engine.device, self._cpu)
        self._busy = threading.Lock()
        self._is_sound: bool | None = None if preprocess.fit != "patches" and preprocess.resample in MODES else False

    def decode(self, slot: Slot, spans: Sequence[Span]) -> Decoded:
        if self._is_sound is not False and self._loaders.are_all_decoding and self._busy.acquire(blocking=False):
            try:
                if self._is_sound is None:
                    self._check(slot, spans[:CHECKED_IMAGES])
                if self._is_sound:
                    with suppress(RuntimeError):  # one damaged file fails nvJPEG's whole batch
                        return self._gpu.decode(slot, spans)
            finally:
                self._busy.release()
        return self._cpu.decode(slot, spans)

    def _check(self, slot: Slot, spans: Sequence[Span]) -> None:
        def vectors(decoder: Decoder) -> Tensor:
            return torch.from_numpy(self._encoder.embed(decoder.decode(slot, spans).batches[0][1]).vectors)

        outcomes = self._cpu.decode(slot, spans).outcomes
        sound = [span for span, facts in zip(spans, outcomes, strict=True) if not isinstance(facts, str)]
        if spans := [span for span in sound if self._gpu.size_if_suitable(slot.read(span))]:
            floor = guard.FLOORS["FP8" if self._encoder.fast else "GPU decoding"]  # merging magnifies small differences
            if reason := guard.disagreement(lambda: vectors(self._gpu), vectors(self._cpu), floor):
                guard.turn_off("GPU decoding", reason)
            self._is_sound = not reason


class GpuDecoder:
    """It takes upright, whole, baseline JPEGs of an ordinary size, and passes the other files to `fallback`."""

    def __init__(self, preprocess: Preprocess, device: torch.device, fallback: Decoder) -> None:
        self._preprocess, self._device, self._fallback = preprocess, device, fallback
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def decode(self, slot: Slot, spans: Sequence[Span]) -> Decoded:
        started, files = time.perf_counter(), [slot.read(span) for span in spans]
        sizes = {n: size for n, data in enumerate(files) if (size := self.size_if_suitable(data))}
        pixels = self._pixels([files[n] for n in sizes], list(sizes.values())) if sizes else None
        seconds, others = time.perf_counter() - started, [n for n in range(len(files)) if n not in sizes]
        rest = self._fallback.decode(slot, [spans[n] for n in others]) if others else Decoded([], [], 0)

        outcomes: dict[int, Facts | str] = dict(zip(others, rest.outcomes, strict=True))
        batches = [([others[n] for n in which], batch) for which, batch in rest.batches]
        if pixels is not None:
            outcomes |= {n: (*size, "nvjpeg", tuple(pixels.shape[1:])) for n, size in sizes.items()}
            batches.insert(0, (list(sizes), pixels))
        return Decoded([outcomes[n] for n in range(len(files))], batches, seconds + rest.seconds)

    def size_if_suitable(self, data: bytes) -> tuple[int, int] | None:
        if data.startswith(b"\xff\xd8") and data.endswith(END_OF_IMAGE):  # nvJPEG may not mind a file that is cut
            with suppress(Exception):  # the CPU says what is wrong with it
                image = open_image(data)
                is_plain = (
                    image.mode in ("RGB", "L") and not image.info.get("progressive") and orientation_of(image) == 1
                )
                if (
                    is_plain
                    and max(image.size) <= 4 * min(image.size)
                    and draft_divisor(image.size, self._preprocess) == 1
                ):
                    return image.size
        return None

    def _pixels(self, files: list[bytes], sizes: list[tuple[int, int]]) -> Tensor:
        from torchvision.io import ImageReadMode, decode_jpeg

        # A stream of None and a device of -1 do nothing.
        with torch.cuda.device(self._device if self._stream else -1), torch.cuda.stream(self._stream):
            encoded = [torch.frombuffer(bytearray(data), dtype=torch.uint8) for data in files]
            decoded = decode_jpeg(encoded, ImageReadMode.RGB, self._device)
            resized = torch.cat([self._resized(image, size) for image, size in zip(decoded, sizes, strict=True)])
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
