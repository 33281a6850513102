"""Tells whether an image is the one that was there before: under the same uri, or with the same bytes elsewhere."""

import os

from embedstore.errors import EmbedstoreError
from embedstore.storage.locations import storage_for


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
