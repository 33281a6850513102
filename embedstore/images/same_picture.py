"""Decides from the pixels whether two images are one picture, resized or saved again.

The limits were chosen on copies of Flickr8k's photos and of a sixth of eurosat-1000, against drawn look-alikes such as
invoices from one template and one shirt in six colours. Differences are in levels from 0 to 255.
"""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from embedstore.images.decode import decode
from embedstore.images.preprocess import BICUBIC, Preprocess

MAX_SIDE = 1024  # at which pictures are compared. One digit on a page still shows at this size.
MAX_ASPECT_ERROR = 0.01  # besides the rounding of a side to whole pixels
AREA_SIDE = 24  # in pixels. JPEG's errors cancel out over such an area, and another colour does not.
MAX_AREA_DIFFERENCES = np.array([6, 7, 7])  # of Y, Cb and Cr. Copies reach about 4, and look-alikes start at 11.
BLUR = 1.5  # the Gaussian's deviation in pixels, which hides the differences between methods of resizing
MAX_LOCAL_DIFFERENCES = np.array([30, 40, 40])  # Copies reach 10 in Y and 34 in colour. Invoices differ by 66 in Y.
MAX_RELATIVE_DIFFERENCE = 0.45  # to the contrast. Distinct tiles of open sea differ by 0.6 or more.


def comparable_picture(data: bytes, width: int, height: int) -> Image.Image:
    """Decodes an image of that upright size, reduced to at most MAX_SIDE. Raises Undecodable."""
    scale = min(1, MAX_SIDE / max(width, height))
    size = max(1, round(width * scale)), max(1, round(height * scale))
    return Image.fromarray(decode(data, Preprocess(*size, "squash", 1, BICUBIC, (), ())).pixels)


def is_same_picture(one: Image.Image, other: Image.Image) -> bool:
    """Compares two pictures at the smaller one's size: by areas, then locally, then relative to their contrast."""
    smaller, larger = sorted([one, other], key=lambda picture: picture.size)
    if not _have_same_shape(smaller, larger):
        return False
    left = smaller.convert("YCbCr")
    right = larger.resize(smaller.size, Image.Resampling.LANCZOS).convert("YCbCr")

    area_differences = _levels(left.reduce(AREA_SIDE)) - _levels(right.reduce(AREA_SIDE))
    whole_areas = area_differences[: max(1, left.height // AREA_SIDE), : max(1, left.width // AREA_SIDE)]
    if (np.abs(whole_areas).max(axis=(0, 1)) > MAX_AREA_DIFFERENCES).any():
        return False

    left_levels = _levels(left)
    differences = _blurred(left_levels - _levels(right))
    if (np.abs(differences).max(axis=(0, 1)) > MAX_LOCAL_DIFFERENCES).any():
        return False
    # Any two dark or flat images differ little. So the difference must also be small beside what the picture shows.
    contrast = _blurred(left_levels[..., :1]).std()
    return bool(differences[..., 0].std() <= MAX_RELATIVE_DIFFERENCE * contrast)


def _have_same_shape(smaller: Image.Image, larger: Image.Image) -> bool:
    scale = max(smaller.size) / max(larger.size)
    expected = np.array(larger.size) * scale
    return bool((np.abs(expected - smaller.size) <= 1 + MAX_ASPECT_ERROR * expected).all())


def _levels(picture: Image.Image) -> NDArray[np.float32]:
    return np.asarray(picture, np.float32)


def _blurred(levels: NDArray[np.float32]) -> NDArray[np.float32]:
    from scipy.ndimage import gaussian_filter  # SciPy takes half a second to import

    return np.asarray(gaussian_filter(levels, (BLUR, BLUR, 0)))
