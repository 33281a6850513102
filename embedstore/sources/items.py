"""What a source lists, and how an image is told from the files around it."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

from embedstore.errors import first_line
from embedstore.formats.store.fragments import Kind
from embedstore.storage.disk import ICLOUD_STUB, NotDownloaded

MAX_BYTES = 1 << 30  # of one image file
# The version with which a web address is listed. `link_versions` adds what its download shows.
UNVERSIONED = "unversioned"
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
    link: str | None = None  # the uri with its credentials, if it has any
    columns: dict[str, Any] | None = None  # what else a container says about the image
    frame_seconds: float | None = None  # how long a video's frame stands for

    def fragment(self, name: str, version: str) -> "Item":
        """Returns the item of one of this file's fragments, such as `t=12.5`."""
        return self._replace(uri=f"{self.uri}#{name}", path=f"{self.path}#{name}", version=version, data=None)


@dataclass(frozen=True)
class Failure:
    """A file or folder that could not be listed or read."""

    uri: str
    path: str
    error: str
    hides_images: bool = False  # the listing is incomplete, so an image that it lacks must not be pruned


@dataclass(frozen=True)
class Skipped(Failure):
    """Something that was left out on purpose.

    `error` says what it is: a suffix, a format, a folder's name with a slash, or EXCLUDED.
    """

    count: int = 1


EXCLUDED = "excluded"


def unreadable(error: BaseException) -> str:
    """Returns the text of a failure to read."""
    if isinstance(error, NotDownloaded):
        return ICLOUD_STUB
    return f"cannot read: {first_line(error)}"


IMAGE_SUFFIXES = frozenset(
    {
        *("jpg", "jpeg", "jpe", "jfif", "mpo", "png", "apng", "gif", "webp", "bmp", "tif", "tiff"),
        *("avif", "avifs", "heic", "heif", "hif", "jp2", "j2k", "jpx", "j2c", "jxl", "pbm", "pgm", "ppm", "pnm", "ico"),
    }
)
# Such files often come with every single image, so it pays not to open them on each run.
SIDECAR_SUFFIXES = frozenset({"txt", "json", "jsonl", "xml", "xmp", "cls", "csv", "npy", "npz", "aae", "caption"})

HEAD_BYTES = 132  # enough of a file for IMAGE_MAGIC and UNREADABLE_MAGIC
# How each format begins. A group is named after the format's suffix.
IMAGE_MAGIC = re.compile(
    rb"(?P<jpg>\xff\xd8\xff)|(?P<png>\x89PNG)|(?P<gif>GIF8[79]a)|(?P<webp>RIFF....WEBP)|(?P<bmp>BM....\0\0\0\0)"
    rb"|(?P<tif>II[*+]\0|MM\0[*+])|(?P<jp2>\0\0\0\x0cjP  )|(?P<j2k>\xff\x4f\xff\x51)|(?P<avif>....ftypavi[fs])"
    rb"|(?P<heic>....ftyp(?:heic|heix|hevc|mif1|msf1))|(?P<pnm>P[1-6]\s+[#\d])|(?P<jxl>\xff\x0a|\0\0\0\x0cJXL )",
    re.DOTALL,
)
VIDEO_SUFFIXES = frozenset(
    {
        "3g2",
        "3gp",
        "asf",
        "avi",
        "flv",
        "m2ts",
        "m4v",
        "mkv",
        "mov",
        "mp4",
        "mpeg",
        "mpg",
        "mts",
        "ogv",
        "vob",
        "webm",
        "wmv",
    }
)
# Pictures that we cannot read, or only if asked to.
# Camera raw files begin like TIFF, but a TIFF reader finds only a thumbnail in them.
UNREADABLE_SUFFIXES = frozenset(
    {
        *("3fr", "arw", "cr2", "cr3", "crw", "dng", "erf", "iiq", "kdc", "mrw", "nef", "nrw", "orf", "pef", "raf"),
        *("raw", "rw2", "rwl", "sr2", "srf", "srw", "x3f", "svg", "svgz", "ai", "eps", "emf", "wmf", "psd", "xcf"),
        *("exr", "hdr", "tga", "dcm", "pdf", "dicom", "nii", "fits", "dds", "psb", "djvu"),
        *VIDEO_SUFFIXES,
    }
)
# How such pictures begin, for files whose name does not say. A group is named after the format.
UNREADABLE_MAGIC = re.compile(
    rb"(?P<DICOM>.{128}DICM)|(?P<PDF>%PDF-)|(?P<PSD>8BPS)|(?P<XCF>gimp xcf)|(?P<EPS>%!PS-Adobe)|(?P<EXR>v/1\x01)"
    rb"|(?P<FITS>SIMPLE  =)|(?P<SVG>\s*(?:<\?xml[^>]*>\s*)?<(?:!DOCTYPE )?svg\b)"
    rb"|(?P<video>....ftyp(?:isom|mp4[12]|qt  |M4V |3g[p2]|iso[2-6]|avc1|XAVC|MSNV|dash)|RIFF....AVI "
    rb"|\x1aE\xdf\xa3|FLV\x01|\0\0\x01\xba|G@[\0\x11][\x10-\x3f])",
    re.DOTALL,
)
SKIPPED_SUFFIXES = SIDECAR_SUFFIXES | UNREADABLE_SUFFIXES
# What the files that are read only if asked to are cut into, by their suffix or by the name of their format.
KIND_OF_FORMAT = dict.fromkeys([*VIDEO_SUFFIXES, "video"], Kind.FRAMES) | {"pdf": Kind.PAGES, "PDF": Kind.PAGES}
OPTION_OF_KIND = {Kind.FRAMES: "--video", Kind.PAGES: "--pages"}


