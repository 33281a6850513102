"""Bytes to the picture that a person would see, at the model's size.

A change here that alters the pixels of an ordinary image needs a new `checkpoint.RECIPE`.
"""

import io
from contextlib import suppress

import numpy as np
import pillow_heif
from PIL import ExifTags, Image, UnidentifiedImageError

from embedstore.models.exact_resize import exact_resize
from embedstore.models.preprocess import BICUBIC, BILINEAR, Method, Picture, Preprocess

MAX_PIXELS = 250_000_000
# Named, because Pillow would otherwise hand a PostScript file called x.jpg to Ghostscript.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "TIFF", "BMP", "AVIF", "HEIF", "JPEG2000", "PPM", "ICO")
# A JPEG is decoded at 1/2, 1/4 or 1/8 scale while that leaves this many times the pixels needed along each side.
# With less, a photo's vector falls below a cosine of 0.9995 to that of a full decode.
DRAFT_MARGIN = 3

UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

pillow_heif.register_heif_opener(thumbnails=False)
Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS) if Image.MAX_IMAGE_PIXELS else None


class Undecodable(Exception):
    """The bytes are not a whole image within the limits."""


def decode(data: bytes, preprocess: Preprocess, method: Method = "pillow-draft") -> Picture:
    try:
        with Image.open(io.BytesIO(data), formats=FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            return _picture(image, preprocess, method)
    except UnidentifiedImageError:
        raise Undecodable("not an image in a known format" if data else "empty file") from None
    except Image.DecompressionBombError:
        raise Undecodable(f"too large: over the limit of {MAX_PIXELS // 10**6} megapixels") from None
    except Exception as error:  # on a damaged file the codecs raise anything from SyntaxError to struct.error
        raise Undecodable(f"cannot decode: {error or type(error).__name__}") from error


def _picture(image: Image.Image, preprocess: Preprocess, method: Method) -> Picture:
    width, height = image.size
    shrink = _draft(image, preprocess) if method == "pillow-draft" else 1
    image.load()  # before asking for the orientation, since TIFF applies its own while loading
    if shrink == 1:
        width, height = image.size
    orientation = _orientation(image)
    image = _to_rgb(image)
    if orientation in UPRIGHT:
        image = image.transpose(UPRIGHT[orientation])
    if orientation in (5, 6, 7, 8):
        width, height = height, width

    size, (left, top, right, bottom) = preprocess.plan(width, height)
    # A draft's last row and column cover less than a pixel, and turning upright may have made them the first.
    x = image.width - width / shrink if orientation in (2, 3, 6, 7) else 0
    y = image.height - height / shrink if orientation in (3, 4, 7, 8) else 0
    box = (x + left / shrink, y + top / shrink, x + right / shrink, y + bottom / shrink)
    if method == "pillow-exact" and preprocess.resample in (BILINEAR, BICUBIC):
        return Picture(exact_resize(np.asarray(image), size, box, preprocess.resample), width, height)
    return Picture(np.asarray(image.resize(size, preprocess.resample, box)), width, height)


def _orientation(image: Image.Image) -> int:
    with suppress(Exception):  # a viewer shows the picture however garbled its EXIF block is
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    return 1


def _draft(image: Image.Image, preprocess: Preprocess) -> int:
    """Have a JPEG decoded at a fraction of its size. Returns the divisor."""
    needed = int(DRAFT_MARGIN * max(*preprocess.plan(*image.size)[0], preprocess.edge))
    width = image.width
    drafted = image.draft(None, (needed, needed))
    return round(width / drafted[1][2]) if drafted else 1


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        image = _to_8_bits(image)
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
    return image if image.mode == "RGB" else image.convert("RGB")


def _to_8_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips at 255, which turns nearly every 16-bit image white."""
    values = np.nan_to_num(np.asarray(image, dtype=np.float32), posinf=0, neginf=0)
    black = min(0.0, float(values.min()))
    white = max(1.0 if image.mode == "F" else 65535.0, float(values.max()))
    if "transparency" in image.info:
        values[values == image.info["transparency"]] = white
    return Image.fromarray(np.rint((values - black) * (255 / (white - black))).astype(np.uint8))
