"""Turns a video's frame into the picture that a player shows: upright, with square pixels, and in ordinary colours."""

import math
import re
from contextlib import suppress
from datetime import datetime
from fractions import Fraction
from functools import cache
from typing import Any

import numpy as np
from av.sidedata.sidedata import Type as SideData
from av.video.frame import VideoFrame
from numpy.typing import NDArray

from embedstore.images.preprocess import Pixels
from embedstore.images.resize import Raster

DECODER = "pyav"
MAX_PIXEL_ASPECT = 4  # a pixel that is said to be wider or taller than this is taken to be square

# The EXIF orientation for the signs of a display matrix's a, b, c and d. It maps (x, y) to (ax + cy, bx + dy).
ORIENTATIONS = {
    (-1, 0, 0, 1): 2,
    (-1, 0, 0, -1): 3,
    (1, 0, 0, -1): 4,
    (0, 1, 1, 0): 5,
    (0, 1, -1, 0): 6,
    (0, -1, -1, 0): 7,
    (0, -1, 1, 0): 8,
}

# Transfer functions and primaries, as ITU-T H.273 numbers them.
PQ = 16
HLG = 18
BT709 = 1
REFERENCE_WHITE = 203  # cd/m², at which HDR shows a sheet of paper (ITU-R BT.2408)
KNEE = 0.6  # the share of that up to which light is kept as it is. What is brighter is compressed.
BT2020_TO_BT709 = np.array(
    [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]], np.float32
)
BT2020_LUMINANCE = np.array([0.2627, 0.6780, 0.0593], np.float32)
DISPLAY_GAMMA = 2.4  # of an ordinary video (ITU-R BT.1886)
ROWS_AT_ONCE = 64  # that are tone-mapped together, which bounds the memory

ISO_6709 = re.compile(r"([-+]\d\d(?:\.\d+)?)([-+]\d{3}(?:\.\d+)?)")  # a place, such as +48.8577+002.2950/


def raster_of(image: VideoFrame, pixel_aspect: Fraction, exif: dict[str, Any]) -> Raster:
    """Returns a frame in 8-bit RGB with square pixels, and how it has to be turned."""
    width = image.width
    if 1 / MAX_PIXEL_ASPECT <= pixel_aspect <= MAX_PIXEL_ASPECT:
        width = max(1, round(width * pixel_aspect))
    is_hdr = image.color_trc in (PQ, HLG)
    rgb = image.reformat(width, format="rgb48le" if is_hdr else "rgb24", interpolation="BICUBIC", threads=1)
    pixels: NDArray[Any] = rgb.to_ndarray()
    if is_hdr:
        starts = range(0, len(pixels), ROWS_AT_ONCE)
        pixels = np.concatenate([_tone_mapped(pixels[start : start + ROWS_AT_ONCE], image) for start in starts])
    return Raster(np.ascontiguousarray(pixels), _orientation_of(image), DECODER, exif=exif)


def exif_of_video(metadata: dict[str, str]) -> dict[str, Any]:
    """Returns those of `taken`, `camera`, `latitude` and `longitude` that a video's metadata has."""
    tags = {key.removeprefix("com.apple.quicktime.").lower(): value for key, value in metadata.items()}
    columns: dict[str, Any] = {}
    with suppress(ValueError):
        date = tags.get("creationdate") or tags.get("creation_time", "")
        columns["taken"] = datetime.fromisoformat(date).replace(tzinfo=None)
    if camera := f"{tags.get('make', '')} {tags.get('model', '')}".strip():
        columns["camera"] = camera
    if place := ISO_6709.match(tags.get("location.iso6709") or tags.get("location", "")):
        latitude, longitude = float(place[1]), float(place[2])
        if (latitude or longitude) and abs(latitude) <= 90 and abs(longitude) <= 180:
            columns |= {"latitude": latitude, "longitude": longitude}
    return columns


def _orientation_of(image: VideoFrame) -> int:
    """Returns the EXIF orientation that does what the frame's display matrix asks for, to the nearest right angle."""
    side_data = image.side_data.get(SideData.DISPLAYMATRIX)
    if side_data is None:
        return 1
    a, b, _, c, d = np.frombuffer(bytes(side_data), np.int32)[:5].tolist()
    is_upright = abs(a) >= abs(b)
    signs = np.sign([a, 0, 0, d] if is_upright else [0, b, c, 0])
    return ORIENTATIONS.get(tuple(signs.tolist()), 1)


def _tone_mapped(signal: NDArray[np.uint16], image: VideoFrame) -> Pixels:
    """Maps [rows, width, 3] of a frame's HDR signal to ordinary 8-bit colours."""
    light = _light_levels(image.color_trc)[signal]
    if image.color_trc == HLG:  # it holds the scene's light, which a display of 1,000 cd/m² shows with a gamma of 1.2
        light *= 1000 * (light @ BT2020_LUMINANCE)[..., None] ** 0.2
    light /= REFERENCE_WHITE
    if image.color_primaries != BT709:
        light = (light @ BT2020_TO_BT709.T).clip(min=0)

    # All three channels are scaled alike, so that a highlight keeps its hue.
    brightest = np.maximum(np.maximum(light[..., 0], light[..., 1]), light[..., 2]).clip(min=KNEE)
    excess = (brightest - KNEE) / (1 - KNEE)
    compressed = KNEE + (1 - KNEE) * excess / (1 + excess)
    light *= (compressed / brightest)[..., None]
    return np.asarray(np.rint(255 * light ** (1 / DISPLAY_GAMMA)), np.uint8)


@cache
def _light_levels(transfer: int) -> NDArray[np.float32]:
    """Returns the light for each 16-bit signal, by ITU-R BT.2100: in cd/m² for PQ, and from 0 to 1 for HLG."""
    signal = np.linspace(0, 1, 1 << 16)
    if transfer == PQ:
        power = signal ** (1 / 78.84375)
        light = 10_000 * ((power - 0.8359375).clip(min=0) / (18.8515625 - 18.6875 * power)) ** (1 / 0.1593017578125)
    else:
        a = 0.17883277
        c = 0.5 - a * math.log(4 * a)
        light = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - c) / a) + 1 - 4 * a) / 12)
    return np.asarray(light, np.float32)