def suffix(name: str) -> str:
    """Returns what follows the last dot, in lower case. A name without a dot is returned whole."""
    return name.rpartition(".")[2].lower()


def skipped_file(uri: str, format_name: str | None = None) -> Skipped:
    """Returns the entry for a file that is left out, which is counted under its format or else its suffix."""
    name = uri.rpartition("/")[2]
    reason = f".{suffix(name)}" if "." in name else "no suffix"
    return Skipped(uri, name, format_name or reason)


def unreadable_format(head: bytes) -> str | None:
    """Returns the format of a picture that we cannot read, by a file's first bytes. None for any other file."""
    match = UNREADABLE_MAGIC.match(head)
    return match.lastgroup if match else None


def is_unreadable_picture(reason: str) -> bool:
    """Returns whether the `error` of a `Skipped` stands for pictures that we cannot read."""
    return reason in UNREADABLE_MAGIC.groupindex or reason.removeprefix(".") in UNREADABLE_SUFFIXES


def is_opened(name: str, kinds: Collection[Kind], head: bytes = b"") -> bool:
    """Returns whether a file is a video or a PDF that is cut into one of `kinds`, by its name or its first bytes."""
    return bool(kinds) and kind_of_file(name, head) in kinds


def kind_of_file(name: str, head: bytes = b"") -> Kind | None:
    """Returns FRAMES for a video and PAGES for a PDF, by its first bytes or else by its name."""
    if begins_as_image(head):
        return None
    if name.startswith("http") and "#" not in name:
        name = name.partition("?")[0]
    named_kind = KIND_OF_FORMAT.get(suffix(name)) if "." in name else None
    return KIND_OF_FORMAT.get(unreadable_format(head) or "", named_kind)


def option_hint(reasons: Collection[str]) -> str:
    """Returns a sentence that names the options which would read what was skipped for these reasons, or nothing."""
    kinds = {KIND_OF_FORMAT.get(reason.removeprefix(".")) for reason in reasons}
    nouns = {Kind.FRAMES: "videos", Kind.PAGES: "PDFs"}
    return "".join(f" To read {nouns[kind]}, add {option}." for kind, option in OPTION_OF_KIND.items() if kind in kinds)


def may_be_image(name: str) -> bool:
    """Returns whether a file is worth opening, which it is unless its suffix rules that out."""
    return name.rpartition(".")[2].lower() not in SKIPPED_SUFFIXES


def named_as_image(name: str) -> bool:
    """Returns whether a name has the suffix of an image.

    Such a file is a failure if it does not decode. Any other must also begin like an image to be tried.
    """
    return "." in name and suffix(name) in IMAGE_SUFFIXES


def begins_as_image(head: bytes) -> bool:
    """Returns whether a file's first bytes are those of an image format."""
    return IMAGE_MAGIC.match(head) is not None
