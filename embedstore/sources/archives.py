"""Reads tar files, WebDataset shards and zip files, member by member."""

import json
import logging
import posixpath
import tarfile
import zipfile
import zlib
from collections.abc import Collection, Container, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import IO, Any

from embedstore.formats.store.fragments import Kind
from embedstore.sources.items import (
    HEAD_BYTES,
    MAX_BYTES,
    TOO_LARGE,
    UNREADABLE_SUFFIXES,
    begins_as_image,
    is_opened,
    may_be_image,
    named_as_image,
    suffix,
    unreadable,
    unreadable_format,
)
from embedstore.sources.stubs import pointer_error
from embedstore.storage.disk import ICLOUD_STUB, name_behind_stub
from embedstore.storage.interface import is_hidden
from embedstore.storage.locations import storage_for

log = logging.getLogger(__name__)

# The images that may wait for a .cls file. With more, it is a plain tar of frame.0001.jpg, frame.0002.jpg...
MAX_SAMPLE_IMAGES = 16
MAX_SIDECAR_BYTES = 1 << 20  # a larger .json or .txt member does not become columns
MAX_LABEL_BYTES = 1024  # how much of a .cls member is read
ZIP_UTF8_FLAG = 1 << 11  # set in a zip entry whose name is declared to be UTF-8


@dataclass(frozen=True)
class Member:
    """One image in a container, or the reason why it cannot be read."""

    name: str
    data: bytes = b""
    label: str | None = None
    error: str | None = None
    is_empty_row: bool = False  # it fails, but no retry can change that
    columns: dict[str, Any] | None = None
    is_skipped: bool = False  # a picture in a format that we cannot read
    format_name: str | None = None  # of such a picture, if its suffix does not say


def read_tar(uri: str, kinds: Collection[Kind]) -> Iterator[Member]:
    """Yields the images of a tar file, with the labels and columns that their sidecar files give them.

    Consecutive members whose names agree up to the first dot are one WebDataset sample.
    """
    labels = ClsLabels()
    images: list[Member] = []  # of the current sample
    columns_by_stem: dict[str, dict[str, Any]] = {}  # likewise
    previous_name = ""
    try:
        for name, size, stream in _tar_files(uri):
            is_plain_tar = len(images) > MAX_SAMPLE_IMAGES and _stem(name) != _stem(previous_name)
            if is_plain_tar or _sample_key(name) != _sample_key(previous_name):
                yield from _finish_sample(images, labels, columns_by_stem)
                images = []
                columns_by_stem = {}
            previous_name = name
            if suffix(name) == "cls":
                labels.add(name, _as_text(stream.read(MAX_LABEL_BYTES)))
            elif suffix(name) in ("json", "txt") and size <= MAX_SIDECAR_BYTES:
                columns = columns_by_stem.setdefault(_stem(name), {})
                columns.update(_sidecar_columns(name, stream.read()))
            elif image := _read_image(name, size, stream, kinds):
                images.append(image)
    except Exception:
        yield from _finish_sample(images, labels, columns_by_stem)  # keep all that came before the damage
        raise
    yield from _finish_sample(images, labels, columns_by_stem)
    if labels.unused:
        message = "%d .cls files in %s label no image, such as %s.cls. Pack each beside its image (tar --sort=name)."
        log.warning(message, len(labels.unused), uri, min(labels.unused))


class ClsLabels:
    """The labels in a tar's .cls files.

    `a.b.cls` labels `a.b.jpg` and `a.b.left.jpg`, but never `a.c.jpg` if there is an `a.b.jpg`.
    """

    def __init__(self) -> None:
        self.unused: set[str] = set()  # the stems of the .cls files that have labelled no image
        self._by_stem: dict[str, str] = {}
        self._sample_stems: list[str] = []  # of the .cls files in the current sample

    def add(self, name: str, label: str) -> None:
        """Records the label that the member called `name` holds."""
        stem = _stem(name)
        self._by_stem[stem] = label
        self.unused.add(stem)
        self._sample_stems.append(stem)

    def apply(self, images: list[Member]) -> list[Member]:
        """Returns the images of one sample with their labels, and begins the next sample."""
        stems = [_longest_stem_in(image.name, self._by_stem) for image in images]
        if len(self._sample_stems) == 1 and not any(stems):
            # WebDataset's fields may have any names, as in 1.input.jpg and 1.output.cls. Numbers are not such names.
            field_name = self._sample_stems[0].rpartition(".")[2]
            if field_name.isalpha():
                stems = self._sample_stems * len(images)
        self._sample_stems = []
        self.unused.difference_update(stems)
        return [
            replace(image, label=self._by_stem.get(stem) or None) for image, stem in zip(images, stems, strict=True)
        ]


def _finish_sample(images: list[Member], labels: ClsLabels, columns_by_stem: dict[str, dict[str, Any]]) -> list[Member]:
    """Returns the images of one sample with their labels and columns."""
    members = []
    for image in labels.apply(images):
        stem = _longest_stem_in(image.name, columns_by_stem)
        members.append(replace(image, columns=columns_by_stem.get(stem)))
    return members


