"""Pictures with more than 8 bits a channel, as microscopes, scanners and satellites make them, scaled to 8."""

import io
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

NO_DATA = (-999, -9999, -32767, -32768, -99999)  # the usual marks, for a file that does not name its own
GDAL_NODATA, ORIENTATION = 42113, 274  # TIFF tags
OUTLIERS = 0.001  # the share of values that may be clipped at each end, so that a hot pixel does not set the scale
LEAST_CONTRAST = 1 / 8


def read_tiff(data: bytes, max_pixels: int) -> tuple[Image.Image, int]:
    """The first page in 8 bits, and its orientation. Of more than three bands, the first three are used."""
    import tifffile

    with tifffile.TiffFile(io.BytesIO(data)) as file:
        page = file.pages.first
        if page.imagewidth * page.imagelength > max_pixels or page.size > 4 * max_pixels:
            raise Image.DecompressionBombError
        planes = page.asarray(squeeze=False)[:, 0]  # [separate bands, height, width, interleaved bands]
        bands = np.moveaxis(planes, 0, -1).reshape(*planes.shape[1:3], -1)
        no_data = None
        with suppress(TypeError, ValueError):
            no_data = float(page.tags.valueof(GDAL_NODATA))
        has_alpha = bands.shape[2] in (2, 4) and any(page.extrasamples)
        image = to_8_bits(bands, has_alpha=has_alpha, no_data=no_data, inverted=page.photometric == 0)
        return image, int(page.tags.valueof(ORIENTATION, 1))


def read_png(data: bytes) -> Image.Image:
    """Pillow keeps only the high byte of a 16-bit colour."""
    import imagecodecs

    return from_array(imagecodecs.png_decode(data))


def is_deep_jpeg2000(data: bytes) -> bool:
    """Its SIZ marker has the first channel's depth less one, and in the top bit its sign."""
    return data[data.find(b"\xff\x4f\xff\x51") + 42] > 7


def read_jpeg2000(data: bytes) -> Image.Image:
    import imagecodecs

    return from_array(imagecodecs.jpeg2k_decode(data))


def read_jxl(data: bytes, max_pixels: int) -> Iterator[Image.Image]:
    """Upright. Of an animation: the frames 0, 1, 2, 4 and so on."""
    import imagecodecs

    pixels, may_move = _jxl_header(data)
    if pixels > max_pixels:
        raise Image.DecompressionBombError
    yield from_array(imagecodecs.jpegxl_decode(data, index=0, numthreads=1))
    with suppress(IndexError, RuntimeError):
        for index in (1 << n for n in range(8) if may_move and pixels << n < max_pixels):
            yield from_array(imagecodecs.jpegxl_decode(data, index=index, numthreads=1))


def _jxl_header(data: bytes) -> tuple[int, bool]:
    """Its pixels, and whether it may be an animation. As in ISO 18181-1, since the library can only decode it whole."""
    start = box.end() if (box := re.search(rb"(?s)(^|jxlc|jxlp....)\xff\x0a", data)) else 0
    bits = int.from_bytes(data[start : start + 12], "little")

    def take(count: int) -> int:
        nonlocal bits
        value, bits = bits & ((1 << count) - 1), bits >> count
        return value

    def side() -> int:
        return 8 * (take(5) + 1) if is_small else take((9, 13, 18, 30)[take(2)]) + 1

    is_small = take(1)
    height, ratio = side(), (0, 1, 1.2, 4 / 3, 1.5, 16 / 9, 1.25, 2)[take(3)]
    width, has_extras = int(height * ratio) or side(), not take(1) and take(1)
    # After the orientation come the flags for an intrinsic size, a preview and an animation.
    return height * width, bool(has_extras and take(6) >> 3)


def from_array(bands: NDArray[Any]) -> Image.Image:
    """[height, width], or [height, width, bands] whose second or fourth band is alpha."""
    if (bands := np.atleast_3d(bands)).dtype != np.uint8:
        return to_8_bits(bands, has_alpha=bands.shape[2] in (2, 4))
    return Image.fromarray(bands[..., 0] if bands.shape[2] == 1 else bands)


def to_8_bits(
    bands: NDArray[Any], *, has_alpha: bool = False, no_data: float | None = None, inverted: bool = False
) -> Image.Image:
    """[height, width, bands] of any number type -> L or RGB, with alpha if it has one."""
    bands = np.atleast_3d(bands)
    values = bands[..., : 3 if bands.shape[2] >= 3 else 1].astype(np.float32)
    missing = ~(np.abs(values) < 1e30) | np.isin(values, np.array(NO_DATA if no_data is None else no_data, np.float32))
    known = values[~missing] if not missing.all() else np.zeros(1, np.float32)
    sample = known[:: 3 * (len(known) >> 22) + 1]
    low, middle, high = np.quantile(sample, (OUTLIERS, 0.5, 1 - OUTLIERS), method="nearest").tolist()
    values[missing] = middle
    black, white = _range(low, high, bands.dtype)
    if (black, white) == (0, 65535) and values.shape[2] == 3:
        levels = values // 256  # as Pillow does
    else:
        levels = np.rint((values - black) * (255 / (white - black))).clip(0, 255)
    image = Image.fromarray(
        np.squeeze(255 - levels if inverted else levels, axis=2 if levels.shape[2] == 1 else ()).astype(np.uint8)
    )
    if has_alpha:
        alpha = np.nan_to_num(bands[..., -1].astype(np.float32))
        image.putalpha(Image.fromarray(np.rint(alpha.clip(min=0) * (255 / max(alpha.max(), 1))).astype(np.uint8)))
    return image


def _range(low: float, high: float, dtype: np.dtype[Any]) -> tuple[float, float]:
    """The values that become black and white."""
    bits = max(8, int(max(high, 0)).bit_length())
    white = max(1.0, high) if dtype.kind == "f" else 2.0**bits - 1 if bits <= 14 else max(65535.0, high)
    black = min(0.0, low)
    if dtype.kind == "i" and white > np.iinfo(dtype).max:  # it uses the whole of a signed type
        black, white = np.iinfo(dtype).min * (low < 0), np.iinfo(dtype).max
    return (low, high) if 0 < high - low < LEAST_CONTRAST * (white - black) else (black, white)
