"""Reads when, with what and where a photo was taken."""

import math
from contextlib import suppress
from datetime import datetime
from typing import Any

from PIL import Image
from PIL.ExifTags import GPS, IFD, Base


def exif_of(image: Image.Image) -> dict[str, Any]:
    """Returns those of `camera`, `taken`, `latitude` and `longitude` that the image has a sensible value for."""
    columns: dict[str, Any] = {}
    # A viewer shows the picture however garbled its EXIF block is. What was read before the damage is kept.
    with suppress(Exception):
        exif = image.getexif()
        if not exif:
            return columns
        if camera := _camera(exif):
            columns["camera"] = camera
        if taken := _time_taken(exif):
            columns["taken"] = taken
        columns |= _position(exif)
    return columns


def _camera(exif: Image.Exif) -> str:
    """Returns the camera's make and model. Many models begin with the make, which is then not repeated."""
    make = _text(exif, Base.Make)
    model = _text(exif, Base.Model)
    brand = make.lower().partition(" ")[0]
    if model.lower().startswith(brand):
        return model
    return f"{make} {model}".strip()


def _text(exif: Image.Exif, tag: int) -> str:
    return str(exif.get(tag, "")).partition("\0")[0].strip()


def _time_taken(exif: Image.Exif) -> datetime | None:
    """Returns when the photo was taken, by the camera's own clock. Failing that, when its file was created."""
    for tag in (Base.DateTimeOriginal, Base.DateTimeDigitized):
        with suppress(KeyError, ValueError):
            text = exif.get_ifd(IFD.Exif)[tag][:19]  # 2025:04:03 10:00:00
            return datetime.fromisoformat(text.replace(":", "-", 2))
    return None


def _position(exif: Image.Exif) -> dict[str, float]:
    """Returns the latitude and longitude if they make sense. Raises KeyError if there are none."""
    gps = exif.get_ifd(IFD.GPSInfo)
    latitude = _degrees(gps[GPS.GPSLatitude])
    if gps[GPS.GPSLatitudeRef][0] == "S":
        latitude = -latitude
    longitude = _degrees(gps[GPS.GPSLongitude])
    if gps[GPS.GPSLongitudeRef][0] == "W":
        longitude = -longitude
    has_fix = latitude != 0 or longitude != 0  # a phone without one writes zeros
    if has_fix and abs(latitude) <= 90 and abs(longitude) <= 180:
        return {"latitude": latitude, "longitude": longitude}
    return {}


def _degrees(parts: tuple[Any, ...]) -> float:
    """Converts degrees, minutes and seconds to degrees."""
    degrees, *fractions = map(float, parts)
    # Some cameras write 0/0 for seconds that they do not use.
    return degrees + math.fsum(part / 60**place for place, part in enumerate(fractions, 1) if not math.isnan(part))
