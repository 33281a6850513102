"""Picks out the JPEGs that a GPU may decode, because it gives them nearly the pixels that the CPU does."""

from contextlib import suppress
from typing import Any, NamedTuple

import simplejpeg

from embedstore.images.decode import draft_divisor, open_image, orientation_of
from embedstore.images.exif import exif_of
from embedstore.images.preprocess import Preprocess

# nvJPEG repeats each colour sample where libjpeg-turbo interpolates. That shows unless the picture is then shrunk. So
# these are the least that its shorter side must be shrunk by, for each chroma subsampling.
MIN_SHRINKAGE = {"Gray": 1.0, "444": 1.0, "422": 2.0, "420": 2.0}
MAX_ASPECT_RATIO = 4  # of the longer side to the shorter
START_OF_IMAGE = b"\xff\xd8"
END_OF_IMAGE = b"\xff\xd9"


class PlainJpeg(NamedTuple):
    """What the header says of a JPEG that a GPU may decode."""

    size: tuple[int, int]
    kind: str  # JPEGs of one kind are alike in how far the two decoders differ
    exif: dict[str, Any]


def plain_jpeg(data: bytes, preprocess: Preprocess) -> PlainJpeg | None:
    """Describes an upright, whole, baseline JPEG of an ordinary size. Returns None for any other file."""
    if not data.startswith(START_OF_IMAGE) or not data.endswith(END_OF_IMAGE):
        return None  # nvJPEG may not mind a file that is cut
    with suppress(Exception):  # the CPU says what is wrong with it
        image = open_image(data)
        _, _, _, subsampling = simplejpeg.decode_jpeg_header(data)
        shrinkage = min(image.size) / max(preprocess.width, preprocess.height, preprocess.edge)
        if (
            image.mode in ("RGB", "L")
            and not image.info.get("progressive")
            and orientation_of(image) == 1
            and max(image.size) <= MAX_ASPECT_RATIO * min(image.size)
            and shrinkage >= MIN_SHRINKAGE[subsampling]
            and draft_divisor(image.size, preprocess) == 1
        ):
            kind = f"{subsampling} JPEGs of {int(shrinkage)} times the model's size"
            return PlainJpeg(image.size, kind, exif_of(image))
    return None
