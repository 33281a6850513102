"""Computes a perceptual hash: 63 bits, of which few differ between an image and a resized or re-saved copy."""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from embedstore.images.preprocess import Pixels

FREQUENCIES = 8  # the lowest of the discrete cosine transform, along each side
GREEN = 1  # the channel that stands in for brightness


def perceptual_hash(pixels: Pixels) -> int:
    """Returns the signs of the picture's lowest frequencies, without its mean. The picture may be of any shape."""
    brightness = pixels[1::2, 1::2, GREEN].astype(np.float32)  # a quarter of the pixels gives nearly the same bits
    height, width = brightness.shape
    coefficients = _cosines(height) @ brightness @ _cosines(width).T
    return int.from_bytes(np.packbits(coefficients.ravel()[1:] > 0).tobytes()) >> 1


@lru_cache(256)
def _cosines(length: int) -> NDArray[np.float32]:
    """[FREQUENCIES, length]: the basis of the discrete cosine transform."""
    centres = (np.arange(length) + 0.5) / max(length, 1)
    return np.asarray(np.cos(np.pi * np.outer(np.arange(FREQUENCIES), centres)), np.float32)
