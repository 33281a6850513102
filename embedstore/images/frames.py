"""Files that hold several pictures: which frame of an animation to take, and whether a TIFF has more pages."""

import io
from collections.abc import Iterable, Iterator
from contextlib import suppress

import numpy as np
from PIL import Image

from embedstore.images.preprocess import Pixels

ANIMATED = ("GIF", "PNG", "WEBP", "AVIF")
LOOKED_AT, MOST_PIXELS = 16, 100_000_000  # frames, and pixels in all the frames up to the last of those
NO_PAGE = 0b101  # the bits of a TIFF's subfile type for a reduced copy and for a mask


def some_frames(image: Image.Image) -> Iterator[Image.Image]:
    """From the first on, evenly spaced. A frame can be decoded only after those before it."""
    count = min(getattr(image, "n_frames", 1), max(2, MOST_PIXELS // (image.width * image.height)))
    for number in np.unique(np.linspace(0, count - 1, LOOKED_AT, dtype=int)).tolist():
        try:
            image.seek(number)
            image.load()
        except (OSError, EOFError, ValueError, SyntaxError):
            if not number:
                raise
            return  # a viewer would show the frames before the damage
        yield image


def most_telling(frames: Iterable[Pixels]) -> Pixels:
    """The first, unless another has over one and a half times its contrast, as after a fade from black or white."""
    scored = ((float(each[:: 1 + len(each) // 128].std(axis=(0, 1)).mean()), each) for each in frames)
    contrast, first = next(scored)
    best, frame = max(scored, key=lambda pair: pair[0], default=(0, first))
    return frame if best > 1.5 * contrast else first


def has_more_pages(tiff: bytes) -> bool:
    import tifffile

    with suppress(Exception), tifffile.TiffFile(io.BytesIO(tiff)) as file:  # its first page was readable
        return any(not page.subfiletype & NO_PAGE for page in file.pages[1:32])
    return False
