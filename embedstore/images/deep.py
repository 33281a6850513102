"""Reads pictures with more than 8 bits a channel, from microscopes, scanners and satellites, and scales them to 8."""

import io
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

NO_DATA = (-999, -9999, -32767, -32768, -99999)  # the usual marks, for a file that does not name its own
MAX_VALID_VALUE = 1e30  # a value of this size or more marks missing data too
OUTLIER_SHARE = 0.001  # the share of values that may be clipped at each end, so that a hot pixel does not set the scale
MIN_CONTRAST = 1 / 8  # a picture whose values span less than this share of their range is stretched

GDAL_NODATA_TAG = 42113
ORIENTATION_TAG = 274
MIN_IS_WHITE = 0  # a value of a TIFF's photometric tag

JXL_CODESTREAM = re.compile(rb"(?s)(^|jxlc|jxlp....)\xff\x0a")  # bare, or in a box
JXL_SIDE_BITS = (9, 13, 18, 30)  # the lengths that a side's field can have
JXL_ASPECT_RATIOS = (0, 1, 1.2, 4 / 3, 1.5, 16 / 9, 1.25, 2)  # with 0, the width is written out


def read_tiff(data: bytes, max_pixels: int) -> tuple[Image.Image, int]:
    """Returns the first page in 8 bits, and its orientation. Of more than three bands, the first three are used."""
    import tifffile

    with tifffile.TiffFile(io.BytesIO(data)) as file:
        page = file.pages.first
        if page.imagewidth * page.imagelength > max_pixels or page.size > 4 * max_pixels:
            raise Image.DecompressionBombError
        planes = page.asarray(squeeze=False)[:, 0]  # [separate bands, height, width, interleaved bands]
        height, width = planes.shape[1:3]
        bands = np.moveaxis(planes, 0, -1).reshape(height, width, -1)
        no_data = None
        with suppress(TypeError, ValueError):
            no_data = float(page.tags.valueof(GDAL_NODATA_TAG))
        has_alpha = bands.shape[2] in (2, 4) and any(page.extrasamples)
        image = to_8_bits(bands, has_alpha=has_alpha, no_data=no_data, inverted=page.photometric == MIN_IS_WHITE)
        return image, int(page.tags.valueof(ORIENTATION_TAG, 1))


def read_png(data: bytes) -> Image.Image:
    """Reads a 16-bit PNG. Pillow would keep only the high byte of each colour."""
    import imagecodecs

    return from_array(imagecodecs.png_decode(data))


def is_deep_jpeg2000(data: bytes) -> bool:
    """Returns whether a JPEG 2000's first channel is signed or has more than 8 bits."""
    codestream = data.find(b"\xff\x4f\xff\x51")
    depth_field = data[codestream + 42]  # in the SIZ marker: the depth less one, and the sign in the top bit
    return depth_field > 7


def read_jpeg2000(data: bytes) -> Image.Image:
    """Reads a JPEG 2000 of any depth."""
    import imagecodecs

    return from_array(imagecodecs.jpeg2k_decode(data))


def read_jxl(data: bytes, max_pixels: int) -> Iterator[Image.Image]:
    """Yields a JPEG XL's picture, upright. Of an animation it yields the frames 0, 1, 2, 4 and so on."""
    import imagecodecs

    width, height, may_be_animated = read_jxl_header(data)
    pixel_count = width * height
    if pixel_count > max_pixels:
        raise Image.DecompressionBombError
    first = imagecodecs.jpegxl_decode(data, index=0, numthreads=1)
    yield from_array(first)
    if not may_be_animated:
        return
    with suppress(IndexError, RuntimeError):  # there is no such frame
        for index in (1, 2, 4, 8, 16, 32, 64, 128):
            if pixel_count * index < max_pixels:
                # Past the last frame, some versions of the library return their buffer untouched. So it starts blank.
                yield from_array(imagecodecs.jpegxl_decode(data, index=index, numthreads=1, out=np.zeros_like(first)))


class _BitReader:
    """Reads fields of a few bits from some bytes, lowest bit first."""

    def __init__(self, data: bytes) -> None:
        self._bits = int.from_bytes(data, "little")

    def read(self, count: int) -> int:
        value = self._bits & ((1 << count) - 1)
        self._bits >>= count
        return value


