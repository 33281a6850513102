"""Tells whether an image is the one that was there before: under the same uri, or with the same bytes elsewhere."""

import hashlib
import os
from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from embedstore.errors import EmbedstoreError
from embedstore.storage.locations import storage_for

STAND_IN_END = "0" * 16  # with which no real SHA-256 ends, save one in 2**64


def stand_in_hash(uri: str) -> str:
    """Returns the `content_hash` for an image whose bytes were not read. It makes the image no copy of any other."""
    return hashlib.sha256(uri.encode()).hexdigest()[: -len(STAND_IN_END)] + STAND_IN_END


def is_stand_in(content_hash: str) -> bool:
    return content_hash.endswith(STAND_IN_END)


def are_stand_ins(content_hashes: pa.ChunkedArray) -> pa.ChunkedArray:
    """Returns whether each hash is a stand-in. A null is none."""
    return pc.ends_with(content_hashes, STAND_IN_END).fill_null(False)


def common_folder(names: Sequence[str]) -> str:
    """Returns the deepest folder that holds all of these files, with a slash at its end.

    It is empty if they share no more than the root of the disk, or a scheme such as `s3://`.
    """
    shared = os.path.commonprefix(list(names))  # noqa: RUF071 (commonpath would fold the slashes of a URL)
    folder = shared[: shared.rfind("/") + 1]
    return "" if folder == "/" or folder.endswith("://") else folder


def likeness(old: str, new: str) -> int:
    """Counts the folders and names in which two uris end alike.

    Of several copies, an image is taken to have moved to the most alike. A container counts as a folder.
    """
    old_names = old.replace("#", "/").split("/")
    new_names = new.replace("#", "/").split("/")
    shared = 0
    for old_name, new_name in zip(reversed(old_names), reversed(new_names), strict=False):
        if old_name != new_name:
            break
        shared += 1
    return shared


def file_exists(uri: str) -> bool:
    """Returns whether a file exists. In doubt it does, so that its row stays where it is."""
    try:
        return storage_for(uri).exists(uri)
    except (OSError, EmbedstoreError):
        return True


def inode(root: str) -> tuple[int, int] | None:
    """Returns a local path's device and inode, or None.

    They are the same for two names of one place, as when the old one is now a link, or a disk is mounted twice.
    """
    try:
        stat = os.stat(root)
    except OSError:
        return None
    return stat.st_dev, stat.st_ino
