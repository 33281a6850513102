"""Estimates from its header how much memory an image takes to decode, and bounds what is being decoded at once.

A file's size says little: a PNG of 265 kB can hold 64 megapixels. `pipelines.bench.browsing` checks the estimates.
"""

import io
import threading
from contextlib import AbstractContextManager
from typing import NamedTuple

from PIL import IcoImagePlugin, Image

from embedstore.images import deep
from embedstore.images.decode import FORMATS, JXL_MAGIC, PNG_BIT_DEPTH_BYTE, TIFF_MAGIC, open_plain_tiff
from embedstore.images.frames import ANIMATED_FORMATS
from embedstore.resources import usable_cores
from embedstore.threads import Budget

DECODING_BYTES = 680 << 20  # for all the images that are being decoded at once
ICO_MAGIC = b"\0\0\1\0"

# The most memory that `decode` needs for a pixel, by format. A codec's own buffers are included.
PLAIN_BYTES = 10
BYTES_BY_FORMAT = {"HEIF": 13, "AVIF": 16, "WEBP": 18, "JPEG2000": 26, "ICO": 16}
ANIMATION_BYTES = 16  # on top of those, for the frames that are kept
JXL_BYTES = 56  # its depth is not known before it is decoded
DEEP_SAMPLE_BYTES = 14  # on top of its own size, for each channel of a pixel that is scaled to 8 bits

_reading_header = threading.Lock()  # a PNG's header alone may unpack to 64 MB


class Footprint(NamedTuple):
    """What an image's header says about the cost of decoding it."""

    width: int
    height: int
    bytes_per_pixel: int

    @property
    def pixels(self) -> int:
        return self.width * self.height

    @property
    def memory(self) -> int:
        return self.pixels * self.bytes_per_pixel


class DecodingBudget:
    """Lets threads decode while their images fit into `DECODING_BYTES` together, and at most one for each core."""

    def __init__(self) -> None:
        self._budget = Budget(DECODING_BYTES)
        self._share_of_a_core = DECODING_BYTES // usable_cores()

    def room_for(self, image: bytes | Image.Image) -> AbstractContextManager[None]:
        """Waits until there is room to decode the image. One that exceeds the whole budget is decoded alone."""
        if isinstance(image, bytes):
            memory = footprint(image).memory + len(image)  # some codecs copy the file
        else:
            memory = image.width * image.height * PLAIN_BYTES
        return self._budget.holding(max(memory, self._share_of_a_core))


def footprint(data: bytes) -> Footprint:
    """Reads an image's header. One that cannot be read has no pixels, since decoding it will fail early too."""
    with _reading_header:
        try:
            return _read_footprint(data)
        except Image.DecompressionBombError:  # Pillow does not say the size of such an image
            return Footprint(1 << 16, 1 << 16, PLAIN_BYTES)
        except Exception:  # on a damaged file the codecs raise anything
            return Footprint(0, 0, PLAIN_BYTES)


def _read_footprint(data: bytes) -> Footprint:
    if data.startswith(JXL_MAGIC):
        width, height, _ = deep.read_jxl_header(data)
        return Footprint(width, height, JXL_BYTES)
    if data.startswith(TIFF_MAGIC):
        return _tiff_footprint(data)
    if data.startswith(ICO_MAGIC):
        return _icon_footprint(data)

    image = Image.open(io.BytesIO(data), formats=FORMATS)
    bytes_per_pixel = BYTES_BY_FORMAT.get(image.format or "", PLAIN_BYTES)
    if _is_deep(data, image):
        channels = 1 if image.mode.startswith(("I", "F")) else 4
        bytes_per_pixel = 4 + channels * (2 + DEEP_SAMPLE_BYTES)
    if image.format in ANIMATED_FORMATS and getattr(image, "is_animated", False):
        bytes_per_pixel += ANIMATION_BYTES
    return Footprint(image.width, image.height, bytes_per_pixel)


def _is_deep(data: bytes, image: Image.Image) -> bool:
    """Says whether the image is scaled down from more than 8 bits."""
    if image.format == "PNG":
        return data[PNG_BIT_DEPTH_BYTE] == 16
    if image.format == "JPEG2000":
        return deep.is_deep_jpeg2000(data)
    return image.mode.startswith(("I", "F"))


def _tiff_footprint(data: bytes) -> Footprint:
    if image := open_plain_tiff(data):
        return Footprint(image.width, image.height, PLAIN_BYTES)
    import tifffile

    with tifffile.TiffFile(io.BytesIO(data)) as file:
        page = file.pages.first
        bands = page.size // (page.imagewidth * page.imagelength)
        stored_bytes = 2 * bands * page.dtype.itemsize  # as decompressed, and as an array
        return Footprint(page.imagewidth, page.imagelength, stored_bytes + min(bands, 3) * DEEP_SAMPLE_BYTES)


def _icon_footprint(data: bytes) -> Footprint:
    """Reads the header of the picture inside an icon. Pillow would decode it, and it can be of any size."""
    largest = IcoImagePlugin.IcoFile(io.BytesIO(data)).entry[0]
    image = Image.open(io.BytesIO(data[largest.offset :]), formats=["PNG", "DIB"])
    return Footprint(image.width, image.height, BYTES_BY_FORMAT["ICO"])