def read_jxl_header(data: bytes) -> tuple[int, int, bool]:
    """Returns a JPEG XL's width and height, and whether it may be an animation.

    The library can only decode a file whole, so the header is parsed here, as ISO 18181-1 lays it out.
    """
    signature = JXL_CODESTREAM.search(data)
    start = signature.end() if signature else 0
    bits = _BitReader(data[start : start + 12])
    is_small = bits.read(1)

    def read_side() -> int:
        if is_small:
            return 8 * (bits.read(5) + 1)
        length = JXL_SIDE_BITS[bits.read(2)]
        return bits.read(length) + 1

    height = read_side()
    aspect_ratio = JXL_ASPECT_RATIOS[bits.read(3)]
    width = int(height * aspect_ratio) or read_side()

    is_all_default = bits.read(1)
    has_extra_fields = not is_all_default and bits.read(1)
    if not has_extra_fields:
        return width, height, False
    bits.read(3)  # the orientation
    flags = bits.read(3)  # for an intrinsic size, a preview and an animation
    return width, height, bool(flags)


def from_array(bands: NDArray[Any]) -> Image.Image:
    """Returns an 8-bit image from [height, width], or [height, width, bands] whose second or fourth band is alpha."""
    bands = np.atleast_3d(bands)
    if bands.dtype != np.uint8:
        return to_8_bits(bands, has_alpha=bands.shape[2] in (2, 4))
    return Image.fromarray(bands[..., 0] if bands.shape[2] == 1 else bands)


def to_8_bits(
    bands: NDArray[Any], *, has_alpha: bool = False, no_data: float | None = None, inverted: bool = False
) -> Image.Image:
    """Scales [height, width, bands] of any number type to an L or RGB image, with alpha if it has one."""
    bands = np.atleast_3d(bands)
    channels = 3 if bands.shape[2] >= 3 else 1
    values = bands[..., :channels].astype(np.float32)

    no_data_marks = np.array(NO_DATA if no_data is None else no_data, np.float32)
    is_missing = ~(np.abs(values) < MAX_VALID_VALUE) | np.isin(values, no_data_marks)  # NaN fails the comparison
    low, median, high = _quantiles(values[~is_missing])
    values[is_missing] = median

    black, white = _black_and_white_points(low, high, bands.dtype)
    if (black, white) == (0, 65535) and channels == 3:
        levels = values // 256  # as Pillow does
    else:
        levels = np.rint((values - black) * (255 / (white - black))).clip(0, 255)
    if inverted:
        levels = 255 - levels
    if channels == 1:
        levels = levels[..., 0]
    image = Image.fromarray(levels.astype(np.uint8))
    if has_alpha:
        image.putalpha(_alpha_in_8_bits(bands[..., -1]))
    return image


def _quantiles(values: NDArray[np.float32]) -> tuple[float, float, float]:
    """Returns the lowest, median and highest of a flat array's values, leaving out the outliers."""
    if not len(values):
        return 0.0, 0.0, 0.0
    # Millions of values are sampled. One more than a multiple of 3, the step takes from each colour in turn.
    step = 3 * (len(values) >> 22) + 1
    low, median, high = np.quantile(values[::step], (OUTLIER_SHARE, 0.5, 1 - OUTLIER_SHARE), method="nearest").tolist()
    return low, median, high


def _alpha_in_8_bits(band: NDArray[Any]) -> Image.Image:
    """Scales an alpha band so that its largest value is opaque."""
    alpha = np.nan_to_num(band.astype(np.float32))
    scale = 255 / max(alpha.max(), 1)
    return Image.fromarray(np.rint(alpha.clip(min=0) * scale).astype(np.uint8))


def _black_and_white_points(low: float, high: float, dtype: np.dtype[Any]) -> tuple[float, float]:
    """Returns the values that become black and white, for a picture whose values run from `low` to `high`."""
    black = min(0.0, low)
    bits_used = max(8, int(max(high, 0)).bit_length())
    if dtype.kind == "f":
        white = max(1.0, high)
    elif bits_used <= 14:
        white = 2.0**bits_used - 1
    else:
        white = max(65535.0, high)
    if dtype.kind == "i" and white > np.iinfo(dtype).max:  # it uses the whole of a signed type
        black = np.iinfo(dtype).min if low < 0 else 0
        white = np.iinfo(dtype).max
    if 0 < high - low < MIN_CONTRAST * (white - black):
        return low, high
    return black, white
