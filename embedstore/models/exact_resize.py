"""Resizing that equals torchvision's on uint8 to the last bit, without importing torch into every decoder.

transformers' image processors use it. Pillow's differs by one level in a few pixels, which is nothing to the eye
and as much as 0.003 of cosine to a model. This takes ten times as long, so it is for `--precision float32`.
"""

import numpy as np
from numpy.typing import NDArray

from embedstore.models.preprocess import BILINEAR, Box, Pixels


def exact_resize(pixels: Pixels, size: tuple[int, int], box: Box, resample: int) -> Pixels:
    """As `PIL.Image.resize(size, resample, box)`, for the bilinear and the bicubic filter."""
    left, top, right, bottom = box
    narrowed = _resize_rows(pixels.swapaxes(0, 1), size[0], left, right, resample).swapaxes(0, 1)
    return _resize_rows(narrowed, size[1], top, bottom, resample)


def _resize_rows(pixels: Pixels, count: int, start: float, stop: float, resample: int) -> Pixels:
    scale = (stop - start) / count
    stretch = max(scale, 1.0)
    reach = stretch * (1 if resample == BILINEAR else 2)
    centres = start + scale * (np.arange(count) + 0.5)
    firsts = np.maximum((centres - reach + 0.5).astype(int), 0)
    lasts = np.minimum((centres + reach + 0.5).astype(int), len(pixels))
    rows = firsts[:, None] + np.arange((lasts - firsts).max())  # [count, taps]
    weights = _filter(np.abs(rows + 0.5 - centres[:, None]) / stretch, resample) * (rows < lasts[:, None])
    weights /= weights.sum(1, keepdims=True)

    # torchvision's weights are 16-bit integers, with as many fraction bits as the largest leaves room for.
    bits = next((bits for bits in range(22) if int(0.5 + weights.max() * (2 << bits)) >= 1 << 15), 22)
    fixed = np.trunc(weights * (1 << bits) + np.copysign(0.5, weights)).astype(np.int32)
    total = np.full((count, *pixels.shape[1:]), 1 << bits >> 1, np.int32)
    for tap_rows, tap_weights in zip(rows.clip(max=len(pixels) - 1).T, fixed.T, strict=True):
        total += pixels[tap_rows] * tap_weights[:, None, None]
    return (total >> bits).clip(0, 255).astype(np.uint8)


def _filter(distance: NDArray[np.float64], resample: int) -> NDArray[np.float64]:
    if resample == BILINEAR:
        return (1 - distance).clip(min=0)
    near, far = (1.5 * distance - 2.5) * distance**2 + 1, ((2.5 - 0.5 * distance) * distance - 4) * distance + 2
    return np.where(distance < 1, near, np.where(distance < 2, far, 0))  # Keys' cubic, with a = -0.5
