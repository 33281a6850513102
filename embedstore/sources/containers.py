"""Files that hold many images, and how a store knows that it has finished one.

A member's `version` is its container's size and version. The last member's also carries the number of members:
`1048576:1700000000` and `1048576:1700000000/500`. A store that has that many rows has them all, whatever order
they were written in and whatever was lost since, and nothing but the rows has to be kept.
"""

import logging
import lzma
import tarfile
import zipfile
import zlib
from collections.abc import Iterator, Sequence

import pyarrow as pa

from embedstore.sources.archives import read_tar, read_zip
from embedstore.sources.datasets import read_dataset
from embedstore.sources.items import Failure, Item, unreadable
from embedstore.storage import storage_for

log = logging.getLogger(__name__)

READERS = {"tar": read_tar, "zip": read_zip, "dataset": read_dataset}
DAMAGE = (OSError, EOFError, KeyError, tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError)


def list_container(root: str, kind: str) -> Iterator[Item | Failure]:
    held: Item | None = None  # the latest member, until it is known whether it is the last
    names = set()
    try:
        stamp = _stamp(root)
        for member in READERS[kind](root):
            uri = f"{root}#{member.name}"
            if member.name in names:
                log.warning("%s holds %s more than once. The first is used.", root, member.name)
                continue
            names.add(member.name)
            if member.error:
                yield Failure(uri, member.name, member.error)
                continue
            if held:
                yield held
            held = Item(uri, root, member.name, len(member.data), stamp, member.label, member.data)
    except (*DAMAGE, pa.ArrowException) as error:
        yield Failure(root, root.rpartition("/")[2], unreadable(error), hides_images=True)
    else:
        held = held and held._replace(version=f"{stamp}/{len(names)}")
    if held:
        yield held


def finished_version(root: str, versions: Sequence[str]) -> str | None:
    """Given the versions of a store's rows from this container: its stamp, if they include all that it now holds."""
    try:
        stamp = _stamp(root)
    except OSError:
        return None
    current = [version for version in versions if version.partition("/")[0] == stamp]
    return stamp if f"{stamp}/{len(current)}" in current else None


def _stamp(root: str) -> str:
    _, size, version = storage_for(root).stat(root)
    return f"{size}:{version}"
