"""Whether an image is the one that was there before: under the same uri, or with the same bytes somewhere else."""

import os
from collections.abc import Iterable
from contextlib import suppress
from itertools import takewhile
from operator import eq

from embedstore.errors import EmbedstoreError
from embedstore.storage.locations import storage_for


def likeness(old: str, new: str) -> int:
    """How many folders and names two uris end in alike. Of several copies, an image has moved to the most alike."""
    return sum(
        takewhile(bool, map(eq, reversed(old.replace("#", "/").split("/")), reversed(new.replace("#", "/").split("/"))))
    )


def most_like(old: str, copies: Iterable[str]) -> str | None:
    return max(copies, key=lambda new: likeness(old, new), default=None)


def file_exists(uri: str) -> bool:
    """In doubt it does, so that its row stays where it is."""
    with suppress(OSError, EmbedstoreError):
        return storage_for(uri).exists(uri)
    return True


def inode(root: str) -> tuple[int, int] | None:
    """The same for two names of one place, as when the old one is now a link, or a disk is mounted twice."""
    with suppress(OSError):
        stat = os.stat(root)
        return stat.st_dev, stat.st_ino
    return None
