"""Defines what the rest of the package needs from a disk, a bucket or a web server."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import BinaryIO, Protocol, TypeVar

from embedstore.errors import EmbedstoreError

A = TypeVar("A")
B = TypeVar("B")

# A file's uri, its size in bytes, and a version that changes whenever the file does.
# It is a plain tuple, because a rerun makes millions of them and does little else.
Entry = tuple[str, int, str]

# The folders where macOS, Synology and Windows keep their copies of images.
SYSTEM_FOLDERS = ("__MACOSX", "@eaDir", "$RECYCLE.BIN")


@dataclass(frozen=True)
class Unlisted:
    """Records a file or folder that a walk could not read."""

    uri: str
    error: OSError


class PathFilter(Protocol):
    """Decides which files and folders a walk includes."""

    def wants(self, name: str) -> bool:
        """Returns whether to include a file with this name."""

    def enters(self, folder: str) -> bool:
        """Returns whether to look inside the folder with this uri."""


class Lock(Protocol):
    """Gives its holder the sole permission to write in some folders."""

    def read(self, uri: str) -> bytes:
        """Returns the bytes of a file in one of those folders."""

    def publish(self, uri: str, data: bytes | memoryview) -> None:
        """Replaces or creates a file, whole or not at all."""


class Storage(Protocol):
    """Reads and writes the files at one kind of address. Every failure to reach a file is an `OSError`."""

    def absolute(self, location: str) -> str:
        """Returns the uri of a location that the user typed."""

    def exists(self, uri: str) -> bool:
        """Returns whether there is a file or a folder at `uri`."""

    def is_folder(self, uri: str) -> bool:
        """Returns whether there is a folder at `uri`."""

    def stat(self, uri: str) -> Entry:
        """Returns a file's uri, size and version."""

    def glob(self, pattern: str) -> list[str]:
        """Returns the uris that match a pattern, sorted."""

    def open(self, uri: str) -> BinaryIO:
        """Opens a file for reading and seeking."""

    def read(self, uri: str, limit: int | None = None) -> bytes:
        """Returns a whole file, or its first `limit` bytes."""

    def files_in(self, folder: str) -> list[Entry]:
        """Returns the files directly inside a folder, sorted by name. A folder that does not exist has none."""

    def walk(self, root: str, path_filter: PathFilter) -> Iterator[Entry | Unlisted]:
        """Lazily yields the files below `root` that pass the filter. Dot files are always skipped."""

    def map(self, request: Callable[[A], B], arguments: Sequence[A]) -> list[B]:
        """Calls `request` on each argument, with as many calls at once as this storage's latency calls for."""

    def writing(self, uri: str) -> AbstractContextManager[BinaryIO]:
        """Opens a stream that becomes `uri`, whole, if the block ends without an exception."""

    def create(self, uri: str, data: bytes | memoryview) -> bool:
        """Writes a whole file, unless it exists. Of several processes that try at once, exactly one gets True."""

    def remove(self, uri: str) -> None:
        """Deletes a file, if it exists."""

    def lock(self, root: str, folders: Sequence[str]) -> AbstractContextManager[Lock]:
        """Locks `root` in order to write in `folders`. Raises `Locked` if another run holds the lock."""


class ReadOnly:
    """Implements the writing methods of `Storage` by refusing them."""

    def writing(self, uri: str) -> AbstractContextManager[BinaryIO]:
        raise _read_only_error(uri)

    def create(self, uri: str, data: bytes | memoryview) -> bool:
        raise _read_only_error(uri)

    def remove(self, uri: str) -> None:
        raise _read_only_error(uri)

    def lock(self, root: str, folders: Sequence[str]) -> AbstractContextManager[Lock]:
        raise _read_only_error(root)


def is_hidden(name: str) -> bool:
    """Returns whether a name is that of a dot file, or of a folder that belongs to an operating system."""
    return name[:1] == "." or name in SYSTEM_FOLDERS


def _read_only_error(uri: str) -> EmbedstoreError:
    return EmbedstoreError(f"Cannot write {uri}: such an address is for reading only. Use a local path or s3://.")
