"""Decodes bytes to the picture that a person would see, at the model's size.

A change here that alters the picture of an ordinary image needs a new `identity.RECIPE`.
"""

import io
import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

import numpy as np
import pillow_heif
import simplejpeg
from PIL import ExifTags, Image, PngImagePlugin, UnidentifiedImageError

from embedstore.formats.store.rows import FRAMES, PAGES
from embedstore.images import deep
from embedstore.images.exif import exif_of
from embedstore.images.frames import ANIMATED_FORMATS, best_frame, has_more_pages, sample_frames
from embedstore.images.preprocess import BICUBIC, Picture, Pixels, Preprocess
from embedstore.images.resize import Raster, fit, rows_per_strip

MAX_PIXELS = 250_000_000  # a larger image is refused as a decompression bomb
MAX_PNG_METADATA = 64 << 20  # of one text or ICC chunk, once unpacked
# Named, because Pillow would otherwise hand a PostScript file called x.jpg to Ghostscript.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "TIFF", "BMP", "AVIF", "HEIF", "JPEG2000", "PPM", "ICO")
TIFF_MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
# A JPEG is decoded at 1/2, 1/4 or 1/8 scale while that leaves this many times the pixels needed along each side.
# With less, a photo's vector falls below a cosine of 0.9995 to that of a full decode.
DRAFT_MARGIN = 3
JXL_MAGIC = (b"\xff\x0a", b"\0\0\0\x0cJXL ")
PNG_BIT_DEPTH_BYTE = 24  # in the chunk that always comes first
TIFF_SIGNED_INTEGERS = 2  # a value of the SampleFormat tag
MIN_LIGHT_LEVEL = 225  # a pixel is nearly white if all its channels reach this
THUMBNAIL_QUALITY = 80

# Each row stores its decoder's name, which says which rules it was decoded under.
PILLOW = "pillow-v3"
TIFFFILE = "tifffile-v2"
IMAGECODECS = "imagecodecs"
TURBOJPEG = "turbojpeg"

pillow_heif.register_heif_opener(thumbnails=False)
Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS) if Image.MAX_IMAGE_PIXELS else None
PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, MAX_PNG_METADATA)


class Undecodable(Exception):
    """The bytes are not a whole image within the limits."""


def decode(image: bytes | Image.Image, preprocess: Preprocess, *, exact: bool = False) -> Picture:
    """Returns the image upright, in RGB and at the model's size, or raises `Undecodable`.

    With `exact`, the pixels are those of the model's own library: large JPEGs are decoded in full.
    """
    if isinstance(image, bytes) and not image:
        raise Undecodable("empty file")
    with as_undecodable():
        raster = _from_bytes(image, preprocess, exact) if isinstance(image, bytes) else _from_pillow(image)
        return for_model(raster, preprocess, exact=exact)


def for_model(raster: Raster, preprocess: Preprocess, *, exact: bool) -> Picture:
    """Returns decoded pixels upright and at the model's size."""
    # open_clip and timm, which round the margin, resize with Pillow.
    return fit(raster, preprocess, by_pillow=exact and preprocess.round_margin)


def full_raster(data: bytes) -> Raster:
    """Returns all of an image's pixels, or raises `Undecodable`."""
    with as_undecodable():
        return _from_bytes(data, None, exact=True)


@contextmanager
def as_undecodable() -> Iterator[None]:
    """Turns whatever a codec raises in the block into `Undecodable`, with a reason for the failures table."""
    try:
        yield
    except Undecodable:
        raise
    except UnidentifiedImageError:
        raise Undecodable("not an image in a known format") from None
    except Image.DecompressionBombError:
        raise Undecodable(f"too large: over the limit of {MAX_PIXELS // 10**6} megapixels") from None
    except Exception as error:  # on a damaged file the codecs raise anything from SyntaxError to struct.error
        if "MAX_TEXT" in str(error):
            raise Undecodable(f"too large: over the limit of {MAX_PNG_METADATA >> 20} MiB of metadata") from None
        raise Undecodable(f"cannot decode: {error or type(error).__name__}") from error


def thumbnail(data: bytes, side: int, *, square: bool = False) -> bytes | None:
    """Returns a JPEG of about side x side pixels: the whole picture, or the square at its centre.

    Returns None if the bytes cannot be decoded.
    """
    if square:
        shape = Preprocess(side, side, fit="crop", edge=side, resample=BICUBIC, mean=(), std=())
    else:
        shape = Preprocess(side, side, fit="patches", edge=1, resample=BICUBIC, mean=(), std=())
    try:
        picture = decode(data, shape)
    except Undecodable:
        return None
    jpeg = io.BytesIO()
    Image.fromarray(picture.pixels).save(jpeg, "jpeg", quality=THUMBNAIL_QUALITY)
    return jpeg.getvalue()


def open_image(data: bytes) -> Image.Image:
    """Opens an image by reading only its header, and refuses one that is too large."""
    image = Image.open(io.BytesIO(data), formats=FORMATS)
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    return image


def orientation_of(image: Image.Image) -> int:
    """Returns the image's EXIF orientation, or 1, which is upright, if it has none."""
    with suppress(Exception):  # a viewer shows the picture however garbled its EXIF block is
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    return 1


def draft_divisor(size: tuple[int, int], preprocess: Preprocess) -> int:
    """Returns how many times smaller than `size` a JPEG may be decoded: 8, 4, 2 or 1."""
    model_size, _ = preprocess.plan(*size)
    min_side = DRAFT_MARGIN * max(*model_size, preprocess.edge)
    for divisor in (8, 4, 2):
        if min(size) // divisor >= min_side:
            return divisor
    return 1


