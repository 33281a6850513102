"""Bytes to the picture that a person would see, at the model's size.

A change here that alters the picture of an ordinary image needs a new `checkpoint.RECIPE`.
"""

import io
import math
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pillow_heif
import simplejpeg
from PIL import ExifTags, Image, PngImagePlugin, UnidentifiedImageError

from embedstore.formats.store.rows import FRAMES, PAGES
from embedstore.images import deep
from embedstore.images.exif import exif_of
from embedstore.images.frames import ANIMATED, has_more_pages, most_telling, some_frames
from embedstore.images.preprocess import BICUBIC, Picture, Pixels, Preprocess
from embedstore.images.resize import Raster, fit

MAX_PIXELS = 250_000_000
MAX_PNG_METADATA = 64 << 20  # of one text or ICC chunk, once unpacked
# Named, because Pillow would otherwise hand a PostScript file called x.jpg to Ghostscript.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "TIFF", "BMP", "AVIF", "HEIF", "JPEG2000", "PPM", "ICO")
TIFF_MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
# A JPEG is decoded at 1/2, 1/4 or 1/8 scale while that leaves this many times the pixels needed along each side.
# With less, a photo's vector falls below a cosine of 0.9995 to that of a full decode.
DRAFT_MARGIN = 3
JXL_MAGIC = (b"\xff\x0a", b"\0\0\0\x0cJXL ")
PILLOW, TIFFFILE = "pillow-v3", "tifffile-v2"  # these names say which rules a row was decoded under

pillow_heif.register_heif_opener(thumbnails=False)
Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS) if Image.MAX_IMAGE_PIXELS else None
PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, MAX_PNG_METADATA)


class Undecodable(Exception):
    """The bytes are not a whole image within the limits."""


def decode(image: bytes | Image.Image, preprocess: Preprocess, *, exact: bool = False) -> Picture:
    """With `exact`, the pixels are those of the model's own library: large JPEGs are decoded in full."""
    try:
        raster = _from_bytes(image, preprocess, exact) if isinstance(image, bytes) else _from_pillow(image)
        # open_clip and timm, which round the margin, resize with Pillow.
        return fit(raster, preprocess, by_pillow=exact and preprocess.round_margin)
    except UnidentifiedImageError:
        raise Undecodable("not an image in a known format" if image else "empty file") from None
    except Image.DecompressionBombError:
        raise Undecodable(f"too large: over the limit of {MAX_PIXELS // 10**6} megapixels") from None
    except Exception as error:  # on a damaged file the codecs raise anything from SyntaxError to struct.error
        if "MAX_TEXT" in str(error):
            raise Undecodable(f"too large: over the limit of {MAX_PNG_METADATA >> 20} MiB of metadata") from None
        raise Undecodable(f"cannot decode: {error or type(error).__name__}") from error


def thumbnail(data: bytes, side: int, *, square: bool = False) -> bytes | None:
    """A JPEG of about side x side pixels: the whole picture, or the square at its centre."""
    with suppress(Undecodable):
        shape = Preprocess(side, side, "crop" if square else "patches", side if square else 1, BICUBIC, (), ())
        Image.fromarray(decode(data, shape).pixels).save(jpeg := io.BytesIO(), "jpeg", quality=80)
        return jpeg.getvalue()
    return None


def open_image(data: bytes) -> Image.Image:
    """Only the header is read."""
    image = Image.open(io.BytesIO(data), formats=FORMATS)
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    return image


def orientation_of(image: Image.Image) -> int:
    with suppress(Exception):  # a viewer shows the picture however garbled its EXIF block is
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    return 1


