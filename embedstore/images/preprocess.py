"""How a model wants its pictures sized and scaled."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Pixels = NDArray[np.uint8]  # [height, width, 3], RGB
Box = tuple[float, float, float, float]  # left, top, right, bottom

# Resampling filters, as Pillow numbers them.
BILINEAR = 2
BICUBIC = 3

# The bounds and tolerance of the search for a scale that SigLIP 2 NaFlex was published with.
MIN_PATCH_SCALE = 1e-6
MAX_PATCH_SCALE = 100.0
PATCH_SCALE_TOLERANCE = 1e-5


@dataclass(frozen=True)
class Picture:
    """A decoded image at the model's size, and what the store records about the original."""

    pixels: Pixels
    width: int  # of the upright original
    height: int
    decoder: str
    exif: dict[str, Any]


@dataclass(frozen=True)
class Preprocess:
    """A model's input size and normalisation. Every field goes into the `space_id`, under its own name."""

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
        """Returns the size of the model's picture, and the part of a width x height image that it shows."""
        if self.fit == "squash":
            return (self.width, self.height), (0, 0, width, height)
        if self.fit == "patches":
            return self._size_in_patches(width, height), (0, 0, width, height)
        short_side = min(width, height)
        left, right = self._centre_span(width, short_side, self.width)
        top, bottom = self._centre_span(height, short_side, self.height)
        return (self.width, self.height), (left, top, right, bottom)

    def _centre_span(self, side: int, short_side: int, crop_side: int) -> tuple[float, float]:
        """Returns where the centre crop starts and stops along one side, in the original's pixels."""
        # Cropping before scaling gives the same picture, and spares a 1 x 50,000 strip from becoming gigabytes.
        scaled_side = int(self.edge * side / short_side)
        excess = scaled_side - crop_side
        margin = round(excess / 2) if self.round_margin else excess // 2
        return margin * side / scaled_side, (margin + crop_side) * side / scaled_side

    def _size_in_patches(self, width: int, height: int) -> tuple[int, int]:
        """Returns the largest size in whole patches that the model has room for, by bisecting the scale."""

        def size_at(scale: float) -> tuple[int, int]:
            columns = max(1, math.ceil(width * scale / self.edge))
            rows = max(1, math.ceil(height * scale / self.edge))
            return columns * self.edge, rows * self.edge

        low, high = MIN_PATCH_SCALE, MAX_PATCH_SCALE
        while high - low >= PATCH_SCALE_TOLERANCE:
            middle = (low + high) / 2
            if math.prod(size_at(middle)) <= self.width * self.height:
                low = middle
            else:
                high = middle
        return size_at(low)