def _from_bytes(data: bytes, preprocess: Preprocess | None, exact: bool) -> Raster:
    """Decodes a file with the library that suits its format."""
    if data.startswith(JXL_MAGIC):
        frames = [_to_rgb(frame) for frame in deep.read_jxl(data, MAX_PIXELS)]
        decoder = IMAGECODECS + FRAMES if len(frames) > 1 else IMAGECODECS
        return Raster(best_frame(frames), 1, decoder)
    if data.startswith(TIFF_MAGIC):
        raster = tiff_raster(data)
        if has_more_pages(data):
            return replace(raster, decoder=raster.decoder + PAGES)
        return raster

    image = open_image(data)
    if image.format in ("JPEG", "MPO"):
        return _from_jpeg(data, image, preprocess, exact)
    if image.format in ANIMATED_FORMATS and getattr(image, "is_animated", False):
        pixels = best_frame(map(_to_rgb, sample_frames(image)))
        return Raster(pixels, orientation_of(image), PILLOW + FRAMES)
    if image.format == "JPEG2000" and deep.is_deep_jpeg2000(data):
        return Raster(_to_rgb(deep.read_jpeg2000(data)), 1, IMAGECODECS)
    if image.format == "PNG" and data[PNG_BIT_DEPTH_BYTE] == 16:
        image.load()  # it is Pillow that says whether the file is whole
        return Raster(_to_rgb(deep.read_png(data)), orientation_of(image), IMAGECODECS)
    return _from_pillow(image)


def _from_jpeg(data: bytes, image: Image.Image, preprocess: Preprocess | None, exact: bool) -> Raster:
    """Decodes a JPEG with libjpeg-turbo, straight into an array. Pillow takes what that declines: CMYK, and damage."""
    full_size = image.size
    orientation = orientation_of(image)
    divisor = 1 if exact or not preprocess else draft_divisor(full_size, preprocess)
    draft_suffix = "-draft" if divisor > 1 else ""
    if image.mode in ("RGB", "L"):
        width = math.ceil(image.width / divisor)
        height = math.ceil(image.height / divisor)
        with suppress(ValueError):
            pixels = simplejpeg.decode_jpeg(data, min_width=width, min_height=height, strict=True)
            if pixels.shape[:2] == (height, width):
                return Raster(pixels, orientation, TURBOJPEG + draft_suffix, divisor, full_size, exif_of(image))
    image.draft(None, (image.width // divisor, image.height // divisor))
    return Raster(_to_rgb(image), orientation, PILLOW + draft_suffix, divisor, full_size, exif_of(image))


def open_plain_tiff(data: bytes) -> Image.Image | None:
    """Opens a TIFF that Pillow should decode: one that is CMYK, Lab or of 8 unsigned bits. None for any other."""
    with suppress(UnidentifiedImageError):  # a TIFF of floats, or of more bands than Pillow has a mode for
        image = open_image(data)
        tags = image.getexif()
        bits = np.max(tags.get(ExifTags.Base.BitsPerSample, 1))
        is_signed = np.max(tags.get(ExifTags.Base.SampleFormat, 1)) == TIFF_SIGNED_INTEGERS
        if image.mode in ("CMYK", "LAB") or (bits <= 8 and not is_signed):
            return image
    return None


def tiff_raster(data: bytes) -> Raster:
    """Decodes a TIFF's first page: with Pillow if it is a plain one, and else with tifffile."""
    if plain := open_plain_tiff(data):
        return _from_pillow(plain)
    image, orientation = deep.read_tiff(data, MAX_PIXELS)
    return Raster(_to_rgb(image), orientation, TIFFFILE)


def _from_pillow(image: Image.Image) -> Raster:
    image.load()  # before asking for the orientation, since TIFF applies its own while loading
    return Raster(_to_rgb(image), orientation_of(image), PILLOW, exif=exif_of(image))


def _to_rgb(image: Image.Image) -> Pixels:
    """Converts an image of any mode to 8-bit RGB, with a backdrop behind whatever is transparent."""
    if image.mode.startswith(("I", "F")):  # deep integers, and floats
        image = deep.to_8_bits(np.asarray(image))
    image.load()
    backdrop = _backdrop_colour(image) if image.has_transparency_data else None
    pixels = np.empty((image.height, image.width, 3), np.uint8)
    for top, strip in _strips(image):
        if backdrop:
            strip = Image.alpha_composite(Image.new("RGBA", strip.size, backdrop), strip.convert("RGBA"))
        if strip.mode != "RGB":
            strip = strip.convert("RGB")
        pixels[top : top + strip.height] = np.asarray(strip)
    return pixels


def _strips(image: Image.Image) -> Iterator[tuple[int, Image.Image]]:
    """Yields an image in bands of whole rows, each with its first row's number. Converting one needs little memory."""
    rows = rows_per_strip(image.width)
    if rows >= image.height:
        yield 0, image
        return
    for top in range(0, image.height, rows):
        yield top, image.crop((0, top, image.width, min(top + rows, image.height)))


def _backdrop_colour(image: Image.Image) -> str:
    """Returns white, or black for a shape that is nearly all white itself and would vanish."""
    step = max(1, math.isqrt(image.width * image.height >> 18))  # a large image is judged by a grid of its pixels
    grid = [np.asarray(strip.convert("RGBA"))[-top % step :: step, ::step].copy() for top, strip in _strips(image)]
    red, green, blue, alpha = np.moveaxis(np.concatenate(grid), 2, 0)
    is_light = np.minimum(np.minimum(red, green), blue) >= MIN_LIGHT_LEVEL
    is_cut_out = alpha.mean() < 0.9 * 255
    if is_cut_out and alpha[is_light].sum() > 0.9 * alpha.sum():
        return "black"
    return "white"
