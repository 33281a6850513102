"""A decoded image turned upright and resized, with vector instructions, to the very pixels that torchvision gives."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from PIL import Image

from embedstore.images.preprocess import BICUBIC, BILINEAR, Box, Picture, Pixels, Preprocess

try:
    from cykooz_resizer import CropBox, FilterType, ImageData, PixelType, ResizeAlg, ResizeOptions, Resizer

    FILTERS = {BILINEAR: FilterType.bilinear, BICUBIC: FilterType.catmull_rom}
except ImportError:  # it has no wheel for Linux on ARM, so there Pillow resizes
    FILTERS = {}

LONGEST_SIDE = 1 << 16  # the first pass keeps every row, which for a long strip would take gigabytes
UPRIGHT = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


@dataclass(frozen=True)
class Raster:
    """An image's pixels as its file has them."""

    pixels: Pixels
    orientation: int
    decoder: str
    divisor: int = 1  # a draft is this many times smaller than...
    full_size: tuple[int, int] | None = None  # ...this width and height
    exif: dict[str, Any] = field(default_factory=dict)


def fit(raster: Raster, preprocess: Preprocess, *, by_pillow: bool) -> Picture:
    pixels, orientation, divisor = raster.pixels, raster.orientation, raster.divisor
    width, height = raster.full_size or pixels.shape[1::-1]
    if orientation in UPRIGHT:
        pixels = np.asarray(Image.fromarray(pixels).transpose(UPRIGHT[orientation]))
    if orientation in (5, 6, 7, 8):
        width, height = height, width
    size, (left, top, right, bottom) = preprocess.plan(width, height)
    # A draft's last row and column cover less than a pixel, and turning upright may have made them the first.
    x = pixels.shape[1] - width / divisor if orientation in (2, 3, 6, 7) else 0
    y = pixels.shape[0] - height / divisor if orientation in (3, 4, 7, 8) else 0
    box = (x + left / divisor, y + top / divisor, x + right / divisor, y + bottom / divisor)
    return Picture(
        _resize(pixels, size, box, preprocess.resample, by_pillow), width, height, raster.decoder, raster.exif
    )


def _resize(pixels: Pixels, size: tuple[int, int], box: Box, resample: int, by_pillow: bool) -> Pixels:
    """The `box` of the picture at `size`. Pillow's result differs by one level in a few pixels."""
    height, width, _ = pixels.shape
    if by_pillow or resample not in FILTERS or height > LONGEST_SIDE:
        return np.asarray(Image.fromarray(pixels).resize(size, resample, box))
    left, top, right, bottom = box
    algorithm, resizer = ResizeAlg.convolution(FILTERS[resample]), Resizer()
    image = ImageData(width, height, PixelType.U8x3, pixels.tobytes())
    # Across and then down. In one call the library goes down first, which rounds a quarter of the pixels differently.
    for new_size, crop in (
        ((size[0], height), CropBox(left, 0, _within(left, right, width), height)),
        (size, CropBox(0, top, size[0], _within(top, bottom, height))),
    ):
        resizer.resize(image, image := ImageData(*new_size, PixelType.U8x3), ResizeOptions(algorithm, False, crop))
    return np.frombuffer(image.get_buffer(), np.uint8).reshape(size[1], size[0], 3)


def _within(start: float, stop: float, side: int) -> float:
    """The length from `start` to `stop`. The library refuses one that rounding takes past the edge."""
    return stop - start if start + (stop - start) <= side else side - start - 1e-9
