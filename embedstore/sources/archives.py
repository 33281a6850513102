"""Tar files, WebDataset shards and zip files, read member by member."""

import posixpath
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import IO

from embedstore.sources.items import (
    HEAD_BYTES,
    MAX_BYTES,
    TOO_LARGE,
    begins_as_image,
    may_be_image,
    named_as_image,
    suffix,
    unreadable,
)
from embedstore.storage import storage_for
from embedstore.storage.interface import is_hidden

SAMPLE_IMAGES = 16  # under one WebDataset key. Past that it is a plain tar of frame.0001.jpg, frame.0002.jpg...


@dataclass(frozen=True)
class Member:
    name: str
    data: bytes = b""
    label: str | None = None
    error: str | None = None


def read_tar(uri: str) -> Iterator[Member]:
    """Neighbours whose names agree up to the first dot are one sample, and its `.cls` labels its images."""
    key, label, images = "", None, list[Member]()
    try:
        for name, size, stream in _tar_files(uri):
            folder, _, base = name.rpartition("/")
            if key != (key := f"{folder}/{base.partition('.')[0]}") or len(images) > SAMPLE_IMAGES:
                yield from (replace(image, label=label) for image in images)
                label, images = None, []
            if suffix(name) == "cls":
                label = stream.read(1024).decode("utf-8-sig", errors="replace").strip() or None
            elif image := _read_image(name, size, stream):
                images.append(image)
    except Exception:
        yield from (replace(image, label=label) for image in images)  # all that lay before the damage
        raise
    yield from (replace(image, label=label) for image in images)


def read_zip(uri: str) -> Iterator[Member]:
    with storage_for(uri).open(uri) as file, zipfile.ZipFile(file) as archive:
        for info in sorted(archive.infolist(), key=lambda info: info.header_offset):
            if info.is_dir() or not (name := _visible_name(info.filename.replace("\\", "/"))):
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
        return None
    head = b"" if named_as_image(name) else stream.read(HEAD_BYTES)
    if not named_as_image(name) and not begins_as_image(head):
        return None
    return Member(name, error=TOO_LARGE) if size > MAX_BYTES else Member(name, head + stream.read())