def draft_divisor(size: tuple[int, int], preprocess: Preprocess) -> int:
    needed = DRAFT_MARGIN * max(*preprocess.plan(*size)[0], preprocess.edge)
    return next((divisor for divisor in (8, 4, 2) if min(size) // divisor >= needed), 1)


def _from_bytes(data: bytes, preprocess: Preprocess, exact: bool) -> Raster:
    if data.startswith(JXL_MAGIC):
        frames = [_to_rgb(frame) for frame in deep.read_jxl(data, MAX_PIXELS)]
        return Raster(most_telling(frames), 1, "imagecodecs" + FRAMES * (len(frames) > 1))
    if data.startswith(TIFF_MAGIC):
        raster = _from_tiff(data)
        return replace(raster, decoder=raster.decoder + PAGES * has_more_pages(data))
    image = open_image(data)
    if image.format in ("JPEG", "MPO"):
        return _from_jpeg(data, image, preprocess, exact)
    if image.format in ANIMATED and getattr(image, "is_animated", False):
        return Raster(most_telling(map(_to_rgb, some_frames(image))), orientation_of(image), PILLOW + FRAMES)
    if image.format == "JPEG2000" and deep.is_deep_jpeg2000(data):
        return Raster(_to_rgb(deep.read_jpeg2000(data)), 1, "imagecodecs")
    if image.format == "PNG" and data[24] == 16:  # the bit depth, in the chunk that always comes first
        image.load()  # it is Pillow that says whether the file is whole
        return Raster(_to_rgb(deep.read_png(data)), orientation_of(image), "imagecodecs")
    return _from_pillow(image)


def _from_jpeg(data: bytes, image: Image.Image, preprocess: Preprocess, exact: bool) -> Raster:
    """By libjpeg-turbo, straight into an array. Pillow judges what that declines: CMYK, and any damage."""
    size, orientation = image.size, orientation_of(image)
    divisor = 1 if exact else draft_divisor(size, preprocess)
    width, height = (math.ceil(side / divisor) for side in size)
    if image.mode in ("RGB", "L"):
        with suppress(ValueError):
            pixels = simplejpeg.decode_jpeg(data, min_width=width, min_height=height, strict=True)
            if pixels.shape[:2] == (height, width):
                return Raster(
                    pixels, orientation, "turbojpeg" + "-draft" * (divisor > 1), divisor, size, exif_of(image)
                )
    image.draft(None, (size[0] // divisor, size[1] // divisor))
    return Raster(_to_rgb(image), orientation, PILLOW + "-draft" * (divisor > 1), divisor, size, exif_of(image))


def _from_tiff(data: bytes) -> Raster:
    with suppress(UnidentifiedImageError):  # of floats, or of more bands than Pillow has a mode for
        tags = (image := open_image(data)).getexif()
        bits, is_signed = (
            np.max(tags.get(ExifTags.Base.BitsPerSample, 1)),
            np.max(tags.get(ExifTags.Base.SampleFormat, 1)) == 2,
        )
        if image.mode in ("CMYK", "LAB") or (bits <= 8 and not is_signed):
            return _from_pillow(image)
    image, orientation = deep.read_tiff(data, MAX_PIXELS)
    return Raster(_to_rgb(image), orientation, TIFFFILE)


def _from_pillow(image: Image.Image) -> Raster:
    image.load()  # before asking for the orientation, since TIFF applies its own while loading
    return Raster(_to_rgb(image), orientation_of(image), PILLOW, exif=exif_of(image))


def _to_rgb(image: Image.Image) -> Pixels:
    if image.mode.startswith(("I", "F")):
        image = deep.to_8_bits(np.asarray(image))
    if image.has_transparency_data:
        image = image.convert("RGBA")
        image = Image.alpha_composite(Image.new("RGBA", image.size, _backdrop(np.asarray(image))), image)
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


def _backdrop(rgba: Pixels) -> str:
    """White, except behind a shape that is nearly all white itself and would vanish."""
    step = max(1, math.isqrt(rgba.size >> 20))
    red, green, blue, alpha = np.moveaxis(rgba[::step, ::step], 2, 0)
    is_light = np.minimum(np.minimum(red, green), blue) >= 225
    return "black" if alpha.mean() < 0.9 * 255 and alpha[is_light].sum() > 0.9 * alpha.sum() else "white"
