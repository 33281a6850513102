"""Files that hold many images, and how a store knows that it has finished one.

A member's `version` is its container's size and version. The last member's also carries the number of members:
`1048576:1700000000` and `1048576:1700000000/500`. A store that has that many rows has them all, whatever order
they were written in and whatever was lost since, and nothing but the rows has to be kept. After the number come
the columns that the user named and the kinds of file that are opened, so that asking for others has it read again.
"""

import logging
import lzma
import tarfile
import zipfile
import zlib
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

import pyarrow as pa

from embedstore.formats.store.fragments import Kind
from embedstore.formats.store.labels import Origin
from embedstore.sources.archives import Member, read_tar, read_zip
from embedstore.sources.columns import USUAL, ColumnNames
from embedstore.sources.datasets import read_dataset
from embedstore.sources.files import stat_source
from embedstore.sources.items import HEAD_BYTES, Failure, Item, skipped_file, unreadable
from embedstore.sources.stubs import pointer_error
from embedstore.storage.locations import storage_for
from embedstore.tables.reading import nfc

log = logging.getLogger(__name__)

KINDS = ("tar", "zip", "dataset")
# What reading a damaged container can raise.
DAMAGE_ERRORS = (
    OSError,
    EOFError,
    KeyError,
    tarfile.TarError,
    zipfile.BadZipFile,
    zlib.error,
    lzma.LZMAError,
    pa.ArrowException,
)


def list_container(
    root: str, kind: str, columns: ColumnNames = USUAL, kinds: Collection[Kind] = ()
) -> Iterator[Item | Failure]:
    """Yields the images of a container with their bytes, and a failure for whatever cannot be read."""
    latest: Item | None = None  # held back until it is known whether it is the last
    seen_names = set()
    empty_rows = 0
    try:
        stamp = stamp_of(root)
        for member in _read_members(root, kind, columns, kinds):
            uri = f"{root}#{columns.uri_prefix}{member.name}"
            if member.name in seen_names:
                log.warning("%s holds %s more than once. The first is used.", root, member.name)
                continue
            if member.is_skipped:
                yield replace(skipped_file(uri, member.format_name), path=member.name)
                continue
            seen_names.add(member.name)
            if member.error:
                empty_rows += member.is_empty_row
                yield Failure(uri, member.name, member.error)
                continue
            if latest:
                yield latest
            latest = _as_item(member, uri, root, stamp)
    except DAMAGE_ERRORS as error:
        yield Failure(root, root.rpartition("/")[2], _damage_text(root, error), hides_images=True)
        if latest:
            yield latest  # without a count, so that the container never passes for finished
        return
    if latest:
        member_count = len(seen_names) - empty_rows
        yield latest._replace(version="/".join([stamp, str(member_count), *columns.assignments, *sorted(kinds)]))


def finished_version(
    root: str, versions: Sequence[str], columns: ColumnNames, kinds: Collection[Kind] = ()
) -> str | None:
    """Returns the container's stamp if the store has all that it now holds, and otherwise None.

    `versions` are those of the members that the store has.
    """
    try:
        stamp = stamp_of(root)
    except OSError:
        return None
    split_versions = (version.split("/") for version in versions)
    current = [fields for fields in split_versions if fields[0] == stamp]
    last_member_fields = {str(len(current)), *columns.assignments, *kinds}
    is_finished = any(map(last_member_fields.issubset, current))
    return stamp if is_finished else None


def stamp_of(root: str) -> str:
    """Returns a file's size and version as one string, which changes when the file does."""
    _, size, version = stat_source(root)
    return f"{size}:{version}"


def _damage_text(root: str, error: Exception) -> str:
    """Returns why a container cannot be read, which may be that it is only a pointer."""
    with suppress(OSError):
        if "://" not in root and (text := pointer_error(storage_for(root).read(root, HEAD_BYTES))):
            return text
    return unreadable(error)


def _read_members(root: str, kind: str, columns: ColumnNames, kinds: Collection[Kind]) -> Iterator[Member]:
    if kind == "dataset":
        return read_dataset(root, columns)
    if kind == "tar":
        return read_tar(root, kinds)
    return read_zip(root, kinds)


def _as_item(member: Member, uri: str, root: str, stamp: str) -> Item:
    return Item(
        uri=uri,
        source=root,
        path=member.name,
        size=len(member.data),
        version=stamp,
        label=member.label and nfc(member.label),
        origin=Origin.CONTAINER.value,
        data=member.data,
        columns=member.columns,
    )
