"""Turns a decoded image upright and resizes it, with vector instructions, to the very pixels that torchvision gives."""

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

# Pillow resizes a taller image. Our first pass keeps every row, which for a long strip would take gigabytes.
MAX_HEIGHT = 1 << 16
STRIP_PIXELS = 1 << 20  # A larger image is copied and converted in strips, so that it is not in memory many times.
UPRIGHT = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# The orientations for which turning upright swaps width and height, or moves the file's last pixels to the start.
SWAPS_SIDES = (5, 6, 7, 8)
REVERSES_X = (2, 3, 6, 7)
REVERSES_Y = (3, 4, 7, 8)


@dataclass(frozen=True)
class Raster:
    """An image's pixels as its file has them."""

    pixels: Pixels
    orientation: int
    decoder: str
    divisor: int = 1  # how many times smaller than the original a JPEG was decoded, as a draft
    full_size: tuple[int, int] | None = None  # the original's width and height, if the pixels may be a draft
    exif: dict[str, Any] = field(default_factory=dict)


def fit(raster: Raster, preprocess: Preprocess, *, by_pillow: bool) -> Picture:
    """Returns the raster upright, cropped and resized as the model wants it."""
    pixels = upright(raster)
    width, height = raster.full_size or (raster.pixels.shape[1], raster.pixels.shape[0])
    if raster.orientation in SWAPS_SIDES:
        width, height = height, width
    size, (left, top, right, bottom) = preprocess.plan(width, height)

    # A draft's last row and column cover less than a pixel, and turning upright may have made them the first.
    divisor = raster.divisor
    x_offset = pixels.shape[1] - width / divisor if raster.orientation in REVERSES_X else 0
    y_offset = pixels.shape[0] - height / divisor if raster.orientation in REVERSES_Y else 0
    box = (x_offset + left / divisor, y_offset + top / divisor, x_offset + right / divisor, y_offset + bottom / divisor)
    resized = _resize(pixels, size, box, preprocess.resample, by_pillow)
    return Picture(resized, width, height, raster.decoder, raster.exif)


def rows_per_strip(width: int) -> int:
    """Returns how many rows of an image are worked on at a time."""
    return max(1, STRIP_PIXELS // width)


def upright(raster: Raster) -> Pixels:
    """Returns the pixels turned and mirrored as their EXIF orientation says."""
    pixels = raster.pixels
    orientation = raster.orientation
    if orientation not in UPRIGHT:
        return pixels
    height, width, _ = pixels.shape
    swaps_sides = orientation in SWAPS_SIDES
    turned = np.empty((width, height, 3) if swaps_sides else (height, width, 3), np.uint8)
    is_reversed = orientation in (REVERSES_X if swaps_sides else REVERSES_Y)
    rows = rows_per_strip(width)
    for top in range(0, height, rows):
        strip = pixels[top : top + rows]
        start = height - top - len(strip) if is_reversed else top
        span = slice(start, start + len(strip))
        target = turned[:, span] if swaps_sides else turned[span]
        target[:] = np.asarray(Image.fromarray(strip).transpose(UPRIGHT[orientation]))
    return turned


def _resize(pixels: Pixels, size: tuple[int, int], box: Box, resample: int, by_pillow: bool) -> Pixels:
    """Returns the `box` of the picture at `size`. Pillow's result differs by one level in a few pixels."""
    height, width, _ = pixels.shape
    if by_pillow or resample not in FILTERS or height > MAX_HEIGHT:
        return np.asarray(Image.fromarray(pixels).resize(size, resample, box))

    new_width, _ = size
    left, top, right, bottom = box
    # Across and then down. In one call the library goes down first, which rounds a quarter of the pixels differently.
    crop_width = _crop_length(left, right, width)
    rows = rows_per_strip(width)
    narrowed = []
    for start in range(0, height, rows):
        strip = pixels[start : start + rows]
        across = CropBox(left, 0, crop_width, len(strip))
        narrowed.append(_convolve(strip, (new_width, len(strip)), across, resample))
    down = CropBox(0, top, new_width, _crop_length(top, bottom, height))
    return _convolve(np.concatenate(narrowed), size, down, resample)


def _convolve(pixels: Pixels, size: tuple[int, int], crop: "CropBox", resample: int) -> Pixels:
    """Returns the `crop` of the pixels at `size`, by one call of the resizing library."""
    height, width, _ = pixels.shape
    image = ImageData(width, height, PixelType.U8x3, pixels.tobytes())
    resized = ImageData(*size, PixelType.U8x3)
    Resizer().resize(image, resized, ResizeOptions(ResizeAlg.convolution(FILTERS[resample]), False, crop))
    return np.frombuffer(resized.get_buffer(), np.uint8).reshape(size[1], size[0], 3)


def _crop_length(start: float, stop: float, side: int) -> float:
    """Returns the length from `start` to `stop`, cut short if rounding takes it past the edge."""
    length = stop - start
    if start + length <= side:
        return length
    return side - start - 1e-9  # the library refuses a crop that reaches outside the image
