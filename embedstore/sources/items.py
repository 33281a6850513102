"""What a source lists, and how an image is told from the files around it."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from embedstore.errors import first_line

MAX_BYTES = 1 << 30
UNVERSIONED = "unversioned"  # a web address in a manifest, which is fetched once and never asked about again
TOO_LARGE = f"too large: over the limit of {MAX_BYTES >> 30} GiB"


class Item(NamedTuple):
    """An image that has not been read yet. A tuple, since a rerun makes millions and little else."""

    uri: str
    source: str  # empty where the image keeps the source and the path that its row has
    path: str
    size: int
    version: str
    label: str | None = None
    origin: int | None = None  # of the label
    data: bytes | None = None  # a container is read once, in order, so its members bring their bytes along


@dataclass(frozen=True)
class Failure:
    uri: str
    path: str
    error: str
    hides_images: bool = False  # the listing is incomplete, so nothing may be pruned on its word


def unreadable(error: BaseException) -> str:
    return f"cannot read: {first_line(error)}"


IMAGE_SUFFIXES = frozenset(
    {
        *("jpg", "jpeg", "jpe", "jfif", "mpo", "png", "apng", "gif", "webp", "bmp", "tif", "tiff"),
        *("avif", "avifs", "heic", "heif", "hif", "jp2", "j2k", "pbm", "pgm", "ppm", "pnm", "ico"),
    }
)
# What often lies beside every single image, and so is worth not opening on each run.
SIDECAR_SUFFIXES = frozenset({"txt", "json", "jsonl", "xml", "xmp", "cls", "csv", "npy", "npz", "aae", "caption"})

HEAD_BYTES = 32
IMAGE_MAGIC = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|BM....\0\0\0\0|II[*+]\0|MM\0[*+]|\0\0\0\x0cjP  |\xff\x4f\xff\x51"
    rb"|....ftyp(avif|avis|heic|heix|hevc|mif1|msf1)|P[1-6]\s+[#\d]",
    re.DOTALL,
)
# Camera raw files begin like TIFF, but all that a TIFF reader finds in them is a thumbnail, or nothing.
RAW_SUFFIXES = frozenset({"arw", "cr2", "dng", "nef", "orf", "pef", "rw2", "srw"})
SKIPPED = SIDECAR_SUFFIXES | RAW_SUFFIXES


def suffix(name: str) -> str:
    return name.rpartition(".")[2].lower()


def may_be_image(name: str) -> bool:
    return name.rpartition(".")[2].lower() not in SKIPPED


def named_as_image(name: str) -> bool:
    """Such a file is a failure if it does not decode. Any other must also begin like an image to be tried."""
    return suffix(name) in IMAGE_SUFFIXES


def begins_as_image(head: bytes) -> bool:
    return IMAGE_MAGIC.match(head) is not None
