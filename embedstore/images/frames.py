"""Files that hold several pictures: which frame of an animation to take, and whether a TIFF has more pages."""

import io
from collections.abc import Iterable, Iterator
from contextlib import suppress

import numpy as np
from PIL import Image

from embedstore.images.preprocess import Pixels

ANIMATED_FORMATS = ("GIF", "PNG", "WEBP", "AVIF")
MAX_SAMPLED_FRAMES = 16
MAX_DECODED_PIXELS = 100_000_000  # in all the frames up to the last one that is sampled
MIN_CONTRAST_GAIN = 1.5  # a later frame needs over this many times the first one's contrast to replace it
MAX_CHECKED_PAGES = 32  # of a TIFF
NOT_A_PAGE = 0b101  # the bits of a TIFF's subfile type for a reduced copy and for a mask


def sample_frames(image: Image.Image) -> Iterator[Image.Image]:
    """Yields evenly spaced frames of an animation, from the first on."""
    # A frame can be decoded only after those before it, so only the start of a long animation is sampled.
    affordable_frames = max(2, MAX_DECODED_PIXELS // (image.width * image.height))
    frame_count = min(getattr(image, "n_frames", 1), affordable_frames)
    numbers = np.unique(np.linspace(0, frame_count - 1, MAX_SAMPLED_FRAMES, dtype=int))
    for number in numbers.tolist():
        try:
            image.seek(number)
            image.load()
        except (OSError, EOFError, ValueError, SyntaxError):
            if number == 0:
                raise
            return  # a viewer would show the frames before the damage
        yield image


def best_frame(frames: Iterable[Pixels]) -> Pixels:
    """Returns the first frame, unless another has far more contrast, as after a fade from black or white."""
    scored = ((_contrast(frame), frame) for frame in frames)
    first_contrast, first_frame = next(scored)
    top_contrast, top_frame = max(scored, key=lambda pair: pair[0], default=(0, first_frame))
    return top_frame if top_contrast > MIN_CONTRAST_GAIN * first_contrast else first_frame


def _contrast(frame: Pixels) -> float:
    """Returns the mean standard deviation of the channels, over at most 128 rows."""
    step = 1 + len(frame) // 128
    return float(frame[::step].std(axis=(0, 1)).mean())


def has_more_pages(tiff: bytes) -> bool:
    """Returns whether a TIFF has a second page that is neither a reduced copy nor a mask."""
    import tifffile

    # The first page was readable, so damage further on is no reason to fail.
    with suppress(Exception), tifffile.TiffFile(io.BytesIO(tiff)) as file:
        return any(not page.subfiletype & NOT_A_PAGE for page in file.pages[1:MAX_CHECKED_PAGES])
    return False