def _longest_stem_in(name: str, stems: Container[str]) -> str:
    """Strips suffixes from `name` until it is one of `stems`. Returns "" if it never is."""
    while name not in stems and name != _stem(name):
        name = _stem(name)
    return name if name in stems else ""


def _sidecar_columns(name: str, data: bytes) -> dict[str, Any]:
    """Returns a JSON object's keys as columns. Any other sidecar is one column, named after its suffix."""
    text = _as_text(data)
    if suffix(name) == "json":
        with suppress(ValueError):
            parsed = json.loads(text)
            if isinstance(parsed, dict):
                return parsed
    return {suffix(name): text}


def _as_text(data: bytes) -> str:
    return data.decode("utf-8-sig", errors="replace").strip()


def _stem(name: str) -> str:
    """Returns the name without its last suffix. A dot in a folder's name does not start one."""
    stem, dot, ending = name.rpartition(".")
    return stem if dot and "/" not in ending else name


def _sample_key(name: str) -> str:
    """Returns the path up to the first dot of the file's name, which the members of a sample share."""
    folder, _, base = name.rpartition("/")
    return f"{folder}/{base.partition('.')[0]}"


def read_zip(uri: str, kinds: Collection[Kind]) -> Iterator[Member]:
    """Yields the images of a zip file, in the order in which they lie in it."""
    with storage_for(uri).open(uri) as file, zipfile.ZipFile(file) as archive:
        for info in sorted(archive.infolist(), key=lambda info: info.header_offset):
            name = _visible_name(_zip_entry_name(info))
            if info.is_dir() or not name:
                continue
            try:
                with archive.open(info) as stream:
                    image = _read_image(name, info.file_size, stream, kinds)
            except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:  # RuntimeError: a password
                image = (
                    Member(name, error=unreadable(error)) if named_as_image(name) or is_opened(name, kinds) else None
                )
            if image:
                yield image


def _zip_entry_name(info: zipfile.ZipInfo) -> str:
    """Returns an entry's name, rightly decoded and with forward slashes."""
    name = info.filename
    if not info.flag_bits & ZIP_UTF8_FLAG:
        # `zip -r` writes UTF-8 without saying so, and zipfile then reads the name as code page 437.
        with suppress(UnicodeError):
            name = name.encode("cp437").decode()
    return name.replace("\\", "/")


class _StrictHeader(tarfile.TarInfo):
    """A tar header that raises an error when it is damaged.

    Left to itself, tarfile takes a damaged header, or a file cut between members, for the end of the archive.
    """

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> "_StrictHeader":
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if type(error).__name__ == "EOFHeaderError":  # the block of zeros that really ends it
                raise
            raise tarfile.ReadError(f"{error} at byte {archive.offset}") from None


def _tar_files(uri: str) -> Iterator[tuple[str, int, IO[bytes]]]:
    """Yields the name, size and contents of each file in a tar that is not hidden."""
    with storage_for(uri).open(uri) as file, tarfile.open(fileobj=file, tarinfo=_StrictHeader) as archive:
        for info in archive:
            is_file = info.isfile() or info.islnk()  # tar stores a second hard link to an image without its bytes
            if not is_file:
                continue
            name = _visible_name(info.name)
            if name and (stream := archive.extractfile(info)):
                yield name, info.size, stream


def _visible_name(name: str) -> str | None:
    """Returns a member's name as a relative path, or None if it is hidden or lies in a hidden folder."""
    name = posixpath.normpath(name).lstrip("/")
    parts = (_image_behind_stub(name) or name).split("/")
    if any(is_hidden(part) and part != ".." for part in parts):
        return None
    return name


def _image_behind_stub(name: str) -> str | None:
    """Returns the path of the image that a member stands in for, if it is an image's iCloud stub."""
    folder, file_name = posixpath.split(name)
    image_name = name_behind_stub(file_name)
    if image_name and named_as_image(image_name):
        return posixpath.join(folder, image_name)
    return None


def _read_image(name: str, size: int, stream: IO[bytes], kinds: Collection[Kind]) -> Member | None:
    """Reads one member. Returns None if neither its name nor its first bytes are those of a picture."""
    if image_name := _image_behind_stub(name):
        return Member(image_name, error=ICLOUD_STUB)
    if not may_be_image(name) and not is_opened(name, kinds):
        return Member(name, is_skipped=True) if suffix(name) in UNREADABLE_SUFFIXES else None
    head = b""
    if not named_as_image(name):
        head = stream.read(HEAD_BYTES)
        if not begins_as_image(head) and not is_opened(name, kinds, head):
            format_name = unreadable_format(head)
            return Member(name, is_skipped=True, format_name=format_name) if format_name else None
    if size > MAX_BYTES:
        return Member(name, error=TOO_LARGE)
    data = head + stream.read()
    if error := pointer_error(data):
        return Member(name, error=error)
    return Member(name, data)
