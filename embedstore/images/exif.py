"""When, with what and where a photo was taken."""

import math
from contextlib import suppress
from datetime import datetime
from typing import Any

from PIL import ExifTags, Image

Base, GPS, IFD = ExifTags.Base, ExifTags.GPS, ExifTags.IFD


def exif_of(image: Image.Image) -> dict[str, Any]:
    """Those of taken, camera, latitude and longitude that make sense. `taken` is by the camera's own clock."""
    found: dict[str, Any] = {}
    with suppress(Exception):  # a viewer shows the picture however garbled its EXIF block is
        if not (exif := image.getexif()):
            return found
        make, model = (str(exif.get(tag, "")).partition("\0")[0].strip() for tag in (Base.Make, Base.Model))
        if camera := model if model.lower().startswith(make.lower().partition(" ")[0]) else f"{make} {model}".strip():
            found["camera"] = camera
        with suppress(KeyError, ValueError):
            found["taken"] = datetime.fromisoformat(
                exif.get_ifd(IFD.Exif)[Base.DateTimeOriginal][:19].replace(":", "-", 2)
            )
        gps = exif.get_ifd(IFD.GPSInfo)
        north = _degrees(gps[GPS.GPSLatitude]) * (-1 if gps[GPS.GPSLatitudeRef][0] == "S" else 1)
        east = _degrees(gps[GPS.GPSLongitude]) * (-1 if gps[GPS.GPSLongitudeRef][0] == "W" else 1)
        if abs(north) <= 90 and abs(east) <= 180 and (north or east):  # a phone without a fix writes zeros
            found |= {"latitude": north, "longitude": east}
    return found


def _degrees(parts: tuple[Any, ...]) -> float:
    return math.fsum(float(part) / 60**n for n, part in enumerate(parts))
