"""Files that hold many images, and how a store knows that it has finished one.

A member's `version` is its container's size and version. The last member's also carries the number of members:
`1048576:1700000000` and `1048576:1700000000/500`. A store that has that many rows has them all, whatever order
they were written in and whatever was lost since, and nothing but the rows has to be kept. After the number come
the columns that the user named, if any, so that naming others has a data set read again.
"""

import logging
import lzma
import tarfile
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import replace

import pyarrow as pa

from embedstore.formats.store.labels import Origin
from embedstore.sources.archives import read_tar, read_zip
from embedstore.sources.columns import USUAL, ColumnNames
from embedstore.sources.datasets import read_dataset
from embedstore.sources.items import Failure, Item, skipped_file, unreadable
from embedstore.storage.locations import storage_for
from embedstore.tables.reading import nfc

log = logging.getLogger(__name__)

KINDS = ("tar", "zip", "dataset")
DAMAGE = (OSError, EOFError, KeyError, tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError)


def list_container(root: str, kind: str, columns: ColumnNames = USUAL) -> Iterator[Item | Failure]:
    held: Item | None = None  # the latest member, until it is known whether it is the last
    names, empty_rows = set(), 0
    try:
        stamp = stamp_of(root)
        for member in (
            read_dataset(root, columns) if kind == "dataset" else (read_tar if kind == "tar" else read_zip)(root)
        ):
            uri = f"{root}#{columns.uri_prefix}{member.name}"
            if member.name in names:
                log.warning("%s holds %s more than once. The first is used.", root, member.name)
                continue
            if member.is_skipped:
                yield replace(skipped_file(uri), path=member.name)
                continue
            names.add(member.name)
            if member.error:
                empty_rows += member.is_empty_row
                yield Failure(uri, member.name, member.error)
                continue
            if held:
                yield held
            label = member.label and nfc(member.label)
            held = Item(
                uri,
                root,
                member.name,
                len(member.data),
                stamp,
                label,
                Origin.CONTAINER.value,
                member.data,
                None,
                member.columns,
            )
    except (*DAMAGE, pa.ArrowException) as error:
        yield Failure(root, root.rpartition("/")[2], unreadable(error), hides_images=True)
    else:
        held = held and held._replace(version="/".join([stamp, str(len(names) - empty_rows), *columns.given]))
    if held:
        yield held


def finished_version(root: str, versions: Sequence[str], columns: ColumnNames) -> str | None:
    """Given the versions of a store's rows from this container: its stamp, if they include all that it now holds."""
    try:
        stamp = stamp_of(root)
    except OSError:
        return None
    current = [fields for version in versions if (fields := version.split("/"))[0] == stamp]
    return stamp if any(map({str(len(current)), *columns.given}.issubset, current)) else None


def stamp_of(root: str) -> str:
    _, size, version = storage_for(root).stat(root)
    return f"{size}:{version}"
