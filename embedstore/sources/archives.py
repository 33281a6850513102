"""Tar files, WebDataset shards and zip files, read member by member."""

import json
import logging
import posixpath
import tarfile
import zipfile
import zlib
from collections.abc import Container, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import IO, Any

from embedstore.sources.items import (
    HEAD_BYTES,
    MAX_BYTES,
    TOO_LARGE,
    UNREADABLE_SUFFIXES,
    begins_as_image,
    may_be_image,
    named_as_image,
    suffix,
    unreadable,
)
from embedstore.storage.interface import is_hidden
from embedstore.storage.locations import storage_for

log = logging.getLogger(__name__)

HELD_IMAGES = 16  # waiting for a .cls. Past that it is a plain tar of frame.0001.jpg, frame.0002.jpg...
LARGEST_NOTE = 1 << 20  # bytes of a .json or .txt member that become columns
UTF8_FLAG = 1 << 11


@dataclass(frozen=True)
class Member:
    name: str
    data: bytes = b""
    label: str | None = None
    error: str | None = None
    is_empty_row: bool = False  # it fails, but no retry can change that
    columns: dict[str, Any] | None = None
    is_skipped: bool = False  # a picture that we cannot read


def read_tar(uri: str) -> Iterator[Member]:
    """Neighbours whose names agree up to the first dot are one WebDataset sample."""
    labels, notes, images, previous = ClsLabels(), dict[str, dict[str, Any]](), list[Member](), ""

    def sample() -> list[Member]:
        return [replace(image, columns=notes.get(_own(image.name, notes))) for image in labels.apply(images)]

    try:
        for name, size, stream in _tar_files(uri):
            is_plain = len(images) > HELD_IMAGES and _stem(name) != _stem(previous)
            if is_plain or _sample_key(name) != _sample_key(previous):
                yield from sample()
                images, notes = [], {}
            previous = name
            if suffix(name) == "cls":
                labels.add(name, stream.read(1024).decode("utf-8-sig", errors="replace").strip())
            elif suffix(name) in ("json", "txt") and size <= LARGEST_NOTE:
                notes.setdefault(_stem(name), {}).update(_note(name, stream.read()))
            elif image := _read_image(name, size, stream):
                images.append(image)
    except Exception:
        yield from sample()  # all that lay before the damage
        raise
    yield from sample()
    if labels.unused:
        message = "%d .cls files in %s label no image, such as %s.cls. Pack each beside its image (tar --sort=name)."
        log.warning(message, len(labels.unused), uri, min(labels.unused))


class ClsLabels:
    """`a.b.cls` labels `a.b.jpg` and `a.b.left.jpg`, but never `a.c.jpg` if there is an `a.b.jpg`."""

    def __init__(self) -> None:
        self.unused: set[str] = set()
        self._by_stem: dict[str, str] = {}
        self._fresh: list[str] = []

    def add(self, name: str, label: str) -> None:
        self._by_stem[stem := _stem(name)] = label
        self.unused.add(stem)
        self._fresh.append(stem)

    def apply(self, images: list[Member]) -> list[Member]:
        """To the images of one sample."""
        stems = [_own(image.name, self._by_stem) for image in images]
        # WebDataset's fields may have any names, as in 1.input.jpg and 1.output.cls. Numbers are not such names.
        if len(self._fresh) == 1 and not any(stems) and self._fresh[0].rpartition(".")[2].isalpha():
            stems = self._fresh * len(images)
        self._fresh = []
        self.unused.difference_update(stems)
        return [
            replace(image, label=self._by_stem.get(stem) or None) for image, stem in zip(images, stems, strict=True)
        ]


def _own(name: str, stems: Container[str]) -> str:
    while name not in stems and name != _stem(name):
        name = _stem(name)
    return name if name in stems else ""


def _note(name: str, data: bytes) -> dict[str, Any]:
    """A .json member's keys. Any other member is one column, named after its suffix."""
    text = data.decode("utf-8-sig", errors="replace").strip()
    with suppress(ValueError):
        if suffix(name) == "json" and isinstance(found := json.loads(text), dict):
            return found
    return {suffix(name): text}


def _stem(name: str) -> str:
    stem, dot, ending = name.rpartition(".")
    return stem if dot and "/" not in ending else name


def _sample_key(name: str) -> str:
    folder, _, base = name.rpartition("/")
    return f"{folder}/{base.partition('.')[0]}"


def as_utf8(name: str) -> str:
    """`zip -r` writes UTF-8 without saying so, and zipfile then reads the name as code page 437."""
    with suppress(UnicodeError):
        return name.encode("cp437").decode()
    return name


def read_zip(uri: str) -> Iterator[Member]:
    with storage_for(uri).open(uri) as file, zipfile.ZipFile(file) as archive:
        for info in sorted(archive.infolist(), key=lambda info: info.header_offset):
            written = info.filename if info.flag_bits & UTF8_FLAG else as_utf8(info.filename)
            if info.is_dir() or not (name := _visible_name(written.replace("\\", "/"))):
                continue
            try:
                with archive.open(info) as stream:
                    image = _read_image(name, info.file_size, stream)
            except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:  # the last: a password
                image = Member(name, error=unreadable(error)) if named_as_image(name) else None
            if image:
                yield image


class _StrictHeader(tarfile.TarInfo):
    """tarfile takes a damaged header, or a file cut between members, for the end of the archive."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> "_StrictHeader":
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if type(error).__name__ == "EOFHeaderError":  # the block of zeros that really ends it
                raise
            raise tarfile.ReadError(f"{error} at byte {archive.offset}") from None


def _tar_files(uri: str) -> Iterator[tuple[str, int, IO[bytes]]]:
    with storage_for(uri).open(uri) as file, tarfile.open(fileobj=file, tarinfo=_StrictHeader) as archive:
        for info in archive:
            is_file = info.isfile() or info.islnk()  # tar stores a second hard link to an image without its bytes
            if is_file and (name := _visible_name(info.name)) and (stream := archive.extractfile(info)):
                yield name, info.size, stream


def _visible_name(name: str) -> str | None:
    name = posixpath.normpath(name).lstrip("/")
    return None if any(is_hidden(part) and part != ".." for part in name.split("/")) else name


def _read_image(name: str, size: int, stream: IO[bytes]) -> Member | None:
    if not may_be_image(name):
        return Member(name, is_skipped=True) if suffix(name) in UNREADABLE_SUFFIXES else None
    head = b"" if named_as_image(name) else stream.read(HEAD_BYTES)
    if not named_as_image(name) and not begins_as_image(head):
        return None
    return Member(name, error=TOO_LARGE) if size > MAX_BYTES else Member(name, head + stream.read())
