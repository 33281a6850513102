"""How a model wants its pictures sized and scaled."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Pixels = NDArray[np.uint8]  # [height, width, 3], RGB
Box = tuple[float, float, float, float]  # left, top, right, bottom

BILINEAR, BICUBIC = 2, 3  # as Pillow numbers them


@dataclass(frozen=True)
class Picture:
    pixels: Pixels
    width: int  # of the upright original
    height: int
    decoder: str
    exif: dict[str, Any]


@dataclass(frozen=True)
class Preprocess:
    """Every field goes into the `space_id`, under its own name."""

    width: int
    height: int
    # squash: ignore the aspect ratio. crop: scale the short side to `edge` and keep the centre.
    # patches: keep the aspect ratio, in as many whole patches of side `edge` as width x height has room for.
    fit: Literal["squash", "crop", "patches"]
    edge: int
    resample: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    # torchvision, and so open_clip and timm, round half a pixel of the crop's margin to even. transformers drops it.
    round_margin: bool = False

    def plan(self, width: int, height: int) -> tuple[tuple[int, int], Box]:
        """The size of the model's picture, and the part of a width x height image that it shows."""
        if self.fit == "squash":
            return (self.width, self.height), (0, 0, width, height)
        if self.fit == "patches":
            return self._in_patches(width, height), (0, 0, width, height)
        left, right = self._centre(width, min(width, height), self.width)
        top, bottom = self._centre(height, min(width, height), self.height)
        return (self.width, self.height), (left, top, right, bottom)

    def _centre(self, side: int, shortest: int, keep: int) -> tuple[float, float]:
        # Cropping before scaling gives the same picture, and spares a 1 x 50,000 strip from becoming gigabytes.
        scaled = int(self.edge * side / shortest)
        margin = round((scaled - keep) / 2) if self.round_margin else (scaled - keep) // 2
        return margin * side / scaled, (margin + keep) * side / scaled

    def _in_patches(self, width: int, height: int) -> tuple[int, int]:
        def size(scale: float) -> tuple[int, int]:
            across, down = (max(1, math.ceil(side * scale / self.edge)) for side in (width, height))
            return across * self.edge, down * self.edge

        low, high = 1e-6, 100.0  # the bounds and tolerance that SigLIP 2 NaFlex was published with
        while high - low >= 1e-5:
            middle = (low + high) / 2
            low, high = (middle, high) if math.prod(size(middle)) <= self.width * self.height else (low, middle)
        return size(low)
