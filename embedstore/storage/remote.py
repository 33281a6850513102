"""Reads any file system that fsspec knows, such as Hugging Face, Google Cloud Storage and Azure."""

import errno
import functools
import io
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, BinaryIO

import fsspec

from embedstore.errors import EmbedstoreError, first_line
from embedstore.storage.interface import A, B, Entry, PathFilter, ReadOnly, is_hidden

# The requests that one process makes at once. At 50 ms each, that is 640 a second.
MAX_REQUESTS = 32

# How far an open file reads ahead.
READ_AHEAD_BYTES = 16 << 20

# The names that file systems give to the value that changes whenever a file does.
VERSION_KEYS = ("etag", "blob_id")


@contextmanager
def as_os_errors(uri: str) -> Iterator[None]:
    """Turns any failure in the block into an `OSError` that names `uri`.

    The clients' errors share no base class, and seldom say which file they are about.
    """
    try:
        yield
    except FileNotFoundError as error:
        raise FileNotFoundError(errno.ENOENT, "No such bucket or key", uri) from error
    except Exception as error:
        raise OSError(errno.EIO, first_line(error), uri) from error


class Remote(ReadOnly):
    """Implements `Storage`, for reading only, on an fsspec file system. `options` are passed to that file system."""

    def __init__(self, scheme: str, **options: Any) -> None:
        self.scheme = scheme
        self._threads = ThreadPoolExecutor(MAX_REQUESTS, scheme)
        try:
            self.filesystem = fsspec.filesystem(scheme, **options)
        except ImportError:
            raise EmbedstoreError(f"To read {scheme}:// addresses, install embedstore[{scheme}].") from None
        except ValueError as error:
            raise EmbedstoreError(f"Cannot connect to {scheme}://: {first_line(error)}") from error

    def absolute(self, location: str) -> str:
        return location.rstrip("/")

    def exists(self, uri: str) -> bool:
        try:
            self.stat(uri)
        except FileNotFoundError:
            return self.is_folder(uri)
        return True

    def is_folder(self, uri: str) -> bool:
        with as_os_errors(uri):
            return bool(self.filesystem.isdir(uri))

    def stat(self, uri: str) -> Entry:
        with as_os_errors(uri):
            self._invalidate_listings()
            _, size, version = self._to_entry(self.filesystem.info(uri))
        return uri, size, version

    def glob(self, pattern: str) -> list[str]:
        with as_os_errors(pattern):
            self._invalidate_listings()
            return [f"{self.scheme}://{name}" for name in sorted(self.filesystem.glob(pattern))]

    def open(self, uri: str) -> BinaryIO:
        with as_os_errors(uri):
            file = self.filesystem.open(uri, block_size=READ_AHEAD_BYTES)
            return io.BufferedReader(_RemoteFile(uri, file))

    def read(self, uri: str, limit: int | None = None) -> bytes:
        with as_os_errors(uri):
            return bytes(self.filesystem.cat_file(uri, start=0, end=limit))

    def files_in(self, folder: str) -> list[Entry]:
        entries = []
        try:
            for uri, size, version in self._list(folder, recursive=False):
                _, _, name = uri.rpartition("/")
                if not is_hidden(name):
                    entries.append((uri, size, version))
        except FileNotFoundError:
            return []
        return entries

    def walk(self, root: str, path_filter: PathFilter) -> Iterator[Entry]:
        """Lists everything below `root`, and yields the files that a walk through its folders would have reached."""

        @functools.cache
        def is_reachable(folder: str) -> bool:
            if len(folder) <= len(root):
                return True
            parent, _, _ = folder.rpartition("/")
            return is_reachable(parent) and path_filter.enters(folder)

        for entry in self._list(root, recursive=True):
            folder, _, name = entry[0].rpartition("/")
            if not name or name[0] == ".":  # a key that ends in a slash stands for a folder
                continue
            if is_reachable(folder) and path_filter.wants(name):
                yield entry

    def map(self, request: Callable[[A], B], arguments: Sequence[A]) -> list[B]:
        return list(self._threads.map(request, arguments))

    def _invalidate_listings(self) -> None:
        """Makes the client forget its cached listings, so that the next request sees changes."""
        self.filesystem.invalidate_cache()

    def _list(self, folder: str, *, recursive: bool) -> Iterator[Entry]:
        """Returns the files in a folder, in order of name. The request is made before this returns."""
        with as_os_errors(folder):
            self._invalidate_listings()
            details = self.filesystem.find(folder, maxdepth=None if recursive else 1, detail=True)
        return (self._to_entry(details[name]) for name in sorted(details))

    def _to_entry(self, info: dict[str, Any]) -> Entry:
        """Converts fsspec's description of a file."""
        version = "unknown"
        for key in VERSION_KEYS:
            if info.get(key):
                version = str(info[key]).strip('"')
                break
        return f"{self.scheme}://{info['name']}", int(info["size"] or 0), version


class _RemoteFile(io.RawIOBase):
    """Wraps an fsspec file, so that it fails with `OSError` as any other file does."""

    def __init__(self, uri: str, file: Any) -> None:
        self._uri = uri
        self._file = file

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        with as_os_errors(self._uri):  # zipfile seeks before the start of a file that is too short
            return int(self._file.seek(offset, whence))

    def readinto(self, buffer: Any) -> int:
        with as_os_errors(self._uri):
            return int(self._file.readinto(buffer))
