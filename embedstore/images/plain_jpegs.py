"""The JPEGs that a GPU may decode, because it gives them nearly the pixels that the CPU does."""

from contextlib import suppress
from typing import Any, NamedTuple

import simplejpeg

from embedstore.images.decode import draft_divisor, open_image, orientation_of
from embedstore.images.exif import exif_of
from embedstore.images.preprocess import Preprocess

# nvJPEG repeats each colour sample where libjpeg-turbo interpolates. That shows unless the picture is then shrunk. So
# these are the least that its shorter side must be shrunk by, for each chroma subsampling.
LEAST_SHRINKAGE = {"Gray": 1.0, "444": 1.0, "422": 2.0, "420": 2.0}


class PlainJpeg(NamedTuple):
    size: tuple[int, int]
    kind: str  # JPEGs of one kind are alike in how far the two decoders differ
    exif: dict[str, Any]


def plain_jpeg(data: bytes, preprocess: Preprocess) -> PlainJpeg | None:
    """For an upright, whole, baseline JPEG of an ordinary size."""
    if data.startswith(b"\xff\xd8") and data.endswith(b"\xff\xd9"):  # nvJPEG may not mind a file that is cut
        with suppress(Exception):  # the CPU says what is wrong with it
            image, subsampling = open_image(data), simplejpeg.decode_jpeg_header(data)[3]
            shrinkage = min(image.size) / max(preprocess.width, preprocess.height, preprocess.edge)
            if (
                image.mode in ("RGB", "L")
                and not image.info.get("progressive")
                and orientation_of(image) == 1
                and max(image.size) <= 4 * min(image.size)
                and shrinkage >= LEAST_SHRINKAGE[subsampling]
                and draft_divisor(image.size, preprocess) == 1
            ):
                return PlainJpeg(
                    image.size, f"{subsampling} JPEGs of {int(shrinkage)} times the model's size", exif_of(image)
                )
    return None
