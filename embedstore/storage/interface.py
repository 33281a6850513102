"""What the rest of the product asks of a disk or a bucket. Every failure is an `OSError`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import BinaryIO, Protocol, TypeVar

from embedstore.errors import EmbedstoreError

A = TypeVar("A")
B = TypeVar("B")

Entry = tuple[str, int, str]  # uri, size, version. A plain tuple, since a rerun makes millions and little else.


@dataclass(frozen=True)
class Unlisted:
    uri: str
    error: OSError


class PathFilter(Protocol):
    """What a walk leaves out."""

    def wants(self, name: str) -> bool: ...
    def enters(self, folder: str) -> bool: ...


class Lock(Protocol):
    """Sole permission to write in some folders."""

    def read(self, uri: str) -> bytes: ...

    def publish(self, uri: str, data: bytes | memoryview) -> None:
        """Replace or create a file, whole or not at all."""


class Storage(Protocol):
    def absolute(self, location: str) -> str: ...
    def exists(self, uri: str) -> bool: ...
    def is_folder(self, uri: str) -> bool: ...
    def stat(self, uri: str) -> Entry: ...
    def glob(self, pattern: str) -> list[str]: ...
    def open(self, uri: str) -> BinaryIO: ...

    def read(self, uri: str, limit: int | None = None) -> bytes:
        """The file, or its first `limit` bytes."""

    def files_in(self, folder: str) -> list[Entry]:
        """The folder's own files by name, or none if it does not exist."""

    def walk(self, root: str, sieve: PathFilter) -> Iterator[Entry | Unlisted]:
        """The files below `root` that pass the sieve, lazily. Dot files never do."""

    def map(self, request: Callable[[A], B], arguments: Sequence[A]) -> list[B]:
        """Make as many requests at once as this storage's latency calls for."""

    def writing(self, uri: str) -> AbstractContextManager[BinaryIO]:
        """A stream that becomes `uri`, whole, if the block ends without an exception."""

    def create(self, uri: str, data: bytes | memoryview) -> bool:
        """Write a whole file, unless it exists. Of several processes that try at once, exactly one gets True."""

    def remove(self, uri: str) -> None: ...
    def lock(self, root: str, folders: Sequence[str]) -> AbstractContextManager[Lock]: ...


class ReadOnly:
    def writing(self, uri: str) -> AbstractContextManager[BinaryIO]:
        raise EmbedstoreError(f"Cannot write {uri}: such an address is for reading only. Use a local path or s3://.")

    def create(self, uri: str, data: bytes | memoryview) -> bool:
        with self.writing(uri):
            return False

    def remove(self, uri: str) -> None:
        self.writing(uri)

    def lock(self, root: str, folders: Sequence[str]) -> AbstractContextManager[Lock]:
        raise EmbedstoreError(f"Cannot write {root}: such an address is for reading only. Use a local path or s3://.")


def is_hidden(name: str) -> bool:
    """Dot files, and the folders where macOS, Synology and Windows keep their own copies of images."""
    return name[:1] == "." or name in ("__MACOSX", "@eaDir", "$RECYCLE.BIN")
