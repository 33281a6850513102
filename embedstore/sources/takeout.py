"""Reads the JSON files that Google Takeout puts beside photos, which hold dates and places that EXIF may lack."""

import json
import os
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

MAX_STEM = 46  # Takeout cuts a sidecar's name to so many characters before .json
MAX_BYTES = 1 << 20


def takeout_columns(uri: str) -> dict[str, Any]:
    """Returns those of `taken`, `latitude` and `longitude` that a local photo's sidecar gives."""
    folder, _, name = uri.rpartition("/")
    for stem in (f"{name}.supplemental-metadata"[:MAX_STEM], name[:MAX_STEM]):
        sidecar = f"{folder}/{stem}.json"
        if os.access(sidecar, os.R_OK):
            with suppress(OSError, ValueError, KeyError, TypeError, OverflowError), open(sidecar, "rb") as file:
                return _columns(json.loads(file.read(MAX_BYTES)), name)
    return {}


def _columns(note: dict[str, Any], name: str) -> dict[str, Any]:
    if len(name) > MAX_STEM and note["title"] != name:  # a name that was cut may be another photo's
        return {}
    taken = datetime.fromtimestamp(int(note["photoTakenTime"]["timestamp"]), UTC)
    columns: dict[str, Any] = {"taken": taken.replace(tzinfo=None)}
    with suppress(KeyError, TypeError, ValueError):
        latitude, longitude = (float(note["geoData"][key]) for key in ("latitude", "longitude"))
        if (latitude or longitude) and abs(latitude) <= 90 and abs(longitude) <= 180:  # zeros stand for no place
            columns |= {"latitude": latitude, "longitude": longitude}
    return columns
