"""Says what the sender of the current request may do and see. Outside a request, these functions raise."""

import re
from collections.abc import Iterable
from enum import Enum, auto
from typing import TYPE_CHECKING

import pyarrow as pa
from flask import abort, request

if TYPE_CHECKING:
    from embedstore.web.site import Site

ROLE = "embedstore.role"  # The key of the request's `Role` in its WSGI environment.

# A column holds a position if its name has one of the parts anywhere, or one of the words as a whole word.
POSITION_PARTS = ("latitud", "longitud", "latlon", "latlng", "lonlat", "lnglat", "gps", "geohash", "geoloc", "coords")
POSITION_WORDS = frozenset({
    "lat", "lon", "lng", "geo", "geom", "geometry", "wkt", "coord", "coordinate", "coordinates", "easting", "northing",
})  # fmt: skip
WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")  # in snake_case, camelCase or with spaces


class Role(Enum):
    """Who sent a request."""

    STRANGER = auto()  # has no valid secret
    VIEWER = auto()  # came by a Share link
    OWNER = auto()  # has the token, or the cookie that the printed address gives


def is_viewer() -> bool:
    """Says whether the visitor has less than the owner's rights."""
    return request.environ[ROLE] is not Role.OWNER


def may_write(site: "Site") -> bool:
    """Says whether the visitor may change labels."""
    return not site.read_only and not is_viewer()


def require_writable(site: "Site") -> None:
    """Answers 403 unless the visitor may change labels."""
    if site.read_only:
        abort(403, "This server is read-only.")
    if is_viewer():
        abort(403, "This link can only view.")


def is_position(column: str) -> bool:
    """Says whether a column's name is one that GPS positions go by: the recorded ones, and those in users' tables."""
    if any(part in column.lower() for part in POSITION_PARTS):
        return True
    words = [word.lower() for word in WORD.findall(column)]
    ends_in_long = words[-1:] == ["long"]  # as in `site_long`, but not `long_description`
    return ends_in_long or not POSITION_WORDS.isdisjoint(words)


def visible_columns(columns: Iterable[str]) -> list[str]:
    """Returns those of the columns that the visitor may see, filter by or count. A viewer gets no position."""
    if not is_viewer():
        return list(columns)
    return [column for column in columns if not is_position(column)]


def visible(rows: pa.Table) -> pa.Table:
    """Returns the rows with only the columns that the visitor may see."""
    return rows.select(visible_columns(rows.column_names))
