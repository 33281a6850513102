"""Any file system that fsspec knows, for reading: Hugging Face, Google Cloud Storage, Azure."""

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

REQUESTS = 32  # at once, in each process: 640 a second at 50 ms each
READ_AHEAD = 16 << 20
VERSIONS = ("etag", "blob_id")  # what each file system calls the mark that changes with a file


@contextmanager
def as_os_errors(uri: str) -> Iterator[None]:
    """The clients' errors share no base class, and seldom say which file they are about."""
    try:
        yield
    except FileNotFoundError as error:
        raise FileNotFoundError(errno.ENOENT, "No such bucket or key", uri) from error
    except Exception as error:
        raise OSError(errno.EIO, first_line(error), uri) from error


class Remote(ReadOnly):
    def __init__(self, scheme: str, **options: Any) -> None:
        self.scheme = scheme
        self._threads = ThreadPoolExecutor(REQUESTS, scheme)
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
            self._forget()
            return uri, *self._entry(self.filesystem.info(uri))[1:]

    def glob(self, pattern: str) -> list[str]:
        with as_os_errors(pattern):
            self._forget()
            return [f"{self.scheme}://{name}" for name in sorted(self.filesystem.glob(pattern))]

    def open(self, uri: str) -> BinaryIO:
        with as_os_errors(uri):
            return io.BufferedReader(_File(uri, self.filesystem.open(uri, block_size=READ_AHEAD)))

    def read(self, uri: str, limit: int | None = None) -> bytes:
        with as_os_errors(uri):
            return bytes(self.filesystem.cat_file(uri, start=0, end=limit))

    def files_in(self, folder: str) -> list[Entry]:
        try:
            return [entry for entry in self._list(folder, deep=False) if not is_hidden(entry[0].rpartition("/")[2])]
        except FileNotFoundError:
            return []

    def walk(self, root: str, sieve: PathFilter) -> Iterator[Entry]:
        @functools.cache
        def is_open(folder: str) -> bool:
            return len(folder) <= len(root) or (is_open(folder.rpartition("/")[0]) and sieve.enters(folder))

        for entry in self._list(root, deep=True):
            folder, _, name = entry[0].rpartition("/")
            if name[:1] not in ("", ".") and is_open(folder) and sieve.wants(name):
                yield entry

    def map(self, request: Callable[[A], B], arguments: Sequence[A]) -> list[B]:
        return list(self._threads.map(request, arguments))

    def _forget(self) -> None:
        self.filesystem.invalidate_cache()

    def _list(self, folder: str, *, deep: bool) -> Iterator[Entry]:
        with as_os_errors(folder):
            self._forget()
            found = self.filesystem.find(folder, maxdepth=None if deep else 1, detail=True)
        return (self._entry(found[name]) for name in sorted(found))

    def _entry(self, info: dict[str, Any]) -> Entry:
        version = next((str(info[key]).strip('"') for key in VERSIONS if info.get(key)), "unknown")
        return f"{self.scheme}://{info['name']}", int(info["size"] or 0), version


class _File(io.RawIOBase):
    """fsspec's file, failing with `OSError` as any other file does."""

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
