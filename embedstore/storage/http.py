"""Files at http:// and https:// addresses, fetched politely."""

import errno
import io
import os
import shutil
import tempfile
import threading
import time
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, BinaryIO
from urllib.parse import unquote, urljoin

import urllib3

from embedstore.errors import first_line
from embedstore.storage.credentials import redacted, without_credentials
from embedstore.storage.interface import A, B, Entry, PathFilter, ReadOnly

REQUESTS = 128  # at once in this process, over all hosts
HOST_CONNECTIONS = 64
PROCESSES = "EMBEDSTORE_FETCHING_PROCESSES"  # a worker sets this for its loaders, which share that cap
TIMEOUT = urllib3.Timeout(connect=10, read=15)
DOWNLOAD_SECONDS, REDIRECTS = 60, 5
RETRY = urllib3.Retry(
    total=None,
    connect=1,
    read=1,
    other=0,
    status=4,
    status_forcelist=(429, 500, 502, 503, 504),
    backoff_factor=0.25,
    retry_after_max=30,
    raise_on_status=False,
)
READ_AHEAD = 1 << 20


@contextmanager
def _as_os_errors(uri: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # urllib3's own, and a ValueError or worse wherever it parses what a server sent
        if isinstance(error, OSError) and error.filename:
            raise
        raise OSError(
            errno.EIO, redacted(first_line(getattr(error, "reason", None) or error)), without_credentials(uri)
        ) from None


class Web(ReadOnly):
    def __init__(self, scheme: str) -> None:
        connections = max(1, HOST_CONNECTIONS // int(os.environ.get(PROCESSES, 1)))
        # With `block`, a request waits for one of its host's connections. It keeps its place while it backs off.
        self._options: dict[str, Any] = {
            "num_pools": REQUESTS,
            "maxsize": connections,
            "block": True,
            "timeout": TIMEOUT,
        }
        self._pools, self._lock = {"": urllib3.PoolManager(**self._options)}, threading.Lock()  # by proxy
        self._threads = ThreadPoolExecutor(REQUESTS, scheme)
        self._signed: dict[str, str] = {}
        self._proxies = urllib.request.getproxies_environment()

    def absolute(self, location: str) -> str:
        """Without its credentials, which this process remembers and sends."""
        if (uri := without_credentials(location)) != location:
            self._signed[uri] = location
        return uri

    def exists(self, uri: str) -> bool:
        try:
            return bool(self.stat(uri))
        except FileNotFoundError:
            return False

    def is_folder(self, uri: str) -> bool:
        return False

    def stat(self, uri: str) -> Entry:
        """By a GET whose body is not read, because a signed link refuses HEAD."""
        _hang_up(response := self.get(uri))
        return uri, response.length_remaining or 0, _version(response)

    def glob(self, pattern: str) -> list[str]:
        return [pattern]

    def open(self, uri: str) -> BinaryIO:
        if (response := self.get(uri)).headers.get("Content-Encoding", "identity") == "identity":
            return io.BufferedReader(_Download(self, uri, response), READ_AHEAD)
        try:  # its length and its ranges are those of the compressed bytes, so it is unpacked whole
            with _as_os_errors(uri):
                shutil.copyfileobj(response, file := tempfile.TemporaryFile())  # noqa: SIM115
        finally:
            _hang_up(response)
        file.seek(0)
        return file

    def read(self, uri: str, limit: int | None = None) -> bytes:
        return self.download(uri, limit)[0]

    def download(self, uri: str, limit: int | None) -> tuple[bytes, str | None]:
        """The bytes and, if it was redirected, the address where it ended, without a query."""
        response = self.get(uri)
        try:
            with _as_os_errors(uri):
                chunks, size = [], 0
                deadline = time.monotonic() + DOWNLOAD_SECONDS
                while (limit is None or size < limit) and (chunk := response.read1(READ_AHEAD)):
                    if time.monotonic() > deadline:
                        raise TimeoutError(
                            errno.ETIMEDOUT, f"the download took over {DOWNLOAD_SECONDS} s", without_credentials(uri)
                        )
                    chunks.append(chunk)
                    size += len(chunk)
                target = without_credentials(str(response.url))
                return b"".join(chunks)[:limit], None if target == without_credentials(uri) else target.partition("?")[
                    0
                ]
        finally:
            _hang_up(response)

    def files_in(self, folder: str) -> list[Entry]:
        return []

    def walk(self, root: str, sieve: PathFilter) -> Iterator[Entry]:
        return iter(())

    def map(self, request: Callable[[A], B], arguments: Sequence[A]) -> list[B]:
        return list(self._threads.map(request, arguments))

    def get(self, uri: str, start: int = 0) -> urllib3.BaseHTTPResponse:
        """Redirects are followed here, because each step may need another proxy, and must not get the password."""
        link, headers = (
            self._signed.get(uri, uri),
            {"User-Agent": "embedstore"} | ({"Range": f"bytes={start}-"} if start else {}),
        )
        with _as_os_errors(uri):
            for _ in range(REDIRECTS + 1):
                response = self._request(link, headers)
                if not (location := response.get_redirect_location()):
                    break
                _hang_up(response)
                link = urljoin(link, location)  # which keeps a password only if the location names no host
        response.url = link
        if response.status not in (200, 206):
            _hang_up(response)
            code = errno.ENOENT if response.status in (404, 410) else errno.EIO
            raise OSError(code, f"HTTP {response.status} {response.reason}", without_credentials(uri))
        return response

    def _request(self, link: str, headers: dict[str, str]) -> urllib3.BaseHTTPResponse:
        address, proxies = urllib3.util.parse_url(link), self._proxies
        is_direct = urllib.request.proxy_bypass_environment(address.netloc or "", proxies)  # type: ignore[attr-defined]
        proxy = "" if is_direct else proxies.get(address.scheme or "", "")
        with self._lock:
            if proxy not in self._pools:
                through = urllib3.util.parse_url(proxy if "://" in proxy else f"http://{proxy}")
                login = urllib3.make_headers(proxy_basic_auth=through.auth and unquote(through.auth))
                self._pools[proxy] = urllib3.ProxyManager(through.url, proxy_headers=login, **self._options)
        headers = headers | urllib3.make_headers(basic_auth=address.auth and unquote(address.auth))
        options: dict[str, Any] = {"retries": RETRY, "redirect": False, "preload_content": False}
        return self._pools[proxy].request("GET", address._replace(auth=None).url, headers=headers, **options)


def _version(response: urllib3.BaseHTTPResponse) -> str:
    """Without a slash, which a container's version uses as a separator and a weak ETag begins with."""
    version = response.headers.get("ETag") or response.headers.get("Last-Modified") or "unknown"
    return version.removeprefix("W/").strip('"').replace("/", "_")


def _hang_up(response: urllib3.BaseHTTPResponse) -> None:
    """A connection whose answer was read to its end is back in the pool already, and stays open."""
    response.close()
    response.release_conn()


class _Download(io.RawIOBase):
    """One streamed answer. A long seek, or a dropped connection, asks for the rest with a Range header."""

    def __init__(self, web: Web, uri: str, response: urllib3.BaseHTTPResponse) -> None:
        self._web, self._uri = web, uri
        self._response = response
        self._version = _version(self._response)
        self._size = -1 if response.length_remaining is None else response.length_remaining
        self._position = self._received = 0
        self._has_ranges = True

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if (position := offset + (0, self._position, self._size)[whence]) < 0:
            raise OSError(errno.EINVAL, "the file is too short, or its server does not give its size", self._uri)
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        if 0 <= self._size <= self._position:
            return 0
        ahead = self._position - self._received
        if ahead < 0 or (ahead > 8 * READ_AHEAD and self._has_ranges):
            self._ask_again()
        try:
            return self._receive(buffer)
        except OSError:
            self._ask_again()
            return self._receive(buffer)

    def close(self) -> None:
        _hang_up(self._response)
        super().close()

    def _ask_again(self) -> None:
        _hang_up(self._response)
        self._response = self._web.get(self._uri, self._position)
        if _version(self._response) != self._version:
            raise OSError(errno.EIO, "it changed while it was being read", self._uri)
        self._has_ranges = self._response.status == 206 or not self._position
        self._received = self._position if self._has_ranges else 0

    def _receive(self, buffer: Any) -> int:
        with _as_os_errors(self._uri):
            while skipped := self._response.read(min(self._position - self._received, READ_AHEAD)):
                self._received += len(skipped)
            data = self._response.read(len(buffer))
        buffer[: len(data)] = data
        self._position = self._received = self._position + len(data)
        return len(data)
