"""Reads urllib3's responses as files: their version, their errors, and a stream that can seek and resume."""

import errno
import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from urllib3 import BaseHTTPResponse

from embedstore.errors import first_line
from embedstore.storage.credentials import redacted, without_credentials

# The bytes that are read from a response at a time.
CHUNK_BYTES = 1 << 20

# A forward seek of up to this many bytes reads and discards them. A longer one makes a new request.
MAX_SKIPPED_BYTES = 8 * CHUNK_BYTES

UNKNOWN_SIZE = -1


@contextmanager
def as_os_errors(uri: str) -> Iterator[None]:
    """Turns any failure in the block into an `OSError` that names `uri` and holds no credentials."""
    try:
        yield
    except Exception as error:  # urllib3's errors, and a ValueError or worse wherever it parses what a server sent
        if isinstance(error, OSError) and error.filename:
            raise
        cause = getattr(error, "reason", None) or error
        raise OSError(errno.EIO, redacted(first_line(cause)), without_credentials(uri)) from None


class Revision(NamedTuple):
    """What the answer to a request says of the file that it is about."""

    redirected_to: str | None  # the address where the request ended, without its query
    validator: str | None  # a header that asks whether this is still the file, such as `If-None-Match: "5a"`


def validator_of(response: BaseHTTPResponse) -> str | None:
    """Returns the header for a conditional request, by the response's ETag or else its date of modification."""
    if etag := response.headers.get("ETag"):
        return f"If-None-Match: {etag}"
    if date := response.headers.get("Last-Modified"):
        return f"If-Modified-Since: {date}"
    return None


def version_of(response: BaseHTTPResponse) -> str:
    """Returns the ETag of a response, or else its date of modification.

    The result has no slash, although a weak ETag begins with `W/`. A container's version uses slashes as separators.
    """
    version = response.headers.get("ETag") or response.headers.get("Last-Modified") or "unknown"
    return version.removeprefix("W/").strip('"').replace("/", "_")


def close_response(response: BaseHTTPResponse) -> None:
    """Abandons the rest of a response, and frees its place in the connection pool.

    If the response was read to its end, its connection is back in the pool already, and stays open.
    """
    response.close()
    response.release_conn()


class ResumableDownload(io.RawIOBase):
    """Streams one response as a file. After a long seek or a dropped connection, it requests the rest of the file.

    fsspec's HTTP files do not give the same guarantees. One kind makes a request for each block, does not check that
    the file is still the same, and fails beyond the first block on a server that ignores the Range header. The other
    kind streams, but can neither seek nor resume.

    `get(uri, start)` must return a response to a request for the bytes from `start` on.
    """

    def __init__(self, uri: str, response: BaseHTTPResponse, get: Callable[[str, int], BaseHTTPResponse]) -> None:
        self._uri = uri
        self._response = response
        self._get = get
        self._version = version_of(response)
        self._size = UNKNOWN_SIZE if response.length_remaining is None else response.length_remaining
        self._position = 0  # the offset in the file that the caller reads next
        self._response_position = 0  # the offset in the file that the response delivers next
        self._server_has_ranges = True  # until it ignores a Range header

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        """Moves the position. No request is made until the next read."""
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size}
        position = origins[whence] + offset
        is_end_unknown = whence == io.SEEK_END and self._size == UNKNOWN_SIZE
        if position < 0 or is_end_unknown:
            raise OSError(errno.EINVAL, "the file is too short, or its server does not give its size", self._uri)
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        """Reads from the current position. If the connection fails, it tries once more with a new request."""
        if self._size != UNKNOWN_SIZE and self._position >= self._size:
            return 0
        gap = self._position - self._response_position
        if gap < 0 or (gap > MAX_SKIPPED_BYTES and self._server_has_ranges):
            self._request_again()
        try:
            return self._receive(buffer)
        except OSError:
            self._request_again()
            return self._receive(buffer)

    def close(self) -> None:
        close_response(self._response)
        super().close()

    def _request_again(self) -> None:
        """Replaces the response with one from the current position, or from 0 if the server ignores ranges."""
        close_response(self._response)
        self._response = self._get(self._uri, self._position)
        if version_of(self._response) != self._version:
            raise OSError(errno.EIO, "it changed while it was being read", self._uri)
        # A request from position 0 has no Range header, so its status says nothing about the server.
        self._server_has_ranges = self._response.status == 206 or self._position == 0
        self._response_position = self._position if self._server_has_ranges else 0

    def _receive(self, buffer: Any) -> int:
        """Discards the response's bytes up to the current position, and reads the next ones into `buffer`."""
        with as_os_errors(self._uri):
            while skipped := self._response.read(min(self._position - self._response_position, CHUNK_BYTES)):
                self._response_position += len(skipped)
            data = self._response.read(len(buffer))
        buffer[: len(data)] = data
        self._position += len(data)
        self._response_position = self._position
        return len(data)
