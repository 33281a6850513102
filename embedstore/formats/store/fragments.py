"""Rows that are a *fragment* of a file: a frame of a video, a page of a document, or a box in an image.

A fragment's `uri` and `path` are its file's with an ending such as `#t=12.5`, `#page=3` or `#xywh=10,40,120,100`.

Its `version` is its file's, followed by the *recipe* that the file was cut by: `1700000000|frames`. The last fragment
also has their number: `1700000000|frames|12`. A store that has that many rows has them all, whatever order they were
written in and whatever was lost since. So nothing but the rows has to be kept in order to resume.
"""

import hashlib
import re
from enum import StrEnum
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray


class Kind(StrEnum):
    """What a file is cut into. A recipe is one of these, and perhaps a colon and its settings."""

    FRAMES = "frames"
    PAGES = "pages"
    BOXES = "boxes"


FILE_URI = "file_uri"
COLUMN_OF_KIND = {Kind.FRAMES: "time", Kind.PAGES: "page"}

# Both Python and Arrow read these patterns.
ENDING = r"#(t=\d+(?:\.\d+)?|page=\d+|xywh=\d+,\d+,\d+,\d+)$"
VERSION_TAIL = rf"\|(?P<recipe>(?:{'|'.join(Kind)})(?::[^|]*)?)\|?(?P<count>\d*)$"
_ENDING = re.compile(ENDING)
_VERSION_TAIL = re.compile(VERSION_TAIL)


class Rectangle(NamedTuple):
    """A box in whole pixels of the upright image."""

    x: int
    y: int
    width: int
    height: int


def frame_name(seconds: float) -> str:
    """Returns the fragment that names a moment, to the millisecond: `t=12.5`."""
    return "t=" + f"{seconds:.3f}".rstrip("0").rstrip(".")


def page_name(number: int) -> str:
    return f"page={number}"


def box_name(box: Rectangle) -> str:
    return "xywh=" + ",".join(map(str, box))


def rectangle_of(fragment: str) -> Rectangle:
    """Returns the box that a fragment such as `xywh=10,40,120,100` names."""
    return Rectangle(*map(int, fragment.removeprefix("xywh=").split(",")))


def split_name(name: str) -> tuple[str, str]:
    """Splits a uri or a path into its file's and its fragment. The fragment is empty for a whole file."""
    match = _ENDING.search(name) if "#" in name else None
    if not match:
        return name, ""
    return name[: match.start()], match[1]


def split_row(uri: str, version: str) -> tuple[str, str]:
    """Splits a stored row's uri as `split_name` does. Its version tells a file that is merely named like a fragment."""
    if not _VERSION_TAIL.search(version):
        return uri, ""
    return split_name(uri)


def fragment_hash(file_hash: str, fragment: str) -> str:
    """Returns a fragment's `content_hash`, which is the same in every copy of its file."""
    return hashlib.sha256(f"{file_hash}#{fragment}".encode()).hexdigest()


def fragment_version(file_version: str, recipe: str, count: int | None = None) -> str:
    """Returns a fragment's `version`. Only the last fragment of a file has a `count`."""
    version = f"{file_version}|{recipe}"
    return f"{version}|{count}" if count else version


def file_version(version: str) -> str:
    """Returns the version of a row's file."""
    return _VERSION_TAIL.sub("", version) if "|" in version else version


def kind_of(recipe: str) -> Kind:
    return Kind(recipe.partition(":")[0])


def are_fragments(versions: pa.ChunkedArray) -> NDArray[np.bool_]:
    """Returns whether each row is a fragment, by its `version`."""
    may_be = pc.match_substring(versions, "|")  # which is much quicker than the pattern
    if not pc.any(may_be).as_py():
        return np.zeros(len(versions), bool)
    return np.asarray(pc.match_substring_regex(versions, VERSION_TAIL), bool)


def kinds_in(versions: pa.ChunkedArray) -> set[Kind]:
    """Returns the kinds of fragment among some rows."""
    tails = pc.extract_regex(versions.filter(are_fragments(versions)), VERSION_TAIL)
    return {kind_of(recipe) for recipe in pc.struct_field(tails, "recipe").unique().to_pylist()}


def derived_column(rows: pa.Table, name: str) -> pa.ChunkedArray:
    """Works out the column `file_uri`, `time` or `page` from the rows' `uri` and `version`."""
    is_fragment = are_fragments(rows["version"])
    if name == FILE_URI:
        if not is_fragment.any():
            return rows["uri"]
        return pc.if_else(is_fragment, pc.replace_substring_regex(rows["uri"], ENDING, ""), rows["uri"])
    key, kind = ("t", pa.float64()) if name == COLUMN_OF_KIND[Kind.FRAMES] else ("page", pa.int64())
    matches = pc.extract_regex(rows["uri"], rf"#{key}=(?P<value>\d+(?:\.\d+)?)$")
    return pc.if_else(is_fragment, pc.struct_field(matches, "value"), None).cast(kind)
